//! Frames: `[protocol 1][length 2][body]`, back to back inside a packet.
//!
//! Segmentation offload needs packets of equal size. So that none is padded, a gossip frame that
//! does not fit is cut at the end of one packet and continued in the next.

use std::collections::VecDeque;

use super::packet::{BASE_SIZE, HEADER_LEN, TAG_LEN, full_size};

pub const FRAME_HEADER_LEN: usize = 3;
/// The longest body. Any frame fits the smallest packet, so it never spans more than two.
pub const MAX_FRAME: usize = 1150;
const _: () = assert!(HEADER_LEN + FRAME_HEADER_LEN + MAX_FRAME + TAG_LEN <= full_size(BASE_SIZE));

/// What a frame is for.
pub mod protocol {
    /// Zeros up to the end of the packet.
    pub const PADDING: u8 = 0x00;
    pub const ACK: u8 = 0x01;
    pub const MEMBERSHIP: u8 = 0x02;
    /// A numbered batch of frames that arrive once and in order.
    pub const CONTROL: u8 = 0x03;
    /// Asks for an acknowledgement.
    pub const PING: u8 = 0x04;
    pub const GOSSIP: u8 = 0x05;
    /// Announcements, grafts and requests.
    pub const TREE: u8 = 0x06;
    /// The rest of the gossip frame that ended the packet before.
    pub const CONTINUATION: u8 = 0x07;
    /// Says over TCP that a path probe arrived over UDP.
    pub const PROBE_SEEN: u8 = 0x08;
    /// Tells the dialler that full datagrams do not reach it, so that it moves to TCP.
    pub const BLACK_HOLE: u8 = 0x09;
    /// Parity of some earlier packets.
    pub const REPAIR: u8 = 0x0a;
    /// A piece of the stream of messages about shared state.
    pub const STATE: u8 = 0x0b;
}

/// Appends a frame.
pub fn put_frame(out: &mut Vec<u8>, protocol: u8, body: &[u8]) {
    out.extend_from_slice(&header(protocol, body.len()));
    out.extend_from_slice(body);
}

#[inline]
fn header(protocol: u8, len: usize) -> [u8; FRAME_HEADER_LEN] {
    let [low, high] = (len as u16).to_le_bytes();
    [protocol, low, high]
}

/// One frame as it lies in a packet.
pub struct Frame<'a> {
    pub protocol: u8,
    pub body: &'a [u8],
    /// Whether the body goes on past the end of the packet.
    pub is_cut: bool,
}

/// The frames in `bytes`, up to any padding.
#[inline]
pub fn frames(mut bytes: &[u8]) -> impl Iterator<Item = Frame<'_>> {
    std::iter::from_fn(move || {
        let (&[protocol, low, high], rest) = bytes.split_first_chunk()?;
        let len = usize::from(u16::from_le_bytes([low, high]));
        let body;
        (body, bytes) = rest.split_at(len.min(rest.len()));
        (protocol != protocol::PADDING).then_some(Frame {
            protocol,
            body,
            is_cut: body.len() < len,
        })
    })
}

/// What broadcast needs to know to send a lost frame again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ticket {
    /// Bytes of retention, as they lie there.
    Retained { offset: u64, len: u16 },
    /// Frames of one stream.
    Numbered { stream: u32, seq: u64, span: u8 },
}

/// The part of a cut frame that must open the next packet.
#[derive(Default)]
pub struct Overhang {
    rest: Vec<u8>,
    ticket: Option<Ticket>,
}

impl Overhang {
    pub fn is_pending(&self) -> bool {
        self.ticket.is_some()
    }
}

/// Fills one packet with frames.
pub struct Writer<'a> {
    room: &'a mut [u8],
    len: usize,
    gossip_len: usize,
    overhang: &'a mut Overhang,
    tickets: &'a mut VecDeque<Ticket>,
}

impl<'a> Writer<'a> {
    /// Starts a packet with what the last one could not hold.
    #[inline]
    pub(super) fn new(
        room: &'a mut [u8],
        overhang: &'a mut Overhang,
        tickets: &'a mut VecDeque<Ticket>,
    ) -> Self {
        let mut len = 0;
        if let Some(ticket) = overhang.ticket.take() {
            let rest = &overhang.rest;
            len = FRAME_HEADER_LEN + rest.len();
            room[..FRAME_HEADER_LEN].copy_from_slice(&header(protocol::CONTINUATION, rest.len()));
            room[FRAME_HEADER_LEN..len].copy_from_slice(rest);
            tickets.push_back(ticket);
        }
        Self { room, len, gossip_len: len, overhang, tickets }
    }

    /// Adds a frame if all of it fits.
    pub(super) fn try_frame(&mut self, protocol: u8, body: &[u8]) -> bool {
        self.fits(FRAME_HEADER_LEN + body.len())
            && self.try_bytes(&header(protocol, body.len()))
            && self.try_bytes(body)
    }

    /// Adds frames that are already encoded, if all of them fit.
    pub(super) fn try_bytes(&mut self, bytes: &[u8]) -> bool {
        let fits = self.fits(bytes.len());
        if fits {
            self.room[self.len..][..bytes.len()].copy_from_slice(bytes);
            self.len += bytes.len();
        }
        fits
    }

    fn fits(&self, len: usize) -> bool {
        self.len + len <= self.room.len()
    }

    /// Whether a gossip frame of any size may still be added.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.len + FRAME_HEADER_LEN < self.room.len()
    }

    /// Adds a copy of a gossip frame, which is given in two parts. There must be room.
    #[inline]
    pub fn push(&mut self, ticket: Ticket, start: &[u8], rest: &[u8]) {
        let (head, room) = self.room[self.len..].split_at_mut(FRAME_HEADER_LEN);
        let len = start.len() + rest.len();
        head.copy_from_slice(&header(protocol::GOSSIP, len));
        let written = len.min(room.len());
        let (start, start_over) = start.split_at(start.len().min(written));
        let (rest, rest_over) = rest.split_at(written - start.len());
        room[..start.len()].copy_from_slice(start);
        room[start.len()..written].copy_from_slice(rest);
        if written < len {
            self.overhang.ticket = Some(ticket);
            self.overhang.rest.clear();
            self.overhang.rest.extend_from_slice(start_over);
            self.overhang.rest.extend_from_slice(rest_over);
        }
        self.len += FRAME_HEADER_LEN + written;
        self.gossip_len += FRAME_HEADER_LEN + written;
        self.tickets.push_back(ticket);
    }

    pub(super) fn pad(&mut self) {
        self.room[self.len..].fill(protocol::PADDING);
        self.len = self.room.len();
    }

    /// The bytes written, and how many of them belong to gossip frames.
    #[inline]
    pub(super) fn finish(mut self) -> (usize, usize) {
        if !self.has_room() && self.gossip_len > 0 {
            self.gossip_len += self.room.len() - self.len;
            self.pad();
        }
        (self.len, self.gossip_len)
    }
}

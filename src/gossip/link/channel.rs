//! The sealed packets of one link: what goes into the next, and what comes out of each.

use std::time::Duration;

use zerocopy::FromBytes;

use super::LinkId;
use super::congestion::{Bandwidth, Congestion};
use super::control::Control;
use super::frame::{
    FRAME_HEADER_LEN, MAX_FRAME, Overhang, Splicer, Writer, frames, protocol, put_frame,
};
use super::handshake::Session;
use super::packet::{HEADER_LEN, Header, KeyChain, MAX_SIZE, Prefix, TAG_LEN, full_size, kind};
use super::received::{Ack, MAX_ACK_DELAY, Received};
use super::recovery::{Recovery, Sent};
use super::route::Sink;
use super::size::{BlackHole, PacketSize};
use crate::gossip::Role;
use crate::gossip::context::Context;
use crate::time::Tick;

/// Supplies a link with gossip frames, only as fast as it can send them.
pub trait Source {
    fn has_frames(&self) -> bool;
    /// Pushes frames until the packet is full or none is left.
    fn fill(&mut self, cx: &mut Context, packet: &mut Writer<'_>);
}

/// The link that a gossip frame came by.
#[derive(Clone, Copy)]
pub struct Sender {
    pub link: LinkId,
    pub role: Role,
}

/// Takes the gossip frames that a link receives.
pub trait Inlet {
    /// Shows the frames of a packet before any is taken.
    fn preview(&self, _frames: &[u8]) {}
    fn take(&mut self, cx: &mut Context, sender: Sender, frame: &[u8]);
}

/// Stands at both ends of a link that carries no gossip.
impl Inlet for () {
    fn take(&mut self, _: &mut Context, _: Sender, _: &[u8]) {}
}

impl Source for () {
    fn has_frames(&self) -> bool {
        false
    }

    fn fill(&mut self, _: &mut Context, _: &mut Writer<'_>) {}
}

/// What one link has carried.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub sent_bytes: u64,
    pub received_bytes: u64,
    pub lost_packets: u64,
}

pub struct Channel {
    pub to_peer: Prefix,
    sealing: KeyChain,
    opening: KeyChain,
    next_number: u64,
    received: Received,
    splicer: Splicer,
    overhang: Overhang,
    pub recovery: Recovery,
    pub congestion: Congestion,
    pub bandwidth: Option<Bandwidth>,
    pub size: PacketSize,
    pub control: Control,
    /// Frames that are sent once, ahead of all data, and never again.
    notes: Vec<u8>,
    needs_ping: bool,
    /// Bytes sent since the last packet that asked for a prompt acknowledgement.
    unasked: usize,
    /// The window that this node offers the peer.
    pub offered_window: usize,
    /// Set when not even the smallest full datagram passes.
    pub is_black_holed: bool,
    pub traffic: Traffic,
    ack: Vec<u8>,
}

impl Channel {
    pub fn new(
        lane: u8,
        session: &Session,
        rtt: Duration,
        max_datagram: usize,
        offered_window: usize,
    ) -> Self {
        Self {
            to_peer: Prefix::new(lane, kind::SEALED, session.token),
            sealing: KeyChain::new(session.terms.cipher(), session.sending),
            opening: KeyChain::new(session.terms.cipher(), session.receiving),
            next_number: 0,
            received: Received::new(),
            splicer: Splicer::default(),
            overhang: Overhang::default(),
            recovery: Recovery::new(rtt),
            congestion: Congestion::new(session.hello.window, rtt),
            bandwidth: None,
            size: PacketSize::new(max_datagram),
            control: Control::default(),
            notes: Vec::new(),
            needs_ping: false,
            unasked: 0,
            offered_window,
            is_black_holed: false,
            traffic: Traffic::default(),
            ack: Vec::new(),
        }
    }

    /// Replaces a guess by the handshake's round trip. One that is longer may include a resend.
    pub fn shorten_first_rtt(&mut self, rtt: Duration) {
        let rtt = rtt.min(self.recovery.rtt.smoothed());
        self.recovery = Recovery::new(rtt);
        self.congestion.set_pace(rtt);
    }

    /// The keys for path probes: sending, then receiving.
    pub fn mac_keys(&self) -> [[u8; 32]; 2] {
        [self.sealing.mac_key(), self.opening.mac_key()]
    }

    /// Queues a frame that may be lost. With a packet's worth waiting, it is.
    pub fn note(&mut self, protocol: u8, body: &[u8]) {
        if self.notes.len() + FRAME_HEADER_LEN + body.len() <= MAX_FRAME {
            put_frame(&mut self.notes, protocol, body);
        }
    }

    /// Makes the next packet one that the peer must acknowledge.
    pub fn ping(&mut self) {
        self.needs_ping = true;
    }

    /// Whether all control messages have arrived, both ways.
    pub fn is_settled(&self) -> bool {
        self.control.is_idle() && self.received.ack_due() == Tick::NEVER
    }

    /// Opens a packet. Gossip frames go to `inlet` in place, and the other frames for the
    /// layers above are appended to `inbox`. Returns whether it is the newest, if it is authentic.
    #[inline]
    pub fn receive(
        &mut self,
        cx: &mut Context,
        packet: &mut [u8],
        inbox: &mut Vec<u8>,
        sender: Sender,
        inlet: &mut impl Inlet,
    ) -> Option<bool> {
        let len = packet.len() as u64;
        let drops = &mut cx.counters.link_drops;
        let Ok((header, body)) = Header::mut_from_prefix(packet) else {
            drops.malformed += 1;
            return None;
        };
        let number = header.number();
        if !self.received.is_fresh(number) || self.splicer.is_too_late(number) {
            drops.replayed += 1;
            return None;
        }
        let Some(plain) = self.opening.open(header, body) else {
            drops.forged += 1;
            return None;
        };
        let is_in_turn = self.received.insert(cx.now, number);
        cx.counters.link.received_packets += 1;
        cx.counters.link.received_bytes += len;
        self.traffic.received_bytes += len;

        inlet.preview(plain);
        let mut wants_ack = false;
        for frame in frames(plain) {
            wants_ack |= !matches!(
                frame.protocol,
                protocol::ACK | protocol::MEMBERSHIP | protocol::PROBE_SEEN
            );
            let (mut gossip, mut outcome) = (None, Some(()));
            match (frame.protocol, frame.is_cut) {
                (protocol::GOSSIP, false) => gossip = Some(frame.body),
                (protocol::GOSSIP, true) => gossip = self.splicer.join(number, true, frame.body),
                (protocol::CONTINUATION, false) => {
                    gossip = self.splicer.join(number.wrapping_sub(1), false, frame.body)
                }
                (_, true) => outcome = None,
                (protocol::ACK, _) => outcome = self.handle_ack(cx, frame.body),
                (protocol::CONTROL, _) => outcome = self.control.receive(frame.body, inbox),
                (protocol::PING, _) => {}
                (protocol::BLACK_HOLE, _) => self.is_black_holed = true,
                (other, _) => put_frame(inbox, other, frame.body),
            }
            if let Some(frame) = gossip {
                inlet.take(cx, sender, frame);
            }
            cx.counters.link_drops.malformed += u64::from(outcome.is_none());
        }
        if wants_ack {
            let is_urgent = header.prefix.kind == kind::SEALED_URGENT || !is_in_turn;
            self.received.owe_ack(if is_urgent { cx.now } else { cx.now + MAX_ACK_DELAY });
        }
        Some(self.received.is_newest(number))
    }

    fn handle_ack(&mut self, cx: &mut Context, body: &[u8]) -> Option<()> {
        let ack = Ack::parse(body).filter(|ack| ack.end <= self.next_number)?;
        let sample = self.recovery.handle_ack(cx.now, &ack, |packet| {
            self.congestion.acked(packet.len.into());
            self.size.acked(packet.len.into());
            if packet.is_size_probe {
                self.size.probe_ended(cx.now, true);
            }
            if let Some(batch) = packet.batch {
                self.control.settle(batch, true);
            }
        });
        if let Some(sample) = sample {
            self.congestion.observe_rtt(cx.now, sample);
        }
        self.settle(cx);
        self.congestion.set_limit(ack.window);
        self.congestion.finish_ack(ack.end, self.next_number, self.recovery.rtt.smoothed());
        Some(())
    }

    fn settle(&mut self, cx: &mut Context) {
        let mut largest_lost = 0;
        self.recovery.settle(cx.now, |packet| {
            if packet.is_size_probe {
                return self.size.probe_ended(cx.now, false);
            }
            if let Some(batch) = packet.batch {
                self.control.settle(batch, false);
            }
            self.congestion.lost(packet.len.into());
            self.traffic.lost_packets += 1;
            cx.counters.link.lost_packets += 1;
            largest_lost = largest_lost.max(usize::from(packet.len));
        });
        // Larger ones left before the size fell, or over TCP.
        if largest_lost <= self.size.get()
            && let Some(verdict) = self.size.lost(largest_lost)
        {
            cx.counters.link.black_holes += 1;
            if verdict == BlackHole::Unusable {
                self.is_black_holed = true;
                self.note(protocol::BLACK_HOLE, &[]);
            }
        }
    }

    /// Declares losses, and arms a probe if acknowledgements are overdue.
    pub fn handle_timeout(&mut self, cx: &mut Context) {
        self.settle(cx);
        self.needs_ping |= self.recovery.take_probe(cx.now);
    }

    /// When the link needs attention next, given whether it has frames to send.
    pub fn deadline(&self, now: Tick, has_frames: bool) -> Tick {
        let mut resume_at = Tick::NEVER;
        if has_frames && self.has_window() {
            let capped_until = self.bandwidth.as_ref().map_or(now, Bandwidth::resume_at);
            resume_at = self.congestion.resume_at().max(capped_until);
        }
        self.recovery.deadline().min(self.received.ack_due()).min(resume_at)
    }

    #[inline]
    fn has_window(&self) -> bool {
        self.recovery.in_flight < self.congestion.window() && !self.recovery.is_full()
    }

    #[inline]
    fn may_send_data(&self, now: Tick) -> bool {
        self.has_window()
            && !self.congestion.is_paced(now)
            && !self.bandwidth.as_ref().is_some_and(|cap| cap.is_spent(now))
    }

    /// Control is never held back by the window.
    #[inline]
    fn must_send(&self, now: Tick) -> bool {
        self.overhang.is_pending()
            || self.received.ack_due() <= now
            || self.needs_ping
            || !self.notes.is_empty()
            || self.control.has_unsent()
    }

    /// Writes all that may be sent now. Returns false if the sink filled up first.
    #[inline]
    pub fn transmit(
        &mut self,
        cx: &mut Context,
        sink: &mut Sink<'_>,
        source: &mut impl Source,
    ) -> bool {
        let is_udp = matches!(sink, Sink::Udp(..));
        let size = full_size(if is_udp { self.size.get() } else { MAX_SIZE });
        let mut has_filled_one = false;
        loop {
            let has_data = source.has_frames() && self.may_send_data(cx.now);
            if !has_data && !self.must_send(cx.now) {
                break;
            }
            let has_room = sink.write(size, |room| {
                let len = self.write_packet(cx, room, false, |cx, packet| {
                    if has_data {
                        source.fill(cx, packet);
                    }
                });
                has_filled_one |= len == size;
                len
            });
            if !has_room {
                return false;
            }
        }
        // Only a link that fills its packets has a use for larger ones.
        if is_udp && has_filled_one {
            self.probe_size(cx, sink);
        }
        true
    }

    /// Sends a padded ping to try a larger size, if one is due.
    pub fn probe_size(&mut self, cx: &mut Context, sink: &mut Sink<'_>) {
        if let Some(size) = self.size.next_probe(cx.now) {
            sink.write(size, |room| {
                self.size.probe_sent(size);
                self.needs_ping = true;
                self.write_packet(cx, room, true, |_, packet| packet.pad())
            });
        }
    }

    #[inline]
    fn write_packet(
        &mut self,
        cx: &mut Context,
        room: &mut [u8],
        is_size_probe: bool,
        fill: impl FnOnce(&mut Context, &mut Writer<'_>),
    ) -> usize {
        let tickets_before = self.recovery.tickets.len();
        let end = room.len() - TAG_LEN;
        let frames = &mut room[HEADER_LEN..end];
        let mut packet = Writer::new(frames, &mut self.overhang, &mut self.recovery.tickets);
        // One that is nearly due rides along, which saves it a packet of its own.
        if self.received.ack_due() <= cx.now + MAX_ACK_DELAY / 3 && !is_size_probe {
            self.ack.clear();
            self.received.write_ack(cx.now, self.offered_window, &mut self.ack);
            if packet.try_frame(protocol::ACK, &self.ack) {
                self.received.ack_sent();
            }
        }
        if !self.notes.is_empty() && packet.try_bytes(&self.notes) {
            self.notes.clear();
        }
        let is_ping = self.needs_ping && packet.try_frame(protocol::PING, &[]);
        self.needs_ping &= !is_ping;
        let batch = self.control.send(|batch| packet.try_frame(protocol::CONTROL, batch));
        fill(cx, &mut packet);
        let (frames_len, gossip_len) = packet.finish();
        if frames_len == 0 {
            return 0;
        }

        let (len, number) = (HEADER_LEN + frames_len + TAG_LEN, self.next_number);
        let mut prefix = self.to_peer;
        if gossip_len > 0 || is_ping || batch.is_some() {
            let tickets = (self.recovery.tickets.len() - tickets_before) as u16;
            let at = cx.now;
            self.recovery.sent(Sent {
                number,
                at,
                len: len as u16,
                tickets,
                batch,
                is_size_probe,
                is_acked: false,
            });
            self.congestion.sent(cx.now, len, self.recovery.in_flight);
            self.unasked += len;
            // Each acknowledgement costs both ends a trip through the kernel, so they are asked
            // for only as often as keeps the window open.
            let is_pressing = batch.is_some() && self.control.is_pressing();
            if is_ping || is_pressing || 4 * self.unasked >= self.congestion.window() {
                (prefix.kind, self.unasked) = (kind::SEALED_URGENT, 0);
                self.recovery.sent_urgent(cx.now);
            }
        }
        self.sealing.seal(Header::new(prefix, number), &mut room[..len]);
        self.next_number += 1;

        if let Some(cap) = &self.bandwidth {
            cap.spend(cx.now, len);
        }
        self.traffic.sent_bytes += len as u64;
        let counters = &mut cx.counters.link;
        counters.sent_packets += 1;
        counters.sent_bytes += len as u64;
        counters.control_bytes += if gossip_len > 0 { frames_len - gossip_len } else { len } as u64;
        len
    }
}

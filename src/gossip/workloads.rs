//! The steps of the packet path, each on its own, for the microbenchmarks.

use super::broadcast::Broadcast;
use super::broadcast::frame::{Frame, Header as FrameHeader, Preamble, max_body};
use super::context::Context;
use zerocopy::FromBytes;

use super::link::keychain::KeyChain;
use super::link::packet::{Header, Prefix, kind};
use super::link::{Inlet, LinkId, Sender};
use super::{Cipher, Config, Identity, Message, NodeId, Profile, Role};
use crate::time::Tick;

/// The header and records of a frame with as many messages of `payload` bytes as fit, up to `most`.
fn frame(payload: usize, most: usize) -> (FrameHeader, Vec<u8>) {
    let payload = vec![0; payload];
    let message = Message::new("bench", &payload);
    let count =
        most.min(1 + (max_body(false) - message.record_len(true)) / message.record_len(false));
    let mut records = Vec::new();
    (0..count).for_each(|index| message.write_record(index == 0, &mut records));
    (FrameHeader { span: 1, count: count as u16, ..FrameHeader::default() }, records)
}

/// Parses a full frame and each of its records, and returns the bytes of their payloads.
pub fn parse(payload: usize) -> impl FnMut() -> usize {
    let ((header, records), mut bytes) = (frame(payload, usize::MAX), Vec::new());
    header.write(&[], &records, &mut bytes);
    move || {
        let frame = Frame::parse(std::hint::black_box(&bytes));
        frame.map_or(0, |frame| frame.messages().map(|message| message.payload.len()).sum())
    }
}

/// Takes in a new flooded frame and then a repeat of it, from `streams` streams in turn. Returns how
/// many repeats have been dropped.
pub fn dedup(streams: u64) -> impl FnMut() -> u64 {
    let profile = Profile::new(Identity::generate(), Config::default(), ([127, 0, 0, 1], 0).into());
    let mut cx = Context::new(&profile, [0; 32], Tick::ZERO);
    let mut broadcast = Broadcast::new(&cx, 0, &profile, false);
    let ((header, records), mut bytes, mut envelope, mut count) =
        (frame(64, 1), Vec::new(), Vec::new(), 0);
    move || {
        bytes.clear();
        FrameHeader { seq: count / streams, ..header }.write(&[], &records, &mut bytes);
        let frame = Frame::parse(&bytes).expect("it was just written");
        envelope.clear();
        envelope.extend_from_slice(
            Preamble::flood(count % streams, NodeId::default(), 0, 8, 0, &frame).bytes(),
        );
        envelope.extend_from_slice(&bytes);
        count += 1;
        for _ in 0..2 {
            broadcast.inlet().take(
                &mut cx,
                Sender { link: LinkId::NONE, role: Role::Member },
                &envelope,
            );
        }
        broadcast.poll_deliveries(&mut cx, true, |_| true);
        cx.counters.broadcast_drops.duplicate
    }
}

/// Seals a packet of `size` bytes, and opens it again if `is_opened`. Returns whether that worked.
pub fn seal(cipher: Cipher, size: usize, is_opened: bool) -> impl FnMut() -> bool {
    let (mut sealing, mut opening) =
        (KeyChain::new(cipher, &[1; 32]), KeyChain::new(cipher, &[1; 32]));
    let (mut packet, mut number) = (vec![0; size], 0);
    move || {
        number += 1;
        let header = Header::new(Prefix::new(0, kind::SEALED, 1), number);
        sealing.seal(header, &mut packet);
        let (header, body) = Header::mut_from_prefix(&mut packet).expect("a packet holds a header");
        !is_opened || opening.open(header, body).is_some()
    }
}

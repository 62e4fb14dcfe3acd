//! The steps of the packet path, each on its own, for the microbenchmarks.

use zerocopy::{FromZeros, IntoBytes};

use super::broadcast::Broadcast;
use super::broadcast::frame::{FLOOD, Frame, Head, MAX_BODY};
use super::context::Context;
use super::link::packet::{HEADER_LEN, Header, KeyChain, Prefix, kind};
use super::link::{Inlet, LinkId, Sender};
use super::{Cipher, Config, Identity, Message, Profile, Role};
use crate::time::Tick;

/// A flooded frame with as many messages of `payload` bytes as fit, up to `most`.
fn frame(payload: usize, most: usize) -> Vec<u8> {
    let payload = vec![0; payload];
    let message = Message::new("bench", &payload);
    let count = most.min(1 + (MAX_BODY - message.record_len(true)) / message.record_len(false));
    let head =
        Head { flags: FLOOD, span: 1, ttl: 8, count: (count as u16).into(), ..Head::new_zeroed() };
    let mut frame = head.as_bytes().to_vec();
    (0..count).for_each(|index| message.write_record(index == 0, &mut frame));
    Head::finish(&mut frame);
    frame
}

/// Parses a full frame and each of its records, and returns the bytes of their payloads.
pub fn parse(payload: usize) -> impl FnMut() -> usize {
    let frame = frame(payload, usize::MAX);
    move || {
        let frame = Frame::parse(std::hint::black_box(&frame));
        frame.map_or(0, |frame| frame.messages().map(|message| message.payload.len()).sum())
    }
}

/// Takes in a new frame and then a repeat of it, from `streams` streams in turn. Returns how many
/// repeats have been dropped.
pub fn dedup(streams: u64) -> impl FnMut() -> u64 {
    let profile = Profile::new(Identity::generate(), Config::default(), ([127, 0, 0, 1], 0).into());
    let mut cx = Context::new(&profile, [0; 32], Tick::ZERO);
    let mut broadcast = Broadcast::new(&mut cx, 0, &profile, false);
    let (mut frame, mut count) = (frame(64, 1), 0);
    move || {
        let head = Head::of(&mut frame);
        (head.stream, head.seq, count) =
            ((count % streams).into(), (count / streams).into(), count + 1);
        for _ in 0..2 {
            broadcast.take(&mut cx, Sender { link: LinkId::NONE, role: Role::Member }, &frame);
        }
        broadcast.poll_deliveries(&mut cx, |_| true);
        cx.counters.broadcast_drops.duplicate
    }
}

/// Seals a packet of `size` bytes, and opens it again if `is_opened`. Returns whether that worked.
pub fn seal(cipher: Cipher, size: usize, is_opened: bool) -> impl FnMut() -> bool {
    let (mut sealing, mut opening) =
        (KeyChain::new(cipher, [1; 32]), KeyChain::new(cipher, [1; 32]));
    let (mut packet, mut number) = (vec![0; size], 0);
    move || {
        number += 1;
        let header = Header::new(Prefix::new(0, kind::SEALED, 1), number);
        sealing.seal(header, &mut packet);
        !is_opened || opening.open(&header, &mut packet[HEADER_LEN..]).is_some()
    }
}

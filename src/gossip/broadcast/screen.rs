//! The validation hook. Frames from peers leave the lane before they are retained, pass a
//! [`Screen`] on another thread, and come back with the refused messages left out.

use std::collections::{BTreeMap, VecDeque};

use super::Broadcast;
use super::frame::{Frame, assemble};
use super::sieve::Sieve;
use crate::gossip::context::Context;
use crate::gossip::link::Sender;
use crate::gossip::{Message, Messages, NodeId};

/// With this much out for screening, peers are asked to slow down, and at four times as much their
/// frames are dropped, to be asked for again later.
const BACKLOG: usize = 2 << 20;
/// Pieces that wait for the rest of their message. Past this the oldest message is let go.
const MAX_WAITING: usize = 160 << 20;

/// Frames on their way to a [`Screen`], or back.
#[derive(Default)]
pub struct Batch {
    frames: Vec<(Sender, usize)>,
    bytes: Vec<u8>,
    /// The bytes that left the lane in this batch.
    charge: usize,
    refused: u64,
}

impl Batch {
    fn push(&mut self, sender: Sender, frame: Frame<'_>) {
        self.frames.push((sender, frame.bytes.len()));
        self.bytes.extend_from_slice(frame.bytes);
    }

    fn frames(&self) -> impl Iterator<Item = (Sender, Frame<'_>)> {
        let mut rest = &self.bytes[..];
        self.frames.iter().filter_map(move |(sender, len)| {
            Some((*sender, Frame::trusted(rest.split_off(..*len)?)?))
        })
    }
}

/// A message in pieces: its stream, and its first sequence number.
type MessageId = (u64, u64);

/// Applies the validation hook to one lane's batches, in order. It sees a large message whole.
#[derive(Default)]
pub struct Screen {
    sieve: Sieve,
    waiting: BTreeMap<MessageId, BTreeMap<u64, Vec<u8>>>,
    oldest_first: VecDeque<MessageId>,
    waiting_bytes: usize,
    record: Vec<u8>,
}

impl Screen {
    /// Leaves out the messages for which `accept` returns false.
    pub fn check(
        &mut self,
        batch: Batch,
        mut accept: impl FnMut(NodeId, &Message<'_>) -> bool,
    ) -> Batch {
        let mut checked = Batch { charge: batch.charge, ..Batch::default() };
        for (sender, frame) in batch.frames() {
            let mut accept = |message: &Message<'_>| accept(frame.head.origin, message);
            let Some((whole, _)) = frame.piece() else {
                self.sieve.start(frame);
                self.sieve.absorb(frame, |_, message| {
                    let is_accepted = accept(message);
                    checked.refused += u64::from(!is_accepted);
                    is_accepted
                });
                checked.push(sender, self.sieve.finish());
                continue;
            };
            let Some(pieces) =
                self.gather((frame.head.stream.get(), whole.start), whole.end - whole.start, frame)
            else {
                continue;
            };
            let is_whole =
                assemble(whole, |seq| Frame::trusted(pieces.get(&seq)?), &mut self.record)
                    .is_some();
            let is_accepted =
                is_whole && Messages::new(&self.record, 0).all(|message| accept(&message));
            checked.refused += u64::from(!is_accepted);
            for mut piece in pieces.values().filter_map(|bytes| Frame::trusted(bytes)) {
                if !is_accepted {
                    self.sieve.start(piece);
                    self.sieve.absorb(piece, |_, _| false);
                    piece = self.sieve.finish();
                }
                checked.push(sender, piece);
            }
        }
        checked
    }

    /// Keeps a piece, and returns all of its message's once they are there.
    fn gather(
        &mut self,
        id: MessageId,
        total: u64,
        piece: Frame<'_>,
    ) -> Option<BTreeMap<u64, Vec<u8>>> {
        let pieces = self.waiting.entry(id).or_insert_with(|| {
            self.oldest_first.push_back(id);
            BTreeMap::new()
        });
        pieces.entry(piece.head.seq.get()).or_insert_with(|| {
            self.waiting_bytes += piece.bytes.len();
            piece.bytes.to_vec()
        });
        let whole = if pieces.len() as u64 >= total { self.release(id) } else { None };
        while let Some(oldest) = self
            .oldest_first
            .pop_front_if(|id| self.waiting_bytes > MAX_WAITING || !self.waiting.contains_key(id))
        {
            self.release(oldest);
        }
        if self.oldest_first.len() > 2 * self.waiting.len() + 64 {
            self.oldest_first.retain(|id| self.waiting.contains_key(id));
        }
        whole
    }

    fn release(&mut self, id: MessageId) -> Option<BTreeMap<u64, Vec<u8>>> {
        let pieces = self.waiting.remove(&id)?;
        self.waiting_bytes -= pieces.values().map(Vec::len).sum::<usize>();
        Some(pieces)
    }
}

/// The lane's side of screening.
#[derive(Default)]
pub struct Screening {
    next: Batch,
    /// Bytes in `next` and in batches that have not come back.
    outstanding: usize,
}

impl Screening {
    /// Returns false when there is no room.
    pub fn push(&mut self, sender: Sender, frame: Frame<'_>) -> bool {
        if self.outstanding > 4 * BACKLOG {
            return false;
        }
        self.next.push(sender, frame);
        self.next.charge += frame.bytes.len();
        self.outstanding += frame.bytes.len();
        true
    }

    /// The window to offer peers.
    pub fn window(&self, full: usize) -> usize {
        full.min(BACKLOG.saturating_sub(self.outstanding))
    }
}

impl Broadcast {
    /// Whether frames are held up at the hook, in which case no peer is to blame for what is missing.
    pub(super) fn is_screening(&self) -> bool {
        self.screening.as_ref().is_some_and(|screening| screening.outstanding > BACKLOG / 32)
    }

    pub fn poll_unscreened(&mut self) -> Option<Batch> {
        let screening = self.screening.as_mut().filter(|screening| screening.next.charge > 0)?;
        Some(std::mem::take(&mut screening.next))
    }

    pub fn handle_screened(&mut self, cx: &mut Context, batch: &Batch) {
        if let Some(screening) = &mut self.screening {
            screening.outstanding = screening.outstanding.saturating_sub(batch.charge);
        }
        cx.counters.broadcast_drops.refused += batch.refused;
        for (sender, frame) in batch.frames() {
            if let Some(slot) = self.admit(cx, sender, frame) {
                self.accept(cx, slot, sender, frame);
            }
        }
    }
}

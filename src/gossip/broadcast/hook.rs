//! The validation hook. Frames from peers leave the lane before they are retained, pass a
//! [`Screen`] on another thread, and come back with the refused messages left out.

use std::collections::{BTreeMap, VecDeque};

use super::frame::{Frame, assemble};
use super::retention::Arrival;
use super::selector::Selector;
use crate::gossip::link::LinkId;
use crate::gossip::{Message, Messages, NodeId};

/// With this much out for screening, peers are asked to slow down, and at four times as much their
/// frames are dropped, to be asked for again later.
const BACKLOG: usize = 2 << 20;
/// Pieces that wait for the rest of their message. Past this the oldest message is let go.
const MAX_WAITING: usize = 160 << 20;

/// What a frame loses when it leaves its envelope.
#[derive(Clone, Copy)]
pub struct Provenance {
    pub stream: u64,
    pub origin: NodeId,
    pub link: LinkId,
    pub arrival: Arrival,
}

/// Frames on their way to a [`Screen`], or back.
#[derive(Default)]
pub struct Batch {
    provenances: Vec<Provenance>,
    frames: Vec<u8>,
    /// The bytes that left the lane in this batch.
    charge: usize,
    pub(super) refused: u64,
}

impl Batch {
    fn push(&mut self, provenance: Provenance, frame: &Frame<'_>) {
        self.provenances.push(provenance);
        self.frames.extend_from_slice(frame.bytes);
    }

    pub(super) fn frames(&self) -> impl Iterator<Item = (Provenance, Frame<'_>)> {
        let mut rest = &self.frames[..];
        self.provenances.iter().map_while(move |provenance| {
            let frame = Frame::parse(rest)?;
            rest = &rest[frame.bytes.len()..];
            Some((*provenance, frame))
        })
    }
}

/// A message in pieces: its stream, and its first sequence number.
type MessageId = (u64, u64);
type Pieces = BTreeMap<u64, (Provenance, Vec<u8>)>;

/// Applies the validation hook to one lane's batches, in order. It sees a large message whole.
#[derive(Default)]
pub struct Screen {
    selector: Selector,
    waiting: BTreeMap<MessageId, Pieces>,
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
        for (provenance, frame) in batch.frames() {
            let mut accept = |message: &Message<'_>| accept(provenance.origin, message);
            let Some(piece) = frame.header.piece else {
                self.select(provenance, &frame, &mut checked, &mut accept);
                continue;
            };
            let Some(pieces) = self.gather((provenance.stream, piece.first), provenance, &frame)
            else {
                continue;
            };
            let frame_at = |seq| Frame::parse(&pieces.get(&seq)?.1);
            let last = pieces.keys().next_back().and_then(|seq| frame_at(*seq));
            let is_accepted =
                last.and_then(|last| assemble(last, frame_at, &mut self.record)).is_some()
                    && Messages::new(&self.record, 0).all(|message| accept(&message));
            checked.refused += u64::from(!is_accepted);
            for (provenance, bytes) in pieces.values() {
                match Frame::parse(bytes) {
                    Some(piece) if is_accepted => checked.push(*provenance, &piece),
                    Some(piece) => self.select(*provenance, &piece, &mut checked, |_| false),
                    None => {}
                }
            }
        }
        checked
    }

    fn select(
        &mut self,
        provenance: Provenance,
        frame: &Frame<'_>,
        checked: &mut Batch,
        mut accept: impl FnMut(&Message<'_>) -> bool,
    ) {
        self.selector.start(frame);
        self.selector.absorb(frame, |_, message| {
            let is_accepted = accept(message);
            checked.refused += u64::from(!is_accepted);
            is_accepted
        });
        self.selector.finish().into_iter().for_each(|frame| checked.push(provenance, &frame));
    }

    /// Keeps a piece, and returns all of its message's once they are there.
    fn gather(
        &mut self,
        id: MessageId,
        provenance: Provenance,
        piece: &Frame<'_>,
    ) -> Option<Pieces> {
        let pieces = self.waiting.entry(id).or_insert_with(|| {
            self.oldest_first.push_back(id);
            BTreeMap::new()
        });
        pieces.entry(piece.header.seq).or_insert_with(|| {
            self.waiting_bytes += piece.bytes.len();
            (provenance, piece.bytes.to_vec())
        });
        let last = pieces.values().next_back().and_then(|(_, bytes)| Frame::parse(bytes));
        let last = last.and_then(|last| last.header.piece.filter(|_| last.header.count == 1));
        let is_whole = last.is_some_and(|last| pieces.len() > last.index.into());
        let whole = if is_whole { self.release(id) } else { None };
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

    fn release(&mut self, id: MessageId) -> Option<Pieces> {
        let pieces = self.waiting.remove(&id)?;
        self.waiting_bytes -= pieces.values().map(|(_, bytes)| bytes.len()).sum::<usize>();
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
    pub fn push(&mut self, provenance: Provenance, frame: &Frame<'_>) -> bool {
        if self.outstanding > 4 * BACKLOG {
            return false;
        }
        self.next.push(provenance, frame);
        self.next.charge += frame.bytes.len();
        self.outstanding += frame.bytes.len();
        true
    }

    pub fn poll(&mut self) -> Option<Batch> {
        (self.next.charge > 0).then(|| std::mem::take(&mut self.next))
    }

    pub fn take_back(&mut self, batch: &Batch) {
        self.outstanding = self.outstanding.saturating_sub(batch.charge);
    }

    pub fn is_held_up(&self) -> bool {
        self.outstanding > BACKLOG / 32
    }

    /// The window to offer peers.
    pub fn window(&self, full: usize) -> usize {
        full.min(BACKLOG.saturating_sub(self.outstanding))
    }
}

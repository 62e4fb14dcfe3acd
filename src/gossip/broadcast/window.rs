//! One stream's index into retention. It is the dedup table too: exact, and able to tell a frame
//! that is too old to judge from a new one.

use std::collections::VecDeque;
use std::ops::Range;

use super::retention::{Position, Retention};

const HOLE: Position = 0;
/// The most holes that the windows of one lane hold together, since a peer's sequence number must
/// never size an allocation.
const MAX_HOLES: usize = 1 << 20;
/// Holes that any frame may open, whatever the total.
const FREE_HOLES: u64 = 8;

/// The holes in all of a lane's windows.
#[derive(Default)]
pub struct Holes(usize);

impl Holes {
    fn take(&mut self, count: u64) -> bool {
        let is_allowed = count <= FREE_HOLES || count <= MAX_HOLES.saturating_sub(self.0) as u64;
        if is_allowed {
            self.0 += count as usize;
        }
        is_allowed
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    New,
    Duplicate,
    TooOld,
}

pub struct Window {
    base: u64,
    slots: VecDeque<Position>,
    /// A copy of the last slot. It is the one that links and delivery want, and reading it from
    /// the slots would wait for the write that has just missed the cache.
    newest: Position,
    /// Whether frames before `base` may still be new, as when a flood's first frames are reordered.
    is_open_below: bool,
}

impl Window {
    pub fn new(base: u64, is_open_below: bool) -> Self {
        Self { base, slots: VecDeque::new(), newest: HOLE, is_open_below }
    }

    #[inline]
    pub fn base(&self) -> u64 {
        self.base
    }

    /// One more than the highest sequence number that has a place.
    #[inline]
    pub fn end(&self) -> u64 {
        self.base + self.slots.len() as u64
    }

    /// Where the frame was put. Retention may have dropped it since.
    #[inline]
    pub fn get(&self, seq: u64) -> Option<Position> {
        let index = seq.checked_sub(self.base)? as usize;
        let position =
            if index + 1 == self.slots.len() { self.newest } else { *self.slots.get(index)? };
        (position != HOLE).then_some(position)
    }

    #[inline]
    pub fn is_hole(&self, seq: u64) -> bool {
        (self.base..self.end()).contains(&seq) && self.get(seq).is_none()
    }

    /// The first sequence number from `seq` on that is not a hole.
    pub fn hole_end(&self, seq: u64) -> u64 {
        let from = seq.clamp(self.base, self.end());
        from + self
            .slots
            .range((from - self.base) as usize..)
            .take_while(|slot| **slot == HOLE)
            .count() as u64
    }

    /// Whether a frame for these sequence numbers brings anything new.
    #[inline]
    pub fn judge(&self, seqs: Range<u64>) -> Verdict {
        if seqs.end > self.end() {
            Verdict::New
        } else if seqs.end <= self.base {
            let is_near = self.is_open_below && self.base - seqs.start <= MAX_HOLES as u64 / 64;
            if is_near { Verdict::New } else { Verdict::TooOld }
        } else if seqs.into_iter().any(|seq| self.is_hole(seq)) {
            Verdict::New
        } else {
            Verdict::Duplicate
        }
    }

    /// Gives the empty places in `seqs` to a frame. `settled` is as for [`Window::trim`].
    /// Returns false if the frame lies so far ahead that everything before it was given up.
    #[inline]
    pub fn insert(
        &mut self,
        seqs: Range<u64>,
        position: Position,
        settled: u64,
        retention: &Retention,
        holes: &mut Holes,
    ) -> bool {
        if self.slots.len() + (seqs.end - seqs.start) as usize > self.slots.capacity() {
            self.trim(settled, retention, holes);
        }
        if seqs.start == self.end() && seqs.end == seqs.start + 1 {
            self.slots.push_back(position);
            self.newest = position;
            return true;
        }
        if self.is_open_below && seqs.start < self.base && holes.take(self.base - seqs.start) {
            (seqs.start..self.base).for_each(|_| self.slots.push_front(HOLE));
            self.base = seqs.start;
        }
        let is_kept = self.extend_to(seqs.start, holes);
        for seq in seqs.start.max(self.base)..seqs.end {
            match self.slots.get_mut((seq - self.base) as usize) {
                Some(slot @ &mut HOLE) => (*slot, holes.0) = (position, holes.0 - 1),
                Some(_) => {}
                None => self.slots.push_back(position),
            }
        }
        self.note_newest();
        is_kept
    }

    fn note_newest(&mut self) {
        self.newest = self.slots.back().copied().unwrap_or(HOLE);
    }

    /// Adds holes up to `end`. If they are too many, starts afresh there and returns false.
    pub fn extend_to(&mut self, end: u64, holes: &mut Holes) -> bool {
        let count = end.saturating_sub(self.end());
        let is_kept = holes.take(count);
        if is_kept {
            self.slots.resize(self.slots.len() + count as usize, HOLE);
        } else {
            self.clear(holes);
            self.base = end;
        }
        self.note_newest();
        is_kept
    }

    pub fn clear(&mut self, holes: &mut Holes) {
        self.drop_front(self.slots.len(), holes);
        self.is_open_below = false;
    }

    /// Forgets the oldest frames that retention has dropped, the holes before them, and holes below
    /// `settled`, which nobody waits for.
    pub fn trim(&mut self, settled: u64, retention: &Retention, holes: &mut Holes) {
        let mut count = 0;
        for (index, slot) in self.slots.iter().enumerate() {
            match *slot {
                HOLE if self.base + index as u64 >= settled => {}
                position if position != HOLE && retention.has(position) => break,
                _ => count = index + 1,
            }
        }
        self.drop_front(count, holes);
    }

    fn drop_front(&mut self, count: usize, holes: &mut Holes) {
        holes.0 -= self.slots.drain(..count).filter(|slot| *slot == HOLE).count();
        self.base += count as u64;
        self.is_open_below &= count == 0;
    }

    /// Gives back the memory of a burst that has left retention.
    pub fn shrink(&mut self) {
        if self.slots.len() < self.slots.capacity() / 8 {
            self.slots.shrink_to(2 * self.slots.len());
        }
    }
}

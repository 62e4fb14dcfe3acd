//! One stream's index into retention, and so its dedup table too.
//!
//! Frames are kept in segments of consecutive sequence numbers. A hole is the space between two, and
//! takes no memory, so no number from a peer can size an allocation.

use std::collections::VecDeque;
use std::ops::Range;

use super::retention::{Birth, Held, Offset, Retention};

/// With this many, a frame that would begin another is dropped, and asked for again later.
const MAX_SEGMENTS: usize = 1 << 14;

#[derive(Default)]
struct Segment {
    start: u64,
    offsets: VecDeque<Offset>,
}

impl Segment {
    #[inline]
    fn end(&self) -> u64 {
        self.start + self.offsets.len() as u64
    }

    /// Joins the segment that follows, by moving the shorter of the two.
    fn append(&mut self, mut next: Self) {
        if self.offsets.len() >= next.offsets.len() {
            return self.offsets.append(&mut next.offsets);
        }
        self.offsets.drain(..).rev().for_each(|offset| next.offsets.push_front(offset));
        self.offsets = next.offsets;
    }

    /// Drops the first frames as far as they lie before `oldest`, and returns whether there were any.
    fn trim(&mut self, oldest: Offset) -> bool {
        let count = self.offsets.iter().take_while(|offset| **offset < oldest).count();
        self.offsets.drain(..count);
        self.start += count as u64;
        count > 0
    }
}

#[repr(C)]
pub struct Log {
    /// It may be empty, and then only marks the end.
    newest: Segment,
    older: VecDeque<Segment>,
    /// All frames before this one were published before this time.
    floor: (u64, Birth),
}

impl Log {
    /// An empty log that ends at `start`.
    pub fn new(start: u64, floor: (u64, Birth)) -> Self {
        Self { newest: Segment { start, ..Segment::default() }, older: VecDeque::new(), floor }
    }

    /// One more than the highest sequence number that it has had.
    #[inline]
    pub fn end(&self) -> u64 {
        self.newest.end()
    }

    pub fn floor(&self) -> (u64, Birth) {
        self.floor
    }

    /// The first segment that ends after `seq`, or else the newest.
    #[inline]
    fn segment(&self, seq: u64) -> &Segment {
        if seq >= self.newest.start {
            return &self.newest;
        }
        self.older.get(self.older.partition_point(|it| it.end() <= seq)).unwrap_or(&self.newest)
    }

    /// Where the frame was put. Retention may have dropped it since.
    #[inline]
    pub fn get(&self, seq: u64) -> Option<Offset> {
        let segment = self.segment(seq);
        segment.offsets.get(seq.checked_sub(segment.start)? as usize).copied()
    }

    #[inline]
    pub fn held<'a>(&self, seq: u64, retention: &'a Retention) -> Option<Held<'a>> {
        retention.get(self.get(seq)?)
    }

    /// The first sequence number from `seq` on that has an entry.
    pub fn next_entry(&self, seq: u64) -> Option<u64> {
        let segment = self.segment(seq);
        Some(seq.max(segment.start)).filter(|seq| *seq < segment.end())
    }

    /// The first sequence number from `seq` on that has none.
    #[inline]
    pub fn next_hole(&self, seq: u64) -> u64 {
        let segment = self.segment(seq);
        if segment.start <= seq { seq.max(segment.end()) } else { seq }
    }

    /// The parts of `seqs` that have no entry.
    pub fn holes(&self, mut seqs: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        std::iter::from_fn(move || {
            let start = Some(self.next_hole(seqs.start)).filter(|start| *start < seqs.end)?;
            seqs.start = self.next_entry(start).map_or(seqs.end, |next| next.min(seqs.end));
            Some(start..seqs.start)
        })
    }

    /// The first entry in `seqs` that `is_early` does not hold for, given that frames grow younger
    /// along a stream. With none, it is the end of the entries that were looked at.
    pub fn bisect(&self, mut seqs: Range<u64>, is_early: impl Fn(Offset) -> bool) -> u64 {
        while !seqs.is_empty() {
            let middle = seqs.start.midpoint(seqs.end);
            match self.next_entry(middle).filter(|seq| *seq < seqs.end) {
                Some(seq) if self.get(seq).is_some_and(&is_early) => seqs.start = seq + 1,
                _ => seqs.end = middle,
            }
        }
        seqs.start
    }

    /// Enters the frame that follows the last.
    #[inline(always)]
    pub fn push(&mut self, offset: Offset, retention: &Retention) {
        if self.newest.offsets.len() == self.newest.offsets.capacity() {
            self.make_room(retention);
        }
        self.newest.offsets.push_back(offset);
    }

    /// It grows if trimming frees little, or it would soon have to be trimmed again.
    #[cold]
    fn make_room(&mut self, retention: &Retention) {
        self.trim(retention);
        self.newest.offsets.reserve(self.newest.offsets.len() / 8 + 1);
    }

    /// Whether [`Log::insert`] may be given a frame that begins at `seq`.
    pub fn has_room_for(&self, seq: u64) -> bool {
        self.older.len() < MAX_SEGMENTS || self.get(seq.saturating_sub(1)).is_some()
    }

    /// Gives a frame the places in `seqs` that hold nothing.
    pub fn insert(&mut self, seqs: Range<u64>, offset: Offset, retention: &Retention) {
        if seqs.start > self.end() {
            let next = Segment { start: seqs.start, ..Segment::default() };
            let before = std::mem::replace(&mut self.newest, next);
            self.older.extend(Some(before).filter(|it| !it.offsets.is_empty()));
        }
        for seq in seqs {
            if seq == self.end() {
                self.push(offset, retention);
            } else {
                self.fill(seq, offset, retention.extent().start);
            }
        }
    }

    fn fill(&mut self, seq: u64, offset: Offset, oldest: Offset) {
        let segments = &mut self.older;
        segments.push_back(std::mem::take(&mut self.newest));
        let index = segments.partition_point(|it| it.end() < seq);
        if segments[index].start > seq {
            segments.insert(index, Segment { start: seq, ..Segment::default() });
        }
        let segment = &mut segments[index];
        match segment.offsets.get_mut((seq - segment.start) as usize) {
            Some(place) if *place < oldest => *place = offset,
            Some(_) => {}
            None => segment.offsets.push_back(offset),
        }
        if segments.get(index + 1).is_some_and(|next| next.start == segments[index].end())
            && let Some(next) = segments.remove(index + 1)
        {
            segments[index].append(next);
        }
        self.newest = segments.pop_back().unwrap_or_default();
    }

    /// Forgets the frames that retention has dropped.
    #[inline(never)]
    pub fn trim(&mut self, retention: &Retention) {
        for segment in self.older.iter_mut().chain([&mut self.newest]) {
            if segment.trim(retention.extent().start) && segment.start > self.floor.0 {
                self.floor = (segment.start, retention.dropped());
            }
        }
        self.older.retain(|segment| !segment.offsets.is_empty());
    }

    /// Forgets the frames before `end`, apart from those that `is_kept` holds for.
    pub fn discard_before(
        &mut self,
        end: u64,
        retention: &Retention,
        is_kept: impl Fn(Offset) -> bool,
    ) {
        let start = self.next_entry(0).unwrap_or(self.end());
        let old = std::mem::replace(self, Self::new(start, self.floor));
        for segment in old.older.iter().chain([&old.newest]) {
            let entries = (segment.start..).zip(segment.offsets.iter().copied());
            for (seq, offset) in entries.filter(|(seq, offset)| *seq >= end || is_kept(*offset)) {
                self.insert(seq..seq + 1, offset, retention);
            }
        }
        self.insert(old.end()..old.end(), 0, retention);
    }

    /// Gives back the memory of a burst that has left retention.
    pub fn shrink(&mut self) {
        let offsets = &mut self.newest.offsets;
        if offsets.len() < offsets.capacity() / 8 {
            offsets.shrink_to(2 * offsets.len());
        }
        self.older.shrink_to(2 * self.older.len());
    }
}

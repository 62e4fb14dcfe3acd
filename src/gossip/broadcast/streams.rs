//! The table of a lane's streams, their timers, and when they are forgotten.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::{Index, IndexMut, Range};

use hashbrown::HashMap;

use super::frame::MAX_ALIAS;
use super::scope::Tag;
use super::stream::Stream;
use crate::time::Tick;

/// A stream's place in the table.
pub type Slot = u32;

/// How far down a queue of streams to fetch ahead.
pub const LOOK_AHEAD: usize = 8;
/// Ticks in which the sweep visits every stream.
pub const SWEEP_TICKS: u32 = 50;

#[derive(Default)]
pub struct Streams {
    slots: Vec<Option<Stream>>,
    free: Vec<Slot>,
    /// Only ever probed, never walked, so its random order cannot steer a simulation.
    by_id: HashMap<u64, Slot, ahash::RandomState>,
    swept: Slot,
    /// When a tree was last forgotten.
    pub forgot_at: Option<Tick>,
}

impl Streams {
    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    /// Whether a peer's stream fits. The last aliases are kept for this node's own.
    pub fn has_room(&self, max_streams: usize) -> bool {
        self.len() < max_streams.min(MAX_ALIAS as usize / 2)
    }

    #[inline]
    pub fn outgrows_cache(&self) -> bool {
        self.slots.len() > 128
    }

    /// Fetches a stream whose turn is coming.
    #[inline]
    pub fn prefetch(&self, slot: Option<Slot>) {
        if let Some(stream) = slot.and_then(|slot| self.slots.get(slot as usize)) {
            crate::io::prefetch(stream, Stream::HOT_LINES);
        }
    }

    /// One more than the highest slot in use.
    pub fn end(&self) -> Slot {
        self.slots.len() as Slot
    }

    #[inline]
    pub fn find(&self, id: u64) -> Option<Slot> {
        self.by_id.get(&id).copied()
    }

    pub fn by_id(&mut self, id: u64) -> Option<&mut Stream> {
        self.get_mut(self.find(id)?)
    }

    /// The stream in a slot that was noted earlier, and may have been emptied or refilled since.
    #[inline]
    pub fn get_mut(&mut self, slot: Slot) -> Option<&mut Stream> {
        self.slots.get_mut(slot as usize)?.as_mut()
    }

    #[inline]
    pub fn get(&self, slot: Slot) -> Option<&Stream> {
        self.slots.get(slot as usize)?.as_ref()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Stream> {
        self.slots.iter().flatten()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Stream> {
        self.slots.iter_mut().flatten()
    }

    /// Adds the stream that `make` builds from `tag`, once that has its slot.
    pub fn insert(&mut self, tag: Tag, make: impl FnOnce(Tag) -> Stream) -> &mut Stream {
        let slot = self.free.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.end() - 1
        });
        self.by_id.insert(tag.id, slot);
        self.slots[slot as usize].insert(make(Tag { slot, ..tag }))
    }

    pub fn remove(&mut self, slot: Slot) -> Option<Stream> {
        let stream = self.slots.get_mut(slot as usize)?.take()?;
        self.by_id.remove(&stream.tag.id);
        self.free.push(slot);
        Some(stream)
    }

    /// The slots that the sweep visits in this tick.
    pub fn sweep(&mut self, tick: u32) -> Range<Slot> {
        let phase = tick % SWEEP_TICKS;
        let end =
            (u64::from(self.end()) * u64::from(phase + 1)).div_ceil(SWEEP_TICKS.into()) as Slot;
        let start = std::mem::replace(&mut self.swept, end);
        if phase == 0 { 0..end } else { start..end }
    }
}

impl Index<Slot> for Streams {
    type Output = Stream;

    #[inline]
    fn index(&self, slot: Slot) -> &Stream {
        self.get(slot).expect("the slot was just found")
    }
}

impl IndexMut<Slot> for Streams {
    #[inline]
    fn index_mut(&mut self, slot: Slot) -> &mut Stream {
        self.get_mut(slot).expect("the slot was just found")
    }
}

/// When streams next need attention. An entry that its stream no longer names is ignored.
#[derive(Default)]
pub struct Timers(BinaryHeap<Reverse<(Tick, Slot)>>);

impl Timers {
    pub fn push(&mut self, at: Tick, slot: Slot) {
        self.0.push(Reverse((at, slot)));
    }

    pub fn next(&self) -> Tick {
        self.0.peek().map_or(Tick::NEVER, |Reverse((at, _))| *at)
    }

    pub fn pop_due(&mut self, now: Tick) -> Option<(Tick, Slot)> {
        (self.next() <= now).then(|| self.0.pop()).flatten().map(|Reverse(timer)| timer)
    }
}

//! Recent frames, in the order they arrived. Sending, repair, catching up and delivery all read
//! from here, so a slow neighbour or subscriber costs no memory.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use crossbeam::utils::CachePadded;
use smallvec::SmallVec;

use super::frame::{Frame, Header};
use super::peers::PeerIndex;
use crate::time::Tick;

const OFFSET_BITS: u32 = 16;
const BLOCK_LEN: usize = 1 << OFFSET_BITS;
const MIN_BLOCKS: usize = 2;
const WRITE_AHEAD: usize = 2048;

/// The node's retention memory, which its lanes share out without a lock.
#[derive(Clone, Debug)]
pub struct Budget {
    blocks: usize,
    held: Arc<[CachePadded<AtomicUsize>]>,
}

impl Budget {
    pub fn new(bytes: usize, lanes: u8) -> Self {
        Self {
            blocks: bytes / BLOCK_LEN,
            held: (0..lanes).map(|_| CachePadded::default()).collect(),
        }
    }

    /// The blocks that a lane may hold: an equal share of what the less busy lanes leave. Each of
    /// those is left room to double, and nobody grows into blocks that another still holds.
    fn allowance(&self, lane: usize) -> usize {
        let others = self.held.iter().enumerate().filter(|(index, _)| *index != lane);
        let mut held: SmallVec<[usize; 64]> =
            others.map(|(_, held)| held.load(Ordering::Relaxed)).collect();
        held.sort_unstable();
        let reserve = self.blocks / (4 * self.held.len());
        let mut left = self.blocks;
        for (index, other) in held.iter().enumerate() {
            left -= (2 * other).max(reserve).min(left / (self.held.len() - index));
        }
        left.min(self.blocks.saturating_sub(held.iter().sum())).max(MIN_BLOCKS)
    }
}

/// Where a frame lies. Later frames have higher offsets.
pub type Offset = u64;

/// What frames that came together have in common. It never leaves memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Arrival {
    pub at: Tick,
    /// Their age then, in milliseconds. Time on the wire is not in it, so it is never too high.
    pub age: u32,
    pub from: PeerIndex,
    /// The hops that a flood has left.
    pub ttl: u8,
}

impl Arrival {
    /// The age with the time that has been spent here.
    #[inline]
    pub fn age_at(&self, now: Tick) -> u32 {
        let held = now.as_nanos().saturating_sub(self.at.as_nanos()) / 1_000_000;
        self.age.saturating_add(held.min(u32::MAX.into()) as u32)
    }

    /// Whether the frames were surely published over `span` ago.
    pub fn is_older_than(&self, now: Tick, span: Duration) -> bool {
        self.birth().age(now) > span
    }

    pub fn birth(&self) -> Birth {
        Birth::new(self.at, Duration::from_millis(self.age.into()))
    }
}

/// A time by which something had been published. It may lie before this node's clock began.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Birth(i64);

impl Birth {
    pub const UNKNOWN: Self = Self(i64::MAX);

    pub fn new(now: Tick, age: Duration) -> Self {
        Self((now.as_nanos() as i64).saturating_sub(age.as_nanos().try_into().unwrap_or(i64::MAX)))
    }

    pub fn age(self, now: Tick) -> Duration {
        Duration::from_nanos((now.as_nanos() as i64).saturating_sub(self.0).max(0) as u64)
    }
}

/// A frame in retention.
#[derive(Clone, Copy)]
pub struct Held<'a> {
    pub frame: Frame<'a>,
    pub offset: Offset,
    pub arrival: Arrival,
}

#[derive(Default)]
struct Block {
    /// Frames back to back, as they are sent.
    bytes: Vec<u8>,
    /// Each holds from its place in `bytes` until the next.
    arrivals: Vec<(u32, Arrival)>,
    /// What the block has paid for beside its bytes.
    overhead: usize,
}

impl Block {
    fn written_at(&self) -> Tick {
        self.arrivals.last().map_or(Tick::ZERO, |(_, arrival)| arrival.at)
    }
}

pub struct Retention {
    budget: Budget,
    lane: usize,
    time: Duration,
    allowance: usize,
    /// The blocks before the one that is being written.
    full: VecDeque<Block>,
    open: Block,
    /// The bytes that the open block may still take.
    room: usize,
    /// The offsets at which the oldest block and the open one begin.
    start: Offset,
    open_start: Offset,
    /// When the newest of the frames that are gone had arrived.
    dropped_at: Tick,
    /// This node's own frames from this offset on do not expire before this time.
    pinned: Option<(Offset, Tick)>,
    /// Blocks that aged out, kept so that steady traffic allocates nothing.
    spare: Vec<Block>,
}

impl Retention {
    pub fn new(budget: Budget, lane: u8, time: Duration) -> Self {
        Self {
            allowance: budget.allowance(lane.into()),
            budget,
            lane: lane.into(),
            time,
            full: VecDeque::new(),
            open: Block::default(),
            room: 0,
            start: 0,
            open_start: 0,
            dropped_at: Tick::ZERO,
            pinned: None,
            spare: Vec::new(),
        }
    }

    /// Makes room for `len` bytes of frames that came together, to be added by [`Retention::push`].
    #[inline]
    pub fn prepare(&mut self, arrival: Arrival, len: usize) {
        let len = len + size_of::<(u32, Arrival)>();
        if self.room.saturating_sub(self.open.overhead) < self.open.bytes.len() + len {
            self.open_block();
        }
        let block = &mut self.open;
        // The block was last touched a whole retention ago, so each write would wait for memory.
        if let Some(ahead) = block.bytes.spare_capacity_mut().get(WRITE_AHEAD) {
            crate::io::prefetch(ahead, len.div_ceil(64));
        }
        if block.arrivals.last().is_none_or(|(_, last)| *last != arrival) {
            block.arrivals.push((block.bytes.len() as u32, arrival));
            block.overhead += size_of::<(u32, Arrival)>();
        }
    }

    /// Copies frames in, and returns their offset. A merged frame takes `span` places in its stream's
    /// log, and pays for them here.
    #[inline]
    pub fn push(&mut self, frames: &[u8], span: u8) -> Offset {
        self.open.overhead += usize::from(span - 1) * size_of::<Offset>();
        let offset = self.extent().end;
        self.open.bytes.extend_from_slice(frames);
        offset
    }

    /// What has been pushed from `offset` on, which must have been since the last `prepare`.
    #[inline]
    pub fn pushed(&mut self, offset: Offset) -> &mut [u8] {
        &mut self.open.bytes[(offset - self.open_start) as usize..]
    }

    /// Takes that back.
    pub fn unpush(&mut self, offset: Offset) {
        self.open.bytes.truncate((offset - self.open_start) as usize);
    }

    /// Writes a frame of this node's own in place, and returns its offset and length.
    #[inline]
    pub fn write(&mut self, header: &Header, extensions: &[u8], body: &[u8]) -> (Offset, u16) {
        let start = self.open.bytes.len();
        header.write(extensions, body, &mut self.open.bytes);
        (self.open_start + start as u64, (self.open.bytes.len() - start) as u16)
    }

    #[cold]
    fn open_block(&mut self) {
        self.close_block();
        self.allowance = self.budget.allowance(self.lane);
        while self.full.len() >= self.allowance {
            self.drop_oldest();
        }
        self.open = self.spare.pop().unwrap_or_default();
        self.open.bytes.reserve_exact(BLOCK_LEN);
        self.room = BLOCK_LEN;
        self.release_spares();
    }

    fn close_block(&mut self) {
        if std::mem::take(&mut self.room) > 0 {
            self.full.push_back(std::mem::take(&mut self.open));
            self.open_start += BLOCK_LEN as u64;
        }
    }

    fn drop_oldest(&mut self) {
        if let Some(mut block) = self.full.pop_front() {
            self.start += BLOCK_LEN as u64;
            self.dropped_at = block.written_at();
            block.bytes.clear();
            block.arrivals.clear();
            block.overhead = 0;
            self.spare.push(block);
        }
    }

    fn blocks(&self) -> usize {
        self.full.len() + usize::from(self.room > 0)
    }

    fn release_spares(&mut self) {
        let useful = self.blocks().div_ceil(8);
        self.spare.truncate(useful.min(self.allowance.saturating_sub(self.blocks())));
        self.budget.held[self.lane].store(self.blocks() + self.spare.len(), Ordering::Relaxed);
    }

    /// Drops what is too old, and what other lanes now need.
    pub fn expire(&mut self, now: Tick) {
        self.pinned.take_if(|(_, until)| *until <= now);
        if self.blocks() == 0 {
            return;
        }
        self.allowance = self.budget.allowance(self.lane);
        if now - self.open.written_at() > self.time {
            self.close_block();
        }
        let pin = self.pinned.map_or(Offset::MAX, |(offset, _)| offset);
        while self.full.front().is_some_and(|block| {
            let is_pinned = pin < self.start + BLOCK_LEN as u64;
            self.blocks() > self.allowance || (now - block.written_at() > self.time && !is_pinned)
        }) {
            self.drop_oldest();
        }
        self.release_spares();
    }

    /// Keeps this node's own frames from `offset` on for a whole retention time more.
    pub fn pin(&mut self, now: Tick, offset: Offset) {
        let offset = self.pinned.map_or(offset, |(earlier, _)| earlier.min(offset));
        self.pinned = Some((offset, now + self.time));
    }

    /// The offsets of all that is held.
    #[inline]
    pub fn extent(&self) -> std::ops::Range<Offset> {
        self.start..self.open_start + self.open.bytes.len() as u64
    }

    /// A time by which all that is gone had been published.
    pub fn dropped(&self) -> Birth {
        Birth::new(self.dropped_at, Duration::ZERO)
    }

    #[inline]
    fn locate(&self, offset: Offset) -> Option<(&Block, usize)> {
        let index = (offset.checked_sub(self.start)? >> OFFSET_BITS) as usize;
        Some((self.full.get(index).unwrap_or(&self.open), offset as usize % BLOCK_LEN))
    }

    /// The frames from `offset` to the end of its block.
    #[inline]
    pub fn bytes_at(&self, offset: Offset) -> Option<&[u8]> {
        self.locate(offset).and_then(|(block, start)| block.bytes.get(start..))
    }

    #[inline]
    pub fn frame(&self, offset: Offset) -> Option<Frame<'_>> {
        Frame::parse(self.bytes_at(offset)?)
    }

    #[inline]
    pub fn arrival(&self, offset: Offset) -> Option<Arrival> {
        let (block, start) = self.locate(offset)?;
        let after = block.arrivals.partition_point(|(from, _)| *from as usize <= start);
        Some(block.arrivals.get(after.checked_sub(1)?)?.1)
    }

    #[inline]
    pub fn get(&self, offset: Offset) -> Option<Held<'_>> {
        Some(Held { frame: self.frame(offset)?, offset, arrival: self.arrival(offset)? })
    }

    /// All frames from `offset` on, a block's at a time.
    pub fn frames_from(&self, offset: Offset) -> impl Iterator<Item = &[u8]> {
        let next_block = |at: &Offset| Some((at | (BLOCK_LEN as u64 - 1)) + 1);
        let starts = std::iter::successors(Some(offset.max(self.start)), next_block);
        starts.take_while(|at| *at < self.extent().end).filter_map(|at| self.bytes_at(at))
    }

    /// A frame that may still be sent. Blocks go whole, so one may be held for longer than that.
    #[inline]
    pub fn unexpired(&self, now: Tick, offset: Offset) -> Option<Held<'_>> {
        self.get(offset).filter(|held| {
            let is_pinned = |(from, until)| from <= offset && now < until;
            now <= held.arrival.at + self.time
                || (held.arrival.from == PeerIndex::NONE && self.pinned.is_some_and(is_pinned))
        })
    }

    /// Fetches a frame whose turn is coming.
    #[inline]
    pub fn prefetch(&self, offset: Offset) {
        if let Some(start) = self.bytes_at(offset).and_then(<[u8]>::first) {
            crate::io::prefetch(start, 2);
        }
    }

    /// How far a frame has moved toward being overwritten, in 256ths.
    #[inline]
    pub fn wear(&self, offset: Offset) -> u64 {
        let behind = self.open_start.saturating_sub(offset).div_ceil(BLOCK_LEN as u64);
        behind * 256 / self.allowance as u64
    }

    pub fn bytes(&self) -> usize {
        (self.blocks() + self.spare.len()) * BLOCK_LEN
    }

    /// How far back it goes.
    pub fn reach(&self, now: Tick) -> Duration {
        let oldest = self.full.front().unwrap_or(&self.open).arrivals.first();
        oldest.map_or(Duration::ZERO, |(_, arrival)| now - arrival.at).min(self.time)
    }
}

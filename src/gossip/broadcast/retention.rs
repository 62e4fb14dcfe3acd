//! Recent frames, in the order they arrived. Sending, repair, catching up and delivery all read
//! from here, so a slow neighbour or subscriber costs no memory.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use crossbeam::utils::CachePadded;
use smallvec::SmallVec;

use super::frame::{Frame, Head};
use crate::time::Tick;

const OFFSET_BITS: u32 = 16;
const BLOCK_LEN: usize = 1 << OFFSET_BITS;
const MIN_BLOCKS: usize = 2;
const WRITE_AHEAD: usize = 2048;
/// The [`Retention::wear`] of a frame that is half way to being overwritten.
pub const HALF_WORN: u64 = 128;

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

/// Where a frame lies. Later frames have higher positions, and zero is no frame's.
pub type Position = u64;

/// Precedes each frame in a block. It never leaves memory.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
struct Label {
    arrived_at: u64,
    from: u16,
    len: u16,
}

/// A frame in retention.
#[derive(Clone, Copy)]
pub struct Held<'a> {
    pub frame: Frame<'a>,
    pub position: Position,
    pub arrived_at: Tick,
    /// The peer that it came from.
    pub from: u16,
}

impl Held<'_> {
    /// The frame's age in milliseconds, with the time that it has spent here.
    #[inline]
    pub fn age(&self, now: Tick) -> u32 {
        let held = now.as_nanos().saturating_sub(self.arrived_at.as_nanos()) / 1_000_000;
        self.frame.head.age.get().saturating_add(held.min(u32::MAX.into()) as u32)
    }
}

struct Block {
    bytes: Vec<u8>,
    frames: u64,
    opened_at: Tick,
    written_at: Tick,
}

pub struct Retention {
    budget: Budget,
    lane: usize,
    allowance: usize,
    blocks: VecDeque<Block>,
    first_block: u64,
    /// Blocks that aged out, kept so that steady traffic allocates nothing.
    spare: Vec<Vec<u8>>,
    /// Frames ever appended, and those of them that are gone.
    pub appended: u64,
    pub dropped: u64,
}

impl Retention {
    pub fn new(budget: Budget, lane: u8) -> Self {
        let (lane, blocks, spare) = (lane.into(), VecDeque::new(), Vec::new());
        Self {
            allowance: budget.allowance(lane),
            budget,
            lane,
            blocks,
            first_block: 1,
            spare,
            appended: 0,
            dropped: 0,
        }
    }

    /// Copies a frame in, and returns its position and the copy's head.
    #[inline]
    pub fn append(&mut self, now: Tick, from: u16, frame: Frame<'_>) -> (Position, &mut Head) {
        // A merged frame takes many places in its stream's window, and pays for them here.
        let padding = (usize::from(frame.head.span) - 1) * size_of::<Position>();
        let len = size_of::<Label>() + frame.bytes.len() + padding;
        if self.blocks.back().is_none_or(|block| block.bytes.len() + len > BLOCK_LEN) {
            self.open_block(now);
        }
        let number = self.first_block + self.blocks.len() as u64 - 1;
        let block = self.blocks.back_mut().expect("a block was just opened");
        let offset = block.bytes.len();
        // The block was last touched a whole retention ago, so each write would wait for memory.
        if let Some(ahead) = block.bytes.spare_capacity_mut().get(WRITE_AHEAD) {
            crate::io::prefetch(ahead, len.div_ceil(64));
        }
        let label = Label { arrived_at: now.as_nanos(), from, len: frame.bytes.len() as u16 };
        block.bytes.extend_from_slice(bytemuck::bytes_of(&label));
        block.bytes.extend_from_slice(frame.bytes);
        if padding > 0 {
            block.bytes.resize(offset + len, 0);
        }
        (block.frames, block.written_at) = (block.frames + 1, now);
        self.appended += 1;
        (
            number << OFFSET_BITS | offset as u64,
            Head::of(&mut block.bytes[offset + size_of::<Label>()..]),
        )
    }

    #[cold]
    fn open_block(&mut self, now: Tick) {
        self.allowance = self.budget.allowance(self.lane);
        while self.blocks.len() >= self.allowance {
            self.drop_oldest();
        }
        let mut bytes = self.spare.pop().unwrap_or_else(|| Vec::with_capacity(BLOCK_LEN));
        bytes.clear();
        self.blocks.push_back(Block { bytes, frames: 0, opened_at: now, written_at: now });
        self.release_spares();
    }

    fn drop_oldest(&mut self) {
        if let Some(block) = self.blocks.pop_front() {
            self.first_block += 1;
            self.dropped += block.frames;
            self.spare.push(block.bytes);
        }
    }

    fn release_spares(&mut self) {
        let useful = self.blocks.len().div_ceil(8);
        self.spare.truncate(useful.min(self.allowance.saturating_sub(self.blocks.len())));
        self.budget.held[self.lane].store(self.blocks.len() + self.spare.len(), Ordering::Relaxed);
    }

    /// Drops what is older than `time`, and what other lanes now need.
    pub fn expire(&mut self, now: Tick, time: Duration) {
        if self.blocks.is_empty() {
            return;
        }
        self.allowance = self.budget.allowance(self.lane);
        while self.blocks.len() > self.allowance
            || self.blocks.front().is_some_and(|block| now - block.written_at > time)
        {
            self.drop_oldest();
        }
        self.release_spares();
    }

    #[inline]
    pub fn has(&self, position: Position) -> bool {
        position >> OFFSET_BITS >= self.first_block
    }

    #[inline]
    pub fn get(&self, position: Position) -> Option<Held<'_>> {
        let block =
            self.blocks.get((position >> OFFSET_BITS).checked_sub(self.first_block)? as usize)?;
        let (label, rest) = block
            .bytes
            .get(position as usize % BLOCK_LEN..)?
            .split_at_checked(size_of::<Label>())?;
        let label: &Label = bytemuck::from_bytes(label);
        let frame = Frame::trusted(rest.get(..label.len.into())?)?;
        Some(Held {
            frame,
            position,
            arrived_at: Tick::from_nanos(label.arrived_at),
            from: label.from,
        })
    }

    /// Fetches a frame whose turn is coming.
    #[inline]
    pub fn look_ahead(&self, position: Position) {
        let block = (position >> OFFSET_BITS)
            .checked_sub(self.first_block)
            .and_then(|index| self.blocks.get(index as usize));
        if let Some(start) = block.and_then(|block| block.bytes.get(position as usize % BLOCK_LEN))
        {
            crate::io::prefetch(start, 3);
        }
    }

    /// How far the frame has moved toward being overwritten, in 256ths.
    #[inline]
    pub fn wear(&self, position: Position) -> u64 {
        let behind = (self.first_block + self.blocks.len() as u64)
            .saturating_sub((position >> OFFSET_BITS) + 1);
        if behind == 0 { 0 } else { behind * 256 / self.allowance as u64 }
    }

    pub fn bytes(&self) -> usize {
        (self.blocks.len() + self.spare.len()) * BLOCK_LEN
    }

    pub fn reach(&self, now: Tick) -> Duration {
        self.blocks.front().map_or(Duration::ZERO, |block| now - block.opened_at)
    }
}

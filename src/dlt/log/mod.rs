//! The rolling block log: the newest blocks of one chain, in segments that are dropped whole.
//!
//! Nothing waits for the disk, because every block can be fetched again. Whatever a crash leaves,
//! opening keeps the newest run of blocks whose checksums and parent ids hold.

mod directory;
mod segment;

use std::collections::VecDeque;
use std::io;
use std::ops::RangeInclusive;
use std::path::Path;

use directory::Directory;
pub use segment::Segment;

use super::wire::{Block, BlockId};

const SEGMENT_BLOCKS: usize = 8192;
const SEGMENT_BYTES: usize = 32 << 20;
/// The most that a log without a directory holds.
const MEMORY_BYTES: usize = 256 << 20;

/// Consecutive blocks, of which the oldest give way to new ones.
pub struct BlockLog {
    directory: Option<Directory>,
    /// None is empty.
    segments: VecDeque<Segment>,
    /// Blocks before this number no longer count, though their segment may still be there.
    earliest: u32,
    capacity: u32,
}

impl BlockLog {
    /// A log of up to `capacity` blocks that is lost when it is dropped.
    pub fn in_memory(capacity: u32) -> Self {
        Self { directory: None, segments: VecDeque::new(), earliest: 0, capacity: capacity.max(1) }
    }

    /// Opens or creates the log in the directory `path`, and repairs what a crash left there.
    pub fn open(path: &Path, capacity: u32) -> io::Result<Self> {
        Self::recover(path, capacity).map_err(|error| in_log(path, &error))
    }

    fn recover(path: &Path, capacity: u32) -> io::Result<Self> {
        let mut directory = Directory::lock(path)?;
        let mut log = Self::in_memory(capacity);
        let firsts = directory.list()?;
        for first in &firsts {
            let segment = directory.scan(*first)?;
            if segment.ids.is_empty() {
                continue;
            }
            if log.head().is_some_and(|head| head != segment.previous) {
                tracing::warn!(
                    "the block log is damaged before block {first} and now begins there"
                );
                log.segments.clear();
            }
            log.segments.push_back(segment);
        }
        for first in firsts {
            if log.segments.binary_search_by_key(&first, Segment::first).is_err() {
                directory.remove(first)?;
            }
        }
        if let Some(last) = log.segments.back() {
            directory.truncate(last)?;
        }
        log.directory = Some(directory);
        log.roll()?;
        Ok(log)
    }

    /// The numbers of the blocks that it holds.
    pub fn span(&self) -> Option<RangeInclusive<u32>> {
        Some(self.earliest..=self.segments.back()?.next() - 1)
    }

    /// The id of the block with this number.
    pub fn id(&self, number: u32) -> Option<BlockId> {
        self.locate(number).map(|(segment, position)| self.segments[segment].ids[position])
    }

    /// Adds a block, which must be the child of the newest, if there is one.
    pub fn append(&mut self, block: &Block<'_>) -> io::Result<()> {
        if self.head().is_some_and(|head| head != block.previous) {
            let problem = "the block does not follow the newest in the log";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, problem));
        }
        let has_room = |last: &mut Segment| {
            last.ids.len() < SEGMENT_BLOCKS && last.end().offset() < SEGMENT_BYTES
        };
        let mut last = (self.segments.pop_back_if(has_room))
            .unwrap_or_else(|| Segment { previous: block.previous, ..Segment::default() });
        let written = self.extend(&mut last, block);
        if !last.ids.is_empty() {
            self.segments.push_back(last);
        }
        written?;
        if let Err(error) = self.roll() {
            tracing::warn!("cannot remove old blocks from {error}");
        }
        Ok(())
    }

    /// How many blocks [`BlockLog::prepend`] would take.
    pub fn room_for_history(&self) -> u32 {
        let (Some(first), Some(last)) = (self.segments.front(), self.segments.back()) else {
            return 0;
        };
        if first.first() < self.earliest || self.memory_bytes() + SEGMENT_BYTES > MEMORY_BYTES {
            return 0;
        }
        self.capacity.saturating_sub(last.next() - self.earliest).min(self.earliest - 1)
    }

    /// Adds consecutive blocks, oldest first, that lead up to the earliest. They make a segment.
    pub fn prepend(&mut self, blocks: &[Block<'_>]) -> io::Result<()> {
        let Some(oldest) = blocks.first() else { return Ok(()) };
        let parents = blocks[1..].iter().map(|block| block.previous);
        let parents = parents.chain(self.segments.front().map(|first| first.previous));
        if blocks.len() > self.room_for_history() as usize
            || !parents.eq(blocks.iter().map(Block::id))
        {
            let problem = "the blocks do not fit before the earliest in the log";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, problem));
        }
        let mut segment = Segment { previous: oldest.previous, ..Segment::default() };
        if let Err(error) = blocks.iter().try_for_each(|block| self.extend(&mut segment, block)) {
            // Opening the log removes whatever this leaves.
            let _ = self.on_disk(|directory| directory.remove(segment.first()));
            return Err(error);
        }
        self.earliest = segment.first();
        self.segments.push_front(segment);
        Ok(())
    }

    fn extend(&mut self, segment: &mut Segment, block: &Block<'_>) -> io::Result<()> {
        let mark = segment.end().after(block.bytes);
        self.on_disk(|directory| directory.append(segment, block.bytes, mark))?;
        segment.ids.push(block.id());
        segment.marks.push(mark);
        if self.directory.is_none() {
            segment.memory.extend_from_slice(block.bytes);
        }
        Ok(())
    }

    /// Appends to `out` the blocks with these numbers, from the first, while they are held and fit
    /// in `max_bytes`, and returns how many. The first need not fit.
    ///
    /// Blocks that fail their checksum are not handed out, and the log then begins after them.
    pub fn read(
        &mut self,
        numbers: RangeInclusive<u32>,
        max_bytes: usize,
        out: &mut Vec<u8>,
    ) -> io::Result<u32> {
        let (mut next, before) = (*numbers.start(), out.len());
        while let Some((at, position)) = self.locate(next).filter(|_| next <= *numbers.end()) {
            let segment = &self.segments[at];
            let (start, room) =
                (segment.start_of(position), max_bytes.saturating_sub(out.len() - before));
            let fit = segment.marks[position..]
                .partition_point(|end| end.offset() - start.offset() <= room);
            let count =
                fit.max(usize::from(out.len() == before)).min((numbers.end() - next) as usize + 1);
            if count == 0 {
                break;
            }
            next += count as u32;
            let end = segment.start_of(position + count);
            let Some(directory) = &mut self.directory else {
                out.extend_from_slice(&segment.memory[start.offset()..end.offset()]);
                continue;
            };
            let filled = out.len();
            out.resize(filled + end.offset() - start.offset(), 0);
            let error = match directory.read(segment.first(), start.offset(), &mut out[filled..]) {
                Ok(()) if start.leads_to(&out[filled..], end) => continue,
                Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => error,
                _ => {
                    self.earliest = next;
                    io::Error::new(
                        io::ErrorKind::InvalidData,
                        format!("damage before block {next}"),
                    )
                }
            };
            let error = in_log(directory.path(), &error);
            out.truncate(before);
            return self.roll().and(Err(error));
        }
        Ok(next - numbers.start())
    }

    /// Forgets the blocks after number `keep`. Zero empties the log.
    pub fn rewind(&mut self, keep: u32) -> io::Result<()> {
        let keep = if keep < self.earliest { 0 } else { keep };
        while let Some(last) = self.segments.pop_back_if(|last| last.first() > keep) {
            self.on_disk(|directory| directory.remove(last.first()))?;
        }
        let Some(mut last) = self.segments.pop_back() else {
            self.earliest = 0;
            return Ok(());
        };
        let kept = (keep - last.first()) as usize + 1;
        last.ids.truncate(kept);
        last.marks.truncate(kept);
        last.memory.truncate(last.end().offset());
        let truncated = self.on_disk(|directory| directory.truncate(&last));
        self.segments.push_back(last);
        truncated
    }

    fn head(&self) -> Option<BlockId> {
        self.segments.back()?.ids.last().copied()
    }

    /// The segment that holds a block, and the block's position in it.
    fn locate(&self, number: u32) -> Option<(usize, usize)> {
        // Nearly every look-up is for a recent block.
        let last = self.segments.len().checked_sub(1)?;
        let at = match self.segments[last].first() {
            first if first <= number => last,
            _ => self.segments.partition_point(|segment| segment.next() <= number),
        };
        let segment = &self.segments[at];
        (self.earliest <= number && number < segment.next())
            .then(|| (at, (number - segment.first()) as usize))
    }

    /// Drops what no longer fits.
    fn roll(&mut self) -> io::Result<()> {
        let (Some(first), Some(last)) = (self.segments.front(), self.segments.back()) else {
            return Ok(());
        };
        self.earliest =
            self.earliest.max(first.first()).max(last.next().saturating_sub(self.capacity));
        if self.directory.is_none() && self.memory_bytes() > MEMORY_BYTES {
            self.earliest = self.earliest.max(first.next());
        }
        while let Some(old) = self.segments.pop_front_if(|old| old.next() <= self.earliest) {
            if self.segments.is_empty() {
                self.earliest = 0;
            }
            self.on_disk(|directory| directory.remove(old.first()))?;
        }
        Ok(())
    }

    fn memory_bytes(&self) -> usize {
        self.segments.iter().map(|segment| segment.memory.len()).sum()
    }

    fn on_disk(&mut self, act: impl FnOnce(&mut Directory) -> io::Result<()>) -> io::Result<()> {
        let Some(directory) = &mut self.directory else { return Ok(()) };
        act(directory).map_err(|error| in_log(directory.path(), &error))
    }
}

fn in_log(path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("the block log in {}: {error}", path.display()))
}

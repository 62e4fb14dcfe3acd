//! One segment of the block log, and its format.
//!
//! `N.blocks` holds blocks back to back, exactly as they go on the wire, so a range is one read.
//! `N.index` holds a header and, for each block, where it ends and the CRC-32C of the segment up to
//! there, so any range is also one checksum.

use std::io;

use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::dlt::wire::{Block, BlockId};

const MAGIC: [u8; 8] = *b"BRUITDLT";
const VERSION: u32 = 1;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Header {
    magic: [u8; 8],
    version: U32,
    first: U32,
    checksum: U32,
}

impl Header {
    pub fn new(first: u32) -> Self {
        let (version, first) = (VERSION.into(), first.into());
        let mut header = Self { magic: MAGIC, version, first, checksum: U32::ZERO };
        header.checksum = header.compute_checksum().into();
        header
    }

    fn compute_checksum(&self) -> u32 {
        crc32c::crc32c(&self.as_bytes()[..size_of::<Self>() - size_of::<U32>()])
    }
}

/// The boundary after a block.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Mark {
    end: U32,
    checksum: U32,
}

impl Mark {
    pub fn offset(self) -> usize {
        self.end.get() as usize
    }

    /// The mark that follows this one by `bytes`.
    pub fn after(self, bytes: &[u8]) -> Self {
        let checksum = crc32c::crc32c_append(self.checksum.get(), bytes).into();
        Self { end: self.end + bytes.len() as u32, checksum }
    }

    /// Whether `bytes` are what lies between this mark and `next`.
    pub fn leads_to(self, bytes: &[u8], next: Self) -> bool {
        self.after(bytes).checksum == next.checksum
    }
}

/// Consecutive blocks that share a pair of files.
#[derive(Debug, Default)]
pub struct Segment {
    /// The parent of the first block.
    pub(super) previous: BlockId,
    /// The ids of the blocks.
    pub ids: Vec<BlockId>,
    pub(super) marks: Vec<Mark>,
    /// The blocks, in a log that has no directory.
    pub(super) memory: Vec<u8>,
}

impl Segment {
    /// Reads the contents of a segment's two files, up to the first block that is torn or damaged.
    /// The only error is a format from a later release, which must be left alone.
    pub fn scan(index: &[u8], blocks: &[u8]) -> io::Result<Self> {
        let mut segment = Self::default();
        let Ok((header, marks)) = Header::ref_from_prefix(index) else { return Ok(segment) };
        if header.magic != MAGIC || header.checksum != header.compute_checksum() {
            return Ok(segment);
        }
        if header.version != VERSION {
            let problem = format!("format {} is newer than this release reads", header.version);
            return Err(io::Error::new(io::ErrorKind::Unsupported, problem));
        }
        for mark in marks.as_chunks::<{ size_of::<Mark>() }>().0 {
            let (start, end): (_, Mark) = (segment.end(), zerocopy::transmute!(*mark));
            let bytes = blocks.get(start.offset()..end.offset());
            let bytes = bytes.filter(|bytes| start.leads_to(bytes, end));
            let Some(block) = bytes.and_then(|bytes| Block::opaque(bytes).ok()) else { break };
            // Checksums run on, so two blocks whose mark was lost would pass for one. No block holds
            // its own id, and the next one starts with it.
            let id = block.id();
            if bytes.is_some_and(|bytes| memchr::memmem::find(bytes, &id.0).is_some()) {
                break;
            }
            match segment.ids.last() {
                Some(parent) if *parent == block.previous => {}
                None if header.first == block.number() => segment.previous = block.previous,
                _ => break,
            }
            segment.ids.push(id);
            segment.marks.push(end);
        }
        Ok(segment)
    }

    pub(super) fn first(&self) -> u32 {
        self.previous.number() + 1
    }

    /// The number that the next block would have.
    pub(super) fn next(&self) -> u32 {
        self.first() + self.ids.len() as u32
    }

    /// The boundary before the block at `position`.
    pub(super) fn start_of(&self, position: usize) -> Mark {
        position.checked_sub(1).map_or_else(Mark::default, |before| self.marks[before])
    }

    pub(super) fn end(&self) -> Mark {
        self.start_of(self.marks.len())
    }

    pub(super) fn index_len(&self) -> u64 {
        (size_of::<Header>() + self.marks.as_bytes().len()) as u64
    }
}

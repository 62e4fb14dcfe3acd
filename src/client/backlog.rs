//! What waits for one client beyond its socket's queue. A large message is held once for all.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use smallvec::SmallVec;

const CHUNK: usize = 64 << 10;
const SPARE_CHUNKS: usize = 32;
/// The most pieces in one write.
const MAX_SLICES: usize = 32;

/// The bytes that a shard's bodies hold.
#[derive(Clone, Default)]
pub(super) struct Bodies(Arc<AtomicUsize>);

impl Bodies {
    pub fn bytes(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }

    pub fn share(&self, parts: &[&[u8]]) -> Arc<Body> {
        let bytes = parts.concat();
        self.0.fetch_add(bytes.len(), Ordering::Relaxed);
        Arc::new(Body { bytes, account: self.clone() })
    }
}

/// What follows a message's line, which is the same for every subscriber.
pub(super) struct Body {
    bytes: Vec<u8>,
    account: Bodies,
}

impl Drop for Body {
    fn drop(&mut self) {
        self.account.0.fetch_sub(self.bytes.len(), Ordering::Relaxed);
    }
}

/// A body from some offset on, since not every client takes the headers.
#[derive(Clone)]
pub(super) struct Tail(pub Arc<Body>, pub usize);

impl Tail {
    pub fn bytes(&self) -> &[u8] {
        &self.0.bytes[self.1..]
    }
}

/// Whole messages, so that a slow consumer can be cut off between two.
struct Chunk {
    bytes: Vec<u8>,
    tail: Option<Tail>,
    writes: u64,
}

impl Chunk {
    fn parts(&self) -> [&[u8]; 2] {
        [&self.bytes, self.tail.as_ref().map_or(&[], Tail::bytes)]
    }
}

/// Emptied chunks, kept so that steady traffic allocates nothing.
#[derive(Default)]
pub(super) struct SpareChunks(Vec<Vec<u8>>);

#[derive(Default)]
pub(super) struct Backlog {
    chunks: VecDeque<Chunk>,
    /// How much of the first chunk has left.
    sent: usize,
    len: usize,
    /// The chunks' own memory, without the bodies.
    own: usize,
}

impl Backlog {
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn own_bytes(&self) -> usize {
        self.own
    }

    /// Adds `count` messages or lines: what `append` writes in about `len` bytes, and then `tail`.
    #[inline]
    pub fn push(
        &mut self,
        spares: &mut SpareChunks,
        (count, len): (usize, usize),
        append: impl FnOnce(&mut Vec<u8>),
        tail: Option<Tail>,
    ) {
        let is_full = |last: &Chunk| last.tail.is_some() || last.bytes.len() + len > CHUNK;
        if self.chunks.back().is_none_or(is_full) {
            let bytes = if tail.is_none() { spares.0.pop() } else { None }.unwrap_or_default();
            self.own += size_of::<Chunk>() + bytes.capacity();
            self.chunks.push_back(Chunk { bytes, tail: None, writes: 0 });
        }
        let chunk = self.chunks.back_mut().expect("one has just been added");
        let (before, capacity) = (chunk.bytes.len(), chunk.bytes.capacity());
        if before + len > capacity {
            chunk.bytes.reserve_exact(len.max((2 * capacity).min(CHUNK).saturating_sub(before)));
        }
        append(&mut chunk.bytes);
        self.len += chunk.bytes.len() - before + tail.as_ref().map_or(0, |it| it.bytes().len());
        self.own += chunk.bytes.capacity() - capacity;
        (chunk.tail, chunk.writes) = (tail, chunk.writes + count as u64);
    }

    /// The first bytes, up to `most`, and how many they are.
    pub fn front(&self, most: usize) -> (SmallVec<[IoSlice<'_>; MAX_SLICES]>, usize) {
        let (mut slices, mut skip, mut len) = (SmallVec::new(), self.sent, 0);
        for part in self.chunks.iter().flat_map(Chunk::parts) {
            let rest = part.get(skip..).unwrap_or_default();
            skip = skip.saturating_sub(part.len());
            if let rest @ [_, ..] = &rest[..rest.len().min(most - len)] {
                slices.push(IoSlice::new(rest));
                len += rest.len();
            }
            if len == most || slices.len() == MAX_SLICES {
                break;
            }
        }
        (slices, len)
    }

    /// Takes `len` bytes off the front.
    pub fn advance(&mut self, spares: &mut SpareChunks, len: usize) {
        (self.len, self.sent) = (self.len - len, self.sent + len);
        let whole = |chunk: &Chunk| chunk.parts().iter().map(|part| part.len()).sum::<usize>();
        while let Some(mut chunk) = self.chunks.pop_front_if(|first| whole(first) <= self.sent) {
            self.sent -= whole(&chunk);
            self.own -= size_of::<Chunk>() + chunk.bytes.capacity();
            if chunk.bytes.capacity() <= 2 * CHUNK && spares.0.len() < SPARE_CHUNKS {
                chunk.bytes.clear();
                spares.0.push(chunk.bytes);
            }
        }
        if self.is_empty() {
            self.chunks.shrink_to(8);
        }
    }

    /// Throws away each chunk that has not begun to leave, or all of them, and says how many
    /// messages and lines they held.
    pub fn discard(&mut self, keeps_begun: bool) -> u64 {
        let kept = self.chunks.pop_front_if(|_| keeps_begun && self.sent > 0);
        let mut old = std::mem::take(self);
        if let Some(chunk) = kept {
            self.len = chunk.parts().iter().map(|part| part.len()).sum::<usize>() - old.sent;
            (self.sent, self.own) = (old.sent, size_of::<Chunk>() + chunk.bytes.capacity());
            self.chunks.push_back(chunk);
        }
        old.chunks.drain(..).map(|chunk| chunk.writes).sum()
    }
}

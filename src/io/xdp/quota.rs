//! Bounds the frames that a node can hold, so that one that has stalled cannot starve the host.
//!
//! In zero-copy mode the device receives everybody's traffic into the node's frames. If those all
//! come to wait for the node, the queue is dead. If the receive ring fills, Intel's drivers stop at
//! the frame that does not fit. So the XDP program counts what it hands over, and at a limit that
//! only a running shard moves it drops the node's datagrams, whose frames the driver then reuses.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::io::buffers::Pages;

/// Each queue's record has a cache line to itself, with these three words.
pub(super) const RECORD_BYTES: usize = 64;
pub(super) const TAKEN: i16 = 0;
pub(super) const LIMIT: i16 = 8;
pub(super) const DROPPED: i16 = 16;

/// One queue's record in the program's map.
pub(super) struct Quota {
    records: Arc<Pages>,
    start: usize,
}

impl Quota {
    /// # Safety
    /// `records` must be the mapped array of records, with one for `queue`.
    pub unsafe fn new(records: Arc<Pages>, queue: u32) -> Self {
        Self { records, start: queue as usize * RECORD_BYTES }
    }

    #[inline]
    fn word(&self, offset: i16) -> &AtomicU64 {
        // SAFETY: the record holds this aligned word, which the program reads or adds to atomically.
        unsafe { AtomicU64::from_ptr(self.records.pointer(self.start + offset as usize).cast()) }
    }

    /// Lets the program hand over as many more frames as `room` returns.
    ///
    /// The count is read first, so however long the caller is paused, the limit errs low. Frames
    /// that the driver has yet to publish are missed, but those are at most one poll's worth.
    #[inline]
    pub fn grant(&self, room: impl FnOnce() -> u32) {
        let limit = self.word(TAKEN).load(Acquire) + u64::from(room());
        if self.word(LIMIT).load(Relaxed) != limit {
            self.word(LIMIT).store(limit, Release);
        }
    }

    /// How many datagrams the program has dropped at the limit.
    pub fn dropped(&self) -> u64 {
        self.word(DROPPED).load(Relaxed)
    }
}

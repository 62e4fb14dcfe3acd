//! Buffers lent to the kernel through a provided-buffer ring.

use std::io;
use std::sync::atomic::{AtomicU16, Ordering};

use io_uring::IoUring;
use io_uring::types::BufRingEntry;

use crate::io::buffers::{Appetite, BATCH, BUFFER_BYTES, Pages};

/// Each buffer is spare, lent to the kernel, or filled and waiting to be read.
///
/// How many are out at once is what bounds a turn's input: the rest stays in the sockets.
pub(super) struct Pool {
    buffers: Pages,
    ring: Pages,
    tail: u16,
    /// Last in, first out, so that a busy loop keeps to the few that are in the cache.
    spare: Vec<u16>,
    appetite: Appetite,
}

impl Pool {
    /// # Safety
    /// The pool must outlive every operation that selects from `group`.
    pub unsafe fn register(uring: &IoUring, group: u16) -> io::Result<Self> {
        let ring = Pages::new(BATCH * size_of::<BufRingEntry>())?;
        let address = ring.pointer(0) as u64;
        // SAFETY: the ring is page-aligned and holds `BATCH` entries. The caller keeps it alive.
        unsafe { uring.submitter().register_buf_ring_with_flags(address, BATCH as u16, group, 0) }?;
        let buffers = Pages::new(BATCH * BUFFER_BYTES)?;
        let spare = (0..BATCH as u16).rev().collect();
        Ok(Self { buffers, ring, tail: 0, spare, appetite: Appetite::new() })
    }

    /// How many buffers are lent or filled.
    pub fn out(&self) -> usize {
        BATCH - self.spare.len()
    }

    /// Lends the kernel enough for one turn.
    pub fn replenish(&mut self) {
        let entries = self.ring.pointer(0).cast::<BufRingEntry>();
        while self.out() < self.appetite.receives()
            && let Some(id) = self.spare.pop()
        {
            // SAFETY: the index is in the ring, which has an entry for every buffer, so the kernel
            // is done with this one. It reads the ring only while this thread is in a call.
            let entry = unsafe { &mut *entries.add(usize::from(self.tail) % BATCH) };
            entry.set_addr(self.buffers.pointer(usize::from(id) * BUFFER_BYTES) as u64);
            entry.set_len(BUFFER_BYTES as u32);
            entry.set_bid(id);
            self.tail = self.tail.wrapping_add(1);
        }
        // SAFETY: `entries` is the start of the ring, whose tail is an aligned `u16`.
        let tail = unsafe { AtomicU16::from_ptr(BufRingEntry::tail(entries).cast_mut()) };
        tail.store(self.tail, Ordering::Release);
    }

    /// Takes back the buffer that a completion named, with the `len` bytes that it holds.
    #[inline]
    pub fn take(&mut self, id: u16, len: usize) -> &mut [u8] {
        self.spare.push(id);
        self.appetite.record(len);
        // SAFETY: the kernel has given the buffer back, and `replenish` cannot lend it again
        // while `self` is borrowed.
        unsafe { self.buffers.slice(usize::from(id) * BUFFER_BYTES, len) }
    }
}

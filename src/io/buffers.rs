//! Receive buffers, shared by all of a shard's sockets.

use std::io;
use std::num::NonZeroUsize;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

use nix::sys::mman::{self, MapFlags, MmapAdvise, ProtFlags};

/// Holds the longest UDP payload after io_uring's headers. It is an odd number of cache lines, so
/// that the starts of the buffers do not all compete for one cache set.
pub(super) const BUFFER_BYTES: usize = (64 << 10) + 5 * 64;
/// The most receives of one kind in a turn.
pub(super) const BATCH: usize = 64;
/// The input that one turn aims for. With less, more sends carry the short end of a train. With more,
/// five copies of it would not fit a shard's outbox.
pub(super) const TURN_BYTES: usize = 384 << 10;

/// A mapping that the kernel reads and writes too.
pub(super) struct Pages {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: the mapping belongs to this value alone, and to no thread in particular.
unsafe impl Send for Pages {}

// SAFETY: a shared reference gives out only raw pointers.
unsafe impl Sync for Pages {}

impl Pages {
    /// Zeroed memory that takes no room until it is touched.
    pub fn new(len: usize) -> io::Result<Self> {
        let size = NonZeroUsize::new(len).ok_or(io::ErrorKind::InvalidInput)?;
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: a new anonymous mapping, at an address of the kernel's choice, aliases nothing.
        let start = unsafe { mman::mmap_anonymous(None, size, access, MapFlags::MAP_PRIVATE) }?;
        // A huge page would make one small datagram cost 2 MiB. Kernels without them refuse this.
        // SAFETY: the advice covers the mapping just made and does not change its contents.
        let _ = unsafe { mman::madvise(start, len, MmapAdvise::MADV_NOHUGEPAGE) };
        Ok(Self { start: start.cast(), len })
    }

    /// Memory that belongs to the kernel object behind `fd`.
    pub fn shared(fd: BorrowedFd<'_>, offset: i64, len: usize) -> io::Result<Self> {
        let size = NonZeroUsize::new(len).ok_or(io::ErrorKind::InvalidInput)?;
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: a new mapping, at an address of the kernel's choice, overlaps no Rust value.
        let start = unsafe { mman::mmap(None, size, access, MapFlags::MAP_SHARED, fd, offset) }?;
        Ok(Self { start: start.cast(), len })
    }

    /// The address of the byte at `offset`, for the kernel.
    #[inline]
    pub fn pointer(&self, offset: usize) -> *mut u8 {
        self.start.as_ptr().wrapping_add(offset)
    }

    /// # Safety
    /// The kernel must not write to these bytes while they are borrowed.
    #[inline]
    pub unsafe fn slice(&mut self, offset: usize, len: usize) -> &mut [u8] {
        assert!(offset <= self.len && len <= self.len - offset);
        // SAFETY: the range lies in the mapping, and `&mut self` keeps other borrows away.
        unsafe { std::slice::from_raw_parts_mut(self.pointer(offset), len) }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and no borrow of it outlives `self`.
        let _ = unsafe { mman::munmap(self.start.cast(), self.len) };
    }
}

/// How many receives make about [`TURN_BYTES`], going by the size of recent ones.
pub(super) struct Appetite {
    mean_bytes: usize,
}

impl Appetite {
    pub fn new() -> Self {
        Self { mean_bytes: BUFFER_BYTES }
    }

    #[inline]
    pub fn record(&mut self, bytes: usize) {
        self.mean_bytes = (self.mean_bytes * 7 + bytes) / 8;
    }

    pub fn receives(&self) -> usize {
        (TURN_BYTES / self.mean_bytes.max(1)).clamp(4, BATCH)
    }
}

//! The table's memory: zeroed pages that cost nothing until they are written.
#![allow(unsafe_code)]

use std::io;
use std::num::NonZeroUsize;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;

use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap_anonymous, munmap};

use super::WAYS;
use super::bucket::Bucket;

pub(super) type Row = Bucket<AtomicU64, WAYS>;

/// Mapped directly, since an allocator may write the zeroes itself.
pub(super) struct Rows(NonNull<[Row]>);

// SAFETY: the mapping is owned, and holds only atomics.
unsafe impl Send for Rows {}
// SAFETY: as above.
unsafe impl Sync for Rows {}

impl Rows {
    pub fn new(count: usize) -> io::Result<Self> {
        let bytes = count.checked_mul(size_of::<Row>()).and_then(NonZeroUsize::new);
        let bytes = bytes.ok_or(io::ErrorKind::OutOfMemory)?;
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: a new private mapping, at an address that the kernel picks, overlaps nothing.
        let start = unsafe { mmap_anonymous(None, bytes, access, MapFlags::MAP_PRIVATE) }?;
        // Keys fall all over the table, and with small pages each would miss the TLB. A kernel
        // without huge pages refuses the advice, and is only slower.
        // SAFETY: the advice is for the mapping just made, and changes none of its content.
        let _ = unsafe { madvise(start, bytes.get(), MmapAdvise::MADV_HUGEPAGE) };
        Ok(Self(NonNull::slice_from_raw_parts(start.cast(), count)))
    }

    /// Gives the pages back, after which they read as zeroes.
    pub fn clear(&self) {
        // SAFETY: the range is this mapping. It holds only atomics, for which zeroes are valid
        // whenever they appear.
        let _ = unsafe {
            madvise(self.0.cast(), size_of_val(self.as_slice()), MmapAdvise::MADV_DONTNEED)
        };
    }

    /// Kernels before 6.1 refuse this, and are only slower.
    pub fn collapse(&self) {
        const MADV_COLLAPSE: libc::c_int = 25;
        // SAFETY: the range is this mapping, and the advice changes none of its content.
        unsafe {
            libc::madvise(self.0.as_ptr().cast(), size_of_val(self.as_slice()), MADV_COLLAPSE)
        };
    }

    #[inline]
    pub fn as_slice(&self) -> &[Row] {
        // SAFETY: the mapping is page-aligned and lives as long as `self`; zeroes are valid atomics.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for Rows {
    fn drop(&mut self) {
        let bytes = size_of_val(self.as_slice());
        // SAFETY: this is the mapping that `new` made, and no borrow of it outlives `self`.
        let _ = unsafe { munmap(self.0.cast(), bytes) };
    }
}

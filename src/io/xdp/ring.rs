//! One of the four rings that an AF_XDP socket shares with the kernel.
//!
//! The `xdp` crate's rings hide the need-wakeup flag and the kernel's progress, on which sending
//! without needless system calls, and noticing a driver that has stopped, both depend.

use std::io;
use std::marker::PhantomData;
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::io::buffers::Pages;

/// This side either only pushes or only pops. Every `T` is plain integers.
pub(super) struct Ring<T> {
    memory: Pages,
    layout: libc::xdp_ring_offset,
    size: u32,
    /// This side's position, which the kernel sees once it is published.
    position: u32,
    entries: PhantomData<T>,
}

impl<T: Copy> Ring<T> {
    /// # Safety
    /// `layout` and `size` must be the kernel's for the ring at `offset`, whose entries are `T`s.
    pub unsafe fn map(
        socket: BorrowedFd<'_>,
        offset: i64,
        layout: libc::xdp_ring_offset,
        size: u32,
    ) -> io::Result<Self> {
        let memory =
            Pages::shared(socket, offset, layout.desc as usize + size as usize * size_of::<T>())?;
        Ok(Self { memory, layout, size, position: 0, entries: PhantomData })
    }

    #[inline]
    fn word(&self, offset: u64) -> &AtomicU32 {
        // SAFETY: the kernel's layout puts an aligned, shared word there, inside the mapping.
        unsafe { AtomicU32::from_ptr(self.memory.pointer(offset as usize).cast()) }
    }

    #[inline]
    fn advance(&mut self) -> *mut T {
        let index = (self.position & (self.size - 1)) as usize;
        self.position = self.position.wrapping_add(1);
        self.memory.pointer(self.layout.desc as usize + index * size_of::<T>()).cast()
    }

    /// Whether the kernel will look at the ring only after a system call.
    #[inline]
    pub fn needs_wakeup(&self) -> bool {
        self.word(self.layout.flags).load(Relaxed) & libc::XDP_RING_NEED_WAKEUP != 0
    }

    /// Adds an entry. There is always room, since a ring has an entry for each of its frames.
    #[inline]
    pub fn push(&mut self, entry: T) {
        // SAFETY: the place is in the ring, and the kernel reads it only once it is published.
        unsafe { self.advance().write(entry) };
    }

    #[inline]
    pub fn publish_pushed(&self) {
        self.word(self.layout.producer).store(self.position, Release);
    }

    /// How many pushed entries the kernel has yet to take.
    #[inline]
    pub fn untaken(&self) -> u32 {
        self.position.wrapping_sub(self.taken())
    }

    /// How many pushed entries the kernel has ever taken, wrapping.
    #[inline]
    pub fn taken(&self) -> u32 {
        self.word(self.layout.consumer).load(Acquire)
    }

    /// How many entries there are to pop.
    #[inline]
    pub fn available(&self) -> u32 {
        self.word(self.layout.producer).load(Acquire).wrapping_sub(self.position)
    }

    /// Takes the next of the [`Ring::available`] entries.
    #[inline]
    pub fn pop(&mut self) -> T {
        // SAFETY: the place is in the ring, and the kernel leaves it alone until it is released.
        unsafe { self.advance().read() }
    }

    #[inline]
    pub fn release_popped(&self) {
        self.word(self.layout.consumer).store(self.position, Release);
    }
}

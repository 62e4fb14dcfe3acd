//! Ends a loop's sleep from another thread.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::AcqRel;

use crossbeam::utils::CachePadded;
use nix::sys::eventfd::{EfdFlags, EventFd};

const AWAKE: u8 = 0;
const ASLEEP: u8 = 1;
const WOKEN: u8 = 2;

/// Wakes one [`Driver`](super::Driver). Queue the work first and wake afterwards; a loop that
/// looks at its queues after every [`wait`](super::Driver::wait) then misses nothing.
#[derive(Clone, Debug)]
pub struct Waker(Arc<Shared>);

/// Every access to `state` is a swap, so all are in one order and each sees the one before.
#[derive(Debug)]
struct Shared {
    state: CachePadded<AtomicU8>,
    /// Watched for edges, and so never read.
    bell: EventFd,
}

impl Waker {
    pub(super) fn new() -> nix::Result<Self> {
        let bell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        Ok(Self(Arc::new(Shared { state: AtomicU8::new(AWAKE).into(), bell })))
    }

    /// Makes the current or next wait return. It makes a system call only if the loop is asleep.
    #[inline]
    pub fn wake(&self) {
        if self.0.state.swap(WOKEN, AcqRel) == ASLEEP {
            // This can fail only once the count has reached 2^64.
            let _ = self.0.bell.write(1);
        }
    }

    /// Announces a sleep. Returns false if a wake-up has come since the last one ended.
    pub(super) fn may_sleep(&self) -> bool {
        self.0.state.swap(ASLEEP, AcqRel) != WOKEN
    }

    /// Returns whether a wake-up has come.
    pub(super) fn mark_awake(&self) -> bool {
        self.0.state.swap(AWAKE, AcqRel) == WOKEN
    }

    pub(super) fn fd(&self) -> RawFd {
        self.0.bell.as_raw_fd()
    }
}

//! A rate that several threads draw on.

use std::num::NonZeroU64;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::time::Tick;

const SECOND_NANOS: u64 = 1_000_000_000;

/// So much a second, with one second's worth of burst. Two are equal if their rates are.
#[derive(Debug)]
pub struct Quota {
    per_second: NonZeroU64,
    /// When everything booked so far will have been paid for.
    paid_at: AtomicU64,
}

impl Quota {
    /// One of which nothing is used yet.
    pub fn new(per_second: NonZeroU64) -> Self {
        Self { per_second, paid_at: AtomicU64::new(0) }
    }

    pub(crate) fn per_second(&self) -> NonZeroU64 {
        self.per_second
    }

    /// When more may be booked.
    pub(crate) fn opens(&self) -> Tick {
        Tick::from_nanos(self.paid_at.load(Relaxed).saturating_sub(SECOND_NANOS))
    }

    pub(crate) fn charge(&self, now: Tick, amount: u64) {
        self.paid_at.fetch_max(now.as_nanos(), Relaxed);
        self.paid_at.fetch_add((amount * SECOND_NANOS).div_ceil(self.per_second.get()), Relaxed);
    }
}

impl PartialEq for Quota {
    fn eq(&self, other: &Self) -> bool {
        self.per_second == other.per_second
    }
}

impl Eq for Quota {}

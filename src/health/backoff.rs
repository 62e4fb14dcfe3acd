//! Waits that double with each failure.

use std::time::Duration;

use rand::{Rng, RngExt};

/// A back-off schedule. The caller counts the failures.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Backoff {
    first: Duration,
    cap: Duration,
    jitter: f64,
}

impl Backoff {
    /// Waits `first`, then twice as long each time up to `cap`. Each wait is moved either way by
    /// up to the fraction `jitter`, so that nodes which failed together do not retry together.
    pub const fn new(first: Duration, cap: Duration, jitter: f64) -> Self {
        Self { first, cap, jitter: jitter.clamp(0.0, 1.0) }
    }

    /// The wait after `doublings` earlier waits, without jitter.
    pub fn nominal(&self, doublings: u32) -> Duration {
        self.first.saturating_mul(2u32.saturating_pow(doublings)).min(self.cap)
    }

    /// The wait after `doublings` earlier waits.
    pub fn delay(&self, doublings: u32, rng: &mut impl Rng) -> Duration {
        self.jittered(self.nominal(doublings), rng)
    }

    pub(super) fn jittered(&self, wait: Duration, rng: &mut impl Rng) -> Duration {
        wait.mul_f64(1.0 + self.jitter * rng.random_range(-1.0..=1.0))
    }
}

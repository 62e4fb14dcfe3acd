//! The one policy for slow readers, be they NATS clients or Rust subscriptions.
//!
//! A reader that has filled half of its allowance holds publishers back, but only on credit: it
//! earns the time by reading, and can save up no more than the stall time. So one that has stopped
//! has usually run out before it is far enough behind to matter.
//!
//! Holding back delays every subscriber of the node. While any of those is keeping up, the holds
//! also draw on one allowance, which comes back slowly. With nobody else to delay, a slower reader
//! may set the pace for as long as it likes. One that then overflows is closed, or is given a gap.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use super::Config;
use crate::time::Tick;

/// Waiting is earned back this many times more slowly than it is spent.
const RECOVERY: u32 = 4;

/// How many of a node's pacers have a reader that is keeping up.
#[derive(Clone, Debug, Default)]
pub struct Bystanders(Arc<AtomicUsize>);

/// Until when one reader may hold publishers back.
#[derive(Clone, Copy)]
pub struct Credit(Tick);

impl Credit {
    /// That of a reader which is keeping up. It begins to run down when it is next looked at.
    pub const FULL: Self = Self(Tick::NEVER);
}

/// Decides for how long a group of readers is waited for.
pub struct Pacer {
    stall_time: Duration,
    stall_rate: usize,
    bystanders: Bystanders,
    /// Whether this one is counted among them.
    has_bystanders: bool,
    was_held: bool,
    left: Duration,
    updated_at: Tick,
    /// Once the allowance has run out there is no hold for a while, rather than many tiny ones.
    rests_until: Tick,
}

impl Pacer {
    /// One with its whole allowance.
    pub fn new(config: &Config, bystanders: Bystanders) -> Self {
        Self {
            stall_time: config.client_stall_time,
            stall_rate: config.client_stall_rate.0,
            bystanders,
            has_bystanders: false,
            was_held: false,
            left: config.client_stall_time,
            updated_at: Tick::ZERO,
            rests_until: Tick::ZERO,
        }
    }

    /// A reader with less than this waiting is keeping up.
    pub fn slack(allowance: usize) -> usize {
        (allowance / 4).min(1 << 20)
    }

    /// Credits a reader that has read `taken` bytes. Its whole `allowance` a second is always enough.
    pub fn reward(&self, now: Tick, credit: &mut Credit, taken: usize, allowance: usize) {
        if taken > 0 {
            let seconds = taken as f64 / self.stall_rate.min(allowance) as f64;
            credit.0 = credit.0.max(now) + Duration::from_secs_f64(seconds);
        }
    }

    /// Until when publishers wait for a reader, if they do.
    #[inline]
    pub fn holds_until(&self, now: Tick, credit: &mut Credit, is_far_behind: bool) -> Option<Tick> {
        credit.0 = credit.0.min(now + self.stall_time);
        is_far_behind.then(|| credit.0.min(self.patience_ends(now))).filter(|end| now < *end)
    }

    /// Accounts for the time since the last turn.
    pub fn begin_turn(&mut self, now: Tick) {
        let elapsed = now - std::mem::replace(&mut self.updated_at, now);
        if !self.was_held || !self.is_anyone_delayed() {
            self.left = self.stall_time.min(self.left + elapsed / RECOVERY);
        } else if elapsed < self.left {
            self.left -= elapsed;
        } else {
            (self.left, self.rests_until) = (Duration::ZERO, now + self.stall_time);
        }
    }

    /// Notes whether a reader is holding publishers back, and whether any other is keeping up.
    pub fn end_turn(&mut self, is_held: bool, has_bystanders: bool) {
        self.was_held = is_held;
        match (std::mem::replace(&mut self.has_bystanders, has_bystanders), has_bystanders) {
            (false, true) => _ = self.bystanders.0.fetch_add(1, Ordering::Relaxed),
            (true, false) => _ = self.bystanders.0.fetch_sub(1, Ordering::Relaxed),
            _ => {}
        }
    }

    fn is_anyone_delayed(&self) -> bool {
        self.bystanders.0.load(Ordering::Relaxed) > 0
    }

    fn patience_ends(&self, now: Tick) -> Tick {
        match self.is_anyone_delayed() {
            false => Tick::NEVER,
            true if now < self.rests_until => now,
            true => now + self.left,
        }
    }
}

//! Bounds how long subscribers that are behind can delay those that are not.
//!
//! Holding publishers and deliveries back delays every subscriber of the node. While any of those
//! is keeping up, a shard's holds therefore draw on one allowance, which comes back slowly. With
//! nobody else to delay, a slower subscriber may set the pace for as long as it likes.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use crate::time::Tick;

/// Waiting is earned back this many times more slowly than it is spent.
const RECOVERY: u32 = 4;

/// How many of a node's shards have a subscriber that is keeping up.
#[derive(Clone, Debug, Default)]
pub struct Bystanders(Arc<AtomicUsize>);

/// One shard's allowance.
pub(super) struct Patience {
    bystanders: Bystanders,
    /// Whether this shard is counted among them.
    has_bystanders: bool,
    most: Duration,
    left: Duration,
    updated_at: Tick,
    /// Once it has run out there is no hold at all for a while, rather than many tiny ones.
    rests_until: Tick,
}

impl Patience {
    pub fn new(most: Duration, bystanders: Bystanders) -> Self {
        let (updated_at, rests_until) = (Tick::ZERO, Tick::ZERO);
        Self { bystanders, has_bystanders: false, most, left: most, updated_at, rests_until }
    }

    pub fn set_has_bystanders(&mut self, has_bystanders: bool) {
        match (std::mem::replace(&mut self.has_bystanders, has_bystanders), has_bystanders) {
            (false, true) => _ = self.bystanders.0.fetch_add(1, Ordering::Relaxed),
            (true, false) => _ = self.bystanders.0.fetch_sub(1, Ordering::Relaxed),
            _ => {}
        }
    }

    fn is_anyone_delayed(&self) -> bool {
        self.bystanders.0.load(Ordering::Relaxed) > 0
    }

    /// Accounts for the time since the last call, during which there was a hold or not.
    pub fn update(&mut self, now: Tick, was_held: bool) {
        let elapsed = now - std::mem::replace(&mut self.updated_at, now);
        if !was_held || !self.is_anyone_delayed() {
            self.left = self.most.min(self.left + elapsed / RECOVERY);
        } else if elapsed < self.left {
            self.left -= elapsed;
        } else {
            (self.left, self.rests_until) = (Duration::ZERO, now + self.most);
        }
    }

    /// When a hold that is in force at `now` must end.
    pub fn ends(&self, now: Tick) -> Tick {
        match self.is_anyone_delayed() {
            false => Tick::NEVER,
            true if now < self.rests_until => now,
            true => now + self.left,
        }
    }
}

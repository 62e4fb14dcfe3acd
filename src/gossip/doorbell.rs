//! How other threads ask for a lane's attention.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use super::state::Wake;

/// A bell for each of a node's lanes. Clones share them.
#[derive(Clone, Default)]
pub(crate) struct Doorbells(Arc<(AtomicU64, OnceLock<Vec<Wake>>)>);

impl Doorbells {
    /// Takes what wakes each shard. A driver that never sleeps needs none.
    pub fn connect(&self, shards: Vec<Wake>) {
        _ = self.0.1.set(shards);
    }

    pub fn ring(&self, lane: u8) {
        let was_rung = self.0.0.fetch_or(1 << lane, Ordering::AcqRel) & 1 << lane != 0;
        if let Some(shards) = self.0.1.get().filter(|_| !was_rung) {
            shards[usize::from(lane) % shards.len()]();
        }
    }

    pub fn wake_shards(&self) {
        self.0.1.get().into_iter().flatten().for_each(|wake| wake());
    }

    #[inline]
    pub fn is_rung(&self, lane: u8) -> bool {
        self.0.0.load(Ordering::Acquire) & 1 << lane != 0
    }

    /// Whether the bell has rung. Look for the cause afterwards.
    #[inline]
    pub fn answer(&self, lane: u8) -> bool {
        self.is_rung(lane) && self.0.0.fetch_and(!(1 << lane), Ordering::AcqRel) != 0
    }
}

impl fmt::Debug for Doorbells {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Doorbells").finish_non_exhaustive()
    }
}

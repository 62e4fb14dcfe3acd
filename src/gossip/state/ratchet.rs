//! Keeps a value from going back on its way to a subscriber.
//!
//! The store takes writes in the order of their versions. But two shards may each take one for the
//! same subject, and the bus may bring them to a third the other way round. Each shard keeps a
//! ratchet for as long as that may happen, which is never while each subject has one publisher.

use std::time::Duration;

use hashbrown::HashMap;

use super::entry::Version;
use crate::time::Tick;

/// A subject is remembered for at least this long, or this many others. The bus holds far less.
pub const GENERATION: Duration = Duration::from_secs(60);
const MAX_GENERATION: usize = 220_000;

#[derive(Default)]
pub struct Ratchet {
    hasher: ahash::RandomState,
    /// What each reader has last had of each subject, lately and in the generation before.
    young: HashMap<u64, (u64, u32, u16), ahash::RandomState>,
    old: HashMap<u64, (u64, u32, u16), ahash::RandomState>,
    born_at: Tick,
}

impl Ratchet {
    /// Notes a write that is about to reach a reader. Returns false if a later one has.
    #[inline]
    pub fn admit(&mut self, now: Tick, reader: u8, subject: &[u8], version: Version) -> bool {
        if now - self.born_at >= GENERATION || self.young.len() >= MAX_GENERATION {
            self.age(now);
        }
        let key = self.hasher.hash_one((reader, subject));
        let rank = (version.clock, version.origin.prefix(), version.life);
        let last =
            self.young.entry(key).or_insert_with(|| self.old.remove(&key).unwrap_or_default());
        *last = rank.max(*last);
        *last == rank
    }

    #[cold]
    fn age(&mut self, now: Tick) {
        self.old = std::mem::take(&mut self.young);
        if now - std::mem::replace(&mut self.born_at, now) >= 3 * GENERATION {
            self.old = HashMap::default();
        }
    }
}

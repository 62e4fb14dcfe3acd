//! A lock-free table of recently seen keys, which all shards share.
//!
//! A key is remembered for the table's window from its first sighting, and for about a sixteenth
//! longer at most. Of threads that insert the same key at once, exactly one is told that it is the first.
//!
//! Nothing is ever swept. An entry is a 55-bit fingerprint plus the time in sixteenths of the
//! window, so it stops matching by itself, and each new entry takes the place of the oldest in its
//! row. If that one is still within the window, the caller is told, and counts an early eviction.

mod bucket;
mod memory;
#[cfg(test)]
mod tests;

use std::convert::Infallible;
use std::hash::{BuildHasher, Hasher};
use std::io;
use std::time::Duration;

use ahash::RandomState;

use crate::time::Tick;
use memory::{Row, Rows};

/// Entries in a row, which is two cache lines.
const WAYS: usize = 16;
/// At this load about one row in a million overflows.
const KEYS_PER_ROW: usize = 4;
const EPOCHS_PER_WINDOW: u64 = 16;
/// The low bits of an entry, which a fingerprint leaves free so that any entry's age can be read.
/// The lowest of them belongs to the row.
const EPOCH_MASK: u64 = 0x1ff;

/// A hashed key. It means something only to the table that made it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Key {
    row: usize,
    fingerprint: u64,
}

/// What [`Table::insert`] found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sighting {
    /// The key was not seen within the window.
    First,
    /// As `First`, but another key was forgotten early to make room.
    FirstEvicting,
    /// The key was seen within the window.
    Repeat,
}

/// The keys seen within a window of time.
pub struct Table {
    rows: Rows,
    row_hasher: RandomState,
    fingerprint_hasher: RandomState,
    /// Epochs in a nanosecond, times 2^64, which saves a division for each key.
    epoch_rate: u64,
}

impl Table {
    /// Moves the pages in use onto huge ones now, which the kernel would take minutes to do.
    pub(crate) fn gather_huge_pages(&self) {
        self.rows.collapse();
    }

    /// A table for `capacity` keys a `window`. It takes 32 bytes a key, once it is used.
    pub fn new(capacity: usize, window: Duration) -> io::Result<Self> {
        Ok(Self {
            rows: Rows::new(capacity.div_ceil(KEYS_PER_ROW).max(1))?,
            row_hasher: RandomState::new(),
            fingerprint_hasher: RandomState::new(),
            epoch_rate: u64::MAX
                / (Tick::ZERO + window).as_nanos().div_ceil(EPOCHS_PER_WINDOW).max(1),
        })
    }

    /// Hashes `id` within `scope`, and starts to fetch its row. Make several keys before using the
    /// first, and their cache misses overlap.
    #[inline]
    pub fn key(&self, scope: &[u8], id: &[u8]) -> Key {
        let hash = |state: &RandomState| {
            let mut hasher = state.build_hasher();
            hasher.write(scope);
            hasher.write(id);
            hasher.finish()
        };
        let rows = self.rows.as_slice().len() as u128;
        let key = Key {
            row: ((u128::from(hash(&self.row_hasher)) * rows) >> 64) as usize,
            fingerprint: hash(&self.fingerprint_hasher) & !EPOCH_MASK,
        };
        crate::io::prefetch(self.row(key), 2);
        key
    }

    /// Whether `key` was seen within the window.
    #[inline]
    pub fn contains(&self, now: Tick, key: Key) -> bool {
        let entry = self.entry(now, key);
        self.row(key).any(|held| is_recent(entry, held, u64::MAX))
    }

    /// Notes that `key` was seen. A repeat does not prolong its stay.
    #[inline]
    pub fn insert(&self, now: Tick, key: Key) -> Sighting {
        let Ok(sighting) = self.insert_after(now, key, || Ok::<(), Infallible>(()));
        sighting
    }

    /// As [`Table::insert`], but a key that looks new is noted only once `action` has succeeded.
    /// Another thread may note it meanwhile, which makes it a repeat after all.
    #[inline]
    pub fn insert_after<E>(
        &self,
        now: Tick,
        key: Key,
        action: impl FnOnce() -> Result<(), E>,
    ) -> Result<Sighting, E> {
        let (row, entry) = (self.row(key), self.entry(now, key));
        let has_expired = |held| held == 0 || !is_recent(entry, held, EPOCH_MASK);
        Ok(match row.insert(entry, |held| is_recent(entry, held, u64::MAX), action)? {
            None => Sighting::Repeat,
            // An age read from eight bits wraps around. If the oldest entry was truly recent, so
            // are all the others.
            Some(oldest) if has_expired(oldest) || row.any(has_expired) => Sighting::First,
            Some(_) => Sighting::FirstEvicting,
        })
    }

    #[inline]
    fn row(&self, key: Key) -> &Row {
        &self.rows.as_slice()[key.row]
    }

    #[inline]
    fn entry(&self, now: Tick, key: Key) -> u64 {
        let epoch = (u128::from(now.as_nanos()) * u128::from(self.epoch_rate)) >> 64;
        key.fingerprint.wrapping_add((epoch as u64) << 1)
    }
}

/// Whether two entries lie within a window of each other in the bits of `mask`. It looks both
/// ways, since another thread may have read the clock later than this one.
#[inline]
fn is_recent(entry: u64, held: u64, mask: u64) -> bool {
    const WINDOW: u64 = EPOCHS_PER_WINDOW << 1;
    entry.wrapping_add(WINDOW + 1).wrapping_sub(held) & mask <= 2 * WINDOW + 1
}

//! A lock-free table of recently seen keys, which all shards share.
//!
//! A key is remembered for the table's window from its first sighting, and for about a sixteenth
//! longer at most. Of threads that insert the same key at once, exactly one is told that it is the first.
//!
//! Nothing is ever swept. An entry is a 55-bit fingerprint plus the time in sixteenths of the
//! window, so it stops matching by itself, and each new entry takes the place of the oldest in its
//! row. If that one is still within the window it moves to an overflow level or, where there is no
//! memory for that, the caller is told, and counts an early eviction.

mod bucket;
mod memory;
mod overflow;
#[cfg(test)]
mod tests;

use std::convert::Infallible;
use std::hash::{BuildHasher, Hasher};
use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use ahash::RandomState;

use crate::budget::Budget;
use crate::time::Tick;
use memory::{Row, Rows};
use overflow::Overflow;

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

impl Key {
    /// Another key in the same row, under which to note something about this one.
    #[inline]
    pub(crate) fn sibling(self) -> Self {
        Self { fingerprint: self.fingerprint ^ 1 << 63, ..self }
    }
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
    window: Duration,
    overflow: Option<Overflow>,
    is_booked: AtomicBool,
    /// The epoch of the last early eviction, above a byte with the age of the key that it took.
    last_eviction: AtomicU64,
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
            window,
            overflow: None,
            is_booked: false.into(),
            last_eviction: 0.into(),
        })
    }

    /// A table that starts with at most a quarter of `budget`, and grows within it.
    pub(crate) fn growing(capacity: usize, window: Duration, budget: Budget) -> io::Result<Self> {
        let affordable = budget.limit() / 4 / size_of::<Row>() * KEYS_PER_ROW;
        let mut table = Self::new(capacity.min(affordable), window)?;
        table.overflow = Some(Overflow::new(table.rows.as_slice().len(), budget));
        Ok(table)
    }

    /// The budget of a growing table.
    pub(crate) fn budget(&self) -> Option<&Budget> {
        self.overflow.as_ref().map(|overflow| &overflow.budget)
    }

    /// Books the table's own memory if keys are in use, and gives back what a burst has added.
    #[inline]
    pub(crate) fn tend(&self, now: Tick, is_used: bool) {
        let Some(overflow) = self.overflow.as_ref().filter(|_| is_used) else { return };
        if !self.is_booked.load(Ordering::Relaxed) && !self.is_booked.swap(true, Ordering::Relaxed)
        {
            overflow.budget.rebook(0, overflow.level_bytes());
        }
        overflow.trim(self.epoch(now));
    }

    /// How long keys are really remembered: the window, unless one was lately forgotten early.
    pub fn held_window(&self, now: Tick) -> Duration {
        let last = self.last_eviction.load(Ordering::Relaxed);
        match (last >> 8).checked_sub(1) {
            Some(epoch) if self.epoch(now) <= epoch + EPOCHS_PER_WINDOW => {
                self.window * u32::from(last as u8) / EPOCHS_PER_WINDOW as u32
            }
            _ => self.window,
        }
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
        self.overflow_rows(key).for_each(|row| crate::io::prefetch(row, 2));
        key
    }

    /// Whether `key` was seen within the window.
    #[inline]
    pub fn contains(&self, now: Tick, key: Key) -> bool {
        let entry = self.entry(now, key);
        let holds_it = |row: &Row| row.any(|held| is_recent(entry, held, u64::MAX));
        holds_it(self.row(key)) || self.overflow_rows(key).any(holds_it)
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
        let is_same = |held| is_recent(entry, held, u64::MAX);
        let prepare = || match self.overflow_rows(key).any(|row| row.any(is_same)) {
            true => Err(None),
            false => action().map_err(Some),
        };
        match row.insert(entry, is_same, prepare) {
            Err(Some(error)) => Err(error),
            Ok(None) | Err(None) => Ok(Sighting::Repeat),
            Ok(Some(oldest)) if was_spare(entry, oldest, row) => Ok(Sighting::First),
            Ok(Some(oldest)) => Ok(self.spill(now, key, oldest)),
        }
    }

    /// Moves an entry that is still needed down the overflow levels, each time in place of the
    /// oldest. For the instant in which it lies between two, its repeat would pass.
    #[inline(never)]
    fn spill(&self, now: Tick, key: Key, mut moved: u64) -> Sighting {
        let (epoch, entry) = (self.epoch(now), self.entry(now, key));
        let rows =
            (0..).map_while(|level| self.overflow.as_ref()?.row_to_fill(level, key.row, epoch));
        for row in rows {
            let Ok(oldest) = row.insert(moved & !1, |_| false, || Ok::<(), Infallible>(()));
            moved = oldest.unwrap_or(0);
            if was_spare(entry, moved, row) {
                return Sighting::First;
            }
        }
        let age = (((entry | 1).wrapping_sub(moved) & EPOCH_MASK) >> 1).min(EPOCHS_PER_WINDOW);
        let note = (epoch + 1) << 8 | age;
        if self.last_eviction.load(Ordering::Relaxed) != note {
            self.last_eviction.store(note, Ordering::Relaxed);
        }
        Sighting::FirstEvicting
    }

    #[inline]
    fn overflow_rows(&self, key: Key) -> impl Iterator<Item = &Row> {
        self.overflow.iter().flat_map(move |overflow| overflow.rows(key.row))
    }

    #[inline]
    fn row(&self, key: Key) -> &Row {
        &self.rows.as_slice()[key.row]
    }

    #[inline]
    fn entry(&self, now: Tick, key: Key) -> u64 {
        key.fingerprint.wrapping_add(self.epoch(now) << 1)
    }

    #[inline]
    fn epoch(&self, now: Tick) -> u64 {
        ((u128::from(now.as_nanos()) * u128::from(self.epoch_rate)) >> 64) as u64
    }
}

/// Whether `oldest`, which was pushed out of `row` at the time of `entry`, had expired. An age read
/// from eight bits wraps around, but if the oldest entry was truly recent, so are all the others.
#[inline]
fn was_spare(entry: u64, oldest: u64, row: &Row) -> bool {
    let has_expired = |held| held == 0 || !is_recent(entry, held, EPOCH_MASK);
    has_expired(oldest) || row.any(has_expired)
}

/// Whether two entries lie within a window of each other in the bits of `mask`. It looks both
/// ways, since another thread may have read the clock later than this one.
#[inline]
fn is_recent(entry: u64, held: u64, mask: u64) -> bool {
    const WINDOW: u64 = EPOCHS_PER_WINDOW << 1;
    entry.wrapping_add(WINDOW + 1).wrapping_sub(held) & mask <= 2 * WINDOW + 1
}

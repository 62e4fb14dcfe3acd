//! Further levels of rows, for keys that are pushed out of the table within their window.
//!
//! Each level is as large as the table, and a key keeps its row, so a level makes every row longer.
//! Levels are added while the budget allows, and are given back a window after their last use.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Mutex, OnceLock};

use super::EPOCHS_PER_WINDOW;
use super::memory::{Row, Rows};
use crate::budget::Budget;

/// Each costs a cache miss for every key.
const MAX_LEVELS: usize = 7;

#[derive(Default)]
struct Level {
    rows: OnceLock<Rows>,
    /// The epoch in which it was last written.
    used_in: AtomicU64,
}

pub(super) struct Overflow {
    pub budget: Budget,
    rows: usize,
    levels: [Level; MAX_LEVELS],
    depth: AtomicUsize,
    /// Taken to change the depth. Nobody waits for it.
    resizing: Mutex<()>,
}

impl Overflow {
    pub fn new(rows: usize, budget: Budget) -> Self {
        let (levels, depth, resizing) = Default::default();
        Self { budget, rows, levels, depth, resizing }
    }

    pub fn level_bytes(&self) -> usize {
        self.rows * size_of::<Row>()
    }

    /// The row `index` of each level in use.
    #[inline]
    pub fn rows(&self, index: usize) -> impl Iterator<Item = &Row> {
        let levels = self.levels[..self.depth.load(Acquire)].iter();
        levels.filter_map(move |level| Some(&level.rows.get()?.as_slice()[index]))
    }

    /// The row `index` of level `number` to write to in `epoch`, if that level exists or can be added.
    pub fn row_to_fill(&self, number: usize, index: usize, epoch: u64) -> Option<&Row> {
        let level = self.levels.get(number)?;
        if level.used_in.load(Relaxed) < epoch {
            level.used_in.store(epoch, Relaxed);
        }
        if number >= self.depth.load(Acquire) {
            self.add(number)?;
        }
        Some(&level.rows.get()?.as_slice()[index])
    }

    fn add(&self, number: usize) -> Option<()> {
        let _resizing =
            self.budget.has_room_for(self.level_bytes()).then(|| self.resizing.try_lock())?.ok()?;
        if number == self.depth.load(Relaxed) {
            let rows = &self.levels[number].rows;
            if rows.get().is_none() {
                rows.set(Rows::new(self.rows).ok()?).ok()?;
            }
            self.budget.rebook(0, self.level_bytes());
            self.depth.store(number + 1, Release);
        }
        (number < self.depth.load(Relaxed)).then_some(())
    }

    /// Gives the last level back if all its keys have expired.
    #[inline]
    pub fn trim(&self, epoch: u64) {
        let idle_level = || {
            let last = self.depth.load(Relaxed).checked_sub(1)?;
            (self.levels[last].used_in.load(Relaxed) + EPOCHS_PER_WINDOW + 1 < epoch)
                .then_some(last)
        };
        if idle_level().is_some()
            && let Ok(_resizing) = self.resizing.try_lock()
            && let Some(last) = idle_level()
        {
            self.depth.store(last, Release);
            self.levels[last].rows.get().inspect(|rows| rows.clear());
            self.budget.rebook(self.level_bytes(), 0);
        }
    }
}

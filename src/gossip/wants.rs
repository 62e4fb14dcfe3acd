//! What the subscribers of a node that follows interest want, and how much of it is in force upstream.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use super::doorbell::Doorbells;
use super::state::lock;
use super::subject;
use crate::time::Tick;

/// Further patterns are cut to their first token, and beyond so many of those, to `>`.
const MAX_EXACT: usize = 1024;
const MAX_COARSE: usize = 256;
pub(super) const MAX_PATTERNS: usize = MAX_EXACT + MAX_COARSE + 1;
pub(super) const MAX_PATTERN_LEN: usize = 128;
/// How long a pattern outlasts its last subscription, so that jobs on their way still arrive.
const LINGER: Duration = Duration::from_secs(2);

/// Keeps a pattern imported for as long as it is held.
#[derive(Clone, Debug)]
pub(crate) struct Want(Arc<u64>);

impl Want {
    /// The first version of the table that has it.
    pub fn version(&self) -> u64 {
        *self.0
    }
}

#[derive(Debug, Default)]
struct Table {
    /// Each with the time since which nobody has held it.
    patterns: BTreeMap<Vec<u8>, (Want, Tick)>,
    version: u64,
    /// The last version with which somebody has wanted the past too.
    rewinds: u64,
}

#[derive(Debug)]
struct Shared {
    table: Mutex<Table>,
    /// For each lane, the version that all its gateways have confirmed.
    in_force: Box<[AtomicU64]>,
    has_advanced: Condvar,
    bells: Doorbells,
}

/// Clones share the table.
#[derive(Clone, Debug)]
pub(crate) struct Wants(Arc<Shared>);

/// The table at one moment.
#[derive(Default)]
pub(super) struct Wanted {
    pub patterns: BTreeSet<Vec<u8>>,
    pub version: u64,
    pub rewinds: u64,
}

impl Wants {
    pub(super) fn new(lanes: u8, bells: Doorbells) -> Self {
        let in_force = (0..lanes).map(|_| AtomicU64::new(0)).collect();
        Self(Arc::new(Shared {
            table: Mutex::default(),
            in_force,
            has_advanced: Condvar::new(),
            bells,
        }))
    }

    pub fn add(&self, pattern: &[u8]) -> Want {
        let table = &mut *lock(&self.0.table);
        let coarse = match subject::tokens(pattern).next() {
            Some(first) if first.len() < pattern.len() => [first, b".>"].concat(),
            _ => pattern.to_vec(),
        };
        let fits = |(key, room): &(&[u8], usize)| {
            key.len() <= MAX_PATTERN_LEN
                && (table.patterns.len() < *room || table.patterns.contains_key(*key))
        };
        let choices = [(pattern, MAX_EXACT), (&coarse[..], MAX_EXACT + MAX_COARSE)];
        let key = choices.into_iter().find(fits).map_or(&b">"[..], |(key, _)| key);
        if let Some((want, idle_since)) = table.patterns.get_mut(key) {
            *idle_since = Tick::NEVER;
            return want.clone();
        }
        let want = Want(Arc::new(self.advance(table)));
        table.patterns.insert(key.to_vec(), (want.clone(), Tick::NEVER));
        want
    }

    /// Has the lanes forget what they have imported, so that it is fetched again with all that is
    /// wanted now. Returns the version with which that is done.
    pub fn rewind(&self) -> u64 {
        let table = &mut *lock(&self.0.table);
        table.rewinds = self.advance(table);
        table.rewinds
    }

    fn advance(&self, table: &mut Table) -> u64 {
        table.version += 1;
        (0..self.0.in_force.len() as u8).for_each(|lane| self.0.bells.ring(lane));
        table.version
    }

    pub fn version(&self) -> u64 {
        lock(&self.0.table).version
    }

    /// If not, every shard gets a turn when it is.
    pub fn is_in_force(&self, version: u64) -> bool {
        self.0.in_force.iter().all(|lane| lane.load(Ordering::Acquire) >= version)
    }

    /// Blocks until a version is in force, and says whether it is.
    pub fn wait(&self, version: u64, timeout: Duration) -> bool {
        let is_waiting = |_: &mut Table| !self.is_in_force(version);
        drop(self.0.has_advanced.wait_timeout_while(lock(&self.0.table), timeout, is_waiting));
        self.is_in_force(version)
    }

    /// Drops the patterns that nobody has held for a while.
    pub(super) fn sweep(&self, now: Tick) {
        let table = &mut *lock(&self.0.table);
        let count = table.patterns.len();
        table.patterns.retain(|_, (want, idle_since)| {
            if Arc::strong_count(&want.0) == 1 {
                *idle_since = now.min(*idle_since);
            }
            now - *idle_since < LINGER
        });
        if table.patterns.len() < count {
            self.advance(table);
        }
    }

    pub(super) fn since(&self, version: u64) -> Option<Wanted> {
        let table = lock(&self.0.table);
        let patterns = || table.patterns.keys().cloned().collect();
        (table.version > version).then(|| Wanted {
            patterns: patterns(),
            version: table.version,
            rewinds: table.rewinds,
        })
    }

    pub(super) fn confirm(&self, lane: u8, version: u64) {
        let _table = lock(&self.0.table);
        if self.0.in_force[usize::from(lane)].swap(version, Ordering::AcqRel) != version {
            self.0.has_advanced.notify_all();
            self.0.bells.wake_shards();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_number_of_patterns_stays_covered_by_a_bounded_few_until_they_are_dropped() {
        let wants = Wants::new(1, Doorbells::default());
        let subjects = Vec::from_iter((0..20_000).map(|it| format!("t{}.{it}", it / 40)));
        let held = Vec::from_iter(subjects.iter().map(|it| wants.add(it.as_bytes())));
        wants.sweep(Tick::ZERO);
        wants.sweep(Tick::ZERO + 2 * LINGER);
        let patterns = wants.since(0).unwrap().patterns;
        assert_eq!(patterns.len(), MAX_PATTERNS);
        assert!(patterns.contains(&b">"[..]) && patterns.contains(&b"t30.>"[..]));

        drop(held);
        (3..5).for_each(|step| wants.sweep(Tick::ZERO + step * LINGER));
        assert!(wants.since(0).unwrap().patterns.is_empty());
    }
}

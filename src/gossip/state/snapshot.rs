//! The values that a new subscription starts with, read a few at a time while messages flow.
//!
//! It is given a value if the write had already passed its shard when it began. Any other write
//! reaches it as a message. So it misses none, and gets none twice.

use std::ops::RangeInclusive;

use smallvec::SmallVec;

use super::applier::Readers;
use super::entry::Entry;
use super::values::{Path, Values, paths_of};
use crate::gossip::{Message, NodeId, subject};
use crate::time::Tick;

/// The most values that one read looks at, with the store locked.
const MAX_SCAN: usize = 2048;

/// Which write last changed an entry: its number on the shard that took it, and the readers there
/// that had it at once. All others get it over the bus.
#[inline]
pub(super) fn mark(number: u64, shard: u8, readers: Readers) -> u64 {
    number << 16 | u64::from(shard) << 8 | u64::from(readers)
}

/// Whether two writes reach every reader by the same way, and so in order.
#[inline]
pub(super) fn is_same_way(first: u64, second: u64) -> bool {
    first as u16 == second as u16
}

/// The writes that have passed one reader.
pub(super) struct Horizon {
    pub shard: u8,
    pub reader: Readers,
    /// The number of the last that its own shard has taken, and of the last from each over the bus.
    pub taken: u64,
    pub received: SmallVec<[u64; 4]>,
}

impl Horizon {
    fn has_passed(&self, mark: u64) -> bool {
        let (number, shard, readers) = (mark >> 16, (mark >> 8) as u8, mark as Readers);
        let is_direct = shard == self.shard && readers & self.reader != 0;
        number <= if is_direct { self.taken } else { self.received[usize::from(shard)] }
    }
}

/// What is left of a new subscription's values. [`Applier::snapshot`](super::Applier::snapshot) makes one.
pub struct Snapshot {
    values: Values,
    pattern: Box<[u8]>,
    horizon: Horizon,
    rest: RangeInclusive<Path>,
    headers: Vec<u8>,
}

impl Snapshot {
    /// `None` if there is plainly nothing to give.
    pub(super) fn new(values: &Values, pattern: &[u8], horizon: Horizon) -> Option<Self> {
        let (store, rest) = (values.lock(), paths_of(pattern));
        if subject::is_literal(pattern) {
            store.table.get(pattern).filter(|entry| !entry.is_deleted())?;
        } else {
            store.paths.range(rest.clone()).next()?;
        }
        Some(Self {
            values: values.clone(),
            pattern: pattern.into(),
            horizon,
            rest,
            headers: Vec::new(),
        })
    }

    /// Gives `take` the next values, each with its origin, until it has had about
    /// `bytes`. Returns whether there may be more. `take` runs with the store locked.
    pub fn read(
        &mut self,
        now: Tick,
        bytes: usize,
        mut take: impl FnMut(NodeId, &Message<'_>),
    ) -> bool {
        let Self { values, pattern, horizon, rest, headers } = self;
        let store = values.lock();
        let mut give = |entry: &Entry| {
            let item = entry.item(now);
            if item.is_deleted()
                || !horizon.has_passed(entry.mark)
                || !subject::matches(pattern, item.key)
            {
                return 0;
            }
            take(item.version.origin, &item.as_stored(headers));
            item.size()
        };
        if subject::is_literal(pattern) {
            store.table.get(pattern).map(give);
            return false;
        }
        let mut given = 0;
        for (seen, path) in store.paths.range(rest.clone()).enumerate() {
            if given >= bytes || seen == MAX_SCAN {
                *rest = *path..=*rest.end();
                return true;
            }
            given += store.table.at(Some(path[2])).map_or(0, &mut give);
        }
        false
    }
}

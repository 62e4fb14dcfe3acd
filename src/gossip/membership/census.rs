//! The lowest node ids in reach, spread by heartbeats.
//!
//! The lowest is the beacon: two parts of a split cluster show different ones. How densely the
//! lowest lie gives the cluster's size. Each node vouches only for itself, so the dead fade out.

use std::time::Duration;

use smallvec::SmallVec;

use crate::gossip::context::Context;
use crate::time::Tick;

const SIZE: usize = 16;
/// Taken off a sighting's life at each hop, so that time in transit cannot prolong it.
const HOP_COST: Duration = Duration::from_millis(100);
/// How long a beacon must hold before it is compared with another.
const STEADY_AFTER: Duration = Duration::from_secs(3);
const MAX_FADED: usize = 4 * SIZE;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sighting {
    pub prefix: u32,
    pub life: Duration,
    /// Whether the node has run for long enough to have had streams that are now forgotten.
    pub is_veteran: bool,
}

pub type Sightings = SmallVec<[Sighting; SIZE]>;

#[derive(Clone, Copy)]
struct Entry {
    prefix: u32,
    is_veteran: bool,
    until: Tick,
}

pub struct Census {
    /// Sorted by prefix, and never empty.
    entries: SmallVec<[Entry; SIZE + 1]>,
    /// Entries that ran out, and when.
    faded: Vec<(u32, Tick)>,
    changed_at: Tick,
    /// When a beacon last ran out.
    succession_at: Tick,
    started_at: Tick,
}

/// The shortest separation after which one side may have forgotten a stream of the other.
pub fn long_outage(cx: &Context) -> Duration {
    let memory = cx.config.forget_after();
    memory.saturating_sub(2 * cx.config.beacon_timeout).max(memory / 2)
}

impl Census {
    pub fn new(cx: &Context) -> Self {
        let now = cx.now;
        let mut census = Self {
            entries: SmallVec::new(),
            faded: Vec::new(),
            changed_at: now,
            succession_at: now,
            started_at: now,
        };
        census.insert(census.own_entry(cx));
        census
    }

    fn own_entry(&self, cx: &Context) -> Entry {
        Entry {
            prefix: cx.id.prefix(),
            is_veteran: self.is_veteran(cx),
            until: cx.now + cx.config.beacon_timeout,
        }
    }

    pub fn is_veteran(&self, cx: &Context) -> bool {
        cx.now - self.started_at >= long_outage(cx)
    }

    pub fn beacon(&self) -> u32 {
        self.entries[0].prefix
    }

    pub fn steady_beacon(&self, now: Tick) -> Option<u32> {
        (now - self.changed_at >= STEADY_AFTER).then(|| self.beacon())
    }

    /// The k-minimum-values estimate, which is exact while fewer than k are known.
    pub fn cluster_size(&self) -> u64 {
        match self.entries.get(SIZE - 1) {
            Some(last) => {
                (((SIZE as u64 - 1) << 32) / (u64::from(last.prefix) + 1)).max(SIZE as u64)
            }
            None => self.entries.len() as u64,
        }
    }

    fn insert(&mut self, entry: Entry) {
        match self.entries.binary_search_by_key(&entry.prefix, |each| each.prefix) {
            Ok(index) if self.entries[index].until < entry.until => self.entries[index] = entry,
            Ok(_) | Err(SIZE) => {}
            Err(index) => {
                self.entries.insert(index, entry);
                self.entries.truncate(SIZE);
            }
        }
    }

    /// Renews this node's own entry, drops those that ran out, and returns what to send.
    pub fn refresh(&mut self, cx: &Context) -> Sightings {
        let beacon = self.beacon();
        self.faded.retain(|(_, at)| cx.now - *at < long_outage(cx));
        for entry in self.entries.iter().filter(|entry| entry.until <= cx.now) {
            self.faded.retain(|(prefix, _)| *prefix != entry.prefix);
            self.faded.insert(0, (entry.prefix, cx.now));
        }
        self.faded.truncate(MAX_FADED);
        self.entries.retain(|entry| entry.until > cx.now);
        self.insert(self.own_entry(cx));
        if self.beacon() != beacon {
            (self.changed_at, self.succession_at) = (cx.now, cx.now);
        }
        let sighting = |entry: &Entry| Sighting {
            prefix: entry.prefix,
            life: entry.until - cx.now,
            is_veteran: entry.is_veteran,
        };
        self.entries.iter().map(sighting).collect()
    }

    /// Takes a neighbour's sightings. Returns whether they show the end of a long outage: the new
    /// beacon has run for a long time, yet has not been heard of.
    pub fn merge(&mut self, cx: &Context, sightings: &[Sighting]) -> bool {
        let beacon = self.beacon();
        for sighting in sightings.iter().filter(|sighting| sighting.life > HOP_COST) {
            let until = cx.now + (sighting.life - HOP_COST).min(cx.config.beacon_timeout);
            self.insert(Entry { prefix: sighting.prefix, is_veteran: sighting.is_veteran, until });
        }
        let lowest = self.entries[0];
        if lowest.prefix == beacon {
            return false;
        }
        self.changed_at = cx.now;
        // After a mass failure, unknown veterans rise into the list although they were never away.
        let is_calm =
            cx.now - self.succession_at >= (2 * cx.config.beacon_timeout).min(long_outage(cx) / 2);
        is_calm
            && lowest.is_veteran
            && self.is_veteran(cx)
            && self.faded.iter().all(|faded| faded.0 != lowest.prefix)
    }
}

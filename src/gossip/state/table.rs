//! The latest write to each key, with digests by which two nodes find where they differ.
//!
//! Keys are ordered by a hash. A range of that order divides into sixteen, and its digest is the sum
//! of its entries' fingerprints. The sums of 256 ranges are kept up to date; finer ones are computed.

mod order;

use std::collections::BTreeMap;
use std::time::Duration;

use hashbrown::HashTable;

use self::order::Order;
use super::entry::{Entry, Item, Sources};
use crate::arena::Arena;
use crate::gossip::filter::Filter;
use crate::time::Tick;

pub const FANOUT: usize = 16;
/// The depth down to which digests are kept.
const KEPT_DEPTH: u8 = 2;
/// The entries that one sweep looks at.
const SWEEP_STEP: usize = 4096;

/// The keys whose position begins with `depth` given hex digits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Range {
    pub start: u32,
    pub depth: u8,
}

impl Range {
    pub const MAX_DEPTH: u8 = 8;

    fn width(self) -> u64 {
        1 << (32 - 4 * self.depth)
    }

    pub fn is_sound(self) -> bool {
        self.depth <= Self::MAX_DEPTH && u64::from(self.start).is_multiple_of(self.width())
    }

    /// Its last position.
    pub fn last(self) -> u32 {
        self.start + (self.width() - 1) as u32
    }

    pub fn child(self, index: usize) -> Self {
        let start = self.start + (self.width() / FANOUT as u64) as u32 * index as u32;
        Self { start, depth: self.depth + 1 }
    }

    fn child_at(self, position: u32) -> usize {
        (position >> (28 - 4 * self.depth)) as usize % FANOUT
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Digest {
    pub count: usize,
    pub sum: u64,
}

impl Digest {
    #[inline]
    fn add(&mut self, count: usize, sum: u64) {
        (self.count, self.sum) = (self.count + count, self.sum.wrapping_add(sum));
    }
}

/// The entries that may cross a gateway in one direction. Between members, all do.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    /// What the receiving cluster imports.
    pub filter: Filter,
    /// The sending cluster, if it passes on only its own.
    pub home: Option<u32>,
    /// Whether members' own entries pass regardless.
    pub has_members: bool,
}

impl Scope {
    pub fn is_whole(&self) -> bool {
        self.home.is_none() && self.filter.takes_everything()
    }

    pub fn admits(&self, key: &[u8], home: u32) -> bool {
        (self.has_members && super::member::is_key(key))
            || (self.home.is_none_or(|only| only == home) && self.filter.takes(key))
    }
}

/// Where a key is, or would go. It holds until the table next changes.
#[derive(Clone, Copy)]
pub struct Place {
    hash: u32,
    pub slot: Option<u32>,
}

pub struct Table {
    entries: Arena<Entry>,
    /// Slots, each with the hash of its key, so that growing reads no entry.
    by_key: HashTable<(u32, u32)>,
    hasher: ahash::RandomState,
    /// Positions, each with its slot in the low half.
    by_position: Order,
    sources: Sources,
    digests: Box<[Digest; FANOUT * FANOUT]>,
    bytes: usize,
    /// The same for each cluster that has written any.
    by_home: BTreeMap<u32, usize>,
    /// The number of tombstones, and their bytes.
    tombstones: (usize, usize),
    /// Whether any entry may have a time to live.
    has_mortals: bool,
    sweep_from: usize,
}

impl Default for Table {
    fn default() -> Self {
        Self {
            entries: Arena::default(),
            by_key: HashTable::new(),
            hasher: ahash::RandomState::new(),
            by_position: Order::default(),
            sources: Sources::default(),
            digests: Box::new([Digest::default(); _]),
            bytes: 0,
            by_home: BTreeMap::new(),
            tombstones: (0, 0),
            has_mortals: false,
            sweep_from: 0,
        }
    }
}

/// The table takes its index from the low bits of a hash, and its tag from the high ones.
#[inline]
fn widen(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}

fn order(position: u32, slot: u32) -> u64 {
    u64::from(position) << 32 | u64::from(slot)
}

impl Table {
    /// With the tombstones.
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The number of tombstones, and their bytes.
    pub fn tombstones(&self) -> (usize, usize) {
        self.tombstones
    }

    #[inline]
    pub fn find(&self, key: &[u8]) -> Place {
        let hash = self.hasher.hash_one(key) as u32;
        let is_it = |&(slot, its): &(u32, u32)| its == hash && self.entries[slot].key() == key;
        Place { hash, slot: self.by_key.find(widen(hash), is_it).map(|(slot, _)| *slot) }
    }

    #[inline]
    pub fn at(&self, slot: Option<u32>) -> Option<&Entry> {
        self.entries.get(slot?)
    }

    pub fn get(&self, key: &[u8]) -> Option<&Entry> {
        self.at(self.find(key).slot)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().map(|(_, entry)| entry)
    }

    /// Whether the table would hold no more than `limit` bytes, or than it does, with `item` at `place`.
    #[inline]
    pub fn has_room(&self, place: Place, item: &Item<'_>, limit: usize) -> bool {
        let freed = self.at(place.slot).map_or(0, Entry::size);
        item.size() <= freed || self.bytes - freed + item.size() <= limit
    }

    /// Whether the holder of a grant may write `item`, given its own `quota` and the table's `limit`. The
    /// last quarter of that is kept for nodes that are trusted.
    pub fn has_room_for_holder(&self, item: &Item<'_>, quota: usize, limit: usize) -> bool {
        let (share, old) = (self.by_home.get(&item.home).copied().unwrap_or(0), self.get(item.key));
        let growth = item
            .size()
            .saturating_sub(old.filter(|it| it.home() == item.home).map_or(0, Entry::size));
        growth == 0 || (share + growth <= quota && self.bytes + growth <= limit - limit / 4)
    }

    /// Stores an item whatever its version, and returns its slot.
    #[inline]
    pub fn put(&mut self, now: Tick, place: Place, item: &Item<'_>, mark: u64) -> u32 {
        self.has_mortals |= item.ttl_ms != 0;
        let Some(slot) = place.slot else { return self.insert(now, place, item, mark) };
        self.change(slot, |entry, sources| entry.replace(now, item, mark, sources));
        slot
    }

    fn insert(&mut self, now: Tick, place: Place, item: &Item<'_>, mark: u64) -> u32 {
        let entry = Entry::new(now, item, mark, &mut self.sources);
        let slot = self.entries.vacant_id();
        self.by_key.insert_unique(widen(place.hash), (slot, place.hash), |(_, hash)| widen(*hash));
        self.by_position.insert(order(entry.position(), slot));
        self.entries.insert(entry);
        self.book(slot, true);
        slot
    }

    #[inline]
    fn change(&mut self, slot: u32, change: impl FnOnce(&mut Entry, &mut Sources)) {
        self.book(slot, false);
        change(&mut self.entries[slot], &mut self.sources);
        self.book(slot, true);
    }

    /// Adds an entry to the sums, or takes it off them.
    #[inline(always)]
    fn book(&mut self, slot: u32, is_added: bool) {
        let entry = &self.entries[slot];
        let sign = if is_added { 1 } else { -1 };
        let add = |total: &mut usize, amount: usize| {
            *total = total.wrapping_add_signed(sign * amount as isize)
        };
        let digest = &mut self.digests[(entry.position() >> 24) as usize];
        digest.sum = digest.sum.wrapping_add(entry.fingerprint().wrapping_mul(sign as u64));
        add(&mut digest.count, 1);
        add(&mut self.bytes, entry.size());
        let share = self.by_home.entry(entry.home()).or_default();
        add(share, entry.size());
        if *share == 0 {
            self.by_home.remove(&entry.home());
        }
        if entry.is_deleted() {
            add(&mut self.tombstones.0, 1);
            add(&mut self.tombstones.1, entry.size());
        }
    }

    fn remove(&mut self, slot: u32) {
        self.book(slot, false);
        let entry = self.entries.remove(slot);
        self.by_position.remove(order(entry.position(), slot));
        let hash = widen(self.hasher.hash_one(entry.key()) as u32);
        if let Ok(found) = self.by_key.find_entry(hash, |(its, _)| *its == slot) {
            found.remove();
        }
    }

    /// Looks at the next few entries. It buries those whose time to live has run out, and removes
    /// tombstones older than `tombstone_time`. `note` sees each before that happens.
    pub fn sweep(
        &mut self,
        now: Tick,
        tombstone_time: Option<Duration>,
        mut note: impl FnMut(u32, &Entry),
    ) {
        if !self.has_mortals && (tombstone_time.is_none() || self.tombstones.0 == 0) {
            return;
        }
        let end = self.entries.end().min(self.sweep_from + SWEEP_STEP);
        for slot in self.sweep_from as u32..end as u32 {
            let Some(entry) = self.entries.get(slot) else { continue };
            let item = entry.item(now);
            if item.is_deleted() && !entry.is_deleted() {
                note(slot, entry);
                self.change(slot, |entry, _| entry.bury());
            } else if item.is_deleted() && tombstone_time.is_some_and(|it| item.deleted_for() > it)
            {
                note(slot, entry);
                self.remove(slot);
            }
        }
        self.sweep_from = if end == self.entries.end() { 0 } else { end };
    }

    /// The entries from one position through another, in that order.
    pub fn scan(&self, first: u32, last: u32) -> impl Iterator<Item = &Entry> {
        let orders = self.by_position.range(order(first, 0), order(last, u32::MAX));
        orders.map(|order| &self.entries[order as u32])
    }

    fn kept(&self, range: Range) -> &[Digest] {
        &self.digests[(range.start >> 24) as usize..=(range.last() >> 24) as usize]
    }

    /// About how many entries [`Table::digests`] must read.
    pub fn cost(&self, range: Range, scope: &Scope) -> usize {
        if range.depth < KEPT_DEPTH && scope.is_whole() {
            return 0;
        }
        let count: usize = self.kept(range).iter().map(|digest| digest.count).sum();
        count >> (4 * range.depth.saturating_sub(KEPT_DEPTH))
    }

    /// The digests of the children of a range, which must have some.
    pub fn digests(&self, range: Range, scope: &Scope) -> [Digest; FANOUT] {
        let mut children = [Digest::default(); FANOUT];
        if range.depth < KEPT_DEPTH && scope.is_whole() {
            for (index, child) in children.iter_mut().enumerate() {
                self.kept(range.child(index)).iter().for_each(|it| child.add(it.count, it.sum));
            }
        } else {
            self.scan(range.start, range.last())
                .filter(|entry| scope.admits(entry.key(), entry.home()))
                .for_each(|entry| {
                    children[range.child_at(entry.position())].add(1, entry.fingerprint())
                });
        }
        children
    }
}

//! The node's one store of retained values. Its shards share it, under a lock that only retained
//! messages, new subscriptions and reconciliation take.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use super::Config;
use super::counters::ValueDrops;
use super::entry::{Item, Version};
use super::handle::{Boot, lock};
use super::ratchet;
use super::snapshot::is_same_way;
use super::table::{Place, Table};
use crate::gossip::broadcast::home_of;
use crate::gossip::subject::{self, RESERVED_PREFIX};
use crate::gossip::{Denial, Message, NodeId, Profile, Stamp};
use crate::time::Tick;

/// A tombstone is kept for at least this long, and then for as long as tombstones take no more than
/// their share. So a deletion outlasts an outage of any length, unless there are very many.
const TOMBSTONE_TIME: Duration = Duration::from_secs(3600);
const TOMBSTONE_SHARE: usize = 4;
/// The tokens of a subject by which values are ordered.
const PATH_TOKENS: usize = 4;

/// A place in the order of subjects: hashes of the first tokens, and a slot.
pub(super) type Path = [u32; 3];

/// What the store holds.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Subjects that have a value.
    pub values: usize,
    /// Subjects whose value is remembered as deleted.
    pub tombstones: usize,
    /// The memory that both count for.
    pub bytes: usize,
    /// The most that publishers may fill.
    pub limit: usize,
    /// What was not kept.
    pub drops: ValueDrops,
}

/// Whether an item was stored.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Merged {
    /// With whether there was a value before.
    Stored(bool),
    /// It wins, but cannot be kept.
    Unkept,
    Repeat,
    Superseded,
}

pub(super) struct Store {
    pub table: Table,
    /// Those with the same first tokens lie together, so a pattern need not visit all.
    pub paths: BTreeSet<Path>,
    pub limit: usize,
    pub drops: ValueDrops,
    /// Since when this node's streams have had no gap, and whether lane 0 knows of the last.
    unbroken_since: Tick,
    has_gap: bool,
    /// Whether reconciliation has brought something that the neighbours have not been told of.
    pub has_news: bool,
    raced_until: Arc<AtomicU64>,
}

struct Shared {
    store: Mutex<Store>,
    is_used: AtomicBool,
    /// Until when two writes to one subject may be on different ways to a subscriber.
    raced_until: Arc<AtomicU64>,
    origin: NodeId,
    home: u32,
    life: u16,
    patterns: Vec<Vec<u8>>,
    /// What the wall clock read when the node's clock read zero: by this host, and by its neighbours too.
    own_epoch: u64,
    epoch: AtomicU64,
}

/// A node's retained values.
#[derive(Clone)]
pub struct Values(Arc<Shared>);

impl Values {
    pub(super) fn new(profile: &Profile, config: &Config, boot: &Boot) -> Self {
        let raced_until = Arc::<AtomicU64>::default();
        let store = Store {
            table: Table::default(),
            paths: BTreeSet::new(),
            limit: config.retained_bytes.0,
            drops: ValueDrops::default(),
            unbroken_since: Tick::ZERO,
            has_gap: false,
            has_news: false,
            raced_until: raced_until.clone(),
        };
        let own_epoch = u64::try_from(boot.epoch.as_nanos()).unwrap_or(0);
        Self(Arc::new(Shared {
            store: Mutex::new(store),
            is_used: AtomicBool::new(false),
            raced_until,
            origin: profile.identity.id(),
            home: home_of(&profile.config.cluster),
            life: boot.life,
            patterns: config.retain.iter().map(|pattern| pattern.clone().into_bytes()).collect(),
            own_epoch,
            epoch: own_epoch.into(),
        }))
    }

    #[inline]
    pub(super) fn lock(&self) -> MutexGuard<'_, Store> {
        lock(&self.0.store)
    }

    /// Call it before the first write. It is ordered with that by the lock.
    #[inline]
    pub(super) fn note_use(&self) {
        if !self.is_used() {
            self.0.is_used.store(true, Ordering::SeqCst);
        }
    }

    #[inline]
    pub(super) fn is_used(&self) -> bool {
        self.0.is_used.load(Ordering::Acquire)
    }

    /// Whether writes may pass each other on the bus. It holds by the time that the later one is sent.
    #[inline]
    pub(super) fn has_races(&self, now: Tick) -> bool {
        now.as_nanos() < self.0.raced_until.load(Ordering::Relaxed)
    }

    pub(crate) fn origin(&self) -> NodeId {
        self.0.origin
    }

    #[inline]
    pub(super) fn home(&self) -> u32 {
        self.0.home
    }

    /// The subjects on which all that is published here is retained.
    #[inline]
    pub(super) fn patterns(&self) -> &[Vec<u8>] {
        &self.0.patterns
    }

    /// The time on which this node and its neighbours agree.
    pub(crate) fn wall(&self, now: Tick) -> Duration {
        Duration::from_nanos(self.0.epoch.load(Ordering::Relaxed).saturating_add(now.as_nanos()))
    }

    pub(super) fn own_wall(&self, now: Tick) -> u64 {
        self.0.own_epoch.saturating_add(now.as_nanos())
    }

    /// Goes by the median of this host's wall clock and its neighbours'. They pass on only their own,
    /// so one that is wrong misleads nobody further.
    pub(super) fn adjust_clock(&self, epochs: impl Iterator<Item = u64>) {
        let mut epochs = Vec::from_iter(epochs.chain([self.0.own_epoch]));
        epochs.sort_unstable();
        self.0.epoch.store(epochs[epochs.len() / 2], Ordering::Relaxed);
    }

    /// The version of a write here, over one with the clock `before`. Nothing carries over from one
    /// key to another, so a clock that was far ahead has no hold on the rest.
    #[inline]
    pub(super) fn version_after(&self, now: Tick, before: u64) -> Version {
        let wall = self.0.epoch.load(Ordering::Relaxed).saturating_add(now.as_nanos());
        // An accusation is one above the entry that it is about.
        Version {
            clock: wall.max(before.saturating_add(2)),
            origin: self.0.origin,
            life: self.0.life,
        }
    }

    /// The node's streams begin now.
    pub(super) fn begin(&self, now: Tick) {
        self.lock().unbroken_since = now;
    }

    /// Messages were lost, and some may have been retained ones.
    pub fn note_gap(&self, now: Tick) {
        let store = &mut *self.lock();
        (store.unbroken_since, store.has_gap) = (now, true);
    }

    pub(super) fn unbroken_for(&self, now: Tick) -> Duration {
        now - self.lock().unbroken_since
    }

    /// Reads the table, and the age below which a value is still to be expected from its stream.
    /// To fetch one of those would overtake the messages before it.
    pub(super) fn with_table(
        &self,
        now: Tick,
        retention_time: Duration,
        read: &mut dyn FnMut(&Table, Duration),
    ) {
        let store = self.lock();
        // Ages are not exact, so a margin is left that grows as streams have had time to deliver.
        read(&store.table, retention_time.min((now - store.unbroken_since) * 3 / 4));
    }

    /// Sweeps a little. Returns whether there has been a gap and, if asked, whether there is news.
    pub(super) fn tend(&self, now: Tick, wants_news: bool) -> (bool, bool) {
        let store = &mut *self.lock();
        let tombstone_time = store.has_too_many_tombstones().then_some(TOMBSTONE_TIME);
        store.table.sweep(now, tombstone_time, |slot, entry| {
            if entry.is_deleted() {
                store.paths.remove(&path(entry.key(), slot));
                store.drops.tombstone += 1;
            }
        });
        (std::mem::take(&mut store.has_gap), wants_news && std::mem::take(&mut store.has_news))
    }

    /// Reads the value of one subject, with the node that published it.
    pub fn get<T>(
        &self,
        now: Tick,
        subject: &[u8],
        read: impl FnOnce(NodeId, Message<'_>) -> T,
    ) -> Option<T> {
        let store = self.lock();
        let item = Some(store.table.get(subject)?.item(now)).filter(|item| !item.is_deleted())?;
        Some(read(item.version.origin, item.message()))
    }

    pub(super) fn has_room_for_holder(&self, item: &Item<'_>, quota: usize) -> bool {
        let store = self.lock();
        store.table.has_room_for_holder(item, quota, store.limit)
    }

    /// Checks a retained message from the holder of a grant for cluster `home`.
    pub(crate) fn check_holder(
        &self,
        message: &Message<'_>,
        stamp: Option<&Stamp>,
        home: u32,
        quota: usize,
    ) -> Result<(), Denial> {
        let stamp = stamp.filter(|stamp| stamp.home.get() == home).ok_or(Denial::Identity)?;
        self.has_room_for_holder(&Item::of(self.0.origin, message, stamp), quota)
            .then_some(())
            .ok_or(Denial::Quota)
    }

    /// What the store holds.
    pub fn usage(&self) -> Usage {
        let Store { table, limit, drops, .. } = &*self.lock();
        let (tombstones, bytes) = (table.tombstones().0, table.bytes());
        Usage {
            values: table.len() - tombstones,
            tombstones,
            bytes,
            limit: *limit,
            drops: drops.clone(),
        }
    }
}

impl Store {
    fn has_too_many_tombstones(&self) -> bool {
        self.table.tombstones().1 > self.limit / TOMBSTONE_SHARE
    }

    #[inline]
    pub fn put(&mut self, now: Tick, place: Place, item: &Item<'_>, mark: u64) {
        if self.table.at(place.slot).is_some_and(|old| !is_same_way(old.mark, mark)) {
            self.raced_until.store((now + ratchet::GENERATION).as_nanos(), Ordering::Relaxed);
        }
        let slot = self.table.put(now, place, item, mark);
        if place.slot.is_none() {
            self.paths.insert(path(item.key, slot));
        }
    }

    /// Takes another node's write.
    #[inline]
    pub fn merge(&mut self, now: Tick, item: &Item<'_>, mark: u64) -> Merged {
        let place = self.table.find(item.key);
        let held = self.table.at(place.slot);
        match held.map(|held| held.version().cmp(&item.version)) {
            Some(std::cmp::Ordering::Equal) => return Merged::Repeat,
            Some(std::cmp::Ordering::Greater) => return Merged::Superseded,
            None if !subject::is_literal(item.key) || !is_retainable(item.key) => {
                return Merged::Unkept;
            }
            None if item.is_deleted()
                && item.deleted_for() > TOMBSTONE_TIME
                && self.has_too_many_tombstones() =>
            {
                return Merged::Unkept;
            }
            _ => {}
        }
        let had_value = held.is_some_and(|held| !held.is_deleted());
        // Publishers on several nodes may pass the limit together, before any of them can know.
        if !self.table.has_room(place, item, self.limit + self.limit / 4) {
            self.drops.full += 1;
            if let Some(before) = held.map(|held| held.version()) {
                // The old value is no longer true. Under its own version, it leaves the new one to be fetched.
                let tombstone =
                    Item { key: item.key, version: before, home: item.home, ..Item::default() };
                self.put(now, place, &tombstone, mark);
            }
            return Merged::Unkept;
        }
        self.put(now, place, item, mark);
        Merged::Stored(had_value)
    }
}

/// Responders copy a request's headers, and their answers must not pile up.
#[inline]
pub(super) fn is_retainable(subject: &[u8]) -> bool {
    !subject.starts_with(RESERVED_PREFIX.as_bytes()) && !subject.starts_with(b"_INBOX.")
}

/// The hashes of some tokens from the top down, and the bits that are left below them.
fn hash_tokens<'a>(tokens: impl Iterator<Item = &'a [u8]>) -> (u64, u64) {
    let hasher = ahash::RandomState::with_seeds(1, 2, 3, 4);
    tokens.take(PATH_TOKENS).fold((0, u64::MAX), |(hashes, rest), token| {
        let hash = u64::from(hasher.hash_one(token) as u16);
        (hashes | hash << (rest.count_ones() - u16::BITS), rest >> u16::BITS)
    })
}

fn path_at(hashes: u64, slot: u32) -> Path {
    [(hashes >> 32) as u32, hashes as u32, slot]
}

fn path(subject: &[u8], slot: u32) -> Path {
    path_at(hash_tokens(subject::tokens(subject)).0, slot)
}

/// Where all the subjects lie that a pattern covers.
pub(super) fn paths_of(pattern: &[u8]) -> RangeInclusive<Path> {
    let literal = subject::tokens(pattern).take_while(|token| !matches!(token, [b'*' | b'>']));
    let (hashes, rest) = hash_tokens(literal);
    path_at(hashes, 0)..=path_at(hashes | rest, u32::MAX)
}

impl Stamp {
    /// The version of the write, given whose it is.
    #[inline]
    pub fn version(&self, origin: NodeId) -> Version {
        Version { clock: self.clock.get(), origin, life: self.life.get() }
    }
}

impl<'a> Item<'a> {
    /// The write that a retained message stands for.
    #[inline]
    pub(super) fn of(origin: NodeId, message: &Message<'a>, stamp: &Stamp) -> Self {
        let is_deleted = message.payload.is_empty();
        Self {
            key: message.subject,
            headers: if is_deleted { &[] } else { message.headers },
            payload: message.payload,
            version: stamp.version(origin),
            home: stamp.home.get(),
            age: Duration::ZERO,
            ttl_ms: if is_deleted { 0 } else { stamp.ttl_ms.get() },
        }
    }

    pub(super) fn message(&self) -> Message<'a> {
        Message {
            subject: self.key,
            headers: self.headers,
            payload: self.payload,
            ..Message::default()
        }
    }

    pub(super) fn stamp(&self) -> Stamp {
        Stamp::new(self.version.clock, self.version.life, self.home, self.ttl_ms)
    }

    /// Its message with the header that marks a stored value, which is written into `headers`.
    pub(super) fn as_stored<'b>(&self, headers: &'b mut Vec<u8>) -> Message<'b>
    where
        'a: 'b,
    {
        headers.clear();
        headers.extend_from_slice(self.headers.strip_suffix(b"\r\n").unwrap_or(b"NATS/1.0\r\n"));
        headers.extend_from_slice(b"Bruit-Retained: true\r\n\r\n");
        Message { headers, ..self.message() }
    }
}

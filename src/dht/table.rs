//! The k-buckets of one address family.
//!
//! Only a node that has answered, with the id that it was already known by, gets in. A good contact
//! is never pushed out: a newcomer waits as a spare until one stops answering.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use super::address::{Family, Scope, network, seat};
use super::snapshot::Snapshot;
use super::{Config, Contact, Id};
use crate::health::{Backoff, Breaker, Latency};
use crate::time::Tick;

/// After this long a silent contact is pinged, and an unchanged bucket is refreshed.
pub(super) const IDLE: Duration = Duration::from_mins(15);
const MISSES_TO_GO_BAD: u32 = 2;
/// Bad contacts are kept until there is something better, so that an outage empties no table.
const BAD_PINGS: Backoff = Backoff::new(Duration::from_secs(30), IDLE, 0.0);

/// What is known of a contact's 256-bit id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum LongId {
    Unknown,
    Offered,
    Proven,
    Unproven,
}

#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub contact: Contact,
    pub latency: Latency,
    pub breaker: Breaker,
    pub long_id: LongId,
    next_ping: Tick,
}

impl Entry {
    pub fn is_bad(&self) -> bool {
        self.breaker.misses() >= MISSES_TO_GO_BAD
    }
}

/// Both lists run from the least recently heard to the most.
#[derive(Debug, Default)]
struct Bucket {
    live: Vec<Entry>,
    spare: Vec<Entry>,
    next_refresh: Tick,
}

impl Bucket {
    fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.live.iter().chain(&self.spare)
    }

    fn list_holding(&mut self, id: &Id) -> Option<(&mut Vec<Entry>, usize)> {
        [&mut self.live, &mut self.spare].into_iter().find_map(|list| {
            list.iter().position(|entry| entry.contact.id == *id).map(|at| (list, at))
        })
    }
}

#[derive(Debug)]
pub(super) struct Table {
    own_id: Id,
    /// Bucket `n` holds the ids that share `n` bits with ours. The last holds all closer ones too.
    buckets: Vec<Bucket>,
    /// Who holds each [`seat`].
    seats: BTreeMap<SocketAddr, Id>,
    bucket_size: usize,
    enforce_ids: bool,
    /// Whether the last snapshot is out of date.
    pub changed: bool,
}

impl Table {
    pub fn new(own_id: Id, config: &Config, now: Tick) -> Self {
        Self {
            own_id,
            buckets: vec![Bucket { next_refresh: now + IDLE, ..Bucket::default() }],
            seats: BTreeMap::new(),
            bucket_size: config.dht_bucket_size,
            enforce_ids: config.dht_enforce_ids,
            changed: false,
        }
    }

    pub fn own_id(&self) -> Id {
        self.own_id
    }

    /// Sorts the contacts afresh around a new id.
    pub fn move_to(&mut self, own_id: Id, now: Tick) {
        let old = std::mem::replace(&mut self.buckets, vec![Bucket::default()]);
        (self.own_id, self.changed) = (own_id, true);
        self.seats.clear();
        let (live, spare): (Vec<_>, Vec<_>) =
            old.into_iter().map(|old| (old.live, old.spare)).unzip();
        for entry in live.into_iter().chain(spare).flatten() {
            if self.accepts(&entry.contact) {
                self.insert(entry, now);
            }
        }
    }

    pub fn live(&self) -> impl Iterator<Item = &Entry> {
        self.buckets.iter().flat_map(|bucket| &bucket.live)
    }

    pub fn good(&self) -> impl Iterator<Item = &Entry> {
        self.live().filter(|entry| !entry.is_bad())
    }

    pub fn get(&self, address: SocketAddr) -> Option<&Entry> {
        self.with_id(self.seats.get(&seat(address))?)
            .filter(|entry| entry.contact.address == address)
    }

    fn get_mut(&mut self, address: SocketAddr) -> Option<&mut Entry> {
        let id = self.get(address)?.contact.id;
        self.bucket_mut(&id).list_holding(&id).map(|(list, at)| &mut list[at])
    }

    /// Notes an answer from `contact`, and admits it if its id is `confirmed`: the one that it was
    /// asked under. Returns false if it was here under another id, and has been thrown out.
    pub fn answered(
        &mut self,
        contact: Contact,
        confirmed: bool,
        rtt: Duration,
        now: Tick,
    ) -> bool {
        let known = self.get(contact.address).map(|entry| entry.contact.id);
        if known != Some(contact.id) {
            if let Some(former) = known {
                self.remove(&former);
            }
            if !confirmed || !self.accepts(&contact) {
                return known.is_none();
            }
            let (latency, breaker) = Default::default();
            let long_id = LongId::Unknown;
            self.insert(Entry { contact, latency, breaker, long_id, next_ping: now }, now);
        }
        if let Some(entry) = self.touch(&contact.id, now) {
            let was_bad = entry.is_bad();
            entry.latency.observe(rtt);
            entry.breaker.reply();
            self.changed |= was_bad;
        }
        self.bucket_mut(&contact.id).next_refresh = now + IDLE;
        true
    }

    /// Notes a query from `contact`, which anyone could have forged. Returns whether to ping it.
    pub fn queried(&mut self, contact: Contact, now: Tick) -> bool {
        match self.get(contact.address) {
            Some(entry) if entry.contact.id == contact.id && entry.breaker.misses() == 0 => {
                self.touch(&contact.id, now);
                false
            }
            Some(_) => true,
            None => self.wants(&contact),
        }
    }

    /// Whether `contact` is new, and would be of use if it answered.
    pub fn wants(&self, contact: &Contact) -> bool {
        self.is_hungry(self.index_of(&contact.id)) && self.accepts(contact)
    }

    /// Notes a query that timed out. One that the contact may not know only brings on a ping.
    pub fn missed(&mut self, address: SocketAddr, basic: bool, now: Tick) {
        let Some(entry) = self.get_mut(address) else { return };
        if basic {
            entry.breaker.miss();
        }
        let Some(further) = entry.breaker.misses().checked_sub(MISSES_TO_GO_BAD) else {
            entry.next_ping = now;
            return;
        };
        entry.next_ping = now + BAD_PINGS.nominal(further);
        let id = entry.contact.id;
        if !self.bucket_mut(&id).spare.is_empty() {
            self.remove(&id);
        }
        self.changed |= further == 0;
    }

    /// Notes what has been learned of a contact's 256-bit id. An offer never undoes a verdict.
    pub fn note_long_id(&mut self, contact: Contact, long_id: LongId) {
        if let Some(entry) = self.get_mut(contact.address)
            && entry.contact == contact
            && (long_id != LongId::Offered || entry.long_id == LongId::Unknown)
        {
            entry.long_id = long_id;
            self.changed |= long_id == LongId::Proven;
        }
    }

    /// Up to `count` contacts whose ping is due, the stalest first.
    pub fn due_pings(&self, now: Tick, count: usize) -> Vec<Contact> {
        let mut due: Vec<_> = self.live().filter(|entry| entry.next_ping <= now).collect();
        due.sort_by_key(|entry| entry.next_ping);
        due.into_iter().take(count).map(|entry| entry.contact).collect()
    }

    /// A bucket whose refresh is due. It will not be due again for a while.
    pub fn take_due_refresh(&mut self, now: Tick) -> Option<usize> {
        let index = self.buckets.iter().position(|bucket| bucket.next_refresh <= now)?;
        self.buckets[index].next_refresh = now + IDLE;
        Some(index)
    }

    /// Makes the refresh of every bucket with room due, but for the one around our own id.
    pub fn refresh_sparse_buckets(&mut self, now: Tick) {
        for bucket in self.buckets.iter_mut().rev().skip(1) {
            if bucket.live.len() < self.bucket_size {
                bucket.next_refresh = now;
            }
        }
    }

    pub fn snapshot(&self, family: Family) -> Snapshot {
        let contacts = self.good().map(|entry| entry.contact).collect();
        let mut snapshot = Snapshot::new(family, self.own_id, contacts);
        snapshot.hungry = (0..self.buckets.len()).map(|index| self.is_hungry(index)).collect();
        snapshot.proven = self.good().filter(|entry| entry.long_id == LongId::Proven).count();
        snapshot
    }

    fn index_of(&self, id: &Id) -> usize {
        self.own_id.shared_bits(id).min(self.buckets.len() - 1)
    }

    fn bucket_mut(&mut self, id: &Id) -> &mut Bucket {
        let index = self.index_of(id);
        &mut self.buckets[index]
    }

    fn with_id(&self, id: &Id) -> Option<&Entry> {
        self.buckets[self.index_of(id)].entries().find(|entry| entry.contact.id == *id)
    }

    /// A bucket has spares only when it is full of good contacts and cannot split.
    fn is_hungry(&self, index: usize) -> bool {
        self.buckets[index].spare.is_empty()
    }

    /// The good or bad entries that hold `contact`'s id or its seat.
    fn rivals<'a>(&'a self, contact: &'a Contact) -> impl Iterator<Item = &'a Entry> {
        let seated = self.seats.get(&seat(contact.address));
        [Some(&contact.id), seated].into_iter().filter_map(|id| self.with_id(id?))
    }

    fn accepts(&self, contact: &Contact) -> bool {
        let ip = contact.address.ip();
        let shares_network =
            |entry: &Entry| network(entry.contact.address.ip()) == network(ip) && !entry.is_bad();
        let bucket = &self.buckets[self.index_of(&contact.id)];
        contact.id != self.own_id
            && (!self.enforce_ids || contact.conforms())
            && self.rivals(contact).all(Entry::is_bad)
            && !(Scope::of(ip) == Scope::Global && bucket.entries().any(shares_network))
    }

    fn insert(&mut self, entry: Entry, now: Tick) {
        let Contact { id, address } = entry.contact;
        let rivals: Vec<_> = self.rivals(&entry.contact).map(|rival| rival.contact.id).collect();
        rivals.iter().for_each(|rival| self.remove(rival));
        let size = self.bucket_size;
        while self.index_of(&id) + 1 == self.buckets.len()
            && self.buckets.len() < Id::BITS
            && self.bucket_mut(&id).live.len() == size
        {
            self.split(now);
        }
        let bucket = self.bucket_mut(&id);
        let displaced = match bucket.live.iter().find(|entry| entry.is_bad()) {
            _ if bucket.live.len() < size => None,
            None => bucket.spare.first().filter(|_| bucket.spare.len() == size),
            bad => bad,
        };
        if let Some(displaced) = displaced.map(|entry| entry.contact.id) {
            self.remove(&displaced);
        }
        self.seats.insert(seat(address), id);
        let bucket = self.bucket_mut(&id);
        let was_hungry = bucket.spare.is_empty();
        if bucket.live.len() < size { &mut bucket.live } else { &mut bucket.spare }.push(entry);
        self.changed |= was_hungry;
    }

    fn split(&mut self, now: Tick) {
        let (own_id, index) = (self.own_id, self.buckets.len() - 1);
        let is_closer = |entry: &mut Entry| own_id.shared_bits(&entry.contact.id) > index;
        let live = self.buckets[index].live.extract_if(.., is_closer).collect();
        self.buckets.push(Bucket { live, spare: Vec::new(), next_refresh: now + IDLE });
        self.changed = true;
    }

    /// Removes an entry, and fills its place with the spare that was heard last.
    fn remove(&mut self, id: &Id) {
        let size = self.bucket_size;
        let bucket = self.bucket_mut(id);
        let Some(removed) = bucket.list_holding(id).map(|(list, at)| list.remove(at)) else {
            return;
        };
        let was_live = bucket.live.len() < size;
        if was_live {
            bucket.live.extend(bucket.spare.pop());
        }
        self.changed |= bucket.spare.is_empty() || was_live;
        self.seats.remove(&seat(removed.contact.address));
    }

    /// Makes an entry the most recently heard of its list.
    fn touch(&mut self, id: &Id, now: Tick) -> Option<&mut Entry> {
        let (list, at) = self.bucket_mut(id).list_holding(id)?;
        list[at..].rotate_left(1);
        let entry = list.last_mut()?;
        entry.next_ping = now + IDLE;
        Some(entry)
    }
}

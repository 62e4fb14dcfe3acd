//! Where retained messages meet the store, on their way to a shard's subscribers.

use smallvec::{SmallVec, smallvec};

use super::entry::Item;
use super::ratchet::Ratchet;
use super::snapshot::{Horizon, Snapshot, mark};
use super::values::{Merged, Values, is_retainable};
use super::{Fetched, Version};
use crate::gossip::message::Selection;
use crate::gossip::{Message, Messages, PublishError, Record, Run, Stamp, subject};
use crate::time::Tick;

const RETAIN_HEADER: &str = "Bruit-Retain";
const TTL_HEADER: &str = "Bruit-TTL";
/// What precedes the key in a header block that has nothing else.
const KEY_OFFSET: usize = "NATS/1.0\r\nNats-Msg-Id: ".len();

/// A set of the services that take a shard's deliveries, a bit for each.
pub type Readers = u8;

/// One shard's use of the store.
///
/// A driver passes every retained message through it, and must then bring that message to every shard,
/// subscribers or not, with [`Applier::taken`]. Shards report that back through [`Applier::note_received`].
pub struct Applier {
    values: Values,
    has_patterns: bool,
    shard: u8,
    /// The writes that this shard has taken, and the last that it has received from each shard.
    taken: u64,
    received: SmallVec<[u64; 4]>,
    /// There is none while each subject's writes take one way.
    ratchet: Option<Ratchet>,
    overtaken: u64,
    headers: Vec<u8>,
}

impl Applier {
    /// The one for shard number `shard` of `shards`.
    pub fn new(values: Values, shard: usize, shards: usize) -> Self {
        Self {
            has_patterns: !values.patterns().is_empty(),
            values,
            shard: shard as u8,
            taken: 0,
            received: smallvec![0; shards],
            ratchet: None,
            overtaken: 0,
            headers: Vec::new(),
        }
    }

    /// The store.
    pub fn values(&self) -> &Values {
        &self.values
    }

    /// The number of the last write that this shard has taken.
    #[inline]
    pub fn taken(&self) -> u64 {
        self.taken
    }

    /// The messages that [`Applier::in_order`] has left out.
    pub fn overtaken(&self) -> u64 {
        self.overtaken
    }

    /// The writes of `shard` up to `number` have come over the bus, and have been delivered.
    #[inline]
    pub fn note_received(&mut self, shard: usize, number: u64) {
        self.received[shard] = self.received[shard].max(number);
    }

    /// Whether a message that is about to be published here is to be retained.
    #[inline]
    pub fn is_retained(&self, message: &Message<'_>) -> bool {
        (self.has_patterns || has_more_than_key(message)) && self.is_asked(message)
    }

    #[inline(never)]
    fn is_asked(&self, message: &Message<'_>) -> bool {
        let covers = |pattern: &Vec<u8>| subject::matches(pattern, message.subject);
        let is_asked = self.values.patterns().iter().any(covers)
            || header(message, RETAIN_HEADER).is_some_and(|it| it.eq_ignore_ascii_case(b"true"));
        is_asked && is_retainable(message.subject)
    }

    /// Stamps a message of `publisher`, and stores it once `send` has taken it. The readers in `direct`
    /// get it at once, if at all, and the others over the bus.
    #[inline(never)]
    pub fn publish(
        &mut self,
        now: Tick,
        message: &Message<'_>,
        (publisher, direct): (Readers, Readers),
        send: impl FnOnce(Record<'_>) -> Result<(), PublishError>,
    ) -> Result<Stamp, PublishError> {
        let ttl_ms =
            header(message, TTL_HEADER).map_or(Some(0), ttl_ms).ok_or(PublishError::BadTtl)?;
        self.values.note_use();
        let mut store = self.values.lock();
        let place = store.table.find(message.subject);
        let before = store.table.at(place.slot).map_or(0, |entry| entry.version().clock);
        let Version { clock, origin, life } = self.values.version_after(now, before);
        let stamp = Stamp::new(clock, life, self.values.home(), ttl_ms);
        let item = Item::of(origin, message, &stamp);
        if !store.table.has_room(place, &item, store.limit) {
            store.drops.refused += 1;
            return Err(PublishError::StoreFull);
        }
        send(Record { stamp: Some(&stamp), ..message.into() })?;
        self.taken += 1;
        store.put(now, place, &item, mark(self.taken, self.shard, direct));
        drop(store);
        self.tend_ratchet(now);
        if let Some(ratchet) = &mut self.ratchet {
            ratchet.admit(now, publisher, item.key, item.version);
        }
        Ok(stamp)
    }

    /// Stores the retained messages of a run from another node. Returns what is left of it without
    /// those that a later value has superseded.
    pub fn apply<'a>(
        &mut self,
        now: Tick,
        run: Run<'a>,
        scratch: &'a mut Vec<u8>,
    ) -> Option<Run<'a>> {
        self.values.note_use();
        self.taken += 1;
        let (mut store, mark) = (self.values.lock(), mark(self.taken, self.shard, Readers::MAX));
        select(run, scratch, |item| {
            let merged = store.merge(now, item, mark);
            store.drops.superseded += u64::from(merged == Merged::Superseded);
            !matches!(merged, Merged::Superseded | Merged::Repeat)
        })
    }

    /// Stores the next of some fetched values. Returns its message, if it is news to subscribers.
    pub fn absorb<'a>(
        &mut self,
        now: Tick,
        fetched: &mut Fetched,
        scratch: &'a mut Vec<u8>,
    ) -> Option<Run<'a>> {
        let item = fetched.next(now)?;
        self.values.note_use();
        self.taken += 1;
        let mut store = self.values.lock();
        let merged = store.merge(now, &item, mark(self.taken, self.shard, Readers::MAX));
        let Merged::Stored(had_value) = merged else { return None };
        store.has_news = true;
        drop(store);
        if item.is_deleted() && !had_value {
            return None;
        }
        scratch.clear();
        let message = &item.as_stored(&mut self.headers);
        Record { stamp: Some(&item.stamp()), ..message.into() }.write(true, scratch);
        let origin = item.version.origin;
        Some(Run { origin, hops: 0, position: None, has_values: true, records: scratch })
    }

    /// What is left of a run without the values of which `reader` has had later ones.
    #[inline]
    pub fn in_order<'a>(
        &mut self,
        now: Tick,
        reader: Readers,
        run: Run<'a>,
        scratch: &'a mut Vec<u8>,
    ) -> Option<Run<'a>> {
        self.tend_ratchet(now);
        let Some(ratchet) = &mut self.ratchet else { return Some(run) };
        select(run, scratch, |item| {
            let is_admitted = ratchet.admit(now, reader, item.key, item.version);
            self.overtaken += u64::from(!is_admitted);
            is_admitted
        })
    }

    #[inline]
    fn tend_ratchet(&mut self, now: Tick) {
        if self.values.has_races(now) != self.ratchet.is_some() {
            self.ratchet = self.ratchet.is_none().then(Ratchet::default);
        }
    }

    /// The values that a subscription of `reader` starts with. Call it as the subscription is made.
    #[inline]
    pub fn snapshot(&self, reader: Readers, pattern: &[u8]) -> Option<Snapshot> {
        self.values.is_used().then_some(())?;
        let received = self.received.clone();
        let horizon = Horizon { shard: self.shard, reader, taken: self.taken, received };
        Snapshot::new(&self.values, pattern, horizon)
    }
}

/// Leaves out the retained messages for which `keep` returns false. It copies only if there are some.
#[inline]
fn select<'a>(
    run: Run<'a>,
    scratch: &'a mut Vec<u8>,
    mut keep: impl FnMut(&Item<'a>) -> bool,
) -> Option<Run<'a>> {
    let mut passes = |messages: &Messages<'a>, message: &Message<'a>| {
        messages.stamp().is_none_or(|stamp| keep(&Item::of(run.origin, message, stamp)))
    };
    let (mut messages, mut first) = (run.messages(), 0);
    loop {
        match messages.next() {
            None => return Some(run),
            Some(message) if passes(&messages, &message) => first += 1,
            Some(_) => break,
        }
    }
    scratch.clear();
    let mut selection = Selection::new(run.position.map_or(0, |first| first.number));
    let (mut messages, mut index) = (run.messages(), 0);
    while let Some(message) = messages.next() {
        if index < first || (index > first && passes(&messages, &message)) {
            selection.keep(&messages, scratch);
        }
        index += 1;
    }
    (!scratch.is_empty()).then_some(Run { records: scratch, ..run })
}

/// Most header blocks hold only the key, which then lies within them. They need no search.
#[inline]
fn has_more_than_key(message: &Message<'_>) -> bool {
    let Message { headers, key, .. } = *message;
    let only_value = || headers.get(KEY_OFFSET..headers.len().saturating_sub(4));
    !headers.is_empty() && !only_value().is_some_and(|value| std::ptr::eq(value, key))
}

#[inline]
fn header<'a>(message: &Message<'a>, name: &str) -> Option<&'a [u8]> {
    let headers = Some(message.headers).filter(|headers| !headers.is_empty())?;
    memchr::memchr_iter(b'\n', headers).find_map(|end| {
        let (own, rest) = headers[end + 1..].split_at_checked(name.len())?;
        let value =
            rest.strip_prefix(b":").filter(|_| own.eq_ignore_ascii_case(name.as_bytes()))?;
        Some(value[..memchr::memchr(b'\r', value)?].trim_ascii())
    })
}

/// A time with a unit, from a millisecond to 49 days.
fn ttl_ms(text: &[u8]) -> Option<u32> {
    let ttl = humantime::parse_duration(str::from_utf8(text).ok()?).ok()?;
    ttl.as_millis().try_into().ok().filter(|millis| *millis > 0)
}

//! One key's value, as a table holds it and as it travels.

use std::sync::Arc;
use std::time::Duration;

use crate::gossip::NodeId;
use crate::gossip::wire::{Put, Reader};
use crate::time::Tick;

const KEY_FOLLOWS_ORIGIN: u8 = 1;
const HAS_HEADERS: u8 = 1 << 1;
const HAS_TTL: u8 = 1 << 2;
/// The longest key: a subject, or a node id and a reserved key.
const MAX_KEY: usize = 1200;
/// What an entry takes beside its bytes, with its share of the indexes.
pub const OVERHEAD: usize = 128;

/// Of two writes to one key, the one with the greater version wins on every node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    /// The hybrid clock: nanoseconds of wall time, or more if the value before had more.
    pub clock: u64,
    /// The node that wrote it.
    pub origin: NodeId,
    /// Random in each life of that node, which may come to the same clock twice.
    pub life: u16,
}

/// A write. With an empty payload it is a tombstone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Item<'a> {
    /// A subject, or a reserved key.
    pub key: &'a [u8],
    /// A NATS header block, or nothing.
    pub headers: &'a [u8],
    /// The value.
    pub payload: &'a [u8],
    /// Its rank among the writes to that key.
    pub version: Version,
    /// A hash of the name of the origin's cluster.
    pub home: u32,
    /// Summed over the nodes that have held it, so no wall clock has a say.
    pub age: Duration,
    /// The age in milliseconds at which it becomes a tombstone, or zero.
    pub ttl_ms: u32,
}

impl<'a> Item<'a> {
    pub(super) fn is_deleted(&self) -> bool {
        self.payload.is_empty()
    }

    /// The memory that it would take.
    pub(super) fn size(&self) -> usize {
        OVERHEAD + self.key.len() + self.headers.len() + self.payload.len()
    }

    /// The same item, or its tombstone if its time to live has run out.
    pub(super) fn current(self) -> Self {
        if self.ttl_ms != 0 && self.age.as_millis() >= self.ttl_ms.into() {
            Self { headers: &[], payload: &[], ..self }
        } else {
            self
        }
    }

    /// How long it has been a tombstone.
    pub(super) fn deleted_for(&self) -> Duration {
        self.age.saturating_sub(Duration::from_millis(self.ttl_ms.into()))
    }

    pub(super) fn write(&self, out: &mut Vec<u8>) {
        let Version { clock, origin, life } = self.version;
        let short_key = self.key.strip_prefix(&origin.0);
        let flag = |bit, is_set| if is_set { bit } else { 0 };
        out.push(
            flag(KEY_FOLLOWS_ORIGIN, short_key.is_some())
                | flag(HAS_HEADERS, !self.headers.is_empty())
                | flag(HAS_TTL, self.ttl_ms != 0),
        );
        out.put(&clock.to_le_bytes());
        out.put(&life.to_le_bytes());
        out.put(&self.home.to_le_bytes());
        out.put_millis(self.age);
        out.put_varint(short_key.unwrap_or(self.key).len() as u64);
        out.put(&origin.0);
        out.put(short_key.unwrap_or(self.key));
        if self.ttl_ms != 0 {
            out.put_varint(self.ttl_ms.into());
        }
        if !self.headers.is_empty() {
            out.put_bytes(self.headers);
        }
        out.put_bytes(self.payload);
    }

    pub(super) fn read(reader: &mut Reader<'a>) -> Option<Self> {
        let (flags, clock) = (reader.u8()?, reader.u64()?);
        let (life, home, age) =
            (u16::from_le_bytes(reader.array()?), reader.u32()?, reader.millis()?);
        let key_len = usize::try_from(reader.varint()?).ok()?;
        let both = reader.0.split_off(..size_of::<NodeId>() + key_len)?;
        let (origin, rest) = both.split_first_chunk()?;
        let key = if flags & KEY_FOLLOWS_ORIGIN != 0 { both } else { rest };
        let ttl_ms = if flags & HAS_TTL != 0 { reader.varint()?.try_into().ok()? } else { 0 };
        let headers = if flags & HAS_HEADERS != 0 { reader.bytes()? } else { &[] };
        let (version, payload) =
            (Version { clock, origin: NodeId(*origin), life }, reader.bytes()?);
        let item = Self { key, headers, payload, version, home, age, ttl_ms };
        (1..=MAX_KEY).contains(&key.len()).then_some(item.current())
    }
}

/// What many entries have in common, and so share.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Source {
    origin: NodeId,
    life: u16,
    home: u32,
    ttl_ms: u32,
}

impl Source {
    #[inline]
    fn of(item: &Item<'_>) -> Self {
        let Item { version: Version { origin, life, .. }, home, ttl_ms, .. } = *item;
        Self { origin, life, home, ttl_ms }
    }
}

/// The sources that a table has lately seen.
pub struct Sources(Box<[Option<Arc<Source>>; 256]>);

impl Default for Sources {
    fn default() -> Self {
        Self(Box::new([const { None }; _]))
    }
}

impl Sources {
    fn share(&mut self, source: Source) -> Arc<Source> {
        let index = mix(u64::from(source.origin.prefix()) << 32 | u64::from(source.ttl_ms)) as u8;
        let recent = &mut self.0[usize::from(index)];
        recent.take_if(|recent| **recent != source);
        recent.get_or_insert_with(|| Arc::new(source)).clone()
    }
}

/// An item in a table. A node may hold millions, so it is laid out tightly.
pub struct Entry {
    /// The key, the headers and the payload.
    bytes: Box<[u8]>,
    clock: u64,
    source: Arc<Source>,
    /// In milliseconds of this node's clock, which may have started later.
    written_at: i64,
    /// Of the key. It is the same at every node.
    hash: u64,
    /// Means what the table's owner wants.
    pub mark: u64,
    headers_len: u32,
    key_len: u16,
}

const _: () = assert!(size_of::<Entry>() <= 64);

#[inline]
fn millis(now: Tick) -> i64 {
    (now.as_nanos() / 1_000_000) as i64
}

impl Entry {
    pub fn new(now: Tick, item: &Item<'_>, mark: u64, sources: &mut Sources) -> Self {
        let hash = blake3::hash(item.key);
        Self {
            bytes: [item.key, item.headers, item.payload].concat().into(),
            clock: item.version.clock,
            source: sources.share(Source::of(item)),
            written_at: millis(now) - item.age.as_millis() as i64,
            hash: u64::from_le_bytes(*hash.as_bytes().first_chunk().expect("it has 32 bytes")),
            mark,
            headers_len: item.headers.len() as u32,
            key_len: item.key.len() as u16,
        }
    }

    /// Takes a later write to the same key, in the same memory if it is as long.
    #[inline]
    pub fn replace(&mut self, now: Tick, item: &Item<'_>, mark: u64, sources: &mut Sources) {
        let value = &mut self.bytes[usize::from(self.key_len)..];
        if value.len() == item.headers.len() + item.payload.len() {
            let (headers, payload) = value.split_at_mut(item.headers.len());
            if !headers.is_empty() {
                headers.copy_from_slice(item.headers);
            }
            payload.copy_from_slice(item.payload);
        } else {
            self.bytes = [item.key, item.headers, item.payload].concat().into();
        }
        if *self.source != Source::of(item) {
            self.source = sources.share(Source::of(item));
        }
        (self.clock, self.mark) = (item.version.clock, mark);
        self.headers_len = item.headers.len() as u32;
        self.written_at = millis(now) - item.age.as_millis() as i64;
    }

    /// Drops the value and keeps the version.
    pub fn bury(&mut self) {
        (self.bytes, self.headers_len) = (self.key().into(), 0);
    }

    #[inline]
    pub fn key(&self) -> &[u8] {
        &self.bytes[..self.key_len.into()]
    }

    #[inline]
    pub fn payload(&self) -> &[u8] {
        &self.bytes[usize::from(self.key_len) + self.headers_len as usize..]
    }

    #[inline]
    pub fn is_deleted(&self) -> bool {
        self.bytes.len() == usize::from(self.key_len) + self.headers_len as usize
    }

    #[inline]
    pub fn version(&self) -> Version {
        Version { clock: self.clock, origin: self.source.origin, life: self.source.life }
    }

    pub fn home(&self) -> u32 {
        self.source.home
    }

    #[inline]
    pub fn size(&self) -> usize {
        OVERHEAD + self.bytes.len()
    }

    /// Where its key lies among all keys.
    #[inline]
    pub fn position(&self) -> u32 {
        (self.hash >> 32) as u32
    }

    /// Stands for the key and the version, at every node alike.
    #[inline]
    pub fn fingerprint(&self) -> u64 {
        let origin = u128::from_le_bytes(self.source.origin.0) as u64;
        mix(mix(self.hash ^ self.clock) ^ origin ^ u64::from(self.source.life))
    }

    /// The entry as it is at `now`.
    pub fn item(&self, now: Tick) -> Item<'_> {
        let (key, rest) = self.bytes.split_at(self.key_len.into());
        let (headers, payload) = rest.split_at(self.headers_len as usize);
        let age = Duration::from_millis((millis(now) - self.written_at).max(0) as u64);
        let (version, home, ttl_ms) = (self.version(), self.source.home, self.source.ttl_ms);
        Item { key, headers, payload, version, home, age, ttl_ms }.current()
    }
}

/// The finaliser of SplitMix64.
#[inline]
fn mix(mut value: u64) -> u64 {
    value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}

//! Rate limits, which keep the node from being used to flood a forged source address.
//!
//! Each is a generic cell rate algorithm: one number, the time by which everything allowed so far
//! would have been paid for.

use std::net::IpAddr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::address::owner;
use crate::time::Tick;

/// How far ahead of its rate a sender may run, in nanoseconds.
const BURST: u64 = SECOND;
const SECOND: u64 = 1_000_000_000;

/// The new paid-until time, if `cost` more nanoseconds are within the burst.
#[inline]
fn charge(paid_until: u64, now: Tick, cost: u64) -> Option<u64> {
    let start = paid_until.max(now.as_nanos());
    (start - now.as_nanos() < BURST).then(|| start + cost)
}

/// A limit on something that one shard does.
#[derive(Clone, Debug)]
pub(super) struct Pace {
    cost: u64,
    paid_until: u64,
}

impl Pace {
    pub fn per_second(rate: u64) -> Self {
        Self { cost: SECOND / rate, paid_until: 0 }
    }

    #[inline]
    pub fn allows(&mut self, now: Tick) -> bool {
        charge(self.paid_until, now, self.cost).map(|until| self.paid_until = until).is_some()
    }
}

/// A limit on the queries of each address, over all shards, in fixed memory.
///
/// A slot holds a tag of the address above its paid-until time. An address that finds another's
/// tag starts afresh, so nobody is ever charged for a stranger, and the hash is keyed, so nobody
/// can choose whose slot to clear. Shards that race on a slot lose one charge.
pub(super) struct AddressLimit {
    slots: Box<[AtomicU64]>,
    hasher: ahash::RandomState,
    cost: u64,
}

impl AddressLimit {
    const SLOTS: usize = 1 << 15;
    /// Times are kept in units of 256 ns, which 52 bits hold for 36 years.
    const UNIT_SHIFT: u32 = 8;
    const TIME_MASK: u64 = (1 << 52) - 1;

    pub fn new(rate: u32, hasher: ahash::RandomState) -> Self {
        let slots = std::iter::repeat_with(AtomicU64::default).take(Self::SLOTS).collect();
        Self { slots, hasher, cost: SECOND / u64::from(rate.max(1)) }
    }

    #[inline]
    pub fn allows(&self, now: Tick, ip: IpAddr) -> bool {
        let hash = self.hasher.hash_one(owner(ip));
        let (slot, tag) = (&self.slots[hash as usize % Self::SLOTS], hash & !Self::TIME_MASK);
        let held = slot.load(Relaxed);
        let paid_until = if held & !Self::TIME_MASK == tag { held & Self::TIME_MASK } else { 0 };
        let charged = charge(paid_until << Self::UNIT_SHIFT, now, self.cost);
        let units = |until: u64| until.div_ceil(1 << Self::UNIT_SHIFT) & Self::TIME_MASK;
        charged.map(|until| slot.store(tag | units(until), Relaxed)).is_some()
    }
}

/// A limit on the bytes that all shards send in reply. They draw on it a grant at a time.
pub(super) struct ByteLimit {
    paid_until: AtomicU64,
    grant: u64,
    cost: u64,
}

impl ByteLimit {
    pub fn new(bytes_per_second: usize) -> Self {
        let rate = (bytes_per_second as u64).max(1);
        let grant = (rate / 64).clamp(2048, 65_536);
        Self { paid_until: AtomicU64::new(0), grant, cost: grant * SECOND / rate }
    }

    /// More bytes to send, or none for now.
    pub fn draw(&self, now: Tick) -> u64 {
        let charged =
            self.paid_until.fetch_update(Relaxed, Relaxed, |at| charge(at, now, self.cost));
        charged.map_or(0, |_| self.grant)
    }
}

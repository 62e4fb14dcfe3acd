//! A map that all shards share, with a cap in bytes.
//!
//! It is split into stripes, each behind a reader-writer lock that is held only to copy a value in
//! or out. When it is full it refuses what is new: nothing that it has acknowledged is pushed out.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use crossbeam::utils::CachePadded;
use hashbrown::HashTable;

use super::Id;
use super::krpc::Refusal;
use crate::time::Tick;

/// About how much a stripe holds, which bounds the time that growing or sweeping one takes.
const STRIPE_BYTES: usize = 1 << 20;
/// A sample looks no further than this, however large and empty the store is.
const SAMPLED_STRIPES: usize = 64;

/// What a [`Store`] holds.
pub(super) trait Stored {
    /// The most heap memory that it may be holding.
    fn heap_bytes(&self) -> usize;
    /// Drops what has expired, and says whether anything is left.
    fn retain(&mut self, now: Tick) -> bool;
}

struct Stripe<V> {
    /// Dense, so that it can be sampled, and walked in an order that no hash decides.
    /// Boxed, so that growth moves little and leaves no large blocks behind.
    entries: Vec<Box<(Id, V)>>,
    index: HashTable<u32>,
}

impl<V> Stripe<V> {
    fn position(&self, hash: u64, key: &Id) -> Option<usize> {
        self.index.find(hash, |at| self.entries[*at as usize].0 == *key).map(|at| *at as usize)
    }
}

pub(super) struct Store<V> {
    stripes: Box<[CachePadded<RwLock<Stripe<V>>>]>,
    hasher: ahash::RandomState,
    capacity: usize,
    used: CachePadded<AtomicUsize>,
    len: AtomicUsize,
}

impl<V: Stored> Store<V> {
    /// What an entry is charged besides its heap: its box, as the allocator rounds it, and its place
    /// in a vector and an index, which may just have doubled and left as much again behind.
    const ENTRY_BYTES: usize = size_of::<(Id, V)>() * 5 / 4 + 4 * (size_of::<usize>() + 6);

    pub fn new(capacity: usize, hasher: ahash::RandomState) -> Self {
        let stripe = || RwLock::new(Stripe { entries: Vec::new(), index: HashTable::new() }).into();
        let count = (capacity / STRIPE_BYTES).next_power_of_two();
        let stripes = std::iter::repeat_with(stripe).take(count).collect();
        Self { stripes, hasher, capacity, used: CachePadded::default(), len: AtomicUsize::new(0) }
    }

    pub fn len(&self) -> usize {
        self.len.load(Relaxed)
    }

    pub fn used_bytes(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub fn stripes(&self) -> usize {
        self.stripes.len()
    }

    /// Lends the value at `key` to `read`.
    #[inline]
    pub fn read<T>(&self, key: &Id, read: impl FnOnce(Option<&V>) -> T) -> T {
        let hash = self.hasher.hash_one(key.0);
        let stripe = self.reading(self.stripe_of(hash));
        read(stripe.position(hash, key).map(|at| &stripe.entries[at].1))
    }

    /// Changes the value at `key`, or inserts a new one. `change` is told whether it may grow.
    pub fn write(
        &self,
        key: &Id,
        create: impl FnOnce() -> V,
        change: impl FnOnce(&mut V, bool) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let hash = self.hasher.hash_one(key.0);
        let stripe = &mut *self.writing(self.stripe_of(hash));
        if let Some(at) = stripe.position(hash, key) {
            let value = &mut stripe.entries[at].1;
            let before = value.heap_bytes();
            change(value, self.used_bytes() + before < self.capacity)?;
            self.used.fetch_add(value.heap_bytes().wrapping_sub(before), Relaxed);
            return Ok(());
        }
        // The last eighth is kept for what is already here, so a flood of new keys cannot stunt it.
        if self.used_bytes() >= self.capacity - self.capacity / 8 {
            return Err(Refusal::FULL);
        }
        let value = create();
        self.used.fetch_add(Self::ENTRY_BYTES + value.heap_bytes(), Relaxed);
        self.len.fetch_add(1, Relaxed);
        stripe.entries.push(Box::new((*key, value)));
        self.index_entry(stripe, stripe.entries.len() - 1);
        Ok(())
    }

    /// Passes `take` up to `count` keys, from a place that `random` picks.
    pub fn sample(&self, random: u64, mut count: usize, mut take: impl FnMut(&Id)) {
        let first = self.stripe_of(random);
        for number in (first..self.stripes()).chain(0..first).take(SAMPLED_STRIPES) {
            let entries = &self.reading(number).entries;
            let (head, tail) = entries.split_at(random as u32 as usize % entries.len().max(1));
            tail.iter().chain(head).take(count).for_each(|entry| take(&entry.0));
            count = count.saturating_sub(entries.len());
            if count == 0 {
                return;
            }
        }
    }

    /// Frees what has expired in one stripe.
    pub fn sweep(&self, number: usize, now: Tick) {
        let stripe = &mut *self.writing(number);
        let (before, mut freed) = (stripe.entries.len(), 0);
        stripe.entries.retain_mut(|entry| {
            let value = &mut entry.1;
            let heap = value.heap_bytes();
            let keep = value.retain(now);
            freed += if keep { heap - value.heap_bytes() } else { heap + Self::ENTRY_BYTES };
            keep
        });
        self.used.fetch_sub(freed, Relaxed);
        let after = stripe.entries.len();
        if after < before {
            self.len.fetch_sub(before - after, Relaxed);
            stripe.entries.shrink_to(2 * after);
            stripe.index = HashTable::with_capacity(after);
            (0..after).for_each(|at| self.index_entry(stripe, at));
        }
    }

    fn index_entry(&self, Stripe { entries, index }: &mut Stripe<V>, at: usize) {
        let hash = |at: &u32| self.hasher.hash_one(entries[*at as usize].0.0);
        index.insert_unique(hash(&(at as u32)), at as u32, hash);
    }

    /// Uses bits that the index does not.
    #[inline]
    fn stripe_of(&self, hash: u64) -> usize {
        (hash >> 32) as usize & (self.stripes() - 1)
    }

    #[inline]
    fn reading(&self, number: usize) -> RwLockReadGuard<'_, Stripe<V>> {
        self.stripes[number].read().unwrap_or_else(PoisonError::into_inner)
    }

    fn writing(&self, number: usize) -> RwLockWriteGuard<'_, Stripe<V>> {
        self.stripes[number].write().unwrap_or_else(PoisonError::into_inner)
    }
}

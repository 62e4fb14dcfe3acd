//! Transactions that are waiting for a block.

use std::collections::BTreeMap;

use ahash::RandomState;
use hashbrown::HashSet;

use super::relay::PeerId;
use super::wire::{Block, Transaction};

pub(super) struct Entry {
    pub bytes: Box<[u8]>,
    /// Who sent it, for as long as it has not been passed on.
    pub held_from: Option<PeerId>,
    /// A hash of the unsigned part, so that a block also removes copies with other signatures.
    fingerprint: u64,
}

/// It has no index: duplicates never get this far, and all that a batch of blocks includes is
/// removed in one sweep.
pub(super) struct Mempool {
    by_expiration: BTreeMap<u32, Vec<Entry>>,
    len: usize,
    bytes: usize,
    max_len: usize,
    max_bytes: usize,
    hasher: RandomState,
    /// The fingerprints of what blocks have included since the last sweep.
    included: HashSet<u64, RandomState>,
}

impl Mempool {
    pub fn new(max_len: usize, max_bytes: usize) -> Self {
        let (by_expiration, hasher, included) = Default::default();
        Self { by_expiration, len: 0, bytes: 0, max_len, max_bytes, hasher, included }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Adds a transaction, and returns how many of the soonest to expire then had to go.
    #[inline]
    pub fn insert(&mut self, transaction: &Transaction<'_>, held_from: Option<PeerId>) -> u64 {
        let is_soonest = |soonest: &u32| transaction.terms.expiration <= *soonest;
        if self.len == self.max_len && self.by_expiration.keys().next().is_some_and(is_soonest) {
            return 1;
        }
        let fingerprint = self.hasher.hash_one(transaction.unsigned);
        let entry = Entry { bytes: transaction.bytes.into(), held_from, fingerprint };
        self.len += 1;
        self.bytes += entry.bytes.len();
        self.by_expiration.entry(transaction.terms.expiration).or_default().push(entry);
        let mut evicted = 0;
        while (self.len > self.max_len || self.bytes > self.max_bytes)
            && let Some(mut soonest) = self.by_expiration.first_entry()
        {
            self.bytes -= soonest.get_mut().pop().map_or(0, |entry| entry.bytes.len());
            self.len -= 1;
            evicted += 1;
            if soonest.get().is_empty() {
                soonest.remove();
            }
        }
        evicted
    }

    /// Notes a block's transactions for the next sweep.
    pub fn note_included(&mut self, block: &Block<'_>) {
        self.included.extend(block.transactions().map(|it| self.hasher.hash_one(it.unsigned)));
    }

    /// Removes what blocks have included, and whatever `keep` does not want.
    pub fn sweep(&mut self, mut keep: impl FnMut(&mut Entry) -> bool) {
        let included = std::mem::take(&mut self.included);
        (self.len, self.bytes) = (0, 0);
        self.by_expiration.retain(|_, entries| {
            entries.retain_mut(|entry| !included.contains(&entry.fingerprint) && keep(entry));
            entries.shrink_to(2 * entries.len());
            self.len += entries.len();
            self.bytes += entries.iter().map(|entry| entry.bytes.len()).sum::<usize>();
            !entries.is_empty()
        });
    }
}

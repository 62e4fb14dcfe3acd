//! The routing table as shards answer from it: immutable, sorted, and already in wire form.

use std::net::IpAddr;
use std::ops::Range;

use super::address::{Family, from_compact, with_compact};
use super::{Contact, Id};

/// The good contacts of one family.
#[derive(Clone, Debug)]
pub(super) struct Snapshot {
    /// This node's id in that family.
    pub own_id: Id,
    /// The address at which others see this node, if that is known.
    pub external: Option<IpAddr>,
    /// Whether each bucket has use for a newcomer.
    pub hungry: Vec<bool>,
    /// How many contacts have proven a 256-bit id.
    pub proven: usize,
    ids: Vec<Id>,
    compact: Vec<u8>,
    node_len: usize,
}

impl Snapshot {
    pub fn new(family: Family, own_id: Id, mut contacts: Vec<Contact>) -> Self {
        contacts.sort_unstable_by_key(|contact| contact.id);
        let mut compact = Vec::with_capacity(contacts.len() * family.node_len());
        for contact in &contacts {
            compact.extend_from_slice(&contact.id.0);
            with_compact(contact.address, |bytes| compact.extend_from_slice(bytes));
        }
        let ids = contacts.iter().map(|contact| contact.id).collect();
        let node_len = family.node_len();
        Self { own_id, external: None, hungry: vec![true], proven: 0, ids, compact, node_len }
    }

    pub fn len(&self) -> usize {
        self.ids.len()
    }

    pub fn contacts(&self) -> impl Iterator<Item = Contact> {
        let nodes = self.ids.iter().zip(self.compact.chunks(self.node_len));
        nodes
            .filter_map(|(id, node)| Some(Contact { id: *id, address: from_compact(&node[20..])? }))
    }

    #[inline]
    pub fn contains(&self, id: &Id) -> bool {
        let number = |id: &Id| id.distance(&Id::default());
        self.ids.binary_search_by_key(&number(id), number).is_ok()
    }

    #[inline]
    pub fn is_hungry_for(&self, id: &Id) -> bool {
        self.hungry[self.own_id.shared_bits(id).min(self.hungry.len() - 1)]
    }

    /// Passes `write` the `count` nodes closest to `target`, in runs, nearest run first.
    ///
    /// Sorted ids are the leaves of a binary trie, and every id on the target's side of a branch is
    /// closer than any on the other. So a full bucket is found in a few steps and copied whole.
    #[inline]
    pub fn closest(&self, target: &Id, mut count: usize, mut write: impl FnMut(&[u8])) {
        let mut range = 0..self.len();
        let mut write = |run: Range<usize>| {
            write(&self.compact[run.start * self.node_len..run.end * self.node_len]);
        };
        while count > 0 && range.len() > count {
            let ids = &self.ids[range.clone()];
            let branch = ids[0].shared_bits(&ids[ids.len() - 1]);
            let middle = range.start + ids.partition_point(|id| !id.bit(branch));
            let (low, high) = (range.start..middle, middle..range.end);
            let (near, far) = if target.bit(branch) { (high, low) } else { (low, high) };
            if near.len() >= count {
                range = near;
            } else {
                count -= near.len();
                write(near);
                range = far;
            }
        }
        if count > 0 {
            write(range);
        }
    }
}

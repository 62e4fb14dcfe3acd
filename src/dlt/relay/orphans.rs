//! Blocks whose parents have yet to come.

use std::collections::BTreeMap;

use super::PeerId;
use crate::dlt::wire::{Block, BlockId};

const MAX_BLOCKS: usize = 256;
const MAX_BYTES: usize = 32 << 20;

pub(super) struct Orphan {
    pub from: PeerId,
    pub bytes: Vec<u8>,
    /// Whether a peer that we follow has applied it or a descendant, and so its parent too.
    pub is_applied: bool,
    previous: BlockId,
}

#[derive(Default)]
pub(super) struct Orphans {
    /// In order of number, which is how ids begin.
    by_id: BTreeMap<BlockId, Orphan>,
    bytes: usize,
}

impl Orphans {
    /// When full it gives up the highest, which a node will serve again. The lowest may be the
    /// only copies that we get of blocks that won a fork.
    pub fn insert(&mut self, from: PeerId, id: BlockId, block: &Block<'_>, is_applied: bool) {
        let is_applied = is_applied || self.voucher(id).is_some();
        self.by_id.entry(id).or_insert_with(|| {
            self.bytes += block.bytes.len();
            Orphan {
                from,
                bytes: block.bytes.to_vec(),
                is_applied: false,
                previous: block.previous,
            }
        });
        let mut next = id;
        while let Some(orphan) = self.by_id.get_mut(&next).filter(|it| is_applied && !it.is_applied)
        {
            (orphan.is_applied, orphan.from, next) = (true, from, orphan.previous);
        }
        while (self.by_id.len() > MAX_BLOCKS || self.bytes > MAX_BYTES)
            && let Some((_, highest)) = self.by_id.pop_last()
        {
            self.bytes -= highest.bytes.len();
        }
    }

    /// Moves the children of `parent` to `taken`.
    pub fn take_children(&mut self, parent: BlockId, taken: &mut Vec<Orphan>) {
        let ids: Vec<_> = self.children(parent).map(|(id, _)| *id).collect();
        for orphan in ids.iter().filter_map(|id| self.by_id.remove(id)) {
            self.bytes -= orphan.bytes.len();
            taken.push(orphan);
        }
    }

    /// A peer that we follow and that has applied a child of this block.
    pub fn voucher(&self, id: BlockId) -> Option<PeerId> {
        self.children(id).find(|(_, child)| child.is_applied).map(|(_, child)| child.from)
    }

    /// The highest block, up to number `highest`, that has a voucher and that we lack.
    pub fn missing_parent(&self, highest: u32) -> Option<BlockId> {
        let parents = self.by_id.values().rev().filter(|it| it.is_applied).map(|it| it.previous);
        parents.skip_while(|id| id.number() > highest).find(|id| !self.by_id.contains_key(id))
    }

    /// The number of the highest, or 0.
    pub fn height(&self) -> u32 {
        self.by_id.keys().next_back().map_or(0, BlockId::number)
    }

    /// Forgets those that would need block `floor` to be undone.
    pub fn prune(&mut self, floor: u32) {
        while let Some(lowest) = self.by_id.first_entry().filter(|it| it.key().number() <= floor) {
            self.bytes -= lowest.remove().bytes.len();
        }
    }

    fn children(&self, parent: BlockId) -> impl Iterator<Item = (&BlockId, &Orphan)> {
        let above =
            self.by_id.range(parent..).skip_while(move |it| it.0.number() == parent.number());
        let next = above.take_while(move |(id, _)| id.number() - 1 == parent.number());
        next.filter(move |(_, orphan)| orphan.previous == parent)
    }
}

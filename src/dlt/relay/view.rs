//! Where a peer stands, as far as we can tell.

use super::tree::BlockTree;
use crate::dlt::wire::{BlockId, Position, Span};

#[derive(Default)]
pub(super) struct View {
    /// The latest block that it has named or sent as its own.
    pub tip: BlockId,
    /// Its last irreversible block.
    pub lib: BlockId,
    /// The highest number that it says it has.
    pub claim: u32,
    /// The lowest number that it says it has, or 0.
    pub earliest: u32,
    /// Where its ranges end. For a node that began with a snapshot, that is below its head.
    pub latest: u32,
    /// The lowest number that its answers have shown it may have.
    pub reach: u32,
    /// The highest block of our chain that it has, or 0.
    pub shared: u32,
    /// How far it has gone on a branch that is not ours, or 0.
    pub astray: u32,
    /// Whether either end has found the other aligned, so that pushes may flow.
    pub exchange: bool,
}

impl View {
    pub fn note_span(&mut self, span: Span) {
        (self.earliest, self.latest) = (span.earliest, span.latest);
        self.claim = self.claim.max(span.latest);
    }

    /// Takes a hello or a status. A validator's status may name an older block than its head.
    pub fn note_position(&mut self, tree: &BlockTree, theirs: &Position) {
        let is_lower = (1..self.tip.number()).contains(&theirs.head_number);
        if !is_lower || tree.knows(self.tip) {
            self.claim = theirs.head_number;
            self.note_block(tree, theirs.head);
        }
        self.lib = theirs.lib;
        self.note_span(theirs.span);
    }

    /// Notes that it has a block.
    pub fn note_block(&mut self, tree: &BlockTree, id: BlockId) {
        let is_old_news = id.number() < self.tip.number() && tree.knows(id) && tree.knows(self.tip);
        if !is_old_news {
            self.tip = id;
        }
        self.claim = self.claim.max(self.tip.number());
    }

    /// Works out what its tip and irreversible block say about it and our chain.
    pub fn compare(&mut self, tree: &BlockTree) {
        let (tip, lib) = (self.tip, self.lib);
        let shared = tree.fork_point(tip).or(tree.store.contains(lib).then(|| lib.number()));
        self.shared = self.shared.max(shared.unwrap_or(0));
        self.exchange |= shared.is_some();
        match tree.store.id(tip.number()) {
            Some(ours) if ours != tip => self.astray = self.astray.max(tip.number()),
            Some(_) if tip.number() >= self.astray => (self.astray, self.reach) = (0, 0),
            _ => {}
        }
    }

    /// Notes that our chain has gone back to block `height`.
    pub fn note_rewind(&mut self, height: u32) {
        if self.shared > height && height > 0 {
            self.astray = self.astray.max(self.shared);
        }
        self.shared = self.shared.min(height);
        if height == 0 {
            self.reach = 0;
        }
    }

    /// Whether it has blocks above our head that we lack.
    pub fn is_ahead(&self, tree: &BlockTree) -> bool {
        self.claim > tree.store.height()
            && !(self.tip.number() >= self.claim && tree.knows(self.tip))
    }

    /// Whether it still holds the blocks that follow ours.
    pub fn can_bridge(&self, tree: &BlockTree) -> bool {
        let first = self.first_on_offer();
        first <= self.claim && (tree.store.is_empty() || first <= tree.store.height() + 1)
    }

    /// The first block that it is worth asking for.
    pub fn first_on_offer(&self) -> u32 {
        self.earliest.max(self.reach).max(1)
    }

    /// Whether a block could make it ban us for a dead fork: the block is no higher than its own
    /// head, and it may not know the parent.
    pub fn cannot_link(&self, number: u32) -> bool {
        number <= self.astray && (self.shared == 0 || number > self.shared + 1)
    }
}

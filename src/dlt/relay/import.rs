//! Block import: whose blocks are believed, what each must pass, and what it shows of its sender.

use std::collections::BTreeSet;

use super::Context;
use super::orphans::Orphans;
use super::peers::{BACKBONE, Peers};
use super::tree::BlockTree;
use crate::dlt::wire::{Block, BlockId, PublicKey};
use crate::dlt::{ChainError, Origin};
use crate::time::Tick;

/// Blocks checked in a round for a peer that we do not follow.
const MAX_CHECKS: u32 = 32;
const MAX_DOUBTED: usize = 4096;

/// How a block came.
#[derive(Clone, Copy)]
pub(super) struct Arrival {
    /// The position of its sender.
    pub at: usize,
    /// A node pushes only what it has applied. By number it also serves blocks of side branches,
    /// which it has not even checked.
    pub is_pushed: bool,
    /// Whether an empty chain may begin with it.
    pub may_begin: bool,
}

/// What became of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    /// It is now on the chain or on a side branch.
    New,
    Known,
    /// Its parent is not held.
    Unlinked,
    /// It follows the head and is well formed, but its sender's word is not enough.
    Unproven,
    Refused,
}

/// What became of the blocks of one reply.
#[derive(Default)]
pub(super) struct Receipt {
    pub has_new: bool,
    /// The last of the leading blocks that are now held.
    pub last_linked: Option<u32>,
    /// The block after those.
    pub obstacle: Option<(Outcome, u32)>,
}

#[derive(Default)]
pub(super) struct Importer {
    orphans: Orphans,
    /// Blocks by unknown signers that we offered to an upstream, and that it may hand back unchecked.
    doubted: BTreeSet<BlockId>,
    /// When the last new block came.
    block_at: Tick,
}

impl Importer {
    pub fn new(now: Tick) -> Self {
        Self { block_at: now, ..Self::default() }
    }

    pub fn block_at(&self) -> Tick {
        self.block_at
    }

    /// A block near the head that any peer may supply, because its child gives away its hash.
    pub fn missing_block(&self, tree: &BlockTree) -> Option<BlockId> {
        self.orphans.missing_parent(tree.store.height() + 1).filter(|id| !tree.knows(*id))
    }

    pub fn doubt(&mut self, id: BlockId) {
        self.doubted.insert(id);
        if self.doubted.len() > MAX_DOUBTED {
            self.doubted.pop_first();
        }
    }

    /// Forgets all that would need block `floor` to be undone.
    pub fn prune(&mut self, floor: u32) {
        self.orphans.prune(floor);
        while self.doubted.first().is_some_and(|id| id.number() <= floor) {
            self.doubted.pop_first();
        }
    }

    /// Imports a block, and then the orphans that descend from it.
    pub fn import(
        &mut self,
        cx: &mut Context,
        tree: &mut BlockTree,
        peers: &mut Peers,
        arrival: Arrival,
        block: &Block<'_>,
    ) -> Outcome {
        let id = block.id();
        let outcome = self.import_one(cx, tree, peers, arrival, id, block);
        let mut orphans = Vec::new();
        if outcome == Outcome::New {
            self.orphans.take_children(id, &mut orphans);
        }
        while let Some(orphan) = orphans.pop() {
            if let (Some(at), Ok(child)) = (peers.find(orphan.from), Block::parse(&orphan.bytes)) {
                let arrival = Arrival { at, is_pushed: orphan.is_applied, may_begin: false };
                let id = child.id();
                if self.import_one(cx, tree, peers, arrival, id, &child) == Outcome::New {
                    self.orphans.take_children(id, &mut orphans);
                }
            }
        }
        outcome
    }

    /// Imports the blocks of a reply, as far as they link.
    pub fn import_all(
        &mut self,
        cx: &mut Context,
        tree: &mut BlockTree,
        peers: &mut Peers,
        arrival: Arrival,
        blocks: &[Block<'_>],
    ) -> Receipt {
        self.clear_doubts(blocks);
        let mut receipt = Receipt::default();
        for block in blocks {
            match self.import(cx, tree, peers, arrival, block) {
                Outcome::New => receipt.has_new = true,
                Outcome::Known => {}
                outcome => return Receipt { obstacle: Some((outcome, block.number())), ..receipt },
            }
            receipt.last_linked = Some(block.number());
        }
        receipt
    }

    /// A fetched block that we did not offer vouches for its parent as much as for itself.
    fn clear_doubts(&mut self, blocks: &[Block<'_>]) {
        let mut vouched = None;
        for block in blocks.iter().rev() {
            if self.doubted.is_empty() {
                break;
            }
            let id = block.id();
            if vouched == Some(id) {
                self.doubted.remove(&id);
            }
            vouched = (!self.doubted.contains(&id)).then_some(block.previous);
        }
    }

    fn import_one(
        &mut self,
        cx: &mut Context,
        tree: &mut BlockTree,
        peers: &mut Peers,
        arrival: Arrival,
        id: BlockId,
        block: &Block<'_>,
    ) -> Outcome {
        let at = arrival.at;
        let judged = if tree.knows(id) {
            Ok(Outcome::Known)
        } else if self.is_doubted(tree, arrival, id) {
            cx.totals.drops.unproven_block += 1;
            return Outcome::Refused;
        } else {
            self.admit(cx, tree, peers, arrival, id, block)
        };
        let outcome = match judged {
            Ok(outcome) => outcome,
            Err(ChainError::Storage(error)) => {
                tree.store.note_write_failure(cx.now.tick, &error);
                Outcome::Refused
            }
            Err(error) => {
                if peers.is_followed(at) {
                    tracing::warn!(peer = peers[at].name(), "refused block {id:?}: {error}");
                }
                if let ChainError::Invalid(reason) = error {
                    cx.totals.drops.invalid_block += 1;
                    peers.strike(cx, at, &format!("invalid block: {reason}"));
                    return Outcome::Refused;
                }
                cx.totals.drops.unproven_block += 1;
                if peers.is_followed(at) { Outcome::Refused } else { Outcome::Unproven }
            }
        };
        if outcome == Outcome::New {
            self.block_at = cx.now.tick;
            tree.store.changes.is_news_to_backbone |= at != BACKBONE;
            peers[at].view.tip = id;
        }
        peers[at].note_block(tree, id);
        if outcome == Outcome::New {
            peers.choose_fork(cx, tree);
        }
        outcome
    }

    /// A node that holds a child of its own head has applied it. If it may be on another branch,
    /// holding our offer proves nothing.
    fn is_doubted(&self, tree: &BlockTree, arrival: Arrival, id: BlockId) -> bool {
        !arrival.is_pushed
            && self.doubted.contains(&id)
            && tree.side_height().max(self.orphans.height()) + 1 >= id.number()
            && self.orphans.voucher(id).is_none()
    }

    fn admit(
        &mut self,
        cx: &mut Context,
        tree: &mut BlockTree,
        peers: &mut Peers,
        arrival: Arrival,
        id: BlockId,
        block: &Block<'_>,
    ) -> Result<Outcome, ChainError> {
        // On whose word it is taken.
        let mut believed = arrival.at;
        if !peers.is_followed(arrival.at) {
            let voucher = self.orphans.voucher(id).and_then(|peer| peers.find(peer));
            let extends_head = !tree.store.is_empty() && block.previous == tree.store.head();
            let (is_of_use, sender) = (extends_head || voucher.is_some(), &mut peers[arrival.at]);
            sender.checks += u32::from(is_of_use);
            if !is_of_use || sender.checks > MAX_CHECKS {
                cx.totals.drops.unproven_block += 1;
                return Ok(Outcome::Refused);
            }
            believed = voucher.unwrap_or(believed);
        }
        if !tree.store.can_write(cx.now.tick) {
            cx.totals.drops.paused += 1;
            return Ok(Outcome::Refused);
        }
        let signer = check(block, peers[arrival.at].origin)?;
        let begins = arrival.may_begin && tree.store.is_empty();
        let Some(parent_time) = tree.time_of(block.previous).or(begins.then_some(0)) else {
            cx.totals.drops.unlinked_block += 1;
            self.orphans.insert(peers[believed].id, id, block, arrival.is_pushed);
            return Ok(Outcome::Unlinked);
        };
        if block.timestamp <= parent_time {
            return Err(invalid("its timestamp does not follow its parent's"));
        }
        tree.store.validate(block, &signer, peers[believed].origin, cx.now.unix)?;
        tree.insert(cx, id, block).map(|()| Outcome::New)
    }
}

/// Checks all that a block shows by itself, and returns its signer.
pub(super) fn check(block: &Block<'_>, sender: Origin) -> Result<PublicKey, ChainError> {
    if block.is_opaque() && sender == Origin::Stranger {
        return Err(ChainError::Unproven("it holds an unknown operation"));
    }
    if !block.matches_merkle_root() {
        return Err(invalid("its transactions do not match its merkle root"));
    }
    block.signer().ok_or_else(|| invalid("its signature is not well formed"))
}

fn invalid(reason: &str) -> ChainError {
    ChainError::Invalid(reason.to_owned())
}

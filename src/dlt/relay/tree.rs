//! The block tree: the main chain, the side branches, and the choice between them.
//!
//! A heavier branch wins at once if none of the peers that we follow is still on ours, since their
//! choice is all that a relay has to go by. While they disagree the relay stays put, until the fork
//! is 42 blocks old and the rival has then been the heavier for 6 blocks in a row.

use std::collections::BTreeMap;

use super::Context;
use super::store::Store;
use crate::dlt::wire::{self, Block, BlockId, Position};
use crate::dlt::{ChainError, ForkState, Mode, Origin};

/// Two rounds of the 21 validators.
const THRESHOLD: u32 = 42;
const CONFIRMATIONS: u32 = 6;
const MAX_SIDE_BLOCKS: usize = 4096;
const MAX_SIDE_BYTES: usize = 256 << 20;

struct SideBlock {
    timestamp: u32,
    previous: BlockId,
    weight: u64,
    bytes: Vec<u8>,
}

#[derive(Default)]
struct SideBlocks {
    /// In order of number, which is how ids begin.
    by_id: BTreeMap<BlockId, SideBlock>,
    bytes: usize,
}

impl SideBlocks {
    fn insert(&mut self, id: BlockId, block: &Block<'_>, weight: u64) {
        let Block { timestamp, previous, bytes, .. } = *block;
        self.remove(id);
        self.bytes += bytes.len();
        self.by_id.insert(id, SideBlock { timestamp, previous, weight, bytes: bytes.to_vec() });
        self.remove_oldest_while(|it, _| {
            it.by_id.len() > MAX_SIDE_BLOCKS || it.bytes > MAX_SIDE_BYTES
        });
    }

    fn remove_oldest_while(&mut self, must_go: impl Fn(&Self, u32) -> bool) {
        while let Some(&oldest) = self.by_id.keys().next().filter(|id| must_go(self, id.number())) {
            self.remove(oldest);
        }
    }

    fn remove(&mut self, id: BlockId) -> Option<SideBlock> {
        self.by_id.remove(&id).inspect(|side| self.bytes -= side.bytes.len())
    }

    /// The side blocks from `tip` back.
    fn ancestry(&self, tip: BlockId) -> impl Iterator<Item = (&BlockId, &SideBlock)> {
        let parent = |(_, side): &(_, &SideBlock)| self.by_id.get_key_value(&side.previous);
        std::iter::successors(self.by_id.get_key_value(&tip), parent)
    }

    /// The ids of the same blocks, oldest first.
    fn branch(&self, tip: BlockId) -> Vec<BlockId> {
        let mut ids: Vec<_> = self.ancestry(tip).map(|(id, _)| *id).collect();
        ids.reverse();
        ids
    }
}

/// Where a peer that we follow stands.
pub(super) struct Vote {
    pub origin: Origin,
    pub tip: BlockId,
    pub lib: BlockId,
}

/// A side branch that has a vote.
struct Rival {
    /// The number of the last block that it shares with the chain.
    fork: u32,
    /// Its blocks, oldest first.
    ids: Vec<BlockId>,
    /// Its weight, less that of the blocks it would replace.
    lead: i128,
}

pub(super) struct BlockTree {
    pub store: Store,
    sides: SideBlocks,
    state: ForkState,
    /// The weights of blocks on the chain, so that a contest reads each only once.
    weights: BTreeMap<BlockId, u64>,
    /// The first block of the branch that is being confirmed, and the height when it took the lead.
    leader: Option<(BlockId, u32)>,
}

impl BlockTree {
    pub fn new(store: Store) -> Self {
        let (sides, state, weights, leader) = Default::default();
        Self { store, sides, state, weights, leader }
    }

    pub fn fork_state(&self) -> ForkState {
        self.state
    }

    /// Where we stand, as peers are told.
    pub fn status(&self, mode: Mode) -> wire::Status {
        let (head, span) = (self.store.head(), self.store.span());
        let lib = self.store.id(self.store.floor()).unwrap_or_default();
        let position =
            Position { head, head_number: head.number(), lib, lib_number: lib.number(), span };
        wire::Status { fork_status: self.state as u8, position, node_status: mode as u8 }
    }

    pub fn knows(&self, id: BlockId) -> bool {
        self.store.contains(id) || self.sides.by_id.contains_key(&id)
    }

    /// The number of the highest side block, or 0.
    pub fn side_height(&self) -> u32 {
        self.sides.by_id.keys().next_back().map_or(0, BlockId::number)
    }

    /// The number of the last block that the branch ending in `tip` shares with the chain.
    pub fn fork_point(&self, tip: BlockId) -> Option<u32> {
        let base = self.sides.ancestry(tip).last().map_or(tip, |(_, first)| first.previous);
        self.store.contains(base).then(|| base.number())
    }

    /// The timestamp of a block that may be built on.
    pub fn time_of(&mut self, id: BlockId) -> Option<u32> {
        if id == self.store.head() && !self.store.is_empty() {
            return Some(self.store.head_time());
        }
        if id.number() >= self.store.floor() && self.store.contains(id) {
            return self.store.with_block(id.number(), |_, block| block.timestamp);
        }
        self.sides.by_id.get(&id).map(|side| side.timestamp)
    }

    /// Adds a valid block to the chain if it follows the head, and else to a side branch.
    pub fn insert(
        &mut self,
        cx: &mut Context,
        id: BlockId,
        block: &Block<'_>,
    ) -> Result<(), ChainError> {
        if self.store.is_empty() || block.previous == self.store.head() {
            self.store.append(id, block)?;
            cx.totals.work.blocks_applied += 1;
        } else {
            self.sides.insert(id, block, self.store.chain().weigh(block));
            cx.totals.work.side_blocks += 1;
        }
        Ok(())
    }

    /// Forgets all that would need an irreversible block to be undone.
    pub fn prune(&mut self) {
        let floor = self.store.floor();
        self.sides.remove_oldest_while(|_, number| number <= floor);
        self.weights.retain(|id, _| id.number() > floor);
    }

    /// Empties a chain that no peer can continue. Returns whether the chain allowed that.
    pub fn restart(&mut self, cx: &Context) -> bool {
        let height = self.store.height();
        match self.store.restart() {
            Ok(false) => {
                tracing::warn!(
                    "no peer holds the blocks after {height} any more; import a snapshot"
                );
                return false;
            }
            Ok(true) => {}
            Err(error) => self.store.note_write_failure(cx.now.tick, &error),
        }
        tracing::warn!(
            "no peer holds the blocks after {height} any more; starting from a later one"
        );
        (self.sides, self.state, self.weights, self.leader) = Default::default();
        true
    }

    /// Switches to a side branch, if the votes have decided for one.
    pub fn choose_fork(&mut self, cx: &mut Context, votes: impl Iterator<Item = Vote>) {
        if self.sides.by_id.is_empty() && self.state == ForkState::Majority
            || !self.store.can_write(cx.now.tick)
        {
            return;
        }
        let votes: Vec<_> = votes.collect();
        let rivals = votes.iter().filter_map(|vote| self.rival(vote.tip));
        let Some(rival) = rivals.max_by_key(|rival| rival.lead) else {
            (self.state, self.leader) = (ForkState::Majority, None);
            return;
        };
        let is_final =
            votes.iter().any(|it| it.origin == Origin::Upstream && rival.ids.contains(&it.lib));
        let is_contested = votes.iter().any(|it| {
            it.origin != Origin::Backbone
                && it.tip.number() > rival.fork
                && self.store.contains(it.tip)
        });
        let height = self.store.height().max(rival.fork + rival.ids.len() as u32);
        self.leader = match self.leader {
            _ if rival.lead <= 0 || height - rival.fork < THRESHOLD => None,
            Some((first, since)) if first == rival.ids[0] => Some((first, since)),
            _ => Some((rival.ids[0], height)),
        };
        let is_confirmed =
            self.leader.is_some_and(|(_, since)| height.saturating_sub(since) >= CONFIRMATIONS);
        self.state = if rival.lead > 0 { ForkState::Minority } else { ForkState::Resolving };
        if is_final || is_confirmed || rival.lead > 0 && !is_contested {
            self.switch_to(cx, &rival);
        }
    }

    fn rival(&mut self, tip: BlockId) -> Option<Rival> {
        self.sides.by_id.get(&tip)?;
        let fork = self.fork_point(tip).filter(|fork| *fork >= self.store.floor())?;
        let mut lead: i128 = self.sides.ancestry(tip).map(|(_, it)| i128::from(it.weight)).sum();
        for number in fork + 1..=self.store.height() {
            let id = self.store.id(number)?;
            let weight = match self.weights.get(&id) {
                Some(weight) => *weight,
                None => self.store.with_block(number, |chain, block| chain.weigh(block))?,
            };
            self.weights.insert(id, weight);
            lead -= i128::from(weight);
        }
        Some(Rival { fork, ids: self.sides.branch(tip), lead })
    }

    fn switch_to(&mut self, cx: &mut Context, rival: &Rival) {
        let old_head = self.store.head();
        (self.state, self.leader) = (ForkState::Majority, None);
        match self.replace_after(cx, rival.fork, &rival.ids) {
            Ok(()) => {
                tracing::info!(from = ?old_head, to = ?self.store.head(), "switched to another fork");
                cx.totals.work.fork_switches += 1;
                self.store.changes.is_news_to_backbone = true;
            }
            Err(ChainError::Storage(error)) => self.store.note_write_failure(cx.now.tick, &error),
            Err(error) => {
                tracing::warn!("the chain refused a heavier fork: {error}");
                cx.totals.drops.invalid_block += 1;
                let old = self.sides.branch(old_head);
                if let Err(ChainError::Storage(error)) = self.replace_after(cx, rival.fork, &old) {
                    self.store.note_write_failure(cx.now.tick, &error);
                }
            }
        }
    }

    /// Puts the side blocks `ids` in place of the blocks after `fork`, which become a side branch.
    fn replace_after(
        &mut self,
        cx: &mut Context,
        fork: u32,
        ids: &[BlockId],
    ) -> Result<(), ChainError> {
        let incoming: Vec<_> =
            ids.iter().map_while(|id| Some((*id, self.sides.remove(*id)?))).collect();
        for number in fork + 1..=self.store.height() {
            self.store.with_block(number, |chain, block| {
                self.sides.insert(block.id(), block, chain.weigh(block));
            });
        }
        self.store.rewind(fork)?;
        incoming.iter().try_for_each(|(id, side)| {
            let block = Block::parse(&side.bytes)
                .map_err(|error| ChainError::Invalid(error.to_string()))?;
            self.insert(cx, *id, &block)
        })
    }
}

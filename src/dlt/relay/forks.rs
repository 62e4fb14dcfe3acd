//! Side branches, and when to switch to one.
//!
//! A heavier branch wins at once if none of the peers that we follow is still on ours, since their
//! choice is all that a relay has to go by. While they disagree the relay stays put, until the fork
//! is 42 blocks old and the rival has then been the heavier for 6 blocks in a row.

use std::collections::{BTreeMap, VecDeque};

use super::{BACKBONE, PeerId, Relay};
use crate::dlt::wire::{Block, BlockId};
use crate::dlt::{ChainError, ForkState};

/// Two rounds of the 21 validators.
const THRESHOLD: u32 = 42;
const CONFIRMATIONS: u32 = 6;
const MAX_SIDE_BLOCKS: usize = 4096;
const MAX_SIDE_BYTES: usize = 256 << 20;
const MAX_ORPHANS: usize = 16;

pub(super) struct Side {
    pub timestamp: u32,
    previous: BlockId,
    weight: u64,
    bytes: Vec<u8>,
}

/// A block that came before its parent, and is yet to be checked.
pub(super) struct Orphan {
    pub from: PeerId,
    pub previous: BlockId,
    pub bytes: Vec<u8>,
}

#[derive(Default)]
pub(super) struct Forks {
    pub state: ForkState,
    pub orphans: VecDeque<Orphan>,
    /// In order of number, which is how ids begin.
    sides: BTreeMap<BlockId, Side>,
    side_bytes: usize,
    /// The weights of blocks on the chain, so that a contest reads each only once.
    weights: BTreeMap<BlockId, u64>,
    /// The first block of the branch that is being confirmed, and the height when it took the lead.
    leader: Option<(BlockId, u32)>,
}

impl Forks {
    pub fn get(&self, id: BlockId) -> Option<&Side> {
        self.sides.get(&id)
    }

    pub fn insert(&mut self, id: BlockId, block: &Block<'_>, weight: u64) {
        let Block { timestamp, previous, bytes, .. } = *block;
        self.remove(id);
        self.side_bytes += bytes.len();
        self.sides.insert(id, Side { timestamp, previous, weight, bytes: bytes.to_vec() });
        self.remove_oldest_while(|forks, _| {
            forks.sides.len() > MAX_SIDE_BLOCKS || forks.side_bytes > MAX_SIDE_BYTES
        });
    }

    pub fn keep_orphan(&mut self, from: PeerId, block: &Block<'_>) {
        if self.orphans.len() == MAX_ORPHANS {
            self.orphans.pop_front();
        }
        self.orphans.push_back(Orphan {
            from,
            previous: block.previous,
            bytes: block.bytes.to_vec(),
        });
    }

    /// Forgets all that would need block `floor` to be undone.
    pub fn prune(&mut self, floor: u32) {
        self.remove_oldest_while(|_, number| number <= floor);
        self.orphans.retain(|orphan| orphan.previous.number() >= floor);
        self.weights.retain(|id, _| id.number() > floor);
    }

    fn remove_oldest_while(&mut self, must_go: impl Fn(&Self, u32) -> bool) {
        while let Some(&oldest) = self.sides.keys().next().filter(|id| must_go(self, id.number())) {
            self.remove(oldest);
        }
    }

    fn remove(&mut self, id: BlockId) -> Option<Side> {
        self.sides.remove(&id).inspect(|side| self.side_bytes -= side.bytes.len())
    }

    /// The side blocks from `tip` back.
    fn ancestry(&self, tip: BlockId) -> impl Iterator<Item = (&BlockId, &Side)> {
        let parent = |(_, side): &(_, &Side)| self.sides.get_key_value(&side.previous);
        std::iter::successors(self.sides.get_key_value(&tip), parent)
    }
}

/// A side branch that a followed peer stands on.
struct Rival {
    /// The number of the last block that it shares with the chain.
    fork: u32,
    /// Its blocks, oldest first.
    ids: Vec<BlockId>,
    /// Its weight, less that of the blocks it would replace.
    lead: i128,
}

impl Relay {
    /// The number of the last block that the branch ending in `tip` shares with the chain.
    pub(super) fn fork_point(&self, tip: BlockId) -> Option<u32> {
        let base = self.forks.ancestry(tip).last().map_or(tip, |(_, first)| first.previous);
        self.is_on_chain(base).then(|| base.number())
    }

    pub(super) fn resolve_forks(&mut self) {
        if self.forks.sides.is_empty() && self.forks.state == ForkState::Majority
            || !self.can_write()
        {
            return;
        }
        let tips: Vec<_> = self.sources().map(|(_, peer)| peer.view.tip).collect();
        let rivals = tips.into_iter().filter_map(|tip| self.rival(tip));
        let Some(rival) = rivals.max_by_key(|rival| rival.lead) else {
            (self.forks.state, self.forks.leader) = (ForkState::Majority, None);
            return;
        };
        let is_final = self.sources().any(|(_, peer)| {
            peer.origin == crate::dlt::Origin::Upstream && rival.ids.contains(&peer.view.lib)
        });
        let is_contested = self.sources().any(|(at, peer)| {
            at != BACKBONE && peer.view.tip.number() > rival.fork && self.is_on_chain(peer.view.tip)
        });
        let height = self.head.number().max(rival.fork + rival.ids.len() as u32);
        self.forks.leader = match self.forks.leader {
            _ if rival.lead <= 0 || height - rival.fork < THRESHOLD => None,
            Some((first, since)) if first == rival.ids[0] => Some((first, since)),
            _ => Some((rival.ids[0], height)),
        };
        let is_confirmed = self
            .forks
            .leader
            .is_some_and(|(_, since)| height.saturating_sub(since) >= CONFIRMATIONS);
        self.forks.state = if rival.lead > 0 { ForkState::Minority } else { ForkState::Resolving };
        if is_final || is_confirmed || rival.lead > 0 && !is_contested {
            self.switch_to(&rival);
        }
    }

    fn rival(&mut self, tip: BlockId) -> Option<Rival> {
        self.forks.get(tip)?;
        let fork = self.fork_point(tip).filter(|fork| *fork >= self.floor())?;
        let mut lead: i128 =
            self.forks.ancestry(tip).map(|(_, side)| i128::from(side.weight)).sum();
        let mut ids: Vec<_> = self.forks.ancestry(tip).map(|(id, _)| *id).collect();
        ids.reverse();
        for number in fork + 1..=self.head.number() {
            let id = self.chain.id(number)?;
            let weight = match self.forks.weights.get(&id) {
                Some(weight) => *weight,
                None => self.with_block(number, |relay, block| relay.chain.weigh(block))?,
            };
            self.forks.weights.insert(id, weight);
            lead -= i128::from(weight);
        }
        Some(Rival { fork, ids, lead })
    }

    fn switch_to(&mut self, rival: &Rival) {
        let old_head = self.head;
        (self.forks.state, self.forks.leader) = (ForkState::Majority, None);
        match self.replace_after(rival.fork, &rival.ids) {
            Ok(()) => {
                tracing::info!(from = ?old_head, to = ?self.head, "switched to another fork");
                self.totals.work.fork_switches += 1;
                self.has_news_for_backbone = true;
            }
            Err(ChainError::Storage(error)) => self.note_write_failure(&error),
            Err(error) => {
                tracing::warn!("the chain refused a heavier fork: {error}");
                self.totals.drops.invalid_block += 1;
                let mut old: Vec<_> = self.forks.ancestry(old_head).map(|(id, _)| *id).collect();
                old.reverse();
                if let Err(ChainError::Storage(error)) = self.replace_after(rival.fork, &old) {
                    self.note_write_failure(&error);
                }
            }
        }
        self.sweep_mempool();
    }

    /// Puts the side blocks `ids` in place of the blocks after `fork`, which become a side branch.
    fn replace_after(&mut self, fork: u32, ids: &[BlockId]) -> Result<(), ChainError> {
        let incoming: Vec<_> =
            ids.iter().map_while(|id| Some((*id, self.forks.remove(*id)?))).collect();
        for number in fork + 1..=self.head.number() {
            self.with_block(number, |relay, block| {
                relay.forks.insert(block.id(), block, relay.chain.weigh(block));
            });
        }
        let rewound = self.chain.rewind(fork);
        self.reload_head();
        rewound?;
        incoming.iter().try_for_each(|(id, side)| {
            let block = Block::parse(&side.bytes)
                .map_err(|error| ChainError::Invalid(error.to_string()))?;
            self.append(*id, &block)
        })
    }
}

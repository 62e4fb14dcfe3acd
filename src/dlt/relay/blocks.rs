//! Checking blocks, adding them to the chain, and deciding who hears of them.

use std::io;

use super::peer::Phase;
use super::{BACKBONE, ROUND, Relay};
use crate::dlt::wire::{Block, BlockId};
use crate::dlt::{ChainError, Mode, Origin};

/// The deepest fork that the relay follows when no upstream has named an irreversible block.
const MAX_REORG: u32 = 1024;
/// Signatures recovered in a round for a peer that we do not follow.
const MAX_CHECKS: u32 = 32;
/// A peer this few blocks behind is brought up to date with pushes; nodes do not sync for so few.
const IN_STEP: u32 = 2;

/// What became of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    /// It is now on the chain or on a side branch.
    New,
    Known,
    /// Its parent is not held.
    Unlinked,
    Refused,
}

impl Relay {
    pub(super) fn on_push(&mut self, at: usize, block: &Block<'_>) {
        // An empty chain begins with history if there is any to be had, and else with this block.
        let (peer, view) = (&self.peers[at], &self.peers[at].view);
        let may_begin = match at {
            BACKBONE => self.mode == Mode::Forward,
            _ => view.claim == 0 && peer.is_forward || view.first_on_offer() >= block.number(),
        };
        match self.take_block(at, block, may_begin) {
            Outcome::New => self.adopt_orphans(),
            Outcome::Unlinked => self.forks.keep_orphan(self.peers[at].id, block),
            Outcome::Known | Outcome::Refused => {}
        }
    }

    pub(super) fn take_block(&mut self, at: usize, block: &Block<'_>, may_begin: bool) -> Outcome {
        let id = block.id();
        if self.knows(id) {
            self.note_block(at, id);
            return Outcome::Known;
        }
        let is_followed = self.is_followed(at);
        let extends_head = !self.is_empty() && block.previous == self.head;
        let peer = &mut self.peers[at];
        peer.checks += u32::from(!is_followed && extends_head);
        if !is_followed && (!extends_head || peer.checks > MAX_CHECKS) {
            self.totals.drops.unproven_block += 1;
            self.note_block(at, id);
            return Outcome::Refused;
        }
        if !self.can_write() {
            self.totals.drops.paused += 1;
            self.note_block(at, id);
            return Outcome::Refused;
        }
        let begins = may_begin && self.is_empty();
        let Some(parent_time) = self.time_of(block.previous).or(begins.then_some(0)) else {
            self.totals.drops.unlinked_block += 1;
            self.note_block(at, id);
            return Outcome::Unlinked;
        };
        let taken = self.check(at, block, parent_time).and_then(|()| {
            if extends_head || begins {
                return self.append(id, block);
            }
            self.totals.work.side_blocks += 1;
            self.forks.insert(id, block, self.chain.weigh(block));
            Ok(())
        });
        if let Err(error) = taken {
            self.refuse(at, id, error);
            return Outcome::Refused;
        }
        self.knows_later_tags |= block.has_later_tag();
        self.has_news_for_backbone |= at != BACKBONE;
        self.pull.note_progress(self.now.tick, block.bytes.len());
        self.peers[at].view.tip = id;
        self.note_block(at, id);
        self.resolve_forks();
        Outcome::New
    }

    fn check(&mut self, at: usize, block: &Block<'_>, parent_time: u32) -> Result<(), ChainError> {
        let invalid = |reason: &str| ChainError::Invalid(reason.to_owned());
        let origin = self.peers[at].origin;
        if block.timestamp <= parent_time {
            return Err(invalid("its timestamp does not follow its parent's"));
        }
        if block.is_opaque() && origin == Origin::Stranger {
            return Err(ChainError::Unproven("it holds an unknown operation"));
        }
        if !block.is_opaque() && block.compute_merkle_root() != *block.merkle_root {
            return Err(invalid("its transactions do not match its merkle root"));
        }
        let signer = block.signer().ok_or_else(|| invalid("its signature is not well formed"))?;
        self.chain.validate(block, &signer, origin, self.now.unix)
    }

    fn refuse(&mut self, at: usize, id: BlockId, error: ChainError) {
        if self.is_followed(at) && !matches!(error, ChainError::Storage(_)) {
            tracing::warn!(peer = self.peers[at].name(), "refused block {id:?}: {error}");
        }
        match error {
            ChainError::Invalid(reason) => {
                self.totals.drops.invalid_block += 1;
                return self.strike(at, &format!("invalid block: {reason}"));
            }
            ChainError::Unproven(_) => self.totals.drops.unproven_block += 1,
            ChainError::Storage(error) => self.note_write_failure(&error),
        }
        self.note_block(at, id);
    }

    pub(super) fn append(&mut self, id: BlockId, block: &Block<'_>) -> Result<(), ChainError> {
        self.chain.append(block)?;
        if self.storage_error.take().is_some() {
            tracing::info!("blocks can be stored again");
        }
        (self.head, self.head_time) = (id, block.timestamp);
        self.totals.work.blocks_applied += 1;
        self.mempool.note_included(block);
        self.unpushed = Some(self.unpushed.map_or(id.number(), |first| first.min(id.number())));
        Ok(())
    }

    /// Tries again the blocks that came before their parents.
    pub(super) fn adopt_orphans(&mut self) {
        while let Some(position) = self.forks.orphans.iter().position(|it| self.knows(it.previous))
        {
            let Some(orphan) = self.forks.orphans.remove(position) else { break };
            if let (Some(at), Ok(block)) = (self.find(orphan.from), Block::parse(&orphan.bytes)) {
                self.take_block(at, &block, false);
            }
        }
    }

    /// Notes that a peer has a block. A node's status may name an older one than its head.
    pub(super) fn note_block(&mut self, at: usize, id: BlockId) {
        let tip = self.peers[at].view.tip;
        let is_old_news = id.number() < tip.number() && self.knows(id) && self.knows(tip);
        let view = &mut self.peers[at].view;
        if !is_old_news {
            view.tip = id;
        }
        view.claim = view.claim.max(view.tip.number());
        self.compare_with(at);
    }

    /// Works out what a peer's tip and irreversible block say about it and our chain.
    fn compare_with(&mut self, at: usize) {
        let (tip, lib) = (self.peers[at].view.tip, self.peers[at].view.lib);
        let shared = self.fork_point(tip).or(self.is_on_chain(lib).then(|| lib.number()));
        if self.is_on_chain(lib) && self.peers[at].origin == Origin::Upstream {
            self.lib = self.lib.max(lib.number());
        }
        let (ours, peer) = (self.chain.id(tip.number()), &mut self.peers[at]);
        peer.view.shared = peer.view.shared.max(shared.unwrap_or(0));
        peer.exchange |= shared.is_some();
        match ours {
            Some(ours) if ours != tip => peer.view.astray = peer.view.astray.max(tip.number()),
            Some(_) if tip.number() >= peer.view.astray => {
                (peer.view.astray, peer.view.reach) = (0, 0)
            }
            _ => {}
        }
    }

    /// Schedules pushes of the blocks that are new, parent first.
    pub(super) fn announce_blocks(&mut self) {
        let Some(first) = self.unpushed.take() else { return };
        let has_news_for_backbone = std::mem::take(&mut self.has_news_for_backbone);
        self.forks.prune(self.floor());
        if has_news_for_backbone {
            self.publish_blocks(first);
        }
        for at in self.connections() {
            self.compare_with(at);
            let start = self.first_to_push(at, first);
            let peer = &mut self.peers[at];
            match start {
                Some(start) => peer.backlog.push_from = peer.backlog.push_from.or(Some(start)),
                None => {
                    peer.backlog.needs_status |=
                        peer.phase == Phase::Active && peer.view.claim < self.head.number();
                }
            }
        }
    }

    fn first_to_push(&self, at: usize, first_new: u32) -> Option<u32> {
        let (peer, view) = (&self.peers[at], &self.peers[at].view);
        let is_astray = view.astray > view.shared;
        // A node bans whoever asks it to undo its irreversible block, and it is not for us to tell
        // an upstream which branch to take.
        let is_set_on_its_branch =
            is_astray && (view.lib.number() > view.shared || peer.origin == Origin::Upstream);
        let start = match view.shared {
            shared @ 1.. if is_astray || shared.saturating_add(IN_STEP + 1) >= first_new => {
                shared + 1
            }
            _ => first_new,
        };
        let is_welcome = peer.takes_pushes() && peer.pulling_until <= self.now.tick;
        let is_ahead = view.claim > self.head.number();
        (is_welcome && !is_ahead && !is_set_on_its_branch && !view.cannot_link(start))
            .then_some(start)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.head.number() == 0
    }

    pub(super) fn earliest(&self) -> u32 {
        self.chain.span().map_or(0, |span| *span.start())
    }

    /// The last block that no fork may undo.
    pub(super) fn floor(&self) -> u32 {
        let head = self.head.number();
        self.lib.max(self.earliest()).max(head.saturating_sub(MAX_REORG)).min(head)
    }

    pub(super) fn is_on_chain(&self, id: BlockId) -> bool {
        self.chain.id(id.number()) == Some(id)
    }

    pub(super) fn knows(&self, id: BlockId) -> bool {
        self.is_on_chain(id) || self.forks.get(id).is_some()
    }

    /// Whether `id` is the parent of our earliest block.
    pub(super) fn is_root(&mut self, id: BlockId) -> bool {
        let earliest = self.earliest();
        if id.number().checked_add(1) != Some(earliest) {
            return false;
        }
        if self.root.is_none_or(|root| root.number() != id.number()) {
            self.root = self.with_block(earliest, |_, block| block.previous);
        }
        self.root == Some(id)
    }

    /// The timestamp of a block that may be built on.
    fn time_of(&mut self, id: BlockId) -> Option<u32> {
        if id == self.head && !self.is_empty() {
            return Some(self.head_time);
        }
        if id.number() >= self.floor() && self.is_on_chain(id) {
            return self.with_block(id.number(), |_, block| block.timestamp);
        }
        self.forks.get(id).map(|side| side.timestamp)
    }

    /// Reads one block of the chain.
    pub(super) fn with_block<T>(
        &mut self,
        number: u32,
        act: impl FnOnce(&mut Self, &Block<'_>) -> T,
    ) -> Option<T> {
        let mut bytes = Vec::new();
        self.read_blocks(number..=number, 0, &mut bytes);
        Some(act(self, &Block::parse(&bytes).ok()?))
    }

    /// As [`Chain::read`](crate::dlt::Chain::read), but a failure is logged and reads nothing.
    pub(super) fn read_blocks(
        &mut self,
        numbers: std::ops::RangeInclusive<u32>,
        max_bytes: usize,
        out: &mut Vec<u8>,
    ) -> u32 {
        let before = out.len();
        self.chain.read(numbers, max_bytes, out).unwrap_or_else(|error| {
            tracing::error!("cannot read {error}");
            self.totals.work.storage_errors += 1;
            out.truncate(before);
            if self.chain.span().is_none() {
                self.reload_head();
            }
            0
        })
    }

    /// Catches up with a chain that has just been opened or has lost blocks.
    pub(super) fn reload_head(&mut self) {
        let number = self.chain.span().map_or(0, |span| *span.end());
        self.head = self.chain.id(number).unwrap_or_default();
        (self.lib, self.root, self.unpushed) = (self.lib.min(number), None, None);
        for peer in &mut self.peers {
            if peer.view.shared > number && number > 0 {
                peer.view.astray = peer.view.astray.max(peer.view.shared);
            }
            peer.view.shared = peer.view.shared.min(number);
            peer.backlog.push_from = None;
        }
        self.head_time = 0;
        if number > 0 {
            self.head_time = self.with_block(number, |_, block| block.timestamp).unwrap_or(0);
        }
    }

    pub(super) fn can_write(&self) -> bool {
        !self.is_paused
            && self.storage_error.as_ref().is_none_or(|(_, retry)| *retry <= self.now.tick)
    }

    pub(super) fn note_write_failure(&mut self, error: &io::Error) {
        self.totals.work.storage_errors += 1;
        if self.storage_error.replace((error.to_string(), self.now.tick + ROUND)).is_none() {
            tracing::error!("cannot write {error}; serving the blocks held, and trying again");
        }
    }
}

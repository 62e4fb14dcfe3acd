//! Keeping up with the chain: joins import, fetching, polling and the mode.

use super::Context;
use super::backbone::Backbone;
use super::fetch::{Fetcher, Reply};
use super::import::{Arrival, Importer, Outcome};
use super::mode::ModeMachine;
use super::peers::{BACKBONE, Peers};
use super::polling::{self, Poller};
use super::tree::BlockTree;
use crate::dlt::Mode;
use crate::dlt::wire::{Block, Blocks, Tail};

pub(super) struct Syncer {
    pub importer: Importer,
    pub fetcher: Fetcher,
    poller: Poller,
    mode: ModeMachine,
}

impl Syncer {
    pub fn new(cx: &Context, tree: &mut BlockTree) -> Self {
        let mut fetcher = Fetcher::default();
        tree.store
            .with_block(tree.store.height(), |_, head| fetcher.note_block_len(head.bytes.len()));
        let (importer, mode) = (Importer::new(cx.now.tick), ModeMachine::new(cx));
        Self { importer, fetcher, poller: Poller::default(), mode }
    }

    #[inline]
    pub fn mode(&self) -> Mode {
        self.mode.get()
    }

    /// Takes a single block: a push, or the answer to a poll.
    pub fn on_block(
        &mut self,
        cx: &mut Context,
        tree: &mut BlockTree,
        peers: &mut Peers,
        at: usize,
        block: &Block<'_>,
    ) -> Outcome {
        let (now, number, is_followed) = (cx.now.tick, block.number(), peers.is_followed(at));
        let peer = &mut peers[at];
        if peer.polls.take_lib(now, number) {
            peer.view.lib = block.id();
            peer.compare(tree);
            peers.choose_fork(cx, tree);
            return Outcome::Known;
        }
        if is_followed {
            self.fetcher.note_news(now, peer.id);
            self.fetcher.note_block_len(block.bytes.len());
        }
        // An empty chain begins with history if there is any to be had, and else with this block.
        let may_begin = match at {
            BACKBONE => self.may_begin_on_backbone(cx),
            _ => peer.view.claim == 0 && peer.is_forward || peer.view.first_on_offer() >= number,
        };
        let is_answer = peer.polls.may_answer(number);
        let arrival = Arrival { at, is_pushed: !is_answer, may_begin };
        let outcome = self.importer.import(cx, tree, peers, arrival, block);
        match outcome {
            // There may be more where it came from.
            Outcome::New if is_answer && is_followed && number == tree.store.height() => {
                polling::ask_for_block(cx, &mut peers[at], number + 1);
            }
            Outcome::Unlinked if !is_followed => {
                polling::ask_for_block(cx, &mut peers[at], number - 1)
            }
            _ => {}
        }
        cx.are_later_tags_known |= outcome == Outcome::New && block.has_later_tag();
        outcome
    }

    /// Takes a range, which has a tail, or a gap fill.
    pub fn on_blocks(
        &mut self,
        cx: &mut Context,
        tree: &mut BlockTree,
        peers: &mut Peers,
        at: usize,
        blocks: &Blocks<'_>,
        tail: Option<Tail>,
    ) {
        if !peers.is_followed(at) {
            cx.totals.drops.unproven_block += blocks.list.len() as u64;
            return;
        }
        let fetch = self.fetcher.take_answered(cx.now.tick, peers[at].id, blocks, tail);
        let arrival = Arrival { at, is_pushed: false, may_begin: fetch.is_some() };
        let receipt = self.importer.import_all(cx, tree, peers, arrival, &blocks.list);
        if let (Some((Outcome::Unlinked, number)), None) = (receipt.obstacle, tail) {
            // As orphans they lead from the source's next push down to the block that is missing.
            for block in blocks.list.iter().filter(|block| block.number() > number) {
                self.importer.import(cx, tree, peers, arrival, block);
            }
        }
        for block in &blocks.list {
            self.fetcher.note_block_len(block.bytes.len());
            cx.are_later_tags_known |=
                block.has_later_tag() && receipt.last_linked >= Some(block.number());
        }
        // Peers fetch history for themselves.
        tree.store.changes.unannounced.take_if(|_| self.mode() == Mode::Sync);
        let Some(fetch) = fetch.filter(|_| tree.store.can_write(cx.now.tick)) else { return };
        let (peer, has_new) = (&mut peers[at], receipt.has_new);
        self.fetcher.advance(cx, tree, peer, fetch, Reply { blocks, tail, receipt });
        // It may have gone further without telling us.
        if has_new && at != BACKBONE && !peer.view.is_ahead(tree) {
            polling::ask_for_block(cx, peer, tree.store.height() + 1);
        }
    }

    pub fn handle_tick(&mut self, cx: &mut Context, tree: &mut BlockTree, peers: &mut Peers) {
        tree.prune();
        self.importer.prune(tree.store.floor());
        if !tree.store.can_write(cx.now.tick) {
            return self.restart(cx);
        }
        self.fetcher.handle_tick(cx, tree, peers);
        let missing = self.importer.missing_block(tree);
        self.poller.handle_tick(cx, tree, peers, self.importer.block_at(), missing);
    }

    /// Begins afresh, as after a time in which the chain could not be written.
    pub fn restart(&mut self, cx: &Context) {
        self.fetcher.reset();
        self.mode.restart_clocks(cx.now.tick);
    }

    /// Changes the mode if that is due, and asks for what is missing. Returns whether it changed.
    pub fn advance(
        &mut self,
        cx: &mut Context,
        tree: &mut BlockTree,
        peers: &mut Peers,
        backbone: &mut Backbone,
    ) -> bool {
        if !tree.store.can_write(cx.now.tick) {
            return false;
        }
        let block_at = self.importer.block_at();
        let has_changed = self.mode.update(cx, tree, peers, &mut self.fetcher, block_at);
        peers.follow_rewind(tree);
        let may_begin = self.may_begin_on_backbone(cx);
        self.fetcher.request(cx, tree, peers, backbone, may_begin);
        has_changed
    }

    /// A relay with seeds waits for their history, until it gives up on SYNC.
    fn may_begin_on_backbone(&self, cx: &Context) -> bool {
        cx.config.dlt_seed.is_empty() || self.mode() == Mode::Forward
    }
}

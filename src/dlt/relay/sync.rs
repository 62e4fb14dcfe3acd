//! Fetching blocks: ranges in SYNC, gap fills in FORWARD, and the changes between the two.

use std::time::Duration;

use super::blocks::Outcome;
use super::peer::Peer;
use super::serve::{MAX_GAP, MAX_RANGE, MAX_REPLY_BYTES};
use super::{BACKBONE, PeerId, Relay};
use crate::dlt::Mode;
use crate::dlt::wire::{Blocks, Message, RangeRequest, Tail};
use crate::health::Backoff;
use crate::time::Tick;

const STAGNATION: Duration = Duration::from_secs(30);
const MAX_RETRIES: u32 = 3;
const GAP_COOLDOWN: Duration = Duration::from_secs(5);
const GAP_TIMEOUT: Duration = Duration::from_secs(15);
/// A relay may be this many blocks behind and still count as up to date...
const TOLERATED_LAG: u32 = 2;
/// ...or further behind, for this long.
const GRACE: Duration = Duration::from_secs(15);
/// How long to leave alone a peer whose answers bring nothing.
const SHUN: Backoff = Backoff::new(STAGNATION, Duration::from_secs(120), 0.0);
/// How many blocks to fetch singly after one with an unknown operation, since they come in runs.
const SINGLES: u32 = 8;

/// The one request that is under way.
#[derive(Clone, Copy)]
struct Fetch {
    from: PeerId,
    start: u32,
    end: u32,
    is_gap_fill: bool,
    sent_at: Tick,
}

/// How far we have come with one peer, which on a side branch is not told by our head.
#[derive(Clone, Copy)]
struct Cursor {
    from: PeerId,
    next: u32,
    /// Whether it has already gone back to look for a fork.
    has_rewound: bool,
}

#[derive(Default)]
pub(super) struct Pull {
    fetch: Option<Fetch>,
    cursor: Option<Cursor>,
    /// When the last new block came.
    block_at: Tick,
    /// The same, or when the wait for one last began afresh.
    progress_at: Tick,
    retries: u32,
    next_gap_fill: Tick,
    behind_since: Option<Tick>,
    /// Up to this number, ask for one block at a time.
    singly_until: u32,
    /// The size of the larger recent blocks.
    block_len: usize,
}

impl Pull {
    pub fn new(now: Tick) -> Self {
        Self { progress_at: now, ..Self::default() }
    }

    pub fn note_progress(&mut self, now: Tick, block_len: usize) {
        (self.block_at, self.progress_at, self.retries) = (now, now, 0);
        self.block_len = block_len.max(self.block_len - self.block_len / 16);
    }

    pub fn forget(&mut self, peer: PeerId) {
        self.fetch.take_if(|fetch| fetch.from == peer);
    }

    pub fn is_fetching_from(&self, peer: PeerId) -> bool {
        self.fetch.is_some_and(|fetch| fetch.from == peer)
    }
}

impl Relay {
    /// Asks for blocks, if any are missing and nothing is under way.
    pub(super) fn pull_blocks(&mut self) {
        if self.pull.fetch.is_some() || !self.can_write() {
            return;
        }
        let (now, source) = (self.now.tick, self.best_source());
        if self.mode == Mode::Sync {
            match source {
                Some(at) => self.request_range(at, MAX_RANGE, false),
                None if self.is_stranded() => {}
                // An upstream that is empty and in SYNC is about to have history for us.
                None if self.sources().any(|(_, peer)| peer.is_forward || !self.is_empty()) => {
                    self.enter(Mode::Forward);
                }
                None => {}
            }
            return;
        }
        let Some(at) = source else {
            self.pull.behind_since = None;
            if self.is_stranded() {
                self.enter(Mode::Sync);
            }
            return;
        };
        let lag = self.peers[at].view.claim - self.head.number();
        let behind_since = *self.pull.behind_since.get_or_insert(now);
        let is_stuck = now - self.pull.progress_at.max(behind_since) >= STAGNATION;
        // While blocks keep coming from others, a claim that has not been made good changes no mode.
        let is_credible = self.peers[at].failures == 0 || now - self.pull.block_at >= GRACE;
        let is_far_behind =
            is_credible && (lag > MAX_RANGE || lag > TOLERATED_LAG && now - behind_since >= GRACE);
        if is_stuck || is_far_behind || self.is_empty() {
            self.enter(Mode::Sync);
            self.request_range(at, MAX_RANGE, false);
        } else if self.pull.next_gap_fill <= now {
            self.pull.next_gap_fill = now + GAP_COOLDOWN;
            // A node does not cut its answer to the size of a frame.
            let fit = MAX_REPLY_BYTES / 2 / self.pull.block_len.max(1);
            self.request_range(at, (fit as u32).clamp(1, MAX_GAP), true);
        }
    }

    fn is_ahead(&self, peer: &Peer) -> bool {
        let view = &peer.view;
        view.claim > self.head.number()
            && !(view.tip.number() >= view.claim && self.knows(view.tip))
    }

    fn can_bridge(&self, peer: &Peer) -> bool {
        let first = peer.view.first_on_offer();
        first <= peer.view.claim && (self.is_empty() || first <= self.head.number() + 1)
    }

    fn candidates(&self) -> impl Iterator<Item = (usize, &Peer)> {
        self.sources()
            .filter(|(_, peer)| peer.shunned_until <= self.now.tick && self.is_ahead(peer))
    }

    /// The whole cluster carries what is fetched over the backbone, so that comes last, and is
    /// never asked for history.
    fn best_source(&self) -> Option<usize> {
        let able = self
            .candidates()
            .filter(|(at, peer)| self.can_bridge(peer) && !(*at == BACKBONE && self.is_empty()));
        let rank = |(at, peer): &(usize, &Peer)| {
            let is_current = self.pull.cursor.is_some_and(|cursor| cursor.from == peer.id);
            (std::cmp::Reverse(peer.failures), *at != BACKBONE, is_current, peer.view.claim)
        };
        able.max_by_key(rank).map(|(at, _)| at)
    }

    /// Whether those who are ahead no longer hold the blocks that follow ours, and nobody that we
    /// follow agrees with where we stand.
    fn is_stranded(&self) -> bool {
        !self.is_empty()
            && self.candidates().next().is_some()
            && self.sources().all(|(at, peer)| match self.is_ahead(peer) {
                true => !self.can_bridge(peer),
                false => at == BACKBONE || peer.view.tip != self.head,
            })
    }

    fn request_range(&mut self, at: usize, count: u32, is_gap_fill: bool) {
        let (peer, head) = (&self.peers[at], self.head.number());
        let wanted = match self.pull.cursor.filter(|cursor| cursor.from == peer.id) {
            _ if self.is_empty() => {
                peer.view.claim.saturating_sub(self.config.dlt_block_log_max_blocks - 1)
            }
            Some(cursor) => cursor.next,
            // The peer may have another block at the height of our head, and then we need that too.
            None if count > 1 && head >= self.pull.singly_until => head,
            None => head + 1,
        };
        let start = wanted.max(peer.view.first_on_offer());
        let count = if start <= self.pull.singly_until { 1 } else { count };
        let end = start.saturating_add(count - 1);
        let is_gap_fill = is_gap_fill && at != BACKBONE;
        let sent_at = self.now.tick;
        self.pull.fetch = Some(Fetch { from: peer.id, start, end, is_gap_fill, sent_at });
        match self.mode {
            Mode::Sync => self.totals.work.range_requests += 1,
            Mode::Forward => self.totals.work.gap_fills += 1,
        }
        let request = RangeRequest { start, end, anchor: self.chain.id(start).unwrap_or_default() };
        if at == BACKBONE {
            self.publish_want(request, self.peers[at].failures > 0);
        } else if is_gap_fill {
            let numbers: Vec<_> = (start..=end).map(u32::to_le_bytes).collect();
            self.send(at, &Message::GapRequest(&numbers));
        } else {
            self.send(at, &Message::GetRange(request));
        }
    }

    /// Takes a range, which has a tail, or a gap fill.
    pub(super) fn on_blocks(&mut self, at: usize, blocks: &Blocks<'_>, tail: Option<Tail>) {
        let from = self.peers[at].id;
        let fetch =
            self.pull.fetch.take_if(|it| it.from == from && it.is_gap_fill == tail.is_none());
        if !self.is_followed(at) {
            self.totals.drops.unproven_block += blocks.list.len() as u64;
            return;
        }
        let (mut last_linked, mut obstacle) = (None, None);
        for block in &blocks.list {
            match self.take_block(at, block, fetch.is_some()) {
                Outcome::New => self.peers[at].failures = 0,
                Outcome::Known => {}
                outcome => {
                    obstacle = Some((outcome, block.number()));
                    break;
                }
            }
            last_linked = Some(block.number());
        }
        self.adopt_orphans();
        // Peers fetch history for themselves.
        self.unpushed.take_if(|_| self.mode == Mode::Sync);
        let Some(fetch) = fetch.filter(|_| self.can_write()) else { return };
        let cursor = self.pull.cursor.take().filter(|cursor| cursor.from == from);
        let has_rewound = cursor.is_some_and(|cursor| cursor.has_rewound);
        let go_on = |next, has_rewound| Some(Cursor { from, next, has_rewound });
        let (head, is_single) = (self.head.number(), fetch.start == fetch.end);
        let view = &mut self.peers[at].view;

        // Every case that does not shun the peer moves a bound one way, so the loop ends.
        match (obstacle, last_linked.filter(|last| *last >= fetch.start)) {
            (None, last) if blocks.is_cut_short && !is_single => {
                let next = last.map_or(fetch.start, |last| last + 1);
                self.pull.singly_until = next.saturating_add(SINGLES);
                self.pull.cursor = go_on(next, has_rewound);
            }
            (None, Some(last)) if tail.is_some_and(|tail| tail.is_last) || last >= view.claim => {
                view.claim = last.max(view.tip.number().min(head));
                self.pull.behind_since = None;
            }
            (None, Some(last)) => self.pull.cursor = go_on(last + 1, has_rewound),
            // Its blocks begin later than we asked.
            (Some((Outcome::Unlinked, number)), None)
                if number > fetch.start && number > head + 1 =>
            {
                view.reach = number;
            }
            (Some((Outcome::Unlinked, _)), None) if !has_rewound => {
                self.pull.cursor = go_on(self.floor(), true);
                self.enter(Mode::Sync);
            }
            (Some((Outcome::Unlinked, _)), None) => self.on_other_chain(at),
            // Some nodes do not say where their blocks begin, so it has to be searched for.
            (None, None)
                if blocks.list.is_empty() && view.earliest == 0 && view.claim > fetch.end =>
            {
                view.reach = (fetch.end + 1).max(fetch.start.midpoint(view.claim));
            }
            _ if self.is_ahead(&self.peers[at]) => self.shun(at),
            _ => {}
        }
        self.totals.drops.unknown_tag += u64::from(blocks.is_cut_short);
    }

    pub(super) fn on_unreadable_range(&mut self, at: usize) {
        if self.pull.is_fetching_from(self.peers[at].id) {
            self.pull.fetch = None;
            self.shun(at);
        }
    }

    fn on_other_chain(&mut self, at: usize) {
        let (peer, floor) = (self.peers[at].name(), self.floor());
        tracing::warn!(peer, "its chain does not pass through our block {floor}");
        // A log that began on a fork which then died is of no use to anyone.
        if floor == self.earliest() && self.lib < floor {
            self.peers[at].view.reach = self.head.number().saturating_add(2);
        } else {
            self.shun(at);
        }
    }

    fn shun(&mut self, at: usize) {
        let peer = &mut self.peers[at];
        peer.shunned_until = self.now.tick + SHUN.nominal(peer.failures);
        peer.failures = peer.failures.saturating_add(1);
        self.pull.cursor = None;
    }

    /// Gives up on requests that go unanswered, and in the end on SYNC itself.
    pub(super) fn check_progress(&mut self) {
        let now = self.now.tick;
        if !self.can_write() {
            self.pull = Pull::new(now);
            return;
        }
        let patience = if self.mode == Mode::Sync { STAGNATION } else { GAP_TIMEOUT };
        let overdue = self.pull.fetch.take_if(|fetch| now - fetch.sent_at >= patience);
        if let Some(fetch) = overdue
            && let Some(at) = self.find(fetch.from)
        {
            if self.pull.block_at > fetch.sent_at {
                self.shun(at);
            } else {
                self.peers[at].failures = self.peers[at].failures.saturating_add(1);
                self.pull.cursor = None;
            }
        }
        if self.mode == Mode::Forward || now - self.pull.progress_at < STAGNATION {
            return;
        }
        self.pull.progress_at = now;
        self.pull.retries += 1;
        if self.pull.retries <= MAX_RETRIES || self.is_stranded() && self.restart_chain() {
            return;
        }
        tracing::warn!(head = self.head.number(), "no peer is sending the blocks that we lack");
        let ahead: Vec<_> = self.candidates().map(|(at, _)| at).collect();
        ahead.into_iter().for_each(|at| self.shun(at));
        self.pull.fetch = None;
        self.enter(Mode::Forward);
    }

    fn restart_chain(&mut self) -> bool {
        let head = self.head.number();
        let restarted = self.chain.restart().inspect_err(|error| self.note_write_failure(error));
        self.reload_head();
        if matches!(restarted, Ok(false)) {
            tracing::warn!("no peer holds the blocks after {head} any more; import a snapshot");
            return false;
        }
        tracing::warn!("no peer holds the blocks after {head} any more; starting from a later one");
        self.forks = Default::default();
        self.pull = Pull::new(self.now.tick);
        self.peers.iter_mut().for_each(|peer| peer.view.reach = 0);
        self.best_source().is_some()
    }

    fn enter(&mut self, mode: Mode) {
        if std::mem::replace(&mut self.mode, mode) == mode {
            return;
        }
        tracing::info!(head = self.head.number(), "the ledger relay is now in {mode:?} mode");
        self.totals.work.mode_changes += 1;
        (self.pull.progress_at, self.pull.retries, self.pull.behind_since) =
            (self.now.tick, 0, None);
        self.peers.iter_mut().for_each(Peer::begin_round);
        if mode == Mode::Forward {
            self.pull.cursor = None;
            self.unpushed = Some(self.head.number()).filter(|head| *head > 0);
            self.has_news_for_backbone = true;
            self.sweep_mempool();
        }
    }
}

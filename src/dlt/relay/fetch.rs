//! Fetching the blocks that we lack, from one source and by one request at a time.
//!
//! Ranges are used as far as the source serves them, and gap fills above that. A block that does not
//! link sends the cursor back, ever further, until one does. But above its irreversible block a
//! node answers with whichever block it saw first, so after a fork the winner can be hidden behind
//! the loser. That is nobody's fault and passes, so the same numbers are asked for each second.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use super::backbone::Backbone;
use super::import::{Outcome, Receipt};
use super::peer::Peer;
use super::peers::{BACKBONE, Peers};
use super::serve::{MAX_GAP, MAX_RANGE, MAX_REPLY_BYTES};
use super::tree::BlockTree;
use super::{Context, PeerId, TICK, polling};
use crate::dlt::wire::{Blocks, Message, RangeRequest, Tail};
use crate::health::Backoff;
use crate::time::Tick;

const TIMEOUT: Duration = Duration::from_secs(30);
/// No answer may come from the backbone, where only some relays take up a first request.
const BACKBONE_TIMEOUT: Backoff = Backoff::new(Duration::from_secs(2), TIMEOUT, 0.0);
/// How long a source may keep silent while another could be asked.
const HEDGE: Duration = Duration::from_secs(2);
/// How long to leave a source whose answers bring nothing, unless it has news before then.
const RETRY: Backoff = Backoff::new(TICK, Duration::from_secs(120), 0.0);
/// How long to wait for an answer, and to leave a source that is on another chain.
const LONG_WAIT: Backoff = Backoff::new(TIMEOUT, Duration::from_secs(120), 0.0);
/// The first step back in the search for a fork. Each further one is four times as long.
const FIRST_STEP: u32 = 16;
/// How many blocks to fetch singly after one with an unknown operation, since they come in runs.
const SINGLES: u32 = 8;

/// The request that is under way.
#[derive(Clone, Copy)]
pub(super) struct Fetch {
    from: PeerId,
    start: u32,
    end: u32,
    is_gap_fill: bool,
    sent_at: Tick,
    /// When it was sent, or an answer was last seen to be coming.
    quiet_since: Tick,
}

/// How far we have come with one source, which on a side branch is not told by our head.
#[derive(Clone, Copy)]
enum Cursor {
    /// Its blocks before this number have linked.
    Forward(u32),
    /// Looking for a block that links, from this number, after a step of this length.
    Back(u32, u32),
    /// It serves a block at this number that is not the parent of its next.
    Hidden(u32),
}

#[derive(Default)]
struct Source {
    cursor: Option<Cursor>,
    /// Our requests in a row that brought nothing.
    failures: u32,
    retry_at: Tick,
    is_foreign: bool,
}

impl Source {
    fn back_off(&mut self, now: Tick) {
        let backoff = if self.is_foreign { LONG_WAIT } else { RETRY };
        (self.cursor, self.retry_at) = (None, now + backoff.nominal(self.failures));
        self.failures = self.failures.saturating_add(1);
    }
}

#[derive(Default)]
pub(super) struct Fetcher {
    fetch: Option<Fetch>,
    sources: BTreeMap<PeerId, Source>,
    /// Up to this number, ask for one block at a time.
    singly_until: u32,
    /// The size of the larger recent blocks.
    block_len: usize,
}

impl Fetcher {
    pub fn note_block_len(&mut self, len: usize) {
        self.block_len = len.max(self.block_len - self.block_len / 16);
    }

    pub fn is_fetching_from(&self, peer: PeerId) -> bool {
        self.fetch.is_some_and(|fetch| fetch.from == peer)
    }

    /// Whether our last request to a source brought nothing.
    pub fn has_failed(&self, peer: PeerId) -> bool {
        self.sources.get(&peer).is_some_and(|source| source.failures > 0)
    }

    /// Forgets the request under way, and all that sources have done.
    pub fn reset(&mut self) {
        *self = Self { block_len: self.block_len, ..Self::default() };
    }

    pub fn forget_closed(&mut self, peers: &Peers) {
        self.fetch.take_if(|fetch| peers.find(fetch.from).is_none());
        self.sources.retain(|peer, _| peers.find(*peer).is_some());
    }

    /// Notes that a source is at work. It answers in order, so a request that it has left for a
    /// while was dropped, as all are during a snapshot.
    pub fn note_alive(&mut self, now: Tick, peer: PeerId) {
        if self.fetch.take_if(|it| it.from == peer && now - it.quiet_since >= TICK).is_some() {
            let source = self.sources.entry(peer).or_default();
            source.failures = source.failures.saturating_add(1);
        }
    }

    /// Notes that a source has a new block, and so may have more to say.
    pub fn note_news(&mut self, now: Tick, peer: PeerId) {
        self.note_alive(now, peer);
        self.sources
            .get_mut(&peer)
            .filter(|it| !it.is_foreign)
            .into_iter()
            .for_each(|it| it.retry_at = now);
    }

    /// Notes that a source has said hello again, and so may have started afresh.
    pub fn note_hello(&mut self, now: Tick, peer: PeerId) {
        self.sources.get_mut(&peer).into_iter().for_each(|source| source.is_foreign = false);
        self.note_news(now, peer);
    }

    /// Asks for blocks, if any are missing and nothing is under way. An empty chain begins with
    /// what the backbone has only if `may_begin_on_backbone`.
    pub fn request(
        &mut self,
        cx: &mut Context,
        tree: &BlockTree,
        peers: &mut Peers,
        backbone: &mut Backbone,
        may_begin_on_backbone: bool,
    ) {
        if self.fetch.is_some() {
            return;
        }
        let now = cx.now.tick;
        for (_, peer) in peers.sources().filter(|(_, peer)| !peer.view.is_ahead(tree)) {
            self.sources.remove(&peer.id);
        }
        let able = self.candidates(now, tree, peers);
        let able = able
            .filter(|(at, _)| *at != BACKBONE || may_begin_on_backbone || !tree.store.is_empty());
        // The whole cluster carries what is fetched over the backbone, so that comes last.
        let rank = |(at, peer): &(usize, &Peer)| {
            let source = self.sources.get(&peer.id);
            let (failures, has_begun) =
                source.map_or((0, false), |it| (it.failures, it.cursor.is_some()));
            (Reverse(failures), *at != BACKBONE, has_begun, peer.view.claim)
        };
        let Some((at, peer)) = able.max_by_key(rank) else { return };
        let fetch = *self.fetch.insert(self.plan(cx, tree, at, peer));
        let Fetch { start, end, .. } = fetch;
        if fetch.is_gap_fill {
            cx.totals.work.gap_fills += 1;
            let numbers: Vec<_> = (start..=end).map(u32::to_le_bytes).collect();
            return peers[at].send(cx, &Message::GapRequest(&numbers));
        }
        cx.totals.work.range_requests += 1;
        let request = RangeRequest { start, end, anchor: tree.store.id(start).unwrap_or_default() };
        match at {
            BACKBONE => backbone.publish_want(cx, request, self.has_failed(fetch.from)),
            _ => peers[at].send(cx, &Message::GetRange(request)),
        }
    }

    fn candidates<'a>(
        &self,
        now: Tick,
        tree: &BlockTree,
        peers: &'a Peers,
    ) -> impl Iterator<Item = (usize, &'a Peer)> {
        peers.sources().filter(move |(_, peer)| {
            peer.view.is_ahead(tree)
                && peer.view.can_bridge(tree)
                && self.sources.get(&peer.id).is_none_or(|source| source.retry_at <= now)
        })
    }

    fn plan(&self, cx: &Context, tree: &BlockTree, at: usize, peer: &Peer) -> Fetch {
        let (view, height) = (&peer.view, tree.store.height());
        let cursor = self.sources.get(&peer.id).and_then(|source| source.cursor);
        let wanted = match cursor {
            // Its history comes afterwards, from the head back.
            _ if tree.store.is_empty() && at == BACKBONE => view.claim,
            _ if tree.store.is_empty() => {
                view.claim.saturating_sub(cx.config.dlt_block_log_max_blocks - 1)
            }
            Some(Cursor::Forward(next) | Cursor::Back(next, _) | Cursor::Hidden(next)) => next,
            // The source may have another block at the height of our head, and then we need that too.
            None if height >= self.singly_until => height,
            None => height + 1,
        };
        let start = wanted.max(tree.store.floor()).max(view.first_on_offer());
        let has_range = start <= view.latest && view.latest != height.min(start);
        let is_gap_fill = !has_range && at != BACKBONE;
        // A node does not cut its answer to a gap fill to the size of a frame.
        let fit = (MAX_REPLY_BYTES / 2 / self.block_len.max(1)) as u32;
        let most = if is_gap_fill { fit.clamp(1, MAX_GAP) } else { MAX_RANGE };
        let count = match cursor {
            _ if start <= self.singly_until => 1,
            Some(Cursor::Hidden(_)) => most.min(2),
            _ => most,
        };
        let end = start.saturating_add(count - 1);
        let end = if is_gap_fill { end.min(view.claim.max(start)) } else { end };
        let now = cx.now.tick;
        Fetch { from: peer.id, start, end, is_gap_fill, sent_at: now, quiet_since: now }
    }

    /// The request that these blocks answer, if any. A range has a tail, and a gap fill has none.
    pub fn take_answered(
        &mut self,
        now: Tick,
        from: PeerId,
        blocks: &Blocks<'_>,
        tail: Option<Tail>,
    ) -> Option<Fetch> {
        self.fetch.as_mut().filter(|fetch| fetch.from == from)?.quiet_since = now;
        self.fetch.take_if(|fetch| {
            fetch.is_gap_fill == tail.is_none()
                && blocks.list.last().is_none_or(|last| last.number() >= fetch.start)
        })
    }

    /// Decides what to ask a source next, from what became of its answer to `fetch`.
    pub fn advance(
        &mut self,
        cx: &mut Context,
        tree: &BlockTree,
        peer: &mut Peer,
        fetch: Fetch,
        reply: Reply<'_>,
    ) {
        let Reply { blocks, tail, receipt } = reply;
        let (now, height, floor) = (cx.now.tick, tree.store.height(), tree.store.floor());
        let (source, view) = (self.sources.entry(peer.id).or_default(), &mut peer.view);
        if receipt.has_new {
            (source.failures, source.is_foreign) = (0, false);
        }
        let cursor = source.cursor.take();
        let last_linked = receipt.last_linked.filter(|last| *last >= fetch.start);
        let follows_linked = matches!(cursor, Some(Cursor::Forward(next)) if next == fetch.start);

        // Every case that does not wait moves a bound one way, so the loop ends.
        match (receipt.obstacle, last_linked) {
            (None, last) if blocks.is_cut_short && fetch.start < fetch.end => {
                let next = last.map_or(fetch.start, |last| last + 1);
                self.singly_until = next.saturating_add(SINGLES);
                source.cursor = if last.is_some() { Some(Cursor::Forward(next)) } else { cursor };
            }
            (None, Some(last)) => {
                if tail.is_some_and(|tail| tail.is_last) {
                    view.latest = last;
                }
                source.cursor = Some(Cursor::Forward(last + 1));
            }
            // Its blocks begin later than we asked.
            (Some((Outcome::Unlinked, number)), None)
                if number > fetch.start && number > height + 1 =>
            {
                view.reach = number;
            }
            (Some((Outcome::Unlinked, number)), last) if last.is_some() || follows_linked => {
                let hidden = last.unwrap_or(number - 1);
                (source.cursor, source.retry_at) = (Some(Cursor::Hidden(hidden)), now + TICK);
            }
            (Some((Outcome::Unlinked, number)), _)
                if number <= fetch.start && fetch.start > floor.max(view.first_on_offer()) =>
            {
                let step = match cursor {
                    Some(Cursor::Back(_, step)) => step.saturating_mul(4),
                    _ => FIRST_STEP,
                };
                source.cursor = Some(Cursor::Back(fetch.start.saturating_sub(step), step));
            }
            (Some((Outcome::Unlinked, _)), _) => {
                tracing::warn!(
                    peer = peer.name(),
                    "its chain does not pass through our block {floor}"
                );
                // A log that began on a fork which then died is of no use to anyone.
                if tree.store.lib().is_none() && floor == tree.store.earliest() {
                    peer.view.reach = height.saturating_add(2);
                } else {
                    source.is_foreign = true;
                    source.back_off(now);
                }
            }
            // Some nodes do not say where their blocks begin, so it has to be searched for.
            (None, None)
                if blocks.list.is_empty() && view.earliest == 0 && view.claim > fetch.end =>
            {
                view.reach = (fetch.end + 1).max(fetch.start.midpoint(view.claim));
            }
            // Its ranges end sooner than it said, so a gap fill is next.
            (None, None)
                if blocks.list.is_empty() && !fetch.is_gap_fill && view.latest >= fetch.start =>
            {
                (view.latest, source.cursor) = (fetch.start - 1, cursor);
            }
            _ => source.back_off(now),
        }
        cx.totals.drops.unknown_tag += u64::from(blocks.is_cut_short);
    }

    /// Takes the news that the answer to a gap fill is `len` bytes long and is being skipped.
    pub fn on_oversized_reply(&mut self, now: Tick, from: PeerId, len: usize) {
        let Some(fetch) = self.fetch.take_if(|it| it.from == from && it.is_gap_fill) else {
            return;
        };
        match (fetch.end - fetch.start) as usize + 1 {
            1 => self.sources.entry(from).or_default().back_off(now),
            count => self.block_len = len / count,
        }
    }

    pub fn on_unreadable_range(&mut self, now: Tick, from: PeerId) {
        if self.fetch.take_if(|fetch| fetch.from == from).is_some() {
            self.sources.entry(from).or_default().back_off(now);
        }
    }

    /// Looks after a request that goes unanswered.
    pub fn handle_tick(&mut self, cx: &mut Context, tree: &BlockTree, peers: &mut Peers) {
        let now = cx.now.tick;
        let Some(mut fetch) = self.fetch else { return };
        let Some(at) = peers.find(fetch.from) else { return };
        if peers[at].reader.is_mid_frame() {
            fetch.quiet_since = now;
        }
        let others = self.candidates(now, tree, peers).filter(|(other, _)| *other != at);
        let hedge = others.map(|(other, peer)| match other {
            BACKBONE => TIMEOUT,
            _ if self.has_failed(peer.id) => TIMEOUT,
            _ => HEDGE,
        });
        let (hedge, quiet) = (hedge.min(), now - fetch.quiet_since);
        let source = self.sources.entry(fetch.from).or_default();
        let timeout = if at == BACKBONE { BACKBONE_TIMEOUT } else { LONG_WAIT };
        if now - fetch.sent_at >= timeout.nominal(source.failures)
            || hedge.is_some_and(|hedge| quiet >= hedge)
        {
            (self.fetch, source.failures) = (None, source.failures.saturating_add(1));
            return;
        }
        self.fetch = Some(fetch);
        if quiet >= TICK && at != BACKBONE {
            polling::ask_for_span(cx, &mut peers[at]);
        }
    }
}

/// An answer, and what became of its blocks.
pub(super) struct Reply<'a> {
    pub blocks: &'a Blocks<'a>,
    pub tail: Option<Tail>,
    pub receipt: Receipt,
}

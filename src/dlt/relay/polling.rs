//! Asking for what a node does not tell by itself.
//!
//! It pushes no block that it fetched or that came during a snapshot, and none at all while it
//! syncs from us. Unless it is a validator it never says that its irreversible block has moved.

use std::time::Duration;

use rand::seq::IteratorRandom;

use super::Context;
use super::peer::Peer;
use super::peers::Peers;
use super::tree::BlockTree;
use crate::dlt::wire::{BlockId, BlockRequest, Message, Span};
use crate::time::Tick;

/// A second longer than a slot.
const QUIET: Duration = Duration::from_secs(4);
/// Longer than a relay leaves between two status messages.
const LIB_MAX_AGE: Duration = Duration::from_secs(7);
/// How many of the peers that we do not follow are asked for a block at a time.
const STRANGERS_ASKED: usize = 4;

/// What we have asked on one connection. The answer looks just like a push.
#[derive(Default)]
pub(super) struct Polls {
    /// The highest block that we asked for.
    number: u32,
    /// The requests for it that have not been turned down.
    open: u32,
    /// An irreversible block that we asked for, to learn its id.
    lib_number: Option<u32>,
    lib_at: Tick,
}

impl Polls {
    pub fn request(&mut self, number: u32) -> Message<'static> {
        if number > self.number {
            (self.number, self.open) = (number, 0);
        }
        self.open = self.open.saturating_add(u32::from(number == self.number));
        Message::GetBlock(BlockRequest { number, ..BlockRequest::default() })
    }

    pub fn on_not_available(&mut self, number: u32) {
        self.open = self.open.saturating_sub(u32::from(number == self.number));
    }

    /// Whether a block with this number may be an answer, rather than a push.
    pub fn may_answer(&self, number: u32) -> bool {
        number < self.number || number == self.number && self.open > 0
    }

    /// Whether this is the irreversible block that we asked for.
    pub fn take_lib(&mut self, now: Tick, number: u32) -> bool {
        self.lib_number.take_if(|it| *it == number).inspect(|_| self.note_lib(now)).is_some()
    }

    pub fn note_lib(&mut self, now: Tick) {
        (self.lib_number, self.lib_at) = (None, now);
    }

    fn is_lib_stale(&self, now: Tick) -> bool {
        now - self.lib_at >= LIB_MAX_AGE
    }
}

pub(super) fn ask_for_block(cx: &mut Context, peer: &mut Peer, number: u32) {
    let request = peer.polls.request(number);
    peer.send(cx, &request);
}

/// The cheapest request that a node answers.
pub(super) fn ask_for_span(cx: &mut Context, peer: &mut Peer) {
    let request = BlockRequest { number: peer.view.claim, ..BlockRequest::default() };
    peer.send(cx, &Message::SpanRequest(request));
}

/// Asks the sources that have not named their irreversible block lately where their ranges end.
pub(super) fn refresh_spans(cx: &mut Context, peers: &mut Peers) {
    for at in peers.positions() {
        if peers[at].is_active()
            && peers.is_followed(at)
            && peers[at].polls.is_lib_stale(cx.now.tick)
        {
            ask_for_span(cx, &mut peers[at]);
        }
    }
}

/// Ranges that end below a node's head end with its irreversible block. The number is not enough,
/// since the node may have changed its fork without a word.
pub(super) fn on_span(cx: &mut Context, source: &mut Peer, span: Span) {
    let is_irreversible = span.earliest > 0 && span.latest < source.view.tip.number();
    source.view.note_span(span);
    if is_irreversible
        && span.latest > source.view.lib.number()
        && source.polls.is_lib_stale(cx.now.tick)
    {
        source.polls.lib_number = Some(span.latest);
        ask_for_block(cx, source, span.latest);
    }
}

/// Asks a few of the peers that we do not follow for a block that they claim to have.
pub(super) fn ask_strangers(cx: &mut Context, peers: &mut Peers, number: u32) {
    let holders = peers.positions().filter(|at| {
        peers[*at].is_active() && !peers.is_followed(*at) && peers[*at].view.claim >= number
    });
    for at in holders.sample(&mut cx.rng, STRANGERS_ASKED) {
        ask_for_block(cx, &mut peers[at], number);
    }
}

/// Asks for the next block while none comes.
#[derive(Default)]
pub(super) struct Poller {
    polled_at: Tick,
}

impl Poller {
    /// `block_at` is when the last block came, and `missing` one that any peer may supply.
    pub fn handle_tick(
        &mut self,
        cx: &mut Context,
        tree: &BlockTree,
        peers: &mut Peers,
        block_at: Tick,
        missing: Option<BlockId>,
    ) {
        if let Some(id) = missing {
            ask_strangers(cx, peers, id.number());
        }
        if tree.store.is_empty() || cx.now.tick - self.polled_at.max(block_at) < QUIET {
            return;
        }
        self.polled_at = cx.now.tick;
        let next = tree.store.height() + 1;
        for at in peers.positions() {
            if peers[at].is_active() && peers.is_followed(at) && !peers[at].view.is_ahead(tree) {
                ask_for_block(cx, &mut peers[at], next);
            }
        }
        // A validator may have made it while it could not reach us.
        if !peers.sources().any(|(_, source)| source.view.is_ahead(tree)) {
            ask_strangers(cx, peers, next);
        }
    }
}

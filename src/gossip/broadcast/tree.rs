//! Each node's choice of parent for each stream. The receiver decides, with a graft and a prune.

use std::cmp::Reverse;
use std::time::Duration;

use super::peers::PeerIndex;
use super::signal::{Introduction, Mark, Signal, Way};
use super::stream::{Awaited, Slot, Stream};
use super::{Broadcast, throttle};
use crate::gossip::Gap;
use crate::gossip::context::Context;
use crate::gossip::link::LinkId;
use crate::gossip::wire::Reader;

/// Further waits granted to a parent that is behind but moving.
const MAX_EXTENSIONS: u8 = 4;
/// Strikes halve every hundred ticks, so these keep a slow parent out for about half a minute.
const LAGGARD_STRIKES: u8 = 4;
/// How long a stall keeps a node from going back to a way that only looks better.
const WARY_TIME: Duration = Duration::from_secs(3);

impl Broadcast {
    pub fn handle_signals(&mut self, cx: &mut Context, link: LinkId, body: &[u8]) {
        let (from, mut reader) = (self.peers.of_link(link), Reader(body));
        while !reader.is_empty() && from != PeerIndex::NONE {
            match Signal::read(&mut reader) {
                Some((stream, Some(signal))) => self.handle_signal(cx, from, stream, signal),
                Some((_, None)) => cx.counters.link_drops.unknown_frame += 1,
                None => return cx.counters.broadcast_drops.malformed += 1,
            }
        }
    }

    fn handle_signal(&mut self, cx: &mut Context, from: PeerIndex, id: u64, signal: Signal) {
        let Some(slot) = self.streams.find(id) else {
            return match signal {
                Signal::Introduce(introduction) => self.take_up(cx, from, id, introduction),
                Signal::Head { .. } => self.ask_once(cx, from, id),
                Signal::Want { to, .. } => self.peers.signal(
                    cx,
                    from,
                    id,
                    Signal::Decline { upto: to, head: Mark::default() },
                ),
                _ => {}
            };
        };
        let stream = &mut self.streams[slot];
        match signal {
            Signal::Slow(_) if !self.peers.is_member(from) => {}
            Signal::Slow(hint) => {
                throttle::pass(cx, stream, &mut self.peers, &mut self.throttle, hint)
            }
            _ if stream.is_flood => cx.counters.broadcast_drops.malformed += 1,
            Signal::Introduce(_) => {}
            Signal::Ask => self.tell_soon(from, slot, true),
            Signal::Head { end, way } => self.handle_head(cx, slot, from, end, way),
            Signal::Graft { from: seq } => self.handle_graft(cx, slot, from, seq),
            Signal::Prune => {
                // Its new parent may never get what was still to be sent from here.
                stream.edge(from).is_eager = false;
                self.tell_soon(from, slot, false);
            }
            Signal::Want { from: start, to } => self.handle_want(cx, slot, from, start..to),
            Signal::Decline { upto, head } => self.handle_decline(cx, slot, from, upto, head),
        }
    }

    /// An introduction comes with a head. Asking again for one that was just turned down would never end.
    fn ask_once(&mut self, cx: &mut Context, from: PeerIndex, id: u64) {
        if self.peers.get_mut(from).is_some_and(|peer| peer.last_introduced.take() != Some(id)) {
            self.ask(cx, from, id);
        }
    }

    /// Takes a stream from its start if it began while this node ran, and otherwise from its head.
    fn take_up(&mut self, cx: &mut Context, from: PeerIndex, id: u64, introduction: Introduction) {
        let Introduction { origin, home, age, silence, head } = introduction;
        let Some(peer) = self.peers.get_mut(from) else { return };
        peer.last_introduced = Some(id);
        // A stream that is about to be forgotten must not pass back and forth for ever.
        let life = self.memory.saturating_sub(silence);
        if life <= cx.config.retention_time.max(self.memory / 10) {
            return;
        }
        let may_be_forgotten =
            self.forgot_at.is_some_and(|at| (cx.now - at) + 3 * cx.config.retention_time <= age);
        let is_owed_whole = age <= cx.now - self.started_at && !may_be_forgotten;
        let mut stream = Stream::new(
            cx.now,
            id,
            origin,
            home,
            if is_owed_whole { Mark::default() } else { head },
            false,
        );
        (stream.head, stream.learned.1, stream.forget_at) = (head, age, cx.now + life);
        stream.is_unspread = true;
        if self.add_stream(cx, stream).is_none() || may_be_forgotten {
            self.report_unknown_gap(Gap::unknown(Some(origin)));
        }
    }

    /// The way that this node would have through a peer.
    fn way_through(&self, cx: &Context, stream: &Stream, index: PeerIndex) -> Way {
        let theirs = stream.edges.get(index.index()).map(|edge| edge.their_way).unwrap_or_default();
        let hops = theirs.hops.saturating_add(1);
        if self.peers.is_member(index) {
            return Way { hops, ..theirs };
        }
        // Each stream ranks the entries differently, which spreads streams over the gateways.
        let entry = (mix(stream.id ^ u64::from(cx.id.prefix())) >> 48) as u16;
        Way { crossings: theirs.crossings.saturating_add(1), entry, hops, ..theirs }
    }

    fn handle_head(&mut self, cx: &mut Context, slot: Slot, from: PeerIndex, end: u64, way: Way) {
        let Some(strikes) = self.peers.get(from).map(|peer| peer.strikes) else {
            return;
        };
        if self.streams[slot].is_own {
            return;
        }
        let edge = self.streams[slot].edge(from);
        (edge.their_end, edge.their_way) = (end, way);
        let is_child = edge.is_eager;
        let stream = &self.streams[slot];
        let (offered, held) = (self.way_through(cx, stream, from), stream.window.end());
        let is_quicker = offered.is_quicker_than(stream.way, cx.config.slowdown_lag / 2);
        let is_better = offered.is_better_than(stream.way)
            && !stream.way.is_quicker_than(offered, cx.config.slowdown_lag / 4);
        let is_proven = cx.now >= stream.wary_until.0 && end >= stream.wary_until.1 && strikes == 0;
        match stream.parent {
            Some(parent) if parent == from => {
                self.set_way(slot, Way { delay: stream.way.delay, ..offered })
            }
            None if strikes == 0 && (end > held || stream.is_unspread) => {
                self.graft(cx, slot, from)
            }
            // Going round a slow relay spares the publisher its hints. If the slow line is this
            // node's own, the strikes end its search once it has tried each neighbour.
            Some(parent) if is_quicker && is_proven && end > held => {
                self.strike(parent, LAGGARD_STRIKES);
                self.streams[slot].wary_until = (cx.now + cx.config.graft_timeout, held + 1);
                self.graft(cx, slot, from);
            }
            Some(_) if is_better && is_proven && !is_child => self.graft(cx, slot, from),
            _ => {}
        }
        if end > held && self.streams[slot].awaited.is_none() {
            self.await_head(cx, slot, from, end);
        }
    }

    fn strike(&mut self, index: PeerIndex, strikes: u8) {
        if let Some(peer) = self.peers.get_mut(index) {
            peer.strikes = peer.strikes.saturating_add(strikes);
        }
    }

    fn set_way(&mut self, slot: Slot, way: Way) {
        let stream = &mut self.streams[slot];
        let is_new = std::mem::take(&mut stream.is_unspread);
        // Children learn a change of hops from the frames themselves.
        if std::mem::replace(&mut stream.way, way).rank() != way.rank() || is_new {
            self.spread_news(slot, is_new);
        }
    }

    /// How long to wait for something that a peer, or the path behind it, should bring.
    pub(super) fn patience(&self, cx: &Context, index: Option<PeerIndex>) -> Duration {
        cx.config.graft_timeout
            + 4 * index
                .and_then(|index| self.peers.get(index))
                .map_or(Duration::ZERO, |peer| peer.rtt)
    }

    pub(super) fn await_head(&mut self, cx: &Context, slot: Slot, announcer: PeerIndex, end: u64) {
        let patience =
            self.patience(cx, Some(announcer)).max(self.patience(cx, self.streams[slot].parent));
        let stream = &mut self.streams[slot];
        stream.awaited = Some(Awaited {
            end,
            progress: stream.window.end(),
            extensions: 0,
            until: cx.now + patience,
        });
        self.set_timer(slot);
    }

    fn graft(&mut self, cx: &mut Context, slot: Slot, parent: PeerIndex) {
        let stream = &mut self.streams[slot];
        if let Some(old) = stream.parent.replace(parent).filter(|old| *old != parent) {
            self.peers.signal(cx, old, stream.id, Signal::Prune);
        }
        self.peers.signal(cx, parent, stream.id, Signal::Graft { from: stream.window.end() });
        cx.counters.broadcast.grafts += 1;
        self.set_way(slot, self.way_through(cx, &self.streams[slot], parent));
    }

    /// Of the peers that have frame `seq`, the one to take the stream from.
    fn best_holder(&self, cx: &Context, stream: &Stream, seq: u64) -> Option<(PeerIndex, u64)> {
        let best = stream.holders(seq).min_by_key(|(index, edge)| {
            let way = self.way_through(cx, stream, *index);
            let strikes = self.peers.get(*index).map(|peer| peer.strikes);
            (stream.parent == Some(*index), strikes, way.rank(), Reverse(edge.their_end), way.hops)
        });
        best.map(|(index, edge)| (index, edge.their_end))
    }

    /// Changes parent if an announced head has not arrived in time.
    pub(super) fn check_parent(&mut self, cx: &mut Context, slot: Slot) {
        let Some(awaited) = self.streams[slot].awaited.take_if(|awaited| awaited.until <= cx.now)
        else {
            return;
        };
        let (held, parent) = (self.streams[slot].window.end(), self.streams[slot].parent);
        let Some((holder, end)) = self.best_holder(cx, &self.streams[slot], held) else { return };
        if held < awaited.end {
            let is_moving = held > awaited.progress && awaited.extensions < MAX_EXTENSIONS;
            if is_moving || self.is_screening() {
                let until = cx.now + self.patience(cx, parent);
                let extensions = awaited.extensions.saturating_add(1);
                return self.streams[slot].awaited =
                    Some(Awaited { progress: held, extensions, until, ..awaited });
            }
            let stream = &mut self.streams[slot];
            let withholder = parent
                .filter(|parent| held == awaited.progress && stream.edge(*parent).their_end > held);
            // Once frames come, the nodes above this one in the broken branch can turn to it.
            (stream.wary_until, stream.is_healing) = ((cx.now + WARY_TIME, held + 1), true);
            withholder.into_iter().for_each(|index| self.strike(index, 1));
            self.graft(cx, slot, holder);
        }
        self.await_head(cx, slot, holder, end);
    }

    /// Finds a new parent for a stream whose parent's link has gone.
    pub(super) fn adopt_orphan(&mut self, cx: &mut Context, slot: Slot) {
        let stream = &mut self.streams[slot];
        stream.wary_until = (cx.now, stream.window.end() + 1);
        let stream = &self.streams[slot];
        // A peer no deeper than this node cannot be its descendant. Failing that, the next
        // announcement of something new will do.
        let above = stream
            .holders(0)
            .filter(|(_, edge)| !edge.is_eager && edge.their_way.hops <= stream.way.hops);
        let above = above.min_by_key(|(index, edge)| {
            (self.way_through(cx, stream, *index).rank(), edge.their_way.hops)
        });
        let ahead = self.best_holder(cx, stream, stream.window.end()).map(|(index, _)| index);
        if let Some(parent) = ahead.or(above.map(|(index, _)| index)) {
            self.graft(cx, slot, parent);
        }
    }
}

/// Spreads the bits of a number. It is the finaliser of SplitMix64.
pub(super) fn mix(mut x: u64) -> u64 {
    x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

//! Filling a link's packets from retention: resends first, then live frames, then each stream that
//! is behind in turn, so that a large message holds up no other stream.

use std::ops::Range;
use std::time::Duration;

use super::frame::{Frame, Preamble};
use super::peers::{Extent, PeerIndex};
use super::retention::{Arrival, Held};
use super::route::mix;
use super::scope::{Scope, Shared, Tag};
use super::search::SEARCH_ROUNDS;
use super::selector::Selector;
use super::serve;
use super::signal::{Absence, Hint};
use super::stream::Stream;
use super::streams::{LOOK_AHEAD, Slot, Streams};
use super::uplink::Uplink;
use crate::gossip::context::Context;
use crate::gossip::link::Source;
use crate::gossip::link::frame::{Ticket, Writer};

use crate::time::Tick;

/// Broadcast, as one link draws on it.
pub struct Outlet<'a> {
    pub shared: &'a mut Shared,
    pub streams: &'a mut Streams,
    pub uplink: &'a mut Uplink,
    pub selector: &'a mut Selector,
    pub peer: PeerIndex,
}

impl Source for Outlet<'_> {
    #[inline]
    fn has_frames(&self) -> bool {
        self.shared.peers.get(self.peer).is_some_and(|peer| peer.queues.len() > 0)
    }

    #[inline]
    fn fill(&mut self, cx: &mut Context, packet: &mut Writer<'_>) {
        while packet.has_room()
            && let Some(queues) = self.shared.peers.get_mut(self.peer).map(|peer| &mut peer.queues)
        {
            if let Some((slot, seqs)) = queues.resends.0.pop_front() {
                self.send_range(cx, packet, slot, seqs, false);
            } else if let Some(extent) = queues.live.pop_front() {
                self.send_live(cx, packet, extent);
            } else if queues.ready.is_empty() && queues.requests.0.is_empty() {
                return;
            } else {
                queues.is_requests_turn = !queues.is_requests_turn;
                if queues.is_requests_turn || queues.ready.is_empty() {
                    if let Some((slot, seqs)) = queues.requests.0.pop_front() {
                        self.send_range(cx, packet, slot, seqs, true);
                    }
                } else if let Some(slot) = queues.ready.pop_front() {
                    let (far, near) = (
                        queues.ready.get(LOOK_AHEAD).copied(),
                        queues.ready.get(LOOK_AHEAD / 2).copied(),
                    );
                    self.prefetch(far, near);
                    self.send_next(cx, packet, slot);
                }
            }
        }
    }
}

/// Adds one frame of a stream to a packet, in an envelope of its own.
#[inline]
pub fn push(
    cx: &mut Context,
    packet: &mut Writer<'_>,
    tag: &Tag,
    frame: &Frame<'_>,
    arrival: Arrival,
) {
    let age = arrival.age_at(cx.now);
    let preamble = if tag.is_flood {
        Preamble::flood(tag.id, tag.origin, tag.home, arrival.ttl, age, frame)
    } else {
        Preamble::bundle(age)
    };
    let ticket =
        Ticket::Numbered { stream: tag.slot, seq: frame.header.seq, span: frame.header.span };
    packet.push(ticket, preamble.bytes(), frame.bytes);
}

impl Outlet<'_> {
    /// Ends the link's turn.
    #[inline]
    pub fn finish(self, now: Tick) {
        self.shared.peers.review(now, self.peer);
    }

    /// Queues again what a lost packet held.
    pub fn handle_loss(&mut self, cx: &mut Context, ticket: Ticket) {
        let Some(peer) = self.shared.peers.get_mut(self.peer) else { return };
        match ticket {
            Ticket::Numbered { stream, seq, span } => {
                peer.queues.resends.push(cx, stream, seq..seq + u64::from(span))
            }
            Ticket::Retained { offset, len } => {
                let Some(mut rest) =
                    self.shared.retention.bytes_at(offset).and_then(|it| it.get(..len.into()))
                else {
                    // Nothing says whose frames they were, so the peer is told how far all have come.
                    return peer.mail.round = Some(0);
                };
                while let Some(frame) = Frame::parse(rest) {
                    rest = &rest[frame.bytes.len()..];
                    peer.queues.resends.push(cx, frame.header.alias, frame.header.seqs());
                }
            }
        }
    }

    #[inline]
    fn send_live(&mut self, cx: &mut Context, packet: &mut Writer<'_>, extent: Extent) {
        let Extent { offset, len, arrival, .. } = extent;
        let Some(frames) =
            self.shared.retention.bytes_at(offset).and_then(|it| it.get(..len.into()))
        else {
            cx.counters.broadcast_drops.shed += u64::from(extent.is_flood);
            return self.handle_loss(cx, Ticket::Retained { offset, len });
        };
        cx.counters.broadcast.forwarded_messages += u64::from(extent.messages);
        if !extent.is_flood {
            let preamble = Preamble::bundle(arrival.age_at(cx.now));
            packet.push(Ticket::Retained { offset, len }, preamble.bytes(), frames);
            // Over many packets, each stream comes first as often as it has a share of the load.
            if self.uplink.is_pressed()
                && let Some(frame) = Frame::parse(frames)
                && let Some(stream) = self.streams.get_mut(frame.header.alias)
            {
                let scope = &mut stream.scope(cx, self.shared);
                stream.pass_hint(scope, Hint::Overload);
            }
        } else if let Some(frame) = Frame::parse(frames)
            && let Some(stream) = self.streams.get(frame.header.alias)
        {
            push(cx, packet, &stream.tag, &frame, arrival);
        }
    }

    /// Fetches a stream far down the line, and the next frame of one that was fetched before.
    #[inline]
    fn prefetch(&self, far: Option<Slot>, near: Option<Slot>) {
        self.streams.prefetch(far);
        if let Some(stream) = near.and_then(|slot| self.streams.get(slot))
            && let Some(offset) = stream
                .children
                .cursor(self.peer, stream.log.end())
                .and_then(|seq| stream.log.get(seq))
        {
            self.shared.retention.prefetch(offset);
        }
    }

    /// Sends the frame at a stream's cursor, and puts the stream back in line if there are more.
    #[inline]
    fn send_next(&mut self, cx: &mut Context, packet: &mut Writer<'_>, slot: Slot) {
        let (to, Some(stream)) = (self.peer, self.streams.get_mut(slot)) else { return };
        let end = stream.log.end();
        let Some(cursor) = stream.children.cursor(to, end) else { return };
        let now = cx.now;
        let scope = &mut stream.scope(cx, self.shared);
        let Shared { retention, peers, .. } = &*scope.shared;
        let next = match stream.log.get(cursor).and_then(|offset| retention.unexpired(now, offset))
        {
            _ if stream.children.get_mut(to).is_some_and(|it| it.has_to_be_told(end)) => {
                Sending {
                    scope,
                    stream,
                    to,
                    packet,
                    selector: self.selector,
                    is_cursor: true,
                    is_charged: true,
                }
                .send_left_out();
                cursor
            }
            _ if cursor >= end => cursor,
            Some(held) => {
                let intake = peers.get(to).map_or(0, |peer| peer.intake);
                let is_line_full = || self.uplink.note_lag(scope.cx, retention, &held, intake);
                let lag = stream
                    .children
                    .get_mut(to)
                    .map(|child| &mut child.lag)
                    .filter(|_| peers.is_member(to));
                if let Some(hint) =
                    lag.and_then(|lag| lag.observe(scope.cx, retention, &held, is_line_full))
                {
                    let hint = if self.uplink.is_outrun_by(intake) { Hint::Steady } else { hint };
                    stream.pass_hint(scope, hint);
                }
                if self.uplink.is_pressed() {
                    stream.pass_hint(scope, Hint::Overload);
                }
                Sending {
                    scope,
                    stream,
                    to,
                    packet,
                    selector: self.selector,
                    is_cursor: true,
                    is_charged: true,
                }
                .send(cursor..end)
            }
            None => pass_absent(scope, stream, to, cursor),
        };
        let (Some(child), Some(peer)) =
            (stream.children.get_mut(to), self.shared.peers.get_mut(to))
        else {
            return;
        };
        child.cursor = next;
        child.is_ready = next < end || child.has_to_be_told(end);
        child.is_due &= child.is_ready;
        if child.is_ready {
            peer.queues.ready.push_back(slot);
        } else if next == end {
            stream.children.catch_up(to, peer.filter(stream.tag.home).is_none());
        }
    }

    /// Sends the first frame of a range, and puts the rest back.
    fn send_range(
        &mut self,
        cx: &mut Context,
        packet: &mut Writer<'_>,
        slot: Slot,
        seqs: Range<u64>,
        is_request: bool,
    ) {
        let Some(stream) =
            self.streams.get_mut(slot).filter(|stream| seqs.start < stream.log.end())
        else {
            return;
        };
        let (scope, to) = (&mut stream.scope(cx, self.shared), self.peer);
        let next = if serve::absence(scope, stream, seqs.start).is_some() {
            serve::decline(scope, stream, to, seqs.clone(), Duration::ZERO)
        } else {
            scope.cx.counters.broadcast.repaired_frames += 1;
            Sending {
                scope,
                stream,
                to,
                packet,
                selector: self.selector,
                is_cursor: false,
                is_charged: is_request,
            }
            .send(seqs.clone())
        };
        if next < seqs.end
            && let Some(peer) = self.shared.peers.get_mut(to)
        {
            let queue =
                if is_request { &mut peer.queues.requests } else { &mut peer.queues.resends };
            queue.0.push_front((slot, next..seqs.end));
        }
    }
}

/// Moves a child's cursor past frames that cannot be sent.
///
/// If they left retention before their turn came, and that goes on for longer than a search for
/// other copies takes, it also skips some that are about to: more and more, up to half of retention.
/// A child that would otherwise ride the
/// edge for ever thus gets large messages whole, and one that is about to catch up loses little.
#[cold]
fn pass_absent(scope: &mut Scope<'_>, stream: &mut Stream, to: PeerIndex, cursor: u64) -> u64 {
    stream.log.trim(&scope.shared.retention);
    let (now, end) = (scope.cx.now, stream.log.end());
    let has_fallen = stream.log.get(cursor).is_some() || cursor < stream.log.floor().0;
    let (next, absence) = serve::absence(scope, stream, cursor)
        .map_or((cursor + 1, Absence::Sought), |(next, why)| (next.min(end), why));
    if let Some(child) = stream.children.get_mut(to).filter(|child| child.left_out > 0)
        && let Some(peer) = scope.shared.peers.wake(to)
    {
        peer.queues.resends.push(
            scope.cx,
            scope.tag.slot,
            cursor - std::mem::take(&mut child.left_out)..cursor,
        );
    }
    if scope.tag.is_flood {
        scope.cx.counters.broadcast_drops.shed += if has_fallen { next - cursor } else { 0 };
        return next;
    }
    let Some(child) = stream.children.get_mut(to).filter(|_| absence != Absence::Sought) else {
        // Whatever fills the hole later is sent as a resend.
        return next;
    };
    let (retention, mut target) = (&scope.shared.retention, next);
    if has_fallen {
        child.falling_since = child.falling_since.min(now);
        let reach = retention.reach(now);
        let kept = reach - (now - child.falling_since).min(reach / 2);
        if now - child.falling_since > SEARCH_ROUNDS * scope.cx.config.graft_timeout {
            target = stream.log.bisect(next..end, |offset| {
                retention.arrival(offset).is_none_or(|it| now - it.at > kept)
            });
            let is_cut = |seq: &u64| {
                let piece =
                    stream.log.held(*seq, retention).and_then(|held| held.frame.header.piece);
                piece.is_some_and(|piece| piece.first < target)
            };
            target += (target..end).take_while(is_cut).count() as u64;
        }
        scope.cx.counters.broadcast.left_behind += 1;
    }
    serve::tell_missing(
        scope,
        stream,
        to,
        cursor..target,
        if target > next { Absence::Skipped } else { absence },
    );
    target
}

/// The sending of one stream's frames to one peer.
pub struct Sending<'a, 'b, 'c> {
    pub scope: &'a mut Scope<'b>,
    pub stream: &'a mut Stream,
    pub to: PeerIndex,
    pub packet: &'a mut Writer<'c>,
    pub selector: &'a mut Selector,
    pub is_cursor: bool,
    /// What a link has lost is sent again at no charge to the peer's budget.
    is_charged: bool,
}

impl Sending<'_, '_, '_> {
    /// Sends from the start of `seqs`, as far as this peer is to have it. Returns where to go on.
    #[inline]
    fn send(mut self, seqs: Range<u64>) -> u64 {
        let Scope { cx, shared, tag } = &mut *self.scope;
        let Some(held) = self.stream.log.held(seqs.start, &shared.retention) else {
            return seqs.start + 1;
        };
        let (next, len) = (held.frame.header.end().seq, held.frame.bytes.len());
        if tag.is_flood && !floods_to(cx, shared, tag, self.to, &held) {
            self.stream
                .children
                .get_mut(self.to)
                .filter(|_| self.is_cursor)
                .into_iter()
                .for_each(|it| it.left_out = 0);
        } else if shared.peers.get(self.to).is_some_and(|peer| peer.filter(tag.home).is_some()) {
            return self.send_filtered(seqs);
        } else {
            cx.counters.broadcast.forwarded_messages += u64::from(held.frame.header.count);
            push(cx, self.packet, tag, &held.frame, held.arrival);
            self.charge(len);
        }
        next
    }

    #[inline]
    pub fn charge(&mut self, len: usize) {
        let Shared { peers, retention, .. } = &mut *self.scope.shared;
        if let Some(peer) = peers.get_mut(self.to).filter(|_| self.is_charged) {
            peer.charge(retention, len);
        }
    }
}

/// Whether a flooded frame goes to a peer: never back, not past its TTL, and within the fanout. All
/// pieces of a message draw the same lot, so they go the same way.
#[inline]
pub fn floods_to(cx: &Context, shared: &Shared, tag: &Tag, to: PeerIndex, held: &Held<'_>) -> bool {
    let is_member = |peer| shared.peers.is_member(peer);
    let message = mix(u64::from(cx.id.prefix()) ^ tag.id ^ mix(held.frame.header.number));
    let lot = |peer: PeerIndex| mix(message ^ u64::from(peer.0));
    let is_drawn = |fanout| {
        let rivals =
            shared.peers.indices().filter(|other| *other != held.arrival.from && is_member(*other));
        !is_member(to) || rivals.filter(|other| lot(*other) < lot(to)).count() < fanout
    };
    held.arrival.from != to && held.arrival.ttl > 0 && cx.config.fanout.is_none_or(is_drawn)
}

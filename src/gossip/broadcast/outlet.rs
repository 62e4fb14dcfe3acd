//! Filling a link's packets from retention: resends first, then live frames, then each stream that
//! is behind in turn, so that a large message holds up no other stream.

use std::ops::Range;
use std::time::Duration;

use super::announce::tell_left_out;
use super::frame::{Frame, Preamble, subjects_extension};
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
use crate::gossip::message::leading_subject;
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
fn push(cx: &mut Context, packet: &mut Writer<'_>, tag: &Tag, frame: &Frame<'_>, arrival: Arrival) {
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
            _ if cursor >= end => cursor,
            Some(held) => {
                let intake = peers.get(to).map_or(0, |peer| peer.intake);
                let is_line_full =
                    || self.uplink.note_lag(scope.cx, intake, held.frame.bytes.len(), held.arrival);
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
        (child.cursor, child.is_ready) = (next, next < end);
        if next < end {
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
    tell_left_out(scope, stream, to);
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
struct Sending<'a, 'b, 'c> {
    scope: &'a mut Scope<'b>,
    stream: &'a mut Stream,
    to: PeerIndex,
    packet: &'a mut Writer<'c>,
    selector: &'a mut Selector,
    is_cursor: bool,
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
    fn charge(&mut self, len: usize) {
        let Shared { peers, retention, .. } = &mut *self.scope.shared;
        if let Some(peer) = peers.get_mut(self.to).filter(|_| self.is_charged) {
            peer.charge(retention, len);
        }
    }

    /// Merges frames into one that holds what the peer's cluster imports. Frames with nothing for it
    /// wait to ride along with the next that has, or with the next announcement.
    fn send_filtered(mut self, seqs: Range<u64>) -> u64 {
        let child = self.stream.children.get_mut(self.to).filter(|_| self.is_cursor);
        let waiting = child.map_or(0, |child| std::mem::take(&mut child.left_out).into());
        let Scope { cx, shared, tag } = &mut *self.scope;
        let (log, selector, now) = (&self.stream.log, &mut *self.selector, cx.now);
        let filter = shared.peers.get(self.to).and_then(|peer| peer.filter(tag.home));
        let holder = shared.peers.get(self.to).and_then(|peer| peer.holder());
        let takes = |subject: &[u8]| filter.is_none_or(|filter| filter.takes(subject));
        let held_at = |seq| shared.retention.unexpired(now, log.get(seq)?);
        let is_wanted_piece = |held: &Held<'_>| {
            let first =
                held.frame.header.piece.map(|piece| log.held(piece.first, &shared.retention));
            first.is_some_and(|first| {
                let first = first.filter(|it| it.frame.header.piece.is_some());
                first.and_then(|it| leading_subject(it.frame.body)).map_or(holder.is_none(), takes)
            })
        };

        let mut last = (waiting > 0)
            .then(|| held_at(seqs.start - waiting).zip(held_at(seqs.start - 1)))
            .flatten()
            .and_then(|(first, last)| {
                selector.start(&first.frame);
                selector.absorb(&last.frame, |_, _| false).then_some(last.arrival)
            });
        let (mut seq, mut counted) = (seqs.start, 0);
        while let Some(held) = held_at(seq).filter(|_| seq < seqs.end) {
            let is_barred = tag.is_flood && !floods_to(cx, shared, tag, self.to, &held);
            // Nothing says whether the holder of a grant may read a piece whose first is not here.
            let unknown = held.frame.header.piece.filter(|piece| {
                holder.is_some() && log.held(piece.first, &shared.retention).is_none()
            });
            if is_barred || (last.is_some() && (unknown.is_some() || is_wanted_piece(&held))) {
                break;
            }
            if let Some(piece) = unknown {
                if tag.is_flood || piece.first < self.stream.repair.frontier() {
                    selector.start_blank(&held.frame);
                    let blank = selector.finish().into_iter();
                    blank.for_each(|frame| push(cx, self.packet, tag, &frame, held.arrival));
                }
                return seq + 1;
            }
            if is_wanted_piece(&held) {
                cx.counters.broadcast.forwarded_messages += u64::from(held.frame.header.count);
                push(cx, self.packet, tag, &held.frame, held.arrival);
                let len = held.frame.bytes.len();
                self.charge(len);
                return seq + 1;
            }
            if last.is_none() {
                selector.start(&held.frame);
            }
            let mut verdict = None;
            let is_absorbed = selector.absorb(&held.frame, |_, message| {
                // Most messages repeat the subject before them.
                verdict = verdict.filter(|(subject, _)| *subject == message.subject);
                verdict.get_or_insert_with(|| (message.subject, takes(message.subject))).1
            });
            if !is_absorbed {
                break;
            }
            counted += u64::from(held.frame.header.count);
            (seq, last) = (held.frame.header.end().seq, Some(held.arrival));
            if tag.is_flood && selector.kept() > 0 {
                break;
            }
        }
        if let Some(border) = holder.filter(|_| selector.is_announcement()) {
            let clipped = border.clip(&self.stream.coverage.subjects());
            selector.set_extensions(&subjects_extension(clipped.as_bytes()));
        }
        let kept = selector.kept();
        let Some(arrival) = last else { return seqs.start + 1 };
        cx.counters.broadcast.filtered_messages += counted.saturating_sub(kept);
        if self.is_cursor && selector.is_empty() && seq >= seqs.end {
            let span = selector.span();
            self.stream
                .children
                .get_mut(self.to)
                .into_iter()
                .for_each(|child| child.left_out = span);
            shared.announcer.note(cx, self.stream);
        } else if let Some(frame) = selector.finish() {
            cx.counters.broadcast.forwarded_messages += kept;
            push(cx, self.packet, tag, &frame, arrival);
            let len = frame.bytes.len();
            self.charge(len);
        }
        seq
    }
}

/// Whether a flooded frame goes to a peer: never back, not past its TTL, and within the fanout. All
/// pieces of a message draw the same lot, so they go the same way.
#[inline]
fn floods_to(cx: &Context, shared: &Shared, tag: &Tag, to: PeerIndex, held: &Held<'_>) -> bool {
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

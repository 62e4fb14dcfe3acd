//! Filling a link's packets from retention: resends first, then the turn's fresh frames, then each
//! ready stream in turn, so that a large message holds up no other stream.

use std::ops::Range;

use super::frame::{Frame, HEAD_LEN, Head};
use super::peers::PeerIndex;
use super::retention::{HALF_WORN, Held, Position};
use super::signal::Signal;
use super::stream::{LOOK_AHEAD, Slot};
use super::tree::mix;
use super::{Broadcast, throttle};
use crate::gossip::context::Context;
use crate::gossip::link::frame::{Ticket, Writer};
use crate::gossip::link::{LinkId, Source};
use crate::gossip::message::leading_subject;

/// Broadcast, as one link draws on it.
pub struct Outlet<'a> {
    broadcast: &'a mut Broadcast,
    index: PeerIndex,
}

impl Source for Outlet<'_> {
    #[inline]
    fn has_frames(&self) -> bool {
        self.broadcast.peers.get(self.index).is_some_and(|peer| peer.queue_len() > 0)
    }

    #[inline]
    fn fill(&mut self, cx: &mut Context, packet: &mut Writer<'_>) {
        while packet.has_room()
            && let Some(peer) = self.broadcast.peers.get_mut(self.index)
        {
            if let Some((slot, seqs)) = peer.resends.pop_front() {
                self.broadcast.resend(cx, self.index, slot, seqs, packet);
            } else if let Some((ticket, position)) = peer.fresh.pop_front() {
                self.broadcast.send_fresh(cx, self.index, ticket, position, packet);
            } else if let Some(slot) = peer.ready.pop_front() {
                if let Some(&far) = peer.ready.get(LOOK_AHEAD) {
                    let near = peer.ready[LOOK_AHEAD / 2];
                    self.broadcast.look_ahead(self.index, far, near);
                }
                self.broadcast.send_next(cx, self.index, slot, packet);
            } else {
                return;
            }
        }
    }
}

#[inline]
fn push(cx: &mut Context, packet: &mut Writer<'_>, slot: Slot, frame: Frame<'_>, age: u32) {
    cx.counters.broadcast.forwarded_messages += u64::from(frame.head.count.get());
    packet
        .push::<HEAD_LEN>(frame.ticket(slot), frame.bytes, |copy| Head::of(copy).age = age.into());
}

impl Broadcast {
    #[inline]
    pub fn outlet(&mut self, link: LinkId) -> Outlet<'_> {
        Outlet { index: self.peers.of_link(link), broadcast: self }
    }

    #[inline]
    fn send_fresh(
        &mut self,
        cx: &mut Context,
        index: PeerIndex,
        ticket: Ticket,
        position: Position,
        packet: &mut Writer<'_>,
    ) {
        match self.retention.get(position).map(|held| (held.frame, held.age(cx.now))) {
            Some((frame, age)) if age <= self.max_age => {
                push(cx, packet, ticket.stream, frame, age)
            }
            _ => self.resend(cx, index, ticket.stream, ticket.seqs(), packet),
        }
    }

    /// Fetches a stream far down the line, and the next frame of one that was fetched before.
    #[inline]
    fn look_ahead(&self, index: PeerIndex, far: Slot, near: Slot) {
        self.streams.look_ahead(Some(far));
        let stream = &self.streams[near];
        if let Some(position) =
            stream.edges.get(index.index()).and_then(|edge| stream.window.get(edge.cursor))
        {
            self.retention.look_ahead(position);
        }
    }

    /// Sends the frame at a stream's cursor, and puts the stream back in line if there are more.
    #[inline]
    fn send_next(
        &mut self,
        cx: &mut Context,
        index: PeerIndex,
        slot: Slot,
        packet: &mut Writer<'_>,
    ) {
        let Some(stream) = self.streams.get_mut(slot) else { return };
        let Some(edge) = stream.edges.get_mut(index.index()) else { return };
        let (cursor, end) = (edge.cursor, stream.window.end());
        if !edge.is_eager || cursor >= end {
            return edge.is_ready = false;
        }
        let held = stream.window.get(cursor).and_then(|position| self.retention.get(position));
        let next = match held.map(|held| (held, held.age(cx.now))) {
            Some((held, age)) if age <= self.max_age => {
                let is_line_full = self.uplink.is_to_blame(held.frame, age);
                let hint = edge.lag.observe(cx, &self.retention, &held, is_line_full);
                if edge.lag.is_lagging() && self.peers.is_member(index) {
                    self.uplink.lagging_bytes += held.frame.bytes.len();
                    if let Some(hint) = hint {
                        throttle::pass(cx, stream, &mut self.peers, &mut self.throttle, hint);
                    }
                }
                let is_plain = !stream.is_flood
                    && self.peers.get(index).is_some_and(|peer| peer.filter(stream.home).is_none());
                if is_plain {
                    push(cx, packet, slot, held.frame, age);
                    held.frame.head.seqs().end
                } else {
                    self.send_selected(cx, index, slot, cursor..end, true, packet)
                }
            }
            // Whatever fills a hole later is sent as a resend.
            None if stream.window.is_hole(cursor) => {
                let next = stream.window.hole_end(cursor);
                self.tell_untold(cx, index, slot);
                next
            }
            _ => self.leave_behind(cx, index, slot, cursor),
        };
        let edge = self.streams[slot].edge(index);
        (edge.cursor, edge.is_ready) = (next, next < end);
        if next < end
            && let Some(peer) = self.peers.get_mut(index)
        {
            peer.ready.push_back(slot);
        }
    }

    /// Moves a cursor whose frame has left retention. A tree's goes well clear of the edge, or the
    /// peer would ride it for ever and never get a large message whole.
    #[cold]
    fn leave_behind(&mut self, cx: &mut Context, index: PeerIndex, slot: Slot, cursor: u64) -> u64 {
        let retained = self.decline_gone(cx, slot, index, cursor..u64::MAX);
        let stream = &mut self.streams[slot];
        stream.edge(index).untold = 0;
        if stream.is_flood {
            cx.counters.broadcast_drops.shed += retained.start - cursor;
            return retained.start.max(cursor + 1);
        }
        cx.counters.broadcast.left_behind += 1;
        let upto = self.first_unworn(cx, slot, retained.clone()).max(cursor + 1);
        if upto > retained.start {
            let stream = &self.streams[slot];
            self.peers.signal(cx, index, stream.id, Signal::Decline { upto, head: stream.head });
        }
        upto
    }

    /// Bisects `seqs` for the end of the frames that are more than half way out of retention.
    fn first_unworn(&self, cx: &Context, slot: Slot, mut seqs: Range<u64>) -> u64 {
        while !seqs.is_empty() {
            let middle = seqs.start.midpoint(seqs.end);
            let position = self.streams[slot].window.get(middle);
            let is_worn = position.and_then(|it| self.retention.get(it)).is_some_and(|held| {
                held.age(cx.now) > self.max_age / 2
                    || self.retention.wear(held.position) > HALF_WORN
            });
            seqs = if is_worn { middle + 1..seqs.end } else { seqs.start..middle };
        }
        seqs.start
    }

    /// Sends the first frame of a range again, and puts the rest back.
    fn resend(
        &mut self,
        cx: &mut Context,
        index: PeerIndex,
        slot: Slot,
        seqs: Range<u64>,
        packet: &mut Writer<'_>,
    ) {
        let Some(stream) = self.streams.get(slot).filter(|stream| seqs.start < stream.window.end())
        else {
            return;
        };
        let next = if stream.window.is_hole(seqs.start) {
            stream.window.hole_end(seqs.start)
        } else if self.sendable(cx, slot, seqs.start).is_some() {
            cx.counters.broadcast.repaired_frames += 1;
            self.send_selected(cx, index, slot, seqs.clone(), false, packet)
        } else {
            self.decline_gone(cx, slot, index, seqs.clone()).start.max(seqs.start + 1)
        };
        if next < seqs.end
            && let Some(peer) = self.peers.get_mut(index)
        {
            peer.resends.push_front((slot, next..seqs.end));
        }
    }

    fn sendable(&self, cx: &Context, slot: Slot, seq: u64) -> Option<Held<'_>> {
        self.retention
            .get(self.streams[slot].window.get(seq)?)
            .filter(|held| held.age(cx.now) <= self.max_age)
    }

    /// Whether a flooded frame goes to this peer: never back, not past its TTL, and within the fanout.
    /// The choice hangs on the message's number, so all its pieces go the same way.
    #[inline]
    fn floods_to(&self, cx: &Context, index: PeerIndex, held: &Held<'_>) -> bool {
        let head = held.frame.head;
        let is_member = |index| self.peers.is_member(index);
        let lot = |index: PeerIndex| {
            mix(mix(self.salt ^ head.stream.get() ^ head.number.get()) ^ u64::from(index.0))
        };
        let is_drawn = |fanout| {
            let rivals =
                self.peers.indices().filter(|other| other.0 != held.from && is_member(*other));
            !is_member(index) || rivals.filter(|other| lot(*other) < lot(index)).count() < fanout
        };
        held.from != index.0 && head.ttl > 0 && cx.config.fanout.is_none_or(is_drawn)
    }

    /// Sends from the start of `seqs`, which must be sendable, as far as this peer is to have it.
    /// Returns where to go on. `is_live` says that this is the cursor's work, not a resend.
    #[inline]
    fn send_selected(
        &mut self,
        cx: &mut Context,
        index: PeerIndex,
        slot: Slot,
        seqs: Range<u64>,
        is_live: bool,
        packet: &mut Writer<'_>,
    ) -> u64 {
        let Some(held) = self.sendable(cx, slot, seqs.start) else { return seqs.start + 1 };
        let next = held.frame.head.seqs().end;
        if held.frame.head.is_flood() && !self.floods_to(cx, index, &held) {
            if is_live {
                self.streams[slot].edge(index).untold = 0;
            }
        } else if self
            .peers
            .get(index)
            .is_some_and(|peer| peer.filter(held.frame.head.home.get()).is_some())
        {
            return self.send_filtered(cx, index, slot, seqs, is_live, packet);
        } else {
            push(cx, packet, slot, held.frame, held.age(cx.now));
        }
        next
    }

    /// Merges frames into one that holds what the peer's cluster imports. Frames with nothing for it
    /// wait to ride along with the next that has, or with the next announcement.
    fn send_filtered(
        &mut self,
        cx: &mut Context,
        index: PeerIndex,
        slot: Slot,
        seqs: Range<u64>,
        is_live: bool,
        packet: &mut Writer<'_>,
    ) -> u64 {
        let mut sieve = std::mem::take(&mut self.sieve);
        let untold = if is_live {
            u64::from(std::mem::take(&mut self.streams[slot].edge(index).untold))
        } else {
            0
        };
        let (stream, filter) = (
            &self.streams[slot],
            self.peers.get(index).and_then(|peer| peer.filter(self.streams[slot].home)),
        );
        let takes = |subject: &[u8]| filter.is_none_or(|filter| filter.takes(subject));
        let frame_at = |seq| self.sendable(cx, slot, seq);

        let waiting = (untold > 0)
            .then(|| frame_at(seqs.start - untold).zip(frame_at(seqs.start - 1)))
            .flatten();
        let (mut seq, mut age, mut whole_piece) = (seqs.start, 0, None);
        let mut is_started = waiting.is_some_and(|(first, last)| {
            sieve.start(first.frame);
            sieve.absorb(last.frame, |_, _| false)
        });
        let mut left_out = 0;
        // Most messages repeat the subject before them, and then it is the very same bytes.
        let mut last: (*const [u8], bool) = (&[], false);
        let mut is_wanted = |subject: &[u8]| {
            if !std::ptr::eq(last.0, subject) {
                last = (subject, takes(subject));
            }
            last.1
        };
        while let Some(held) = frame_at(seq).filter(|_| seq < seqs.end) {
            let is_wanted_piece = held.frame.piece().is_some_and(|(whole, _)| {
                let first = frame_at(whole.start).and_then(|first| first.frame.piece());
                first.and_then(|(_, part)| leading_subject(part)).is_none_or(takes)
            });
            if is_wanted_piece {
                whole_piece = Some(held).filter(|_| !is_started);
                break;
            }
            if stream.is_flood && !self.floods_to(cx, index, &held) {
                break;
            }
            if !std::mem::replace(&mut is_started, true) {
                sieve.start(held.frame);
            }
            let kept_before = sieve.kept;
            if !sieve.absorb(held.frame, |_, message| is_wanted(message.subject)) {
                break;
            }
            left_out += u64::from(held.frame.head.count.get()) - (sieve.kept - kept_before);
            (seq, age) = (held.frame.head.seqs().end, held.age(cx.now));
            if stream.is_flood && sieve.kept > 0 {
                break;
            }
        }

        if let Some(held) = whole_piece {
            push(cx, packet, slot, held.frame, held.age(cx.now));
            seq += 1;
        } else if is_live && sieve.kept == 0 && seq >= seqs.end {
            let edge = self.streams[slot].edge(index);
            edge.untold = sieve.span();
            if !std::mem::replace(&mut edge.is_announcing, true)
                && let Some(peer) = self.peers.get_mut(index)
            {
                peer.announcements.push_back(slot);
                self.announce_at = self.announce_at.min(cx.now + cx.config.announce_interval);
            }
        } else {
            let (kept, frame) = (sieve.kept, sieve.finish());
            push(cx, packet, slot, frame, age);
            cx.counters.broadcast.forwarded_messages -= u64::from(frame.head.count.get()) - kept;
        }
        cx.counters.broadcast.filtered_messages += left_out;
        self.sieve = sieve;
        seq
    }

    /// Has a filtering peer told of the frames before its cursor that held nothing for it.
    pub(super) fn tell_untold(&mut self, cx: &mut Context, index: PeerIndex, slot: Slot) {
        let edge = self.streams[slot].edge(index);
        let untold = u64::from(std::mem::take(&mut edge.untold));
        if untold > 0
            && let Some(peer) = self.peers.wake(index)
        {
            peer.resend(cx, slot, edge.cursor - untold..edge.cursor);
        }
    }
}

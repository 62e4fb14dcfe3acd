//! Taking frames in: whose stream is each, is it new, and must it pass the hook first.

use std::time::Duration;

use super::aliases::Aliases;
use super::customs::{Customs, check_frame};
use super::frame::{Envelope, FloodHeader, Frame, Mark, aliases};
use super::hook::{Batch, Provenance, Screening};
use super::peers::{Extent, PeerIndex};
use super::retention::Arrival;
use super::scope::{Shared, Tag};
use super::selector::Selector;
use super::stream::{Life, Stream, Verdict};
use super::streams::{Slot, Streams};
use crate::gossip::border::Border;
use crate::gossip::context::Context;
use crate::gossip::link::{self, LinkId, Sender};
use crate::gossip::{Denial, Role};

/// Broadcast, as the links feed it.
pub struct Inlet<'a> {
    pub shared: &'a mut Shared,
    pub streams: &'a mut Streams,
    pub screening: Option<&'a mut Screening>,
    pub customs: &'a mut Customs,
    pub selector: &'a mut Selector,
}

impl link::Inlet for Inlet<'_> {
    #[inline]
    fn take(&mut self, cx: &mut Context, sender: Sender, bytes: &[u8]) {
        let from = self.shared.peers.of_link(sender.link);
        let messages = match Envelope::parse(bytes) {
            Some(Envelope::Bundle { age, frames }) => {
                self.take_bundle(cx, sender.link, Arrival { at: cx.now, age, from, ttl: 0 }, frames)
            }
            Some(Envelope::Flood { header, home, age, frame }) => {
                let arrival = Arrival { at: cx.now, age, from, ttl: header.ttl.saturating_sub(1) };
                self.take_flood(cx, sender.link, (header, home), arrival, &frame);
                frame.header.count.into()
            }
            Some(Envelope::Unknown) => return cx.counters.link_drops.unknown_frame += 1,
            None => return cx.counters.broadcast_drops.malformed += 1,
        };
        cx.counters.broadcast.received_messages += messages;
        if sender.role == Role::Gateway {
            cx.counters.broadcast.imported_messages += messages;
        }
    }
}

impl Inlet<'_> {
    /// Returns how many messages the frames hold.
    #[inline]
    fn take_bundle(
        &mut self,
        cx: &mut Context,
        link: LinkId,
        arrival: Arrival,
        mut frames: &[u8],
    ) -> u64 {
        let Some(peer) = self.shared.peers.get_mut(arrival.from) else {
            cx.counters.broadcast_drops.unknown_stream += 1;
            return 0;
        };
        peer.is_late |=
            u128::from(2 * arrival.age.min(u32::MAX / 2)) >= cx.config.slowdown_lag.as_millis();
        let border = peer.border.as_ref().filter(|border| border.is_guarded()).cloned();
        // The table leaves the peer for a moment, so that a look-up need not find the peer first.
        let slots = std::mem::take(&mut peer.aliases);
        if self.streams.outgrows_cache() {
            // Each frame's stream is then a cache miss. Started together, they cost about as much as one.
            aliases(frames).for_each(|alias| self.streams.prefetch(slots.get(alias)));
        }
        let mut messages = 0;
        while !frames.is_empty() {
            if self.screening.is_none() && border.is_none() {
                messages += self.take_expected(cx, &slots, arrival, &mut frames);
            }
            let Some(frame) = Frame::parse(frames) else {
                cx.counters.broadcast_drops.malformed += u64::from(!frames.is_empty());
                break;
            };
            frames = &frames[frame.bytes.len()..];
            messages += u64::from(frame.header.count);
            let is_member = self.shared.peers.is_member(arrival.from);
            match slots.get(frame.header.alias).and_then(|slot| self.streams.get(slot)) {
                Some(stream) if is_member || stream.tree.edge(arrival.from).is_asked => {
                    self.check(cx, border.as_deref(), (link, stream.tag.slot), arrival, frame)
                }
                Some(_) => cx.counters.link_drops.forbidden += 1,
                None => cx.counters.broadcast_drops.unknown_stream += 1,
            }
        }
        if let Some(peer) = self.shared.peers.get_mut(arrival.from) {
            peer.aliases = slots;
        }
        messages
    }

    /// Takes frames for as long as each is simply the next of its stream, and returns how many
    /// messages they hold. They are copied into retention together.
    #[inline(never)]
    fn take_expected(
        &mut self,
        cx: &Context,
        slots: &Aliases,
        arrival: Arrival,
        frames: &mut &[u8],
    ) -> u64 {
        let (shared, mut rest, mut messages) = (&mut *self.shared, *frames, 0);
        // The frames since the last one that went to other peers: where they begin and end, and their messages.
        let (mut group, mut start, mut end, mut count) = (0, 0, 0, 0);
        let send = |shared: &mut Shared, to, offset, end: u64, messages| {
            shared.peers.send_live(
                to,
                Extent { offset, arrival, messages, len: (end - offset) as u16, is_flood: false },
            )
        };
        while let Some(frame) = Frame::parse(rest)
            && let Some(stream) =
                slots.get(frame.header.alias).and_then(|slot| self.streams.get_mut(slot))
            && stream.expects(arrival.from, &frame)
        {
            if rest.len() == frames.len() {
                shared.retention.prepare(arrival, rest.len());
                start = shared.retention.push(rest, 1);
                end = start;
            }
            stream.relabel(&mut shared.retention, end, &frame.header);
            stream.tree.measure(frame.header.hops.saturating_add(1), arrival.age);
            let live = stream.append(cx, shared, &frame.header, end, &arrival);
            shared.deliveries.push_tree(stream);
            if live != group {
                send(shared, group, start, end, count);
                (group, start, count, messages) = (live, end, 0, messages + count);
            }
            (end, count) = (end + frame.bytes.len() as u64, count + u32::from(frame.header.count));
            rest = &rest[frame.bytes.len()..];
        }
        if rest.len() < frames.len() {
            send(shared, group, start, end, count);
            shared.retention.unpush(end);
        }
        *frames = rest;
        (messages + count).into()
    }

    #[inline]
    fn take_flood(
        &mut self,
        cx: &mut Context,
        link: LinkId,
        (header, home): (&FloodHeader, u32),
        arrival: Arrival,
        frame: &Frame<'_>,
    ) {
        // A stream is remembered for longer than this, so a late copy is never taken for a new one.
        if u128::from(arrival.age) > cx.config.retention_time.as_millis() {
            return cx.counters.broadcast_drops.too_old += 1;
        }
        let border = self.shared.peers.get(arrival.from).and_then(|peer| peer.border.clone());
        let mut id = header.stream.get();
        if let Some(border) = border.as_deref()
            && let Some(grant) = &border.grant
        {
            if home != border.home {
                return cx.deny(grant, Denial::Identity, &[]);
            }
            // Nothing is ever said of a flood or sent back, so it can have another id from here on.
            id = super::stream_id(home, id);
            if self.streams.find(id).is_none()
                && !self.customs.admit_stream(cx, self.streams, border, (id, header.origin))
            {
                return;
            }
        }
        let drops = &mut cx.counters.broadcast_drops;
        let slot = match self.streams.find(id).map(|slot| &self.streams[slot].tag) {
            Some(tag) if tag.is_flood && tag.origin == header.origin => tag.slot,
            Some(_) => return drops.malformed += 1,
            None if !self.streams.has_room(cx.config.max_streams) => return drops.table_full += 1,
            None => {
                let tag = Tag { id, origin: header.origin, home, is_flood: true, ..Tag::default() };
                let start = Mark { seq: frame.header.seq, number: frame.header.number };
                let life = Life::new(cx, Duration::ZERO, None);
                let stream = self.streams.insert(tag, |tag| Stream::new(tag, start, life));
                let scope = &mut stream.scope(cx, self.shared);
                scope.shared.peers.indices().for_each(|peer| stream.flood_to(scope, peer));
                stream.tag.slot
            }
        };
        self.check(
            cx,
            border.as_deref().filter(|it| it.is_guarded()),
            (link, slot),
            arrival,
            *frame,
        );
    }

    /// Admits as much of a frame as may cross `border`.
    #[inline]
    fn check(
        &mut self,
        cx: &mut Context,
        border: Option<&Border>,
        (link, slot): (LinkId, Slot),
        arrival: Arrival,
        frame: Frame<'_>,
    ) {
        let stream = &self.streams[slot];
        // A cluster's own streams must be whole, and a frame that is not new goes no further.
        let Some(border) = border.filter(|_| {
            stream.tag.home != self.shared.home
                && stream.judge(cx.now, &self.shared.retention, &frame.header) == Verdict::New
        }) else {
            return self.admit(cx, link, slot, arrival, &frame);
        };
        let mut selector = std::mem::take(self.selector);
        match check_frame(cx, border, frame, &mut selector) {
            Some(frame) => self.admit(cx, link, slot, arrival, &frame),
            None => self.await_dropped(cx, slot, arrival, &frame),
        }
        *self.selector = selector;
    }

    /// Passes a frame to the hook or to its stream, if it is new.
    #[inline]
    fn admit(
        &mut self,
        cx: &mut Context,
        link: LinkId,
        slot: Slot,
        arrival: Arrival,
        frame: &Frame<'_>,
    ) {
        let (stream, drops) = (&mut self.streams[slot], &mut cx.counters.broadcast_drops);
        // The hook sees a message whole or not at all. One whose start is gone cannot be delivered.
        let is_cut = frame.header.piece.is_some_and(|piece| {
            (piece.first + 1..=frame.header.seq).contains(&stream.repair.frontier())
                && stream.log.get(piece.first).is_none()
        });
        match (
            stream.judge(cx.now, &self.shared.retention, &frame.header),
            self.screening.as_mut().filter(|_| !is_cut),
        ) {
            (Verdict::Duplicate, _) => return drops.duplicate += 1,
            (Verdict::TooOld, _) => return drops.too_old += 1,
            (Verdict::NoRoom, _) => drops.over_budget += 1,
            (Verdict::New, None) => {
                drops.ttl += u64::from(stream.tag.is_flood && arrival.ttl == 0);
                return stream.insert(&mut stream.scope(cx, self.shared), frame, arrival);
            }
            (Verdict::New, Some(screening)) => {
                let provenance =
                    Provenance { stream: stream.tag.id, origin: stream.tag.origin, link, arrival };
                let is_taken = screening.push(provenance, frame);
                self.shared.is_held_up = screening.is_held_up();
                if is_taken {
                    return;
                }
                drops.hook_backlog += 1;
            }
        }
        self.await_dropped(cx, slot, arrival, frame);
    }

    /// A frame that had to be dropped counts as announced, so it is asked for even if it was the last.
    fn await_dropped(&mut self, cx: &mut Context, slot: Slot, arrival: Arrival, frame: &Frame<'_>) {
        let stream = &mut self.streams[slot];
        if !stream.tag.is_flood && arrival.from != PeerIndex::NONE {
            let scope = &mut stream.scope(cx, self.shared);
            stream.tree.expect(scope, stream.log.end(), arrival.from, frame.header.end().seq);
            stream.settle(scope);
        }
    }

    /// Takes back what the hook has checked.
    pub fn take_screened(mut self, cx: &mut Context, batch: &Batch) {
        if let Some(screening) = self.screening.take() {
            screening.take_back(batch);
            self.shared.is_held_up = screening.is_held_up();
        }
        cx.counters.broadcast_drops.refused += batch.refused;
        for (Provenance { stream, link, arrival, .. }, frame) in batch.frames() {
            let arrival = Arrival {
                at: cx.now,
                age: arrival.age_at(cx.now),
                from: self.shared.peers.of_link(link),
                ..arrival
            };
            if let Some(slot) = self.streams.find(stream) {
                self.admit(cx, link, slot, arrival, &frame);
            }
        }
    }
}

//! Taking a frame in: is it new, where is it kept, and who must hear of it.

use super::Broadcast;
use super::frame::Frame;
use super::peers::PeerIndex;
use super::signal::{Mark, Signal};
use super::stream::{Slot, Stream};
use super::window::Verdict;
use crate::gossip::Role;
use crate::gossip::context::Context;
use crate::gossip::link::frame::{frames, protocol};
use crate::gossip::link::{Inlet, Sender};

impl Inlet for Broadcast {
    /// With thousands of publishers, each frame's stream is a cache miss. Started together, the
    /// misses of a packet cost about as much as one.
    #[inline]
    fn preview(&self, packet: &[u8]) {
        if self.streams.outgrows_cache() {
            let gossip = frames(packet).filter(|frame| frame.protocol == protocol::GOSSIP);
            let ids =
                gossip.filter_map(|frame| Some(u64::from_le_bytes(*frame.body.first_chunk()?)));
            ids.for_each(|id| self.streams.look_ahead(self.streams.find(id)));
        }
    }

    #[inline]
    fn take(&mut self, cx: &mut Context, sender: Sender, bytes: &[u8]) {
        let Some(frame) = Frame::parse(bytes) else {
            return cx.counters.broadcast_drops.malformed += 1;
        };
        let count = u64::from(frame.head.count.get());
        cx.counters.broadcast.received_messages += count;
        if sender.role == Role::Gateway {
            cx.counters.broadcast.imported_messages += count;
        }
        if let Some(slot) = self.admit(cx, sender, frame) {
            match &mut self.screening {
                None => self.accept(cx, slot, sender, frame),
                Some(screening) => {
                    if !screening.push(sender, frame) {
                        cx.counters.broadcast_drops.hook_backlog += 1;
                        self.note_dropped(cx, sender, frame);
                    }
                }
            }
        }
    }
}

impl Broadcast {
    /// Finds the stream of a frame, if the frame is new.
    #[inline]
    pub(super) fn admit(
        &mut self,
        cx: &mut Context,
        sender: Sender,
        frame: Frame<'_>,
    ) -> Option<Slot> {
        let head = frame.head;
        if head.age.get() > self.max_age {
            cx.counters.broadcast_drops.too_old += 1;
            self.note_dropped(cx, sender, frame);
            return None;
        }
        let Some(slot) = self.streams.find(head.stream.get()) else {
            return self.meet(cx, sender, frame);
        };
        let (stream, drops) = (&self.streams[slot], &mut cx.counters.broadcast_drops);
        let mut seqs = head.seqs();
        if stream.is_flood {
            // Merged floods hold messages only in their last place, so that alone tells a repeat.
            seqs.start = seqs.end - 1;
        }
        match stream.window.judge(seqs) {
            _ if stream.is_flood != head.is_flood() || stream.origin != head.origin => {
                drops.malformed += 1
            }
            Verdict::New if !stream.is_own => return Some(slot),
            Verdict::New | Verdict::Duplicate => drops.duplicate += 1,
            Verdict::TooOld => drops.too_old += 1,
        }
        None
    }

    /// Treats a frame that had to be dropped as announced, so that it is asked for again or becomes
    /// a gap even if it was the stream's last.
    #[cold]
    fn note_dropped(&mut self, cx: &Context, sender: Sender, frame: Frame<'_>) {
        let (from, end) = (self.peers.of_link(sender.link), frame.head.seqs().end);
        let Some(slot) = self.streams.find(frame.head.stream.get()) else { return };
        let stream = &mut self.streams[slot];
        if !stream.is_flood
            && !stream.is_own
            && from != PeerIndex::NONE
            && end > stream.window.end()
        {
            let edge = stream.edge(from);
            edge.their_end = edge.their_end.max(end);
            if stream.awaited.is_none() {
                self.await_head(cx, slot, from, end);
            }
        }
    }

    /// Whether this cluster has only the part of a stream that its filter lets in.
    #[inline]
    pub(super) fn is_partial(&self, slot: Slot) -> bool {
        self.is_filtering && self.streams[slot].home != self.home
    }

    /// Takes up the flood that a frame belongs to, or asks to be introduced to its tree.
    #[cold]
    fn meet(&mut self, cx: &mut Context, sender: Sender, frame: Frame<'_>) -> Option<Slot> {
        let head = frame.head;
        if head.is_flood() {
            let start = Mark { seq: head.seq.get(), number: head.number.get() };
            return self.add_stream(
                cx,
                Stream::new(cx.now, head.stream.get(), head.origin, head.home.get(), start, true),
            );
        }
        cx.counters.broadcast_drops.unknown_stream += 1;
        self.ask(cx, self.peers.of_link(sender.link), head.stream.get());
        None
    }

    pub(super) fn ask(&mut self, cx: &mut Context, peer: PeerIndex, stream: u64) {
        if self.streams.len() < cx.config.max_streams {
            self.peers.signal(cx, peer, stream, Signal::Ask);
        }
    }

    pub(super) fn add_stream(&mut self, cx: &mut Context, mut stream: Stream) -> Option<Slot> {
        if self.streams.len() >= cx.config.max_streams && !stream.is_own {
            cx.counters.broadcast_drops.table_full += 1;
            return None;
        }
        stream.forget_at = stream.forget_at.min(cx.now + self.memory);
        Some(self.streams.insert(stream))
    }

    /// Retains a new frame from a peer, and queues it for forwarding and delivery.
    #[inline]
    pub(super) fn accept(
        &mut self,
        cx: &mut Context,
        slot: Slot,
        sender: Sender,
        frame: Frame<'_>,
    ) {
        let from = self.peers.of_link(sender.link);
        let (position, copy) = self.retention.append(cx.now, from.0, frame);
        (copy.ttl, copy.hops) = (copy.ttl.saturating_sub(1), copy.hops.saturating_add(1));
        let (hops, is_spent) = (copy.hops, copy.ttl == 0);
        let stream = &mut self.streams[slot];
        if stream.is_flood {
            stream.parent = Some(from);
            cx.counters.broadcast_drops.ttl += u64::from(is_spent);
        } else if stream.parent == Some(from) && frame.head.seq.get() >= stream.window.end() {
            stream.way.hops = hops;
            stream.way.set_delay(frame.head.age.get());
        }
        self.store(cx, slot, from, frame, position);
        self.queue_delivery(cx, slot, frame);
    }

    /// Enters a retained frame in its stream's window, and tells each peer's queues.
    #[inline]
    pub(super) fn store(
        &mut self,
        cx: &mut Context,
        slot: Slot,
        from: PeerIndex,
        frame: Frame<'_>,
        position: u64,
    ) {
        let is_partial = self.is_partial(slot);
        let (stream, seqs) = (&mut self.streams[slot], frame.head.seqs());
        let is_late = seqs.end <= stream.window.end();
        let is_kept = stream.window.insert(
            seqs.clone(),
            position,
            stream.next.seq,
            &self.retention,
            &mut self.holes,
        );
        let seq = frame
            .piece()
            .map(|(whole, _)| whole)
            .filter(|whole| whole.end > seqs.end)
            .map_or(seqs.end, |whole| whole.start);
        stream.head = stream.head.max(Mark { seq, number: frame.head.next_number() });
        stream.forget_at = cx.now + self.memory;
        self.unannounced += frame.bytes.len();

        let (is_flood, parent, home) = (stream.is_flood, stream.parent, stream.home);
        // Pieces take turns with other streams, and a publisher is paced by its cursors. A flood
        // that may not go everywhere is judged as it is sent.
        let is_plain = !stream.is_own
            && frame.piece().is_none()
            && (!is_flood || (frame.head.ttl > 1 && cx.config.fanout.is_none()));
        for index in self.peers.indices() {
            let edge = stream.edge(index);
            if is_flood
                && !edge.is_eager
                && self
                    .peers
                    .get(index)
                    .is_some_and(|peer| peer.role == Role::Member || !is_partial)
            {
                (edge.is_eager, edge.cursor) = (true, seqs.start);
            }
            if !edge.is_eager {
                // A parent is told only of what came another way: it may be cut off itself.
                if !is_flood
                    && !edge.is_announcing
                    && (parent != Some(index) || from != index)
                    && let Some(peer) = self.peers.get_mut(index)
                {
                    edge.is_announcing = true;
                    peer.announcements.push_back(slot);
                    self.announce_at = self.announce_at.min(cx.now + cx.config.announce_interval);
                }
            } else if seqs.end > edge.cursor {
                if !edge.is_ready
                    && let Some(peer) = self.peers.wake(index)
                {
                    let is_next =
                        is_plain && edge.cursor == seqs.start && peer.filter(home).is_none();
                    let is_echo = is_flood && index == from;
                    if is_next && (is_echo || peer.try_fresh(cx.now, frame.ticket(slot), position))
                    {
                        (edge.cursor, edge.lag) = (seqs.end, Default::default());
                    } else {
                        edge.is_ready = true;
                        peer.ready.push_back(slot);
                    }
                }
            } else if is_late
                && index != from
                && let Some(peer) = self.peers.wake(index)
            {
                let first = if is_flood { seqs.end - 1 } else { seqs.start };
                peer.resend(cx, slot, first..seqs.end);
            }
        }
        if !is_kept && !is_flood {
            self.give_up(cx, slot, seqs.start);
        }
    }
}

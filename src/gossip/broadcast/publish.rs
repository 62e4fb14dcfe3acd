//! Publishing: messages are gathered into a frame until it is full or the turn ends.

use std::ops::Range;
use std::time::Duration;

use rand::RngExt;
use zerocopy::{FromZeros, IntoBytes};

use super::Broadcast;
use super::frame::{FLOOD, Frame, HEAD_LEN, Head, MAX_BODY, MAX_PIECE, PIECE, Piece};
use super::peers::PeerIndex;
use super::signal::Mark;
use super::stream::{LOOK_AHEAD, Slot, Stream};
use crate::gossip::context::Context;
use crate::gossip::link::frame::MAX_FRAME;
use crate::gossip::link::{Link, LinkId};
use crate::gossip::message::{MAX_KEY, MAX_SUBJECT};
use crate::gossip::subject::RESERVED_PREFIX;
use crate::gossip::{MAX_RESERVED_PAYLOAD, Message, Mode, NodeId, PublishError};
use crate::time::Tick;

/// Frames that may wait for even the fastest link before the publisher must.
const MAX_BACKLOG: u64 = 512;
/// How long a new stream's publisher waits for the first graft, once it has a backlog.
const GRAFT_WAIT: Duration = Duration::from_secs(1);

/// One connection's or program's place on a lane. Its messages keep their order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Producer {
    /// Which of its shard's lanes it publishes on.
    pub(crate) lane: u8,
    /// The lane's messages up to its last.
    pub(crate) published: u64,
}

impl Producer {
    pub(crate) fn on(lane: u8) -> Self {
        Self { lane, ..Self::default() }
    }
}

#[derive(Default)]
pub struct Publisher {
    /// The stream of each origin that publishes here. A node has one; the load generator plays many.
    streams: Vec<Option<(Slot, u64)>>,
    /// The origin and stream of `frame`, or of the frame before it.
    current: Option<(usize, Slot)>,
    /// The frame being gathered. It is empty between frames.
    frame: Vec<u8>,
    /// Where its last subject lies.
    subject: Range<usize>,
    count: u16,
    /// Whether it was held back when last looked at.
    is_held: bool,
    /// Whether a caller was told to wait, and when to give it a turn.
    has_waiter: bool,
    wake_at: Option<Tick>,
}

impl Publisher {
    pub fn wake_at(&self) -> Tick {
        if self.frame.is_empty() { self.wake_at.unwrap_or(Tick::NEVER) } else { Tick::ZERO }
    }

    pub fn is_using(&self, slot: Slot) -> bool {
        !self.frame.is_empty() && self.current.is_some_and(|(_, current)| current == slot)
    }
}

fn check(cx: &Context, message: &Message<'_>) -> Result<(), PublishError> {
    let is_fit = (1..=MAX_SUBJECT).contains(&message.subject.len())
        && message.reply.len() <= MAX_SUBJECT
        && message.key.len() <= MAX_KEY;
    let mut limit = cx.config.payload_limit();
    if message.size() > limit && message.subject.starts_with(RESERVED_PREFIX.as_bytes()) {
        limit = limit.max(
            MAX_RESERVED_PAYLOAD
                .min(cx.config.retention_bytes.0 / usize::from(cx.config.lanes) / 4),
        );
    }
    match (is_fit, message.size() <= limit) {
        (false, _) => Err(PublishError::BadField),
        (_, false) => Err(PublishError::TooLarge { limit }),
        _ => Ok(()),
    }
}

impl Broadcast {
    /// Publishes as origin number `origin`. Number zero is this node.
    #[inline]
    pub fn publish(
        &mut self,
        cx: &mut Context,
        origin: usize,
        message: &Message<'_>,
    ) -> Result<(), PublishError> {
        check(cx, message)?;
        if self.is_busy(cx) {
            return Err(PublishError::Busy);
        }
        cx.counters.broadcast.published_messages += 1;
        cx.counters.broadcast.published_alone_messages += u64::from(self.peers.is_empty());

        let publisher = &self.publisher;
        let is_open = !publisher.frame.is_empty()
            && publisher.current.is_some_and(|(open, _)| open == origin);
        let mut with_subject =
            !is_open || publisher.frame[publisher.subject.clone()] != *message.subject;
        if !is_open || publisher.frame.len() + message.record_len(with_subject) > MAX_FRAME {
            self.flush(cx);
            self.open_frame(cx, origin);
            with_subject = true;
            if message.record_len(true) > MAX_BODY {
                self.publish_pieces(cx, origin, message);
                return Ok(());
            }
        }
        let publisher = &mut self.publisher;
        if with_subject {
            let start = publisher.frame.len() + Message::SUBJECT_OFFSET;
            publisher.subject = start..start + message.subject.len();
        }
        message.write_record(with_subject, &mut publisher.frame);
        publisher.count += 1;
        Ok(())
    }

    fn publish_pieces(&mut self, cx: &mut Context, origin: usize, message: &Message<'_>) {
        let mut record = std::mem::take(&mut self.assembled);
        record.clear();
        message.write_record(true, &mut record);
        let total = record.len().div_ceil(MAX_PIECE) as u16;
        for (index, part) in (0..total).zip(record.chunks(MAX_PIECE)) {
            if index > 0 {
                self.open_frame(cx, origin);
            }
            let publisher = &mut self.publisher;
            Head::of(&mut publisher.frame).flags |= PIECE;
            publisher
                .frame
                .extend_from_slice(Piece { index: index.into(), total: total.into() }.as_bytes());
            publisher.frame.extend_from_slice(part);
            publisher.count = (index == total - 1).into();
            self.flush(cx);
        }
        self.assembled = record;
    }

    fn open_frame(&mut self, cx: &mut Context, origin: usize) {
        let slot = self.own_stream(cx, origin);
        self.streams.look_ahead(
            self.publisher.streams.get(origin + LOOK_AHEAD).and_then(|next| Some((*next)?.0)),
        );
        let stream = &self.streams[slot];
        let head = Head {
            stream: stream.id.into(),
            seq: stream.window.end().into(),
            origin: stream.origin,
            ttl: cx.config.ttl,
            flags: if stream.is_flood { FLOOD } else { 0 },
            span: 1,
            home: self.home.into(),
            number: stream.head.number.into(),
            ..Head::new_zeroed()
        };
        self.publisher.frame.extend_from_slice(head.as_bytes());
        (self.publisher.current, self.publisher.count) = (Some((origin, slot)), 0);
    }

    /// The origin's stream. After a long silence it is a new one, since peers may forget the old.
    fn own_stream(&mut self, cx: &mut Context, origin: usize) -> Slot {
        if self.publisher.streams.len() <= origin {
            self.publisher.streams.resize(origin + 1, None);
        }
        if let Some((slot, id)) = self.publisher.streams[origin]
            && self.streams.get(slot).is_some_and(|stream| {
                stream.id == id && stream.forget_at - cx.now > self.memory / 2
            })
        {
            return slot;
        }
        let origin_id = NodeId((u128::from_be_bytes(cx.id.0) ^ origin as u128).to_be_bytes());
        let (id, is_flood) = (cx.rng.random(), cx.config.broadcast == Mode::Flood);
        let mut stream = Stream::new(cx.now, id, origin_id, self.home, Mark::default(), is_flood);
        (stream.is_own, stream.forget_at) = (true, cx.now + self.memory);
        let slot = self.streams.insert(stream);
        self.publisher.streams[origin] = Some((slot, id));
        if !is_flood {
            self.spread_news(slot, true);
        }
        slot
    }

    #[cfg(test)]
    pub fn own_stream_id(&self) -> Option<u64> {
        Some(self.streams.get(self.publisher.current?.1)?.id)
    }

    /// Closes the frame that is being gathered.
    #[inline]
    pub fn flush(&mut self, cx: &mut Context) {
        let Some((_, slot)) =
            self.publisher.current.filter(|_| self.publisher.frame.len() > HEAD_LEN)
        else {
            return;
        };
        let mut bytes = std::mem::take(&mut self.publisher.frame);
        Head::of(&mut bytes).count = self.publisher.count.into();
        Head::finish(&mut bytes);
        if let Some(frame) = Frame::trusted(&bytes) {
            let (position, _) = self.retention.append(cx.now, PeerIndex::NONE.0, frame);
            self.store(cx, slot, PeerIndex::NONE, frame, position);
            self.streams[slot].next.seq = frame.head.seqs().end;
        }
        self.throttle.spend(cx, bytes.len());
        bytes.clear();
        self.publisher.frame = bytes;
        self.publisher.is_held = self.must_wait(cx);
    }

    #[inline]
    pub fn is_busy(&mut self, cx: &mut Context) -> bool {
        if self.publisher.is_held {
            self.publisher.is_held = self.must_wait(cx);
            let is_new = self.publisher.is_held && !self.publisher.has_waiter;
            cx.counters.broadcast.publish_stalls += u64::from(is_new);
            self.publisher.has_waiter |= is_new;
        }
        self.publisher.is_held
    }

    /// The fastest link sets a hard pace. Slower ones hint, as nodes further down do.
    #[inline]
    fn must_wait(&self, cx: &Context) -> bool {
        let Some(stream) = self.publisher.current.and_then(|(_, slot)| self.streams.get(slot))
        else {
            return false;
        };
        let fastest =
            stream.edges.iter().filter(|edge| edge.is_eager).map(|edge| edge.cursor).max();
        let is_ungrafted = !self.peers.is_empty() && cx.now - stream.learned.0 < GRAFT_WAIT;
        let is_backed_up = fastest.or(is_ungrafted.then_some(0)).is_some_and(|cursor| {
            let oldest =
                stream.window.get(cursor).and_then(|position| self.retention.get(position));
            stream.window.end().saturating_sub(cursor) > MAX_BACKLOG
                || oldest.is_some_and(|held| {
                    fastest.is_some() && cx.now - held.arrived_at > cx.config.slowdown_lag / 2
                })
        });
        is_backed_up || self.throttle.resume_at(cx) > cx.now
    }

    /// Schedules a turn for a publisher that was told to wait. Call it after transmitting.
    pub fn watch_publisher(&mut self, cx: &Context) {
        self.publisher.wake_at = None;
        if self.publisher.has_waiter {
            self.publisher.has_waiter = self.must_wait(cx);
            let resume_at = self.throttle.resume_at(cx);
            // A backlog clears on acknowledgements, which give the lane a turn anyway.
            self.publisher.wake_at =
                (!self.publisher.has_waiter || resume_at > cx.now).then_some(resume_at);
        }
    }

    /// Whether the children have acknowledged all that was published here, stragglers aside.
    pub fn is_flushed<'a>(&self, link: impl Fn(LinkId) -> Option<&'a Link>) -> bool {
        let Some((slot, stream)) =
            self.publisher.current.and_then(|(_, slot)| Some((slot, self.streams.get(slot)?)))
        else {
            return true;
        };
        let mut children = self.peers.indices().filter_map(|index| {
            let edge = stream.edges.get(index.index()).filter(|edge| edge.is_eager)?;
            let peer = self.peers.get(index)?;
            let mut in_flight = link(peer.link).into_iter().flat_map(|link| {
                link.channel.recovery.tickets.iter().chain(&link.channel.recovery.lost)
            });
            let is_done = edge.cursor >= stream.window.end()
                && peer.resends.iter().all(|(each, _)| *each != slot)
                && in_flight.all(|ticket| ticket.stream != slot);
            Some((is_done, edge.lag.is_straggling))
        });
        let is_gone = stream
            .window
            .get(stream.window.end().saturating_sub(1))
            .is_none_or(|position| !self.retention.has(position));
        let is_handed_on = children.clone().any(|(is_done, _)| is_done)
            && children.all(|(is_done, is_straggling)| is_done || is_straggling);
        self.publisher.frame.is_empty() && (is_handed_on || is_gone || self.peers.is_empty())
    }
}

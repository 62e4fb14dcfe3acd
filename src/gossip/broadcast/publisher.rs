//! Publishing: what is checked, who may go on, and when it is accepted.
//!
//! A long message is cut into pieces only as the links take them, and other connections' messages go
//! in between. Its own connection waits meanwhile, which keeps that one's order.

use std::time::Duration;

use super::acceptance::{Acceptance, Receipt};
use super::gate::{Gate, Share};
use super::search::CLAIM_MARGIN;
use super::signal::Predecessor;
use super::stream::Stream;
use super::streams::Streams;
use super::writer::{Cutting, Store, Writer};
use crate::gossip::context::Context;
use crate::gossip::message::{MAX_KEY, MAX_SUBJECT};
use crate::gossip::subject::RESERVED_PREFIX;
use crate::gossip::{MAX_RESERVED_PAYLOAD, Message, Mode, PublishError, Record};
use crate::time::Tick;

/// A message above this size is long.
const MAX_SHORT: usize = 16 << 10;
/// The shortest life of a stream that is given up because of what a peer says.
const MIN_STREAM_LIFE: Duration = Duration::from_secs(1);

/// One connection's or program's place on a lane. Its messages keep their order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Producer {
    /// Which of its shard's lanes it publishes on.
    pub(crate) lane: u8,
    /// What the lane had published with its last short message, and with its last long one.
    receipt: Receipt,
    share: Share,
}

impl Producer {
    pub(crate) fn on(lane: u8) -> Self {
        Self { lane, ..Self::default() }
    }
}

#[derive(Default)]
pub struct Publisher {
    writer: Writer,
    gate: Gate,
    pub acceptance: Acceptance,
    /// The messages that have been written whole.
    published: Receipt,
    short: Cutting,
    /// The lane's one long message, and whether another has had to wait for it.
    long: Cutting,
    is_long_contested: bool,
    /// Whether the stream is to be given up as soon as all of it is acknowledged.
    is_renewing: bool,
    wake_at: Option<Tick>,
}

#[inline(always)]
fn check(cx: &Context, message: &Message<'_>) -> Result<(), PublishError> {
    let is_fit = (1..=MAX_SUBJECT).contains(&message.subject.len())
        && message.reply.len() <= MAX_SUBJECT
        && message.key.len() <= MAX_KEY;
    let mut limit = cx.config.payload_limit();
    if message.size() > limit && message.subject.starts_with(RESERVED_PREFIX.as_bytes()) {
        let share = cx.config.retention_bytes.0 / usize::from(cx.config.lanes) / 4;
        limit = limit.max(MAX_RESERVED_PAYLOAD.min(share));
    }
    match (is_fit, message.size() <= limit) {
        (false, _) => Err(PublishError::BadField),
        (_, false) => Err(PublishError::TooLarge { limit }),
        _ => Ok(()),
    }
}

impl Publisher {
    /// This node's own stream, as against those that the load generator makes up.
    pub fn stream<'a>(&self, streams: &'a Streams) -> Option<&'a Stream> {
        self.writer.stream(streams, 0)
    }

    /// Whether all that was taken has been written to a stream.
    pub fn is_idle(&self) -> bool {
        !self.writer.is_open() && self.long.is_done()
    }

    /// Whether a connection that was told to wait would be told so again.
    pub fn is_busy(&self) -> bool {
        self.gate.has_waiter()
    }

    pub fn deadline(&self) -> Tick {
        if self.writer.is_open() {
            Tick::ZERO
        } else {
            self.wake_at.unwrap_or(Tick::NEVER).min(self.acceptance.deadline())
        }
    }

    /// Publishes as origin number `origin`. Number zero is this node.
    #[inline(always)]
    pub fn publish(
        &mut self,
        store: &mut Store<'_>,
        origin: usize,
        producer: &mut Producer,
        message: Record<'_>,
    ) -> Result<(), PublishError> {
        check(store.cx, &message)?;
        let is_long = message.size() > MAX_SHORT && store.cx.config.broadcast == Mode::Tree;
        let is_waiting = self.is_renewing || producer.receipt.long > self.published.long;
        if (self.gate.is_held() || is_waiting || is_long)
            && !self.may_publish(store, producer, is_long)
        {
            self.gate.refuse(store.cx);
            return Err(PublishError::Busy);
        }
        let counters = &mut store.cx.counters.broadcast;
        counters.published_messages += 1;
        counters.published_alone_messages += u64::from(store.shared.peers.is_empty());
        self.gate.charge(&mut producer.share, message.size() + message.subject.len());

        let is_whole = self.writer.write(store, origin, message);
        if is_long {
            producer.receipt.long = self.published.long + 1;
            self.start_long(store, origin, message);
            return Ok(());
        }
        if !is_whole {
            self.cut_short(store, origin, message);
        }
        self.published.short += 1;
        producer.receipt.short = self.published.short;
        if self.writer.written > 0 {
            self.review(store);
        }
        Ok(())
    }

    #[inline(never)]
    fn start_long(&mut self, store: &mut Store<'_>, origin: usize, message: Record<'_>) {
        self.long.start(origin, message);
        self.pump(store);
    }

    #[inline(never)]
    fn cut_short(&mut self, store: &mut Store<'_>, origin: usize, message: Record<'_>) {
        self.short.start(origin, message);
        while !self.short.is_done() {
            self.writer.cut(store, &mut self.short);
        }
    }

    #[cold]
    fn may_publish(&mut self, store: &mut Store<'_>, producer: &Producer, is_long: bool) -> bool {
        self.review(store);
        if self.is_renewing || producer.receipt.long > self.published.long {
            return false;
        }
        if !is_long {
            return self.gate.admits(producer.share);
        }
        if !self.long.is_done() {
            self.is_long_contested = true;
            return false;
        }
        // The connection that had the last long message lets one that has been waiting go first.
        if std::mem::take(&mut self.is_long_contested)
            && producer.receipt.long == self.published.long
        {
            self.wake_at = Some(store.cx.now);
            return false;
        }
        true
    }

    #[inline]
    fn review(&mut self, store: &Store<'_>) {
        let added = std::mem::take(&mut self.writer.written);
        if let Some(stream) = self.writer.current(store.streams) {
            self.gate.review(store.cx, store.shared, stream, added);
        }
    }

    /// Cuts as much of the long message as the links have room for. Returns whether it cut any.
    pub fn pump(&mut self, store: &mut Store<'_>) -> bool {
        self.review(store);
        let has_room = !self.long.is_done() && !self.gate.is_held();
        while !self.long.is_done() && !self.gate.is_held() {
            self.writer.cut(store, &mut self.long);
            self.review(store);
        }
        if has_room && self.long.is_done() {
            self.published.long += 1;
            self.gate.next_round();
        }
        has_room
    }

    /// Whether a neighbour holds all that `producer` has published. If not, one is asked.
    #[inline]
    pub fn is_accepted(&mut self, store: &Store<'_>, producer: &Producer) -> bool {
        // A node that is alone serves its own clients, and a flood promises nothing.
        if store.shared.peers.is_alone(store.cx.now) || store.cx.config.broadcast == Mode::Flood {
            self.acceptance.waive(self.published, self.stream(store.streams));
        }
        self.acceptance.covers(producer.receipt)
    }

    /// A member says that it has frames of this stream that were never published. Nodes that took
    /// those would drop the real ones as repeats, so the node goes on in a new stream.
    pub fn disown(&mut self, store: &Store<'_>, id: u64) {
        let stream = self.stream(store.streams).filter(|stream| stream.tag.id == id);
        self.is_renewing |= stream.is_some_and(|it| {
            it.life.predecessor.is_none() || it.life.birth.age(store.cx.now) >= MIN_STREAM_LIFE
        });
    }

    /// A peer seeks frames of this stream that were never published. Only a newer frame shows that the
    /// claim behind that is false, so a quiet stream gets one before subscribers are told of a gap.
    pub fn refute(&mut self, store: &mut Store<'_>, id: u64) {
        let is_quiet = |it: &Stream| it.tag.id == id && it.is_quiet_for(store.cx.now, CLAIM_MARGIN);
        if self.stream(store.streams).is_some_and(is_quiet) {
            self.writer.repeat_subjects(store);
        }
    }

    /// Ends a turn's publishing, before the links send. Returns the stream that it gave up, if any.
    #[inline]
    pub fn flush(&mut self, store: &mut Store<'_>) -> Option<Predecessor> {
        self.writer.close(store);
        let slot = self.stream(store.streams)?.tag.slot;
        let stream = &mut store.streams[slot];
        self.acceptance.poll(
            &mut stream.scope(store.cx, store.shared),
            stream,
            self.published,
            self.is_renewing,
        );
        if !self.is_renewing
            || !self.long.is_done()
            || (self.acceptance.unacknowledged(stream) > 0 && store.shared.peers.members > 0)
        {
            return None;
        }
        let predecessor = Predecessor { stream: stream.tag.id, end: stream.log.end() };
        self.acceptance.waive(self.published, Some(stream));
        self.writer.begin(store, 0, Some(predecessor));
        self.is_renewing = false;
        self.gate.next_round();
        Some(predecessor)
    }

    /// Call it before retention expires.
    pub fn protect(&self, store: &mut Store<'_>) {
        if let Some(slot) = self.stream(store.streams).map(|stream| stream.tag.slot) {
            let stream = &mut store.streams[slot];
            self.acceptance.protect(&mut stream.scope(store.cx, store.shared), stream);
        }
    }

    /// Schedules a turn for whoever waits. Call it after the links have sent.
    pub fn schedule(&mut self, store: &Store<'_>) {
        if self.wake_at.take().is_some_and(|at| at <= store.cx.now)
            && self.gate.has_waiter()
            && !self.gate.is_held()
        {
            self.gate.next_round();
        }
        let resume_at = store.shared.pacer.resume_at(store.cx);
        if self.gate.poll_wake() {
            self.wake_at = Some(store.cx.now);
        } else if resume_at > store.cx.now && (self.gate.has_waiter() || !self.long.is_done()) {
            // A backlog clears on acknowledgements, which give the lane a turn anyway.
            self.wake_at = Some(resume_at);
        }
    }
}

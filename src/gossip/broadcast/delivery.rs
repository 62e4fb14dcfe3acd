//! Delivery to this node's subscribers: a tree's messages in order with its gaps, a flood's as they
//! come. It reads from retention like a link, so subscribers that pause cost no memory and lose
//! nothing that is still held.

use std::collections::VecDeque;
use std::time::Duration;

use super::frame::{Header, Mark, assemble};
use super::lag::Lag;
use super::reader::{Item, Reader, Scratch};
use super::retention::{Held, Retention};
use super::scope::{Shared, Tag};
use super::stream::Stream;
use super::streams::{LOOK_AHEAD, Slot, Streams};
use crate::gossip::context::Context;
use crate::gossip::replies::{self, Token};
use crate::gossip::{Delivery, Gap, Position, Run};
use crate::time::Tick;

/// Frames of one stream that are delivered before the next has its turn.
const TURN: usize = 64;
const MAX_FLOOD_QUEUE: usize = 1 << 20;
const MAX_NOTICES: usize = 1024;

/// How far one stream has been delivered.
#[repr(C)]
pub struct Delivering {
    is_queued: bool,
    /// Whether it has had retained messages, which are read even if nobody subscribes.
    pub has_values: bool,
    /// Whether it is known where the reader must begin.
    is_anchored: bool,
    /// Whether the stream's predecessor may still have messages that come first.
    awaits_predecessor: bool,
    lag: Lag,
    reader: Reader,
}

impl Delivering {
    pub fn new(reader: Reader) -> Self {
        Self {
            is_queued: false,
            has_values: false,
            is_anchored: true,
            awaits_predecessor: false,
            lag: Lag::default(),
            reader,
        }
    }

    pub fn restart(&mut self, reader: Reader, is_anchored: bool) {
        (self.reader, self.is_anchored, self.awaits_predecessor) = (reader, is_anchored, true);
    }

    pub fn anchor(&mut self, start: u64) {
        if !std::mem::replace(&mut self.is_anchored, true) {
            self.reader = Reader::new(start, (start == 0).then_some(0), self.reader.since());
        }
    }

    /// Begins anew after frames that were published before this node started.
    pub fn excuse(&mut self, start: u64, number: Option<u64>) {
        self.reader = Reader::new(start, number, self.reader.since());
    }

    pub fn since(&self) -> Option<Tick> {
        self.reader.since()
    }

    pub fn is_queued(&self) -> bool {
        self.is_queued
    }

    pub fn has_begun(&self) -> bool {
        self.reader.has_begun()
    }

    #[inline]
    pub fn has_reached(&self, frontier: u64, end: Option<Mark>) -> bool {
        !self.is_anchored || self.reader.has_reached(frontier, end)
    }
}

/// What has yet to be offered to the subscribers.
#[derive(Default)]
pub struct DeliveryQueue {
    /// Streams with something to deliver. For a flood, the frame and its count of messages too.
    ready: VecDeque<(Slot, u16, u64)>,
    /// Streams that wait for their predecessors, and are tried again at each tick.
    parked: Vec<Slot>,
    /// Gaps that belong to no place in a stream.
    notices: VecDeque<Gap>,
    /// Whether the subscribers have refused something since the queue was last empty.
    is_behind: bool,
    translation: Translation,
    /// There is one while subscribers read retention by themselves.
    pub news: Option<Box<News>>,
}

/// What those cannot tell from retention.
#[derive(Default)]
pub struct News {
    /// The streams whose frontiers may have moved, and those that have been given another start.
    pub stirred: Vec<Slot>,
    pub restarted: Vec<Slot>,
    pub notices: Vec<Gap>,
}

impl News {
    pub fn clear(&mut self) {
        self.stirred.clear();
        self.restarted.clear();
        self.notices.clear();
    }
}

/// Room for records whose subjects or reply subjects have been translated.
#[derive(Default)]
pub struct Translation(Vec<u8>);

impl Translation {
    #[inline]
    pub fn apply<'a>(
        &'a mut self,
        tokens: (Option<Token>, Option<Token>),
        records: &'a [u8],
        first_number: u64,
    ) -> &'a [u8] {
        if tokens == (None, None) {
            records
        } else {
            replies::translate((records, first_number), tokens, &mut self.0)
        }
    }
}

impl DeliveryQueue {
    pub fn len(&self) -> usize {
        self.ready.len() + self.notices.len()
    }

    #[inline(always)]
    pub fn push_tree(&mut self, stream: &mut Stream) {
        if !std::mem::replace(&mut stream.delivering.is_queued, true) {
            self.ready.push_back((stream.tag.slot, 0, 0));
        }
    }

    /// Takes a flooded frame that is new, and queues it if that completes anything.
    #[inline]
    pub fn push_flood(
        &mut self,
        cx: &mut Context,
        stream: &Stream,
        retention: &Retention,
        header: &Header,
    ) {
        let (mut last, mut count) = (header.end().seq - 1, header.count);
        // The pieces of a flood follow each other.
        while let Some(piece) = header.piece.filter(|_| count == 0) {
            last += 1;
            let next =
                stream.log.get(last).and_then(|at| retention.frame(at)).map(|next| next.header);
            let is_its = |next: &Header| next.piece.is_some_and(|it| it.first == piece.first);
            let Some(next) = next.filter(is_its) else { return };
            count = next.count;
        }
        if header.piece.is_some_and(|piece| stream.log.next_hole(piece.first) <= last) {
            return;
        }
        if self.ready.len() < MAX_FLOOD_QUEUE {
            self.ready.push_back((stream.tag.slot, count, last));
        } else {
            cx.counters.broadcast_drops.shed += 1;
        }
    }

    /// When too many wait, the last stands for all the rest.
    pub fn push_notice(&mut self, gap: Gap) {
        if gap.subjects.is_empty() {
            return;
        }
        self.news.iter_mut().for_each(|news| news.notices.push(gap));
        if self.notices.len() < MAX_NOTICES {
            self.notices.push_back(gap);
        } else if let Some(last) = self.notices.back_mut() {
            last.subjects.merge(&gap.subjects);
            *last = Gap { subjects: last.subjects, ..Gap::unknown(None) };
        }
    }

    pub fn unpark(&mut self) {
        self.ready.extend(self.parked.drain(..).map(|slot| (slot, 0, 0)));
    }
}

/// The subscribers had no room.
struct Refused;

pub fn run<'a>(tag: &Tag, held: &Held<'_>, records: &'a [u8]) -> Run<'a> {
    let Header { hops, number, has_values, .. } = held.frame.header;
    Run {
        origin: tag.origin,
        hops,
        position: Some(Position { stream: tag.id, number }),
        has_values,
        records,
    }
}

/// One round of offering the queue to the subscribers.
pub struct Round<'a, F> {
    pub cx: &'a mut Context,
    pub shared: &'a mut Shared,
    pub scratch: &'a mut Scratch,
    pub take: F,
    /// If not, messages are passed over unread where that is possible.
    pub has_audience: bool,
}

impl<F: FnMut(Delivery<'_>) -> bool> Round<'_, F> {
    #[inline]
    pub fn run(mut self, streams: &mut Streams) {
        let queue = &mut self.shared.deliveries;
        while queue.notices.pop_front_if(|gap| (self.take)(Delivery::Gap(gap))).is_some() {
            self.cx.counters.broadcast.gaps += 1;
        }
        if !queue.notices.is_empty() {
            return;
        }
        while let Some(entry @ (slot, count, seq)) = self.shared.deliveries.ready.pop_front() {
            streams.prefetch(self.shared.deliveries.ready.get(LOOK_AHEAD).map(|next| next.0));
            let outcome = match streams.get(slot) {
                Some(stream) if stream.tag.is_flood => self.flood(&mut streams[slot], count, seq),
                Some(stream) if !stream.delivering.is_queued => Ok(()),
                Some(stream) if stream.delivering.awaits_predecessor => self.succeed(streams, slot),
                Some(_) => self.tree(&mut streams[slot]),
                None => Ok(()),
            };
            if outcome.is_err() {
                self.shared.deliveries.is_behind = true;
                return self.shared.deliveries.ready.push_front(entry);
            }
        }
        self.shared.deliveries.is_behind = false;
    }

    /// Begins to deliver a stream once nothing more can come of those that its origin gave up.
    #[cold]
    fn succeed(&mut self, streams: &mut Streams, slot: Slot) -> Result<(), Refused> {
        let (now, time) = (self.cx.now, self.cx.config.retention_time);
        let (mut next, origin) = (slot, streams[slot].tag.origin);
        // An origin gives up at most one stream a second, and a hole is sought for one retention time.
        for _ in 0..=time.as_secs() {
            let learned_at = streams[next].life.learned_at;
            let Some(link) = streams[next].life.predecessor else { break };
            let Some(before) = streams.by_id(link.stream).filter(|it| it.tag.origin == origin)
            else {
                break;
            };
            next = before.tag.slot;
            let Delivering { reader, is_queued, .. } = before.delivering;
            let tail = before.repair.lost_tail().map(|(tail, _)| tail.end.seq);
            let is_passed = reader.since() > Some(learned_at.max(before.life.learned_at));
            if reader.seq() >= link.end || is_passed || (tail == Some(link.end) && !is_queued) {
                continue;
            }
            if now - learned_at < 3 * time && (is_queued || tail.is_none()) {
                self.shared.deliveries.parked.push(slot);
                return Ok(());
            }
            // Its end is in doubt, and what may still come of it would be out of order.
            Self::offer(&mut self.take, Delivery::Gap(&before.unknown_gap()))?;
            self.cx.counters.broadcast.gaps += 1;
            before.delivering.reader.pass_older_than(now + Duration::from_nanos(1));
        }
        self.tree(&mut streams[slot])
    }

    fn offer(take: &mut F, delivery: Delivery<'_>) -> Result<(), Refused> {
        if take(delivery) { Ok(()) } else { Err(Refused) }
    }

    #[inline]
    fn flood(&mut self, stream: &mut Stream, count: u16, seq: u64) -> Result<(), Refused> {
        if self.has_audience || stream.delivering.has_values {
            let (retention, record) = (&self.shared.retention, &mut self.scratch.record);
            let frame_at = |seq| retention.frame(stream.log.get(seq)?);
            let found =
                stream.log.held(seq, retention).and_then(|held| match held.frame.header.piece {
                    None => Some((held, held.frame.body)),
                    Some(_) => assemble(held.frame, frame_at, record).map(|()| (held, &record[..])),
                });
            let Some((held, records)) = found else {
                self.cx.counters.broadcast_drops.shed += 1;
                return Ok(());
            };
            if !records.is_empty() {
                Self::offer(&mut self.take, Delivery::Run(run(&stream.tag, &held, records)))?;
            }
            self.watch_subscribers(stream, seq);
        }
        self.cx.counters.broadcast.delivered_messages += u64::from(count);
        Ok(())
    }

    #[inline]
    fn tree(&mut self, stream: &mut Stream) -> Result<(), Refused> {
        stream.delivering.awaits_predecessor = false;
        if !self.has_audience
            && !stream.delivering.has_values
            && stream.repair.expects(stream.log.end())
            && let Some(count) =
                stream.delivering.reader.pass_to(stream.end(), stream.repair.intact().start)
        {
            self.cx.counters.broadcast.delivered_messages += count;
            stream.delivering.is_queued = false;
            return Ok(());
        }
        let oldest = self.shared.retention.extent().start;
        if stream.log.get(stream.delivering.reader.seq()).is_some_and(|offset| offset < oldest) {
            stream.log.trim(&self.shared.retention);
        }
        let tokens = self.shared.tokens(&stream.tag);
        for _ in 0..TURN {
            let (mut reader, view) =
                (stream.delivering.reader, stream.view(self.cx.now, &self.shared.retention));
            let seq = reader.seq();
            let counters = &mut self.cx.counters.broadcast;
            match reader.next(view, self.scratch).filter(|_| stream.delivering.is_anchored) {
                Some(Item::Records(records, held)) => {
                    let records = self.shared.deliveries.translation.apply(
                        tokens,
                        records,
                        held.frame.header.number,
                    );
                    Self::offer(&mut self.take, Delivery::Run(run(&stream.tag, &held, records)))?;
                    counters.delivered_messages += u64::from(held.frame.header.count);
                    self.watch_subscribers(stream, seq);
                }
                Some(Item::Gap { before, missed }) => self.report(stream, before, missed)?,
                Some(Item::Nothing(left_out)) => counters.delivered_messages += u64::from(left_out),
                None => {
                    stream.delivering.is_queued = false;
                    return Ok(());
                }
            }
            stream.delivering.reader = reader;
        }
        self.shared.deliveries.ready.push_back((stream.tag.slot, 0, 0));
        Ok(())
    }

    #[cold]
    fn report(&mut self, stream: &Stream, before: u64, missed: Option<u64>) -> Result<(), Refused> {
        let Some(gap) = stream.gap(self.shared, before, missed) else { return Ok(()) };
        Self::offer(&mut self.take, Delivery::Gap(&gap))?;
        let counters = &mut self.cx.counters.broadcast;
        counters.gaps += 1;
        counters.missed_messages =
            counters.missed_messages.saturating_add(gap.missed.unwrap_or_default());
        Ok(())
    }

    /// Slow subscribers hint as a slow link does. Time spent waiting for a hole is not their fault.
    #[inline]
    fn watch_subscribers(&mut self, stream: &mut Stream, seq: u64) {
        let retention = &self.shared.retention;
        if self.shared.deliveries.is_behind
            && let Some(held) = stream.log.held(seq, retention)
            && let Some(hint) = stream.delivering.lag.observe(self.cx, retention, &held, || false)
        {
            stream.pass_hint(&mut stream.scope(self.cx, self.shared), hint);
        }
    }
}

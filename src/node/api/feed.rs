//! The shard's end of a subscription, and the queue between the two ends.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task;
use std::time::Duration;

use super::neighbors::Change;
use super::wait;
use crate::client::interest::Enrolment;
use crate::client::{Credit, Pacer, is_subject};
use crate::gossip::batch::Batch;
use crate::gossip::state::Snapshot;
use crate::gossip::subject::{self, RESERVED_PREFIX};
use crate::gossip::wants::Want;
use crate::gossip::{Delivery, Gap, Message, NodeId, Position, Subjects};
use crate::time::Tick;

/// Batches are handed over at this size, and smaller ones are joined.
const BATCH_BYTES: usize = 64 << 10;
const MAX_SPARE_BATCHES: usize = 8;
const MIN_BUFFER: usize = 64 << 10;
/// When to try again if the subscriber has the lock.
const LOCK_RETRY: Duration = Duration::from_micros(50);
/// Misses from more origins than this are reported together, without an origin.
const MAX_MISSED_ORIGINS: usize = 4096;
/// Neighbour events do not count against the buffer, and have this cap instead.
const MAX_CHANGES: usize = 16_384;

pub(super) enum Item {
    Batch(Batch),
    /// One large message, which other subscriptions read too.
    Shared(Arc<Batch>),
    Change(Box<Change>),
}

/// The shard only ever tries the lock, once for each batch, so a subscriber cannot block it.
#[derive(Default)]
pub(super) struct Mailbox {
    queue: Mutex<Queue>,
    pub is_abandoned: AtomicBool,
}

impl Mailbox {
    pub fn lock(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Default)]
pub(super) struct Queue {
    items: VecDeque<Item>,
    bytes: usize,
    changes: usize,
    spare: Vec<Batch>,
    /// The shard wants a turn once no more than this many bytes are queued.
    wake_at: Option<usize>,
    pub task: Option<task::Waker>,
    pub is_closed: bool,
}

impl Queue {
    pub fn pop(&mut self) -> Option<Item> {
        let item = self.items.pop_front()?;
        match &item {
            Item::Batch(batch) => self.bytes -= batch.size(),
            Item::Shared(batch) => self.bytes -= batch.size(),
            Item::Change(_) => self.changes -= 1,
        }
        Some(item)
    }

    pub fn recycle(&mut self, mut batch: Batch) {
        if self.spare.len() < MAX_SPARE_BATCHES {
            batch.clear();
            self.spare.push(batch);
        }
    }

    pub fn is_shard_due(&mut self) -> bool {
        self.wake_at.take_if(|bytes| self.bytes <= *bytes).is_some()
    }

    /// Leaves `batch` empty.
    fn push(&mut self, batch: &mut Batch) {
        self.bytes += batch.size();
        match self.items.back_mut() {
            _ if batch.is_empty() => {}
            Some(Item::Batch(last)) if last.size() + batch.size() <= BATCH_BYTES => {
                last.append(batch)
            }
            _ => {
                let spare = self.spare.pop().unwrap_or_default();
                self.items.push_back(Item::Batch(std::mem::replace(batch, spare)));
            }
        }
    }
}

pub(super) struct Feed {
    mailbox: Arc<Mailbox>,
    pattern: String,
    capacity: usize,
    /// Large messages that are yet to be handed over, each after the batch that preceded it.
    large: Vec<(Batch, Arc<Batch>)>,
    large_bytes: usize,
    open: Batch,
    changes: Vec<Change>,
    /// The retained values that it has yet to be given.
    pub snapshot: Option<Snapshot>,
    /// There is one if it is in a queue group.
    pub enrolment: Option<Enrolment>,
    /// It keeps its pattern imported, on a node that follows interest.
    pub want: Option<Want>,
    /// The bytes in the queue, when last seen.
    queued: usize,
    /// What has found no room, by origin. While there is any, nothing else is queued.
    missed: BTreeMap<Option<NodeId>, Option<u64>>,
    credit: Credit,
    /// Until when publishers wait for it, if they do.
    holds_until: Option<Tick>,
    /// Messages that found no room, and neighbour events that did, since the service last asked.
    pub dropped: (u64, u64),
}

impl Feed {
    pub fn new(mailbox: Arc<Mailbox>, pattern: &str, capacity: usize) -> Self {
        Self {
            mailbox,
            pattern: pattern.to_owned(),
            capacity: capacity.max(MIN_BUFFER),
            large: Vec::new(),
            large_bytes: 0,
            open: Batch::default(),
            changes: Vec::new(),
            snapshot: None,
            enrolment: None,
            want: None,
            queued: 0,
            missed: BTreeMap::new(),
            credit: Credit::FULL,
            holds_until: None,
            dropped: (0, 0),
        }
    }

    pub fn is_abandoned(&self) -> bool {
        self.mailbox.is_abandoned.load(Ordering::Relaxed)
    }

    #[inline]
    pub fn is_catching_up(&self) -> bool {
        self.holds_until.is_some()
    }

    pub fn is_keeping_up(&self) -> bool {
        self.queued + self.gathered() < Pacer::slack(self.capacity)
    }

    #[inline]
    fn gathered(&self) -> usize {
        self.large_bytes + self.open.size()
    }

    /// The bytes that wait for the subscriber, and the most that may.
    pub fn backlog(&self) -> (usize, usize) {
        let queued = self.mailbox.queue.try_lock().map_or(self.queued, |queue| queue.bytes);
        (queued + self.gathered(), self.capacity)
    }

    #[inline]
    fn has_room(&self) -> bool {
        self.missed.is_empty() && self.queued + self.gathered() < self.capacity
    }

    /// Returns whether it is time for [`Feed::flush`].
    #[inline]
    pub fn push_message(
        &mut self,
        origin: NodeId,
        position: Option<Position>,
        message: &Message<'_>,
    ) -> bool {
        if !self.has_room() {
            self.dropped.0 += 1;
            self.miss(Some(origin), Some(1));
            return false;
        }
        self.open.push_message(origin, position, message, 0);
        self.open.size() >= BATCH_BYTES.min(self.capacity / 4)
    }

    /// As [`Feed::push_message`], for a batch of one message. It is always time for a flush.
    pub fn push_shared(&mut self, origin: NodeId, batch: &Arc<Batch>) {
        if !self.has_room() {
            self.dropped.0 += 1;
            return self.miss(Some(origin), Some(1));
        }
        self.large_bytes += self.open.size() + batch.size();
        self.large.push((std::mem::take(&mut self.open), batch.clone()));
    }

    /// Adds the next retained values, as fast as the subscriber reads them.
    #[inline]
    pub fn push_values(&mut self, now: Tick) {
        if self.wants_values() {
            let bytes = BATCH_BYTES.min(self.capacity / 8);
            let push = |origin, message: &Message<'_>| {
                if is_subject(message.subject) {
                    self.open.push_message(origin, None, message, 0);
                }
            };
            self.snapshot.take_if(|snapshot| !snapshot.read(now, bytes, push));
        }
    }

    #[inline]
    fn wants_values(&self) -> bool {
        self.snapshot.is_some() && self.missed.is_empty() && self.is_keeping_up()
    }

    /// Whether it has asked for the node's own notices on `subject`, which a bare wildcard has not.
    pub fn listens_to(&self, subject: &str) -> bool {
        self.pattern.starts_with(RESERVED_PREFIX)
            && subject::matches(self.pattern.as_bytes(), subject.as_bytes())
    }

    pub fn push_gap(&mut self, gap: &Gap) {
        match gap.subjects.overlaps(self.pattern.as_bytes()) {
            true if self.has_room() => self.open.push(Delivery::Gap(gap), 0),
            true => self.miss(gap.origin, gap.missed),
            false => {}
        }
    }

    pub fn push_change(&mut self, change: Change) {
        if self.changes.len() < MAX_CHANGES {
            self.changes.push(change)
        } else {
            self.dropped.1 += 1
        }
    }

    fn miss(&mut self, origin: Option<NodeId>, missed: Option<u64>) {
        let has_room = self.missed.len() < MAX_MISSED_ORIGINS;
        let origin = origin.filter(|_| has_room || self.missed.contains_key(&origin));
        let total = self.missed.entry(origin).or_insert(Some(0));
        *total = total.zip(missed).map(|(total, more)| total.saturating_add(more));
    }

    /// Hands over what has gathered. Returns when it must be called again, at the latest.
    pub fn flush(&mut self, now: Tick, pacer: &Pacer) -> Tick {
        let is_idle = self.gathered() == 0 && self.changes.is_empty() && self.missed.is_empty();
        if is_idle && self.is_keeping_up() {
            return if self.wants_values() { now } else { Tick::NEVER };
        }
        let mailbox = self.mailbox.clone();
        let Ok(mut queue) = mailbox.queue.try_lock() else {
            self.pace(now, pacer);
            return now + LOCK_RETRY;
        };
        let low_mark = self.capacity / 4;
        pacer.reward(now, &mut self.credit, self.queued - queue.bytes, self.capacity);
        if queue.bytes < Pacer::slack(self.capacity) {
            self.credit = Credit::FULL;
        }
        let has_room = queue.bytes <= low_mark;
        self.hand_over(&mut queue, has_room);
        self.pace(now, pacer);
        let is_waiting = self.snapshot.is_some()
            || self.is_catching_up()
            || !self.missed.is_empty()
            || queue.bytes >= self.capacity;
        queue.wake_at = is_waiting.then_some(low_mark);
        let task = queue.task.take_if(|_| !is_idle);
        drop(queue);
        wait::wake(task);
        if self.wants_values() { now } else { self.holds_until.unwrap_or(Tick::NEVER) }
    }

    fn pace(&mut self, now: Tick, pacer: &Pacer) {
        // A hold lasts until the backlog is halved, so that the shard is not woken for each batch.
        let mark = if self.is_catching_up() { self.capacity / 4 } else { self.capacity / 2 };
        let is_far_behind = self.queued + self.gathered() > mark;
        self.holds_until = pacer.holds_until(now, &mut self.credit, is_far_behind);
    }

    fn hand_over(&mut self, queue: &mut Queue, with_misses: bool) {
        for (mut before, shared) in self.large.drain(..) {
            queue.push(&mut before);
            queue.bytes += shared.size();
            queue.items.push_back(Item::Shared(shared));
        }
        self.large_bytes = 0;
        while with_misses && let Some((origin, missed)) = self.missed.pop_first() {
            let subjects = Subjects::of(self.pattern.as_bytes());
            self.open.push(Delivery::Gap(&Gap { origin, missed, subjects, resumes_at: None }), 0);
        }
        queue.push(&mut self.open);
        for change in self.changes.drain(..) {
            if queue.changes < MAX_CHANGES {
                queue.changes += 1;
                queue.items.push_back(Item::Change(Box::new(change)));
            } else {
                self.dropped.1 += 1;
            }
        }
        self.queued = queue.bytes;
    }
}

impl Drop for Feed {
    /// Either the subscriber is gone or the shard has stopped, so it may wait for the lock.
    fn drop(&mut self) {
        let mailbox = self.mailbox.clone();
        let mut queue = mailbox.lock();
        self.hand_over(&mut queue, true);
        queue.is_closed = true;
        let task = queue.task.take();
        drop(queue);
        wait::wake(task);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Offers twice what a subscriber reads, for 40 s of made-up time. Returns the share of it for
    /// which deliveries were held back, and the messages that were dropped.
    fn overload(is_alone: bool) -> (f64, u64) {
        const MILLISECONDS: u64 = 40_000;
        let mailbox = Arc::<Mailbox>::default();
        let mut feed = Feed::new(mailbox.clone(), "a", 1 << 20);
        let mut pacer = Pacer::new(&Default::default(), Default::default());
        let (payload, mut held) = (vec![0; BATCH_BYTES], 0);
        for millisecond in 0..MILLISECONDS {
            let now = Tick::ZERO + Duration::from_millis(millisecond);
            pacer.begin_turn(now);
            if feed.is_catching_up() {
                held += 1;
            } else {
                feed.push_message(NodeId::default(), None, &Message::new("a", &payload));
            }
            feed.flush(now, &pacer);
            pacer.end_turn(feed.is_catching_up(), !is_alone);
            if millisecond % 2 == 0 {
                mailbox.lock().pop();
            }
        }
        (f64::from(held) / MILLISECONDS as f64, feed.dropped.0)
    }

    #[test]
    fn a_lone_subscriber_sets_the_pace_and_misses_nothing() {
        assert_eq!(overload(true).1, 0);
    }

    #[test]
    fn a_subscriber_that_stays_slow_gets_gaps_rather_than_hold_others_back() {
        let (held, dropped) = overload(false);
        assert!(held < 0.3 && dropped > 0, "held for {held} of the time, dropped {dropped}");
    }
}

//! The shard's end of a publisher.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering, fence};
use std::task;

use crossbeam::queue::ArrayQueue;
use rtrb::Consumer;

use super::service::Feeds;
use super::wait;
use crate::gossip::{Messages, Producer, PublishError};
use crate::shard::{Context, Published};

pub(super) struct Signals {
    pub is_closed: AtomicBool,
    /// Whether [`Signals::accepted`] will grow no more.
    pub is_cut_off: AtomicBool,
    /// Counted in bytes that went through the ring: how far a flush waits for, and how far the
    /// cluster has accepted.
    pub wanted: AtomicU64,
    pub accepted: AtomicU64,
    /// Why a retained message was refused, until a flush has said so.
    pub refusal: ArrayQueue<PublishError>,
    /// The task that waits for room in the ring, or for a flush.
    pub task: ArrayQueue<task::Waker>,
}

pub(super) struct Intake {
    /// It holds whole records, each with its subject.
    ring: Consumer<u8>,
    signals: Arc<Signals>,
    pub producer: Producer,
    /// The feed that is told when nobody hears a request, if this is a requester's.
    pub inbox: Option<u32>,
    /// What was last taken from the ring, of which `published` bytes are done.
    records: Vec<u8>,
    published: usize,
    /// The bytes that have been published in all.
    total: u64,
    /// The producer and that total as they were when a flush began to wait for the cluster.
    mark: Option<(Producer, u64)>,
}

/// How far a turn got.
pub(super) struct Progress {
    /// Whether it stopped with more that could be published at once.
    pub has_more: bool,
    /// Messages that came too late for a lane that was leaving.
    pub refused: u64,
}

impl Intake {
    pub fn new(ring: Consumer<u8>) -> Self {
        let signals = Signals {
            is_closed: false.into(),
            is_cut_off: false.into(),
            wanted: 0.into(),
            accepted: 0.into(),
            refusal: ArrayQueue::new(1),
            task: ArrayQueue::new(1),
        };
        let (signals, producer) = (Arc::new(signals), Producer::default());
        Self {
            ring,
            signals,
            producer,
            inbox: None,
            records: Vec::new(),
            published: 0,
            total: 0,
            mark: None,
        }
    }

    pub fn signals(&self) -> Arc<Signals> {
        self.signals.clone()
    }

    /// The bytes that were accepted and are not yet published, and the most that they can be.
    pub fn backlog(&self) -> (usize, usize) {
        (self.ring.slots() + self.records.len() - self.published, 2 * self.ring.buffer().capacity())
    }

    pub fn is_empty(&self) -> bool {
        self.published == self.records.len() && self.ring.is_empty()
    }

    /// Whether the publisher is gone, and all that it wrote is published.
    pub fn is_finished(&self) -> bool {
        self.ring.is_abandoned() && {
            // Makes the publisher's last writes visible.
            fence(Ordering::Acquire);
            self.is_empty()
        }
    }

    /// Has the publisher refuse further messages.
    pub fn close(&self) {
        self.signals.is_closed.store(true, Ordering::Relaxed);
        self.wake_publisher();
    }

    fn wake_publisher(&self) {
        fence(Ordering::SeqCst);
        wait::wake(self.signals.task.pop());
    }

    /// Publishes what is waiting, and hands each fresh message to `feeds` too, until they are behind.
    pub fn publish(&mut self, cx: &mut Context<'_>, feeds: &mut Feeds) -> Progress {
        if self.published == self.records.len() {
            self.refill();
        }
        let (mut records, mut refused, mut requester) = (&self.records[self.published..], 0, None);
        // Requests go one at a time, since it is only those that no feed here hears that are in doubt.
        if let Some(inbox) = self.inbox
            && let Some(request) = Messages::new(records, 0).next()
        {
            records = &records[..request.record_len(true)];
            requester = (!feeds.has_plain(request.subject)).then_some(inbox.into());
        }
        let advance =
            cx.publish_records(&mut self.producer, records, requester, |cx, message, outcome| {
                match outcome {
                    Ok(_) => {}
                    Err(error @ (PublishError::StoreFull | PublishError::BadTtl)) => {
                        self.signals.refusal.force_push(error);
                    }
                    Err(_) => refused += 1,
                }
                match outcome {
                    Ok(Published::Fresh) => feeds.deliver_own(cx, message, None),
                    Ok(Published::Unheard) => feeds.deliver_own(cx, message, requester),
                    Ok(Published::Repeat) | Err(_) => true,
                }
            });
        self.published += advance.bytes;
        self.total += advance.bytes as u64;
        if refused > 0 {
            self.cut_off();
        }
        Progress { has_more: !advance.is_busy && !self.is_empty(), refused }
    }

    /// Ends a flush, once the cluster has accepted all that came before it.
    pub fn confirm(&mut self, cx: &mut Context<'_>) {
        let Signals { wanted, accepted, is_cut_off, .. } = &*self.signals;
        let wanted = wanted.load(Ordering::Relaxed);
        while wanted > accepted.load(Ordering::Relaxed)
            && wanted <= self.total
            && !is_cut_off.load(Ordering::Relaxed)
        {
            self.mark.get_or_insert((self.producer, self.total));
            let Some((_, total)) = self.mark.take_if(|(it, _)| cx.is_accepted(it)) else { break };
            accepted.store(total, Ordering::Release);
            self.wake_publisher();
        }
    }

    fn cut_off(&self) {
        self.signals.is_cut_off.store(true, Ordering::Release);
        self.close();
    }

    fn refill(&mut self) {
        let Ok(chunk) = self.ring.read_chunk(self.ring.slots()) else { return };
        if chunk.is_empty() {
            return;
        }
        let (first, second) = chunk.as_slices();
        self.records.clear();
        self.records.extend_from_slice(first);
        self.records.extend_from_slice(second);
        self.published = 0;
        chunk.commit_all();
        self.wake_publisher();
    }
}

impl Drop for Intake {
    fn drop(&mut self) {
        self.cut_off();
    }
}

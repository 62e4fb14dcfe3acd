//! The program's end of a subscription.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{RecvTimeoutError, TryRecvError};
use std::task::{self, Poll};
use std::time::{Duration, Instant};

use super::OwnedEvent;
use super::feed::{Feed, Item, Mailbox};
use super::neighbors::Change;
use super::wait::{block_on, block_until};
use crate::gossip::batch::{Batch, Cursor};
use crate::gossip::{DownReason, Gap, Message, NodeId, Peer, Position};
use crate::io::Waker;

/// What a subscriber gets. It borrows from the [`Subscription`] until the next is asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[expect(clippy::large_enum_variant, reason = "a box would keep it from being `Copy`")]
pub enum Event<'a> {
    /// A message on a subject that the pattern covers.
    Message {
        /// The node on which it was published.
        origin: NodeId,
        /// The message.
        message: Message<'a>,
    },
    /// Messages were missed at this point: the cluster could not supply some that the pattern may
    /// cover, or this subscription's buffer had no room for them.
    Gap(Gap),
    /// The node has a link to this peer, and had none. A new subscription starts with one of these
    /// for each peer that is linked already.
    NeighborUp(&'a Peer),
    /// The node's last link to this peer ended.
    NeighborDown(&'a Peer, DownReason),
}

/// A stream of [`Event`]s. [`Node::subscribe`](crate::Node::subscribe) makes one; dropping it
/// unsubscribes. When the node stops, it yields what it still holds, and ends.
///
/// A subscriber that falls behind holds publishers back for a while, as a NATS client does. After
/// that, what does not fit its buffer is reported to it as a gap.
///
/// ```
/// # use bruit::{Config, Event, Message, Node};
/// # let node = Node::start(Config::ephemeral())?;
/// let mut orders = node.subscribe("orders.>")?;
/// node.publisher()?.publish(Message::new("orders.new", b"a kettle"))?;
/// node.shutdown(std::time::Duration::from_secs(5));
///
/// let mut payloads = Vec::new();
/// while let Some(event) = orders.recv() {
///     match event {
///         Event::Message { message, .. } => payloads.push(message.payload.to_vec()),
///         Event::Gap(gap) => eprintln!("missed {:?} from {:?}", gap.missed, gap.origin),
///         _ => {}
///     }
/// }
/// assert_eq!(payloads, [b"a kettle"]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Subscription {
    mailbox: Arc<Mailbox>,
    shard: Waker,
    batch: Batch,
    /// While there is one, it is read in place of the batch.
    shared: Option<Arc<Batch>>,
    cursor: Cursor,
    change: Option<Box<Change>>,
    is_change_unread: bool,
}

impl Subscription {
    pub(super) fn new(pattern: &str, buffer: usize, shard: Waker) -> (Self, Feed) {
        let mailbox = Arc::<Mailbox>::default();
        let feed = Feed::new(mailbox.clone(), pattern, buffer);
        let (batch, cursor) = Default::default();
        (
            Self {
                mailbox,
                shard,
                batch,
                shared: None,
                cursor,
                change: None,
                is_change_unread: false,
            },
            feed,
        )
    }

    /// Blocks until the next event. `None` means that the node has stopped.
    #[inline]
    pub fn recv(&mut self) -> Option<Event<'_>> {
        if !self.has_event() {
            block_on(self.fetched());
        }
        self.next_event()
    }

    /// As [`Subscription::recv`], for at most `timeout`.
    #[inline]
    pub fn recv_timeout(&mut self, timeout: Duration) -> Result<Event<'_>, RecvTimeoutError> {
        if !self.has_event() {
            let deadline = Instant::now().checked_add(timeout);
            block_until(deadline, self.fetched()).ok_or(RecvTimeoutError::Timeout)?;
        }
        self.next_event().ok_or(RecvTimeoutError::Disconnected)
    }

    /// The next event, if there is one already.
    #[inline]
    pub fn try_recv(&mut self) -> Result<Event<'_>, TryRecvError> {
        if !self.has_event() && self.fetch(None).is_pending() {
            return Err(TryRecvError::Empty);
        }
        self.next_event().ok_or(TryRecvError::Disconnected)
    }

    /// As [`Subscription::recv`], on any runtime. If it is cancelled, no event is lost.
    #[inline]
    pub async fn recv_async(&mut self) -> Option<Event<'_>> {
        if !self.has_event() {
            self.fetched().await;
        }
        self.next_event()
    }

    /// Unsubscribes, but goes on yielding what it was given until then, and ends after that. A member
    /// of a queue group that reads to that end leaves no job undone.
    pub fn drain(&mut self) {
        self.mailbox.is_abandoned.store(true, Ordering::Relaxed);
        self.shard.wake();
    }

    /// Where the last message that it yielded stands in its stream, which is the same at every
    /// node. `None` if that message was published on this node.
    pub fn position(&self) -> Option<Position> {
        self.cursor.position
    }

    #[inline]
    fn has_event(&self) -> bool {
        self.cursor.has_more(self.shared.as_deref().unwrap_or(&self.batch)) || self.is_change_unread
    }

    #[inline]
    fn next_event(&mut self) -> Option<Event<'_>> {
        match self.cursor.next(self.shared.as_deref().unwrap_or(&self.batch)) {
            Some(Ok((origin, message))) => Some(Event::Message { origin, message }),
            Some(Err(gap)) => Some(Event::Gap(*gap)),
            None if std::mem::take(&mut self.is_change_unread) => match self.change.as_deref()? {
                Change { peer, down: None } => Some(Event::NeighborUp(peer)),
                Change { peer, down: Some(reason) } => Some(Event::NeighborDown(peer, *reason)),
            },
            None => None,
        }
    }

    fn fetched(&mut self) -> impl Future<Output = ()> {
        poll_fn(|cx| self.fetch(Some(cx.waker())))
    }

    /// Takes the next item. It is ready without one if the node has stopped.
    fn fetch(&mut self, task: Option<&task::Waker>) -> Poll<()> {
        let mut queue = self.mailbox.lock();
        match queue.pop() {
            Some(Item::Batch(batch)) => {
                queue.recycle(std::mem::replace(&mut self.batch, batch));
                (self.shared, self.cursor) = (None, self.cursor.restart());
            }
            Some(Item::Shared(batch)) => {
                (self.shared, self.cursor) = (Some(batch), self.cursor.restart())
            }
            Some(Item::Change(change)) => {
                (self.change, self.is_change_unread) = (Some(change), true)
            }
            None if queue.is_closed => return Poll::Ready(()),
            None => {
                queue.task = task.cloned();
                return Poll::Pending;
            }
        }
        let wakes_shard = queue.is_shard_due();
        drop(queue);
        if wakes_shard {
            self.shard.wake();
        }
        Poll::Ready(())
    }
}

/// Each event is copied, which [`Subscription::recv_async`] avoids.
impl futures_core::Stream for Subscription {
    type Item = OwnedEvent;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Option<OwnedEvent>> {
        if !self.has_event() {
            task::ready!(self.fetch(Some(cx.waker())));
        }
        Poll::Ready(self.next_event().map(OwnedEvent::from))
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.drain();
    }
}

impl fmt::Debug for Subscription {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Subscription").finish_non_exhaustive()
    }
}

//! The program's end of publishing.

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use rtrb::{Producer, RingBuffer};

use super::intake::{Intake, Signals};
use super::wait::{block_on, block_until};
use crate::client::{header_key, is_subject};
use crate::gossip::message::{MAX_KEY, MAX_SUBJECT};
use crate::gossip::subject::RESERVED_PREFIX;
use crate::gossip::{self, Message};
use crate::io::Waker;

/// A batch goes to the shard in pieces of about this size, so that both threads work at once.
const PIECE_BYTES: usize = 32 << 10;
/// What a record can take beyond its payload and headers.
const RECORD_OVERHEAD: usize = 2 * MAX_SUBJECT + MAX_KEY + 16;
const MIN_RING_BYTES: usize = 256 << 10;

/// Why a message was not published.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PublishError {
    /// The cluster takes no more just now. Only [`Publisher::try_publish`] says so: the others wait.
    #[error("the cluster cannot take more just now")]
    Busy,
    /// Payload and headers exceed the limit.
    #[error("the message exceeds the limit of {limit} bytes")]
    TooLarge {
        /// The limit in bytes.
        limit: usize,
    },
    /// The subject or the reply subject is malformed.
    #[error("a subject is up to 1,024 bytes of dot-separated words, without spaces or wildcards")]
    BadSubject,
    /// The subject begins with `$BRUIT.`.
    #[error("only the node may publish on $BRUIT.>")]
    ReservedSubject,
    /// The key has more than 1,024 bytes.
    #[error("a key has at most 1,024 bytes")]
    KeyTooLong,
    /// The headers are not a NATS header block.
    #[error("headers must be a NATS header block, from NATS/1.0 through its closing blank line")]
    BadHeaders,
    /// A retained message found the store full, and was not published. The next flush says so.
    #[error("the store of retained values is full")]
    StoreFull,
    /// A retained message had a `Bruit-TTL` that cannot be read, and was not published. The next
    /// flush says so.
    #[error("Bruit-TTL must be a time from 1ms to 49d")]
    BadTtl,
    /// The node is shutting down, or has stopped. If that began during the call, some or all of
    /// its messages may have been published.
    #[error("the node is shutting down")]
    Closed,
    /// [`Publisher::flush`] ran out of time. The messages are still on their way.
    #[error("the cluster has not accepted the messages yet")]
    TimedOut,
}

/// Publishes messages, which keep their order. [`Node::publisher`](crate::Node::publisher) makes one.
///
/// A message is on its way when the call returns: both dropping the publisher and
/// [`Node::shutdown`](crate::Node::shutdown) still send it. After [`Publisher::flush`], a crash of
/// this node cannot lose it either.
///
/// ```
/// # use bruit::{Config, Message, Node};
/// # let node = Node::start(Config::ephemeral())?;
/// let mut publisher = node.publisher()?;
/// publisher.publish(Message::new("orders.new", b"a kettle"))?;
/// publisher.publish_batch(&[
///     Message::new("orders.paid", b"19.90").with_key(b"payment-7"),
///     Message::new("orders.sent", b"by post"),
/// ])?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Publisher {
    ring: Producer<u8>,
    signals: Arc<Signals>,
    shard: Waker,
    payload_limit: usize,
    /// The records that are about to go into the ring.
    piece: Vec<u8>,
    /// The last subject that passed its check.
    known_subject: Vec<u8>,
    /// The bytes that have gone into the ring.
    sent: u64,
}

impl Publisher {
    pub(super) fn new(payload_limit: usize, shard: Waker) -> (Self, Intake) {
        let largest_piece = PIECE_BYTES + RECORD_OVERHEAD + payload_limit;
        let (ring, consumer) = RingBuffer::new(largest_piece.max(MIN_RING_BYTES));
        let intake = Intake::new(consumer);
        let (signals, piece, known_subject) = (intake.signals(), Vec::new(), Vec::new());
        (Self { ring, signals, shard, payload_limit, piece, known_subject, sent: 0 }, intake)
    }

    /// Publishes a message, and blocks while the cluster takes no more.
    pub fn publish(&mut self, message: Message<'_>) -> Result<(), PublishError> {
        match self.try_publish(message) {
            Err(PublishError::Busy) => block_on(poll_fn(|cx| self.poll_send(cx))),
            result => result,
        }
    }

    /// Publishes messages in order, at less cost for each. If any is malformed, none is published.
    pub fn publish_batch(&mut self, messages: &[Message<'_>]) -> Result<(), PublishError> {
        block_on(self.publish_batch_async(messages))
    }

    /// Publishes a message, or says [`PublishError::Busy`] at once.
    pub fn try_publish(&mut self, message: Message<'_>) -> Result<(), PublishError> {
        self.check(&message)?;
        self.encode(&[message]);
        self.try_send()
    }

    /// As [`Publisher::publish`], on any runtime. If it is cancelled, nothing was published.
    pub async fn publish_async(&mut self, message: Message<'_>) -> Result<(), PublishError> {
        self.publish_batch_async(&[message]).await
    }

    /// As [`Publisher::publish_batch`], on any runtime. If it is cancelled, the first of the
    /// messages may have been published.
    pub async fn publish_batch_async(
        &mut self,
        mut messages: &[Message<'_>],
    ) -> Result<(), PublishError> {
        messages.iter().try_for_each(|message| self.check(message))?;
        while !messages.is_empty() {
            messages = &messages[self.encode(messages)..];
            poll_fn(|cx| self.poll_send(cx)).await?;
        }
        Ok(())
    }

    /// Waits until the cluster has accepted all that was published so far: a neighbour holds it, if
    /// the node has one. That takes a round trip.
    pub fn flush(&mut self, timeout: Duration) -> Result<(), PublishError> {
        let deadline = Instant::now().checked_add(timeout);
        block_until(deadline, self.flush_async()).unwrap_or(Err(PublishError::TimedOut))
    }

    /// As [`Publisher::flush`], on any runtime and without a time limit. It can be cancelled.
    pub async fn flush_async(&mut self) -> Result<(), PublishError> {
        let Signals { wanted, accepted, is_cut_off, refusal, task, .. } = &*self.signals;
        let sent = self.sent;
        if wanted.swap(sent, Ordering::Relaxed) < sent {
            self.shard.wake();
        }
        poll_fn(|cx| {
            task.force_push(cx.waker().clone());
            // Pairs with the intake's fence, as in `poll_send`.
            fence(Ordering::SeqCst);
            let is_cut_off = is_cut_off.load(Ordering::Acquire);
            match accepted.load(Ordering::Acquire) >= sent {
                true => Poll::Ready(match refusal.pop() {
                    None => Ok(()),
                    Some(gossip::PublishError::BadTtl) => Err(PublishError::BadTtl),
                    Some(_) => Err(PublishError::StoreFull),
                }),
                false if is_cut_off => Poll::Ready(Err(PublishError::Closed)),
                false => Poll::Pending,
            }
        })
        .await
    }

    #[inline]
    fn check(&mut self, message: &Message<'_>) -> Result<(), PublishError> {
        if message.subject.is_empty() || message.subject != self.known_subject {
            if !is_subject(message.subject) {
                return Err(PublishError::BadSubject);
            }
            if message.subject.starts_with(RESERVED_PREFIX.as_bytes()) {
                return Err(PublishError::ReservedSubject);
            }
            message.subject.clone_into(&mut self.known_subject);
        }
        if message.size() > self.payload_limit {
            Err(PublishError::TooLarge { limit: self.payload_limit })
        } else if !message.reply.is_empty() && !is_subject(message.reply) {
            Err(PublishError::BadSubject)
        } else if message.key.len() > MAX_KEY {
            Err(PublishError::KeyTooLong)
        } else if !message.headers.is_empty()
            && header_key(message.headers).is_none_or(|key| key.len() > MAX_KEY)
        {
            Err(PublishError::BadHeaders)
        } else {
            Ok(())
        }
    }

    /// Makes a piece of the first of `messages`, and says how many it took.
    #[inline]
    fn encode(&mut self, messages: &[Message<'_>]) -> usize {
        self.piece.clear();
        let mut count = 0;
        for mut message in messages.iter().copied() {
            // The header is the key here too, as it is for a NATS client.
            if message.key.is_empty() && !message.headers.is_empty() {
                message.key = header_key(message.headers).unwrap_or_default();
            }
            message.write_record(true, &mut self.piece);
            count += 1;
            if self.piece.len() >= PIECE_BYTES {
                break;
            }
        }
        count
    }

    #[inline]
    fn try_send(&mut self) -> Result<(), PublishError> {
        self.check_open()?;
        self.ring.push_entire_slice(&self.piece).map_err(|_| PublishError::Busy)?;
        self.sent += self.piece.len() as u64;
        // Waking orders this thread with the shard's turns. If the intake is still open afterwards,
        // every turn after the one that closes it sees the piece.
        self.shard.wake();
        self.check_open()
    }

    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), PublishError>> {
        match self.try_send() {
            Err(PublishError::Busy) => {}
            result => return Poll::Ready(result),
        }
        self.signals.task.force_push(cx.waker().clone());
        // Pairs with the intake's fences: either this sees its change, or it sees the task.
        fence(Ordering::SeqCst);
        match self.try_send() {
            Err(PublishError::Busy) => Poll::Pending,
            result => Poll::Ready(result),
        }
    }

    #[inline]
    fn check_open(&self) -> Result<(), PublishError> {
        if self.signals.is_closed.load(Ordering::Relaxed) {
            Err(PublishError::Closed)
        } else {
            Ok(())
        }
    }
}

impl fmt::Debug for Publisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Publisher").finish_non_exhaustive()
    }
}

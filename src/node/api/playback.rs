//! The program's end of a subscription that can be resumed.

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, TryRecvError};
use std::task::{self, Poll};
use std::time::{Duration, Instant};

use crossbeam::queue::ArrayQueue;

use super::wait::{self, block_on, block_until};
use super::{Error, Event, Unresponsive};
use crate::client::playback::{self, Source, Start};
use crate::gossip::Position;
use crate::shard::Clock;

/// A subscription that can begin in the past, and has a cursor from which another can go on, at any
/// node. [`Node::playback`](crate::Node::playback) makes one. It yields messages and gaps.
///
/// It reads from retention at its own pace, so it holds no publisher back, and gets a gap if it falls
/// further behind than that reaches.
///
/// ```
/// # use bruit::{Config, Event, Message, Node, Start};
/// # let node = Node::start(Config::ephemeral())?;
/// let cursor = node.playback("orders.>", Start::Now)?.cursor().expect("nothing is unread");
/// node.publisher()?.publish(Message::new("orders.new", b"a kettle"))?;
///
/// let mut orders = node.playback("orders.>", Start::Cursor(&cursor))?;
/// let Some(Event::Message { message, .. }) = orders.recv() else { panic!("it was missed") };
/// assert_eq!(message.payload, b"a kettle");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Playback {
    playback: playback::Playback,
    task: Arc<ArrayQueue<task::Waker>>,
    clock: Clock,
}

impl Playback {
    pub(super) fn open(
        source: &Arc<Source>,
        clock: Clock,
        pattern: &str,
        start: Start<'_>,
    ) -> Result<Self, Error> {
        let task = Arc::new(ArrayQueue::new(1));
        let waiting = task.clone();
        let wake = Arc::new(move || wait::wake(waiting.pop()));
        let mut playback =
            playback::Playback::open(source, clock.now(), pattern.as_bytes(), start, wake)?;
        block_on(poll_fn(|cx| {
            task.force_push(cx.waker().clone());
            match playback.fetch(clock.now()) {
                Err(error) => Poll::Ready(Err(Error::from(error))),
                _ if playback.is_open() => Poll::Ready(Ok(())),
                _ if playback.is_over() => Poll::Ready(Err(Unresponsive { shard: 0 }.into())),
                _ => Poll::Pending,
            }
        }))?;
        Ok(Self { playback, task, clock })
    }

    /// Blocks until the next event. `None` means that the node has stopped.
    #[inline]
    pub fn recv(&mut self) -> Option<Event<'_>> {
        if !self.playback.has_next() {
            block_on(self.fetched());
        }
        self.next_event()
    }

    /// As [`Playback::recv`], for at most `timeout`.
    #[inline]
    pub fn recv_timeout(&mut self, timeout: Duration) -> Result<Event<'_>, RecvTimeoutError> {
        if !self.playback.has_next() {
            block_until(Instant::now().checked_add(timeout), self.fetched())
                .ok_or(RecvTimeoutError::Timeout)?;
        }
        self.next_event().ok_or(RecvTimeoutError::Disconnected)
    }

    /// The next event, if there is one already.
    #[inline]
    pub fn try_recv(&mut self) -> Result<Event<'_>, TryRecvError> {
        if !self.playback.has_next() && self.fetch().is_pending() {
            return Err(TryRecvError::Empty);
        }
        self.next_event().ok_or(TryRecvError::Disconnected)
    }

    /// As [`Playback::recv`], on any runtime. If it is cancelled, no event is lost.
    #[inline]
    pub async fn recv_async(&mut self) -> Option<Event<'_>> {
        if !self.playback.has_next() {
            self.fetched().await;
        }
        self.next_event()
    }

    /// Stands for the place after the last event that it has yielded. With many origins it is shortest
    /// when no event is waiting.
    ///
    /// There is none while a gap at the very start is unread, or while it is catching up on more than
    /// about 50,000 origins. Keep the one from before.
    pub fn cursor(&mut self) -> Option<String> {
        _ = self.fetch();
        self.playback.cursor(self.clock.now())
    }

    /// Where the last message that it yielded stands in its stream, which is the same at every node.
    pub fn position(&self) -> Option<Position> {
        self.playback.position()
    }

    #[inline]
    fn next_event(&mut self) -> Option<Event<'_>> {
        Some(match self.playback.next()? {
            Ok((origin, message)) => Event::Message { origin, message },
            Err(gap) => Event::Gap(*gap),
        })
    }

    fn fetched(&mut self) -> impl Future<Output = ()> {
        poll_fn(|cx| {
            self.task.force_push(cx.waker().clone());
            self.fetch()
        })
    }

    /// It is ready without an event if the node has stopped.
    fn fetch(&mut self) -> Poll<()> {
        let is_over = self.playback.is_over();
        if self.playback.fetch(self.clock.now()) != Ok(false) || is_over {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    }
}

impl fmt::Debug for Playback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Playback").finish_non_exhaustive()
    }
}

//! Publishers and subscribers that speak NATS, each on a thread of its own.

use std::io::ErrorKind;
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result};

use super::check::{Checker, Stamp, Tally};
use super::schedule::{Latency, Schedule, now};
use crate::client::{GAP_SUBJECT, Login, Session, SessionError};
use crate::gossip::Message;
use crate::time::Tick;

/// A publisher reads the clock once for about this many bytes.
const BURST_BYTES: usize = 32 << 10;
/// How often a publisher reads its connection, where the server's pings wait for an answer.
const LISTEN_INTERVAL: Duration = Duration::from_secs(1);

/// What a publisher sends.
#[derive(Clone, Debug)]
pub struct Content {
    /// The subjects, which messages take in turn.
    pub subjects: Arc<[String]>,
    /// The payload sizes and header blocks, which messages take in turn.
    pub shapes: Arc<[(usize, &'static [u8])]>,
    /// Whether each message has a key of its own.
    pub is_keyed: bool,
}

impl Content {
    /// Payloads of `size` bytes on one subject.
    pub fn new(subject: &str, size: usize) -> Self {
        let shapes = [(size, &[][..])].into();
        Self { subjects: [subject.to_owned()].into(), shapes, is_keyed: false }
    }

    /// The longest message.
    pub fn max_size(&self) -> usize {
        self.sizes().max().unwrap_or(0)
    }

    /// How long messages are on average.
    pub fn mean_size(&self) -> usize {
        self.sizes().sum::<usize>() / self.shapes.len()
    }

    fn sizes(&self) -> impl Iterator<Item = usize> {
        self.shapes.iter().map(|(size, headers)| size + headers.len())
    }
}

/// Sends stamped messages on a schedule.
pub struct Publisher {
    state: Arc<PublisherState>,
    thread: Option<JoinHandle<Result<Schedule, SessionError>>>,
    stream: TcpStream,
}

#[derive(Default)]
struct PublisherState {
    sent: AtomicU64,
    /// It waits once it has sent this many.
    limit: AtomicU64,
    must_stop: AtomicBool,
}

impl Publisher {
    /// Starts to publish payloads of `size` bytes, as publisher number `origin`.
    pub fn start(
        stream: TcpStream,
        subject: &str,
        origin: u32,
        size: usize,
        schedule: Schedule,
    ) -> Result<Self> {
        Self::start_with(stream, Content::new(subject, size), origin, schedule, u64::MAX)
    }

    /// Starts to publish `content`, and waits after `limit` messages for [`Publisher::allow`].
    pub fn start_with(
        stream: TcpStream,
        content: Content,
        origin: u32,
        schedule: Schedule,
        limit: u64,
    ) -> Result<Self> {
        Self::start_over(stream, &Login::default(), content, origin, schedule, limit)
    }

    /// As [`Publisher::start_with`], over the transport that `login` asks for.
    pub fn start_over(
        stream: TcpStream,
        login: &Login,
        content: Content,
        origin: u32,
        schedule: Schedule,
        limit: u64,
    ) -> Result<Self> {
        let session = Session::open(stream.try_clone()?, login)?;
        let state = Arc::new(PublisherState { limit: limit.into(), ..PublisherState::default() });
        let shared = Arc::clone(&state);
        let work = move || publish(session, &content, origin, schedule, &shared);
        let thread = std::thread::Builder::new().name("publisher".into()).spawn(work)?;
        Ok(Self { state, thread: Some(thread), stream })
    }

    /// Raises the number of messages after which it waits.
    pub fn allow(&self, limit: u64) {
        self.state.limit.store(limit, Ordering::Relaxed);
        self.thread.iter().for_each(|thread| thread.thread().unpark());
    }

    /// How many messages it has written so far.
    pub fn sent(&self) -> u64 {
        self.state.sent.load(Ordering::Relaxed)
    }

    /// Ends their runs now, all together, and then waits as [`Publisher::finish`] does.
    pub fn stop_all(publishers: impl IntoIterator<Item = Self>) -> Result<Vec<Schedule>> {
        let publishers = Vec::from_iter(publishers);
        publishers.iter().for_each(|each| each.state.must_stop.store(true, Ordering::Relaxed));
        publishers.into_iter().map(Self::finish).collect()
    }

    /// Waits until the run is over and the server has accepted all that the schedule counts as sent.
    pub fn finish(mut self) -> Result<Schedule> {
        let thread = self.thread.take().expect("only this takes it");
        thread.join().expect("the publisher does not panic").context("a publisher failed")
    }
}

impl Drop for Publisher {
    fn drop(&mut self) {
        // The thread ends at its next write. This fails only if the connection has ended already.
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}

fn publish(
    mut session: Session<TcpStream>,
    content: &Content,
    origin: u32,
    mut schedule: Schedule,
    state: &PublisherState,
) -> Result<Schedule, SessionError> {
    let (mut buffer, mut digits) = (vec![0; content.max_size()], itoa::Buffer::new());
    let burst = BURST_BYTES.div_ceil(content.mean_size()) as u64;
    let (mut subjects, mut shapes) =
        (in_turn(&content.subjects, origin), in_turn(&content.shapes, origin));
    let mut listened = now();
    while !state.must_stop.load(Ordering::Relaxed) {
        let time = now();
        let limit = state.limit.load(Ordering::Relaxed);
        let mut room = limit.saturating_sub(schedule.sent()).min(burst);
        while let Some(scheduled) = schedule.due(time).filter(|_| room > 0) {
            let (size, headers) = shapes.next().copied().unwrap_or_default();
            let payload = &mut buffer[..size];
            Stamp { origin, number: schedule.sent(), scheduled }.write(payload);
            let key = if content.is_keyed {
                digits.format(schedule.sent() << 24 | u64::from(origin))
            } else {
                ""
            };
            let subject = subjects.next().map_or("", String::as_str);
            session.publish(&Message {
                headers,
                key: key.as_bytes(),
                ..Message::new(subject, payload)
            })?;
            schedule.advance();
            room -= 1;
        }
        session.flush()?;
        state.sent.store(schedule.sent(), Ordering::Relaxed);
        if schedule.is_over(time) {
            break;
        }
        if time - listened > LISTEN_INTERVAL {
            listened = time;
            answer_pings(&mut session)?;
        }
        if schedule.sent() >= limit {
            std::thread::park_timeout(LISTEN_INTERVAL / 10);
        }
        std::thread::sleep((schedule.next_time() - now()).min(LISTEN_INTERVAL));
    }
    session.confirm()?;
    Ok(schedule)
}

/// Goes round `items` for ever. Each origin starts at a place of its own.
fn in_turn<T>(items: &[T], origin: u32) -> impl Iterator<Item = &T> {
    const STRIDE: usize = 7919;
    items[origin as usize * STRIDE % items.len()..].iter().chain(items.iter().cycle())
}

fn answer_pings(session: &mut Session<TcpStream>) -> Result<(), SessionError> {
    let stream = session.stream();
    stream.set_nonblocking(true).map_err(SessionError::Io)?;
    let is_quiet = stream.peek(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
    stream.set_nonblocking(false).map_err(SessionError::Io)?;
    if is_quiet { Ok(()) } else { session.receive(|_| {}) }
}

/// Receives and checks stamped messages until it is dropped.
pub struct Subscriber {
    seen: Arc<Mutex<Seen>>,
    stream: TcpStream,
}

/// What a subscriber has seen so far.
pub struct Seen {
    checker: Checker,
    /// When each origin was last heard.
    heard: Vec<Option<Tick>>,
    /// From each message's scheduled time to its arrival.
    pub latency: Latency,
    /// The longest wait between two messages of one origin.
    pub longest_pause: Duration,
    /// Gap notices.
    pub gaps: u64,
    /// The messages that those notices count.
    pub missed: u64,
    /// Why the connection ended, if it has.
    pub ended: Option<SessionError>,
}

impl Seen {
    /// The totals.
    pub fn tally(&self) -> Tally {
        self.checker.tally()
    }

    /// When the latest message arrived.
    pub fn last_arrival(&self) -> Option<Tick> {
        self.heard.iter().copied().max().flatten()
    }

    fn note(&mut self, time: Tick, message: &Message<'_>) {
        if message.subject == GAP_SUBJECT.as_bytes() {
            let gap: serde_json::Value =
                serde_json::from_slice(message.payload).unwrap_or_default();
            self.gaps += 1;
            self.missed += gap["missed"].as_u64().unwrap_or(0);
        } else if let Some(stamp) = self.checker.check(message.payload) {
            self.latency.record(stamp.scheduled, time);
            let before = self.heard[stamp.origin as usize].replace(time);
            if let Some(before) = before.filter(|before| *before != time) {
                self.longest_pause = self.longest_pause.max(time - before);
            }
        }
    }
}

impl Subscriber {
    /// Subscribes to `pattern` and to gap notices. Publishers are numbered `0..origins`.
    pub fn start(stream: TcpStream, pattern: &str, origins: u32) -> Result<Self> {
        Self::start_over(stream, &Login::default(), pattern, origins)
    }

    /// As [`Subscriber::start`], over the transport that `login` asks for.
    pub fn start_over(
        stream: TcpStream,
        login: &Login,
        pattern: &str,
        origins: u32,
    ) -> Result<Self> {
        let mut session = Session::open(stream.try_clone()?, login)?;
        session.subscribe(pattern)?;
        session.subscribe(GAP_SUBJECT)?;
        session.confirm()?;
        stream.set_read_timeout(None)?;
        let seen = Arc::new(Mutex::new(Seen {
            checker: Checker::new(origins),
            heard: vec![None; origins as usize],
            latency: Latency::default(),
            longest_pause: Duration::ZERO,
            gaps: 0,
            missed: 0,
            ended: None,
        }));
        let shared = Arc::clone(&seen);
        std::thread::Builder::new().name("subscriber".into()).spawn(move || {
            let error = loop {
                // The lock and the clock are taken once for each read, and only after it.
                let mut batch = None;
                let outcome = session.receive(|message| {
                    let (seen, time) = batch.get_or_insert_with(|| (lock(&shared), now()));
                    seen.note(*time, &message);
                });
                if let Err(error) = outcome {
                    break error;
                }
            };
            lock(&shared).ended = Some(error);
        })?;
        Ok(Self { seen, stream })
    }

    /// What it has seen. It receives nothing while this is held.
    pub fn seen(&self) -> MutexGuard<'_, Seen> {
        lock(&self.seen)
    }
}

impl Drop for Subscriber {
    fn drop(&mut self) {
        // This ends the thread's read. It fails only if the connection has ended already.
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}

fn lock(seen: &Mutex<Seen>) -> MutexGuard<'_, Seen> {
    seen.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

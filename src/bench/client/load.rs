//! The publishing thread and the subscribers' threads of `bruit bench client`.

use std::io::ErrorKind;
use std::net::TcpStream;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result};

use super::Args;
use crate::bench::check::{Checker, Stamp, Tally};
use crate::bench::progress::Progress;
use crate::bench::schedule::{Latency, Schedule, now};
use crate::client::{Session, SessionError};
use crate::gossip::Message;
use crate::time::Tick;

/// With no rate given, the publishers stay this many bytes ahead of the slowest subscriber at most,
/// so that no server has cause to cut one off.
const WINDOW: usize = 4 << 20;
/// The bytes published between two looks at the clock.
const BURST: usize = 128 << 10;
/// Roughly what the protocol adds to a payload.
const OVERHEAD: usize = 32;
const NAP: Duration = Duration::from_micros(200);
const POLL: Duration = Duration::from_millis(50);
/// After this much silence at the end, what has not come is lost.
const QUIET: Duration = Duration::from_secs(3);

/// The subjects of one run, which no other run on the same server shares.
pub(super) struct Subjects {
    prefix: String,
    all: Vec<String>,
}

impl Subjects {
    pub fn new(count: u32) -> Self {
        let prefix = format!("{:06x}", rand::random::<u32>() >> 8);
        let all = (0..count).map(|number| format!("{prefix}.m.{number}")).collect();
        Self { prefix, all }
    }

    pub fn pattern(&self) -> String {
        if let [only] = &self.all[..] { only.clone() } else { format!("{}.m.*", self.prefix) }
    }

    /// A pattern that begins like the run's subjects and matches none. One in four has a wildcard.
    pub fn near_miss(&self, number: usize) -> String {
        let middle = if number % 4 == 3 { "*" } else { "m" };
        format!("{}.{middle}.idle{number}", self.prefix)
    }

    pub fn probe(&self) -> String {
        format!("{}.probe", self.prefix)
    }
}

pub(super) struct Outcome {
    pub offered: u64,
    pub accepted: u64,
    pub tally: Tally,
    pub latency: Latency,
    /// From the first message sent to the last one received.
    pub elapsed: Duration,
}

pub(super) fn run(
    args: &Args,
    subjects: &Subjects,
    mut publishers: Vec<Session<TcpStream>>,
    subscribers: Vec<Session<TcpStream>>,
) -> Result<Outcome> {
    let reached: Vec<_> = subscribers.iter().map(|_| AtomicU64::new(0)).collect();
    let total = OnceLock::new();
    let start = now();
    let mut schedule = Schedule::new(start, args.common.duration, args.common.rate);
    std::thread::scope(|scope| {
        let mut threads = Vec::new();
        for (session, reached) in subscribers.into_iter().zip(&reached) {
            threads.push(scope.spawn(|| subscribe(args.traffic.origins, session, reached, &total)));
        }
        let published = publish(args, subjects, &mut publishers, &mut schedule, &reached);
        let accepted = *total.get_or_init(|| schedule.sent());
        let (mut tally, mut latency, mut end) = (Tally::default(), Latency::default(), start);
        for thread in threads {
            let received = thread.join().expect("a subscriber does not panic");
            let (its_tally, its_latency, its_end) = received.context("a subscriber failed")?;
            (tally, end) = (tally + its_tally, end.max(its_end));
            latency.merge(&its_latency);
        }
        published.context("a publisher failed")?;
        Ok(Outcome { offered: schedule.offered(), accepted, tally, latency, elapsed: end - start })
    })
}

fn publish(
    args: &Args,
    subjects: &Subjects,
    publishers: &mut [Session<TcpStream>],
    schedule: &mut Schedule,
    reached: &[AtomicU64],
) -> Result<()> {
    let progress = Progress::start("publishing", args.common.duration);
    let in_bytes = |bytes: usize| bytes.div_ceil(args.traffic.payload + OVERHEAD) as u64;
    let window = if args.common.rate.is_some() { u64::MAX } else { in_bytes(WINDOW) + 1 };
    let mut payload = vec![0; args.traffic.payload];
    let mut subjects = subjects.all.iter().cycle();
    let (mut origin, mut number, mut key) = (0, 0, itoa::Buffer::new());
    let (mut next_report, give_up) = (Tick::ZERO, now() + args.common.duration + POLL);
    loop {
        let time = now();
        let slowest = reached.iter().map(|each| each.load(Relaxed)).min().unwrap_or(0);
        let (before, allowed) = (schedule.sent(), slowest.saturating_add(window));
        while schedule.sent() < allowed.min(before + in_bytes(BURST))
            && let Some(scheduled) = schedule.due(time)
            && let Some(subject) = subjects.next()
        {
            Stamp { origin, number, scheduled }.write(&mut payload);
            let key = if args.keyed { key.format(schedule.sent()) } else { "" };
            let message = Message::new(subject, &payload).with_key(key.as_bytes());
            publishers[origin as usize].publish(&message)?;
            schedule.advance();
            origin += 1;
            if origin == args.traffic.origins {
                (origin, number) = (0, number + 1);
            }
        }
        publishers.iter_mut().try_for_each(Session::flush)?;
        if time >= next_report {
            progress.show_rate(schedule.sent());
            next_report = time + POLL;
        }
        // What fell due before the end is still sent, unless the run is far behind.
        let is_owing = schedule.due(time).is_some() && time < give_up;
        if schedule.is_over(time) && !is_owing {
            return Ok(publishers.iter_mut().try_for_each(Session::confirm)?);
        }
        if schedule.sent() == before {
            let until_due = args.common.rate.map(|_| schedule.next_time() - time);
            std::thread::sleep(until_due.unwrap_or(NAP).min(POLL));
        }
    }
}

/// Returns what came, how late, and when the last of it did. `reached` tells the publisher how far
/// this subscriber has got, and `total` is set when that has finished.
fn subscribe(
    origins: u32,
    mut session: Session<TcpStream>,
    reached: &AtomicU64,
    total: &OnceLock<u64>,
) -> Result<(Tally, Latency, Tick)> {
    session.stream().set_read_timeout(Some(POLL))?;
    let (mut checker, mut latency) = (Checker::new(origins), Latency::default());
    let (mut furthest, mut last) = (0, now());
    while total.get().is_none_or(|all| checker.tally().delivered < *all && now() - last < QUIET) {
        let mut arrival = None;
        receive_or_time_out(&mut session, |message| {
            if let Some(stamp) = checker.check(message.payload) {
                latency.record(stamp.scheduled, *arrival.get_or_insert_with(now));
                furthest = furthest.max(stamp.number * u64::from(origins) + u64::from(stamp.origin) + 1);
            }
        })?;
        last = arrival.unwrap_or(last);
        reached.store(furthest, Relaxed);
    }
    Ok((checker.tally(), latency, last))
}

pub(super) fn receive_or_time_out(
    session: &mut Session<TcpStream>,
    take: impl FnMut(Message<'_>),
) -> Result<(), SessionError> {
    match session.receive(take) {
        Err(SessionError::Io(error)) if error.kind() == ErrorKind::WouldBlock => Ok(()),
        other => other,
    }
}

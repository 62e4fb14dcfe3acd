//! Publishes on a schedule, and checks every message at every sink.

use std::time::Duration;

use anyhow::Result;

use super::Args;
use super::floor::Datagrams;
use super::peers::{Peers, SINKS};
use crate::bench::check::{Checker, Stamp, Tally};
use crate::bench::progress::Progress;
use crate::bench::schedule::{Latency, Schedule, now};
use crate::gossip::link::packet::{HEADER_LEN, TAG_LEN};
use crate::gossip::{Delivery, Message, Producer, PublishError};
use crate::time::Tick;

const SUBJECT: &str = "bench";
/// About what a message costs on the wire beside its payload, alone in a frame.
const OVERHEAD: usize = 64;
/// The most that is published in one turn, so that the sinks get theirs.
const TURN_BYTES: usize = 512 << 10;
/// Without a rate, the source keeps this much between itself and the slowest sink. That is enough
/// to keep the relay in full batches, and it is what the floor gets. More only stands in a queue.
const UNDERWAY_BYTES: usize = 1 << 20;
/// How long nothing may arrive before what is missing counts as lost.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Outcome {
    pub offered: u64,
    pub accepted: u64,
    pub elapsed: Duration,
    pub tally: Tally,
    pub latency: Latency,
    /// The payload bytes that the source sent, and in how many turns.
    pub bytes: u64,
    turns: u64,
}

impl Outcome {
    /// The fewest datagrams that could have carried each turn's payloads. Nothing that bruit adds
    /// to a message is in them.
    pub fn datagrams(&self, max_size: usize, is_paced: bool) -> Datagrams {
        let (turns, overhead) = (self.turns.max(1), HEADER_LEN + TAG_LEN);
        let turn_bytes = self.bytes.div_ceil(turns) as usize;
        let batch = turn_bytes.div_ceil(max_size - overhead).max(1);
        let rate = (turns as f64 / self.elapsed.as_secs_f64()).ceil() as u64;
        Datagrams {
            size: turn_bytes.div_ceil(batch) + overhead,
            per_message: (batch as u64 * turns) as f64 / self.accepted as f64,
            pace: is_paced.then_some((batch as u64, rate)),
        }
    }
}

struct Sink {
    checker: Checker,
    /// Payloads too short for a stamp, which can only be counted.
    unstamped: u64,
    /// Messages that arrived or were reported missing.
    settled: u64,
}

pub struct Load {
    peers: Peers,
    sizes: Vec<usize>,
    is_keyed: bool,
    payload: Vec<u8>,
    /// One for each lane.
    producers: Vec<Producer>,
    /// The number of each origin's next stamp. Each lane has origins of its own.
    numbers: Vec<u64>,
    origins_each: usize,
    published: u64,
    sinks: [Sink; SINKS],
}

impl Load {
    pub fn new(peers: Peers, args: &Args) -> Self {
        let (sizes, lanes) = (args.sizes(), usize::from(args.lanes()));
        let origins_each = (args.traffic.origins as usize).div_ceil(lanes);
        let sink = |()| Sink {
            checker: Checker::new((origins_each * lanes) as u32),
            unstamped: 0,
            settled: 0,
        };
        Self {
            peers,
            payload: vec![0; sizes.iter().copied().max().unwrap_or_default()],
            sizes,
            producers: vec![Producer::default(); lanes],
            is_keyed: args.keyed,
            numbers: vec![0; origins_each * lanes],
            origins_each,
            published: 0,
            sinks: [(); SINKS].map(sink),
        }
    }

    fn tally(&self) -> Tally {
        let tally = |sink: &Sink| {
            sink.checker.tally() + Tally { delivered: sink.unstamped, ..Tally::default() }
        };
        self.sinks.iter().map(tally).sum()
    }

    /// Publishes for `duration`, and waits until all has arrived.
    pub fn run(&mut self, step: &str, duration: Duration, rate: Option<u64>) -> Result<Outcome> {
        let progress = Progress::start(step, duration);
        let (start, before) = (now(), self.tally());
        let mut schedule = Schedule::new(start, duration, rate);
        let mean_size = self.sizes.iter().sum::<usize>() / self.sizes.len() + OVERHEAD;
        let window =
            if rate.is_some() { u64::MAX } else { (UNDERWAY_BYTES / mean_size).max(2) as u64 };
        let (mut latency, mut time, mut turns) = (Latency::default(), start, 0);
        let (mut settled, mut settled_at, mut shown_at) = (self.published, start, start);
        self.sinks.iter_mut().for_each(|sink| sink.settled = settled);

        // A relay that stalls at the end still gets the messages that were due, and their latency shows it.
        while (!schedule.is_over(time)
            || schedule.sent() < schedule.offered()
            || settled < self.published)
            && time - settled_at < PATIENCE
        {
            let room = window
                .saturating_sub(self.published - settled)
                .min((TURN_BYTES / mean_size).max(1) as u64);
            let (count, is_held) = self.publish(time, &mut schedule, room, turns)?;
            turns += u64::from(count > 0);
            let is_idle =
                is_held || room == 0 || (schedule.is_over(time) && schedule.due(time).is_none());
            let deadline =
                if is_idle { time + PATIENCE } else { schedule.next_time().min(start + duration) };
            let sinks = &mut self.sinks;
            time = self.peers.turn(deadline, |sink, time, delivery| {
                sinks[sink].take(time, delivery, &mut latency)
            })?;

            let slowest = self
                .sinks
                .iter()
                .map(|sink| sink.settled)
                .min()
                .unwrap_or_default()
                .min(self.published);
            if slowest > settled || (slowest == self.published && !is_held) {
                (settled, settled_at) = (slowest, time);
            }
            if time - shown_at > Duration::from_millis(100) {
                shown_at = time;
                progress.show_rate(schedule.sent());
            }
        }
        let after = self.tally();
        Ok(Outcome {
            offered: schedule.offered(),
            accepted: schedule.sent(),
            elapsed: (settled_at - start).max(duration),
            tally: Tally {
                delivered: after.delivered - before.delivered,
                duplicates: after.duplicates - before.duplicates,
                reordered: after.reordered - before.reordered,
                damaged: after.damaged - before.damaged,
            },
            latency,
            bytes: schedule.sent() * (mean_size - OVERHEAD) as u64,
            turns,
        })
    }

    /// Publishes up to `room` of the messages that are due, on one of the lanes. Returns how many,
    /// and whether the lane then held the source back.
    fn publish(
        &mut self,
        time: Tick,
        schedule: &mut Schedule,
        room: u64,
        turn: u64,
    ) -> Result<(u64, bool)> {
        let lanes = self.peers.source();
        let lane = turn as usize % lanes.len();
        let (mut origin, mut size) = (
            self.published as usize % self.origins_each,
            self.published as usize % self.sizes.len(),
        );
        for count in 0..room {
            let Some(scheduled) = schedule.due(time) else { return Ok((count, false)) };
            let (payload, name) =
                (&mut self.payload[..self.sizes[size]], lane * self.origins_each + origin);
            let is_stamped = payload.len() >= Stamp::LEN;
            if is_stamped {
                Stamp { origin: name as u32, number: self.numbers[name], scheduled }.write(payload);
            }
            let key = self.published.to_le_bytes();
            let message =
                Message::new(SUBJECT, payload).with_key(if self.is_keyed { &key } else { &[] });
            match lanes[lane].publish_as(time, origin, &mut self.producers[lane], &message) {
                Err(PublishError::Busy) => return Ok((count, true)),
                outcome => outcome?,
            }
            self.numbers[name] += u64::from(is_stamped);
            self.published += 1;
            schedule.advance();
            origin = if origin + 1 == self.origins_each { 0 } else { origin + 1 };
            size = if size + 1 == self.sizes.len() { 0 } else { size + 1 };
        }
        Ok((room, false))
    }
}

impl Sink {
    #[inline]
    fn take(&mut self, time: Tick, delivery: Delivery<'_>, latency: &mut Latency) {
        let run = match delivery {
            Delivery::Run(run) => run,
            Delivery::Gap(gap) => return self.settled += gap.missed.unwrap_or_default(),
        };
        for message in run.messages() {
            self.settled += 1;
            if message.payload.len() < Stamp::LEN {
                self.unstamped += 1;
            } else if let Some(stamp) = self.checker.check(message.payload) {
                latency.record(stamp.scheduled, time);
            }
        }
    }
}

//! When messages are due, and how late they arrive.
//!
//! The schedule is open-loop: a message's time is fixed before the run, and its latency counts from
//! that time. A stall in the sender or the relay therefore shows in every message that it held up.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

use crate::time::Tick;

const NANOS_PER_SECOND: u128 = 1_000_000_000;

/// The time on a monotonic clock that all threads of this process share.
pub fn now() -> Tick {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    Tick::ZERO + START.elapsed()
}

/// Hands out the send times of a run, in order.
#[derive(Clone, Debug)]
pub struct Schedule {
    start: Tick,
    end: Tick,
    rate: Option<u64>,
    taken: u64,
    next: Tick,
}

impl Schedule {
    /// `rate` messages a second for `duration`. With no rate, a message is due whenever the sender
    /// asks, so that back-pressure sets the pace.
    pub fn new(start: Tick, duration: Duration, rate: Option<u64>) -> Self {
        Self { start, end: start + duration, rate, taken: 0, next: start }
    }

    /// The send time of the next message, if that is due. [`Schedule::advance`] moves past it.
    #[inline]
    pub fn due(&self, now: Tick) -> Option<Tick> {
        let time = if self.rate.is_some() { self.next } else { now.max(self.start) };
        (time <= now && time < self.end).then_some(time)
    }

    /// Notes that the message that was due has been sent.
    #[inline]
    pub fn advance(&mut self) {
        self.taken += 1;
        if let Some(rate) = self.rate {
            let offset = u128::from(self.taken) * NANOS_PER_SECOND / u128::from(rate);
            self.next = Tick::from_nanos(self.start.as_nanos() + offset as u64);
        }
    }

    /// When the next message is due, which may be in the past.
    pub fn next_time(&self) -> Tick {
        self.next
    }

    /// Whether the run's time is up. Messages may still be due, if the sender has fallen behind.
    pub fn is_over(&self, now: Tick) -> bool {
        now >= self.end
    }

    /// How many messages have been sent.
    pub fn sent(&self) -> u64 {
        self.taken
    }

    /// How many messages the whole run calls for: those sent, if it has no rate.
    pub fn offered(&self) -> u64 {
        let nanos = (self.end - self.start).as_nanos();
        let at = |rate| (nanos * u128::from(rate)).div_ceil(NANOS_PER_SECOND) as u64;
        self.rate.map_or(self.taken, at)
    }
}

/// Latencies from a nanosecond to an hour, to three significant figures.
#[derive(Clone, Debug)]
pub struct Latency(Histogram<u64>);

impl Default for Latency {
    fn default() -> Self {
        Self(Histogram::new_with_max(3_600_000_000_000, 3).expect("the bounds are valid"))
    }
}

impl Latency {
    /// Notes a message that was scheduled for `scheduled` and arrived at `now`.
    #[inline]
    pub fn record(&mut self, scheduled: Tick, now: Tick) {
        self.0.saturating_record(now.as_nanos().saturating_sub(scheduled.as_nanos()));
    }

    /// Adds the samples of `other`.
    pub fn merge(&mut self, other: &Self) {
        self.0.add(&other.0).expect("all histograms have the same bounds");
    }

    /// The latency that this fraction of the samples did not exceed.
    pub fn quantile(&self, fraction: f64) -> Duration {
        Duration::from_nanos(self.0.value_at_quantile(fraction))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn drain(schedule: &mut Schedule, now: Tick, latency: &mut Latency) {
        while let Some(scheduled) = schedule.due(now) {
            latency.record(scheduled, now);
            schedule.advance();
        }
    }

    #[test]
    fn a_stall_counts_against_every_message_that_it_held_up() {
        let mut schedule = Schedule::new(Tick::ZERO, 10 * SECOND, Some(1000));
        let mut latency = Latency::default();
        for millis in (0..2000).chain(7000..=10_000) {
            drain(&mut schedule, Tick::ZERO + Duration::from_millis(millis), &mut latency);
        }
        assert_eq!((schedule.sent(), schedule.offered()), (10_000, 10_000));
        assert_eq!(latency.quantile(0.49), Duration::ZERO);
        assert!(latency.quantile(0.75).abs_diff(SECOND * 5 / 2) < SECOND / 100);
    }

    #[test]
    fn a_rate_that_does_not_divide_a_second_sends_what_it_offers() {
        for rate in [1, 3, 7, 999, 1_000_003] {
            let mut schedule = Schedule::new(Tick::ZERO, SECOND / 7, Some(rate));
            drain(&mut schedule, Tick::NEVER, &mut Latency::default());
            assert_eq!(schedule.sent(), schedule.offered(), "at {rate} a second");
        }
    }

    #[test]
    fn with_no_rate_a_message_is_due_whenever_asked_until_the_end() {
        let schedule = Schedule::new(Tick::ZERO, SECOND, None);
        let halfway = Tick::ZERO + SECOND / 2;
        assert_eq!(schedule.due(halfway), Some(halfway));
        assert_eq!(schedule.due(Tick::ZERO + SECOND), None);
    }
}

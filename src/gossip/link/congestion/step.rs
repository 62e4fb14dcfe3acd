//! One experiment on the line: send at some gain for a while, then see what that did to the queue.

use std::ops::Range;
use std::time::Duration;

use super::loss::Tally;
use crate::time::Tick;

/// What an acknowledgement says of the newest packet that it covers.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub sent_at: Tick,
    pub rtt: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// The line's rate is unknown, or the links do not need it: follow what is delivered.
    Search,
    Cruise,
    /// Send faster, to see whether the line takes it.
    Probe,
    /// Send slower, to empty the queue.
    Drain,
}

impl Action {
    pub fn gain(self) -> f64 {
        match self {
            Self::Search | Self::Cruise => 1.0,
            Self::Probe => 1.25,
            Self::Drain => 0.5,
        }
    }
}

#[derive(Debug)]
pub struct Step {
    pub action: Action,
    /// When the action's gain applies. Afterwards the gain is 1.
    pub acting: Range<Tick>,
    /// The round trip just before the action, and just after it. Each is the least of several
    /// samples, since schedulers and jitter only ever add to one.
    pub before: Duration,
    pub after: Duration,
    samples: u32,
    /// When the step began, and when the newest packet that was then acknowledged had been sent.
    began: (Tick, Tick),
    newest: Sample,
    acked: f64,
    /// Of the packets sent since the action began.
    tally: Tally,
    pub lost_acting: f64,
    /// The time for which the pacer had nothing to send: in all, and during the action.
    idle: Duration,
    idle_acting: Duration,
}

impl Step {
    pub fn new(now: Tick, action: Action, acting: Range<Tick>, newest: Sample) -> Self {
        Self {
            action,
            acting,
            before: newest.rtt,
            after: Duration::MAX,
            samples: 0,
            began: (now, newest.sent_at),
            newest,
            acked: 0.0,
            tally: Tally::default(),
            lost_acting: 0.0,
            idle: Duration::ZERO,
            idle_acting: Duration::ZERO,
        }
    }

    pub fn gain_at(&self, at: Tick) -> f64 {
        if at < self.acting.end { self.action.gain() } else { 1.0 }
    }

    pub fn newest(&self) -> Sample {
        self.newest
    }

    pub fn idled(&mut self, idle: Range<Tick>) {
        self.idle += idle.end - idle.start;
        self.idle_acting += idle.end.min(self.acting.end) - idle.start.max(self.acting.start);
    }

    pub fn acked(&mut self, bytes: usize) {
        self.acked += bytes as f64;
        self.tally.sent += bytes as f64;
    }

    pub fn count_loss(&mut self, sent_at: Tick, bytes: f64) {
        if sent_at >= self.acting.start || self.action == Action::Search {
            self.tally.sent += bytes;
            self.tally.lost = (self.tally.lost + bytes).max(0.0);
        }
        if self.acting.contains(&sent_at) {
            self.lost_acting = (self.lost_acting + bytes).max(0.0);
        }
    }

    /// By how much the round trip has fallen since the last sample, unless a drain may be the cause.
    pub fn unforced_fall(&self, sample: Sample) -> Option<Duration> {
        let spans_action =
            self.newest.sent_at < self.acting.end && sample.sent_at > self.acting.start;
        let is_first = self.newest.sent_at == Tick::ZERO;
        let is_forced = spans_action && self.action == Action::Drain;
        (!is_first && !is_forced).then(|| self.newest.rtt.saturating_sub(sample.rtt))
    }

    /// Returns whether the step is over, which takes samples from `watch` after the action.
    pub fn observe(&mut self, sample: Sample, watch: Duration) -> bool {
        if sample.sent_at <= self.acting.start && self.action != Action::Search {
            self.before = sample.rtt.min(self.newest.rtt);
            self.tally.sent = self.tally.lost;
        } else if sample.sent_at >= self.acting.end {
            self.after = self.after.min(sample.rtt);
            self.samples += 1;
        }
        if sample.sent_at >= self.newest.sent_at {
            self.newest = sample;
        }
        self.samples >= 2 && sample.sent_at >= self.acting.end + watch
    }

    /// The length of the action, and the part of it in which packets left.
    pub fn acting_seconds(&self) -> (f64, f64) {
        let length = self.acting.end - self.acting.start;
        (length.as_secs_f64(), length.saturating_sub(self.idle_acting).as_secs_f64())
    }

    pub fn length(&self, now: Tick) -> Duration {
        now - self.began.0
    }

    /// The share of the step in which the pacer had nothing to send.
    pub fn idle_share(&self, now: Tick) -> f64 {
        self.idle.as_secs_f64() / self.length(now).as_secs_f64().max(1e-6)
    }

    /// Bytes a second. Acknowledgements that arrive in a bunch cannot raise it above the rate of sending.
    pub fn delivery_rate(&self, now: Tick) -> f64 {
        let elapsed = self.length(now).max(self.newest.sent_at - self.began.1);
        self.acked / elapsed.as_secs_f64().max(1e-6)
    }

    pub fn tally(&self) -> Tally {
        self.tally
    }
}

//! The φ accrual detector: how unlikely a silence is, given a peer's recent heartbeats.
//!
//! φ only grows with the silence, so the threshold is turned into a length of silence once for
//! each heartbeat, and no sweep evaluates the normal distribution.

use std::f64::consts::SQRT_2;
use std::time::Duration;

use super::latency::Window;
use crate::time::Tick;

const SAMPLES: usize = 12;
const SAMPLES_TO_JUDGE: usize = 3;
/// The least deviation, as a share of the mean. Without it, a perfectly regular peer would be
/// suspected at its first hiccup.
const MIN_DEVIATION: f32 = 0.3;

/// -log10 of the chance that a normal variable lies more than `deviations` above its mean.
fn phi_of(deviations: f64) -> f64 {
    -libm::log10((0.5 * libm::erfc(deviations / SQRT_2)).max(f64::MIN_POSITIVE))
}

/// The number of deviations at which φ reaches `threshold`.
pub(super) fn deviations_at(threshold: f64) -> f32 {
    let (mut low, mut high) = (0.0, 32.0);
    while high - low > 1e-4 {
        let middle = f64::midpoint(low, high);
        *(if phi_of(middle) < threshold { &mut low } else { &mut high }) = middle;
    }
    high as f32
}

/// The intervals between one peer's heartbeats.
#[derive(Clone, Debug)]
pub(super) struct Rhythm {
    intervals: Window<SAMPLES>,
    last_beat: Option<Tick>,
    last_was_overdue: bool,
    allowance: Duration,
}

impl Rhythm {
    pub fn new(expected: Duration, deviations: f32) -> Self {
        let allowance = expected.mul_f32(1.0 + deviations * MIN_DEVIATION);
        Self { intervals: Window::default(), last_beat: None, last_was_overdue: false, allowance }
    }

    pub fn beat(&mut self, now: Tick, expected: Duration, deviations: f32) {
        let interval = now - *self.last_beat.get_or_insert(now);
        // Heartbeats that queued up somewhere and arrive together say nothing of the rhythm.
        if interval < expected / 8 {
            return;
        }
        self.last_beat = Some(now);
        // One overdue beat ends an outage, which must not slow the next detection. Two in a row
        // are a slower rhythm.
        let overdue = interval > self.allowance;
        let was_overdue = std::mem::replace(&mut self.last_was_overdue, overdue);
        if overdue && !was_overdue {
            return;
        }
        self.intervals.push(interval.min(self.allowance));
        if let Some((mean, deviation)) = self.fit() {
            self.allowance = Duration::from_secs_f32(mean + deviations * deviation);
        }
    }

    /// Whether there are enough samples for a verdict.
    pub fn is_known(&self) -> bool {
        self.intervals.len() >= SAMPLES_TO_JUDGE
    }

    /// The silence at which φ reaches the threshold, or would for a peer with the expected rhythm.
    pub fn allowance(&self) -> Duration {
        self.allowance
    }

    pub fn phi(&self, silence: Duration) -> f64 {
        let deviations = |(mean, deviation): (f32, f32)| (silence.as_secs_f32() - mean) / deviation;
        self.fit().map_or(0.0, |fit| phi_of(deviations(fit).into()))
    }

    fn fit(&self) -> Option<(f32, f32)> {
        let (mean, deviation) = self.intervals.spread().filter(|_| self.is_known())?;
        Some((mean, deviation.max(MIN_DEVIATION * mean)))
    }
}

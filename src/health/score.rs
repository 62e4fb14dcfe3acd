//! Scores over a peer's recent outcomes.

use std::time::Duration;

use super::Peer;
use crate::time::Tick;

/// A health score from 0 to 100, and the circuit breaker that it drives.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Breaker {
    score: f32,
    misses: u32,
}

impl Default for Breaker {
    fn default() -> Self {
        Self { score: 100.0, misses: 0 }
    }
}

impl Breaker {
    /// The third miss in a row takes a perfect score below this.
    const OPENS_BELOW: f32 = 70.0;

    /// Notes a reply.
    pub fn reply(&mut self) {
        self.score += (100.0 - self.score) / 8.0;
        self.misses = 0;
    }

    /// Notes a request that timed out.
    pub fn miss(&mut self) {
        self.score -= self.score / 8.0;
        self.misses = self.misses.saturating_add(1);
    }

    /// The moving average of 100 for each reply and 0 for each miss.
    pub fn score(&self) -> f32 {
        self.score
    }

    /// The misses since the last reply.
    pub fn misses(&self) -> u32 {
        self.misses
    }

    /// Whether the peer should be sent nothing but probes.
    pub fn is_open(&self) -> bool {
        self.score < Self::OPENS_BELOW
    }
}

/// The outcomes of the latest probes, a bit for each.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct History {
    slow_or_missed: u8,
    missed: u32,
}

impl History {
    pub fn record(&mut self, slow: bool, missed: bool) {
        self.slow_or_missed = self.slow_or_missed << 1 | u8::from(slow || missed);
        self.missed = self.missed << 1 | u32::from(missed);
    }

    pub fn loss(&self) -> f32 {
        self.missed.count_ones() as f32 / u32::BITS as f32
    }

    pub fn trouble(&self, trust: f32) -> f32 {
        transition_score(self.slow_or_missed.count_ones(), self.loss(), trust)
    }
}

/// Weighs slow replies, loss and the neighbours' word into one figure from 0 to 1. It moves a lossy
/// peer between alive and suspect; a silent one is caught by counting misses.
pub(super) fn transition_score(violations: u32, loss: f32, trust: f32) -> f32 {
    0.5 * (violations as f32 / 3.0).min(1.0) + 0.3 * (loss / 0.15).min(1.0) + 0.2 * (1.0 - trust)
}

#[derive(Clone, Copy, Debug)]
struct Testimony {
    witness: Peer,
    reached: bool,
    expires: Tick,
}

/// What a few neighbours last said about reaching a peer.
#[derive(Clone, Debug, Default)]
pub(super) struct Witnesses([Option<Testimony>; 4]);

impl Witnesses {
    const REMEMBERED: Duration = Duration::from_secs(60);

    /// Replaces what `witness` said before, or else the oldest word.
    pub fn record(&mut self, witness: Peer, reached: bool, now: Tick) {
        let rank = |slot: &&mut Option<Testimony>| match slot {
            Some(said) => (said.witness != witness, said.expires),
            None => (true, Tick::ZERO),
        };
        if let Some(slot) = self.0.iter_mut().min_by_key(rank) {
            *slot = Some(Testimony { witness, reached, expires: now + Self::REMEMBERED });
        }
    }

    /// The share of witnesses that reach the peer; a half when there are none.
    pub fn trust(&self, now: Tick) -> f32 {
        let current = self.0.iter().flatten().filter(|said| said.expires > now);
        match current.clone().count() {
            0 => 0.5,
            count => current.filter(|said| said.reached).count() as f32 / count as f32,
        }
    }
}

//! Tells a line's random loss from the loss that a sender causes. Random loss is what remains
//! while the sender is known to be below the line's rate.

use crate::gossip::link::packet::BASE_SIZE;

const PACKET: f64 = BASE_SIZE as f64;
/// The estimate rests on about this many of the latest bytes.
const MEMORY: f64 = 4000.0 * PACKET;
/// More loss than this is never put down to chance.
const MAX_SHARE: f64 = 0.25;
const FAR: f64 = 0.12;
/// A line that loses less than this is clean.
const MIN_SHARE: f64 = 0.0005;

/// Bytes whose fate is known.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub sent: f64,
    pub lost: f64,
}

impl Tally {
    /// The bytes lost beyond `share`, or short of it, if that is over `sigmas` standard deviations.
    /// `share` was itself measured on `weight` bytes.
    fn surprise(self, share: f64, weight: f64, sigmas: f64) -> f64 {
        let expected = share * self.sent;
        let variance = PACKET * expected * (1.0 + self.sent / weight);
        let difference = self.lost - expected;
        if difference.abs() > sigmas * variance.sqrt() + 2.0 * PACKET { difference } else { 0.0 }
    }
}

#[derive(Debug)]
pub struct RandomLoss(Tally);

impl RandomLoss {
    pub fn new() -> Self {
        Self(Tally { sent: 16.0 * PACKET, lost: 0.0 })
    }

    pub fn share(&self) -> f64 {
        (self.0.lost / self.0.sent).clamp(0.0, MAX_SHARE)
    }

    /// The most that the share may plausibly be, or zero if the line counts as clean.
    pub fn upper_share(&self) -> f64 {
        let margin = (PACKET * self.0.lost).sqrt();
        if self.share() < MIN_SHARE {
            0.0
        } else {
            (self.share() + margin / self.0.sent).min(MAX_SHARE)
        }
    }

    /// Takes bytes that were sent below the line's rate. If they contradict the past, it has gone.
    pub fn observe(&mut self, tally: Tally) {
        let has_changed = tally.surprise(self.share(), self.0.sent, 4.0) != 0.0;
        let kept = if has_changed { tally.sent.max(PACKET) / 4.0 } else { MEMORY };
        let scale = (kept / self.0.sent).min(1.0);
        self.0.sent = self.0.sent * scale + tally.sent;
        self.0.lost = self.0.lost * scale + tally.lost;
    }

    /// Takes bytes that may have been sent above the line's rate, unless they look it.
    pub fn observe_doubtful(&mut self, tally: Tally) {
        if tally.lost <= (self.share() + FAR) * tally.sent + 2.0 * PACKET {
            self.observe(tally);
        }
    }

    /// Whether so much was lost that it cannot be random, even if too little is known to say what is.
    pub fn is_far_exceeded(&self, tally: Tally) -> bool {
        tally.surprise(self.share() + FAR, f64::MAX, 2.5) > 0.0
    }

    /// The bytes of `tally` that were lost to congestion.
    pub fn excess(&self, tally: Tally) -> f64 {
        tally.surprise(self.share(), self.0.sent, 2.5).max(0.0)
    }
}

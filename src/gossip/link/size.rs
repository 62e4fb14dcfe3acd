//! The size of a link's datagrams. It grows only by probing, and falls back when large ones vanish.

use std::time::Duration;

use super::packet::BASE_SIZE;
use crate::time::Tick;

const TRIES: u8 = 3;
/// The search ends when the answer is known to within this many bytes.
const PRECISION: usize = 8;
const SEARCH_INTERVAL: Duration = Duration::from_secs(60);
/// Reports of lost large packets, with none as large acknowledged in between, that make a black hole.
const BLACK_HOLE_REPORTS: u8 = 6;
/// A black hole that returns this soon is not a path that has narrowed.
const RELAPSE_TIME: Duration = Duration::from_secs(60);

pub struct PacketSize {
    size: usize,
    max: usize,
    /// The smallest size that is known not to pass.
    too_large: usize,
    probe: Option<usize>,
    failures: u8,
    search_at: Tick,
    smallest_lost: usize,
    loss_reports: u8,
    /// Whether anything has been acknowledged since the last report. Losses are declared one by one
    /// as their time runs out, and all that one acknowledgement showed make one report.
    has_news: bool,
    /// Until when another black hole would be a relapse.
    relapse_until: Tick,
}

/// What to do about a path on which large packets vanish while small ones pass.
#[derive(Debug, PartialEq, Eq)]
pub enum BlackHole {
    /// Packets are back at the base size.
    Shrunk,
    /// The same, and not for the first time. A probe passes but full packets do not, as with a
    /// network card that promises to segment trains and sends them whole.
    Relapsed,
    /// Not even the base size passes.
    Unusable,
}

impl PacketSize {
    pub fn new(max: usize) -> Self {
        Self {
            size: BASE_SIZE,
            max,
            too_large: max + 1,
            probe: None,
            failures: 0,
            search_at: Tick::ZERO,
            smallest_lost: usize::MAX,
            loss_reports: 0,
            has_news: false,
            relapse_until: Tick::ZERO,
        }
    }

    #[inline]
    pub fn get(&self) -> usize {
        self.size
    }

    pub fn is_settled(&self) -> bool {
        self.size == self.max || self.too_large - self.size <= PRECISION
    }

    /// The size to probe now: the largest allowed first, since that usually passes, then by halves.
    #[inline]
    pub fn next_probe(&mut self, now: Tick) -> Option<usize> {
        if self.size == self.max || self.probe.is_some() || now < self.search_at {
            return None;
        }
        if self.is_settled() {
            self.too_large = self.max + 1;
        }
        Some(if self.too_large > self.max { self.max } else { self.size.midpoint(self.too_large) })
    }

    pub fn probe_sent(&mut self, size: usize) {
        self.probe = Some(size);
    }

    pub fn probe_ended(&mut self, now: Tick, has_passed: bool) {
        let Some(size) = self.probe.take() else { return };
        self.failures += 1;
        if has_passed {
            (self.size, self.failures) = (size, 0);
        } else if self.failures == TRIES {
            (self.too_large, self.failures) = (size, 0);
        }
        if self.is_settled() {
            self.search_at = now + SEARCH_INTERVAL;
        }
    }

    #[inline]
    pub fn acked(&mut self, len: usize) {
        self.has_news = true;
        if len >= self.smallest_lost {
            (self.smallest_lost, self.loss_reports) = (usize::MAX, 0);
        }
    }

    /// Takes the largest packet of those that were found lost together.
    pub fn lost(&mut self, now: Tick, len: usize) -> Option<BlackHole> {
        if len <= BASE_SIZE / 2 {
            return None;
        }
        self.smallest_lost = self.smallest_lost.min(len);
        self.loss_reports += u8::from(std::mem::take(&mut self.has_news));
        if self.loss_reports < BLACK_HOLE_REPORTS {
            return None;
        }
        let verdict = match self.size > BASE_SIZE {
            true if now < self.relapse_until => BlackHole::Relapsed,
            true => BlackHole::Shrunk,
            false => BlackHole::Unusable,
        };
        *self = Self { relapse_until: now + RELAPSE_TIME, ..Self::new(self.max) };
        Some(verdict)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_black_hole_that_soon_follows_another_and_a_good_probe_is_a_relapse() {
        let mut size = PacketSize::new(9000);
        let verdicts = [0, 100, 103].map(|seconds| {
            let now = Tick::ZERO + Duration::from_secs(seconds);
            size.probe_sent(9000);
            size.probe_ended(now, true);
            (0..BLACK_HOLE_REPORTS).find_map(|_| {
                size.acked(50);
                size.lost(now, 9000)
            })
        });
        assert_eq!(verdicts, [BlackHole::Shrunk, BlackHole::Shrunk, BlackHole::Relapsed].map(Some));
    }
}

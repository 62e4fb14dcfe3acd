//! Finding where a sketched cursor stood: this node guesses from its own times, and the sketch corrects it.

use std::time::Duration;

use super::sketch::Sketch;
use crate::gossip::archive::{Birth, Bookmark, Bookmarks};
use crate::time::Tick;

/// Two nodes' clocks and paths may differ by this much and still give a guess that is good enough.
pub(super) const TOLERANCE: Duration = Duration::from_millis(25);
/// Guesses are made for times that far apart, up to so many steps before and after the cursor's.
const MAX_STEPS: u32 = 12;

pub(super) struct Survey {
    sketch: Sketch,
    attempt: u32,
    pub found: Bookmarks,
}

impl Survey {
    pub fn new(sketch: Sketch) -> Self {
        Self { sketch, attempt: 0, found: Bookmarks::default() }
    }

    /// The time to guess for, given the cursor's.
    pub fn time(&self, now: Tick, issued_at: Birth) -> Birth {
        let (age, shift) = (issued_at.age(now), TOLERANCE * self.attempt.div_ceil(2));
        Birth::new(now, if self.attempt % 2 == 1 { age + shift } else { age.saturating_sub(shift) })
    }

    /// Goes on to another time, and says whether there was one.
    pub fn try_another(&mut self) -> bool {
        self.attempt += 1;
        self.attempt <= 2 * MAX_STEPS
    }

    /// The true bookmarks, if those that were found are near enough. The issuer had left out the
    /// streams that were silent since `forgotten_before`.
    pub fn conclude(&mut self, forgotten_before: Birth) -> Option<Bookmarks> {
        let found = Vec::from_iter(std::mem::take(&mut self.found));
        let guess = |(stream, it): &(u64, Bookmark)| {
            (*stream, if it.active_at < forgotten_before { 0 } else { it.number })
        };
        let numbers = self.sketch.correct(&Vec::from_iter(found.iter().map(guess)))?;
        let corrected = found.into_iter().zip(numbers).filter(|(_, low)| *low != 0).map(
            |((stream, it), low)| {
                let error = low.wrapping_sub(it.number as u32) as i32;
                (
                    stream,
                    Bookmark {
                        number: it.number.saturating_add_signed(error.into()),
                        is_hearsay: false,
                        is_at_end: false,
                        ..it
                    },
                )
            },
        );
        Some(corrected.collect())
    }
}

//! How far a child or a reader is behind, and when that calls for a slow-down hint.

use std::time::Duration;

use super::retention::{Held, Retention};
use super::signal::Hint;
use crate::gossip::context::Context;

/// Lag, as a multiple of the setting, from which a reader is left behind.
const STRAGGLING_LAGS: u32 = 40;
/// The same two limits in 256ths of retention, which at high rates runs out first.
const LAGGING_WEAR: u64 = 16;
const STRAGGLING_WEAR: u64 = 160;
/// A frame that leaves within this time needs no closer look.
const NO_LAG: Duration = Duration::from_millis(4);

/// Hints repeat, and are heeded, at this pace.
pub fn interval(cx: &Context) -> Duration {
    cx.config.slowdown_lag / 5
}

/// How one reader of one stream keeps up. Times are in milliseconds, and wrap.
#[derive(Clone, Copy, Default)]
pub struct Lag {
    noted_at: u16,
    /// The lag then, plus one. Zero while the reader keeps up.
    noted: u16,
    is_straggling: bool,
}

impl Lag {
    /// Takes the frame that the reader has just reached, and returns a hint if one is due.
    /// `is_line_full` is asked for each frame that lags.
    #[inline]
    pub fn observe(
        &mut self,
        cx: &Context,
        retention: &Retention,
        held: &Held<'_>,
        is_line_full: impl FnOnce() -> bool,
    ) -> Option<Hint> {
        let (lag, limit) = (cx.now - held.arrival.at, cx.config.slowdown_lag);
        if lag < NO_LAG || (lag < limit && retention.wear(held.offset) < LAGGING_WEAR) {
            *self = Self::default();
            return None;
        }
        self.is_straggling |= lag > (STRAGGLING_LAGS * limit).min(cx.config.retention_time / 2)
            || retention.wear(held.offset) > STRAGGLING_WEAR;
        self.hint(cx, lag, is_line_full())
    }

    fn hint(&mut self, cx: &Context, lag: Duration, is_line_full: bool) -> Option<Hint> {
        let now = (cx.now.as_nanos() / 1_000_000) as u16;
        if self.noted != 0 && u128::from(now.wrapping_sub(self.noted_at)) < interval(cx).as_millis()
        {
            return None;
        }
        let lag = lag.as_millis().min(u128::from(u16::MAX) - 1) as u16 + 1;
        let before = std::mem::replace(&mut self.noted, lag);
        self.noted_at = now;
        let hint = match (before != 0 && lag > before, is_line_full) {
            (false, _) => Hint::Steady,
            (true, false) => Hint::Worsening,
            (true, true) => Hint::Overload,
        };
        (is_line_full || !self.is_straggling).then_some(hint)
    }
}

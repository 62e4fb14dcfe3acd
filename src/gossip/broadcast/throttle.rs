//! Slow-down hints: when a reader of retention sends one, and how the publisher heeds it.
//!
//! A node that is somewhat slow holds the publisher to its pace. The hint has a floor, so one that
//! is much slower falls further behind. It then stops hinting, the publisher stops listening, and
//! the node is left behind with gaps. A hint of overload, from a relay whose own line is full, moves
//! the floor down with the rate. Hints never cross a gateway: no cluster slows another.

use std::time::Duration;

use super::peers::Peers;
use super::retention::{Held, Retention};
use super::signal::{Hint, Signal};
use super::stream::Stream;
use crate::gossip::context::Context;
use crate::health::Backoff;
use crate::time::Tick;

/// Lag, as a multiple of the setting, from which a reader is left behind.
const STRAGGLING_LAGS: u32 = 40;
/// The same two limits in 256ths of retention, which at high rates runs out first.
const LAGGING_WEAR: u64 = 16;
const STRAGGLING_WEAR: u64 = 160;
/// A frame that leaves within this time needs no closer look.
const NO_LAG_NANOS: u64 = 4_000_000;
const CUT: f64 = 0.92;
/// In bytes a second. It keeps the time that a frame costs finite.
const LEAST_RATE: f64 = 1.0;
/// The growth of the limit in the first intervals without a hint.
const RECOVERY: f64 = 1.02;
/// When lag still grows after this long at the floor, slowing down is of no use.
const FLOOR_PATIENCE: Duration = Duration::from_millis(500);
/// How long hints are then ignored. It doubles while they keep proving futile.
const DEAFNESS: Backoff = Backoff::new(Duration::from_secs(10), Duration::from_secs(160), 0.0);
/// The time over which the publisher's rate is averaged.
const RATE_MEMORY: f64 = 0.1;

/// Hints repeat, and are heeded, at this pace.
fn interval(cx: &Context) -> Duration {
    cx.config.slowdown_lag / 5
}

/// How one reader of one stream keeps up. Times are in milliseconds, and wrap.
#[derive(Clone, Copy, Default)]
pub struct Lag {
    noted_at: u16,
    /// The lag then, plus one. Zero while the reader keeps up.
    noted: u16,
    pub is_straggling: bool,
}

impl Lag {
    /// Takes the frame that the reader has just reached. Returns a hint if one is due.
    #[inline]
    pub fn observe(
        &mut self,
        cx: &Context,
        retention: &Retention,
        held: &Held<'_>,
        is_line_full: bool,
    ) -> Option<Hint> {
        if cx.now.as_nanos() < held.arrived_at.as_nanos() + NO_LAG_NANOS {
            *self = Self::default();
            return None;
        }
        self.judge(cx, cx.now - held.arrived_at, retention.wear(held.position), is_line_full)
    }

    #[inline]
    pub fn is_lagging(&self) -> bool {
        self.noted != 0
    }

    fn judge(
        &mut self,
        cx: &Context,
        lag: Duration,
        wear: u64,
        is_line_full: bool,
    ) -> Option<Hint> {
        let limit = cx.config.slowdown_lag;
        if lag < limit && wear < LAGGING_WEAR {
            *self = Self::default();
            return None;
        }
        self.is_straggling |= lag > (STRAGGLING_LAGS * limit).min(cx.config.retention_time / 2)
            || wear > STRAGGLING_WEAR;
        let now = (cx.now.as_nanos() / 1_000_000) as u16;
        let is_due = self.noted == 0
            || u128::from(now.wrapping_sub(self.noted_at)) >= interval(cx).as_millis();
        if !is_due {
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

/// Heeds a hint if this node is the stream's origin, and otherwise passes it on at a limited rate.
pub fn pass(
    cx: &mut Context,
    stream: &mut Stream,
    peers: &mut Peers,
    throttle: &mut Throttle,
    hint: Hint,
) {
    let hinted_at = &mut stream.hinted_at[hint as usize];
    if stream.is_own {
        throttle.heed(cx, hint);
    } else if let Some(parent) = stream
        .parent
        .filter(|parent| cx.now - *hinted_at >= interval(cx) && peers.is_member(*parent))
    {
        *hinted_at = cx.now;
        cx.counters.broadcast.slowdown_hints += 1;
        peers.signal(cx, parent, stream.id, Signal::Slow(hint));
    }
}

struct Limit {
    /// In bytes a second, as are the next two.
    rate: f64,
    /// What the floor is a share of: the highest rate since the last hint of overload, or else the
    /// rate before the first hint.
    reference: f64,
    cut_at: Tick,
    /// Since when cuts have found the rate at the floor.
    floored_at: Option<Tick>,
    hinted_at: Tick,
    /// When all that was published will have been paid for.
    spent_until: Tick,
}

/// Measures what this node publishes on a lane, and limits it while hints arrive.
#[derive(Default)]
pub struct Throttle {
    rate: f64,
    /// How much of the average rests on samples since the publisher was last idle.
    weight: f64,
    /// Until when hints are ignored, and how often in a row they have been.
    deaf: (Tick, u32),
    unsampled: usize,
    sampled_at: Tick,
    limit: Option<Limit>,
}

impl Throttle {
    #[inline]
    pub fn spend(&mut self, cx: &Context, bytes: usize) {
        self.unsampled += bytes;
        if let Some(limit) = &mut self.limit {
            limit.spent_until =
                limit.spent_until.max(cx.now) + Duration::from_secs_f64(bytes as f64 / limit.rate);
        }
        if cx.now - self.sampled_at >= interval(cx) {
            self.sample(cx);
        }
    }

    pub fn sample(&mut self, cx: &Context) {
        let elapsed = cx.now - self.sampled_at;
        if elapsed < interval(cx) {
            return;
        }
        let rate = std::mem::take(&mut self.unsampled) as f64 / elapsed.as_secs_f64();
        let share = (elapsed.as_secs_f64() / RATE_MEMORY).min(1.0);
        self.weight += (1.0 - self.weight) * share;
        self.rate += (rate - self.rate) * share / self.weight;
        if rate == 0.0 && self.limit.is_none() {
            self.weight = 0.0;
        }
        self.sampled_at = cx.now;
        if let Some(limit) =
            self.limit.as_mut().filter(|limit| cx.now - limit.hinted_at > 4 * interval(cx))
        {
            limit.floored_at = None;
            // The longer the calm, the likelier that the hints came from a passing stall.
            let haste = 1.0 + (cx.now - limit.hinted_at).div_duration_f64(10 * interval(cx));
            limit.rate *= RECOVERY.powf(haste * elapsed.div_duration_f64(interval(cx)));
            limit.reference = limit.reference.max(self.rate);
        }
        self.limit.take_if(|limit| limit.rate > limit.reference.max(2.0 * self.rate));
    }

    fn heed(&mut self, cx: &Context, hint: Hint) {
        let is_worsening = hint != Hint::Steady;
        if hint == Hint::Overload {
            self.deaf.0 = self.deaf.0.min(cx.now);
        }
        let is_listening = cx.now >= self.deaf.0 && cx.config.slowdown_floor < 1.0;
        if is_worsening && is_listening && self.limit.is_none() && self.rate >= LEAST_RATE {
            let (rate, never) = (self.rate, Tick::ZERO);
            self.limit = Some(Limit {
                rate,
                reference: rate,
                cut_at: never,
                floored_at: None,
                hinted_at: never,
                spent_until: cx.now,
            });
        }
        let Some(limit) = &mut self.limit else { return };
        limit.hinted_at = cx.now;
        if hint == Hint::Overload {
            (limit.reference, limit.floored_at) = (limit.rate, None);
        }
        if is_worsening && cx.now - limit.cut_at >= 2 * interval(cx) {
            let floor = (limit.reference * cx.config.slowdown_floor).max(LEAST_RATE);
            (limit.rate, limit.cut_at) = ((limit.rate * CUT).max(floor), cx.now);
            if limit.rate <= floor
                && cx.now - *limit.floored_at.get_or_insert(cx.now) >= FLOOR_PATIENCE
            {
                let (until, count) = self.deaf;
                let count = if cx.now - until > DEAFNESS.nominal(count) { 0 } else { count };
                (self.limit, self.deaf) = (None, (cx.now + DEAFNESS.nominal(count), count + 1));
            }
        }
    }

    /// When the publisher may go on. It may run one interval ahead, which keeps batches large.
    #[inline]
    pub fn resume_at(&self, cx: &Context) -> Tick {
        self.limit.as_ref().map_or(Tick::ZERO, |limit| {
            Tick::ZERO + (limit.spent_until - (Tick::ZERO + interval(cx)))
        })
    }

    pub fn rate(&self) -> f64 {
        self.rate
    }

    pub fn limit(&self) -> Option<u64> {
        self.limit.as_ref().map(|limit| limit.rate as u64)
    }
}

//! How a publisher heeds slow-down hints.
//!
//! A node that is somewhat slow holds the publisher to its pace. The limit has a floor, so one that
//! is much slower falls further behind. It then stops hinting, the publisher stops listening, and
//! the node is left behind with gaps. A hint of overload, from a relay whose own line is full, moves
//! the floor down with the rate.

use std::time::Duration;

use super::lag::interval;
use super::signal::Hint;
use crate::gossip::context::Context;
use crate::health::Backoff;
use crate::time::Tick;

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
pub struct Pacer {
    rate: f64,
    /// How much of the average rests on samples since the publisher was last idle.
    weight: f64,
    /// Until when hints are ignored, and how often in a row they have been.
    deaf: (Tick, u32),
    unsampled: usize,
    sampled_at: Tick,
    limit: Option<Limit>,
}

impl Pacer {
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

    pub fn heed(&mut self, cx: &Context, hint: Hint) {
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

//! Tells an overloaded cluster from a slow child.
//!
//! Both make a link lag. A relay blames its own line, and sends hints that have no floor, only if its
//! lagging links carry a fair share of what it has ever taken in. A child counts toward that only if
//! it takes in as much itself, from all its parents together. So slow children never add up to overload.
//!
//! Those hints reach only the origins whose streams lag. If the lag still eats into retention, the
//! relay is pressed: it slows every origin that it sends for, since the others take up the slack.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crossbeam::utils::CachePadded;

use super::retention::{Held, Retention};
use crate::gossip::context::Context;
use crate::time::Tick;

/// The time in which the highest intake is half forgotten.
const PEAK_HALF_LIFE: Duration = Duration::from_secs(60);
/// While the line is to blame, intake is averaged over this time before it counts as the highest.
/// A burst that it cannot pass on would otherwise set a mark that hides the overload.
const INTAKE_MEMORY: Duration = Duration::from_secs(1);
/// A frame is at risk once it has used up one part in this many of retention, by size or by time.
const RISK_PARTS: u32 = 8;
/// A line that was full this lately is still to blame for the queue that it has built.
const FULL_MEMORY: Duration = Duration::from_secs(2);

/// In bytes a second.
#[derive(Debug, Default)]
struct Rates {
    intake: AtomicU64,
    lagging: AtomicU64,
    at_risk: AtomicU64,
}

/// The latest rates of each of a node's lanes, which share one line.
#[derive(Clone, Debug)]
pub struct LaneRates(Arc<[CachePadded<Rates>]>);

impl LaneRates {
    pub fn new(lanes: u8) -> Self {
        Self((0..lanes).map(|_| CachePadded::default()).collect())
    }

    fn total(&self, rate: impl Fn(&Rates) -> &AtomicU64) -> f64 {
        self.0.iter().map(|lane| rate(lane).load(Ordering::Relaxed) as f64).sum()
    }
}

pub struct Uplink {
    lanes: LaneRates,
    lane: usize,
    /// The bytes that lagging links to able children have been given since the last sample.
    lagging_bytes: usize,
    /// Those of them that had waited here until they were at risk.
    at_risk_bytes: usize,
    /// When that was, and the bytes that the lane had then received and sent.
    sampled: (Tick, u64, u64),
    mean_intake: f64,
    peak_intake: f64,
    is_full: bool,
    blamed_until: Tick,
    is_pressed: bool,
}

impl Uplink {
    pub fn new(now: Tick, lanes: LaneRates, lane: u8) -> Self {
        Self {
            lanes,
            lane: lane.into(),
            lagging_bytes: 0,
            at_risk_bytes: 0,
            sampled: (now, 0, 0),
            mean_intake: 0.0,
            peak_intake: 0.0,
            is_full: false,
            blamed_until: now,
            is_pressed: false,
        }
    }

    /// `published` is the rate at which this node publishes on the lane.
    pub fn sample(&mut self, cx: &Context, published: f64) {
        let link = &cx.counters.link;
        let (at, received, sent) =
            std::mem::replace(&mut self.sampled, (cx.now, link.received_bytes, link.sent_bytes));
        let elapsed = (cx.now - at).max(Duration::from_millis(1));
        let rate = |bytes: u64| bytes as f64 / elapsed.as_secs_f64();
        // A burst that is still queued here says nothing of what the cluster can carry.
        let intake =
            rate(link.received_bytes - received) + published.min(rate(link.sent_bytes - sent));
        let lagging = rate(std::mem::take(&mut self.lagging_bytes) as u64);
        let at_risk = rate(std::mem::take(&mut self.at_risk_bytes) as u64);
        let own = &self.lanes.0[self.lane];
        own.intake.store(intake as u64, Ordering::Relaxed);
        own.lagging.store(lagging as u64, Ordering::Relaxed);
        own.at_risk.store(at_risk as u64, Ordering::Relaxed);

        let intake = self.lanes.total(|lane| &lane.intake);
        let share = elapsed.div_duration_f64(INTAKE_MEMORY).min(1.0);
        self.mean_intake += (intake - self.mean_intake) * share;
        let remembered = self.peak_intake / elapsed.div_duration_f64(PEAK_HALF_LIFE).exp2();
        let is_blamed = cx.now < self.blamed_until;
        self.peak_intake = remembered.max(if is_blamed { self.mean_intake } else { intake });
        self.is_full =
            self.lanes.total(|lane| &lane.lagging) > cx.config.slowdown_floor * self.peak_intake;
        if self.is_full {
            self.blamed_until = cx.now + FULL_MEMORY;
        }
        self.is_pressed =
            cx.now < self.blamed_until && self.lanes.total(|lane| &lane.at_risk) > 0.0;
    }

    /// Whether every origin that this node sends for must slow down.
    #[inline]
    pub fn is_pressed(&self) -> bool {
        self.is_pressed
    }

    /// What the whole node takes in, in bytes a second.
    pub fn intake(&self) -> u64 {
        self.lanes.total(|lane| &lane.intake) as u64
    }

    /// Whether a child that takes in `intake` is fast catching up. Its lag may grow all the same,
    /// while it works through what was published before the publishers slowed down.
    pub fn is_outrun_by(&self, intake: u64) -> bool {
        intake - intake / 5 > self.intake()
    }

    /// Takes a frame that is sent late to a child that takes in `intake`. Returns whether this
    /// node's line is why. A node that gets frames late is slow itself, and has never seen the
    /// cluster's rate.
    pub fn note_lag(
        &mut self,
        cx: &Context,
        retention: &Retention,
        held: &Held<'_>,
        intake: u64,
    ) -> bool {
        let (len, arrival) = (held.frame.bytes.len(), held.arrival);
        let is_able = intake as f64 > cx.config.slowdown_floor * self.peak_intake;
        let is_own_lag = is_able && arrival.age < arrival.age_at(cx.now) / 2;
        let is_at_risk = retention.wear(held.offset) > u64::from(256 / RISK_PARTS)
            || cx.now - arrival.at > cx.config.retention_time / RISK_PARTS;
        self.lagging_bytes += if is_able { len } else { 0 };
        self.at_risk_bytes += if is_own_lag && is_at_risk { len } else { 0 };
        self.is_full && is_own_lag
    }
}

//! Notices when one direction of a path slows down.
//!
//! No exchange of messages can tell a constant asymmetry from an offset between two clocks, so
//! this measures change: each leg against the same leg of the fastest recent round trip.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::time::Tick;

const LIMIT_NANOS: i64 = 15_000_000;
const PROBES_TO_FLAG: u8 = 3;
/// The baseline is the best of this period and the last, which bounds the effect of clock drift.
const PERIOD: Duration = Duration::from_secs(30);

/// One direction of the path to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    /// From this node to the peer.
    Outbound,
    /// From the peer to this node.
    Inbound,
}

/// The two legs of a probe. Each includes the clocks' offset, so the arithmetic wraps.
#[derive(Clone, Copy, Debug)]
pub(super) struct Legs {
    out: i64,
    back: i64,
}

impl Legs {
    pub fn new(sent: Tick, peer_received: Tick, peer_sent: Tick, received: Tick) -> Self {
        let leg = |from: Tick, to: Tick| to.as_nanos().wrapping_sub(from.as_nanos()).cast_signed();
        Self { out: leg(sent, peer_received), back: leg(peer_sent, received) }
    }

    fn total(self) -> i64 {
        self.out.wrapping_add(self.back)
    }

    fn slowed_since(self, baseline: Self) -> Option<Direction> {
        let out = self.out.wrapping_sub(baseline.out);
        let back = self.back.wrapping_sub(baseline.back);
        let skew = out.saturating_sub(back);
        let slowed = skew.saturating_abs() > LIMIT_NANOS && out.saturating_add(back) > LIMIT_NANOS;
        slowed.then_some(if skew > 0 { Direction::Outbound } else { Direction::Inbound })
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Asymmetry {
    /// The fastest round trip of this period and of the last.
    best: [Option<Legs>; 2],
    period_ends: Tick,
    streak: u8,
    flag: Option<Direction>,
}

impl Asymmetry {
    pub fn observe(&mut self, now: Tick, legs: Legs) {
        if self.flag.is_none() && now >= self.period_ends {
            let still_recent = now < self.period_ends + PERIOD;
            self.best = [None, self.best[0].filter(|_| still_recent)];
            self.period_ends = now + PERIOD;
        }
        let baseline = self.best.into_iter().flatten().min_by_key(|best| best.total());
        let slowed = baseline.and_then(|baseline| legs.slowed_since(baseline));
        self.streak = if slowed.is_some() { self.streak.saturating_add(1) } else { 0 };
        self.flag = slowed.filter(|_| self.streak >= PROBES_TO_FLAG);
        if self.flag.is_none() && self.best[0].is_none_or(|best| legs.total() < best.total()) {
            self.best[0] = Some(legs);
        }
    }

    pub fn flag(&self) -> Option<Direction> {
        self.flag
    }
}

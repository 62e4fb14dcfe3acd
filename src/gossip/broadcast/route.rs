//! How a stream reaches a node, and which of two routes is better.

use std::time::Duration;

/// A route must save this many hops to be worth a change of parent.
const HOPS_WORTH_SAVING: u8 = 2;
const DELAY_UNIT_MILLIS: u32 = 4;

/// Less is better.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Route {
    /// The gateways crossed.
    pub crossings: u8,
    /// A hash of the node at which it enters this cluster, so that all agree on one entry.
    pub entry: u16,
    pub hops: u8,
    /// How long its latest frame had waited on the way, in units of 4 ms.
    pub delay: u8,
}

impl Route {
    #[inline]
    pub fn delay_of(millis: u32) -> u8 {
        (millis / DELAY_UNIT_MILLIS).min(u8::MAX.into()) as u8
    }

    /// Whether this route avoids a queue of at least `lag` that the other one has.
    pub fn is_quicker_than(self, other: Self, lag: Duration) -> bool {
        let saved = u32::from(other.delay.saturating_sub(self.delay)) * DELAY_UNIT_MILLIS;
        self.rank() <= other.rank()
            && self.delay <= other.delay / 2
            && Duration::from_millis(saved.into()) >= lag
    }

    pub fn is_better_than(self, other: Self) -> bool {
        (self.rank(), self.hops.saturating_add(HOPS_WORTH_SAVING)) <= (other.rank(), other.hops)
    }

    pub fn rank(self) -> (u8, u16) {
        (self.crossings, self.entry)
    }
}

/// Spreads the bits of a number. It is the finaliser of SplitMix64.
pub fn mix(mut x: u64) -> u64 {
    x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

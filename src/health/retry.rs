//! Whether and when to repeat a request that timed out. Timing out and retrying are separate
//! decisions: where a retry is not allowed, the caller asks another peer.

use std::time::Duration;

use super::{Backoff, Breaker};
use crate::time::Tick;

/// No peer is retried twice within this time.
pub(super) const SPACING: Duration = Duration::from_millis(500);
const WAITS: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(2), 0.0);

/// How many retries one core may have under way among `in_flight` requests.
pub fn budget(in_flight: usize) -> usize {
    (in_flight / 10).clamp(1, 3)
}

/// When the retry that follows `earlier_retries` others may leave, for a request missed at
/// `missed`. `None` while the peer's breaker is open.
pub fn earliest(
    breaker: &Breaker,
    missed: Tick,
    earlier_retries: u32,
    last_retry: Option<Tick>,
) -> Option<Tick> {
    let spaced = last_retry.map_or(Tick::ZERO, |last| last + SPACING);
    (!breaker.is_open()).then(|| spaced.max(missed + WAITS.nominal(earlier_retries)))
}

//! Spreads the bytes of all lanes over time.

use std::ops::Range;
use std::time::Duration;

use super::time_for;
use crate::gossip::link::packet::BASE_SIZE;
use crate::time::Tick;

/// This much time's worth of packets go at once, which keeps trains long.
const BURST_TIME: Duration = Duration::from_millis(1);
const MIN_BURST: usize = 2 * BASE_SIZE;
/// Unused time that may be made up for, since timers fire late.
const SLACK_TIME: Duration = Duration::from_millis(4);
const MIN_SLACK: usize = 10 * BASE_SIZE;

#[derive(Debug, Default)]
pub struct Pacer {
    /// When all that was granted will have left.
    pub booked_until: Tick,
    slack: Duration,
}

impl Pacer {
    /// Gives up the time that is too long past to be used, and returns it.
    pub fn forfeit(&mut self, now: Tick) -> Range<Tick> {
        let (from, oldest) = (self.booked_until, Tick::ZERO + (now - (Tick::ZERO + self.slack)));
        self.booked_until = from.max(oldest);
        from..self.booked_until
    }

    /// Books `debt` and one burst. Returns when the burst may go, and its size.
    pub fn book(&mut self, rate: f64, debt: usize, peer_buffer: usize) -> (Tick, usize) {
        let bytes_in = |time: Duration| (rate * time.as_secs_f64()) as usize;
        let burst = bytes_in(BURST_TIME).min(peer_buffer / 2).max(MIN_BURST);
        self.slack = time_for(bytes_in(SLACK_TIME).max(MIN_SLACK).min(peer_buffer), rate);
        let start = self.booked_until;
        self.booked_until += time_for(debt + burst, rate);
        (start, burst)
    }
}

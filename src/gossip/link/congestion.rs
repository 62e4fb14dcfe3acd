//! How much a link may have in flight, and how fast it may put it there.
//!
//! The window is judged once a round trip. Loss with a standing queue is congestion, and cuts it.
//! Loss without one is taken for a noisy path and costs only the bytes lost, so a few percent of
//! random loss do not starve a link as they would under Reno.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use super::packet::BASE_SIZE;
use crate::time::Tick;

const INITIAL_WINDOW: usize = 32 * BASE_SIZE;
const MIN_WINDOW: usize = 4 * BASE_SIZE;
/// Less delay than this is the noise of schedulers, not a queue.
const MIN_QUEUE: Duration = Duration::from_millis(2);
/// A queue longer than this, or than the path, is drained even without loss: heartbeats wait in it.
const MAX_QUEUE: Duration = Duration::from_millis(25);
/// How long the shortest round trip is trusted, so that a longer route is not taken for a queue.
const BASE_RTT_LIFE: Duration = Duration::from_secs(10);
/// Rounds without loss or queue after which the window grows fast again.
const CLEAN_ROUNDS: u32 = 8;
/// A link that has not used its window for this long starts no worse off than a new one.
const CUT_MEMORY: Duration = Duration::from_secs(3);
/// The pacer lets this much time's worth of packets go at once, which keeps trains long.
const BURST_TIME: Duration = Duration::from_millis(1);
const MIN_BURST: usize = 8 * BASE_SIZE;

#[derive(Default)]
struct Round {
    /// The round ends when a packet with this number or a later one is acknowledged.
    end: u64,
    acked: usize,
    lost: usize,
    least_rtt: Option<Duration>,
    is_window_used: bool,
    /// Its packets left before the last cut, so they say nothing new.
    is_stale: bool,
}

pub struct Congestion {
    window: usize,
    /// What the receiver allows.
    limit: usize,
    clean_rounds: u32,
    was_cut: bool,
    /// When the window was last in use.
    busy_at: Tick,
    round: Round,
    /// The shortest round trips of this period and of the one before.
    base_rtt: [Duration; 2],
    base_rtt_until: Tick,
    nanos_per_byte: f32,
    burst_time: Duration,
    /// When all that was sent will have left at the pace.
    paced_until: Tick,
}

impl Congestion {
    pub fn new(limit: usize, rtt: Duration) -> Self {
        let mut congestion = Self {
            window: INITIAL_WINDOW,
            limit,
            clean_rounds: CLEAN_ROUNDS,
            was_cut: false,
            busy_at: Tick::ZERO,
            round: Round::default(),
            base_rtt: [Duration::MAX; 2],
            base_rtt_until: Tick::ZERO,
            nanos_per_byte: 0.0,
            burst_time: BURST_TIME,
            paced_until: Tick::ZERO,
        };
        congestion.set_pace(rtt);
        congestion
    }

    #[inline]
    pub fn window(&self) -> usize {
        self.window.min(self.limit).max(MIN_WINDOW)
    }

    pub fn set_limit(&mut self, limit: usize) {
        self.limit = limit;
    }

    #[inline]
    pub fn is_paced(&self, now: Tick) -> bool {
        self.paced_until - now > self.burst_time
    }

    /// When half a burst may go.
    pub fn resume_at(&self) -> Tick {
        Tick::ZERO + (self.paced_until - (Tick::ZERO + self.burst_time / 2))
    }

    #[inline]
    pub fn sent(&mut self, now: Tick, len: usize, in_flight: usize) {
        let nanos = (len as f32 * self.nanos_per_byte) as u64;
        self.paced_until = Tick::from_nanos(self.paced_until.max(now).as_nanos() + nanos);
        if 2 * in_flight >= self.window {
            self.round.is_window_used = true;
            if now - std::mem::replace(&mut self.busy_at, now) > CUT_MEMORY {
                self.window = self.window.max(INITIAL_WINDOW);
                (self.clean_rounds, self.was_cut) = (CLEAN_ROUNDS, false);
            }
        }
    }

    pub fn acked(&mut self, len: usize) {
        self.round.acked += len;
    }

    pub fn lost(&mut self, len: usize) {
        self.round.lost += len;
    }

    pub fn observe_rtt(&mut self, now: Tick, rtt: Duration) {
        if now >= self.base_rtt_until {
            self.base_rtt = [rtt, self.base_rtt[0]];
            self.base_rtt_until = now + BASE_RTT_LIFE;
        }
        self.base_rtt[0] = self.base_rtt[0].min(rtt);
        self.round.least_rtt = Some(self.round.least_rtt.map_or(rtt, |least| least.min(rtt)));
    }

    /// Ends the round if `acked_end` has passed it. The next runs until packet `next_number`.
    pub fn finish_ack(&mut self, acked_end: u64, next_number: u64, rtt: Duration) {
        if acked_end > self.round.end {
            let round = std::mem::take(&mut self.round);
            self.round.end = next_number;
            if !round.is_stale {
                self.judge(&round);
            }
            self.set_pace(rtt);
        }
    }

    fn judge(&mut self, round: &Round) {
        let base = self.base_rtt[0].min(self.base_rtt[1]);
        let queue = round.least_rtt.unwrap_or_default().saturating_sub(base);
        let has_queue = queue > (base / 4).max(MIN_QUEUE);
        if round.lost > 0 && has_queue {
            self.cut(self.window * 7 / 10);
        } else if queue > base.max(MAX_QUEUE) {
            self.cut((self.window * 7 / 8).max(self.window.min(INITIAL_WINDOW)));
        } else {
            let is_clean = !has_queue && round.lost * 32 <= round.acked;
            self.clean_rounds = if is_clean { self.clean_rounds.saturating_add(1) } else { 0 };
            let growth = match round.is_window_used {
                false => 0,
                // A round is judged two rounds late, so doubling overshoots fourfold. That is worth
                // it only until the path's limit has been met once.
                true if self.clean_rounds >= CLEAN_ROUNDS && !self.was_cut => self.window,
                true if self.clean_rounds >= CLEAN_ROUNDS => (self.window / 8).max(2 * BASE_SIZE),
                true => (self.window / 32).max(2 * BASE_SIZE),
            };
            let kept = self.window - round.lost.min(self.window / 2);
            // An idle link keeps its first window, so that the next burst does not start from nothing.
            let least =
                if round.is_window_used { MIN_WINDOW } else { self.window.min(INITIAL_WINDOW) };
            self.window = (kept + growth).min(self.limit).max(least);
        }
    }

    fn cut(&mut self, window: usize) {
        self.window = window.max(MIN_WINDOW);
        (self.clean_rounds, self.was_cut) = (0, true);
        self.round.is_stale = true;
    }

    /// Twice the window a round trip, so that the window limits the rate and the pacer only spreads it.
    pub fn set_pace(&mut self, rtt: Duration) {
        self.nanos_per_byte = rtt.as_nanos() as f32 / (2 * self.window()) as f32;
        let least = Duration::from_nanos((MIN_BURST as f32 * self.nanos_per_byte) as u64);
        self.burst_time = BURST_TIME.max(least);
    }
}

/// A gateway's bandwidth cap, which the links of all lanes to that peer draw on together.
#[derive(Clone, Debug)]
pub struct Bandwidth {
    /// When all that was sent will have left at the capped rate, in nanoseconds.
    pub spent_until: Arc<AtomicU64>,
    pub bytes_per_second: u64,
}

impl Bandwidth {
    const BURST_NANOS: u64 = 10_000_000;

    fn ahead_by(&self, nanos: u64) -> Tick {
        Tick::from_nanos(self.spent_until.load(Ordering::Relaxed).saturating_sub(nanos))
    }

    pub fn is_spent(&self, now: Tick) -> bool {
        self.ahead_by(Self::BURST_NANOS) > now
    }

    pub fn resume_at(&self) -> Tick {
        self.ahead_by(Self::BURST_NANOS / 2)
    }

    pub fn spend(&self, now: Tick, len: usize) {
        self.spent_until.fetch_max(now.as_nanos(), Ordering::Relaxed);
        let nanos = len as u64 * 1_000_000_000 / self.bytes_per_second;
        self.spent_until.fetch_add(nanos, Ordering::Relaxed);
    }
}

//! The model of a path: its rate, and its round trip with none of this node's bytes queued.
//!
//! As in BBR, the sender paces at the rate that the path delivers, probes above it now and then, and
//! drains what the probe has queued. Unlike BBR, it reads from each probe and drain how far the
//! queue moved. A queue that a drain does not remove is somebody else's, or a longer route. Yielding
//! to it would starve the link, so the sender then holds a fair [`Share`] instead.

use std::time::Duration;

use super::loss::{RandomLoss, Tally};
use super::pacer::Pacer;
use super::share::{Share, Sharers};
use super::step::{Action, Sample, Step};
use super::{MIN_WINDOW, time_for};
use crate::gossip::link::packet::BASE_SIZE;
use crate::gossip::link::received::MAX_ACK_DELAY;
use crate::time::Tick;

pub const INITIAL_WINDOW: usize = 32 * BASE_SIZE;
/// Stands in for the round trip until one has been measured.
const FIRST_RTT: Duration = Duration::from_millis(10);
/// Less delay than this is the noise of schedulers, not a queue.
const MIN_QUEUE: Duration = Duration::from_millis(5);
const MAX_JITTER: Duration = Duration::from_millis(50);
/// A probe lasts half a round trip, within these bounds, and queues a quarter of that.
const MIN_PROBE: Duration = Duration::from_millis(20);
const MAX_PROBE: Duration = Duration::from_millis(40);
const MAX_DRAIN: Duration = Duration::from_millis(500);
/// The pause after a probe that found the line full: so many round trips, and at least this long.
const CALM_ROUNDS: u32 = 4;
const MIN_CALM: Duration = Duration::from_millis(300);
/// The time in which a rate that is not used is half forgotten.
const UNUSED_HALF_LIFE: Duration = Duration::from_secs(5);
/// A drain that is to show how much is lost at random holds this many bytes.
const LOSS_SAMPLE: usize = 128 * BASE_SIZE;
/// In bytes a second. It keeps a link on a dead path probing.
const MIN_RATE: f64 = 8000.0;
/// After this long without congestion, links are no worse off than new ones.
const CONGESTION_MEMORY: Duration = Duration::from_secs(3);
/// How long the rate at which the line was full is believed.
const CEILING_MEMORY: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub struct Model {
    /// In bytes a second, as are all rates here.
    rate: f64,
    cap: f64,
    base_rtt: Option<Duration>,
    /// The mean fall from one round trip to the next, drains aside. A queue that this node builds
    /// only rises, so this is the noise of the path and of busy hosts.
    jitter: Duration,
    random_loss: RandomLoss,
    pacer: Pacer,
    step: Step,
    /// The steps in a row that came to the same end, which each action counts in its own way.
    streak: u8,
    /// Until when there is no probe.
    calm_until: Tick,
    share: Option<Share>,
    sharers: Sharers,
    /// What the last step delivered, and how the base round trip stood when it ended.
    delivered: f64,
    last_base_rtt: Duration,
    /// The round trip after the last step.
    last_rtt: Duration,
    /// The rate before the drains that are under way.
    undrained_rate: f64,
    congested_until: Tick,
    /// The rate at which a probe last filled the line, and until when that is believed.
    ceiling: (f64, Tick),
    is_filling: bool,
}

impl Model {
    pub fn new(cap: Option<usize>, sharers: Sharers) -> Self {
        let none = Sample { sent_at: Tick::ZERO, rtt: FIRST_RTT };
        Self {
            rate: 0.0,
            cap: cap.map_or(f64::MAX, |cap| cap as f64),
            base_rtt: None,
            jitter: Duration::ZERO,
            random_loss: RandomLoss::new(),
            pacer: Pacer::default(),
            step: Step::new(Tick::ZERO, Action::Search, Tick::ZERO..Tick::ZERO, none),
            streak: 0,
            calm_until: Tick::ZERO,
            share: None,
            sharers,
            delivered: 0.0,
            last_base_rtt: FIRST_RTT,
            last_rtt: FIRST_RTT,
            undrained_rate: 0.0,
            congested_until: Tick::ZERO,
            ceiling: (0.0, Tick::ZERO),
            is_filling: false,
        }
    }

    fn base(&self) -> Duration {
        self.base_rtt.unwrap_or(FIRST_RTT)
    }

    /// The round trip with none of this node's bytes queued.
    fn rtt(&self) -> Duration {
        self.share.as_ref().map_or(self.base(), Share::rtt)
    }

    fn is_fresh(&self, now: Tick) -> bool {
        self.step.action == Action::Search && self.congested_until <= now
    }

    /// The rate before any gain.
    fn pace(&self, now: Tick) -> f64 {
        let first = || 2.0 * INITIAL_WINDOW as f64 / self.base().as_secs_f64();
        let least = if self.is_fresh(now) { first() } else { MIN_RATE };
        self.rate.max(least).min(self.cap)
    }

    /// Twice what the path holds. On a short path acknowledgements are late by more than that, so
    /// there it is as much as the peer's socket takes.
    pub fn window(&self, now: Tick, peer_buffer: usize) -> usize {
        let bytes_in = |time: Duration| (self.rate * time.as_secs_f64()) as usize;
        let buffered = bytes_in(self.rtt() + MAX_ACK_DELAY + MIN_QUEUE).min(peer_buffer);
        let least = if self.is_fresh(now) { INITIAL_WINDOW } else { 2 * MIN_WINDOW };
        // A search's rate is doubled already.
        let spare = if self.step.action == Action::Search {
            self.rtt().min(MAX_ACK_DELAY)
        } else {
            self.rtt()
        };
        bytes_in(self.rtt() + spare).max(buffered).max(least)
    }

    pub fn is_filling(&self) -> bool {
        self.is_filling
    }

    pub fn repairable_loss(&self, now: Tick) -> f64 {
        let has_room = self.delivered < 0.8 * self.ceiling(now).min(self.cap);
        if has_room { self.random_loss.upper_share() } else { 0.0 }
    }

    fn ceiling(&self, now: Tick) -> f64 {
        if now < self.ceiling.1 { self.ceiling.0 } else { f64::MAX }
    }

    /// When a link may send its next burst, and how large that is.
    pub fn grant(&mut self, now: Tick, debt: usize, peer_buffer: usize) -> (Tick, usize) {
        self.step.idled(self.pacer.forfeit(now));
        let rate = self.pace(now) * self.step.gain_at(self.pacer.booked_until);
        self.pacer.book(rate.min(self.cap), debt, peer_buffer)
    }

    pub fn count_loss(&mut self, sent_at: Tick, bytes: f64) {
        self.step.count_loss(sent_at, bytes);
    }

    pub fn acked(&mut self, now: Tick, bytes: usize, sample: Option<Sample>) {
        self.step.acked(bytes);
        let Some(sample) = sample else { return };
        let rtt = sample.rtt.max(Duration::from_micros(10));
        self.base_rtt = Some(self.base_rtt.map_or(rtt, |base| base.min(rtt)));
        let is_drained = self.step.action == Action::Drain
            && sample.sent_at > self.step.acting.start
            && rtt < self.base() + MIN_QUEUE / 4;
        if is_drained && self.step.acting.end > now + MIN_PROBE {
            self.step.acting.end = now;
        }
        if let Some(fall) = self.step.unforced_fall(sample) {
            self.jitter = (7 * self.jitter + fall.min(MAX_JITTER)) / 8;
        }
        if self.step.observe(sample, (self.rtt() / 4).max(MIN_QUEUE)) {
            self.step.idled(self.pacer.forfeit(now));
            self.conclude(now);
        }
    }

    /// The longest queue that is left standing.
    fn tolerance(&self, now: Tick) -> Duration {
        // Noise that is spread evenly over some span falls by a sixth of it on average.
        MIN_QUEUE
            .max(6 * self.jitter)
            .max(self.base() / 16)
            .max(time_for(4 * BASE_SIZE, self.pace(now)))
    }

    fn conclude(&mut self, now: Tick) {
        let queue = self.step.after.saturating_sub(self.base());
        let delivered = self.step.delivery_rate(now) / (1.0 - self.random_loss.share());
        let outcome = Outcome {
            queue,
            is_queued: queue > self.tolerance(now),
            delivered,
            is_idle: self.step.idle_share(now) > 0.35,
        };
        self.is_filling = self.step.idle_share(now) < 0.75 && self.congested_until > now
            || delivered * self.base().max(MIN_QUEUE).as_secs_f64() > INITIAL_WINDOW as f64 / 2.0;
        let (action, length) = match self.step.action {
            _ if self.share.is_some() => self.conclude_shared(now, outcome),
            Action::Search => self.conclude_search(now, outcome),
            Action::Cruise => self.conclude_cruise(now, outcome),
            Action::Probe => self.conclude_probe(now, outcome),
            Action::Drain => self.conclude_drain(now, outcome),
        };
        self.rate = self.rate.clamp(MIN_RATE, self.cap);
        (self.delivered, self.last_base_rtt, self.last_rtt) =
            (delivered, self.base(), self.step.after);
        if action != self.step.action {
            self.streak = 0;
        }
        let newest = self.step.newest();
        // A search changes nothing that it must wait to see, so its steps follow without a pause.
        let is_seamless = (self.step.action, action) == (Action::Search, Action::Search);
        let start = if is_seamless { newest.sent_at } else { self.pacer.booked_until.max(now) };
        self.step = Step::new(now, action, start..start + length, newest);
    }

    fn conclude_search(&mut self, now: Tick, outcome: Outcome) -> Next {
        let tally = self.step.tally();
        // Behind a policer there is loss and no queue.
        let is_policed = self.random_loss.is_far_exceeded(tally);
        // One late step may be a stall at either end.
        self.streak = if outcome.is_queued { self.streak + 1 } else { 0 };
        if !is_policed && self.streak < 2 {
            if !outcome.is_queued {
                self.random_loss.observe_doubtful(tally);
                let cautious = self.ceiling(now).max(Action::Probe.gain() * outcome.delivered);
                let unused =
                    self.rate / self.step.length(now).div_duration_f64(UNUSED_HALF_LIFE).exp2();
                self.rate = unused.max((2.0 * outcome.delivered).min(cautious));
            }
            return (Action::Search, Duration::ZERO);
        }
        let delivered = outcome.delivered.midpoint(self.delivered.max(outcome.delivered));
        if is_policed {
            self.random_loss = RandomLoss::new();
        }
        if !outcome.is_idle {
            self.found_full(now, delivered);
        }
        self.rate = self.rate.max(2.0 * delivered);
        self.back_off(now, Outcome { delivered, ..outcome })
    }

    fn conclude_cruise(&mut self, now: Tick, outcome: Outcome) -> Next {
        if outcome.is_queued {
            self.back_off(now, outcome)
        } else if self.heed_loss() {
            self.drain(now, time_for(LOSS_SAMPLE, self.rate).min(4 * MAX_PROBE))
        } else {
            self.cruise(now, outcome)
        }
    }

    fn cruise(&self, now: Tick, outcome: Outcome) -> Next {
        if now < self.calm_until && !outcome.is_idle {
            (Action::Cruise, Duration::ZERO)
        } else {
            self.probe_or_search(outcome)
        }
    }

    fn conclude_probe(&mut self, now: Tick, outcome: Outcome) -> Next {
        let (length, busy) = self.step.acting_seconds();
        let sent = self.rate * Action::Probe.gain() * busy;
        let lost = self.random_loss.excess(Tally { sent, lost: self.step.lost_acting });
        let growth = self.step.after.saturating_sub(self.step.before).as_secs_f64();
        let carried = (sent - lost) / (length + growth);
        if outcome.is_queued && carried < 0.9 * self.rate {
            return self.back_off(now, outcome);
        }
        let (has_gained, has_room) = (carried > 1.08 * self.rate, carried > 1.15 * self.rate);
        self.rate = carried.max(self.rate * if lost > 0.0 { 0.95 } else { 1.0 });
        if outcome.is_queued || !(has_room || outcome.is_idle) {
            self.found_full(now, self.rate);
            if has_gained {
                self.calm_until = now;
            }
            return self.drain(now, outcome.queue);
        }
        if self.rate > self.ceiling.0 {
            self.ceiling.1 = now;
        }
        self.streak += 1;
        if self.streak >= 2 {
            (Action::Search, Duration::ZERO)
        } else {
            self.probe_or_search(outcome)
        }
    }

    fn conclude_drain(&mut self, now: Tick, outcome: Outcome) -> Next {
        let (gain, length) = (Action::Drain.gain(), self.step.acting_seconds().0);
        let withheld = Duration::from_secs_f64((1.0 - gain) * length);
        let fall = self.step.before.saturating_sub(self.step.after);
        self.streak = self.streak.saturating_add(1);
        if outcome.is_queued {
            // The first drain may have been above a rate that has just fallen.
            if self.streak < 2 || fall > withheld.mul_f64(0.7) {
                return self.back_off(now, outcome);
            }
            self.rate = self.rate.max(self.undrained_rate / 2.0);
            let is_steady = |rtt: Duration| rtt.abs_diff(self.step.after) < MIN_QUEUE / 4;
            if is_steady(self.step.before) && is_steady(self.last_rtt) {
                // No queue stands so still: the route is longer.
                self.base_rtt = Some(self.step.after);
                return (Action::Search, Duration::ZERO);
            }
            return self.start_sharing();
        }
        self.observe_drained_loss();
        self.heed_loss();
        // The base itself held some of this node's queue.
        if self.last_base_rtt.saturating_sub(self.base()) > (withheld / 6).min(MIN_QUEUE) {
            return self.drain(now, 2 * withheld);
        }
        // The window holds links back while a long queue drains, which is no sign that they are idle.
        self.cruise(now, Outcome { is_idle: false, ..outcome })
    }

    fn found_full(&mut self, now: Tick, rate: f64) {
        self.ceiling = (rate, now + CEILING_MEMORY);
        self.calm_until = now + (CALM_ROUNDS * self.base()).max(MIN_CALM);
    }

    fn start_sharing(&mut self) -> Next {
        self.share = Some(Share::new(self.step.after));
        (Action::Probe, self.probe_time())
    }

    /// Probes and drains take turns, and each corrects the rate.
    fn conclude_shared(&mut self, now: Tick, outcome: Outcome) -> Next {
        let Some(mut share) = self.share.take() else { return (Action::Cruise, Duration::ZERO) };
        if outcome.queue < self.tolerance(now) / 2 {
            return self.probe_or_search(outcome);
        }
        share.observe(&self.step);
        if share.is_whole() && !outcome.is_idle {
            // The route may have grown longer. If it has not, the drain brings the base down again.
            self.base_rtt = Some(share.least_rtt());
            return self.back_off(now, outcome);
        }
        let correction = share.correction(&self.sharers, outcome.is_idle);
        self.share = Some(share);
        if self.step.action == Action::Drain {
            self.observe_drained_loss();
        }
        if !self.heed_loss() && !outcome.is_idle {
            self.settle_at((self.rate * correction).min(2.0 * outcome.delivered));
        }
        match self.step.action {
            _ if outcome.is_idle => (Action::Cruise, Duration::ZERO),
            Action::Probe => (Action::Drain, self.probe_time() / 2),
            _ => (Action::Probe, self.probe_time()),
        }
    }

    fn observe_drained_loss(&mut self) {
        let sent = self.rate * Action::Drain.gain() * self.step.acting_seconds().1;
        self.random_loss.observe(Tally { sent, lost: self.step.lost_acting.min(sent) });
    }

    /// Lowers the rate for loss that is not random, and returns whether there was any.
    fn heed_loss(&mut self) -> bool {
        let tally = self.step.tally();
        let share = self.random_loss.excess(tally) / tally.sent.max(1.0);
        if share > 0.0 {
            // Other flows slow down at any loss, and must not be the only ones.
            let least = if self.share.is_some() { 0.1 } else { 0.0 };
            self.rate *= 1.0 - share.clamp(least, 0.5);
        }
        share > 0.0
    }

    /// While a queue stands, what is delivered is all that the line gives this node, unless it is
    /// all that the node had to send.
    fn back_off(&mut self, now: Tick, outcome: Outcome) -> Next {
        let rtt = self.step.after.as_secs_f64();
        let in_flight = outcome.delivered * rtt;
        let is_sparse = outcome.is_idle && in_flight < self.rate * self.base().as_secs_f64();
        if outcome.is_idle && outcome.is_queued && in_flight < MIN_WINDOW as f64 {
            // So few packets make no queue.
            self.rate = self.rate.max(INITIAL_WINDOW as f64 / rtt);
            return self.start_sharing();
        }
        if outcome.delivered < 0.9 * self.ceiling.0 {
            self.calm_until = now;
        }
        let next = self.drain(now, outcome.queue);
        self.settle_at(self.rate.min(outcome.delivered.max(if is_sparse {
            self.rate / 2.0
        } else {
            0.0
        })));
        next
    }

    /// Delay alone never takes the rate below a few packets a round trip, where steps would be too
    /// slow to undo a mistake.
    fn settle_at(&mut self, rate: f64) {
        self.rate = rate.max(self.rate.min(MIN_WINDOW as f64 / self.step.after.as_secs_f64()));
    }

    fn drain(&mut self, now: Tick, queue: Duration) -> Next {
        if self.step.action != Action::Drain {
            self.undrained_rate = self.rate;
        }
        self.congested_until = now + CONGESTION_MEMORY;
        let withheld = (queue + queue / 8).max(MIN_PROBE / 4);
        (Action::Drain, withheld.div_f64(1.0 - Action::Drain.gain()).min(MAX_DRAIN))
    }

    /// Links that do not use their rate have nothing to probe with.
    fn probe_or_search(&self, outcome: Outcome) -> Next {
        if outcome.is_idle {
            (Action::Search, Duration::ZERO)
        } else {
            (Action::Probe, self.probe_time())
        }
    }

    fn probe_time(&self) -> Duration {
        // Beside other flows the queue moves by itself, so it takes a larger push to see a share.
        let longest = if self.share.is_some() { MAX_DRAIN } else { MAX_PROBE };
        let packets = time_for(16 * BASE_SIZE, self.rate.max(MIN_RATE)).min(MAX_DRAIN);
        (self.rtt() / 2).clamp(MIN_PROBE, longest).max(packets)
    }
}

/// An action, and how long its gain lasts.
type Next = (Action, Duration);

/// What a step has shown.
#[derive(Clone, Copy)]
struct Outcome {
    queue: Duration,
    is_queued: bool,
    /// With what was lost at random.
    delivered: f64,
    /// Whether the links left much of their rate unused.
    is_idle: bool,
}

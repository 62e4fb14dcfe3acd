//! One monitored peer: its probes, and the rules that move it between states.

use std::time::Duration;

use rand::rngs::SmallRng;

use super::asymmetry::{Asymmetry, Legs};
use super::phi::{self, Rhythm};
use super::score::{History, Witnesses};
use super::{Backoff, Breaker, Config, Latency, Report, State, retry};
use crate::time::Tick;

const MAX_PROBE_TIMEOUT: Duration = Duration::from_secs(2);

const MISSES_TO_SUSPECT: u32 = 2;
const MISSES_TO_HURRY: u32 = 3;
const SUSPECT_ABOVE: f32 = 0.75;
const RECOVERED_AT: f32 = 0.6;
const SLUGGISH: Duration = Duration::from_millis(200);
const QUARANTINE_AFTER: Duration = Duration::from_mins(5);
const QUARANTINE_PROBE_INTERVAL: Duration = Duration::from_mins(15);
const DEAD_AFTER: Duration = Duration::from_hours(72);
/// How many of the latest probes can still be answered.
const REMEMBERED_PROBES: usize = 8;

/// What all peers of a monitor share.
#[derive(Clone, Debug)]
pub(super) struct Rules {
    pub config: Config,
    /// The φ threshold, in standard deviations.
    pub deviations: f32,
    backoff: Backoff,
}

impl Rules {
    pub fn new(config: &Config) -> Self {
        Self {
            config: config.clone(),
            deviations: phi::deviations_at(config.phi_threshold),
            backoff: Backoff::new(
                config.probe_backoff,
                config.probe_backoff_cap,
                config.probe_jitter,
            ),
        }
    }
}

/// The order in which the probes of one sweep leave.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Priority {
    Failing,
    Sluggish,
    Routine,
}

/// What an operator has ordered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Order {
    Hold,
    Quarantine,
}

#[derive(Clone, Debug)]
pub(super) struct Record {
    pub state: State,
    /// The state that the owner was last told of.
    pub announced: State,
    pub order: Option<Order>,
    pub rhythm: Rhythm,
    pub witnesses: Witnesses,
    pub wants_witnesses: bool,
    state_since: Tick,
    latency: Latency,
    breaker: Breaker,
    history: History,
    asymmetry: Asymmetry,
    sluggish: bool,
    /// When the latest probes left, by id; `NEVER` once answered.
    sent: [Tick; REMEMBERED_PROBES],
    last_id: u32,
    last_sent: Tick,
    /// When the outstanding probe becomes a miss.
    expires: Tick,
    next_probe: Tick,
    /// A probe outside the schedule, whose miss does not count.
    extra_probe: Tick,
}

impl Record {
    pub fn new(now: Tick, rules: &Rules) -> Self {
        Self {
            state: State::Alive,
            announced: State::Alive,
            order: None,
            rhythm: Rhythm::new(rules.config.heartbeat_interval, rules.deviations),
            witnesses: Witnesses::default(),
            wants_witnesses: false,
            state_since: now,
            latency: Latency::default(),
            breaker: Breaker::default(),
            history: History::default(),
            asymmetry: Asymmetry::default(),
            sluggish: false,
            sent: [Tick::NEVER; REMEMBERED_PROBES],
            last_id: 0,
            last_sent: now,
            expires: Tick::NEVER,
            next_probe: now,
            extra_probe: Tick::NEVER,
        }
    }

    pub fn enter(&mut self, state: State, now: Tick) {
        (self.state, self.state_since) = (state, now);
    }

    /// Brings the next probe forward, unless probes are already under way. However often it is
    /// called, probes stay one back-off apart.
    pub fn hurry(&mut self, now: Tick, rules: &Rules) {
        if self.breaker.misses() == 0 && self.expires == Tick::NEVER {
            let spaced = self.last_sent + rules.config.probe_backoff;
            self.next_probe = self.next_probe.min(spaced.max(now));
        }
    }

    /// Does not hold the node's own pause against the outstanding probe.
    pub fn excuse(&mut self, pause: Duration) {
        self.expires += pause;
    }

    /// Counts the outstanding probe as a miss if its time is up.
    pub fn expire_probe(&mut self, now: Tick, rules: &Rules, rng: &mut SmallRng) {
        if now < self.expires {
            return;
        }
        self.expires = Tick::NEVER;
        self.breaker.miss();
        self.history.record(true, true);
        self.next_probe = self.last_sent + self.wait(rules, rng);
        if self.breaker.misses() == MISSES_TO_HURRY {
            self.extra_probe = self.last_sent + retry::SPACING;
        }
    }

    /// Applies the rules that demote a peer. `others_heard` is false when every peer is silent,
    /// which more likely means that this node is cut off.
    pub fn judge(&mut self, now: Tick, heard: Tick, others_heard: bool, rules: &Rules) {
        if self.state == State::Unresponsive && !others_heard {
            self.state_since = now;
        }
        let may_demote = others_heard && self.order.is_none();
        let next = match self.state {
            State::Alive => {
                let overdue = now >= heard + self.rhythm.allowance();
                if overdue {
                    self.hurry(now, rules);
                }
                let suspect = (overdue && self.rhythm.is_known())
                    || self.breaker.misses() >= MISSES_TO_SUSPECT
                    || self.trouble(now) > SUSPECT_ABOVE
                    || now >= self.gives_up(heard, rules);
                suspect.then_some(State::Suspect)
            }
            State::Suspect => (now >= self.gives_up(heard, rules)).then_some(State::Unresponsive),
            State::Unresponsive => (may_demote && now - self.state_since >= QUARANTINE_AFTER)
                .then_some(State::Quarantined),
            State::Quarantined => {
                (may_demote && now - self.state_since >= DEAD_AFTER).then_some(State::Dead)
            }
            State::Dead => None,
        };
        if let Some(next) = next {
            self.enter(next, now);
            if next == State::Suspect {
                self.hurry(now, rules);
            }
        }
    }

    /// When a peer that stays silent becomes unresponsive, as things stand.
    fn gives_up(&self, heard: Tick, rules: &Rules) -> Tick {
        let config = &rules.config;
        let confirmed = self.breaker.misses() >= config.unresponsive_misses;
        if confirmed && (self.rhythm.is_known() || self.latency.rtt().is_measured()) {
            heard + config.unresponsive_after
        } else if self.rhythm.is_known() {
            Tick::NEVER
        } else {
            heard + config.heartbeat_interval * config.silent_heartbeats
        }
    }

    /// Starts a probe if one is due, and returns its id.
    pub fn poll_probe(&mut self, now: Tick, rules: &Rules) -> Option<(Priority, u32)> {
        if now < self.probe_due() {
            return None;
        }
        if now >= self.next_probe {
            // A peer is probed when its line is in trouble, so even the least round trip may hold a queue.
            let by_path = (2 * self.latency.rtt().min()).min(MAX_PROBE_TIMEOUT);
            let ceiling = rules.config.probe_timeout.max(by_path);
            self.expires = now + self.latency.timeout(self.breaker.misses()).min(ceiling);
            (self.last_sent, self.next_probe) = (now, Tick::NEVER);
        }
        self.extra_probe = Tick::NEVER;
        self.last_id = self.last_id.wrapping_add(1);
        self.sent[self.last_id as usize % REMEMBERED_PROBES] = now;
        let priority = match self.breaker.misses() {
            MISSES_TO_HURRY.. => Priority::Failing,
            _ if self.sluggish => Priority::Sluggish,
            _ => Priority::Routine,
        };
        Some((priority, self.last_id))
    }

    fn is_left_alone(&self) -> bool {
        self.state == State::Dead || self.order == Some(Order::Quarantine)
    }

    fn probe_due(&self) -> Tick {
        if self.is_left_alone() { Tick::NEVER } else { self.next_probe.min(self.extra_probe) }
    }

    /// The time from the last probe to the next.
    fn wait(&self, rules: &Rules, rng: &mut SmallRng) -> Duration {
        let settled = self.state == State::Alive && self.latency.is_measured();
        let wait = match self.breaker.misses() {
            _ if self.state == State::Quarantined => QUARANTINE_PROBE_INTERVAL,
            0 if settled && self.sluggish => rules.config.probe_interval * 3 / 2,
            0 if settled => rules.config.probe_interval,
            misses => rules.backoff.nominal(misses),
        };
        rules.backoff.jittered(wait, rng)
    }

    /// When probe `id` left, if it can still be answered. It can be only once.
    pub fn take_probe(&mut self, id: u32, now: Tick) -> Option<Tick> {
        if self.is_left_alone() || self.last_id.wrapping_sub(id) as usize >= REMEMBERED_PROBES {
            return None;
        }
        let sent = std::mem::replace(&mut self.sent[id as usize % REMEMBERED_PROBES], Tick::NEVER);
        (sent <= now && now - sent <= Latency::LATE_LIMIT).then_some(sent)
    }

    /// Takes in the timing of an answer, and says whether it was slow.
    pub fn measure(&mut self, now: Tick, round_trip: Duration, legs: Legs) -> bool {
        let slow = round_trip > self.latency.slow_after();
        self.latency.observe(round_trip);
        self.sluggish = round_trip > SLUGGISH;
        let was_flagged = self.asymmetry.flag().is_some();
        self.asymmetry.observe(now, legs);
        self.wants_witnesses |= !was_flagged && self.asymmetry.flag().is_some();
        slow
    }

    /// Applies the rules that promote a peer, for an answer to the probe that left at `sent`.
    pub fn reply(&mut self, now: Tick, sent: Tick, slow: bool, rules: &Rules, rng: &mut SmallRng) {
        // A late answer is already in the history, as a miss.
        if sent == self.last_sent && self.expires != Tick::NEVER {
            self.history.record(slow, false);
            self.expires = Tick::NEVER;
        }
        self.breaker.reply();
        self.extra_probe = Tick::NEVER;
        match self.state {
            State::Suspect if self.trouble(now) <= RECOVERED_AT && !self.breaker.is_open() => {
                self.enter(State::Alive, now);
            }
            State::Unresponsive | State::Quarantined => self.enter(State::Suspect, now),
            _ => {}
        }
        if self.expires == Tick::NEVER {
            self.next_probe = self.last_sent + self.wait(rules, rng);
        }
    }

    fn trouble(&self, now: Tick) -> f32 {
        self.history.trouble(self.witnesses.trust(now))
    }

    /// When a rule could next apply, if nothing more is heard.
    pub fn deadline(&self, heard: Tick, rules: &Rules) -> Tick {
        let demotion = match self.state {
            State::Alive => (heard + self.rhythm.allowance()).min(self.gives_up(heard, rules)),
            State::Suspect => self.gives_up(heard, rules),
            _ if self.order.is_some() => Tick::NEVER,
            State::Unresponsive => self.state_since + QUARANTINE_AFTER,
            State::Quarantined => self.state_since + DEAD_AFTER,
            State::Dead => Tick::NEVER,
        };
        demotion.min(self.expires).min(self.probe_due())
    }

    pub fn report(&self, now: Tick, heard: Tick) -> Report {
        let rtt = self.latency.rtt();
        Report {
            state: self.state,
            phi: self.rhythm.phi(now - heard),
            rtt: rtt.is_measured().then(|| rtt.smoothed()),
            health: self.breaker.score(),
            loss: self.history.loss(),
            asymmetry: self.asymmetry.flag(),
        }
    }
}

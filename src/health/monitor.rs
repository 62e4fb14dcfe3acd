//! The peers that a node watches, in columns.

use std::fmt;
use std::time::Duration;

use rand::SeedableRng;
use rand::rngs::SmallRng;
use serde::{Deserialize, Serialize};

use super::agenda::Agenda;
use super::asymmetry::Legs;
use super::record::{Order, Priority, Record, Rules};
use super::{Config, Direction};
use crate::time::Tick;

/// A monitored peer. After [`Monitor::remove`], the handle may be given to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Peer(u32);

impl Peer {
    /// A small, dense number, for the owner's own tables.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// How a peer stands, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// It answers.
    Alive,
    /// It is late or lossy, and is being probed.
    Suspect,
    /// Probes have confirmed that it is silent.
    Unresponsive,
    /// It has been unresponsive for five minutes, or an operator has shut it out.
    Quarantined,
    /// It has been in quarantine for 72 hours. If it returns, it is a new peer.
    Dead,
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Alive => "alive",
            Self::Suspect => "suspect",
            Self::Unresponsive => "unresponsive",
            Self::Quarantined => "quarantined",
            Self::Dead => "dead",
        })
    }
}

/// What a sweep asks of the monitor's owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Send the peer a probe, and pass its answer to [`Monitor::answered`].
    Probe {
        /// For the peer to echo. No two attempts share one, so every answer can be timed.
        id: u32,
    },
    /// The peer is in a new state.
    Changed(State),
    /// One direction of the path has slowed. Ask the neighbours whether they reach the peer, and
    /// pass what they say to [`Monitor::witnessed`].
    Canvass,
}

/// One peer's figures, for status.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// How it stands.
    pub state: State,
    /// How unlikely its present silence is, as a power of ten.
    pub phi: f64,
    /// The smoothed round trip, once a probe has been answered.
    pub rtt: Option<Duration>,
    /// The health score, from 0 to 100.
    pub health: f32,
    /// The share of the last 32 probes that it missed.
    pub loss: f32,
    /// The direction that has slowed, if only one has.
    pub asymmetry: Option<Direction>,
}

/// Watches peers through their heartbeats, and probes those that fall silent.
///
/// Report traffic as it arrives, and call [`Monitor::sweep`] at least once in each heartbeat
/// interval: a longer gap is taken for a pause of this node, and is not held against the peers.
#[derive(Clone, Debug)]
pub struct Monitor {
    agenda: Agenda,
    heard: Vec<Tick>,
    records: Vec<Option<Record>>,
    vacant: Vec<Peer>,
    last_heard: Tick,
    last_sweep: Tick,
    /// When this node's last pause ended.
    resumed: Tick,
    due: Vec<u32>,
    probes: Vec<(Priority, Peer, u32)>,
    rules: Rules,
    rng: SmallRng,
}

impl Monitor {
    /// A monitor with no peers. `seed` drives the jitter.
    pub fn new(config: &Config, seed: u64) -> Self {
        Self {
            agenda: Agenda::default(),
            heard: Vec::new(),
            records: Vec::new(),
            vacant: Vec::new(),
            last_heard: Tick::ZERO,
            last_sweep: Tick::NEVER,
            resumed: Tick::ZERO,
            due: Vec::new(),
            probes: Vec::new(),
            rules: Rules::new(config),
            rng: SmallRng::seed_from_u64(seed),
        }
    }

    /// Starts watching a peer, as alive.
    pub fn add(&mut self, now: Tick) -> Peer {
        let peer = self.vacant.pop().unwrap_or_else(|| {
            self.heard.push(now);
            self.records.push(None);
            Peer(self.records.len() as u32 - 1)
        });
        self.heard[peer.index()] = now;
        self.records[peer.index()] = Some(Record::new(now, &self.rules));
        self.agenda.set(peer.index(), now, now);
        peer
    }

    /// Stops watching `peer`.
    pub fn remove(&mut self, peer: Peer) {
        if self.records[peer.index()].take().is_some() {
            self.vacant.push(peer);
        }
    }

    /// Notes any authenticated traffic from `peer`, as proof of life.
    #[inline]
    pub fn heard(&mut self, peer: Peer, now: Tick) {
        // The agenda is left early, and put right when the peer next comes up.
        self.heard[peer.index()] = now;
        self.last_heard = now;
    }

    /// When `peer` was last heard, or else added.
    pub fn heard_at(&self, peer: Peer) -> Tick {
        self.heard[peer.index()]
    }

    /// Notes a heartbeat from `peer`: proof of life, and a sample for φ.
    pub fn heartbeat(&mut self, peer: Peer, now: Tick) {
        self.heard(peer, now);
        let Some(record) = &mut self.records[peer.index()] else { return };
        record.rhythm.beat(now, self.rules.config.heartbeat_interval, self.rules.deviations);
        if record.state == record.announced && !record.wants_witnesses {
            self.agenda.set(peer.index(), now, record.deadline(now, &self.rules));
        }
    }

    /// Probes `peer` in the next sweep, on a hint that it may have failed.
    pub fn doubt(&mut self, peer: Peer, now: Tick) {
        self.update(peer, now, |record, rules, _| record.hurry(now, rules));
    }

    /// Takes the answer to probe `id`, which the peer says, by its own clock, that it `received`
    /// and `replied` to at those times. An answer to no recent probe is only proof of life.
    pub fn answered(&mut self, peer: Peer, id: u32, now: Tick, received: Tick, replied: Tick) {
        self.heard(peer, now);
        let resumed = if self.pause(now).is_zero() { self.resumed } else { now };
        self.update(peer, now, |record, rules, rng| {
            let Some(sent) = record.take_probe(id, now) else { return };
            // A round trip that spans this node's own pause says nothing of the path.
            let slow = sent >= resumed
                && record.measure(now, now - sent, Legs::new(sent, received, replied, now));
            record.reply(now, sent, slow, rules, rng);
        });
    }

    /// Notes whether the neighbour `witness` says that it has `reached` `peer`.
    pub fn witnessed(&mut self, peer: Peer, witness: Peer, reached: bool, now: Tick) {
        self.update(peer, now, |record, _, _| record.witnesses.record(witness, reached, now));
    }

    /// Quarantines `peer` on an operator's order: it is not probed until [`Monitor::release`].
    pub fn quarantine(&mut self, peer: Peer, now: Tick) {
        self.update(peer, now, |record, _, _| {
            record.order = Some(Order::Quarantine);
            record.enter(State::Quarantined, now);
        });
    }

    /// Keeps `peer` from being demoted past unresponsive, until [`Monitor::release`].
    pub fn hold(&mut self, peer: Peer, now: Tick) {
        self.update(peer, now, |record, _, _| record.order = record.order.or(Some(Order::Hold)));
    }

    /// Lifts an operator's order. A peer let out of quarantine is suspect until it answers.
    pub fn release(&mut self, peer: Peer, now: Tick) {
        let Some(record) = &mut self.records[peer.index()] else { return };
        if record.order.take() == Some(Order::Quarantine) {
            let fresh = Record::new(now, &self.rules);
            record.announced = std::mem::replace(record, fresh).announced;
            record.enter(State::Suspect, now);
            self.heard[peer.index()] = now;
        }
        self.agenda.set(peer.index(), now, now);
    }

    /// How `peer` stands. One that was removed is dead.
    pub fn state(&self, peer: Peer) -> State {
        self.records[peer.index()].as_ref().map_or(State::Dead, |record| record.state)
    }

    /// The figures of `peer`, unless it was removed.
    pub fn report(&self, peer: Peer, now: Tick) -> Option<Report> {
        Some(self.records[peer.index()].as_ref()?.report(now, self.heard[peer.index()]))
    }

    /// Applies every rule that has come due, and calls `act` with what the owner must do.
    pub fn sweep(&mut self, now: Tick, act: impl FnMut(Peer, Action)) {
        self.sweep_with(now, Agenda::due, act);
    }

    /// [`Monitor::sweep`] without vector instructions, to measure and check it against.
    #[doc(hidden)]
    pub fn sweep_scalar(&mut self, now: Tick, act: impl FnMut(Peer, Action)) {
        self.sweep_with(now, Agenda::due_scalar, act);
    }

    fn sweep_with(
        &mut self,
        now: Tick,
        scan: impl Fn(&Agenda, Tick, &mut Vec<u32>),
        mut act: impl FnMut(Peer, Action),
    ) {
        let pause = self.pause(now);
        if !pause.is_zero() {
            self.excuse(now, pause);
        }
        self.last_sweep = now;
        scan(&self.agenda, now, &mut self.due);
        if self.due.is_empty() {
            return;
        }
        for index in 0..self.due.len() {
            self.attend(Peer(self.due[index]), now, &mut act);
        }
        self.due.clear();
        self.probes.sort_unstable();
        for (_, peer, id) in self.probes.drain(..) {
            act(peer, Action::Probe { id });
        }
    }

    fn attend(&mut self, peer: Peer, now: Tick, act: &mut impl FnMut(Peer, Action)) {
        let Some(Some(record)) = self.records.get_mut(peer.index()) else {
            return self.agenda.set(peer.index(), now, Tick::NEVER);
        };
        let (heard, rules) = (self.heard[peer.index()], &self.rules);
        let others_heard = now - self.last_heard < rules.config.unresponsive_after;
        record.expire_probe(now, rules, &mut self.rng);
        record.judge(now, heard, others_heard, rules);
        if std::mem::replace(&mut record.announced, record.state) != record.state {
            act(peer, Action::Changed(record.state));
        }
        if std::mem::take(&mut record.wants_witnesses) {
            act(peer, Action::Canvass);
        }
        if let Some((priority, id)) = record.poll_probe(now, rules) {
            self.probes.push((priority, peer, id));
        }
        self.agenda.set(peer.index(), now, record.deadline(heard, rules));
    }

    /// How long this node has stood still since the last sweep.
    fn pause(&self, now: Tick) -> Duration {
        (now - self.last_sweep).saturating_sub(self.rules.config.heartbeat_interval)
    }

    #[cold]
    fn excuse(&mut self, now: Tick, pause: Duration) {
        self.resumed = now;
        self.agenda.reset(now);
        for heard in &mut self.heard {
            *heard = now.min(*heard + pause);
        }
        for record in self.records.iter_mut().flatten() {
            record.excuse(pause);
        }
    }

    /// Changes a peer's record, and has the next sweep look at it.
    fn update(
        &mut self,
        peer: Peer,
        now: Tick,
        change: impl FnOnce(&mut Record, &Rules, &mut SmallRng),
    ) {
        if let Some(record) = &mut self.records[peer.index()] {
            change(record, &self.rules, &mut self.rng);
            self.agenda.set(peer.index(), now, now);
        }
    }
}

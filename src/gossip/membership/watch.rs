//! Heartbeats and probes. The health monitor judges; this carries its questions and acts on its verdicts.

use std::time::Duration;

use smallvec::SmallVec;

use super::census::{Sighting, Sightings};
use super::message::Message;
use super::{Change, Membership, Net};
use crate::gossip::link::LinkId;
use crate::gossip::{DownReason, Event, NodeId, Role, Subjects};
use crate::health::{self, Action, State};
use crate::time::Tick;

/// One notice of an outage silences others for this long, which also ends its flood.
const OUTAGE_QUIET: Duration = Duration::from_secs(30);

/// How closely a link is watched.
#[derive(Clone, Copy)]
pub enum Pace {
    Usual,
    /// For a leaf's lanes but the first, so that an idle leaf costs its relay little however many it
    /// has. They follow the first lane's [`Verdicts`](super::Verdicts).
    Slow,
}

/// How many times rarer heartbeats and probes are at the slow pace.
const SLOWNESS: u32 = 10;

/// The links that are watched at one pace.
pub struct Watch {
    monitor: health::Monitor,
    /// The link of each of the monitor's peers.
    links: Vec<LinkId>,
    heartbeat_interval: Duration,
    heartbeat_at: Tick,
}

impl Watch {
    pub fn at_each_pace(now: Tick, usual: &health::Config, seed: u64) -> [Self; 2] {
        let slow = health::Config {
            heartbeat_interval: SLOWNESS * usual.heartbeat_interval,
            probe_interval: SLOWNESS * usual.probe_interval,
            ..usual.clone()
        };
        [usual, &slow].map(|config| Self {
            monitor: health::Monitor::new(config, seed),
            links: Vec::new(),
            heartbeat_interval: config.heartbeat_interval,
            heartbeat_at: now,
        })
    }

    pub fn links(&self) -> impl Iterator<Item = LinkId> {
        self.links.iter().copied().filter(|link| *link != LinkId::NONE)
    }

    pub fn add(&mut self, now: Tick, link: LinkId) -> health::Peer {
        let peer = self.monitor.add(now);
        self.links.resize(self.links.len().max(peer.index() + 1), LinkId::NONE);
        self.links[peer.index()] = link;
        peer
    }

    pub fn remove(&mut self, peer: health::Peer) {
        self.monitor.remove(peer);
        self.links[peer.index()] = LinkId::NONE;
    }

    fn take_heartbeat(&mut self, now: Tick) -> bool {
        let (is_due, interval) = (self.heartbeat_at <= now, self.heartbeat_interval);
        if is_due {
            self.heartbeat_at = (self.heartbeat_at + interval).max(now + interval / 2);
        }
        is_due
    }
}

impl Membership {
    /// The monitor that watches a neighbour, and its name there.
    #[inline]
    fn monitor(&mut self, link: LinkId) -> Option<(&mut health::Monitor, health::Peer)> {
        let (pace, peer) = self.neighbor(link)?.health;
        Some((&mut self.watches[pace as usize].monitor, peer))
    }

    /// Takes any authentic packet as a sign of life.
    #[inline]
    pub fn heard(&mut self, now: Tick, link: LinkId) {
        if let Some((monitor, peer)) = self.monitor(link) {
            monitor.heard(peer, now);
        }
    }

    pub fn health(&self, now: Tick, link: LinkId) -> Option<health::Report> {
        let (pace, peer) = self.neighbor(link)?.health;
        self.watches[pace as usize].monitor.report(peer, now)
    }

    pub(super) fn watch(&mut self, net: &mut Net<'_>) {
        let (now, mut actions) = (net.cx.now, SmallVec::<[_; 16]>::new());
        for pace in [Pace::Usual, Pace::Slow] {
            if self.watches[pace as usize].take_heartbeat(now) {
                self.beat(net, pace);
            }
            let Watch { monitor, links, .. } = &mut self.watches[pace as usize];
            monitor.sweep(now, |peer, action| actions.push((links[peer.index()], action)));
        }
        self.follow_verdicts(net);
        for (link, action) in actions {
            let Some(neighbor) = self.neighbor(link) else { continue };
            let (id, role, (pace, peer)) = (neighbor.peer.id, neighbor.peer.role, neighbor.health);
            match action {
                Action::Probe { id } => self.note(net, link, &Message::Probe(id), true),
                Action::Changed(State::Alive) => {}
                Action::Changed(State::Suspect) => {
                    net.cx.emit(Event::Suspected(neighbor.peer.clone()))
                }
                Action::Changed(State::Unresponsive | State::Quarantined | State::Dead) => {
                    if net.links.lane() == 0 && self.joins_leaf_and_relay(link) {
                        let heard = self.watches[pace as usize].monitor.heard_at(peer);
                        self.verdicts.give(now, id, heard);
                    }
                    self.part(net, link, DownReason::Failed, None);
                    if role == Role::Member {
                        self.tell_members(net, &Message::Fail(id));
                    }
                }
                Action::Canvass => self.tell_members(net, &Message::Canvass(id)),
            }
        }
    }

    fn follow_verdicts(&mut self, net: &mut Net<'_>) {
        let slow = &self.watches[Pace::Slow as usize];
        if slow.links.is_empty() {
            return;
        }
        let links = slow.links().filter_map(|link| {
            let neighbor = self.neighbors[link.index()].as_ref()?;
            Some((link, neighbor.peer.id, slow.monitor.heard_at(neighbor.health.1)))
        });
        for link in self.verdicts.follow(links) {
            self.part(net, link, DownReason::Failed, None);
        }
    }

    fn beat(&mut self, net: &mut Net<'_>, pace: Pace) {
        let to_members = Message::Heartbeat(match pace {
            Pace::Usual => self.census.refresh(net.cx),
            Pace::Slow => Sightings::new(),
        });
        let to_gateways = Message::Heartbeat(Sightings::new());
        for index in 0..self.watches[pace as usize].links.len() {
            let id = self.watches[pace as usize].links[index];
            if let Some(link) = net.links.get_mut(id) {
                link.sample_rates(net.cx.now);
                let heartbeat =
                    if link.peer.role == Role::Member { &to_members } else { &to_gateways };
                self.note(net, id, heartbeat, false);
            }
        }
    }

    fn tell_members(&mut self, net: &mut Net<'_>, message: &Message) {
        for index in 0..self.active.len() {
            self.send(net, self.active[index], message);
        }
    }

    pub(super) fn handle_heartbeat(
        &mut self,
        net: &mut Net<'_>,
        link: LinkId,
        sightings: &[Sighting],
    ) {
        let Some((monitor, peer)) = self.monitor(link) else { return };
        monitor.heartbeat(peer, net.cx.now);
        if self.active.contains(&link) && self.census.merge(net.cx, sightings) {
            self.spread_outage(net, &Subjects::all());
        }
    }

    pub(super) fn handle_answer(&mut self, now: Tick, link: LinkId, probe: u32, at: Tick) {
        if let Some((monitor, peer)) = self.monitor(link) {
            monitor.answered(peer, probe, now, at, at);
        }
    }

    pub(super) fn handle_canvass(&mut self, net: &mut Net<'_>, from: LinkId, of: NodeId) {
        if let Some((monitor, peer)) = self.member(of).and_then(|link| self.monitor(link)) {
            let is_reached = monitor.state(peer) == State::Alive;
            self.send(net, from, &Message::Witness { of, is_reached });
        }
    }

    /// Another's word never evicts: it only has this node probe at once.
    pub(super) fn handle_witness(&mut self, now: Tick, from: LinkId, of: NodeId, is_reached: bool) {
        let Some((_, witness)) = self.neighbor(from).map(|it| it.health) else { return };
        if let Some((monitor, peer)) = self.member(of).and_then(|link| self.monitor(link)) {
            monitor.witnessed(peer, witness, is_reached, now);
            if !is_reached {
                monitor.doubt(peer, now);
            }
        }
    }

    pub(super) fn spread_outage(&mut self, net: &mut Net<'_>, subjects: &Subjects) {
        let spread = if net.cx.now < self.outage.1 { self.outage.0 } else { Subjects::default() };
        let mut both = spread;
        both.merge(subjects);
        if both == spread {
            return;
        }
        self.outage = (both, net.cx.now + OUTAGE_QUIET);
        self.tell_members(net, &Message::Outage(*subjects));
        // A node that started since has missed nothing that it was owed.
        if self.census.is_veteran(net.cx) {
            self.changes.push_back(Change::Outage(Box::new(*subjects)));
        }
    }
}

//! Heartbeats and probes. The health monitor judges; this carries its questions and acts on its verdicts.

use std::time::Duration;

use smallvec::SmallVec;

use super::census::{Sighting, Sightings};
use super::message::Message;
use super::{Change, Membership, Net};
use crate::gossip::link::LinkId;
use crate::gossip::{DownReason, Event, NodeId, Role};
use crate::health::{self, Action, State};
use crate::time::Tick;

/// One notice of an outage silences others for this long, which also ends its flood.
const OUTAGE_QUIET: Duration = Duration::from_secs(30);

impl Membership {
    /// Takes any authentic packet as a sign of life.
    #[inline]
    pub fn heard(&mut self, now: Tick, link: LinkId) {
        if let Some(health) = self.neighbor(link).map(|neighbor| neighbor.health) {
            self.monitor.heard(health, now);
        }
    }

    pub fn health(&self, now: Tick, link: LinkId) -> Option<health::Report> {
        self.monitor.report(self.neighbor(link)?.health, now)
    }

    pub(super) fn watch(&mut self, net: &mut Net<'_>) {
        let now = net.cx.now;
        if self.heartbeat_at <= now {
            self.heartbeat_at = (self.heartbeat_at + self.heartbeat_interval)
                .max(now + self.heartbeat_interval / 2);
            self.beat(net);
        }
        let mut actions = SmallVec::<[_; 16]>::new();
        self.monitor.sweep(now, |peer, action| actions.push((self.watched[peer.index()], action)));
        for (link, action) in actions {
            let Some(neighbor) = self.neighbor(link) else { continue };
            let (id, role) = (neighbor.peer.id, neighbor.peer.role);
            match action {
                Action::Probe { id } => self.note(net, link, &Message::Probe(id), true),
                Action::Changed(State::Alive) => {}
                Action::Changed(State::Suspect) => {
                    net.cx.emit(Event::Suspected(neighbor.peer.clone()))
                }
                Action::Changed(State::Unresponsive | State::Quarantined | State::Dead) => {
                    self.part(net, link, DownReason::Failed, None);
                    if role == Role::Member {
                        self.tell_members(net, &Message::Fail(id));
                    }
                }
                Action::Canvass => self.tell_members(net, &Message::Canvass(id)),
            }
        }
    }

    fn beat(&mut self, net: &mut Net<'_>) {
        let to_members = Message::Heartbeat(self.census.refresh(net.cx));
        let to_gateways = Message::Heartbeat(Sightings::new());
        for index in 0..self.watched.len() {
            let id = self.watched[index];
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
        let Some((health, role)) = self.neighbor(link).map(|each| (each.health, each.peer.role))
        else {
            return;
        };
        self.monitor.heartbeat(health, net.cx.now);
        if role == Role::Member && self.census.merge(net.cx, sightings) {
            self.spread_outage(net);
        }
    }

    pub(super) fn handle_answer(&mut self, now: Tick, link: LinkId, probe: u32, at: Tick) {
        if let Some(health) = self.neighbor(link).map(|neighbor| neighbor.health) {
            self.monitor.answered(health, probe, now, at, at);
        }
    }

    pub(super) fn handle_canvass(&mut self, net: &mut Net<'_>, from: LinkId, of: NodeId) {
        if let Some(neighbor) = self.member(of).and_then(|link| self.neighbor(link)) {
            let is_reached = self.monitor.state(neighbor.health) == State::Alive;
            self.send(net, from, &Message::Witness { of, is_reached });
        }
    }

    /// Another's word never evicts: it only has this node probe at once.
    pub(super) fn handle_witness(&mut self, now: Tick, from: LinkId, of: NodeId, is_reached: bool) {
        let health = |link| self.neighbor(link).map(|neighbor| neighbor.health);
        if let Some((peer, witness)) = self.member(of).and_then(health).zip(health(from)) {
            self.monitor.witnessed(peer, witness, is_reached, now);
            if !is_reached {
                self.monitor.doubt(peer, now);
            }
        }
    }

    pub(super) fn spread_outage(&mut self, net: &mut Net<'_>) {
        if net.cx.now < self.outage_quiet_until {
            return;
        }
        self.outage_quiet_until = net.cx.now + OUTAGE_QUIET;
        self.tell_members(net, &Message::Outage);
        // A node that started since has missed nothing that it was owed.
        if self.census.is_veteran(net.cx) {
            self.changes.push_back(Change::Outage);
        }
    }
}

//! Entering and leaving the active view.

use std::time::Duration;

use super::census::long_outage;
use super::message::{Contact, Message, Priority};
use super::watch::Pace;
use super::{Change, Membership, Neighbor, Net, Purpose, contact};
use crate::gossip::context::Context;
use crate::gossip::link::LinkId;
use crate::gossip::{DownReason, Event, NodeId, Role, lone_cluster};

/// The least time between two swaps that one node makes to join split parts.
const SWAP_INTERVAL: Duration = Duration::from_secs(5);
const MAX_CLUSTERS: usize = 4096;

impl Membership {
    /// Free places in the active view, less those kept for requests to anyone but `peer`.
    pub(super) fn room(&self, cx: &Context, peer: Option<NodeId>) -> usize {
        let kept =
            self.errands.iter().filter(|errand| errand.has_asked && errand.peer != peer).count();
        cx.config.active_view.saturating_sub(self.active.len() + kept)
    }

    pub(super) fn handle_neighbor(&mut self, net: &mut Net<'_>, link: LinkId, priority: Priority) {
        let Some(asker) = net.links.get(link).map(|link| link.peer.clone()) else { return };
        if self.take_errand(link).is_none() {
            return;
        }
        let (room, now) = (self.room(net.cx, Some(asker.id)), net.cx.now);
        let takes_pair = room >= 2 || self.active.is_empty();
        let is_welcome = match priority {
            _ if asker.role == Role::Gateway => true,
            _ if self.member(asker.id).is_some() => self.supersedes(net, link),
            Priority::Low | Priority::Leaf => room > 0,
            Priority::Pair => takes_pair,
            Priority::Alone => true,
            Priority::Merge { has_room, .. } if takes_pair || (has_room && room > 0) => true,
            Priority::Merge { beacon, .. } => {
                let beacons = beacon.zip(self.census.steady_beacon(now));
                let is_split =
                    beacons.is_some_and(|(theirs, ours)| theirs != ours) && self.swap_at <= now;
                if is_split {
                    self.swap_at = now + SWAP_INTERVAL;
                }
                is_split
            }
        };
        if !is_welcome {
            self.remember(net, &contact(net.cx, &asker, priority == Priority::Low));
            return self.part(net, link, DownReason::Evicted, None);
        }
        let mut displaced = None;
        if asker.role == Role::Member && self.member(asker.id).is_none() {
            let has_place = matches!(priority, Priority::Alone);
            displaced = self.make_room(net, has_place.then(|| contact(net.cx, &asker, true)));
        }
        self.send(net, link, &Message::Accept { displaced });
        if (asker.role, priority) == (Role::Gateway, Priority::Leaf) {
            self.leaves.add(link, asker.id);
        }
        self.admit(net, link, None);
    }

    pub(super) fn handle_accept(
        &mut self,
        net: &mut Net<'_>,
        link: LinkId,
        displaced: Option<Contact>,
    ) {
        let Some(peer) = net.links.get(link).map(|link| link.peer.clone()) else { return };
        let Some(errand) = self.take_errand(link) else { return };
        let is_full = self.active.len() >= net.cx.config.active_view;
        let is_wanted = match errand.purpose {
            Purpose::Guest => false,
            Purpose::Gateway(gateway) => return self.admit(net, link, Some(gateway)),
            Purpose::Relay => self.backbone.add(net.cx.now, link, peer.id),
            _ if self.member(peer.id).is_some() => self.supersedes(net, link),
            Purpose::Adopt | Purpose::Merge => {
                self.make_room(net, displaced.or(Some(contact(net.cx, &peer, true))));
                true
            }
            _ => !is_full,
        };
        if is_wanted {
            self.admit(net, link, None);
        } else {
            self.part(net, link, DownReason::Evicted, None);
        }
    }

    /// Whether a second link to a neighbour is to replace the first. Both ends agree on that.
    pub(super) fn supersedes(&self, net: &Net<'_>, link: LinkId) -> bool {
        let new = net.links.get(link);
        let old = new.and_then(|new| net.links.get(self.member(new.peer.id)?));
        new.zip(old).is_some_and(|(new, old)| {
            new.hello.incarnation != old.hello.incarnation
                || new.is_dialler() == old.is_dialler()
                || new.is_dialler() == (net.cx.id < new.peer.id)
        })
    }

    /// Evicts the oldest neighbour if the view is full, and returns it.
    fn make_room(&mut self, net: &mut Net<'_>, referral: Option<Contact>) -> Option<Contact> {
        let oldest =
            *self.active.first().filter(|_| self.active.len() >= net.cx.config.active_view)?;
        let evicted = self.contact_of(net.cx, oldest, true);
        self.part(net, oldest, DownReason::Evicted, referral);
        evicted
    }

    /// Makes a neighbour of the peer, in place of any older link to it.
    pub(super) fn admit(&mut self, net: &mut Net<'_>, link: LinkId, gateway: Option<usize>) {
        let Some(peer) = net.links.get(link).map(|link| link.peer.clone()) else { return };
        let mut is_back_from_outage = false;
        if peer.role == Role::Member {
            if let Some(old) = self.member(peer.id) {
                self.part(net, old, DownReason::Replaced, None);
            }
            self.passive.remove(peer.id);
            self.active.push(link);
        } else {
            let last_seen = self.clusters_seen.remove(&peer.cluster);
            is_back_from_outage =
                last_seen.is_some_and(|at| net.cx.now - at >= long_outage(net.cx));
        }
        self.search.gained(&peer, gateway);

        let is_to_relay = self.backbone.has_link(link);
        let is_spare = net.links.lane() > 0 && self.joins_leaf_and_relay(link);
        let pace = if is_spare { Pace::Slow } else { Pace::Usual };
        let health = (pace, self.watches[pace as usize].add(net.cx.now, link));
        if self.neighbors.len() <= link.index() {
            self.neighbors.resize_with(link.index() + 1, || None);
        }
        net.cx.emit(Event::Up(peer.clone()));
        self.neighbors[link.index()] = Some(Neighbor { peer, health, gateway });
        self.changes.push_back(Change::Up(link));
        let border = net.links.get(link).and_then(|link| link.border.clone());
        if let Some(border) = border.filter(|_| is_back_from_outage) {
            self.spread_outage(net, &border.exports);
            // A relay cannot tell a leaf that was away from one that was at other relays. A lone
            // leaf has kept all that it published.
            if is_to_relay && net.cx.config.cluster != lone_cluster(net.cx.id) {
                self.send(net, link, &Message::Outage(border.exports));
            }
        }
    }

    /// Tells the peer why, and ends the link, whether or not it is a neighbour's.
    pub(super) fn part(
        &mut self,
        net: &mut Net<'_>,
        link: LinkId,
        reason: DownReason,
        referral: Option<Contact>,
    ) {
        self.send(net, link, &Message::Disconnect { reason, referral });
        self.close(net, link, reason);
    }

    pub(super) fn handle_disconnect(
        &mut self,
        net: &mut Net<'_>,
        link: LinkId,
        reason: DownReason,
        referral: Option<Contact>,
    ) {
        let was_neighbor = self.neighbor(link).is_some();
        // A peer that gave this node up has just shown that it is alive itself.
        self.close(
            net,
            link,
            if reason == DownReason::Failed { DownReason::Evicted } else { reason },
        );
        if let Some(referral) =
            referral.filter(|referral| was_neighbor && self.is_stranger(net, referral))
        {
            self.dial(net, Purpose::Refill, referral.address, Some(referral.id));
        }
    }

    fn close(&mut self, net: &mut Net<'_>, link: LinkId, reason: DownReason) {
        net.links.close(net.cx.now, link);
        match self.take_errand(link).map(|errand| (errand.purpose, errand.peer)) {
            Some((Purpose::Gateway(gateway), _)) => self.search.retry_gateway(net.cx, gateway),
            Some((Purpose::Relay, Some(relay))) => self.backbone.shun(net.cx.now, relay),
            _ => {}
        }
        let is_leaf = self.leaves.has_link(link);
        self.leaves.remove(link);
        self.backbone.remove(net.cx.now, link, reason);
        let Some(Neighbor { peer, health, gateway }) =
            self.neighbors.get_mut(link.index()).and_then(Option::take)
        else {
            return;
        };
        self.watches[health.0 as usize].remove(health.1);
        self.active.retain(|each| *each != link);
        self.changes.push_back(Change::Down(link));
        self.search.is_missing_peer = reason != DownReason::Left;
        if peer.role == Role::Member {
            self.search.is_missing_member = self.search.is_missing_peer;
            self.search.lost(net.cx, &peer, reason);
            if matches!(reason, DownReason::Evicted | DownReason::KeyRemoved) {
                self.remember(net, &contact(net.cx, &peer, reason == DownReason::KeyRemoved));
            }
        } else if self.clusters_seen.len() < MAX_CLUSTERS
            && !is_leaf
            && !self.neighbors.iter().flatten().any(|other| other.peer.cluster == peer.cluster)
        {
            self.clusters_seen.insert(peer.cluster.clone(), net.cx.now);
        }
        if let Some(gateway) = gateway {
            self.search.retry_gateway(net.cx, gateway);
        }
        let downs = &mut net.cx.counters.downs;
        *match reason {
            DownReason::Failed => &mut downs.failed,
            DownReason::Evicted => &mut downs.evicted,
            DownReason::Left => &mut downs.left,
            DownReason::Replaced => &mut downs.replaced,
            DownReason::Banned => &mut downs.banned,
            DownReason::KeyRemoved => &mut downs.key_removed,
        } += 1;
        net.cx.emit(Event::Down(peer, reason));
    }

    /// Dials again each neighbour whose link this node opened under a key that is no longer first,
    /// so that retiring the old key later ends nothing.
    pub fn rekey(&mut self, net: &mut Net<'_>) {
        for id in self.active.clone() {
            if let Some(link) = net
                .links
                .get(id)
                .filter(|link| link.is_dialler() && !net.links.admission.prefers_key_of(link))
            {
                self.dial(net, Purpose::Rekey, link.peer.address, Some(link.peer.id));
            }
        }
    }
}

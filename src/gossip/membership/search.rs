//! Whom to dial next: seeds, spare peers, lost peers and gateways, each with its own back-off.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use rand::RngExt;

use super::{Membership, Net, Purpose};
use crate::gossip::context::Context;
use crate::gossip::link::{Failure, LinkId};
use crate::gossip::{DownReason, Event, Peer, Role};
use crate::health::Backoff;
use crate::time::Tick;

const JITTER: f64 = 0.25;
pub const REDIAL: Backoff =
    Backoff::new(Duration::from_millis(200), Duration::from_secs(3), JITTER);
const REFILL: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(60), JITTER);
/// Refill rounds that ask only for free places, before one asks for a walk.
const MODEST_ROUNDS: u32 = 3;
const MAX_LOST: usize = 8;
const FIRST_MERGE_PROBE: Duration = Duration::from_millis(500);

/// A deadline that moves further off each time it is met.
#[derive(Default)]
pub struct Retry {
    at: Tick,
    count: u32,
}

impl Retry {
    /// Returns how often it has been met before, if it is due.
    pub fn take(&mut self, cx: &mut Context, backoff: Backoff) -> Option<u32> {
        (self.at <= cx.now).then(|| self.postpone(cx, backoff))
    }

    fn postpone(&mut self, cx: &mut Context, backoff: Backoff) -> u32 {
        let count = self.count;
        *self =
            Self { at: cx.now + backoff.delay(count, &mut cx.rng), count: count.saturating_add(1) };
        count
    }

    pub fn restart(&mut self, at: Tick) {
        *self = Self { at, count: 0 };
    }
}

#[derive(Default)]
struct Gateway {
    addresses: Vec<SocketAddr>,
    retry: Retry,
    is_dialled: bool,
    has_been_up: bool,
}

#[derive(Default)]
pub struct Search {
    /// In the order in which they will be tried.
    seeds: VecDeque<SocketAddr>,
    has_unresolved_seeds: bool,
    /// Seeds that turned out to be this node.
    own_addresses: Vec<SocketAddr>,
    /// Neighbours that fell silent or left. They may be the other side of a partition.
    lost: VecDeque<SocketAddr>,
    gateways: Vec<Gateway>,
    join: Retry,
    refill: Retry,
    lost_probe: Retry,
    seed_probe: Retry,
    has_had_neighbor: bool,
    /// Whether the last neighbour or gateway to go did so without saying that it left.
    pub is_missing_peer: bool,
    /// The same for members alone.
    pub is_missing_member: bool,
}

pub fn rotate(addresses: &mut VecDeque<SocketAddr>) -> Option<SocketAddr> {
    let next = addresses.pop_front()?;
    addresses.push_back(next);
    Some(next)
}

impl Search {
    pub fn reached(&mut self, address: SocketAddr) {
        self.lost.retain(|lost| *lost != address);
    }

    pub fn welcomed(&mut self, cx: &mut Context) {
        self.join.restart(cx.now + cx.config.join_wait);
        // The walks get a head start: they spread links wider than the seed's contacts would.
        self.refill.postpone(cx, REFILL);
    }

    pub fn gained(&mut self, peer: &Peer, gateway: Option<usize>) {
        self.has_had_neighbor |= peer.role == Role::Member;
        if let Some(gateway) = gateway.and_then(|index| self.gateways.get_mut(index)) {
            (gateway.retry.count, gateway.has_been_up) = (0, true);
        }
    }

    pub fn lost(&mut self, cx: &mut Context, peer: &Peer, reason: DownReason) {
        // An evicted node is first given time to follow its referral.
        let pause = if reason == DownReason::Failed { Duration::ZERO } else { REFILL.nominal(0) };
        self.refill.restart(cx.now + pause);
        self.join.restart(cx.now + pause);
        if matches!(reason, DownReason::Failed | DownReason::Left) {
            self.reached(peer.address);
            self.lost.truncate(MAX_LOST - 1);
            self.lost.push_front(peer.address);
            self.lost_probe.restart(cx.now + FIRST_MERGE_PROBE);
        }
    }

    pub fn retry_gateway(&mut self, cx: &mut Context, index: usize) {
        if let Some(gateway) = self.gateways.get_mut(index) {
            gateway.is_dialled = false;
            gateway.retry.postpone(cx, REDIAL);
            cx.emit(Event::WantsAddresses);
        }
    }
}

impl Membership {
    pub fn set_seeds(&mut self, net: &mut Net<'_>, addresses: &[SocketAddr], is_partial: bool) {
        let search = &mut self.search;
        search.has_unresolved_seeds = is_partial;
        search.own_addresses.retain(|own| addresses.contains(own));
        search.seeds.retain(|seed| addresses.contains(seed));
        for address in addresses.iter().filter(|address| !search.own_addresses.contains(address)) {
            if !search.seeds.contains(address) {
                search.seeds.insert(net.cx.rng.random_range(0..=search.seeds.len()), *address);
                search.join.restart(net.cx.now);
                search.seed_probe.restart(net.cx.now + FIRST_MERGE_PROBE);
            }
        }
        self.search(net);
    }

    /// Gateways are matched by position. A link whose address is no longer listed there ends.
    pub fn set_gateways(&mut self, net: &mut Net<'_>, gateways: &[Vec<SocketAddr>]) {
        let is_dropped = |index: usize| {
            let (old, new) = (&self.search.gateways[index].addresses, gateways.get(index));
            // A name that fails to resolve for a moment keeps its link.
            new.is_none_or(|new| {
                !new.is_empty() && !new.iter().any(|address| old.contains(address))
            })
        };
        let dialled = self.errands.iter().filter_map(|errand| match errand.purpose {
            Purpose::Gateway(index) => Some((errand.link, index)),
            _ => None,
        });
        let linked =
            self.neighbor_links().filter_map(|link| Some((link, self.neighbor(link)?.gateway?)));
        let dropped: Vec<_> =
            dialled.chain(linked).filter(|(_, index)| is_dropped(*index)).collect();
        for (link, _) in dropped {
            self.part(net, link, DownReason::Left, None);
        }
        self.search.gateways.resize_with(gateways.len(), Gateway::default);
        for (gateway, addresses) in
            self.search.gateways.iter_mut().zip(gateways).filter(|(_, new)| !new.is_empty())
        {
            if gateway.addresses.is_empty() {
                gateway.retry.restart(net.cx.now);
            }
            gateway.addresses.clone_from(addresses);
        }
        self.search(net);
    }

    /// Whether this node has a neighbour, or no seed but itself.
    pub fn is_ready(&self) -> bool {
        !self.active.is_empty()
            || (self.search.seeds.is_empty() && !self.search.has_unresolved_seeds)
    }

    /// Whether this node is among its own seeds and has never met another, so that it may be the first.
    pub fn may_be_first(&self) -> bool {
        !self.search.has_had_neighbor && !self.search.own_addresses.is_empty()
    }

    /// Whether this cluster has other nodes, or should have.
    pub fn expects_members(&self) -> bool {
        let Search { seeds, has_unresolved_seeds, is_missing_member, .. } = &self.search;
        !seeds.is_empty() || *has_unresolved_seeds || *is_missing_member
    }

    /// Whether there are other nodes, or should be.
    pub fn expects_peers(&self) -> bool {
        self.expects_members()
            || !self.search.gateways.is_empty()
            || self.backbone.is_configured()
            || self.search.is_missing_peer
            || self.neighbor_links().next().is_some()
    }

    /// Whether this node has no link to its backbone, or has lost all the gateways that it dials.
    pub fn is_cut_off(&self) -> bool {
        let is_linked = || self.neighbors.iter().flatten().any(|it| it.peer.role == Role::Gateway);
        (self.backbone.is_configured() && !self.backbone.is_linked())
            || (self.search.gateways.iter().any(|it| it.has_been_up) && !is_linked())
    }

    /// Whether this node still waits for its first neighbour.
    pub fn is_joining(&self) -> bool {
        !self.search.has_had_neighbor && !self.is_ready()
    }

    pub(super) fn search(&mut self, net: &mut Net<'_>) {
        if self.active.is_empty()
            && !self.is_ready()
            && self.search.join.take(net.cx, REDIAL).is_some()
        {
            self.dial_seed(net, Purpose::Join);
        }
        if self.room(net.cx, None) > 0
            && let Some(round) = self.search.refill.take(net.cx, REFILL)
        {
            self.refill(net, round);
        }
        self.seek_other_parts(net);
        self.keep_relays(net);
        for index in 0..self.search.gateways.len() {
            let gateway = &self.search.gateways[index];
            if !gateway.is_dialled && gateway.retry.at <= net.cx.now {
                let address = gateway
                    .addresses
                    .iter()
                    .cycle()
                    .nth(gateway.retry.count as usize % 1024)
                    .copied();
                if address
                    .is_some_and(|address| self.dial(net, Purpose::Gateway(index), address, None))
                {
                    self.search.gateways[index].is_dialled = true;
                } else {
                    self.search.retry_gateway(net.cx, index);
                }
            }
        }
    }

    fn dial_seed(&mut self, net: &mut Net<'_>, purpose: Purpose) -> bool {
        net.cx.emit(Event::WantsAddresses);
        rotate(&mut self.search.seeds).is_some_and(|seed| self.dial_address(net, purpose, seed))
    }

    fn dial_address(&mut self, net: &mut Net<'_>, purpose: Purpose, address: SocketAddr) -> bool {
        let mut neighbors = self.active.iter().filter_map(|link| self.neighbor(*link));
        neighbors.all(|neighbor| neighbor.peer.address != address)
            && self.dial(net, purpose, address, None)
    }

    /// Each round asks more peers at once, since after a mass failure most of them are dead.
    fn refill(&mut self, net: &mut Net<'_>, round: u32) {
        let room = self.room(net.cx, None);
        let knows_all = self.census.cluster_size() <= self.active.len() as u64 + 1;
        if round >= MODEST_ROUNDS && room >= 2 && !knows_all {
            let spare = self.passive.next_to_try(net.cx, false).filter(|_| round.is_multiple_of(2));
            if !spare
                .is_some_and(|spare| self.dial(net, Purpose::Join, spare.address, Some(spare.id)))
            {
                self.dial_seed(net, Purpose::Join);
            }
        }
        let dials = if round < MODEST_ROUNDS { room * (round as usize + 1) } else { room };
        for _ in 0..dials {
            // One free place is not worth the handshakes of asking around.
            let must_have_room = room == 1 && !self.active.is_empty();
            let Some(spare) = self.passive.next_to_try(net.cx, must_have_room) else { return };
            self.dial(net, Purpose::Refill, spare.address, Some(spare.id));
        }
    }

    /// Parts with full views would never miss each other, so lost peers and seeds are probed for ever.
    fn seek_other_parts(&mut self, net: &mut Net<'_>) {
        let interval = net.cx.config.merge_interval;
        let until = |cap| Backoff::new(FIRST_MERGE_PROBE, cap, JITTER);
        if !self.search.lost.is_empty()
            && self.search.lost_probe.take(net.cx, until(interval)).is_some()
            && let Some(lost) = rotate(&mut self.search.lost)
        {
            self.dial_address(net, Purpose::Merge, lost);
        }
        // The beacon's node asks often, and the rest together about once an interval, so that a
        // seed's load does not grow with the cluster.
        if !self.active.is_empty()
            && self.search.seed_probe.take(net.cx, until(interval / 4)).is_some()
            && (!self.search.seeds.is_empty() || self.search.has_unresolved_seeds)
            && (self.census.steady_beacon(net.cx.now) == Some(net.cx.id.prefix())
                || net.cx.rng.random_range(0..4 * self.census.cluster_size().max(4)) == 0)
        {
            self.dial_seed(net, Purpose::Merge);
        }
    }

    pub(super) fn handle_failed(&mut self, net: &mut Net<'_>, link: LinkId, failure: Failure) {
        net.links.close(net.cx.now, link);
        let Some(errand) = self.take_errand(link) else { return };
        let (address, search) = (errand.address, &mut self.search);
        let is_configured = match errand.purpose {
            Purpose::Gateway(index) => {
                search.retry_gateway(net.cx, index);
                true
            }
            Purpose::Relay => {
                errand.peer.into_iter().for_each(|relay| self.backbone.shun(net.cx.now, relay));
                errand.peer.is_none()
            }
            purpose => purpose == Purpose::Join && search.seeds.contains(&address),
        };
        if let Some(reason) = failure.explanation().filter(|_| is_configured) {
            net.cx.emit(Event::Unreachable { address, reason });
        }
        if let Some(peer) = errand.peer {
            self.passive.remove(peer);
        }
        if matches!(failure, Failure::Mismatch | Failure::Itself) {
            search.reached(address);
        }
        if failure == Failure::Itself && search.seeds.contains(&address) {
            search.seeds.retain(|seed| *seed != address);
            search.own_addresses.push(address);
            search.join.restart(net.cx.now);
        }
    }
}

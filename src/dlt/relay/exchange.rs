//! Peer exchange.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4};
use std::time::Duration;

use rand::seq::SliceRandom;

use super::Relay;
use super::peer::Phase;
use crate::dlt::wire::{self, Message, PeerRecord};

const WINDOW: Duration = Duration::from_secs(300);
const REQUESTS_PER_WINDOW: usize = 3;
/// So that one peer cannot fill the address book.
const MAX_LEARNED_PER_REPLY: usize = 32;

impl Relay {
    pub(super) fn on_peers_request(&mut self, at: usize) {
        let (now, asked) = (self.now.tick, &mut self.peers[at].asked_us);
        asked.retain(|time| now - *time < WINDOW);
        if asked.len() == REQUESTS_PER_WINDOW {
            let wait = (asked[0] + WINDOW - now).as_secs_f64().ceil();
            return self.send(at, &Message::PeersLimited(wait as u32));
        }
        asked.push_back(now);

        let asker = self.peers[at].address.map(|address| address.ip());
        // An inbound peer's port is not one that it listens on.
        let mut candidates: Vec<_> = (self.connections().filter(|other| *other != at))
            .map(|other| &self.peers[other])
            .filter(|peer| peer.phase == Phase::Active && peer.target.is_some())
            .filter(|peer| now - peer.since >= self.config.dlt_peer_exchange_min_uptime)
            .filter_map(|peer| match peer.address? {
                SocketAddr::V4(address) if may_share(address, asker?) => {
                    Some((address, peer.node_id))
                }
                _ => None,
            })
            .collect();
        candidates.shuffle(&mut self.rng);
        let mut subnets = Vec::new();
        candidates.retain(|(address, _)| {
            let subnet = address.ip().to_bits() >> 8;
            subnets.push(subnet);
            let sharing = subnets.iter().filter(|other| **other == subnet).count();
            sharing <= self.config.dlt_peer_exchange_max_per_subnet
        });
        candidates.truncate(self.config.dlt_peer_exchange_max_per_reply);
        let records: Vec<_> =
            candidates.iter().map(|(to, id)| wire::peer_record(*to, id)).collect();
        self.send(at, &Message::Peers(&records));
    }

    /// Asks only the peers that we chose, since their answers decide whom we dial.
    pub(super) fn ask_for_peers(&mut self) {
        if self.is_paused || !self.has_room_to_dial() {
            return;
        }
        for at in self.connections() {
            let peer = &mut self.peers[at];
            if peer.phase == Phase::Active
                && peer.target.is_some()
                && peer.next_peers_request <= self.now.tick
            {
                (peer.next_peers_request, peer.owes_peers) = (self.now.tick + WINDOW, true);
                self.send(at, &Message::PeersRequest);
            }
        }
    }

    pub(super) fn on_peers(&mut self, at: usize, records: &[PeerRecord]) {
        let peer = &mut self.peers[at];
        let was_asked = std::mem::take(&mut peer.owes_peers);
        let Some(teller) = peer.address.filter(|_| was_asked) else { return };
        for (address, node_id) in
            records.iter().take(MAX_LEARNED_PER_REPLY).map(wire::read_peer_record)
        {
            let is_named = node_id != Default::default();
            let is_connected = self.peers.iter().any(|peer| {
                peer.address == Some(address.into()) || is_named && peer.node_id == node_id
            });
            if may_share(address, teller.ip()) && node_id != self.node_id && !is_connected {
                self.book.learn(self.now.tick, address.to_string());
            }
        }
    }

    pub(super) fn on_peers_limited(&mut self, at: usize, seconds: u32) {
        let peer = &mut self.peers[at];
        let allowed_at = self.now.tick + Duration::from_secs(seconds.into());
        (peer.next_peers_request, peer.owes_peers) =
            (peer.next_peers_request.max(allowed_at), false);
    }
}

/// Whether `address` may pass between us and `peer`. A peer on the internet neither learns of our
/// private network nor points us at it.
fn may_share(address: SocketAddrV4, peer: IpAddr) -> bool {
    let is_internal = |ip: Ipv4Addr| ip.is_private() || matches!(ip.octets(), [100, 64..128, ..]);
    match *address.ip() {
        ip if address.port() == 0
            || ip.is_link_local()
            || matches!(ip.octets(), [0 | 224.., ..]) =>
        {
            false
        }
        ip if ip.is_loopback() => peer.is_loopback(),
        ip if is_internal(ip) => {
            peer.is_loopback() || matches!(peer, IpAddr::V4(peer) if is_internal(peer))
        }
        _ => true,
    }
}

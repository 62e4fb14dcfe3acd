//! Peer exchange.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4};
use std::time::Duration;

use rand::seq::SliceRandom;

use super::Context;
use super::peers::Peers;
use crate::dlt::wire::{self, Message, PeerRecord};
use crate::time::Tick;

const WINDOW: Duration = Duration::from_secs(300);
const REQUESTS_PER_WINDOW: usize = 3;
/// So that one peer cannot fill the address book.
const MAX_LEARNED_PER_REPLY: usize = 32;

/// The requests for addresses on one connection, in both directions.
#[derive(Default)]
pub(super) struct PeerExchange {
    /// When it last asked, oldest first.
    asked_us: VecDeque<Tick>,
    next_request: Tick,
    is_answer_due: bool,
}

impl PeerExchange {
    pub fn on_limited(&mut self, now: Tick, seconds: u32) {
        self.next_request = self.next_request.max(now + Duration::from_secs(seconds.into()));
        self.is_answer_due = false;
    }
}

pub(super) fn on_request(cx: &mut Context, peers: &mut Peers, at: usize) {
    let (now, asked) = (cx.now.tick, &mut peers[at].peer_exchange.asked_us);
    asked.retain(|time| now - *time < WINDOW);
    if asked.len() == REQUESTS_PER_WINDOW {
        let wait = (asked[0] + WINDOW - now).as_secs_f64().ceil();
        return peers[at].send(cx, &Message::PeersLimited(wait as u32));
    }
    asked.push_back(now);

    let asker = peers[at].address.map(|address| address.ip());
    // An inbound peer's port is not one that it listens on.
    let mut candidates: Vec<_> = (peers.connections().iter())
        .filter(|peer| peer.id != peers[at].id && peer.is_active() && peer.target.is_some())
        .filter(|peer| now - peer.since >= cx.config.dlt_peer_exchange_min_uptime)
        .filter_map(|peer| match peer.address? {
            SocketAddr::V4(address) if may_share(address, asker?) => Some((address, peer.node_id)),
            _ => None,
        })
        .collect();
    candidates.shuffle(&mut cx.rng);
    let mut subnets = Vec::new();
    candidates.retain(|(address, _)| {
        let subnet = address.ip().to_bits() >> 8;
        subnets.push(subnet);
        let sharing = subnets.iter().filter(|other| **other == subnet).count();
        sharing <= cx.config.dlt_peer_exchange_max_per_subnet
    });
    candidates.truncate(cx.config.dlt_peer_exchange_max_per_reply);
    let records: Vec<_> = candidates.iter().map(|(to, id)| wire::peer_record(*to, id)).collect();
    peers[at].send(cx, &Message::Peers(&records));
}

/// Asks only the peers that we chose, since their answers decide whom we dial.
pub(super) fn ask(cx: &mut Context, peers: &mut Peers) {
    if !peers.has_room_to_dial(cx) {
        return;
    }
    for peer in peers.connections_mut() {
        if peer.is_active()
            && peer.target.is_some()
            && peer.peer_exchange.next_request <= cx.now.tick
        {
            peer.peer_exchange.next_request = cx.now.tick + WINDOW;
            peer.peer_exchange.is_answer_due = true;
            peer.send(cx, &Message::PeersRequest);
        }
    }
}

pub(super) fn on_reply(cx: &Context, peers: &mut Peers, at: usize, records: &[PeerRecord]) {
    let was_asked = std::mem::take(&mut peers[at].peer_exchange.is_answer_due);
    let Some(teller) = peers[at].address.filter(|_| was_asked) else { return };
    for (address, node_id) in records.iter().take(MAX_LEARNED_PER_REPLY).map(wire::read_peer_record)
    {
        let is_named = node_id != Default::default();
        let is_connected = peers.connections().iter().any(|peer| {
            peer.address == Some(address.into()) || is_named && peer.node_id == node_id
        });
        if may_share(address, teller.ip()) && !peers.is_own_id(node_id) && !is_connected {
            peers.book.learn(cx.now.tick, address.to_string());
        }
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

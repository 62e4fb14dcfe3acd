//! The life cycle of connections: dialling, accepting, time-outs, strikes and bans.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::book::Contact;
use super::peer::{Peer, Phase};
use super::{Command, Now, PeerId, Relay};
use crate::dlt::Origin;
use crate::dlt::wire::Message;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a peer may leave what we wrote unread.
const STALL_TIMEOUT: Duration = Duration::from_secs(120);
const ALONE_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_STRIKES: u32 = 10;
const BAN: Duration = Duration::from_secs(3600);
/// The longest ban of ours that we honour, so that one frame cannot cut off a seed for good.
const LONGEST_BAN: Duration = Duration::from_secs(24 * 3600);
const LONGEST_REASON: usize = 200;

impl Relay {
    /// Takes an inbound connection. `None` means that it should be closed.
    pub fn handle_accepted(&mut self, now: Now, from: SocketAddr) -> Option<PeerId> {
        self.now = now;
        let inbound = self.peers.iter().filter(|peer| peer.target.is_none());
        let from_there = inbound.filter(|peer| is_at(peer, from.ip())).count();
        if self.book.is_blocked(site(from.ip())) {
            self.totals.drops.blocked_address += 1;
            return None;
        }
        if self.connections().len() >= self.config.dlt_max_connections
            || from_there >= self.config.dlt_max_connections_per_ip
        {
            self.totals.drops.connection_limit += 1;
            return None;
        }
        let peer = self.add_peer(Origin::Stranger).id;
        self.handle_connected(now, peer, from);
        Some(peer)
    }

    /// Takes the news that a [`Command::Dial`] has reached `address`.
    pub fn handle_connected(&mut self, now: Now, peer: PeerId, address: SocketAddr) {
        self.now = now;
        let Some(at) = self.find(peer) else { return };
        let peer = &mut self.peers[at];
        (peer.address, peer.phase, peer.since) = (Some(address), Phase::Handshaking, now.tick);
        self.send_hello(at);
    }

    /// Takes the news that a connection has ended, or could not be made.
    pub fn handle_closed(&mut self, now: Now, peer: PeerId, reason: &str) {
        self.now = now;
        let Some(at) = self.find(peer) else { return };
        self.forget(at, reason);
        self.settle();
    }

    pub(super) fn tend_connections(&mut self) {
        let now = self.now.tick;
        for at in self.connections() {
            let peer = &self.peers[at];
            let reason = match peer.phase {
                Phase::Connecting if now - peer.since >= CONNECT_TIMEOUT => "no answer",
                Phase::Handshaking if now - peer.since >= HANDSHAKE_TIMEOUT => "no hello",
                Phase::Active
                    if peer.backlog.needs_status && now - peer.written_at >= STALL_TIMEOUT =>
                {
                    "it has stopped reading"
                }
                _ => continue,
            };
            self.totals.drops.timeout += 1;
            self.close(at, reason);
        }
        self.book.expire(now);

        // Peers that bring no blocks are no company for a relay that has seeds.
        let has_company = self.connections().any(|at| {
            self.peers[at].phase == Phase::Active
                && (self.is_followed(at) || self.config.dlt_seed.is_empty())
        });
        if has_company || self.book.contacts.is_empty() {
            self.book.accompanied_at = now;
        } else if now - self.book.accompanied_at >= ALONE_TIMEOUT {
            tracing::warn!("no ledger upstream for a minute: clearing bans and dialling again");
            self.totals.work.emergency_resets += 1;
            self.book.forgive_all(now);
        }

        while let Some(target) = self.book.take_due(now, true) {
            self.dial(target, Origin::Upstream);
        }
        while self.has_room_to_dial()
            && let Some(target) = self.book.take_due(now, false)
        {
            self.dial(target, Origin::Stranger);
        }
    }

    pub(super) fn has_room_to_dial(&self) -> bool {
        let is_learned = |peer: &&Peer| peer.origin == Origin::Stranger && peer.target.is_some();
        self.peers.iter().filter(is_learned).count() < self.config.dlt_max_outbound
            && self.connections().len() < self.config.dlt_max_connections
    }

    fn dial(&mut self, target: String, origin: Origin) {
        let peer = self.add_peer(origin);
        peer.target = Some(target.clone());
        let command = Command::Dial(peer.id, target);
        self.commands.push_back(command);
    }

    fn add_peer(&mut self, origin: Origin) -> &mut Peer {
        self.last_peer_id += 1;
        self.peers.push_mut(Peer::new(PeerId(self.last_peer_id), origin, self.now.tick))
    }

    /// Another open connection that has named the same node id.
    pub(super) fn twin_of(&self, at: usize) -> Option<usize> {
        let node_id = Some(self.peers[at].node_id).filter(|id| *id != Default::default())?;
        let twins = self.connections().filter(|other| {
            let peer = &self.peers[*other];
            *other != at && peer.phase != Phase::Closed && peer.node_id == node_id
        });
        twins.min_by_key(|other| self.peers[*other].target.is_some())
    }

    pub(super) fn strike(&mut self, at: usize, reason: &str) {
        let peer = &mut self.peers[at];
        if peer.origin == Origin::Backbone || peer.phase == Phase::Closed {
            return;
        }
        self.totals.work.strikes += 1;
        peer.strikes += 1;
        if peer.strikes < MAX_STRIKES {
            return;
        }
        tracing::warn!(peer = peer.name(), reason, "banning a ledger peer");
        self.totals.work.bans_given += 1;
        let mut farewell = Vec::new();
        Message::SoftBan(BAN.as_secs() as u32, reason.as_bytes()).write(&mut farewell);
        self.close_with(at, reason, farewell);
        let until = self.now.tick + BAN;
        self.contact(at).into_iter().for_each(|contact| contact.banned_until = until);
    }

    pub(super) fn on_soft_ban(&mut self, at: usize, seconds: u32, reason: &[u8]) {
        let reason = reason[..reason.len().min(LONGEST_REASON)].escape_ascii().to_string();
        tracing::warn!(
            peer = self.peers[at].name(),
            seconds,
            reason,
            "a ledger peer has banned us"
        );
        self.totals.work.bans_received += 1;
        self.close(at, "it has banned us");
        let until = self.now.tick + Duration::from_secs(seconds.into()).min(LONGEST_BAN);
        self.contact(at).into_iter().for_each(|contact| contact.unwelcome_until = until);
    }

    pub(super) fn refuse_oversized(&mut self, at: usize) {
        self.totals.drops.oversized_frame += 1;
        self.close(at, "it sent a frame over 2 MiB");
        let ip = self.peers[at].address.map(|address| address.ip());
        // Others at the same address would be locked out with it, and all local programs share one.
        let is_shared = |ip: &IpAddr| {
            ip.is_loopback()
                || self.peers.iter().any(|it| it.phase != Phase::Closed && is_at(it, *ip))
        };
        if let Some(ip) = ip.filter(|ip| !is_shared(ip)) {
            self.book.block(site(ip), self.now.tick + BAN);
        }
    }

    pub(super) fn close(&mut self, at: usize, reason: &str) {
        self.close_with(at, reason, Vec::new());
    }

    fn close_with(&mut self, at: usize, reason: &str, farewell: Vec<u8>) {
        let peer = &self.peers[at];
        if peer.origin != Origin::Backbone && peer.phase != Phase::Closed {
            self.commands.push_back(Command::Close(peer.id, farewell));
            self.forget(at, reason);
        }
    }

    fn forget(&mut self, at: usize, reason: &str) {
        let peer = &mut self.peers[at];
        let was_active = std::mem::replace(&mut peer.phase, Phase::Closed) == Phase::Active;
        if peer.origin == Origin::Upstream {
            tracing::warn!(peer = peer.name(), reason, "no connection to a ledger upstream");
        } else {
            tracing::debug!(peer = peer.name(), reason, "a ledger connection has ended");
        }
        if let Some(target) = &peer.target {
            let active_for = was_active.then(|| self.now.tick - peer.since);
            self.book.release(self.now.tick, target, active_for, &mut self.rng);
        }
        self.pull.forget(peer.id);
        self.resolve_forks();
    }

    fn contact(&mut self, at: usize) -> Option<&mut Contact> {
        self.book.contacts.get_mut(self.peers[at].target.as_ref()?)
    }
}

/// What one party may be taken to hold: an IPv4 address, or an IPv6 /64.
fn site(ip: IpAddr) -> IpAddr {
    match ip {
        IpAddr::V4(_) => ip,
        IpAddr::V6(ip) => IpAddr::V6((ip.to_bits() >> 64 << 64).into()),
    }
}

fn is_at(peer: &Peer, ip: IpAddr) -> bool {
    peer.address.is_some_and(|address| site(address.ip()) == site(ip))
}

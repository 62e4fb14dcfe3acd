//! The peer table, and the life cycle of connections: dialling, accepting, time-outs, strikes and bans.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::ops::{Index, IndexMut, Range};
use std::time::Duration;

use rand::RngExt;

use super::book::{Book, Contact};
use super::peer::{Peer, Phase};
use super::tree::{BlockTree, Vote};
use super::{Command, Context, PeerId};
use crate::dlt::wire::{Message, PublicKey};
use crate::dlt::{Chain, Origin};

/// The other relays of the cluster count as one peer, which is always the first.
pub(super) const BACKBONE: usize = 0;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const ALONE_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_STRIKES: u32 = 10;
const BAN: Duration = Duration::from_secs(3600);
/// The longest ban of ours that we honour, so that one frame cannot cut off a seed for good.
const LONGEST_BAN: Duration = Duration::from_secs(24 * 3600);
const LONGEST_REASON: usize = 200;

pub(super) struct Peers {
    /// Handlers refer to peers by position, so closed ones stay until [`Peers::remove_closed`].
    list: Vec<Peer>,
    last_id: u64,
    pub book: Book,
    commands: VecDeque<Command>,
    node_id: PublicKey,
    /// What we are called on connections to upstreams. A node pushes once to each node id, and one
    /// that also dials us would pick that connection, on which it cannot be told from a stranger.
    id_for_upstreams: PublicKey,
    /// What [`Chain::follows`] last said of each origin.
    is_followed: [bool; 3],
}

impl Index<usize> for Peers {
    type Output = Peer;

    #[inline]
    fn index(&self, at: usize) -> &Peer {
        &self.list[at]
    }
}

impl IndexMut<usize> for Peers {
    #[inline]
    fn index_mut(&mut self, at: usize) -> &mut Peer {
        &mut self.list[at]
    }
}

impl Peers {
    pub fn new(cx: &mut Context, chain: &dyn Chain) -> io::Result<Self> {
        let mut random_id = || {
            let secret = secp256k1::SecretKey::from_secret_bytes(cx.rng.random());
            let public = secp256k1::PublicKey::from_secret_key(&secret.map_err(io::Error::other)?);
            io::Result::Ok(PublicKey(public.serialize()))
        };
        Ok(Self {
            node_id: random_id()?,
            id_for_upstreams: random_id()?,
            list: vec![Peer::new(PeerId(0), Origin::Backbone, cx.now.tick)],
            last_id: 0,
            book: Book::new(&cx.config, cx.now.tick),
            commands: VecDeque::new(),
            is_followed: followed_by(chain),
        })
    }

    pub fn find(&self, peer: PeerId) -> Option<usize> {
        self.list.binary_search_by_key(&peer, |peer| peer.id).ok()
    }

    /// The positions of the peers that are on TCP connections.
    pub fn positions(&self) -> Range<usize> {
        BACKBONE + 1..self.list.len()
    }

    /// The peers that are on TCP connections.
    pub fn connections(&self) -> &[Peer] {
        &self.list[BACKBONE + 1..]
    }

    #[inline]
    pub fn connections_mut(&mut self) -> &mut [Peer] {
        &mut self.list[BACKBONE + 1..]
    }

    pub fn is_followed(&self, at: usize) -> bool {
        self.is_followed[self.list[at].origin as usize]
    }

    /// The peers that we take the chain from.
    pub fn sources(&self) -> impl Iterator<Item = (usize, &Peer)> {
        self.list.iter().enumerate().filter(|(at, peer)| peer.is_active() && self.is_followed(*at))
    }

    /// Whether any of them is on a connection of our own.
    pub fn has_connected_source(&self) -> bool {
        self.sources().any(|(at, _)| at != BACKBONE)
    }

    /// Our node id, on a connection of this origin.
    pub fn own_id(&self, origin: Origin) -> PublicKey {
        if origin == Origin::Upstream { self.id_for_upstreams } else { self.node_id }
    }

    pub fn is_own_id(&self, node_id: PublicKey) -> bool {
        node_id == self.node_id || node_id == self.id_for_upstreams
    }

    /// Has the tree choose its fork by where our sources stand.
    pub fn choose_fork(&mut self, cx: &mut Context, tree: &mut BlockTree) {
        let vote = |it: &Peer| Vote { origin: it.origin, tip: it.view.tip, lib: it.view.lib };
        tree.choose_fork(cx, self.sources().map(|(_, peer)| vote(peer)));
        self.follow_rewind(tree);
    }

    /// Corrects what we know of each peer, if our chain has lost blocks.
    pub fn follow_rewind(&mut self, tree: &mut BlockTree) {
        if let Some(height) = tree.store.changes.rewound_to.take() {
            for peer in &mut self.list {
                peer.view.note_rewind(height);
                peer.backlog.cancel_pushes();
            }
        }
    }

    pub fn begin_round(&mut self) {
        self.list.iter_mut().for_each(Peer::begin_round);
    }

    pub fn poll_command(&mut self) -> Option<Command> {
        self.commands.pop_front()
    }

    /// Returns whether there were any.
    pub fn remove_closed(&mut self) -> bool {
        let before = self.list.len();
        self.list.retain(|peer| peer.phase != Phase::Closed);
        self.list.len() < before
    }

    /// Adds an inbound connection, unless it is over a limit.
    pub fn accept(&mut self, cx: &mut Context, from: SocketAddr) -> Option<PeerId> {
        let inbound = self.connections().iter().filter(|peer| peer.target.is_none());
        let from_there = inbound.filter(|peer| is_at(peer, from.ip())).count();
        if self.book.is_blocked(site(from.ip())) {
            cx.totals.drops.blocked_address += 1;
            return None;
        }
        if self.connections().len() >= cx.config.dlt_max_connections
            || from_there >= cx.config.dlt_max_connections_per_ip
        {
            cx.totals.drops.connection_limit += 1;
            return None;
        }
        Some(self.add(cx, Origin::Stranger, None))
    }

    /// Ends the connections that have timed out, and dials whoever is due.
    pub fn handle_tick(&mut self, cx: &mut Context, chain: &dyn Chain) {
        let now = cx.now.tick;
        self.is_followed = followed_by(chain);
        for at in self.positions() {
            let peer = &self.list[at];
            let reason = match peer.phase {
                Phase::Connecting if now - peer.since >= CONNECT_TIMEOUT => "no answer",
                Phase::Handshaking if now - peer.since >= HANDSHAKE_TIMEOUT => "no hello",
                Phase::Active if peer.backlog.is_stuck(now) => "it has stopped reading",
                _ => continue,
            };
            cx.totals.drops.timeout += 1;
            self.close(cx, at, reason);
        }
        self.book.expire(now);

        // Peers that bring no blocks are no company for a relay that has seeds.
        let has_company = self.has_connected_source()
            || cx.config.dlt_seed.is_empty() && self.connections().iter().any(Peer::is_active);
        if has_company || self.book.contacts.is_empty() {
            self.book.accompanied_at = now;
        } else if now - self.book.accompanied_at >= ALONE_TIMEOUT {
            tracing::warn!("no ledger upstream for a minute: clearing bans and dialling again");
            cx.totals.work.emergency_resets += 1;
            self.book.forgive_all(now);
        }

        while let Some(target) = self.book.take_due(now, true) {
            self.dial(cx, target, Origin::Upstream);
        }
        while self.has_room_to_dial(cx)
            && let Some(target) = self.book.take_due(now, false)
        {
            self.dial(cx, target, Origin::Stranger);
        }
    }

    pub fn has_room_to_dial(&self, cx: &Context) -> bool {
        let is_learned = |peer: &&Peer| peer.origin == Origin::Stranger && peer.target.is_some();
        self.list.iter().filter(is_learned).count() < cx.config.dlt_max_outbound
            && self.connections().len() < cx.config.dlt_max_connections
    }

    fn dial(&mut self, cx: &Context, target: String, origin: Origin) {
        let peer = self.add(cx, origin, Some(target.clone()));
        self.commands.push_back(Command::Dial(peer, target));
    }

    fn add(&mut self, cx: &Context, origin: Origin, target: Option<String>) -> PeerId {
        self.last_id += 1;
        let id = PeerId(self.last_id);
        self.list.push(Peer { target, ..Peer::new(id, origin, cx.now.tick) });
        id
    }

    /// Closes a connection if it leads back to us or to a node that we already have. Returns
    /// whether the one at `at` stays.
    pub fn keep_one_connection(&mut self, cx: &mut Context, at: usize) -> bool {
        // Anyone can name any node id, so an inbound connection never displaces an upstream. Nor
        // does it give way to one, or two relays that seed each other would cut both.
        let is_upstream = |at: usize| self.list[at].origin == Origin::Upstream;
        let is_pair =
            |first, second: usize| is_upstream(first) && self.list[second].target.is_none();
        let loser = match self.twin_of(at) {
            _ if self.is_own_id(self.list[at].node_id) => at,
            Some(twin) if is_pair(at, twin) || is_pair(twin, at) => return true,
            Some(twin) if is_upstream(at) && !is_upstream(twin) => twin,
            Some(_) => at,
            None => return true,
        };
        cx.totals.drops.duplicate_node += 1;
        self.close(cx, loser, "we are already connected to that node");
        loser != at
    }

    /// Another open connection that has named the same node id.
    fn twin_of(&self, at: usize) -> Option<usize> {
        let node_id = Some(self.list[at].node_id).filter(|id| *id != Default::default())?;
        let twins = self.positions().filter(|other| {
            let peer = &self.list[*other];
            *other != at && peer.phase != Phase::Closed && peer.node_id == node_id
        });
        twins.min_by_key(|other| self.list[*other].target.is_some())
    }

    pub fn strike(&mut self, cx: &mut Context, at: usize, reason: &str) {
        let peer = &mut self.list[at];
        if at == BACKBONE || peer.phase == Phase::Closed {
            return;
        }
        cx.totals.work.strikes += 1;
        peer.strikes += 1;
        if peer.strikes < MAX_STRIKES {
            return;
        }
        tracing::warn!(peer = peer.name(), reason, "banning a ledger peer");
        cx.totals.work.bans_given += 1;
        let mut farewell = Vec::new();
        Message::SoftBan(BAN.as_secs() as u32, reason.as_bytes()).write(&mut farewell);
        self.close_with(cx, at, reason, farewell);
        self.contact(at).into_iter().for_each(|contact| contact.banned_until = cx.now.tick + BAN);
    }

    pub fn on_soft_ban(&mut self, cx: &mut Context, at: usize, seconds: u32, reason: &[u8]) {
        let reason = reason[..reason.len().min(LONGEST_REASON)].escape_ascii().to_string();
        tracing::warn!(peer = self.list[at].name(), seconds, reason, "a ledger peer has banned us");
        cx.totals.work.bans_received += 1;
        self.close(cx, at, "it has banned us");
        let until = cx.now.tick + Duration::from_secs(seconds.into()).min(LONGEST_BAN);
        self.contact(at).into_iter().for_each(|contact| contact.unwelcome_until = until);
    }

    pub fn refuse_oversized(&mut self, cx: &mut Context, at: usize) {
        self.close(cx, at, "it sent a frame over 2 MiB");
        let ip = self.list[at].address.map(|address| address.ip());
        // Others at the same address would be locked out with it, and all local programs share one.
        let is_shared = |ip: &IpAddr| {
            ip.is_loopback()
                || self.list.iter().any(|it| it.phase != Phase::Closed && is_at(it, *ip))
        };
        if let Some(ip) = ip.filter(|ip| !is_shared(ip)) {
            self.book.block(site(ip), cx.now.tick + BAN);
        }
    }

    pub fn close(&mut self, cx: &mut Context, at: usize, reason: &str) {
        self.close_with(cx, at, reason, Vec::new());
    }

    fn close_with(&mut self, cx: &mut Context, at: usize, reason: &str, farewell: Vec<u8>) {
        if at != BACKBONE && self.list[at].phase != Phase::Closed {
            self.commands.push_back(Command::Close(self.list[at].id, farewell));
            self.note_closed(cx, at, reason);
        }
    }

    pub fn note_closed(&mut self, cx: &mut Context, at: usize, reason: &str) {
        let peer = &mut self.list[at];
        let was_active = std::mem::replace(&mut peer.phase, Phase::Closed) == Phase::Active;
        if peer.origin == Origin::Upstream {
            tracing::warn!(peer = peer.name(), reason, "no connection to a ledger upstream");
        } else {
            tracing::debug!(peer = peer.name(), reason, "a ledger connection has ended");
        }
        if let Some(target) = &peer.target {
            let active_for = was_active.then(|| cx.now.tick - peer.since);
            self.book.release(cx.now.tick, target, active_for, &mut cx.rng);
        }
    }

    fn contact(&mut self, at: usize) -> Option<&mut Contact> {
        self.book.contacts.get_mut(self.list[at].target.as_ref()?)
    }
}

fn followed_by(chain: &dyn Chain) -> [bool; 3] {
    [Origin::Upstream, Origin::Backbone, Origin::Stranger].map(|origin| chain.follows(origin))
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

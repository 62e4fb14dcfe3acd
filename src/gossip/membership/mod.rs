//! HyParView: a small, symmetric active view of neighbours, and a passive view to replace them from.
//!
//! A neighbour is a link, and a link's control messages arrive in order, so both ends always agree.
//! Whoever evicts a neighbour refers it to the newcomer: e–f becomes e–j and j–f. Joins and merges
//! thus keep every degree, and set off no chain of evictions.

mod backbone;
mod census;
mod message;
mod passive;
mod search;
mod verdicts;
mod view;
mod walk;
mod watch;

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::time::Duration;

use rand::RngExt;

pub(crate) use self::backbone::LatestRanking;
use self::backbone::{Backbone, Leaves};
use self::census::Census;
use self::message::{Contact, Message, Priority, Unreadable};
use self::passive::{Joiners, Passive, full_life};
use self::search::Search;
pub(crate) use self::verdicts::Verdicts;
use self::watch::{Pace, Watch};
use super::context::Context;
use super::link::frame::protocol;
use super::link::{LinkEvent, LinkId, Links, in_scope_of};
use super::{DownReason, Event, NodeId, Peer, Profile, Role, Subjects};
use crate::health;
use crate::time::Tick;

/// How long a link may stay without either end becoming the other's neighbour.
const ERRAND_TIMEOUT: Duration = Duration::from_secs(5);

/// What broadcast must be told.
pub(crate) enum Change {
    Up(LinkId),
    Down(LinkId),
    Outage(Box<Subjects>),
}

struct Neighbor {
    peer: Peer,
    health: (Pace, health::Peer),
    /// The configured gateway that it was dialled for.
    gateway: Option<usize>,
}

/// Why a link exists whose far end is no neighbour.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    /// The peer dialled, and has yet to say why.
    Guest,
    Join,
    /// To start a walk for this node.
    Walk,
    Refill,
    /// A joiner's walk ended here.
    Adopt,
    Merge,
    /// To replace a link that rests on an older key.
    Rekey,
    Gateway(usize),
    /// A relay of this leaf's backbone.
    Relay,
}

struct Errand {
    link: LinkId,
    purpose: Purpose,
    address: SocketAddr,
    peer: Option<NodeId>,
    /// Whether a request is out, for which a place in the view is kept.
    has_asked: bool,
    deadline: Tick,
}

/// What membership acts through.
pub(crate) struct Net<'a> {
    pub cx: &'a mut Context,
    pub links: &'a mut Links,
}

pub(crate) struct Membership {
    /// Members and gateways, by link.
    neighbors: Vec<Option<Neighbor>>,
    /// The active view, oldest first.
    active: Vec<LinkId>,
    passive: Passive,
    joiners: Joiners,
    errands: Vec<Errand>,
    search: Search,
    census: Census,
    /// By [`Pace`].
    watches: [Watch; 2],
    verdicts: Verdicts,
    backbone: Backbone,
    leaves: Leaves,
    /// When a gateway to each cluster was last up.
    clusters_seen: BTreeMap<String, Tick>,
    shuffle_at: Tick,
    swap_at: Tick,
    /// The subjects of the outages that were spread last, and until when those stand for others.
    outage: (Subjects, Tick),
    is_leaving: bool,
    changes: VecDeque<Change>,
    scratch: Vec<u8>,
}

impl Membership {
    pub fn new(cx: &mut Context, profile: &Profile) -> Self {
        Self {
            neighbors: Vec::new(),
            active: Vec::new(),
            passive: Passive::default(),
            joiners: Joiners::default(),
            errands: Vec::new(),
            search: Search::default(),
            census: Census::new(cx),
            watches: Watch::at_each_pace(cx.now, &profile.health, cx.rng.random()),
            verdicts: profile.verdicts.clone(),
            backbone: Backbone::new(profile.ranking.clone()),
            leaves: Leaves::default(),
            clusters_seen: BTreeMap::new(),
            shuffle_at: cx.now + cx.config.shuffle_interval.mul_f64(cx.rng.random_range(0.1..0.5)),
            swap_at: cx.now,
            outage: (Subjects::default(), cx.now),
            is_leaving: false,
            changes: VecDeque::new(),
            scratch: Vec::new(),
        }
    }

    pub fn poll_change(&mut self) -> Option<Change> {
        self.changes.pop_front()
    }

    /// The links of members and gateways.
    pub fn neighbor_links(&self) -> impl Iterator<Item = LinkId> + use<'_> {
        self.watches.iter().flat_map(Watch::links)
    }

    pub fn active(&self) -> &[LinkId] {
        &self.active
    }

    pub fn passive_count(&self) -> usize {
        self.passive.len()
    }

    /// The beacon, and the size of the cluster.
    pub fn census(&self) -> (u32, u64) {
        (self.census.beacon(), self.census.cluster_size())
    }

    fn neighbor(&self, link: LinkId) -> Option<&Neighbor> {
        self.neighbors.get(link.index())?.as_ref()
    }

    fn member(&self, id: NodeId) -> Option<LinkId> {
        self.active
            .iter()
            .copied()
            .find(|link| self.neighbor(*link).is_some_and(|each| each.peer.id == id))
    }

    /// Runs the periodic work. It is called several times in each heartbeat interval.
    pub fn tick(&mut self, net: &mut Net<'_>) {
        let now = net.cx.now;
        self.watch(net);
        while let Some(index) = self.errands.iter().position(|errand| errand.deadline <= now) {
            self.part(net, self.errands[index].link, DownReason::Evicted, None);
        }
        if self.shuffle_at <= now {
            self.passive.expire(now);
            self.shuffle(net);
            self.shuffle_at =
                now + net.cx.config.shuffle_interval.mul_f64(net.cx.rng.random_range(0.75..1.25));
        }
        self.search(net);
        self.tell_leaves(net);
        if net.links.admission.grants().next().is_some() {
            // It must be there, and current, when a holder first claims a name.
            drop(net.cx.atlas());
        }
    }

    pub fn handle_link_event(&mut self, net: &mut Net<'_>, event: LinkEvent) {
        match event {
            LinkEvent::Up(link) => self.handle_up(net, link),
            LinkEvent::Failed(link, failure) => self.handle_failed(net, link, failure),
            LinkEvent::Moved(link, bearer) => {
                if let Some(neighbor) = self.neighbor(link) {
                    net.cx.emit(Event::Moved(neighbor.peer.clone(), bearer));
                }
            }
        }
    }

    pub fn handle_frame(&mut self, net: &mut Net<'_>, link: LinkId, body: &[u8]) {
        let Some(sender) =
            net.links.get(link).map(|link| (link.peer.id, link.peer.address, link.peer.role))
        else {
            return;
        };
        let (id, address, role) = sender;
        // A node that listens on a wildcard does not know its own address; its first hop does.
        let locate = |contact: Contact| {
            let address =
                if contact.id == id { address } else { in_scope_of(contact.address, address) };
            Contact { address, ..contact }
        };
        let located = |contacts: Vec<Contact>| contacts.into_iter().map(locate).collect::<Vec<_>>();
        let message = match Message::read(body) {
            Ok(message) => message,
            Err(Unreadable::Malformed) => return net.cx.counters.link_drops.malformed += 1,
            Err(Unreadable::Unknown) => return net.cx.counters.link_drops.unknown_frame += 1,
        };
        match (message, role) {
            (Message::Neighbor(priority), _) => self.handle_neighbor(net, link, priority),
            (Message::Accept { displaced }, _) => {
                self.handle_accept(net, link, displaced.map(locate))
            }
            (Message::Disconnect { reason, referral }, _) => {
                self.handle_disconnect(
                    net,
                    link,
                    reason,
                    referral.filter(|_| role == Role::Member).map(locate),
                );
            }
            (Message::Heartbeat(sightings), _) => self.handle_heartbeat(net, link, &sightings),
            (Message::Probe(probe), _) => {
                self.note(net, link, &Message::Answer { probe, at: net.cx.now }, true)
            }
            (Message::Answer { probe, at }, _) => self.handle_answer(net.cx.now, link, probe, at),
            (Message::Outage(subjects), _) => {
                let border = net.links.get(link).and_then(|link| link.border.as_ref());
                let subjects = border.map_or(subjects, |border| border.exports);
                self.spread_outage(net, &subjects)
            }
            (Message::Relays(relays), _) if self.backbone.has_link(link) => {
                self.backbone.rank(located(relays));
                self.keep_relays(net)
            }
            (Message::Relays(_), Role::Member) => net.cx.counters.link_drops.forbidden += 1,
            // The gateway key gives no say in the views.
            (_, Role::Gateway) => net.cx.counters.link_drops.forbidden += 1,
            (Message::Join { room }, _) => self.handle_join(net, link, room),
            (Message::Welcome { is_accepted, contacts }, _) => {
                self.handle_welcome(net, link, is_accepted, &located(contacts));
            }
            (Message::ForwardJoin { ttl, joiner }, _) => self.walk(net, link, ttl, locate(joiner)),
            (Message::Shuffle { ttl, trail, contacts }, _) => {
                self.handle_shuffle(net, link, ttl, trail, located(contacts))
            }
            (Message::ShuffleReply { trail, contacts }, _) => {
                self.handle_shuffle_reply(net, trail, located(contacts))
            }
            (Message::Fail(id), _) => self.handle_witness(net.cx.now, link, id, false),
            (Message::Witness { of, is_reached }, _) => {
                self.handle_witness(net.cx.now, link, of, is_reached)
            }
            (Message::Canvass(id), _) => self.handle_canvass(net, link, id),
        }
    }

    /// Says goodbye to every neighbour, pairing the members off so that they keep their degrees.
    pub fn leave(&mut self, net: &mut Net<'_>) {
        self.is_leaving = true;
        for pair in self.active.clone().chunks_exact(2) {
            let referral = self.contact_of(net.cx, pair[1], true);
            self.part(net, pair[1], DownReason::Left, None);
            self.part(net, pair[0], DownReason::Left, referral);
        }
        self.part_where(net, |_, _| Some(DownReason::Left));
    }

    /// Ends each link for which `verdict` gives a reason.
    pub fn part_where(
        &mut self,
        net: &mut Net<'_>,
        verdict: impl Fn(&Links, LinkId) -> Option<DownReason>,
    ) {
        let links: Vec<_> =
            self.neighbor_links().chain(self.errands.iter().map(|errand| errand.link)).collect();
        for link in links {
            if let Some(reason) = verdict(net.links, link) {
                self.part(net, link, reason, None);
            }
        }
    }

    fn encode(&mut self, message: &Message) -> &[u8] {
        self.scratch.clear();
        message.write(&mut self.scratch);
        &self.scratch
    }

    fn send(&mut self, net: &mut Net<'_>, link: LinkId, message: &Message) {
        net.links.send(net.cx, link, protocol::MEMBERSHIP, self.encode(message));
    }

    /// Sends a message that is worthless when late, so it is never sent again. If it `wants_ack`,
    /// its loss shows the link that the path is failing.
    fn note(&mut self, net: &mut Net<'_>, id: LinkId, message: &Message, wants_ack: bool) {
        if let Some(link) = net.links.get_mut(id) {
            link.channel.note(protocol::MEMBERSHIP, self.encode(message));
            if wants_ack {
                link.channel.ping();
            }
            net.links.wake(id);
        }
    }

    fn own_contact(&self, net: &Net<'_>) -> Contact {
        let has_room = self.room(net.cx, None) > 0;
        Contact { id: net.cx.id, address: net.links.address(), life: full_life(net.cx), has_room }
    }

    fn contact_of(&self, cx: &Context, link: LinkId, has_room: bool) -> Option<Contact> {
        self.neighbor(link).map(|neighbor| contact(cx, &neighbor.peer, has_room))
    }

    fn remember(&mut self, net: &mut Net<'_>, contact: &Contact) {
        if self.is_stranger(net, contact) {
            self.passive.insert(net.cx, contact);
        }
    }

    /// Whether this is a node that may be dialled and is no neighbour yet.
    fn is_stranger(&self, net: &Net<'_>, contact: &Contact) -> bool {
        contact.id != net.cx.id
            && !contact.address.ip().is_unspecified()
            && net.links.admission.allows(Some(contact.id), contact.address)
            && self.member(contact.id).is_none()
    }

    /// Dials, unless a dial to that address is under way for the same role.
    fn dial(
        &mut self,
        net: &mut Net<'_>,
        purpose: Purpose,
        address: SocketAddr,
        peer: Option<NodeId>,
    ) -> bool {
        let is_gateway = matches!(purpose, Purpose::Gateway(_) | Purpose::Relay);
        let role = if is_gateway { Role::Gateway } else { Role::Member };
        let is_repeat =
            |errand: &Errand| errand.address == address && errand.purpose != Purpose::Guest;
        if self.is_leaving || (role == Role::Member && self.errands.iter().any(is_repeat)) {
            return false;
        }
        let Some(link) = net.links.dial(net.cx, address, role, peer) else { return false };
        self.errands.push(Errand {
            link,
            purpose,
            address,
            peer,
            has_asked: false,
            deadline: Tick::NEVER,
        });
        true
    }

    fn take_errand(&mut self, link: LinkId) -> Option<Errand> {
        let index = self.errands.iter().position(|errand| errand.link == link)?;
        Some(self.errands.swap_remove(index))
    }

    /// Makes the request that a new link was dialled for.
    fn handle_up(&mut self, net: &mut Net<'_>, link: LinkId) {
        let Some((id, address)) = net.links.get(link).map(|link| (link.peer.id, link.peer.address))
        else {
            return;
        };
        let dialled = self.take_errand(link).map(|errand| (errand.purpose, errand.address));
        let (purpose, address) = dialled.unwrap_or((Purpose::Guest, address));
        self.search.reached(address);
        let room = self.room(net.cx, Some(id));
        let request = match purpose {
            _ if self.is_leaving => return self.part(net, link, DownReason::Left, None),
            // The key may have been removed, or its grant or the filter changed, during the handshake.
            _ if net.links.get(link).is_some_and(|it| {
                !net.links.admission.holds_key_of(it) || !net.links.has_current_filter(it)
            }) =>
            {
                self.errands.push(Errand {
                    link,
                    purpose,
                    address,
                    peer: Some(id),
                    has_asked: false,
                    deadline: net.cx.now,
                });
                return self.part(net, link, DownReason::KeyRemoved, None);
            }
            Purpose::Guest => None,
            Purpose::Rekey | Purpose::Gateway(_) => Some(Message::Neighbor(Priority::Low)),
            Purpose::Relay => Some(Message::Neighbor(Priority::Leaf)),
            Purpose::Walk => {
                let walk = Message::ForwardJoin {
                    ttl: net.cx.config.walk_ttl,
                    joiner: self.own_contact(net),
                };
                self.send(net, link, &walk);
                return self.part(net, link, DownReason::Evicted, None);
            }
            Purpose::Join | Purpose::Refill if room == 0 => {
                return self.part(net, link, DownReason::Evicted, None);
            }
            Purpose::Join => Some(Message::Join { room: room as u8 }),
            Purpose::Refill if room == net.cx.config.active_view => {
                Some(Message::Neighbor(Priority::Alone))
            }
            Purpose::Adopt if room == 0 => Some(Message::Neighbor(Priority::Pair)),
            Purpose::Refill | Purpose::Adopt => Some(Message::Neighbor(Priority::Low)),
            Purpose::Merge => {
                let beacon = self.census.steady_beacon(net.cx.now);
                Some(Message::Neighbor(Priority::Merge { beacon, has_room: room > 0 }))
            }
        };
        let has_asked = !matches!(
            purpose,
            Purpose::Guest | Purpose::Rekey | Purpose::Gateway(_) | Purpose::Relay
        );
        let deadline = net.cx.now + ERRAND_TIMEOUT;
        self.errands.push(Errand { link, purpose, address, peer: Some(id), has_asked, deadline });
        if let Some(request) = request {
            self.send(net, link, &request);
        }
    }
}

fn contact(cx: &Context, peer: &Peer, has_room: bool) -> Contact {
    Contact { id: peer.id, address: peer.address, life: full_life(cx), has_room }
}

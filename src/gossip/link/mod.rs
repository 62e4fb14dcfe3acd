//! Links: authenticated, encrypted, congestion-controlled packets between two nodes.
//!
//! [`Links`] is one lane's table of them. A link that is up ends only when the layer above closes
//! it: judging a peer's health is not this layer's job.

mod accept;
mod admission;
pub(crate) mod aead;
mod channel;
mod check;
mod congestion;
mod control;
mod curve;
mod dial;
mod fec;
pub(crate) mod frame;
mod handshake;
mod hello;
mod input;
pub(crate) mod keychain;
mod namesake;
mod open;
pub(crate) mod packet;
mod path;
mod received;
mod recovery;
mod route;
mod size;
mod splicer;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::net::SocketAddr;
use std::time::Duration;

use rand::RngExt;

use self::accept::Acceptor;
use self::admission::Admission;
use self::channel::Channel;
pub(crate) use self::channel::{Inlet, Sender, Source};
pub use self::check::{PathCheck, PathReport};
pub(crate) use self::congestion::Bottlenecks;
use self::congestion::Congestion;
pub(crate) use self::control::MAX_CONTROL;
use self::dial::Dial;
pub(crate) use self::dial::Failure;
use self::handshake::{Credential, Session};
pub(crate) use self::hello::VERSIONS;
use self::hello::{Capabilities, Hello};
pub(crate) use self::open::{Link, in_scope_of};
use self::path::Path;
pub(crate) use self::route::Route;
use self::route::Routes;
pub use self::route::Sockets;
use self::size::PacketSize;
use super::context::Context;
use super::filter::Filter;
use super::{Bearer, Cipher, Keys, NodeId, Profile, Role, StreamCommand};
use crate::io::Outbox;
use crate::time::Tick;

/// How long a closed link stays to finish its last control messages.
const LINGER: Duration = Duration::from_secs(1);
/// No burst need be larger, however much the socket holds.
const MAX_BUFFER: usize = 4 << 20;
/// In bytes a second. No setting goes below it, but a peer's word might.
const MIN_CAP: usize = 16 << 10;
const MAX_CLIENT_ADDRESS: usize = 255;

/// A link's place in its lane's table. It is reused once the link is closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LinkId(pub u16);

impl LinkId {
    /// Stands for this node where a link is expected.
    pub const NONE: Self = Self(u16::MAX);

    #[inline]
    pub fn index(self) -> usize {
        self.0.into()
    }
}

pub(crate) enum LinkEvent {
    /// A link is up, dialled or accepted.
    Up(LinkId),
    /// A dial failed. Its id stays taken until it is closed.
    Failed(LinkId, Failure),
    Moved(LinkId, Bearer),
}

enum State {
    Free,
    Dialling(Box<Dial>),
    Failed,
    /// Answered, and waiting until the deadline for the dialler's first sealed packet.
    Unproven(Box<Link>, Tick),
    Open(Box<Link>),
    Closing(Box<Link>, Tick),
}

struct Slot {
    /// The slot's index, and above it random bits that tell this link from earlier ones.
    token: u32,
    state: State,
    is_awake: bool,
    timer: Tick,
}

pub(crate) struct Links {
    lane: u8,
    profile: Profile,
    sockets: Sockets,
    hello: Hello,
    pub admission: Admission,
    slots: Vec<Slot>,
    free: Vec<LinkId>,
    /// The links that may have something to send.
    awake: VecDeque<LinkId>,
    timers: BinaryHeap<Reverse<(Tick, LinkId)>>,
    routes: Routes,
    acceptor: Acceptor,
    events: VecDeque<LinkEvent>,
}

impl Links {
    pub fn new(
        cx: &mut Context,
        lane: u8,
        profile: Profile,
        keys: &Keys,
        sockets: Sockets,
    ) -> Self {
        let config = cx.config.clone();
        let is_fit = |text: &String| {
            text.len() <= MAX_CLIENT_ADDRESS && text.bytes().all(|b| b.is_ascii_graphic())
        };
        let hello = Hello {
            versions: profile.versions.clone(),
            lanes: config.lanes,
            incarnation: cx.rng.random(),
            window: config.link_window.0,
            // The kernel charges a datagram about twice its size.
            buffer: (profile.receive_buffer / 2).min(MAX_BUFFER),
            follows: profile.wants.is_some(),
            namesake: None,
            grant: None,
            address: profile.address,
            cluster: config.cluster.clone(),
            client_address: profile.client_address.clone().filter(is_fit),
            filter: Filter::of_imports(&config.import),
            capabilities: Capabilities::default()
                .with(Capabilities::AEGIS, config.cipher == Cipher::Aegis)
                .with(Capabilities::FEC, config.fec),
        };
        let mut links = Self {
            lane,
            profile,
            sockets,
            hello,
            admission: Admission::default(),
            slots: Vec::new(),
            free: Vec::new(),
            awake: VecDeque::new(),
            timers: BinaryHeap::new(),
            routes: Routes::default(),
            acceptor: Acceptor::new(cx.rng.random()),
            events: VecDeque::new(),
        };
        links.admission.set_keys(keys);
        links
    }

    pub fn lane(&self) -> u8 {
        self.lane
    }

    /// The address that this node advertises.
    pub fn address(&self) -> SocketAddr {
        self.hello.address
    }

    /// Links that are opened from now on use it.
    pub fn set_filter(&mut self, filter: Filter) {
        self.hello.filter = filter;
    }

    /// Whether a link was opened with the filter as it is.
    pub fn has_current_filter(&self, link: &Link) -> bool {
        link.border
            .as_ref()
            .is_none_or(|border| border.inward.patterns() == self.hello.filter.patterns())
    }

    /// What this node imports.
    pub fn filter(&self) -> &Filter {
        &self.hello.filter
    }

    /// The link, if it is up.
    #[inline]
    pub fn get(&self, id: LinkId) -> Option<&Link> {
        match &self.slots.get(id.index())?.state {
            State::Open(link) => Some(link),
            _ => None,
        }
    }

    #[inline]
    pub fn get_mut(&mut self, id: LinkId) -> Option<&mut Link> {
        match &mut self.slots.get_mut(id.index())?.state {
            State::Open(link) => Some(link),
            _ => None,
        }
    }

    /// A name for the link that a later link in its place does not share.
    pub fn token(&self, id: LinkId) -> u32 {
        self.slots[id.index()].token
    }

    #[inline]
    pub fn by_token(&self, token: u32) -> Option<LinkId> {
        let id = LinkId(token as u16);
        self.slots.get(id.index()).filter(|slot| slot.token == token).map(|_| id)
    }

    /// Links of every kind, handshakes included.
    pub fn count(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    pub fn has_closing(&self) -> bool {
        self.slots.iter().any(|slot| matches!(slot.state, State::Closing(..)))
    }

    /// Sends a frame that arrives once, in order with the others sent this way.
    pub fn send(&mut self, cx: &mut Context, id: LinkId, protocol: u8, body: &[u8]) {
        let is_refused =
            self.get_mut(id).is_some_and(|link| !link.channel.control.push(protocol, body));
        cx.counters.link_drops.overloaded += u64::from(is_refused);
        self.wake(id);
    }

    /// Has the link looked at in the next [`Links::transmit`].
    #[inline]
    pub fn wake(&mut self, id: LinkId) {
        if let Some(slot) = self.slots.get_mut(id.index())
            && !std::mem::replace(&mut slot.is_awake, true)
        {
            self.awake.push_back(id);
        }
    }

    /// Ends a link once its control messages have arrived, or ends a dial.
    pub fn close(&mut self, now: Tick, id: LinkId) {
        let slot = &mut self.slots[id.index()];
        match std::mem::replace(&mut slot.state, State::Failed) {
            State::Open(link) => slot.state = State::Closing(link, now + LINGER),
            state => {
                slot.state = state;
                self.release(id);
            }
        }
        self.wake(id);
    }

    pub fn poll_event(&mut self) -> Option<LinkEvent> {
        self.events.pop_front()
    }

    pub fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    pub fn poll_streams(&mut self, run: impl FnMut(StreamCommand<'_>)) {
        self.routes.poll(run);
    }

    pub fn poll_timeout(&self) -> Tick {
        if !self.awake.is_empty() || self.routes.has_loose() || self.has_events() {
            return Tick::ZERO;
        }
        self.timers.peek().map_or(Tick::NEVER, |Reverse((at, _))| *at)
    }

    /// Wakes the links whose timers are due.
    pub fn handle_timeout(&mut self, now: Tick) {
        self.routes.expire_strangers(now);
        while let Some(&Reverse((at, id))) = self.timers.peek().filter(|timer| timer.0.0 <= now) {
            self.timers.pop();
            if self.slots[id.index()].timer == at {
                self.slots[id.index()].timer = Tick::NEVER;
                self.wake(id);
            }
        }
    }

    /// The next link that may have something to send.
    #[inline]
    pub fn next_awake(&mut self) -> Option<LinkId> {
        self.awake.pop_front()
    }

    /// Runs the timers of a link from [`Links::next_awake`]. Its losses are then ready to collect.
    #[inline]
    pub fn tend(&mut self, cx: &mut Context, id: LinkId) {
        match &mut self.slots[id.index()].state {
            State::Open(link) | State::Closing(link, _) => {
                link.channel.handle_timeout(cx);
                let is_udp_failing = link.is_udp_failing(cx.now);
                link.channel.is_black_holed = false;
                link.path.tend(cx.now, id, link.channel.to_peer, is_udp_failing, &mut self.routes);
                let bearer = link.path.bearer();
                if std::mem::replace(&mut link.reported_bearer, bearer) != bearer {
                    link.channel.size = PacketSize::new(cx.config.max_datagram.0);
                    link.channel.ping();
                    cx.counters.link.bearer_changes += 1;
                    self.events.push_back(LinkEvent::Moved(id, bearer));
                }
            }
            State::Dialling(_) => self.tend_dial(cx, id),
            State::Free | State::Failed | State::Unproven(..) => {}
        }
    }

    /// Writes the packets of a link that was tended, and sets its timer. Returns false, and leaves
    /// the link awake, if the outbox is full.
    #[inline]
    pub fn transmit(
        &mut self,
        cx: &mut Context,
        id: LinkId,
        outbox: &mut Outbox,
        source: &mut impl Source,
    ) -> bool {
        let slot = &mut self.slots[id.index()];
        let mut deadline = Tick::NEVER;
        if let State::Open(link) | State::Closing(link, _) = &mut slot.state {
            if let Some(mut sink) =
                link.path.route().and_then(|route| self.routes.sink(route, outbox))
            {
                if !link.channel.transmit(cx, &mut sink, source) {
                    // To the back, so that one busy link cannot take every outbox.
                    self.awake.push_back(id);
                    return false;
                }
                deadline = link.channel.deadline(source.has_frames());
            }
            deadline = deadline.min(link.path.deadline());
        }
        slot.is_awake = false;
        match slot.state {
            State::Closing(ref link, _) if link.channel.is_settled() => self.release(id),
            State::Closing(_, end) | State::Unproven(_, end) if end <= cx.now => self.release(id),
            State::Closing(_, end) | State::Unproven(_, end) => {
                self.set_timer(id, deadline.min(end))
            }
            State::Dialling(ref dial) => {
                let next_at = dial.next_at;
                self.set_timer(id, next_at);
            }
            State::Open(_) | State::Free | State::Failed => self.set_timer(id, deadline),
        }
        true
    }

    /// Writes the handshake packets and path probes that wait.
    pub fn transmit_loose(&mut self, cx: &mut Context, outbox: &mut Outbox) {
        let bytes = self.routes.flush_loose(outbox) as u64;
        cx.counters.link.sent_bytes += bytes;
        cx.counters.link.control_bytes += bytes;
    }

    /// Entries that no longer match their slot are dropped as they reach the top.
    #[inline]
    fn set_timer(&mut self, id: LinkId, at: Tick) {
        if std::mem::replace(&mut self.slots[id.index()].timer, at) != at && at != Tick::NEVER {
            self.timers.push(Reverse((at, id)));
        }
        let is_live = |slots: &[Slot], Reverse((at, id)): &Reverse<(Tick, LinkId)>| {
            slots[id.index()].timer == *at
        };
        while self.timers.peek().is_some_and(|timer| !is_live(&self.slots, timer)) {
            self.timers.pop();
        }
        if self.timers.len() >= 4 * self.slots.len() + 32 {
            self.timers.retain(|timer| is_live(&self.slots, timer));
        }
    }

    /// A free slot, and a token for it. It stays free until it is occupied.
    fn vacancy(&mut self, cx: &mut Context) -> Option<(LinkId, u32)> {
        if self.free.is_empty() && self.slots.len() < cx.config.max_links {
            self.free.push(LinkId(self.slots.len() as u16));
            self.slots.push(Slot {
                token: 0,
                state: State::Free,
                is_awake: false,
                timer: Tick::NEVER,
            });
        }
        let id = *self.free.last()?;
        Some((id, cx.rng.random_range(1..=0xffff) << 16 | u32::from(id.0)))
    }

    fn occupy(&mut self, id: LinkId, token: u32, state: State) {
        self.free.pop();
        let slot = &mut self.slots[id.index()];
        (slot.token, slot.state) = (token, state);
    }

    /// Moves a slot on, and ends the connection that its old state held.
    fn replace_state(&mut self, id: LinkId, state: State) {
        match std::mem::replace(&mut self.slots[id.index()].state, state) {
            State::Dialling(dial) => drop(dial.tcp.map(|key| self.routes.close(key))),
            State::Unproven(mut link, _) | State::Open(mut link) | State::Closing(mut link, _) => {
                link.path.hang_up(&mut self.routes);
                self.acceptor.forget(id);
            }
            State::Free | State::Failed => {}
        }
    }

    fn release(&mut self, id: LinkId) {
        if !matches!(self.slots[id.index()].state, State::Free) {
            self.replace_state(id, State::Free);
            self.slots[id.index()].token = 0;
            self.free.push(id);
            self.events.retain(|event| {
                let (LinkEvent::Up(of) | LinkEvent::Failed(of, _) | LinkEvent::Moved(of, _)) =
                    event;
                *of != id
            });
        }
    }

    fn opened(&mut self, cx: &mut Context, id: LinkId) {
        cx.counters.link.handshakes += 1;
        self.events.push_back(LinkEvent::Up(id));
        self.wake(id);
    }

    fn channel(
        &self,
        cx: &Context,
        session: &Session,
        credential: &Credential,
        rtt: Duration,
    ) -> Channel {
        let quota = credential.grant.as_ref().and_then(|grant| grant.bytes.as_ref());
        let granted = session.hello.grant.as_ref().map(|(_, rate)| *rate).filter(|it| *it > 0);
        let rates = [quota.map(|it| it.per_second().get()), granted].map(|it| Some(it? as usize));
        let caps = rates.into_iter().chain([cx.config.gateway_bandwidth.map(|cap| cap.0)]);
        let cap = caps.flatten().min().filter(|_| credential.role == Role::Gateway);
        let bottleneck = self.profile.bottlenecks.get(session.peer, cap.map(|it| it.max(MIN_CAP)));
        let congestion = Congestion::new(bottleneck, session.hello.window, session.hello.buffer);
        Channel::new(
            cx.now,
            self.lane,
            session,
            rtt,
            congestion,
            cx.config.max_datagram.0,
            self.hello.window,
        )
    }

    /// Why no link can be had with that peer. Counts the refusal.
    fn mismatch(
        &self,
        cx: &mut Context,
        peer: NodeId,
        hello: &Hello,
        role: Role,
    ) -> Option<String> {
        let own =
            || (peer == cx.id).then(|| namesake::cloned(peer, self.hello.address, hello.address));
        let other = || Some(namesake::cloned(cx.id, hello.namesake?, self.hello.address));
        let grant = || accept::wrong_cluster(&hello.grant.as_ref()?.0, cx.id, &self.hello.cluster);
        let reason = self.hello.mismatch(hello, role).or_else(own).or_else(other).or_else(grant)?;
        cx.counters.link_drops.mismatch += 1;
        Some(reason)
    }
}

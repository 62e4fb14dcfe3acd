//! Broadcast: flooding, and Plumtree with a tree for each publisher.
//!
//! A frame is copied once, into [`retention`]. Each [`stream`] keeps a log that points into it, and
//! links and readers pull frames from there as fast as they can take them. Links start lazy: a new
//! stream is introduced, and each node grafts the first peer that it hears it from. So a tree forms
//! without one flooded payload, and a node has one parent by construction.

mod acceptance;
mod aliases;
mod announce;
mod children;
mod custody;
mod customs;
mod delivery;
mod dispatch;
mod filtered;
mod followers;
pub(crate) mod frame;
mod gate;
mod gateways;
mod hook;
mod imports;
mod inlet;
mod introduction;
mod lag;
mod log;
mod outlet;
mod pacer;
mod peers;
mod publisher;
mod reader;
mod recall;
mod repair;
mod retention;
pub(crate) mod route;
mod scope;
mod search;
mod selector;
mod serve;
mod sieve;
pub(crate) mod signal;
mod stream;
mod streams;
#[cfg(test)]
mod tests;
mod track;
mod tree;
mod uplink;
mod writer;

use std::time::Duration;

use self::custody::Custody;
use self::customs::Customs;
use self::delivery::Round;
use self::followers::{Followers, Standing};
use self::hook::Screening;
pub use self::hook::{Batch, Screen};
use self::imports::Imports;
use self::inlet::Inlet;
use self::outlet::Outlet;
use self::peers::{Peer, PeerIndex};
pub use self::publisher::Producer;
use self::publisher::Publisher;
use self::reader::{Item, Reader, Scratch};
use self::retention::Retention;
pub(crate) use self::retention::{Birth, Budget};
use self::scope::Shared;
use self::selector::Selector;
use self::signal::Signal;
use self::streams::{SWEEP_TICKS, Slot, Streams};
pub(crate) use self::uplink::LaneRates;
use self::uplink::Uplink;
use self::writer::Store;
use super::context::Context;
use super::doorbell::Doorbells;
use super::link::frame::Ticket;
use super::link::{Link, LinkId};
use super::{
    Delivery, Gap, LaneStatus, NodeId, Profile, PublishError, Record, Role, Run, Subjects,
};
use crate::time::Tick;

pub(crate) struct Broadcast {
    streams: Streams,
    shared: Shared,
    publisher: Publisher,
    custody: Custody,
    customs: Customs,
    uplink: Uplink,
    followers: Followers,
    /// There is one if the node follows interest.
    imports: Option<Box<Imports>>,
    bell: (Doorbells, u8),
    screening: Option<Screening>,
    selector: Selector,
    scratch: Scratch,
    started_at: Tick,
    /// Since when this node or others, one after another, have known every stream.
    history: Birth,
    ticks: u32,
}

impl Broadcast {
    pub fn new(cx: &Context, lane: u8, profile: &Profile, is_filtering: bool) -> Self {
        let (peers, timers, announcer, deliveries, pacer) = Default::default();
        let retention = Retention::new(profile.budget.clone(), lane, cx.config.retention_time);
        let (home, is_held_up) = (home_of(&cx.config.cluster), false);
        Self {
            streams: Streams::default(),
            shared: Shared {
                retention,
                peers,
                timers,
                announcer,
                deliveries,
                pacer,
                home,
                is_filtering: is_filtering || profile.wants.is_some(),
                is_narrow: profile.wants.is_some(),
                follows: profile.wants.is_some(),
                expects_members: false,
                sieve: None,
                is_held_up,
            },
            publisher: Publisher::default(),
            custody: Custody::default(),
            customs: Customs::default(),
            uplink: Uplink::new(cx.now, profile.lane_rates.clone(), lane),
            followers: Followers::new(lane, profile.archive.clone()),
            imports: profile.wants.clone().map(|wants| Imports::new(lane, wants).into()),
            bell: (profile.archive.bells.clone(), lane),
            screening: profile.is_screened.then(Screening::default),
            selector: Selector::default(),
            scratch: Scratch::default(),
            started_at: cx.now,
            history: Birth::new(cx.now, Duration::ZERO),
            ticks: 0,
        }
    }

    pub fn add_peer(&mut self, cx: &mut Context, id: LinkId, link: &Link) {
        let (cluster, border) = (home_of(&link.peer.cluster), link.border.clone());
        let mut peer = Peer::new(id, link.peer.role, cluster, border, link.opened_at);
        peer.follows = link.hello.follows;
        self.insert_peer(cx, peer);
    }

    fn insert_peer(&mut self, cx: &mut Context, peer: Peer) {
        let border = peer.border.clone().filter(|border| border.is_filtered());
        let index = self.shared.peers.insert(cx.now, peer);
        if let Some(border) = border {
            self.shared.sieve.get_or_insert_default().add_peer(index, &border.outward);
        }
        self.shared.peers.signal(cx, index, 0, &Signal::Uptime(cx.now - self.started_at));
        self.tell_history(cx, index);
        self.imports.iter_mut().for_each(|it| it.add_peer(cx, &mut self.shared.peers, index));
        for stream in self.streams.iter_mut().filter(|stream| stream.tag.is_flood) {
            stream.flood_to(&mut stream.scope(cx, &mut self.shared), index);
        }
    }

    /// A cluster that has only a part of what others publish cannot vouch for the past to them.
    fn tell_history(&mut self, cx: &mut Context, to: PeerIndex) {
        if self.shared.peers.is_member(to) || !self.shared.is_filtering {
            self.shared.peers.signal(cx, to, 0, &Signal::History(self.history.age(cx.now)));
        }
    }

    /// From now on the node imports only some subjects.
    pub fn start_filtering(&mut self) {
        self.shared.is_filtering = true;
    }

    pub fn remove_peer(&mut self, cx: &mut Context, link: LinkId) {
        let Some(index) = self.shared.peers.remove(cx.now, link) else { return };
        self.custody.remove_peer(index);
        self.shared.sieve.iter_mut().for_each(|sieve| sieve.remove_peer(index));
        self.imports.iter_mut().for_each(|imports| _ = imports.excuse(index, None));
        for stream in self.streams.iter_mut() {
            stream.remove_peer(&mut stream.scope(cx, &mut self.shared), index);
        }
    }

    #[inline]
    pub fn inlet(&mut self) -> Inlet<'_> {
        Inlet {
            shared: &mut self.shared,
            streams: &mut self.streams,
            screening: self.screening.as_mut(),
            customs: &mut self.customs,
            selector: &mut self.selector,
        }
    }

    #[inline]
    pub fn outlet(&mut self, link: LinkId) -> Outlet<'_> {
        let Self { shared, streams, uplink, selector, .. } = self;
        Outlet { peer: shared.peers.of_link(link), shared, streams, uplink, selector }
    }

    /// Publishes as origin number `origin`. Number zero is this node.
    #[inline]
    pub fn publish<'a>(
        &mut self,
        cx: &mut Context,
        origin: usize,
        producer: &mut Producer,
        message: impl Into<Record<'a>>,
    ) -> Result<(), PublishError> {
        let (publisher, mut store) = self.publishing(cx);
        publisher.publish(&mut store, origin, producer, message.into())
    }

    #[inline]
    pub fn is_accepted(&mut self, cx: &mut Context, producer: &Producer) -> bool {
        let (publisher, store) = self.publishing(cx);
        publisher.is_accepted(&store, producer)
    }

    pub fn is_busy(&self) -> bool {
        self.publisher.is_busy()
    }

    #[inline]
    fn publishing<'a>(&'a mut self, cx: &'a mut Context) -> (&'a mut Publisher, Store<'a>) {
        (&mut self.publisher, Store { cx, shared: &mut self.shared, streams: &mut self.streams })
    }

    /// Ends the turn's input, before the links send.
    #[inline]
    pub fn flush(&mut self, cx: &mut Context) {
        let (publisher, mut store) = self.publishing(cx);
        if let Some(given_up) = publisher.flush(&mut store) {
            self.custody.take(cx, given_up.stream, 0..given_up.end);
        }
        self.custody.poll(cx, &mut self.shared, &mut self.streams);
    }

    /// Serves the subscribers that read retention by themselves, and keeps the imports in step with
    /// what is wanted. `is_linked` says that the lane has the peers that it needs.
    #[inline]
    pub fn serve_readers(
        &mut self,
        cx: &mut Context,
        is_linked: impl FnOnce() -> bool,
        knows: &dyn Fn(NodeId) -> Option<bool>,
    ) {
        let Self { shared, streams, followers, imports, .. } = self;
        let is_rung = self.bell.0.answer(self.bell.1);
        if is_rung {
            followers.answer_bell(cx.now, shared);
        }
        if let Some(imports) = imports {
            imports.is_due |= is_rung;
            imports.poll(cx, shared, streams);
        }
        if !followers.is_empty() {
            let wants = imports.as_ref().map_or(u64::MAX, |imports| imports.version);
            let standing = Standing {
                started_at: self.started_at,
                history: self.history,
                is_linked: is_linked(),
                wants,
                knows,
            };
            followers.poll(&mut Store { cx, shared, streams }, &standing);
        }
    }

    /// Whether another thread has asked for a turn.
    #[inline]
    pub fn has_mail(&self) -> bool {
        self.bell.0.is_rung(self.bell.1)
    }

    /// Publishes what has waited for the links to send. Returns whether they have more to send now.
    #[inline]
    pub fn refill(&mut self, cx: &mut Context) -> bool {
        let (publisher, mut store) = self.publishing(cx);
        publisher.pump(&mut store)
    }

    /// Ends the turn.
    #[inline]
    pub fn finish(&mut self, cx: &mut Context) {
        let (publisher, store) = self.publishing(cx);
        publisher.schedule(&store);
    }

    #[inline]
    pub fn wake_links(&mut self, cx: &Context, wake: impl FnMut(LinkId)) {
        if !self.shared.peers.unsifted.is_empty() {
            gateways::sift(cx, &mut self.shared, &mut self.streams);
        }
        self.shared.peers.drain_awake(wake);
    }

    /// Hands a link the signals that it has room for, and takes the frames that it lost.
    #[inline]
    pub fn exchange(&mut self, cx: &mut Context, id: LinkId, link: &mut Link) {
        link.channel.offered_window =
            self.screening.as_ref().map_or(link.full_window, |it| it.window(link.full_window));
        let (index, rtt, mut outlet) = (self.shared.peers.of_link(id), link.rtt(), self.outlet(id));
        link.channel.recovery.lost.drain(..).for_each(|ticket| outlet.handle_loss(cx, ticket));
        self.shared.peers.get_mut(index).into_iter().for_each(|peer| peer.rtt = rtt);
        announce::post(cx, &mut self.shared, &mut self.streams, index, link);
    }

    #[inline]
    pub fn poll_deliveries(
        &mut self,
        cx: &mut Context,
        has_audience: bool,
        take: impl FnMut(Delivery<'_>) -> bool,
    ) {
        Round { cx, shared: &mut self.shared, scratch: &mut self.scratch, take, has_audience }
            .run(&mut self.streams);
    }

    /// Tells the subscribers of an outage in which whole streams may have come and gone.
    pub fn report_outage(&mut self, subjects: Subjects) {
        self.shared.deliveries.push_notice(Gap { subjects, ..Gap::unknown(None) });
    }

    pub fn poll_unscreened(&mut self) -> Option<Batch> {
        self.screening.as_mut()?.poll()
    }

    pub fn poll_timeout(&self) -> Tick {
        if self.shared.peers.has_awake() || self.has_mail() {
            return Tick::ZERO;
        }
        let own = self
            .publisher
            .deadline()
            .min(self.custody.deadline())
            .min(self.followers.deadline(&self.shared));
        self.shared.timers.next().min(self.shared.announcer.deadline()).min(own)
    }

    pub fn handle_timeout(&mut self, cx: &mut Context) {
        if self.shared.announcer.deadline() <= cx.now {
            announce::announce(cx, &mut self.shared, &mut self.streams);
        }
        while let Some((at, slot)) = self.shared.timers.pop_due(cx.now) {
            if let Some(stream) = self.streams.get_mut(slot).filter(|stream| stream.timer == at) {
                stream.timer = Tick::NEVER;
                stream.settle(&mut stream.scope(cx, &mut self.shared));
            }
        }
    }

    /// Does the periodic work, and visits a few streams to trim or forget them.
    pub fn tick(&mut self, cx: &mut Context, expects_members: bool) {
        self.shared.expects_members = expects_members;
        let (publisher, mut store) = self.publishing(cx);
        publisher.protect(&mut store);
        let Shared { retention, peers, pacer, deliveries, sieve, .. } = &mut self.shared;
        sieve.iter_mut().for_each(|sieve| sieve.expire(cx.now));
        self.imports.iter().for_each(|imports| imports.tick(cx));
        retention.expire(cx.now);
        pacer.sample(cx);
        self.uplink.sample(cx, pacer.rate());
        deliveries.unpark();
        self.ticks += 1;
        let is_round_over = self.ticks.is_multiple_of(2 * SWEEP_TICKS);
        for index in peers.indices() {
            let Some(peer) = peers.get_mut(index) else { continue };
            peer.earn();
            peer.strikes >>= u8::from(is_round_over);
            if std::mem::take(&mut peer.is_late) && peer.role == Role::Member {
                peers.signal(cx, index, 0, &Signal::Intake(self.uplink.intake()));
            }
        }
        if is_round_over {
            self.custody.expire(cx.now);
        }
        self.streams.sweep(self.ticks).for_each(|slot| self.visit(cx, slot));
    }

    fn visit(&mut self, cx: &Context, slot: Slot) {
        let is_crowded = !self.streams.has_room(cx.config.max_streams);
        let early = if is_crowded {
            cx.config.forget_after() - 3 * cx.config.retention_time
        } else {
            Duration::ZERO
        };
        let Some(stream) = self.streams.get_mut(slot) else { return };
        stream.log.trim(&self.shared.retention);
        stream.log.shrink();
        let is_in_use =
            stream.delivering.is_queued() || (stream.tag.is_own && !self.publisher.is_idle());
        if stream.forget_at(cx) > cx.now + early || is_in_use {
            return;
        }
        for index in self.shared.peers.indices() {
            if let Some((alias, peer)) =
                stream.tree.edge(index).alias.zip(self.shared.peers.get_mut(index))
            {
                peer.aliases.remove(alias, slot);
            }
        }
        if self.streams.remove(slot).is_some_and(|stream| !stream.tag.is_flood) {
            self.streams.forgot_at = Some(cx.now);
        }
    }

    pub fn owns(&self, stream: u64) -> bool {
        self.streams.find(stream).is_some_and(|slot| self.streams[slot].tag.is_own)
    }

    /// The messages published here that no other node is known to have.
    pub fn unacknowledged(&self) -> u64 {
        self.publisher
            .stream(&self.streams)
            .map_or(0, |stream| self.publisher.acceptance.unacknowledged(stream))
    }

    /// Whether this node may have the only copy of some accepted messages.
    pub fn is_sole_keeper(&self, now: Tick) -> bool {
        self.unacknowledged() > 0 || self.custody.is_sole_keeper(now, &self.shared)
    }

    /// Hands on what this node has published or holds for others, and returns whether that is done.
    /// Nothing more may be published. `in_flight` gives what a link has yet to get acknowledged.
    pub fn hand_over<I: Iterator<Item = Ticket>>(
        &mut self,
        cx: &mut Context,
        in_flight: impl Fn(LinkId) -> I,
    ) -> bool {
        if !self.publisher.is_idle() {
            return false;
        }
        let own = self.publisher.stream(&self.streams);
        if !self.custody.is_leaving() {
            own.filter(|own| !own.tag.is_flood)
                .into_iter()
                .for_each(|own| self.custody.take(cx, own.tag.id, 0..own.log.end()));
            self.custody.leave(cx, &mut self.shared, &self.streams);
            return false;
        }
        let peers = &self.shared.peers;
        // Nobody answers for a flood, so its last frames only have to get across the links.
        let flood = own.filter(|own| own.tag.is_flood).map(|own| own.tag.slot);
        let is_sent = peers.indices().filter_map(|index| peers.get(index)).all(|peer| {
            let is_own =
                |ticket| matches!(ticket, Ticket::Numbered { stream, .. } if Some(stream) == flood);
            peer.mail.encoded.is_empty()
                && (flood.is_none()
                    || (peer.queues.len() == 0 && !in_flight(peer.link).any(is_own)))
        });
        (is_sent || self.custody.is_overdue(cx.now))
            && self.custody.is_handed_over(cx, &mut self.shared, &self.streams)
    }

    /// Reads all that retention holds of every tree, with readers of its own.
    pub fn replay(&self, now: Tick, mut visit: impl FnMut(Run<'_>)) {
        let (retention, mut scratch) = (&self.shared.retention, Scratch::default());
        for stream in self.streams.iter().filter(|stream| !stream.tag.is_flood) {
            let view = reader::View { frontier: stream.log.end(), ..stream.view(now, retention) };
            let mut reader = Reader::new(0, None, None);
            while let Some(item) = reader.next(view, &mut scratch) {
                if let Item::Records(records, held) = item {
                    visit(delivery::run(&stream.tag, &held, records));
                }
            }
        }
    }

    /// Fills in broadcast's part of a lane's status.
    pub fn describe(&self, now: Tick, status: &mut LaneStatus) {
        status.streams = self.streams.len();
        status.retention_bytes = self.shared.retention.bytes();
        status.retention_seconds = self.shared.retention.reach(now).as_secs_f64();
        status.delivery_queue = self.shared.deliveries.len();
        status.publish_limit = self.shared.pacer.limit();
        status.unacknowledged_messages = self.unacknowledged();
    }

    /// How many streams and resends wait for a link, and how long the next frame has waited.
    pub fn backlog(&self, now: Tick, link: LinkId) -> (usize, Duration) {
        let (index, retention) = (self.shared.peers.of_link(link), &self.shared.retention);
        let Some(queues) = self.shared.peers.get(index).map(|peer| &peer.queues) else {
            return (0, Duration::ZERO);
        };
        let behind = queues.ready.front().and_then(|slot| self.streams.get(*slot)).map(|stream| {
            let cursor = stream
                .children
                .cursor(index, stream.log.end())
                .filter(|seq| *seq < stream.log.end());
            cursor.map_or(Duration::ZERO, |seq| {
                stream
                    .log
                    .held(seq, retention)
                    .map_or(retention.reach(now), |held| now - held.arrival.at)
            })
        });
        let live = queues.live.front().map(|extent| now - extent.arrival.at);
        (queues.len(), live.max(behind).unwrap_or_default())
    }
}

/// Stands for a cluster's name in its streams.
pub(crate) fn home_of(cluster: &str) -> u32 {
    let [a, b, c, d, ..] = *blake3::hash(cluster.as_bytes()).as_bytes();
    u32::from_le_bytes([a, b, c, d])
}

/// A stream's id. Nobody can find a salt that gives the id of another cluster's stream.
pub(crate) fn stream_id(home: u32, salt: u64) -> u64 {
    let hash =
        blake3::Hasher::new().update(&home.to_le_bytes()).update(&salt.to_le_bytes()).finalize();
    u64::from_le_bytes(*hash.as_bytes().first_chunk().expect("it has 32 bytes"))
}

//! One lane: a whole overlay, with its own links, views and trees.

mod inspect;

use std::net::SocketAddr;
use std::time::Duration;

use super::broadcast::Broadcast;
use super::context::Context;
use super::link::frame::{frames, protocol};
use super::link::{LinkId, Links, Route};
use super::membership::{Change, Membership, Net};
use super::state::{Fetched, Replica};
use super::{
    Ban, Batch, Delivery, DownReason, Event, Filter, Keys, Producer, Profile, PublishError, Record,
    Sockets, StreamCommand, StreamKey,
};
use crate::io::{Outbox, SocketId};
use crate::time::Tick;

/// Periodic work runs this many times in each heartbeat interval.
const TICKS_PER_HEARTBEAT: u32 = 5;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Running,
    /// Handing the last publications to the neighbours.
    Flushing,
    /// Waiting for the goodbyes to arrive.
    Leaving,
}

/// One lane's state machine.
///
/// In each turn a driver feeds it input (`handle_*`, `publish`), calls `handle_timeout` if
/// `poll_timeout` has passed, and then collects its work: `poll_deliveries`, `poll_transmit`,
/// `poll_streams`, `poll_event`. A lane that got no input and whose timeout is not due needs no call.
pub struct Lane {
    index: u8,
    cx: Context,
    links: Links,
    membership: Membership,
    broadcast: Broadcast,
    /// Lane 0 keeps the node's shared state.
    replica: Option<Box<Replica>>,
    /// The frames of the packet at hand that are neither the link's own nor gossip.
    inbox: Vec<u8>,
    phase: Phase,
    tick_interval: Duration,
    tick_at: Tick,
    /// Until when publishers are held back for want of a first neighbour.
    joining_until: Tick,
}

impl Lane {
    /// Lane number `index` of a node. `seed` must be random outside simulations.
    pub fn new(
        index: u8,
        profile: Profile,
        keys: Keys,
        sockets: Sockets,
        seed: [u8; 32],
        now: Tick,
    ) -> Self {
        let mut cx = Context::new(&profile, seed, now);
        cx.count_for(index, &keys);
        let links = Links::new(&mut cx, index, profile.clone(), &keys, sockets);
        let state = profile.state.clone().filter(|_| index == 0);
        Self {
            index,
            replica: state.map(|state| Box::new(Replica::new(&cx, state, &profile))),
            membership: Membership::new(&mut cx, &profile),
            broadcast: Broadcast::new(&cx, index, &profile, !links.filter().takes_everything()),
            links,
            inbox: Vec::new(),
            phase: Phase::Running,
            tick_interval: profile.health.heartbeat_interval / TICKS_PER_HEARTBEAT,
            tick_at: now,
            joining_until: now + cx.config.join_wait,
            cx,
        }
    }

    /// Runs something on membership, and passes what changed on to the layers above.
    fn with_membership(&mut self, act: impl FnOnce(&mut Membership, &mut Net<'_>)) {
        act(&mut self.membership, &mut Net { cx: &mut self.cx, links: &mut self.links });
        while let Some(change) = self.membership.poll_change() {
            match change {
                Change::Up(id) => {
                    let Some(link) = self.links.get(id) else { continue };
                    self.broadcast.add_peer(&mut self.cx, id, link);
                    self.replica.iter_mut().for_each(|it| it.add_peer(&self.cx, &self.links, id));
                }
                Change::Down(id) => {
                    self.broadcast.remove_peer(&mut self.cx, id);
                    self.replica.iter_mut().for_each(|it| it.remove_peer(&self.cx, id));
                }
                Change::Outage(subjects) => self.broadcast.report_outage(*subjects),
            }
        }
    }

    #[inline]
    fn handle_link_events(&mut self) {
        while let Some(event) = self.links.poll_event() {
            self.with_membership(|membership, net| membership.handle_link_event(net, event));
        }
    }

    /// Takes the time.
    #[inline(always)]
    fn advance(&mut self, now: Tick) {
        self.cx.now = now;
        if now > self.tick_at {
            self.check_pause(now);
        }
    }

    /// After a pause longer than retention, whatever waits in the sockets has aged unseen, so the links
    /// end before any of it is read.
    #[cold]
    fn check_pause(&mut self, now: Tick) {
        if now - self.tick_at > self.cx.config.retention_time.max(Duration::from_secs(10)) {
            if now - self.tick_at >= self.cx.config.forget_after() / 2 {
                self.broadcast.report_outage(super::Subjects::all());
            }
            self.tick_at = now;
            self.with_membership(|membership, net| {
                membership.part_where(net, |_, _| Some(DownReason::Evicted))
            });
        }
    }

    /// Replaces the keys. Links that rest on a removed key end.
    pub fn set_keys(&mut self, now: Tick, keys: Keys) {
        self.advance(now);
        self.links.admission.set_keys(&keys);
        self.cx.count_for(self.index, &keys);
        self.with_membership(|membership, net| {
            let is_removed = |links: &Links, id| {
                links.get(id).is_some_and(|link| !links.admission.holds_key_of(link))
            };
            membership.part_where(net, |links, id| {
                is_removed(links, id).then_some(DownReason::KeyRemoved)
            });
            membership.rekey(net);
        });
    }

    /// Replaces what the node imports. Its gateways link again, and nothing is lost by that.
    pub fn set_import(&mut self, now: Tick, patterns: &[String]) {
        self.advance(now);
        let filter = Filter::of_imports(patterns);
        if filter == *self.links.filter() {
            return;
        }
        self.links.set_filter(filter);
        self.broadcast.start_filtering();
        self.with_membership(|membership, net| {
            membership.part_where(net, |links, id| {
                links
                    .get(id)
                    .is_none_or(|link| link.border.is_some())
                    .then_some(DownReason::Replaced)
            });
        });
    }

    /// Whether another thread has asked for a turn.
    #[inline]
    pub fn has_mail(&self) -> bool {
        self.broadcast.has_mail()
    }

    /// Replaces the seeds. `is_partial` says that some names have not resolved yet.
    pub fn set_seeds(&mut self, now: Tick, addresses: &[SocketAddr], is_partial: bool) {
        self.advance(now);
        self.with_membership(|membership, net| membership.set_seeds(net, addresses, is_partial));
    }

    /// Replaces the gateways to dial, each with the addresses of its name.
    pub fn set_gateways(&mut self, now: Tick, gateways: &[Vec<SocketAddr>]) {
        self.advance(now);
        self.with_membership(|membership, net| membership.set_gateways(net, gateways));
    }

    /// Replaces the addresses at which this leaf first meets its backbone. `is_leaf` holds even
    /// while no name has resolved.
    pub fn set_backbone(&mut self, now: Tick, addresses: &[SocketAddr], is_leaf: bool) {
        self.advance(now);
        self.with_membership(|membership, net| membership.set_backbone(net, addresses, is_leaf));
    }

    /// Replaces the bans. Links to banned peers end.
    pub fn set_bans(&mut self, now: Tick, bans: &[Ban]) {
        self.advance(now);
        self.links.admission.set_bans(bans);
        let is_banned = |links: &Links, id| {
            links
                .get(id)
                .is_some_and(|link| !links.admission.allows(Some(link.peer.id), link.seen_at))
        };
        self.with_membership(|membership, net| {
            membership
                .part_where(net, |links, id| is_banned(links, id).then_some(DownReason::Banned));
        });
    }

    /// Takes one datagram (one segment of a train), and decrypts it in place.
    #[inline]
    pub fn handle_datagram(
        &mut self,
        now: Tick,
        socket: SocketId,
        from: SocketAddr,
        datagram: &mut [u8],
    ) {
        self.advance(now);
        self.handle_packet(Route::Udp(socket, from), datagram);
    }

    fn handle_packet(&mut self, from: Route, packet: &mut [u8]) {
        self.inbox.clear();

        let link = self.links.handle_packet(
            &mut self.cx,
            from,
            packet,
            &mut self.inbox,
            &mut self.broadcast.inlet(),
        );
        self.handle_link_events();
        if let Some(link) = link {
            self.membership.heard(self.cx.now, link);
            if !self.inbox.is_empty() {
                self.handle_inbox(link);
            }
        }
    }

    fn handle_inbox(&mut self, link: LinkId) {
        let inbox = std::mem::take(&mut self.inbox);
        for frame in frames(&inbox) {
            match frame.protocol {
                protocol::MEMBERSHIP => self.with_membership(|membership, net| {
                    membership.handle_frame(net, link, frame.body)
                }),
                protocol::TREE => {
                    let refuses_stragglers =
                        self.broadcast.handle_signals(&mut self.cx, link, frame.body);
                    self.links
                        .get_mut(link)
                        .filter(|_| refuses_stragglers)
                        .into_iter()
                        .for_each(|it| it.channel.refuse_stragglers());
                }
                protocol::STATE if let Some(replica) = &mut self.replica => {
                    replica.handle_frame(&mut self.cx, link, frame.body)
                }
                protocol::STATE | protocol::PROBE_SEEN => {}
                _ => self.cx.counters.link_drops.unknown_frame += 1,
            }
        }
        self.inbox = inbox;
    }

    /// Takes an inbound TCP connection, whose lane byte is still unread. `None`: close it.
    pub fn handle_stream_accepted(&mut self, now: Tick, from: SocketAddr) -> Option<StreamKey> {
        self.advance(now);
        self.links.handle_stream_accepted(&mut self.cx, from)
    }

    /// A connection that the lane asked for is up.
    pub fn handle_stream_connected(&mut self, now: Tick, stream: StreamKey) {
        self.advance(now);
        self.links.handle_stream_connected(&mut self.cx, stream);
    }

    /// Takes bytes from a connection.
    pub fn handle_stream_bytes(&mut self, now: Tick, stream: StreamKey, bytes: &[u8]) {
        self.advance(now);
        let handle =
            |lane: &mut Self, packet: &mut [u8]| lane.handle_packet(Route::Tcp(stream), packet);
        Links::handle_stream_bytes(
            self,
            |lane| (&mut lane.links, &mut lane.cx),
            stream,
            bytes,
            handle,
        );
    }

    /// A connection ended, or could not be made.
    pub fn handle_stream_closed(&mut self, now: Tick, stream: StreamKey) {
        self.advance(now);
        self.links.handle_stream_closed(stream);
    }

    /// Runs the timers that are due.
    pub fn handle_timeout(&mut self, now: Tick) {
        self.advance(now);
        if self.tick_at <= now {
            // All lanes tick at the same moments, so an idle shard wakes once for them all.
            let interval = self.tick_interval.as_nanos() as u64;
            self.tick_at = Tick::from_nanos((now.as_nanos() / interval + 1) * interval);
            self.with_membership(Membership::tick);
            self.broadcast.tick(&mut self.cx, self.membership.expects_members());
            self.replica.iter_mut().for_each(|it| it.tick(&mut self.cx, &self.links));
        }
        self.links.handle_timeout(now);
        self.broadcast.handle_timeout(&mut self.cx);
    }

    /// When the lane next needs a turn. It is in the past while the outbox was too small.
    #[inline]
    pub fn poll_timeout(&self) -> Tick {
        let state = self.replica.as_ref().map_or(Tick::NEVER, |it| it.poll_timeout());
        self.tick_at.min(state).min(self.links.poll_timeout()).min(self.broadcast.poll_timeout())
    }

    /// Publishes a message. The lane does not deliver it to its own node.
    #[inline]
    pub fn publish<'a>(
        &mut self,
        now: Tick,
        producer: &mut Producer,
        message: impl Into<Record<'a>>,
    ) -> Result<(), PublishError> {
        self.publish_as(now, 0, producer, message)
    }

    /// Whether all that `producer` has published is accepted: a neighbour holds it, or the node is
    /// alone. If not, a neighbour is asked in the next `poll_transmit`.
    #[inline]
    pub fn is_accepted(&mut self, producer: &Producer) -> bool {
        self.broadcast.is_accepted(&mut self.cx, producer)
    }

    /// Publishes as one of many made-up origins, for the load generator. Origin zero is this node.
    #[inline]
    pub(crate) fn publish_as<'a>(
        &mut self,
        now: Tick,
        origin: usize,
        producer: &mut Producer,
        message: impl Into<Record<'a>>,
    ) -> Result<(), PublishError> {
        self.advance(now);
        if self.phase != Phase::Running {
            return Err(PublishError::Draining);
        }
        if self.is_joining() {
            return Err(PublishError::Busy);
        }
        self.broadcast.publish(&mut self.cx, origin, producer, message)
    }

    #[inline]
    fn is_joining(&self) -> bool {
        self.cx.now < self.joining_until && self.membership.is_joining()
    }

    /// Whether a producer that was told to wait would be told so again.
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.phase == Phase::Running && (self.is_joining() || self.broadcast.is_busy())
    }

    /// Offers deliveries until `take` returns false; that one is offered again at the next call.
    #[inline]
    pub fn poll_deliveries(&mut self, now: Tick, take: impl FnMut(Delivery<'_>) -> bool) {
        self.advance(now);
        self.broadcast.poll_deliveries(&mut self.cx, true, take);
    }

    /// Stands in for `poll_deliveries` on a node without subscribers. It offers gaps and streams that
    /// have retained messages, and reads no other message that it can pass over.
    #[inline]
    pub fn poll_values(&mut self, now: Tick, take: impl FnMut(Delivery<'_>) -> bool) {
        self.advance(now);
        self.broadcast.poll_deliveries(&mut self.cx, false, take);
    }

    /// Retained values that have come by reconciliation. Ask again once they have been applied.
    #[inline]
    pub fn poll_fetched(&mut self) -> Option<Fetched> {
        self.replica.as_mut()?.poll_fetched()
    }

    /// The member list, on the lane that keeps it.
    pub(crate) fn replica(&self) -> Option<&Replica> {
        self.replica.as_deref()
    }

    /// Writes what the links may send now.
    pub fn poll_transmit(&mut self, now: Tick, outbox: &mut Outbox) {
        self.advance(now);
        self.broadcast.flush(&mut self.cx);
        let is_linked = || self.membership.is_ready() && !self.membership.is_cut_off();
        self.broadcast.serve_readers(&mut self.cx, is_linked, &|node| {
            self.replica.as_ref().map(|it| it.knows(node))
        });
        let is_ready = self.replica.is_some() && self.is_ready();
        self.replica.iter_mut().for_each(|it| it.flush(&mut self.cx, &mut self.links, is_ready));
        if self.phase == Phase::Flushing && self.hand_over() {
            self.phase = Phase::Leaving;
            self.with_membership(Membership::leave);
        }
        while self.transmit_links(outbox) && self.broadcast.refill(&mut self.cx) {}
        self.links.transmit_loose(&mut self.cx, outbox);
        self.broadcast.finish(&mut self.cx);
    }

    /// Returns false if the outbox filled up first.
    #[inline]
    fn transmit_links(&mut self, outbox: &mut Outbox) -> bool {
        loop {
            self.handle_link_events();
            self.broadcast.wake_links(&self.cx, |id| self.links.wake(id));
            let Some(id) = self.links.next_awake() else { return true };
            self.links.tend(&mut self.cx, id);
            if let Some(link) = self.links.get_mut(id) {
                self.broadcast.exchange(&mut self.cx, id, link);
                self.replica.iter_mut().for_each(|it| it.exchange(&mut self.cx, id, link));
            }
            let mut outlet = self.broadcast.outlet(id);
            let has_room = self.links.transmit(&mut self.cx, id, outbox, &mut outlet);
            outlet.finish(self.cx.now);
            if !has_room {
                return false;
            }
        }
    }

    /// Whether other nodes have all that they should have before this one leaves.
    fn hand_over(&mut self) -> bool {
        let in_flight = |id| {
            self.links
                .get(id)
                .into_iter()
                .flat_map(|link| {
                    link.channel.recovery.tickets.iter().chain(&link.channel.recovery.lost)
                })
                .copied()
        };
        self.broadcast.hand_over(&mut self.cx, in_flight)
            && self.replica.as_ref().is_none_or(|it| it.has_said_farewell(self.cx.now))
            && !(self.membership.expects_peers() && self.broadcast.is_sole_keeper(self.cx.now))
    }

    /// Hands over the work for TCP. Call it after `poll_transmit`.
    pub fn poll_streams(&mut self, run: impl FnMut(StreamCommand<'_>)) {
        self.links.poll_streams(run);
    }

    /// The next event.
    pub fn poll_event(&mut self) -> Option<Event> {
        self.cx.events.pop_front()
    }

    /// Frames that wait for the validation hook. The lane bounds the bytes that are out at once.
    pub fn poll_unscreened(&mut self) -> Option<Batch> {
        self.broadcast.poll_unscreened()
    }

    /// Takes back what a [`Screen`](super::Screen) has checked.
    pub fn handle_screened(&mut self, now: Tick, batch: Batch) {
        self.advance(now);
        self.broadcast.inlet().take_screened(&mut self.cx, &batch);
    }

    /// Refuses further publications, hands the accepted ones to the neighbours, and then leaves.
    pub fn drain(&mut self, now: Tick) {
        self.advance(now);
        if self.phase == Phase::Running {
            (self.phase, self.tick_at) = (Phase::Flushing, now);
            self.replica.iter_mut().for_each(|it| it.leave(now));
        }
    }

    /// The messages that would be lost if the node stopped now, though there should be others to get them.
    pub fn stranded(&self) -> u64 {
        if self.membership.expects_peers() { self.broadcast.unacknowledged() } else { 0 }
    }

    /// Whether `stream` is one that this lane publishes in this life.
    pub fn owns(&self, stream: u64) -> bool {
        self.broadcast.owns(stream)
    }

    /// Whether the lane has no link to its backbone, or has lost all the gateways that it dials.
    pub fn is_cut_off(&self) -> bool {
        self.membership.is_cut_off()
    }

    /// Whether a drain has finished.
    pub fn has_left(&self) -> bool {
        self.phase == Phase::Leaving && !self.links.has_closing()
    }

    /// Whether the lane has a neighbour, needs none, or is a seed that has waited in vain for the others.
    /// As a node starts, lane 0 must also have fetched the retained values.
    pub fn is_ready(&self) -> bool {
        (self.membership.is_ready() || self.membership.may_be_first() && !self.is_joining())
            && !self.replica.as_ref().is_some_and(|it| it.is_filling())
    }
}

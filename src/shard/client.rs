//! Runs the NATS protocol on a shard.

use std::collections::BTreeMap;
use std::io::IoSlice;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;

use super::{Context, Published, Service, ShardReport};
use crate::client::interest::{GroupId, Offer, Roster};
use crate::client::{Access, Host, Incident, Server, Wires};
use crate::counters::Counters;
use crate::dedup::Key;
use crate::gossip::state::{Member, MemberEvent, MemberState, Snapshot};
use crate::gossip::{Gap, Message, NodeId, Producer, PublishError, Run};
use crate::io::{Event, StreamId, Streams};
use crate::time::Tick;

/// The more clients there are, the less the kernel may hold for a new one. Otherwise one large
/// message to thousands uses up the host's memory for TCP, and every connection stalls.
const KERNEL_SHARE: usize = 32 << 20;
const MIN_UNSENT: usize = 16 << 10;

/// One shard's share of the clients.
pub(crate) struct Clients {
    pub server: Server,
    /// One shard accepts for all, and holds the listeners here until it starts.
    listeners: Vec<TcpListener>,
    websocket: Option<SocketAddr>,
    /// The most that the kernel should hold for a client beyond what is on the wire.
    unsent_limit: usize,
    id: NodeId,
    /// The client addresses that other members advertise, and whether the server has yet to be told.
    failover: BTreeMap<NodeId, String>,
    has_new_failover: bool,
}

impl Clients {
    pub fn new(
        id: NodeId,
        server: Server,
        listeners: Vec<TcpListener>,
        websocket: Option<SocketAddr>,
        budget: usize,
    ) -> Self {
        // A control group is charged for socket buffers too, which grow to megabytes each.
        let unsent_limit = (budget / 2048).clamp(64 << 10, 1 << 20);
        let (failover, has_new_failover) = Default::default();
        Self { server, listeners, websocket, unsent_limit, id, failover, has_new_failover }
    }

    fn is_websocket(&self, socket: &TcpStream) -> bool {
        self.websocket.is_some_and(|port| {
            socket.local_addr().is_ok_and(|at| {
                at.port() == port.port() && (port.ip().is_unspecified() || at.ip() == port.ip())
            })
        })
    }

    pub fn set_access(&mut self, cx: &mut Context<'_>, access: Arc<Access>) {
        self.server.set_access(cx.now, cx.streams, access);
    }
}

impl Service for Clients {
    fn start(&mut self, cx: &mut Context<'_>) {
        self.listeners.drain(..).for_each(|listener| cx.listen(listener));
    }

    fn handle_io(&mut self, cx: &mut Context<'_>, event: Event<'_>) {
        match event {
            Event::Accepted { socket, from, .. } => {
                let is_websocket = self.is_websocket(&socket);
                let share = KERNEL_SHARE / (self.server.load().connections + 1);
                let unsent = share.clamp(MIN_UNSENT, self.unsent_limit) as u32;
                // A socket that cannot be set up has been reset already.
                let _ = socket2::SockRef::from(&socket).set_tcp_notsent_lowat(unsent);
                if let Ok(stream) = cx.adopt(socket) {
                    let producer = cx.add_producer();
                    self.server.handle_accepted(
                        cx.now,
                        cx.streams,
                        stream,
                        from,
                        is_websocket,
                        producer,
                    );
                }
            }
            Event::Received { stream, bytes } => {
                self.server.handle_bytes(cx.now, cx, stream, bytes)
            }
            Event::Closed { stream, .. } => self.server.handle_closed(cx.streams, stream),
            // A drained queue only needs the turn that follows.
            Event::Drained { .. } | Event::Connected { .. } | Event::Datagrams { .. } => {}
        }
    }

    fn turn(&mut self, cx: &mut Context<'_>) -> Tick {
        if std::mem::take(&mut self.has_new_failover) {
            // When they do not all fit, each relay names those that follow it, which spreads clients out.
            let addresses = self.failover.range(self.id..).chain(self.failover.range(..self.id));
            self.server.set_neighbours(addresses.map(|(_, address)| address.as_str()));
        }
        let next = self.server.turn(cx.now, cx);
        for Incident { is_closed, address: client, user, reason } in self.server.take_incidents() {
            let user = Some(&*user).filter(|user| !user.is_empty());
            if is_closed {
                tracing::warn!(%client, user, reason, "closed a client");
            } else {
                tracing::warn!(%client, user, reason, "refused a client's command");
            }
        }
        next
    }

    fn is_subscribed(&self) -> bool {
        self.server.load().subscriptions > 0
    }

    fn is_behind(&self) -> bool {
        self.server.is_behind()
    }

    fn handle_run(&mut self, now: Tick, streams: &mut Streams, run: Run<'_>) {
        self.server.handle_messages(now, streams, run.messages());
    }

    fn roster(&mut self) -> Option<&mut Roster> {
        Some(self.server.roster())
    }

    fn handle_job(&mut self, now: Tick, streams: &mut Streams, offer: &Offer<'_>) -> bool {
        self.server.handle_job(now, streams, offer.group, offer.message)
    }

    fn listener(&mut self, subject: &[u8], group: Option<GroupId>) -> Option<Vec<u8>> {
        self.server.listener(subject, group)
    }

    fn handle_unheard(&mut self, now: Tick, streams: &mut Streams, requester: u64, reply: &[u8]) {
        self.server.handle_unheard(now, streams, StreamId::from_bits(requester), reply);
    }

    fn handle_gap(&mut self, now: Tick, streams: &mut Streams, gap: &Gap) {
        self.server.handle_gap(now, streams, gap);
    }

    fn handle_member(
        &mut self,
        now: Tick,
        streams: &mut Streams,
        event: MemberEvent,
        member: &Member,
    ) {
        let is_other = member.id != self.id && member.state == MemberState::Alive;
        self.has_new_failover |= match member.client_address.clone().filter(|_| is_other) {
            Some(address) => self.failover.insert(member.id, address) != member.client_address,
            None => self.failover.remove(&member.id).is_some(),
        };
        self.server.handle_member(now, streams, event, member);
    }

    fn drain(&mut self, cx: &mut Context<'_>, deadline: Tick) {
        self.server.drain(cx.now, cx.streams, deadline);
    }

    fn is_drained(&self) -> bool {
        self.server.load().connections == 0
    }

    fn stop(&mut self, cx: &mut Context<'_>) {
        self.server.stop(cx.streams);
    }

    fn report(&self, _: Tick, report: &mut ShardReport) {
        self.server.tally().read_into(&mut report.counts);
        let load = self.server.load();
        let gauges = [
            ("client_connections", "Open client connections.", load.connections),
            ("client_subscriptions", "Subscriptions of clients.", load.subscriptions),
        ];
        gauges
            .into_iter()
            .for_each(|(name, help, value)| report.add_gauge(name, help, value as f64));
        report.add_queue("client_pending_bytes", load.pending_bytes, load.pending_limit);
        report.add_queue("client_input_bytes", load.input_bytes, load.input_limit);
    }
}

impl Wires for Streams {
    #[inline]
    fn output(&mut self, stream: StreamId) -> Option<&mut Vec<u8>> {
        Streams::output(self, stream)
    }

    #[inline]
    fn unsent(&self, stream: StreamId) -> usize {
        Streams::unsent(self, stream)
    }

    #[inline]
    fn is_writable(&self, stream: StreamId) -> bool {
        Streams::is_writable(self, stream)
    }

    fn send(&mut self, stream: StreamId, parts: &[IoSlice<'_>]) -> usize {
        Streams::send(self, stream, parts)
    }

    fn abort(&mut self, stream: StreamId) {
        Streams::abort(self, stream);
    }

    fn notify_drained(&mut self, stream: StreamId) {
        Streams::notify_drained(self, stream);
    }

    fn set_paused(&mut self, stream: StreamId, is_paused: bool) {
        if is_paused { self.pause(stream) } else { self.resume(stream) }
    }

    fn close(&mut self, stream: StreamId) {
        Streams::close(self, stream);
    }
}

impl Host for Context<'_> {
    #[inline]
    fn wires(&mut self) -> &mut impl Wires {
        self.streams
    }

    #[inline]
    fn key(&self, message: &Message<'_>) -> Option<Key> {
        Context::key(self, message)
    }

    #[inline]
    fn publish(
        &mut self,
        producer: &mut Producer,
        message: &Message<'_>,
        key: Option<Key>,
        requester: Option<StreamId>,
    ) -> Result<Published, PublishError> {
        self.publish(producer, message, key, requester.map(StreamId::to_bits))
    }

    #[inline]
    fn sync(&mut self, roster: &mut Roster) {
        Context::sync(self, roster);
    }

    fn announce(&mut self, roster: &mut Roster) -> bool {
        Context::announce(self, roster, false)
    }

    #[inline]
    fn poll_own_job(&mut self) -> Option<GroupId> {
        Context::poll_own_job(self)
    }

    #[inline]
    fn settle_job(&mut self, group: GroupId, message: &Message<'_>, is_taken: bool) {
        Context::settle_job(self, group, message, is_taken);
    }

    fn note_unheard(&mut self) {
        Context::note_unheard(self);
    }

    #[inline]
    fn is_accepted(&mut self, producer: &Producer) -> bool {
        Context::is_accepted(self, producer)
    }

    fn snapshot(&self, pattern: &[u8]) -> Option<Snapshot> {
        Context::snapshot(self, pattern)
    }
}

//! Tests the path to a peer without joining its cluster, for `bruit doctor`.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::frame::{frames, protocol};
use super::{LinkEvent, LinkId, Links, Route, Sockets, State};
use crate::gossip::context::Context;
use crate::gossip::{
    BearerPolicy, Config, Event, Keys, Peer, Profile, Role, StreamCommand, StreamKey,
};
use crate::io::{Outbox, SocketId};
use crate::time::Tick;

/// How long to probe once a link is up. The peer drops a link that asks for nothing soon after.
const PROBING_TIME: Duration = Duration::from_secs(2);

/// What a [`PathCheck`] found.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PathReport {
    /// The peer, if the handshake succeeded: then key, version, cluster and lane count all match.
    pub peer: Option<Peer>,
    /// Why the handshake failed.
    pub failure: Option<String>,
    /// The smoothed round-trip time.
    pub rtt: Option<Duration>,
    /// Whether a datagram of 1,200 B reached the peer.
    pub udp_out: bool,
    /// Whether one came back. That can only be tried if `udp_out` holds.
    pub udp_in: bool,
    /// The largest datagram that reached the peer, up to `max_datagram`, if UDP works both ways.
    pub datagram_size: Option<usize>,
}

/// One handshake on lane 0, and some probes. It is driven like a [`Lane`](crate::gossip::Lane).
///
/// With [`BearerPolicy::Auto`] it tests UDP, and tells the directions apart over TCP if that fails.
/// With [`BearerPolicy::Tcp`] it tests TCP alone.
pub struct PathCheck {
    cx: Context,
    links: Links,
    link: Option<LinkId>,
    report: PathReport,
    ends_at: Tick,
}

impl PathCheck {
    /// Starts to dial `peer`, as a member or as a gateway.
    pub fn new(
        mut profile: Profile,
        keys: &Keys,
        sockets: Sockets,
        (peer, role, bearer): (SocketAddr, Role, BearerPolicy),
        now: Tick,
    ) -> Self {
        profile.config = Arc::new(Config { bearer, ..Config::clone(&profile.config) });
        let mut cx = Context::new(&profile, rand::random(), now);
        let mut links = Links::new(&mut cx, 0, profile, keys, sockets);
        let link = links.dial(&mut cx, peer, role, None);
        let failure = link.is_none().then(|| "there is no key to dial with".to_owned());
        let ends_at = if link.is_some() { Tick::NEVER } else { now };
        Self { cx, links, link, report: PathReport { failure, ..PathReport::default() }, ends_at }
    }

    /// Takes one datagram.
    pub fn handle_datagram(
        &mut self,
        now: Tick,
        socket: SocketId,
        from: SocketAddr,
        datagram: &mut [u8],
    ) {
        self.cx.now = now;
        self.handle_packet(Route::Udp(socket, from), datagram);
    }

    fn handle_packet(&mut self, from: Route, packet: &mut [u8]) {
        let mut inbox = Vec::new();
        let is_sealed =
            self.links.handle_packet(&mut self.cx, from, packet, &mut inbox, &mut ()).is_some();
        let is_udp = is_sealed && matches!(from, Route::Udp(..));
        self.report.udp_in |= is_udp;
        self.report.udp_out |=
            is_udp || frames(&inbox).any(|frame| frame.protocol == protocol::PROBE_SEEN);
    }

    /// The connection that the check asked for is up.
    pub fn handle_stream_connected(&mut self, now: Tick, stream: StreamKey) {
        self.cx.now = now;
        self.links.handle_stream_connected(&mut self.cx, stream);
    }

    /// Takes bytes from the connection.
    pub fn handle_stream_bytes(&mut self, now: Tick, stream: StreamKey, bytes: &[u8]) {
        self.cx.now = now;
        let handle =
            |check: &mut Self, packet: &mut [u8]| check.handle_packet(Route::Tcp(stream), packet);
        Links::handle_stream_bytes(
            self,
            |check| (&mut check.links, &mut check.cx),
            stream,
            bytes,
            handle,
        );
    }

    /// The connection ended, or could not be made.
    pub fn handle_stream_closed(&mut self, stream: StreamKey) {
        self.links.handle_stream_closed(stream);
    }

    /// When [`PathCheck::poll`] must next be called.
    pub fn poll_timeout(&self) -> Tick {
        self.links.poll_timeout().min(self.ends_at)
    }

    /// Does what is due, and returns the report once the check is over.
    pub fn poll(
        &mut self,
        now: Tick,
        outbox: &mut Outbox,
        run: impl FnMut(StreamCommand<'_>),
    ) -> Option<PathReport> {
        self.cx.now = now;
        self.links.handle_timeout(now);
        while let Some(id) = self.links.next_awake() {
            self.links.tend(&mut self.cx, id);
            self.probe(id, outbox);
            if !self.links.transmit(&mut self.cx, id, outbox, &mut ()) {
                break;
            }
        }
        self.links.transmit_loose(&mut self.cx, outbox);
        self.links.poll_streams(run);
        while let Some(event) = self.links.poll_event() {
            match event {
                LinkEvent::Up(_) => self.ends_at = now + PROBING_TIME,
                LinkEvent::Failed(_, failure) => {
                    let refusal = self.cx.events.drain(..).find_map(|event| match event {
                        Event::Refused { reason, .. } => Some(reason),
                        _ => None,
                    });
                    let reason = failure.explanation().unwrap_or("the peer refused the handshake");
                    (self.report.failure, self.ends_at) =
                        (refusal.or(Some(reason.to_owned())), now);
                }
                LinkEvent::Moved(..) => {}
            }
        }
        let mut is_over = self.ends_at <= now;
        if let Some(link) = self.link.and_then(|id| self.links.get(id)) {
            self.report.udp_in |= link.path.has_echo();
            self.report.udp_out |= link.path.has_echo();
            self.report.datagram_size = self.report.udp_in.then(|| link.channel.size.get());
            (self.report.peer, self.report.rtt) = (Some(link.peer.clone()), Some(link.rtt()));
            is_over |= self.cx.config.bearer == BearerPolicy::Tcp;
            is_over |= self.report.udp_in && link.channel.size.is_settled();
        }
        is_over.then(|| self.report.clone())
    }

    fn probe(&mut self, id: LinkId, outbox: &mut Outbox) {
        if let State::Open(link) = &mut self.links.slots[id.index()].state
            && let Some(route @ Route::Udp(..)) = link.path.route().filter(|_| self.report.udp_in)
            && let Some(mut sink) = self.links.routes.sink(route, outbox)
        {
            link.channel.probe_size(&mut self.cx, &mut sink);
        }
    }
}

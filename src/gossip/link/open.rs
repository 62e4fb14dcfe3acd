//! A link whose handshake is done.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::channel::{Channel, Traffic};
use super::handshake::{Credential, Session};
use super::hello::{Hello, Terms};
use super::packet::MAX_SIZE;
use super::path::Path;
use crate::gossip::border::Border;
use crate::gossip::{Bearer, Grant, KeyId, LinkStatus, Peer, Role};
use crate::health;
use crate::time::Tick;

/// How long acknowledgements may stay away, beside six round trips, before UDP counts as blocked.
const STALL_TIME: Duration = Duration::from_millis(600);

/// Where a node is that advertises one address and was seen at another.
pub fn locate(advertised: SocketAddr, mut seen_at: SocketAddr) -> SocketAddr {
    seen_at.set_port(advertised.port());
    if advertised.ip().is_unspecified() { seen_at } else { in_scope_of(advertised, seen_at) }
}

/// A link-local address means nothing without an interface, and those do not travel. It is taken to
/// be on the same one as the peer that told of it.
pub fn in_scope_of(mut address: SocketAddr, teller: SocketAddr) -> SocketAddr {
    if let (SocketAddr::V6(address), SocketAddr::V6(teller)) = (&mut address, teller)
        && address.ip().is_unicast_link_local()
    {
        address.set_scope_id(teller.scope_id());
    }
    address
}

pub struct Link {
    pub channel: Channel,
    pub(super) path: Path,
    pub peer: Peer,
    /// The address at which the handshake met the peer.
    pub seen_at: SocketAddr,
    pub hello: Hello,
    pub terms: Terms,
    pub key: KeyId,
    /// What may cross it, if it is a gateway.
    pub border: Option<Arc<Border>>,
    pub opened_at: Tick,
    /// The incarnation that last claimed the peer's id, and when it first did.
    pub(super) challenged: Option<(u64, Tick)>,
    /// The window that this node offers while nothing holds it up.
    pub full_window: usize,
    /// The bearer that the layers above last heard of.
    pub(super) reported_bearer: Bearer,
    /// The totals at the last sample, and the rates up to it.
    sampled: (Tick, Traffic),
    rates: (u64, u64),
}

impl Link {
    /// `seen_at` stands in for the peer's address if it advertises a wildcard.
    pub(super) fn new(
        now: Tick,
        session: Session,
        (own, credential): (&Hello, &Credential),
        seen_at: SocketAddr,
        channel: Channel,
        path: Path,
    ) -> Self {
        let hello = session.hello;
        let address = match hello.address {
            advertised if advertised.ip().is_unspecified() && path.is_dialler() => seen_at,
            advertised => locate(advertised, seen_at),
        };
        let peer = Peer {
            id: session.peer,
            address,
            role: credential.role,
            cluster: hello.cluster.clone(),
            client_address: hello.client_address.clone(),
        };
        let border = (credential.role == Role::Gateway).then(|| {
            let (ours, theirs) =
                ((&*own.cluster, &own.filter), (peer.id, &*peer.cluster, &hello.filter));
            let is_grantor = path.is_dialler() && hello.grant.is_some();
            let border = Border::new(ours, theirs, credential.grant.clone(), is_grantor);
            Arc::new(Border { peer_follows: hello.follows, is_follower: own.follows, ..border })
        });
        Self {
            border,
            reported_bearer: path.bearer(),
            full_window: channel.offered_window,
            channel,
            path,
            peer,
            seen_at,
            hello,
            terms: session.terms,
            key: credential.key,
            opened_at: now,
            challenged: None,
            sampled: (now, Traffic::default()),
            rates: (0, 0),
        }
    }

    /// What the peer links under, if it is not trusted.
    pub fn grant(&self) -> Option<&Arc<Grant>> {
        self.border.as_ref()?.grant.as_ref()
    }

    pub fn is_dialler(&self) -> bool {
        self.path.is_dialler()
    }

    pub fn rtt(&self) -> Duration {
        self.channel.recovery.rtt.smoothed()
    }

    pub(super) fn is_udp_failing(&self, now: Tick) -> bool {
        self.channel.is_black_holed
            || self.channel.recovery.is_stalled(now, STALL_TIME + 6 * self.rtt())
    }

    /// Updates the rates that status shows, once a second.
    pub fn sample_rates(&mut self, now: Tick) {
        let (at, before) = self.sampled;
        let (seconds, traffic) = ((now - at).as_secs_f64(), self.channel.traffic);
        if seconds >= 1.0 {
            let rate = |after: u64, before: u64| ((after - before) as f64 / seconds) as u64;
            let sent = rate(traffic.sent_bytes, before.sent_bytes);
            self.rates = (sent, rate(traffic.received_bytes, before.received_bytes));
            self.sampled = (now, traffic);
        }
    }

    pub fn status(
        &self,
        now: Tick,
        health: &health::Report,
        send_queue: usize,
        lag: Duration,
    ) -> LinkStatus {
        let (channel, bearer) = (&self.channel, self.path.bearer());
        LinkStatus {
            peer: self.peer.clone(),
            state: health.state.to_string(),
            phi: health.phi,
            health: health.health.into(),
            asymmetric: health.asymmetry.is_some(),
            bearer,
            version: self.terms.version,
            cipher: self.terms.cipher(),
            udp_blocked: self.path.is_udp_blocked(),
            key: self.key.to_string(),
            up_seconds: (now - self.opened_at).as_secs_f64(),
            rtt_us: self.rtt().as_micros() as u64,
            packet_size: if bearer == Bearer::Tcp { MAX_SIZE } else { channel.size.get() },
            window_bytes: channel.congestion.window(),
            in_flight_bytes: channel.recovery.in_flight,
            send_queue,
            lag_seconds: lag.as_secs_f64(),
            sent_bytes: channel.traffic.sent_bytes,
            received_bytes: channel.traffic.received_bytes,
            send_rate: self.rates.0,
            receive_rate: self.rates.1,
            lost_packets: channel.traffic.lost_packets,
        }
    }
}

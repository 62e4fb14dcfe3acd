//! Which bearer a link is on. The dialler decides, and the other end follows its newest packet.
//!
//! While a link is on TCP, the dialler sends full-sized probes over UDP. Each echo carries a proof
//! of the address that the probe came from; returning it lets a dialler move to a new address.
//! On UDP, a peer whose packets come from a new address is followed once it has answered a
//! challenge that was sent there.

use std::net::SocketAddr;
use std::time::Duration;

use rand::RngExt;
use zerocopy::IntoBytes;

use super::LinkId;
use super::handshake::Session;
use super::keychain::mac_key;
use super::packet::{BASE_SIZE, Prefix, is_same, is_signed, kind, mac, sign};
use super::route::{Route, Routes};
use crate::gossip::context::Context;
use crate::gossip::wire::{Put, Reader};
use crate::gossip::{Bearer, BearerPolicy, StreamKey};
use crate::time::Tick;

const PROBE_INTERVAL: Duration = Duration::from_millis(500);
/// Echoes in a row that bring a link back to UDP. One lucky datagram must not make it flap.
const ECHOES: u8 = 4;
const CHALLENGE_INTERVAL: Duration = Duration::from_millis(50);
const REDIAL_INTERVAL: Duration = Duration::from_millis(500);

pub struct Path {
    /// A UDP route whose far end is proven.
    udp: Option<Route>,
    tcp: Option<StreamKey>,
    is_on_tcp: bool,
    /// Where the dialler connects, and what it may use. `None` at the other end.
    dialled: Option<(SocketAddr, BearerPolicy)>,
    /// When the dialler may next connect or probe.
    act_at: Tick,
    /// The number of the last probe sent or accepted.
    probe: u64,
    echoed: u64,
    echoes: u8,
    proof: [u8; 16],
    /// The route that is being challenged, with what, and when that may be sent again.
    candidate: Option<(Route, [u8; 8])>,
    challenge_at: Tick,
    sending_key: [u8; 32],
    receiving_key: [u8; 32],
}

impl Path {
    /// A path that starts on the route of its handshake.
    pub fn new(route: Route, session: &Session) -> Self {
        let (udp, tcp) = match route {
            Route::Udp(..) => (Some(route), None),
            Route::Tcp(key) => (None, Some(key)),
        };
        Self {
            udp,
            tcp,
            is_on_tcp: tcp.is_some(),
            dialled: None,
            act_at: Tick::ZERO,
            probe: 0,
            echoed: 0,
            echoes: 0,
            proof: [0; 16],
            candidate: None,
            challenge_at: Tick::ZERO,
            sending_key: mac_key(&session.sending),
            receiving_key: mac_key(&session.receiving),
        }
    }

    pub fn dialled(self, address: SocketAddr, udp: Option<Route>, policy: BearerPolicy) -> Self {
        Self { udp, dialled: Some((address, policy)), ..self }
    }

    pub fn is_dialler(&self) -> bool {
        self.dialled.is_some()
    }

    #[inline]
    pub fn route(&self) -> Option<Route> {
        if self.is_on_tcp { self.tcp.map(Route::Tcp) } else { self.udp }
    }

    #[inline]
    pub fn bearer(&self) -> Bearer {
        if self.is_on_tcp { Bearer::Tcp } else { Bearer::Udp }
    }

    /// Whether the link is on TCP although the dialler wants UDP.
    pub fn is_udp_blocked(&self) -> bool {
        self.is_on_tcp
            && self.dialled.map_or(self.probe > 0 || self.udp.is_some(), |_| self.probes())
    }

    fn probes(&self) -> bool {
        self.is_on_tcp
            && self.udp.is_some()
            && matches!(self.dialled, Some((_, BearerPolicy::Auto)))
    }

    fn needs_connection(&self, is_udp_failing: bool) -> bool {
        let is_allowed = self.dialled.is_some_and(|(_, policy)| policy != BearerPolicy::Udp);
        is_allowed && self.tcp.is_none() && (is_udp_failing || self.is_on_tcp)
    }

    /// The dialler's duties: connecting when UDP fails, and probing UDP while on TCP.
    pub fn tend(
        &mut self,
        now: Tick,
        link: LinkId,
        to_peer: Prefix,
        is_udp_failing: bool,
        routes: &mut Routes,
    ) {
        let Some((address, _)) = self.dialled.filter(|_| self.act_at <= now) else { return };
        if self.needs_connection(is_udp_failing) {
            self.tcp = Some(routes.connect(address, link));
            self.is_on_tcp &= self.udp.is_none();
            self.act_at = now + REDIAL_INTERVAL;
        } else if let Some(udp) = self.udp.filter(|_| self.probes()) {
            if self.echoed != self.probe {
                self.echoes = 0;
            }
            self.probe += 1;
            routes
                .send(udp, self.packet(Prefix { kind: kind::PATH_PROBE, ..to_peer }, &self.proof));
            self.act_at = now + PROBE_INTERVAL;
        }
    }

    pub fn deadline(&self) -> Tick {
        if self.probes() || self.needs_connection(false) { self.act_at } else { Tick::NEVER }
    }

    fn packet(&self, prefix: Prefix, proof: &[u8; 16]) -> Vec<u8> {
        let packet = [prefix.as_bytes(), &self.probe.to_le_bytes(), proof].concat();
        sign(&self.sending_key, packet, BASE_SIZE)
    }

    fn read(&self, packet: &[u8]) -> Option<(u64, [u8; 16])> {
        let mut reader = Reader(packet.get(size_of::<Prefix>()..)?);
        let fields = (reader.u64()?, reader.array()?);
        (packet.len() == BASE_SIZE && is_signed(&self.receiving_key, packet)).then_some(fields)
    }

    /// Echoes a new, authentic probe to where it came from.
    pub fn handle_probe(
        &mut self,
        from: Route,
        packet: &[u8],
        to_peer: Prefix,
        routes: &mut Routes,
    ) -> Option<()> {
        let (number, shown) = self.read(packet).filter(|(number, _)| *number > self.probe)?;
        let (Route::Udp(_, address), None) = (from, self.dialled) else { return None };
        let mut text = Vec::new();
        text.put_address(address);
        let proof = mac(&self.sending_key, &text);
        if is_same(&proof, &shown) {
            self.udp = Some(from);
        }
        self.probe = number;
        routes.send(from, self.packet(Prefix { kind: kind::PATH_ECHO, ..to_peer }, &proof));
        Some(())
    }

    pub fn handle_echo(&mut self, packet: &[u8], routes: &mut Routes) -> Option<()> {
        let is_awaited = |number| self.probes() && number > self.echoed;
        (self.echoed, self.proof) = self.read(packet).filter(|(number, _)| is_awaited(*number))?;
        self.echoes += 1;
        if self.echoes >= ECHOES {
            (self.is_on_tcp, self.echoes) = (false, 0);
            self.hang_up(routes);
        }
        Some(())
    }

    /// Whether an authentic packet by this route suggests that the peer has moved.
    #[inline]
    pub fn is_new(&self, from: Route) -> bool {
        matches!(from, Route::Udp(..)) && self.udp != Some(from)
    }

    /// The challenge is shorter than any sealed packet, so a forged source gains nothing by it.
    pub fn challenge(
        &mut self,
        cx: &mut Context,
        from: Route,
        to_peer: Prefix,
        routes: &mut Routes,
    ) {
        if cx.now < self.challenge_at {
            return;
        }
        let known = self.candidate.filter(|(route, _)| *route == from);
        let (_, nonce) = *self.candidate.insert(known.unwrap_or_else(|| (from, cx.rng.random())));
        routes.send(from, self.signed(Prefix { kind: kind::CHALLENGE, ..to_peer }, nonce));
        self.challenge_at = cx.now + CHALLENGE_INTERVAL;
    }

    fn signed(&self, prefix: Prefix, nonce: [u8; 8]) -> Vec<u8> {
        sign(&self.sending_key, [prefix.as_bytes(), &nonce].concat(), 0)
    }

    fn nonce(&self, packet: &[u8]) -> Option<[u8; 8]> {
        Reader(
            packet.get(size_of::<Prefix>()..).filter(|_| is_signed(&self.receiving_key, packet))?,
        )
        .array()
    }

    /// Answers by the route that is proven, wherever the challenge came from.
    pub fn handle_challenge(
        &self,
        packet: &[u8],
        to_peer: Prefix,
        routes: &mut Routes,
    ) -> Option<()> {
        routes.send(
            self.udp?,
            self.signed(Prefix { kind: kind::ANSWER, ..to_peer }, self.nonce(packet)?),
        );
        Some(())
    }

    /// Returns the route to which the link has moved.
    pub fn handle_answer(&mut self, packet: &[u8]) -> Option<Route> {
        let answer = self.nonce(packet)?;
        self.udp = Some(self.candidate.take_if(|(_, nonce)| *nonce == answer)?.0);
        self.udp
    }

    pub fn has_echo(&self) -> bool {
        self.echoed > 0
    }

    /// Answers on the bearer by which the dialler's newest packet came.
    #[inline]
    pub fn follow(&mut self, from: Route, link: LinkId, routes: &mut Routes) {
        match from {
            _ if self.is_dialler() => {}
            Route::Udp(..) => self.is_on_tcp &= self.udp.is_none(),
            Route::Tcp(key) => {
                if self.tcp != Some(key)
                    && let Some(connection) = routes.get(key).filter(|each| each.link.is_none())
                {
                    connection.link = Some(link);
                    self.hang_up(routes);
                    self.tcp = Some(key);
                }
                self.is_on_tcp |= self.tcp == Some(key);
            }
        }
    }

    pub fn connected(&mut self) {
        self.is_on_tcp = true;
    }

    pub fn disconnected(&mut self) {
        self.tcp = None;
        self.is_on_tcp &= self.udp.is_none();
    }

    pub fn hang_up(&mut self, routes: &mut Routes) {
        if let Some(key) = self.tcp.take() {
            routes.close(key);
        }
    }
}

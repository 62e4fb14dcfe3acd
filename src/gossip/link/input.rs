//! Finds the link that a packet or a TCP event belongs to.

use std::net::SocketAddr;

use zerocopy::FromBytes;

use super::channel::{Inlet, Sender};
use super::frame::protocol;
use super::packet::{Prefix, kind};
use super::route::{self, Route};
use super::{LinkId, Links, State};
use crate::gossip::StreamKey;
use crate::gossip::context::Context;

impl Links {
    /// Takes one packet. If it is a sealed one for a link that is up, returns that link, with its
    /// gossip frames given to `inlet` and its other frames appended to `inbox`.
    #[inline]
    pub fn handle_packet(
        &mut self,
        cx: &mut Context,
        from: Route,
        packet: &mut [u8],
        inbox: &mut Vec<u8>,
        inlet: &mut impl Inlet,
    ) -> Option<LinkId> {
        let Ok((prefix, _)) = Prefix::read_from_prefix(packet) else {
            cx.counters.link_drops.malformed += 1;
            return None;
        };
        let id = self.by_token(prefix.token.get());
        match (prefix.kind & kind::MASK, id) {
            (
                kind::SEALED | kind::SEALED_URGENT | kind::PROTECTED | kind::PROTECTED_URGENT,
                Some(id),
            ) => {
                return self.handle_sealed(cx, id, from, packet, inbox, inlet);
            }
            (kind::INITIATION, _) => {
                // Hanging up tells a dialler with the wrong key that somebody is here.
                if let (false, Route::Tcp(key)) = (self.handle_initiation(cx, from, packet), from) {
                    self.hang_up(key);
                }
            }
            (kind::RESPONSE..=kind::ANSWER, Some(id)) => {
                let is_taken = self.handle_unsealed(cx, id, prefix.kind, from, packet).is_some();
                cx.counters.link_drops.replayed += u64::from(!is_taken);
            }
            (kind::RESPONSE..=kind::ANSWER, None) => cx.counters.link_drops.unknown_link += 1,
            _ => cx.counters.link_drops.malformed += 1,
        }
        None
    }

    #[inline]
    fn handle_sealed(
        &mut self,
        cx: &mut Context,
        id: LinkId,
        from: Route,
        packet: &mut [u8],
        inbox: &mut Vec<u8>,
        inlet: &mut impl Inlet,
    ) -> Option<LinkId> {
        let state = &mut self.slots[id.index()].state;
        let is_open = matches!(state, State::Open(_));
        let (State::Open(link) | State::Unproven(link, _) | State::Closing(link, _)) = state else {
            cx.counters.link_drops.unknown_link += 1;
            return None;
        };
        let sender = Sender { link: id, role: link.peer.role };
        let is_newest = link.channel.receive(cx, packet, inbox, sender, inlet)?;
        if is_newest {
            link.path.follow(from, id, &mut self.routes);
            if link.path.is_new(from) {
                self.challenge_route(cx, id, from);
            }
        }
        self.wake(id);
        (is_open || self.prove(cx, id)).then_some(id)
    }

    #[cold]
    fn challenge_route(&mut self, cx: &mut Context, id: LinkId, from: Route) {
        if self.routes.address(from).is_some_and(|address| self.admission.allows(None, address))
            && let State::Open(link) = &mut self.slots[id.index()].state
        {
            link.path.challenge(cx, from, link.channel.to_peer, &mut self.routes);
        }
    }

    /// Opens a link whose dialler has just sent a sealed packet. Returns false for a closing one.
    #[cold]
    fn prove(&mut self, cx: &mut Context, id: LinkId) -> bool {
        let state = &mut self.slots[id.index()].state;
        match std::mem::replace(state, State::Failed) {
            State::Unproven(mut link, _) => {
                link.channel.shorten_first_rtt(cx.now - link.opened_at);
                *state = State::Open(link);
            }
            other => {
                *state = other;
                return false;
            }
        }
        self.acceptor.forget(id);
        self.opened(cx, id);
        true
    }

    fn handle_unsealed(
        &mut self,
        cx: &mut Context,
        id: LinkId,
        kind: u8,
        from: Route,
        packet: &[u8],
    ) -> Option<()> {
        self.wake(id);
        match (kind, &mut self.slots[id.index()].state) {
            (kind::RESPONSE, _) => self.handle_response(cx, id, from, packet),
            (kind::COOKIE, _) => self.handle_cookie(cx.now, id, from, packet),
            (kind::PATH_PROBE, State::Open(link)) => {
                link.path.handle_probe(from, packet, link.channel.to_peer, &mut self.routes)?;
                link.channel.note(protocol::PROBE_SEEN, &[]);
                Some(())
            }
            (kind::PATH_ECHO, State::Open(link)) => link.path.handle_echo(packet, &mut self.routes),
            (kind::CHALLENGE, State::Open(link)) => {
                link.path.handle_challenge(packet, link.channel.to_peer, &mut self.routes)
            }
            (kind::ANSWER, State::Open(link)) => {
                link.seen_at = self.routes.address(link.path.handle_answer(packet)?)?;
                link.channel.ping();
                cx.counters.link.migrations += 1;
                Some(())
            }
            _ => None,
        }
    }

    pub fn handle_stream_accepted(
        &mut self,
        cx: &mut Context,
        from: SocketAddr,
    ) -> Option<StreamKey> {
        if !self.admission.allows(None, from) {
            cx.counters.link_drops.forbidden += 1;
            return None;
        }
        let (key, is_crowded) = self.routes.accept(cx.now, from);
        cx.counters.link_drops.overloaded += u64::from(is_crowded);
        Some(key)
    }

    pub fn handle_stream_connected(&mut self, cx: &mut Context, key: StreamKey) {
        let Some(id) = self.routes.get(key).and_then(|connection| connection.link) else { return };
        if let Some(output) = self.routes.output(key) {
            output.insert(0, self.lane);
        }
        match &mut self.slots[id.index()].state {
            State::Open(link) | State::Closing(link, _) => link.path.connected(),
            _ => self.dial_connected(cx.now, id, key),
        }
        self.wake(id);
    }

    pub fn handle_stream_closed(&mut self, key: StreamKey) {
        if let Some(id) = self.routes.forget(key) {
            self.disconnected(id);
        }
    }

    fn hang_up(&mut self, key: StreamKey) {
        if let Some(Some(id)) = self.routes.close(key) {
            self.disconnected(id);
        }
    }

    fn disconnected(&mut self, id: LinkId) {
        match &mut self.slots[id.index()].state {
            State::Open(link) | State::Unproven(link, _) | State::Closing(link, _) => {
                link.path.disconnected()
            }
            _ => self.dial_disconnected(id),
        }
        self.wake(id);
    }

    /// Takes bytes from a connection, and calls `handle` for each packet that they complete.
    /// `owner` is whatever holds the links, since handling a packet needs all of it.
    pub fn handle_stream_bytes<T>(
        owner: &mut T,
        parts: impl Fn(&mut T) -> (&mut Self, &mut Context),
        key: StreamKey,
        mut bytes: &[u8],
        mut handle: impl FnMut(&mut T, &mut [u8]),
    ) {
        let Some(connection) = parts(owner).0.routes.get(key) else { return };
        if connection.awaits_lane {
            connection.awaits_lane = bytes.split_off_first().is_none();
        }
        let mut input = std::mem::take(&mut connection.input);
        input.extend_from_slice(bytes);
        let mut rest = &mut input[..];
        loop {
            match route::next_packet(&mut rest) {
                Ok(Some(packet)) => handle(owner, packet),
                Ok(None) => break,
                Err(()) => {
                    let (links, cx) = parts(owner);
                    cx.counters.link_drops.malformed += 1;
                    return links.hang_up(key);
                }
            }
        }
        let unread = rest.len();
        input.drain(..input.len() - unread);
        if let Some(connection) = parts(owner).0.routes.get(key) {
            connection.input = input;
        }
    }
}

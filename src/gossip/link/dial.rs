//! Dialling: over UDP first, and over TCP as well when that stays unanswered.

use std::net::SocketAddr;
use std::time::Duration;

use super::handshake::Initiator;
use super::namesake::PATIENCE;
use super::packet::{Prefix, kind};
use super::route::Route;
use super::{Link, LinkEvent, LinkId, Links, Path, State};
use crate::gossip::context::Context;
use crate::gossip::{BearerPolicy, Event, NodeId, Role, StreamKey};
use crate::time::Tick;

const RESEND_INTERVAL: Duration = Duration::from_millis(250);
/// The initiations that go unanswered before TCP is tried, and before the dial fails.
const TCP_AFTER: u8 = 3;
const FAIL_AFTER: u8 = 10;

/// Why a dial gave no link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    Silent,
    /// TCP connected, and was closed without an answer.
    Rejected,
    /// The hellos do not match; an event has named the difference.
    Mismatch,
    WrongIdentity,
    Forbidden,
    /// The address is this node's own.
    Itself,
}

impl Failure {
    /// What to tell an operator whose seed or gateway fails so, unless an event already has.
    pub fn explanation(self) -> Option<&'static str> {
        match self {
            Self::Silent => Some("no answer over UDP or TCP: is it running, and is the port open?"),
            Self::Rejected => Some(
                "it hung up on the handshake: it does not hold the first key of this node's key \
                 file, or has banned this node",
            ),
            Self::Forbidden => {
                Some("it is banned, or it is not on loopback and this node has no key")
            }
            Self::Mismatch | Self::WrongIdentity | Self::Itself => None,
        }
    }
}

pub(super) struct Dial {
    initiator: Initiator,
    address: SocketAddr,
    expected: Option<NodeId>,
    udp: Option<Route>,
    pub tcp: Option<StreamKey>,
    is_connected: bool,
    attempts: u8,
    sent_at: Tick,
    pub next_at: Tick,
}

impl Dial {
    /// A host with several addresses may answer from another than was dialled.
    fn route_back(&self, from: Route) -> Option<Route> {
        match from {
            Route::Udp(..) => self.udp,
            Route::Tcp(key) => (self.tcp == Some(key)).then_some(from),
        }
    }
}

impl Links {
    /// Starts a handshake, which ends in [`LinkEvent::Up`] or [`LinkEvent::Failed`]. Returns `None`
    /// when the table is full or there is no key for the role.
    pub fn dial(
        &mut self,
        cx: &mut Context,
        address: SocketAddr,
        role: Role,
        expected: Option<NodeId>,
    ) -> Option<LinkId> {
        let credential = self.admission.for_dialling(role)?.clone();
        let (id, token) = self.vacancy(cx)?;
        if !self.admission.allows(expected, address) {
            self.occupy(id, token, State::Failed);
            self.events.push_back(LinkEvent::Failed(id, Failure::Forbidden));
            return Some(id);
        }
        let prefix = Prefix::new(self.lane, kind::INITIATION, token);
        let dial = Dial {
            initiator: Initiator::new(credential, &self.profile.identity, &self.hello, prefix)?,
            address,
            expected,
            udp: self.sockets.route_to(address).filter(|_| cx.config.bearer != BearerPolicy::Tcp),
            tcp: None,
            is_connected: false,
            attempts: 0,
            sent_at: cx.now,
            next_at: cx.now,
        };
        cx.counters.link.dials += 1;
        self.occupy(id, token, State::Dialling(Box::new(dial)));
        self.wake(id);
        Some(id)
    }

    /// Sends the initiation if it is due, and gives up in the end.
    pub(super) fn tend_dial(&mut self, cx: &mut Context, id: LinkId) {
        let State::Dialling(dial) = &mut self.slots[id.index()].state else { return };
        if dial.next_at > cx.now {
            return;
        }
        if dial.attempts == FAIL_AFTER {
            return self.fail(id, Failure::Silent);
        }
        let tcp_after = if dial.udp.is_some() { TCP_AFTER } else { 0 };
        if dial.attempts == tcp_after && cx.config.bearer != BearerPolicy::Udp {
            dial.tcp = Some(self.routes.connect(dial.address, id));
        }
        if let Some(udp) = dial.udp {
            self.routes.send(udp, dial.initiator.packet());
        }
        dial.attempts += 1;
        (dial.sent_at, dial.next_at) = (cx.now, cx.now + RESEND_INTERVAL);
    }

    pub(super) fn dial_connected(&mut self, now: Tick, id: LinkId, key: StreamKey) {
        if let State::Dialling(dial) = &mut self.slots[id.index()].state {
            (dial.is_connected, dial.sent_at) = (true, now);
            self.routes.send(Route::Tcp(key), dial.initiator.packet());
        }
    }

    pub(super) fn dial_disconnected(&mut self, id: LinkId) {
        let State::Dialling(dial) = &mut self.slots[id.index()].state else { return };
        dial.tcp = None;
        if dial.is_connected {
            self.fail(id, Failure::Rejected);
        } else if dial.udp.is_none() {
            self.fail(id, Failure::Silent);
        }
    }

    fn fail(&mut self, id: LinkId, failure: Failure) {
        self.replace_state(id, State::Failed);
        self.events.push_back(LinkEvent::Failed(id, failure));
    }

    pub(super) fn handle_cookie(
        &mut self,
        now: Tick,
        id: LinkId,
        from: Route,
        packet: &[u8],
    ) -> Option<()> {
        let State::Dialling(dial) = &mut self.slots[id.index()].state else { return None };
        let route = dial.route_back(from).filter(|_| dial.initiator.take_cookie(packet))?;
        // The peer may next stay silent while it asks whether this node's last life is over.
        dial.next_at = dial.next_at.min(now + 2 * (now - dial.sent_at) + PATIENCE * 3 / 2);
        dial.sent_at = now;
        self.routes.send(route, dial.initiator.packet());
        Some(())
    }

    pub(super) fn handle_response(
        &mut self,
        cx: &mut Context,
        id: LinkId,
        from: Route,
        packet: &[u8],
    ) -> Option<()> {
        let State::Dialling(dial) = &mut self.slots[id.index()].state else { return None };
        let route = dial.route_back(from)?;
        let session = dial.initiator.finish(&self.hello, packet)?;
        let (address, udp, rtt) = (dial.address, dial.udp, cx.now - dial.sent_at);
        let (credential, expected) = (dial.initiator.credential.clone(), dial.expected);
        if let Route::Tcp(_) = route {
            dial.tcp = None;
        }

        let mut channel = self.channel(cx, &session, &credential, rtt);
        let mut path = Path::new(route, &session).dialled(address, udp, cx.config.bearer);
        let failure =
            if session.peer == cx.id && session.hello.incarnation == self.hello.incarnation {
                Some(Failure::Itself)
            } else if let Some(reason) =
                self.mismatch(cx, session.peer, &session.hello, credential.role)
            {
                cx.emit(Event::Refused { address, reason });
                Some(Failure::Mismatch)
            } else if expected.is_some_and(|expected| expected != session.peer) {
                cx.counters.link_drops.wrong_identity += 1;
                Some(Failure::WrongIdentity)
            } else if !self.admission.allows(Some(session.peer), address) {
                cx.counters.link_drops.forbidden += 1;
                Some(Failure::Forbidden)
            } else {
                // Another lane of this very node refuses it too.
                (session.token == 0).then_some(Failure::Mismatch)
            };
        if let Some(failure) = failure {
            path.hang_up(&mut self.routes);
            self.fail(id, failure);
            return Some(());
        }
        channel.ping();
        let link = Link::new(cx.now, session, (&self.hello, &credential), address, channel, path);
        self.replace_state(id, State::Open(Box::new(link)));
        self.opened(cx, id);
        Some(())
    }
}

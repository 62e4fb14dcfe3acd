//! Answering handshakes. Nobody without a key gets a byte, and nobody unproven gets more than they sent.

use std::net::SocketAddr;
use std::time::Duration;

use super::handshake::{Cookie, Initiation};
use super::packet::{is_same, mac};
use super::route::Route;
use super::{Link, LinkId, Links, Path, State};
use crate::gossip::Event;
use crate::gossip::context::Context;
use crate::gossip::wire::Put;
use crate::time::Tick;

const MAX_UNPROVEN: usize = 512;
/// How long a dialler has to send its first sealed packet.
const PROOF_TIMEOUT: Duration = Duration::from_secs(5);
const COOKIE_LIFE_NANOS: u64 = 30_000_000_000;
/// Stands in for the round trip until one has been measured.
const FIRST_RTT: Duration = Duration::from_millis(10);

/// A response that may have to be sent again.
struct Answer {
    link: LinkId,
    initiation: blake3::Hash,
    route: Route,
    response: Vec<u8>,
}

pub(super) struct Acceptor {
    cookie_key: [u8; 32],
    answers: Vec<Answer>,
    /// The current second, and the handshakes answered in it.
    load: (u64, u32),
}

impl Acceptor {
    pub fn new(cookie_key: [u8; 32]) -> Self {
        Self { cookie_key, answers: Vec::new(), load: (0, 0) }
    }

    pub fn forget(&mut self, link: LinkId) {
        self.answers.retain(|answer| answer.link != link);
    }

    fn cookie(&self, period: u64, address: SocketAddr) -> Cookie {
        let mut text = period.to_le_bytes().to_vec();
        text.put_address(address);
        mac(&self.cookie_key, &text)
    }

    /// The cookie to demand, if the lane is loaded and the dialler has not shown a valid one.
    fn missing_cookie(
        &mut self,
        now: Tick,
        rate: u32,
        shown: &Cookie,
        from: SocketAddr,
    ) -> Option<Cookie> {
        let second = now.as_nanos() / 1_000_000_000;
        if self.load.0 != second {
            self.load = (second, 0);
        }
        if self.load.1 < rate && self.answers.len() < MAX_UNPROVEN / 2 {
            return None;
        }
        let period = now.as_nanos() / COOKIE_LIFE_NANOS;
        let valid = [period, period.wrapping_sub(1)].map(|period| self.cookie(period, from));
        (!valid.iter().any(|cookie| is_same(cookie, shown))).then_some(valid[0])
    }
}

impl Links {
    /// Returns whether the initiation was answered.
    pub(super) fn handle_initiation(
        &mut self,
        cx: &mut Context,
        route: Route,
        packet: &[u8],
    ) -> bool {
        let drops = &mut cx.counters.link_drops;
        let (Some(initiation), Some(address)) =
            (Initiation::parse(packet), self.routes.address(route))
        else {
            drops.malformed += 1;
            return false;
        };
        let Some(credential) =
            self.credentials.iter().find(|each| initiation.is_from_holder_of(each)).cloned()
        else {
            drops.unknown_key += 1;
            return false;
        };
        let is_connection_free = match route {
            Route::Udp(..) => true,
            Route::Tcp(key) => {
                self.routes.get(key).is_some_and(|connection| connection.link.is_none())
            }
        };
        if !self.allows(None, address) || !is_connection_free {
            drops.forbidden += 1;
            return false;
        }
        let fingerprint = initiation.fingerprint();
        let mut answers = self.acceptor.answers.iter();
        if let Some(answer) =
            answers.find(|each| each.route == route && each.initiation == fingerprint)
        {
            self.routes.send(route, answer.response.clone());
            return true;
        }
        if let Route::Udp(..) = route
            && let Some(cookie) = self.acceptor.missing_cookie(
                cx.now,
                cx.config.handshake_rate,
                initiation.cookie(),
                address,
            )
        {
            cx.counters.link.cookies += 1;
            self.routes.send(route, initiation.demand_cookie(&credential, &cookie));
            return true;
        }
        let Some((id, token)) =
            self.vacancy(cx).filter(|_| self.acceptor.answers.len() < MAX_UNPROVEN)
        else {
            cx.counters.link_drops.overloaded += 1;
            return false;
        };

        self.acceptor.load.1 += 1;
        let mut is_admitted = false;
        let outcome =
            initiation.respond(&credential, &self.profile.identity, &self.hello, |peer, hello| {
                if !self.allows(Some(peer), address) {
                    return None;
                }
                if peer == cx.id && hello.incarnation == self.hello.incarnation {
                    return Some(0);
                }
                if let Some(reason) = self.mismatch(cx, peer, hello, credential.role) {
                    cx.emit(Event::Refused { address, reason });
                    return Some(0);
                }
                is_admitted = true;
                Some(token)
            });
        let Some((session, response)) = outcome else {
            cx.counters.link_drops.forbidden += 1;
            return false;
        };
        self.routes.send(route, response.clone());
        if is_admitted {
            let channel = self.channel(cx, &session, credential.role, FIRST_RTT);
            let path = Path::new(route, channel.mac_keys());
            let link = Link::new(cx.now, session, &credential, address, channel, path);
            self.occupy(id, token, State::Unproven(Box::new(link), cx.now + PROOF_TIMEOUT));
            self.acceptor.answers.push(Answer {
                link: id,
                initiation: fingerprint,
                route,
                response,
            });
            if let Route::Tcp(key) = route
                && let Some(connection) = self.routes.get(key)
            {
                connection.link = Some(id);
            }
            self.wake(id);
        }
        true
    }
}

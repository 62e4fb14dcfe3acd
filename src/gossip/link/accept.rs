//! Answering handshakes. Nobody without a key gets a byte, and nobody unproven gets more than they sent.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use super::handshake::{Cookie, Initiation};
use super::namesake::{Namesake, cloned};
use super::open::locate;
use super::packet::{is_same, mac};
use super::route::Route;
use super::{Link, LinkId, Links, Path, State};
use crate::gossip::broadcast::home_of;
use crate::gossip::context::Context;
use crate::gossip::wire::Put;
use crate::gossip::{Denial, Event, Grant, NodeId, lone_cluster};
use crate::time::Tick;

const MAX_UNPROVEN: usize = 512;
/// How long a dialler has to send its first sealed packet.
const PROOF_TIMEOUT: Duration = Duration::from_secs(5);
/// Initiations that are remembered, so that one that comes again is known for a replay.
const MAX_SEEN: usize = 1024;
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
    /// The initiations that were read last, each with the valid cookie that it showed, or zeros.
    seen: VecDeque<(blake3::Hash, Cookie)>,
    /// The current second, and the handshakes answered in it.
    load: (u64, u32),
}

impl Acceptor {
    pub fn new(cookie_key: [u8; 32]) -> Self {
        Self { cookie_key, answers: Vec::new(), seen: VecDeque::new(), load: (0, 0) }
    }

    pub fn forget(&mut self, link: LinkId) {
        self.answers.retain(|answer| answer.link != link);
    }

    fn cookie(&self, period: u64, address: SocketAddr) -> Cookie {
        let mut text = period.to_le_bytes().to_vec();
        text.put_address(address);
        mac(&self.cookie_key, &text)
    }

    /// The cookie to demand now, and whether `shown` is a valid one.
    fn judge_cookie(&self, now: Tick, shown: &Cookie, from: SocketAddr) -> (Cookie, bool) {
        let period = now.as_nanos() / COOKIE_LIFE_NANOS;
        let valid = [period, period.wrapping_sub(1)].map(|period| self.cookie(period, from));
        (valid[0], valid.iter().any(|cookie| is_same(cookie, shown)))
    }

    fn is_loaded(&mut self, now: Tick, rate: u32) -> bool {
        let second = now.as_nanos() / 1_000_000_000;
        if self.load.0 != second {
            self.load = (second, 0);
        }
        self.load.1 >= rate || self.answers.len() >= MAX_UNPROVEN / 2
    }

    fn has_seen(&self, (initiation, cookie): &(blake3::Hash, Cookie)) -> bool {
        self.seen.iter().any(|seen| seen.0.as_bytes() == initiation.as_bytes() && seen.1 == *cookie)
    }

    fn remember(&mut self, initiation: (blake3::Hash, Cookie)) {
        self.seen.truncate(MAX_SEEN - 1);
        self.seen.push_front(initiation);
    }
}

/// Why a node of `cluster` cannot link under the grant for `granted`.
pub(super) fn wrong_cluster(granted: &str, node: NodeId, cluster: &str) -> Option<String> {
    (cluster != granted && cluster != lone_cluster(node)).then(|| {
        format!("the gateway key is granted to cluster {granted}, and its holder is in {cluster}")
    })
}

impl Links {
    /// Why the holder of a grant may not link. Counts the refusal.
    fn breach(
        &self,
        cx: &mut Context,
        grant: &Grant,
        node: NodeId,
        cluster: &str,
    ) -> Option<String> {
        // A lone leaf may have tried ids until its cluster's hash was another's.
        let is_like = |other: &String| other != cluster && home_of(other) == home_of(cluster);
        let clash = || {
            let granted = self.admission.grants();
            let known = cx.atlas();
            let listed = known.members.values().map(|member| &member.cluster);
            let mut all = granted.map(|it| &it.cluster).chain(listed).chain([&self.hello.cluster]);
            all.any(is_like)
                .then(|| format!("cluster {cluster} has the hash of another: rename it"))
        };
        let holders = self.slots.iter().filter(|slot| match &slot.state {
            State::Unproven(link, _) | State::Open(link) => {
                link.grant().is_some_and(|its| its.cluster == grant.cluster)
            }
            _ => false,
        });
        let (denial, reason) = match wrong_cluster(&grant.cluster, node, cluster).or_else(clash) {
            Some(reason) => (Denial::Identity, reason),
            None if holders.count() < grant.max_nodes => return None,
            None => {
                (Denial::Quota, format!("the grant for {} has reached max_nodes", grant.cluster))
            }
        };
        cx.deny(grant, denial, &[]);
        Some(reason)
    }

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
        let Some(credential) = self.admission.for_answering(&initiation).cloned() else {
            drops.unknown_key += 1;
            return false;
        };
        let is_connection_free = match route {
            Route::Udp(..) => true,
            Route::Tcp(key) => {
                self.routes.get(key).is_some_and(|connection| connection.link.is_none())
            }
        };
        if !self.admission.allows(None, address) || !is_connection_free {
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
        // Only a holder of the key can sign a fresh cookie, so a recording gets no further.
        let (cookie, is_proven) = self.acceptor.judge_cookie(cx.now, initiation.cookie(), address);
        let sighting =
            (fingerprint, if is_proven { *initiation.cookie() } else { Cookie::default() });
        let demand_cookie = |links: &mut Self, cx: &mut Context| {
            cx.counters.link.cookies += 1;
            links.routes.send(route, initiation.demand_cookie(&credential, &cookie));
            true
        };
        match (is_proven, self.acceptor.has_seen(&sighting)) {
            (true, true) => {
                cx.counters.link_drops.replayed += 1;
                return false;
            }
            (false, is_seen)
                if is_seen || self.acceptor.is_loaded(cx.now, cx.config.handshake_rate) =>
            {
                return demand_cookie(self, cx);
            }
            _ => {}
        }
        let Some((id, token)) =
            self.vacancy(cx).filter(|_| self.acceptor.answers.len() < MAX_UNPROVEN)
        else {
            cx.counters.link_drops.overloaded += 1;
            return false;
        };

        self.acceptor.load.1 += 1;
        let Some(dialler) = initiation
            .read(&credential, &self.profile.identity)
            .filter(|dialler| self.admission.allows(Some(dialler.id), address))
        else {
            self.acceptor.remember(sighting);
            cx.counters.link_drops.forbidden += 1;
            return false;
        };
        let mut hello = self.hello.clone();
        let is_itself = dialler.id == cx.id && dialler.hello.incarnation == hello.incarnation;
        let mut refusal = if is_itself {
            None
        } else {
            self.mismatch(cx, dialler.id, &dialler.hello, credential.role)
        };
        if let Some(grant) = credential.grant.as_ref().filter(|_| !is_itself) {
            let rate = grant.bytes.as_ref().map_or(0, |quota| quota.per_second().get());
            hello.grant = Some((grant.cluster.clone(), rate));
            refusal =
                refusal.or_else(|| self.breach(cx, grant, dialler.id, &dialler.hello.cluster));
        }
        if let Some(original) =
            self.namesake(&dialler, credential.role, address).filter(|_| refusal.is_none())
        {
            if !is_proven {
                self.acceptor.remember(sighting);
                return demand_cookie(self, cx);
            }
            match self.challenge(cx.now, original, dialler.hello.incarnation) {
                Namesake::Unheard => return false,
                Namesake::Gone => {}
                Namesake::Alive(at) => {
                    cx.counters.link_drops.cloned += 1;
                    let copy = locate(dialler.hello.address, address);
                    (hello.namesake, refusal) = (Some(at), Some(cloned(dialler.id, at, copy)));
                }
            }
        }
        self.acceptor.remember(sighting);
        let is_admitted = !is_itself && refusal.is_none();
        if let Some(reason) = refusal {
            cx.emit(Event::Refused { address, reason });
        }
        let Some((session, response)) =
            initiation.respond(dialler, &credential, &hello, if is_admitted { token } else { 0 })
        else {
            return false;
        };
        self.routes.send(route, response.clone());
        if is_admitted {
            let channel = self.channel(cx, &session, &credential, FIRST_RTT);
            let path = Path::new(route, &session);
            let link =
                Link::new(cx.now, session, (&self.hello, &credential), address, channel, path);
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

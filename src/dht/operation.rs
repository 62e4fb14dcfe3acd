//! One request under way: a search in each family, then any writes.

use std::net::SocketAddr;
use std::time::Duration;

use rand::RngExt;

use super::address::{Family, from_compact, may_follow};
use super::identity::{CHALLENGE_LEN, proven_id};
use super::krpc::{CLOSEST, Kind, Message};
use super::query::{MAX_TOKEN_LEN, Query};
use super::rpc::{Pending, Purpose, Rpc, Turn};
use super::table::LongId;
use super::walk::{Candidate, Step, Walk};
use super::{Contact, Id, Item, Outcome, Pong, Refused, Request, Samples, Ticket};
use crate::time::Tick;

/// How long a search, or the writes after it, may take.
const TIME_LIMIT: Duration = Duration::from_secs(30);
const FULL_OUTBOX_WAIT: Duration = Duration::from_millis(1);
/// How many contacts a search starts from, so that it outlives a few dead ones.
const STARTING_CONTACTS: usize = 3 * CLOSEST;
const MAX_REFERRALS: usize = 20;
const MAX_PEERS: usize = 8192;

impl Refused {
    /// Whether the node holds a version that the write may not replace.
    pub fn is_conflict(&self) -> bool {
        matches!(self.code, 301 | 302)
    }
}

pub(super) struct Operation {
    /// When [`Operation::advance`] next has something to do.
    pub wake: Tick,
    request: Request,
    purpose: Purpose,
    walks: [Walk; 2],
    /// Whether nodes of one family are asked for those of the other.
    both_families: bool,
    challenge: [u8; CHALLENGE_LEN],
    gives_up: Tick,
    outcome: Outcome,
}

impl Operation {
    pub fn new(ticket: Ticket, request: Request, rpc: &mut Rpc, now: Tick) -> Self {
        let (target, only) = match &request {
            Request::Ping(node) | Request::Sample(node) => (Id(rpc.rng.random()), Some(*node)),
            Request::FindNode(id)
            | Request::GetPeers(id)
            | Request::Announce(id, _)
            | Request::Get(id, _) => (*id, None),
            Request::Put(item, _) => (item.target(), None),
        };
        let mut operation = Self {
            wake: now,
            request,
            purpose: Purpose::Search(ticket),
            walks: Family::BOTH.map(|_| Walk::new(target, only.is_none())),
            both_families: false,
            challenge: rpc.rng.random(),
            gives_up: now + TIME_LIMIT,
            outcome: Outcome::default(),
        };
        if let Some(node) = only.filter(|node| rpc.reaches(*node)) {
            operation.walks[Family::of(node)].add(node, None);
        }
        operation
    }

    /// A search that only serves to fill the tables, with a target for each.
    pub fn explore(ticket: Ticket, targets: [Id; 2], rpc: &mut Rpc, now: Tick) -> Self {
        Self {
            walks: targets.map(|target| Walk::new(target, true)),
            both_families: rpc.shared.bound.iter().all(Option::is_some),
            ..Self::new(ticket, Request::FindNode(targets[0]), rpc, now)
        }
    }

    fn is_search(&self) -> bool {
        matches!(self.purpose, Purpose::Search(_))
            && !matches!(self.request, Request::Ping(_) | Request::Sample(_))
    }

    /// Starts a search from the closest contacts. Where there are too few, it also tries those that
    /// have gone bad, those of the last run, and the `bootstrap` nodes.
    pub fn seed(&mut self, rpc: &Rpc, bootstrap: &[SocketAddr]) {
        if !self.is_search() {
            return;
        }
        for family in Family::BOTH {
            let (walk, table) = (&mut self.walks[family], &rpc.tables[family]);
            let usable =
                |address: SocketAddr| Family::of(address) == family && rpc.reaches(address);
            let healthy = table.good().filter(|entry| !entry.breaker.is_open());
            let mut contacts: Vec<_> = healthy.map(|entry| entry.contact).collect();
            if contacts.len() < CLOSEST {
                bootstrap
                    .iter()
                    .filter(|node| usable(**node))
                    .for_each(|node| walk.add(*node, None));
            }
            if contacts.is_empty() {
                contacts.extend(table.live().map(|entry| entry.contact));
                contacts.extend(rpc.shared.remembered.iter().filter(|each| usable(each.address)));
            }
            contacts.sort_unstable_by_key(|contact| contact.id.distance(&walk.target));
            for contact in contacts.into_iter().take(STARTING_CONTACTS) {
                walk.add(contact.address, Some(contact.id));
            }
        }
    }

    /// Sends what is due, and returns the outcome once there is nothing left to wait for.
    pub fn advance(&mut self, rpc: &mut Rpc, turn: &mut Turn<'_>) -> Option<Outcome> {
        // An immutable item is its own proof, and no node can have a better one.
        let found = self.outcome.item.as_ref().is_some_and(|item| item.signed().is_none());
        if turn.now < self.gives_up && !found {
            let waits = Family::BOTH.map(|family| self.advance_walk(family, rpc, turn));
            if let Some(wait) = waits.into_iter().flatten().min() {
                self.wake = wait.min(self.gives_up);
                return None;
            }
        }
        let answered = self.walks.iter().flat_map(|walk| walk.answers().take(CLOSEST));
        let contacts =
            answered.filter_map(|each| Some(Contact { id: each.to.id?, address: each.to.address }));
        let Purpose::Search(ticket) = self.purpose else {
            self.outcome.stored_on = contacts.collect();
            return Some(std::mem::take(&mut self.outcome));
        };
        self.outcome.closest = contacts.collect();
        if !matches!(self.request, Request::Announce(..) | Request::Put(..)) {
            return Some(std::mem::take(&mut self.outcome));
        }
        self.walks = self.walks.each_ref().map(Walk::for_writing);
        (self.purpose, self.gives_up) = (Purpose::Write(ticket), turn.now + TIME_LIMIT);
        self.outcome.refused = None;
        self.advance(rpc, turn)
    }

    fn advance_walk(&mut self, family: Family, rpc: &mut Rpc, turn: &mut Turn<'_>) -> Option<Tick> {
        // A family that is silent while the other answers is likely not routed on this host.
        let answered = self.walks.each_ref().map(|walk| walk.answers().next().is_some());
        let persistent = !self.is_search() || answered[family] || answered == [false; 2];
        loop {
            let candidate = match self.walks[family].next(turn.now, rpc, persistent) {
                Step::Ask(candidate) => candidate,
                Step::Wait(until) => return Some(until),
                Step::Done => return None,
            };
            let to = candidate.to;
            let own_port = rpc.shared.bound[family].map_or(0, |address| address.port());
            if !rpc.send(turn, to, self.purpose, self.query(family, candidate, own_port)) {
                return Some(turn.now + FULL_OUTBOX_WAIT);
            }
            self.walks[family].asked(to.address);
        }
    }

    fn query<'a>(&'a self, family: Family, candidate: &'a Candidate, own_port: u16) -> Query<'a> {
        let (target, token) =
            (self.walks[family].target, candidate.token.as_deref().unwrap_or_default());
        match (&self.request, self.purpose) {
            (Request::Announce(_, port), Purpose::Write(_)) => Query::Announce {
                info_hash: target,
                port: port.unwrap_or(own_port),
                implied_port: port.is_none(),
                token,
            },
            (Request::Put(item, cas), Purpose::Write(_)) => {
                // BEP 44: a node that returned no item should not be sent `cas`.
                Query::Put { item, cas: cas.filter(|_| candidate.has_item), token }
            }
            (Request::Ping(_), _) => Query::Ping { challenge: Some(&self.challenge) },
            (Request::Sample(_), _) => Query::Sample { target },
            (Request::FindNode(_), _) => {
                Query::FindNode { target, both_families: self.both_families }
            }
            (Request::GetPeers(_) | Request::Announce(..), _) => {
                Query::GetPeers { info_hash: target }
            }
            (Request::Get(..) | Request::Put(..), _) => Query::Get { target },
        }
    }

    pub fn handle_overdue(&mut self, now: Tick, query: &Pending) {
        if query.purpose == self.purpose {
            self.walks[Family::of(query.to.address)].overdue(query.to.address, query.stage, now);
            self.wake = now;
        }
    }

    pub fn handle_answer(
        &mut self,
        now: Tick,
        query: &Pending,
        answer: &Message<'_>,
        rpc: &mut Rpc,
    ) {
        if query.purpose != self.purpose {
            return;
        }
        self.wake = now;
        let (address, body, is_search) = (query.to.address, &answer.body, self.is_search());
        let walk = &mut self.walks[Family::of(address)];
        let is_own = |id: &Id| rpc.tables.iter().any(|table| table.own_id() == *id);
        let id = body.id().filter(|id| answer.kind == Kind::Reply && !(is_search && is_own(id)));
        let Some(id) = id else {
            walk.refused(address);
            return self.note_error(answer);
        };
        let contact = Contact { id, address };
        let counts = !is_search || !rpc.shared.config.dht_enforce_ids || contact.conforms();
        let Some(candidate) = walk.answered(address, id, counts) else { return };
        candidate.token = body.token.filter(|token| token.len() <= MAX_TOKEN_LEN).map(Box::from);
        candidate.has_item = body.value.is_some();

        for family in Family::BOTH {
            if is_search && (self.both_families || family == Family::of(address)) {
                let referrals = body.contacts(family).take(MAX_REFERRALS);
                for referral in
                    referrals.filter(|each| may_follow(each.address, address) && !is_own(&each.id))
                {
                    self.walks[family].add(referral.address, Some(referral.id));
                }
            }
        }
        match &self.request {
            Request::Ping(_) => self.note_pong(contact, now - query.sent, answer, rpc),
            Request::Sample(_) => self.note_samples(answer),
            Request::GetPeers(_) | Request::Announce(..) => {
                let room = MAX_PEERS - self.outcome.peers.len();
                self.outcome
                    .peers
                    .extend(body.peers().filter(|peer| may_follow(*peer, address)).take(room));
            }
            Request::Get(target, salt) => {
                let held = self.outcome.item.as_ref().map(Item::seq);
                if body.value.is_some() && held.is_none_or(|seq| body.seq > seq) {
                    let item =
                        Item::from_body(body, salt).ok().filter(|item| item.target() == *target);
                    self.outcome.item = item.or(self.outcome.item.take());
                }
            }
            Request::FindNode(_) | Request::Put(..) => {}
        }
    }

    fn note_error(&mut self, answer: &Message<'_>) {
        if let Some((code, text)) = answer.error()
            && !self.outcome.refused.as_ref().is_some_and(Refused::is_conflict)
        {
            let text = String::from_utf8_lossy(text).into_owned();
            self.outcome.refused = Some(Refused { code, text });
        }
    }

    fn note_pong(
        &mut self,
        contact: Contact,
        round_trip: Duration,
        answer: &Message<'_>,
        rpc: &mut Rpc,
    ) {
        let family = Family::of(contact.address);
        let seen_as = answer.seen_as.and_then(from_compact);
        let is_us = |seen: SocketAddr| rpc.external[family].is_none_or(|own| own == seen.ip());
        let asker = answer.seen_as.filter(|_| seen_as.is_some_and(is_us));
        let id2 = asker.and_then(|asker| proven_id(&answer.body, &self.challenge, asker));
        if id2.is_some() {
            rpc.tables[family].note_long_id(contact, LongId::Proven);
        }
        let client = answer.version.map(<[u8]>::to_vec);
        self.outcome.pong = Some(Pong { contact, round_trip, client, seen_as, id2 });
    }

    fn note_samples(&mut self, Message { body, .. }: &Message<'_>) {
        let count =
            |number: Option<i64>| number.and_then(|each| u64::try_from(each).ok()).unwrap_or(0);
        self.outcome.samples = body.samples.map(|samples| Samples {
            info_hashes: samples.as_chunks().0.iter().copied().map(Id).collect(),
            stored: count(body.stored),
            interval: Duration::from_secs(count(body.interval).min(21_600)),
        });
    }
}

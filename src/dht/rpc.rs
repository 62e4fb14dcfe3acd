//! Queries in flight: their time-outs and retries, and what their answers teach the table.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use ahash::{AHashMap, AHashSet};
use rand::RngExt;
use rand_chacha::ChaCha8Rng;

use super::address::{Family, from_compact, is_unicast};
use super::krpc::{Kind, MAX_DATAGRAM, Message};
use super::limit::Pace;
use super::query::{Query, Sender};
use super::shared::Sighting;
use super::table::{LongId, Table};
use super::votes::Votes;
use super::{Contact, Id, Shared, Stats, Ticket};
use crate::health::{Breaker, Latency, retry};
use crate::io::{Outbox, SocketId};
use crate::time::Tick;

/// Pings to nodes that have only sent a query. Its source may be forged, so they are few.
const CHECKS_PER_SECOND: u64 = 50;
/// Queries in flight, and missed ones whose late answer would still count.
const MAX_PENDING: usize = 16_384;
const REMEMBERED_RETRIES: usize = 32;

/// Whom a query's fate concerns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    /// Only the table.
    Check,
    Search(Ticket),
    Write(Ticket),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Fresh,
    Slow,
    Missed,
}

/// A node to ask, and how often it has been asked already.
#[derive(Clone, Copy, Debug)]
pub(super) struct Addressee {
    pub address: SocketAddr,
    pub id: Option<Id>,
    pub attempts: u32,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Pending {
    pub to: Addressee,
    pub purpose: Purpose,
    pub stage: Stage,
    pub sent: Tick,
    basic: bool,
    /// When it moves to its next stage.
    due: Tick,
    misses_at: Tick,
}

/// Where a turn's queries go, and what counts them.
pub(super) struct Turn<'a> {
    pub now: Tick,
    pub outbox: &'a mut Outbox,
    pub stats: &'a mut Stats,
}

pub(super) struct Rpc {
    pub shared: Arc<Shared>,
    pub tables: [Table; 2],
    pub external: [Option<IpAddr>; 2],
    /// Whether an id has changed since the owner last looked.
    pub moved: bool,
    pub rng: ChaCha8Rng,
    sockets: [SocketId; 2],
    pending: AHashMap<u32, Pending>,
    timers: BinaryHeap<Reverse<(Tick, u32)>>,
    in_flight: usize,
    retries_in_flight: usize,
    recent_retries: VecDeque<(SocketAddr, Tick)>,
    /// Most nodes in a lookup are strangers, and are judged by the round trips to all the others.
    everyone: Latency,
    checking: AHashSet<SocketAddr>,
    to_check: Vec<Contact>,
    checks: Pace,
    votes: [Votes; 2],
}

impl Rpc {
    pub fn new(shared: Arc<Shared>, sockets: [SocketId; 2], now: Tick, rng: ChaCha8Rng) -> Self {
        let snapshots = shared.snapshots();
        Self {
            tables: snapshots.each_ref().map(|each| Table::new(each.own_id, &shared.config, now)),
            external: snapshots.map(|each| each.external),
            moved: false,
            pending: AHashMap::new(),
            timers: BinaryHeap::new(),
            in_flight: 0,
            retries_in_flight: 0,
            recent_retries: VecDeque::new(),
            everyone: Latency::default(),
            checking: AHashSet::new(),
            to_check: Vec::new(),
            checks: Pace::per_second(CHECKS_PER_SECOND),
            votes: Default::default(),
            shared,
            sockets,
            rng,
        }
    }

    pub fn reaches(&self, address: SocketAddr) -> bool {
        self.shared.bound[Family::of(address)].is_some() && is_unicast(address)
    }

    /// Sends a query, and says whether there was room for it.
    pub fn send(
        &mut self,
        turn: &mut Turn<'_>,
        to: Addressee,
        purpose: Purpose,
        query: Query<'_>,
    ) -> bool {
        let room = turn.outbox.reserve(MAX_DATAGRAM).filter(|_| self.pending.len() < MAX_PENDING);
        let Some(buffer) = room else { return false };
        let (now, family) = (turn.now, Family::of(to.address));
        let transaction = loop {
            let candidate = self.rng.random();
            if !self.pending.contains_key(&candidate) {
                break candidate;
            }
        };
        let sender = Sender {
            id: self.tables[family].own_id(),
            long_id: self.shared.long_id(),
            read_only: self.shared.config.dht_read_only,
        };
        let len = query.write(sender, u32::to_be_bytes(transaction), buffer);
        turn.outbox.commit(self.sockets[family], to.address, len);

        let (slow, timeout) = self.timeouts(to);
        let (due, misses_at, basic) = (now + slow, now + timeout, query.is_basic());
        let pending =
            Pending { to, purpose, stage: Stage::Fresh, sent: now, basic, due, misses_at };
        self.pending.insert(transaction, pending);
        self.timers.push(Reverse((due, transaction)));
        self.in_flight += 1;
        turn.stats.traffic.queries_sent += 1;
        if to.attempts > 0 {
            self.retries_in_flight += 1;
            self.recent_retries.truncate(REMEMBERED_RETRIES - 1);
            self.recent_retries.push_front((to.address, now));
            turn.stats.traffic.retries += 1;
        }
        true
    }

    /// When a query counts as slow, and when as missed.
    fn timeouts(&self, to: Addressee) -> (Duration, Duration) {
        if let Some(fixed) = self.shared.config.dht_timeout {
            return (fixed, fixed);
        }
        let entry = self.tables[Family::of(to.address)].get(to.address);
        let own = entry.map(|entry| &entry.latency).filter(|latency| latency.is_measured());
        let latency = own.unwrap_or(&self.everyone);
        let misses = entry.map_or(0, |entry| entry.breaker.misses());
        (latency.slow_after(), latency.timeout(misses.max(to.attempts)))
    }

    /// When a query missed at `missed` may be sent again, if at all.
    pub fn retry_time(&self, to: Addressee, missed: Tick) -> Option<Tick> {
        let entry = self.tables[Family::of(to.address)].get(to.address);
        let breaker = entry.map_or_else(Breaker::default, |entry| entry.breaker);
        let last = self.recent_retries.iter().find(|(address, _)| *address == to.address);
        retry::earliest(&breaker, missed, to.attempts - 1, last.map(|(_, when)| *when))
    }

    pub fn has_retry_budget(&self) -> bool {
        self.retries_in_flight < retry::budget(self.in_flight)
    }

    /// Has `contact` pinged in the next turn, unless it is being pinged already.
    pub fn check(&mut self, contact: Contact) {
        if self.reaches(contact.address) && self.checking.insert(contact.address) {
            self.to_check.push(contact);
        }
    }

    pub fn has_checks_to_send(&self) -> bool {
        !self.to_check.is_empty()
    }

    pub fn send_checks(&mut self, turn: &mut Turn<'_>) {
        while let Some(Contact { id, address }) = self.to_check.pop() {
            let to = Addressee { address, id: Some(id), attempts: 0 };
            if !self.send(turn, to, Purpose::Check, Query::Ping { challenge: None }) {
                self.checking.remove(&address);
                turn.stats.drops.queue_full += 1;
            }
        }
    }

    pub fn handle_sighting(&mut self, now: Tick, Sighting { contact, offers_long_id }: Sighting) {
        let table = &mut self.tables[Family::of(contact.address)];
        if offers_long_id {
            table.note_long_id(contact, LongId::Offered);
        }
        if table.queried(contact, now) && self.checks.allows(now) {
            self.check(contact);
        }
    }

    /// Takes a reply or an error, and returns the query that it answers.
    pub fn handle_answer(
        &mut self,
        now: Tick,
        from: SocketAddr,
        answer: &Message<'_>,
        stats: &mut Stats,
    ) -> Option<Pending> {
        let transaction = answer.transaction.try_into().map(u32::from_be_bytes).ok();
        let is_ours = |key: &u32| self.pending.get(key).is_some_and(|each| each.to.address == from);
        let Some(pending) = transaction.filter(is_ours).and_then(|key| self.pending.remove(&key))
        else {
            stats.drops.unsolicited += 1;
            return None;
        };
        self.leave_stages(&pending, Stage::Missed);
        stats.traffic.answers += 1;
        let Some(id) = answer.body.id().filter(|_| answer.kind == Kind::Reply) else {
            return Some(pending);
        };

        let (contact, round_trip) = (Contact { id, address: from }, now - pending.sent);
        self.everyone.observe(round_trip);
        let confirmed = pending.to.id == Some(id);
        let table = &mut self.tables[Family::of(from)];
        let kept = table.answered(contact, confirmed, round_trip, now);
        if answer.body.long_id.is_some() {
            table.note_long_id(contact, LongId::Offered);
        }
        if !kept || (!confirmed && pending.to.id.is_some()) {
            stats.drops.changed_id += 1;
        } else if !confirmed && table.wants(&contact) {
            // A node known only by its address must give the same id a second time.
            self.check(contact);
        }
        if let Some(seen_as) = answer.seen_as.and_then(from_compact).filter(|at| is_unicast(*at)) {
            self.count_vote(now, from, seen_as.ip());
        }
        Some(pending)
    }

    fn count_vote(&mut self, now: Tick, voter: SocketAddr, claimed: IpAddr) {
        let family = Family::of(voter);
        let agreed = self.votes[family].cast(voter.ip(), claimed);
        if agreed.is_some() && agreed != self.external[family] {
            self.external[family] = agreed;
            self.tables[family].move_to(self.shared.identity.id(agreed), now);
            self.moved = true;
        }
    }

    /// Gives back what a query holds in the stages from its present one up to `next`.
    fn leave_stages(&mut self, pending: &Pending, next: Stage) {
        if pending.stage == Stage::Fresh && pending.to.attempts > 0 {
            self.retries_in_flight -= 1;
        }
        if pending.stage != Stage::Missed && next == Stage::Missed {
            self.in_flight -= 1;
            if pending.purpose == Purpose::Check {
                self.checking.remove(&pending.to.address);
            }
        }
    }

    /// The next query that has just become slow or missed.
    pub fn poll_overdue(&mut self, now: Tick, stats: &mut Stats) -> Option<Pending> {
        while self.next_timer() <= now {
            let Reverse((_, transaction)) = self.timers.pop()?;
            let mut pending = self.pending.remove(&transaction)?;
            let (stage, due) = match pending.stage {
                Stage::Fresh if now < pending.misses_at => (Stage::Slow, pending.misses_at),
                Stage::Fresh | Stage::Slow => (Stage::Missed, pending.sent + Latency::LATE_LIMIT),
                Stage::Missed => continue,
            };
            self.leave_stages(&pending, stage);
            (pending.stage, pending.due) = (stage, due);
            self.pending.insert(transaction, pending);
            self.timers.push(Reverse((due, transaction)));
            if stage == Stage::Missed {
                let address = pending.to.address;
                self.tables[Family::of(address)].missed(address, pending.basic, now);
                stats.traffic.misses += 1;
            }
            return Some(pending);
        }
        None
    }

    /// The first timer whose query is still unanswered.
    pub fn next_timer(&mut self) -> Tick {
        while let Some(&Reverse((due, transaction))) = self.timers.peek() {
            if self.pending.get(&transaction).is_some_and(|pending| pending.due == due) {
                return due;
            }
            self.timers.pop();
        }
        Tick::NEVER
    }

    /// Hands the shards a new copy of each table that has changed.
    pub fn publish(&mut self) {
        for family in Family::BOTH {
            if std::mem::take(&mut self.tables[family].changed) {
                let mut snapshot = self.tables[family].snapshot(family);
                snapshot.external = self.external[family];
                self.shared.publish(family, snapshot);
            }
        }
    }
}

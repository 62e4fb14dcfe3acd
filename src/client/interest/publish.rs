//! The publisher's side of a dispatcher: it names a pool for each group, and marks doubtful requests.

use super::ids::{GroupId, Pool, Wheel, digest};
use super::roll_call::Requester;
use super::routing::{MAX_PICKS, Routing};
use super::{Dispatcher, directory::Choice};
use crate::client::GAP_SUBJECT;
use crate::gossip::{Message, PublishError};
use crate::time::Tick;

/// What one call of [`Dispatcher::poll_publish`] hands on, so that a turn stays short.
const TURN_BYTES: usize = 256 << 10;

/// A message that a service is about to publish.
pub struct Publication<'a> {
    /// The service.
    pub service: u8,
    /// The message.
    pub message: &'a Message<'a>,
    /// Whether it is dropped if its key has been seen before.
    pub is_keyed: bool,
    /// The service's name for whoever wants to be told if nobody hears it. There is none if the
    /// service's own plain subscribers on this shard do.
    pub requester: Option<u64>,
    /// Whether another service of this shard has subscribers.
    pub has_neighbours: bool,
}

/// What is to be noted once a [`Publication`] is on its way. Until then nothing has changed.
pub struct Plan {
    /// Whether the record must come back to this shard, for a member in another service.
    pub returns: bool,
    service: u8,
    requester: Option<u64>,
    question: Option<u64>,
    is_alone: bool,
    unnamed: usize,
}

/// What became of a [`Publication`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Published {
    /// It is on its way to everyone but the service's own subscribers on this shard. The service hands
    /// it to the plain ones itself, and to the members that [`Dispatcher::poll_own_job`] names.
    Fresh,
    /// The same, and it is certain that nobody outside the service hears it.
    Unheard,
    /// Its key was seen before, so it goes nowhere.
    Repeat,
}

pub(super) struct Scratch {
    wheel: Wheel,
    field: Vec<u8>,
    picks: Vec<Choice>,
    own_jobs: Vec<GroupId>,
}

impl Scratch {
    pub fn new(seed: u64) -> Self {
        Self { wheel: Wheel(seed), field: Vec::new(), picks: Vec::new(), own_jobs: Vec::new() }
    }
}

impl Dispatcher {
    /// Whether a message that is published now needs a [`Dispatcher::plan`], if it has no requester.
    #[inline]
    pub fn may_route(&mut self, now: Tick, subject: &[u8]) -> bool {
        self.departure.published_at = Some(now);
        self.refresh(now);
        self.directory.has_groups() && self.directory.resolve(&self.nodes, subject).has_groups()
    }

    /// Decides where a message goes. [`Dispatcher::routing`] then has the field for its record.
    #[inline(never)]
    pub fn plan(&mut self, publication: Publication<'_>) -> Plan {
        let Publication { service, message, is_keyed, requester, has_neighbours } = publication;
        let (id, own_pool) = (self.own.id, self.own.id.pool(service));
        let route = self.directory.resolve(&self.nodes, message.subject);
        let Scratch { wheel, field, picks, .. } = &mut self.routed;
        // Repeats must meet at one node for its table of keys to drop them, so the key chooses.
        let point = if is_keyed { Wheel(digest(message.key)) } else { *wheel };
        picks.clear();
        picks.extend(route.pick(point));
        let unnamed = picks.len().saturating_sub(MAX_PICKS);
        picks.truncate(MAX_PICKS);

        let is_alone = requester.is_some()
            && (self.own.shards == 1 && self.is_ready && !has_neighbours)
            && self.nodes.alive().chain(self.nodes.peers()).next().is_none();
        let requester = requester.filter(|_| !is_alone && !route.has_listener && picks.is_empty());
        let question = requester.and_then(|_| self.roll_call.number_for(message.subject));
        field.clear();
        if question.is_some() || !picks.is_empty() {
            Routing::write(id, question, false, field);
            picks.iter().for_each(|pick| Routing::write_pick(pick.group, pick.pool, field));
        }
        let returns = picks.iter().any(|pick| pick.pool.shard() == id && pick.pool != own_pool);
        Plan { returns, service, requester, question, is_alone, unnamed }
    }

    /// The routing field of the last plan, which may be empty.
    #[inline]
    pub fn routing(&self) -> &[u8] {
        &self.routed.field
    }

    /// Notes that the message of the last plan has been published.
    #[inline(never)]
    pub fn commit(&mut self, now: Tick, plan: Plan, message: &Message<'_>) -> Published {
        let Plan { service, requester, question, is_alone, unnamed, .. } = plan;
        let Scratch { wheel, picks, own_jobs, .. } = &mut self.routed;
        wheel.step();
        for pick in &*picks {
            if pick.pool == self.own.id.pool(service) {
                own_jobs.push(pick.group);
            } else if pick.pool.shard() != self.own.id {
                let to = (pick.node, pick.pool.shard());
                self.sent.add(to, pick.group, 1, || self.directory.label(pick));
            }
        }
        self.drops.too_many_groups += unnamed as u64;
        if let Some((token, number)) = requester.zip(question) {
            let by = Requester { service, token };
            self.roll_call.file(now, number, message.subject, by, message.reply);
            self.timers.turn = Tick::ZERO;
        }
        self.drops.request_in_doubt += u64::from(requester.is_some() && question.is_none());
        if is_alone { Published::Unheard } else { Published::Fresh }
    }

    /// A group for which the service that has just published is to give that message to a member.
    /// It must say how that went, with [`Dispatcher::settle`].
    #[inline]
    pub fn poll_own_job(&mut self) -> Option<GroupId> {
        self.routed.own_jobs.pop()
    }

    /// Counts a request that its service has answered itself, after [`Published::Unheard`].
    pub fn note_unheard(&mut self) {
        self.work.unheard_requests += 1;
    }

    /// Has `send` publish the jobs that are handed on and the notices of lost ones, to the cluster and
    /// to every shard, this one too. Returns whether more could go at once.
    #[inline]
    pub fn poll_publish(
        &mut self,
        now: Tick,
        mut send: impl FnMut(&Message<'_>, &[u8]) -> Result<(), PublishError>,
    ) -> bool {
        if self.outbox.is_empty() {
            return false;
        }
        while let Some(notice) = self.outbox.notice() {
            if send(&Message::new(GAP_SUBJECT, &notice), &[]) == Err(PublishError::Busy) {
                return false;
            }
            self.outbox.pop_notice();
        }
        let mut bytes = 0;
        while let Some(job) = self.outbox.job().filter(|_| bytes < TURN_BYTES) {
            let (message, Scratch { wheel, field, .. }) = (job.message(), &mut self.routed);
            let route = self.directory.resolve(&self.nodes, message.subject);
            let tried = &job.tried[..job.tried.len().min(MAX_PICKS)];
            let pick =
                route.pick_again(*wheel, job.group, tried).filter(|_| tried.len() < MAX_PICKS);
            Routing::write(self.own.id, None, true, field);
            let pools = [pick.map_or(Pool::NONE, |pick| pick.pool)].into_iter();
            let pools = pools.chain(tried.iter().copied());
            pools.for_each(|pool| Routing::write_pick(job.group, pool, field));
            // With nobody known it still goes out, for a member of which word is on its way.
            let is_worth_it = pick.is_some() || self.nodes.peers().next().is_some();
            let is_sent = match is_worth_it.then(|| send(&message, field)) {
                Some(Err(PublishError::Busy)) => return false,
                outcome => outcome == Some(Ok(())),
            };
            wheel.step();
            bytes += job.size();
            self.departure.published_at = Some(now);
            match pick.filter(|_| is_sent) {
                Some(pick) if pick.pool.shard() == self.own.id => self.work.handed_on_jobs += 1,
                Some(pick) => {
                    self.work.handed_on_jobs += 1;
                    let to = (pick.node, pick.pool.shard());
                    self.sent.add(to, pick.group, 1, || self.directory.label(&pick));
                }
                None => self.drops.no_member += 1,
            }
            self.outbox.pop_job();
        }
        !self.outbox.is_empty()
    }
}

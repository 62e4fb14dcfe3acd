//! The member's side of a dispatcher: it takes the jobs that name this shard, and claims those that
//! name nobody.

use super::accounts::Loss;
use super::job::{Job, Offer};
use super::routing::{Routing, is_hidden};
use super::{Dispatcher, Subscribers};
use crate::gossip::message::Selection;
use crate::gossip::{Position, Run};
use crate::time::Tick;

impl Dispatcher {
    /// Whether it must see runs that have no routing field.
    #[inline]
    pub fn has_members(&self) -> bool {
        self.directory.has_own_groups()
    }

    /// Takes a run before the plain subscribers do. The services in `skipped` have published it, and
    /// have had their jobs. Returns whether it has records that plain subscribers must not see.
    pub fn handle_run(
        &mut self,
        now: Tick,
        run: Run<'_>,
        skipped: u8,
        subscribers: &mut impl Subscribers,
    ) -> bool {
        let may_claim = self.has_members() && !self.departure.has_said_farewell;
        let (mut messages, origin, mut has_hidden) = (run.messages(), run.origin, false);
        while let Some(message) = messages.next() {
            let position = run.position.map(|at| Position { number: messages.number(), ..at });
            let offer = |group| Offer { group, origin, position, message: &message };
            let routing = Routing::read(messages.routing());
            has_hidden |= is_hidden(messages.routing());
            if let Some(routing) = &routing {
                for (group, pool) in routing.picks() {
                    let (service, bit) = (pool.service(), 1u8.checked_shl(pool.service().into()));
                    if pool.shard() == self.own.id && bit.is_some_and(|bit| skipped & bit == 0) {
                        self.take_job(now, routing, service, &offer(group), subscribers);
                    }
                }
                if routing.question.is_some() {
                    self.note_request(now, routing, message.subject, skipped, subscribers);
                }
            }
            // A node's own shards know of each other's members in time, and need no claims.
            if may_claim && position.is_some() && routing.is_none_or(|it| !it.is_repeat()) {
                let mut last = None;
                self.directory.resolve(&self.nodes, message.subject);
                for choice in &self.directory.route().own {
                    let (group, service) = (choice.group, choice.pool.service());
                    if last != Some(group)
                        && routing.is_none_or(|it| it.is_open_to(group))
                        && subscribers
                            .listener(message.subject, 1 << service, Some(group))
                            .is_some()
                        && let Some(label) = self.directory.label(choice)
                    {
                        let tried = routing.iter().flat_map(Routing::tried);
                        self.claims.hold(Job::new(&offer(group), service, tried), label);
                        (last, self.timers.turn) = (Some(group), Tick::ZERO);
                    }
                }
            }
        }
        has_hidden
    }

    #[inline]
    fn take_job(
        &mut self,
        now: Tick,
        routing: &Routing<'_>,
        service: u8,
        offer: &Offer<'_>,
        subscribers: &mut impl Subscribers,
    ) {
        if routing.sender != self.own.id {
            if !self.received.is_changed() {
                self.timers.turn = self.timers.turn.min(self.timers.receipts);
                self.departure.expect_jobs(now);
            }
            self.received.add(now, (offer.origin, routing.sender), offer.group);
        }
        if routing.is_repeat() {
            return;
        }
        if let Some(Position { stream, .. }) = offer.position
            && !self.claims.is_idle()
            && self.claims.must_wait(stream, offer.group)
        {
            self.claims.hold_named(stream, Job::new(offer, service, routing.tried()));
        } else if subscribers.deliver(service, offer) {
            self.work.jobs += 1;
        } else {
            self.hand_on(Job::new(offer, service, routing.tried()));
        }
    }

    #[cold]
    fn note_request(
        &mut self,
        now: Tick,
        routing: &Routing<'_>,
        subject: &[u8],
        skipped: u8,
        subscribers: &mut impl Subscribers,
    ) {
        let Some(number) = routing.question else { return };
        if routing.sender == self.own.id {
            if subscribers.listener(subject, !skipped, None).is_some() {
                self.roll_call.note_heard(number);
            }
        } else if self.listeners.hear(subject, subscribers) {
            self.answers.note_heard(now, routing.sender, number);
            self.timers.turn = Tick::ZERO;
        }
    }

    /// Ends a job of [`Dispatcher::poll_own_job`]. If no member took it, it goes to another pool.
    #[inline]
    pub fn settle(&mut self, service: u8, offer: &Offer<'_>, is_taken: bool) {
        if is_taken {
            self.work.jobs += 1;
        } else {
            self.hand_on(Job::new(offer, service, std::iter::empty()));
        }
    }

    #[cold]
    fn hand_on(&mut self, mut job: Job) {
        job.tried.push(self.own.id.pool(job.service));
        if self.outbox.has_room() {
            return self.outbox.push_job(job);
        }
        let route = self.directory.resolve(&self.nodes, job.message().subject);
        let pick = route.pick_again(Default::default(), job.group, &job.tried);
        match pick.and_then(|pick| self.directory.label(&pick)) {
            Some(label) => self.report_losses([Loss { origin: job.origin, label, jobs: 1 }]),
            None => self.drops.no_member += 1,
        }
    }

    /// Returns when it next has anything to do.
    pub(super) fn settle_claims(&mut self, now: Tick, subscribers: &mut impl Subscribers) -> Tick {
        let next = self.claims.poll(now, &mut self.announcer.writes);
        while let Some((job, grantor)) = self.claims.poll_won() {
            let Job { group, origin, position, service, .. } = job;
            if let Some(grantor) = grantor {
                self.received.add(now, (origin, grantor), group);
                self.work.claimed_jobs += 1;
            }
            let offer = Offer { group, origin, position, message: &job.message() };
            if subscribers.deliver(service, &offer) {
                self.work.jobs += 1;
            } else {
                self.hand_on(job);
            }
        }
        let losses = std::mem::take(&mut self.claims.losses);
        self.report_losses(losses);
        next
    }
}

/// What plain subscribers see of a run for which [`Dispatcher::handle_run`] has returned true.
pub fn without_hidden<'a>(run: Run<'a>, kept: &'a mut Vec<u8>) -> Option<Run<'a>> {
    kept.clear();
    let mut messages = run.messages();
    let mut selection = Selection::new(run.position.map_or(0, |first| first.number));
    while messages.next().is_some() {
        if !is_hidden(messages.routing()) {
            selection.keep(&messages, kept);
        }
    }
    (!kept.is_empty()).then_some(Run { records: kept, ..run })
}

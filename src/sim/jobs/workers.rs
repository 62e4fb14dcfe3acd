//! One life of a simulated node's dispatcher and subscribers, driven as a shard drives them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::JobAudit;
use crate::client::GAP_SUBJECT;
use crate::client::interest::{
    Dispatcher, Enrolment, GroupId, Offer, Publication, Published, Roster, Seat, Subscribers,
    is_hidden,
};
use crate::gossip::{Delivery, Lane, Message, Producer, Profile, Record, Run, State, subject};
use crate::time::Tick;

struct Subscription {
    pattern: &'static str,
    group: Option<(&'static str, Enrolment)>,
    /// How many jobs had been published when it was made.
    since: usize,
    /// Whether it ends with its first message.
    is_single: bool,
}

struct Service {
    host: usize,
    roster: Roster,
    subscriptions: Vec<Subscription>,
}

pub struct Workers {
    pub dispatcher: Dispatcher,
    service: Service,
    producer: Producer,
    /// What the dispatcher has published, and has yet to be delivered here too.
    echoes: Vec<Vec<u8>>,
    is_woken: Arc<AtomicBool>,
    due: Tick,
}

/// The one service, with the audit that it reports to.
struct Audited<'a>(&'a mut Service, &'a mut JobAudit);

impl Audited<'_> {
    fn find(&self, name: &[u8], is_it: impl Fn(Option<GroupId>) -> bool) -> Option<usize> {
        self.0.subscriptions.iter().position(|each| {
            is_it(each.group.map(|(_, enrolment)| self.0.roster.group(enrolment)))
                && subject::matches(each.pattern.as_bytes(), name)
        })
    }

    fn give(&mut self, message: &Message<'_>, group: Option<GroupId>) -> bool {
        let Some(index) = self.find(message.subject, |its| its == group) else { return false };
        let Subscription { group, since, is_single, .. } = self.0.subscriptions[index];
        self.1.take((self.0.host, since), group.map(|(name, _)| name), message);
        if is_single {
            self.0.subscriptions.remove(index);
            self.0.roster.leave(group.map(|(_, enrolment)| enrolment));
        }
        true
    }
}

impl Subscribers for Audited<'_> {
    fn deliver(&mut self, _: u8, offer: &Offer<'_>) -> bool {
        let is_taken = self.give(offer.message, Some(offer.group));
        if let Some(job) = self.1.job(offer.message).filter(|_| !is_taken) {
            job.refused_on.push(self.0.host);
        }
        is_taken
    }

    fn listener(&mut self, subject: &[u8], set: u8, group: Option<GroupId>) -> Option<Vec<u8>> {
        let index = self.find(subject, |its| set & 1 != 0 && (group.is_none() || its == group))?;
        Some(self.0.subscriptions[index].pattern.into())
    }

    fn tell_unheard(&mut self, _: u8, token: u64, _: &[u8]) {
        self.1.jobs[token as usize].is_unheard = true;
    }

    fn is_drained(&self) -> bool {
        self.0.subscriptions.is_empty()
    }
}

impl Workers {
    pub fn new(host: usize, state: &State, profile: &Profile, life: u64) -> Self {
        let is_woken = Arc::<AtomicBool>::default();
        let flag = is_woken.clone();
        let wake = Arc::new(move || flag.store(true, Ordering::Relaxed));
        Self {
            dispatcher: Dispatcher::new(state, profile, Seat { life, shard: 0, shards: 1 }, wake),
            service: Service { host, roster: Roster::new(1), subscriptions: Vec::new() },
            producer: Producer::default(),
            echoes: Vec::new(),
            is_woken,
            due: Tick::ZERO,
        }
    }

    /// It counts as confirmed at once, which is harder on the dispatcher than a `PONG` is.
    pub fn subscribe(
        &mut self,
        since: usize,
        pattern: &'static str,
        group: Option<&'static str>,
        is_single: bool,
    ) {
        let join = |name: &str| self.service.roster.join(pattern.as_bytes(), name.as_bytes());
        let group = group.zip(group.and_then(join));
        self.service.subscriptions.push(Subscription { pattern, group, since, is_single });
    }

    /// Ends the newest subscription, and says whether there was one.
    pub fn unsubscribe(&mut self) -> bool {
        let Some(Subscription { group, .. }) = self.service.subscriptions.pop() else {
            return false;
        };
        self.service.roster.leave(group.map(|(_, enrolment)| enrolment));
        true
    }

    /// Publishes the next audited message, and says whether the lane took it. The two times are the
    /// world's and the node's.
    pub fn publish(
        &mut self,
        (lane, audit): (&mut Lane, &mut JobAudit),
        (at, now): (Tick, Tick),
        subject: &'static str,
        is_request: bool,
    ) -> bool {
        let Self { dispatcher, service, producer, .. } = self;
        dispatcher.sync(now, 0, &mut service.roster);
        let (number, payload) = (audit.jobs.len() as u64, audit.next_payload());
        let message =
            &Message::new(subject, &payload).with_reply(if is_request { "re" } else { "" });
        let mut service = Audited(service, audit);
        let is_heard = service.find(message.subject, |group| group.is_none()).is_some();
        let requester = (is_request && !is_heard).then_some(number);
        dispatcher.may_route(now, message.subject);
        let publication =
            Publication { service: 0, message, is_keyed: false, requester, has_neighbours: false };
        let plan = dispatcher.plan(publication);
        if lane
            .publish(now, producer, Record { routing: dispatcher.routing(), ..message.into() })
            .is_err()
        {
            return false;
        }
        let published = dispatcher.commit(now, plan, message);
        service.1.note_published(at, service.0.host, subject);
        let mut is_heard = service.give(message, None);
        while let Some(group) = dispatcher.poll_own_job() {
            let offer = Offer { group, origin: Default::default(), position: None, message };
            let is_taken = service.deliver(0, &offer);
            dispatcher.settle(0, &offer, is_taken);
            is_heard |= is_taken;
        }
        if published == Published::Unheard && !is_heard {
            service.tell_unheard(0, number, message.reply);
        }
        true
    }

    pub fn take(&mut self, audit: &mut JobAudit, now: Tick, delivery: Delivery<'_>) {
        let Delivery::Run(run) = delivery else { return audit.gaps += 1 };
        self.dispatcher.sync(now, 0, &mut self.service.roster);
        let mut service = Audited(&mut self.service, audit);
        self.dispatcher.handle_run(now, run, 0, &mut service);
        let mut messages = run.messages();
        while let Some(message) = messages.next() {
            if !is_hidden(messages.routing()) {
                service.give(&message, None);
            }
        }
    }

    /// Takes its part in a turn, before the lane sends.
    pub fn turn(&mut self, lane: &mut Lane, audit: &mut JobAudit, now: Tick) {
        self.is_woken.store(false, Ordering::Relaxed);
        for records in &std::mem::take(&mut self.echoes) {
            let (origin, hops, position, has_values) = Default::default();
            self.take(
                audit,
                now,
                Delivery::Run(Run { origin, hops, position, has_values, records }),
            );
        }
        let Self { dispatcher, service, producer, echoes, due, .. } = self;
        dispatcher.sync(now, 0, &mut service.roster);
        *due =
            dispatcher.turn(now, lane.is_ready(), |it| lane.owns(it), &mut Audited(service, audit));
        let has_more = dispatcher.poll_publish(now, |message, routing| {
            let record = Record { routing, ..message.into() };
            lane.publish(now, producer, record)?;
            if message.subject == GAP_SUBJECT.as_bytes() {
                audit.note_notice(message.payload);
            } else {
                record.write(true, echoes.push_mut(Vec::new()));
            }
            Ok(())
        });
        if has_more || !echoes.is_empty() || service.roster.is_changed() {
            *due = now;
        }
    }

    pub fn handle_lane_event(&mut self, event: &crate::gossip::Event) {
        self.dispatcher.handle_lane_event(event);
        self.due = Tick::ZERO;
    }

    /// When it next needs a turn.
    pub fn due(&self) -> Tick {
        if self.is_woken.load(Ordering::Relaxed) { Tick::ZERO } else { self.due }
    }
}

//! Joins a shard's dispatcher to its lanes, its services and the bus.

use super::service::Service;
use super::switch::{Audience, Switch};
use crate::client::interest::{Dispatcher, GroupId, Offer, Roster, Subscribers, without_hidden};
use crate::counters::Counters;
use crate::gossip::{Delivery, Message, Producer, PublishError, Record};
use crate::io::Streams;
use crate::shard::ShardReport;
use crate::time::Tick;

pub(super) struct Jobs {
    pub dispatcher: Dispatcher,
    /// For what the dispatcher itself publishes.
    producer: Producer,
    /// Room for what plain subscribers see of a run.
    visible: Vec<u8>,
    logged_losses: u64,
}

impl Jobs {
    pub fn new(dispatcher: Dispatcher) -> Self {
        Self { dispatcher, producer: Producer::default(), visible: Vec::new(), logged_losses: 0 }
    }

    pub fn report(&self, report: &mut ShardReport) {
        self.dispatcher.read_into(&mut report.counts);
        let (patterns, queues) = self.dispatcher.load();
        let help = "Patterns and queue groups that shards know of, summed over the shards.";
        report.add_gauge("interest_patterns", help, patterns as f64);
        queues.into_iter().for_each(|(name, depth, most)| report.add_queue(name, depth, most));
    }
}

/// A shard's services, as its dispatcher sees them.
struct Services<'a> {
    now: Tick,
    streams: &'a mut Streams,
    all: &'a mut [Box<dyn Service>],
    /// Whether any has been given something, and so needs a turn.
    is_touched: bool,
}

impl Subscribers for Services<'_> {
    #[inline]
    fn deliver(&mut self, service: u8, offer: &Offer<'_>) -> bool {
        self.is_touched = true;
        let service = self.all.get_mut(usize::from(service));
        service.is_some_and(|service| service.handle_job(self.now, self.streams, offer))
    }

    fn listener(&mut self, subject: &[u8], set: u8, group: Option<GroupId>) -> Option<Vec<u8>> {
        let mut asked = self.all.iter_mut().enumerate().filter(|(index, _)| set >> index & 1 != 0);
        asked.find_map(|(_, service)| service.listener(subject, group))
    }

    fn tell_unheard(&mut self, service: u8, token: u64, reply: &[u8]) {
        self.is_touched = true;
        self.all[usize::from(service)].handle_unheard(self.now, self.streams, token, reply);
    }

    fn is_drained(&self) -> bool {
        self.all.iter().all(|service| service.is_drained())
    }
}

impl Audience<'_> {
    /// Gives out the jobs in a delivery, and has `then` take what is for plain subscribers.
    #[inline]
    pub fn dispatch(&mut self, delivery: Delivery<'_>, then: impl FnOnce(&mut Self, Delivery<'_>)) {
        let Self { now, streams, services, jobs, skipped, has_routing, .. } = self;
        let (mut visible, mut delivery) = (Vec::new(), Some(delivery));
        if let Some(Delivery::Run(run)) = delivery
            && (*has_routing || jobs.dispatcher.has_members())
        {
            let mut services = Services { now: *now, streams, all: services, is_touched: false };
            if jobs.dispatcher.handle_run(*now, run, *skipped, &mut services) {
                visible = std::mem::take(&mut jobs.visible);
                delivery = without_hidden(run, &mut visible).map(Delivery::Run);
            }
        }
        delivery.into_iter().zip([then]).for_each(|(delivery, then)| then(self, delivery));
        if visible.capacity() > 0 {
            self.jobs.visible = visible;
        }
    }
}

impl Switch {
    /// Takes the changes to a service's groups.
    #[inline]
    pub fn sync_roster(&mut self, now: Tick, service: u8, roster: &mut Roster) {
        self.jobs.dispatcher.sync(now, service, roster);
        // Before any other shard can hear of a member, the bus must lead here.
        self.note_jobs_expected(self.jobs.dispatcher.is_subscribed(now));
    }

    /// Ends the dispatcher's turn, after those of the services. Returns when the next is due.
    #[inline]
    pub fn dispatch(
        &mut self,
        now: Tick,
        streams: &mut Streams,
        services: &mut [Box<dyn Service>],
    ) -> Tick {
        for (index, service) in (0..).zip(services.iter_mut()) {
            service.roster().into_iter().for_each(|roster| self.sync_roster(now, index, roster));
        }
        let Self { id, lanes, port, is_stalled, jobs, .. } = self;
        let Jobs { dispatcher, producer, logged_losses, .. } = jobs;
        let mut services = Services { now, streams, all: services, is_touched: false };
        let next = dispatcher.turn(now, lanes.are_ready(), |it| lanes.owns(it), &mut services);
        let has_more = dispatcher.poll_publish(now, |message: &Message<'_>, routing| {
            if !port.has_room() {
                *is_stalled = true;
                return Err(PublishError::Busy);
            }
            let record = Record { routing, ..message.into() };
            lanes.publish(now, producer, record)?;
            let batch = port.open(true);
            batch.push_message(*id, None, record, 0);
            batch.has_routing = true;
            Ok(())
        });
        let jobs =
            dispatcher.lost_jobs() - std::mem::replace(logged_losses, dispatcher.lost_jobs());
        if jobs > 0 {
            tracing::warn!(
                jobs,
                "jobs may not have reached a worker: $BRUIT.gap names their groups"
            );
        }
        if has_more || services.is_touched { now } else { next }
    }
}

//! Takes each message to where it must go: lanes, this shard's services, and the bus.

use super::bus::{MAX_LENT, Port};
use super::jobs::Jobs;
use super::keys::KeyFilter;
use super::lanes::Lanes;
use super::report::{ShardCounters, ShardDrops, ShardReport};
use super::retained::Retained;
use super::service::Service;
use crate::client::interest::{Publication, Published};
use crate::counters::Counters;
use crate::dedup::Key;
use crate::gossip::{Delivery, Message, NodeId, Producer, PublishError, Record};
use crate::io::Streams;
use crate::time::Tick;

/// A set of a shard's services, a bit for each. On the bus it marks those that have had a delivery.
type ServiceSet = u8;

/// The fetched values that one turn applies.
const FETCHED_IN_TURN: usize = 1024;

pub(super) struct Switch {
    pub id: NodeId,
    shard: usize,
    pub lanes: Lanes,
    pub keys: KeyFilter,
    pub retained: Retained,
    pub jobs: Jobs,
    pub port: Port,
    pub subscribers: ServiceSet,
    /// Whether jobs may come for this shard, even if it has no subscribers any more.
    expects_jobs: bool,
    first_sender: usize,
    /// Whether the bus left the services no room for the lanes in the last turn.
    has_bus_filled_turn: bool,
    /// Whether a publisher or a lane found the bus full in this turn.
    pub is_stalled: bool,
    pub counters: ShardCounters,
    pub drops: ShardDrops,
}

impl Switch {
    pub fn new(
        id: NodeId,
        shard: usize,
        lanes: Lanes,
        keys: KeyFilter,
        retained: Retained,
        jobs: Jobs,
        port: Port,
    ) -> Self {
        let (counters, drops) = Default::default();
        Self {
            id,
            shard,
            lanes,
            keys,
            retained,
            jobs,
            port,
            subscribers: 0,
            expects_jobs: false,
            first_sender: 0,
            has_bus_filled_turn: false,
            is_stalled: false,
            counters,
            drops,
        }
    }

    /// Call it after anything that may have changed the answer of [`Service::is_subscribed`], and
    /// before the subscriber is told: whatever is published from then on reaches it.
    #[inline]
    pub fn note_interest(&mut self, index: u8, service: &dyn Service) {
        if service.is_subscribed() != (self.subscribers & (1 << index) != 0) {
            self.subscribers ^= 1 << index;
            self.port.set_subscribed(self.subscribers != 0 || self.expects_jobs);
        }
    }

    #[inline]
    pub fn note_jobs_expected(&mut self, expects_jobs: bool) {
        if std::mem::replace(&mut self.expects_jobs, expects_jobs) != expects_jobs {
            self.port.set_subscribed(self.subscribers != 0 || expects_jobs);
        }
    }

    #[inline(always)]
    pub fn publish(
        &mut self,
        now: Tick,
        service: u8,
        producer: &mut Producer,
        message: &Message<'_>,
        key: Option<Key>,
        requester: Option<u64>,
    ) -> Result<Published, PublishError> {
        let has_neighbours = self.subscribers & !(1 << service) != 0;
        let is_routed = self.jobs.dispatcher.may_route(now, message.subject) || requester.is_some();
        if is_routed
            || has_neighbours
            || self.port.has_audience()
            || self.retained.applier.is_retained(message)
        {
            let is_keyed = key.is_some() && message.reply.is_empty();
            let publication = Publication { service, message, is_keyed, requester, has_neighbours };
            return self.publish_widely(now, producer, publication, key, is_routed);
        }
        let is_fresh = match key {
            Some(key) => {
                let hand_to_lane = || self.lanes.publish(now, producer, message.into());
                self.keys.admit(now, key, !message.reply.is_empty(), hand_to_lane)?
            }
            None => self.lanes.publish(now, producer, message.into()).map(|()| true)?,
        };
        self.drops.repeated_key_at_publish += u64::from(!is_fresh);
        Ok(if is_fresh { Published::Fresh } else { Published::Repeat })
    }

    /// Publishes a message that the bus, a queue group or the retained values may need too.
    #[inline(never)]
    fn publish_widely(
        &mut self,
        now: Tick,
        producer: &mut Producer,
        publication: Publication<'_>,
        key: Option<Key>,
        is_routed: bool,
    ) -> Result<Published, PublishError> {
        let Self { id, lanes, keys, retained, jobs, port, is_stalled, drops, .. } = self;
        let Publication { service, message, has_neighbours, .. } = publication;
        let publisher: ServiceSet = 1 << service;
        let plan = is_routed.then(|| jobs.dispatcher.plan(publication));
        let routing = if is_routed { jobs.dispatcher.routing() } else { &[] };
        let for_self = has_neighbours || plan.as_ref().is_some_and(|plan| plan.returns);
        let is_retained = retained.applier.is_retained(message);
        let for_bus = for_self || port.has_audience() || (is_retained && port.is_shared());
        if for_bus && !port.has_room() {
            *is_stalled = true;
            return Err(PublishError::Busy);
        }
        // The key is noted only once the lane has the message, or a retry would be taken for a repeat.
        let (had_it, mut stamp) = (if for_self { publisher } else { ServiceSet::MAX }, None);
        let mut hand_to_lane = || {
            if !is_retained {
                return lanes.publish(now, producer, Record { routing, ..message.into() });
            }
            let send =
                |record: Record<'_>| lanes.publish(now, producer, Record { routing, ..record });
            stamp = Some(retained.applier.publish(now, message, (publisher, had_it), send)?);
            Ok(())
        };
        let is_fresh = match key {
            Some(key) => keys.admit(now, key, !message.reply.is_empty(), hand_to_lane)?,
            None => hand_to_lane().map(|()| true)?,
        };
        if !is_fresh {
            drops.repeated_key_at_publish += 1;
            return Ok(Published::Repeat);
        }
        if for_bus {
            let batch = port.open(for_self);
            batch.push_message(
                *id,
                None,
                Record { message, stamp: stamp.as_ref(), routing },
                had_it,
            );
            batch.has_routing |= !routing.is_empty();
            if is_retained {
                batch.last_write = Some(retained.applier.taken());
            }
        }
        Ok(plan.map_or(Published::Fresh, |plan| jobs.dispatcher.commit(now, plan, message)))
    }

    /// Hands what is on the bus to the services.
    pub fn deliver_from_bus(
        &mut self,
        now: Tick,
        streams: &mut Streams,
        services: &mut [Box<dyn Service>],
    ) {
        if std::mem::take(&mut self.has_bus_filled_turn) && self.lanes.has_deliveries() {
            return;
        }
        let shards = self.port.wakers().len();
        // A sender that keeps up must not keep the turn from ending, nor always come first.
        self.first_sender = (self.first_sender + 1) % shards;
        for offset in 0..shards {
            let from = (self.first_sender + offset) % shards;
            for _ in 0..self.port.waiting(from) {
                if is_behind(services) {
                    return;
                }
                let Some(batch) = self.port.receive(from) else { break };
                for (delivery, had_it) in batch.iter() {
                    let skipped = if from == self.shard { had_it } else { 0 };
                    let mut audience = Audience {
                        now,
                        streams,
                        services,
                        jobs: &mut self.jobs,
                        set: self.subscribers & !skipped,
                        skipped,
                        has_routing: batch.has_routing,
                    };
                    self.retained.deliver(&mut audience, delivery);
                }
                if let Some(number) = batch.last_write {
                    self.retained.applier.note_received(from, number);
                }
                self.port.give_back(from, batch);
                self.has_bus_filled_turn = is_behind(services);
            }
        }
    }

    /// Hands what the lanes have received to the services and the bus. What finds no room stays
    /// with its lane.
    pub fn deliver_from_lanes(
        &mut self,
        now: Tick,
        streams: &mut Streams,
        services: &mut [Box<dyn Service>],
    ) {
        let Self { lanes, keys, retained, jobs, port, subscribers, is_stalled, .. } = self;
        keys.tend(now);
        let for_bus = port.has_audience();
        let has_audience = *subscribers != 0 || for_bus || self.expects_jobs;
        let audience = &mut Audience {
            now,
            streams,
            services,
            jobs,
            set: *subscribers,
            skipped: 0,
            has_routing: false,
        };
        let mut has_room = |audience: &Audience<'_>, port: &mut Port, for_bus: bool| {
            let is_ready = !is_behind(audience.services);
            let is_full = is_ready && for_bus && !port.has_room();
            *is_stalled |= is_full;
            is_ready && !is_full
        };
        lanes.poll_deliveries(now, has_audience, |delivery| {
            let has_values = matches!(delivery, Delivery::Run(run) if run.has_values);
            if !has_room(audience, port, for_bus || has_values) {
                return false;
            }
            audience.has_routing = false;
            let delivery = match delivery {
                Delivery::Run(run) if has_values || has_audience => {
                    keys.filter(now, run, &mut audience.has_routing)
                }
                Delivery::Run(_) => None,
                gap => {
                    retained.applier.values().note_gap(now);
                    Some(gap)
                }
            };
            match delivery {
                Some(Delivery::Run(run)) if has_values => retained.take_run(audience, port, run),
                Some(delivery) => {
                    retained.deliver(audience, delivery);
                    if for_bus {
                        let batch = port.open(false);
                        batch.push(delivery, ServiceSet::MAX);
                        batch.has_routing |= audience.has_routing;
                    }
                }
                None => {}
            }
            true
        });
        for _ in 0..FETCHED_IN_TURN {
            if !retained.refill(|| lanes.poll_fetched()) || !has_room(audience, port, true) {
                break;
            }
            retained.take_fetched(audience, port);
        }
    }

    /// Sends the turn's batch. Returns whether something that had to wait can now go on.
    pub fn flush(&mut self, services: &[Box<dyn Service>]) -> bool {
        let has_room = self.port.flush();
        let was_stalled = std::mem::take(&mut self.is_stalled);
        self.counters.bus_stalls += u64::from(was_stalled);
        let has_deliveries = || self.lanes.has_deliveries() || self.retained.has_fetched();
        let has_backlog = self.port.has_input() || (has_room && has_deliveries());
        (was_stalled && has_room) || (has_backlog && !is_behind(services))
    }

    pub fn report(&mut self, now: Tick, report: &mut ShardReport) {
        self.counters.early_key_evictions = self.keys.early_evictions;
        self.drops.repeated_key_at_delivery = self.keys.repeats_at_delivery;
        self.counters.read_into(&mut report.counts);
        self.drops.read_into(&mut report.counts);
        self.lanes.report(now, report);
        self.jobs.report(report);
        self.retained.report(self.shard == 0, report);
        if self.shard == 0 {
            self.keys.report(now, report);
        }
        report.add_queue("bus", self.port.backlog(), MAX_LENT + 1);
    }
}

#[inline]
fn is_behind(services: &[Box<dyn Service>]) -> bool {
    services.iter().any(|service| service.is_behind())
}

/// Some of a shard's services, in one turn.
pub(super) struct Audience<'a> {
    pub now: Tick,
    pub streams: &'a mut Streams,
    pub services: &'a mut [Box<dyn Service>],
    pub jobs: &'a mut Jobs,
    pub set: ServiceSet,
    /// Those that have published the delivery at hand, and whether it may have routing fields.
    pub skipped: ServiceSet,
    pub has_routing: bool,
}

impl Audience<'_> {
    #[inline]
    pub fn deliver(&mut self, delivery: Delivery<'_>) {
        for (index, service) in self.services.iter_mut().enumerate() {
            match delivery {
                _ if self.set & (1 << index) == 0 => {}
                Delivery::Run(run) => service.handle_run(self.now, self.streams, run),
                Delivery::Gap(gap) => service.handle_gap(self.now, self.streams, gap),
            }
        }
    }
}

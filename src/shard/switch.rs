//! Takes each message to where it must go: lanes, this shard's services, and the bus.

use super::bus::{MAX_LENT, Port};
use super::keys::KeyFilter;
use super::lanes::Lanes;
use super::report::{ShardCounters, ShardDrops, ShardReport};
use super::service::{Published, Service};
use crate::counters::Counters;
use crate::dedup::Key;
use crate::gossip::{Delivery, Message, NodeId, Producer, PublishError};
use crate::io::Streams;
use crate::time::Tick;

/// A set of a shard's services, a bit for each. On the bus it marks those that have had a delivery.
type ServiceSet = u8;

pub(super) struct Switch {
    id: NodeId,
    shard: usize,
    pub lanes: Lanes,
    pub keys: KeyFilter,
    pub port: Port,
    pub subscribers: ServiceSet,
    first_sender: usize,
    /// Whether a publisher or a lane found the bus full in this turn.
    is_stalled: bool,
    pub counters: ShardCounters,
    pub drops: ShardDrops,
}

impl Switch {
    pub fn new(id: NodeId, shard: usize, lanes: Lanes, keys: KeyFilter, port: Port) -> Self {
        let (counters, drops) = Default::default();
        Self {
            id,
            shard,
            lanes,
            keys,
            port,
            subscribers: 0,
            first_sender: 0,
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
            self.port.set_subscribed(self.subscribers != 0);
        }
    }

    #[inline]
    pub fn publish(
        &mut self,
        now: Tick,
        service: u8,
        producer: &mut Producer,
        message: &Message<'_>,
        key: Option<Key>,
    ) -> Result<Published, PublishError> {
        let publisher: ServiceSet = 1 << service;
        let for_self = self.subscribers & !publisher != 0;
        let for_bus = for_self || self.port.has_audience();
        if for_bus && !self.port.has_room() {
            self.is_stalled = true;
            return Err(PublishError::Busy);
        }
        // The key is noted only once the lane has the message, or a retry would be taken for a repeat.
        let mut hand_to_lane = || self.lanes.publish(now, producer, message);
        let is_fresh = match key {
            Some(key) => self.keys.admit(now, key, !message.reply.is_empty(), hand_to_lane)?,
            None => hand_to_lane().map(|()| true)?,
        };
        if !is_fresh {
            self.drops.repeated_key_at_publish += 1;
            return Ok(Published::Repeat);
        }
        if for_bus {
            self.port.open(for_self).push_message(self.id, None, message, publisher);
        }
        Ok(Published::Fresh)
    }

    /// Hands what is on the bus to the services.
    pub fn deliver_from_bus(
        &mut self,
        now: Tick,
        streams: &mut Streams,
        services: &mut [Box<dyn Service>],
    ) {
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
                    deliver(now, streams, services, self.subscribers & !skipped, delivery);
                }
                self.port.give_back(from, batch);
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
        let Self { lanes, keys, port, subscribers, is_stalled, .. } = self;
        keys.tend(now);
        let for_bus = port.has_audience();
        if *subscribers == 0 && !for_bus {
            return lanes.skip_deliveries(now);
        }
        lanes.poll_deliveries(now, |delivery| {
            if is_behind(services) {
                return false;
            }
            if for_bus && !port.has_room() {
                *is_stalled = true;
                return false;
            }
            let delivery = match delivery {
                Delivery::Run(run) => keys.filter(now, run),
                gap => Some(gap),
            };
            if let Some(delivery) = delivery {
                deliver(now, streams, services, *subscribers, delivery);
                if for_bus {
                    port.open(false).push(delivery, ServiceSet::MAX);
                }
            }
            true
        });
    }

    /// Sends the turn's batch. Returns whether something that had to wait can now go on.
    pub fn flush(&mut self, services: &[Box<dyn Service>]) -> bool {
        let has_room = self.port.flush();
        let was_stalled = std::mem::take(&mut self.is_stalled);
        self.counters.bus_stalls += u64::from(was_stalled);
        let has_backlog = self.port.has_input() || (has_room && self.lanes.has_deliveries());
        (was_stalled && has_room) || (has_backlog && !is_behind(services))
    }

    pub fn report(&mut self, now: Tick, report: &mut ShardReport) {
        self.counters.early_key_evictions = self.keys.early_evictions;
        self.drops.repeated_key_at_delivery = self.keys.repeats_at_delivery;
        self.counters.read_into(&mut report.counts);
        self.drops.read_into(&mut report.counts);
        self.lanes.report(now, report);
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

#[inline]
fn deliver(
    now: Tick,
    streams: &mut Streams,
    services: &mut [Box<dyn Service>],
    audience: ServiceSet,
    delivery: Delivery<'_>,
) {
    for (index, service) in services.iter_mut().enumerate() {
        match delivery {
            _ if audience & (1 << index) == 0 => {}
            Delivery::Run(run) => service.handle_run(now, streams, run),
            Delivery::Gap(gap) => service.handle_gap(now, streams, gap),
        }
    }
}

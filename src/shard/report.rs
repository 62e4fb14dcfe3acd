//! One look at a shard.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::counters::{Count, counters};
use crate::gossip::LaneStatus;
use crate::io::Description;

/// The state of one shard, with its lanes and services.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ShardReport {
    /// The shard's number.
    pub shard: usize,
    /// The CPU that it is running on.
    pub cpu: usize,
    /// Whether it is tied to that CPU.
    pub pinned: bool,
    /// The I/O backend and the offloads in use.
    pub io: Description,
    /// The CPU time that its thread has used. Its growth per second is the shard's load.
    pub busy_seconds: f64,
    /// Its lanes.
    pub lanes: Vec<LaneStatus>,
    /// Its counters, one for each name and label, summed over its lanes.
    pub counts: Vec<Count>,
    /// Values that go up and down. Those of the same name add up over shards.
    pub gauges: Vec<Gauge>,
    /// How full its queues are.
    pub queues: Vec<Queue>,
    /// What else its services have to tell, by their names.
    pub services: BTreeMap<String, serde_json::Value>,
}

/// The present value of something that goes up and down.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gauge {
    /// The metric's name, without the `bruit_` prefix.
    pub name: String,
    /// What it measures.
    pub help: String,
    /// Its value.
    pub value: f64,
}

/// How full a queue is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Queue {
    /// The queue's name.
    pub name: String,
    /// What it holds.
    pub depth: usize,
    /// What it can hold, in the same unit.
    pub capacity: usize,
}

impl ShardReport {
    pub(crate) fn add_gauge(&mut self, name: &str, help: &str, value: f64) {
        self.gauges.push(Gauge { name: name.to_owned(), help: help.to_owned(), value });
    }

    pub(crate) fn add_queue(&mut self, name: &str, depth: usize, capacity: usize) {
        self.queues.push(Queue { name: name.to_owned(), depth, capacity });
    }
}

/// Adds up the counts that have the same name and label, and keeps their order.
pub(crate) fn sum_counts(counts: impl IntoIterator<Item = Count>) -> Vec<Count> {
    let mut sums: Vec<Count> = Vec::new();
    for count in counts {
        match sums.iter_mut().find(|sum| sum.name == count.name && sum.label == count.label) {
            Some(sum) => sum.value += count.value,
            None => sums.push(count),
        }
    }
    sums
}

counters! {
    /// The work of a shard's loop.
    pub struct ShardCounters as "shard" {
        /// Turns in which a publisher or a lane had to wait for another shard's subscribers.
        bus_stalls,
        /// Keys forgotten before their window had passed, for want of room.
        early_key_evictions,
    }
}

counters! {
    /// What a shard dropped.
    pub struct ShardDrops as "shard_drops" by "reason" {
        /// A message published here with a key that was seen before.
        repeated_key_at_publish,
        /// A message from a peer with a key that was seen before.
        repeated_key_at_delivery,
        /// A datagram or connection for a lane that this node or shard does not have.
        wrong_lane,
        /// A connection that did not name its lane in time.
        silent_connection,
        /// A connection that was closed to make room for newer ones.
        connection_overflow,
    }
}

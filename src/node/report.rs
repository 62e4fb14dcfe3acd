//! One look at a whole node.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::counters::Count;
use crate::gossip::{Ban, LaneStatus, NodeId};
use crate::shard::{ShardReport, sum_counts};

/// What a node has bound, with the real ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Addresses {
    /// Gossip. Other nodes can use it as their seed.
    pub listen: SocketAddr,
    /// The NATS port, unless it is off.
    pub client: Option<SocketAddr>,
    /// NATS over WebSocket, unless it is off.
    pub websocket: Option<SocketAddr>,
    /// The DHT, unless it is off.
    pub dht: Option<SocketAddr>,
    /// The ledger relay, unless it is off.
    pub dlt: Option<SocketAddr>,
}

/// The state of a node, as its shards gave it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// The node's id.
    pub id: NodeId,
    /// The cluster's name.
    pub cluster: String,
    /// What it has bound.
    pub addresses: Addresses,
    /// How long it has run.
    pub uptime_seconds: f64,
    /// See [`Node::is_ready`](super::Node::is_ready).
    pub ready: bool,
    /// Whether it is shutting down.
    pub draining: bool,
    /// The ids of its cluster keys, the one that it dials with first.
    pub keys: Vec<String>,
    /// The ids of its gateway keys, in the same order.
    pub gateway_keys: Vec<String>,
    /// Whom it keeps out.
    pub bans: Vec<BanStatus>,
    /// Its shards.
    pub shards: Vec<ShardReport>,
}

/// A ban in force.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BanStatus {
    /// Who is banned.
    pub ban: Ban,
    /// How long it still lasts, unless it lasts until the node stops.
    pub seconds_left: Option<f64>,
}

impl Report {
    /// Every lane, in order.
    pub fn lanes(&self) -> Vec<&LaneStatus> {
        let mut lanes: Vec<_> = self.shards.iter().flat_map(|shard| &shard.lanes).collect();
        lanes.sort_by_key(|lane| lane.lane);
        lanes
    }

    /// Every counter, summed over the shards.
    pub fn counts(&self) -> Vec<Count> {
        sum_counts(self.shards.iter().flat_map(|shard| shard.counts.iter().cloned()))
    }
}

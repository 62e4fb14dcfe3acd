//! One look at a lane.

use serde::{Deserialize, Serialize};

use super::Cipher;
use super::event::{Bearer, Peer};

/// The state of one lane.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LaneStatus {
    /// The lane's number.
    pub lane: u8,
    /// Whether it has a neighbour, or needs none.
    pub ready: bool,
    /// Whether it has no link to its backbone, or has lost all the gateways that it dials.
    #[serde(default)]
    pub cut_off: bool,
    /// The first eight hex digits of the lowest node id in reach. An island shows another.
    pub beacon: String,
    /// How many nodes are in reach: exact below 16, an estimate above.
    pub cluster_size: u64,
    /// Neighbours and gateways.
    pub links: Vec<LinkStatus>,
    /// Links of every kind, handshakes included.
    pub open_links: usize,
    /// Spare peers.
    pub passive_peers: usize,
    /// Streams tracked.
    pub streams: usize,
    /// Memory that retention holds.
    pub retention_bytes: usize,
    /// How far back retention reaches.
    pub retention_seconds: f64,
    /// Runs and gaps that wait for subscribers to make room.
    pub delivery_queue: usize,
    /// The rate to which slow nodes hold this node's publishers, in bytes a second.
    pub publish_limit: Option<u64>,
    /// Messages published here that no other node is known to have.
    pub unacknowledged_messages: u64,
}

/// The state of the link to one neighbour or gateway.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LinkStatus {
    /// Who is at the other end.
    #[serde(flatten)]
    pub peer: Peer,
    /// Its liveness state: `alive` or `suspect`.
    pub state: String,
    /// Its φ: suspicion begins at 8.
    pub phi: f64,
    /// Its health score, from 0 to 100.
    pub health: f64,
    /// Whether delay has grown in one direction only.
    pub asymmetric: bool,
    /// What carries the link.
    pub bearer: Bearer,
    /// Whether the link is on TCP because UDP does not get through.
    pub udp_blocked: bool,
    /// The version of the wire protocol that the two ends agreed on.
    pub version: u8,
    /// What seals its packets.
    pub cipher: Cipher,
    /// The id of the key that the link rests on.
    pub key: String,
    /// How long the link has been up.
    pub up_seconds: f64,
    /// The smoothed round-trip time.
    pub rtt_us: u64,
    /// The largest packet in use.
    pub packet_size: usize,
    /// The congestion window.
    pub window_bytes: usize,
    /// Bytes sent and not yet acknowledged.
    pub in_flight_bytes: usize,
    /// Streams and repairs that wait for this link.
    pub send_queue: usize,
    /// How long the next frame to be sent has waited.
    pub lag_seconds: f64,
    /// Bytes sent on the link.
    pub sent_bytes: u64,
    /// Bytes received on the link.
    pub received_bytes: u64,
    /// Bytes a second sent, over the last second.
    pub send_rate: u64,
    /// Bytes a second received, over the last second.
    pub receive_rate: u64,
    /// Packets declared lost.
    pub lost_packets: u64,
}

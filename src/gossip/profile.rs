//! What all the lanes of a node have in common.

use std::net::SocketAddr;
use std::sync::Arc;

use super::archive::Archive;
use super::broadcast::{Budget, LaneRates};
use super::link::Bottlenecks;
use super::membership::{LatestRanking, Verdicts};
use super::state::{Atlas, Censor};
use super::wants::Wants;
use super::{Config, Identity, State};
use crate::health;

/// A node as its lanes know it. Each lane gets a clone; clones share the retention budget, the
/// measure of the node's line, the model of the path to each peer and what is known of relays and leaves.
#[derive(Clone, Debug)]
pub struct Profile {
    /// The node's key pair.
    pub identity: Identity,
    /// The gossip settings, already validated.
    pub config: Arc<Config>,
    /// How neighbours are watched.
    pub health: health::Config,
    /// Where peers reach this node. With a wildcard address, they use the one that they see.
    pub address: SocketAddr,
    /// Where NATS clients reach this node, if the operator advertises it: up to 255 visible ASCII
    /// characters.
    pub client_address: Option<String>,
    /// The bytes that a UDP socket's receive buffer holds.
    pub receive_buffer: usize,
    /// Whether frames from peers must pass a [`Screen`](super::Screen).
    pub is_screened: bool,
    /// The member list and retained values, if the node keeps them.
    pub state: Option<State>,
    /// The versions of the link protocol to offer. Tests pose as another release with it.
    #[doc(hidden)]
    pub versions: std::ops::RangeInclusive<u8>,
    /// Says how much of a service's reserved entries may cross a link that rests on a grant.
    pub(crate) censor: Censor,
    pub(crate) archive: Archive,
    /// There is one if the node follows interest.
    pub(crate) wants: Option<Wants>,
    pub(super) atlas: Atlas,
    pub(super) verdicts: Verdicts,
    pub(super) ranking: LatestRanking,
    pub(super) budget: Budget,
    pub(super) lane_rates: LaneRates,
    pub(super) bottlenecks: Bottlenecks,
}

impl Profile {
    /// A node with no client address and no validation hook.
    pub fn new(identity: Identity, config: Config, address: SocketAddr) -> Self {
        Self {
            identity,
            budget: Budget::new(config.retention_bytes.0, config.lanes),
            lane_rates: LaneRates::new(config.lanes),
            archive: Archive::new(config.lanes),
            wants: None,
            config: Arc::new(config),
            health: health::Config::default(),
            address,
            client_address: None,
            receive_buffer: usize::MAX,
            is_screened: false,
            state: None,
            versions: super::link::VERSIONS,
            censor: |_, _, _, value| value.to_vec(),
            atlas: Atlas::default(),
            verdicts: Verdicts::default(),
            ranking: LatestRanking::default(),
            bottlenecks: Bottlenecks::default(),
        }
    }

    /// Has the node import only what its subscribers want. It must have gateways of its own.
    pub(crate) fn follow_interest(&mut self) -> Wants {
        self.wants.insert(Wants::new(self.config.lanes, self.archive.bells.clone())).clone()
    }
}

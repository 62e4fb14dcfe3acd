//! What all the lanes of a node have in common.

use std::net::SocketAddr;
use std::sync::Arc;

use super::config::Config;
use super::identity::Identity;

/// A node as its lanes know it. Each lane gets a clone; clones share the retention budget.
#[derive(Clone, Debug)]
pub struct Profile {
    /// The node's key pair.
    pub identity: Identity,
    /// The gossip settings, already validated.
    pub config: Arc<Config>,
    /// Where peers reach this node. With a wildcard address, they use the one that they see.
    pub address: SocketAddr,
    /// Where NATS clients reach this node, if the operator advertises it.
    pub client_address: Option<String>,
    /// The bytes that a UDP socket's receive buffer holds.
    pub receive_buffer: usize,
    /// Whether frames from peers must pass a [`Screen`](super::Screen).
    pub is_screened: bool,
}

impl Profile {
    /// A node with no client address and no validation hook.
    pub fn new(identity: Identity, config: Config, address: SocketAddr) -> Self {
        let config = Arc::new(config);
        let receive_buffer = usize::MAX;
        Self { identity, config, address, client_address: None, receive_buffer, is_screened: false }
    }
}

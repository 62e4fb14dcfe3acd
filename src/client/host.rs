//! What the server needs from whoever drives it.

use std::io::IoSlice;

use crate::dedup::Key;
use crate::gossip::state::Snapshot;
use crate::gossip::{Message, Producer, PublishError};
use crate::io::StreamId;

/// The connections of a [`Server`](super::Server).
pub trait Wires {
    /// The queue to append to, or `None` if the client takes nothing any more.
    fn output(&mut self, stream: StreamId) -> Option<&mut Vec<u8>>;
    /// The queued bytes that have not left yet.
    fn unsent(&self, stream: StreamId) -> usize;
    /// Whether the queue is empty, and the socket was not full when last tried.
    fn is_writable(&self, stream: StreamId) -> bool;
    /// Writes past the queue of a writable connection, and says how much was taken.
    fn send(&mut self, stream: StreamId, parts: &[IoSlice<'_>]) -> usize;
    /// Asks for a turn when the connection is writable.
    fn notify_drained(&mut self, stream: StreamId);
    /// Stops or restarts reading.
    fn set_paused(&mut self, stream: StreamId, is_paused: bool);
    /// Closes the connection once its queue has left.
    fn close(&mut self, stream: StreamId);
    /// Closes the connection at once.
    fn abort(&mut self, stream: StreamId);
}

/// The connections and the cluster.
pub trait Host {
    /// The connections.
    fn wires(&mut self) -> &mut impl Wires;
    /// Hashes the key of a message that is about to be published, and starts its look-up.
    fn key(&self, message: &Message<'_>) -> Option<Key>;
    /// Hands a message to the cluster, with what [`Host::key`] made of it. False means that
    /// the key has been seen before.
    fn publish(
        &mut self,
        producer: &mut Producer,
        message: &Message<'_>,
        key: Option<Key>,
    ) -> Result<bool, PublishError>;
    /// Whether a neighbour holds all that this copy of a producer had published.
    fn is_accepted(&mut self, producer: &Producer) -> bool;
    /// The retained values that a subscription starts with, if it is being made at this moment.
    fn snapshot(&self, _pattern: &[u8]) -> Option<Snapshot> {
        None
    }
}

//! What the server needs from whoever drives it.

use std::io::IoSlice;

use super::interest::{GroupId, Published, Roster};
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
    /// Hands a message to the cluster, with what [`Host::key`] made of it. A `requester` is
    /// to be told if nobody hears it.
    fn publish(
        &mut self,
        producer: &mut Producer,
        message: &Message<'_>,
        key: Option<Key>,
        requester: Option<StreamId>,
    ) -> Result<Published, PublishError>;
    /// Has the changes to queue groups hold for what is published next.
    fn sync(&mut self, _roster: &mut Roster) {}
    /// Whether they hold on the whole node. If not, a turn follows when they do.
    fn announce(&mut self, _roster: &mut Roster) -> bool {
        true
    }
    /// A group whose member here is to have the message that was just published.
    fn poll_own_job(&mut self) -> Option<GroupId> {
        None
    }
    /// Says whether a member has taken such a job.
    fn settle_job(&mut self, _group: GroupId, _message: &Message<'_>, _is_taken: bool) {}
    /// Counts a request that was answered with status 503 at once.
    fn note_unheard(&mut self) {}
    /// Whether a neighbour holds all that this copy of a producer had published.
    fn is_accepted(&mut self, producer: &Producer) -> bool;
    /// The retained values that a subscription starts with, if it is being made at this moment.
    fn snapshot(&self, _pattern: &[u8]) -> Option<Snapshot> {
        None
    }
}

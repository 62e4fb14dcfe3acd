//! What shared state counts.

use crate::counters::counters;

counters! {
    /// The work of keeping members and retained values the same on all nodes.
    pub struct StateCounters as "state" {
        /// Bytes sent to neighbours for the member list and for reconciliation.
        sent_bytes,
        /// Bytes received from neighbours for the member list and for reconciliation.
        received_bytes,
        /// Entries sent to neighbours.
        sent_entries,
        /// Rounds of reconciliation that this node has finished.
        rounds,
        /// Times that this node accused a member of having failed.
        accusations,
        /// Times that this node refuted what others held about it.
        refutations,
        /// Times that this node checked that every member is still there.
        roll_calls,
    }
}

counters! {
    /// What shared state dropped.
    pub struct StateDrops as "state_drops" by "reason" {
        /// A message or entry that is not laid out as it must be, or was not asked for.
        malformed,
        /// An entry that a gateway has no say in.
        forbidden,
        /// A member's entry for which there was no room.
        table_full,
        /// Changes that a neighbour or an observer was too slow for, and then got in another way.
        overflow,
    }
}

counters! {
    /// Retained messages and values that a node did not keep.
    pub struct ValueDrops as "retained_drops" by "reason" {
        /// A message published here that was refused for want of room.
        refused,
        /// A value from another node for which there was no room. Subscribers still got its message.
        full,
        /// A message that came after a later value of its subject, and was not delivered.
        superseded,
        /// An old tombstone that was removed to make room.
        tombstone,
    }
}

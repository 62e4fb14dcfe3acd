//! What a dispatcher counts.

use crate::counters::counters;

counters! {
    /// The work for queue groups and for requests.
    pub struct Work as "interest" {
        /// Jobs given to a member of a queue group on this node.
        jobs,
        /// Jobs that found their member gone, and were sent to another.
        handed_on_jobs,
        /// Jobs that named no member, and were claimed from their publisher's node.
        claimed_jobs,
        /// Jobs that may not have reached a member, as announced on $BRUIT.gap.
        lost_jobs,
        /// Requests that were found to have no responder.
        unheard_requests,
        /// Entries written into the shared state.
        entries,
    }
}

counters! {
    /// What was dropped on the way to queue groups and requesters, by reason.
    pub struct Drops as "interest_drops" by "reason" {
        /// A job whose member had gone, with no other known.
        no_member,
        /// A job for more groups than a record can name.
        too_many_groups,
        /// A request that was left to time out, since it could not be shown that nobody heard it.
        request_in_doubt,
        /// A notice of lost jobs that found its queue full.
        notice_overflow,
        /// An entry for which the shared state had no room.
        state_full,
    }
}

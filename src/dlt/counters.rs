//! What the ledger relay counts.

use crate::counters::{Count, Counters, counters};

counters! {
    /// The ledger relay's work.
    pub struct Work as "dlt" {
        /// Ledger connections that completed the handshake.
        handshakes,
        /// Blocks added to the chain.
        blocks_applied,
        /// Blocks kept on a side branch.
        side_blocks,
        /// Older blocks fetched from the other relays.
        blocks_backfilled,
        /// Other peers' blocks passed to upstreams, for them to judge.
        blocks_offered,
        /// New blocks pushed to peers.
        blocks_pushed,
        /// Blocks sent in answer to requests.
        blocks_served,
        /// Ranges of blocks requested.
        range_requests,
        /// Gap fills requested.
        gap_fills,
        /// Switches to another branch.
        fork_switches,
        /// Changes between SYNC and FORWARD.
        mode_changes,
        /// Transactions that passed the mempool's checks.
        transactions_admitted,
        /// Copies of transactions written to peers.
        transactions_forwarded,
        /// Transactions that gave way in a full mempool.
        mempool_evictions,
        /// Transactions that the duplicate table forgot early.
        dedup_evictions,
        /// Strikes given to peers.
        strikes,
        /// Soft bans given to peers.
        bans_given,
        /// Soft bans that peers gave this relay.
        bans_received,
        /// Times that all back-offs and bans were cleared after a minute alone.
        emergency_resets,
        /// Failures to read or write the chain.
        storage_errors,
    }
}

counters! {
    /// Ledger connections, frames, blocks and transactions that were dropped.
    pub struct Drops as "dlt_drops" by "reason" {
        /// An inbound connection over the limit, in all or for its address.
        connection_limit,
        /// An inbound connection from an address that sent an oversized frame.
        blocked_address,
        /// A second connection to one node.
        duplicate_node,
        /// A connection that did not connect, greet or read in time.
        timeout,
        /// A frame over 2 MiB.
        oversized_frame,
        /// A payload that is short or has a value out of range.
        malformed,
        /// A message of an unknown type.
        unknown_type,
        /// A block or transaction that an unknown tag made unusable.
        unknown_tag,
        /// A request or an answer beyond what a peer may have waiting.
        request_queue_full,
        /// A block that breaks a rule.
        invalid_block,
        /// A block from a peer whose word is not enough.
        unproven_block,
        /// A block that was not offered to an upstream, because too many by unknown signers were.
        offer_limit,
        /// A block whose parent is not held.
        unlinked_block,
        /// A block that came while the relay was paused or could not write.
        paused,
        /// A transaction seen before.
        duplicate_transaction,
        /// A transaction past its expiration, on arrival or when its turn came to be written.
        expired_transaction,
        /// A transaction that expires too far ahead.
        distant_transaction,
        /// A transaction over the size limit.
        oversized_transaction,
        /// A transaction whose reference block is not on the chain.
        tapos,
        /// A transaction with a virtual operation, or one that the network does not know yet.
        impossible_operation,
        /// A copy of a transaction for a peer that is not keeping up.
        send_queue_full,
        /// A message to or from the other relays that found its queue full.
        backbone_queue_full,
    }
}

#[derive(Clone, Default)]
pub(super) struct Totals {
    pub work: Work,
    pub drops: Drops,
}

impl Counters for Totals {
    fn read_into(&self, counts: &mut Vec<Count>) {
        self.work.read_into(counts);
        self.drops.read_into(counts);
    }
}

//! What the NATS port counts.

use crate::counters::{Count, Counters, counters};

counters! {
    /// The traffic of NATS clients.
    pub struct Traffic as "client" {
        /// Client connections accepted.
        accepted,
        /// Messages that clients published and the node accepted, repeated keys included.
        published_messages,
        /// Bytes of payload and headers that clients published.
        published_bytes,
        /// Messages queued for clients, once for each subscription.
        delivered_messages,
        /// Bytes of payload and headers queued for clients.
        delivered_bytes,
    }
}

counters! {
    /// Times that a publisher's connection was paused, by reason.
    pub struct Pauses as "client_pauses" by "reason" {
        /// The cluster could take no more.
        busy,
        /// The user was over its quota.
        quota,
        /// A subscriber was catching up.
        subscriber,
        /// There was no memory yet for the message that it had begun to send.
        memory,
    }
}

counters! {
    /// Commands of clients that were refused, and messages that were withheld from them, by reason.
    pub struct Drops as "client_drops" by "reason" {
        /// A malformed subject, reply subject or pattern.
        bad_subject,
        /// A malformed header block, or a key that is too long.
        bad_headers,
        /// The user lacks the permission, or the subject is reserved.
        permission,
        /// A queue group with a malformed name, or one too many.
        queue_group,
        /// A retained message that found the store full.
        store_full,
        /// A JetStream call.
        jetstream,
        /// A subscription over a limit.
        subscription_limit,
        /// A request to resume that was turned down.
        playback,
        /// A message from elsewhere whose subject or headers the protocol cannot carry.
        unfit_message,
        /// A message that was waiting for a slow consumer when it was cut off.
        slow_consumer,
    }
}

counters! {
    /// Client connections that ended, by reason.
    pub struct Closes as "client_closes" by "reason" {
        /// The client hung up.
        left,
        /// It broke the protocol.
        protocol,
        /// It sent a line or a payload over the limit.
        too_large,
        /// Its credentials were wrong, late or revoked.
        unauthorized,
        /// TLS failed, or was not used.
        tls,
        /// Its WebSocket upgrade was refused, or a frame was malformed.
        websocket,
        /// Its handshake or password could not be checked in time.
        login_backlog,
        /// It held memory for input that others needed.
        input_memory,
        /// It fell too far behind.
        slow_consumer,
        /// It may have lost messages, and did not listen for gaps.
        gap,
        /// It did not answer pings.
        stale,
        /// The shard had too many connections.
        connection_limit,
        /// The node shut down.
        drain,
    }
}

/// Everything that one shard's NATS port has counted.
#[derive(Clone, Debug, Default)]
pub struct Tally {
    /// Connections and messages.
    pub traffic: Traffic,
    /// Back-pressure.
    pub pauses: Pauses,
    /// Refusals.
    pub drops: Drops,
    /// Ended connections.
    pub closes: Closes,
}

impl Counters for Tally {
    fn read_into(&self, counts: &mut Vec<Count>) {
        self.traffic.read_into(counts);
        self.pauses.read_into(counts);
        self.drops.read_into(counts);
        self.closes.read_into(counts);
    }
}

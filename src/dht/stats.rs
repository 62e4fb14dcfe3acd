//! What a shard's part of the DHT counts.

use crate::counters::{Count, Counters, counters};

counters! {
    /// DHT queries answered.
    pub struct Served as "dht_queries" by "method" {
        /// `ping`.
        ping,
        /// `find_node`, and unknown methods that name a target.
        find_node,
        /// `get_peers`.
        get_peers,
        /// `announce_peer`.
        announce_peer,
        /// `get`.
        get,
        /// `put`.
        put,
        /// `sample_infohashes`.
        sample_infohashes,
    }
}

counters! {
    /// The DHT node's own traffic.
    pub struct Traffic as "dht" {
        /// Bytes sent in reply to DHT queries.
        reply_bytes,
        /// DHT queries sent.
        queries_sent,
        /// Answers to the DHT queries sent.
        answers,
        /// DHT queries that timed out.
        misses,
        /// DHT queries sent again after a time-out.
        retries,
        /// DHT lookups and writes finished.
        operations,
    }
}

counters! {
    /// What the DHT node dropped or refused.
    pub struct Drops as "dht_drops" by "reason" {
        /// A datagram that is not a KRPC message.
        malformed,
        /// A query from an address that no reply could reach.
        bad_source,
        /// A query to a read-only node.
        read_only,
        /// A query past its address's limit.
        rate_limit,
        /// A query past the limit on reply bytes.
        reply_limit,
        /// A query with an unknown method, a bad argument, or an item that may not be stored.
        bad_query,
        /// A write with a token that was not issued to its address.
        bad_token,
        /// A write for which there was no room.
        store_full,
        /// A reply to no query of this node's.
        unsolicited,
        /// A reply with another id than its sender was known by.
        changed_id,
        /// A datagram for which the send buffer, or a queue between shards, had no room.
        queue_full,
    }
}

/// All of one shard's DHT counters.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    /// Queries answered.
    pub served: Served,
    /// Its own traffic.
    pub traffic: Traffic,
    /// What it dropped or refused.
    pub drops: Drops,
}

impl Counters for Stats {
    fn read_into(&self, counts: &mut Vec<Count>) {
        self.served.read_into(counts);
        self.traffic.read_into(counts);
        self.drops.read_into(counts);
    }
}

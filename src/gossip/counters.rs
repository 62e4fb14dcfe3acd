//! What a lane counts.

use super::state::{StateCounters, StateDrops};
use crate::counters::{Count, Counters, counters};

counters! {
    /// Traffic on links.
    pub struct LinkCounters as "link" {
        /// Packets sent on links.
        sent_packets,
        /// Bytes sent on links.
        sent_bytes,
        /// Authentic packets received on links.
        received_packets,
        /// Bytes of authentic packets received on links.
        received_bytes,
        /// Bytes sent that are neither message frames nor the headers and tags of packets that hold such frames.
        control_bytes,
        /// Packets declared lost.
        lost_packets,
        /// Packets declared lost that turned out to be late.
        late_packets,
        /// Packets of parity sent.
        repair_packets,
        /// Lost packets rebuilt from parity.
        rebuilt_packets,
        /// Links dialled.
        dials,
        /// Handshakes completed.
        handshakes,
        /// Cookies demanded from diallers under load.
        cookies,
        /// Moves of a link between UDP and TCP.
        bearer_changes,
        /// Times that a link followed its peer to a new address.
        migrations,
        /// Times that full-sized packets vanished and a link fell back to small ones.
        black_holes,
        /// Addresses for which segmentation was switched off, since segmented sends vanished.
        unsegmented_peers,
    }
}

counters! {
    /// Input that a link dropped.
    pub struct LinkDrops as "link_drops" by "reason" {
        /// Cut short, or not laid out as any packet or frame.
        malformed,
        /// For a link that does not exist.
        unknown_link,
        /// Failed authentication.
        forged,
        /// Seen before, or too old to judge.
        replayed,
        /// A handshake under a key that this node does not hold.
        unknown_key,
        /// A handshake with another version, cluster, lane count or filter.
        mismatch,
        /// A handshake from a node with the id of another that is running.
        cloned,
        /// A handshake answered by another node than was dialled.
        wrong_identity,
        /// A handshake with a banned peer, or off loopback without a key.
        forbidden,
        /// A handshake or connection beyond the limits.
        overloaded,
        /// A frame or message of a kind that this version does not know.
        unknown_frame,
        /// An event that nobody collected.
        event_overflow,
    }
}

counters! {
    /// Neighbours and gateways that went down.
    pub struct Downs as "neighbor_downs" by "reason" {
        /// It stopped answering.
        failed,
        /// One side made room, or this node was silent for too long.
        evicted,
        /// One side shut down.
        left,
        /// A newer link took over.
        replaced,
        /// An operator banned it.
        banned,
        /// Its key was removed.
        key_removed,
    }
}

counters! {
    /// Messages and the work of spreading them.
    pub struct BroadcastCounters as "gossip" {
        /// Messages published on this node.
        published_messages,
        /// Messages published while the lane had no neighbour.
        published_alone_messages,
        /// Times that a publisher was held back.
        publish_stalls,
        /// Copies of messages received from peers, repeats included.
        received_messages,
        /// Copies of messages received through gateways.
        imported_messages,
        /// Copies of messages sent to peers.
        forwarded_messages,
        /// Messages from other nodes handed on for delivery, with those that a filter or hook left out.
        delivered_messages,
        /// Gap notices.
        gaps,
        /// Messages in gaps of known size.
        missed_messages,
        /// Frames sent again after loss or on request.
        repaired_frames,
        /// Times that this node took a stream from another neighbour.
        grafts,
        /// Requests for missing frames.
        repair_requests,
        /// Slow-down hints sent or passed on.
        slowdown_hints,
        /// Times that a slow neighbour was skipped ahead.
        left_behind,
        /// Messages that a gateway's filter left out.
        filtered_messages,
    }
}

counters! {
    /// Frames and requests that broadcast dropped.
    pub struct BroadcastDrops as "gossip_drops" by "reason" {
        /// A frame that was already held.
        duplicate,
        /// A frame that its stream has passed, or a flood that is older than the retention time.
        too_old,
        /// A flooded frame that has made all its hops, and goes no further.
        ttl,
        /// A frame or message that is not laid out as it must be.
        malformed,
        /// A frame under an alias that its sender has not introduced.
        unknown_stream,
        /// A new stream when the table is full.
        table_full,
        /// A flooded frame that left retention before a link or a subscriber took it.
        shed,
        /// A repair request beyond the peer's budget.
        over_budget,
        /// A frame that found the validation hook's queue full.
        hook_backlog,
        /// A message that the validation hook refused.
        refused,
        /// A message that a gateway sent although this cluster does not import it.
        not_imported,
    }
}

counters! {
    /// What the holders of grants were refused.
    pub struct GrantDrops as "grant_drops" by "reason" {
        /// A message or value outside the grant's export.
        export,
        /// A link, stream or entry in another cluster's or node's name.
        identity,
        /// A signal about another cluster's stream.
        stream,
        /// A frame, link, stream or entry beyond the grant's quota.
        quota,
    }
}

/// All the counters of one lane.
#[derive(Clone, Debug, Default)]
pub struct LaneCounters {
    /// Traffic on links.
    pub link: LinkCounters,
    /// Input that links dropped.
    pub link_drops: LinkDrops,
    /// Neighbours that went down.
    pub downs: Downs,
    /// Messages.
    pub broadcast: BroadcastCounters,
    /// What broadcast dropped.
    pub broadcast_drops: BroadcastDrops,
    /// What the holders of grants were refused.
    pub grant_drops: GrantDrops,
    /// The same by each grant's cluster.
    pub refusals: std::collections::BTreeMap<String, u64>,
    /// The work of shared state, which only lane 0 does.
    pub state: StateCounters,
    /// What shared state dropped.
    pub state_drops: StateDrops,
}

impl Counters for LaneCounters {
    fn read_into(&self, counts: &mut Vec<Count>) {
        self.link.read_into(counts);
        self.link_drops.read_into(counts);
        self.downs.read_into(counts);
        self.broadcast.read_into(counts);
        self.broadcast_drops.read_into(counts);
        self.grant_drops.read_into(counts);
        counts.extend(self.refusals.iter().map(|(cluster, value)| Count {
            name: "grant_refusals".into(),
            help: "What the holders of each grant were refused.".into(),
            label: Some(("peer_cluster".into(), cluster.clone().into())),
            value: *value,
        }));
        self.state.read_into(counts);
        self.state_drops.read_into(counts);
    }
}

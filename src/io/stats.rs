//! What a backend has moved and dropped.

use crate::counters::{Count, Counters, counters};

counters! {
    /// What a backend has moved.
    pub struct Traffic as "io" {
        /// Turns of the loop.
        turns,
        /// Turns that were prepared to sleep, for want of work.
        sleeps,
        /// UDP receives. Each holds one datagram, or a train that the kernel coalesced.
        trains_received,
        /// UDP datagrams received.
        datagrams_received,
        /// UDP payload bytes received.
        datagram_bytes_received,
        /// UDP sends. Each holds one datagram, or a train for the kernel to segment.
        trains_sent,
        /// UDP datagrams handed to the kernel, including any that it then refused.
        datagrams_sent,
        /// UDP payload bytes handed to the kernel.
        datagram_bytes_sent,
        /// Bytes read from TCP connections.
        stream_bytes_received,
        /// Bytes written to TCP connections.
        stream_bytes_sent,
        /// TCP connections accepted.
        streams_accepted,
        /// Times that accepting paused, for want of file descriptors or memory.
        accept_pauses,
        /// Times that UDP segmentation was switched off because a segmented send failed.
        segmentation_failures,
    }
}

counters! {
    /// Datagrams lost on this host, below the protocols.
    pub struct Drops as "io_drops" by "reason" {
        /// The kernel dropped it, or a whole train, mostly because the socket's buffer was full.
        receive_buffer_full,
        /// It was longer than a receive buffer.
        truncated,
        /// It had no payload.
        empty,
        /// The socket's buffer or the device's queue was full.
        send_buffer_full,
        /// It was larger than the interface's MTU, as a path probe may be.
        too_large,
        /// There was no route to its address, or a firewall refused it.
        unreachable,
    }
}

counters! {
    /// What has bypassed the kernel's network stack.
    pub struct BypassTraffic as "xdp" {
        /// Datagrams received through AF_XDP.
        datagrams_received,
        /// Datagrams sent through AF_XDP.
        datagrams_sent,
        /// Datagrams that reached one shard's queue and were copied to another shard.
        handed_over,
        /// Times that a queue stopped sending, so that sockets took over.
        send_stalls,
    }
}

counters! {
    /// Frames received through AF_XDP and then dropped.
    pub struct BypassDrops as "xdp_drops" by "reason" {
        /// It was cut short, or its lengths did not agree.
        malformed,
        /// Its IP or UDP checksum was wrong.
        bad_checksum,
        /// It claimed to come from a loopback, multicast or other impossible address.
        impossible_source,
        /// The shard that it was for had fallen too far behind.
        handover_full,
    }
}

counters! {
    /// Datagrams for this node that the XDP program left to the kernel, and so to its sockets.
    pub struct Passes as "xdp_passed" by "reason" {
        /// It came in fragments.
        fragment,
        /// It was longer than an AF_XDP frame.
        oversized,
        /// It reached a queue that has no AF_XDP socket.
        no_socket,
    }
}

/// The counters that only the AF_XDP backend has.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BypassStats {
    /// What was moved.
    pub traffic: BypassTraffic,
    /// What was lost.
    pub drops: BypassDrops,
    /// What was left to the kernel.
    pub passes: Passes,
}

/// All of a backend's counters.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    /// What was moved.
    pub traffic: Traffic,
    /// What was lost.
    pub drops: Drops,
    /// What AF_XDP did, if it is in use.
    pub xdp: Option<BypassStats>,
}

impl Counters for Stats {
    fn read_into(&self, counts: &mut Vec<Count>) {
        self.traffic.read_into(counts);
        self.drops.read_into(counts);
        if let Some(xdp) = &self.xdp {
            xdp.traffic.read_into(counts);
            xdp.drops.read_into(counts);
            xdp.passes.read_into(counts);
        }
    }
}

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

/// All of a backend's counters.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    /// What was moved.
    pub traffic: Traffic,
    /// What was lost.
    pub drops: Drops,
}

impl Counters for Stats {
    fn read_into(&self, counts: &mut Vec<Count>) {
        self.traffic.read_into(counts);
        self.drops.read_into(counts);
    }
}

//! One lane: a whole overlay, with its own links, views and trees.
#![allow(unused_variables)]

use std::net::SocketAddr;

use super::*;
use crate::io::{Outbox, SocketId};
use crate::time::Tick;

/// The UDP sockets through which a lane sends.
#[derive(Clone, Copy, Debug)]
pub struct Sockets {
    /// The shard's socket on the node's port.
    pub listener: SocketId,
    /// The lane's own socket for dialling over IPv4.
    pub dial_v4: Option<SocketId>,
    /// The lane's own socket for dialling over IPv6.
    pub dial_v6: Option<SocketId>,
}

/// Frames on their way to a [`Screen`], or back.
pub struct Batch;

/// Applies the validation hook, on a thread of its own. One for each lane.
#[derive(Default)]
pub struct Screen;

impl Screen {
    /// Leaves out the messages for which `accept` returns false.
    pub fn check(
        &mut self,
        batch: Batch,
        accept: impl FnMut(NodeId, &Message<'_>) -> bool,
    ) -> Batch {
        batch
    }
}

/// One lane's state machine.
///
/// In each turn a driver feeds it input (`handle_*`, `publish`), calls `handle_timeout` if
/// `poll_timeout` has passed, and then collects its work: `poll_deliveries`, `poll_transmit`,
/// `poll_streams`, `poll_event`. A lane that got no input and whose timeout is not due needs no call.
pub struct Lane {
    counters: LaneCounters,
}

impl Lane {
    /// Lane number `index` of a node. `seed` must be random outside simulations.
    pub fn new(
        index: u8,
        profile: Profile,
        keys: Keys,
        sockets: Sockets,
        seed: [u8; 32],
        now: Tick,
    ) -> Self {
        Self { counters: LaneCounters::default() }
    }
    /// Replaces the keys. Links that rest on a removed key end.
    pub fn set_keys(&mut self, now: Tick, keys: Keys) {}
    /// Replaces the seeds. `is_partial` says that some names have not resolved yet.
    pub fn set_seeds(&mut self, now: Tick, addresses: &[SocketAddr], is_partial: bool) {}
    /// Replaces the gateways to dial, each with the addresses of its name.
    pub fn set_gateways(&mut self, now: Tick, gateways: &[Vec<SocketAddr>]) {}
    /// Replaces the bans. Links to banned peers end.
    pub fn set_bans(&mut self, now: Tick, bans: &[Ban]) {}
    /// Takes one datagram (one segment of a train), and decrypts it in place.
    pub fn handle_datagram(
        &mut self,
        now: Tick,
        socket: SocketId,
        from: SocketAddr,
        datagram: &mut [u8],
    ) {
    }
    /// Takes an inbound TCP connection, whose lane byte is still unread. `None`: close it.
    pub fn handle_stream_accepted(&mut self, now: Tick, from: SocketAddr) -> Option<StreamKey> {
        None
    }
    /// A connection that the lane asked for is up.
    pub fn handle_stream_connected(&mut self, now: Tick, stream: StreamKey) {}
    /// Takes bytes from a connection.
    pub fn handle_stream_bytes(&mut self, now: Tick, stream: StreamKey, bytes: &[u8]) {}
    /// A connection ended, or could not be made.
    pub fn handle_stream_closed(&mut self, now: Tick, stream: StreamKey) {}
    /// Runs the timers that are due.
    pub fn handle_timeout(&mut self, now: Tick) {}
    /// When the lane next needs a turn. It is in the past while the outbox was too small.
    pub fn poll_timeout(&self) -> Tick {
        Tick::NEVER
    }
    /// Publishes a message. The lane does not deliver it to its own node.
    pub fn publish(&mut self, now: Tick, message: &Message<'_>) -> Result<(), PublishError> {
        Ok(())
    }
    /// Whether `publish` would be told to wait.
    pub fn is_busy(&mut self, now: Tick) -> bool {
        false
    }
    /// Offers deliveries until `take` returns false; that one is offered again at the next call.
    pub fn poll_deliveries(&mut self, now: Tick, take: impl FnMut(Delivery<'_>) -> bool) {}
    /// Writes what the links may send now.
    pub fn poll_transmit(&mut self, now: Tick, outbox: &mut Outbox) {}
    /// Hands over the work for TCP. Call it after `poll_transmit`.
    pub fn poll_streams(&mut self, run: impl FnMut(StreamCommand<'_>)) {}
    /// The next event.
    pub fn poll_event(&mut self) -> Option<Event> {
        None
    }
    /// Frames that wait for the validation hook. The lane bounds the bytes that are out at once.
    pub fn poll_unscreened(&mut self) -> Option<Batch> {
        None
    }
    /// Takes back what a [`Screen`] has checked.
    pub fn handle_screened(&mut self, now: Tick, batch: Batch) {}
    /// Refuses further publications, hands the accepted ones to a neighbour, and then leaves.
    pub fn drain(&mut self, now: Tick) {}
    /// Whether a drain has finished.
    pub fn has_left(&self) -> bool {
        true
    }
    /// Whether the lane has a neighbour, or needs none.
    pub fn is_ready(&self) -> bool {
        true
    }
    /// One look at the lane.
    pub fn status(&self, now: Tick) -> LaneStatus {
        LaneStatus::default()
    }
    /// What the lane has counted.
    pub fn counters(&self) -> &LaneCounters {
        &self.counters
    }
}

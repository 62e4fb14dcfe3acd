//! Holds each inbound gossip connection until its first byte names a lane.

use std::collections::VecDeque;
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use super::lanes::Greeted;
use super::owners::{Owner, Owners};
use super::report::{ShardDrops, ShardReport};
use crate::io::{Event, StreamId, Streams};
use crate::time::Tick;

pub(super) struct Greeter {
    timeout: Duration,
    capacity: usize,
    /// Oldest first.
    waiting: VecDeque<(Tick, StreamId, SocketAddr)>,
}

impl Greeter {
    pub fn new(timeout: Duration, capacity: usize) -> Self {
        Self { timeout, capacity, waiting: VecDeque::new() }
    }

    /// When full it closes the oldest connection: a real peer speaks at once, so silent ones
    /// cannot keep it out.
    pub fn accept(
        &mut self,
        now: Tick,
        streams: &mut Streams,
        owners: &mut Owners,
        drops: &mut ShardDrops,
        socket: TcpStream,
        from: SocketAddr,
    ) {
        let Ok(stream) = streams.adopt(socket) else { return };
        owners.set(stream, Owner::Greeter);
        self.waiting.push_back((now + self.timeout, stream, from));
        if self.waiting.len() > self.capacity
            && let Some((_, oldest, _)) = self.waiting.pop_front()
        {
            streams.abort(oldest);
            drops.connection_overflow += 1;
        }
    }

    /// Takes the first event of a waiting connection, and lets go of it.
    pub fn handle(
        &mut self,
        streams: &mut Streams,
        id: StreamId,
        event: Event<'_>,
    ) -> Option<Greeted> {
        let place = self.waiting.iter().rposition(|(_, stream, _)| *stream == id)?;
        let (_, _, from) = self.waiting.remove(place)?;
        let Event::Received { bytes, .. } = event else { return None };
        Some(Greeted { socket: streams.detach(id).ok()?, from, first_bytes: bytes.to_vec() })
    }

    /// Closes the connections whose time is up. Returns when the next one's is.
    pub fn expire(&mut self, now: Tick, streams: &mut Streams, drops: &mut ShardDrops) -> Tick {
        while let Some((_, stream, _)) = self.waiting.pop_front_if(|(until, ..)| *until <= now) {
            streams.abort(stream);
            drops.silent_connection += 1;
        }
        self.waiting.front().map_or(Tick::NEVER, |(until, ..)| *until)
    }

    pub fn report(&self, report: &mut ShardReport) {
        report.add_queue("new_connections", self.waiting.len(), self.capacity);
    }
}

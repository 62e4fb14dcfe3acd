//! The ledger's loop: joins the relay's state machine to sockets, clocks and names.

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant, SystemTime};

use crossbeam::channel::Receiver;

use super::{Order, Shared, Snapshot};
use crate::dlt::{Command, Now, PeerId, Relay};
use crate::gossip::Messages;
use crate::io::{Driver, Event, Outbox, StreamId, Streams};
use crate::shard::Names;
use crate::time::Tick;

/// How stale a report may be.
const SNAPSHOT_INTERVAL: Duration = Duration::from_millis(20);
/// How much of what gossip has brought is handled before the sockets get their turn.
const BACKBONE_BYTES_PER_TURN: usize = 256 << 10;

pub(super) fn unix_time() -> u32 {
    let seconds = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    seconds.try_into().unwrap_or(u32::MAX)
}

#[derive(Clone, Copy)]
pub(super) struct Clock(Instant);

impl Clock {
    pub fn start() -> Self {
        Self(Instant::now())
    }

    pub fn now(self) -> Now {
        Now { tick: Tick::ZERO + self.0.elapsed(), unix: unix_time() }
    }
}

struct Connection {
    peer: PeerId,
    stream: StreamId,
    address: SocketAddr,
}

struct Seed {
    name: String,
    addresses: Vec<SocketAddr>,
    dials: usize,
    /// A dial that is waiting for the name to resolve.
    waiting: Option<PeerId>,
}

pub(super) struct Worker {
    relay: Relay,
    clock: Clock,
    shared: Arc<Shared>,
    orders: Receiver<Order>,
    connections: Vec<Connection>,
    seeds: Vec<Seed>,
    names: Names,
}

impl Worker {
    pub fn new(
        relay: Relay,
        clock: Clock,
        shared: Arc<Shared>,
        orders: Receiver<Order>,
        seeds: Vec<String>,
        names: Names,
    ) -> Self {
        let seed = |name| Seed { name, addresses: Vec::new(), dials: 0, waiting: None };
        let seeds = seeds.into_iter().map(seed).collect();
        Self { relay, clock, shared, orders, connections: Vec::new(), seeds, names }
    }

    pub fn run(mut self, mut driver: Driver, listener: TcpListener) {
        driver.streams().listen(listener);
        let mut no_datagrams = Outbox::new(0, 0);
        let (mut timeout, mut next_snapshot) = (Duration::ZERO, Tick::ZERO);
        while !self.shared.must_stop.load(Ordering::Acquire) {
            if let Err(error) = driver.wait(&mut no_datagrams, timeout) {
                return tracing::error!(%error, "the ledger relay cannot wait for its sockets");
            }
            let now = self.clock.now();
            driver.dispatch(|event, streams| self.handle_event(now, event, streams));
            self.take_orders(now);
            self.read_backbone(now);
            self.relay.handle_timeout(now);
            self.manage_connections(now, driver.streams());
            // Verifying may have taken a while, and expiry counts from when a frame is written.
            let now = self.clock.now();
            self.transmit(now, driver.streams());
            self.write_backbone();

            let mut deadline = self.relay.poll_timeout();
            if now.tick >= next_snapshot {
                *self.shared.snapshot() = Snapshot::of(&self.relay);
                next_snapshot = now.tick + SNAPSHOT_INTERVAL;
            } else {
                deadline = deadline.min(next_snapshot);
            }
            let is_idle = self.shared.from_gossip.runs.is_empty();
            timeout = if is_idle { deadline - now.tick } else { Duration::ZERO };
        }
    }

    fn handle_event(&mut self, now: Now, event: Event<'_>, streams: &mut Streams) {
        let find = |stream| self.connections.iter().position(|it| it.stream == stream);
        match event {
            Event::Received { stream, bytes } => {
                if let Some(at) = find(stream) {
                    self.relay.handle_bytes(now, self.connections[at].peer, bytes);
                }
            }
            Event::Accepted { socket, from, .. } => {
                if let Some(peer) = self.relay.handle_accepted(now, from) {
                    self.track(now, peer, from, streams.adopt(socket));
                }
            }
            Event::Connected { stream } => {
                if let Some(Connection { peer, address, .. }) =
                    find(stream).map(|at| &self.connections[at])
                {
                    self.relay.handle_connected(now, *peer, *address);
                }
            }
            Event::Closed { stream, error } => {
                if let Some(at) = find(stream) {
                    let reason = error.map_or_else(|| "it hung up".to_owned(), |it| it.to_string());
                    self.relay.handle_closed(now, self.connections.swap_remove(at).peer, &reason);
                }
            }
            // The turn that a drained stream brings about is all that it needs.
            Event::Drained { .. } | Event::Datagrams { .. } => {}
        }
    }

    fn track(
        &mut self,
        now: Now,
        peer: PeerId,
        address: SocketAddr,
        opened: std::io::Result<StreamId>,
    ) {
        match opened {
            Ok(stream) => self.connections.push(Connection { peer, stream, address }),
            Err(error) => self.relay.handle_closed(now, peer, &error.to_string()),
        }
    }

    fn manage_connections(&mut self, now: Now, streams: &mut Streams) {
        while let Some(command) = self.relay.poll_command() {
            match command {
                Command::Dial(peer, target) => match target.parse() {
                    Ok(address) => self.track(now, peer, address, streams.connect(address)),
                    Err(_) => {
                        self.names.refresh();
                        let named = self.seeds.iter_mut().find(|seed| seed.name == target);
                        named.into_iter().for_each(|seed| seed.waiting = Some(peer));
                    }
                },
                Command::Close(peer, farewell) => {
                    self.seeds
                        .iter_mut()
                        .for_each(|seed| _ = seed.waiting.take_if(|it| *it == peer));
                    for Connection { stream, .. } in
                        self.connections.extract_if(.., |it| it.peer == peer)
                    {
                        if farewell.is_empty() {
                            streams.abort(stream);
                        } else {
                            streams.write(stream, &farewell);
                            streams.close(stream);
                        }
                    }
                }
            }
        }
        for (seed, mut addresses) in
            self.seeds.iter_mut().zip(self.names.poll_change().unwrap_or_default())
        {
            // Nodes listen on IPv4 alone.
            if addresses.iter().any(SocketAddr::is_ipv4) {
                addresses.retain(SocketAddr::is_ipv4);
            }
            seed.addresses = addresses;
        }
        while let Some((peer, address)) = self.seeds.iter_mut().find_map(Seed::take_dial) {
            self.track(now, peer, address, streams.connect(address));
        }
    }

    fn transmit(&mut self, now: Now, streams: &mut Streams) {
        for &Connection { peer, stream, .. } in &self.connections {
            if !self.relay.has_output(peer) {
                continue;
            }
            if streams.unsent(stream) == 0 {
                let Some(out) = streams.output(stream) else { continue };
                self.relay.poll_transmit(now, peer, out);
            }
            if self.relay.has_output(peer) {
                streams.notify_drained(stream);
            }
        }
    }

    fn take_orders(&mut self, now: Now) {
        for (act, done) in self.orders.try_iter() {
            act(&mut self.relay, now);
            *self.shared.snapshot() = Snapshot::of(&self.relay);
            drop(done);
        }
    }

    fn read_backbone(&mut self, now: Now) {
        let mut budget = BACKBONE_BYTES_PER_TURN;
        while budget > 0
            && let Some(run) = self.shared.from_gossip.take()
        {
            budget = budget.saturating_sub(run.len());
            Messages::new(&run, 0).for_each(|message| self.relay.handle_backbone(now, &message));
        }
        self.relay.note_backbone_drops(self.shared.dropped.swap(0, Ordering::Relaxed));
    }

    fn write_backbone(&mut self) {
        if self.shared.to_gossip.has_room()
            && let Some(run) = self.relay.take_backbone_records()
        {
            self.shared.to_gossip.post(run);
            self.shared.shard.wake();
        }
    }
}

impl Seed {
    /// The dial that is waiting, with the next of the name's addresses.
    fn take_dial(&mut self) -> Option<(PeerId, SocketAddr)> {
        let peer = self.waiting.take_if(|_| !self.addresses.is_empty())?;
        self.dials += 1;
        Some((peer, self.addresses[(self.dials - 1) % self.addresses.len()]))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if !self.shared.must_stop.load(Ordering::Acquire) {
            self.shared.has_failed.store(true, Ordering::Relaxed);
            self.shared.shard.wake();
        }
    }
}

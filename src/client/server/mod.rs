//! One shard's side of the NATS port: its connections from greeting to close.

mod commands;
mod deliver;
mod input;
mod promise;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::connection::{Connection, Connections, End, error_line};
use super::group::Stencil;
use super::outlet::{Budget, Pressure};
use super::subscriptions::Subscriptions;
use super::{Access, Bystanders, Config, Host, Tally, Wires, config};
use crate::gossip::Producer;
use crate::io::StreamId;
use crate::time::Tick;

/// How often time-outs are looked for while there are clients.
const SWEEP: Duration = Duration::from_millis(250);
const MAX_UNANSWERED_PINGS: u8 = 2;
/// Some clients read `INFO` into a buffer of 4 KiB.
const MAX_ADVERTISED_BYTES: usize = 2048;
/// What an idle connection may keep of its input buffer.
const IDLE_INPUT_CAPACITY: usize = 1024;

/// What a server tells its clients about the node.
#[derive(Clone, Debug)]
pub struct About {
    /// The node's id.
    pub server_id: String,
    /// Where it listens for clients.
    pub address: SocketAddr,
    /// The largest message, payload and headers, that may be published.
    pub max_payload: usize,
}

/// How full a server is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    /// Open connections.
    pub connections: usize,
    /// Their subscriptions.
    pub subscriptions: usize,
    /// Bytes that are waiting for clients which are behind.
    pub pending_bytes: usize,
    /// The most that may wait.
    pub pending_limit: usize,
}

/// The NATS protocol for the clients of one shard.
///
/// In each turn a driver feeds it input (`handle_*`), and then calls [`Server::turn`].
pub struct Server {
    config: Config,
    about: About,
    access: Arc<Access>,
    connections: Connections,
    subscriptions: Subscriptions,
    stencil: Stencil,
    budget: Budget,
    tally: Tally,
    /// The paused publishers, in the order in which they are tried again.
    waiting: Vec<StreamId>,
    /// The connections that are owed a `PONG`.
    unconfirmed: Vec<StreamId>,
    /// The budget's list of outlets, while it is worked through.
    in_hand: Vec<StreamId>,
    /// The clients that were closed in this turn for a fault, and the error that each got.
    expelled: Vec<(SocketAddr, &'static str)>,
    neighbours: Vec<String>,
    has_news: bool,
    next_sweep: Tick,
    /// When a draining server closes its clients.
    closes_at: Option<Tick>,
    /// Until when it then waits for the cluster to accept what they have pinged for.
    confirms_until: Tick,
}

impl Server {
    /// A server with no clients yet.
    pub fn new(config: &Config, about: About, access: Arc<Access>, bystanders: Bystanders) -> Self {
        Self {
            config: config.clone(),
            about,
            access,
            connections: Connections::default(),
            subscriptions: Subscriptions::new(),
            stencil: Stencil::default(),
            budget: Budget::new(config, bystanders),
            tally: Tally::default(),
            waiting: Vec::new(),
            unconfirmed: Vec::new(),
            in_hand: Vec::new(),
            expelled: Vec::new(),
            neighbours: Vec::new(),
            has_news: false,
            next_sweep: Tick::ZERO,
            closes_at: None,
            confirms_until: Tick::NEVER,
        }
    }

    /// Greets a new client, which will publish as `producer`.
    pub fn handle_accepted(
        &mut self,
        now: Tick,
        wires: &mut impl Wires,
        stream: StreamId,
        from: SocketAddr,
        producer: Producer,
    ) {
        self.tally.traffic.accepted += 1;
        let mut connection = Connection::new(now, stream, from, producer);
        connection.account = self.access.account(None);
        connection.owes_tls = self.access.tls.is_some();
        if self.closes_at.is_none() {
            connection.outlet.send_now(wires, self.info_line().as_bytes());
        }
        self.connections.insert(connection);
        if self.closes_at.is_some() {
            self.end(wires, stream, End::Drain);
        } else if self.connections.len() > self.config.client_max_connections {
            self.end(wires, stream, End::TooManyConnections);
        }
    }

    /// A client has hung up.
    pub fn handle_closed(&mut self, wires: &mut impl Wires, stream: StreamId) {
        self.end(wires, stream, End::Left);
    }

    /// Replaces the credentials, and judges each client and subscription by the new ones.
    pub fn set_access(&mut self, now: Tick, wires: &mut impl Wires, access: Arc<Access>) {
        self.access = access;
        for stream in self.connections.streams() {
            if self.connections.get(stream).is_some_and(|it| it.account.is_some())
                && let Err(end) = self.log_in(now, wires, stream)
            {
                self.end(wires, stream, end);
            }
        }
    }

    /// Replaces the addresses that clients may fail over to.
    pub fn set_neighbours<'a>(&mut self, addresses: impl IntoIterator<Item = &'a str>) {
        let mut room = MAX_ADVERTISED_BYTES;
        let mut neighbours = Vec::new();
        for address in addresses.into_iter().filter(|address| config::is_reachable(address)) {
            if address.len() < room && !neighbours.iter().any(|known| known == address) {
                room -= address.len();
                neighbours.push(address.to_owned());
            }
        }
        neighbours.sort();
        self.has_news |= neighbours != self.neighbours;
        self.neighbours = neighbours;
    }

    /// Tells clients to move, serves them for the lame-duck time or until `deadline`, and closes them.
    pub fn drain(&mut self, now: Tick, wires: &mut impl Wires, deadline: Tick) {
        if self.closes_at.is_none() {
            self.closes_at = Some(deadline.min(now + self.config.client_lame_duck));
            self.confirms_until = now + (deadline - now) / 4 * 3;
            self.send_news(now, wires);
        }
    }

    fn has_stopped_reading(&self, now: Tick) -> bool {
        self.closes_at.is_some_and(|closes_at| closes_at <= now)
    }

    /// Closes every client, after what is waiting for it.
    pub fn close_all(&mut self, wires: &mut impl Wires) {
        self.connections
            .streams()
            .into_iter()
            .for_each(|stream| self.end(wires, stream, End::Drain));
    }

    /// Whether a subscriber is catching up, so that deliveries should wait.
    pub fn is_behind(&self) -> bool {
        self.budget.is_held
    }

    /// A client that was closed for a fault, and the fault. Take them all after each turn.
    pub fn poll_expelled(&mut self) -> Option<(SocketAddr, &'static str)> {
        self.expelled.pop()
    }

    /// How full the server is.
    pub fn load(&self) -> Load {
        Load {
            connections: self.connections.len(),
            subscriptions: self.subscriptions.all.len(),
            pending_bytes: self.budget.total,
            pending_limit: self.config.client_total_pending.0,
        }
    }

    /// What the server has counted.
    pub fn tally(&self) -> &Tally {
        &self.tally
    }

    /// Resumes publishers, feeds subscribers and runs timers. Returns when it next needs a turn.
    pub fn turn(&mut self, now: Tick, host: &mut impl Host) -> Tick {
        self.confirm(now, host);
        if self.has_stopped_reading(now) {
            for stream in self.connections.streams() {
                let is_owed = self.connections.get(stream).is_some_and(|it| !it.pongs.is_empty());
                if !is_owed || self.confirms_until <= now {
                    self.end(host.wires(), stream, End::Drain);
                }
            }
        }
        if self.next_sweep <= now {
            self.next_sweep = now + SWEEP.min(self.config.client_ping_interval);
            self.sweep(now, host.wires());
        }
        self.budget.patience.update(now, self.budget.was_held);
        let (mut next, has_others) =
            (self.resume_publishers(now, host), host.has_other_subscribers());
        next = next.min(self.feed_subscribers(now, host.wires(), has_others));
        if self.connections.len() > 0 {
            next = next
                .min(self.next_sweep)
                .min(self.closes_at.filter(|at| *at > now).unwrap_or(Tick::NEVER));
        }
        next
    }

    fn feed_subscribers(&mut self, now: Tick, wires: &mut impl Wires, has_others: bool) -> Tick {
        let (mut next, mut behind) = (Tick::NEVER, 0);
        std::mem::swap(&mut self.in_hand, &mut self.budget.watched);
        for stream in self.in_hand.drain(..) {
            let Some(connection) = self.connections.get(stream) else { continue };
            let holds_until = connection.outlet.feed(now, &mut self.budget, wires);
            next = next.min(holds_until.unwrap_or(Tick::NEVER));
            behind += usize::from(
                connection.outlet.has_backlog() && !connection.subscriptions.is_empty(),
            );
        }
        self.budget.patience.set_has_bystanders(has_others || self.subscriptions.owners > behind);
        // The publishers and deliveries that were held back need another turn.
        let is_released = self.budget.is_held && next == Tick::NEVER;
        [self.budget.is_held, self.budget.was_held] = [next != Tick::NEVER; 2];
        if is_released { now } else { next }
    }

    fn sweep(&mut self, now: Tick, wires: &mut impl Wires) {
        let (mut ended, mut pinged) = (Vec::new(), Vec::new());
        for connection in self.connections.iter_mut() {
            let stream = connection.outlet.stream;
            if connection.input.is_empty() && connection.quiet_since + SWEEP < now {
                connection.input.shrink_to(IDLE_INPUT_CAPACITY);
            }
            let is_securing =
                connection.outlet.tls.as_ref().is_some_and(|tls| tls.is_handshaking());
            if connection.account.is_none() || connection.owes_tls || is_securing {
                if now - connection.accepted_at >= self.config.client_auth_timeout {
                    ended.push((stream, End::LoginTimeout));
                }
            } else if connection.wait.is_some() {
                // Its answers would not be read.
                connection.quiet_since = now;
            } else if now - connection.quiet_since >= self.config.client_ping_interval {
                connection.quiet_since = now;
                connection.unanswered_pings += 1;
                if connection.unanswered_pings > MAX_UNANSWERED_PINGS {
                    ended.push((stream, End::Stale));
                } else {
                    pinged.push(stream);
                }
            }
        }
        ended.into_iter().for_each(|(stream, end)| self.end(wires, stream, end));
        pinged.into_iter().for_each(|stream| self.say(now, wires, stream, "PING\r\n"));
        if self.has_news {
            self.send_news(now, wires);
        }
    }

    fn send_news(&mut self, now: Tick, wires: &mut impl Wires) {
        self.has_news = false;
        let (line, is_urgent) = (self.info_line(), self.closes_at.is_some());
        for stream in self.connections.streams() {
            if self
                .connections
                .get(stream)
                .is_some_and(|it| it.takes_updates && (it.has_pinged || is_urgent))
            {
                self.say(now, wires, stream, &line);
            }
        }
    }

    fn info_line(&self) -> String {
        let About { server_id, address, max_payload } = &self.about;
        let is_draining = self.closes_at.is_some();
        let own = self.config.advertised(address.port()).filter(|_| !is_draining);
        let info = serde_json::json!({
            "server_id": server_id,
            "server_name": server_id,
            "version": env!("CARGO_PKG_VERSION"),
            "go": "",
            "proto": 1,
            "host": address.ip(),
            "port": address.port(),
            "headers": true,
            "max_payload": max_payload,
            "auth_required": self.access.needs_credentials(),
            "tls_required": self.access.tls.is_some(),
            "connect_urls": own.iter().chain(&self.neighbours).collect::<Vec<_>>(),
            "ldm": is_draining,
        });
        format!("INFO {info}\r\n")
    }

    /// Queues whole protocol lines for a client.
    fn say(&mut self, now: Tick, wires: &mut impl Wires, stream: StreamId, lines: &str) {
        let Some(connection) = self.connections.get(stream) else { return };
        let append = |queue: &mut Vec<u8>| queue.extend_from_slice(lines.as_bytes());
        let pressure =
            connection.outlet.write(now, &mut self.budget, wires, 1, lines.len(), append);
        if pressure == Pressure::Overflow {
            self.end(wires, stream, End::SlowConsumer);
        }
    }

    #[cold]
    fn end(&mut self, wires: &mut impl Wires, stream: StreamId, end: End) {
        let Some(mut connection) = self.connections.remove(stream) else { return };
        for id in connection.subscriptions.clone() {
            self.subscriptions.remove(&mut connection, id);
        }
        match end {
            End::SlowConsumer => self.tally.drops.slow_consumer += connection.outlet.discard(),
            End::Left => drop(connection.outlet.discard()),
            _ => {}
        }
        let (text, counter) = end.describe(&mut self.tally.closes);
        *counter += 1;
        self.expelled.extend(text.map(|fault| (connection.address, fault)));
        let last_words = text.filter(|_| end.is_told()).map(error_line).unwrap_or_default();
        connection.outlet.close(&mut self.budget, wires, last_words.as_bytes());
    }
}

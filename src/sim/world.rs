//! Many nodes on virtual time. Each is a real [`Lane`], driven as a shard drives it.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::audit::Audit;
use super::client::Client;
use super::jobs::{JobAudit, Workers};
use super::network::{
    Agenda, DIAL_PORT, Happening, LISTEN_PORT, Network, Port, Step, StreamStep, address, host_at,
};
use super::promise::{self, End, Excuses};
use super::shared::Shared;
use crate::gossip::{
    ClusterKey, Config, DownReason, Event, Identity, Keys, Lane, Mode, NodeId, Profile,
    PublishError, Sockets, StreamCommand, StreamKey, state,
};
use crate::io::{Outbox, SocketId};
use crate::time::Tick;

const LISTENER: SocketId = SocketId(0);
const DIALLER: SocketId = SocketId(1);
/// An eviction this soon after a fault at either end is put down to that fault.
const EXCUSE: Duration = Duration::from_secs(8);
/// What the sockets of a paused host hold.
const SOCKET_BUFFER: usize = 4 << 20;
/// Gives a test a look at each datagram, with its two hosts. It is lost unless this returns true.
pub type Tap = Box<dyn FnMut(usize, usize, &[u8]) -> bool>;

pub struct Host {
    /// `None` while the node is down.
    pub lane: Option<Box<Lane>>,
    pub identity: Identity,
    pub config: Config,
    pub keys: Keys,
    pub seeds: Vec<SocketAddr>,
    pub gateways: Vec<Vec<SocketAddr>>,
    /// What its clock reads when the world's reads zero.
    pub clock: Duration,
    /// What its wall clock reads then.
    pub wall: Duration,
    /// Its members and retained values, in a world that has them.
    pub shared: Option<Box<Shared>>,
    /// Its queue groups and requesters, in a world that audits jobs.
    pub workers: Option<Box<Workers>>,
    /// Whether its cluster is a leaf, and what its subscriber wants if it follows interest.
    pub is_leaf: bool,
    pub wants: Option<&'static str>,
    /// Whether its subscribers take deliveries.
    pub is_reading: bool,
    /// Those that have published in this life.
    pub connections: Vec<Client>,
    /// What has arrived while it is paused.
    backlog: Option<Step>,
    /// When it needs a turn, and its earliest timer in the agenda.
    due: Tick,
    timer: Tick,
    excused_until: Tick,
    has_turn: bool,
    streams: BTreeMap<StreamKey, (u32, bool)>,
}

/// The hosts of a TCP connection, the dialler last, with each one's key and latest arrival. Then,
/// for each, whether a partition has cut the way to it.
struct Connection([(usize, Option<StreamKey>, Tick); 2], [bool; 2]);

pub struct World {
    pub now: Tick,
    pub rng: ChaCha8Rng,
    pub network: Network,
    pub hosts: Vec<Host>,
    pub audit: Audit,
    pub excuses: Excuses,
    pub false_evictions: u64,
    /// Every node's events, if they are to be kept.
    pub events: Option<Vec<(usize, Event)>>,
    pub tap: Option<Tap>,
    /// With these settings, nodes that start from now on keep a member list and retained values.
    pub state: Option<state::Config>,
    /// If it is set, such nodes carry jobs and requests in place of audited messages.
    pub jobs: Option<JobAudit>,
    keys: Keys,
    by_id: BTreeMap<NodeId, usize>,
    agenda: Agenda,
    connections: Vec<Connection>,
    turns: Vec<usize>,
    outbox: Outbox,
}

impl Host {
    /// Whether its cluster gets only a part of other clusters' streams, and so passes none on.
    pub fn is_filtered(&self) -> bool {
        self.is_leaf || !self.config.import.is_empty()
    }
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let mut keyring = || [ClusterKey::from_secret(rng.random())].into_iter().collect();
        Self {
            keys: Keys { cluster: keyring(), gateway: keyring(), grants: Vec::new() },
            now: Tick::ZERO,
            rng,
            network: Network::default(),
            hosts: Vec::new(),
            audit: Audit::default(),
            excuses: Excuses::default(),
            false_evictions: 0,
            events: None,
            tap: None,
            state: None,
            jobs: None,
            by_id: BTreeMap::new(),
            agenda: Agenda::default(),
            connections: Vec::new(),
            turns: Vec::new(),
            outbox: Outbox::new(2 << 20, 1024),
        }
    }

    /// Has publishers flush all the time, and every gap held against what all nodes retain. That
    /// takes too long in a large world.
    pub fn examine_closely(&mut self) {
        self.audit.unexamined = Some(Vec::new());
    }

    /// Adds a host, not yet started, whose node will have one lane of this cluster.
    pub fn add(&mut self, cluster: usize, config: &Config, seeds: &[usize]) -> usize {
        self.network.ports.push(Port { cluster, ..Port::default() });
        self.hosts.push(Host {
            lane: None,
            identity: Identity::from_secret(self.rng.random()),
            config: Config { cluster: format!("cluster-{cluster}"), lanes: 1, ..config.clone() },
            keys: self.keys.clone(),
            seeds: seeds.iter().map(|seed| address(*seed, LISTEN_PORT)).collect(),
            gateways: Vec::new(),
            // No two clocks agree, and no two nodes tick together.
            clock: Duration::from_micros(100 * self.rng.random_range(0..10_000_000)),
            wall: Duration::from_secs(1 << 30),
            shared: None,
            workers: None,
            is_leaf: false,
            wants: None,
            is_reading: true,
            connections: Vec::new(),
            backlog: None,
            due: Tick::NEVER,
            timer: Tick::NEVER,
            excused_until: Tick::ZERO,
            has_turn: false,
            streams: BTreeMap::new(),
        });
        self.hosts.len() - 1
    }

    pub fn add_gateway(&mut self, from: usize, to: usize) {
        self.hosts[from].gateways.push(vec![address(to, LISTEN_PORT)]);
    }

    /// Starts a host's node. If it was running, this is a crash and an instant restart.
    pub fn start(&mut self, index: usize) {
        self.start_with(index, |_| {});
    }

    pub fn start_with(&mut self, index: usize, adjust: impl FnOnce(&mut Profile)) {
        self.crash(index);
        let host = &mut self.hosts[index];
        let mut profile =
            Profile::new(host.identity.clone(), host.config.clone(), address(index, LISTEN_PORT));
        adjust(&mut profile);
        host.shared = self.state.as_ref().map(|config| {
            Shared::install(&mut profile, config, host.wall - host.clock, self.rng.random()).into()
        });
        let shared = host.shared.as_ref().filter(|_| self.jobs.is_some());
        host.workers =
            shared.map(|it| Workers::new(index, &it.state, &profile, self.rng.random()).into());
        let sockets = Sockets { dial_v4: Some(DIALLER), dial_v6: None };
        let now = self.now + host.clock;
        let mut lane = Lane::new(0, profile, host.keys.clone(), sockets, self.rng.random(), now);
        lane.set_seeds(now, &host.seeds, false);
        lane.set_gateways(now, &host.gateways);
        if host.excused_until != Tick::ZERO {
            host.excused_until = self.now + EXCUSE;
        }
        host.lane = Some(Box::new(lane));
        self.by_id.insert(host.identity.id(), index);
        self.audit.start(self.now, index, host.wants);
        self.give_turn(index);
    }

    /// Stops a host without a word to anyone.
    pub fn crash(&mut self, index: usize) {
        self.stop(index, End::Crash);
    }

    pub fn stop(&mut self, index: usize, end: End) {
        if self.hosts[index].lane.take().is_none() {
            return;
        }
        let is_hampered = self.network.is_cut != [false; 2]
            || self.hosts.iter().any(|host| host.excused_until > self.now && host.lane.is_some())
            || self.is_strained();
        if end == End::Crash || is_hampered {
            self.excuses.mishaps.push(self.now);
        }
        if let Err(what) = promise::examine_end(self, index, end) {
            self.audit.violate(what);
        }
        let host = &mut self.hosts[index];
        (host.backlog, host.excused_until) = (None, Tick::NEVER);
        for (connection, is_dialler) in std::mem::take(&mut host.streams).into_values() {
            self.connections[connection as usize].0[usize::from(is_dialler)].1 = None;
        }
    }

    pub fn pause(&mut self, index: usize) {
        let host = &mut self.hosts[index];
        host.backlog.get_or_insert_default();
        host.excused_until = Tick::NEVER;
    }

    pub fn resume(&mut self, index: usize) {
        if let Some(mut backlog) = self.hosts[index].backlog.take() {
            self.hosts[index].excused_until = self.now + EXCUSE;
            self.happen(&mut backlog);
            self.give_turn(index);
        }
    }

    /// Sets which directions between the two sides are cut.
    pub fn cut(&mut self, is_cut: [bool; 2]) {
        self.network.is_cut = is_cut;
        for host in &mut self.hosts {
            host.excused_until = host.excused_until.max(self.now + EXCUSE);
        }
    }

    fn is_strained(&self) -> bool {
        self.network.ports.iter().any(|port| port.up.bandwidth.or(port.down.bandwidth).is_some())
    }

    pub fn is_running(&self, index: usize) -> bool {
        self.hosts[index].lane.is_some() && self.hosts[index].backlog.is_none()
    }

    /// The hosts that are neither down nor paused.
    pub fn running(&self) -> impl Iterator<Item = usize> + use<'_> {
        (0..self.hosts.len()).filter(|index| self.is_running(*index))
    }

    /// Whether bytes that `from` has sent over TCP will still be arriving at `to` in a second.
    pub fn has_tcp_backlog(&self, from: usize, to: usize) -> bool {
        self.hosts[to].streams.values().any(|&(connection, is_dialler)| {
            let ends = &self.connections[connection as usize].0;
            let latest = ends[usize::from(is_dialler)].2;
            ends[usize::from(!is_dialler)].0 == from && latest > self.now + Duration::from_secs(1)
        })
    }

    pub fn host_of(&self, id: NodeId) -> Option<usize> {
        self.by_id.get(&id).copied()
    }

    /// Does something to a running node, which is given its own time, and then gives it a turn.
    pub fn with_lane<T>(
        &mut self,
        index: usize,
        act: impl FnOnce(&mut Lane, Tick) -> T,
    ) -> Option<T> {
        let host = &mut self.hosts[index];
        let outcome =
            act(host.lane.as_mut().filter(|_| host.backlog.is_none())?, self.now + host.clock);
        self.give_turn(index);
        Some(outcome)
    }

    /// Publishes the next audited message of a host on a subject.
    pub fn publish(
        &mut self,
        index: usize,
        subject: &'static str,
        len: usize,
    ) -> Result<(), PublishError> {
        let host = &mut self.hosts[index];
        let Some(lane) = host.lane.as_mut().filter(|_| host.backlog.is_none()) else {
            return Err(PublishError::Draining);
        };
        let place = host
            .connections
            .iter()
            .position(|client| self.audit.sources[client.source].subject == subject);
        let place = place.unwrap_or_else(|| {
            let is_flood = host.config.broadcast == Mode::Flood;
            host.connections.push(Client::new(self.audit.add_source(
                index,
                host.identity.id(),
                subject,
                is_flood,
            )));
            host.connections.len() - 1
        });
        let outcome =
            host.connections[place].publish(&mut self.audit, lane, (self.now, host.clock), len);
        self.give_turn(index);
        outcome
    }

    /// Has a datagram arrive at a host's listening port in the next step.
    pub fn inject(&mut self, from: SocketAddr, to: usize, datagram: &[u8]) {
        self.agenda.add(
            self.now,
            self.now,
            to,
            Happening::Datagram { from, to_port: LISTEN_PORT },
            datagram,
        );
    }

    pub fn run_for(&mut self, duration: Duration) {
        self.run_until(self.now + duration);
    }

    pub fn run_until(&mut self, until: Tick) {
        if self.audit.unexamined.is_some() && self.is_strained() {
            self.excuses.strained_at = Some(until);
        }
        self.take_turns();
        while let Some((now, mut step)) = self.agenda.take_next(until) {
            self.now = now;
            self.happen(&mut step);
            self.agenda.recycle(step);
            self.take_turns();
        }
        self.now = self.now.max(until);
    }

    fn give_turn(&mut self, index: usize) {
        if !std::mem::replace(&mut self.hosts[index].has_turn, true) {
            self.turns.push(index);
        }
    }

    fn happen(&mut self, step: &mut Step) {
        for (index, happening, range) in step.happenings.drain(..) {
            let (index, bytes) =
                (index as usize, &mut step.bytes[range.start as usize..range.end as usize]);
            let host = &mut self.hosts[index];
            if let Happening::Timer = happening {
                if host.timer == self.now && host.due > self.now {
                    host.timer = self.agenda.add(self.now, host.due, index, happening, &[]);
                } else if host.timer == self.now {
                    self.give_turn(index);
                }
            } else if let Some(backlog) = &mut host.backlog {
                if backlog.bytes.len() < SOCKET_BUFFER
                    || matches!(happening, Happening::Stream { .. })
                {
                    backlog.push(index, happening, bytes);
                }
            } else if let Happening::Datagram { from, to_port } = happening {
                let socket = if to_port == LISTEN_PORT { LISTENER } else { DIALLER };
                self.with_lane(index, |lane, now| lane.handle_datagram(now, socket, from, bytes));
            } else if let Happening::Stream { connection, is_dialler, step } = happening {
                self.happen_on_stream(index, connection, is_dialler, step, bytes);
            }
        }
    }

    fn happen_on_stream(
        &mut self,
        index: usize,
        connection: u32,
        is_dialler: bool,
        step: StreamStep,
        bytes: &[u8],
    ) {
        let [_, (dialler, ..)] = self.connections[connection as usize].0;
        match (self.connections[connection as usize].0[usize::from(is_dialler)].1, step) {
            (None, StreamStep::Opened) if !is_dialler => {
                let Some(key) = self.with_lane(index, |lane, now| {
                    lane.handle_stream_accepted(now, address(dialler, DIAL_PORT))
                }) else {
                    return;
                };
                self.connections[connection as usize].0[0].1 = key;
                self.hosts[index].streams.extend(key.map(|key| (key, (connection, false))));
                self.send_on_stream(
                    connection,
                    false,
                    if key.is_some() { StreamStep::Opened } else { StreamStep::Closed },
                    &[],
                );
            }
            // A host that has restarted resets the connections of its last life.
            (None, StreamStep::Bytes) if self.hosts[index].lane.is_some() => {
                self.send_on_stream(connection, is_dialler, StreamStep::Closed, &[]);
            }
            (None, _) => {}
            (Some(key), StreamStep::Opened) => {
                _ = self.with_lane(index, |lane, now| lane.handle_stream_connected(now, key))
            }
            (Some(key), StreamStep::Bytes) => {
                _ = self.with_lane(index, |lane, now| lane.handle_stream_bytes(now, key, bytes))
            }
            (Some(key), StreamStep::Closed) => {
                self.forget_stream(index, key);
                self.with_lane(index, |lane, now| lane.handle_stream_closed(now, key));
            }
        }
    }

    fn forget_stream(&mut self, index: usize, key: StreamKey) -> Option<(u32, bool)> {
        let (connection, is_dialler) = self.hosts[index].streams.remove(&key)?;
        self.connections[connection as usize].0[usize::from(is_dialler)].1 = None;
        Some((connection, is_dialler))
    }

    /// Steps arrive in order. A connection that has met a partition stays silent for good.
    fn send_on_stream(
        &mut self,
        connection: u32,
        from_dialler: bool,
        step: StreamStep,
        bytes: &[u8],
    ) {
        let Connection(ends, is_cut) = &mut self.connections[connection as usize];
        let is_cut = &mut is_cut[usize::from(!from_dialler)];
        let (from, (to, _, latest)) =
            (ends[usize::from(from_dialler)].0, &mut ends[usize::from(!from_dialler)]);
        let arrival = self.network.send_bytes(&mut self.rng, self.now, from, *to, bytes.len());
        *is_cut |= arrival.is_none();
        if let Some(arrival) = arrival.filter(|_| !*is_cut) {
            *latest = arrival.max(*latest);
            self.agenda.add(
                self.now,
                *latest,
                *to,
                Happening::Stream { connection, is_dialler: !from_dialler, step },
                bytes,
            );
        }
    }

    fn take_turns(&mut self) {
        let mut turns = std::mem::take(&mut self.turns);
        for index in turns.drain(..) {
            self.hosts[index].has_turn = false;
            if self.is_running(index)
                && let Some(mut lane) = self.hosts[index].lane.take()
            {
                self.take_turn(index, &mut lane);
                self.hosts[index].lane = Some(lane);
                promise::examine_gaps(self);
            }
        }
        self.turns = turns;
    }

    fn take_turn(&mut self, index: usize, lane: &mut Lane) {
        let (clock, is_reading) = (self.hosts[index].clock, self.hosts[index].is_reading);
        let now = self.now + clock;
        if lane.poll_timeout() <= now {
            lane.handle_timeout(now);
        }
        let Host { shared, workers, .. } = &mut self.hosts[index];
        let mut workers = workers.as_mut().zip(self.jobs.as_mut());
        lane.poll_deliveries(now, |delivery| {
            if let Some((workers, audit)) = workers.as_mut().filter(|_| is_reading) {
                workers.take(audit, now, delivery);
            } else if is_reading && !shared.as_mut().is_some_and(|it| it.take(now, delivery)) {
                self.audit.take(index, delivery);
            }
            is_reading
        });
        shared.iter_mut().filter(|_| is_reading).for_each(|it| it.take_fetched(lane, now));
        workers.into_iter().for_each(|(workers, audit)| workers.turn(lane, audit, now));
        if self.audit.unexamined.is_some() {
            let clients = self.hosts[index].connections.iter_mut();
            clients.for_each(|client| client.flush(&mut self.audit, lane));
        }
        lane.poll_transmit(now, &mut self.outbox);
        self.send_datagrams(index);
        lane.poll_streams(|command| self.run_stream_command(index, command));
        while let Some(event) = lane.poll_event() {
            self.judge_event(index, lane, &event);
            self.hosts[index].workers.iter_mut().for_each(|it| it.handle_lane_event(&event));
            self.events.iter_mut().for_each(|events| events.push((index, event.clone())));
        }
        let host = &mut self.hosts[index];
        let due = host.workers.iter().map(|it| it.due()).fold(lane.poll_timeout(), Tick::min);
        let due = Tick::ZERO + (due - (Tick::ZERO + clock));
        host.due = due;
        if due < host.timer || host.timer <= self.now {
            host.timer = self.agenda.add(self.now, due, index, Happening::Timer, &[]);
        }
    }

    fn send_datagrams(&mut self, index: usize) {
        for (train, datagram) in self.outbox.datagrams() {
            let Some(to) = host_at(train.to) else { continue };
            if self.tap.as_mut().is_some_and(|tap| !tap(index, to, datagram)) {
                continue;
            }
            let from =
                address(index, if train.socket == LISTENER { LISTEN_PORT } else { DIAL_PORT });
            for at in self
                .network
                .send_datagram(&mut self.rng, self.now, index, to, datagram.len())
                .into_iter()
                .flatten()
            {
                self.agenda.add(
                    self.now,
                    at,
                    to,
                    Happening::Datagram { from, to_port: train.to.port() },
                    datagram,
                );
            }
        }
        self.outbox.clear();
    }

    fn run_stream_command(&mut self, index: usize, command: StreamCommand<'_>) {
        match command {
            StreamCommand::Connect(key, to) => {
                let Some(to) = host_at(to).filter(|to| *to < self.hosts.len()) else { return };
                let connection = self.connections.len() as u32;
                let ends = [(to, None, Tick::ZERO), (index, Some(key), Tick::ZERO)];
                self.connections.push(Connection(ends, [false; 2]));
                self.hosts[index].streams.insert(key, (connection, true));
                self.send_on_stream(connection, true, StreamStep::Opened, &[]);
            }
            StreamCommand::Write(key, bytes) => {
                if let Some(&(connection, is_dialler)) = self.hosts[index].streams.get(&key) {
                    self.send_on_stream(connection, is_dialler, StreamStep::Bytes, bytes);
                }
            }
            StreamCommand::Close(key) => {
                if let Some((connection, is_dialler)) = self.forget_stream(index, key) {
                    self.send_on_stream(connection, is_dialler, StreamStep::Closed, &[]);
                }
            }
        }
    }

    fn judge_event(&mut self, index: usize, lane: &Lane, event: &Event) {
        match event {
            Event::Down(peer, DownReason::Failed) => {
                let is_fit = |host: usize| self.hosts[host].excused_until <= self.now;
                let other =
                    self.host_of(peer.id).filter(|other| host_at(peer.address) == Some(*other));
                let is_in_reach = |other| {
                    self.network.is_open(index, other) && self.network.is_open(other, index)
                };
                self.false_evictions += u64::from(
                    other.is_some_and(|other| is_fit(index) && is_fit(other) && is_in_reach(other)),
                );
            }
            Event::Up(_) => {
                self.excuses.linked_at = self.now;
                let mut view: Vec<_> =
                    lane.active_view().chain([self.hosts[index].identity.id()]).collect();
                view.sort_unstable();
                if view.len() > self.hosts[index].config.active_view + 1
                    || view.windows(2).any(|pair| pair[0] == pair[1])
                {
                    self.audit.violate(format!(
                        "node {index} has a view that is too large, or holds a node twice"
                    ));
                }
            }
            _ => {}
        }
    }
}

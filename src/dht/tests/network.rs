//! Engines on a simulated network, on virtual time.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use ahash::AHashMap;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::{host, secs, small};
use crate::dht::address::Family;
use crate::dht::{Config, Contact, Engine, Identity, Outcome, Request, Saved, Shared, Ticket};
use crate::io::{Outbox, SocketId};
use crate::time::Tick;

const SOCKETS: [SocketId; 2] = [SocketId(0), SocketId(1)];

/// Plays the hosts that are not engines: given the source, destination and datagram, it may answer.
pub type Mock = Box<dyn FnMut(SocketAddr, SocketAddr, &[u8]) -> Option<Vec<u8>>>;

pub struct Host {
    pub shared: Arc<Shared>,
    /// The keeper first. Datagrams go to one at random.
    pub shards: Vec<Engine>,
    pub addresses: [Option<SocketAddr>; 2],
    pub dead: bool,
    /// The delay between it and the middle of the network.
    delay: Duration,
    timer: Tick,
}

impl Host {
    pub fn contact(&self) -> Contact {
        let address = self.addresses.into_iter().flatten().next().unwrap();
        Contact { id: self.shared.status().tables[0].id, address }
    }

    pub fn contacts(&self) -> Vec<Contact> {
        self.shared.snapshots().iter().flat_map(|snapshot| snapshot.contacts()).collect()
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Packet {
    from: SocketAddr,
    bytes: Vec<u8>,
}

/// A packet for a host, or its timer.
type Event = (Tick, usize, Option<Box<Packet>>);

pub struct Network {
    pub hosts: Vec<Host>,
    pub now: Tick,
    pub loss: f64,
    pub mock: Mock,
    pub finished: AHashMap<(usize, Ticket), (Tick, Outcome)>,
    pub rng: SmallRng,
    by_address: AHashMap<SocketAddr, usize>,
    events: BinaryHeap<Reverse<Event>>,
    outbox: Outbox,
}

impl Network {
    pub fn new(seed: u64) -> Self {
        Self {
            hosts: Vec::new(),
            now: Tick::ZERO,
            loss: 0.0,
            mock: Box::new(|_, _, _| None),
            finished: AHashMap::new(),
            rng: SmallRng::seed_from_u64(seed),
            by_address: AHashMap::new(),
            events: BinaryHeap::new(),
            outbox: Outbox::new(1 << 20, 1024),
        }
    }

    /// `size` nodes that have all joined through the first.
    pub fn settled(seed: u64, size: usize, config: impl Fn(usize) -> Config) -> Self {
        let mut network = Self::new(seed);
        for number in 0..size {
            let first = [config(0).dht, config(0).dht_ipv6];
            network.add(&config(number), &first.into_iter().flatten().collect::<Vec<_>>());
            network.run(Duration::from_millis(20));
        }
        network.run(secs(20));
        network
    }

    pub fn plain(size: usize) -> Self {
        Self::settled(1, size, |number| small(host(number)))
    }

    pub fn add(&mut self, config: &Config, bootstrap: &[SocketAddr]) -> usize {
        let saved = Identity::generate(&mut self.rng).into();
        self.restore(config, saved, 1, bootstrap)
    }

    pub fn restore(
        &mut self,
        config: &Config,
        saved: Saved,
        shards: usize,
        bootstrap: &[SocketAddr],
    ) -> usize {
        let shared = Shared::new(config, saved, shards, &mut self.rng);
        let mut keeper = Engine::keeper(shared.clone(), SOCKETS, self.now, self.rng.random());
        keeper.set_bootstrap(self.now, bootstrap.to_vec());
        let others = (1..shards).map(|shard| Engine::new(shared.clone(), shard as u64));
        let index = self.hosts.len();
        self.by_address.extend(shared.bound.into_iter().flatten().map(|address| (address, index)));
        self.hosts.push(Host {
            shards: [keeper].into_iter().chain(others).collect(),
            addresses: shared.bound,
            dead: false,
            delay: Duration::from_millis(self.rng.random_range(2..60)),
            timer: Tick::NEVER,
            shared,
        });
        self.wake(index, self.now);
        index
    }

    /// Puts a host behind address translation.
    pub fn translate(&mut self, index: usize, public: SocketAddr) {
        self.hosts[index].addresses[Family::of(public)] = Some(public);
        self.by_address.insert(public, index);
    }

    pub fn start(&mut self, index: usize, request: Request) -> Ticket {
        self.wake(index, self.now);
        self.hosts[index].shards[0].start(self.now, request).expect("there is room")
    }

    /// Runs one request to its end.
    pub fn ask(&mut self, index: usize, request: Request) -> Outcome {
        let (ticket, limit) = (self.start(index, request), self.now + secs(61));
        while !self.finished.contains_key(&(index, ticket)) {
            assert!(self.step(limit), "the request never ended");
        }
        self.finished.remove(&(index, ticket)).unwrap().1
    }

    pub fn run(&mut self, span: Duration) {
        let end = self.now + span;
        while self.step(end) {}
        self.now = end;
    }

    pub fn send(&mut self, from: SocketAddr, to: SocketAddr, bytes: Vec<u8>) {
        let Some(&index) = self.by_address.get(&to) else {
            if let Some(answer) = (self.mock)(from, to, &bytes) {
                self.send(to, from, answer);
            }
            return;
        };
        if !self.rng.random_bool(self.loss) {
            let sender = self.by_address.get(&from).map(|sender| self.hosts[*sender].delay);
            let path = self.hosts[index].delay + sender.unwrap_or_default();
            let arrives = self.now + path.mul_f64(self.rng.random_range(1.0..1.3));
            self.events.push(Reverse((arrives, index, Some(Box::new(Packet { from, bytes })))));
        }
    }

    fn wake(&mut self, index: usize, time: Tick) {
        if time < self.hosts[index].timer {
            self.hosts[index].timer = time;
            self.events.push(Reverse((time, index, None)));
        }
    }

    fn step(&mut self, end: Tick) -> bool {
        if self.events.peek().is_none_or(|Reverse((time, ..))| *time > end) {
            return false;
        }
        let Reverse((now, index, packet)) = self.events.pop().unwrap();
        let host = &mut self.hosts[index];
        self.now = now;
        match packet {
            _ if host.dead => return true,
            Some(packet) => {
                let shard = self.rng.random_range(0..host.shards.len());
                let (Packet { from, bytes }, outbox) = (*packet, &mut self.outbox);
                host.shards[shard].handle_datagram(
                    now,
                    SOCKETS[Family::of(from)],
                    from,
                    &bytes,
                    outbox,
                );
            }
            None if host.timer == now => host.timer = Tick::NEVER,
            None => return true,
        }
        let deadline = host.shards[0].turn(now, &mut self.outbox);
        while let Some((ticket, outcome)) = host.shards[0].poll_outcome() {
            self.finished.insert((index, ticket), (now, outcome));
        }
        let sources = host.addresses;
        let sent: Vec<_> =
            self.outbox.datagrams().map(|(train, bytes)| (train.to, bytes.to_vec())).collect();
        self.outbox.clear();
        for (to, bytes) in sent {
            self.send(sources[Family::of(to)].expect("it serves that family"), to, bytes);
        }
        self.wake(index, deadline.max(now));
        true
    }
}

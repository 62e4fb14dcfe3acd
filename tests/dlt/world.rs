//! One relay and its peers, joined in memory and run on virtual time.

use std::net::SocketAddr;
use std::ops::{Index, IndexMut};
use std::time::Duration;

use bruit::counters::Counters;
use bruit::dlt::forge::{Forge, transfer};
use bruit::dlt::wire::{Block, BlockId, Message};
use bruit::dlt::{Chain, Command, Config, Now, PeerId, Relay, RollingChain, Status};
use bruit::gossip;
use bruit::time::Tick;

use crate::strict::Strict;

/// The wall clock when a world begins. It is after every block that the tests make.
pub const START: u32 = 1_790_000_000;

/// A validator whose chain began long enough ago.
pub fn forge() -> Forge {
    Forge::new("ann", START - 1_000_000)
}

pub fn extend(forge: &mut Forge, count: usize) -> Vec<Vec<u8>> {
    (0..count).map(|_| forge.quick_block(&[])).collect()
}

/// Blocks of 124 kB.
pub fn extend_large(forge: &mut Forge, count: usize) -> Vec<Vec<u8>> {
    let load = [1, 2].map(|amount| transfer(BlockId::default(), START, amount, 62_000));
    (0..count).map(|_| forge.quick_block(&load)).collect()
}

fn chain_of(config: &Config, blocks: &[Vec<u8>]) -> Box<dyn Chain> {
    let mut chain = RollingChain::open(config, None).unwrap();
    blocks.iter().for_each(|bytes| chain.append(&Block::parse(bytes).unwrap()).unwrap());
    Box::new(chain)
}

pub struct Remote {
    pub node: Strict,
    pub address: SocketAddr,
    pub connection: Option<PeerId>,
    /// The connection that it made in return.
    pub return_connection: Option<PeerId>,
    /// Whether a dial succeeds. `None` lets it hang.
    pub answers: Option<bool>,
    /// Whether it has stopped reading.
    pub is_stalled: bool,
    /// When it was dialled, in seconds.
    pub dials: Vec<u32>,
}

pub struct World {
    pub relay: Relay,
    pub now: Now,
    pub remotes: Vec<Remote>,
    /// Subject, key and payload of what the relay has published.
    pub published: Vec<[Vec<u8>; 3]>,
    /// The most bytes that reach the relay in one read.
    pub read_size: usize,
}

impl World {
    /// A relay whose seeds are `upstreams`, after it has done all that it can at once.
    pub fn new(upstreams: Vec<Strict>) -> Self {
        Self::with(Config::default(), upstreams)
    }

    pub fn with(config: Config, upstreams: Vec<Strict>) -> Self {
        let chain = RollingChain::open(&config, None).unwrap();
        Self::on(Box::new(chain), config, upstreams)
    }

    pub fn on(chain: Box<dyn Chain>, config: Config, upstreams: Vec<Strict>) -> Self {
        let seed = upstreams.len() as u64;
        Self::seeded(chain, config, upstreams, seed)
    }

    fn seeded(
        chain: Box<dyn Chain>,
        mut config: Config,
        upstreams: Vec<Strict>,
        seed: u64,
    ) -> Self {
        let address = |index| SocketAddr::from(([198, 51, 100 + index as u8, 1], 2001));
        config.dlt_seed = (0..upstreams.len()).map(|index| address(index).into()).collect();
        let now = Now { tick: Tick::ZERO, unix: START };
        let relay = Relay::new(&config, chain, now, seed).unwrap();
        let mut world =
            Self { relay, now, remotes: Vec::new(), published: Vec::new(), read_size: 60_001 };
        for (index, node) in upstreams.into_iter().enumerate() {
            world.listen(node, address(index));
        }
        world.relay.handle_timeout(now);
        world.run();
        world
    }

    /// A relay that starts with `blocks` in its log, as after a restart.
    pub fn restarted(config: Config, blocks: &[Vec<u8>], upstreams: Vec<Strict>) -> Self {
        Self::on(chain_of(&config, blocks), config, upstreams)
    }

    /// A relay with `blocks` in its log and no upstream. Those of one cluster need different seeds.
    pub fn member(config: Config, blocks: &[Vec<u8>], seed: u64) -> Self {
        Self::seeded(chain_of(&config, blocks), config, Vec::new(), 100 + seed)
    }

    /// Adds a node that the relay may dial.
    pub fn listen(&mut self, node: Strict, address: SocketAddr) -> usize {
        let (connection, dials) = (None, Vec::new());
        self.remotes.push(Remote {
            node,
            address,
            connection,
            return_connection: None,
            answers: Some(true),
            is_stalled: false,
            dials,
        });
        self.remotes.len() - 1
    }

    /// Adds a node that dials the relay, from an address of its own.
    pub fn accept(&mut self, node: Strict) -> usize {
        self.accept_from(node, SocketAddr::from(([203, 0, 113, self.remotes.len() as u8], 50_000)))
    }

    pub fn accept_from(&mut self, node: Strict, address: SocketAddr) -> usize {
        let index = self.listen(node, address);
        self.redial(index);
        index
    }

    pub fn redial(&mut self, index: usize) {
        let remote = &mut self.remotes[index];
        remote.connection = self.relay.handle_accepted(self.now, remote.address);
        remote.node.connect();
        self.run();
    }

    /// Has an upstream dial the relay too.
    pub fn dial_back(&mut self, index: usize) {
        let remote = &mut self.remotes[index];
        let from = SocketAddr::new(remote.address.ip(), 50_000);
        remote.return_connection = self.relay.handle_accepted(self.now, from);
        remote.node.on_dialled(Strict::connect);
        self.run();
    }

    pub fn hang_up(&mut self, index: usize) {
        let peer = self.remotes[index].connection.take().unwrap();
        self.relay.handle_closed(self.now, peer, "closed");
        self.run();
    }

    pub fn is_connected(&self, index: usize) -> bool {
        self.remotes[index].connection.is_some()
    }

    /// Moves bytes until nobody has more to say.
    pub fn run(&mut self) {
        for _ in 0..10_000 {
            if !self.step() {
                return;
            }
        }
        panic!("the exchange never ends");
    }

    fn step(&mut self) -> bool {
        let mut has_moved = false;
        while let Some(command) = self.relay.poll_command() {
            has_moved = true;
            self.obey(command);
        }
        for remote in &mut self.remotes {
            remote.node.unix = self.now.unix;
            let mut exchange = |node: &mut Strict, peer| {
                let output = std::mem::take(&mut node.link.output);
                output
                    .chunks(self.read_size)
                    .for_each(|read| self.relay.handle_bytes(self.now, peer, read));
                let mut input = Vec::new();
                if !remote.is_stalled && self.relay.has_output(peer) {
                    self.relay.poll_transmit(self.now, peer, &mut input);
                    node.receive(&input);
                }
                has_moved |= !output.is_empty() || !input.is_empty();
            };
            if let Some(peer) = remote.connection {
                exchange(&mut remote.node, peer);
            }
            if let Some(peer) = remote.return_connection {
                remote.node.on_dialled(|node| exchange(node, peer));
            }
        }
        self.relay.poll_backbone(|messages| {
            self.published
                .extend(messages.map(|it| [it.subject, it.key, it.payload].map(Vec::from)));
        });
        has_moved
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Dial(peer, target) => {
                let remote = self.remotes.iter_mut().find(|it| it.address.to_string() == target);
                let remote = remote.unwrap_or_else(|| panic!("the relay dialled {target}"));
                remote.dials.push(self.now.unix - START);
                match remote.answers {
                    Some(true) => {
                        remote.connection = Some(peer);
                        remote.node.connect();
                        self.relay.handle_connected(self.now, peer, remote.address);
                    }
                    Some(false) => self.relay.handle_closed(self.now, peer, "refused"),
                    None => {}
                }
            }
            Command::Close(peer, farewell) => {
                for remote in self.remotes.iter_mut().filter(|it| it.connection == Some(peer)) {
                    remote.connection = None;
                    remote.node.receive(&farewell);
                }
                for remote in &mut self.remotes {
                    if remote.return_connection.take_if(|it| *it == peer).is_some() {
                        remote.node.dialled = None;
                    }
                }
            }
        }
    }

    pub fn wait(&mut self, seconds: u32) {
        for _ in 0..seconds {
            self.now =
                Now { tick: self.now.tick + Duration::from_secs(1), unix: self.now.unix + 1 };
            self.relay.handle_timeout(self.now);
            self.run();
        }
    }

    pub fn send(&mut self, from: usize, message: &Message<'_>) {
        self[from].send(message);
        self.run();
    }

    pub fn send_block(&mut self, from: usize, block: &[u8]) {
        self[from].push(block);
        self.run();
    }

    pub fn send_transaction(&mut self, from: usize, transaction: &[u8]) {
        self[from].send_transaction(transaction);
        self.run();
    }

    pub fn produce(&mut self, at: usize, block: &[u8]) {
        self[at].produce(block);
        self.run();
    }

    /// Hands the relay a message from the other relays.
    pub fn deliver(&mut self, subject: &[u8], key: &[u8], payload: &[u8]) {
        let message = gossip::Message::new(str::from_utf8(subject).unwrap(), payload);
        self.relay.handle_backbone(self.now, &message.with_key(key));
        self.run();
    }

    pub fn status(&self) -> Status {
        self.relay.status()
    }

    pub fn head(&self) -> BlockId {
        BlockId(hex::decode(self.status().head_id).unwrap().try_into().unwrap())
    }

    /// A counter, or a reason for drops.
    pub fn count(&self, name: &str) -> u64 {
        let mut counts = Vec::new();
        self.relay.read_into(&mut counts);
        let found = counts.iter().find(|count| match &count.label {
            Some((_, reason)) => reason == name,
            None => count.name == format!("dlt_{name}"),
        });
        found.expect("the counter exists").value
    }

    #[track_caller]
    pub fn assert_blameless(&self) {
        for (index, remote) in self.remotes.iter().enumerate() {
            assert_eq!(remote.node.offences, [""; 0], "at peer {index}");
        }
    }
}

impl Index<usize> for World {
    type Output = Strict;

    fn index(&self, index: usize) -> &Strict {
        &self.remotes[index].node
    }
}

impl IndexMut<usize> for World {
    fn index_mut(&mut self, index: usize) -> &mut Strict {
        &mut self.remotes[index].node
    }
}

/// Delivers what each relay has published to the others, each key once, until all are silent.
/// Returns how many bytes they published.
pub fn gossip(worlds: &mut [&mut World]) -> usize {
    let (mut bytes, mut keys) = (0, std::collections::HashSet::new());
    while worlds.iter().any(|world| !world.published.is_empty()) {
        for from in 0..worlds.len() {
            for [subject, key, payload] in &std::mem::take(&mut worlds[from].published) {
                bytes += payload.len();
                if !keys.insert((subject.clone(), key.clone())) {
                    continue;
                }
                for (_, to) in worlds.iter_mut().enumerate().filter(|(to, _)| *to != from) {
                    to.deliver(subject, key, payload);
                }
            }
        }
    }
    bytes
}

/// A relay in FORWARD on a chain of `length` blocks. Peer 0 is its upstream.
pub fn synced(config: Config, length: usize) -> (World, Forge, Vec<Vec<u8>>) {
    let mut forge = forge();
    let blocks = extend(&mut forge, length);
    (World::with(config, vec![Strict::holding(&blocks)]), forge, blocks)
}

//! The peers that have announced one infohash.

use std::net::{IpAddr, SocketAddr};

use smallvec::SmallVec;

use super::Id;
use super::address::{Family, with_compact};
use super::krpc::Refusal;
use super::store::Stored;
use crate::time::Tick;

/// Beyond this the Bloom filters of a scrape are saturated.
const MAX_PEERS: usize = 6000;
pub(super) const FILTER_LEN: usize = 256;

#[derive(Clone, Copy, Debug)]
pub(super) struct Peer {
    ip: IpAddr,
    port: u16,
    seed: bool,
    /// Hashed on arrival, so that a scrape of a large swarm stays cheap.
    filter_bits: [u16; 2],
    expires: Tick,
}

impl Peer {
    pub fn new(address: SocketAddr, seed: bool, expires: Tick) -> Self {
        let Id(hash) = with_compact(address, |bytes| Id::digest(&[&bytes[..bytes.len() - 2]]));
        let filter_bits = [0, 2].map(|at| u16::from_le_bytes([hash[at], hash[at + 1]]) % 2048);
        Self { ip: address.ip(), port: address.port(), seed, filter_bits, expires }
    }
}

/// One peer for each IP address, sorted, which puts IPv4 first.
#[derive(Clone, Debug)]
pub(super) struct Swarm(SmallVec<[Peer; 1]>);

impl Swarm {
    pub fn new(first: Peer) -> Self {
        Self([first].into())
    }

    pub fn announce(&mut self, peer: Peer, may_grow: bool) -> Result<(), Refusal> {
        match self.0.binary_search_by_key(&peer.ip, |each| each.ip) {
            Ok(at) => self.0[at] = peer,
            Err(at) if may_grow && self.0.len() < MAX_PEERS => self.0.insert(at, peer),
            Err(_) => return Err(Refusal::FULL),
        }
        Ok(())
    }

    /// Whether an announce from `ip` would be refused for the swarm's size.
    pub fn is_closed_to(&self, ip: IpAddr) -> bool {
        self.0.len() >= MAX_PEERS && self.0.binary_search_by_key(&ip, |each| each.ip).is_err()
    }

    /// Up to `count` peers, spread evenly over the swarm from a place that `random` picks.
    pub fn pick(
        &self,
        now: Tick,
        family: Family,
        skip_seeds: bool,
        count: usize,
        random: u32,
    ) -> impl Iterator<Item = SocketAddr> {
        let peers: [&[Peer]; 2] =
            self.0.split_at(self.0.partition_point(|each| each.ip.is_ipv4())).into();
        let peers = peers[family];
        let stride = (peers.len() / count.max(1)).max(1);
        let (head, tail) = peers.split_at(random as usize % peers.len().max(1));
        // Later passes make up for those that the first had to leave out.
        (0..stride)
            .flat_map(move |pass| tail.iter().chain(head).skip(pass).step_by(stride))
            .filter(move |peer| peer.expires > now && !(skip_seeds && peer.seed))
            .map(|peer| SocketAddr::new(peer.ip, peer.port))
            .take(count)
    }

    /// The Bloom filters of BEP 33: of the downloaders, then of the seeds.
    pub fn scrape(&self, now: Tick) -> [[u8; FILTER_LEN]; 2] {
        let mut filters = [[0; FILTER_LEN]; 2];
        for peer in self.0.iter().filter(|peer| peer.expires > now) {
            for bit in peer.filter_bits {
                filters[usize::from(peer.seed)][usize::from(bit / 8)] |= 1 << (bit % 8);
            }
        }
        filters
    }
}

impl Stored for Swarm {
    fn heap_bytes(&self) -> usize {
        // A quarter more, for the allocator's rounding and the blocks that growth left behind.
        if self.0.spilled() { self.0.capacity() * size_of::<Peer>() * 5 / 4 } else { 0 }
    }

    fn retain(&mut self, now: Tick) -> bool {
        self.0.retain(|peer| peer.expires > now);
        if self.0.len() <= self.0.capacity() / 4 {
            self.0.shrink_to_fit();
        }
        !self.0.is_empty()
    }
}

//! What the shards of one DHT node have in common.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use crossbeam::queue::ArrayQueue;
use rand::{Rng, RngExt};
use serde::{Deserialize, Serialize};

use super::address::{Family, Scope, is_unicast};
use super::krpc::MAX_DATAGRAM;
use super::limit::{AddressLimit, ByteLimit};
use super::shelf::Shelved;
use super::snapshot::Snapshot;
use super::store::Store;
use super::swarm::Swarm;
use super::token::Tokens;
use super::{Config, Contact, Id, Identity, Saved};

const FORWARDED_REPLIES: usize = 256;
const FORWARDED_SIGHTINGS: usize = 1024;

/// A node that has sent a query.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sighting {
    pub contact: Contact,
    pub offers_long_id: bool,
}

pub(super) struct Forwarded {
    pub from: SocketAddr,
    pub len: usize,
    pub bytes: [u8; MAX_DATAGRAM],
}

/// What other shards pass to the one that keeps the table.
pub(super) struct Mailbox {
    pub replies: ArrayQueue<Forwarded>,
    pub sightings: ArrayQueue<Sighting>,
}

/// One DHT node: its identity, its stores and limits, and the latest copy of its table.
pub struct Shared {
    pub(super) config: Config,
    pub(super) identity: Identity,
    /// The address that each family is served on.
    pub(super) bound: [Option<SocketAddr>; 2],
    pub(super) tokens: Tokens,
    pub(super) swarms: Store<Swarm>,
    pub(super) items: Store<Shelved>,
    pub(super) address_limit: Option<AddressLimit>,
    pub(super) byte_limit: Option<ByteLimit>,
    pub(super) mailbox: Option<Mailbox>,
    /// The contacts of the last run.
    pub(super) remembered: Vec<Contact>,
    snapshots: Mutex<[Arc<Snapshot>; 2]>,
    version: AtomicU64,
}

/// The state of a DHT node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// Its routing tables, one for each address family that it serves.
    pub tables: Vec<TableStatus>,
    /// Its 256-bit id in hex, if it offers one.
    pub id2: Option<String>,
    /// The infohashes that it holds peers for.
    pub info_hashes: usize,
    /// The memory that those peers are charged.
    pub peer_bytes: usize,
    /// The items that it holds.
    pub items: usize,
    /// The memory that those items are charged.
    pub item_bytes: usize,
}

/// The state of one routing table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TableStatus {
    /// Where the node listens.
    pub address: SocketAddr,
    /// The global address at which others see it, once that is known.
    pub external: Option<IpAddr>,
    /// Its id.
    pub id: Id,
    /// How many buckets the table has.
    pub buckets: usize,
    /// How many good contacts they hold.
    pub contacts: usize,
    /// How many of those have proven a 256-bit id.
    pub proven: usize,
}

impl Shared {
    /// A node on the addresses in `config`, whose ports must be the real ones, run by `shards`
    /// shards. Its secrets are drawn from `rng`.
    pub fn new(config: &Config, saved: Saved, shards: usize, rng: &mut impl Rng) -> Arc<Self> {
        let bound = Family::BOTH.map(|family| {
            let dual_stack = config.dht.filter(|dht| dht.is_ipv6() && dht.ip().is_unspecified());
            let mut addresses = config.dht.into_iter().chain(config.dht_ipv6);
            addresses.find(|address| Family::of(*address) == family).or(dual_stack)
        });
        let snapshots = Family::BOTH.map(|family| {
            let remembered = saved.external.iter().map(|ip| SocketAddr::new(*ip, 1));
            let external = (bound[family].into_iter().chain(remembered))
                .filter(|address| Family::of(*address) == family && is_unicast(*address))
                .map(|address| address.ip())
                .find(|ip| Scope::of(*ip) == Scope::Global);
            let mut snapshot = Snapshot::new(family, saved.identity.id(external), Vec::new());
            snapshot.external = external;
            Arc::new(snapshot)
        });
        let mut hasher = || {
            let [a, b, c, d] = rng.random();
            ahash::RandomState::with_seeds(a, b, c, d)
        };
        Arc::new(Self {
            swarms: Store::new(config.dht_peer_bytes.0, hasher()),
            items: Store::new(config.dht_item_bytes.0, hasher()),
            address_limit: config.dht_rate_limit.map(|rate| AddressLimit::new(rate, hasher())),
            byte_limit: config.dht_reply_limit.map(|limit| ByteLimit::new(limit.0)),
            tokens: Tokens { key: rng.random() },
            mailbox: (shards > 1).then(|| Mailbox {
                replies: ArrayQueue::new(FORWARDED_REPLIES),
                sightings: ArrayQueue::new(FORWARDED_SIGHTINGS),
            }),
            config: config.clone(),
            identity: saved.identity,
            remembered: saved.contacts,
            bound,
            snapshots: Mutex::new(snapshots),
            version: AtomicU64::new(0),
        })
    }

    /// How the node stands.
    pub fn status(&self) -> Status {
        let table = |(address, snapshot): (Option<SocketAddr>, Arc<Snapshot>)| {
            Some(TableStatus {
                address: address?,
                external: snapshot.external,
                id: snapshot.own_id,
                buckets: snapshot.hungry.len(),
                contacts: snapshot.len(),
                proven: snapshot.proven,
            })
        };
        Status {
            tables: self.bound.into_iter().zip(self.snapshots()).filter_map(table).collect(),
            id2: self.long_id().map(hex::encode),
            info_hashes: self.swarms.len(),
            peer_bytes: self.swarms.used_bytes(),
            items: self.items.len(),
            item_bytes: self.items.used_bytes(),
        }
    }

    /// What to start from next time. A node that reaches nobody keeps the contacts it began with.
    pub fn saved(&self) -> Saved {
        let snapshots = self.snapshots();
        let mut contacts: Vec<_> = snapshots.iter().flat_map(|each| each.contacts()).collect();
        if contacts.is_empty() {
            contacts.clone_from(&self.remembered);
        }
        let external = snapshots.iter().filter_map(|each| each.external).collect();
        Saved { identity: self.identity.clone(), external, contacts }
    }

    pub(super) fn long_id(&self) -> Option<&[u8; 32]> {
        self.config.dht_dual_id.then(|| self.identity.long_id())
    }

    pub(super) fn snapshots(&self) -> [Arc<Snapshot>; 2] {
        self.snapshots.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub(super) fn publish(&self, family: Family, snapshot: Snapshot) {
        let snapshot = Arc::new(snapshot);
        self.snapshots.lock().unwrap_or_else(PoisonError::into_inner)[family] = snapshot;
        self.version.fetch_add(1, Ordering::Release);
    }

    /// Brings a shard's copies up to date, unless that would mean waiting.
    #[inline]
    pub(super) fn refresh(&self, copies: &mut [Arc<Snapshot>; 2], copied_version: &mut u64) {
        let version = self.version.load(Ordering::Acquire);
        if version != *copied_version
            && let Ok(snapshots) = self.snapshots.try_lock()
        {
            copies.clone_from(&snapshots);
            *copied_version = version;
        }
    }
}

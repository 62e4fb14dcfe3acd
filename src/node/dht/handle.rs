//! The DHT as programs use it.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender, TrySendError};
use std::thread;

use crate::dht::{
    Config, Contact, Id, Identity, Item, Outcome, Pong, Refused, Request, Samples, Shared, Status,
};
use crate::io::{self, Backend, Setup, Waker};
use crate::node::config::invalid;
use crate::node::{Error, HostPort};
use crate::shard::dht::{DhtService, Order};
use crate::shard::system_lookup;

/// Why a DHT request failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DhtError {
    /// No node answered.
    #[error("no DHT node answered")]
    NoAnswer,
    /// A node answered with an error. For a write, either none took it or one holds a version that
    /// it may not replace.
    #[error("refused with {0}")]
    Refused(Refused),
    /// The node answered, but does not offer samples.
    #[error("the node does not offer samples")]
    Unsupported,
    /// Thousands of requests are waiting already.
    #[error("too many DHT requests are waiting")]
    Busy,
    /// The relay that the handle came from has shut down.
    #[error("the DHT node has stopped")]
    Stopped,
}

/// A handle to a DHT node: a relay's, from [`Node::dht`](crate::node::Node::dht), or one of its own.
///
/// Each call blocks until its lookup ends, which is within 30 s, or 60 s for a write. Clones are
/// cheap, and calls from many threads run side by side.
///
/// ```
/// use bruit::dht::{Config, Item};
/// use bruit::node::Dht;
///
/// let mut config = Config::default();
/// config.dht = Some("127.0.0.1:0".parse()?);
/// let router = Dht::start(&config)?;
///
/// let client = Dht::connect(&[router.status().tables[0].address.into()])?;
/// let item = Item::from_bytes(b"hello")?;
/// client.put(&item, None)?;
/// assert_eq!(client.get(item.target())?, Some(item));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Dht(Arc<Line>);

/// The fields are dropped in order, so the node wakes to find that no more orders can come.
struct Line {
    shared: Arc<Shared>,
    orders: SyncSender<Order>,
    bell: Bell,
}

struct Bell(Waker);

impl Drop for Bell {
    fn drop(&mut self) {
        self.0.wake();
    }
}

impl std::fmt::Debug for Dht {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Dht").field(&self.status()).finish()
    }
}

impl Dht {
    pub(super) fn new(shared: Arc<Shared>, orders: SyncSender<Order>, waker: Waker) -> Self {
        Self(Arc::new(Line { shared, orders, bell: Bell(waker) }))
    }

    /// Starts a read-only node on a free port, which asks the DHT that `bootstrap` belongs to.
    pub fn connect(bootstrap: &[HostPort]) -> Result<Self, Error> {
        let on = |address: SocketAddr| {
            let dht_bootstrap = bootstrap.to_vec();
            Self::start(&Config {
                dht: Some(address),
                dht_bootstrap,
                dht_read_only: true,
                ..Config::default()
            })
        };
        // A host may have no IPv6.
        on((Ipv6Addr::UNSPECIFIED, 0).into()).or_else(|_| on((Ipv4Addr::UNSPECIFIED, 0).into()))
    }

    /// Starts a DHT node with no relay around it, on a thread of its own. It has a new id, stores
    /// nothing on disk, and stops when the last handle is dropped.
    pub fn start(config: &Config) -> Result<Self, Error> {
        config.check()?;
        if config.dht.is_none() {
            return Err(invalid("dht", "must name the address to listen on").into());
        }
        let mut config = config.clone();
        // It starts at once and works on every host.
        let io = io::Config { io: Backend::Epoll, ..io::Config::default() };
        let mut setup = Setup::new(&io)?;
        let sockets = super::bind(&mut config, 1, &io)?.into_iter().flatten();
        let sockets: Vec<_> = sockets.map(|socket| setup.add_udp(socket)).collect();
        let (mut rng, waker) = (rand::rng(), setup.waker());
        let shared = Shared::new(&config, Identity::generate(&mut rng).into(), 1, &mut rng);
        let names = super::bootstrap_names(&config, &system_lookup(), setup.waker())?;
        let (service, orders) =
            DhtService::keeper(shared.clone(), super::by_family(&sockets), names, setup.waker());

        let (failed, failure) = mpsc::sync_channel(1);
        let run = move || match setup.start() {
            Ok(driver) => {
                drop(failed);
                if let Err(error) = service.run_alone(driver) {
                    tracing::error!(%error, "the DHT node has stopped");
                }
            }
            Err(error) => drop(failed.send(error)),
        };
        thread::Builder::new()
            .name("bruit-dht".to_owned())
            .spawn(run)
            .map_err(Error::during("start a thread"))?;
        failure.recv().map_or(Ok(Self::new(shared, orders, waker)), |error| Err(error.into()))
    }

    /// The node's addresses, ids, tables and stores.
    pub fn status(&self) -> Status {
        self.0.shared.status()
    }

    /// Asks one node whether it is there.
    pub fn ping(&self, node: SocketAddr) -> Result<Pong, DhtError> {
        self.run(Request::Ping(canonical(node)))?.pong.ok_or(DhtError::NoAnswer)
    }

    /// Asks one node for some of the infohashes that it holds peers for.
    pub fn sample(&self, node: SocketAddr) -> Result<Samples, DhtError> {
        self.run(Request::Sample(canonical(node)))?.samples.ok_or(DhtError::Unsupported)
    }

    /// The live nodes closest to `target`: up to eight of each address family, closest first.
    pub fn find_node(&self, target: Id) -> Result<Vec<Contact>, DhtError> {
        Ok(self.run(Request::FindNode(target))?.closest)
    }

    /// The peers that have announced `info_hash`.
    pub fn get_peers(&self, info_hash: Id) -> Result<Vec<SocketAddr>, DhtError> {
        Ok(self.run(Request::GetPeers(info_hash))?.peers.into_iter().collect())
    }

    /// Announces this host as a peer of `info_hash`, on `port` or else the DHT's own. Returns the
    /// nodes that took it. They forget it in half an hour or so, so repeat it every 15 minutes.
    pub fn announce(&self, info_hash: Id, port: Option<u16>) -> Result<Vec<Contact>, DhtError> {
        stored_on(self.run(Request::Announce(info_hash, port))?)
    }

    /// The immutable item whose hash is `target`, or the mutable one there that has no salt.
    pub fn get(&self, target: Id) -> Result<Option<Item>, DhtError> {
        Ok(self.run(Request::Get(target, Vec::new()))?.item)
    }

    /// The newest version of the mutable item of a public key and salt.
    pub fn get_mutable(&self, key: &[u8; 32], salt: &[u8]) -> Result<Option<Item>, DhtError> {
        let outcome = self.run(Request::Get(Item::mutable_target(key, salt), salt.to_vec()))?;
        Ok(outcome.item.filter(|item| item.signed().is_some()))
    }

    /// Stores an item, and returns the nodes that took it. With `cas`, a node that holds any other
    /// sequence number refuses. Nodes may forget an item after two hours, so repeat it hourly.
    pub fn put(&self, item: &Item, cas: Option<i64>) -> Result<Vec<Contact>, DhtError> {
        stored_on(self.run(Request::Put(item.clone(), cas))?)
    }

    pub(super) fn run(&self, request: Request) -> Result<Outcome, DhtError> {
        let (answer, answered) = mpsc::sync_channel(1);
        self.0.orders.try_send(Order { request, answer }).map_err(|error| match error {
            TrySendError::Full(_) => DhtError::Busy,
            TrySendError::Disconnected(_) => DhtError::Stopped,
        })?;
        self.0.bell.0.wake();
        let outcome = answered.recv().map_err(|_| DhtError::Stopped)?.ok_or(DhtError::Busy)?;
        if outcome.closest.is_empty() { Err(failure(outcome)) } else { Ok(outcome) }
    }
}

fn failure(outcome: Outcome) -> DhtError {
    outcome.refused.map_or(DhtError::NoAnswer, DhtError::Refused)
}

fn stored_on(outcome: Outcome) -> Result<Vec<Contact>, DhtError> {
    if outcome.stored_on.is_empty() || outcome.refused.as_ref().is_some_and(Refused::is_conflict) {
        return Err(failure(outcome));
    }
    Ok(outcome.stored_on)
}

fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

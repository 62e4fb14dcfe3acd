//! The DHT node of a relay: its ports, its place on the shards, and its file.

mod handle;
mod seeds;

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::config::invalid;
use super::faces::Site;
use super::{Config, Error, HostPort, secrets};
use crate::dht::{self, Identity, Saved, Shared};
use crate::io::{SocketId, Udp, Waker, socket};
use crate::settings::Invalid;
use crate::shard::dht::{DhtService, Signer};
use crate::shard::{Lookup, Names};
pub use handle::{Dht, DhtError};
pub(super) use seeds::Discovery;

const FILE: &str = "dht.json";
const SAVE_INTERVAL: Duration = Duration::from_mins(5);
/// The shard that keeps the routing table.
const KEEPER: usize = 0;

pub(super) fn check(config: &Config) -> Result<(), Invalid> {
    config.dht.check()?;
    if config.dht.dht_seeds && config.node.key_file.is_none() {
        return Err(invalid(
            "dht_seeds",
            "needs --key-file, from which the cluster's name in the DHT follows",
        ));
    }
    Ok(())
}

fn bootstrap_names(config: &dht::Config, lookup: &Lookup, waker: Waker) -> Result<Names, Error> {
    let names: Vec<_> = config.dht_bootstrap.iter().map(HostPort::to_string).collect();
    Names::new(&names, lookup, &[waker]).map_err(Error::during("start a thread"))
}

/// Binds each of the DHT's addresses on every shard, and puts the real ports into `config`.
fn bind(
    config: &mut dht::Config,
    shards: usize,
    io: &crate::io::Config,
) -> Result<Vec<Vec<Udp>>, Error> {
    let mut by_shard: Vec<Vec<Udp>> = std::iter::repeat_with(Vec::new).take(shards).collect();
    for address in [&mut config.dht, &mut config.dht_ipv6].into_iter().flatten() {
        for (sockets, socket) in by_shard.iter_mut().zip(socket::listen_udp(*address, shards, io)?)
        {
            *address = socket.local_addr();
            sockets.push(socket);
        }
    }
    Ok(by_shard)
}

/// The sockets for IPv4 and IPv6, given the one or two that [`bind`] made.
fn by_family(sockets: &[SocketId]) -> [SocketId; 2] {
    [sockets[0], sockets[sockets.len() - 1]]
}

/// What a relay's DHT node keeps outside the shards.
pub(super) struct Face {
    pub handle: Dht,
    pub discovery: Option<Discovery>,
    _saver: Option<Saver>,
}

impl Face {
    pub fn install(site: &mut Site<'_>) -> Result<Option<Self>, Error> {
        let mut config = site.config.dht.clone();
        if config.dht.is_none() {
            return Ok(None);
        }
        let sockets = bind(&mut config, site.shards.count(), &site.config.io)?;
        site.addresses.dht = config.dht;
        let directory = site.config.node.data_dir.as_deref();
        let saved = directory.map(|path| load(path).map_err(unusable(path))).transpose()?;
        let saved = saved.flatten().unwrap_or_else(|| Identity::generate(&mut rand::rng()).into());
        // Each shard, and its signer.
        let shared = Shared::new(&config, saved, 2 * sockets.len(), &mut rand::rng());
        let start_saver = |path| Saver::start(path, shared.clone()).map_err(unusable(path));
        let saver = directory.map(start_saver).transpose()?;

        let wakers = site.shards.wakers();
        let waker = wakers[KEEPER].clone();
        let signer = |shard: usize| {
            Signer::start(shared.clone(), wakers[shard].clone(), waker.clone())
                .map_err(Error::during("start a thread"))
        };
        let mut claim = |(shard, sockets): (usize, Vec<Udp>)| -> Vec<SocketId> {
            sockets.into_iter().map(|socket| site.shards.claim_udp(shard, socket)).collect()
        };
        let sockets: Vec<_> = sockets.into_iter().enumerate().map(&mut claim).collect();
        let names = bootstrap_names(&config, site.lookup, waker.clone())?;
        let (keeper, orders) =
            DhtService::keeper(shared.clone(), by_family(&sockets[KEEPER]), names, waker.clone());
        site.shards.install(KEEPER, keeper.with_signer(signer(KEEPER)?));
        for shard in (0..sockets.len()).filter(|shard| *shard != KEEPER) {
            let service = DhtService::new(shared.clone(), waker.clone());
            site.shards.install(shard, service.with_signer(signer(shard)?));
        }

        let handle = Dht::new(shared, orders, waker);
        let port = site.config.node.advertised(site.addresses.listen).port();
        let discovery = config
            .dht_seeds
            .then(|| Discovery::start(handle.clone(), &site.config.gossip.cluster, port));
        let discovery = discovery.transpose().map_err(Error::during("start a thread"))?;
        Ok(Some(Self { handle, discovery, _saver: saver }))
    }
}

fn unusable(directory: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error::DataDir {
        path: directory.to_owned(),
        cause: io::Error::new(cause.kind(), format!("{FILE}: {cause}")),
    }
}

fn load(directory: &Path) -> io::Result<Option<Saved>> {
    match secrets::read_text(&directory.join(FILE)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        text => Saved::from_json(&text?).map(Some).map_err(io::Error::other),
    }
}

/// Writes the node's file at the start, every few minutes, and when it is dropped.
struct Saver {
    stop: mpsc::Sender<()>,
    thread: Option<JoinHandle<()>>,
}

impl Saver {
    fn start(directory: &Path, shared: Arc<Shared>) -> io::Result<Self> {
        let directory = directory.to_owned();
        let save = move || secrets::write_private(&directory.join(FILE), &shared.saved().to_json());
        save()?;
        let (stop, stopped) = mpsc::channel();
        let thread = thread::Builder::new().name("bruit-dht-save".to_owned()).spawn(move || {
            loop {
                let is_last = stopped.recv_timeout(SAVE_INTERVAL) != Err(RecvTimeoutError::Timeout);
                if let Err(error) = save() {
                    tracing::warn!(%error, "cannot save the DHT's contacts");
                }
                if is_last {
                    return;
                }
            }
        })?;
        Ok(Self { stop, thread: Some(thread) })
    }
}

impl Drop for Saver {
    fn drop(&mut self) {
        // Both fail only if the thread has panicked, which was reported where it happened.
        let _ = self.stop.send(());
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

//! Seeds found through the DHT.
//!
//! A relay announces its gossip port under an infohash derived from each cluster key, and takes the
//! other peers there as seeds. Anyone who sees the infohash can add to them, but a seed without the
//! key gets no further than a failed handshake.

use std::io;
use std::net::SocketAddr;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use rand::seq::SliceRandom;

use super::Dht;
use crate::dht::{Id, Request};
use crate::gossip::Keyring;
use crate::health::Backoff;
use crate::shard::Lookup;

/// Quick at first, for relays that start together, and later often enough not to be forgotten.
const ROUNDS: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_mins(5), 0.2);
/// Stands for the DHT among the names of seeds. No `HOST:PORT` looks like it.
const NAME: &str = "the DHT";
const MAX_SEEDS: usize = 32;
const FIRST_SEEDS_PATIENCE: Duration = Duration::from_secs(60);

#[derive(Default)]
struct Found {
    seeds: Mutex<Vec<SocketAddr>>,
    changed: Condvar,
}

/// The thread that announces and looks. It ends when this is dropped.
pub struct Discovery {
    cluster: String,
    names: mpsc::Sender<Vec<Id>>,
    found: Arc<Found>,
}

impl Discovery {
    pub fn start(dht: Dht, cluster: &str, port: u16) -> io::Result<Self> {
        let ((names, new_names), found) = (mpsc::channel(), Arc::<Found>::default());
        let shared = found.clone();
        let run = move || discover(&dht, port, &new_names, &shared);
        thread::Builder::new().name("bruit-dht-seeds".to_owned()).spawn(run)?;
        Ok(Self { cluster: cluster.to_owned(), names, found })
    }

    /// Announces and looks under `keys` from now on.
    pub fn follow(&self, keys: &Keyring) {
        let purpose = format!("dht seeds of {}", self.cluster);
        let secrets = keys.keys().iter().map(|key| key.derive(&purpose));
        // It fails only if the thread has panicked, which was reported where it happened.
        let _ = self
            .names
            .send(secrets.map(|secret| Id(std::array::from_fn(|at| secret[at]))).collect());
    }

    /// Adds the DHT to the `names` of seeds, and returns `others`, extended to resolve it.
    pub fn extend(&self, names: &mut Vec<String>, others: Lookup) -> Lookup {
        names.push(NAME.to_owned());
        let found = self.found.clone();
        Arc::new(move |name| {
            if name != NAME {
                return others(name);
            }
            let seeds = found.seeds.lock().unwrap_or_else(PoisonError::into_inner);
            let waited = found
                .changed
                .wait_timeout_while(seeds, FIRST_SEEDS_PATIENCE, |seeds| seeds.is_empty());
            let seeds = waited.unwrap_or_else(PoisonError::into_inner).0.clone();
            if seeds.is_empty() {
                Err(io::Error::other("it lists no relay of this cluster"))
            } else {
                Ok(seeds)
            }
        })
    }
}

fn discover(dht: &Dht, port: u16, new_names: &Receiver<Vec<Id>>, found: &Found) {
    let (mut names, mut round, mut rng) = (Vec::new(), 0u32, rand::rng());
    loop {
        let outcomes =
            names.iter().filter_map(|name| dht.run(Request::Announce(*name, Some(port))).ok());
        let mut seeds: Vec<_> = outcomes.flat_map(|outcome| outcome.peers).collect();
        if !seeds.is_empty() {
            seeds.shuffle(&mut rng);
            seeds.truncate(MAX_SEEDS);
            *found.seeds.lock().unwrap_or_else(PoisonError::into_inner) = seeds;
            found.changed.notify_all();
        }
        match new_names.recv_timeout(ROUNDS.delay(round, &mut rng)) {
            Ok(new) => (names, round) = (new, 0),
            Err(RecvTimeoutError::Timeout) => round = round.saturating_add(1),
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

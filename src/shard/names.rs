//! Turns `HOST:PORT` names into addresses off the shards. Each name has a thread of its own, so a
//! slow lookup delays nothing but itself.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, RwLock};
use std::thread;
use std::time::Duration;

use crossbeam::channel::{self, RecvTimeoutError, Sender};

use crate::io::Waker;

/// Many lanes ask at about the same time, and one lookup serves them all.
const LOOKUP_SPACING: Duration = Duration::from_millis(500);
/// A node whose seed's name lists only itself never asks again, yet the name may come to list others.
const LOOKUP_INTERVAL: Duration = Duration::from_secs(30);
const MAX_ADDRESSES_PER_NAME: usize = 256;

/// Finds the addresses of a `HOST:PORT`. It may take long.
pub(crate) type Lookup = Arc<dyn Fn(&str) -> io::Result<Vec<SocketAddr>> + Send + Sync>;

/// The system's resolver.
pub(crate) fn system_lookup() -> Lookup {
    Arc::new(|name| match crate::settings::parse_address(name) {
        Some(address) => Ok(vec![address]),
        None => name.to_socket_addrs().map(Iterator::collect),
    })
}

/// A list of names with their latest addresses. Each clone hears of each change once.
#[derive(Clone)]
pub(crate) struct Names {
    answers: Arc<Answers>,
    askers: Vec<Sender<()>>,
    seen_version: u64,
}

struct Answers {
    version: AtomicU64,
    addresses: RwLock<Vec<Vec<SocketAddr>>>,
    wakers: Vec<Waker>,
}

impl Names {
    /// Starts to look up `names`, and uses `wakers` whenever an answer changes. Call it off the
    /// shards. Its threads end when the last clone is dropped.
    pub fn new(names: &[String], lookup: &Lookup, wakers: &[Waker]) -> io::Result<Self> {
        let literals = names.iter().map(|name| name.parse().into_iter().collect());
        let answers = Arc::new(Answers {
            version: AtomicU64::new(1),
            addresses: RwLock::new(literals.collect()),
            wakers: wakers.to_vec(),
        });
        let mut askers = Vec::new();
        for (index, name) in names.iter().enumerate() {
            if name.parse::<SocketAddr>().is_ok() {
                continue;
            }
            let (asker, asked) = channel::bounded(1);
            let (answers, lookup, name) = (answers.clone(), lookup.clone(), name.clone());
            thread::Builder::new().name("bruit-names".to_owned()).spawn(move || {
                let mut last_error = None;
                loop {
                    // After a failure the last good answer stands.
                    let outcome = lookup(&name).map(|found| answers.set(index, found));
                    let error = outcome.err().map(|error| error.to_string());
                    if error.is_some() && error != last_error {
                        tracing::warn!(name = name.as_str(), error, "cannot resolve a name");
                    }
                    last_error = error;
                    thread::sleep(LOOKUP_SPACING);
                    if asked.recv_timeout(LOOKUP_INTERVAL) == Err(RecvTimeoutError::Disconnected) {
                        return;
                    }
                }
            })?;
            askers.push(asker);
        }
        Ok(Self { answers, askers, seen_version: 0 })
    }

    /// Has every name looked up afresh. It never blocks.
    pub fn refresh(&self) {
        for asker in &self.askers {
            // A full channel means that a lookup is already due.
            let _ = asker.try_send(());
        }
    }

    /// Each name's addresses, at the first call and after every change. A name that has never
    /// resolved has none.
    #[inline]
    pub fn poll_change(&mut self) -> Option<Vec<Vec<SocketAddr>>> {
        let version = self.answers.version.load(Ordering::Acquire);
        if version == self.seen_version {
            return None;
        }
        // A writer that holds the lock wakes the shards afterwards.
        let addresses = self.answers.addresses.try_read().ok()?;
        self.seen_version = version;
        Some(addresses.clone())
    }
}

impl Answers {
    fn set(&self, index: usize, mut found: Vec<SocketAddr>) {
        found.sort_unstable();
        found.dedup();
        found.truncate(MAX_ADDRESSES_PER_NAME);
        if let Ok(mut addresses) = self.addresses.write()
            && addresses[index] != found
        {
            addresses[index] = found;
            self.version.fetch_add(1, Ordering::Release);
        }
        self.wakers.iter().for_each(Waker::wake);
    }
}

//! Runs the ledger relay. It hashes, recovers signatures and waits for the disk, so it has a thread
//! and a loop of its own; all that a shard does for it is to pass messages to and from gossip.

mod bridge;
mod worker;

use std::net::TcpListener;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use bridge::Bridge;
use crossbeam::channel::{self, Sender};
use crossbeam::queue::SegQueue;
use worker::Worker;

use super::{Builder, Lookup, Names};
use crate::counters::{Count, Counters};
use crate::dlt::{Chain, Config, Now, Relay, Status};
use crate::io::{self, Setup, Waker};

/// The most that may wait to cross in each direction.
const MAILBOX_BYTES: usize = 32 << 20;
const MAX_ORDERS: usize = 16;

/// Something to do to the relay, and whom to tell once it is done.
type Order = (Box<dyn FnOnce(&mut Relay, Now) + Send>, Sender<()>);

/// Runs of gossip records on their way between the two threads.
#[derive(Default)]
struct Mailbox {
    runs: SegQueue<Vec<u8>>,
    bytes: AtomicUsize,
}

impl Mailbox {
    fn has_room(&self) -> bool {
        self.bytes.load(Ordering::Relaxed) < MAILBOX_BYTES
    }

    fn post(&self, run: Vec<u8>) {
        self.bytes.fetch_add(run.len(), Ordering::Relaxed);
        self.runs.push(run);
    }

    fn take(&self) -> Option<Vec<u8>> {
        self.runs.pop().inspect(|run| _ = self.bytes.fetch_sub(run.len(), Ordering::Relaxed))
    }
}

/// The relay as its thread last saw it.
struct Snapshot {
    status: Status,
    counts: Vec<Count>,
    taken_at: Instant,
}

impl Snapshot {
    fn of(relay: &Relay) -> Self {
        let mut counts = Vec::new();
        relay.read_into(&mut counts);
        Self { status: relay.status(), counts, taken_at: Instant::now() }
    }

    /// A thread that hangs on its disk cannot say so itself.
    fn is_stalled(&self) -> bool {
        self.status.stalled || self.taken_at.elapsed() >= Status::STALL_AFTER
    }

    fn status(&self) -> Status {
        Status { stalled: self.is_stalled(), ..self.status.clone() }
    }
}

/// What the ledger's thread shares with the shard and with handles.
struct Shared {
    to_gossip: Mailbox,
    from_gossip: Mailbox,
    /// Messages that the shard could not pass on, and that the relay has yet to count.
    dropped: AtomicU64,
    /// Reports are answered from this, so that they never wait for the disk.
    snapshot: Mutex<Snapshot>,
    must_stop: AtomicBool,
    has_failed: AtomicBool,
    worker: Waker,
    shard: Waker,
}

impl Shared {
    fn stop(&self) {
        self.must_stop.store(true, Ordering::Release);
        self.worker.wake();
    }

    fn snapshot(&self) -> MutexGuard<'_, Snapshot> {
        self.snapshot.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A handle on a node's ledger relay. Once the node has stopped, it does nothing.
#[derive(Clone)]
pub struct Ledger {
    shared: Arc<Shared>,
    orders: Sender<Order>,
}

impl Ledger {
    /// Where the relay and its peers stood at most a moment ago.
    pub fn status(&self) -> Status {
        self.shared.snapshot().status()
    }

    pub(crate) fn is_stalled(&self) -> bool {
        self.shared.snapshot().is_stalled()
    }

    /// Stops adding and serving blocks, for example to take a snapshot. The chain is not written
    /// to from when this returns. It waits for the ledger's thread, so a [`Chain`] must not call it.
    pub fn pause(&self) {
        self.order(|relay, now| relay.set_paused(now, true));
    }

    /// Undoes [`Ledger::pause`], and fetches the blocks that were missed.
    pub fn resume(&self) {
        self.order(|relay, now| relay.set_paused(now, false));
    }

    /// Changes how often the statistics are logged, to no less than 30 s.
    pub fn set_stats_interval(&self, interval: Duration) {
        self.order(move |relay, _| relay.set_stats_interval(interval));
    }

    fn order(&self, act: impl FnOnce(&mut Relay, Now) + Send + 'static) {
        let (done, is_done) = channel::bounded(1);
        if self.orders.send((Box::new(act), done)).is_ok() {
            self.shared.worker.wake();
            // An error means that the relay has stopped, which leaves nothing to wait for.
            let _ = is_done.recv();
        }
    }
}

/// The ledger's thread, which ends when this is dropped.
pub(crate) struct LedgerThread {
    pub handle: Ledger,
    thread: Option<JoinHandle<()>>,
}

impl LedgerThread {
    /// Starts the relay on `listener`, and installs its bridge to gossip on the first shard.
    pub fn start(
        config: &Config,
        chain: Box<dyn Chain>,
        listener: TcpListener,
        io: &io::Config,
        shards: &mut Builder,
        lookup: &Lookup,
        want: Option<crate::gossip::wants::Want>,
    ) -> Result<Self, io::Error> {
        let failed = |cause| io::Error::System { action: "start the ledger relay", cause };
        let mut io = io.clone();
        if io.io == io::Backend::Xdp {
            // AF_XDP carries no TCP.
            (io.io, io.interface) = (io::Backend::Auto, None);
        }
        let setup = Setup::new(&io)?;
        let clock = worker::Clock::start();
        let relay = Relay::new(config, chain, clock.now(), rand::random()).map_err(failed)?;
        let seeds: Vec<_> = config.dlt_seed.iter().map(ToString::to_string).collect();
        let names = Names::new(&seeds, lookup, &[setup.waker()]).map_err(failed)?;
        let shared = Arc::new(Shared {
            to_gossip: Mailbox::default(),
            from_gossip: Mailbox::default(),
            dropped: AtomicU64::new(0),
            snapshot: Mutex::new(Snapshot::of(&relay)),
            must_stop: AtomicBool::new(false),
            has_failed: AtomicBool::new(false),
            worker: setup.waker(),
            shard: shards.wakers().swap_remove(0),
        });
        shards.install(0, Bridge::new(shared.clone(), config.dlt_backbone, want));
        let (orders, ordered) = channel::bounded(MAX_ORDERS);
        let worker = Worker::new(relay, clock, shared.clone(), ordered, seeds, names);
        let (started, has_started) = channel::bounded(1);
        let run = move || match setup.start() {
            Ok(driver) => {
                drop(started);
                worker.run(driver, listener);
            }
            Err(error) => _ = started.send(error),
        };
        let thread = thread::Builder::new().name("bruit-ledger".to_owned()).spawn(run);
        let running =
            Self { handle: Ledger { shared, orders }, thread: Some(thread.map_err(failed)?) };
        has_started.recv().map_or(Ok(running), Err)
    }
}

impl Drop for LedgerThread {
    fn drop(&mut self) {
        self.handle.shared.stop();
        // A panic has been printed already, and has stopped the node.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

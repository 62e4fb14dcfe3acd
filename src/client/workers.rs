//! Threads that make and check signatures and password hashes, so that no shard does.

use std::io;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use crossbeam::channel::{self, Receiver, Sender};

type Job = Box<dyn FnOnce() + Send>;

/// Each kind has threads of its own, since one hash takes as long as hundreds of signatures.
#[derive(Clone, Copy)]
pub(super) enum Work {
    Signature,
    PasswordHash,
}

/// A node's queues of work. A connection has one job at most, which bounds them.
pub struct Workers {
    queues: [(Sender<Job>, Receiver<Job>); 2],
    started: Mutex<[usize; 2]>,
}

impl Default for Workers {
    fn default() -> Self {
        Self { queues: [(); 2].map(|()| channel::unbounded()), started: Mutex::default() }
    }
}

impl Workers {
    /// Makes sure of `count` threads for a kind of work. They end when this is dropped.
    pub(super) fn start(&self, work: Work, count: usize) -> io::Result<()> {
        let mut started = self.started.lock().unwrap_or_else(PoisonError::into_inner);
        while started[work as usize] < count {
            let jobs = self.queues[work as usize].1.clone();
            let thread = std::thread::Builder::new().name("bruit-login".to_owned());
            thread.spawn(move || jobs.iter().for_each(|job| job()))?;
            started[work as usize] += 1;
        }
        Ok(())
    }

    /// Does what is queued on this thread, for a server on virtual time.
    pub(super) fn run_queued(&self) {
        self.queues.iter().flat_map(|(_, jobs)| jobs.try_iter()).for_each(|job| job());
    }
}

/// A job is skipped once its ticket has been dropped.
pub(super) struct Ticket(#[expect(dead_code, reason = "only its life counts")] Arc<()>);

/// One shard's way to the workers and back.
pub(super) struct Offload<T> {
    workers: Arc<Workers>,
    done: (Sender<T>, Receiver<T>),
    wake: Arc<dyn Fn() + Send + Sync>,
}

impl<T: Send + 'static> Offload<T> {
    pub fn new(workers: Arc<Workers>, wake: Arc<dyn Fn() + Send + Sync>) -> Self {
        Self { workers, done: channel::unbounded(), wake }
    }

    pub fn submit(&self, work: Work, job: impl FnOnce() -> T + Send + 'static) -> Ticket {
        let ticket = Arc::new(());
        let wanted: Weak<()> = Arc::downgrade(&ticket);
        let (done, wake) = (self.done.0.clone(), self.wake.clone());
        let job = move || {
            if wanted.strong_count() > 0 && done.send(job()).is_ok() {
                wake();
            }
        };
        // The queue's other end lives beside this one.
        let _ = self.workers.queues[work as usize].0.send(Box::new(job));
        Ticket(ticket)
    }

    #[inline]
    pub fn has_results(&self) -> bool {
        !self.done.1.is_empty()
    }

    pub fn poll(&self) -> Option<T> {
        self.done.1.try_recv().ok()
    }
}

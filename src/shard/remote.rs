//! Running shards, as other threads see them.

use std::any::{Any, TypeId};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam::channel::{self, Receiver, Sender};

use super::lanes::Contacts;
use super::report::{ShardReport, sum_counts};
use super::service::{Context, Service};
use super::{Clock, Command, Shard};
use crate::gossip::Ban;
use crate::gossip::state::Member;
use crate::io::Waker;
use crate::time::Tick;

const MAILBOX_CAPACITY: usize = 1024;
/// How long a shard may take over a command, unless the caller has a limit of its own.
const PATIENCE: Duration = Duration::from_secs(10);
/// How often a drain asks whether it is done.
const DRAIN_POLL: Duration = Duration::from_millis(5);
/// How long connections get to take their last bytes.
const LAST_FLUSH: Duration = Duration::from_millis(500);

/// A shard did not answer: it is stuck, or has stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("shard {shard} does not answer")]
pub struct Unresponsive {
    /// The shard's number.
    pub shard: usize,
}

/// Where a shard takes commands.
#[derive(Clone)]
pub(super) struct Mailbox {
    commands: Sender<Command>,
    waker: Waker,
}

impl Mailbox {
    pub fn new(waker: Waker) -> (Self, Receiver<Command>) {
        let (commands, receiver) = channel::bounded(MAILBOX_CAPACITY);
        (Self { commands, waker }, receiver)
    }

    pub fn is_crowded(&self) -> bool {
        self.commands.len() >= MAILBOX_CAPACITY / 2
    }

    pub fn try_post(&self, command: Command) -> bool {
        self.commands.try_send(command).inspect(|()| self.waker.wake()).is_ok()
    }
}

/// A node's shards.
pub(crate) struct Shards {
    pub(super) mailboxes: Vec<Mailbox>,
    pub(super) threads: Mutex<Vec<JoinHandle<()>>>,
    pub(super) ready_lanes: Arc<AtomicU64>,
    pub(super) lane_count: u8,
    pub(super) clock: Clock,
}

impl Shards {
    pub fn count(&self) -> usize {
        self.mailboxes.len()
    }

    pub fn wakers(&self) -> Vec<Waker> {
        self.mailboxes.iter().map(|mailbox| mailbox.waker.clone()).collect()
    }

    pub fn clock(&self) -> Clock {
        self.clock
    }

    pub fn now(&self) -> Tick {
        self.clock.now()
    }

    /// Whether every shard's thread is alive.
    pub fn are_running(&self) -> bool {
        let threads = self.threads.lock().unwrap_or_else(PoisonError::into_inner);
        !threads.is_empty() && !threads.iter().any(JoinHandle::is_finished)
    }

    pub fn are_ready(&self) -> bool {
        self.ready_lanes.load(Ordering::Relaxed).count_ones() == u32::from(self.lane_count)
    }

    /// Runs `call` on the service of type `S` on one shard, between turns, and waits for the result.
    /// `None` if that shard has no such service.
    pub fn call<S: Service, R: Send + 'static>(
        &self,
        shard: usize,
        call: impl FnOnce(&mut S, &mut Context<'_>) -> R + Send + 'static,
    ) -> Result<Option<R>, Unresponsive> {
        let deadline = Instant::now() + PATIENCE;
        let answer = self.post(shard, deadline, |Shard { router, driver, .. }| {
            let index = router.find_service(TypeId::of::<S>())?;
            router.with_service(driver.streams(), index, |service, cx| {
                (service as &mut dyn Any).downcast_mut().map(|service| call(service, cx))
            })
        });
        answer.recv_deadline(deadline).map_err(|_| Unresponsive { shard })
    }

    pub fn report(&self, timeout: Duration) -> Result<Vec<ShardReport>, Unresponsive> {
        let mut reports = self.ask_each(timeout, Shard::report)?;
        for report in &mut reports {
            report.counts = sum_counts(std::mem::take(&mut report.counts));
        }
        Ok(reports)
    }

    /// The members of all clusters, in no order.
    pub fn members(&self) -> Result<Vec<Member>, Unresponsive> {
        let deadline = Instant::now() + PATIENCE;
        let answer = self.post(0, deadline, |Shard { router, .. }| {
            router.switch.lanes.replica().iter().flat_map(|replica| replica.members()).collect()
        });
        answer.recv_deadline(deadline).map_err(|_| Unresponsive { shard: 0 })
    }

    pub fn set_contacts(&self, contacts: Contacts) -> Result<(), Unresponsive> {
        let set = |Shard { router, .. }: &mut Shard| {
            router.switch.lanes.set_contacts(router.now, contacts)
        };
        self.ask_each(PATIENCE, set).map(drop)
    }

    pub fn set_import(&self, patterns: Vec<String>) -> Result<(), Unresponsive> {
        let set = move |Shard { router, .. }: &mut Shard| {
            router.switch.lanes.set_import(router.now, &patterns);
            router.switch.jobs.dispatcher.set_import(&patterns);
        };
        self.ask_each(PATIENCE, set).map(drop)
    }

    /// Replaces the bans, each with the time at which it ends.
    pub fn set_bans(&self, bans: Vec<(Ban, Tick)>) -> Result<(), Unresponsive> {
        let set = |Shard { router, .. }: &mut Shard| router.switch.lanes.set_bans(router.now, bans);
        self.ask_each(PATIENCE, set).map(drop)
    }

    /// Has the services publish what they accepted, in up to half of `timeout`, and then the lanes
    /// hand it on and leave. If not all of that was done in time, returns how many accepted messages no
    /// other node is known to have.
    pub fn drain(&self, timeout: Duration) -> Result<(), u64> {
        let (halfway, deadline) = (self.now() + timeout / 2, self.now() + timeout);
        let are_services_done = self.drain_step(
            halfway,
            move |Shard { router, driver, .. }| {
                router.each_service(driver.streams(), |service, cx| service.drain(cx, halfway));
                router.switch.jobs.dispatcher.drain(router.now, halfway);
            },
            |Shard { router, .. }| {
                router.services.iter().all(|service| service.is_drained())
                    && router.switch.jobs.dispatcher.is_drained(router.now)
            },
        );
        let have_lanes_left = self.drain_step(
            deadline,
            |Shard { router, .. }| router.switch.lanes.drain(router.now),
            |Shard { router, .. }| {
                router.switch.lanes.have_left() && router.switch.port.backlog() == 0
            },
        );
        if are_services_done && have_lanes_left {
            return Ok(());
        }
        let stranded = self.ask_each(LAST_FLUSH, |shard| shard.router.switch.lanes.stranded());
        Err(stranded.unwrap_or_default().into_iter().sum())
    }

    fn drain_step(
        &self,
        deadline: Tick,
        begin: impl FnOnce(&mut Shard) + Clone + Send + 'static,
        is_done: fn(&mut Shard) -> bool,
    ) -> bool {
        // A shard that is late still runs the command, and the next question finds out.
        let _ = self.ask_each(deadline - self.now(), begin);
        while let Ok(answers) = self.ask_each(deadline - self.now(), is_done) {
            if !answers.contains(&false) {
                return true;
            }
            thread::sleep(DRAIN_POLL);
            if self.now() >= deadline {
                break;
            }
        }
        false
    }

    /// Ends the threads and closes their sockets. A shard that is stuck is left behind.
    pub fn stop(&self) {
        let threads =
            std::mem::take(&mut *self.threads.lock().unwrap_or_else(PoisonError::into_inner));
        let stop_by = self.now() + LAST_FLUSH;
        let deadline = Instant::now() + PATIENCE;
        let stop = move |shard: &mut Shard| shard.stop_by = Some(stop_by);
        let answers: Vec<_> =
            (0..threads.len()).map(|shard| self.post(shard, deadline, stop)).collect();
        for (thread, answer) in threads.into_iter().zip(answers) {
            if answer.recv_deadline(deadline).is_ok() {
                // A panic has been reported where it happened.
                let _ = thread.join();
            }
        }
    }

    fn ask_each<R: Send + 'static>(
        &self,
        timeout: Duration,
        ask: impl FnOnce(&mut Shard) -> R + Clone + Send + 'static,
    ) -> Result<Vec<R>, Unresponsive> {
        let deadline = Instant::now() + timeout.min(PATIENCE);
        let answers: Vec<_> =
            (0..self.count()).map(|shard| self.post(shard, deadline, ask.clone())).collect();
        let wait = |(shard, answer): (usize, &Receiver<R>)| {
            answer.recv_deadline(deadline).map_err(|_| Unresponsive { shard })
        };
        answers.iter().enumerate().map(wait).collect()
    }

    /// If the command cannot be posted, the answer's channel is closed.
    fn post<R: Send + 'static>(
        &self,
        shard: usize,
        deadline: Instant,
        ask: impl FnOnce(&mut Shard) -> R + Send + 'static,
    ) -> Receiver<R> {
        let (reply, answer) = channel::bounded(1);
        let mailbox = &self.mailboxes[shard];
        let command = Box::new(move |shard: &mut Shard| drop(reply.send(ask(shard))));
        if mailbox.commands.send_deadline(command, deadline).is_ok() {
            mailbox.waker.wake();
        }
        answer
    }
}

impl Drop for Shards {
    fn drop(&mut self) {
        self.stop();
    }
}

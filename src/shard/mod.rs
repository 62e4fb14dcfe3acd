//! Shards: pinned threads that each run one loop, on real time and real sockets.
//!
//! A shard owns the gossip lanes `lane % shards` and its part of each [`Service`]. It shares two
//! things with the others: the table of recent keys, and the bus that carries deliveries.

mod builder;
mod bus;
#[cfg(feature = "client")]
pub(crate) mod client;
#[cfg(feature = "dht")]
pub(crate) mod dht;
#[cfg(feature = "ledger")]
pub(crate) mod dlt;
mod events;
mod greeter;
mod jobs;
mod keys;
mod lanes;
mod members;
mod names;
mod owners;
mod remote;
mod report;
mod retained;
mod router;
mod screen;
mod service;
mod switch;

use std::io;
use std::time::{Duration, Instant};

use crossbeam::channel::Receiver;
use nix::time::ClockId;

pub use crate::client::GAP_SUBJECT;
pub(crate) use crate::client::interest::Published;
use crate::counters::Counters;
use crate::gossip;
use crate::io::Driver;
use crate::time::Tick;
pub(crate) use builder::{Builder, Gossip};
pub(crate) use lanes::Contacts;
pub(crate) use names::{Lookup, Names, system_lookup};
pub(crate) use remote::Shards;
pub use remote::Unresponsive;
pub(crate) use report::sum_counts;
pub use report::{Gauge, Queue, ShardReport};
use router::Router;
pub(crate) use screen::Hook;
pub(crate) use service::{Context, Service};

/// Room for a turn's input to be forwarded to every neighbour.
const OUTBOX_BYTES: usize = 2 << 20;
const OUTBOX_TRAINS: usize = 1024;
/// How often a stopping shard looks whether its last bytes have left.
const FLUSH_INTERVAL: Duration = Duration::from_millis(2);

/// Work that another thread has a shard do between turns.
type Command = Box<dyn FnOnce(&mut Shard) + Send>;

/// Monotonic time since the node started.
#[derive(Clone, Copy)]
pub(crate) struct Clock(Instant);

impl Clock {
    #[inline]
    pub fn now(self) -> Tick {
        Tick::ZERO + self.0.elapsed()
    }
}

struct Shard {
    driver: Driver,
    router: Router,
    commands: Receiver<Command>,
    clock: Clock,
    cpu: Option<usize>,
    /// Set to end the loop. Streams have until then to send what is left.
    stop_by: Option<Tick>,
}

impl Shard {
    fn run(mut self) -> io::Result<()> {
        self.router.each_service(self.driver.streams(), |service, cx| service.start(cx));
        let stop_by = loop {
            let next = self.work()?;
            if let Some(stop_by) = self.stop_by {
                break stop_by;
            }
            self.take_input(next - self.router.now)?;
        };
        self.router.each_service(self.driver.streams(), |service, cx| service.stop(cx));
        self.driver.wait(&mut self.router.outbox, Duration::ZERO)?;
        while self.driver.streams().has_unsent() && self.clock.now() < stop_by {
            self.driver.dispatch(|_, _| {});
            self.driver.wait(&mut self.router.outbox, FLUSH_INTERVAL)?;
        }
        Ok(())
    }

    /// Sends what the last turn wrote, sleeps if there is no input, and takes one batch of it.
    fn take_input(&mut self, timeout: Duration) -> io::Result<()> {
        let Self { driver, router, .. } = self;
        driver.wait(&mut router.outbox, timeout)?;
        router.now = self.clock.now();
        // The bus comes first, so that a client who has heard of a message through another shard
        // finds it delivered here too.
        router.switch.deliver_from_bus(router.now, driver.streams(), &mut router.services);
        driver.dispatch(|event, streams| router.handle(streams, event));
        for _ in 0..self.commands.len() {
            let Ok(command) = self.commands.try_recv() else { break };
            command(self);
        }
        Ok(())
    }

    /// Does all that the input calls for. Returns when the next turn is due, if no more comes.
    fn work(&mut self) -> io::Result<Tick> {
        let Self { driver, router, .. } = self;
        let (now, streams) = (router.now, driver.streams());
        router.switch.lanes.tend(now);
        router.switch.deliver_from_lanes(now, streams, &mut router.services);
        let mut next = router.greeter.expire(now, streams, &mut router.switch.drops);
        next = next.min(router.members.turn(now, streams, &mut router.services));
        router.each_service(streams, |service, cx| next = next.min(service.turn(cx)));
        next = next.min(router.switch.dispatch(now, streams, &mut router.services));
        if router.switch.flush(&router.services) {
            next = now;
        }
        // Links measure round trips, so they get the time at which their packets leave.
        router.now = self.clock.now();
        let Router { now, switch, outbox, owners, services, .. } = router;
        let mut tell = |lane: u8, event: &gossip::Event| {
            switch.jobs.dispatcher.handle_lane_event(event);
            services.iter_mut().for_each(|service| service.handle_lane_event(lane, event));
        };
        Ok(next.min(switch.lanes.transmit(*now, driver, outbox, owners, &mut tell)?))
    }

    fn report(&mut self) -> ShardReport {
        let router = &mut self.router;
        let busy = ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from).unwrap_or_default();
        let mut report = ShardReport {
            shard: router.shard,
            cpu: self.cpu.or(nix::sched::sched_getcpu().ok()).unwrap_or(0),
            pinned: self.cpu.is_some(),
            io: self.driver.describe(),
            busy_seconds: busy.as_secs_f64(),
            lanes: Vec::new(),
            counts: Vec::new(),
            gauges: Vec::new(),
            queues: Vec::new(),
            services: Default::default(),
        };
        self.driver.stats().read_into(&mut report.counts);
        router.switch.report(router.now, &mut report);
        router.greeter.report(&mut report);
        router.members.report(router.switch.lanes.replica(), &mut report);
        router.services.iter().for_each(|service| service.report(router.now, &mut report));
        report
    }
}

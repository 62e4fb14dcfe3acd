//! Gathers each shard's sockets and services, and then starts its thread.

use std::net::{IpAddr, TcpListener};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use core_affinity::CoreId;
use crossbeam::channel::{self, Receiver};

use super::events::EventLog;
use super::greeter::Greeter;
use super::jobs::Jobs;
use super::keys::KeyFilter;
use super::lanes::{Contacts, Lanes};
use super::members::Members;
use super::owners::Owners;
use super::remote::{Mailbox, Shards};
use super::retained::Retained;
use super::router::Router;
use super::screen::{Hook, Screener};
use super::service::Service;
use super::switch::Switch;
use super::{Clock, Command, OUTBOX_BYTES, OUTBOX_TRAINS, Shard, bus};
use crate::client::interest::{Dispatcher, Seat};
use crate::dedup::Table;
use crate::gossip::state::Wake;
use crate::gossip::{Lane, Profile, Sockets, State};
use crate::io::{self, Error, Outbox, Setup, SocketId, Udp, Waker, socket};

/// What the shards need in order to run their lanes.
pub(crate) struct Gossip {
    /// With a UDP socket for each shard.
    pub port: socket::Port,
    /// The address that lanes dial from.
    pub dial_from: IpAddr,
    pub profile: Profile,
    /// The same as the profile's.
    pub state: State,
    pub contacts: Contacts,
    pub recent_keys: Arc<Table>,
    pub hook: Option<Hook>,
    pub greeting_timeout: Duration,
    pub max_greetings: usize,
}

/// A node's shards before they run.
pub(crate) struct Builder {
    config: io::Config,
    setups: Vec<Setup>,
    plans: Vec<Plan>,
    clock: Clock,
}

#[derive(Default)]
struct Plan {
    cpu: Option<usize>,
    owners: Owners,
    services: Vec<Box<dyn Service>>,
    lanes: Vec<(u8, Sockets)>,
}

impl Builder {
    /// A shard for each entry of `cpus`, pinned to it unless it is `None`.
    pub fn new(cpus: &[Option<usize>], config: &io::Config) -> Result<Self, Error> {
        Ok(Self {
            config: config.clone(),
            setups: cpus.iter().map(|_| Setup::new(config)).collect::<Result<_, _>>()?,
            plans: cpus.iter().map(|cpu| Plan { cpu: *cpu, ..Plan::default() }).collect(),
            clock: Clock(Instant::now()),
        })
    }

    pub fn count(&self) -> usize {
        self.plans.len()
    }

    /// What gives each shard another turn, from any thread.
    pub fn wakers(&self) -> Vec<Waker> {
        self.setups.iter().map(Setup::waker).collect()
    }

    /// Adds a service to one shard, which may have one of each type.
    pub fn install(&mut self, shard: usize, service: impl Service) {
        let services = &mut self.plans[shard].services;
        assert!(services.len() < u8::BITS as usize, "a set of services is one byte");
        services.push(Box::new(service));
    }

    /// Adds a socket whose datagrams go to the service that is installed next on that shard.
    pub fn claim_udp(&mut self, shard: usize, socket: Udp) -> SocketId {
        let owner = self.plans[shard].services.len() as u8;
        self.add_udp(shard, socket, Some(owner))
    }

    fn add_udp(&mut self, shard: usize, socket: Udp, owner: Option<u8>) -> SocketId {
        self.plans[shard].owners.sockets.push(owner);
        self.setups[shard].add_udp(socket)
    }

    fn plan_lanes(
        &mut self,
        listeners: Vec<Udp>,
        lanes: u8,
        dial_from: IpAddr,
    ) -> Result<(), Error> {
        for (shard, listener) in listeners.into_iter().enumerate() {
            self.add_udp(shard, listener, None);
            for lane in (0..lanes).skip(shard).step_by(self.count()) {
                let (v4, v6) = socket::dial_pair(dial_from, &self.config)?;
                let dial_v4 = Some(self.add_udp(shard, v4, None));
                let dial_v6 = v6.map(|socket| self.add_udp(shard, socket, None));
                self.plans[shard].lanes.push((lane, Sockets { dial_v4, dial_v6 }));
            }
        }
        Ok(())
    }

    /// Returns once every shard runs. If one cannot, none is left running.
    pub fn start(mut self, gossip: Gossip) -> Result<Shards, Error> {
        let Gossip { port, profile, state, contacts, hook, .. } = gossip;
        let lane_count = profile.config.lanes;
        self.plan_lanes(port.udp, lane_count, gossip.dial_from)?;
        #[cfg(feature = "xdp")]
        io::prepare(&mut self.setups)?;
        let wakers = self.wakers();
        let wake = |waker: Waker| Arc::new(move || waker.wake()) as Wake;
        profile.archive.bells.connect(wakers.iter().cloned().map(wake).collect());
        let (mailboxes, commands): (Vec<_>, Vec<_>) =
            wakers.iter().cloned().map(Mailbox::new).unzip();
        let (clock, recent_keys) = (self.clock, gossip.recent_keys);
        let life = rand::random();
        let ready_lanes = Arc::<AtomicU64>::default();
        let mut shards =
            Shards { mailboxes, threads: Mutex::default(), ready_lanes, lane_count, clock };
        let (mut listener, log) = (Some(port.tcp), EventLog::default());
        let parts = self.plans.into_iter().zip(self.setups).zip(commands).zip(bus::ports(&wakers));
        for (shard, (((plan, setup), commands), port)) in parts.enumerate() {
            let now = clock.now();
            let lane = |&(index, sockets): &(u8, Sockets)| {
                let (profile, keys) = (profile.clone(), contacts.keys.clone());
                (index, Lane::new(index, profile, keys, sockets, rand::random(), now))
            };
            let screener =
                hook.clone().map(|hook| Screener::start(hook, plan.lanes.len(), setup.waker()));
            let lanes = Lanes::new(
                plan.lanes.iter().map(lane).collect(),
                state.clone(),
                contacts.clone(),
                screener.transpose().map_err(no_thread)?,
                shards.ready_lanes.clone(),
                log.clone(),
                gossip.dial_from,
            );
            let keys = KeyFilter::new(recent_keys.clone());
            let retained = Retained::new(state.values().clone(), shard, wakers.len());
            let seat = Seat { life, shard, shards: wakers.len() };
            let jobs = Jobs::new(Dispatcher::new(&state, &profile, seat, wake(setup.waker())));
            let router = Router {
                shard,
                now,
                outbox: Outbox::new(OUTBOX_BYTES, OUTBOX_TRAINS),
                owners: plan.owners,
                switch: Switch::new(
                    profile.identity.id(),
                    shard,
                    lanes,
                    keys,
                    retained,
                    jobs,
                    port,
                ),
                members: Members::new(&state, &profile, shard, setup.waker(), log.clone()),
                greeter: Greeter::new(gossip.greeting_timeout, gossip.max_greetings),
                services: plan.services,
                mailboxes: shards.mailboxes.clone(),
                lane_count,
                next_placement: shard,
            };
            let launch =
                Launch { setup, router, commands, listener: listener.take(), clock, cpu: plan.cpu };
            let thread = launch.spawn()?;
            shards.threads.get_mut().expect("nobody else has the lock yet").push(thread);
        }
        Ok(shards)
    }
}

/// What moves to a shard's thread.
struct Launch {
    setup: Setup,
    router: Router,
    commands: Receiver<Command>,
    listener: Option<TcpListener>,
    clock: Clock,
    cpu: Option<usize>,
}

impl Launch {
    fn spawn(self) -> Result<thread::JoinHandle<()>, Error> {
        let Self { setup, mut router, commands, listener, clock, cpu } = self;
        let (started, outcome) = channel::bounded(1);
        let shard = router.shard;
        let run = move || {
            if cpu.is_some_and(|id| !core_affinity::set_for_current(CoreId { id })) {
                tracing::warn!(shard, cpu, "cannot pin a shard, so it runs on any allowed CPU");
            }
            let mut driver = match setup.start() {
                Ok(driver) => driver,
                Err(error) => return drop(started.send(error)),
            };
            drop(started);
            if let Some(listener) = listener {
                driver.streams().listen(listener);
                router.owners.listeners.push(None);
            }
            if let Err(error) =
                (Shard { driver, router, commands, clock, cpu, stop_by: None }).run()
            {
                tracing::error!(shard, %error, "a shard has stopped");
            }
        };
        let thread = thread::Builder::new().name(format!("bruit-shard-{shard}")).spawn(run);
        let thread = thread.map_err(no_thread)?;
        outcome.recv().map_or(Ok(thread), Err)
    }
}

fn no_thread(cause: std::io::Error) -> Error {
    Error::System { action: "start a thread", cause }
}

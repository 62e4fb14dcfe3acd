//! A small random case: a random cluster on a random network meets random faults, and all that
//! operators do. Then the network heals, and everything must converge. The seed alone decides it all.

use std::time::Duration;

use rand::RngExt;
use rand::seq::{IndexedRandom, IteratorRandom};

use super::liar;
use super::network::{Conditions, Port};
use super::overlay::Symmetry;
use super::promise::End;
use super::world::World;
use crate::gossip::{BearerPolicy, Config, Identity, Mode};
use crate::settings::Size;
use crate::time::Tick;

const SUBJECTS: [&str; 2] = ["kept", "other"];
const MAX_HEALING_SECONDS: u32 = 120;
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);
/// No more nodes join a case that has this many.
const MAX_HOSTS: usize = 32;

struct Case {
    world: World,
    symmetry: Symmetry,
    publishers: Vec<usize>,
    /// The nodes that are draining, each with its deadline.
    drains: Vec<(usize, Tick)>,
    /// Nodes that came for a short time, and are not started again.
    visitors: Vec<usize>,
    is_feeding: bool,
}

/// Runs the case that `seed` stands for, and says which promise it broke.
pub fn run_case(seed: u64) -> Result<(), String> {
    let mut case = Case::new(seed);
    for _ in 0..case.world.rng.random_range(4..12) {
        let host = case.world.rng.random_range(0..case.world.hosts.len());
        if case.world.rng.random() {
            case.strike(host)
        } else {
            case.operate(host)
        }
        case.pass_one_of(&[100, 500, 1000, 2000, 5000, 12_000]);
    }
    case.heal();
    case.converge()?;
    // Whatever is published from now on must simply arrive.
    case.pass(Duration::from_secs(5));
    case.converge()?;
    case.world.audit.count_from_here();
    case.is_feeding = true;
    case.pass(Duration::from_secs(1));
    case.is_feeding = false;
    case.converge()?;
    // A gap of unknown size lets the sums add up while delivery still waits at an old hole.
    for _ in 0..MAX_HEALING_SECONDS {
        let is_flood = case.world.audit.sources.iter().any(|source| source.is_flood);
        let fraction = case.world.delivered_fraction();
        if is_flood || fraction == 1.0 || fraction.is_nan() {
            return case.world.verdict();
        }
        case.pass(Duration::from_secs(1));
    }
    Err(format!("a healed cluster delivered only {}", case.world.delivered_fraction()))
}

impl Case {
    fn new(seed: u64) -> Self {
        let mut world = World::new(seed);
        world.examine_closely();
        let rng = &mut world.rng;
        // Short memories let a short case reach gaps and forgotten streams.
        let retention_time = Duration::from_secs(*[2, 4, 30, 30].choose(rng).unwrap_or(&30));
        let config = Config {
            active_view: rng.random_range(3..=5),
            broadcast: if rng.random_ratio(1, 8) { Mode::Flood } else { Mode::Tree },
            retention_time,
            retention_bytes: Size::mib(if rng.random_ratio(1, 3) { 1 } else { 64 }),
            max_payload: Size::kib(64),
            merge_interval: Duration::from_secs(5),
            ..Config::default()
        };
        let clusters = if rng.random_ratio(1, 3) { rng.random_range(2..=3) } else { 1 };
        let sizes: Vec<usize> = (0..clusters)
            .map(|_| rng.random_range(if clusters == 1 { 2..=16 } else { 1..=6 }))
            .collect();
        let is_filtering = clusters > 1 && rng.random();
        for (cluster, size) in sizes.iter().enumerate() {
            let first = world.hosts.len();
            let is_filtered = is_filtering && cluster == clusters - 1;
            let import = Vec::from_iter(is_filtered.then(|| SUBJECTS[0].to_owned()));
            let seeds: Vec<_> = (first..first + size).take(world.rng.random_range(1..=2)).collect();
            for _ in 0..*size {
                let is_on_tcp = world.rng.random_ratio(1, 12);
                let bearer = if is_on_tcp { BearerPolicy::Tcp } else { BearerPolicy::Auto };
                let config = Config { import: import.clone(), bearer, ..config.clone() };
                world.add(cluster, &config, &seeds);
            }
            // Two gateways to each earlier cluster make rings as well as redundancy.
            let gateways = world.rng.random_range(1..=2);
            for earlier in (0..cluster).flat_map(|earlier| std::iter::repeat_n(earlier, gateways)) {
                let to = sizes[..earlier].iter().sum::<usize>()
                    + world.rng.random_range(0..sizes[earlier]);
                let from = first + world.rng.random_range(0..*size);
                world.add_gateway(from, to);
            }
        }
        let count = world.rng.random_range(1..=4);
        let publishers = (0..world.hosts.len()).sample(&mut world.rng, count);
        let (symmetry, drains, visitors) = Default::default();
        let mut case = Self { world, symmetry, publishers, drains, visitors, is_feeding: true };
        case.change_conditions();
        (0..case.world.hosts.len()).for_each(|host| case.world.start(host));
        case
    }

    fn change_conditions(&mut self) {
        let rng = &mut self.world.rng;
        let mut share = |most: f64| if rng.random() { rng.random_range(0.0..most) } else { 0.0 };
        self.world.network.conditions = Conditions {
            loss: share(0.2),
            duplication: share(0.1),
            reordering: share(0.3),
            lateness: Duration::from_secs_f64(share(0.1)),
            latency: Duration::from_secs_f64(0.0002 + share(0.02)),
            wan_latency: Duration::from_secs_f64(share(0.08)),
        };
    }

    /// One fault, which lasts until another undoes it.
    fn strike(&mut self, host: usize) {
        let world = &mut self.world;
        let port = &mut world.network.ports[host];
        match world.rng.random_range(0..16) {
            0 => world.crash(host),
            1 => self.start(host),
            2 => {
                world.crash(host);
                world.hosts[host].identity = Identity::from_secret(world.rng.random());
                self.start(host);
            }
            3 => world.pause(host),
            4 => (0..world.hosts.len()).for_each(|host| world.resume(host)),
            5 | 6 => {
                let ports = world.network.ports.iter_mut();
                ports.for_each(|port| port.is_far_side = world.rng.random());
                let is_cut = world.rng.random();
                world.cut(is_cut);
            }
            7 => (port.up.drops_udp, port.down.drops_udp) = world.rng.random(),
            8 => port.max_datagram = Some(world.rng.random_range(900..1472)),
            9 => port.down.bandwidth = Some(world.rng.random_range(20_000..500_000)),
            10 => port.up.bandwidth = Some(world.rng.random_range(20_000..500_000)),
            11 => world.hosts[host].is_reading ^= true,
            12 => self.drain(host),
            13 => self.is_feeding ^= true,
            14 => liar::lie(world, host),
            _ => self.change_conditions(),
        }
    }

    /// One thing that operators do or meet, from its start to its end.
    fn operate(&mut self, host: usize) {
        let hosts = 0..self.world.hosts.len();
        match self.world.rng.random_range(0..9) {
            0 => {
                let members = Vec::from_iter(hosts.filter(|it| self.world.are_members(*it, host)));
                members.into_iter().take(6).for_each(|member| self.restart(member));
            }
            1 => {
                let gateways = hosts.filter(|host| !self.world.hosts[*host].gateways.is_empty());
                let gateway = gateways.choose(&mut self.world.rng);
                self.restart(gateway.unwrap_or(host));
            }
            2 => {
                let is_cut = self.world.rng.random();
                self.isolate(host, is_cut);
                self.pass_one_of(&[0, 2000]);
                for _ in 0..self.world.rng.random_range(4..16) {
                    self.join_beside(host);
                }
                self.pass_one_of(&[100, 4000]);
                self.isolate(host, false);
            }
            3 => {
                for _ in 0..self.world.rng.random_range(1..6) {
                    let Some(visitor) = self.join_beside(host) else { break };
                    self.visitors.push(visitor);
                    self.publish_briefly(visitor);
                    if self.world.rng.random() {
                        self.drain(visitor)
                    } else {
                        self.world.crash(visitor)
                    }
                }
            }
            4 => {
                for _ in 0..self.world.rng.random_range(3..7) {
                    self.start(host);
                    self.publish_briefly(host);
                }
            }
            5 => {
                self.isolate(host, true);
                self.pass_one_of(&[0, 6000]);
                self.publish_briefly(host);
                self.drain(host);
                self.pass_one_of(&[2000, 12_000]);
                self.isolate(host, false);
            }
            6 => {
                self.world.network.ports[host].down.bandwidth = Some(20_000);
                self.pass_one_of(&[3000, 10_000, 22_000]);
                self.is_feeding = self.world.rng.random();
                self.world.network.ports[host].down.bandwidth = None;
            }
            7 => {
                self.isolate(host, true);
                self.start(host);
                self.pass_one_of(&[2000, 8000]);
                self.isolate(host, false);
            }
            _ => {
                for _ in 0..10 {
                    liar::lie(&mut self.world, host);
                    self.pass_one_of(&[10, 300]);
                }
            }
        }
    }

    fn start(&mut self, host: usize) {
        self.drains.retain(|(draining, _)| *draining != host);
        self.world.start(host);
    }

    fn drain(&mut self, host: usize) {
        if self.world.with_lane(host, |lane, now| lane.drain(now)).is_some() {
            self.drains.push((host, self.world.now + DRAIN_TIMEOUT));
        }
    }

    /// As the manual says: stop it, wait until it has gone, and start it.
    fn restart(&mut self, host: usize) {
        self.drain(host);
        while self.drains.iter().any(|(draining, _)| *draining == host) {
            self.pass(Duration::from_millis(20));
        }
        self.pass_one_of(&[0, 200, 1000]);
        self.start(host);
        self.pass_one_of(&[50, 500]);
    }

    fn isolate(&mut self, host: usize, is_cut: bool) {
        let ports = self.world.network.ports.iter_mut().enumerate();
        ports.for_each(|(index, port)| port.is_far_side = index == host);
        self.world.cut([is_cut; 2]);
    }

    /// Starts a new node in the cluster of `member`.
    fn join_beside(&mut self, member: usize) -> Option<usize> {
        let world = &mut self.world;
        if world.hosts.len() >= MAX_HOSTS {
            return None;
        }
        let config = world.hosts[member].config.clone();
        let host = world.add(world.network.ports[member].cluster, &config, &[]);
        world.hosts[host].seeds = world.hosts[member].seeds.clone();
        world.start(host);
        Some(host)
    }

    fn publish_briefly(&mut self, host: usize) {
        for _ in 0..self.world.rng.random_range(1..5) {
            self.pass_one_of(&[5, 30, 150]);
            self.publish(host);
        }
        self.pass_one_of(&[0, 1, 3, 10, 50]);
    }

    fn publish(&mut self, host: usize) {
        let world = &mut self.world;
        for _ in 0..if world.rng.random_ratio(1, 10) { 40 } else { 1 } {
            let most = if world.rng.random_ratio(1, 40) { 60_000 } else { 1300 };
            let subject = SUBJECTS[world.rng.random_range(0..2)];
            let len = world.rng.random_range(0..most);
            _ = world.publish(host, subject, len);
        }
    }

    fn pass_one_of(&mut self, millis: &[u64]) {
        let millis = millis.choose(&mut self.world.rng).copied().unwrap_or_default();
        self.pass(Duration::from_millis(millis));
    }

    fn pass(&mut self, duration: Duration) {
        let end = self.world.now + duration;
        while self.world.now < end {
            if self.is_feeding
                && let Some(&host) = self.publishers.choose(&mut self.world.rng)
            {
                self.publish(host);
            }
            let world = &mut self.world;
            let wait = Duration::from_millis(world.rng.random_range(1..200));
            world.run_until(end.min(world.now + wait));
            self.drains.retain(|&(host, deadline)| {
                match &world.hosts[host].lane {
                    Some(lane) if lane.has_left() => world.stop(host, End::Left),
                    Some(_) if world.now < deadline => return true,
                    _ => world.crash(host),
                }
                false
            });
            self.symmetry.check(world);
        }
    }

    fn heal(&mut self) {
        self.is_feeding = false;
        self.world.network.conditions = Conditions::default();
        self.world.cut([false; 2]);
        for host in 0..self.world.hosts.len() {
            let cluster = self.world.network.ports[host].cluster;
            self.world.network.ports[host] = Port { cluster, ..Port::default() };
            self.world.hosts[host].is_reading = true;
            self.world.resume(host);
        }
        while !self.drains.is_empty() {
            self.pass(Duration::from_millis(100));
        }
        for host in 0..self.world.hosts.len() {
            if self.world.hosts[host].lane.is_none() && !self.visitors.contains(&host) {
                self.start(host);
            }
        }
    }

    fn converge(&mut self) -> Result<(), String> {
        for _ in 0..MAX_HEALING_SECONDS {
            self.pass(Duration::from_secs(1));
            let world = &self.world;
            if world.audit.violation.is_some() || (world.is_symmetric() && world.verdict().is_ok())
            {
                break;
            }
        }
        self.world.verdict()
    }
}

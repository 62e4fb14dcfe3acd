//! A small random case: a random cluster on a random network meets random faults. Then the network
//! heals, and everything must converge. The seed alone decides it all.

use std::time::Duration;

use rand::RngExt;
use rand::seq::{IndexedRandom, IteratorRandom};

use super::network::{Conditions, Port};
use super::overlay::Symmetry;
use super::world::World;
use crate::gossip::{BearerPolicy, Config, Identity, Mode};
use crate::settings::Size;

const SUBJECTS: [&str; 2] = ["kept", "other"];
const MAX_HEALING_SECONDS: u32 = 120;

struct Case {
    world: World,
    symmetry: Symmetry,
    publishers: Vec<usize>,
}

/// Runs the case that `seed` stands for, and says which promise it broke.
pub fn run_case(seed: u64) -> Result<(), String> {
    let mut case = Case::new(seed);
    for _ in 0..case.world.rng.random_range(4..12) {
        case.strike();
        let seconds = *[0.1, 0.5, 1.0, 2.0, 5.0, 12.0].choose(&mut case.world.rng).unwrap_or(&1.0);
        case.pass(Duration::from_secs_f64(seconds), true);
    }
    case.heal();
    case.converge()?;
    // Whatever is published from now on must simply arrive.
    case.pass(Duration::from_secs(5), false);
    case.converge()?;
    case.world.audit.count_from_here();
    case.pass(Duration::from_secs(1), true);
    case.converge()?;
    // A gap of unknown size lets the sums add up while delivery still waits at an old hole.
    for _ in 0..MAX_HEALING_SECONDS {
        let is_flood = case.world.audit.sources.iter().any(|source| source.is_flood);
        let fraction = case.world.delivered_fraction();
        if is_flood || fraction == 1.0 || fraction.is_nan() {
            return case.world.verdict();
        }
        case.pass(Duration::from_secs(1), false);
    }
    Err(format!("a healed cluster delivered only {}", case.world.delivered_fraction()))
}

impl Case {
    fn new(seed: u64) -> Self {
        let mut world = World::new(seed);
        let rng = &mut world.rng;
        // Short memories let a short case reach gaps and forgotten streams.
        let retention_time = Duration::from_secs(*[2, 4, 30].choose(rng).unwrap_or(&30));
        let config = Config {
            active_view: rng.random_range(3..=5),
            broadcast: if rng.random_ratio(1, 8) { Mode::Flood } else { Mode::Tree },
            retention_time,
            retention_bytes: Size::mib(if rng.random() { 1 } else { 64 }),
            max_payload: Size::kib(64),
            merge_interval: Duration::from_secs(5),
            ..Config::default()
        };
        let clusters = if rng.random_ratio(1, 3) { rng.random_range(2..=3) } else { 1 };
        let sizes: Vec<usize> = (0..clusters)
            .map(|_| rng.random_range(if clusters == 1 { 2..=20 } else { 1..=7 }))
            .collect();
        let is_filtering = clusters > 1 && rng.random();
        for (cluster, size) in sizes.iter().enumerate() {
            let first = world.hosts.len();
            let import = if is_filtering && cluster == clusters - 1 {
                vec![SUBJECTS[0].to_owned()]
            } else {
                Vec::new()
            };
            let seeds: Vec<_> = (first..first + size).take(world.rng.random_range(1..=2)).collect();
            for _ in 0..*size {
                let bearer = if world.rng.random_ratio(1, 12) {
                    BearerPolicy::Tcp
                } else {
                    BearerPolicy::Auto
                };
                world.add(
                    cluster,
                    &Config { import: import.clone(), bearer, ..config.clone() },
                    &seeds,
                );
            }
            // Two gateways to each earlier cluster make rings as well as redundancy.
            for earlier in (0..cluster).flat_map(|earlier| [earlier; 2]) {
                let to = sizes[..earlier].iter().sum::<usize>()
                    + world.rng.random_range(0..sizes[earlier]);
                let from = first + world.rng.random_range(0..*size);
                world.add_gateway(from, to);
            }
        }
        let count = world.rng.random_range(1..=4);
        let publishers = (0..world.hosts.len()).sample(&mut world.rng, count);
        let mut case = Self { world, symmetry: Symmetry::default(), publishers };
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

    fn strike(&mut self) {
        let world = &mut self.world;
        let host = world.rng.random_range(0..world.hosts.len());
        let port = &mut world.network.ports[host];
        let what = world.rng.random_range(0..14);
        match what {
            0 => world.crash(host),
            1 => world.start(host),
            2 => {
                world.crash(host);
                world.hosts[host].identity = Identity::from_secret(world.rng.random());
                world.start(host);
            }
            3 => world.pause(host),
            4 => (0..world.hosts.len()).for_each(|host| world.resume(host)),
            5 | 6 => {
                world
                    .network
                    .ports
                    .iter_mut()
                    .for_each(|port| port.is_far_side = world.rng.random());
                let is_cut = world.rng.random();
                world.cut(is_cut);
            }
            7 => (port.up.drops_udp, port.down.drops_udp) = world.rng.random(),
            8 => port.max_datagram = Some(world.rng.random_range(900..1472)),
            9 => port.down.bandwidth = Some(world.rng.random_range(20_000..500_000)),
            10 => port.up.bandwidth = Some(world.rng.random_range(20_000..500_000)),
            11 => world.hosts[host].is_reading ^= true,
            12 => _ = world.with_lane(host, |lane, now| lane.drain(now)),
            _ => self.change_conditions(),
        }
    }

    fn pass(&mut self, duration: Duration, is_publishing: bool) {
        let end = self.world.now + duration;
        while self.world.now < end {
            let world = &mut self.world;
            if is_publishing && let Some(&host) = self.publishers.choose(&mut world.rng) {
                for _ in 0..if world.rng.random_ratio(1, 10) { 40 } else { 1 } {
                    let most = if world.rng.random_ratio(1, 40) { 60_000 } else { 1300 };
                    let (subject, len) =
                        (SUBJECTS[world.rng.random_range(0..2)], world.rng.random_range(0..most));
                    _ = world.publish(host, subject, len);
                }
            }
            let wait = Duration::from_millis(world.rng.random_range(1..200));
            world.run_for(wait);
            for host in 0..world.hosts.len() {
                if world.hosts[host].lane.as_ref().is_some_and(|lane| lane.has_left()) {
                    world.crash(host);
                }
            }
            self.symmetry.check(world);
        }
    }

    fn heal(&mut self) {
        let world = &mut self.world;
        world.network.conditions = Conditions::default();
        world.cut([false; 2]);
        for host in 0..world.hosts.len() {
            world.network.ports[host] =
                Port { cluster: world.network.ports[host].cluster, ..Port::default() };
            world.hosts[host].is_reading = true;
            world.resume(host);
            if world.hosts[host].lane.as_ref().is_none_or(|lane| lane.is_draining()) {
                world.start(host);
            }
        }
    }

    fn converge(&mut self) -> Result<(), String> {
        for _ in 0..MAX_HEALING_SECONDS {
            self.pass(Duration::from_secs(1), false);
            let world = &self.world;
            if world.audit.violation.is_some() || (world.is_symmetric() && world.verdict().is_ok())
            {
                break;
            }
        }
        self.world.verdict()
    }
}

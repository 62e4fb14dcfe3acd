//! One measured run: nodes join, publish, meet a fault, and settle.

use std::time::Duration;

use rand::RngExt;
use rand::seq::SliceRandom;

use super::network::Conditions;
use super::overlay::Symmetry;
use super::world::World;
use crate::gossip::{Config, LaneCounters, Mode};
use crate::time::Tick;

const SUBJECT: &str = "sim";
/// Nodes that start in each second.
const JOIN_RATE: f64 = 2000.0;
/// Time for passive views to mix after the last node has started.
const MIXING_TIME: Duration = Duration::from_secs(10);
/// Publishing before a fault, so that it meets trees that are in use.
const LEAD_TIME: Duration = Duration::from_secs(2);
const MAX_SETTLING_TIME: Duration = Duration::from_secs(90);
const LOOK_INTERVAL: Duration = Duration::from_millis(100);

/// What to simulate.
#[derive(Clone, Debug)]
pub struct Scenario {
    pub seed: u64,
    /// In each cluster.
    pub nodes: usize,
    pub clusters: usize,
    /// The relays of a further cluster, to which each of the others has its gateways. With none,
    /// the clusters form a ring.
    pub backbone: usize,
    pub gateways: usize,
    pub conditions: Conditions,
    /// Bytes a second, up and down, at each node.
    pub bandwidth: Option<u64>,
    pub broadcast: Mode,
    pub publishers: usize,
    /// Messages a second, from all publishers together.
    pub rate: f64,
    pub payload: usize,
    /// How long to publish after the fault.
    pub duration: Duration,
    /// The shares of nodes that crash, that restart, and that pause for ten seconds.
    pub crash: f64,
    pub restart: f64,
    pub pause: f64,
    pub partition: Duration,
    pub is_one_way: bool,
}

/// What came of it.
#[derive(Clone, Debug, PartialEq)]
pub struct Outcome {
    pub published: u64,
    pub delivered_fraction: f64,
    pub duplicates: u64,
    pub gaps: u64,
    pub copies_per_delivery: f64,
    pub max_hops: u8,
    /// From the end of the fault until the overlay was whole.
    pub heal: Option<Duration>,
    pub false_evictions: u64,
    /// Control bytes for each byte of data, while publishing after the fault.
    pub control_share: f64,
    /// Copies that came in through gateways for each foreign message, in the worst cluster.
    pub entries_per_cluster: f64,
    pub simulated: Duration,
    pub verdict: Result<(), String>,
}

struct Run<'a> {
    scenario: &'a Scenario,
    world: World,
    publishers: Vec<usize>,
    next_publication: (Tick, usize),
    symmetry: Symmetry,
    looks: u32,
    /// When the fault ended, while the overlay has yet to heal.
    healing_since: Option<Tick>,
    heal: Option<Duration>,
    on_time: &'a mut dyn FnMut(Duration),
}

impl Scenario {
    fn has_fault(&self) -> bool {
        self.crash + self.restart + self.pause > 0.0 || !self.partition.is_zero()
    }

    fn hosts(&self) -> usize {
        self.nodes * self.clusters + self.backbone
    }

    /// About how much time it will simulate.
    pub fn length(&self) -> Duration {
        Duration::from_secs_f64(self.hosts() as f64 / JOIN_RATE)
            + MIXING_TIME
            + LEAD_TIME
            + self.partition
            + self.duration
    }

    /// Runs it, telling `on_time` of the simulated time as that passes.
    pub fn run(&self, on_time: &mut dyn FnMut(Duration)) -> Outcome {
        let (world, mut expendable) = self.lay_out();
        let mut publishers = expendable.split_off(expendable.len().saturating_sub(self.publishers));
        publishers.extend(
            (0..self.hosts())
                .filter(|host| world.hosts[*host].seeds.is_empty())
                .take(self.publishers - publishers.len()),
        );
        let mut run = Run {
            scenario: self,
            world,
            publishers,
            next_publication: (Tick::NEVER, 0),
            symmetry: Symmetry::default(),
            looks: 0,
            healing_since: None,
            heal: None,
            on_time,
        };
        for host in 0..self.hosts() {
            run.pass(Duration::from_secs_f64(1.0 / JOIN_RATE));
            run.world.start(host);
        }
        run.pass(MIXING_TIME);
        run.next_publication.0 = run.world.now;
        if self.has_fault() {
            run.pass(LEAD_TIME);
            run.strike(&expendable);
        }
        run.measure()
    }

    /// Returns the world, and in random order the nodes that are no seeds.
    fn lay_out(&self) -> (World, Vec<usize>) {
        let mut world = World::new(self.seed);
        world.network.conditions = self.conditions.clone();
        let config = Config { broadcast: self.broadcast, ..Config::default() };
        let sizes = std::iter::repeat_n(self.nodes, self.clusters).chain([self.backbone]);
        for (cluster, size) in sizes.enumerate() {
            let seed = [world.hosts.len()];
            (0..size).for_each(|index| {
                _ = world.add(cluster, &config, if index == 0 { &[] } else { &seed })
            });
        }
        for port in &mut world.network.ports {
            (port.up.bandwidth, port.down.bandwidth) = (self.bandwidth, self.bandwidth);
        }
        let is_alone = self.clusters == 1 && self.backbone == 0;
        for (cluster, gateway) in (0..self.clusters)
            .flat_map(|cluster| (0..self.gateways).map(move |each| (cluster, each)))
            .filter(|_| !is_alone)
        {
            let to = match self.backbone {
                0 => {
                    (cluster + 1) % self.clusters * self.nodes
                        + (self.gateways + gateway) % self.nodes
                }
                relays => self.clusters * self.nodes + (cluster * self.gateways + gateway) % relays,
            };
            world.add_gateway(cluster * self.nodes + gateway % self.nodes, to);
        }
        let mut others: Vec<_> =
            (0..self.hosts()).filter(|host| !world.hosts[*host].seeds.is_empty()).collect();
        others.shuffle(&mut world.rng);
        (world, others)
    }
}

impl Run<'_> {
    /// Lets time pass, publishing and looking at the overlay on the way.
    fn pass(&mut self, duration: Duration) {
        let end = self.world.now + duration;
        loop {
            let look_at = Tick::ZERO + LOOK_INTERVAL * (self.looks + 1);
            let (publish_at, turn) = self.next_publication;
            self.world.run_until(end.min(look_at).min(publish_at));
            if publish_at <= self.world.now {
                // A publisher that is held back or paused lets its turn go.
                _ = self.world.publish(
                    self.publishers[turn % self.publishers.len()],
                    SUBJECT,
                    self.scenario.payload,
                );
                self.next_publication =
                    (publish_at + Duration::from_secs_f64(1.0 / self.scenario.rate), turn + 1);
            } else if look_at <= self.world.now {
                self.look();
            } else {
                return;
            }
        }
    }

    fn look(&mut self) {
        self.looks += 1;
        (self.on_time)(self.world.now - Tick::ZERO);
        if self.looks.is_multiple_of(20) {
            self.symmetry.check(&mut self.world);
        }
        if let Some(since) = self.healing_since.take_if(|_| self.world.is_whole()) {
            self.heal = Some(self.world.now - since);
        }
    }

    fn strike(&mut self, mut victims: &[usize]) {
        let scenario = self.scenario;
        let mut draw = |share: f64| {
            victims
                .split_off(..victims.len().min((share * scenario.hosts() as f64).round() as usize))
                .unwrap_or_default()
        };
        draw(scenario.crash).iter().for_each(|host| self.world.crash(*host));
        draw(scenario.restart).iter().for_each(|host| self.world.start(*host));
        let paused = draw(scenario.pause);
        paused.iter().for_each(|host| self.world.pause(*host));
        if !scenario.partition.is_zero() {
            let mut sides: Vec<_> = (0..scenario.hosts()).map(|host| host % 2 == 1).collect();
            sides.shuffle(&mut self.world.rng);
            self.world
                .network
                .ports
                .iter_mut()
                .zip(sides)
                .for_each(|(port, is_far)| port.is_far_side = is_far);
            let is_near_cut = self.world.rng.random();
            self.world
                .cut([is_near_cut || !scenario.is_one_way, !is_near_cut || !scenario.is_one_way]);
            self.pass(scenario.partition);
            self.world.cut([false; 2]);
        }
        if !paused.is_empty() {
            self.pass(Duration::from_secs(10).saturating_sub(scenario.partition));
            paused.iter().for_each(|host| self.world.resume(*host));
        }
    }

    fn measure(mut self) -> Outcome {
        self.world.audit.count_from_here();
        (self.healing_since, self.heal) = if self.scenario.has_fault() {
            (Some(self.world.now), None)
        } else {
            (None, Some(Duration::ZERO))
        };
        let bytes = |world: &World| {
            (world.total(|each| each.link.control_bytes), world.total(|each| each.link.sent_bytes))
        };
        let before = bytes(&self.world);
        self.pass(self.scenario.duration);
        let after = bytes(&self.world);
        let control = (after.0 - before.0) as f64;

        self.next_publication.0 = Tick::NEVER;
        let deadline = self.world.now + MAX_SETTLING_TIME;
        self.pass(Duration::from_secs(2));
        while self.world.now < deadline
            && self.world.audit.violation.is_none()
            && self.world.verdict().is_err()
        {
            self.pass(Duration::from_secs(2));
        }

        let (world, audit) = (&self.world, &self.world.audit);
        let ratio = |of: fn(&LaneCounters) -> u64, to: fn(&LaneCounters) -> u64| {
            world.total(of) as f64 / world.total(to) as f64
        };
        Outcome {
            published: audit.sources.iter().map(|source| u64::from(source.published)).sum(),
            delivered_fraction: world.delivered_fraction(),
            duplicates: audit.duplicates,
            gaps: audit.gaps,
            copies_per_delivery: ratio(
                |each| each.broadcast.received_messages,
                |each| each.broadcast.delivered_messages,
            ),
            max_hops: audit.max_hops,
            heal: self.heal,
            false_evictions: world.false_evictions,
            control_share: control / ((after.1 - before.1) as f64 - control),
            entries_per_cluster: self.entries_per_cluster(),
            simulated: world.now - Tick::ZERO,
            verdict: world.verdict(),
        }
    }

    fn entries_per_cluster(&self) -> f64 {
        let world = &self.world;
        let cluster_of = |host: usize| world.network.ports[host].cluster;
        let mut entries = vec![0; self.scenario.clusters + 1];
        for (host, lane) in world
            .hosts
            .iter()
            .enumerate()
            .filter_map(|(host, each)| Some((host, each.lane.as_ref()?)))
        {
            entries[cluster_of(host)] += lane.counters().broadcast.imported_messages;
        }
        let foreign = |cluster| {
            let sources =
                world.audit.sources.iter().filter(|source| cluster_of(source.host) != cluster);
            sources.map(|source| f64::from(source.published)).sum::<f64>()
        };
        let each = entries.into_iter().enumerate().filter(|(_, entries)| *entries > 0);
        each.map(|(cluster, entries)| entries as f64 / foreign(cluster).max(1.0))
            .fold(f64::NAN, f64::max)
    }
}

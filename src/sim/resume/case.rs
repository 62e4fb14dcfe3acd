//! A small random case: subscribers roam among relays, a second cluster and leaves, which are restarted
//! meanwhile, while the holder of a grant lies. Only in a rough case may there be any gap.

use std::sync::Arc;
use std::time::Duration;

use rand::RngExt;
use rand::seq::{IndexedRandom, IteratorRandom};

use super::roamer::{Roamer, Site};
use crate::gossip::{ClusterKey, Config, Grant, Keyring, state};
use crate::settings::Size;
use crate::sim::liar;
use crate::sim::network::{Conditions, LISTEN_PORT, address};
use crate::sim::promise::End;
use crate::sim::world::World;

const SUBJECTS: [&str; 3] = ["kept", "other", "rare"];
const PATTERNS: [&str; 4] = [">", "other", "other", "rare"];
const LEAF: usize = 2;
const ROGUE: usize = 3;

struct Case {
    world: World,
    sites: Vec<Option<Site>>,
    /// The hosts that dial the backbone, and the one that lies.
    leaves: Vec<usize>,
    rogue: Option<usize>,
    roamers: Vec<Roamer>,
    is_rough: bool,
    is_feeding: bool,
}

/// Runs the case that `seed` stands for, and says which promise it broke.
pub fn run_case(seed: u64) -> Result<(), String> {
    let mut case = Case::new(seed);
    case.pass(2000)?;
    case.is_feeding = true;
    for _ in 0..case.world.rng.random_range(8..20) {
        case.act()?;
        case.pass_one_of(&[0, 5, 50, 300, 1000])?;
    }
    case.is_feeding = false;
    case.world.network.conditions = Conditions::default();
    (0..case.roamers.len()).try_for_each(|roamer| case.roam(roamer))?;
    let mut verdict = Ok(());
    // What a crash has taken is sought for most of retention, in case a node out of reach has it.
    let search =
        if case.is_rough { case.world.hosts[0].config.retention_time.as_secs() } else { 0 };
    for _ in 0..search.max(60) {
        case.pass(1000)?;
        verdict = case.verdict();
        if verdict.is_ok() {
            break;
        }
    }
    verdict
}

impl Case {
    fn new(seed: u64) -> Self {
        let mut world = World::new(seed);
        world.examine_closely();
        world.state = Some(state::Config::default());
        let rng = &mut world.rng;
        let is_rough = rng.random_ratio(1, 3);
        let config = Config {
            retention_time: Duration::from_secs(if is_rough && rng.random() { 3 } else { 120 }),
            retention_bytes: Size::mib(if is_rough && rng.random() { 1 } else { 64 }),
            max_payload: Size::kib(64),
            merge_interval: Duration::from_secs(5),
            ..Config::default()
        };
        let mut share = |most| if rng.random() { rng.random_range(0.0..most) } else { 0.0 };
        let conditions = Conditions {
            loss: share(0.05),
            duplication: share(0.1),
            reordering: share(0.3),
            lateness: Duration::from_secs_f64(share(0.05)),
            latency: Duration::from_secs_f64(0.0002 + share(0.005)),
            wan_latency: Duration::from_secs_f64(share(0.04)),
        };
        world.network.conditions = conditions;

        let key = |secret| Keyring::from_iter([ClusterKey::from_secret([secret; 32])]);
        let grant = |cluster: usize, import: &str| {
            Arc::new(Grant::new(
                &format!("cluster-{cluster}"),
                key(cluster as u8),
                &[import.to_owned()],
                &[],
            ))
        };
        for _ in 0..world.rng.random_range(3..=5) {
            let relay = world.add(0, &config, &[0, 1]);
            world.hosts[relay].keys.grants = vec![grant(LEAF, ">"), grant(ROGUE, "kept")];
        }
        if world.rng.random() {
            let first = world.hosts.len();
            for relay in 0..2 {
                let host = world.add(1, &config, &[first, first + 1]);
                world.add_gateway(host, relay);
            }
        }
        let (first, is_granted, mut leaves) =
            (world.hosts.len(), world.rng.random::<bool>(), Vec::new());
        for number in 0..world.rng.random_range(0..=3) {
            let host = world.add(LEAF, &config, &[first]);
            world.hosts[host].is_leaf = true;
            if is_granted {
                world.hosts[host].keys.gateway = key(LEAF as u8);
            }
            leaves.extend((number == 0 || world.rng.random()).then_some(host));
        }
        let rogue = world.rng.random::<bool>().then(|| world.add(ROGUE, &config, &[]));
        if let Some(host) = rogue {
            (world.hosts[host].is_leaf, world.hosts[host].keys.gateway) = (true, key(ROGUE as u8));
            leaves.push(host);
        }

        let roamers = (0..3).map(|_| Roamer::new(PATTERNS[world.rng.random_range(0..4)])).collect();
        let sites = world.hosts.iter().map(|_| None).collect();
        let mut case = Self { world, sites, leaves, rogue, roamers, is_rough, is_feeding: false };
        (0..case.sites.len()).for_each(|host| case.start(host));
        case
    }

    fn start(&mut self, host: usize) {
        let is_leaf = self.leaves.contains(&host);
        let wanted = if Some(host) == self.rogue { ">" } else { SUBJECTS[0] };
        self.sites[host] = Some(Site::start(&mut self.world, host, is_leaf.then_some(wanted)));
        if is_leaf {
            self.world.with_lane(host, |lane, now| {
                lane.set_backbone(now, &[0, 1].map(|it| address(it, LISTEN_PORT)), true)
            });
        }
    }

    fn any_host(&mut self) -> usize {
        let honest = (0..self.sites.len()).filter(|host| Some(*host) != self.rogue);
        honest.choose(&mut self.world.rng).unwrap_or_default()
    }

    fn roam(&mut self, roamer: usize) -> Result<(), String> {
        let host = self.any_host();
        let Some(site) = &self.sites[host] else { return Ok(()) };
        self.roamers[roamer].move_to(&mut self.world, host, site).map_err(|error| error.to_string())
    }

    fn act(&mut self) -> Result<(), String> {
        let (host, roamer) = (self.any_host(), self.world.rng.random_range(0..self.roamers.len()));
        match self.world.rng.random_range(0..if self.is_rough { 11 } else { 8 }) {
            0..4 => self.roam(roamer)?,
            4 => {
                self.roamers[roamer].at = None;
                self.pass_one_of(&[300, 2000, 4000])?;
                self.roam(roamer)?;
            }
            5 => {
                for _ in 0..10 {
                    self.rogue.inspect(|rogue| liar::lie_as_stranger(&mut self.world, *rogue));
                    self.pass(10)?;
                }
            }
            6 | 7 => {
                self.world.with_lane(host, |lane, now| lane.drain(now));
                let deadline = self.world.now + Duration::from_secs(10);
                while self.world.with_lane(host, |lane, _| lane.has_left()) == Some(false)
                    && self.world.now < deadline
                {
                    self.pass(20)?;
                }
                self.world
                    .stop(host, if self.world.now < deadline { End::Left } else { End::Crash });
                self.pass_one_of(&[0, 500])?;
                self.start(host);
                // As an operator does: the next is stopped once this one is ready.
                for _ in 0..200 {
                    self.roam_all_from(host)?;
                    if self.world.with_lane(host, |lane, _| lane.is_ready() && !lane.is_cut_off())
                        == Some(true)
                    {
                        break;
                    }
                    self.pass(50)?;
                }
                self.pass(500)?;
            }
            8 => self.start(host),
            9 => liar::lie(&mut self.world, host),
            _ => {
                let ports = self.world.network.ports.iter_mut().enumerate();
                ports.for_each(|(index, port)| port.is_far_side = index == host);
                self.world.cut([true; 2]);
                self.pass_one_of(&[300, 2000, 6000])?;
                self.world.cut([false; 2]);
            }
        }
        Ok(())
    }

    /// Those who were at a node that has been restarted come straight back, or go elsewhere.
    fn roam_all_from(&mut self, host: usize) -> Result<(), String> {
        for index in 0..self.roamers.len() {
            match &self.sites[host] {
                _ if self.roamers[index].at.as_ref().is_some_and(|(_, it)| !it.is_over()) => {}
                Some(site) if self.world.rng.random() => self.roamers[index]
                    .move_to(&mut self.world, host, site)
                    .map_err(|it| it.to_string())?,
                _ => self.roam(index)?,
            }
        }
        Ok(())
    }

    fn pass_one_of(&mut self, millis: &[u64]) -> Result<(), String> {
        let millis = millis.choose(&mut self.world.rng).copied().unwrap_or_default();
        self.pass(millis)
    }

    fn pass(&mut self, millis: u64) -> Result<(), String> {
        let end = self.world.now + Duration::from_millis(millis);
        while self.world.now < end {
            let (host, world) = (self.any_host(), &mut self.world);
            if self.is_feeding && !world.hosts[host].is_leaf {
                let subject = SUBJECTS
                    [if world.rng.random_ratio(1, 50) { 2 } else { world.rng.random_range(0..2) }];
                for _ in 0..if world.rng.random_ratio(1, 10) { 30 } else { 1 } {
                    let most = if world.rng.random_ratio(1, 60) { 40_000 } else { 400 };
                    let len = world.rng.random_range(0..most);
                    _ = world.publish(host, subject, len);
                }
            }
            let wait = Duration::from_millis(
                world.rng.random_range(1..if self.is_feeding { 40 } else { 100 }),
            );
            world.run_until(end.min(world.now + wait));
            for roamer in &mut self.roamers {
                let most = if self.is_feeding && world.rng.random() {
                    world.rng.random_range(0..20)
                } else {
                    usize::MAX
                };
                roamer.read(world, most)?;
            }
        }
        self.world.audit.violation.clone().map_or(Ok(()), Err)
    }

    fn verdict(&self) -> Result<(), String> {
        let world = &self.world;
        let mut has_stolen = false;
        for lane in self.rogue.iter().filter_map(|rogue| world.hosts[*rogue].lane.as_ref()) {
            lane.replay(|run| has_stolen |= run.messages().any(|it| it.subject != b"kept"));
        }
        let gap =
            self.roamers.iter().find_map(|roamer| roamer.gaps.first()).filter(|_| !self.is_rough);
        if has_stolen {
            return Err("the holder of a grant has read beyond it".to_owned());
        } else if let Some(gap) = gap {
            return Err(format!("with no fault, a roamer got a gap: {gap:?}"));
        }
        self.roamers.iter().try_for_each(|roamer| roamer.balance(world))?;
        let mut honest = world.running().filter(|host| Some(*host) != self.rogue);
        honest.try_for_each(|host| {
            world.audit.balance(host, |source| world.is_meant_for(host, source))
        })
    }
}

//! A small random case for queue groups and requests. Workers, responders and nodes come and go under
//! traffic, and in half of the cases nodes also crash, pause and are cut off.

use std::time::Duration;

use rand::RngExt;
use rand::seq::IndexedRandom;

use super::audit::Job;
use super::{JobAudit, Workers};
use crate::gossip::{Config, state};
use crate::sim::network::Conditions;
use crate::sim::promise::End;
use crate::sim::world::World;
use crate::time::Tick;

const SUBJECTS: [&str; 4] = ["jobs.kept", "jobs.other", "ask.kept", "ask.other"];
const PATTERNS: [&str; 6] = ["jobs.*", "jobs.kept", "jobs.other", "*.other", "ask.*", "ask.kept"];
/// The group that has a member for all jobs on the first node, from some time to the end.
const STEADY: &str = "steady";
const GROUPS: [Option<&str>; 4] = [Some(STEADY), Some(STEADY), Some("fickle"), None];
const DRAIN_TIME: Duration = Duration::from_secs(5);
/// How long a node may take to be linked, and to be listed as alive again after a fault.
const SETTLING: Duration = Duration::from_secs(20);

struct Case {
    world: World,
    /// The first node of each cluster, which is its seed and gateway, and is spared.
    pillars: Vec<usize>,
    is_rough: bool,
    /// The first job that the steady member is there for.
    steady_since: usize,
    /// The nodes that are stopping, each with the deadline of its lanes once they are.
    drains: Vec<(usize, Option<Tick>)>,
    crashes: Vec<(usize, Tick)>,
    /// When each node was last started, and when it then had its first link.
    joins: Vec<(usize, Tick, Tick)>,
    /// When the first pause or partition began.
    disturbed_at: Tick,
    is_feeding: bool,
}

/// Runs the case that `seed` stands for, and says which promise it broke.
pub fn run_case(seed: u64) -> Result<(), String> {
    let mut case = Case::new(seed);
    let steps = case.world.rng.random_range(10..30);
    for step in 0..steps {
        if step == steps / 4 {
            case.steady_since = case.published();
            let since = case.steady_since;
            case.with_workers(0, |workers, _| {
                workers.subscribe(since, "jobs.*", Some(STEADY), false)
            });
        }
        case.act();
        let millis = [0, 1, 5, 30, 200, 1000].choose(&mut case.world.rng).copied();
        case.pass(Duration::from_millis(millis.unwrap_or_default()));
    }
    case.heal();
    case.verdict()
}

impl Case {
    fn new(seed: u64) -> Self {
        let mut world = World::new(seed);
        (world.state, world.jobs) = (Some(state::Config::default()), Some(JobAudit::default()));
        let mut pillars = Vec::new();
        for cluster in 0..world.rng.random_range(1..=2) {
            let is_filtered = cluster > 0 && world.rng.random();
            let import = Vec::from_iter(is_filtered.then(|| "*.kept".to_owned()));
            let config =
                Config { import, merge_interval: Duration::from_secs(5), ..Config::default() };
            let first = *pillars.push_mut(world.add(cluster, &config, &[]));
            (0..world.rng.random_range(1..=4))
                .for_each(|_| _ = world.add(cluster, &config, &[first]));
            if cluster > 0 {
                world.add_gateway(first, 0);
            }
        }
        let mut share =
            |most| if world.rng.random() { world.rng.random_range(0.0..most) } else { 0.0 };
        let conditions = Conditions {
            loss: share(0.05),
            duplication: share(0.1),
            reordering: share(0.3),
            lateness: Duration::from_secs_f64(share(0.02)),
            latency: Duration::from_secs_f64(0.0002 + share(0.005)),
            wan_latency: Duration::from_secs_f64(share(0.04)),
        };
        world.network.conditions = conditions;
        let (is_rough, never) = (world.rng.random(), Tick::NEVER);
        let (drains, crashes, joins) = Default::default();
        let mut case = Self {
            world,
            pillars,
            is_rough,
            steady_since: usize::MAX,
            drains,
            crashes,
            joins,
            disturbed_at: never,
            is_feeding: false,
        };
        (0..case.world.hosts.len()).for_each(|host| case.start(host));
        case.pass(Duration::from_secs(3));
        case.is_feeding = true;
        case
    }

    fn with_workers<T>(
        &mut self,
        host: usize,
        act: impl FnOnce(&mut Workers, Tick) -> T,
    ) -> Option<T> {
        let now = self.world.with_lane(host, |_, now| now)?;
        Some(act(self.world.hosts[host].workers.as_mut()?, now))
    }

    fn published(&self) -> usize {
        self.world.jobs.as_ref().map_or(0, |audit| audit.jobs.len())
    }

    fn start(&mut self, host: usize) {
        self.world.start(host);
        self.joins.push((host, self.world.now, Tick::NEVER));
    }

    fn is_stopping(&self, host: usize) -> bool {
        self.drains.iter().any(|(stopping, _)| *stopping == host)
    }

    fn act(&mut self) {
        let (since, now) = (self.published(), self.world.now);
        let World { rng, hosts, .. } = &mut self.world;
        let host = rng.random_range(0..hosts.len());
        let (pattern, group) = (PATTERNS[rng.random_range(0..6)], GROUPS[rng.random_range(0..4)]);
        let (is_single, kind) =
            (rng.random_ratio(1, 4), rng.random_range(0..if self.is_rough { 13 } else { 10 }));
        let is_spared = self.pillars.contains(&host);
        match kind {
            _ if self.world.hosts[host].lane.is_none() => self.start(host),
            _ if self.is_stopping(host) => {}
            0..5 => {
                _ = self.with_workers(host, |it, _| it.subscribe(since, pattern, group, is_single))
            }
            5..8 if host != 0 => _ = self.with_workers(host, |it, _| it.unsubscribe()),
            _ if is_spared => {}
            8 | 9 => {
                if self
                    .with_workers(host, |it, now| it.dispatcher.drain(now, now + DRAIN_TIME))
                    .is_some()
                {
                    self.drains.push((host, None));
                }
            }
            10 => {
                self.world.crash(host);
                self.crashes.push((host, now));
            }
            11 => {
                self.disturbed_at = self.disturbed_at.min(now);
                self.world.pause(host);
                self.pass_one_of(&[300, 2000, 6000]);
                self.world.resume(host);
            }
            _ => {
                self.disturbed_at = self.disturbed_at.min(now);
                let ports = self.world.network.ports.iter_mut().enumerate();
                ports.for_each(|(index, port)| port.is_far_side = index == host);
                self.world.cut([true; 2]);
                self.pass_one_of(&[300, 2000, 6000]);
                self.world.cut([false; 2]);
            }
        }
    }

    fn pass_one_of(&mut self, millis: &[u64]) {
        let millis = millis.choose(&mut self.world.rng).copied().unwrap_or_default();
        self.pass(Duration::from_millis(millis));
    }

    fn pass(&mut self, duration: Duration) {
        let end = self.world.now + duration;
        loop {
            let rng = &mut self.world.rng;
            let (host, wait) =
                (rng.random_range(0..self.world.hosts.len()), rng.random_range(0..20));
            let (subject, is_request) = (SUBJECTS[rng.random_range(0..4)], rng.random());
            if self.is_feeding && !self.is_stopping(host) {
                let burst = if self.world.rng.random_ratio(1, 10) { 20 } else { 1 };
                (0..burst).for_each(|_| _ = self.world.publish_job(host, subject, is_request));
            }
            let wait = Duration::from_millis(if self.is_feeding { wait } else { 100 });
            self.world.run_until(end.min(self.world.now + wait));
            self.tend_nodes();
            if self.world.now >= end {
                break;
            }
        }
    }

    fn tend_nodes(&mut self) {
        let world = &self.world;
        for (host, _, linked_at) in self.joins.iter_mut().filter(|join| join.2 == Tick::NEVER) {
            let links_back = |peer| world.view(peer).any(|back| back == *host);
            *linked_at = if world.view(*host).any(links_back) { world.now } else { Tick::NEVER };
        }
        for (host, deadline) in std::mem::take(&mut self.drains) {
            let now = self.world.now;
            let step = |workers: &mut Workers, now| {
                !workers.unsubscribe() && workers.dispatcher.is_drained(now)
            };
            match deadline {
                None if self.with_workers(host, step) == Some(true) => {
                    self.world.with_lane(host, |lane, now| lane.drain(now));
                    self.drains.push((host, Some(now + DRAIN_TIME)));
                }
                Some(_) if self.world.with_lane(host, |lane, _| lane.has_left()) == Some(true) => {
                    self.world.stop(host, End::Left)
                }
                Some(deadline) if deadline <= now => {
                    self.world.crash(host);
                    self.crashes.push((host, now));
                }
                _ => self.drains.push((host, deadline)),
            }
        }
    }

    fn heal(&mut self) {
        self.is_feeding = false;
        self.world.network.conditions = Conditions::default();
        self.pass(if self.is_rough { SETTLING } else { DRAIN_TIME });
    }

    /// Whether a crash may have taken a job before anybody else had counted it.
    fn went_with_a_node(&self, job: &Job) -> bool {
        let had_it = |host| job.host == host || job.refused_on.contains(&host);
        self.crashes.iter().any(|(host, at)| had_it(*host) && *at >= job.at)
    }

    /// Whether the life that a node had at some time was linked to its cluster by then.
    fn was_linked(&self, host: usize, at: Tick) -> bool {
        let mut lives =
            self.joins.iter().filter(|(its, started, _)| *its == host && *started <= at);
        lives.next_back().is_some_and(|(.., linked_at)| *linked_at <= at)
    }

    fn verdict(&mut self) -> Result<(), String> {
        let last = self.published();
        self.world.publish_job(0, "void", true);
        self.pass(Duration::from_secs(1));
        let audit = self.world.jobs.as_ref().ok_or("there is no audit")?;
        audit.violation.clone().map_or(Ok(()), Err)?;
        if !audit.jobs.get(last).is_some_and(|request| request.is_unheard) {
            return Err("a request that nobody hears got no status 503".to_owned());
        }
        let is_in_touch = |job: &Job| job.at + SETTLING / 4 < self.disturbed_at;
        for job in audit.jobs.iter().filter(|job| job.is_unheard && is_in_touch(job)) {
            if let Some(host) = job.heard_on.filter(|host| self.was_linked(*host, job.at)) {
                return Err(format!("a 503 came for what node {host} heard: {job:?}"));
            }
        }
        let is_owed =
            |job: &&Job| job.subject.starts_with("jobs.") && job.number >= self.steady_since;
        let is_lost = |job: &&Job| job.done.iter().all(|(group, _)| *group != STEADY);
        let owed = audit.jobs.iter().filter(is_owed).filter(|job| !self.went_with_a_node(job));
        let lost = owed.filter(is_lost);
        let (first, announced) = (lost.clone().next(), audit.announced.get(STEADY));
        let lost = lost.count() as u64;
        match announced.copied().unwrap_or_default() {
            announced if !self.is_rough && lost + announced > 0 => Err(format!(
                "with no fault, {lost} jobs were lost and {announced} announced: {first:?}"
            )),
            announced if lost > announced && audit.gaps == 0 => {
                Err(format!("{lost} jobs were lost, and only {announced} announced: {first:?}"))
            }
            _ => Ok(()),
        }
    }
}

impl World {
    /// Publishes an audited job or request, and says whether the node took it.
    pub fn publish_job(&mut self, host: usize, subject: &'static str, is_request: bool) -> bool {
        let Some(now) = self.with_lane(host, |_, now| now) else { return false };
        let host = &mut self.hosts[host];
        let parts = host.workers.as_mut().zip(host.lane.as_deref_mut().zip(self.jobs.as_mut()));
        parts.is_some_and(|(workers, parts)| {
            workers.publish(parts, (self.now, now), subject, is_request)
        })
    }
}

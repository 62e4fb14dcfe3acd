//! `bruit bench cluster`: real processes on loopback, with a subscriber on every one.

use std::net::TcpStream;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::check::Tally;
use super::load::{Publisher, Subscriber};
use super::options::{Common, Traffic};
use super::process::{Relay, allowed_cpus};
use super::progress::Progress;
use super::report::Report;
use super::schedule::{Latency, Schedule, now};
use crate::admin::{Status, fetch_status};
use crate::settings::Invalid;

/// Each origin is a connection and a thread.
const MAX_ORIGINS: u32 = 256;
const PROBE: Duration = Duration::from_secs(1);
/// Each try offers this share of what the one before carried.
const BACK_OFF: f64 = 0.85;
const MAX_TRIES: u32 = 8;
/// A run is over when nothing has arrived for this long.
const SILENCE: Duration = Duration::from_secs(5);
const PATIENCE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(20);

/// The flags of `bruit bench cluster`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// How many processes form the cluster
    #[arg(long, value_name = "N", default_value = "8", value_parser = clap::value_parser!(u32).range(2..=512))]
    nodes: u32,
    #[command(flatten)]
    traffic: Traffic,
    #[command(flatten)]
    common: Common,
}

/// What one run at one rate gave.
struct Run {
    offered: u64,
    accepted: u64,
    /// From the first scheduled send to the last arrival, or to the run's planned end if later.
    elapsed: Duration,
    tally: Tally,
    latency: Latency,
    missed: u64,
    cost: Cost,
}

/// Totals over all nodes.
struct Cost {
    cpu: Duration,
    copies: u64,
    deliveries: u64,
}

pub(super) fn run(args: &Args) -> Result<()> {
    let refuse = |flag: &str, reason| Err(Invalid { name: flag.to_owned(), reason }.into());
    if args.traffic.origins > MAX_ORIGINS {
        return refuse("--origins", format!("a cluster takes at most {MAX_ORIGINS}"));
    }
    if args.common.io.eq_ignore_ascii_case("xdp") {
        return refuse("--io xdp", "a cluster runs on loopback; use `bench relay`".to_owned());
    }
    let mut cluster = Cluster::start(args)?;
    let run = match args.common.rate {
        Some(rate) => {
            // Trees form with the first messages, which is no part of the steady state.
            cluster.run("warming up", PROBE.min(args.common.duration), Some(rate))?;
            cluster.run("measuring", args.common.duration, Some(rate))?
        }
        None => cluster.search()?,
    };
    cluster.report(&run)?.print(args.common.json)
}

struct Cluster<'a> {
    args: &'a Args,
    nodes: Vec<Relay>,
    runs: u32,
}

impl<'a> Cluster<'a> {
    fn start(args: &'a Args) -> Result<Self> {
        let _progress = Progress::start("starting", Duration::from_millis(100) * args.nodes);
        let cpus = allowed_cpus();
        let count = args.nodes as usize;
        let mut shares = cpus.chunks_exact((cpus.len() / count).max(1)).cycle();
        let mut flags = args.common.node_flags();
        flags.push(format!("--broadcast={}", args.traffic.broadcast));
        let mut nodes = vec![Relay::start(shares.next().unwrap_or_default(), &flags)?];
        flags.push(format!("--seed={}", nodes[0].address("listen")?));
        for _ in 1..count {
            nodes.push(Relay::start(shares.next().unwrap_or_default(), &flags)?);
        }
        let deadline = now() + PATIENCE;
        for node in &nodes {
            while !status(node)?.ready {
                ensure!(now() < deadline, "a node did not join the cluster: {}", node.log());
                std::thread::sleep(POLL);
            }
        }
        Ok(Self { args, nodes, runs: 0 })
    }

    /// Lets back-pressure find the peak, then backs off until a paced run keeps up and loses nothing.
    fn search(&mut self) -> Result<Run> {
        let duration = self.args.common.duration;
        let mut run = self.run("probing", PROBE, None)?;
        for _ in 0..MAX_TRIES {
            let carried = self.each(run.tally.delivered) as f64 / run.elapsed.as_secs_f64();
            run = self.run("measuring", duration, Some(((carried * BACK_OFF) as u64).max(1)))?;
            let slack = (duration / 50).max(Duration::from_millis(50));
            let kept_up = run.elapsed < duration + slack && run.accepted >= run.offered / 100 * 99;
            if kept_up && self.each(run.tally.delivered) == run.accepted {
                break;
            }
        }
        Ok(run)
    }

    fn run(&mut self, step: &str, duration: Duration, rate: Option<u64>) -> Result<Run> {
        let Traffic { origins, payload, .. } = self.args.traffic;
        // With a subject of its own, a run does not count the stragglers of the one before.
        self.runs += 1;
        let subject = format!("bench.{}", self.runs);
        let subscribers = (self.nodes.iter())
            .map(|node| Subscriber::start(connect(node)?, &subject, origins))
            .collect::<Result<Vec<_>>>()?;
        let before = self.cost()?;

        let start = now() + POLL + Duration::from_millis(origins.into());
        let mut publishers = Vec::new();
        for (origin, node) in (0..origins).zip(self.nodes.iter().cycle()) {
            let share = rate.map(|rate| (rate + u64::from(origin)) / u64::from(origins));
            if share != Some(0) {
                let schedule = Schedule::new(start, duration, share);
                publishers.push(Publisher::start(
                    connect(node)?,
                    &subject,
                    origin,
                    payload,
                    schedule,
                )?);
            }
        }
        let progress = Progress::start(step, duration);
        while now() < start + duration {
            std::thread::sleep(POLL);
            progress.show_rate(publishers.iter().map(Publisher::sent).sum());
        }
        let schedules =
            publishers.into_iter().map(Publisher::finish).collect::<Result<Vec<_>>>()?;
        let accepted = schedules.iter().map(Schedule::sent).sum();
        settle(&subscribers, accepted);

        let after = self.cost()?;
        let mut run = Run {
            offered: schedules.iter().map(Schedule::offered).sum(),
            accepted,
            elapsed: duration,
            tally: Tally::default(),
            latency: Latency::default(),
            missed: 0,
            cost: Cost {
                cpu: after.cpu - before.cpu,
                copies: after.copies - before.copies,
                deliveries: after.deliveries - before.deliveries,
            },
        };
        for seen in subscribers.iter().map(Subscriber::seen) {
            run.elapsed = run.elapsed.max(seen.last_arrival().unwrap_or(start) - start);
            run.tally = run.tally + seen.tally();
            run.latency.merge(&seen.latency);
            run.missed += seen.missed;
        }
        Ok(run)
    }

    fn cost(&self) -> Result<Cost> {
        let mut cost = Cost { cpu: Duration::ZERO, copies: 0, deliveries: 0 };
        for node in &self.nodes {
            let status = status(node)?;
            cost.cpu += node.process.cpu_time()?;
            cost.copies += status.counter("gossip_received_messages");
            cost.deliveries += status.counter("gossip_delivered_messages");
        }
        Ok(cost)
    }

    /// A total over all nodes, for one of them.
    fn each(&self, total: u64) -> u64 {
        total / u64::from(self.args.nodes)
    }

    fn report(&self, run: &Run) -> Result<Report> {
        let Args { nodes, traffic, .. } = self.args;
        let peaks = self.nodes.iter().map(|node| node.process.peak_rss());
        let peak_rss = peaks.collect::<Result<Vec<_>>>()?.into_iter().max().unwrap_or(0);
        let cpu = run.cost.cpu.as_nanos() as f64 / run.tally.delivered as f64;
        let copies = run.cost.copies as f64 / run.cost.deliveries as f64;
        let mut report = Report::new(format!(
            "{nodes} nodes on {} CPUs, {} B payloads, {} broadcast, publisher to subscribers",
            allowed_cpus().len(),
            traffic.payload,
            traffic.broadcast,
        ));
        report
            .text("io", "backend", &status(&self.nodes[0])?.backend)
            .rate(self.each(run.tally.delivered), run.elapsed)
            .latency(&run.latency)
            .number("copies_per_delivery", "copies per delivery", copies, "")
            .number("relay_cpu_ns_per_msg", "node CPU per delivery", cpu, "ns")
            .totals(run.offered, run.accepted, (*nodes).into(), run.tally)
            .count("reported_missed", "reported in gaps", run.missed)
            .peak_rss(peak_rss);
        Ok(report)
    }
}

/// Waits until each subscriber has all `accepted` messages, or has stopped getting any.
fn settle(subscribers: &[Subscriber], accepted: u64) {
    let start = now();
    let is_waiting = |subscriber: &Subscriber| {
        let seen = subscriber.seen();
        let quiet = now() - seen.last_arrival().unwrap_or(start).max(start);
        seen.tally().delivered < accepted && seen.ended.is_none() && quiet < SILENCE
    };
    while subscribers.iter().any(is_waiting) {
        std::thread::sleep(POLL);
    }
}

fn connect(node: &Relay) -> Result<TcpStream> {
    let stream = TcpStream::connect(node.address("client")?)?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.set_write_timeout(Some(PATIENCE))?;
    Ok(stream)
}

fn status(node: &Relay) -> Result<Status> {
    fetch_status(&[node.address("admin")?])
}

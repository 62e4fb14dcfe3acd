//! `bruit bench leaves`: what a relay spends on leaves that each want a different 1% of a feed, beside
//! nats-server with leaf nodes.

use std::fs::File;
use std::io::Write;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::client::{await_route, dial};
use super::options::{parse_payload, parse_seconds};
use super::process::{self, Process, Relay};
use super::relay::key_file;
use super::report::Report;
use super::rival::{free_ports, nats_server};
use super::schedule::{Schedule, now};
use crate::client::{Login, Session};
use crate::gossip::Message;

const SUBJECTS: usize = 500;
const WANTED: usize = SUBJECTS / 100;
const IDLE_TIME: Duration = Duration::from_secs(5);
const PATIENCE: Duration = Duration::from_secs(20);

/// The arguments of `bruit bench leaves`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// How many leaves there are, each a process with one subscriber
    #[arg(long, value_name = "N", default_value = "50", value_parser = clap::value_parser!(u16).range(1..=2000))]
    leaves: u16,
    /// Messages a second that are published at the relay
    #[arg(long, value_name = "N", default_value = "10000", value_parser = clap::value_parser!(u64).range(1..=100_000_000))]
    rate: u64,
    /// The size of each message
    #[arg(long, value_name = "BYTES", default_value = "64", value_parser = parse_payload)]
    payload: usize,
    /// Give the same load to this program and its leaf nodes as well
    #[arg(long, value_name = "PROGRAM")]
    nats_server: Option<PathBuf>,
    /// How long to measure
    #[arg(long = "seconds", value_name = "N", default_value = "5", value_parser = parse_seconds)]
    duration: Duration,
    /// Print one JSON object instead of a table
    #[arg(long)]
    json: bool,
}

/// The relay and then its leaves, with their client ports.
struct Star(Vec<(Process, SocketAddr)>);

struct Outcome {
    copies: u64,
    lost: u64,
    cpu_ns: f64,
    idle_share: f64,
}

fn path_of(file: &File) -> String {
    format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd())
}

fn subject(number: usize) -> String {
    format!("feed.{}", number % SUBJECTS)
}

/// No two of the first 500 leaves want the same set.
fn wanted_by(leaf: usize) -> impl Iterator<Item = usize> {
    (0..WANTED).map(move |step| (leaf + 97 * step) % SUBJECTS)
}

/// Runs the benchmark and prints its report.
pub fn run(args: &Args) -> Result<()> {
    let cpus = process::allowed_cpus();
    let (first, others) = cpus.split_at(cpus.len().min(1));
    let others = if others.is_empty() { first } else { others };
    process::pin(others)?;
    let ours = Star::bruit(args, first, others)?.measure(args)?;
    let mut report = Report::new(format!(
        "{} leaves, each with 1% of {} messages a second",
        args.leaves, args.rate
    ));
    report
        .count("copies", "copies delivered", ours.copies)
        .count("lost", "lost", ours.lost)
        .number("relay_cpu_ns_per_copy", "relay CPU for each", ours.cpu_ns, "ns")
        .number("idle_cpu_percent", "relay CPU while idle", 100.0 * ours.idle_share, "%");
    if let Some(program) = &args.nats_server {
        let theirs = Star::nats(args, program, first, others)?.measure(args)?;
        report
            .count("nats_lost", "nats-server: lost", theirs.lost)
            .number("nats_cpu_ns_per_copy", "nats-server: CPU", theirs.cpu_ns, "ns")
            .number("cpu_share", "CPU as a share of that", ours.cpu_ns / theirs.cpu_ns, "");
    }
    report.print(args.json)
}

impl Star {
    fn bruit(args: &Args, first: &[usize], others: &[usize]) -> Result<Self> {
        let key = key_file()?.1;
        let key_flag = format!("--gateway-key-file={}", path_of(&key));
        let relay = Relay::start(first, &["--shards=1", "--cluster=backbone", &key_flag])?;
        let backbone = format!("--backbone={}", relay.address("listen")?);
        let leaves = (0..args.leaves).map(|_| {
            Relay::start(others, &["--shards=1", "--io=epoll", "--admin=off", &key_flag, &backbone])
        });
        let with_port = |node: Result<Relay>| {
            node.and_then(|it| Ok((it.address("client")?, it.process))).map(|(at, it)| (it, at))
        };
        [Ok(relay)].into_iter().chain(leaves).map(with_port).collect::<Result<_>>().map(Self)
    }

    fn nats(args: &Args, program: &Path, first: &[usize], others: &[usize]) -> Result<Self> {
        let [hub] = free_ports()?;
        let start = |cpus, leafnodes: String| {
            let (mut config, [client]) =
                (File::from(memfd_create("config", MFdFlags::MFD_CLOEXEC)?), free_ports()?);
            writeln!(config, "leafnodes {{ {leafnodes} }}")?;
            Ok((nats_server(program, cpus, client, &["-c", &path_of(&config)])?, client))
        };
        let relay = start(first, format!("listen: \"{hub}\""));
        let leaves = (0..args.leaves)
            .map(|_| start(others, format!("remotes: [{{ url: \"nats://{hub}\" }}]")));
        [relay].into_iter().chain(leaves).collect::<Result<_>>().map(Self)
    }

    fn measure(&self, args: &Args) -> Result<Outcome> {
        let ((relay, hub), leaves) = (&self.0[0], &self.0[1..]);
        let open = |address| anyhow::Ok(Session::open(dial(address)?, &Login::default())?);
        let (mut subscribers, mut streams, mut demand) = (Vec::new(), Vec::new(), [0; SUBJECTS]);
        for (leaf, (_, address)) in leaves.iter().enumerate() {
            let subscriber = subscribers.push_mut(open(*address)?);
            wanted_by(leaf).try_for_each(|it| subscriber.subscribe(&subject(it)))?;
            wanted_by(leaf).for_each(|it| demand[it] += 1);
            subscriber.confirm()?;
            subscriber.stream().set_read_timeout(None)?;
            streams.push(subscriber.stream().try_clone()?);
            // A subscription that is made after those has crossed, so they have too.
            await_route(dial(*hub)?, dial(*address)?, &format!("probe.{leaf}"), args.payload)?;
        }
        let (mut publisher, received) = (open(*hub)?, &AtomicU64::new(0));
        let (subjects, payload) =
            (Vec::from_iter((0..SUBJECTS).map(subject)), vec![0; args.payload]);
        let mut owed = 0;
        let mut offer = |duration| {
            let mut schedule = Schedule::new(now(), duration, Some(args.rate));
            while !schedule.is_over(now()) {
                let turn = now();
                while schedule.due(turn).is_some() {
                    let number = schedule.sent() as usize % SUBJECTS;
                    publisher.publish(&Message::new(&subjects[number], &payload))?;
                    owed += demand[number];
                    schedule.advance();
                }
                publisher.flush()?;
                thread::sleep(Duration::from_millis(1));
            }
            let deadline = now() + PATIENCE;
            while received.load(Relaxed) < owed && now() < deadline {
                thread::sleep(Duration::from_millis(10));
            }
            anyhow::Ok((relay.cpu_time()?, received.load(Relaxed), owed))
        };
        thread::scope(|scope| {
            for mut subscriber in subscribers {
                scope.spawn(move || {
                    while subscriber.receive(|_| _ = received.fetch_add(1, Relaxed)).is_ok() {}
                });
            }
            let mut timed = || {
                let (before, after) = (offer(Duration::from_secs(1))?, offer(args.duration)?);
                thread::sleep(Duration::from_secs(1));
                let idle_from = relay.cpu_time()?;
                thread::sleep(IDLE_TIME);
                Ok(Outcome {
                    copies: after.1 - before.1,
                    lost: after.2.saturating_sub(after.1),
                    cpu_ns: (after.0 - before.0).as_nanos() as f64 / (after.1 - before.1) as f64,
                    idle_share: (relay.cpu_time()? - idle_from).div_duration_f64(IDLE_TIME),
                })
            };
            let outcome = timed();
            streams.iter().for_each(|stream| drop(stream.shutdown(Shutdown::Both)));
            outcome
        })
    }
}

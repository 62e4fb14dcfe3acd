//! `bruit bench members`: how soon every node knows that one has joined, been killed or left.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::Signal;

use super::process::{Process, Relay, tethered};
use super::report::Report;
use super::schedule::now;
use crate::client::{Login, Session};
use crate::gossip::state::MemberEvent;
use crate::time::Tick;

const PATIENCE: Duration = Duration::from_secs(60);
/// Time for a cluster to settle after a change.
const REST: Duration = Duration::from_secs(2);

/// The arguments of `bruit bench members`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Processes, with the one that comes and goes
    #[arg(long, value_name = "N", default_value = "16", value_parser = clap::value_parser!(u16).range(2..=256))]
    nodes: u16,
    /// How many times each change is made
    #[arg(long, value_name = "N", default_value = "5", value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Then measure Serf in the same way, with this program and its default profile
    #[arg(long, value_name = "PATH")]
    serf: Option<PathBuf>,
    /// Print one JSON object instead of a table
    #[arg(long)]
    json: bool,
}

/// A node has told of an event about the member with this name.
struct Sighting {
    observer: usize,
    event: MemberEvent,
    name: String,
    at: Tick,
}

enum Node {
    Bruit(Relay),
    Serf(Process),
}

impl Node {
    fn signal(&self, signal: Signal) -> Result<()> {
        match self {
            Self::Bruit(Relay { process, .. }) | Self::Serf(process) => process.signal(signal),
        }
    }
}

struct Cluster<'a> {
    serf: Option<&'a Path>,
    seed: Option<SocketAddr>,
    observers: Vec<Node>,
    tell: SyncSender<Sighting>,
    sightings: Receiver<Sighting>,
}

impl<'a> Cluster<'a> {
    fn new(serf: Option<&'a Path>, observers: usize) -> Result<Self> {
        let (tell, sightings) = mpsc::sync_channel(1 << 17);
        let mut cluster = Self { serf, seed: None, observers: Vec::new(), tell, sightings };
        for index in 0..observers {
            let node = cluster.start(&format!("node-{index}"), Some(index))?;
            cluster.observers.push(node);
            // The seed must be listening before the next one dials it.
            std::thread::sleep(if index == 0 { REST / 2 } else { Duration::ZERO });
        }
        std::thread::sleep(2 * REST);
        Ok(cluster)
    }

    fn start(&mut self, name: &str, observer: Option<usize>) -> Result<Node> {
        let tell = self.tell.clone();
        let tell = move |event, name: &str| {
            let sighting =
                |observer| Sighting { observer, event, name: name.to_owned(), at: now() };
            observer.into_iter().for_each(|observer| _ = tell.send(sighting(observer)));
        };
        let (node, address) = match self.serf {
            Some(program) => start_serf(program, name, self.seed, tell)?,
            None => start_bruit(name, self.seed, tell)?,
        };
        self.seed.get_or_insert(address);
        Ok(node)
    }

    /// The time from `since` until the last observer has told of the event.
    fn time(&self, since: Tick, event: MemberEvent, name: &str) -> Result<Duration> {
        let (mut told, mut last) = (BTreeSet::new(), since);
        while told.len() < self.observers.len() {
            let sighting = self.sightings.recv_timeout(since + PATIENCE - now());
            let sighting = sighting.with_context(|| format!("not all saw {name} {event}"))?;
            if (sighting.event, &*sighting.name) == (event, name) && told.insert(sighting.observer)
            {
                last = last.max(sighting.at);
            }
        }
        Ok(last - since)
    }

    /// The times for joins, kills and leaves, each in order.
    fn measure(mut self, rounds: u16) -> Result<[Vec<Duration>; 3]> {
        let [mut joins, mut kills, mut leaves] = [const { Vec::new() }; 3];
        for round in 0..rounds {
            for (signal, event, times) in [
                (Signal::SIGKILL, MemberEvent::Fail, &mut kills),
                (Signal::SIGINT, MemberEvent::Leave, &mut leaves),
            ] {
                let (name, started) = (format!("{event}-{round}"), now());
                let node = self.start(&name, None)?;
                joins.push(self.time(started, MemberEvent::Join, &name)?);
                // The signal should meet heartbeats and probes at any phase.
                std::thread::sleep(REST.mul_f64(rand::random_range(0.5..1.0)));
                let signalled = now();
                node.signal(signal)?;
                times.push(self.time(signalled, event, &name)?);
                std::thread::sleep(REST / 2);
            }
        }
        let mut times = [joins, kills, leaves];
        times.iter_mut().for_each(|times| times.sort_unstable());
        Ok(times)
    }
}

/// Its events are heard as a NATS client hears them.
fn start_bruit(
    name: &str,
    seed: Option<SocketAddr>,
    tell: impl Fn(MemberEvent, &str) + Send + 'static,
) -> Result<(Node, SocketAddr)> {
    let mut flags = vec![format!("--name={name}")];
    flags.extend(seed.map(|seed| format!("--seed={seed}")));
    let relay = Relay::start(&[], &flags)?;
    let mut session =
        Session::open(TcpStream::connect(relay.address("client")?)?, &Login::default())?;
    session.subscribe("$BRUIT.member.*")?;
    session.confirm()?;
    std::thread::spawn(move || {
        let pass_on = |(event, member): (_, crate::Member)| tell(event, &member.name);
        while session
            .receive(|message| message.member_event().into_iter().for_each(pass_on))
            .is_ok()
        {}
    });
    let address = relay.address("listen")?;
    Ok((Node::Bruit(relay), address))
}

/// Its events are read from its log, which has them before its event handlers do.
fn start_serf(
    program: &Path,
    name: &str,
    seed: Option<SocketAddr>,
    tell: impl Fn(MemberEvent, &str) + Send + 'static,
) -> Result<(Node, SocketAddr)> {
    let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
    let mut command = tethered(&std::env::current_exe()?, &[], program);
    command.args([
        "agent",
        "-rpc-addr=127.0.0.1:0",
        &format!("-node={name}"),
        &format!("-bind={address}"),
    ]);
    command.args(seed.map(|seed| format!("-join={seed}")));
    let mut process = Process::spawn(command.stdin(Stdio::null()).stdout(Stdio::piped()))?;
    let log = BufReader::new(process.0.stdout.take().context("it was piped")?);
    std::thread::spawn(move || {
        for line in log.lines().map_while(Result::ok) {
            let words = line.split_once("serf: EventMember").map_or("", |(_, rest)| rest);
            match words.split(' ').collect::<Vec<_>>()[..] {
                ["Join:", name, ..] => tell(MemberEvent::Join, name),
                ["Failed:", name, ..] => tell(MemberEvent::Fail, name),
                ["Leave:", name, ..] => tell(MemberEvent::Leave, name),
                _ => {}
            }
        }
    });
    Ok((Node::Serf(process), address))
}

/// For joins, kills and leaves: the key and label of the median, and of the longest.
type Rows = [[(&'static str, &'static str); 2]; 3];

const BRUIT: Rows = [
    [("join_s", "join, median"), ("join_max_s", "join, longest")],
    [("kill_s", "kill, median"), ("kill_max_s", "kill, longest")],
    [("leave_s", "leave, median"), ("leave_max_s", "leave, longest")],
];
const SERF: Rows = [
    [("serf_join_s", "Serf: join, median"), ("serf_join_max_s", "Serf: join, longest")],
    [("serf_kill_s", "Serf: kill, median"), ("serf_kill_max_s", "Serf: kill, longest")],
    [("serf_leave_s", "Serf: leave, median"), ("serf_leave_max_s", "Serf: leave, longest")],
];

/// Runs the benchmark and prints its report.
pub fn run(args: &Args) -> Result<()> {
    let mut report = Report::new(format!("Until all of {} processes know", args.nodes));
    let rival = args.serf.as_deref().map(|serf| (Some(serf), SERF));
    for (serf, rows) in [(None, BRUIT)].into_iter().chain(rival) {
        let times = Cluster::new(serf, usize::from(args.nodes) - 1)?.measure(args.rounds)?;
        for (times, [median, longest]) in times.iter().zip(rows) {
            report.number(median.0, median.1, times[times.len() / 2].as_secs_f64(), "s");
            report.number(longest.0, longest.1, times[times.len() - 1].as_secs_f64(), "s");
        }
    }
    report.print(args.json)
}

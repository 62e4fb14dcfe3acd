//! `bruit bench dht`: what a DHT reply costs, beside a reflector that does no work at all.

mod contacts;
mod floor;
mod load;

use std::cell::RefCell;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::process::{Command, Stdio};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::options::Common;
use super::process::{Process, Relay, allowed_cpus, pin, tethered};
use super::progress::Progress;
use super::report::Report;
use super::wire::{self, Wire};
use crate::io::RawPort;
use contacts::Contacts;
pub(super) use floor::Floor;
use load::{Load, Method};

/// The nodes take turns of about this length, so that a busy host slows them all alike.
const TURN: Duration = Duration::from_millis(250);
/// The port of a load on AF_XDP, which has a network namespace to itself.
const LOAD_PORT: u16 = 6881;

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    wire: wire::Options,
    /// Send the load through AF_XDP. It can then saturate any node, and the node's core, which on a
    /// veth pair also does the load's receiving, has little of that to do
    #[arg(long, requires = "veth")]
    xdp_load: bool,
    /// What to ask, each time about a new id
    #[arg(long, value_enum, default_value_t = Method::FindNode, ignore_case = true)]
    method: Method,
    /// How many addresses to ask from. A target that is not on IPv4 loopback is asked from one
    #[arg(long, value_name = "N", default_value = "4096", value_parser = clap::value_parser!(u16).range(1..=32_768))]
    sources: u16,
    /// Measure this running DHT node. Its rate limits apply
    #[arg(long, value_name = "ADDR", conflicts_with_all = ["veth", "rival"])]
    target: Option<SocketAddr>,
    /// Also measure the DHT node that this command starts. It is given an IP address to bind and
    /// the contacts to ping, and prints its port
    #[arg(last = true, value_name = "COMMAND")]
    rival: Vec<String>,
}

/// A node that this benchmark has started, and the load on it.
struct Subject<'a> {
    process: &'a Process,
    load: Load,
    cpu: Duration,
}

impl Subject<'_> {
    fn take_turn(&mut self, duration: Duration, rate: Option<u64>) -> Result<()> {
        let before = self.process.cpu_time()?;
        self.load.run(duration, rate)?;
        self.cpu += self.process.cpu_time()? - before;
        Ok(())
    }

    fn nanos_per_reply(&self) -> f64 {
        self.cpu.as_nanos() as f64 / self.load.answered() as f64
    }
}

pub(super) fn run(args: &Args) -> Result<()> {
    let report = match args.target {
        Some(target) => measure_target(args, target)?,
        None => measure_own(args)?,
    };
    report.print(args.common.json)
}

/// `count` addresses in the /16 of `base`, from its `first`.
fn spread(base: IpAddr, first: u32, count: u32, step: usize) -> Vec<Ipv4Addr> {
    let IpAddr::V4(base) = base else { return Vec::new() };
    let offsets = (first..).step_by(step).take(count as usize);
    offsets.map(|offset| Ipv4Addr::from_bits(base.to_bits() >> 16 << 16 | offset)).collect()
}

fn sources(base: IpAddr, count: u16) -> Vec<Ipv4Addr> {
    spread(base, 1 << 15, count.into(), 1)
}

fn measure_target(args: &Args, target: SocketAddr) -> Result<Report> {
    let sources =
        if target.ip().is_loopback() { sources(target.ip(), args.sources) } else { Vec::new() };
    let title = format!("{} to {target}, from {} addresses", args.method, sources.len().max(1));
    // Read-only, so that the node does not take the load for contacts.
    let mut load = Load::new(target, sources, args.method, true)?;
    let progress = Progress::start("asking", args.common.duration);
    load.run(args.common.duration, args.common.rate)?;
    drop(progress);
    let mut report = Report::new(title);
    load.report(&mut report);
    Ok(report)
}

fn measure_own(args: &Args) -> Result<Report> {
    let wire = Wire::lay(&args.common, &args.wire)?;
    let cpus = allowed_cpus();
    let (&load_cpu, &node_cpu) = cpus.first().zip(cpus.last()).context("no CPU is allowed")?;
    let bruit = std::env::current_exe()?;
    let node_ip = wire.node_ip.to_string();

    // The limits are out of reach, but still counted against.
    let mut flags = wire.node_flags();
    flags.extend(["--dht-rate-limit=1000000", "--dht-reply-limit=64GiB"].map(String::from));
    flags.push(format!("--dht={node_ip}:0"));
    let relay = wire.at_node(|| Relay::start(&[node_cpu], &flags))?;
    let backend = relay.field("io").unwrap_or_default().to_owned();
    let mut tables = vec![Contacts::bind(wire.load_ip)?];
    let mut nodes = vec![relay.address("dht")?];

    // An interface takes one XDP program, so beside such a relay the floor uses sockets.
    let floor_backend = if backend == "xdp" { "auto" } else { &backend };
    let mut command = tethered(&bruit, &[node_cpu], &bruit);
    let (floor, floor_address) =
        start(&wire, command.args(["bench", "dht-floor", floor_backend, &node_ip]))?;
    let mut rival = None;
    if let Some((program, words)) = args.rival.split_first() {
        ensure!(
            args.method != Method::Announce,
            "other nodes issue a token for each infohash, so only bruit can be measured with announce"
        );
        tables.push(Contacts::bind(wire.load_ip)?);
        let mut command = tethered(&bruit, &[node_cpu], program);
        let (process, address) =
            start(&wire, command.args(words).arg(&node_ip).args(tables[1].addresses()?))?;
        rival = Some(process);
        nodes.push(address);
    }
    pin(&[load_cpu])?;
    let progress = Progress::start("filling", contacts::USUAL_TIME);
    for (table, node) in tables.iter_mut().zip(&nodes).rev() {
        table.fill(*node)?;
    }
    drop(progress);

    nodes.insert(1, floor_address);
    let ips = sources(wire.load_ip, args.sources);
    let bypass = args.xdp_load.then(|| {
        let ips: Vec<IpAddr> = ips.iter().copied().map(IpAddr::from).collect();
        RawPort::open(wire::INTERFACE, &ips, LOAD_PORT, wire.node_ip).map(RefCell::new).map(Rc::new)
    });
    let bypass = bypass.transpose()?;
    let subject = |(process, node)| {
        let mut load = Load::new(node, ips.clone(), args.method, false)?;
        load.bypass.clone_from(&bypass);
        Ok(Subject { process, load, cpu: Duration::ZERO })
    };
    let processes = [&relay.process, &floor].into_iter().chain(&rival);
    let mut subjects = processes.zip(nodes).map(subject).collect::<Result<Vec<_>>>()?;
    let progress = Progress::start("asking", args.common.duration * subjects.len() as u32);
    let turns = args.common.duration.div_duration_f64(TURN).ceil() as u32;
    for _ in 0..turns {
        for subject in &mut subjects {
            subject.take_turn(args.common.duration / turns, args.common.rate)?;
        }
        tables.iter_mut().try_for_each(Contacts::answer)?;
    }
    drop(progress);

    let (method, sources) = (args.method, args.sources);
    let mut report =
        Report::new(format!("{method} to one core with a full table, from {sources} addresses"));
    report.text("io", "backend", &backend);
    subjects[0].load.report(&mut report);
    let costs: Vec<_> = subjects.iter().map(Subject::nanos_per_reply).collect();
    report.number("relay_cpu_ns_per_msg", "CPU per reply", costs[0], "ns");
    report.number("floor_cpu_ns_per_msg", "floor: a bare reflector", costs[1], "ns");
    if let Some(rival) = costs.get(2) {
        report.number("rival_cpu_ns_per_msg", "rival", *rival, "ns");
        let listed = subjects[2].load.nodes_per_reply();
        report.number("rival_nodes_per_reply", "nodes in the rival's reply", listed, "");
        report.number("cpu_ratio_to_rival", "CPU against the rival's", costs[0] / rival, "×");
    }
    report.peak_rss(relay.process.peak_rss()?);
    Ok(report)
}

/// Starts a node that prints its port, at the node's end of the wire.
fn start(wire: &Wire, command: &mut Command) -> Result<(Process, SocketAddr)> {
    let mut process =
        wire.at_node(|| Process::spawn(command.stdin(Stdio::null()).stdout(Stdio::piped())))?;
    let mut line = String::new();
    BufReader::new(process.0.stdout.as_mut().expect("it was piped")).read_line(&mut line)?;
    let Ok(port) = line.trim().parse() else {
        bail!("a node to be measured printed {line:?}, not its port")
    };
    Ok((process, SocketAddr::new(wire.node_ip, port)))
}

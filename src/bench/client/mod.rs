//! `bruit bench client`: publishers and subscribers on the NATS port of bruit, or of any NATS server.

mod load;

use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::Pid;

use super::options::{Common, Traffic};
use super::process::{self, Relay};
use super::report::Report;
use crate::client::{Login, Session};
use crate::gossip::Message;
use load::Subjects;

/// How long a server may take over one answer, and two relays over joining.
const PATIENCE: Duration = Duration::from_secs(30);

/// The arguments of `bruit bench client`.
#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    traffic: Traffic,
    /// Measure this NATS server instead of starting a relay. Given twice, publishers use the first
    /// and subscribers the second
    #[arg(long, value_name = "HOST:PORT", conflicts_with_all = ["nodes", "io", "broadcast"])]
    target: Vec<String>,
    /// A process of the target on this host, whose CPU time and memory are counted. Repeatable
    #[arg(long, value_name = "PID", requires = "target", value_parser = clap::value_parser!(i32).range(1..))]
    target_pid: Vec<i32>,
    /// Relays to start. With two, publishers use one and subscribers the other
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u8).range(1..=2))]
    nodes: u8,
    /// Subscribers, each of which gets every message
    #[arg(long, value_name = "N", default_value = "3", value_parser = clap::value_parser!(u16).range(1..=1024))]
    subscribers: u16,
    /// Give each message its own Nats-Msg-Id
    #[arg(long)]
    keyed: bool,
    /// How many subjects the messages take in turn
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u32).range(1..=10_000_000))]
    subjects: u32,
    /// Further connections that stay idle
    #[arg(long, value_name = "N", default_value = "0")]
    connections: usize,
    /// Subscriptions that match no message, spread over the idle connections
    #[arg(long, value_name = "N", default_value = "0", requires = "connections")]
    subscriptions: usize,
}

/// The servers under test.
struct Servers {
    publishing: SocketAddr,
    subscribing: SocketAddr,
    pids: Vec<Pid>,
    relays: Vec<Relay>,
}

impl Servers {
    fn named(args: &Args) -> Result<Self> {
        ensure!(args.target.len() <= 2, "--target can be given at most twice");
        let resolve = |target: &String| {
            let address = target.to_socket_addrs().map(|mut all| all.next());
            address.ok().flatten().with_context(|| format!("cannot resolve {target}"))
        };
        Ok(Self {
            publishing: resolve(&args.target[0])?,
            subscribing: resolve(&args.target[args.target.len() - 1])?,
            pids: args.target_pid.iter().copied().map(Pid::from_raw).collect(),
            relays: Vec::new(),
        })
    }

    fn start(args: &Args, cpus: &[usize]) -> Result<Self> {
        let mut flags = vec![
            "--shards=1".to_owned(),
            format!("--io={}", args.common.io),
            format!("--broadcast={}", args.traffic.broadcast),
        ];
        let mut relays = vec![Relay::start(cpus, &flags)?];
        if args.nodes == 2 {
            flags.push(format!("--seed={}", relays[0].address("listen")?));
            relays.push(Relay::start(cpus, &flags)?);
        }
        Ok(Self {
            publishing: relays[relays.len() - 1].address("client")?,
            subscribing: relays[0].address("client")?,
            pids: relays.iter().map(|relay| relay.process.pid()).collect(),
            relays,
        })
    }

    fn cpu_time(&self) -> Result<Duration> {
        self.pids.iter().copied().map(process::cpu_time).sum()
    }
}

/// Runs the benchmark and prints its report.
pub fn run(args: &Args) -> Result<()> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    // The servers get the first CPU and the load the others. Pin a target likewise.
    let cpus = process::allowed_cpus();
    let (first, others) = cpus.split_at(cpus.len().min(1));
    let servers = match args.target.is_empty() {
        true => Servers::start(args, first)?,
        false => Servers::named(args)?,
    };
    if !others.is_empty() {
        process::pin(others)?;
    }

    let subjects = Subjects::new(args.subjects);
    let _idle = connect_idle(args, servers.subscribing, &subjects)?;
    let connect_many = |address, count| (0..count).map(|_| connect(address)).collect();
    let publishers: Result<Vec<_>> = connect_many(servers.publishing, args.traffic.origins);
    let subscribers: Result<Vec<_>> = connect_many(servers.subscribing, args.subscribers.into());
    let (mut publishers, mut subscribers) = (publishers?, subscribers?);
    let (size, limit) = (args.traffic.payload, publishers[0].max_payload());
    ensure!(size <= limit, "the server takes at most {limit} bytes in a message");
    for subscriber in &mut subscribers {
        subscriber.subscribe(&subjects.pattern())?;
        subscriber.confirm()?;
    }
    await_route(&mut publishers, servers.subscribing, &subjects)?;

    let cpu_before = servers.cpu_time()?;
    let outcome = load::run(args, &subjects, publishers, subscribers)?;
    let cpu = servers.cpu_time()? - cpu_before;

    let keyed = if args.keyed { "keyed " } else { "" };
    let mut report = Report::new(format!("Through the NATS port: {keyed}messages of {size} B"));
    if let Some(io) = servers.relays.first().and_then(|relay| relay.field("io")) {
        report.text("io", "backend", io);
    }
    report.totals(outcome.offered, outcome.accepted, args.subscribers.into(), outcome.tally);
    report.rate(outcome.accepted, outcome.elapsed).latency(&outcome.latency);
    if !servers.pids.is_empty() {
        let each = cpu.as_nanos() as f64 / outcome.accepted as f64;
        report.number("relay_cpu_ns_per_msg", "server CPU a message", each, "ns");
        report.peak_rss(servers.pids.iter().copied().map(process::peak_rss).sum::<Result<_>>()?);
    }
    report.print(args.common.json)
}

fn connect(address: SocketAddr) -> Result<Session<TcpStream>> {
    let open = || {
        let stream = TcpStream::connect_timeout(&address, PATIENCE)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        anyhow::Ok(Session::open(stream, &Login::default())?)
    };
    open().with_context(|| format!("cannot connect to {address}"))
}

fn connect_idle(args: &Args, address: SocketAddr, subjects: &Subjects) -> Result<Vec<Session<TcpStream>>> {
    let connect_one = |first| {
        let mut session = connect(address)?;
        for number in (first..args.subscriptions).step_by(args.connections) {
            session.subscribe(&subjects.near_miss(number))?;
        }
        session.confirm()?;
        Ok(session)
    };
    (0..args.connections).map(connect_one).collect()
}

/// Waits until a probe from each publisher has reached the subscribers' server.
fn await_route(publishers: &mut [Session<TcpStream>], subscribing: SocketAddr, subjects: &Subjects) -> Result<()> {
    let (mut listener, subject) = (connect(subscribing)?, subjects.probe());
    listener.subscribe(&subject)?;
    listener.confirm()?;
    listener.stream().set_read_timeout(Some(Duration::from_millis(100)))?;
    for (number, publisher) in publishers.iter_mut().enumerate() {
        let (start, probe, mut has_arrived) = (Instant::now(), number.to_le_bytes(), false);
        while !has_arrived {
            ensure!(start.elapsed() < PATIENCE, "no message gets through to the subscribers");
            publisher.publish(&Message::new(&subject, &probe))?;
            publisher.confirm()?;
            load::receive_or_time_out(&mut listener, |message| has_arrived |= message.payload == probe)?;
        }
    }
    Ok(())
}

//! `bruit bench client`: publishers and subscribers on the NATS port of bruit, or of any NATS server.

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::Pid;

use super::load::{Content, Publisher, Subscriber};
use super::options::{Common, Traffic};
use super::process::{self, Relay};
use super::progress::Progress;
use super::report::Report;
use super::schedule::{Latency, Schedule, now};
use crate::client::{Login, Session, SessionError, client_config};
use crate::gossip::Message;
use crate::time::Tick;

/// How long a server may take over one answer, and two relays over joining.
const PATIENCE: Duration = Duration::from_secs(30);
/// With no rate given, the publishers stay at most this many bytes ahead of the slowest subscriber,
/// so that no server has cause to cut one off.
const WINDOW: usize = 4 << 20;
/// Roughly what the protocol adds to a payload.
const OVERHEAD: usize = 32;
/// The same load runs unmeasured first, so that a server's first touch of its memory is not counted.
const WARM_UP: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(1);
/// After this much silence, what has not come is taken for lost.
const QUIET: Duration = Duration::from_secs(5);
/// Each publisher has a thread and a connection.
const MAX_ORIGINS: u32 = 1024;

/// The arguments of `bruit bench client`.
#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    traffic: Traffic,
    /// Measure this NATS server instead of starting a relay. Given twice, publishers use the first
    /// and subscribers the second
    #[arg(long, value_name = "HOST:PORT", conflicts_with_all = ["nodes", "io", "spin", "broadcast"])]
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
    /// Have the relay retain every message
    #[arg(long, conflicts_with = "target")]
    retain: bool,
    /// How many subjects the messages take in turn
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u32).range(1..=10_000_000))]
    subjects: u32,
    /// Further connections that stay idle
    #[arg(long, value_name = "N", default_value = "0")]
    connections: usize,
    /// Subscriptions that match no message, spread over the idle connections
    #[arg(long, value_name = "N", default_value = "0", requires = "connections")]
    subscriptions: usize,
    /// Connect over TLS. For a relay that the benchmark starts, openssl makes a certificate
    #[arg(long)]
    tls: bool,
    /// Trust the target's certificate by this PEM file, in place of the system's authorities
    #[arg(long, value_name = "FILE", requires_all = ["tls", "target"])]
    tls_ca: Option<PathBuf>,
    /// Connect over WebSocket. A target is then named by its WebSocket port
    #[arg(long)]
    websocket: bool,
}

impl Args {
    /// How to reach `server`, which is a `HOST:PORT`.
    fn login(&self, server: &str, ca: Option<&Path>) -> Result<Login> {
        let host =
            server.rsplit_once(':').map_or(server, |(host, _)| host).trim_matches(['[', ']']);
        let trust =
            self.tls.then(|| client_config(ca, None)).transpose().map_err(anyhow::Error::msg)?;
        Ok(Login {
            tls: trust.map(|trust| (trust, host.to_owned())),
            websocket: self.websocket.then(|| (server.to_owned(), "/".to_owned())),
            ..Login::default()
        })
    }
}

/// A directory with a certificate for loopback and its key, removed when this is dropped.
struct Certificate(PathBuf);

impl Certificate {
    fn create() -> Result<Self> {
        let path = std::env::temp_dir().join(format!("bruit-{:016x}", rand::random::<u64>()));
        std::fs::DirBuilder::new().mode(0o700).create(&path)?;
        let directory = Self(path);
        let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 \
                       -subj /CN=bench -addext subjectAltName=IP:127.0.0.1 -keyout key -out cert";
        let made =
            Command::new("openssl").args(request.split(' ')).current_dir(&directory.0).output();
        let made = made.context("cannot run openssl, which --tls needs")?;
        ensure!(made.status.success(), "openssl: {}", String::from_utf8_lossy(&made.stderr));
        Ok(directory)
    }
}

impl Drop for Certificate {
    fn drop(&mut self) {
        // What is left behind guards nothing.
        let _ = std::fs::remove_dir_all(&self.0);
    }
}

/// One server's port, and how it is reached.
struct Endpoint {
    address: SocketAddr,
    login: Login,
}

/// The servers under test.
struct Servers {
    publishing: Endpoint,
    subscribing: Endpoint,
    pids: Vec<Pid>,
    relays: Vec<Relay>,
}

impl Servers {
    fn named(args: &Args) -> Result<Self> {
        ensure!(args.target.len() <= 2, "--target can be given at most twice");
        let resolve = |target: &String| {
            let address = target.to_socket_addrs().map(|mut all| all.next());
            let address =
                address.ok().flatten().with_context(|| format!("cannot resolve {target}"))?;
            anyhow::Ok(Endpoint { address, login: args.login(target, args.tls_ca.as_deref())? })
        };
        Ok(Self {
            publishing: resolve(&args.target[0])?,
            subscribing: resolve(&args.target[args.target.len() - 1])?,
            pids: args.target_pid.iter().copied().map(Pid::from_raw).collect(),
            relays: Vec::new(),
        })
    }

    fn start(args: &Args, cpus: &[usize]) -> Result<Self> {
        let mut flags = args.common.node_flags();
        flags.extend(["--shards=1".to_owned(), format!("--broadcast={}", args.traffic.broadcast)]);
        let certificate = args.tls.then(Certificate::create).transpose()?;
        let [chain, key] =
            ["cert", "key"].map(|name| certificate.as_ref().map(|it| it.0.join(name)));
        flags.extend(chain.iter().map(|path| format!("--client-tls-cert={}", path.display())));
        flags.extend(key.iter().map(|path| format!("--client-tls-key={}", path.display())));
        flags.extend(args.websocket.then(|| "--client-websocket=127.0.0.1:0".to_owned()));
        flags.extend(args.retain.then(|| "--retain=>".to_owned()));
        let endpoint = |relay: &Relay| {
            let address = relay.address(if args.websocket { "websocket" } else { "client" })?;
            anyhow::Ok(Endpoint {
                address,
                login: args.login(&address.to_string(), chain.as_deref())?,
            })
        };
        let mut relays = vec![Relay::start(cpus, &flags)?];
        if args.nodes == 2 {
            flags.push(format!("--seed={}", relays[0].address("listen")?));
            relays.push(Relay::start(cpus, &flags)?);
        }
        Ok(Self {
            publishing: endpoint(&relays[relays.len() - 1])?,
            subscribing: endpoint(&relays[0])?,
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
    let origins = args.traffic.origins;
    let most = u64::from(MAX_ORIGINS).min(args.common.rate.unwrap_or(u64::MAX));
    ensure!(u64::from(origins) <= most, "--origins can be at most {MAX_ORIGINS}, and the rate");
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

    // No other run on the same server shares these subjects.
    let prefix = format!("{:06x}", rand::random::<u32>() >> 8);
    let _idle = connect_idle(args, &servers.subscribing, &prefix)?;
    let (near, far) = (connect(&servers.publishing)?, connect(&servers.subscribing)?);
    probe(near, far, &format!("{prefix}.probe"), args.traffic.payload)?;
    let warm_up = args.common.duration.min(WARM_UP);
    load(args, &servers, &format!("{prefix}.w"), "warming up", warm_up)?;
    let Run { subscribers, offered, accepted, elapsed, cpu } =
        load(args, &servers, &format!("{prefix}.m"), "measuring", args.common.duration)?;

    let keyed = if args.keyed { "keyed " } else { "" };
    let retained = if args.retain { "retained " } else { "" };
    let over = match (args.tls, args.websocket) {
        (false, false) => "",
        (true, false) => " over TLS",
        (false, true) => " over WebSocket",
        (true, true) => " over WebSocket and TLS",
    };
    let title = format!(
        "Through the NATS port{over}: {keyed}{retained}messages of {} B",
        args.traffic.payload
    );
    let (mut report, mut latency) = (Report::new(title), Latency::default());
    if let Some(io) = servers.relays.first().and_then(|relay| relay.field("io")) {
        report.text("io", "backend", io);
    }
    subscribers.iter().for_each(|subscriber| latency.merge(&subscriber.seen().latency));
    let tally = subscribers.iter().map(|subscriber| subscriber.seen().tally()).sum();
    report.totals(offered, accepted, args.subscribers.into(), tally);
    report.rate(accepted, elapsed).latency(&latency);
    if !servers.pids.is_empty() {
        let each = cpu.as_nanos() as f64 / accepted as f64;
        report.number("relay_cpu_ns_per_msg", "server CPU a message", each, "ns");
        report.peak_rss(servers.pids.iter().copied().map(process::peak_rss).sum::<Result<_>>()?);
    }
    report.print(args.common.json)
}

/// One spell of load.
struct Run {
    subscribers: Vec<Subscriber>,
    offered: u64,
    accepted: u64,
    elapsed: Duration,
    cpu: Duration,
}

fn load(
    args: &Args,
    servers: &Servers,
    prefix: &str,
    step: &str,
    duration: Duration,
) -> Result<Run> {
    let subjects = (0..args.subjects).map(|number| format!("{prefix}.{number}")).collect();
    let content = Content { subjects, size: args.traffic.payload, is_keyed: args.keyed };
    let pattern = format!("{prefix}.{}", if args.subjects == 1 { "0" } else { "*" });
    let Endpoint { address, login } = &servers.subscribing;
    let subscribe =
        |_| Subscriber::start_over(dial(*address)?, login, &pattern, args.traffic.origins);
    let subscribers = (0..args.subscribers).map(subscribe).collect::<Result<Vec<_>>>()?;

    let (cpu_before, progress) = (servers.cpu_time()?, Progress::start(step, duration));
    let (start, schedules) =
        publish(args, &servers.publishing, &content, duration, &subscribers, &progress)?;
    let accepted = schedules.iter().map(Schedule::sent).sum();
    let offered = schedules.iter().map(Schedule::offered).sum();
    let elapsed = (await_deliveries(&subscribers, accepted)? - start).max(duration);
    Ok(Run { subscribers, offered, accepted, elapsed, cpu: servers.cpu_time()? - cpu_before })
}

pub(super) fn dial(address: SocketAddr) -> Result<TcpStream> {
    let stream = TcpStream::connect_timeout(&address, PATIENCE);
    let stream = stream.with_context(|| format!("cannot connect to {address}"))?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.set_write_timeout(Some(PATIENCE))?;
    Ok(stream)
}

fn connect(server: &Endpoint) -> Result<Session<TcpStream>> {
    Ok(Session::open(dial(server.address)?, &server.login)?)
}

/// Their patterns begin like the run's subjects, and one in four has a wildcard.
fn connect_idle(args: &Args, server: &Endpoint, prefix: &str) -> Result<Vec<Session<TcpStream>>> {
    let connect_one = |first| {
        let mut session = connect(server)?;
        for number in (first..args.subscriptions).step_by(args.connections) {
            let middle = if number % 4 == 3 { "*" } else { "m" };
            session.subscribe(&format!("{prefix}.{middle}.idle{number}"))?;
        }
        session.confirm()?;
        Ok(session)
    };
    (0..args.connections).map(connect_one).collect()
}

/// Waits until a probe gets from the publishers' server to the subscribers'.
pub(super) fn await_route(
    near: TcpStream,
    far: TcpStream,
    subject: &str,
    size: usize,
) -> Result<()> {
    let open = |stream| Session::open(stream, &Login::default());
    probe(open(near)?, open(far)?, subject, size)
}

fn probe(
    mut sender: Session<TcpStream>,
    mut listener: Session<TcpStream>,
    subject: &str,
    size: usize,
) -> Result<()> {
    let limit = sender.max_payload();
    ensure!(size <= limit, "the server takes at most {limit} bytes in a message");
    listener.subscribe(subject)?;
    listener.confirm()?;
    listener.stream().set_read_timeout(Some(Duration::from_millis(100)))?;
    let (deadline, mut has_arrived) = (now() + PATIENCE, false);
    while !has_arrived {
        ensure!(now() < deadline, "no message gets through to the subscribers");
        sender.publish(&Message::new(subject, b""))?;
        sender.confirm()?;
        match listener.receive(|_| has_arrived = true) {
            Err(SessionError::Io(error)) if error.kind() == ErrorKind::WouldBlock => {}
            other => other?,
        }
    }
    Ok(())
}

/// Runs the publishers to their end. Returns when they started, and what each has sent.
fn publish(
    args: &Args,
    server: &Endpoint,
    content: &Content,
    duration: Duration,
    subscribers: &[Subscriber],
    progress: &Progress,
) -> Result<(Tick, Vec<Schedule>)> {
    let (origins, rate) = (u64::from(args.traffic.origins), args.common.rate);
    let window = (WINDOW / (content.size + OVERHEAD)) as u64 / origins + 2;
    let start = now() + POLL * (5 + args.traffic.origins);
    let start_one = |origin: u64| {
        let schedule = Schedule::new(start, duration, rate.map(|rate| (rate + origin) / origins));
        let limit = if rate.is_some() { u64::MAX } else { window };
        Publisher::start_over(
            dial(server.address)?,
            &server.login,
            content.clone(),
            origin as u32,
            schedule,
            limit,
        )
    };
    let publishers = (0..origins).map(start_one).collect::<Result<Vec<_>>>()?;
    while now() < start + duration {
        std::thread::sleep(if rate.is_some() { 100 * POLL } else { POLL });
        let delivered = subscribers.iter().map(|each| each.seen().tally().delivered).min();
        let delivered = delivered.unwrap_or(0);
        if rate.is_none() {
            publishers.iter().for_each(|each| each.allow(delivered / origins + window));
        }
        progress.show_rate(delivered);
    }
    Ok((start, publishers.into_iter().map(Publisher::finish).collect::<Result<_>>()?))
}

/// Waits for the last messages, and returns when the last of all arrived.
pub(super) fn await_deliveries(subscribers: &[Subscriber], accepted: u64) -> Result<Tick> {
    let (since, mut end) = (now(), Tick::ZERO);
    for subscriber in subscribers {
        loop {
            let seen = subscriber.seen();
            if let Some(error) = &seen.ended {
                bail!("a subscriber failed: {error}");
            }
            end = end.max(seen.last_arrival().unwrap_or(end));
            if seen.tally().delivered >= accepted || now() - end.max(since) > QUIET {
                break;
            }
            drop(seen);
            std::thread::sleep(POLL);
        }
    }
    Ok(end)
}

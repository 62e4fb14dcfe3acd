//! `bruit bench client`: publishers and subscribers on the NATS port of bruit, or of any NATS server.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::os::fd::AsRawFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::Pid;
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

use super::check::Tally;
use super::load::{Content, Publisher, Subscriber};
use super::options::{Common, Traffic};
use super::process::{self, Process, Relay};
use super::progress::Progress;
use super::report::Report;
use super::rival::{free_ports, nats_server};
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
/// How many in a hundred messages of the mix have 32 B, and each doubling of that up to 16 KiB.
const MIX_SHARES: [usize; 10] = [35, 23, 15, 10, 7, 4, 3, 1, 1, 1];
/// One in five of them has these.
const MIX_HEADERS: &[u8] = b"NATS/1.0\r\nContent-Type: application/json\r\n\
    traceparent: 00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01\r\n\r\n";

/// The arguments of `bruit bench client`.
#[derive(Debug, clap::Args)]
#[command(mut_arg("origins", |origins| origins.default_value_if("mix", "true", "100")))]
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
    /// Give the same load to this program as well, in turns with the relay
    #[arg(long, value_name = "PROGRAM", conflicts_with_all = ["target", "retain"])]
    nats_server: Option<PathBuf>,
    /// Measure this many times, and report the median of CPU time and of the rate
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u32).range(1..=100))]
    rounds: u32,
    /// 100 publishers, 10,000 subjects, payloads of 32 B to 16 KiB, and headers on one in five
    #[arg(long, conflicts_with_all = ["payload", "keyed"])]
    mix: bool,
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
    #[arg(long, value_name = "N", default_value = "1", default_value_if("mix", "true", "10000"))]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=10_000_000))]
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
    fn content(&self, prefix: &str) -> Content {
        let mut subjects = Vec::from_iter((0..self.subjects).map(|it| format!("{prefix}.{it}")));
        let mut shapes = vec![(self.traffic.payload, &[][..])];
        if self.mix {
            let sizes = (5..).zip(MIX_SHARES).flat_map(|(bits, share)| vec![1 << bits; share]);
            shapes = sizes.zip([MIX_HEADERS, b"", b"", b"", b""].into_iter().cycle()).collect();
            let mut rng = ChaCha8Rng::seed_from_u64(0);
            shapes.shuffle(&mut rng);
            subjects.shuffle(&mut rng);
        }
        Content { subjects: subjects.into(), shapes: shapes.into(), is_keyed: self.keyed }
    }

    fn title(&self) -> String {
        let keyed = if self.keyed { "keyed " } else { "" };
        let retained = if self.retain { "retained " } else { "" };
        let over = match (self.tls, self.websocket) {
            (false, false) => "",
            (true, false) => " over TLS",
            (false, true) => " over WebSocket",
            (true, true) => " over WebSocket and TLS",
        };
        let size =
            if self.mix { "mixed sizes".to_owned() } else { format!("{} B", self.traffic.payload) };
        format!("Through the NATS port{over}: {keyed}{retained}messages of {size}")
    }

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

    /// The paths of the chain and the key.
    fn files(&self) -> [PathBuf; 2] {
        ["cert", "key"].map(|name| self.0.join(name))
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
    /// Those that the benchmark has started, which end with this.
    _processes: Vec<Process>,
    io: Option<String>,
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
            _processes: Vec::new(),
            io: None,
        })
    }

    fn bruit(args: &Args, cpus: &[usize], tls: Option<&[PathBuf; 2]>) -> Result<Self> {
        let mut flags = args.common.node_flags();
        flags.extend(["--shards=1".to_owned(), format!("--broadcast={}", args.traffic.broadcast)]);
        if let Some([chain, key]) = tls {
            flags.push(format!("--client-tls-cert={}", chain.display()));
            flags.push(format!("--client-tls-key={}", key.display()));
        }
        flags.extend(args.websocket.then(|| "--client-websocket=127.0.0.1:0".to_owned()));
        flags.extend(args.retain.then(|| "--retain=>".to_owned()));
        let (mut started, mut io) = (Vec::new(), None);
        for _ in 0..args.nodes {
            let relay = Relay::start(cpus, &flags)?;
            flags.push(format!("--seed={}", relay.address("listen")?));
            io = relay.field("io").map(str::to_owned);
            let address = relay.address(if args.websocket { "websocket" } else { "client" })?;
            started.push((relay.process, address));
        }
        Ok(Self { io, ..Self::of(args, started, tls)? })
    }

    fn nats(
        args: &Args,
        program: &Path,
        cpus: &[usize],
        tls: Option<&[PathBuf; 2]>,
    ) -> Result<Self> {
        let free = free_ports::<6>()?;
        let secure =
            tls.map(|[chain, key]| format!("tls {{ cert_file: {chain:?}, key_file: {key:?} }}"));
        let start = |index: usize| {
            let (plain, websocket) = (free[index], free[2 + index]);
            let mut config = File::from(memfd_create("nats.conf", MFdFlags::MFD_CLOEXEC)?);
            if args.websocket {
                let secure = secure.as_deref().unwrap_or("no_tls: true");
                writeln!(config, "websocket {{ listen: \"{websocket}\", {secure} }}")?;
            } else {
                writeln!(
                    config,
                    "{}\nserver_name: bench{index}",
                    secure.as_deref().unwrap_or_default()
                )?;
            }
            if args.nodes == 2 {
                let (own, other) = (free[4 + index], free[5 - index]);
                writeln!(
                    config,
                    "cluster {{ name: bench, listen: \"{own}\", routes: [\"nats://{other}\"] }}"
                )?;
            }
            let path = format!("/proc/{}/fd/{}", std::process::id(), config.as_raw_fd());
            let process = nats_server(program, cpus, plain, &["-c", &path])?;
            Ok((process, if args.websocket { websocket } else { plain }))
        };
        Self::of(args, (0..args.nodes.into()).map(start).collect::<Result<_>>()?, tls)
    }

    fn of(
        args: &Args,
        started: Vec<(Process, SocketAddr)>,
        tls: Option<&[PathBuf; 2]>,
    ) -> Result<Self> {
        let endpoint = |address: SocketAddr| {
            let chain = tls.map(|[chain, _]| chain.as_path());
            anyhow::Ok(Endpoint { address, login: args.login(&address.to_string(), chain)? })
        };
        Ok(Self {
            publishing: endpoint(started[started.len() - 1].1)?,
            subscribing: endpoint(started[0].1)?,
            pids: started.iter().map(|(process, _)| process.pid()).collect(),
            _processes: started.into_iter().map(|(process, _)| process).collect(),
            io: None,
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
    let certificate = (args.tls && args.target.is_empty()).then(Certificate::create).transpose()?;
    let tls = certificate.as_ref().map(Certificate::files);
    let mut all = vec![match args.target.is_empty() {
        true => Servers::bruit(args, first, tls.as_ref())?,
        false => Servers::named(args)?,
    }];
    if let Some(program) = &args.nats_server {
        all.push(Servers::nats(args, program, first, tls.as_ref())?);
    }
    // The servers have read it, and a run that is interrupted must not leave it behind.
    drop(certificate);
    if !others.is_empty() {
        process::pin(others)?;
    }
    let outcomes = measure(args, &all)?;

    let (mut report, servers, ours) = (Report::new(args.title()), &all[0], &outcomes[0]);
    if let Some(io) = &servers.io {
        report.text("io", "backend", io);
    }
    report.totals(ours.offered, ours.accepted, args.subscribers.into(), ours.tally);
    report.count("msgs_per_s", "messages a second", median(&ours.rates).round() as u64);
    report.latency(&ours.latency);
    let cpu = median(&ours.cpu_ns);
    if !servers.pids.is_empty() {
        report.number("relay_cpu_ns_per_msg", "server CPU a message", cpu, "ns");
        report.peak_rss(servers.pids.iter().copied().map(process::peak_rss).sum::<Result<_>>()?);
    }
    if let Some(theirs) = outcomes.get(1) {
        let due = theirs.accepted * u64::from(args.subscribers);
        let micros = |fraction| theirs.latency.quantile(fraction).as_secs_f64() * 1e6;
        report
            .count("nats_lost", "nats-server: lost", due.saturating_sub(theirs.tally.delivered))
            .count("nats_msgs_per_s", "nats-server: a second", median(&theirs.rates).round() as u64)
            .number("nats_p50_us", "nats-server: median", micros(0.5), "µs")
            .number("nats_p99_us", "nats-server: 99%", micros(0.99), "µs")
            .number("nats_cpu_ns_per_msg", "nats-server: CPU", median(&theirs.cpu_ns), "ns")
            .number("cpu_share", "CPU as a share of that", cpu / median(&theirs.cpu_ns), "");
    }
    report.print(args.common.json)
}

/// What spells of load have come to.
#[derive(Default)]
struct Outcome {
    offered: u64,
    accepted: u64,
    tally: Tally,
    latency: Latency,
    /// For each spell: messages a second, and CPU time a message.
    rates: Vec<f64>,
    cpu_ns: Vec<f64>,
}

fn median(figures: &[f64]) -> f64 {
    let mut sorted = figures.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[sorted.len() / 2]
}

/// Warms each set of servers up, and then loads them in turns.
fn measure(args: &Args, all: &[Servers]) -> Result<Vec<Outcome>> {
    // No other run on the same server shares these subjects.
    let prefix = format!("{:06x}", rand::random::<u32>() >> 8);
    let (mut idle, mut outcomes) = (Vec::new(), Vec::new());
    for servers in all {
        idle.push(connect_idle(args, &servers.subscribing, &prefix)?);
        let (near, far) = (connect(&servers.publishing)?, connect(&servers.subscribing)?);
        probe(near, far, &format!("{prefix}.probe"), args.content("").max_size())?;
        let step = ("warming up", WARM_UP.min(args.common.duration * args.rounds));
        load(args, servers, &format!("{prefix}.w"), step, &mut Outcome::default())?;
        outcomes.push(Outcome::default());
    }
    for round in 0..args.rounds {
        for (servers, outcome) in all.iter().zip(&mut outcomes) {
            let step = ("measuring", args.common.duration);
            load(args, servers, &format!("{prefix}.{round}"), step, outcome)?;
        }
    }
    Ok(outcomes)
}

/// Adds one spell of load to `outcome`.
fn load(
    args: &Args,
    servers: &Servers,
    prefix: &str,
    (step, duration): (&str, Duration),
    outcome: &mut Outcome,
) -> Result<()> {
    let content = args.content(prefix);
    let pattern = format!("{prefix}.{}", if args.subjects == 1 { "0" } else { "*" });
    let Endpoint { address, login } = &servers.subscribing;
    let subscribe =
        |_| Subscriber::start_over(dial(*address)?, login, &pattern, args.traffic.origins);
    let subscribers = (0..args.subscribers).map(subscribe).collect::<Result<Vec<_>>>()?;
    // A subscription made after those has crossed to the publishers' server, so they have too.
    let (near, far) = (connect(&servers.publishing)?, connect(&servers.subscribing)?);
    probe(near, far, &format!("{prefix}{:x}", rand::random::<u32>()), 0)?;

    let (cpu_before, progress) = (servers.cpu_time()?, Progress::start(step, duration));
    let (start, schedules) =
        publish(args, &servers.publishing, &content, duration, &subscribers, &progress)?;
    let accepted = schedules.iter().map(Schedule::sent).sum();
    let elapsed = (await_deliveries(&subscribers, accepted)? - start).max(duration);
    let cpu = servers.cpu_time()? - cpu_before;
    outcome.offered += schedules.iter().map(Schedule::offered).sum::<u64>();
    outcome.accepted += accepted;
    outcome.rates.push(accepted as f64 / elapsed.as_secs_f64());
    outcome.cpu_ns.push(cpu.as_nanos() as f64 / accepted as f64);
    for seen in subscribers.iter().map(Subscriber::seen) {
        outcome.tally = outcome.tally + seen.tally();
        outcome.latency.merge(&seen.latency);
    }
    Ok(())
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
    let window = (WINDOW / (content.mean_size() + OVERHEAD)) as u64 / origins + 2;
    let start = now() + POLL * (5 + args.traffic.origins);
    let start_one = |origin: u64| {
        // Publishers at a fixed rate take turns, and do not all send at the same instant.
        let phase = Duration::from_nanos(rate.map_or(0, |rate| origin * 1_000_000_000 / rate));
        let schedule =
            Schedule::new(start + phase, duration, rate.map(|rate| (rate + origin) / origins));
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

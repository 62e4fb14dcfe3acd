//! `bruit bench relay`: what one relay spends to take a message in and send it to three peers,
//! beside the least that the kernel and the cipher allow.

mod floor;
mod load;
mod peers;

use std::fs::File;
use std::io::Write;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::fd::AsRawFd;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::memfd::{MFdFlags, memfd_create};

pub(super) use self::floor::Reflector;
use self::load::Load;
use self::peers::{Peers, SINKS};
use super::options::{Common, Traffic};
use super::process::{Relay, allowed_cpus, pin};
use super::report::Report;
use super::wire::{self, Wire};
use crate::gossip::link::packet::full_size;
use crate::gossip::{BearerPolicy, Cipher, ClusterKey, Config, Keyring, Keys, Mode};
use crate::settings::{Size, Value};

/// Warming up goes on until retention has wrapped, since a relay pays for its pages once. At a
/// rate that is too low for that, it takes one step.
const WARM_UP_STEP: Duration = Duration::from_millis(500);
const MAX_WARM_UP_STEPS: u64 = 10;
const MAX_FLOOR_TIME: Duration = Duration::from_secs(3);

/// The arguments of `bruit bench relay`.
#[derive(Debug, clap::Args)]
#[group(id = "relay")]
#[command(mut_arg("payload", |payload| payload.value_parser(parse_size)))]
pub struct Args {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    traffic: Traffic,
    /// Payload sizes that messages take in turn, in place of --payload
    #[arg(long, value_name = "BYTES,...", value_delimiter = ',', value_parser = parse_size, conflicts_with = "payload")]
    mix: Vec<usize>,
    /// Give each message an idempotency key
    #[arg(long)]
    keyed: bool,
    /// The relay's shards
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u8).range(1..=8))]
    shards: u8,
    /// How many lanes the load is spread over, each with its own links [default: one a shard]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=8))]
    lanes: Option<u8>,
    /// The path's MTU, which bounds the datagrams
    #[arg(long, value_name = "BYTES", default_value = "1500", value_parser = clap::value_parser!(u16).range(1280..=16_000))]
    mtu: u16,
    /// What seals the packets, on the relay's links and in the floor
    #[arg(long, value_name = Cipher::HINT, default_value_t = Config::default().cipher, value_parser = Cipher::parse)]
    cipher: Cipher,
    /// Link the source and the sinks as gateways, each a cluster of its own
    #[arg(long)]
    gateways: bool,
    /// Measure from the relay's start, with no warm-up
    #[arg(long)]
    cold: bool,
    /// Link over TCP
    #[arg(long)]
    tcp: bool,
    /// Link over IPv6 loopback
    #[arg(long, conflicts_with = "veth")]
    ipv6: bool,
    /// The share of datagrams to lose, in each direction
    #[arg(long, value_name = "FRACTION", default_value = "0", value_parser = parse_loss, conflicts_with = "tcp")]
    loss: f64,
    #[command(flatten)]
    wire: wire::Options,
}

fn parse_size(text: &str) -> Result<usize, String> {
    let most = Config::default().max_payload;
    Some(Size::parse(text)?)
        .filter(|size| *size <= most)
        .map(|size| size.0)
        .ok_or("expected at most 1MiB".to_owned())
}

fn parse_loss(text: &str) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|loss| (0.0..=0.5).contains(loss))
        .ok_or("expected a fraction from 0 to 0.5".to_owned())
}

impl Args {
    fn lanes(&self) -> u8 {
        self.lanes.unwrap_or(self.shards)
    }

    fn sizes(&self) -> Vec<usize> {
        if self.mix.is_empty() { vec![self.traffic.payload] } else { self.mix.clone() }
    }

    /// The settings of the source and the sinks. With views of one, all passes through the relay.
    fn peer_config(&self) -> Result<Config> {
        let ip_and_udp_headers = if self.ipv6 { 48 } else { 28 };
        let config = Config {
            broadcast: Mode::parse(&self.traffic.broadcast).map_err(anyhow::Error::msg)?,
            bearer: if self.tcp { BearerPolicy::Tcp } else { BearerPolicy::Udp },
            max_datagram: Size(usize::from(self.mtu) - ip_and_udp_headers),
            cipher: self.cipher,
            active_view: 1,
            ..Config::default()
        };
        let (limit, streams) = (config.payload_limit(), config.max_streams);
        ensure!(
            self.sizes().iter().all(|size| *size <= limit),
            "a flood carries at most {limit} bytes"
        );
        ensure!(
            self.traffic.origins as usize <= streams,
            "a lane tracks at most {streams} origins"
        );
        Ok(config)
    }

    fn title(&self, relay: &Relay) -> String {
        let sizes: Vec<_> = self.sizes().iter().map(|size| Size(*size).show().concat()).collect();
        let (origins, mode) = (self.traffic.origins, self.traffic.broadcast.to_lowercase());
        let cipher = self.cipher;
        let (plural, io) =
            (if origins == 1 { "" } else { "s" }, relay.field("io").unwrap_or_default());
        format!(
            "One relay to {SINKS} peers, sealed with {cipher}: {}, {origins} origin{plural}, {mode}, {io}",
            sizes.join(" + ")
        )
    }
}

/// A new key, in a file that has no name and so is never left behind.
pub(super) fn key_file() -> Result<(Keyring, File)> {
    let (key, mut file) =
        (ClusterKey::generate(), File::from(memfd_create("key", MFdFlags::MFD_CLOEXEC)?));
    writeln!(file, "{}", key.reveal())?;
    Ok(([key].into_iter().collect(), file))
}

pub(super) fn run(args: &Args) -> Result<()> {
    let config = args.peer_config()?;
    let mut wire = Wire::lay(&args.common, &args.wire)?;
    if args.ipv6 {
        ensure!(wire.node_ip.is_loopback(), "--ipv6 runs on loopback only");
        [wire.node_ip, wire.load_ip] = [IpAddr::from(Ipv6Addr::LOCALHOST); 2];
    }
    let cpus = allowed_cpus();
    let relay_cpus = cpus
        .get(..args.shards.into())
        .with_context(|| format!("there are only {} CPUs", cpus.len()))?;

    let ((cluster, cluster_file), (gateway, gateway_file)) = (key_file()?, key_file()?);
    let path = |file: &File| format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd());
    let mut flags = wire.node_flags();
    flags.extend([
        format!("--key-file={}", path(&cluster_file)),
        format!("--gateway-key-file={}", path(&gateway_file)),
        format!("--listen={}", SocketAddr::new(wire.node_ip, 0)),
        format!("--shards={}", args.shards),
        format!("--max-datagram={}", config.max_datagram.0),
    ]);
    let relay = wire.at_node(|| Relay::start(relay_cpus, &flags))?;
    pin(&cpus[cpus.len() - 1..])?;
    nix::sys::prctl::set_timerslack(1)?;
    if args.common.rate.is_some() {
        // The load fills four retentions. Its own waits for huge pages would count as the relay's latency.
        nix::sys::prctl::set_thp_disable(true)?;
    }

    let max_datagram = full_size(config.max_datagram.0);
    let peers = Peers::join(
        args,
        &config,
        &Keys { cluster, gateway, grants: Vec::new() },
        wire.load_ip,
        relay.address("listen")?,
    )
    .with_context(|| format!("the relay's log:\n{}", relay.log()))?;
    let mut load = Load::new(peers, args);
    let mut unwritten = config.retention_bytes.0 as u64;
    for steps_left in (0..if args.cold { 0 } else { MAX_WARM_UP_STEPS }).rev() {
        let step =
            load.run("warming up", WARM_UP_STEP.min(args.common.duration), args.common.rate)?;
        unwritten = unwritten.saturating_sub(step.bytes);
        if unwritten == 0 || (args.common.rate.is_some() && unwritten > steps_left * step.bytes) {
            break;
        }
    }
    let cpu_before = relay.process.cpu_time()?;
    let outcome = load.run("measuring", args.common.duration, args.common.rate)?;
    let cpu = (relay.process.cpu_time()? - cpu_before).as_nanos() as f64 / outcome.accepted as f64;

    let mut report = Report::new(args.title(&relay));
    let peak_rss = relay.process.peak_rss()?;
    drop((load, relay));
    let floor_time = args.common.duration.min(MAX_FLOOR_TIME);
    let floor = floor::measure(
        (&wire, &args.common.load_io()),
        relay_cpus[0],
        args.cipher,
        &outcome.datagrams(max_datagram, args.common.rate.is_some()),
        floor_time,
    )?;
    let floor_micros = |fraction| floor.latency.quantile(fraction).as_secs_f64() * 1e6;

    report
        .totals(outcome.offered, outcome.accepted, SINKS as u64, outcome.tally)
        .rate(outcome.accepted, outcome.elapsed)
        .number("relay_cpu_ns_per_msg", "relay CPU a message", cpu, "ns")
        .number("floor_cpu_ns_per_msg", "the floor", floor.cost, "ns")
        .number("times_floor", "relay over floor", cpu / floor.cost, "")
        .number("floor_lost_percent", "lost by the floor", 100.0 * floor.lost, "%")
        .latency(&outcome.latency)
        .number("floor_p50_us", "the floor's median", floor_micros(0.5), "µs")
        .number("floor_p99_us", "the floor's 99%", floor_micros(0.99), "µs")
        .peak_rss(peak_rss)
        .print(args.common.json)
}

//! `bruit bench wan`: two nodes over an emulated line, and two NATS servers over the same.

mod emulator;
mod rivals;
mod servers;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};

use self::emulator::Emulator;
use self::rivals::Rivals;
use self::servers::{Servers, dial};
use super::check::Tally;
use super::client::{await_deliveries, await_route};
use super::load::{Content, Publisher, Subscriber};
use super::options::{parse_payload, parse_seconds};
use super::progress::Progress;
use super::report::Report;
use super::schedule::{Latency, Schedule, now};
use crate::settings::Value;
use crate::sim::Line;

const POLL: Duration = Duration::from_millis(5);
const TCP_NAMES: [&str; 2] = ["bbr", "cubic"];

/// The arguments of `bruit bench wan`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// The line's round trip
    #[arg(long, value_name = "TIME", default_value = "80ms", value_parser = parse_time)]
    rtt: Duration,
    /// The line's rate each way, in Mbit/s of IP packets
    #[arg(long, value_name = "N", default_value = "200", value_parser = parse_mbit)]
    mbit: f64,
    /// The longest wait in the line's queue [default: one round trip]
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    buffer: Option<Duration>,
    /// The share of packets that are lost each way, after the queue
    #[arg(long, value_name = "FRACTION", default_value = "0", value_parser = parse_fraction)]
    loss: f64,
    /// How many packets are lost in a row, on average
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u16).range(1..))]
    burst: u16,
    /// The share of packets that come late
    #[arg(long, value_name = "FRACTION", default_value = "0", value_parser = parse_fraction)]
    reorder: f64,
    /// The most by which they do
    #[arg(long, value_name = "TIME", default_value = "5ms", value_parser = parse_time)]
    late: Duration,
    /// The round trip from halfway through the measurement
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    then_rtt: Option<Duration>,
    /// The rate from halfway through the measurement
    #[arg(long, value_name = "N", value_parser = parse_mbit)]
    then_mbit: Option<f64>,
    /// The loss from halfway through the measurement
    #[arg(long, value_name = "FRACTION", value_parser = parse_fraction)]
    then_loss: Option<f64>,
    /// TCP downloads that compete for the line
    #[arg(long, value_name = "N", default_value = "0")]
    tcp_flows: u8,
    /// Their congestion control
    #[arg(long, default_value = "cubic", value_parser = TCP_NAMES)]
    tcp: String,
    /// Join the nodes by a gateway, as two clusters
    #[arg(long)]
    gateway: bool,
    /// Then measure two NATS servers on the same line, with this congestion control
    #[arg(long, value_parser = TCP_NAMES)]
    nats: Option<String>,
    /// The program for --nats
    #[arg(long, value_name = "FILE", default_value = "nats-server", requires = "nats")]
    nats_server: PathBuf,
    /// Publishers. Each has a lane of its own, up to the node's eight
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u32).range(1..=64))]
    origins: u32,
    /// The size of each message
    #[arg(long, value_name = "BYTES", default_value = "1000", value_parser = parse_payload)]
    payload: usize,
    /// Messages a second to offer [default: all that the servers take]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=1_000_000_000))]
    rate: Option<u64>,
    /// How long the load runs before it is measured
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = parse_time)]
    warm_up: Duration,
    /// How long to measure
    #[arg(long = "seconds", value_name = "N", default_value = "10", value_parser = parse_seconds)]
    duration: Duration,
    /// Print one JSON object instead of a table
    #[arg(long)]
    json: bool,
}

fn parse_time(text: &str) -> Result<Duration, String> {
    let time = Duration::parse(text)?;
    (time.as_secs() < 600).then_some(time).ok_or("expected less than 10 minutes".to_owned())
}

fn parse_mbit(text: &str) -> Result<f64, String> {
    let mbit = text.parse().ok().filter(|mbit| (0.1..=10_000.0).contains(mbit));
    mbit.ok_or("expected Mbit/s, from 0.1 to 10000".to_owned())
}

fn parse_fraction(text: &str) -> Result<f64, String> {
    let fraction = text.parse().ok().filter(|fraction| (0.0..=1.0).contains(fraction));
    fraction.ok_or("expected a fraction from 0 to 1, such as 0.05".to_owned())
}

impl Args {
    fn line(&self, rtt: Duration, mbit: f64, loss: f64) -> Line {
        Line {
            bandwidth: Some((mbit * 125_000.0) as u64),
            buffer: self.buffer.unwrap_or(rtt),
            delay: rtt / 2,
            loss,
            burst: self.burst.into(),
            reordering: self.reorder,
            lateness: self.late,
            ..Line::default()
        }
    }

    fn second_line(&self) -> Line {
        let (rtt, mbit) = (self.then_rtt.unwrap_or(self.rtt), self.then_mbit.unwrap_or(self.mbit));
        self.line(rtt, mbit, self.then_loss.unwrap_or(self.loss))
    }

    /// With no rate given, the publishers stay this many messages ahead of the subscriber: enough to
    /// fill the line while a loss is repaired several times over, and too few for a server to cut
    /// its peer off.
    fn lead(&self) -> u64 {
        let rtt =
            self.rtt.max(self.then_rtt.unwrap_or_default()) + self.buffer.unwrap_or_default() / 2;
        let in_flight =
            self.mbit.max(self.then_mbit.unwrap_or(0.0)) * 125_000.0 * rtt.as_secs_f64();
        (10 * in_flight as u64 + (1 << 20)).min(56 << 20) / self.payload as u64 + 2
    }
}

/// What one pair of servers achieved while it was measured.
struct Run {
    mbit: f64,
    second_half_mbit: f64,
    rival_mbit: f64,
    latency: Latency,
    queue: Latency,
    cpu_share: f64,
}

/// The load on one pair of servers.
struct Load {
    publishers: Vec<Publisher>,
    subscriber: Subscriber,
    rivals: Rivals,
}

impl Load {
    fn start(args: &Args, emulator: &Emulator) -> Result<Self> {
        let [near, far] = &emulator.sites;
        let subscriber = Subscriber::start(dial(far)?, "load", args.origins)?;
        await_route(dial(near)?, dial(far)?, "probe", args.payload)?;
        let rivals = Rivals::start(&emulator.sites, args.tcp_flows)?;
        let content = Content::new("load", args.payload);
        let (start, origins) = (now() + POLL * args.origins, u64::from(args.origins));
        let publish = |origin: u32| {
            let rate = args.rate.map(|rate| (rate + u64::from(origin)) / origins);
            let schedule = Schedule::new(start, args.warm_up + args.duration, rate);
            let limit = if rate.is_some() { u64::MAX } else { 0 };
            Publisher::start_with(dial(near)?, content.clone(), origin, schedule, limit)
        };
        Ok(Self {
            publishers: (0..args.origins).map(publish).collect::<Result<_>>()?,
            subscriber,
            rivals,
        })
    }

    /// Keeps the load up for a while, and returns the Mbit/s of payloads that arrived.
    fn run(&self, args: &Args, step: &str, duration: Duration) -> f64 {
        let delivered = || self.subscriber.seen().tally().delivered;
        let (start, before, progress) = (now(), delivered(), Progress::start(step, duration));
        while now() < start + duration {
            if args.rate.is_none() {
                let limit = (delivered() + args.lead()).div_ceil(args.origins.into());
                self.publishers.iter().for_each(|publisher| publisher.allow(limit));
            }
            std::thread::sleep(POLL);
            progress.show_rate(delivered() - before);
        }
        mbit((delivered() - before) * args.payload as u64, now() - start)
    }

    fn measure(&self, args: &Args, emulator: &Emulator, servers: &Servers) -> Result<Run> {
        self.run(args, "warming up", args.warm_up);
        (self.subscriber.seen().latency, emulator.state().queue) = Default::default();
        let (start, rivals_before, cpu_before) =
            (now(), self.rivals.received(), servers.cpu_time()?);
        let first_half_mbit = self.run(args, "first half", args.duration / 2);
        for line in &mut emulator.state().lines {
            *line = Line { state: line.state.clone(), ..args.second_line() };
        }
        let second_half_mbit = self.run(args, "second half", args.duration / 2);
        let latency = self.subscriber.seen().latency.clone();
        Ok(Run {
            mbit: first_half_mbit.midpoint(second_half_mbit),
            second_half_mbit,
            rival_mbit: mbit(self.rivals.received() - rivals_before, now() - start),
            latency,
            queue: emulator.state().queue.clone(),
            cpu_share: (servers.cpu_time()? - cpu_before).div_duration_f64(now() - start),
        })
    }

    /// Waits for the rest, and returns the messages that were offered and accepted, and what arrived.
    fn finish(self) -> Result<(u64, u64, Tally)> {
        drop(self.rivals);
        let schedules = Publisher::stop_all(self.publishers)?;
        let accepted = schedules.iter().map(Schedule::sent).sum();
        await_deliveries(std::slice::from_ref(&self.subscriber), accepted)?;
        Ok((
            schedules.iter().map(Schedule::offered).sum(),
            accepted,
            self.subscriber.seen().tally(),
        ))
    }
}

fn mbit(bytes: u64, elapsed: Duration) -> f64 {
    bytes as f64 * 8e-6 / elapsed.as_secs_f64()
}

fn millis(samples: &Latency, fraction: f64) -> f64 {
    samples.quantile(fraction).as_secs_f64() * 1e3
}

/// Runs the benchmark and prints its report.
pub fn run(args: &Args) -> Result<()> {
    ensure!(
        u64::from(args.origins) <= args.rate.unwrap_or(u64::MAX),
        "--origins can be at most the rate"
    );
    let line = args.line(args.rtt, args.mbit, args.loss);
    let lay_line = || Emulator::start(&line, args.nats.as_deref().unwrap_or("cubic"), &args.tcp);
    let mut report = Report::new(format!(
        "Over {} Mbit/s and {:?}, with {}% loss: messages of {} B",
        args.mbit,
        args.rtt,
        (args.loss * 1e4).round() / 100.0,
        args.payload
    ));

    let emulator = lay_line()?;
    let servers = Servers::bruit(&emulator.sites, args)?;
    let load = Load::start(args, &emulator)?;
    let run = load.measure(args, &emulator, &servers)?;
    let (offered, accepted, tally) = load.finish()?;
    drop((servers, emulator));
    report.totals(offered, accepted, 1, tally).number("mbit", "goodput", run.mbit, "Mbit/s");
    report.number("second_half_mbit", "in the second half", run.second_half_mbit, "Mbit/s");
    report.latency(&run.latency);
    report.number("queue_p99_ms", "queue, 99%", millis(&run.queue, 0.99), "ms");
    report.number("queue_max_ms", "queue, longest", millis(&run.queue, 1.0), "ms");
    report.number("cpus", "CPUs, both nodes", run.cpu_share, "");
    if args.tcp_flows > 0 {
        report.number("tcp_mbit", "TCP flows beside it", run.rival_mbit, "Mbit/s");
    }

    if args.nats.is_some() {
        let emulator = lay_line()?;
        let servers = Servers::nats(&emulator.sites, &args.nats_server)?;
        let run = Load::start(args, &emulator)?.measure(args, &emulator, &servers)?;
        report.number("nats_mbit", "NATS: goodput", run.mbit, "Mbit/s");
        report.number(
            "nats_p50_us",
            "NATS: latency, median",
            millis(&run.latency, 0.5) * 1e3,
            "µs",
        );
        report.number("nats_p99_us", "NATS: latency, 99%", millis(&run.latency, 0.99) * 1e3, "µs");
        report.number("nats_queue_p99_ms", "NATS: queue, 99%", millis(&run.queue, 0.99), "ms");
        if args.tcp_flows > 0 {
            report.number("nats_tcp_mbit", "NATS: TCP flows beside it", run.rival_mbit, "Mbit/s");
        }
    }
    report.print(args.json)
}

//! `bruit bench retained`: a node joins a cluster that holds many values, and later misses a few.

use std::collections::BTreeSet;
use std::net::TcpStream;
use std::ops::Range;
use std::time::Duration;

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;

use super::client::await_deliveries;
use super::load::{Content, Publisher, Subscriber};
use super::options::{parse_payload, parse_seconds};
use super::process::Relay;
use super::report::Report;
use super::schedule::{Schedule, now};
use crate::admin::{Status, fetch_status};
use crate::client::{GAP_SUBJECT, Login, Session};
use crate::gossip::Message;

const PATIENCE: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(20);
/// By then a stopped node has been evicted, so that nothing more waits in its sockets.
const EVICTION: Duration = Duration::from_secs(5);
/// How long the bytes are counted after the last changed value has come.
const AFTERMATH: Duration = Duration::from_secs(3);

/// The arguments of `bruit bench retained`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// How many subjects have a value
    #[arg(long, value_name = "N", default_value = "1000000", value_parser = clap::value_parser!(u32).range(1..))]
    subjects: u32,
    /// The size of each value
    #[arg(long, value_name = "BYTES", default_value = "64", value_parser = parse_payload)]
    payload: usize,
    /// Ordinary messages a second, while the node joins
    #[arg(long, value_name = "N", default_value = "50000", value_parser = clap::value_parser!(u64).range(1..))]
    rate: u64,
    /// How many values change while it is stopped
    #[arg(long, value_name = "N", default_value = "100")]
    changed: u32,
    /// How long it stays stopped after that. Past retention_time, no message is left to repair from
    #[arg(long = "outage", value_name = "SECONDS", default_value = "35", value_parser = parse_seconds)]
    outage: Duration,
    /// Print one JSON object instead of a table
    #[arg(long)]
    json: bool,
}

fn dial(relay: &Relay) -> Result<TcpStream> {
    let stream = TcpStream::connect(relay.address("client")?)?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    Ok(stream)
}

fn status(relay: &Relay) -> Result<Status> {
    fetch_status(&[relay.address("admin")?])
}

fn write(relay: &Relay, subjects: Range<u32>, payload: &[u8]) -> Result<()> {
    let mut session = Session::open(dial(relay)?, &Login::default())?;
    for number in subjects {
        session.publish(&Message::new(&format!("value.{number}"), payload))?;
    }
    Ok(session.confirm()?)
}

fn await_values(relay: &Relay, count: u32) -> Result<()> {
    let deadline = now() + PATIENCE;
    while status(relay)?.gauges.get("retained_values") != Some(&count.into()) {
        ensure!(now() < deadline, "a node never got all the values: {}", relay.log());
        std::thread::sleep(POLL);
    }
    Ok(())
}

/// Runs the benchmark and prints its report.
pub fn run(args: &Args) -> Result<()> {
    ensure!(args.changed <= args.subjects, "--changed can be at most --subjects");
    let first = Relay::start(&[], &["--name=first", "--retain=value.>"])?;
    let seed = format!("--seed={}", first.address("listen")?);
    let second = Relay::start(&[], &["--name=second", &seed])?;
    write(&first, 0..args.subjects, &vec![b'a'; args.payload])?;
    await_values(&second, args.subjects)?;
    let mut report =
        Report::new(format!("{} retained values of {} B", args.subjects, args.payload));

    let started = now();
    let joiner = Relay::start(&[], &["--name=joiner", &seed])?;
    let subscriber = Subscriber::start(dial(&joiner)?, "live", 1)?;
    let content = Content::new("live", args.payload);
    let schedule = Schedule::new(now(), PATIENCE, Some(args.rate));
    let publisher = Publisher::start_with(dial(&first)?, content, 0, schedule, u64::MAX)?;
    await_values(&joiner, args.subjects)?;
    report.number("join_s", "until a joiner has all", (now() - started).as_secs_f64(), "s");
    let sent = Publisher::stop_all([publisher])?[0].sent();
    await_deliveries(std::slice::from_ref(&subscriber), sent)?;
    report.peak_rss(joiner.process.peak_rss()?);
    let seen = subscriber.seen();
    report.totals(sent, sent, 1, seen.tally()).latency(&seen.latency);
    drop(seen);

    let mut session = Session::open(dial(&joiner)?, &Login::default())?;
    let (subscribed, mut given) = (now(), 0);
    session.subscribe(GAP_SUBJECT)?;
    session.subscribe("value.>")?;
    session.ping();
    session.flush()?;
    while session.unanswered_pings() > 0 {
        session.receive(|message| given += u32::from(message.is_from_store()))?;
    }
    ensure!(given == args.subjects, "a new subscriber was given {given} values");
    report.number(
        "subscribe_s",
        "until a subscriber has all",
        (now() - subscribed).as_secs_f64(),
        "s",
    );

    let traffic = |it: Status| it.counter("link_sent_bytes") + it.counter("link_received_bytes");
    let (before, newer) = (traffic(status(&joiner)?), vec![b'b'; args.payload]);
    joiner.process.signal(Signal::SIGSTOP)?;
    std::thread::sleep(EVICTION);
    write(&first, 0..args.changed, &newer)?;
    std::thread::sleep(args.outage);
    joiner.process.signal(Signal::SIGCONT)?;
    let (resumed, mut changed) = (now(), BTreeSet::new());
    while changed.len() < args.changed as usize {
        session.receive(|it| changed.extend((it.payload == newer).then(|| it.subject.to_vec())))?;
    }
    report.number("return_s", "until it has what changed", (now() - resumed).as_secs_f64(), "s");
    std::thread::sleep(AFTERMATH);
    report.count("return_bytes", "bytes on its links for that", traffic(status(&joiner)?) - before);
    report.print(args.json)
}

//! `bruit bench resume`: how fast a subscriber catches up, beside a JetStream memory stream.

use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::client::dial;
use super::options::parse_payload;
use super::process::{self, Process, Relay};
use super::report::Report;
use super::rival::{free_ports, nats_server};
use super::schedule::{Latency, now};
use crate::client::resume::RESUME_SUBJECT;
use crate::client::{Login, Session, new_inbox};
use crate::gossip::Message;
use crate::settings::{Size, Value as _};

const SUBJECT: &str = "bench.kept";
const LIVE_SUBJECT: &str = "bench.live";
const LIVE_INTERVAL: Duration = Duration::from_millis(1);
/// The publisher waits for the server after this many bytes. JetStream drops what it cannot queue.
const WINDOW: usize = 512 << 10;
const ROUNDS: usize = 3;

/// The arguments of `bruit bench resume`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// The payloads that are published first, and then caught up on
    #[arg(long, value_name = "SIZE", default_value = "200MiB", value_parser = Size::parse)]
    backlog: Size,
    /// The size of each message
    #[arg(long, value_name = "BYTES", default_value = "64", value_parser = parse_payload)]
    payload: usize,
    /// Give the same load to this program's JetStream as well
    #[arg(long, value_name = "PROGRAM")]
    nats_server: Option<PathBuf>,
    /// Print one JSON object instead of a table
    #[arg(long)]
    json: bool,
}

struct Server {
    process: Process,
    address: SocketAddr,
    is_jetstream: bool,
}

struct Outcome {
    publish_ns: f64,
    per_second: f64,
    /// The 99th percentile of a live subscriber's latency, alone and beside the catching up.
    p99_us: [f64; 2],
}

/// Runs the benchmark and prints its report.
pub fn run(args: &Args) -> Result<()> {
    let cpus = process::allowed_cpus();
    let (first, others) = cpus.split_at(cpus.len().min(1));
    if !others.is_empty() {
        process::pin(others)?;
    }
    // Like the memory stream, the relay is given room for it all.
    let retention = format!("--retention-bytes={}", (3 * args.backlog.0).max(256 << 20));
    let relay = Relay::start(first, &["--shards=1", &retention])?;
    let ours =
        Server { address: relay.address("client")?, process: relay.process, is_jetstream: false }
            .measure(args)?;
    let mut report = Report::new(format!(
        "Catching up on {} of {} B messages",
        args.backlog.show().concat(),
        args.payload
    ));
    report
        .count("msgs_per_s", "caught up, a second", ours.per_second as u64)
        .number("relay_cpu_ns_per_msg", "CPU to publish each", ours.publish_ns, "ns")
        .number("usual_p99_us", "live latency, 99%", ours.p99_us[0], "µs")
        .number("p99_us", "the same meanwhile", ours.p99_us[1], "µs");
    if let Some(program) = &args.nats_server {
        let theirs = Server::jetstream(program, first)?.measure(args)?;
        report
            .count("nats_msgs_per_s", "JetStream: a second", theirs.per_second as u64)
            .number("nats_cpu_ns_per_msg", "JetStream: CPU to publish", theirs.publish_ns, "ns")
            .number("nats_usual_p99_us", "JetStream: live latency", theirs.p99_us[0], "µs")
            .number("nats_p99_us", "JetStream: meanwhile", theirs.p99_us[1], "µs")
            .number("rate_ratio", "times its rate", ours.per_second / theirs.per_second, "")
            .number("cpu_share", "CPU as a share of its", ours.publish_ns / theirs.publish_ns, "");
    }
    report.print(args.json)
}

/// Sends a request, and waits for its answer.
fn ask(session: &mut Session<TcpStream>, inbox: &str, request: Message<'_>) -> Result<()> {
    session.publish(&Message { reply: inbox.as_bytes(), ..request })?;
    session.flush()?;
    let mut answer = None;
    while answer.is_none() {
        session.receive(|it| {
            answer = Some(serde_json::from_slice::<Value>(it.payload).unwrap_or_default())
        })?;
    }
    let error = answer.and_then(|it| it.get("error").cloned());
    ensure!(error.is_none(), "JetStream said {}", error.unwrap_or_default());
    Ok(())
}

impl Server {
    fn jetstream(program: &Path, cpus: &[usize]) -> Result<Self> {
        let [address] = free_ports()?;
        let server = Self {
            process: nats_server(program, cpus, address, &["-js"])?,
            address,
            is_jetstream: true,
        };
        let (mut session, inbox) = server.open()?;
        let stream =
            json!({ "name": "bench", "subjects": [SUBJECT], "storage": "memory" }).to_string();
        ask(&mut session, &inbox, Message::new("$JS.API.STREAM.CREATE.bench", stream.as_bytes()))?;
        Ok(server)
    }

    /// A connection, and an inbox to which it has subscribed.
    fn open(&self) -> Result<(Session<TcpStream>, String)> {
        let (mut session, inbox) =
            (Session::open(dial(self.address)?, &Login::default())?, new_inbox());
        session.subscribe(&inbox)?;
        Ok((session, inbox))
    }

    fn measure(self, args: &Args) -> Result<Outcome> {
        let (count, cpu) =
            ((args.backlog.0 / args.payload).max(1) as u64, self.process.cpu_time()?);
        self.publish(count, args.payload)?;
        let publish_ns = (self.process.cpu_time()? - cpu).as_nanos() as f64 / count as f64;
        let rest = || {
            std::thread::sleep(1000 * LIVE_INTERVAL);
            Ok(())
        };
        let usual = self.beside_live(rest)?.1;
        let rounds = || (0..ROUNDS).map(|_| self.catch_up(count)).collect::<Result<Vec<_>>>();
        let (mut times, meanwhile) = self.beside_live(rounds)?;
        times.sort();
        Ok(Outcome {
            publish_ns,
            per_second: count as f64 / times[ROUNDS / 2].as_secs_f64(),
            p99_us: [usual, meanwhile],
        })
    }

    fn publish(&self, count: u64, size: usize) -> Result<()> {
        let ((mut session, inbox), mut payload) = (self.open()?, vec![0; size]);
        for number in 0..count {
            payload[..8].copy_from_slice(&number.to_le_bytes());
            let is_last =
                number + 1 == count || (number + 1).is_multiple_of((WINDOW / size).max(1) as u64);
            let message = Message::new(SUBJECT, &payload);
            if is_last && self.is_jetstream {
                ask(&mut session, &inbox, message)?;
            } else {
                session.publish(&message)?;
                is_last.then(|| session.confirm()).transpose()?;
            }
        }
        Ok(())
    }

    fn catch_up(&self, count: u64) -> Result<Duration> {
        let ((mut session, inbox), start) = (self.open()?, now());
        let (subject, request) = if self.is_jetstream {
            // What clients call an ordered consumer.
            let config = json!({
                "deliver_subject": inbox, "ack_policy": "none", "max_deliver": 1, "flow_control": true,
                "idle_heartbeat": 5_000_000_000u64, "mem_storage": true, "num_replicas": 1,
            });
            ("$JS.API.CONSUMER.CREATE.bench", json!({ "stream_name": "bench", "config": config }))
        } else {
            (RESUME_SUBJECT, json!({ "subject": SUBJECT, "since": "1h" }))
        };
        session.publish(&Message {
            reply: inbox.as_bytes(),
            ..Message::new(subject, request.to_string().as_bytes())
        })?;
        session.flush()?;
        let (mut next, mut is_whole, mut owed) = (0, true, Vec::new());
        while next < count {
            session.receive(|message| {
                if message.subject == SUBJECT.as_bytes() {
                    is_whole &= message.payload.starts_with(&u64::to_le_bytes(next));
                    next += 1;
                } else if !message.reply.is_empty() {
                    owed.push(message.reply.to_vec());
                }
            })?;
            ensure!(is_whole, "the backlog did not come whole and in order");
            owed.drain(..).try_for_each(|subject| {
                session.publish(&Message { subject: &subject, ..Message::default() })
            })?;
            session.flush()?;
        }
        Ok(now() - start)
    }

    /// Does some work while a live subscriber times its own messages. Returns their 99th percentile too.
    fn beside_live<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
        let (mut session, is_done) = (self.open()?.0, AtomicBool::new(false));
        session.subscribe(LIVE_SUBJECT)?;
        session.confirm()?;
        let listen = || {
            let mut latency = Latency::default();
            while !is_done.load(Ordering::Relaxed) {
                let (start, mut has_come) = (now(), false);
                session.publish(&Message::new(LIVE_SUBJECT, &[0; 64]))?;
                session.flush()?;
                while !has_come {
                    session.receive(|_| has_come = true)?;
                }
                latency.record(start, now());
                std::thread::sleep(LIVE_INTERVAL);
            }
            anyhow::Ok(latency.quantile(0.99).as_secs_f64() * 1e6)
        };
        std::thread::scope(|scope| {
            let (live, outcome) = (scope.spawn(listen), work());
            is_done.store(true, Ordering::Relaxed);
            Ok((outcome?, live.join().expect("it does not panic")?))
        })
    }
}

//! `bruit bench jobs`: what a job, or a request with its answer, costs on its way through two relays to
//! a queue group, beside a cluster of two NATS servers.

use std::net::{Shutdown, SocketAddr, TcpStream};
use std::path::{Path, PathBuf};

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::client::{await_route, dial};
use super::options::{parse_payload, parse_seconds};
use super::process::{self, Process, Relay};
use super::progress::Progress;
use super::report::Report;
use super::rival::{free_ports, nats_server};
use super::schedule::now;
use crate::client::{Login, Session, new_inbox};
use crate::gossip::{Message, Messages};

const SUBJECT: &str = "bench.job";
/// The same load runs unmeasured first, so that a server's first touch of its memory is not counted.
const WARM_UP: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_micros(200);
/// How many bytes of jobs may be under way, so that no server has cause to cut a worker off.
const WINDOW: usize = 4 << 20;

/// The arguments of `bruit bench jobs`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Make requests, which the workers answer, with this many under way at once
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=10_000))]
    requests: Option<u64>,
    /// The members of the queue group
    #[arg(long, value_name = "N", default_value = "3", value_parser = clap::value_parser!(u16).range(1..=1024))]
    workers: u16,
    /// The size of each message
    #[arg(long, value_name = "BYTES", default_value = "64", value_parser = parse_payload)]
    payload: usize,
    /// Give the same load to a cluster of two of these as well
    #[arg(long, value_name = "PROGRAM")]
    nats_server: Option<PathBuf>,
    /// How long to measure
    #[arg(long = "seconds", value_name = "N", default_value = "5", value_parser = parse_seconds)]
    duration: Duration,
    /// Print one JSON object instead of a table
    #[arg(long)]
    json: bool,
}

/// The publisher's server and the workers', with their client ports.
struct Pair([(Process, SocketAddr); 2]);

impl Pair {
    fn bruit(cpus: &[usize]) -> Result<Self> {
        let first = Relay::start(cpus, &["--shards=1"])?;
        let seed = format!("--seed={}", first.address("listen")?);
        let second = Relay::start(cpus, &["--shards=1", &seed])?;
        let [near, far] = [first.address("client")?, second.address("client")?];
        Ok(Self([(first.process, near), (second.process, far)]))
    }

    fn nats(program: &Path, cpus: &[usize]) -> Result<Self> {
        let free = free_ports::<4>()?;
        let start = |index: usize| {
            let [own, other] = [free[2 + index], free[3 - index]].map(|it| format!("nats://{it}"));
            let flags = ["--cluster_name", "bench", "--cluster", &own, "--routes", &other];
            anyhow::Ok((nats_server(program, cpus, free[index], &flags)?, free[index]))
        };
        Ok(Self([start(0)?, start(1)?]))
    }

    fn cpu_time(&self) -> Result<Duration> {
        self.0.iter().map(|(process, _)| process.cpu_time()).sum()
    }
}

struct Outcome {
    sent: u64,
    lost: u64,
    duplicates: u64,
    per_second: f64,
    cpu_ns: f64,
}

/// Runs the benchmark and prints its report.
pub fn run(args: &Args) -> Result<()> {
    let cpus = process::allowed_cpus();
    let (first, others) = cpus.split_at(cpus.len().min(1));
    if !others.is_empty() {
        process::pin(others)?;
    }
    let ours = measure(args, &Pair::bruit(first)?, "bruit")?;
    let what =
        args.requests.map_or("jobs".to_owned(), |count| format!("requests, {count} at once,"));
    let mut report = Report::new(format!("Through two nodes: {what} of {} B", args.payload));
    report
        .count("accepted", "sent", ours.sent)
        .count("lost", "lost", ours.lost)
        .count("duplicates", "duplicates", ours.duplicates)
        .count("msgs_per_s", "a second", ours.per_second as u64)
        .number("relay_cpu_ns_per_msg", "CPU of both, for each", ours.cpu_ns, "ns");
    if let Some(program) = &args.nats_server {
        let theirs = measure(args, &Pair::nats(program, first)?, "nats-server")?;
        report
            .count("nats_lost", "nats-server: lost", theirs.lost)
            .count("nats_msgs_per_s", "nats-server: a second", theirs.per_second as u64)
            .number("nats_cpu_ns_per_msg", "nats-server: CPU", theirs.cpu_ns, "ns")
            .number("cpu_share", "CPU as a share of that", ours.cpu_ns / theirs.cpu_ns, "");
    }
    report.print(args.json)
}

fn measure(args: &Args, pair: &Pair, name: &str) -> Result<Outcome> {
    let [near, far] = [pair.0[0].1, pair.0[1].1];
    let open = |address| anyhow::Ok(Session::open(dial(address)?, &Login::default())?);
    let (mut publisher, inbox) = (open(near)?, new_inbox());
    publisher.subscribe(&format!("{inbox}.*"))?;
    publisher.confirm()?;
    let (mut workers, mut streams) = (Vec::new(), Vec::new());
    for _ in 0..args.workers {
        let worker = workers.push_mut(open(far)?);
        worker.subscribe_in(SUBJECT, Some("workers"))?;
        worker.confirm()?;
        streams.push(worker.stream().try_clone()?);
    }
    // Subscriptions made after those have crossed, so they have too.
    await_route(dial(near)?, dial(far)?, "bench.there", args.payload)?;
    await_route(dial(far)?, dial(near)?, "bench.back", args.payload)?;

    let done = &AtomicU64::new(0);
    let mut load = Load { args, publisher, inbox, done, sent: 0, answered: 0 };
    thread::scope(|scope| {
        let workers = Vec::from_iter(workers.into_iter().map(|it| scope.spawn(|| work(it, done))));
        let mut timed = || {
            load.run(WARM_UP.min(args.duration))?;
            let _progress = Progress::start(name, args.duration);
            let (cpu, sent, start) = (pair.cpu_time()?, load.sent, now());
            load.run(args.duration)?;
            anyhow::Ok((pair.cpu_time()? - cpu, (load.sent - sent) as f64, now() - start))
        };
        let timed = timed();
        streams.iter().for_each(|stream| drop(stream.shutdown(Shutdown::Both)));
        let (cpu, count, elapsed) = timed?;
        let mut all = vec![0u64; load.sent.div_ceil(64) as usize];
        for had in workers.into_iter().filter_map(|worker| worker.join().ok()) {
            all.iter_mut().zip(had).for_each(|(all, had)| *all |= had);
        }
        let distinct: u64 = all.iter().map(|word| u64::from(word.count_ones())).sum();
        Ok(Outcome {
            sent: load.sent,
            lost: load.sent.saturating_sub(distinct),
            duplicates: done.load(Relaxed) - distinct,
            per_second: count / elapsed.as_secs_f64(),
            cpu_ns: cpu.as_nanos() as f64 / count,
        })
    })
}

/// Works until its connection ends. Returns a bit for each job that it has had.
fn work(mut session: Session<TcpStream>, done: &AtomicU64) -> Vec<u64> {
    let (mut had, mut requests) = (Vec::new(), Vec::new());
    loop {
        let mut count = 0;
        let received = session.receive(|job| {
            let number = job.payload.first_chunk().map_or(0, |it| u32::from_le_bytes(*it)) as usize;
            had.resize(had.len().max(number / 64 + 1), 0);
            had[number / 64] |= 1 << (number % 64);
            count += 1;
            if !job.reply.is_empty() {
                Message { subject: job.reply, payload: job.payload, ..Message::default() }
                    .write_record(true, &mut requests);
            }
        });
        done.fetch_add(count, Relaxed);
        let answered = Messages::new(&requests, 0).try_for_each(|it| session.publish(&it));
        requests.clear();
        if received.and(answered).and_then(|()| session.flush()).is_err() {
            return had;
        }
    }
}

struct Load<'a> {
    args: &'a Args,
    publisher: Session<TcpStream>,
    inbox: String,
    done: &'a AtomicU64,
    sent: u64,
    answered: u64,
}

impl Load<'_> {
    /// Publishes for `duration`, and then waits for what is under way.
    fn run(&mut self, duration: Duration) -> Result<()> {
        let (end, mut payload, mut reply) =
            (now() + duration, vec![0; self.args.payload], Vec::new());
        let most = (WINDOW / (payload.len() + 32)) as u64 + 2;
        let window = self.args.requests.map_or(most, |count| count.min(most));
        loop {
            let is_over = now() >= end || self.sent + window > u32::MAX.into();
            let finished = self.args.requests.map_or(self.done.load(Relaxed), |_| self.answered);
            if is_over && (finished >= self.sent || now() > end + PATIENCE) {
                return Ok(());
            }
            let room = if is_over { 0 } else { (finished + window).saturating_sub(self.sent) };
            for _ in 0..room {
                payload[..4].copy_from_slice(&(self.sent as u32).to_le_bytes());
                if self.args.requests.is_some() {
                    // As in every client, each request has a reply subject of its own.
                    self.inbox.as_bytes().clone_into(&mut reply);
                    reply.push(b'.');
                    reply.extend_from_slice(itoa::Buffer::new().format(self.sent).as_bytes());
                }
                self.publisher
                    .publish(&Message { reply: &reply, ..Message::new(SUBJECT, &payload) })?;
                self.sent += 1;
            }
            self.publisher.flush()?;
            if self.args.requests.is_some() {
                let mut is_unheard = false;
                self.publisher.receive(|answer| {
                    is_unheard |= answer.payload.is_empty();
                    self.answered += 1;
                })?;
                ensure!(!is_unheard, "a request got status 503");
            } else if room < window / 4 {
                thread::sleep(POLL);
            }
        }
    }
}

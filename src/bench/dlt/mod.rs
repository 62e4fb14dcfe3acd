//! `bruit bench dlt`: what a ledger relay spends on syncing, serving and forwarding, each beside
//! the work that no relay could avoid, measured in the same run.

mod link;
mod ranges;
mod transactions;

use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use link::Link;
use nix::time::ClockId;
use ranges::History;

use super::options::Common;
use super::process::{Relay, allowed_cpus, pin};
use super::report::Report;

/// The arguments of `bruit bench dlt`.
#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    common: Common,
    /// How many blocks the relay syncs and then serves
    #[arg(long, value_name = "N", default_value = "20000", value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    blocks: u32,
    /// How many transactions each block holds
    #[arg(long, value_name = "N", default_value = "5", value_parser = clap::value_parser!(u32).range(0..=10_000))]
    block_transactions: u32,
    /// The length of each transaction's memo
    #[arg(long, value_name = "BYTES", default_value = "16", value_parser = clap::value_parser!(u32).range(8..=65_000))]
    memo: u32,
    /// Also have the relay publish each transaction to its cluster
    #[arg(long)]
    backbone: bool,
    /// Measure only how fast this running ledger node serves its blocks. Nothing is pushed to it
    #[arg(long, value_name = "ADDR", conflicts_with_all = ["blocks", "block_transactions", "memo", "backbone", "rate", "io"])]
    target: Option<SocketAddr>,
}

/// Runs the three parts in turn on one relay process.
pub fn run(args: &Args) -> Result<()> {
    let serving_time = args.common.duration / 2;
    if let Some(target) = args.target {
        let served = ranges::fetch(&mut Link::dial(target)?, args.common.duration)?;
        let mut report = Report::new(format!("Blocks served by {target}"));
        served.add_to(&mut report);
        return report.print(args.common.json);
    }
    let history = History::forge(args.blocks, args.block_transactions, args.memo as usize)?;
    let (upstream, scratch) = (TcpListener::bind("127.0.0.1:0")?, Scratch::create()?);
    let cpus = allowed_cpus();
    let (relay_cpus, own_cpus) = cpus.split_at_checked(1).context("no CPU is allowed")?;
    let mut flags = args.common.node_flags();
    flags.extend([
        "--dlt=127.0.0.1:0".to_owned(),
        format!("--dlt-seed={}", upstream.local_addr()?),
        format!("--dlt-backbone={}", args.backbone),
        format!("--dlt-block-log-max-blocks={}", args.blocks),
        format!("--data-dir={}", scratch.0.display()),
    ]);
    let relay = Relay::start(relay_cpus, &flags)?;
    if !own_cpus.is_empty() {
        pin(own_cpus)?;
    }
    let (blocks, size) = (args.blocks, history.bytes.len() / args.blocks as usize);
    let mut report =
        Report::new(format!("A ledger relay on one core, {blocks} blocks of {size} B"));
    ranges::measure_sync(&relay, &upstream, &history, &mut report)?;
    ranges::measure_serving(&relay, relay_cpus, &history, serving_time, &mut report)?;
    transactions::measure(&relay, history.head, args, &mut report)?;
    report.peak_rss(relay.process.peak_rss()?).print(args.common.json)
}

/// The CPU time that the calling thread spends on `work`.
fn cpu_time_of(work: impl FnOnce() -> Result<()>) -> Result<Duration> {
    let start = ClockId::CLOCK_THREAD_CPUTIME_ID.now()?;
    work()?;
    Ok((ClockId::CLOCK_THREAD_CPUTIME_ID.now()? - start).into())
}

fn nanos_each(time: Duration, count: u64) -> f64 {
    time.as_nanos() as f64 / count as f64
}

/// The relay's data directory, removed when this is dropped.
struct Scratch(PathBuf);

impl Scratch {
    fn create() -> Result<Self> {
        let path = std::env::temp_dir().join(format!("bruit-bench-{:016x}", rand::random::<u64>()));
        std::fs::create_dir(&path).with_context(|| format!("cannot create {}", path.display()))?;
        Ok(Self(path))
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // What is left in the temporary directory does no harm.
        let _ = std::fs::remove_dir_all(&self.0);
    }
}

//! `bruit sim`: runs one scenario, or many random ones.

use std::time::Duration;

use anyhow::{Result, anyhow};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::bench::report::Report;
use crate::gossip::{Config, Mode};
use crate::settings::{Size, Value};
use crate::sim::{Conditions, Outcome, Scenario, run_case, run_job_case, run_resume_case};

#[derive(clap::Args)]
pub struct Args {
    /// Nodes in each cluster. They all join through one seed
    #[arg(long, value_name = "N", default_value = "1000", value_parser = clap::value_parser!(u32).range(2..=1_000_000))]
    nodes: u32,
    /// Decides everything that is random, so that a run can be replayed
    #[arg(long, value_name = "N", default_value = "1")]
    rng_seed: u64,
    /// Nodes that publish in turn, or all if there are fewer. They and the seeds meet no crash
    #[arg(long, value_name = "N", default_value = "20", value_parser = clap::value_parser!(u32).range(1..))]
    publishers: u32,
    /// Messages a second, from all publishers together
    #[arg(long, value_name = "N", default_value = "20", value_parser = clap::value_parser!(u32).range(1..=10_000_000))]
    rate: u32,
    /// The size of each message, of which 8 bytes are its stamp
    #[arg(long, value_name = "BYTES", default_value = "64", value_parser = Size::parse)]
    payload: Size,
    /// How long to publish, after any fault
    #[arg(long, value_name = "N", default_value = "10", value_parser = parse_seconds)]
    seconds: Duration,
    /// How messages spread
    #[arg(long, value_name = Mode::HINT, default_value = "tree", value_parser = Mode::parse)]
    broadcast: Mode,
    /// Print one JSON object instead of a table
    #[arg(long)]
    json: bool,

    /// The share of datagrams that are lost
    #[arg(long, value_name = "FRACTION", default_value = "0", value_parser = parse_fraction, help_heading = "Network")]
    loss: f64,
    /// The share of datagrams that arrive twice
    #[arg(long, value_name = "FRACTION", default_value = "0", value_parser = parse_fraction, help_heading = "Network")]
    duplicate: f64,
    /// The share of datagrams that arrive up to 5 ms late
    #[arg(long, value_name = "FRACTION", default_value = "0", value_parser = parse_fraction, help_heading = "Network")]
    reorder: f64,
    /// One way, inside a cluster. Each pair of nodes has from half to one and a half of it
    #[arg(long, value_name = "TIME", default_value = "1ms", value_parser = parse_latency, help_heading = "Network")]
    latency: Duration,
    /// Bytes a second that each node can send, and can receive [default: no limit]
    #[arg(long, value_name = "SIZE", value_parser = Size::parse, help_heading = "Network")]
    bandwidth: Option<Size>,

    /// The share of nodes that crash at once
    #[arg(long, value_name = "FRACTION", default_value = "0", value_parser = parse_fraction, help_heading = "Faults")]
    crash: f64,
    /// The share of nodes that crash and start again at once
    #[arg(long, value_name = "FRACTION", default_value = "0", value_parser = parse_fraction, help_heading = "Faults")]
    restart: f64,
    /// The share of nodes that freeze for ten seconds
    #[arg(long, value_name = "FRACTION", default_value = "0", value_parser = parse_fraction, help_heading = "Faults")]
    pause: f64,
    /// Split the nodes in halves for this long
    #[arg(long, value_name = "SECONDS", default_value = "0", value_parser = parse_seconds, help_heading = "Faults")]
    partition: Duration,
    /// Let the partition cut one direction only
    #[arg(long, requires = "partition", help_heading = "Faults")]
    one_way: bool,
    /// Instead, run this many small cases with random faults, from --rng-seed on
    #[arg(long, value_name = "CASES", value_parser = clap::value_parser!(u64).range(1..), help_heading = "Faults")]
    chaos: Option<u64>,

    /// Clusters, joined by gateways: in a ring, or each to the backbone
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u32).range(1..=10_000), help_heading = "Clusters")]
    clusters: u32,
    /// Relays in a backbone cluster
    #[arg(long, value_name = "N", default_value = "0", value_parser = clap::value_parser!(u32).range(..=10_000), help_heading = "Clusters")]
    backbone: u32,
    /// Gateways that each cluster dials
    #[arg(long, value_name = "N", default_value = "2", value_parser = clap::value_parser!(u32).range(1..=16), help_heading = "Clusters")]
    gateways: u32,
    /// One way, between clusters
    #[arg(long, value_name = "TIME", default_value = "40ms", value_parser = parse_latency, help_heading = "Clusters")]
    wan_latency: Duration,
}

fn parse_fraction(text: &str) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|share| (0.0..=1.0).contains(share))
        .ok_or("expected a fraction from 0 to 1".to_owned())
}

fn parse_seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().filter(|seconds| (0.0..=1e6).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected seconds, from 0 to a million".to_owned())
}

fn parse_latency(text: &str) -> Result<Duration, String> {
    Some(Duration::parse(text)?)
        .filter(|latency| latency.as_secs() < 10)
        .ok_or("expected under 10s".to_owned())
}

fn progress(length: u64, unit: &str) -> Result<ProgressBar> {
    let style =
        ProgressStyle::with_template(&format!("{{wide_bar}} {{pos}}/{{len}} {unit}, {{elapsed}}"))?;
    Ok(ProgressBar::new(length).with_style(style).with_finish(ProgressFinish::AndClear))
}

pub fn run(args: &Args) -> Result<()> {
    if let Some(cases) = args.chaos {
        return run_chaos(args, cases);
    }
    let limit = Config { broadcast: args.broadcast, ..Config::default() }.payload_limit();
    if args.payload.0 > limit {
        return Err(super::Usage(format!(
            "--payload: {} mode carries at most {limit} bytes",
            args.broadcast
        ))
        .into());
    }
    if args.bandwidth == Some(Size(0)) {
        return Err(
            super::Usage("--bandwidth: expected at least 1 byte a second".to_owned()).into()
        );
    }
    let scenario = Scenario {
        seed: args.rng_seed,
        nodes: args.nodes as usize,
        clusters: args.clusters as usize,
        backbone: args.backbone as usize,
        gateways: args.gateways as usize,
        conditions: Conditions {
            latency: args.latency,
            wan_latency: args.wan_latency,
            loss: args.loss,
            duplication: args.duplicate,
            reordering: args.reorder,
            ..Conditions::default()
        },
        bandwidth: args.bandwidth.map(|size| size.0 as u64),
        broadcast: args.broadcast,
        publishers: args.publishers as usize,
        rate: args.rate.into(),
        payload: args.payload.0,
        duration: args.seconds,
        crash: args.crash,
        restart: args.restart,
        pause: args.pause,
        partition: args.partition,
        is_one_way: args.one_way,
    };
    let bar = progress(scenario.length().as_secs(), "simulated seconds")?;
    let outcome = scenario.run(&mut |time| bar.set_position(time.as_secs()));
    drop(bar);
    report(args, &outcome).print(args.json)?;
    outcome.verdict.map_err(|broken| anyhow!("{broken} (replay with --rng-seed {})", args.rng_seed))
}

fn report(args: &Args, outcome: &Outcome) -> Report {
    let nodes = u64::from(args.nodes) * u64::from(args.clusters) + u64::from(args.backbone);
    let mut report =
        Report::new(format!("{nodes} simulated nodes, {}, seed {}", args.broadcast, args.rng_seed));
    // Rounding must never turn a few missing messages into none.
    let fraction = (outcome.delivered_fraction * 1e9).floor() / 1e9;
    report
        .count("published", "published", outcome.published)
        .exact("delivered_fraction", "delivered", fraction)
        .count("duplicates", "duplicates", outcome.duplicates)
        .count("gaps", "gap notices", outcome.gaps)
        .number("copies_per_delivery", "copies for each delivery", outcome.copies_per_delivery, "")
        .count("max_hops", "most hops", outcome.max_hops.into())
        .number(
            "heal_ms",
            "time to heal",
            outcome.heal.map_or(f64::NAN, |heal| heal.as_secs_f64() * 1e3),
            "ms",
        )
        .count("false_evictions", "false evictions", outcome.false_evictions)
        .number("control_share", "control bytes for each of data", outcome.control_share, "")
        .number("entries_per_cluster", "entries into a cluster", outcome.entries_per_cluster, "")
        .number("simulated_seconds", "simulated", outcome.simulated.as_secs_f64(), "s");
    report
}

fn run_chaos(args: &Args, cases: u64) -> Result<()> {
    let bar = progress(cases, "cases")?;
    let mut failures = 0;
    for seed in (0..cases).map(|case| args.rng_seed.wrapping_add(case)) {
        if let Err(broken) =
            [run_case, run_job_case, run_resume_case].iter().try_for_each(|run| run(seed))
        {
            failures += 1;
            bar.suspend(|| eprintln!("{broken} (replay with --chaos 1 --rng-seed {seed})"));
        }
        bar.inc(1);
    }
    drop(bar);
    let mut report = Report::new(format!("Random cases from seed {}", args.rng_seed));
    report
        .count("cases", "cases", cases)
        .count("failures", "failures", failures)
        .print(args.json)?;
    anyhow::ensure!(failures == 0, "{failures} of {cases} cases broke a promise");
    Ok(())
}

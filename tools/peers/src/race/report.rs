//! The results as Markdown: everyone's figures, then bruit's against its targets.

use std::fmt::Write;
use std::fs;

use anyhow::Result;

use super::results::Event::{self, HalfPeak, Large, Quiet, Small};
use super::results::Side::{
    self, Bruit, BruitJumbo, BruitPair, BruitTwoShards, GossipLibrary, Nats, NatsPair,
};
use super::results::{CPU_NS, Metric, P50_US, P99_US, PEERS, RATE, Results, rounded};

/// Heading, source, and the divisor that gives the heading's unit.
const COLUMNS: [(&str, Event, Metric, f64); 6] = [
    ("64 B: CPU, ns", Small, CPU_NS, 1.0),
    ("64 B: million/s", Small, RATE, 1e6),
    ("1 KiB: CPU, ns", Large, CPU_NS, 1.0),
    ("1 KiB: million/s", Large, RATE, 1e6),
    ("p50 at 1,000/s, µs", Quiet, P50_US, 1.0),
    ("p99 at 1,000/s, µs", Quiet, P99_US, 1.0),
];

/// What one of bruit's figures is held against.
enum Bar {
    /// The best figure of these sides.
    Best(&'static [Side]),
    Fixed(&'static str, f64),
}

/// The case, bruit's row, the figure, the bar, and the highest ratio to the bar that meets the target.
const TARGETS: [(&str, Side, Event, Metric, Bar, f64); 10] = [
    ("Relay, 64 B: CPU, ns", Bruit, Small, CPU_NS, Bar::Best(&[Nats]), 0.5),
    ("Relay, 64 B: CPU, ns", Bruit, Small, CPU_NS, Bar::Best(&[GossipLibrary]), 1.0 / 30.0),
    ("Relay, 1 KiB: CPU, ns", Bruit, Large, CPU_NS, Bar::Best(&[Nats]), 1.0),
    ("Relay, 1 KiB, 9,000 B MTU: CPU, ns", BruitJumbo, Large, CPU_NS, Bar::Best(&[Nats]), 0.5),
    ("Relay, 1 KiB: CPU, ns", Bruit, Large, CPU_NS, Bar::Best(&[GossipLibrary]), 0.1),
    (
        "Two nodes, client to client, 64 B: CPU of both, ns",
        BruitPair,
        Small,
        CPU_NS,
        Bar::Best(&[NatsPair]),
        0.5,
    ),
    ("p50 at 1,000/s, µs", Bruit, Quiet, P50_US, Bar::Best(PEERS), 1.0),
    ("p99 at 1,000/s, µs", Bruit, Quiet, P99_US, Bar::Best(PEERS), 1.0),
    ("p99 at half the peak rate, µs", Bruit, HalfPeak, P99_US, Bar::Fixed("1 ms", 1000.0), 1.0),
    ("Two shards, 64 B: CPU, ns", BruitTwoShards, Small, CPU_NS, Bar::Best(&[Bruit]), 1.15),
];

pub fn markdown(results: &Results, rounds: usize) -> Result<String> {
    let mut text = String::new();
    writeln!(
        text,
        "{}. Each figure is the median of {rounds} runs. CPU is per incoming message.\n",
        machine()?
    )?;
    write_figures(&mut text, results)?;
    writeln!(text)?;
    write_targets(&mut text, results)?;
    Ok(text)
}

fn machine() -> Result<String> {
    let processors = fs::read_to_string("/proc/cpuinfo")?;
    let model =
        processors.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    Ok(format!(
        "{}, Linux {}",
        model.map_or(std::env::consts::ARCH, |(_, name)| name),
        kernel.trim()
    ))
}

fn write_figures(text: &mut String, results: &Results) -> Result<()> {
    writeln!(text, "| Relay | {} |", COLUMNS.map(|(heading, ..)| heading).join(" | "))?;
    writeln!(text, "|---|{}", "--:|".repeat(COLUMNS.len()))?;
    for row in &results.rows {
        let cells = COLUMNS.map(|(_, event, metric, unit)| match row.median(event, metric) {
            Some(value) => rounded(value / unit),
            None if row.events.contains(&event) => "failed".to_owned(),
            None => String::new(),
        });
        writeln!(text, "| {} | {} |", row.label(), cells.join(" | "))?;
    }
    Ok(())
}

fn write_targets(text: &mut String, results: &Results) -> Result<()> {
    writeln!(text, "| Case | bruit | Against | Ratio | Target | |\n|---|--:|---|--:|--:|---|")?;
    for (case, side, event, metric, bar, limit) in TARGETS {
        let bar = match bar {
            Bar::Best(sides) => results
                .best(sides, event, metric)
                .map(|(row, value)| (format!("{}: {}", row.name, rounded(value)), value)),
            Bar::Fixed(name, value) => Some((name.to_owned(), value)),
        };
        let Some(((_, ours), (against, theirs))) = results.best(&[side], event, metric).zip(bar)
        else {
            writeln!(text, "| {case} | | | | | **not measured** |")?;
            continue;
        };
        let verdict = if ours / theirs <= limit { "met" } else { "**missed**" };
        let [ours, ratio, limit] = [ours, ours / theirs, limit].map(rounded);
        writeln!(text, "| {case} | {ours} | {against} | {ratio} | {limit} | {verdict} |")?;
    }
    Ok(())
}

//! The race: measures every entrant in every case, round after round, and writes the table and the chart.

mod chart;
mod entrant;
mod host;
mod report;
mod results;

use std::fs;
use std::num::NonZero;
use std::path::PathBuf;

use anyhow::Result;
use peers::drivers::Library;

use entrant::{Case, Entrant, Servers};
use host::Host;
use results::{Event, Results, Row, Side};

#[derive(clap::Args)]
pub struct Args {
    /// An optimised build of bruit
    #[arg(long, value_name = "FILE", default_value = "target/release/bruit")]
    bruit: PathBuf,
    /// A nats-server to race; repeat it for several versions
    #[arg(long, value_name = "FILE", default_value = "nats-server")]
    nats_server: Vec<PathBuf>,
    /// How often to measure each figure; the median is reported
    #[arg(long, value_name = "N", default_value = "3")]
    rounds: NonZero<usize>,
    /// Where to write peers.md and peers.svg
    #[arg(long, value_name = "DIR", default_value = "target/peers")]
    out: PathBuf,
}

pub fn run(args: &Args) -> Result<()> {
    let host = Host::isolate()?;
    let mut results = Results { rows: field(args)? };
    fs::create_dir_all(&args.out)?;

    // Whole rounds, so that a slow spell of the machine costs everyone one sample instead of someone all of theirs.
    for round in 1..=args.rounds.get() {
        for row in &mut results.rows {
            eprintln!("round {round} of {}: {}", args.rounds, row.label());
            for &event in row.events {
                let outcome = row.entrant.measure(&host, case(event, row));
                if let Err(error) = &outcome {
                    eprintln!("  {event:?}: {error:#}");
                }
                row.record(event, outcome.ok());
            }
        }
    }

    let markdown = report::markdown(&results, args.rounds.get())?;
    print!("{markdown}");
    fs::write(args.out.join("peers.md"), markdown)?;
    chart::draw(&results, &args.out.join("peers.svg"))?;
    results.check_complete()
}

fn field(args: &Args) -> Result<Vec<Row>> {
    use Event::{HalfPeak, Large, Quiet, Small};
    const ALL: &[Event] = &[Small, Large, Quiet];
    let relay = |flags| Entrant::BruitRelay(args.bruit.clone(), flags);
    let nodes = |count| Entrant::BruitNodes(args.bruit.clone(), count);

    let mut rows = vec![
        Row::new(Side::Bruit, "encrypted", relay(&[]), &[Small, Large, Quiet, HalfPeak])?,
        Row::new(Side::BruitJumbo, "encrypted, 9,000 B MTU", relay(&["--mtu=9000"]), &[Large])?,
        Row::new(Side::BruitTwoShards, "encrypted, two shards", relay(&["--shards=2"]), &[Small])?,
        Row::new(Side::BruitClientPort, "client port, plain text", nodes(Servers::One), ALL)?,
        Row::new(
            Side::BruitPair,
            "two nodes, encrypted between them",
            nodes(Servers::Two),
            &[Small],
        )?,
    ];
    for program in &args.nats_server {
        let servers = |count| Entrant::NatsServers(program.clone(), count);
        rows.push(Row::new(Side::Nats, "plain text", servers(Servers::One), ALL)?);
        rows.push(Row::new(
            Side::NatsPair,
            "two servers, plain text",
            servers(Servers::Two),
            &[Small],
        )?);
    }
    rows.extend([
        Row::new(Side::Zenoh, "plain text", Entrant::Library(Library::Zenoh), ALL)?,
        Row::new(Side::GossipLibrary, "QUIC", Entrant::Library(Library::IrohGossip), ALL)?,
        Row::new(
            Side::GossipLibrary,
            "QUIC or Noise, unsigned",
            Entrant::Library(Library::Gossipsub),
            ALL,
        )?,
    ]);
    Ok(rows)
}

fn case(event: Event, row: &Row) -> Case {
    let small = Case { payload_bytes: 64, rate: None, seconds: 1 };
    match event {
        Event::Small => small,
        Event::Large => Case { payload_bytes: 1024, ..small },
        Event::Quiet => Case { rate: Some(1000), seconds: 3, ..small },
        Event::HalfPeak => {
            let peak = row.median(Event::Small, results::RATE);
            Case { rate: peak.map(|peak| peak as u64 / 2), seconds: 2, ..small }
        }
    }
}

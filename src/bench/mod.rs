//! `bruit bench`: load generators that start what they measure and check all that comes back.

#![doc(hidden)]

pub mod check;
mod client;
mod cluster;
mod dht;
mod dlt;
mod jobs;
mod leaves;
pub mod load;
mod members;
pub mod options;
pub mod process;
pub mod progress;
mod relay;
pub mod report;
mod resume;
mod retained;
mod rival;
pub mod schedule;
mod wan;
pub mod wire;

/// The arguments of `bruit bench`.
#[derive(Debug, clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Args {
    #[command(subcommand)]
    bench: Option<Bench>,
    #[command(flatten)]
    relay: relay::Args,
}

#[derive(Debug, clap::Subcommand)]
enum Bench {
    /// One relay between a source and three sinks, beside the kernel's floor (the default)
    Relay(relay::Args),
    #[command(hide = true)]
    RelayFloor(relay::Reflector),
    /// Publishers and subscribers on the NATS port of a relay, or of any NATS server
    Client(client::Args),
    /// Jobs or requests through two relays to a queue group, beside two NATS servers
    Jobs(jobs::Args),
    /// A cluster of real processes, from a publisher on one to a subscriber on each
    Cluster(cluster::Args),
    /// How soon every node knows that one has joined, been killed or left
    Members(members::Args),
    /// A node joins a cluster that holds many retained values, and later misses a few
    Retained(retained::Args),
    /// A subscriber catches up on a backlog, beside JetStream
    Resume(resume::Args),
    /// One relay feeds many leaves that each want a little, beside NATS leaf nodes
    Leaves(leaves::Args),
    /// Two nodes over an emulated line, with delay, loss and competing TCP. Needs root
    Wan(Box<wan::Args>),
    /// A DHT node with a full table, asked from thousands of addresses
    Dht(dht::Args),
    #[command(hide = true)]
    DhtFloor(dht::Floor),
    /// A ledger relay: syncing, serving blocks, and forwarding transactions
    Dlt(dlt::Args),
    #[command(hide = true)]
    Tether(process::Tether),
}

/// Runs the chosen benchmark and prints its report.
pub fn run(args: Args) -> anyhow::Result<()> {
    match args.bench {
        Some(Bench::Client(args)) => client::run(&args),
        Some(Bench::Cluster(args)) => cluster::run(&args),
        Some(Bench::Members(args)) => members::run(&args),
        Some(Bench::Resume(args)) => resume::run(&args),
        Some(Bench::Leaves(args)) => leaves::run(&args),
        Some(Bench::Retained(args)) => retained::run(&args),
        Some(Bench::Dht(args)) => dht::run(&args),
        Some(Bench::DhtFloor(floor)) => floor.run(),
        Some(Bench::Dlt(args)) => dlt::run(&args),
        Some(Bench::Jobs(args)) => jobs::run(&args),
        Some(Bench::Tether(tether)) => tether.exec(),
        Some(Bench::Relay(args)) => relay::run(&args),
        Some(Bench::RelayFloor(floor)) => floor.run(),
        Some(Bench::Wan(args)) => wan::run(&args),
        None => relay::run(&args.relay),
    }
}

//! The command line: one module for each subcommand.

mod admin_port;
mod ban;
mod clients;
mod config;
mod dht;
mod doctor;
mod exit;
mod keygen;
mod logs;
mod magnet;
mod members;
mod memory;
mod payloads;
mod publish;
mod remote;
mod request;
mod resume;
mod run;
mod secrets;
mod signals;
mod sim;
mod status;
mod subscribe;
mod top;
mod units;

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use exit::Usage;

/// A gossip engine for Linux: millions of encrypted messages a second per core.
#[derive(Parser)]
#[command(name = "bruit", version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a relay. With no flags: a cluster of one, on loopback
    Run(config::Sources),
    /// Print a new cluster key
    Keygen(keygen::Args),
    /// Publish a message, or each line of stdin
    Pub(publish::Args),
    /// Print the payload of each message on a subject as a line
    Sub(subscribe::Args),
    /// Publish a request, and print the answers
    Request(request::Args),
    /// List the members of a running node's cluster
    Members(members::Args),
    /// List a running node's clients
    Clients(clients::Args),
    /// Show a running node's state, neighbours and drops
    Status(status::Args),
    /// Watch a running node on a live dashboard
    Top(top::Args),
    /// Check this host, and the path to each --seed, and name each fix
    Doctor(doctor::Args),
    /// End a running node's links to a peer, and refuse new ones
    Ban(ban::Args),
    /// Lift a ban
    Unban(ban::Target),
    /// Print a config file with every setting and its default, or check one
    Config(config::Args),
    /// Ask the BitTorrent DHT, or store something in it
    Dht(dht::Args),
    /// Measure throughput, latency and cost, and check that nothing is lost
    Bench(crate::bench::Args),
    /// Run the real protocol code of many nodes on a simulated network
    Sim(sim::Args),
    /// Print a completion script for a shell
    Completions {
        /// The shell that will read the script
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
}

impl Command {
    fn run(self) -> anyhow::Result<()> {
        if !matches!(self, Self::Run(_) | Self::Top(_)) {
            signals::end_as_usual()?;
        }
        match self {
            Self::Run(sources) => run::run(sources),
            Self::Keygen(args) => keygen::run(&args),
            Self::Pub(args) => publish::run(args),
            Self::Sub(args) => subscribe::run(args),
            Self::Request(args) => request::run(args),
            Self::Members(args) => members::run(&args),
            Self::Clients(args) => clients::run(&args),
            Self::Status(args) => status::run(&args),
            Self::Top(args) => top::run(args),
            Self::Doctor(args) => doctor::run(&args),
            Self::Ban(args) => ban::ban(args),
            Self::Unban(target) => ban::unban(&target),
            Self::Config(args) => config::run(args),
            Self::Dht(args) => dht::run(args),
            Self::Bench(args) => crate::bench::run(args),
            Self::Sim(args) => sim::run(&args),
            Self::Completions { shell } => completions(shell),
        }
    }
}

/// Runs the command that the process's arguments name. The status is 0 when it is done, 1 when it
/// failed, and 2 for a wrong call or config.
pub fn main() -> ExitCode {
    match Cli::try_parse() {
        Ok(cli) => exit::after_command(cli.command.run()),
        Err(refusal) => exit::after_parsing(&refusal),
    }
}

fn completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    // The generator panics when a write fails, so it writes to memory.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "bruit", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}

//! The command line: one module for each subcommand.

mod exit;
mod publish;
mod remote;
mod subscribe;

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

pub use exit::Usage;

/// A gossip engine for Linux: millions of encrypted messages a second per core.
#[derive(Parser)]
#[command(name = "bruit", version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Publish a message, or each line of stdin
    Pub(publish::Args),
    /// Print the payload of each message on a subject as a line
    Sub(subscribe::Args),
    /// Measure throughput, latency and cost, and check that nothing is lost
    Bench(crate::bench::Args),
    /// Print a completion script for a shell
    Completions {
        /// The shell that will read the script
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
}

impl Command {
    fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Pub(args) => publish::run(args),
            Self::Sub(args) => subscribe::run(args),
            Self::Bench(args) => crate::bench::run(args),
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

//! Races bruit against nats-server, zenoh, iroh-gossip and libp2p gossipsub.

mod race;

use anyhow::Result;
use clap::{Parser, Subcommand};
use peers::drivers;

/// The libraries get the allocator that bruit has.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Races bruit against nats-server, zenoh, iroh-gossip and libp2p gossipsub, in a network namespace of its own.
#[derive(Parser)]
#[command(args_conflicts_with_subcommands = true)]
struct Cli {
    #[command(flatten)]
    race: race::Args,
    #[command(subcommand)]
    role: Option<Role>,
}

/// The processes that a race starts. Their arguments are JSON.
#[derive(Subcommand)]
enum Role {
    #[command(hide = true)]
    Relay { relay: String },
    #[command(hide = true)]
    Load { target: String, workload: String },
}

fn main() -> Result<()> {
    let cli = Cli::parse();
    match cli.role {
        None => race::run(&cli.race),
        Some(Role::Relay { relay }) => {
            drivers::serve(serde_json::from_str(&relay)?, || println!("ready"))
        }
        Some(Role::Load { target, workload }) => {
            let figures =
                drivers::load(&serde_json::from_str(&target)?, &serde_json::from_str(&workload)?)?;
            println!("{}", serde_json::to_string(&figures)?);
            Ok(())
        }
    }
}

//! A relay and its clients for each peer. Each forms a star, so that every message passes through the relay, and
//! none looks for other hosts.

mod gossipsub;
mod iroh;
mod nats;
mod zenoh;

use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tokio::runtime::{Builder, Runtime};

use crate::load::{Figures, Workload, measure};
use crate::tally::Tally;

const TOPIC: &str = "race";

/// A peer that comes as a library, so that this program has to be its relay.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Library {
    Zenoh,
    IrohGossip,
    Gossipsub,
}

/// What to tune a library for, where one setting cannot serve both.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Goal {
    Throughput,
    Latency,
}

/// A library's relay on a loopback port.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Relay {
    pub library: Library,
    pub goal: Goal,
    pub port: u16,
}

/// What the load generator connects to.
#[derive(Serialize, Deserialize)]
pub enum Target {
    Relay(Relay),
    /// One or two servers of the NATS client protocol.
    Nats {
        publish_port: u16,
        subscribe_port: u16,
    },
}

/// Relays for ever, and calls `ready` once clients can connect.
pub fn serve(relay: Relay, ready: fn()) -> Result<()> {
    match relay.library {
        Library::Zenoh => zenoh::serve(relay, ready),
        Library::IrohGossip => runtime()?.block_on(iroh::serve(relay, ready)),
        Library::Gossipsub => runtime()?.block_on(gossipsub::serve(relay, ready)),
    }
}

/// Connects a publisher and the subscribers to `target`, and runs `workload` through it.
pub fn load(target: &Target, workload: &Workload) -> Result<Figures> {
    let tally = &Arc::new(Tally::new()?);
    match *target {
        Target::Nats { publish_port, subscribe_port } => runtime()?.block_on(async {
            measure(workload, nats::connect(publish_port, subscribe_port, tally).await?, tally)
                .await
        }),
        Target::Relay(relay) => match relay.library {
            // Zenoh refuses to be called from a single-threaded runtime.
            Library::Zenoh => {
                Runtime::new()?.block_on(measure(workload, zenoh::connect(relay, tally)?, tally))
            }
            Library::IrohGossip => runtime()?.block_on(async {
                measure(workload, iroh::connect(relay, tally).await?, tally).await
            }),
            Library::Gossipsub => runtime()?.block_on(async {
                measure(workload, gossipsub::connect(relay, tally)?, tally).await
            }),
        },
    }
}

/// Each process has one core, where more threads would only add switches.
fn runtime() -> Result<Runtime> {
    Ok(Builder::new_current_thread().enable_all().build()?)
}

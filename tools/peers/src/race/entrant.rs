//! Who runs, and how one measurement of each is made.

use std::env::current_exe;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use peers::drivers::{Goal, Library, Relay, Target};
use peers::load::{Figures, Pace, Workload};
use serde_json::{Value, to_string as to_json};

use super::host::{Host, Server, free_ports, output, pinned};

/// The lock file names the versions of the libraries that this program was built with.
const LOCK_FILE: &str = include_str!("../../Cargo.lock");

/// What is asked of an entrant. Without a rate, it goes as fast as it can.
#[derive(Clone, Copy)]
pub struct Case {
    pub payload_bytes: usize,
    pub rate: Option<u64>,
    pub seconds: u64,
}

#[derive(Clone)]
pub enum Entrant {
    /// A bruit relay between bruit peers, measured by `bruit bench relay` with these flags.
    BruitRelay(PathBuf, &'static [&'static str]),
    /// This many bruit nodes, reached through their client ports.
    BruitNodes(PathBuf, Servers),
    NatsServers(PathBuf, Servers),
    Library(Library),
}

/// With two servers, the publisher is on the first and the subscribers are on the second.
#[derive(Clone, Copy)]
pub enum Servers {
    One = 1,
    Two = 2,
}

impl Entrant {
    /// The product's name and version.
    pub fn name(&self) -> Result<String> {
        match self {
            Self::BruitRelay(program, _)
            | Self::BruitNodes(program, _)
            | Self::NatsServers(program, _) => {
                Ok(output(Command::new(program).arg("--version"))?.replace(": v", " "))
            }
            Self::Library(Library::Zenoh) => locked("zenoh"),
            Self::Library(Library::IrohGossip) => locked("iroh-gossip"),
            Self::Library(Library::Gossipsub) => locked("libp2p-gossipsub"),
        }
    }

    /// Starts fresh processes, measures them once and ends them.
    pub fn measure(&self, host: &Host, case: Case) -> Result<Figures> {
        let (servers, target) = match self {
            Self::BruitRelay(bruit, flags) => return bench_relay(bruit, flags, case),
            Self::BruitNodes(bruit, count) => {
                start_cluster(*count, |ports| bruit_node(host, bruit, ports))?
            }
            Self::NatsServers(nats, count) => {
                start_cluster(*count, |ports| nats_server(host, nats, ports))?
            }
            Self::Library(library) => start_library(host, *library, case)?,
        };
        let workload = Workload {
            payload_bytes: case.payload_bytes,
            pace: case.rate.map_or(Pace::Window(self.window(case.payload_bytes)), Pace::Rate),
            seconds: case.seconds as f64,
            relay_pids: servers.iter().map(Server::pid).collect(),
        };
        let mut load = pinned(host.load_core, current_exe()?);
        Ok(serde_json::from_str(&output(load.args([
            "load",
            &to_json(&target)?,
            &to_json(&workload)?,
        ]))?)?)
    }

    /// The number of messages in flight at which the entrant spends least on each, and loses none.
    fn window(&self, payload_bytes: usize) -> u64 {
        match self {
            Self::Library(Library::IrohGossip | Library::Gossipsub) => 256,
            Self::Library(Library::Zenoh) => (4 << 20) / payload_bytes as u64,
            _ => (512 << 10) / payload_bytes as u64,
        }
    }
}

fn locked(package: &str) -> Result<String> {
    let (_, rest) = LOCK_FILE
        .split_once(&format!("name = \"{package}\"\nversion = \""))
        .context("not locked")?;
    Ok(format!("{package} {}", rest.split_once('"').context("no version")?.0))
}

fn bench_relay(bruit: &Path, flags: &[&str], case: Case) -> Result<Figures> {
    let mut bench = Command::new(bruit);
    bench.args(["bench", "relay", "--json"]).args(flags);
    bench
        .args([format!("--payload={}", case.payload_bytes), format!("--seconds={}", case.seconds)]);
    bench.args(case.rate.map(|rate| format!("--rate={rate}")));
    let report: Value = serde_json::from_str(&output(&mut bench)?)?;
    ensure!(
        report["lost"] == 0 && report["duplicates"] == 0,
        "messages were lost or repeated: {report}"
    );
    Ok(serde_json::from_value(report)?)
}

fn start_library(host: &Host, library: Library, case: Case) -> Result<(Vec<Server>, Target)> {
    let [port] = free_ports()?;
    let relay = Relay {
        library,
        port,
        goal: if case.rate.is_some() { Goal::Latency } else { Goal::Throughput },
    };
    let server = Server::announced(
        pinned(host.relay_core, current_exe()?).args(["relay", &to_json(&relay)?]),
    )?;
    Ok((vec![server], Target::Relay(relay)))
}

/// The ports of one server of a cluster.
struct Ports {
    client: u16,
    cluster: u16,
    /// The cluster port of the server to join.
    seed: Option<u16>,
}

fn start_cluster(
    count: Servers,
    command: impl Fn(&Ports) -> Command,
) -> Result<(Vec<Server>, Target)> {
    let [publish_port, first, second_client, second] = free_ports()?;
    let ports = [
        Ports { client: publish_port, cluster: first, seed: None },
        Ports { client: second_client, cluster: second, seed: Some(first) },
    ];
    let ports = &ports[..count as usize];
    let servers = ports.iter().map(|ports| Server::listening(&mut command(ports), ports.client));
    let target = Target::Nats { publish_port, subscribe_port: ports[ports.len() - 1].client };
    Ok((servers.collect::<Result<_>>()?, target))
}

fn bruit_node(host: &Host, bruit: &Path, ports: &Ports) -> Command {
    let mut node = pinned(host.relay_core, bruit);
    node.args(["run", "--admin=off"]);
    node.args([
        format!("--client=127.0.0.1:{}", ports.client),
        format!("--listen=127.0.0.1:{}", ports.cluster),
    ]);
    node.args(ports.seed.map(|seed| format!("--seed=127.0.0.1:{seed}")));
    node
}

fn nats_server(host: &Host, nats: &Path, ports: &Ports) -> Command {
    let mut server = pinned(host.relay_core, nats);
    server.env("GOGC", "800").args(["--addr=127.0.0.1", "--cluster_name=race"]);
    server.args([
        format!("--port={}", ports.client),
        format!("--cluster=nats://127.0.0.1:{}", ports.cluster),
    ]);
    server.args(ports.seed.map(|seed| format!("--routes=nats://127.0.0.1:{seed}")));
    server
}

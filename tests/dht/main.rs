//! The DHT from outside: published vectors, real processes, and libtorrent.

mod commands;
mod libtorrent;
#[path = "../support/mod.rs"]
pub mod support;
mod vectors;

use serde_json::Value;

const INFO_HASH: &str = "0e1e2db4093badd161dd3704950c33cb6c5eaf8a";

/// What `bruit dht` prints with `--json`, if it succeeds.
fn dht(args: &[&str]) -> Option<Value> {
    let output = support::bruit(&["dht", "--json"]).args(args).output().unwrap();
    output.status.success().then(|| serde_json::from_slice(&output.stdout).unwrap())
}

/// Two shards, where there are two CPUs to run them on.
fn two_shards() -> String {
    format!("--shards={}", bruit::bench::process::allowed_cpus().len().min(2))
}

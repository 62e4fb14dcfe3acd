//! `bruit status`: one look at a running node.

use std::io::Write;

use serde::Deserialize;

use super::admin_port::AdminPort;
use super::exit::printable;
use super::units;
use crate::admin::{KeyUse, Status, control};
use crate::gossip::{LinkStatus, Role};
use crate::{dht, dlt};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    node: AdminPort,
    /// Print the node's whole status as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let text = if args.json {
        serde_json::to_string_pretty(&args.node.status::<serde_json::Value>()?)? + "\n"
    } else {
        describe(&args.node.status()?)
    };
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}

fn describe(status: &Status) -> String {
    let tables = [summary(status), neighbors(status), gateways(status), drops(status)];
    let filled = tables.iter().filter(|rows| rows.len() > 1);
    filled.map(|rows| aligned(rows)).chain(services(status)).collect::<Vec<_>>().join("\n")
}

/// A line for each DHT table, and for the ledger and each of its peers.
fn services(status: &Status) -> Option<String> {
    let details = |name| status.shards.iter().find_map(|shard| shard.services.get(name));
    let mut lines = Vec::new();
    if let Some(Ok(dht)) = details("dht").map(dht::Status::deserialize) {
        lines.extend(
            dht.tables.iter().map(|it| format!("dht {}: {} contacts", it.address, it.contacts)),
        );
        lines.push(format!("dht stores {} info-hashes and {} items", dht.info_hashes, dht.items));
    }
    if let Some(Ok(ledger)) = details("dlt").map(dlt::Status::deserialize) {
        lines.push(format!("ledger {ledger}"));
        lines.extend(ledger.peers.iter().map(|peer| format!("ledger {peer}")));
    }
    lines.iter().map(|line| printable(line) + "\n").reduce(|text, line| text + &line)
}

/// Lays rows of cells out in columns.
pub(super) fn aligned(rows: &[Vec<String>]) -> String {
    let rows: Vec<Vec<String>> =
        rows.iter().map(|row| row.iter().map(|cell| printable(cell)).collect()).collect();
    let widths: Vec<usize> = (0..rows.first().map_or(0, Vec::len))
        .map(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0))
        .collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

fn heading(names: &str) -> Vec<String> {
    names.split(' ').map(str::to_owned).collect()
}

fn listed(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(", ")
}

fn summary(status: &Status) -> Vec<Vec<String>> {
    let keys = |keys: &[KeyUse]| {
        listed(keys.iter().map(|key| format!("{} ({} links)", key.id, key.links)))
    };
    let messages = ["published", "received", "forwarded", "delivered", "missed"].map(|what| {
        format!(
            "{} {what}",
            units::count(status.counter(&format!("gossip_{what}_messages")) as f64)
        )
    });
    let (held, reach) = status.retention();
    let bans = status.bans.iter().map(|each| match each.seconds_left {
        Some(left) => format!("{} for {}", control::name(each.ban), units::span(left)),
        None => control::name(each.ban),
    });
    [
        ("node", format!("{} (bruit {})", status.node, status.version)),
        ("state", format!("{}, up {}", status.state(), units::span(status.uptime_seconds))),
        (
            "cluster",
            format!("{}: {}, beacon {}", status.cluster, cluster_size(status), status.beacon),
        ),
        ("members", members(status)),
        (
            "ports",
            listed(status.addresses.iter().map(|(name, address)| format!("{name} {address}"))),
        ),
        (
            "io",
            format!(
                "{} on CPU {}{}",
                io(status),
                listed(status.shards.iter().map(|shard| shard.cpu.to_string())),
                if status.shards.iter().all(|shard| shard.pinned) { "" } else { ", not pinned" }
            ),
        ),
        (
            "keys",
            if status.keys.is_empty() {
                "none: loopback only".to_owned()
            } else {
                keys(&status.keys)
            },
        ),
        ("gateway keys", keys(&status.gateway_keys)),
        ("messages", messages.join(", ")),
        (
            "memory",
            format!(
                "{}, with {} of retention that reaches back {}",
                units::size(status.resident_bytes),
                units::size(held),
                units::span(reach)
            ),
        ),
        ("retained", retained(status).unwrap_or_default()),
        ("clients", clients(status).unwrap_or_default()),
        ("message keys", keys_held(status).unwrap_or_default()),
        ("bans", listed(bans)),
        ("reload failed", status.reload_error.clone().unwrap_or_default()),
    ]
    .into_iter()
    .filter(|(_, value)| !value.is_empty())
    .map(|(name, value)| vec![name.to_owned(), value])
    .collect()
}

/// How many are in each state that any is in.
pub(super) fn members(status: &Status) -> String {
    let counts = ["alive", "failed", "left"].into_iter().filter_map(|state| {
        let count = status.gauges.get(&format!("members_{state}")).filter(|count| **count > 0.0)?;
        Some(format!("{count} {state}"))
    });
    listed(counts)
}

fn retained(status: &Status) -> Option<String> {
    let gauge = |name| status.gauges.get(&format!("retained_{name}")).copied();
    let [bytes, limit] = [gauge("bytes").filter(|bytes| *bytes > 0.0)?, gauge("limit_bytes")?];
    let [bytes, limit] = [bytes, limit].map(|bytes| units::size(bytes as usize));
    Some(format!("{} values, in {bytes} of {limit}", units::count(gauge("values")?)))
}

fn keys_held(status: &Status) -> Option<String> {
    let seconds = *status.gauges.get("key_window_seconds")?;
    (seconds > 0.0 || status.counter("shard_early_key_evictions") > 0)
        .then(|| format!("remembered for {}", units::span(seconds)))
}

fn clients(status: &Status) -> Option<String> {
    let gauge = |name: &str| status.gauges.get(name);
    let (connections, subscriptions) =
        (gauge("client_connections")?, gauge("client_subscriptions")?);
    Some(format!("connections {connections}, subscriptions {subscriptions}"))
}

pub(super) fn cluster_size(status: &Status) -> String {
    match status.cluster_size {
        ..=1 => "1 node".to_owned(),
        exact @ ..16 => format!("{exact} nodes"),
        estimate => format!("about {estimate} nodes"),
    }
}

/// The backend and its offloads.
pub(super) fn io(status: &Status) -> String {
    [std::slice::from_ref(&status.backend), &status.offloads].concat().join("+")
}

pub(super) fn bearer(link: &LinkStatus) -> String {
    if link.udp_blocked { "tcp (udp blocked)".to_owned() } else { link.bearer.to_string() }
}

fn neighbors(status: &Status) -> Vec<Vec<String>> {
    let mut rows = vec![heading("LANE NEIGHBOR ADDRESS STATE BEARER RTT PHI LAG UP")];
    for lane in &status.lanes {
        for link in lane.links.iter().filter(|link| link.peer.role == Role::Member) {
            rows.push(vec![
                lane.lane.to_string(),
                format!("{:.8}", link.peer.id),
                link.peer.address.to_string(),
                link.state.clone(),
                bearer(link),
                units::delay(link.rtt_us as f64 / 1e6),
                format!("{:.1}", link.phi),
                units::delay(link.lag_seconds),
                units::span(link.up_seconds),
            ]);
        }
    }
    rows
}

fn gateways(status: &Status) -> Vec<Vec<String>> {
    let mut rows = vec![heading("GATEWAY CLUSTER ADDRESS STATE BEARER LANES RTT IN OUT LAG")];
    for gateway in status.neighbors().iter().filter(|each| each.peer.role == Role::Gateway) {
        rows.push(vec![
            format!("{:.8}", gateway.peer.id),
            gateway.peer.cluster.clone(),
            gateway.peer.address.to_string(),
            gateway.weakest().state.clone(),
            bearer(gateway.weakest()),
            format!("{}/{}", gateway.links.len(), status.lanes.len()),
            units::delay(gateway.worst(|link| link.rtt_us as f64 / 1e6)),
            units::byte_rate(gateway.total(|link| link.receive_rate) as f64),
            units::byte_rate(gateway.total(|link| link.send_rate) as f64),
            units::delay(gateway.worst(|link| link.lag_seconds)),
        ]);
    }
    rows
}

fn drops(status: &Status) -> Vec<Vec<String>> {
    let rows = status.drops().map(|each| vec![each.reason, each.count.to_string()]);
    std::iter::once(heading("DROPS COUNT")).chain(rows).collect()
}

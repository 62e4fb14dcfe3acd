//! What `/status` says. Scripts read it, so fields are added but never renamed or removed.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::counters::{Count, Counters};
use crate::gossip::{LaneStatus, LinkStatus, NodeId, Peer, Role};
use crate::io::Description;
use crate::node::{Addresses, BanStatus, Gauge, Queue, Report};

/// One look at a running node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Status {
    /// The release that it runs.
    pub version: String,
    /// Its id.
    pub node: NodeId,
    /// Its process.
    pub pid: u32,
    /// Its cluster's name.
    pub cluster: String,
    /// Whether `/readyz` answers 200.
    pub ready: bool,
    /// Whether it is shutting down.
    pub draining: bool,
    /// How long it has run.
    pub uptime_seconds: f64,
    /// The beacon that most lanes show. Nodes that can reach each other show the same one.
    pub beacon: String,
    /// How many nodes are in reach, on the median lane: exact below 16, an estimate above.
    pub cluster_size: u64,
    /// What it has bound, by the name of the setting.
    pub addresses: BTreeMap<String, SocketAddr>,
    /// Its control socket: a path, or `@` and an abstract name.
    pub control: String,
    /// The I/O backend in use.
    pub backend: String,
    /// The offloads that every shard uses.
    pub offloads: Vec<String>,
    /// Its cluster keys, the one that it dials with first.
    pub keys: Vec<KeyUse>,
    /// Its gateway keys, in the same order.
    pub gateway_keys: Vec<KeyUse>,
    /// Whom it keeps out.
    pub bans: Vec<BanStatus>,
    /// Why the latest reload was refused, if it was.
    pub reload_error: Option<String>,
    /// The process's resident memory.
    pub resident_bytes: usize,
    /// Its lanes, in order.
    pub lanes: Vec<LaneStatus>,
    /// Its shards, in order.
    pub shards: Vec<ShardStatus>,
    /// Every counter, by its metric's name and, after a dot, its label's value.
    pub counters: BTreeMap<String, u64>,
    /// The gauges of its services, summed over the shards.
    pub gauges: BTreeMap<String, f64>,
}

/// A key that a node holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyUse {
    /// The key's public name.
    pub id: String,
    /// How many links rest on it.
    pub links: usize,
}

/// One look at a shard.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ShardStatus {
    /// Its number.
    pub shard: usize,
    /// The CPU that it is running on.
    pub cpu: usize,
    /// Whether it is tied to that CPU.
    pub pinned: bool,
    /// Its backend and offloads.
    pub io: Description,
    /// The CPU time that it has used.
    pub busy_seconds: f64,
    /// How full its queues are.
    pub queues: Vec<Queue>,
    /// What else its services have to tell, by their names.
    pub services: BTreeMap<String, serde_json::Value>,
}

/// A status, with the help texts and labels that metrics need besides.
pub(crate) struct Snapshot {
    pub status: Status,
    pub counts: Vec<Count>,
    pub gauges: Vec<Gauge>,
}

/// A peer, with its link on each lane that has one.
pub(crate) struct Neighbor<'a> {
    pub peer: &'a Peer,
    pub links: BTreeMap<u8, &'a LinkStatus>,
}

/// One reason for which something was dropped.
pub(crate) struct Dropped<'a> {
    /// The layer and the reason, as in `link: replayed`.
    pub reason: String,
    /// Its key in [`Status::counters`].
    pub counter: &'a str,
    pub count: u64,
}

impl Snapshot {
    pub fn new(report: Report, process: &dyn Counters) -> Self {
        let Addresses { listen, client, websocket, dht, dlt } = report.addresses;
        let ports = [
            ("listen", Some(listen)),
            ("client", client),
            ("websocket", websocket),
            ("dht", dht),
            ("dlt", dlt),
        ];
        let mut status = Status {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            node: report.id,
            pid: std::process::id(),
            cluster: report.cluster,
            ready: report.ready,
            draining: report.draining,
            uptime_seconds: report.uptime_seconds,
            addresses: ports
                .iter()
                .filter_map(|&(name, at)| Some((name.to_owned(), at?)))
                .collect(),
            bans: report.bans,
            resident_bytes: resident_bytes().unwrap_or(0),
            ..Status::default()
        };
        let (mut counts, mut gauges) = (Vec::new(), Vec::new());
        process.read_into(&mut counts);
        for each in report.shards {
            status.lanes.extend(each.lanes);
            counts.extend(each.counts);
            gauges.extend(each.gauges);
            status.shards.push(ShardStatus {
                shard: each.shard,
                cpu: each.cpu,
                pinned: each.pinned,
                io: each.io,
                busy_seconds: each.busy_seconds,
                queues: each.queues,
                services: each.services,
            });
        }
        for Count { name, label, value, .. } in &counts {
            let key =
                label.as_ref().map_or_else(|| name.to_string(), |(_, it)| format!("{name}.{it}"));
            *status.counters.entry(key).or_default() += value;
        }
        for gauge in &gauges {
            *status.gauges.entry(gauge.name.clone()).or_default() += gauge.value;
        }
        status.sum_up_lanes();
        status.sum_up_shards();
        status.keys = status.key_uses(report.keys, Role::Member);
        status.gateway_keys = status.key_uses(report.gateway_keys, Role::Gateway);
        Self { status, counts, gauges }
    }
}

pub(crate) fn resident_bytes() -> Option<usize> {
    let text = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = text.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
    Some(line.trim_end_matches("kB").trim().parse::<usize>().ok()? << 10)
}

impl Status {
    /// The value of one of [`Status::counters`], or zero if the node has none of that name.
    pub fn counter(&self, name: &str) -> u64 {
        self.counters.get(name).copied().unwrap_or(0)
    }

    /// Whether the node is ready, and if not, why.
    pub(crate) fn state(&self) -> String {
        let alone = self.lanes.iter().filter(|lane| !lane.ready).count();
        let is_fetching = |lane: &LaneStatus| {
            !lane.ready && lane.links.iter().any(|link| link.peer.role == Role::Member)
        };
        let cut_off = self.lanes.iter().filter(|lane| lane.cut_off).count();
        match (self.draining, self.ready) {
            (true, _) => "draining".to_owned(),
            (_, true) => "ready".to_owned(),
            _ if self.gauges.get("dlt_stalled") == Some(&1.0) => "ledger stalled".to_owned(),
            _ if alone == 1 && self.lanes.first().is_some_and(is_fetching) => {
                "fetching retained values".to_owned()
            }
            _ if cut_off > 0 => format!("no gateway on {cut_off} of {} lanes", self.lanes.len()),
            _ => format!("alone on {alone} of {} lanes", self.lanes.len()),
        }
    }

    /// The bytes that retention holds, and how far back it reaches on the lane that holds most.
    pub(crate) fn retention(&self) -> (usize, f64) {
        let fullest = self.lanes.iter().max_by_key(|lane| lane.retention_bytes);
        let bytes = self.lanes.iter().map(|lane| lane.retention_bytes).sum();
        (bytes, fullest.map_or(0.0, |lane| lane.retention_seconds))
    }

    /// Each peer once: members by id, then gateways.
    pub(crate) fn neighbors(&self) -> Vec<Neighbor<'_>> {
        let mut neighbors = BTreeMap::new();
        for lane in &self.lanes {
            for link in &lane.links {
                let peer = &link.peer;
                let entry = neighbors.entry((peer.role == Role::Gateway, peer.id));
                let neighbor = entry.or_insert_with(|| Neighbor { peer, links: BTreeMap::new() });
                neighbor.links.insert(lane.lane, link);
            }
        }
        neighbors.into_values().collect()
    }

    /// Each reason for which anything has been dropped.
    pub(crate) fn drops(&self) -> impl Iterator<Item = Dropped<'_>> {
        self.counters.iter().filter(|(_, count)| **count > 0).filter_map(|(counter, &count)| {
            let (layer, reason) = counter.split_once("_drops.")?;
            Some(Dropped { reason: format!("{layer}: {reason}"), counter, count })
        })
    }

    fn sum_up_lanes(&mut self) {
        self.lanes.sort_by_key(|lane| lane.lane);
        let votes = |beacon| self.lanes.iter().filter(|lane| &lane.beacon == beacon).count();
        let beacons = self.lanes.iter().map(|lane| &lane.beacon);
        self.beacon = beacons.max_by_key(|&beacon| votes(beacon)).cloned().unwrap_or_default();
        let mut sizes: Vec<u64> = self.lanes.iter().map(|lane| lane.cluster_size).collect();
        sizes.sort_unstable();
        self.cluster_size = sizes.get(sizes.len() / 2).copied().unwrap_or(0);
    }

    fn sum_up_shards(&mut self) {
        let mut backends: Vec<_> =
            self.shards.iter().map(|each| each.io.backend.to_string()).collect();
        backends.sort_unstable();
        backends.dedup();
        self.backend = backends.join(",");
        let all = |has: fn(&Description) -> bool| self.shards.iter().all(|each| has(&each.io));
        let offloads = [
            ("gso", all(|io| io.gso)),
            ("gro", all(|io| io.gro)),
            ("zero-copy", all(|io| io.xdp.as_ref().is_some_and(|xdp| xdp.zero_copy))),
        ];
        self.offloads =
            offloads.iter().filter(|(_, on)| *on).map(|&(name, _)| name.into()).collect();
    }

    fn key_uses(&self, ids: Vec<String>, role: Role) -> Vec<KeyUse> {
        let links = self.lanes.iter().flat_map(|lane| &lane.links);
        let count =
            |id: &str| links.clone().filter(|it| it.peer.role == role && it.key == id).count();
        ids.into_iter().map(|id| KeyUse { links: count(&id), id }).collect()
    }
}

impl Neighbor<'_> {
    /// The link that most needs attention.
    pub fn weakest(&self) -> &LinkStatus {
        let links = self.links.values();
        let weakest = links.max_by_key(|link| (link.state != "alive", link.udp_blocked));
        weakest.expect("a neighbour is made from a link")
    }

    pub fn worst(&self, of: fn(&LinkStatus) -> f64) -> f64 {
        self.links.values().map(|link| of(link)).fold(0.0, f64::max)
    }

    pub fn total(&self, of: fn(&LinkStatus) -> u64) -> u64 {
        self.links.values().map(|link| of(link)).sum()
    }
}

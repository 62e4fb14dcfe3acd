//! A snapshot as Prometheus metrics. Every counter that a protocol declares appears by itself.

use std::collections::BTreeMap;
use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use super::status::{Snapshot, Status};
use crate::counters::Count;
use crate::gossip::{LaneStatus, LinkStatus, Role};

type Labels = Vec<(String, String)>;

/// Metrics by name. Samples with the same name and labels add up.
#[derive(Debug, Default)]
struct Families(BTreeMap<String, Family>);

#[derive(Debug)]
struct Family {
    help: String,
    kind: MetricType,
    samples: BTreeMap<Labels, f64>,
}

pub(super) fn render(snapshot: &Snapshot) -> Result<String, fmt::Error> {
    let mut families = Families::default();
    families.add_node(&snapshot.status);
    families.add_shards(&snapshot.status);
    families.add_gateways(&snapshot.status);
    snapshot.status.lanes.iter().for_each(|lane| families.add_lane(lane));
    for Count { name, help, label, value } in &snapshot.counts {
        let labels = owned(label.as_ref().map(|(name, value)| (&**name, &**value)).as_slice());
        families.add(MetricType::Counter, name, help, labels, *value as f64);
    }
    for gauge in &snapshot.gauges {
        families.gauge(&gauge.name, &gauge.help, &[], gauge.value);
    }

    let mut registry = Registry::with_prefix("bruit");
    registry.register_collector(Box::new(families));
    let mut text = String::new();
    prometheus_text::encode(&mut text, &registry)?;
    Ok(text)
}

fn owned(labels: &[(&str, &str)]) -> Labels {
    labels.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())).collect()
}

impl Families {
    fn add(&mut self, kind: MetricType, name: &str, help: &str, labels: Labels, value: f64) {
        let new = || Family { help: help.to_owned(), kind, samples: BTreeMap::new() };
        let family = self.0.entry(name.to_owned()).or_insert_with(new);
        *family.samples.entry(labels).or_default() += value;
    }

    fn gauge(&mut self, name: &str, help: &str, labels: &[(&str, &str)], value: f64) {
        self.add(MetricType::Gauge, name, help, owned(labels), value);
    }

    fn add_node(&mut self, status: &Status) {
        let labels = [
            ("version", &*status.version),
            ("node", &status.node.to_string()),
            ("cluster_name", &status.cluster),
            ("backend", &status.backend),
        ];
        self.gauge("node_info", "Who this node is. Always 1.", &labels, 1.0);
        if let Ok(beacon) = u32::from_str_radix(&status.beacon, 16) {
            let help = "The start of the lowest node id in reach. An island shows another.";
            self.gauge("beacon", help, &[], beacon.into());
        }
        for (name, help, value) in [
            ("ready", "Whether /readyz answers 200.", status.ready.into()),
            ("uptime_seconds", "Time since the node started.", status.uptime_seconds),
            ("cluster_nodes", "Nodes in reach: an estimate above 16.", status.cluster_size as f64),
            ("resident_bytes", "Resident memory of the process.", status.resident_bytes as f64),
            ("bans", "Bans in force.", status.bans.len() as f64),
            (
                "last_reload_successful",
                "Whether the latest reload, if any, was applied.",
                status.reload_error.is_none().into(),
            ),
        ] {
            self.gauge(name, help, &[], value);
        }
        let help = "Links that rest on each key that the node holds.";
        for key in status.keys.iter().chain(&status.gateway_keys) {
            self.gauge("key_links", help, &[("key", &key.id)], key.links as f64);
        }
    }

    fn add_shards(&mut self, status: &Status) {
        for shard in &status.shards {
            let number = shard.shard.to_string();
            let label = ("shard", number.as_str());
            let help = "CPU time that the shard's thread has used. Its rate is the shard's load.";
            let busy = shard.busy_seconds;
            self.add(MetricType::Counter, "shard_busy_seconds", help, owned(&[label]), busy);
            for (offload, is_on) in [("gso", shard.io.gso), ("gro", shard.io.gro)] {
                let help = "Shards that use each offload.";
                self.gauge("offload_shards", help, &[("offload", offload)], is_on.into());
            }
            for queue in &shard.queues {
                let labels = [label, ("queue", &queue.name)];
                self.gauge("queue_depth", "What a queue holds.", &labels, queue.depth as f64);
                let help = "What a queue can hold, in the unit of its depth.";
                self.gauge("queue_capacity", help, &labels, queue.capacity as f64);
            }
        }
    }

    /// Members come and go, so they are summed up by lane: a label for each would never stop
    /// making new series. `/status` names them.
    fn add_lane(&mut self, lane: &LaneStatus) {
        let members = || lane.links.iter().filter(|link| link.peer.role == Role::Member);
        let count = |is: fn(&&LinkStatus) -> bool| members().filter(is).count() as f64;
        let worst = |of: fn(&LinkStatus) -> f64| members().map(of).fold(0.0, f64::max);
        let total = |of: fn(&LinkStatus) -> usize| lane.links.iter().map(of).sum::<usize>() as f64;
        let number = lane.lane.to_string();
        for (name, help, value) in [
            ("neighbors", "Members in the active view.", count(|_| true)),
            ("suspects", "Neighbours that have gone quiet.", count(|link| link.state != "alive")),
            (
                "udp_blocked_links",
                "Neighbours that fell back to TCP.",
                count(|link| link.udp_blocked),
            ),
            (
                "cut_off",
                "Whether the backbone, or all gateways that are dialled, are lost.",
                lane.cut_off.into(),
            ),
            ("passive_peers", "Spare peers.", lane.passive_peers as f64),
            ("open_links", "Links of every kind, handshakes included.", lane.open_links as f64),
            ("streams", "Publishers' streams tracked.", lane.streams as f64),
            (
                "unacknowledged_messages",
                "Messages published here that no other node is known to have.",
                lane.unacknowledged_messages as f64,
            ),
            ("retention_bytes", "Memory that retention holds.", lane.retention_bytes as f64),
            ("retention_seconds", "How far back retention reaches.", lane.retention_seconds),
            (
                "delivery_queue",
                "Runs and gaps that wait for subscribers.",
                lane.delivery_queue as f64,
            ),
            (
                "send_queue",
                "Streams and repairs that wait for links.",
                total(|link| link.send_queue),
            ),
            ("in_flight_bytes", "Bytes not yet acknowledged.", total(|link| link.in_flight_bytes)),
            ("max_rtt_seconds", "The longest round trip to a neighbour.", worst(rtt_seconds)),
            ("max_phi", "The highest suspicion of a neighbour.", worst(|link| link.phi)),
            (
                "max_lag_seconds",
                "The longest wait to send to a neighbour.",
                worst(|link| link.lag_seconds),
            ),
            (
                "throttled",
                "Whether slow nodes hold publishers back.",
                lane.publish_limit.is_some().into(),
            ),
        ] {
            self.gauge(&format!("lane_{name}"), help, &[("lane", &number)], value);
        }
    }

    fn add_gateways(&mut self, status: &Status) {
        for gateway in status.neighbors().iter().filter(|each| each.peer.role == Role::Gateway) {
            let id = gateway.peer.id.to_string();
            let labels = [("peer", &*id), ("peer_cluster", &gateway.peer.cluster)];
            for (name, help, value) in [
                ("lanes", "Lanes on which the gateway is up.", gateway.links.len() as f64),
                ("rtt_seconds", "The longest round trip.", gateway.worst(rtt_seconds)),
                (
                    "lag_seconds",
                    "The longest wait to send.",
                    gateway.worst(|link| link.lag_seconds),
                ),
            ] {
                self.gauge(&format!("gateway_{name}"), help, &labels, value);
            }
            // These fall when one lane's link is replaced, which a counter may not do.
            for (name, help, value) in [
                ("send", "The rate of sending.", gateway.total(|link| link.send_rate)),
                ("receive", "The rate of receiving.", gateway.total(|link| link.receive_rate)),
            ] {
                self.gauge(
                    &format!("gateway_{name}_bytes_per_second"),
                    help,
                    &labels,
                    value as f64,
                );
            }
        }
    }
}

fn rtt_seconds(link: &LinkStatus) -> f64 {
    link.rtt_us as f64 / 1e6
}

impl Collector for Families {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for (name, family) in &self.0 {
            let mut metric = encoder.encode_descriptor(name, &family.help, None, family.kind)?;
            for (labels, value) in &family.samples {
                let mut sample = metric.encode_family(labels)?;
                // Whole numbers are written without a fraction, for scripts that compare text.
                let whole = Some(*value as u64).filter(|&whole| whole as f64 == *value);
                match (family.kind, whole) {
                    (MetricType::Counter, Some(whole)) => {
                        sample.encode_counter::<NoLabelSet, _, u64>(&whole, None)
                    }
                    (MetricType::Counter, None) => {
                        sample.encode_counter::<NoLabelSet, _, u64>(value, None)
                    }
                    (_, Some(whole)) => sample.encode_gauge(&whole),
                    (_, None) => sample.encode_gauge(value),
                }?;
            }
        }
        Ok(())
    }
}

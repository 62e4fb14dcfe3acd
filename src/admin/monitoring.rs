//! `/varz`, `/connz` and `/subsz`, with the fields of nats-server's that apply, for its tools.

use std::cmp::Reverse;
use std::time::{Duration, SystemTime};

use serde::Deserialize;
use serde_json::{Value, json};

use super::Status;
use crate::client::ClientStatus;
use crate::gossip::subject;
use crate::node::{self, Node};

const DEFAULT_LIMIT: usize = 1024;
/// The most subscriptions in one answer.
const MAX_LISTED: usize = 100_000;

/// What `/connz` says, as far as the commands read it.
#[derive(Default, Deserialize)]
pub(crate) struct Connz {
    pub total: usize,
    pub connections: Vec<ClientStatus>,
}

/// The parameters of a request.
#[derive(Clone, Copy)]
pub(super) struct Query<'a>(pub &'a str);

impl<'a> Query<'a> {
    fn get(self, name: &str) -> Option<std::borrow::Cow<'a, str>> {
        let mut pairs = self.0.split('&').filter_map(|pair| pair.split_once('='));
        let (_, value) = pairs.find(|(own, value)| *own == name && !value.is_empty())?;
        Some(percent_encoding::percent_decode_str(value).decode_utf8_lossy())
    }

    fn number(self, name: &'static str) -> Result<Option<usize>, Failure> {
        self.get(name).map(|text| text.parse().map_err(|_| Failure::Parameter(name))).transpose()
    }

    fn page(self) -> Result<(usize, usize), Failure> {
        let limit = self.number("limit")?.filter(|limit| *limit > 0);
        Ok((self.number("offset")?.unwrap_or(0), limit.unwrap_or(DEFAULT_LIMIT)))
    }

    fn wants_subscriptions(self) -> bool {
        self.get("subs").is_some_and(|it| it != "0" && it != "false")
    }
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error("the parameter {0} has a value that is not known here")]
    Parameter(&'static str),
    #[error(transparent)]
    Node(#[from] node::Error),
}

fn time_before(seconds: f64) -> String {
    humantime::format_rfc3339_micros(SystemTime::now() - Duration::from_secs_f64(seconds))
        .to_string()
}

fn span(seconds: f64) -> String {
    humantime::format_duration(Duration::from_secs(seconds as u64)).to_string().replace(' ', "")
}

/// The shards' share of a CPU since it was last asked for.
#[derive(Default)]
pub(super) struct CpuUse {
    uptime: f64,
    busy: f64,
}

impl CpuUse {
    fn percent(&mut self, status: &Status) -> f64 {
        let busy = status.shards.iter().map(|shard| shard.busy_seconds).sum();
        let last = std::mem::replace(self, Self { uptime: status.uptime_seconds, busy });
        (1000.0 * (self.busy - last.busy) / (self.uptime - last.uptime)).round() / 10.0
    }
}

pub(super) fn varz(node: &Node, status: &Status, cpu: &mut CpuUse) -> Value {
    let gauge = |name: &str| status.gauges.get(name).map_or(0, |value| *value as u64);
    let (port, http) = (status.addresses.get("client"), status.addresses.get("admin"));
    let (config, shards) = (node.config(), status.shards.len());
    json!({
        "server_id": status.node,
        "server_name": status.node,
        "version": status.version,
        "proto": 1,
        "host": port.map(|at| at.ip()),
        "port": port.map(|at| at.port()),
        "http_host": http.map(|at| at.ip()),
        "http_port": http.map(|at| at.port()),
        "cluster": { "name": status.cluster },
        "max_connections": config.client.client_max_connections * shards,
        "max_subscriptions": config.client.client_max_subscriptions,
        "max_payload": config.gossip.payload_limit(),
        "max_pending": config.client.client_max_pending.0,
        "ping_interval": config.client.client_ping_interval.as_nanos() as u64,
        "auth_timeout": config.client.client_auth_timeout.as_secs_f64(),
        "start": time_before(status.uptime_seconds),
        "now": time_before(0.0),
        "uptime": span(status.uptime_seconds),
        "mem": status.resident_bytes,
        "cores": shards,
        "cpu": cpu.percent(status),
        "connections": gauge("client_connections"),
        "total_connections": status.counter("client_accepted"),
        "routes": status.neighbors().len(),
        "in_msgs": status.counter("client_published_messages"),
        "in_bytes": status.counter("client_published_bytes"),
        "out_msgs": status.counter("client_delivered_messages"),
        "out_bytes": status.counter("client_delivered_bytes"),
        "slow_consumers": status.counter("client_closes.slow_consumer"),
        "subscriptions": gauge("client_subscriptions"),
    })
}

pub(super) fn connz(node: &Node, query: Query<'_>) -> Result<Value, Failure> {
    let ((offset, limit), cid) = (query.page()?, query.number("cid")?);
    let rank: fn(&ClientStatus) -> u64 = match query.get("sort").as_deref().unwrap_or("cid") {
        "cid" => |it| u64::MAX - it.cid,
        "start" | "uptime" => |it| (it.uptime_seconds * 1e6) as u64,
        "idle" => |it| (it.idle_seconds * 1e6) as u64,
        "last" => |it| u64::MAX - (it.idle_seconds * 1e6) as u64,
        "subs" => |it| it.subscriptions as u64,
        "pending" => |it| it.pending_bytes as u64,
        "msgs_to" => |it| it.total.out_msgs,
        "msgs_from" => |it| it.total.in_msgs,
        "bytes_to" => |it| it.total.out_bytes,
        "bytes_from" => |it| it.total.in_bytes,
        "load" => |it| it.pending_bytes as u64 + it.per_second.in_bytes + it.per_second.out_bytes,
        _ => return Err(Failure::Parameter("sort")),
    };
    let mut all = node.list_clients(query.wants_subscriptions())?;
    let user = query.get("user");
    all.retain(|it| cid.is_none_or(|cid| it.cid == cid as u64));
    all.retain(|it| user.as_ref().is_none_or(|user| it.authorized_user == *user));
    all.sort_by_key(|it| Reverse(rank(it)));
    let describe = |client: &ClientStatus| {
        let mut fields = json!(client);
        fields["kind"] = "Client".into();
        fields["start"] = time_before(client.uptime_seconds).into();
        fields["uptime"] = span(client.uptime_seconds).into();
        fields["last_activity"] = time_before(client.idle_seconds).into();
        fields["idle"] = span(client.idle_seconds).into();
        fields
    };
    let page = Vec::from_iter(all.iter().skip(offset).take(limit).map(describe));
    Ok(json!({
        "server_id": node.id(), "now": time_before(0.0), "offset": offset, "limit": limit,
        "total": all.len(), "num_connections": page.len(), "connections": page,
    }))
}

pub(super) fn subsz(node: &Node, status: &Status, query: Query<'_>) -> Result<Value, Failure> {
    let ((offset, limit), test) = (query.page()?, query.get("test"));
    let (limit, mut total, mut page) = (limit.min(MAX_LISTED), 0, Vec::new());
    if query.wants_subscriptions() {
        node.each_subscription(|each| {
            let pattern = each.subject.as_bytes();
            if test.as_ref().is_none_or(|test| subject::matches(pattern, test.as_bytes())) {
                page.extend((total >= offset && page.len() < limit).then_some(each));
                total += 1;
            }
        })?;
    }
    let count = status.gauges.get("client_subscriptions").map_or(0, |value| *value as u64);
    Ok(json!({
        "server_id": node.id(), "now": time_before(0.0), "offset": offset, "limit": limit,
        "num_subscriptions": count, "total": total, "subscriptions_list": page,
    }))
}

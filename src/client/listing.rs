//! Who is connected, as an operator sees it. Names follow nats-server's monitoring.

use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Messages and their bytes, as the node takes them in and sends them out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Volume {
    /// Messages that the client published.
    pub in_msgs: u64,
    /// Their payloads and headers.
    pub in_bytes: u64,
    /// Messages that were queued for it.
    pub out_msgs: u64,
    /// Their payloads and headers.
    pub out_bytes: u64,
}

/// A connection's totals, and its rates over the last second or so.
#[derive(Default)]
pub(super) struct Meter {
    pub total: Volume,
    sampled: Volume,
    pub per_second: Volume,
}

impl Meter {
    pub fn sample(&mut self, elapsed: Duration) {
        let (new, old) = (self.total, std::mem::replace(&mut self.sampled, self.total));
        let rate = |new: u64, old: u64| ((new - old) as f64 / elapsed.as_secs_f64()).round() as u64;
        self.per_second = Volume {
            in_msgs: rate(new.in_msgs, old.in_msgs),
            in_bytes: rate(new.in_bytes, old.in_bytes),
            out_msgs: rate(new.out_msgs, old.out_msgs),
            out_bytes: rate(new.out_bytes, old.out_bytes),
        };
    }
}

/// One connection. The name, language and version are the client's own words.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClientStatus {
    /// Its number, which the node never uses again.
    pub cid: u64,
    /// `nats` or `websocket`.
    #[serde(rename = "type")]
    pub protocol: String,
    /// Where it connects from.
    pub ip: IpAddr,
    /// And from which port.
    pub port: u16,
    /// Whether it uses TLS.
    pub tls: bool,
    /// What it calls itself.
    pub name: String,
    /// Its library's language.
    pub lang: String,
    /// Its library's version.
    pub version: String,
    /// The user that it logged in as, or nothing.
    pub authorized_user: String,
    /// How long it has been connected.
    pub uptime_seconds: f64,
    /// How long it has been silent.
    pub idle_seconds: f64,
    /// How many subscriptions it has.
    pub subscriptions: usize,
    /// The patterns of its first subscriptions, if they were asked for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub subscriptions_list: Vec<String>,
    /// What waits to be sent to it.
    pub pending_bytes: usize,
    /// Since it connected.
    #[serde(flatten)]
    pub total: Volume,
    /// Over the last second.
    pub per_second: Volume,
}

/// One subscription of a client.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct SubscriptionStatus {
    /// Its pattern.
    pub subject: String,
    /// Its queue group, if it is in one.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub qgroup: String,
    /// The client's name for it.
    pub sid: String,
    /// The messages that it has had.
    pub msgs: u64,
    /// Its connection.
    pub cid: u64,
}

//! The settings of links, membership and broadcast.

use std::time::Duration;

use super::subject;
use crate::settings::{Invalid, Settings, Size, choice, settings};

/// The largest payload in `flood` mode.
pub const MAX_FLOOD_PAYLOAD: usize = 60 << 10;
/// The largest payload that the node itself may publish on a reserved subject.
pub const MAX_RESERVED_PAYLOAD: usize = 4 << 20;
/// The filter must fit a handshake, and a refusal that quotes it.
const MAX_FILTER_BYTES: usize = 600;
const MAX_CLUSTER_NAME: usize = 64;

const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

const fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

choice! {
    /// How a node's own messages spread.
    pub enum Mode {
        /// Along a tree: once and in order, or with an explicit gap.
        Tree = "tree",
        /// Over every link: at most once, in any order, best effort.
        Flood = "flood",
    }
}

choice! {
    /// What carries the links that a node dials.
    pub enum BearerPolicy {
        /// UDP, and TCP for as long as UDP does not get through.
        Auto = "auto",
        /// UDP only.
        Udp = "udp",
        /// TCP only.
        Tcp = "tcp",
    }
}

choice! {
    /// What seals the packets of a link.
    pub enum Cipher {
        /// AEGIS-128X2, from RFC 10032.
        Aegis = "aegis",
        /// AES-128-GCM.
        Gcm = "aes-gcm",
    }
}

settings! {
    /// Gossip: links, membership and broadcast.
    pub struct Config {
        /// The cluster's name. Members refuse a node with another.
        cluster: String = "default".to_owned(),
        /// Independent overlays, which let a node use that many cores. All nodes must agree.
        lanes: u8 = 8 => 1..=64,
        /// How this node's own messages spread. A node relays both kinds.
        broadcast: Mode = Mode::Tree,
        /// The largest message, payload and headers, that may be published here in tree mode.
        max_payload: Size = Size::mib(1) => Size::kib(1)..=Size::mib(64),
        /// Memory for recent messages, shared out among the busy lanes. Repair draws on it.
        retention_bytes: Size = Size::mib(256) => Size::mib(1)..=Size::mib(1 << 20),
        /// How long messages are kept for repair. All nodes should agree.
        retention_time: Duration = secs(30) => secs(1)..=secs(86_400),
        /// A subject pattern that this node takes from gateways. With none, it takes everything.
        /// Give all members the same.
        import: Vec<String> = Vec::new(),
        /// The most bytes a second that are sent to one gateway peer, over all lanes.
        gateway_bandwidth: Option<Size> = None,
        /// Neighbours on each lane.
        active_view: usize = 5 => 1..=64,
        /// Spare peers remembered on each lane, from which lost neighbours are replaced.
        passive_view: usize = 30 => 1..=1024,
        /// Steps of the random walks that place a joiner and carry a shuffle.
        walk_ttl: u8 = 6 => 1..=16,
        /// How long a joiner waits for its walks before it asks a seed again. A starting node also
        /// holds publishers back this long while it has no neighbour.
        join_wait: Duration = secs(5) => millis(100)..=secs(600),
        /// How often a node trades spare peers with a distant node.
        shuffle_interval: Duration = secs(10) => millis(100)..=secs(3600),
        /// Peers traded in one shuffle.
        shuffle_size: usize = 6 => 1..=16,
        /// How long the beacon of the lowest node id outlives that node. It must exceed the time
        /// that heartbeats take to cross the cluster.
        beacon_timeout: Duration = secs(12) => secs(1)..=secs(600),
        /// The longest wait between attempts to reach a lost peer, in search of a split-off part
        /// of the cluster.
        merge_interval: Duration = secs(20) => secs(1)..=secs(3600),
        /// The most hops that a flooded message makes.
        ttl: u8 = 64 => 1..=255,
        /// Floods go to this many neighbours, chosen at random. With off, they go to all.
        fanout: Option<usize> = None,
        /// The shortest time between announcements of new stream heads on a link.
        announce_interval: Duration = millis(100) => millis(1)..=secs(60),
        /// The share of data traffic that announcements may add. With many publishers it spaces them out.
        announce_share: f64 = 0.03 => 0.001..=1.0,
        /// How long a node waits for an announced message, plus four round trips, before it takes the
        /// stream from the announcer instead.
        graft_timeout: Duration = millis(200) => millis(1)..=secs(60),
        /// How far a link may lag before the publisher is asked to slow down.
        slowdown_lag: Duration = millis(50) => millis(5)..=secs(60),
        /// Slow nodes never hold a publisher below this share of its rate: they are left behind
        /// instead. An overloaded cluster may. 1 ignores both.
        slowdown_floor: f64 = 0.25 => 0.01..=1.0,
        /// The most streams that a lane tracks: one for each node that publishes on it.
        max_streams: usize = 262_144 => 2..=1 << 24,
        /// How long a silent stream is remembered, so that an outage shorter than this gives gaps of
        /// exact size. At least three retention times are used.
        stream_memory: Duration = secs(900) => secs(3)..=secs(604_800),
        /// What carries the links that this node dials.
        bearer: BearerPolicy = BearerPolicy::Auto,
        /// What seals packets. The default is whichever is faster on this processor. A link uses
        /// AEGIS-128X2 unless either end asks for AES-128-GCM.
        cipher: Cipher = Cipher::fastest(),
        /// Whether links that lose packets, and have room, send parity from which the peer rebuilds
        /// them. A link does so if both ends allow it.
        fec: bool = true,
        /// The largest UDP payload that links probe for. Raise it to 8972 for jumbo frames.
        max_datagram: Size = Size(1472) => Size(1200)..=Size::kib(16),
        /// The most bytes that a peer may have in flight to this node on one link.
        link_window: Size = Size::mib(128) => Size::kib(16)..=Size::mib(256),
        /// The most links on one lane, gateways and handshakes included.
        max_links: usize = 4096 => 4..=60_000,
        /// Handshakes a second, on each lane, above which a dialler must first prove its address.
        handshake_rate: u32 = 200 => 0..=1_000_000,
    }
}

pub(crate) fn check_cluster_name(name: &str) -> Result<(), String> {
    let is_name = name.bytes().all(|byte| byte.is_ascii_graphic())
        && (1..=MAX_CLUSTER_NAME).contains(&name.len());
    is_name
        .then_some(())
        .ok_or(format!("expected 1 to {MAX_CLUSTER_NAME} visible ASCII characters"))
}

impl Config {
    /// The largest message, payload and headers, that an application may publish.
    pub fn payload_limit(&self) -> usize {
        match self.broadcast {
            Mode::Tree => self.max_payload.0,
            Mode::Flood => MAX_FLOOD_PAYLOAD.min(self.max_payload.0),
        }
    }

    /// How long a silent stream is remembered.
    pub(crate) fn forget_after(&self) -> Duration {
        self.stream_memory.max(3 * self.retention_time)
    }

    /// Checks each setting, and those that depend on each other.
    pub fn validate(&self) -> Result<(), Invalid> {
        self.check_ranges()?;
        let invalid = |name: &str, reason: String| Err(Invalid { name: name.to_owned(), reason });
        if let Err(reason) = check_cluster_name(&self.cluster) {
            return invalid("cluster", reason);
        }
        if let Some(bad) = self.import.iter().find(|each| !subject::is_pattern(each.as_bytes())) {
            return invalid("import", format!("{bad:?} is not a subject pattern such as orders.>"));
        }
        if self.import.iter().map(|pattern| pattern.len() + 1).sum::<usize>() > MAX_FILTER_BYTES {
            let reason = format!("the patterns exceed {MAX_FILTER_BYTES} bytes: use wildcards");
            return invalid("import", reason);
        }
        if self.retention_bytes.0 / usize::from(self.lanes) < 4 * self.max_payload.0 {
            let reason = "must hold four messages of max_payload for each lane".to_owned();
            return invalid("retention_bytes", reason);
        }
        if self.fanout == Some(0) {
            return invalid("fanout", "expected at least 1, or off".to_owned());
        }
        if self.gateway_bandwidth.is_some_and(|cap| cap < Size::kib(16)) {
            return invalid("gateway_bandwidth", "expected at least 16KiB, or off".to_owned());
        }
        Ok(())
    }
}

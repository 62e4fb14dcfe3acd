//! The DHT's settings.

use std::net::SocketAddr;
use std::time::Duration;

use crate::settings::{HostPort, Invalid, Settings, Size, Value, settings};

const MINUTE: Duration = Duration::from_secs(60);
const DAY: Duration = Duration::from_hours(24);

settings! {
    /// The BitTorrent Mainline DHT node.
    pub struct Config {
        /// Where the DHT node listens, over UDP. `[::]:6881` serves both IPv4 and IPv6.
        dht: Option<SocketAddr> = None,
        /// A second address, for IPv6, beside an IPv4 one in `dht`. On a host with several IPv6
        /// addresses, this keeps replies coming from one.
        dht_ipv6: Option<SocketAddr> = None,
        /// A DHT node to join through, as HOST:PORT. There is no built-in router.
        dht_bootstrap: Vec<HostPort> = Vec::new(),
        /// Finds seeds through the DHT, and announces this relay there, under a name derived from
        /// the cluster key. The DHT nodes that store it learn the relay's address.
        dht_seeds: bool = false,
        /// The most queries a second that are answered for one IPv4 address or IPv6 /64.
        dht_rate_limit: Option<u32> = Some(50),
        /// The most bytes a second that are sent in reply, to all addresses together.
        dht_reply_limit: Option<Size> = Some(Size::mib(4)),
        /// The memory for announced peers. When it is used up, new ones are refused.
        dht_peer_bytes: Size = Size::mib(64) => Size::kib(4)..=Size::mib(65_536),
        /// The memory for stored items. When it is used up, new ones are refused.
        dht_item_bytes: Size = Size::mib(16) => Size::kib(4)..=Size::mib(65_536),
        /// How long an announced peer is kept.
        dht_peer_lifetime: Duration = 45 * MINUTE => Duration::from_secs(1)..=DAY,
        /// How long a stored item is kept.
        dht_item_lifetime: Duration = 120 * MINUTE => Duration::from_secs(1)..=30 * DAY,
        /// How many contacts a bucket holds. Replies list eight in any case.
        dht_bucket_size: usize = 8 => 8..=20,
        /// A fixed time-out for queries. When off, time-outs follow the measured round trips.
        dht_timeout: Option<Duration> = None,
        /// Asks but never answers, for a host that cannot be reached (BEP 43).
        dht_read_only: bool = false,
        /// Neither keeps nor stores on nodes whose ids do not match their addresses (BEP 42).
        /// Many clients in use have such ids.
        dht_enforce_ids: bool = false,
        /// Offers a second, 256-bit id, and proves it to nodes that ask.
        dht_dual_id: bool = true,
    }
}

impl Config {
    /// Checks each setting, and that they fit together.
    pub fn check(&self) -> Result<(), Invalid> {
        self.check_ranges()?;
        for node in &self.dht_bootstrap {
            let invalid = |reason| Invalid { name: "dht_bootstrap".into(), reason };
            HostPort::parse(&node.to_string()).map_err(invalid)?;
        }
        let timeouts = Duration::from_millis(10)..=Duration::from_secs(3);
        let needs_dht = "needs --dht, the address that the DHT node listens on";
        let faults = [
            ("dht_bootstrap", self.dht.is_none() && !self.dht_bootstrap.is_empty(), needs_dht),
            ("dht_seeds", self.dht.is_none() && self.dht_seeds, needs_dht),
            (
                "dht_ipv6",
                self.dht_ipv6
                    .is_some_and(|v6| v6.is_ipv4() || !self.dht.is_some_and(|v4| v4.is_ipv4())),
                "must be an IPv6 address, beside an IPv4 one in --dht",
            ),
            (
                "dht_rate_limit",
                self.dht_rate_limit.is_some_and(|rate| !(1..=1_000_000).contains(&rate)),
                "must be from 1 to 1000000, or off",
            ),
            (
                "dht_reply_limit",
                self.dht_reply_limit.is_some_and(|limit| limit < Size::kib(4)),
                "must be at least 4KiB, or off",
            ),
            (
                "dht_timeout",
                self.dht_timeout.is_some_and(|timeout| !timeouts.contains(&timeout)),
                "must be from 10ms to 3s, or off",
            ),
        ];
        match faults.into_iter().find(|(_, faulty, _)| *faulty) {
            Some((name, _, reason)) => Err(Invalid { name: name.into(), reason: reason.into() }),
            None => Ok(()),
        }
    }
}

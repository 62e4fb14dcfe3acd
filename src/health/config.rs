//! The timings of monitored peers.

use std::time::Duration;

use crate::settings::settings;

const MILLISECOND: Duration = Duration::from_millis(1);
const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(3600);

settings! {
    /// Failure detection. The defaults suit a LAN, and links of up to a few hundred milliseconds.
    pub struct Config {
        /// How often an idle link sends a heartbeat.
        heartbeat_interval: Duration = 500 * MILLISECOND => 100 * MILLISECOND..=MINUTE,
        /// The φ at which a silent peer becomes suspect and is probed. At 8, a silence that long has
        /// a chance of one in 10^8.
        phi_threshold: f64 = 8.0 => 1.0..=100.0,
        /// How many heartbeat intervals a new peer may stay silent before it counts as unresponsive.
        silent_heartbeats: u32 = 8 => 2..=1000,
        /// How often a healthy peer is probed, to measure the round trip.
        probe_interval: Duration = Duration::from_secs(5) => 10 * MILLISECOND..=HOUR,
        /// The wait between probes of a suspect peer. It doubles with each one missed.
        probe_backoff: Duration = 125 * MILLISECOND => 10 * MILLISECOND..=HOUR,
        /// The longest wait between probes of a suspect peer.
        probe_backoff_cap: Duration = 250 * MILLISECOND => 10 * MILLISECOND..=HOUR,
        /// The longest wait for the answer to a probe. A distant peer gets twice its round trip, up to 2 s.
        probe_timeout: Duration = 250 * MILLISECOND => 10 * MILLISECOND..=Duration::from_secs(3),
        /// The share by which each wait between probes varies at random.
        probe_jitter: f64 = 0.1 => 0.0..=0.5,
        /// How many probes in a row a peer must miss to count as unresponsive.
        unresponsive_misses: u32 = 5 => 2..=100,
        /// How long a peer must also have been silent to count as unresponsive.
        unresponsive_after: Duration = Duration::from_secs(3) => 100 * MILLISECOND..=HOUR,
    }
}

impl Config {
    /// Timings for peers across the open internet, which get half a minute to answer.
    pub fn internet() -> Self {
        Self {
            heartbeat_interval: Duration::from_secs(5),
            probe_interval: Duration::from_secs(1),
            probe_backoff: Duration::from_secs(1),
            probe_backoff_cap: Duration::from_secs(30),
            probe_timeout: Duration::from_secs(3),
            unresponsive_after: Duration::from_secs(30),
            ..Self::default()
        }
    }
}

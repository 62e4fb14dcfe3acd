//! The ledger relay's settings.

use std::net::SocketAddr;
use std::time::Duration;

use super::wire::PublicKey;
use crate::settings::{HostPort, Invalid, Size, Value, settings};

const HOUR: Duration = Duration::from_secs(3600);
const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

settings! {
    /// The relay for the VIZ ledger.
    pub struct Config {
        /// Where to listen for VIZ ledger peers, over TCP. Mainnet nodes use port 2001.
        dlt: Option<SocketAddr> = None,
        /// An upstream node whose chain this relay trusts. A name is looked up again with each try.
        dlt_seed: Vec<HostPort> = Vec::new(),
        /// Refuse blocks signed under this name by any other key, even from an upstream.
        /// A name may be given several keys.
        dlt_validator: Vec<Validator> = Vec::new(),
        /// Also take the next block from any peer, if a validator's known key has signed it.
        dlt_fast_path: bool = false,
        /// Share blocks and transactions with the other relays of the cluster, over gossip.
        dlt_backbone: bool = true,
        /// The most ledger connections. Seeds are dialled even beyond it.
        dlt_max_connections: usize = 50 => 1..=1000,
        /// The most inbound ledger connections from one IP address, or one IPv6 /64.
        dlt_max_connections_per_ip: usize = 10 => 1..=1000,
        /// The most connections to peers that were learned by peer exchange. 0 dials only seeds.
        dlt_max_outbound: usize = 8 => 0..=1000,
        /// The first wait before a peer is dialled again. It doubles with each failure, up to an hour.
        dlt_reconnect: Duration = Duration::from_secs(30) => Duration::from_secs(1)..=HOUR,
        /// Forget a learned peer that has not answered for this long. Seeds are never forgotten.
        dlt_peer_max_disconnect: Duration = HOUR * 8 => Duration::from_secs(1)..=YEAR,
        /// How many of the newest blocks to keep and serve.
        dlt_block_log_max_blocks: u32 = 100_000 => 1..=100_000_000,
        /// The most transactions in the mempool. The soonest to expire give way.
        dlt_mempool_max_tx: usize = 10_000 => 1..=10_000_000,
        /// The most bytes of transactions in the mempool.
        dlt_mempool_max_bytes: Size = Size::mib(100) => Size::kib(1)..=Size::mib(65_536),
        /// Refuse larger transactions. Nodes punish a relay for any over 64 KiB.
        dlt_mempool_max_tx_size: Size = Size::kib(64) => Size(1)..=Size::kib(64),
        /// Refuse transactions that expire further ahead than this.
        dlt_mempool_max_expiration: Duration = HOUR * 24 => Duration::from_secs(1)..=YEAR,
        /// The most addresses in one answer to a peer exchange.
        dlt_peer_exchange_max_per_reply: usize = 10 => 0..=1000,
        /// The most addresses from one /24 in one answer to a peer exchange.
        dlt_peer_exchange_max_per_subnet: usize = 2 => 1..=1000,
        /// How long a peer must have been connected before its address is passed on.
        dlt_peer_exchange_min_uptime: Duration = Duration::from_secs(600) => Duration::ZERO..=YEAR,
        /// How often to log the state of the ledger and its peers.
        dlt_stats_interval: Duration = Duration::from_secs(300) => Config::MIN_STATS_INTERVAL..=YEAR,
    }
}

impl Config {
    pub(crate) const MIN_STATS_INTERVAL: Duration = Duration::from_secs(30);

    /// Checks the settings against each other.
    pub fn validate(&self) -> Result<(), Invalid> {
        let invalid = |reason| Invalid { name: "dlt_seed".to_owned(), reason };
        if self.dlt.is_none() && !self.dlt_seed.is_empty() {
            return Err(invalid("the ledger relay is off; give --dlt an address".to_owned()));
        }
        for seed in &self.dlt_seed {
            HostPort::parse(&seed.to_string()).map_err(invalid)?;
        }
        Ok(())
    }
}

/// A validator's account name, and a key that it signs blocks with.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Validator {
    /// The account.
    pub name: String,
    /// The block signing key.
    pub key: PublicKey,
}

impl Value for Validator {
    const HINT: &'static str = "NAME=KEY";

    fn parse(text: &str) -> Result<Self, String> {
        let (name, key) =
            text.split_once('=').ok_or("expected an account and a key, as name=VIZ…")?;
        // Account names are lower case, and one that matched no block would guard nothing.
        Ok(Self { name: name.trim().to_ascii_lowercase(), key: key.trim().parse()? })
    }

    fn show(&self) -> Vec<String> {
        vec![format!("{}={}", self.name, self.key)]
    }
}

//! Where the protocols beside gossip are installed on the shards, and reloaded.

use super::{Addresses, Config, Error};
use crate::gossip::Profile;
use crate::shard::{Builder, Lookup, Shards};

/// What a face may use, and fill in, while the node starts.
pub(super) struct Site<'a> {
    pub config: &'a Config,
    pub shards: &'a mut Builder,
    pub profile: &'a mut Profile,
    pub addresses: &'a mut Addresses,
    pub budget: &'a crate::budget::Budget,
    pub bystanders: &'a crate::client::Bystanders,
    /// For [`Names::new`](crate::shard::Names::new).
    pub lookup: &'a Lookup,
    /// The embedding program's chain, for the ledger relay to take.
    pub chain: Option<Box<dyn crate::dlt::Chain>>,
}

/// The settings that a reload applies. Any other needs a restart.
pub(super) const RELOADABLE: &[&str] = &[
    "seed",
    "key_file",
    "gateway",
    "gateway_key_file",
    "client_token_file",
    "client_users_file",
    "client_tls_cert",
    "client_tls_key",
    "client_tls_ca",
    "client_websocket_origin",
];

/// What the faces keep outside the shards. It is dropped after the shards have stopped.
pub(super) struct Faces {
    client: Option<super::client::Port>,
    pub dht: Option<super::dht::Face>,
    pub ledger: Option<crate::shard::dlt::LedgerThread>,
}

impl Faces {
    /// Binds each face that is on, and installs its services.
    pub fn install(site: &mut Site<'_>) -> Result<Self, Error> {
        Ok(Self {
            client: super::client::Port::install(site)?,
            dht: super::dht::Face::install(site)?,
            ledger: super::dlt::install(site)?,
        })
    }

    /// What finds seeds through the DHT, if that is on.
    pub fn discovery(&self) -> Option<&super::dht::Discovery> {
        self.dht.as_ref()?.discovery.as_ref()
    }

    /// Applies a config that has passed its check. Read every file before changing anything.
    pub fn reload(&self, config: &Config, shards: &Shards) -> Result<(), Error> {
        if let Some(port) = &self.client {
            port.reload(&config.client, shards)?;
        }
        Ok(())
    }
}

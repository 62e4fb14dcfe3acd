//! Where the protocols beside gossip are installed on the shards, and reloaded.
// Each face is a feature, and those that are left out leave their parameters unused.
#![cfg_attr(not(feature = "cli"), allow(unused_variables, clippy::ptr_arg))]

use super::{Addresses, Config, Error};
use crate::gossip::{Keyring, Profile};
use crate::shard::{Builder, Lookup, Shards};

/// What a face may use, and fill in, while the node starts.
pub(super) struct Site<'a> {
    pub config: &'a Config,
    pub shards: &'a mut Builder,
    pub profile: &'a mut Profile,
    pub addresses: &'a mut Addresses,
    pub budget: &'a crate::budget::Budget,
    pub bystanders: &'a crate::client::Bystanders,
    pub playbacks: &'a std::sync::Arc<crate::client::playback::Source>,
    /// For [`Names::new`](crate::shard::Names::new).
    pub lookup: &'a Lookup,
    /// The embedding program's chain, for the ledger relay to take.
    #[cfg(feature = "ledger")]
    pub chain: Option<Box<dyn crate::dlt::Chain>>,
}

/// The settings that a reload applies. Any other needs a restart.
pub(super) const RELOADABLE: &[&str] = &[
    "seed",
    "tag",
    "key_file",
    "gateway",
    "backbone",
    "import",
    "gateway_key_file",
    "gateway_grants_file",
    "client_token_file",
    "client_users_file",
    "client_tls_cert",
    "client_tls_key",
    "client_tls_ca",
    "client_websocket_origin",
];

/// What the faces keep outside the shards. It is dropped after the shards have stopped.
pub(super) struct Faces {
    #[cfg(feature = "client")]
    client: Option<super::client::Port>,
    #[cfg(feature = "dht")]
    pub dht: Option<super::dht::Face>,
    #[cfg(feature = "ledger")]
    pub ledger: Option<crate::shard::dlt::LedgerThread>,
}

impl Faces {
    /// Binds each face that is on, and installs its services.
    pub fn install(site: &mut Site<'_>) -> Result<Self, Error> {
        Ok(Self {
            #[cfg(feature = "client")]
            client: super::client::Port::install(site)?,
            #[cfg(feature = "dht")]
            dht: super::dht::Face::install(site)?,
            #[cfg(feature = "ledger")]
            ledger: super::dlt::install(site)?,
        })
    }

    /// Adds to `names` any source of seeds that a face has, and returns `lookup` extended to it.
    pub fn add_seeds(&self, names: &mut Vec<String>, lookup: Lookup) -> Lookup {
        #[cfg(feature = "dht")]
        if let Some(discovery) = self.discovery() {
            return discovery.extend(names, lookup);
        }
        lookup
    }

    /// Has those sources look under the cluster's `keys` from now on.
    pub fn follow(&self, keys: &Keyring) {
        #[cfg(feature = "dht")]
        self.discovery().inspect(|discovery| discovery.follow(keys));
    }

    #[cfg(feature = "dht")]
    fn discovery(&self) -> Option<&super::dht::Discovery> {
        self.dht.as_ref()?.discovery.as_ref()
    }

    /// Applies a config that has passed its check. Read every file before changing anything.
    pub fn reload(&self, config: &Config, shards: &Shards) -> Result<(), Error> {
        #[cfg(feature = "client")]
        if let Some(port) = &self.client {
            port.reload(&config.client, shards)?;
        }
        Ok(())
    }
}

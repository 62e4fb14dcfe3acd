//! Starts a node: checks its config, binds its ports and launches its shards.

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::api::Api;
use super::config::{NodeConfig, is_loopback};
use super::faces::{Faces, Site};
use super::{Addresses, Config, Error, HostPort, Node, State, secrets, shared};
use crate::budget::Budget;
use crate::client::playback::Source;
use crate::dedup::Table;
use crate::gossip::{Identity, Message, NodeId, Profile};
use crate::io::{Udp, Waker, socket};
use crate::shard::{self, Contacts, Gossip, Hook, Lookup, Names, system_lookup};

/// A node that has yet to start. [`Node::builder`] makes one.
#[must_use]
pub struct Builder {
    config: Config,
    hook: Option<Hook>,
    #[cfg(feature = "ledger")]
    pub(super) chain: Option<Box<dyn crate::dlt::Chain>>,
    lookup: Lookup,
}

impl Builder {
    pub(super) fn new(config: Config) -> Self {
        Self {
            config,
            hook: None,
            #[cfg(feature = "ledger")]
            chain: None,
            lookup: system_lookup(),
        }
    }

    /// Sets the hook that sees each message from another node, with its publisher, before it is
    /// delivered or forwarded here. A message is refused if the hook returns false or panics.
    ///
    /// The hook runs off the shards, on one thread for each. While it is slow, messages wait, but
    /// the node keeps its neighbours and goes on publishing.
    pub fn validate(
        mut self,
        hook: impl Fn(NodeId, &Message<'_>) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.hook = Some(Arc::new(hook));
        self
    }

    /// Resolves `HOST:PORT` names with `lookup` in place of the system's resolver, for example to
    /// find seeds through service discovery. It may block: each name has a thread of its own.
    pub fn resolver(
        mut self,
        lookup: impl Fn(&str) -> io::Result<Vec<SocketAddr>> + Send + Sync + 'static,
    ) -> Self {
        self.lookup = Arc::new(lookup);
        self
    }

    /// Starts the node. It joins its cluster in the background.
    pub fn start(self) -> Result<Node, Error> {
        let Self { config, hook, lookup, .. } = self;
        config.check()?;
        let own = &with_advertised_address(&config, &lookup)?;
        let cpus = config.placement()?.shards;
        let port = socket::listen(own.listen, cpus.len(), &config.io)?;
        let (identity, directory_lock) = match &own.data_dir {
            None => (Identity::generate(), None),
            Some(path) => secrets::lock_directory(path)
                .and_then(|lock| Ok((secrets::load_identity(path)?, Some(lock))))
                .map_err(|cause| Error::DataDir { path: path.clone(), cause })?,
        };
        let id = identity.id();
        let config = config.named_for(id);
        let mut profile =
            Profile::new(identity, config.gossip.clone(), own.advertised(port.address));
        profile.receive_buffer = port.udp.iter().map(Udp::receive_buffer).min().unwrap_or(0);
        profile.health = config.health.clone();
        profile.is_screened = hook.is_some();
        profile.censor = crate::client::interest::censor;
        // A hook is to see every message.
        if config.follows_interest() && hook.is_none() {
            profile.follow_interest();
        }

        let mut builder = shard::Builder::new(&cpus, &config.io)?;
        let shared = shared::start(&profile, &config, builder.wakers().swap_remove(0));
        profile.state = Some(shared.clone());
        let mut addresses =
            Addresses { listen: port.address, client: None, websocket: None, dht: None, dlt: None };
        let affordable = || Budget::affordable(config.gossip.retention_bytes.0);
        let budget = Budget::new(own.memory_budget.map_or_else(affordable, |it| it.0), cpus.len());
        let (bystanders, values) = (Default::default(), shared.values().clone());
        let wall = move |now| values.wall(now);
        let playbacks =
            Arc::new(Source::new(&profile, config.state.member_memory, own.dedup_window, wall));
        let faces = Faces::install(&mut Site {
            config: &config,
            shards: &mut builder,
            profile: &mut profile,
            addresses: &mut addresses,
            budget: &budget,
            bystanders: &bystanders,
            playbacks: &playbacks,
            lookup: &lookup,
            #[cfg(feature = "ledger")]
            chain: self.chain,
        })?;
        let api = Api::install(&mut builder, &profile, &config, &bystanders, playbacks);
        let contacts = contacts(own, &lookup, Some(&faces), &builder.wakers())?;
        let keys = contacts.keys.clone();
        faces.follow(&keys.cluster);
        let recent_keys = Table::growing(own.dedup_keys, own.dedup_window, budget)
            .map(Arc::new)
            .map_err(Error::during("reserve memory for dedup_keys"))?;
        let shards = builder.start(Gossip {
            port,
            dial_from: own.dial_from(),
            profile,
            state: shared.clone(),
            contacts,
            recent_keys: recent_keys.clone(),
            hook,
            greeting_timeout: own.greeting_timeout,
            max_greetings: own.max_greetings,
        })?;
        // A shard answers after its first turn, so a node without seeds is ready from here on.
        shards.report(Duration::MAX)?;
        #[cfg(feature = "ledger")]
        let ledger = faces.ledger.as_ref().map(|thread| thread.handle.clone());
        let state = State { config, keys, bans: Vec::new(), faces: Some(faces), directory_lock };
        Ok(Node {
            id,
            api,
            shared,
            addresses,
            shards,
            lookup,
            recent_keys,
            #[cfg(feature = "ledger")]
            ledger,
            is_draining: AtomicBool::new(false),
            state: Mutex::new(state),
        })
    }
}

/// The node's settings, with any name that it advertises resolved.
fn with_advertised_address(config: &Config, lookup: &Lookup) -> Result<NodeConfig, Error> {
    let mut own = config.node.clone();
    let lookup = if own.key_file.is_none() { &loopback_only(lookup.clone()) } else { lookup };
    if let Some(advertise) = &own.advertise {
        let address = advertise.resolve(own.listen, lookup, config.gossip.join_wait);
        own.advertise = Some(address.map_err(Error::during("resolve the advertised name"))?.into());
    }
    Ok(own)
}

impl Config {
    /// The address that a node which started now would advertise.
    pub(crate) fn resolve_advertised(&self) -> Result<SocketAddr, Error> {
        Ok(with_advertised_address(self, &system_lookup())?.advertised(self.node.listen))
    }
}

/// Reads the key files and starts to resolve the seeds and gateways.
pub(super) fn contacts(
    config: &NodeConfig,
    lookup: &Lookup,
    faces: Option<&Faces>,
    wakers: &[Waker],
) -> Result<Contacts, Error> {
    let keys = secrets::read_keys(config)?;
    let lookup =
        if keys.cluster.is_empty() { loopback_only(lookup.clone()) } else { lookup.clone() };
    let names = |peers: &[HostPort]| peers.iter().map(HostPort::to_string).collect::<Vec<_>>();
    let (mut seeds, gateways) = (names(&config.seed), names(&config.gateway));
    let lookup =
        faces.into_iter().fold(lookup, |lookup, faces| faces.add_seeds(&mut seeds, lookup));
    let resolve =
        |names| Names::new(names, &lookup, wakers).map_err(Error::during("start a thread"));
    let backbone = names(&config.backbone);
    Ok(Contacts {
        keys,
        seeds: resolve(&seeds)?,
        gateways: resolve(&gateways)?,
        backbone: resolve(&backbone)?,
    })
}

fn loopback_only(lookup: Lookup) -> Lookup {
    Arc::new(move |name| {
        let mut addresses = lookup(name)?;
        addresses.retain(|address| is_loopback(*address));
        if addresses.is_empty() {
            return Err(io::Error::other("it is not on loopback, so it needs --key-file"));
        }
        Ok(addresses)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_a_key_a_name_resolves_to_loopback_or_to_nothing() {
        let listed: Lookup = Arc::new(|list| Ok(list.split(' ').flat_map(str::parse).collect()));
        let lookup = loopback_only(listed);
        assert_eq!(lookup("192.0.2.1:1 [::1]:2").unwrap(), ["[::1]:2".parse().unwrap()]);
        assert!(lookup("192.0.2.1:1").unwrap_err().to_string().contains("--key-file"));
    }
}

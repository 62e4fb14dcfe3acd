//! Everything that can be set on a node, gathered from the groups that each part declares.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use super::advertise::Advertise;
use super::cpus::{self, CpuList, Pin, Placement};
use super::secrets;
#[cfg(feature = "client")]
use crate::client;
use crate::settings::{HostPort, Invalid, Settings, Value, settings};
use crate::{gossip, health, io};

/// A node's settings. The default is a cluster of one, on loopback.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// Addresses, keys, cores and storage.
    pub node: NodeConfig,
    /// How packets are moved.
    pub io: io::Config,
    /// Links, membership and broadcast.
    pub gossip: gossip::Config,
    /// How failed neighbours are detected.
    pub health: health::Config,
    /// The member list and retained values.
    pub state: gossip::state::Config,
    /// The NATS port.
    #[cfg(feature = "client")]
    pub client: client::Config,
    /// The BitTorrent DHT node.
    #[cfg(feature = "dht")]
    pub dht: crate::dht::Config,
    /// The VIZ ledger relay.
    #[cfg(feature = "ledger")]
    pub dlt: crate::dlt::Config,
}

crate::settings::choice! {
    /// Whether a node follows interest.
    pub enum Follow {
        /// If it has a backbone.
        Auto = "auto",
        /// If it has a backbone or dials a gateway.
        Yes = "true",
        /// It imports all that it may.
        No = "false",
    }
}

settings! {
    /// A node's addresses, keys, cores and storage.
    pub struct NodeConfig {
        /// Where gossip listens, on UDP and TCP. Anything but loopback needs a key file.
        listen: SocketAddr = SocketAddr::from(([127, 0, 0, 1], 7740)),
        /// Where peers reach this node, if a port mapping or NAT is in between. A name is resolved at the start.
        /// With off, they use the address that they see and the port that it listens on.
        advertise: Option<Advertise> = None,
        /// A node through which to join the cluster. Names are resolved afresh on each try.
        seed: Vec<HostPort> = Vec::new(),
        /// Cluster keys, one a line: the first is used, and all are accepted.
        key_file: Option<PathBuf> = None,
        /// A node of another cluster to exchange messages with.
        gateway: Vec<HostPort> = Vec::new(),
        /// A relay of a backbone, whose leaf this node's cluster then is. It learns the others from there.
        backbone: Vec<HostPort> = Vec::new(),
        /// Whether the node imports only what its subscribers want, within `import`. With auto it
        /// does if it has a backbone.
        follow_interest: Follow = Follow::Auto,
        /// Gateway keys, one a line: the first is dialled with, and all admit gateways that are trusted.
        gateway_key_file: Option<PathBuf> = None,
        /// Grants, which admit gateways and leaves that may read and publish only some subjects.
        gateway_grants_file: Option<PathBuf> = None,
        /// Threads that forward messages. With off: one for each allowed CPU, and at most one for each lane.
        shards: Option<usize> = None,
        /// The CPUs to run shards on, such as 2,4-7. With off: those that the process is allowed.
        cpus: Option<CpuList> = None,
        /// Whether each shard is tied to one CPU. With auto it is, unless the node has a CPU quota
        /// and no CPU set of its own.
        pin: Pin = Pin::Auto,
        /// Where the node keeps its key, the block log and DHT contacts. With off, it stores nothing
        /// and has a new id at each start.
        data_dir: Option<PathBuf> = None,
        /// The memory for clients' input, output and subscriptions and for keys, together. With
        /// off: what the process's memory limit, or half of the host's, leaves beside retention.
        memory_budget: Option<crate::settings::Size> = None,
        /// How long a message's key is remembered, so that a repeat is dropped. With off, none is.
        dedup_window: Duration = Duration::from_secs(120) => Duration::ZERO..=Duration::from_secs(604_800),
        /// The message keys that one window is expected to bring. Each takes 32 bytes, once keys
        /// are in use. Beyond it the table grows, within the memory budget and up to eightfold.
        dedup_keys: usize = 4 << 20 => 1024..=1 << 32,
        /// How long a new gossip connection may stay silent.
        greeting_timeout: Duration = Duration::from_secs(5) => Duration::from_millis(100)..=Duration::from_secs(600),
        /// The most new gossip connections that may be silent at once. The oldest makes room.
        max_greetings: usize = 256 => 64..=65_536,
    }
}

impl Config {
    /// The defaults, but with gossip on a free port of loopback and no NATS port, so that it can
    /// run beside any other node.
    pub fn ephemeral() -> Self {
        let mut config = Self::default();
        config.node.listen.set_port(0);
        #[cfg(feature = "client")]
        config.client.client.take();
        config
    }

    /// Each group of settings, under a heading.
    pub fn groups(&mut self) -> Vec<(&'static str, &mut dyn Settings)> {
        vec![
            ("Node", &mut self.node),
            ("I/O", &mut self.io),
            ("Gossip", &mut self.gossip),
            ("Failure detection", &mut self.health),
            ("Members and retained values", &mut self.state),
            #[cfg(feature = "client")]
            ("Clients", &mut self.client),
            #[cfg(feature = "dht")]
            ("DHT", &mut self.dht),
            #[cfg(feature = "ledger")]
            ("Ledger relay", &mut self.dlt),
        ]
    }

    /// Checks every setting, and reads the files that they name. It binds and changes nothing.
    pub fn check(&self) -> Result<(), Invalid> {
        self.clone().groups().iter().try_for_each(|(_, group)| group.check_ranges())?;
        self.gossip.validate()?;
        self.state.validate()?;
        self.node.check_addresses()?;
        #[cfg(feature = "client")]
        self.client.validate()?;
        #[cfg(feature = "dht")]
        super::dht::check(self)?;
        #[cfg(feature = "ledger")]
        self.dlt.validate()?;
        #[cfg(feature = "client")]
        client::Access::load(&self.client)?;
        cpus::choose(&self.node, self.gossip.lanes)?;
        secrets::read_keys(&self.node)?;
        Ok(())
    }

    /// The same, but a leaf with no seed and no cluster name is in a cluster of its own.
    pub(crate) fn named_for(mut self, id: gossip::NodeId) -> Self {
        let is_lone = !self.node.backbone.is_empty() && self.node.seed.is_empty();
        if is_lone && self.gossip.cluster == gossip::Config::default().cluster {
            self.gossip.cluster = gossip::lone_cluster(id);
        }
        self
    }

    /// Without gateways of its own, a node takes what its members import.
    pub(super) fn follows_interest(&self) -> bool {
        let NodeConfig { follow_interest, backbone, gateway, .. } = &self.node;
        match follow_interest {
            Follow::Auto => !backbone.is_empty(),
            Follow::Yes => !backbone.is_empty() || !gateway.is_empty(),
            Follow::No => false,
        }
    }

    /// Where the shards would run.
    pub(crate) fn placement(&self) -> Result<Placement, Invalid> {
        cpus::choose(&self.node, self.gossip.lanes)
    }

    /// The names of the settings in which `other` differs.
    pub(super) fn differences(&self, other: &Self) -> Vec<&'static str> {
        let values = |config: &Self| {
            let mut config = config.clone();
            let fields = config.groups().into_iter().flat_map(|(_, group)| group.fields());
            fields.map(|field| (field.name, field.value.get())).collect::<Vec<_>>()
        };
        let pairs = values(self).into_iter().zip(values(other));
        pairs.filter(|(ours, theirs)| ours != theirs).map(|((name, _), _)| name).collect()
    }
}

impl NodeConfig {
    pub(super) fn check_addresses(&self) -> Result<(), Invalid> {
        let mut addresses = vec![("listen", self.listen)];
        addresses.extend(self.advertised_address().map(|address| ("advertise", address)));
        for (name, peers) in
            [("seed", &self.seed), ("gateway", &self.gateway), ("backbone", &self.backbone)]
        {
            for peer in peers {
                HostPort::parse(&peer.to_string()).map_err(|reason| invalid(name, reason))?;
                addresses.extend(peer.address().map(|address| (name, address)));
            }
        }
        for (name, address) in addresses {
            let ip = address.ip().to_canonical();
            if ip.is_multicast() || (ip.is_unspecified() && name != "listen") {
                return Err(invalid(name, format!("{address} is not the address of one host")));
            }
            let needs_key = name != "backbone" || !self.seed.is_empty();
            if self.key_file.is_none() && !ip.is_loopback() && needs_key {
                let fix = "make one with `bruit keygen` and name it with --key-file";
                let reason =
                    format!("{address} is not on loopback, so it needs a cluster key: {fix}");
                return Err(invalid(name, reason));
            }
        }
        for (name, peers) in [("gateway", &self.gateway), ("backbone", &self.backbone)] {
            if !peers.is_empty() && self.gateway_key_file.is_none() {
                return Err(invalid(
                    name,
                    "needs --gateway-key-file, with a key that the other end admits",
                ));
            }
        }
        Ok(())
    }

    /// Whether it is a leaf with no cluster key whose backbone may be on another host. It then has
    /// a key that nobody else knows.
    pub(super) fn is_keyless_leaf(&self) -> bool {
        self.key_file.is_none() && self.seed.is_empty() && !self.backbone.iter().all(is_local)
    }

    fn advertised_address(&self) -> Option<SocketAddr> {
        self.advertise.as_ref()?.address()
    }

    /// The address that peers are told, given the one that was bound. Port 0 stands for the bound
    /// port. Until an advertised name is resolved, only the port is right.
    pub(super) fn advertised(&self, bound: SocketAddr) -> SocketAddr {
        let address = self.advertised_address().unwrap_or(bound);
        let port = self.advertise.as_ref().map(Advertise::port).filter(|&port| port != 0);
        let port = port.unwrap_or(bound.port());
        SocketAddr::new(address.ip().to_canonical(), port)
    }

    /// A socket on loopback reaches nothing else, so a node that listens there and may have to dial
    /// further does so from the wildcard. One that listens there dials from the address that it
    /// advertises, if that is the host's own, since peers may admit no other.
    pub(super) fn dial_from(&self) -> IpAddr {
        let mut peers = self.seed.iter().chain(&self.gateway).chain(&self.backbone);
        let dials_out = (self.key_file.is_some() && !peers.all(is_local)) || self.is_keyless_leaf();
        let is_own = |address: &SocketAddr| {
            !is_loopback(*address) && std::net::UdpSocket::bind((address.ip(), 0)).is_ok()
        };
        match self.listen.ip() {
            _ if dials_out && is_loopback(self.listen) => IpAddr::from([0; 4]),
            ip if ip.is_unspecified() => {
                self.advertised_address().filter(is_own).map_or(ip, |own| own.ip())
            }
            // The interface that a peer's address names picks this one.
            IpAddr::V6(ip) if ip.is_unicast_link_local() => IpAddr::from([0u8; 16]),
            ip => ip,
        }
    }
}

fn is_local(peer: &HostPort) -> bool {
    peer.address().is_some_and(is_loopback)
}

pub(super) fn is_loopback(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}

pub(super) fn invalid(name: &str, reason: impl Into<String>) -> Invalid {
    Invalid { name: name.to_owned(), reason: reason.into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Only checks: nothing is bound or dialled.
    fn check(settings: &[(&str, &str)]) -> Result<NodeConfig, Invalid> {
        let mut config = NodeConfig::default();
        for (name, text) in settings {
            let field = config.fields().into_iter().find(|field| field.name == *name).unwrap();
            field.value.set(&[text]).map_err(|reason| invalid(name, reason))?;
        }
        config.check_addresses().map(|()| config)
    }

    #[test]
    fn every_address_off_loopback_needs_a_key() {
        for name in ["listen", "advertise", "seed", "gateway"] {
            for address in ["192.0.2.1:7740", "[2001:db8::1]:7740", "[::ffff:192.0.2.1]:7740"] {
                let settings = [("gateway_key_file", "g"), (name, address), ("key_file", "k")];
                let error = check(&settings[..2]).unwrap_err();
                assert!(error.name == name && error.reason.contains("--key-file"), "{error}");
                check(&settings).unwrap();
            }
            for address in ["127.0.0.2:7740", "[::1]:7740", "[::ffff:127.0.0.1]:7740"] {
                check(&[("gateway_key_file", "g"), (name, address)]).unwrap();
            }
        }
        assert_eq!(check(&[("listen", "0.0.0.0:7740")]).unwrap_err().name, "listen");
    }

    #[test]
    fn a_wildcard_is_never_advertised_or_dialled() {
        for name in ["advertise", "seed"] {
            let error = check(&[("key_file", "k"), (name, "[::]:7740")]).unwrap_err();
            assert!(error.reason.ends_with("is not the address of one host"), "{error}");
        }
    }

    #[test]
    fn a_seed_needs_a_host_and_a_port() {
        for bad in ["relay", "relay:", ":7740", "relay:0", "::1:7740", "a b:1", "udp://relay:7740"]
        {
            assert_eq!(check(&[("seed", bad)]).unwrap_err().name, "seed", "{bad}");
        }
        check(&[("seed", "Relay-1.example.com.:7740")]).unwrap();
    }

    #[test]
    fn only_a_node_with_a_key_dials_beyond_loopback() {
        let dial_from = |settings| check(settings).unwrap().dial_from();
        assert!(dial_from(&[("seed", "relay:7740")]).is_loopback());
        assert!(dial_from(&[("seed", "127.0.0.1:7740"), ("key_file", "k")]).is_loopback());
        assert!(dial_from(&[("seed", "relay:7740"), ("key_file", "k")]).is_unspecified());
    }

    #[test]
    fn no_two_settings_share_a_name() {
        let mut config = Config::default();
        let fields = config.groups().into_iter().flat_map(|(_, group)| group.fields());
        let mut names = std::collections::BTreeSet::new();
        fields.for_each(|field| assert!(names.insert(field.name), "{}", field.name));
    }
}

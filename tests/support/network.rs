//! Hosts in network namespaces on one bridge, with loss, blocks and bottlenecks between them.
//!
//! The namespaces have no names and no route out. They last as long as a descriptor or a process
//! holds them, so a test that is killed leaves nothing behind.

use std::net::Ipv4Addr;
use std::process::Command;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, LazyLock};

use bruit::bench::process::with_free_ports;
use bruit::bench::wire::Namespace;

use super::{KeyFile, Node, bruit, output, program, skip};

/// A bridge that hosts can be plugged into, and the cluster key that their nodes share.
pub struct Network {
    switch: Host,
    hosts: AtomicU8,
}

impl Network {
    /// An empty network, or a [`skip`] if this user cannot make one.
    #[track_caller]
    pub fn create() -> Option<Self> {
        let Ok(namespace) = Namespace::create().map(Arc::new) else {
            skip("root, to make network namespaces");
            return None;
        };
        ["ip", "tc", "nft"].into_iter().try_for_each(|name| program(name).map(drop))?;
        let switch = Host {
            switch: namespace.clone(),
            port: 0,
            namespace,
            key: Arc::new(LazyLock::new(KeyFile::generate)),
            ip: Ipv4Addr::UNSPECIFIED,
        };
        switch.run("ip link add bridge0 up type bridge");
        Some(Self { switch, hosts: AtomicU8::new(0) })
    }

    /// Plugs in a new host. Its interface is `eth0`.
    pub fn host(&self) -> Host {
        self.plug_in(|number| Ipv4Addr::new(10, 77, 0, number))
    }

    /// Plugs in a new host with this address, which must lie in 10.0.0.0/8.
    pub fn host_at(&self, ip: Ipv4Addr) -> Host {
        self.plug_in(|_| ip)
    }

    /// The port and the address come from one count, so that threads can add hosts at once.
    fn plug_in(&self, address: impl FnOnce(u8) -> Ipv4Addr) -> Host {
        let number = self.hosts.fetch_add(1, Ordering::Relaxed) + 1;
        let ip = address(number);
        let namespace = Arc::new(Namespace::create().expect("another namespace can be made"));
        let path = namespace.path();
        let host = Host { ip, namespace, port: number, ..self.switch.clone() };
        self.switch.run(&format!(
            "ip link add port{number} up master bridge0 type veth peer name eth0 netns {path}"
        ));
        host.run(&format!("ip address add {}/8 dev eth0", host.ip));
        // With one segment a packet, trains are cut up before they leave, as on a real wire, and
        // a rule or a queue sees each datagram by itself.
        host.run("ip link set eth0 up gso_max_segs 1");
        host.run("ip link set lo up");
        host
    }

    /// Starts a node on each of `size` new hosts, the first as seed, and waits until all are ready.
    pub fn cluster(&self, size: usize, flags: &[&str]) -> (Vec<Host>, Vec<Node>) {
        let hosts: Vec<Host> = (0..size).map(|_| self.host()).collect();
        let mut nodes = vec![hosts[0].node(flags)];
        let seed = nodes[0].as_seed();
        nodes.extend(hosts[1..].iter().map(|host| host.node(&[&[seed.as_str()], flags].concat())));
        nodes.iter().for_each(Node::wait_ready);
        (hosts, nodes)
    }
}

/// One network namespace.
#[derive(Clone)]
pub struct Host {
    /// Its address on the bridge.
    pub ip: Ipv4Addr,
    namespace: Arc<Namespace>,
    /// The bridge lasts as long as any of its hosts.
    switch: Arc<Namespace>,
    port: u8,
    key: Arc<LazyLock<KeyFile>>,
}

impl Host {
    /// Runs `action` on this host. Sockets, threads and processes that it makes stay there.
    pub fn enter<T>(&self, action: impl FnOnce() -> T) -> T {
        self.namespace.enter(action)
    }

    /// Joins it to `other` by a veth pair called `name`, with `options` such as `mtu 9000`.
    pub fn cable(&self, other: &Self, name: &str, options: &str) {
        let path = other.namespace.path();
        let end = format!("name {name} {options}");
        self.run(&format!("ip link add {end} type veth peer {end} netns {path}"));
        for host in [self, other] {
            host.run(&format!("ip link set {name} up"));
        }
    }

    /// Runs a command line, split at spaces, and returns its output. It must succeed.
    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        let mut words = line.split_whitespace();
        let mut command = Command::new(words.next().expect("a program is named"));
        self.enter(|| output(command.args(words)))
    }

    /// Starts a node that gossips on this host's address, with the network's key, unless `flags`
    /// say otherwise. Its client and admin ports are on the host's loopback.
    #[track_caller]
    pub fn node(&self, flags: &[&str]) -> Node {
        let defaults =
            [("--listen", format!("{}:0", self.ip)), ("--key-file", self.key.path().into())];
        let mut command = bruit(&["run"]);
        let mut all: Vec<String> = flags.iter().map(|flag| flag.to_string()).collect();
        for (name, value) in defaults {
            if !flags.iter().any(|flag| flag.split('=').next() == Some(name)) {
                all.push(format!("{name}={value}"));
            }
        }
        Node::spawn(Some(self), command.args(with_free_ports(&all)))
    }

    /// Silently drops the packets that arrive on `eth0` and match an nftables expression, such as
    /// `meta l4proto udp`, until [`Host::heal`]. Fragments are judged before they are reassembled.
    pub fn drop_incoming(&self, matching: &str) {
        self.run("nft add table inet faults");
        self.run("nft add chain inet faults in { type filter hook prerouting priority -500 ; }");
        self.run(&format!("nft add rule inet faults in iifname eth0 {matching} counter drop"));
    }

    /// Drops this many in a hundred of the incoming packets, at random.
    pub fn lose(&self, percent: u32) {
        self.drop_incoming(&format!("numgen random mod 100 < {percent}"));
    }

    /// How many packets the rules have dropped.
    pub fn dropped(&self) -> u64 {
        let rules = self.run("nft list ruleset");
        let counts = rules.split("counter packets ").skip(1);
        counts.filter_map(|rest| rest.split(' ').next()?.parse::<u64>().ok()).sum()
    }

    /// Lifts every rule.
    pub fn heal(&self) {
        self.run("nft flush ruleset");
    }

    /// Limits what the host sends to `megabits` a second, behind a queue of 20 ms.
    pub fn limit(&self, megabits: u32) {
        self.shape("eth0", megabits);
    }

    /// The same for what it receives.
    pub fn limit_incoming(&self, megabits: u32) {
        let switch = Self { namespace: self.switch.clone(), ..self.clone() };
        switch.shape(&format!("port{}", self.port), megabits);
    }

    fn shape(&self, device: &str, megabits: u32) {
        self.run(&format!(
            "tc qdisc replace dev {device} root tbf rate {megabits}mbit burst 64kb latency 20ms"
        ));
    }

    /// The bytes that `eth0` has received, headers included.
    pub fn received_bytes(&self) -> u64 {
        let links: serde_json::Value =
            serde_json::from_str(&self.run("ip -json -stats link show eth0")).unwrap();
        links[0]["stats64"]["rx"]["bytes"].as_u64().expect("the link has counters")
    }
}

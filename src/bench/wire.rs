//! What lies between a measured node and its load: loopback, or a veth pair.

use std::fs::File;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::AsRawFd;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, setns, unshare};

use super::options::Common;

pub(super) const INTERFACE: &str = "eth0";
/// From the block set aside for benchmarks. The whole /16 of the load is its own.
const NODE_IP: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
const LOAD_IP: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 1);

/// A network namespace with no name, which lasts while this or a process holds it.
#[derive(Debug)]
pub struct Namespace(File);

impl Namespace {
    /// An empty one. This needs root.
    pub fn create() -> std::io::Result<Self> {
        let make =
            || unshare(CloneFlags::CLONE_NEWNET).map_err(Into::into).and_then(|()| Self::current());
        std::thread::spawn(make).join().expect("the thread does not panic")
    }

    fn current() -> std::io::Result<Self> {
        File::open("/proc/thread-self/ns/net").map(Self)
    }

    /// A path that `ip link ... netns` takes.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }

    /// Runs `action` inside. Sockets, threads and processes that it makes stay there.
    pub fn enter<T>(&self, action: impl FnOnce() -> T) -> T {
        struct Return(Namespace);
        impl Drop for Return {
            fn drop(&mut self) {
                self.0.move_in();
            }
        }
        let _back = Return(Self::current().expect("a thread has a network namespace"));
        self.move_in();
        action()
    }

    fn move_in(&self) {
        setns(&self.0, CloneFlags::CLONE_NEWNET).expect("whoever made a namespace may enter it");
    }

    pub(super) fn run(&self, line: &str) -> Result<()> {
        let (program, words) = line.split_once(' ').unwrap_or((line, ""));
        let output = self.enter(|| Command::new(program).args(words.split(' ')).output());
        let output =
            output.with_context(|| format!("cannot run {program}, which sets up the network"))?;
        ensure!(
            output.status.success(),
            "`{line}` failed: {}",
            String::from_utf8_lossy(&output.stderr).trim()
        );
        Ok(())
    }
}

/// The flag of the benchmarks that can leave loopback.
#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// Run over a veth pair between two new network namespaces, as `--io xdp` does. Needs root
    #[arg(long)]
    pub veth: bool,
}

/// The two ends of a benchmark's network.
#[derive(Debug)]
pub struct Wire {
    /// The measured node's address.
    pub node_ip: IpAddr,
    /// The load's address. Its sockets may bind any address of the same /16.
    pub load_ip: IpAddr,
    node_flags: Vec<String>,
    /// The node's end of the veth pair, if there is one.
    node_side: Option<Namespace>,
}

impl Wire {
    /// Lays the wire that `options` ask for, and puts the calling thread at the load's end for good,
    /// with the threads and processes that it starts from now on.
    pub fn lay(common: &Common, options: &Options) -> Result<Self> {
        let (mut node_flags, is_xdp) = (common.node_flags(), common.io.eq_ignore_ascii_case("xdp"));
        node_flags.extend(is_xdp.then(|| format!("--interface={INTERFACE}")));
        if !options.veth && !is_xdp {
            let loopback = Ipv4Addr::LOCALHOST.into();
            return Ok(Self { node_ip: loopback, load_ip: loopback, node_flags, node_side: None });
        }
        let create = || {
            Namespace::create().context("cannot make a network namespace; a veth pair needs root")
        };
        let (node, load) = (create()?, create()?);
        load.run(&format!(
            "ip link add {INTERFACE} type veth peer name {INTERFACE} netns {}",
            node.path()
        ))?;
        for (side, ip, other) in [(&node, NODE_IP, LOAD_IP), (&load, LOAD_IP, NODE_IP)] {
            // As on most real cards, trains are cut up before they leave and joined as they arrive.
            side.run(&format!(
                "ethtool --offload {INTERFACE} gro on tso off tx-udp-segmentation off"
            ))?;
            side.run(&format!("ip address add {ip} peer {other} dev {INTERFACE}"))?;
            side.run(&format!("ip link set {INTERFACE} up"))?;
            side.run("ip link set lo up")?;
        }
        load.run("ip route add local 198.19.0.0/16 dev lo")?;
        node.run(&format!("ip route add 198.19.0.0/16 via {LOAD_IP} dev {INTERFACE} onlink"))?;
        load.move_in();
        Ok(Self {
            node_ip: NODE_IP.into(),
            load_ip: LOAD_IP.into(),
            node_flags,
            node_side: Some(node),
        })
    }

    /// The flags that give the measured node its backend.
    pub fn node_flags(&self) -> Vec<String> {
        self.node_flags.clone()
    }

    /// Runs `action` at the node's end: to start the node, or to reach its loopback ports.
    pub fn at_node<T>(&self, action: impl FnOnce() -> T) -> T {
        match &self.node_side {
            Some(namespace) => namespace.enter(action),
            None => action(),
        }
    }
}

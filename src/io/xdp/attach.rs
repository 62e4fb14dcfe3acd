//! Attaches the filter to an interface, and shares out its queues among the shards.

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use super::echo::Witnesses;
use super::filter::Filter;
use super::handover::Handover;
use super::mode::{Mode, SINGLE_PAGE_MTU, ZeroCopyObstacle};
use super::netlink::{self, Link};
use super::queue::Queue;
use super::routes::Watcher;
use super::{Share, XdpDescription, bpf, interface, unavailable};
use crate::io::socket::while_busy;
use crate::io::{Config, Error, SocketId, Udp, Waker};

/// What a node's shards share. When the last lets go, the program leaves the interface.
pub(super) struct Attachment {
    _link: OwnedFd,
    pub interface: u32,
    pub filter: Filter,
    pub watcher: Watcher,
    pub ports: Vec<Port>,
    pub description: XdpDescription,
}

/// The sockets that are bound to one address.
pub(super) struct Port {
    address: SocketAddr,
    steered: bool,
    /// Each with its shard.
    sockets: Vec<(usize, SocketId)>,
}

impl Port {
    #[inline]
    pub fn takes(&self, to: SocketAddr) -> bool {
        let ip = self.address.ip();
        self.address.port() == to.port()
            && (ip == to.ip() || ip.is_unspecified() && (ip.is_ipv6() || to.is_ipv4()))
    }

    /// The socket for a datagram that starts with `first_byte` and has reached shard `here`.
    #[inline]
    pub fn choose(&self, first_byte: u8, here: usize) -> (usize, SocketId) {
        match self.sockets.iter().find(|(shard, _)| *shard == here) {
            Some(&local) if !self.steered => local,
            _ => self.sockets[usize::from(first_byte) % self.sockets.len()],
        }
    }
}

/// Sets AF_XDP up for shards that have these sockets and wakers.
pub(in crate::io) fn attach(
    config: &Config,
    shards: &[(&[Udp], Waker)],
) -> Result<Vec<Share>, Error> {
    let Some(name) = &config.interface else {
        return Err(unavailable("no interface is named", "add --interface NAME"));
    };
    let (link, all) = interface::find(name)?;
    interface::check_fit(&link, &all)?;
    let list_links =
        || netlink::links_over(link.index).map_err(Error::during("list the network interfaces"));
    let ports = gather_ports(shards);
    let endpoints = endpoints(&ports, &list_links()?);
    if endpoints.is_empty() {
        let reason = format!("the node listens on no address that {name} carries");
        return Err(unavailable(reason, "give --listen or --dht such an address"));
    }

    let queue_count = interface::receive_queues(&link);
    let (longest, jumbo) = (Mode::Copy.longest_frame(link.mtu), link.mtu > SINGLE_PAGE_MTU);
    let filter = Filter::load(link.index, &endpoints, queue_count, longest, jumbo)
        .map_err(refused(format!("load the program for {name}")))?;
    let witnesses = config.xdp_zero_copy.then(|| Witnesses::find(link.index));
    // The program goes on first, since some drivers offer zero-copy mode only once they have one.
    let attached =
        attach_program(&filter, &link).map_err(refused(format!("attach the program to {name}")))?;
    let native = !list_links()?.iter().any(|link| link.generic_xdp);
    let open = |mode| {
        let open = |number| {
            Queue::open(&link, number, mode, &filter)
                .map_err(refused(format!("open queue {number} of {name}")))
        };
        (0..queue_count).map(open).collect::<Result<Vec<_>, _>>()
    };
    let has_zero_copy = native && interface::has_zero_copy(&link) != Some(false);
    let proven = witnesses.filter(|_| has_zero_copy).and_then(|witnesses| {
        let obstacle = match ZeroCopyObstacle::of_mtu(link.mtu) {
            Some(obstacle) => obstacle,
            None => {
                let refused = |reason: &Error| tracing::info!(%reason, "AF_XDP is in copy mode");
                let queues = open(Mode::ZeroCopy).inspect_err(refused).ok()?;
                let Some(obstacle) = ZeroCopyObstacle::of_echo(&witnesses) else {
                    return Some(queues);
                };
                obstacle
            }
        };
        tracing::info!(reason = %obstacle, fix = obstacle.fix(), "AF_XDP is in copy mode");
        None
    });
    let zero_copy = proven.is_some();
    let mut queues: Vec<Vec<Queue>> = shards.iter().map(|_| Vec::new()).collect();
    for (number, queue) in proven.map_or_else(|| open(Mode::Copy), Ok)?.into_iter().enumerate() {
        if config.xdp_busy_poll {
            queue.enable_busy_poll().map_err(refused(format!("busy-poll {name}")))?;
        }
        queues[number % shards.len()].push(queue);
    }

    let description = XdpDescription {
        interface: name.clone(),
        queues: queue_count,
        zero_copy,
        native,
        busy_poll: config.xdp_busy_poll,
    };
    let watcher = Watcher::start(link.index).map_err(Error::during("read the routing tables"))?;
    let attachment =
        Attachment { _link: attached, interface: link.index, filter, watcher, ports, description };
    let attachment = Arc::new(attachment);
    let wakers: Vec<Waker> = shards.iter().map(|(_, waker)| waker.clone()).collect();
    let handovers = Handover::mesh(&wakers, shards.len().min(queue_count as usize));
    let share = |(shard, (queues, handover))| Share {
        shard,
        queues,
        handover,
        attachment: attachment.clone(),
    };
    Ok(queues.into_iter().zip(handovers).enumerate().map(share).collect())
}

/// Many drivers have no XDP at a jumbo MTU. The network stack then runs the program.
fn attach_program(filter: &Filter, link: &Link) -> io::Result<OwnedFd> {
    let attach = |generic| {
        while_busy(Duration::from_secs(1), || bpf::attach(&filter.program, link.index, generic))
    };
    attach(false).or_else(|cause| match cause.raw_os_error() {
        Some(libc::EINVAL | libc::EOPNOTSUPP | libc::ERANGE) if link.mtu > 1500 => {
            let attached = attach(true)?;
            tracing::warn!(
                mtu = link.mtu,
                fix = "lower the MTU, or use --io auto",
                "the driver has no XDP at this MTU, so AF_XDP is in generic mode and gains little"
            );
            Ok(attached)
        }
        _ => Err(cause),
    })
}

fn gather_ports(shards: &[(&[Udp], Waker)]) -> Vec<Port> {
    let mut ports: Vec<Port> = Vec::new();
    for (shard, (sockets, _)) in shards.iter().enumerate() {
        for (id, udp) in (0..).map(SocketId).zip(*sockets) {
            let address = udp.local_addr();
            match ports.iter_mut().find(|port| port.address == address) {
                Some(port) => port.sockets.push((shard, id)),
                None => {
                    ports.push(Port { address, steered: udp.steered, sockets: vec![(shard, id)] })
                }
            }
        }
    }
    ports
}

/// The addresses for the filter to take, each with its VLAN id. They are only those of the links
/// themselves, so a socket on loopback stays out of the network's reach.
fn endpoints(ports: &[Port], links: &[Link]) -> Vec<(SocketAddr, u16)> {
    let mut endpoints = Vec::new();
    for (link, (ip, _)) in
        links.iter().flat_map(|link| link.addresses.iter().map(move |it| (link, it)))
    {
        for port in ports {
            let address = SocketAddr::new(*ip, port.address.port());
            // Hardware may strip the tag before the program sees the frame.
            let vlans = std::iter::once(0).chain(link.vlan);
            endpoints.extend(vlans.filter(|_| port.takes(address)).map(|vlan| (address, vlan)));
        }
    }
    endpoints
}

/// Names the likely cause of a failure in `step`, and its fix.
fn refused(step: String) -> impl FnOnce(io::Error) -> Error {
    move |cause| {
        let fix = match cause.raw_os_error() {
            Some(libc::EPERM | libc::EACCES) => {
                "grant CAP_BPF, CAP_NET_ADMIN, CAP_NET_RAW and CAP_IPC_LOCK"
            }
            Some(libc::ENOBUFS | libc::ENOMEM) => {
                "grant CAP_IPC_LOCK, or raise the locked-memory limit (ulimit -l)"
            }
            Some(libc::EBUSY | libc::EEXIST) => {
                "stop the other program that uses XDP on the interface"
            }
            Some(libc::EAFNOSUPPORT) => {
                "allow AF_XDP sockets, on a kernel built with CONFIG_XDP_SOCKETS"
            }
            _ => {
                "it needs Linux 6.1 or later, and an MTU and queue count at which the driver supports XDP"
            }
        };
        unavailable(format!("cannot {step}: {cause}"), fix)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_filter_takes_only_addresses_that_are_both_bound_and_on_the_interface() {
        let port = |text: &str| Port {
            address: text.parse().unwrap(),
            steered: false,
            sockets: Vec::new(),
        };
        let link = |vlan, ip: &str| Link {
            vlan,
            addresses: vec![(ip.parse().unwrap(), 24)],
            ..Link::default()
        };
        let ports = ["127.0.0.1:1", "0.0.0.0:2", "[::]:3", "10.0.0.1:4", "10.9.9.9:5"].map(port);
        let links = [link(None, "10.0.0.1"), link(Some(7), "fd00::1")];
        let found = endpoints(&ports, &links)
            .into_iter()
            .map(|(address, vlan)| format!("{address} {vlan}"));
        let expected =
            ["10.0.0.1:2 0", "10.0.0.1:3 0", "10.0.0.1:4 0", "[fd00::1]:3 0", "[fd00::1]:3 7"];
        assert_eq!(found.collect::<Vec<_>>(), expected);
    }
}

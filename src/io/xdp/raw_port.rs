//! One UDP port of many addresses, on AF_XDP alone: what a load generator needs to outrun a node.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use super::filter::Filter;
use super::frame::{self, Path};
use super::mode::Mode;
use super::netlink::Mac;
use super::queue::Queue;
use super::routes::Tables;
use super::{bpf, interface};
use crate::io::Error;

/// It uses the interface's first queue, and talks to one host that the kernel has already reached.
pub(crate) struct RawPort {
    _link: OwnedFd,
    _filter: Filter,
    queue: Queue,
    macs: [Mac; 2],
    port: u16,
}

impl RawPort {
    pub fn open(interface: &str, ips: &[IpAddr], port: u16, peer: IpAddr) -> Result<Self, Error> {
        let (link, _) = interface::find(interface)?;
        let open = || {
            let mut tables = Tables::default();
            tables.refresh(link.index, true)?;
            let (route, neighbour) = tables.next_hop(peer).ok_or(io::ErrorKind::HostUnreachable)?;
            let endpoints: Vec<_> = ips.iter().map(|&ip| (SocketAddr::new(ip, port), 0)).collect();
            let longest = Mode::Copy.longest_frame(link.mtu);
            let filter = Filter::load(link.index, &endpoints, 1, longest, false)?;
            let _link = bpf::attach(&filter.program, link.index, false)?;
            let queue = Queue::open(&link, 0, Mode::Copy, &filter)?;
            io::Result::Ok(Self {
                _link,
                _filter: filter,
                queue,
                macs: [neighbour.mac, route.mac],
                port,
            })
        };
        open().map_err(Error::during("set up AF_XDP for the load"))
    }

    /// Queues a datagram that fits the MTU. It is lost if no frame is free.
    pub fn send(&mut self, from: IpAddr, to: SocketAddr, payload: &[u8]) {
        let path = Path { macs: self.macs, vlan: None, from: SocketAddr::new(from, self.port), to };
        self.queue.push(|frame| path.write(payload, frame));
    }

    /// Sends what is queued.
    pub fn flush(&mut self) {
        self.queue.flush();
    }

    /// Lends `visit` some of the datagrams that have arrived, each with its sender.
    pub fn receive(&mut self, mut visit: impl FnMut(SocketAddr, &[u8])) {
        self.queue.receive(|frame| {
            if let Ok(datagram) = frame::parse(frame) {
                visit(datagram.from, &frame[datagram.payload]);
            }
        });
    }
}

impl AsFd for RawPort {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.queue.socket.as_fd()
    }
}

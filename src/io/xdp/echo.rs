//! Proves that an interface still receives frames of its full MTU, by pinging its neighbours.

use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::num::NonZero;
use std::time::{Duration, Instant};

use socket2::{Domain, Protocol, Socket, Type};

use super::netlink;
use super::routes::Tables;
use crate::io::socket::set_option;

const MAX_WITNESSES: usize = 4;
/// Attaching a program resets many devices, which then negotiate their link afresh.
const LINK_PATIENCE: Duration = Duration::from_secs(10);
const ANSWER_PATIENCE: Duration = Duration::from_secs(3);
const ROUND: Duration = Duration::from_millis(200);

/// A few hosts on an interface's own network, gateways first.
pub(super) struct Witnesses {
    interface: u32,
    hosts: Vec<Witness>,
}

struct Witness {
    socket: Socket,
    address: SocketAddr,
    request: Vec<u8>,
}

impl Witnesses {
    /// Call it before attaching a program: a device that resets loses its neighbours.
    pub fn find(interface: u32) -> io::Result<Self> {
        let mut links = netlink::links_over(interface)?;
        links.retain(|link| !link.addresses.is_empty());
        let mtu = links.iter().map(|link| link.mtu).max().unwrap_or(0);
        let mut tables = Tables::default();
        tables.refresh(interface, true)?;
        let mut hosts = tables.adjacent_hosts();
        hosts.retain(|(index, _)| links.iter().any(|it| it.index == *index && it.mtu == mtu));
        let hosts = hosts.into_iter().take(MAX_WITNESSES);
        let hosts = hosts.map(|(link, ip)| Witness::new(link, ip, mtu));
        Ok(Self { interface, hosts: hosts.collect::<io::Result<_>>()? })
    }

    /// Whether any of them echoes a packet of the full MTU.
    pub fn echo_full_size(&self) -> io::Result<bool> {
        if self.hosts.is_empty() {
            return Ok(false);
        }
        let start = Instant::now();
        let mut deadline = start + ANSWER_PATIENCE;
        while Instant::now() < deadline {
            for host in &self.hosts {
                // A send fails while the link is down, and the next round repeats it.
                let _ = host.socket.send_to(&host.request, &host.address.into());
            }
            std::thread::sleep(ROUND);
            if self.hosts.iter().any(Witness::has_answered) {
                return Ok(true);
            }
            let is_down = netlink::links_over(self.interface)?.iter().all(|link| !link.running);
            if is_down && start.elapsed() < LINK_PATIENCE {
                deadline = Instant::now() + ANSWER_PATIENCE;
            }
        }
        Ok(false)
    }
}

impl Witness {
    fn new(link: u32, ip: IpAddr, mtu: usize) -> io::Result<Self> {
        let id: u16 = rand::random_range(..0x8000);
        let (socket, address, header, kind) = match ip {
            IpAddr::V4(ip) => {
                let socket = Socket::new(Domain::IPV4, Type::RAW, Some(Protocol::ICMPV4))?;
                let whole = libc::IP_PMTUDISC_PROBE;
                set_option(&socket, libc::IPPROTO_IP, libc::IP_MTU_DISCOVER, whole)?;
                (socket, SocketAddr::from((ip, 0)), 20, 0x0800)
            }
            IpAddr::V6(ip) => {
                let socket = Socket::new(Domain::IPV6, Type::RAW, Some(Protocol::ICMPV6))?;
                set_option(&socket, libc::IPPROTO_IPV6, libc::IPV6_DONTFRAG, 1)?;
                (socket, SocketAddrV6::new(ip, 0, 0, link).into(), 40, 0x8000)
            }
        };
        socket.bind_device_by_index_v4(NonZero::new(link))?;
        socket.set_nonblocking(true)?;
        // All else is zero, so this is ICMP's whole checksum. The kernel works out ICMPv6's.
        let mut request = [kind, !(kind + id), id].map(u16::to_be_bytes).concat();
        request.resize(mtu.saturating_sub(header).max(8), 0);
        Ok(Self { socket, address, request })
    }

    fn has_answered(&self) -> bool {
        // Only IPv4 hands over the IP header.
        let (skip, reply) = if self.address.is_ipv4() { (20, 0) } else { (0, 129) };
        let mut packet = vec![0; skip + self.request.len()];
        // The socket also gets the link's other ICMP, of which there may be no end.
        let verdicts = std::iter::from_fn(|| {
            let len = (&self.socket).read(&mut packet).ok()?;
            let icmp = &packet[skip.min(len)..len];
            Some(icmp.first() == Some(&reply) && icmp.get(4..) == self.request.get(4..))
        });
        verdicts.take(1024).any(|is_echo| is_echo)
    }
}

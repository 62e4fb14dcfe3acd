//! A copy of the kernel's routes and neighbours, kept current by a thread of its own.
//!
//! It answers only for plain unicast routes over one interface. Whatever else the kernel can do
//! (other interfaces, multipath, tunnels, policy rules, address resolution) is left to the kernel.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use ahash::RandomState;
use hashbrown::HashMap;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::socket::{NetlinkAddr, bind};
use socket2::Socket;
use zerocopy::FromBytes;

use super::netlink::{self, Attributes, Link, Mac};

const ROUTE_VIA: u16 = 18;
const ROUTE_ENCAPSULATION: u16 = 22;
const METRIC_MTU: u16 = 2;
const RULE_PRIORITY: u16 = 6;
const DEAD_NEXT_HOP: u32 = 1;

/// An address as a number, with IPv4 mapped.
#[inline]
pub(super) fn bits(ip: IpAddr) -> u128 {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().to_bits(),
        IpAddr::V6(ip) => ip.to_bits(),
    }
}

fn mask(ip: IpAddr, prefix_len: u8) -> u128 {
    let host_bits = if ip.is_ipv4() { 32u8 } else { 128 }.saturating_sub(prefix_len);
    u128::MAX.checked_shl(host_bits.into()).unwrap_or(0)
}

/// A way out through the interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Route {
    link: u32,
    gateway: Option<IpAddr>,
    /// What the kernel would give a socket that is bound to no address, where that is certain.
    pub source: Option<IpAddr>,
    pub mac: Mac,
    pub vlan: Option<u16>,
    pub mtu: usize,
}

/// `struct rtmsg`, which `struct fib_rule_hdr` matches.
#[derive(FromBytes)]
#[repr(C)]
struct RouteHeader {
    family: u8,
    prefix_len: u8,
    source_len: u8,
    tos: u8,
    table: u8,
    _protocol_and_scope: [u8; 2],
    kind: u8,
    flags: u32,
}

impl RouteHeader {
    /// The address that stands for any in its family, if that is IPv4 or IPv6.
    fn any_address(&self) -> Option<IpAddr> {
        match self.family.into() {
            libc::AF_INET => Some([0u8; 4].into()),
            libc::AF_INET6 => Some([0u8; 16].into()),
            _ => None,
        }
    }
}

/// The routes of one prefix length, each with its rank. `None` is one for the kernel to follow.
type Level = (u128, HashMap<u128, (u64, Option<Route>), RandomState>);

/// For IPv4 and IPv6, the levels from the longest prefix to the shortest.
#[derive(Default)]
struct Routes([Vec<Level>; 2]);

impl Routes {
    fn read(links: &[Link]) -> io::Result<Self> {
        let mut routes = Self::default();
        netlink::dump(libc::RTM_GETROUTE, |header: RouteHeader, attributes| {
            let Some(any) = header.any_address() else { return };
            let metric = u64::from(attributes.get::<u32>(libc::RTA_PRIORITY).unwrap_or(0));
            let (rank, route) = match header.table {
                _ if header.flags & libc::RTM_F_CLONED != 0 => return,
                libc::RT_TABLE_LOCAL => (0, None),
                libc::RT_TABLE_MAIN => (1 + metric, plain_route(&header, attributes, links)),
                _ => return,
            };
            let prefix = attributes.ip(libc::RTA_DST).unwrap_or(any);
            routes.insert(prefix, header.prefix_len, rank, route);
        })?;
        let rules = netlink::dump(libc::RTM_GETRULE, |header: RouteHeader, attributes| {
            let priority = attributes.get::<u32>(RULE_PRIORITY).unwrap_or(0);
            let standard = matches!(
                (priority, header.table),
                (0, libc::RT_TABLE_LOCAL)
                    | (32_766, libc::RT_TABLE_MAIN)
                    | (32_767, libc::RT_TABLE_DEFAULT)
            );
            if let Some(any) = header.any_address().filter(|_| !standard) {
                routes.0[usize::from(any.is_ipv6())].clear();
            }
        });
        match rules {
            // A kernel built without policy routing has no rules to list.
            Err(error) if error.raw_os_error() != Some(libc::EOPNOTSUPP) => Err(error),
            _ => Ok(routes),
        }
    }

    fn insert(&mut self, prefix: IpAddr, prefix_len: u8, rank: u64, route: Option<Route>) {
        let (levels, mask) = (&mut self.0[usize::from(prefix.is_ipv6())], mask(prefix, prefix_len));
        let at = levels.binary_search_by(|(other, _)| mask.cmp(other)).unwrap_or_else(|at| {
            levels.insert(at, (mask, HashMap::default()));
            at
        });
        let best = levels[at].1.entry(bits(prefix) & mask).or_insert((rank, route));
        if rank < best.0 {
            *best = (rank, route);
        }
    }

    #[inline]
    fn find(&self, to: IpAddr) -> Option<&Route> {
        let mut levels = self.0[usize::from(to.is_ipv6())].iter();
        levels.find_map(|(mask, level)| level.get(&(bits(to) & mask)))?.1.as_ref()
    }
}

fn plain_route(header: &RouteHeader, attributes: Attributes<'_>, links: &[Link]) -> Option<Route> {
    let special = [ROUTE_VIA, ROUTE_ENCAPSULATION].iter().any(|&it| attributes.bytes(it).is_some());
    let selective = header.source_len != 0 || header.tos != 0;
    if header.kind != libc::RTN_UNICAST || header.flags & DEAD_NEXT_HOP != 0 || special || selective
    {
        return None;
    }
    let index: u32 = attributes.get(libc::RTA_OIF)?;
    let link = links.iter().find(|link| link.index == index && link.running)?;
    let gateway = attributes.ip(libc::RTA_GATEWAY);
    let is_ipv4 = header.any_address()?.is_ipv4();
    let own: Vec<_> = link.addresses.iter().filter(|(ip, _)| ip.is_ipv4() == is_ipv4).collect();
    let beside_gateway = |&&(ip, len): &&(IpAddr, u8)| {
        is_ipv4 && gateway.is_some_and(|gateway| (bits(gateway) ^ bits(ip)) & mask(ip, len) == 0)
    };
    let chosen = own.iter().copied().find(|it| own.len() == 1 || beside_gateway(it));
    let route_mtu = attributes.nested(libc::RTA_METRICS).get::<u32>(METRIC_MTU);
    Some(Route {
        link: index,
        gateway,
        source: attributes.ip(libc::RTA_PREFSRC).or(chosen.map(|&(ip, _)| ip)),
        mac: link.mac?,
        vlan: link.vlan,
        mtu: route_mtu.map_or(link.mtu, |mtu| link.mtu.min(mtu as usize)),
    })
}

pub(super) struct Neighbour {
    pub mac: Mac,
    stale: AtomicBool,
}

impl Neighbour {
    /// Says yes once for each time that the entry goes stale. The kernel confirms only those
    /// neighbours that it sends to itself.
    #[inline]
    pub fn needs_confirming(&self) -> bool {
        self.stale.load(Ordering::Relaxed) && self.stale.swap(false, Ordering::Relaxed)
    }
}

type Neighbours = HashMap<(u32, u128), Neighbour, RandomState>;

fn read_neighbours() -> io::Result<Neighbours> {
    /// `struct ndmsg`.
    #[derive(FromBytes)]
    #[repr(C)]
    struct Header {
        _family: u32,
        link: u32,
        state: u16,
        _flags_and_kind: u16,
    }
    use libc::{NUD_DELAY, NUD_PERMANENT, NUD_PROBE, NUD_REACHABLE, NUD_STALE};
    let mut neighbours = Neighbours::default();
    netlink::dump(libc::RTM_GETNEIGH, |header: Header, attributes| {
        if header.state & (NUD_PERMANENT | NUD_REACHABLE | NUD_STALE | NUD_DELAY | NUD_PROBE) != 0
            && let Some(ip) = attributes.ip(libc::NDA_DST)
            && let Some(mac) = attributes.get(libc::NDA_LLADDR)
        {
            let stale = AtomicBool::new(header.state == NUD_STALE);
            neighbours.insert((header.link, bits(ip)), Neighbour { mac, stale });
        }
    })?;
    Ok(neighbours)
}

/// The tables at one moment. Empty ones send everything through the kernel.
#[derive(Clone, Default)]
pub(super) struct Tables {
    version: u64,
    routes: Arc<Routes>,
    neighbours: Arc<Neighbours>,
}

impl Tables {
    /// Where to send a frame for `to`, unless that is for the kernel to work out.
    #[inline]
    pub fn next_hop(&self, to: IpAddr) -> Option<(&Route, &Neighbour)> {
        let route = self.routes.find(to)?;
        Some((route, self.neighbours.get(&(route.link, bits(route.gateway.unwrap_or(to))))?))
    }

    /// The gateways, and then the other known neighbours, each with its link.
    pub fn adjacent_hosts(&self) -> Vec<(u32, IpAddr)> {
        let routes = self.routes.0.iter().flatten().flat_map(|(_, level)| level.values());
        let gateway =
            |(_, route): &(u64, Option<Route>)| route.and_then(|it| Some((it.link, it.gateway?)));
        let gateways: BTreeSet<_> = routes.filter_map(gateway).collect();
        let neighbours = self.neighbours.keys();
        let others = neighbours.map(|&(link, ip)| (link, Ipv6Addr::from_bits(ip).to_canonical()));
        gateways.iter().copied().chain(others.filter(|host| !gateways.contains(host))).collect()
    }

    pub fn refresh(&mut self, interface: u32, routes_too: bool) -> io::Result<()> {
        self.version += 1;
        if routes_too {
            self.routes = Routes::read(&netlink::links_over(interface)?)?.into();
        }
        self.neighbours = read_neighbours()?.into();
        Ok(())
    }
}

struct Published {
    tables: Mutex<Tables>,
    version: AtomicU64,
    stop: EventFd,
}

/// Follows the kernel's changes until it is dropped.
pub(super) struct Watcher {
    published: Arc<Published>,
    thread: Option<JoinHandle<()>>,
}

impl Watcher {
    pub fn start(interface: u32) -> io::Result<Self> {
        let groups = [
            libc::RTNLGRP_LINK,
            libc::RTNLGRP_NEIGH,
            libc::RTNLGRP_IPV4_IFADDR,
            libc::RTNLGRP_IPV4_ROUTE,
            libc::RTNLGRP_IPV4_RULE,
            libc::RTNLGRP_IPV6_IFADDR,
            libc::RTNLGRP_IPV6_ROUTE,
            libc::RTNLGRP_IPV6_RULE,
        ];
        // Subscribing comes first, so that no change falls between it and the first copy.
        let changes = netlink::open()?;
        changes.set_nonblocking(true)?;
        let groups = groups.iter().map(|group| 1 << (group - 1)).sum();
        bind(changes.as_raw_fd(), &NetlinkAddr::new(0, groups))?;
        let mut tables = Tables::default();
        tables.refresh(interface, true)?;
        let published = Arc::new(Published {
            version: tables.version.into(),
            tables: tables.clone().into(),
            stop: EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?,
        });
        let shared = published.clone();
        let thread = std::thread::Builder::new()
            .name("bruit-routes".to_owned())
            .spawn(move || follow(interface, &changes, tables, &shared))?;
        Ok(Self { published, thread: Some(thread) })
    }

    /// Brings a shard's copy up to date. It costs one load when nothing has changed.
    #[inline]
    pub fn update(&self, tables: &mut Tables) {
        if self.published.version.load(Ordering::Acquire) != tables.version
            && let Ok(latest) = self.published.tables.try_lock()
        {
            tables.clone_from(&latest);
        }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        if let (Ok(_), Some(thread)) = (self.published.stop.write(1), self.thread.take()) {
            let _ = thread.join();
        }
    }
}

fn follow(interface: u32, mut changes: &Socket, mut tables: Tables, published: &Published) {
    const RETRY_MILLISECONDS: u16 = 1000;
    let mut buffer = vec![0; 64 << 10];
    let mut failed = false;
    loop {
        let mut fds =
            [published.stop.as_fd(), changes.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let timeout = if failed { RETRY_MILLISECONDS.into() } else { PollTimeout::NONE };
        if poll(&mut fds, timeout).is_ok() && fds[0].any() == Some(true) {
            return;
        }
        let mut routes_too = failed;
        loop {
            routes_too |= match changes.read(&mut buffer) {
                Ok(len) => netlink::messages(&buffer[..len]).any(|(header, _)| {
                    !matches!(header.kind, libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH)
                }),
                // Some notices were lost.
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => true,
                Err(_) => break,
            };
        }
        let start = Instant::now();
        failed = tables.refresh(interface, routes_too).is_err();
        if failed {
            tables = Tables { version: tables.version, ..Tables::default() };
        }
        if let Ok(mut latest) = published.tables.lock() {
            latest.clone_from(&tables);
        }
        published.version.store(tables.version, Ordering::Release);
        // However large and busy the tables, copying them takes a fifth of a core at most.
        std::thread::sleep((start.elapsed() * 4).min(Duration::from_secs(5)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_prefix_wins_and_then_the_lowest_metric() {
        let ip = |text: &str| text.parse::<IpAddr>().unwrap();
        let by = |link| {
            Some(Route { link, gateway: None, source: None, mac: [0; 6], vlan: None, mtu: 0 })
        };
        let mut routes = Routes::default();
        routes.insert(ip("10.1.0.0"), 16, 9, by(1));
        routes.insert(ip("0.0.0.0"), 0, 1, by(2));
        routes.insert(ip("10.1.2.3"), 32, 0, None);
        routes.insert(ip("10.1.0.0"), 16, 5, by(3));
        routes.insert(ip("10.1.0.0"), 16, 7, by(4));
        routes.insert(ip("fd00::"), 8, 1, by(5));
        for (to, link) in [
            ("10.1.255.255", Some(3)),
            ("10.2.0.0", Some(2)),
            ("10.1.2.3", None),
            ("fdff::1", Some(5)),
            ("2001:db8::1", None),
        ] {
            assert_eq!(routes.find(ip(to)).map(|route| route.link), link, "{to}");
        }
    }
}

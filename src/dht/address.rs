//! Addresses: their compact form, their family, and how far they reach.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::{Index, IndexMut};

/// IPv4 and IPv6 are two DHTs, each with its own table and peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    V4,
    V6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    #[inline]
    pub fn of(address: SocketAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    /// The length of a compact address and port.
    #[inline]
    pub fn peer_len(self) -> usize {
        [6, 18][self]
    }

    /// The length of a compact id, address and port.
    #[inline]
    pub fn node_len(self) -> usize {
        20 + self.peer_len()
    }
}

impl<T> Index<Family> for [T; 2] {
    type Output = T;

    #[inline]
    fn index(&self, family: Family) -> &T {
        &self[family as usize]
    }
}

impl<T> IndexMut<Family> for [T; 2] {
    #[inline]
    fn index_mut(&mut self, family: Family) -> &mut T {
        &mut self[family as usize]
    }
}

/// Lends `address` in its compact form: the IP address, then the port.
#[inline(always)]
pub(super) fn with_compact<T>(address: SocketAddr, take: impl FnOnce(&[u8]) -> T) -> T {
    let [high, low] = address.port().to_be_bytes();
    match address.ip() {
        IpAddr::V4(ip) => {
            let [a, b, c, d] = ip.octets();
            take(&[a, b, c, d, high, low])
        }
        IpAddr::V6(ip) => {
            let mut bytes = [0; 18];
            bytes[..16].copy_from_slice(&ip.octets());
            bytes[16..].copy_from_slice(&[high, low]);
            take(&bytes)
        }
    }
}

pub(super) fn from_compact(bytes: &[u8]) -> Option<SocketAddr> {
    let (ip, port) = bytes.split_last_chunk()?;
    let ip = match <[u8; 4]>::try_from(ip) {
        Ok(v4) => IpAddr::from(v4),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(ip).ok()?),
    };
    Some(SocketAddr::new(ip, u16::from_be_bytes(*port)))
}

/// From where an address can be reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Scope {
    Host,
    Private,
    Global,
}

impl Scope {
    pub fn of(ip: IpAddr) -> Self {
        match ip {
            _ if ip.is_loopback() => Self::Host,
            IpAddr::V4(ip) if ip.is_private() || ip.is_link_local() => Self::Private,
            IpAddr::V6(ip) if ip.is_unique_local() || ip.is_unicast_link_local() => Self::Private,
            _ => Self::Global,
        }
    }
}

/// Whether `address` names one socket.
#[inline]
pub(super) fn is_unicast(address: SocketAddr) -> bool {
    let ip = address.ip();
    let special = match ip {
        IpAddr::V4(ip) => ip.is_broadcast() || ip.octets()[0] == 0,
        IpAddr::V6(ip) => ip.is_unspecified() || ip.to_ipv4_mapped().is_some(),
    };
    address.port() != 0 && !special && !ip.is_multicast()
}

/// Whether to act on an address that `referrer` names. A stranger may not aim this node at its own
/// host or private network.
pub(super) fn may_follow(address: SocketAddr, referrer: SocketAddr) -> bool {
    let link_local = matches!(address.ip(), IpAddr::V4(ip) if ip.is_link_local());
    let same_link = matches!(referrer.ip(), IpAddr::V4(ip) if ip.is_link_local());
    is_unicast(address)
        && Scope::of(address.ip()) >= Scope::of(referrer.ip())
        && (same_link || !link_local)
}

/// What one party can be assumed to hold: an IPv4 address, or a global IPv6 /64.
#[inline]
pub(super) fn owner(ip: IpAddr) -> IpAddr {
    match ip {
        IpAddr::V6(v6) if Scope::of(ip) == Scope::Global => {
            Ipv6Addr::from_bits(v6.to_bits() >> 64 << 64).into()
        }
        _ => ip,
    }
}

/// The IPv4 /24 or IPv6 /48 around `ip`.
pub(super) fn network(ip: IpAddr) -> IpAddr {
    match ip {
        IpAddr::V4(ip) => Ipv4Addr::from_bits(ip.to_bits() >> 8 << 8).into(),
        IpAddr::V6(ip) => Ipv6Addr::from_bits(ip.to_bits() >> 80 << 80).into(),
    }
}

/// What a table or a lookup holds at most one of. Nodes on this very host are told apart by port,
/// so that a whole network can be tried out on one machine.
pub(super) fn seat(address: SocketAddr) -> SocketAddr {
    let ip = address.ip();
    let localhost = ip == Ipv4Addr::LOCALHOST || ip == Ipv6Addr::LOCALHOST;
    SocketAddr::new(owner(ip), if localhost { address.port() } else { 0 })
}

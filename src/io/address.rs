//! Socket addresses as the kernel writes them. Above this layer no address is IPv4-mapped.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use zerocopy::network_endian::U16;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

/// A `sockaddr_in6`, or a `sockaddr_in` with spare room after it.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct RawAddress {
    family: u16,
    port: U16,
    /// The flow label, in a `sockaddr_in6`.
    ipv4: [u8; 4],
    ipv6: [u8; 16],
    scope: u32,
}

impl RawAddress {
    pub const LEN: u32 = size_of::<Self>() as u32;

    /// Linux takes a `sockaddr_in` on a dual-stack UDP socket too, so IPv4 is never mapped.
    #[inline]
    pub fn new(address: SocketAddr) -> Self {
        let blank = Self { port: address.port().into(), ..Self::new_zeroed() };
        match canonical(address) {
            SocketAddr::V4(v4) => {
                Self { family: libc::AF_INET as u16, ipv4: v4.ip().octets(), ..blank }
            }
            SocketAddr::V6(v6) => {
                let (ipv6, scope) = (v6.ip().octets(), v6.scope_id());
                Self { family: libc::AF_INET6 as u16, ipv6, scope, ..blank }
            }
        }
    }

    /// The address whose first bytes are `name`.
    #[inline]
    pub fn from_prefix(name: &[u8]) -> Self {
        let mut address = Self::new_zeroed();
        let len = name.len().min(size_of::<Self>());
        address.as_mut_bytes()[..len].copy_from_slice(&name[..len]);
        address
    }

    #[inline]
    pub fn get(&self) -> SocketAddr {
        if self.family == libc::AF_INET as u16 {
            return (Ipv4Addr::from(self.ipv4), self.port.get()).into();
        }
        let ip = Ipv6Addr::from(self.ipv6);
        canonical(SocketAddrV6::new(ip, self.port.get(), 0, self.scope).into())
    }
}

/// `address`, as plain IPv4 if it is IPv4-mapped.
#[inline]
pub(super) fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

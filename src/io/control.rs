//! The control messages of UDP sends and receives: segment sizes and local addresses.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use libc::{IP_PKTINFO, IPV6_PKTINFO, SOL_IP, SOL_IPV6, SOL_UDP, UDP_GRO, UDP_SEGMENT};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// `struct cmsghdr`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    len: usize,
    level: i32,
    kind: i32,
}

/// Room for a segment size and an IPv6 address.
pub(super) const CONTROL_BYTES: usize = 64;

/// What goes with a train, besides its payload and its peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Control {
    /// `None` for a single datagram.
    pub segment_size: Option<usize>,
    /// The address of this host that it reached, or should leave from.
    pub local: Option<IpAddr>,
}

impl Control {
    /// Reads what the kernel wrote for a receive.
    #[inline]
    pub fn read(mut bytes: &[u8]) -> Self {
        let mut control = Self::default();
        while let Ok((header, value)) = Header::read_from_prefix(bytes) {
            match (header.level, header.kind) {
                (SOL_UDP, UDP_GRO) => {
                    let size = value.first_chunk().map(|size| u32::from_ne_bytes(*size) as usize);
                    control.segment_size = size.filter(|&size| size > 0);
                }
                // The interface's index, and then the address.
                (SOL_IP, IP_PKTINFO) => {
                    let words = <[[u8; 4]; 2]>::read_from_prefix(value).ok();
                    control.local = words.map(|([_, ip], _)| Ipv4Addr::from(ip).into());
                }
                (SOL_IPV6, IPV6_PKTINFO) => {
                    control.local =
                        value.first_chunk::<16>().map(|ip| Ipv6Addr::from(*ip).to_canonical());
                }
                _ => {}
            }
            bytes = bytes.get(aligned(header.len.max(size_of::<Header>()))..).unwrap_or_default();
        }
        control
    }

    /// Writes the messages for a send, and returns their length.
    #[inline]
    pub fn write(self, bytes: &mut [u8; CONTROL_BYTES]) -> usize {
        let mut end = 0;
        let mut put = |level, kind, value: &[u8]| {
            let header = Header { len: size_of::<Header>() + value.len(), level, kind };
            let (head, body) = bytes[end..end + header.len].split_at_mut(size_of::<Header>());
            head.copy_from_slice(header.as_bytes());
            body.copy_from_slice(value);
            end += aligned(header.len);
        };
        if let Some(size) = self.segment_size {
            put(SOL_UDP, UDP_SEGMENT, &(size as u16).to_ne_bytes());
        }
        match self.local {
            Some(IpAddr::V4(ip)) => {
                put(SOL_IP, IP_PKTINFO, [[0; 4], ip.octets(), [0; 4]].as_bytes())
            }
            Some(IpAddr::V6(ip)) => {
                let mut info = [0; size_of::<libc::in6_pktinfo>()];
                info[..16].copy_from_slice(&ip.octets());
                put(SOL_IPV6, IPV6_PKTINFO, &info);
            }
            None => {}
        }
        end
    }
}

fn aligned(len: usize) -> usize {
    len.next_multiple_of(size_of::<usize>())
}

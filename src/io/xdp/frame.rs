//! Ethernet, VLAN, IP and UDP headers, and their checksums.

use std::net::{IpAddr, SocketAddr};
use std::ops::Range;

use xdp::packet::csum;
use zerocopy::network_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::netlink::Mac;

pub(super) const IPV4: u16 = 0x0800;
pub(super) const IPV6: u16 = 0x86dd;
pub(super) const VLAN: u16 = 0x8100;
pub(super) const UDP: u8 = 17;
/// Ethernet with a VLAN tag.
pub(super) const LINK_HEADER_BYTES: usize = 18;

const DONT_FRAGMENT: u16 = 0x4000;
const HOP_LIMIT: u8 = 64;
const SHORTEST_FRAME: usize = 60;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Ipv4Header {
    version_and_len: u8,
    class: u8,
    total_len: U16,
    id: U16,
    fragment: U16,
    hop_limit: u8,
    protocol: u8,
    checksum: [u8; 2],
    addresses: [[u8; 4]; 2],
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Ipv6Header {
    version_and_flow: U32,
    payload_len: U16,
    protocol: u8,
    hop_limit: u8,
    addresses: [[u8; 16]; 2],
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct UdpHeader {
    ports: [U16; 2],
    len: U16,
    checksum: [u8; 2],
}

/// The sum of the pseudo-header.
#[inline]
fn pseudo_sum(addresses: &[u8], udp_len: u16) -> u32 {
    csum::partial(addresses, u32::from(udp_len.to_be()) + u32::from(u16::from(UDP).to_be()))
}

#[inline]
fn checksum(bytes: &[u8], seed: u32) -> [u8; 2] {
    // `csum::partial` reads past the end of a slice that is not a whole number of words.
    let (words, tail) = bytes.split_at(bytes.len() & !7);
    let last = tail.iter().rev().fold(0u64, |word, &byte| word << 8 | u64::from(byte));
    csum::fold_checksum(csum::partial(&last.to_le_bytes(), csum::partial(words, seed)))
        .to_ne_bytes()
}

/// Why a frame was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Flaw {
    Malformed,
    Checksum,
    /// No host sends from such an address.
    Source,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Datagram {
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub payload: Range<usize>,
}

/// Checks a frame as the kernel would, and finds its UDP payload.
#[inline]
pub(super) fn parse(frame: &[u8]) -> Result<Datagram, Flaw> {
    let word = |at: usize| frame.get(at..at + 2).map(|it| u16::from_be_bytes([it[0], it[1]]));
    let ip_start = if word(12) == Some(VLAN) { LINK_HEADER_BYTES } else { 14 };
    let packet = frame.get(ip_start..).ok_or(Flaw::Malformed)?;
    let (ips, addresses, rest, ip_payload_len): ([IpAddr; 2], _, _, _) = match word(ip_start - 2) {
        Some(IPV4) => {
            let (ip, rest) = Ipv4Header::ref_from_prefix(packet).map_err(|_| Flaw::Malformed)?;
            if (ip.version_and_len, ip.protocol, ip.fragment.get() & 0x3fff) != (0x45, UDP, 0) {
                return Err(Flaw::Malformed);
            }
            if checksum(ip.as_bytes(), 0) != [0, 0] {
                return Err(Flaw::Checksum);
            }
            let len = ip.total_len.get().saturating_sub(size_of::<Ipv4Header>() as u16);
            (ip.addresses.map(IpAddr::from), ip.addresses.as_bytes(), rest, len)
        }
        Some(IPV6) => {
            let (ip, rest) = Ipv6Header::ref_from_prefix(packet).map_err(|_| Flaw::Malformed)?;
            if (ip.version_and_flow.get() >> 28, ip.protocol) != (6, UDP) {
                return Err(Flaw::Malformed);
            }
            (ip.addresses.map(IpAddr::from), ip.addresses.as_bytes(), rest, ip.payload_len.get())
        }
        _ => return Err(Flaw::Malformed),
    };
    let (udp, _) = UdpHeader::ref_from_prefix(rest).map_err(|_| Flaw::Malformed)?;
    let len = usize::from(udp.len.get());
    if !(size_of::<UdpHeader>()..=ip_payload_len.into()).contains(&len)
        || rest.len() < ip_payload_len.into()
    {
        return Err(Flaw::Malformed);
    }
    let pseudo = pseudo_sum(addresses, udp.len.get());
    // Across a virtual device, a sender leaves only the pseudo-header's sum, for hardware that the
    // frame never meets. The kernel knows this from a flag that AF_XDP does not pass on.
    let unfinished = udp.checksum == (!csum::fold_checksum(pseudo)).to_ne_bytes();
    let valid = match udp.checksum {
        [0, 0] => ips[0].is_ipv4(),
        _ => unfinished || checksum(&rest[..len], pseudo) == [0, 0],
    };
    if !valid {
        return Err(Flaw::Checksum);
    }
    if !can_send(ips[0]) || ips[0] == ips[1] || ips[1].to_canonical() != ips[1] {
        return Err(Flaw::Source);
    }
    let udp_start = frame.len() - rest.len();
    let [from, to] = [0, 1].map(|end| SocketAddr::new(ips[end], udp.ports[end].get()));
    Ok(Datagram { from, to, payload: udp_start + size_of::<UdpHeader>()..udp_start + len })
}

fn can_send(ip: IpAddr) -> bool {
    let odd = match ip {
        IpAddr::V4(ip) => ip.is_broadcast(),
        IpAddr::V6(ip) => ip.to_ipv4_mapped().is_some(),
    };
    !(odd || ip.is_loopback() || ip.is_unspecified() || ip.is_multicast())
}

/// All that goes into the headers of a train's frames. The addresses are of one family.
pub(super) struct Path {
    /// The next hop's, and then the interface's.
    pub macs: [Mac; 2],
    pub vlan: Option<u16>,
    pub from: SocketAddr,
    pub to: SocketAddr,
}

impl Path {
    /// The length of the IP packet for a payload of `len` bytes.
    #[inline]
    pub fn packet_len(&self, len: usize) -> usize {
        let ip = if self.to.is_ipv4() { size_of::<Ipv4Header>() } else { size_of::<Ipv6Header>() };
        ip + size_of::<UdpHeader>() + len
    }

    /// Builds a frame at the start of `frame`, which must have room for it, and returns its length.
    #[inline]
    pub fn write(&self, payload: &[u8], frame: &mut [u8]) -> usize {
        let mut end = 0;
        let mut put = |bytes: &[u8]| {
            frame[end..end + bytes.len()].copy_from_slice(bytes);
            end += bytes.len();
        };
        put(self.macs.as_bytes());
        if let Some(id) = self.vlan {
            put([VLAN.to_be(), id.to_be()].as_bytes());
        }
        let udp_len = (size_of::<UdpHeader>() + payload.len()) as u16;
        let pseudo = match [self.from.ip(), self.to.ip()] {
            [IpAddr::V4(from), IpAddr::V4(to)] => {
                let mut ip = Ipv4Header {
                    version_and_len: 0x45,
                    class: 0,
                    total_len: (self.packet_len(payload.len()) as u16).into(),
                    id: 0.into(),
                    fragment: DONT_FRAGMENT.into(),
                    hop_limit: HOP_LIMIT,
                    protocol: UDP,
                    checksum: [0, 0],
                    addresses: [from.octets(), to.octets()],
                };
                ip.checksum = checksum(ip.as_bytes(), 0);
                put(&IPV4.to_be_bytes());
                put(ip.as_bytes());
                pseudo_sum(ip.addresses.as_bytes(), udp_len)
            }
            ips => {
                let ip = Ipv6Header {
                    version_and_flow: (6 << 28).into(),
                    payload_len: udp_len.into(),
                    protocol: UDP,
                    hop_limit: HOP_LIMIT,
                    addresses: ips.map(|ip| super::routes::bits(ip).to_be_bytes()),
                };
                put(&IPV6.to_be_bytes());
                put(ip.as_bytes());
                pseudo_sum(ip.addresses.as_bytes(), udp_len)
            }
        };
        let ports = [self.from.port().into(), self.to.port().into()];
        let mut udp = UdpHeader { ports, len: udp_len.into(), checksum: [0, 0] };
        udp.checksum = match checksum(payload, csum::partial(udp.as_bytes(), pseudo)) {
            [0, 0] => [0xff, 0xff],
            sum => sum,
        };
        put(udp.as_bytes());
        put(payload);
        // Not all drivers pad, and the buffer holds an earlier frame.
        let len = end.max(SHORTEST_FRAME);
        frame[end..len].fill(0);
        len
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn path(ipv6: bool, vlan: Option<u16>) -> Path {
        let ends = if ipv6 { ["[fd00::1]:1", "[fd00::2]:2"] } else { ["10.0.0.1:1", "10.0.0.2:2"] };
        let [from, to] = ends.map(|end| end.parse().unwrap());
        Path { macs: [[2; 6], [4; 6]], vlan, from, to }
    }

    fn build(path: &Path, payload: &[u8]) -> Vec<u8> {
        let mut frame = vec![0xaa; 2048];
        let len = path.write(payload, &mut frame);
        frame.truncate(len);
        frame
    }

    #[test]
    fn a_tagged_frame_has_the_standard_layout_and_leaks_nothing_in_its_padding() {
        let expected = concat!(
            "020202020202 040404040404 8100 0007 0800",
            "4500 001e 0000 4000 4011 26cd 0a000001 0a000002",
            "0001 0002 000a 836b 6869 000000000000000000000000",
        );
        assert_eq!(hex::encode(build(&path(false, Some(7)), b"hi")), expected.replace(' ', ""));
    }

    #[test]
    fn a_source_that_no_host_can_have_is_refused() {
        for from in ["127.0.0.1", "0.0.0.0", "224.0.0.1", "10.0.0.2", "::1", "::ffff:10.0.0.1"] {
            let from = SocketAddr::new(from.parse().unwrap(), 1);
            let frame = build(&Path { from, ..path(from.is_ipv6(), None) }, b"x");
            assert_eq!(parse(&frame), Err(Flaw::Source), "{from}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_frame_reads_back_whole_and_not_when_cut_or_damaged(
            ipv6: bool,
            vlan in prop::option::of(1..4095u16),
            payload in prop::collection::vec(any::<u8>(), 18..1400),
            place: prop::sample::Index,
            bit in 0..8u8,
        ) {
            let path = path(ipv6, vlan);
            let mut frame = build(&path, &payload);
            let found = parse(&frame).unwrap();
            prop_assert_eq!((found.from, found.to), (path.from, path.to));
            prop_assert_eq!(&frame[found.payload.clone()], &payload);
            prop_assert_eq!(parse(&frame[..place.index(frame.len())]), Err(Flaw::Malformed));
            frame[found.payload.start + place.index(payload.len())] ^= 1u8 << bit;
            prop_assert_eq!(parse(&frame), Err(Flaw::Checksum));
        }

        #[test]
        fn no_header_puts_the_payload_outside_the_frame(ipv6: bool, at in 12..62usize, byte: u8) {
            let mut frame = build(&path(ipv6, None), &[0; 30]);
            frame[at] = byte;
            prop_assert!(parse(&frame).map_or(true, |found| frame.get(found.payload).is_some()));
        }
    }
}

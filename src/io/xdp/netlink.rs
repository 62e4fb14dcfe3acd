//! Reads the kernel's tables of links, addresses, routes, rules and neighbours.

use std::io::{self, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use socket2::{Domain, Socket, Type};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub(super) type Mac = [u8; 6];

const VLAN_ID: u16 = 1;
const VLAN_PROTOCOL: u16 = 5;
const XDP_ATTACHED: u16 = 2;
const XDP_ATTACHED_GENERIC: u8 = 2;

pub(super) fn open() -> io::Result<Socket> {
    Socket::new(Domain::from(libc::AF_NETLINK), Type::RAW, Some(libc::NETLINK_ROUTE.into()))
}

/// `struct nlmsghdr`.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct MessageHeader {
    len: u32,
    pub kind: u16,
    flags: u16,
    sequence_and_port: [u32; 2],
}

/// The messages in one read.
pub(super) fn messages(mut bytes: &[u8]) -> impl Iterator<Item = (MessageHeader, &[u8])> {
    std::iter::from_fn(move || {
        let (header, _) = MessageHeader::read_from_prefix(bytes).ok()?;
        let body = bytes.get(size_of::<MessageHeader>()..header.len as usize)?;
        bytes = bytes.get((header.len as usize).next_multiple_of(4)..).unwrap_or_default();
        Some((header, body))
    })
}

/// The attributes that follow a message's fixed part.
#[derive(Clone, Copy, Default)]
pub(super) struct Attributes<'a>(&'a [u8]);

impl<'a> Attributes<'a> {
    pub fn bytes(self, wanted: u16) -> Option<&'a [u8]> {
        let mut rest = self.0;
        loop {
            let ([len, kind], _) = <[u16; 2]>::read_from_prefix(rest).ok()?;
            let value = rest.get(4..usize::from(len))?;
            if kind & libc::NLA_TYPE_MASK as u16 == wanted {
                return Some(value);
            }
            rest = rest.get(usize::from(len).next_multiple_of(4)..)?;
        }
    }

    pub fn get<T: FromBytes>(self, wanted: u16) -> Option<T> {
        T::read_from_bytes(self.bytes(wanted)?).ok()
    }

    pub fn nested(self, wanted: u16) -> Self {
        Self(self.bytes(wanted).unwrap_or_default())
    }

    pub fn ip(self, wanted: u16) -> Option<IpAddr> {
        let v4 = self.get::<[u8; 4]>(wanted).map(|octets| Ipv4Addr::from(octets).into());
        v4.or_else(|| self.get::<[u8; 16]>(wanted).map(|octets| Ipv6Addr::from(octets).into()))
    }

    fn text(self, wanted: u16) -> Option<String> {
        Some(String::from_utf8_lossy(self.bytes(wanted)?).trim_end_matches('\0').to_owned())
    }
}

/// Visits each entry of the table that `request` names, whose fixed part is an `H`.
pub(super) fn dump<H: FromBytes>(
    request: u16,
    mut visit: impl FnMut(H, Attributes<'_>),
) -> io::Result<()> {
    let len = size_of::<MessageHeader>() + size_of::<H>();
    let flags = (libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16;
    let header = MessageHeader { len: len as u32, kind: request, flags, ..Default::default() };
    let mut buffer = vec![0; 64 << 10];
    buffer[..size_of::<MessageHeader>()].copy_from_slice(header.as_bytes());
    let mut socket = open()?;
    socket.send(&buffer[..len])?;
    loop {
        let len = socket.read(&mut buffer)?;
        for (header, body) in messages(&buffer[..len]) {
            if matches!(header.kind.into(), libc::NLMSG_DONE | libc::NLMSG_ERROR) {
                return match i32::read_from_prefix(body) {
                    Ok((status @ ..0, _)) => Err(io::Error::from_raw_os_error(-status)),
                    _ => Ok(()),
                };
            }
            if let Ok((fixed, attributes)) = H::read_from_prefix(body) {
                visit(fixed, Attributes(attributes));
            }
        }
    }
}

/// A network interface.
#[derive(Clone, Debug, Default)]
pub(super) struct Link {
    pub index: u32,
    pub name: String,
    /// `veth`, `bond`, `vlan` and so on. Hardware has none.
    pub kind: Option<String>,
    /// `None` unless it is Ethernet.
    pub mac: Option<Mac>,
    pub mtu: usize,
    pub up: bool,
    pub running: bool,
    pub parent: Option<u32>,
    pub master: Option<u32>,
    /// Its 802.1Q id, if it is a VLAN.
    pub vlan: Option<u16>,
    pub allocated_queues: u32,
    /// Whether its XDP program runs in the network stack, for want of support in the driver.
    pub generic_xdp: bool,
    /// With their prefix lengths.
    pub addresses: Vec<(IpAddr, u8)>,
}

pub(super) fn links() -> io::Result<Vec<Link>> {
    #[derive(FromBytes)]
    #[repr(C)]
    struct LinkHeader {
        _family: u16,
        hardware: u16,
        index: u32,
        flags: i32,
        _change: u32,
    }
    #[derive(FromBytes)]
    #[repr(C)]
    struct AddressHeader {
        _family: u8,
        prefix_len: u8,
        flags: u8,
        scope: u8,
        index: u32,
    }

    let mut links = Vec::new();
    dump(libc::RTM_GETLINK, |header: LinkHeader, attributes| {
        let info = attributes.nested(libc::IFLA_LINKINFO);
        let (kind, data) = (info.text(libc::IFLA_INFO_KIND), info.nested(libc::IFLA_INFO_DATA));
        let is_8021q =
            kind.as_deref() == Some("vlan") && data.get(VLAN_PROTOCOL) == Some([0x81u8, 0]);
        let is_ethernet = header.hardware == libc::ARPHRD_ETHER;
        links.push(Link {
            index: header.index,
            name: attributes.text(libc::IFLA_IFNAME).unwrap_or_default(),
            kind,
            mac: attributes.get(libc::IFLA_ADDRESS).filter(|_| is_ethernet),
            mtu: attributes.get::<u32>(libc::IFLA_MTU).unwrap_or(0) as usize,
            up: header.flags & libc::IFF_UP != 0,
            running: header.flags & libc::IFF_LOWER_UP != 0,
            parent: attributes.get(libc::IFLA_LINK),
            master: attributes.get(libc::IFLA_MASTER),
            vlan: data.get(VLAN_ID).filter(|_| is_8021q),
            allocated_queues: attributes.get(libc::IFLA_NUM_RX_QUEUES).unwrap_or(1),
            generic_xdp: attributes.nested(libc::IFLA_XDP).get(XDP_ATTACHED)
                == Some(XDP_ATTACHED_GENERIC),
            addresses: Vec::new(),
        });
    })?;
    dump(libc::RTM_GETADDR, |header: AddressHeader, attributes| {
        let failed = u32::from(header.flags) & libc::IFA_F_DADFAILED != 0;
        if let Some(link) = links.iter_mut().find(|link| link.index == header.index)
            && let Some(ip) = attributes.ip(libc::IFA_LOCAL).or(attributes.ip(libc::IFA_ADDRESS))
            && header.scope == libc::RT_SCOPE_UNIVERSE
            && !failed
        {
            link.addresses.push((ip, header.prefix_len));
        }
    })?;
    Ok(links)
}

/// The interface `index` and the VLANs on top of it: the links whose frames cross that interface.
pub(super) fn links_over(index: u32) -> io::Result<Vec<Link>> {
    let mut links = links()?;
    links.retain(|link| link.index == index || link.vlan.is_some() && link.parent == Some(index));
    Ok(links)
}

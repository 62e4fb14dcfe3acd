//! What a network interface can do, and whether AF_XDP can work on it.

use std::io;
use std::os::fd::AsRawFd;

use serde::Serialize;
use zerocopy::IntoBytes;

use super::echo::Witnesses;
use super::mode::ZeroCopyObstacle;
use super::netlink::{self, Link};
use super::unavailable;
use crate::io::Error;

const GET_STRINGS: u32 = 0x1b;
const GET_FEATURES: u32 = 0x3a;
const GET_CHANNELS: u32 = 0x3c;
const FEATURE_NAMES: u32 = 4;
/// Four times as many as the kernel's feature mask has bits.
const MAX_FEATURES: usize = 256;
const NAME_BYTES: usize = 32;

/// A network interface, as `bruit doctor` reports it. Inspecting needs no privileges.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Interface {
    /// The largest IP packet that it carries.
    pub mtu: usize,
    /// The receive queues in use.
    pub rx_queues: u32,
    /// Whether it computes checksums for outgoing packets.
    pub tx_checksum: bool,
    /// Whether it cuts UDP trains into datagrams itself.
    pub udp_segmentation: bool,
    /// Whether it coalesces incoming packets.
    pub gro: bool,
    /// Whether its driver runs XDP programs. `None` before Linux 6.3, which does not say.
    pub xdp_native: Option<bool>,
    /// Whether its driver has AF_XDP's zero-copy mode. `None` likewise.
    pub xdp_zero_copy: Option<bool>,
    /// The device that receives its traffic for it, out of AF_XDP's reach, as on Azure.
    pub virtual_function: Option<String>,
    /// Why `--io xdp` would refuse it, and what to do.
    pub xdp_refusal: Option<String>,
}

impl Interface {
    /// Looks at the interface called `name`.
    pub fn inspect(name: &str) -> Result<Self, Error> {
        let (link, all) = find(name)?;
        let features =
            active_features(name).map_err(Error::during("read an interface's features"))?;
        let has = |prefix: &str| features.iter().any(|feature| feature.starts_with(prefix));
        let xdp = xdp::nic::NicIndex::new(link.index).query_capabilities().ok();
        Ok(Self {
            mtu: link.mtu,
            rx_queues: receive_queues(&link),
            tx_checksum: has("tx-checksum-ip"),
            udp_segmentation: has("tx-udp-segmentation"),
            gro: features.iter().any(|feature| feature == "rx-gro"),
            xdp_native: xdp.map(|it| it.xdp_features.redirect()),
            xdp_zero_copy: has_zero_copy(&link),
            virtual_function: all
                .iter()
                .find(|it| it.master == Some(link.index))
                .map(|it| it.name.clone()),
            xdp_refusal: check_fit(&link, &all).err().map(|error| error.to_string()),
        })
    }

    /// What would keep a node on the interface called `name` in copy mode, if its driver has
    /// zero-copy mode. It pings the neighbours as the node would, which needs CAP_NET_RAW.
    pub fn zero_copy_obstacle(name: &str) -> Result<Option<ZeroCopyObstacle>, Error> {
        let (link, _) = find(name)?;
        let echo = || ZeroCopyObstacle::of_echo(&Witnesses::find(link.index));
        Ok(ZeroCopyObstacle::of_mtu(link.mtu).or_else(echo))
    }
}

/// The link called `name`, and all links.
pub(super) fn find(name: &str) -> Result<(Link, Vec<Link>), Error> {
    let all = netlink::links().map_err(Error::during("list the network interfaces"))?;
    match all.iter().find(|link| link.name == name) {
        Some(link) => Ok((link.clone(), all)),
        None => {
            let known = all.iter().map(|link| link.name.as_str()).collect::<Vec<_>>().join(", ");
            Err(Error::NoInterface { name: name.to_owned(), known })
        }
    }
}

/// Refuses the devices on which a socket would bind and then miss traffic.
pub(super) fn check_fit(link: &Link, all: &[Link]) -> Result<(), Error> {
    const USE_SOCKETS: &str = "use --io auto";
    let name_of = |index| all.iter().find(|it| Some(it.index) == index).map(|it| it.name.as_str());
    let (problem, fix) = match (link.kind.as_deref(), name_of(link.parent), name_of(link.master)) {
        _ if link.mac.is_none() => {
            ("is not an Ethernet interface".to_owned(), USE_SOCKETS.to_owned())
        }
        (Some("vlan"), Some(parent), _) => (
            "is a VLAN".to_owned(),
            format!("use --interface {parent}, which serves its VLANs too"),
        ),
        (Some(kind), ..) if !matches!(kind, "veth" | "tun") => {
            (format!("is a {kind} device, which has no queues of its own"), USE_SOCKETS.to_owned())
        }
        (.., Some(master)) => (format!("is a port of {master}"), USE_SOCKETS.to_owned()),
        _ if !link.up => ("is down".to_owned(), format!("run `ip link set {} up`", link.name)),
        _ => return Ok(()),
    };
    Err(unavailable(format!("{} {problem}", link.name), fix))
}

/// `None` before Linux 6.3, which does not say.
pub(super) fn has_zero_copy(link: &Link) -> Option<bool> {
    let capabilities = xdp::nic::NicIndex::new(link.index).query_capabilities().ok()?;
    Some(capabilities.xdp_features.zero_copy())
}

pub(super) fn receive_queues(link: &Link) -> u32 {
    // `struct ethtool_channels`: the command, four maxima, and then the counts.
    let mut channels = [GET_CHANNELS, 0, 0, 0, 0, 0, 0, 0, 0];
    // SAFETY: the kernel writes back a structure of the same size.
    let known = unsafe { ethtool(&link.name, &mut channels) }.is_ok();
    let [.., receive_only, _, _, combined] = channels;
    if known { (receive_only + combined).max(1) } else { link.allocated_queues }
}

fn active_features(name: &str) -> io::Result<Vec<String>> {
    let mut names = vec![0; 3 + MAX_FEATURES * NAME_BYTES / 4];
    names[..2].copy_from_slice(&[GET_STRINGS, FEATURE_NAMES]);
    // For each 32 features: those available, requested, active and fixed.
    let mut blocks = [0; 2 + 4 * MAX_FEATURES / 32];
    blocks[..2].copy_from_slice(&[GET_FEATURES, MAX_FEATURES as u32 / 32]);
    // SAFETY: both have room for more features than the kernel can have.
    unsafe { ethtool(name, &mut names).and(ethtool(name, &mut blocks)) }?;
    let names = names[3..].as_bytes().chunks(NAME_BYTES).enumerate();
    let active = names.filter(|(bit, _)| blocks[2 + bit / 32 * 4 + 2] >> (bit % 32) & 1 == 1);
    Ok(active.map(|(_, name)| String::from_utf8_lossy(name).replace('\0', "")).collect())
}

/// # Safety
/// `command` must be long enough for the answer to the command that it starts with.
unsafe fn ethtool(name: &str, command: &mut [u32]) -> io::Result<()> {
    let ifr_ifru = libc::__c_anonymous_ifr_ifru { ifru_data: command.as_mut_ptr().cast() };
    let mut request = libc::ifreq { ifr_name: [0; libc::IFNAMSIZ], ifr_ifru };
    request.ifr_name.iter_mut().zip(name.bytes()).for_each(|(slot, byte)| *slot = byte as _);
    let socket = netlink::open()?;
    // SAFETY: the request outlives the call, and the caller vouches for `command`.
    let status = unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &mut request) };
    Ok(nix::errno::Errno::result(status).map(drop)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vlan_is_refused_in_favour_of_its_parent_and_a_bond_with_its_ports() {
        let link = |index, name: &str, kind: Option<&str>| Link {
            index,
            name: name.to_owned(),
            kind: kind.map(str::to_owned),
            mac: Some([2; 6]),
            up: true,
            ..Link::default()
        };
        let all = [
            link(1, "eth0", None),
            Link { parent: Some(1), vlan: Some(7), ..link(2, "eth0.7", Some("vlan")) },
            link(3, "bond0", Some("bond")),
            Link { master: Some(3), ..link(4, "eth1", None) },
        ];
        let refusal = |index: usize| check_fit(&all[index], &all).unwrap_err().to_string();
        assert!(check_fit(&all[0], &all).is_ok());
        assert!(refusal(1).contains("eth0.7 is a VLAN; use --interface eth0"));
        assert!(refusal(2).contains("bond0 is a bond device"));
        assert!(refusal(3).contains("eth1 is a port of bond0"));
    }
}

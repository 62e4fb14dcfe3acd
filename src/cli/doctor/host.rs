//! What this host allows a node, for the user and with the limits that the doctor itself has.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::num::NonZero;

use nix::net::if_::InterfaceFlags;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

use super::{Check, Finding};
use crate::cli::config::Config;
use crate::cli::run::buffer_fix;
use crate::cli::units;
use crate::gossip::Cipher;
use crate::io::{self, Backend, Interface, Setup, socket};
use crate::node::{self, CpuList, Placement};
use crate::settings::Value;

/// What AF_XDP locks for each queue (twice that with large frames), and a generous bound on a shard's io_uring.
const LOCKED_PER_QUEUE: u64 = 6 << 20;
const LOCKED_PER_RING: u64 = 512 << 10;
/// With fewer, a node runs out of descriptors at a modest number of clients.
const ENOUGH_FILES: u64 = 16_384;

const CAP_IPC_LOCK: (u32, &str) = (14, "CAP_IPC_LOCK");
const XDP_CAPABILITIES: [(u32, &str); 3] =
    [(12, "CAP_NET_ADMIN"), (13, "CAP_NET_RAW"), (39, "CAP_BPF")];

pub(super) fn examine(config: &Config) -> Vec<Finding> {
    let node = &config.node;
    let placement = node.placement().unwrap_or_default();
    let shards = placement.shards.len();
    let mut findings = vec![ring(&node.io)];
    findings.extend(udp(node));
    let mut queues = 0;
    for name in interfaces(node) {
        match Interface::inspect(&name) {
            Ok(interface) => {
                queues = interface.rx_queues;
                findings.extend(device(&name, &interface, shards));
                findings.push(xdp(&name, &interface, &node.io));
            }
            Err(error) => findings.push(Check("interface").fail(error, "see `ip link`")),
        }
    }
    findings.extend(locked_memory(&node.io, shards, queues));
    findings.extend(descriptors());
    findings.push(cpu_set(&placement, node.gossip.lanes));
    findings.push(cipher(node.gossip.cipher));
    findings.extend(config.exposed_secrets().map(|path| {
        let path = path.display();
        Check("secrets").warn(format!("every user can read {path}"), format!("chmod o-r {path}"))
    }));
    findings
}

fn cipher(chosen: Cipher) -> Finding {
    let check = Check("cipher");
    match (chosen, Cipher::fastest()) {
        (Cipher::Aegis, Cipher::Gcm) => check.warn(
            "aegis runs in software on this processor, many times slower than aes-gcm",
            "leave cipher unset",
        ),
        (Cipher::Gcm, Cipher::Aegis) => {
            check.ok("aes-gcm, as set; aegis is faster on this processor")
        }
        _ => check.ok(format!("{chosen}, the faster on this processor")),
    }
}

/// A field of `/proc/self/status`.
fn own_status(field: &str) -> Option<String> {
    let text = std::fs::read_to_string("/proc/self/status").ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
    Some(value.trim().to_owned())
}

fn is_capable((bit, _): (u32, &str)) -> bool {
    let mask = own_status("CapEff").and_then(|hex| u64::from_str_radix(&hex, 16).ok());
    mask.is_some_and(|mask| mask >> bit & 1 == 1)
}

fn ring(config: &io::Config) -> Finding {
    let check = Check("io_uring");
    let forced = io::Config { io: Backend::Uring, interface: None, ..config.clone() };
    let outcome = Setup::new(&forced).and_then(|mut setup| {
        setup.add_udp(socket::dial(Ipv4Addr::LOCALHOST.into(), &forced)?);
        setup.start().map(drop)
    });
    let is_filtered = own_status("Seccomp").is_some_and(|mode| mode != "0");
    let seccomp = if is_filtered { "under a seccomp filter" } else { "with no seccomp filter" };
    let (reason, fix) = match outcome {
        Ok(()) => return check.ok(format!("works, {seccomp}")),
        Err(io::Error::Unavailable { reason, fix, .. }) => (reason, fix),
        Err(other) => (other.to_string(), "use --io epoll".to_owned()),
    };
    match config.io {
        Backend::Uring => check.fail(format!("{reason}, {seccomp}"), fix),
        Backend::Epoll => check.ok(format!("not used, and unavailable: {reason}")),
        _ => check.warn(format!("{reason}, {seccomp}; the node would use epoll"), fix),
    }
}

fn udp(config: &node::Config) -> Vec<Finding> {
    let plain = io::Config { io: Backend::Epoll, interface: None, ..config.io.clone() };
    // A free port, so that the doctor can run beside the node.
    let mut address = config.node.listen;
    address.set_port(0);
    let outcome = Setup::new(&plain).and_then(|mut setup| {
        let mut granted = usize::MAX;
        for socket in socket::listen(address, 1, &plain)?.udp {
            granted = socket.receive_buffer().min(socket.send_buffer());
            setup.add_udp(socket);
        }
        Ok((granted, setup.start()?.describe()))
    });
    let (granted, description) = match outcome {
        Ok(probe) => probe,
        Err(error) => return vec![Check("listen").fail(error, "change --listen")],
    };

    let (wanted, check) = (plain.socket_buffer, Check("socket buffers"));
    let buffers = if granted < wanted.0 {
        let detail = format!("{} of the {} asked for", units::size(granted), units::size(wanted.0));
        check.warn(detail, buffer_fix(wanted))
    } else {
        check.ok(format!("{} each way", units::size(wanted.0)))
    };
    let offloads = if description.gso && description.gro {
        Check("offloads").ok("the kernel segments (GSO) and coalesces (GRO) UDP")
    } else {
        let detail = "UDP GSO or GRO is missing, so each datagram crosses the stack alone";
        Check("offloads").warn(detail, "use Linux 5.0 or later, outside any emulating sandbox")
    };
    vec![buffers, offloads]
}

/// The interfaces that gossip would use. A node on loopback is shown those that it could use.
fn interfaces(config: &node::Config) -> Vec<String> {
    if let Some(name) = &config.io.interface {
        return vec![name.clone()];
    }
    let listen: SocketAddr = config.node.listen;
    let is_any = listen.ip().is_unspecified() || listen.ip().is_loopback();
    let mut names = Vec::new();
    for each in nix::ifaddrs::getifaddrs().into_iter().flatten() {
        let ip = each.address.and_then(|address| {
            let v4 = address.as_sockaddr_in().map(|it| IpAddr::from(it.ip()));
            v4.or_else(|| address.as_sockaddr_in6().map(|it| IpAddr::from(it.ip())))
        });
        let is_wire = each.flags.contains(InterfaceFlags::IFF_RUNNING)
            && !each.flags.contains(InterfaceFlags::IFF_LOOPBACK);
        // A link-local address alone marks a container's end of a bridge, of which there may be many.
        let is_used = |ip: IpAddr| match ip {
            IpAddr::V6(ip) if is_any => !ip.is_unicast_link_local(),
            ip => is_any || ip == listen.ip(),
        };
        if is_wire && ip.is_some_and(is_used) && !names.contains(&each.interface_name) {
            names.push(each.interface_name);
        }
    }
    names
}

fn device(name: &str, interface: &Interface, shards: usize) -> [Finding; 2] {
    let features = [
        ("tx", interface.tx_checksum),
        ("tx-udp-segmentation", interface.udp_segmentation),
        ("gro", interface.gro),
    ];
    let off: Vec<_> = features.iter().filter(|(_, is_on)| !is_on).map(|&(name, _)| name).collect();
    let check = Check("NIC offloads");
    let offloads = if off.is_empty() {
        check.ok(format!("{name} checksums, segments and coalesces; MTU {}", interface.mtu))
    } else {
        let fix = format!("ethtool -K {name} {} on, where the device has it", off.join(" on "));
        check.warn(format!("{name} has {} off; MTU {}", off.join(" and "), interface.mtu), fix)
    };
    let check = Check("NIC queues");
    let detail = format!("{name} receives on {}, for {shards} shards", interface.rx_queues);
    let queues = if (interface.rx_queues as usize) < shards {
        check
            .warn(detail, format!("ethtool -L {name} combined {shards}, where the device has them"))
    } else {
        check.ok(detail)
    };
    [offloads, queues]
}

fn xdp(name: &str, interface: &Interface, config: &io::Config) -> Finding {
    let check = Check("AF_XDP");
    let support = match (&interface.xdp_refusal, interface.xdp_native, interface.xdp_zero_copy) {
        (Some(refusal), ..) => refusal.clone(),
        (_, Some(true), Some(true)) => format!("{name} has native and zero-copy modes"),
        (_, Some(true), _) => format!("{name} has native mode, with copying"),
        (_, Some(false), _) => format!("{name} has only the generic mode, which gains little"),
        (_, None, _) => format!("this kernel does not say which modes {name} has"),
    };
    let missing = XDP_CAPABILITIES.into_iter().filter(|&each| !is_capable(each));
    let missing: Vec<_> = missing.map(|(_, name)| name).collect();
    if config.io != Backend::Xdp {
        check.ok(format!("not used; {support}"))
    } else if interface.xdp_refusal.is_some() {
        check.fail(support, "name another --interface, or use --io auto")
    } else if !missing.is_empty() {
        let detail = format!("{support}, but this process lacks {}", missing.join(", "));
        check.fail(detail, "grant them, with AmbientCapabilities= in a systemd unit")
    } else if interface.xdp_native == Some(false) {
        check.warn(support, "use --io auto, or a NIC whose driver has XDP")
    } else if let Some(function) = &interface.virtual_function {
        let detail =
            format!("{name} receives through {function}, whose traffic stays with sockets");
        check.warn(detail, "use --io auto")
    } else if config.xdp_zero_copy
        && interface.xdp_zero_copy == Some(true)
        && let Ok(Some(obstacle)) = Interface::zero_copy_obstacle(name)
    {
        check.warn(format!("{support}, but the node would copy: {obstacle}"), obstacle.fix())
    } else {
        check.ok(support)
    }
}

fn locked_memory(config: &io::Config, shards: usize, queues: u32) -> Option<Finding> {
    let check = Check("locked memory");
    let (limit, _) = getrlimit(Resource::RLIMIT_MEMLOCK).ok()?;
    if limit == RLIM_INFINITY || is_capable(CAP_IPC_LOCK) {
        return Some(check.ok("unlimited"));
    }
    let rings = if config.io == Backend::Epoll { 0 } else { shards as u64 * LOCKED_PER_RING };
    let frames = if config.io == Backend::Xdp { u64::from(queues) * LOCKED_PER_QUEUE } else { 0 };
    let [has, needs] = [limit, rings + 2 * frames].map(|bytes| units::size(bytes as usize));
    let detail = format!("{has} allowed, and up to {needs} needed");
    let fix = "raise it with `ulimit -l 65536`, or LimitMEMLOCK=64M in a systemd unit";
    Some(match limit {
        _ if limit < frames => check.fail(detail, format!("{fix}, or grant {}", CAP_IPC_LOCK.1)),
        _ if limit < rings + 2 * frames => check.warn(detail, fix),
        _ => check.ok(detail),
    })
}

fn descriptors() -> Option<Finding> {
    let check = Check("descriptors");
    // The node raises its soft limit to this one.
    let (_, limit) = getrlimit(Resource::RLIMIT_NOFILE).ok()?;
    let detail = format!("{limit} allowed; each client and TCP link takes one");
    let fix = "raise the hard limit in limits.conf, or LimitNOFILE= in a systemd unit";
    Some(if limit < ENOUGH_FILES { check.warn(detail, fix) } else { check.ok(detail) })
}

fn cpu_set(placement: &Placement, lanes: u8) -> Finding {
    let (check, shards) = (Check("CPUs"), placement.shards.len());
    let cpus: Vec<usize> = placement.shards.iter().flatten().copied().collect();
    let place = match &cpus[..] {
        [] if placement.shares_cpus => ", not pinned under a CPU quota".to_owned(),
        [] => ", not pinned".to_owned(),
        _ => format!(" on {}", CpuList(cpus.clone()).show().concat()),
    };
    let detail = format!("{shards} shards{place}, for {lanes} lanes");
    let about = |cpu: usize, file: &str| {
        std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/{file}")).ok()
    };
    let shares_core = |&cpu: &usize| {
        let siblings = about(cpu, "topology/thread_siblings_list");
        let siblings = siblings.and_then(|list| CpuList::parse(list.trim()).ok());
        siblings.is_some_and(|CpuList(all)| all.iter().any(|it| *it != cpu && cpus.contains(it)))
    };
    let is_frugal = |&cpu: &usize| {
        about(cpu, "cpufreq/scaling_governor").is_some_and(|name| name.trim() == "powersave")
    };
    let usable = std::thread::available_parallelism().map_or(usize::MAX, NonZero::get);
    if shards > usable {
        let detail = format!("{detail}, but the CPU set and quota are worth {usable}");
        check.warn(detail, format!("use --shards {usable}, or allow more CPUs"))
    } else if placement.shares_cpus && !cpus.is_empty() {
        let detail = format!("{detail}; every node here that has a quota would pin to the same");
        check.warn(detail, "use --pin auto, or give each node its own --cpus")
    } else if cpus.iter().any(shares_core) {
        let fix = "name one CPU of each core with --cpus; `lscpu -e` lists them";
        check.warn(format!("{detail}; some are threads of one core"), fix)
    } else if cpus.iter().any(is_frugal) {
        let fix = "cpupower frequency-set --governor performance";
        check.warn(format!("{detail}; the powersave governor adds latency"), fix)
    } else {
        check.ok(detail)
    }
}

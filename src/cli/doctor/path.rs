//! The path to each seed and gateway: UDP in each direction, TCP, the MTU, and whether the two
//! nodes would accept each other.

use std::net::{SocketAddr, ToSocketAddrs};

use super::{Check, Finding, Verdict};
use crate::cli::units;
use crate::gossip::{BearerPolicy, PathReport, Role};
use crate::node::{Advertise, Config, HostPort};

/// Of one name's addresses, this many are tried.
const MAX_ADDRESSES: usize = 8;

pub(super) fn examine(config: &Config) -> Vec<Finding> {
    let seeds = config.node.seed.iter().map(|name| (name, Role::Member));
    let gateways = config.node.gateway.iter().chain(&config.node.backbone);
    let peers = seeds.chain(gateways.map(|name| (name, Role::Gateway)));
    let paths = at_once(peers, |(name, role)| examine_name(config, name, role));
    advertised_name(config).into_iter().chain(paths.into_iter().flatten()).collect()
}

fn advertised_name(config: &Config) -> Option<Finding> {
    let Some(Advertise::Name(name, _)) = &config.node.advertise else { return None };
    let check = Check("advertise");
    Some(match config.resolve_advertised() {
        Ok(address) => check.ok(format!("{name} is {address}")),
        Err(error) => check.fail(error, "correct the name, or DNS, or advertise an address"),
    })
}

/// A peer that is down takes seconds to give up on, so none waits for another.
fn at_once<T: Send, R: Send>(
    jobs: impl IntoIterator<Item = T>,
    run: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = jobs.into_iter().map(|job| scope.spawn(|| run(job))).collect();
        let joined = threads.into_iter().map(|thread| thread.join());
        joined
            .map(|outcome| outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}

fn examine_name(config: &Config, name: &HostPort, role: Role) -> Vec<Finding> {
    let check = Check(if role == Role::Member { "seed" } else { "gateway" });
    let addresses = match name.to_string().to_socket_addrs() {
        Ok(addresses) => addresses.take(MAX_ADDRESSES),
        Err(error) => {
            return vec![check.fail(format!("{name}: {error}"), "correct the name, or DNS")];
        }
    };
    let mut findings = at_once(addresses, |address| examine_address(config, check, address, role));
    // A node tries every address of a name, so one that works is enough.
    if findings.iter().any(|each| each[0].verdict == Verdict::Ok) {
        findings
            .iter_mut()
            .flatten()
            .for_each(|each| each.verdict = each.verdict.min(Verdict::Warn));
    }
    findings.into_iter().flatten().collect()
}

fn examine_address(config: &Config, check: Check, address: SocketAddr, role: Role) -> Vec<Finding> {
    let probes = at_once([BearerPolicy::Auto, BearerPolicy::Tcp], |bearer| {
        config.probe(address, role, bearer)
    });
    let (either, tcp) = match &probes[..] {
        [Ok(either), Ok(tcp)] => (either, tcp),
        _ => {
            let errors = probes.iter().filter_map(|probe| probe.as_ref().err()).take(1);
            return errors
                .map(|error| check.fail(error, "cure the faults of this host first"))
                .collect();
        }
    };
    let Some(peer) = either.peer.as_ref().or(tcp.peer.as_ref()) else {
        let reason = either.failure.as_deref().unwrap_or("the handshake failed");
        let fix = format!(
            "compare `bruit status` on both nodes: keys, cluster, lanes and imports must match, \
             and port {} must be open to UDP and TCP",
            address.port()
        );
        return vec![check.fail(format!("{address}: {reason}"), fix)];
    };
    let rtt = units::delay(either.rtt.or(tcp.rtt).unwrap_or_default().as_secs_f64());
    let who = format!("{address} is {:.8} of {}, {rtt} away", peer.id, peer.cluster);
    let mut findings = vec![check.ok(format!("{who}; key, version and settings match"))];
    findings.push(only_bearer(udp(either, address), config, BearerPolicy::Udp));
    findings.push(only_bearer(stream(tcp, address), config, BearerPolicy::Tcp));
    findings.extend(either.datagram_size.map(|size| mtu(size, config, address)));
    findings
}

/// A fault of the only bearer that the node may use is fatal.
fn only_bearer(mut finding: Finding, config: &Config, bearer: BearerPolicy) -> Finding {
    if finding.verdict == Verdict::Warn && config.gossip.bearer == bearer {
        finding.verdict = Verdict::Fail;
    }
    finding
}

fn udp(report: &PathReport, address: SocketAddr) -> Finding {
    let (check, port) = (Check("UDP"), address.port());
    match (report.udp_out, report.udp_in) {
        (true, true) => check.ok(format!("passes to and from {address}")),
        (true, false) => check.warn(
            format!("reaches {address}, but its replies do not come back"),
            format!("let UDP from port {port} in to this host"),
        ),
        (false, _) => check.warn(
            format!("does not reach {address}"),
            format!("open UDP port {port} on the way there, for datagrams of 1,200 B and more"),
        ),
    }
}

fn stream(report: &PathReport, address: SocketAddr) -> Finding {
    let check = Check("TCP");
    if report.peer.is_some() {
        return check.ok(format!("passes to and from {address}"));
    }
    let detail = format!("does not reach {address}, so there is nothing to fall back on");
    check.warn(detail, format!("open TCP port {} on the way there", address.port()))
}

fn mtu(size: usize, config: &Config, address: SocketAddr) -> Finding {
    let (check, most) = (Check("MTU"), config.gossip.max_datagram.0);
    let detail = format!("datagrams of {size} B reach {address}");
    // The default suits IPv4 on Ethernet, and IPv6's header is that much longer.
    let slack = if address.is_ipv6() { 20 } else { 0 };
    if size + slack >= most {
        return check.ok(detail);
    }
    let fix = "raise the path's MTU if you can; links find the size by themselves";
    check.warn(format!("{detail}, and not of {most} B"), fix)
}

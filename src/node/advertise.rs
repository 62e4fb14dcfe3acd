//! The address that a node tells its peers, which the operator may give as a name.

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use super::config::is_loopback;
use crate::settings::{HostPort, Value};
use crate::shard::Lookup;

const RETRY: Duration = Duration::from_millis(250);

/// Where peers reach a node. Port 0 stands for the port that it listens on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Advertise {
    /// An IP address and a port.
    Address(SocketAddr),
    /// A host's name and a port. The name is resolved when the node starts.
    Name(String, u16),
}

impl Advertise {
    pub(super) fn address(&self) -> Option<SocketAddr> {
        match self {
            Self::Address(address) => Some(*address),
            Self::Name(..) => None,
        }
    }

    pub(super) fn port(&self) -> u16 {
        match self {
            Self::Address(address) => address.port(),
            Self::Name(_, port) => *port,
        }
    }

    /// The address for a node on `listen`. A new host's name may take a while to appear.
    pub(super) fn resolve(
        &self,
        listen: SocketAddr,
        lookup: &Lookup,
        patience: Duration,
    ) -> io::Result<SocketAddr> {
        let name = match self {
            Self::Address(address) => return Ok(*address),
            Self::Name(host, port) => format!("{host}:{port}"),
        };
        let (start, is_own) = (Instant::now(), |ip| UdpSocket::bind((ip, 0)).is_ok());
        loop {
            match lookup(&name).and_then(|found| choose(found, listen, is_own)) {
                Ok(address) => return Ok(address),
                Err(_) if start.elapsed() < patience => std::thread::sleep(RETRY),
                Err(error) => return Err(io::Error::other(format!("{name}: {error}"))),
            }
        }
    }
}

/// Of a name's addresses, one that can lead to `listen`, and for choice one of this host's own.
fn choose(
    mut found: Vec<SocketAddr>,
    listen: SocketAddr,
    is_own: impl Fn(IpAddr) -> bool,
) -> io::Result<SocketAddr> {
    let takes_both = listen.is_ipv6() && listen.ip().is_unspecified();
    found.retain(|address| {
        let ip = address.ip().to_canonical();
        // Debian's /etc/hosts puts a host's own name on loopback, where no other host finds it.
        (takes_both || ip.is_ipv4() == listen.is_ipv4())
            && (!ip.is_loopback() || is_loopback(listen))
            && !(ip.is_unspecified() || ip.is_multicast())
    });
    let rank = |address: &SocketAddr| {
        let ip = address.ip();
        (ip != listen.ip(), is_loopback(*address) != is_loopback(listen), !is_own(ip))
    };
    found.into_iter().min_by_key(rank).ok_or_else(|| {
        io::Error::other(format!("none of its addresses can lead other hosts to {listen}"))
    })
}

impl From<SocketAddr> for Advertise {
    fn from(address: SocketAddr) -> Self {
        Self::Address(address)
    }
}

impl Value for Advertise {
    const HINT: &'static str = HostPort::HINT;

    fn parse(text: &str) -> Result<Self, String> {
        if let Ok(address) = <SocketAddr as Value>::parse(text) {
            return Ok(Self::Address(address));
        }
        let (host, port) = text.rsplit_once(':').unwrap_or((text, ""));
        // A peer's port is never 0, but this one may be.
        HostPort::parse(&if port == "0" { format!("{host}:1") } else { text.to_owned() })?;
        Ok(Self::Name(host.to_owned(), <u16 as Value>::parse(port)?))
    }

    fn show(&self) -> Vec<String> {
        vec![match self {
            Self::Address(address) => address.to_string(),
            Self::Name(host, port) => format!("{host}:{port}"),
        }]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_leads_to_an_address_that_other_hosts_can_use() {
        let chosen = |found: &str, listen: &str| {
            let found = found.split(' ').flat_map(str::parse).collect();
            choose(found, listen.parse().unwrap(), |ip| ip == IpAddr::from([192, 0, 2, 9]))
                .ok()
                .map(|address| address.to_string())
        };
        let all = "127.0.1.1:7 [2001:db8::1]:7 192.0.2.1:7 192.0.2.2:7";
        assert_eq!(chosen(all, "0.0.0.0:7").unwrap(), "192.0.2.1:7");
        assert_eq!(chosen(all, "192.0.2.2:7").unwrap(), "192.0.2.2:7");
        assert_eq!(chosen("192.0.2.1:7 192.0.2.9:7", "0.0.0.0:7").unwrap(), "192.0.2.9:7");
        assert_eq!(chosen(all, "[::]:7").unwrap(), "[2001:db8::1]:7");
        assert_eq!(chosen("192.0.2.1:7 127.0.1.1:7", "127.0.0.1:7").unwrap(), "127.0.1.1:7");
        assert_eq!(chosen("127.0.1.1:7 0.0.0.0:7", "0.0.0.0:7"), None);
    }

    #[test]
    fn it_is_a_name_or_an_address_with_any_port() {
        for good in ["pod-0.bruit:7740", "pod-0.bruit:0", "10.0.0.1:0", "[::1]:7740"] {
            assert_eq!(Advertise::parse(good).unwrap().show(), [good]);
        }
        for bad in ["pod-0", ":7740", "a b:0", "pod:70000", "tcp://pod:1"] {
            assert!(Advertise::parse(bad).is_err(), "{bad}");
        }
    }
}

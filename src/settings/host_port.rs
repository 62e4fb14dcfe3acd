//! A peer as people name it.

use std::fmt;
use std::net::SocketAddr;

use super::Value;

/// A host's name or address, with a port: `relay.example.com:7740`, `10.0.0.1:7740` or `[::1]:7740`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostPort(String);

impl HostPort {
    /// The address, unless it is a name.
    pub(crate) fn address(&self) -> Option<SocketAddr> {
        parse_address(&self.0)
    }
}

/// An IP address and a port. A link-local one may name its interface: `[fe80::1%eth0]:7740`.
pub(crate) fn parse_address(text: &str) -> Option<SocketAddr> {
    text.parse().ok().or_else(|| {
        let (ip, (zone, port)) =
            text.split_once('%').and_then(|(ip, rest)| Some((ip, rest.rsplit_once("]:")?)))?;
        format!("{ip}%{}]:{port}", nix::net::if_::if_nametoindex(zone).ok()?).parse().ok()
    })
}

impl Value for SocketAddr {
    const HINT: &'static str = "ADDR";

    fn parse(text: &str) -> Result<Self, String> {
        let expected = "expected an address such as 127.0.0.1:7740 or [::1]:7740";
        parse_address(text).ok_or_else(|| expected.to_owned())
    }

    fn show(&self) -> Vec<String> {
        vec![self.to_string()]
    }
}

impl From<SocketAddr> for HostPort {
    fn from(address: SocketAddr) -> Self {
        Self(address.to_string())
    }
}

/// The text is checked with the rest of the config.
impl From<&str> for HostPort {
    fn from(text: &str) -> Self {
        Self(text.to_owned())
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl Value for HostPort {
    const HINT: &'static str = "HOST:PORT";

    fn parse(text: &str) -> Result<Self, String> {
        let is_name = |host: &str| {
            let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
            (1..=254).contains(&host.len()) && host.bytes().all(is_allowed)
        };
        let is_valid = text.rsplit_once(':').is_some_and(|(host, port)| {
            port.parse::<u16>().is_ok_and(|port| port != 0)
                && (is_name(host) || parse_address(text).is_some())
        });
        let expected = "expected a host and a port, such as relay.example.com:7740 or [::1]:7740";
        is_valid.then(|| text.into()).ok_or_else(|| expected.to_owned())
    }

    fn show(&self) -> Vec<String> {
        vec![self.0.clone()]
    }
}

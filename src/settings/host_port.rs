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
        self.0.parse().ok()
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
                && (is_name(host) || text.parse::<SocketAddr>().is_ok())
        });
        let expected = "expected a host and a port, such as relay.example.com:7740 or [::1]:7740";
        is_valid.then(|| text.into()).ok_or_else(|| expected.to_owned())
    }

    fn show(&self) -> Vec<String> {
        vec![self.0.clone()]
    }
}

//! The settings of the NATS port.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use crate::settings::{Invalid, Settings, Size, choice, settings};

const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

const fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

choice! {
    /// What a gap does to a connection that may have lost something and does not listen for gaps.
    pub enum OnGap {
        /// It is closed, so that its client reconnects and its program can tell.
        Close = "close",
        /// Nothing.
        Ignore = "ignore",
    }
}

settings! {
    /// The port on which applications speak the NATS protocol.
    pub struct Config {
        /// Where NATS clients connect. Anything but loopback needs TLS and credentials.
        client: Option<SocketAddr> = Some((Ipv4Addr::LOCALHOST, 4222).into()),
        /// Where NATS clients connect over WebSocket, with the same TLS and credentials.
        client_websocket: Option<SocketAddr> = None,
        /// A web page whose scripts may use the WebSocket port, such as https://app.example.com,
        /// or * for any. With none, only pages from loopback may.
        client_websocket_origin: Vec<String> = Vec::new(),
        /// Allows a port off loopback without TLS.
        client_plaintext: bool = false,
        /// Allows a port off loopback to admit clients without credentials.
        client_anonymous: bool = false,
        /// The HOST:PORT at which clients reach this node. Its neighbours pass that on to their own
        /// clients, which fail over to it. Port 0 stands for the port that it listens on.
        client_advertise: Option<String> = None,
        /// Tokens, one a line. Each admits a client with full rights.
        client_token_file: Option<PathBuf> = None,
        /// Users with their logins, permissions and quotas, in TOML.
        client_users_file: Option<PathBuf> = None,
        /// A certificate chain in PEM. With it, clients must use TLS.
        client_tls_cert: Option<PathBuf> = None,
        /// The certificate's private key in PEM.
        client_tls_key: Option<PathBuf> = None,
        /// Certificate authorities in PEM. With it, clients must show a certificate from one.
        client_tls_ca: Option<PathBuf> = None,
        /// Whether TLS begins before the greeting. Clients must be set to expect that.
        client_tls_first: bool = false,
        /// The most clients on one shard.
        client_max_connections: usize = 65_536 => 1..=1 << 24,
        /// The most subscriptions on one connection.
        client_max_subscriptions: usize = 262_144 => 1..=1 << 24,
        /// Memory for the subscriptions of all clients on one shard.
        client_subscription_bytes: Size = Size::mib(256) => Size::kib(4)..=Size::mib(65_536),
        /// A client with more than this waiting to be sent to it is cut off as a slow consumer.
        client_max_pending: Size = Size::mib(64) => Size::kib(64)..=Size::mib(65_536),
        /// When more than this is waiting for all clients of one shard, those furthest behind are cut off.
        client_total_pending: Size = Size::mib(1024) => Size::kib(64)..=Size::mib(1 << 20),
        /// A subscriber that has filled half of client_max_pending holds publishers back, until this
        /// long after it last read, and for this long in all if other subscribers are kept waiting.
        /// With 0s, publishers never wait.
        client_stall_time: Duration = millis(250) => Duration::ZERO..=secs(60),
        /// The bytes a second that a subscriber must read to go on holding publishers back.
        client_stall_rate: Size = Size::mib(8) => Size::kib(1)..=Size::mib(65_536),
        /// How long a client has to finish TLS and present its credentials.
        client_auth_timeout: Duration = secs(5) => millis(100)..=secs(600),
        /// A client that is silent this long is pinged. After two unanswered pings it is closed.
        client_ping_interval: Duration = secs(120) => millis(100)..=secs(86_400),
        /// What happens to a client that may have lost messages and does not subscribe to $BRUIT.gap.
        client_on_gap: OnGap = OnGap::Close,
        /// How long a draining node goes on serving clients after telling them to move.
        client_lame_duck: Duration = millis(500) => Duration::ZERO..=secs(3600),
    }
}

impl Config {
    /// Checks each setting, and those that depend on each other. It reads no file.
    pub fn validate(&self) -> Result<(), Invalid> {
        self.check_ranges()?;
        let invalid = |name: &str, reason: &str| {
            Err(Invalid { name: name.to_owned(), reason: reason.to_owned() })
        };
        match (&self.client_tls_cert, &self.client_tls_key) {
            (Some(_), None) => return invalid("client_tls_cert", "needs --client-tls-key too"),
            (None, Some(_)) => return invalid("client_tls_key", "needs --client-tls-cert too"),
            (None, None) if self.client_tls_ca.is_some() => {
                return invalid("client_tls_ca", "needs --client-tls-cert");
            }
            (None, None) if self.client_tls_first => {
                return invalid("client_tls_first", "needs --client-tls-cert");
            }
            _ => {}
        }
        if let Some(port) = self.exposed_port() {
            let logins = [&self.client_token_file, &self.client_users_file, &self.client_tls_ca];
            if logins.iter().all(|file| file.is_none()) && !self.client_anonymous {
                let reason = "anything but loopback needs --client-token-file, \
                              --client-users-file or --client-tls-ca, or else --client-anonymous true";
                return invalid(port, reason);
            }
            if self.client_tls_cert.is_none() && !self.client_plaintext {
                let reason = "anything but loopback needs --client-tls-cert and --client-tls-key, \
                              or else --client-plaintext true";
                return invalid(port, reason);
            }
        }
        if self.advertised(u16::MAX).is_some_and(|address| !is_reachable(&address)) {
            return invalid("client_advertise", "expected a HOST:PORT that clients can dial");
        }
        Ok(())
    }

    /// The setting of a port that other hosts can reach, if there is one.
    pub(super) fn exposed_port(&self) -> Option<&'static str> {
        let is_exposed = |at: SocketAddr| !at.ip().to_canonical().is_loopback();
        let ports = [("client", self.client), ("client_websocket", self.client_websocket)];
        ports.into_iter().find(|(_, at)| at.is_some_and(is_exposed)).map(|(name, _)| name)
    }

    /// The address to advertise, if any, for a node that listens for clients on `port`.
    pub(crate) fn advertised(&self, port: u16) -> Option<String> {
        let address = self.client_advertise.as_ref()?;
        Some(address.strip_suffix(":0").map_or(address.clone(), |host| format!("{host}:{port}")))
    }
}

/// Whether `address` is a name or an address, with a port, that a client could dial.
pub(super) fn is_reachable(address: &str) -> bool {
    if let Ok(address) = address.parse::<SocketAddr>() {
        return address.port() != 0 && !address.ip().is_unspecified();
    }
    let is_name = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
    address.rsplit_once(':').is_some_and(|(host, port)| {
        (1..250).contains(&host.len())
            && host.bytes().all(is_name)
            && port.parse::<std::num::NonZeroU16>().is_ok()
    })
}

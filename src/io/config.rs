//! The settings that choose and size a backend.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::settings::{Size, Value, settings};

/// A way to move packets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    /// io_uring where it works, and epoll elsewhere.
    #[default]
    Auto,
    /// io_uring, with multishot receives into provided buffers.
    Uring,
    /// epoll, with `recvmmsg` and `sendmmsg`.
    Epoll,
    /// AF_XDP for UDP on one interface, and sockets for the rest.
    Xdp,
}

impl Backend {
    /// The name that `--io` takes.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Uring => "uring",
            Self::Epoll => "epoll",
            Self::Xdp => "xdp",
        }
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

impl std::str::FromStr for Backend {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        [Self::Auto, Self::Uring, Self::Epoll, Self::Xdp]
            .into_iter()
            .find(|backend| text.eq_ignore_ascii_case(backend.name()))
            .ok_or_else(|| "expected auto, uring, epoll or xdp".to_owned())
    }
}

impl Value for Backend {
    const HINT: &'static str = "auto|uring|epoll|xdp";

    fn parse(text: &str) -> Result<Self, String> {
        text.parse()
    }

    fn show(&self) -> Vec<String> {
        vec![self.to_string()]
    }
}

settings! {
    /// How packets are moved.
    pub struct Config {
        /// The I/O backend. `auto` tries io_uring, then epoll, and says which.
        io: Backend = Backend::Auto,
        /// The network interface that `--io xdp` attaches to.
        interface: Option<String> = None,
        /// The kernel buffer asked for each UDP socket, in each direction.
        /// Without CAP_NET_ADMIN, net.core.rmem_max and net.core.wmem_max cap it.
        socket_buffer: Size = Size::mib(4) => Size::kib(64)..=Size::mib(512),
    }
}

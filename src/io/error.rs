//! Why I/O could not be set up, in one line that names the fix.

use std::io;
use std::net::SocketAddr;

use super::Backend;

/// A failure to set up sockets or a backend.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// An address could not be bound.
    #[error("cannot listen on {address} ({protocol}): {cause}{}", bind_fix(cause))]
    Bind {
        /// `TCP` or `UDP`.
        protocol: &'static str,
        /// The address that was asked for.
        address: SocketAddr,
        /// What the kernel said.
        cause: io::Error,
    },
    /// A backend does not work on this host.
    #[error("the {backend} backend is unavailable: {reason}; {fix}")]
    Unavailable {
        /// The backend that was tried.
        backend: Backend,
        /// What failed.
        reason: String,
        /// What would make it work.
        fix: String,
    },
    /// There is no network interface of that name.
    #[error("there is no interface called {name:?}; this host has {known}")]
    NoInterface {
        /// The name that was given.
        name: String,
        /// The names that there are.
        known: String,
    },
    /// A call that should not fail did.
    #[error("cannot {action}: {cause}")]
    System {
        /// What was being done.
        action: &'static str,
        /// What the kernel said.
        cause: io::Error,
    },
}

impl Error {
    pub(super) fn during<E: Into<io::Error>>(action: &'static str) -> impl Fn(E) -> Self {
        move |cause| Self::System { action, cause: cause.into() }
    }
}

fn bind_fix(cause: &io::Error) -> &'static str {
    match cause.raw_os_error() {
        Some(libc::EADDRINUSE) => "; stop the process that holds the port, or choose another",
        Some(libc::EADDRNOTAVAIL) => "; no interface of this host has that address",
        Some(libc::EACCES) => "; ports below 1024 need CAP_NET_BIND_SERVICE",
        Some(libc::EAFNOSUPPORT) => "; this host has no IPv6",
        _ => "",
    }
}

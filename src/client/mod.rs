//! The core NATS protocol, through which applications publish and subscribe.
//!
//! A [`Server`] holds the clients of one shard and reaches sockets and the cluster through a
//! [`Host`]. All shards share one [`Access`].
#![forbid(unsafe_code)]

mod access;
mod config;
mod connection;
mod counters;
mod host;
mod index;
mod outlet;
mod parser;
mod rig;
mod server;
mod session;
mod subscriptions;
#[cfg(test)]
mod tests;
mod text;
mod tls;

pub use access::Access;
pub(crate) use access::read_secrets;
pub use config::Config;
pub use counters::Tally;
pub use host::Host;
#[doc(hidden)]
pub use rig::fuzz;
pub use server::{About, Load, Server};
#[doc(hidden)]
pub use session::{Login, Session, SessionError};
pub(crate) use text::{is_key, is_pattern, is_subject};
pub(crate) use tls::trusting;

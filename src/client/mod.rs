//! The core NATS protocol, through which applications publish and subscribe.
//!
//! A `Server` holds the clients of one shard and reaches sockets and the cluster through a `Host`.
//! All shards share one `Access`.
#![forbid(unsafe_code)]

mod access;
mod config;
mod connection;
mod counters;
mod group;
mod host;
mod index;
mod outlet;
mod parser;
mod patience;
mod pongs;
mod refusal;
mod rig;
mod server;
mod session;
mod subscriptions;
#[cfg(test)]
mod tests;
mod text;
mod tls;

pub(crate) use access::{Access, read_secrets};
pub use config::{Config, OnGap};
pub(crate) use counters::Tally;
pub(crate) use host::{Host, Wires};
pub(crate) use index::{Index, Place};
pub(crate) use patience::Bystanders;
#[doc(hidden)]
pub use rig::fuzz;
pub(crate) use server::{About, Server};
#[doc(hidden)]
pub use session::{Login, Session, SessionError};
pub(crate) use text::{header_key, is_key, is_pattern, is_subject};
pub(crate) use tls::trusting;

/// Where subscribers find gap notices, as JSON.
pub const GAP_SUBJECT: &str = "$BRUIT.gap";

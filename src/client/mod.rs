//! The core NATS protocol, through which applications publish and subscribe.
//!
//! A `Server` holds the clients of one shard and reaches sockets and the cluster through a `Host`.
//! All shards share one `Access`.
#![forbid(unsafe_code)]

mod auth;
mod backlog;
mod config;
mod connection;
mod counters;
mod end;
mod files;
mod group;
mod host;
mod inlet;
pub(crate) mod interest;
mod listing;
mod outlet;
mod pacing;
mod parser;
pub(crate) mod playback;
mod pongs;
mod refusal;
pub(crate) mod resume;
mod rig;
mod server;
mod session;
mod subscriptions;
#[cfg(test)]
mod tests;
mod text;
mod transport;
mod workers;

pub(crate) use auth::Access;
pub use config::{Config, OnGap};
pub(crate) use counters::Tally;
pub(crate) use files::read_secrets;
pub(crate) use files::read_text;
pub(crate) use host::{Host, Wires};
pub use listing::{ClientStatus, SubscriptionStatus, Volume};
pub(crate) use pacing::{Bystanders, Credit, Pacer};
#[doc(hidden)]
pub use rig::fuzz;
pub(crate) use server::{Incident, Server, Shared};
#[doc(hidden)]
pub use session::{Login, Session, SessionError};
pub use text::GAP_SUBJECT;
pub(crate) use text::{
    INBOX_PREFIX, header_key, is_key, is_pattern, is_queue_name, is_subject, new_inbox,
};
#[doc(hidden)]
pub use transport::client_config;
pub(crate) use workers::Workers;

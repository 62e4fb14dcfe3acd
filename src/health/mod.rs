//! Whether a peer is there, and how long to wait for it.
//!
//! Two populations share these parts. Strangers, such as DHT contacts, are only ever asked for
//! something: each has a [`Latency`] and a [`Breaker`], and [`retry`] says when to ask again.
//! Peers that the node depends on, such as gossip links, also send heartbeats and are probed: a
//! [`Monitor`] holds them and moves each through the five [`State`]s.

mod agenda;
mod asymmetry;
mod backoff;
mod config;
mod latency;
mod monitor;
mod phi;
mod record;
pub mod retry;
mod rtt;
mod score;
#[cfg(test)]
mod tests;

pub use asymmetry::Direction;
pub use backoff::Backoff;
pub use config::Config;
pub use latency::Latency;
pub use monitor::{Action, Monitor, Peer, Report, State};
pub use rtt::Rtt;
pub use score::Breaker;

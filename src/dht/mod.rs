//! The BitTorrent Mainline DHT: BEPs 5, 32, 33, 42, 43, 44 and 51.
//!
//! Programs use it through [`node::Dht`](crate::node::Dht). This module holds its settings, the
//! values that it deals in, and the state machine behind it.

mod address;
mod answer;
#[doc(hidden)]
pub mod bencode;
mod config;
mod engine;
mod id;
mod identity;
mod item;
mod keeper;
#[doc(hidden)]
pub mod krpc;
mod limit;
mod operation;
pub(crate) mod query;
mod request;
mod rpc;
mod saved;
mod server;
mod shared;
mod shelf;
mod snapshot;
mod stats;
mod store;
mod swarm;
mod table;
#[cfg(test)]
mod tests;
mod token;
mod votes;
mod walk;

pub use config::Config;
pub use id::{Contact, Id, ParseIdError};
pub use item::{Item, ItemError, ItemKey, Signed};
pub use request::{Pong, Refused, Samples};
pub use shared::{Status, TableStatus};
#[doc(hidden)]
pub use {
    engine::Engine,
    identity::Identity,
    request::{Outcome, Request, Ticket},
    saved::{Saved, SavedError},
    shared::Shared,
    stats::Stats,
};

//! The BitTorrent Mainline DHT: BEPs 5, 32, 33, 42, 43, 44 and 51.
//!
//! Programs use it through [`node::Dht`](crate::node::Dht). This module holds its settings, and the
//! values that it deals in.

mod address;
mod answer;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod bencode;
#[cfg(not(feature = "internals"))]
pub(crate) mod bencode;
mod config;
mod engine;
mod id;
mod identity;
mod item;
mod keeper;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod krpc;
#[cfg(not(feature = "internals"))]
pub(crate) mod krpc;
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
#[cfg(feature = "internals")]
pub use internals::*;
#[cfg(not(feature = "internals"))]
pub(crate) use internals::*;
pub use item::{Item, ItemError, ItemKey, Signed};
pub use request::{Pong, Refused, Samples};
pub use shared::{Status, TableStatus};

mod internals {
    pub use super::{
        engine::Engine,
        identity::Identity,
        request::{Outcome, Request, Ticket},
        saved::{Saved, SavedError},
        shared::Shared,
        stats::Stats,
    };
}

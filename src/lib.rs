//! A gossip engine for Linux.
//!
//! A program embeds a whole [`Node`], which joins a cluster as any relay does. Each subscriber gets
//! each message once and in its publisher's order, or is told of the [`Gap`].
//!
//! ```
//! use bruit::{Config, Event, Message, Node};
//!
//! let first = Node::start(Config::ephemeral())?;
//! let mut orders = first.subscribe("orders.>")?;
//!
//! let mut config = Config::ephemeral();
//! config.node.seed.push(first.addresses().listen.into());
//! let second = Node::start(config)?;
//! second.publisher()?.publish(Message::new("orders.new", b"a kettle"))?;
//!
//! while let Some(event) = orders.recv() {
//!     if let Event::Message { origin, message } = event {
//!         assert_eq!((origin, message.payload), (second.id(), &b"a kettle"[..]));
//!         break;
//!     }
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! [`Publisher`] and [`Subscription`] work from threads and from any async runtime.
//! [`Builder::validate`] sets a hook that can refuse a message before it is forwarded.
//!
//! With `default-features = false` that is all there is. These features add to it:
//!
//! | Feature | Adds |
//! |---|---|
//! | `client` | The NATS port |
//! | `dht` | The BitTorrent DHT |
//! | `ledger` | The VIZ ledger relay |
//! | `xdp` | The AF_XDP backend |
//! | `cli`, the default | All four, and the `bruit` command |

// Much is there only for another feature, or for the tests. The full build finds unused
// private items; public ones show only in a build without `internals` and without this line.
#![cfg_attr(not(feature = "internals"), allow(dead_code, unused_imports))]

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
#[cfg(feature = "dht")]
pub mod dht;
#[cfg(feature = "ledger")]
pub mod dlt;
pub mod health;
pub mod io;
pub mod node;
pub mod settings;
pub mod time;

#[cfg(feature = "internals")]
pub mod admin;
#[cfg(all(feature = "cli", not(feature = "internals")))]
mod admin;
mod arena;
#[cfg(feature = "internals")]
pub mod bench;
#[cfg(all(feature = "cli", not(feature = "internals")))]
mod bench;
mod budget;
#[cfg(feature = "internals")]
pub mod client;
#[cfg(all(feature = "client", not(feature = "internals")))]
mod client;
#[cfg(feature = "internals")]
pub mod counters;
#[cfg(not(feature = "internals"))]
mod counters;
#[cfg(feature = "internals")]
pub mod dedup;
#[cfg(not(feature = "internals"))]
mod dedup;
#[cfg(feature = "internals")]
pub mod gossip;
#[cfg(not(feature = "internals"))]
mod gossip;
mod quota;
#[cfg(feature = "internals")]
pub mod shard;
#[cfg(not(feature = "internals"))]
mod shard;
#[cfg(feature = "internals")]
pub mod sim;
#[cfg(all(feature = "cli", not(feature = "internals")))]
mod sim;
mod words;

/// Without the NATS port, only its rules for subjects, headers and slow readers, which the Rust API shares.
#[cfg(not(feature = "client"))]
mod client {
    mod config;

    pub mod interest;
    mod pacing;
    pub mod playback;
    mod text;

    pub use {config::Config, pacing::*, text::*};
}

pub mod config {
    //! The groups of a [`Config`](crate::Config), and the types of their settings.

    #[cfg(feature = "client")]
    pub use crate::client::{Config as ClientConfig, OnGap};
    pub use crate::gossip::state::Config as StateConfig;
    pub use crate::gossip::{BearerPolicy, Cipher, Config as GossipConfig, Mode};
    pub use crate::io::{Backend, Spin};
    pub use crate::node::{Advertise, CpuList, Follow, NodeConfig, Pin};
    pub use crate::settings::{HostPort, Size};
}

pub use gossip::{Ban, DownReason, Gap, Message, NodeId, Peer, Position, Role, Subjects};
pub use node::{
    Builder, Config, CursorError, Error, Event, Member, MemberEvent, MemberState, Node, OwnedEvent,
    OwnedMessage, Playback, PublishError, Publisher, RequestError, Requester, Start, Subscription,
    header_block,
};

/// Has a property test try the same cases in every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}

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

pub mod admin;
pub mod bench;
mod budget;
pub mod cli;
pub mod client;
pub mod counters;
pub mod dedup;
pub mod dht;
pub mod dlt;
pub mod gossip;
pub mod health;
pub mod io;
pub mod node;
pub mod settings;
pub mod shard;
pub mod sim;
pub mod time;

pub use gossip::{Ban, DownReason, Gap, Message, NodeId, Peer, Position, Subjects};
pub use node::{
    Builder, Config, Error, Event, Node, OwnedEvent, OwnedMessage, PublishError, Publisher,
    RequestError, Requester, Subscription, header_block,
};

//! Moves batches of datagrams and stream bytes for shards. It knows no protocol.
//!
//! Bind sockets with [`socket`], gather each shard's in a [`Setup`], [`prepare`] the set-ups
//! together, and [`Setup::start`] each on the thread that will run it. The loop is then:
//!
//! ```text
//! driver.wait(&mut outbox, timeout)?;          // sends what the last turn wrote, and sleeps
//! driver.dispatch(|event, streams| { .. });    // hands over one bounded batch of input
//! ```
#![allow(unsafe_code)]

mod address;
mod buffers;
mod config;
mod control;
mod driver;
mod epoll;
mod error;
mod listener;
mod outbox;
mod prefetch;
mod privileges;
pub mod socket;
mod sources;
mod spares;
mod stats;
mod streams;
mod token;
pub(crate) mod tun;
mod udp;
mod uring;
mod waker;
mod xdp;

pub(crate) use self::xdp::RawPort;
pub use self::xdp::{Interface, XdpDescription, ZeroCopyObstacle};
pub use config::{Backend, Config};
pub use driver::{Description, Driver, Event, Setup, prepare};
pub use error::Error;
pub use outbox::{Outbox, SocketId, Train};
pub(crate) use prefetch::prefetch;
pub use privileges::drop_capabilities;
pub use socket::Udp;
pub(crate) use spares::Spares;
pub use stats::{BypassDrops, BypassStats, BypassTraffic, Drops, Passes, Stats, Traffic};
pub use streams::{ListenerId, StreamId, Streams};
pub use waker::Waker;

//! How a node moves packets: its backends, their settings, and the privileges that they need.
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
#[cfg(feature = "xdp")]
mod privileges;
#[cfg(feature = "internals")]
pub mod socket;
#[cfg(not(feature = "internals"))]
pub(crate) mod socket;
mod sources;
mod spares;
mod spin;
mod stats;
mod streams;
mod token;
pub(crate) mod tun;
mod udp;
mod uring;
mod waker;
#[cfg(feature = "xdp")]
mod xdp;

pub use config::{Backend, Config};
pub use driver::{Description, XdpDescription};
pub use error::Error;
#[cfg(feature = "internals")]
pub use internals::*;
#[cfg(not(feature = "internals"))]
pub(crate) use internals::*;
pub(crate) use prefetch::prefetch;
#[cfg(feature = "xdp")]
pub use privileges::drop_capabilities;
pub(crate) use spares::Spares;
pub use spin::Spin;

#[cfg(feature = "xdp")]
pub(crate) use self::xdp::RawPort;

/// What moves batches of datagrams and stream bytes for shards. It knows no protocol.
///
/// Bind sockets with `socket`, gather each shard's in a `Setup`, `prepare` the set-ups together, and
/// start each on the thread that will run it. The loop is then:
///
/// ```text
/// driver.wait(&mut outbox, timeout)?;          // sends what the last turn wrote, and sleeps
/// driver.dispatch(|event, streams| { .. });    // hands over one bounded batch of input
/// ```
mod internals {
    pub use super::driver::{Driver, Event, Setup};
    pub use super::outbox::{Outbox, SocketId, Train};
    pub use super::socket::Udp;
    pub use super::stats::{
        BypassDrops, BypassStats, BypassTraffic, Drops, Passes, Stats, Traffic,
    };
    pub use super::streams::{ListenerId, StreamId, Streams};
    pub use super::waker::Waker;
    #[cfg(feature = "xdp")]
    pub use super::{
        driver::prepare,
        xdp::{Interface, ZeroCopyObstacle},
    };
}

use std::net::SocketAddr;
use std::time::Duration;

use super::{Config, Id};
use crate::settings::Size;
use crate::time::Tick;

mod lookups;
mod network;
mod parsing;
mod serving;
mod simulation;
mod table;

fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn at(seconds: u64) -> Tick {
    Tick::ZERO + secs(seconds)
}

fn address(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

/// A private address, each in a /24 of its own.
fn host(number: usize) -> SocketAddr {
    ([10, (number >> 8) as u8, number as u8, 1], 6881).into()
}

fn name(number: usize) -> Id {
    Id::digest(&[&number.to_be_bytes()])
}

/// Settings for a node that is cheap to have thousands of.
fn small(dht: SocketAddr) -> Config {
    Config {
        dht: Some(dht),
        dht_rate_limit: None,
        dht_reply_limit: None,
        dht_peer_bytes: Size::mib(1),
        dht_item_bytes: Size::mib(1),
        dht_dual_id: false,
        ..Config::default()
    }
}

//! A gossip engine for Linux.

pub mod admin;

pub mod bench;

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

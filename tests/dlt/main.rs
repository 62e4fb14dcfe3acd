//! The ledger relay: its codec against outside vectors, its protocol against a strict peer on
//! virtual time, and the binary as real processes.

#[path = "../support/mod.rs"]
pub mod support;

mod backbone;
mod block_log;
mod connections;
mod forks;
mod live;
mod parsers;
mod processes;
mod recordings;
mod recovery;
mod restarts;
mod situations;
mod strict;
mod syncing;
mod transactions;
mod validators;
mod vectors;
mod world;

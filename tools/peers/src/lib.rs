//! Relays and clients of each peer, under one load generator. The binary runs the race with them.

pub mod drivers;
pub mod load;
mod tally;

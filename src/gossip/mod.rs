//! The gossip protocol: encrypted links, HyParView membership and broadcast.
#![forbid(unsafe_code)]

pub mod message;
pub mod subject;

pub use message::{Message, Messages};

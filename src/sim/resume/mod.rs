//! Subscribers that move from node to node with their cursors, and leaves that follow them.

mod case;
mod roamer;

pub use case::run_case;
pub(super) use roamer::{Roamer, Site};

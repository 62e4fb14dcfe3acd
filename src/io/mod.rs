//! Moves batches of datagrams and stream bytes for shards. It knows no protocol.

mod outbox;

pub use outbox::{Outbox, SocketId, Train};

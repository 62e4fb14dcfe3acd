//! The gossip protocol: encrypted links, HyParView membership and broadcast.
#![forbid(unsafe_code)]

mod config;
mod counters;
mod event;
mod identity;
mod keys;
mod lane;
pub mod message;
mod profile;
mod status;
pub mod subject;

pub use config::{BearerPolicy, Config, MAX_FLOOD_PAYLOAD, MAX_RESERVED_PAYLOAD, Mode};
pub use counters::LaneCounters;
pub use event::{
    Ban, Bearer, Delivery, DownReason, Event, Gap, Peer, PublishError, Role, Run, StreamCommand,
    StreamKey,
};
pub use identity::{Identity, NodeId};
pub use keys::{ClusterKey, KeyFileError, KeyId, Keyring, Keys};
pub use lane::{Batch, Lane, Screen, Sockets};
pub use message::{Message, Messages};
pub use profile::Profile;
pub use status::{LaneStatus, LinkStatus};

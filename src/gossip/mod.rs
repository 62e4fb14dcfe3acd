//! The gossip protocol: encrypted links, HyParView membership and broadcast.
#![forbid(unsafe_code)]

pub(crate) mod archive;
pub(crate) mod batch;
pub(crate) mod border;
pub(crate) mod broadcast;
mod config;
mod context;
mod counters;
mod doorbell;
mod event;
mod filter;
mod grant;
mod identity;
pub(crate) mod index;
mod keys;
mod lane;
pub(crate) mod link;
mod membership;
pub mod message;
mod profile;
mod replies;
pub mod state;
mod status;
pub mod subject;
mod summary;
pub(crate) mod wants;
pub(crate) mod wire;
#[doc(hidden)]
pub mod workloads;

pub use broadcast::{Batch, Producer, Screen};
#[cfg(feature = "client")]
pub(crate) use config::check_cluster_name;
pub use config::{BearerPolicy, Cipher, Config, MAX_FLOOD_PAYLOAD, MAX_RESERVED_PAYLOAD, Mode};
pub use counters::LaneCounters;
pub use event::{
    Ban, Bearer, Delivery, DownReason, Event, Gap, Peer, Position, PublishError, Role, Run,
    StreamCommand, StreamKey,
};
pub(crate) use filter::Filter;
pub use grant::{Denial, Grant, lone_cluster};
pub use identity::{Identity, NodeId};
pub use keys::{ClusterKey, KeyFileError, KeyId, Keyring, Keys};
pub use lane::Lane;
pub use link::{PathCheck, PathReport, Sockets};
pub use message::{Message, Messages, Record, Stamp};
pub use profile::Profile;
pub use state::State;
pub use status::{LaneStatus, LinkStatus};
pub use summary::Subjects;

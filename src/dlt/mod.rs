//! A relay and seed node for the VIZ ledger's DLT protocol, as of chain version 3.2.0.
//!
//! [`wire`] reads frames, blocks and transactions in place. The relay is the protocol's state
//! machine, and keeps its blocks in a [`Chain`]: by default a [`RollingChain`], which believes the
//! configured upstream nodes and nobody else.

mod chain;
mod config;
mod counters;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod forge;
#[cfg(not(feature = "internals"))]
pub(crate) mod forge;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod log;
#[cfg(not(feature = "internals"))]
pub(crate) mod log;
mod mempool;
mod relay;
mod rolling;
mod status;
pub mod wire;

pub use chain::{Chain, ChainError, Origin};
pub use config::{Config, Validator};
pub use relay::{BLOCK_SUBJECT, SUBJECT_PREFIX, TRANSACTION_SUBJECT};
#[cfg(feature = "internals")]
#[doc(hidden)]
pub use relay::{Command, Now, PeerId, Relay};
#[cfg(not(feature = "internals"))]
pub(crate) use relay::{Command, Now, PeerId, Relay};
pub use rolling::RollingChain;
pub use status::{ForkState, Mode, PeerState, PeerStatus, Status};

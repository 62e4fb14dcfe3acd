//! Shared state: entries of which every node holds the latest, whoever wrote it and whenever.
//!
//! There are two [`table`]s. One has applications' retained [`values`], whose writes travel as
//! ordinary messages. The other has each node's reserved entries, from which the member list follows
//! ([`directory`]); their writes go from neighbour to neighbour, since a stream for each node would
//! cost every node far more than the entry does. Neighbours [`reconcile`] both when they link, after a
//! gap, and now and then. The [`replica`] does that on lane 0, for the whole node.

mod applier;
mod atlas;
mod author;
mod censor;
mod config;
mod counters;
mod detector;
mod directory;
mod entry;
mod fetched;
mod handle;
mod journal;
mod member;
mod message;
mod peer;
mod peers;
mod ratchet;
mod reconcile;
mod replica;
mod snapshot;
mod table;
#[cfg(test)]
mod tests;
mod values;

pub use applier::{Applier, Readers};
pub(crate) use atlas::{Atlas, Known};
pub(crate) use censor::{Censor, Way};
pub use config::{Config, parse_tag};
pub use counters::{StateCounters, StateDrops, ValueDrops};
pub use entry::{Item, Version};
pub use fetched::Fetched;
pub(crate) use handle::lock;
pub use handle::{Boot, Change, Full, State, Wake, Watcher};
pub use member::{Member, MemberEvent, MemberState};
pub(crate) use replica::Replica;
pub use snapshot::Snapshot;
pub use values::{Usage, Values};

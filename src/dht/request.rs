//! What the node can be asked to do, and what comes of it.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use super::{Contact, Id, Item};

/// Names a [`Request`] until its [`Outcome`] is handed back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(pub(super) u64);

/// Something to find or store.
#[derive(Clone, Debug)]
pub enum Request {
    /// Asks one node whether it is there, and to prove its 256-bit id.
    Ping(SocketAddr),
    /// Asks one node for some of its infohashes.
    Sample(SocketAddr),
    /// Finds the nodes closest to an id.
    FindNode(Id),
    /// Finds the peers of an infohash.
    GetPeers(Id),
    /// Finds the peers of an infohash and joins them, on this port or else the DHT's own.
    Announce(Id, Option<u16>),
    /// Finds the item at a target. A mutable one is checked with this salt.
    Get(Id, Vec<u8>),
    /// Stores an item, but only over this sequence number if one is given.
    Put(Item, Option<i64>),
}

/// An error with which a node answered.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("error {code}: {text:?}")]
pub struct Refused {
    /// The KRPC error code.
    pub code: i64,
    /// What the node said.
    pub text: String,
}

/// The answer to a ping.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pong {
    /// Who answered.
    pub contact: Contact,
    /// How long it took.
    pub round_trip: Duration,
    /// The name and version of its software, as it gave them.
    pub client: Option<Vec<u8>>,
    /// The address at which it sees this node.
    pub seen_as: Option<SocketAddr>,
    /// Its 256-bit id, if it has proven one.
    pub id2: Option<[u8; 32]>,
}

/// Some of the infohashes that a node holds peers for (BEP 51).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Samples {
    /// The ones that it picked.
    pub info_hashes: Vec<Id>,
    /// How many it holds in all.
    pub stored: u64,
    /// How long until it picks others.
    pub interval: Duration,
}

/// All that a request brought in.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Outcome {
    /// The closest nodes that answered, up to eight of each family, closest first.
    pub closest: Vec<Contact>,
    /// The nodes that acknowledged a write.
    pub stored_on: Vec<Contact>,
    /// The peers that they listed.
    pub peers: BTreeSet<SocketAddr>,
    /// The newest valid item that they held.
    pub item: Option<Item>,
    /// The answer to a ping.
    pub pong: Option<Pong>,
    /// The answer to a request for samples.
    pub samples: Option<Samples>,
    /// An error in the last step, with word of a newer version taking precedence.
    pub refused: Option<Refused>,
}

//! What a lane hands to the node around it.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::identity::NodeId;
use super::message::{Message, Messages};
use super::summary::Subjects;
use crate::settings::choice;

/// Messages from one publisher, or word that some will never come.
#[derive(Clone, Copy, Debug)]
pub enum Delivery<'a> {
    /// The next messages of a stream.
    Run(Run<'a>),
    /// Messages of which no copy is left.
    Gap(&'a Gap),
}

/// A message's place in its stream, which is the same at every node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Position {
    /// What one node publishes on one lane in one life has a random id.
    pub stream: u64,
    /// The messages before it in that stream.
    pub number: u64,
}

/// Consecutive messages from one publisher, still in their records.
#[derive(Clone, Copy, Debug)]
pub struct Run<'a> {
    /// The node that published them.
    pub origin: NodeId,
    /// How many links they crossed.
    pub hops: u8,
    /// Where the records begin. `None` for what was published on this node.
    pub position: Option<Position>,
    /// Whether any of them may be retained.
    pub has_values: bool,
    /// The records. The first always names its subject.
    pub records: &'a [u8],
}

impl<'a> Run<'a> {
    /// The messages, borrowed in place.
    #[inline]
    pub fn messages(&self) -> Messages<'a> {
        Messages::new(self.records, self.position.map_or(0, |first| first.number))
    }

    /// The messages, each with its position.
    #[inline]
    pub fn positioned(&self) -> impl Iterator<Item = (Option<Position>, Message<'a>)> + use<'a> {
        let (mut messages, first) = (self.messages(), self.position);
        std::iter::from_fn(move || {
            let message = messages.next()?;
            Some((first.map(|first| Position { number: messages.number(), ..first }), message))
        })
    }
}

/// Notice that messages were missed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gap {
    /// Who published them. `None` after an outage so long that whole streams may be forgotten.
    pub origin: Option<NodeId>,
    /// How many they were, where that can be known.
    pub missed: Option<u64>,
    /// Patterns that cover their subjects.
    pub subjects: Subjects,
    /// The message that follows them, if they were all of one stream.
    #[serde(skip)]
    pub resumes_at: Option<Position>,
}

impl Gap {
    /// Any number of messages may be missing, on any subject.
    pub(crate) fn unknown(origin: Option<NodeId>) -> Self {
        Self { origin, missed: None, subjects: Subjects::all(), resumes_at: None }
    }
}

/// Why a message was not accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PublishError {
    /// The links carry no more just now. Try again after the lane's next turn.
    #[error("the cluster cannot take more just now")]
    Busy,
    /// Payload and headers exceed the limit.
    #[error("the message exceeds the limit of {limit} bytes")]
    TooLarge {
        /// The limit in bytes.
        limit: usize,
    },
    /// The subject is empty, or it, the reply subject or the key is too long.
    #[error("the subject must have 1 to 1,024 bytes, and the reply subject and key at most 1,024")]
    BadField,
    /// A retained message found the store full.
    #[error("the store of retained values is full")]
    StoreFull,
    /// A retained message has a time to live that cannot be read.
    #[error("Bruit-TTL must be a time from 1ms to 49d")]
    BadTtl,
    /// The node is shutting down.
    #[error("the node is draining")]
    Draining,
}

choice! {
    /// What a peer is to this node.
    pub enum Role {
        /// A node of the same cluster.
        Member = "member",
        /// A node of another cluster.
        Gateway = "gateway",
    }
}

choice! {
    /// What carries a link.
    pub enum Bearer {
        /// Datagrams.
        Udp = "udp",
        /// A TCP connection.
        Tcp = "tcp",
    }
}

choice! {
    /// Why a neighbour is one no more.
    pub enum DownReason {
        /// It stopped answering.
        Failed = "failed",
        /// One of the two made room for another neighbour, or this node was silent for too long.
        Evicted = "evicted",
        /// One of the two shut down.
        Left = "left",
        /// A newer link to the same node took over.
        Replaced = "replaced",
        /// An operator banned it.
        Banned = "banned",
        /// The link's key was removed from the key file.
        KeyRemoved = "key_removed",
    }
}

/// A peer at the other end of a link.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peer {
    /// Its id.
    pub id: NodeId,
    /// Where it listens.
    pub address: SocketAddr,
    /// Member or gateway.
    pub role: Role,
    /// The name of its cluster: visible ASCII.
    pub cluster: String,
    /// Where its NATS clients may connect, if its operator advertises that: visible ASCII.
    pub client_address: Option<String>,
}

/// Something that an operator or an embedding program may want to know.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// A neighbour or gateway came up on this lane.
    Up(Peer),
    /// A neighbour or gateway went down on this lane.
    Down(Peer, DownReason),
    /// A neighbour has gone quiet and is being probed.
    Suspected(Peer),
    /// A link moved between UDP and TCP.
    Moved(Peer, Bearer),
    /// A handshake showed that the two nodes cannot be linked.
    Refused {
        /// The other node.
        address: SocketAddr,
        /// The cause, naming what each side has. Parts of it come from the peer.
        reason: String,
    },
    /// The holder of a grant has been refused something. It is told of once a second at most.
    Denied {
        /// The grant's cluster.
        cluster: String,
        /// What it tried.
        denial: super::Denial,
        /// The subject, if it tried to publish: printable ASCII.
        subject: String,
    },
    /// A seed or gateway could not be reached.
    Unreachable {
        /// The address that was tried.
        address: SocketAddr,
        /// The likely cause.
        reason: &'static str,
    },
    /// The lane will dial its seeds or gateways again, so their names should be resolved afresh.
    WantsAddresses,
}

/// Whom an operator quarantines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ban {
    /// One node, wherever it is.
    Node(NodeId),
    /// Every node at an address.
    Address(IpAddr),
}

/// One of a lane's TCP connections. Never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StreamKey(pub u64);

/// What a lane wants done with TCP.
#[derive(Debug)]
pub enum StreamCommand<'a> {
    /// Connect, then report `handle_stream_connected` or `handle_stream_closed`.
    Connect(StreamKey, SocketAddr),
    /// Take all of these bytes, by swapping or draining the buffer. The link's window bounds them.
    Write(StreamKey, &'a mut Vec<u8>),
    /// Close, once what was written has left. Nothing more need be reported.
    Close(StreamKey),
}

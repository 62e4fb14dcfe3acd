//! What a node says of itself, and how that is encoded in its entry.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::gossip::NodeId;
use crate::gossip::wire::{Put, Reader};
use crate::settings::choice;

/// The longest entry that is taken for a member.
pub(super) const MAX_ENTRY: usize = 4096;

/// A node of the cluster.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Member {
    /// Its id.
    pub id: NodeId,
    /// What its operator calls it. Two members may have been given the same name.
    pub name: String,
    /// Where it listens for other nodes.
    pub address: SocketAddr,
    /// Where its NATS clients may connect, if its operator advertises that.
    pub client_address: Option<String>,
    /// The name of its cluster.
    pub cluster: String,
    /// What its operator has tagged it with.
    pub tags: BTreeMap<String, String>,
    /// Whether it is there.
    pub state: MemberState,
}

choice! {
    /// Whether a member is there.
    pub enum MemberState {
        /// It is running and in reach.
        Alive = "alive",
        /// It has shut down in good order.
        Left = "left",
        /// It has crashed, or is out of reach.
        Failed = "failed",
    }
}

choice! {
    /// What has happened to a member.
    pub enum MemberEvent {
        /// It has started, or is in reach again.
        Join = "join",
        /// It has shut down in good order.
        Leave = "leave",
        /// It has crashed, or is out of reach.
        Fail = "fail",
        /// Its tags or addresses have changed.
        Update = "update",
    }
}

impl MemberEvent {
    pub(crate) const ALL: [Self; 4] = [Self::Join, Self::Leave, Self::Fail, Self::Update];

    /// Where subscribers find it, with the member as JSON.
    pub fn subject(self) -> &'static str {
        match self {
            Self::Join => "$BRUIT.member.join",
            Self::Leave => "$BRUIT.member.leave",
            Self::Fail => "$BRUIT.member.fail",
            Self::Update => "$BRUIT.member.update",
        }
    }
}

/// The first byte of a member's entry. A node writes the first and the last; anyone may accuse it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Claim {
    Alive = 0,
    Accused = 1,
    Left = 2,
}

impl Claim {
    pub fn of(payload: &[u8]) -> Option<Self> {
        [Self::Alive, Self::Accused, Self::Left].get(usize::from(*payload.first()?)).copied()
    }
}

/// A member's entry has its id for a key. What else it writes has a key that begins with its id.
pub(super) fn is_key(key: &[u8]) -> bool {
    key.len() == size_of::<NodeId>()
}

/// Whether `text` is safe to show: it has nothing that moves the cursor, or ends a line.
pub(super) fn is_plain(text: &str) -> bool {
    !text.chars().any(|letter| letter.is_control() || (letter.is_whitespace() && letter != ' '))
}

impl Member {
    /// The payload of an event about it.
    pub(crate) fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a member is plain data")
    }

    pub(super) fn encode(&self, claim: Claim) -> Vec<u8> {
        let mut out = vec![claim as u8];
        out.put_bytes(self.name.as_bytes());
        out.put_address(self.address);
        out.put_bytes(self.client_address.as_deref().unwrap_or_default().as_bytes());
        out.put_bytes(self.cluster.as_bytes());
        out.put_list(&Vec::from_iter(&self.tags), |out, (key, value)| {
            out.put_bytes(key.as_bytes());
            out.put_bytes(value.as_bytes());
        });
        out
    }

    pub(super) fn decode(id: NodeId, payload: &[u8], state: MemberState) -> Option<Self> {
        let text = |reader: &mut Reader<'_>| {
            str::from_utf8(reader.bytes()?).ok().filter(|text| is_plain(text)).map(str::to_owned)
        };
        Claim::of(payload)?;
        let reader = &mut Reader(&payload[1..]);
        Some(Self {
            id,
            name: text(reader)?,
            address: reader.address()?,
            client_address: Some(reader.name()?).filter(|address| !address.is_empty()),
            cluster: reader.name()?,
            tags: reader.list(|reader| Some((reader.name()?, text(reader)?)))?,
            state,
        })
    }
}

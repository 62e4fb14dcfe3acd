//! Who a node is: a key pair, and the id that is derived from it.

use std::fmt;
use std::str::FromStr;

use aws_lc_rs::agreement::{PrivateKey, X25519};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// A node's name: the first 16 bytes of a hash of its public key. Written as 32 hex digits.
#[derive(
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    FromBytes,
    IntoBytes,
    Immutable,
    KnownLayout,
    Unaligned,
)]
#[repr(transparent)]
pub struct NodeId(pub [u8; 16]);

impl NodeId {
    pub(crate) fn of_public_key(public_key: &[u8]) -> Self {
        let mut id = [0; 16];
        let mut hasher = blake3::Hasher::new_derive_key("bruit 1 node id");
        hasher.update(public_key).finalize_xof().fill(&mut id);
        Self(id)
    }

    /// The first four bytes as a number, which is uniform over nodes and orders like the id.
    pub(crate) fn prefix(self) -> u32 {
        (u128::from_be_bytes(self.0) >> 96) as u32
    }
}

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&hex::encode(self.0))
    }
}

impl fmt::Debug for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self:.8}")
    }
}

impl FromStr for NodeId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bytes = hex::FromHex::from_hex(text);
        bytes.map(Self).map_err(|_| "expected a node id of 32 hex digits".to_owned())
    }
}

impl serde::Serialize for NodeId {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> serde::Deserialize<'de> for NodeId {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

/// A node's X25519 key pair.
#[derive(Clone)]
pub struct Identity {
    secret: [u8; 32],
    id: NodeId,
}

impl Identity {
    /// A new, random identity.
    pub fn generate() -> Self {
        Self::from_secret(rand::random())
    }

    /// The identity whose private key is `secret`.
    pub fn from_secret(secret: [u8; 32]) -> Self {
        let public_key = PrivateKey::from_private_key(&X25519, &secret)
            .ok()
            .and_then(|key| key.compute_public_key().ok())
            .expect("any 32 bytes are an X25519 private key");
        Self { secret, id: NodeId::of_public_key(public_key.as_ref()) }
    }

    /// The private key, for storing.
    pub fn secret(&self) -> &[u8; 32] {
        &self.secret
    }

    /// The node's id.
    pub fn id(&self) -> NodeId {
        self.id
    }
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Identity").field("id", &self.id).finish_non_exhaustive()
    }
}

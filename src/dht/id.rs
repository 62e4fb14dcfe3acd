//! The 160-bit key space, and the ids that BEP 42 ties to addresses.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use rand::{Rng, RngExt};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use sha1::{Digest, Sha1};

use super::address::Scope;

/// The bits of an id's first four bytes that its address decides.
const ADDRESS_BITS: u32 = !0 << 11;

/// A node id, an infohash or an item's target. Written as 40 hex digits.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(pub [u8; 20]);

/// The XOR of two ids, which orders as a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Distance(u128, u32);

impl Distance {
    pub const MAX: Self = Self(u128::MAX, u32::MAX);
}

impl Id {
    pub(super) const BITS: usize = 160;

    /// The SHA-1 of `parts`, end to end.
    pub(super) fn digest(parts: &[&[u8]]) -> Self {
        Self(parts.iter().fold(Sha1::new(), Digest::chain_update).finalize().into())
    }

    #[inline]
    pub(super) fn from_slice(bytes: &[u8]) -> Option<Self> {
        bytes.try_into().ok().map(Self)
    }

    #[inline]
    fn words(&self) -> (u128, u32) {
        let [ref high @ .., a, b, c, d] = self.0;
        (u128::from_be_bytes(*high), u32::from_be_bytes([a, b, c, d]))
    }

    #[inline]
    pub(super) fn distance(&self, other: &Self) -> Distance {
        let (ours, theirs) = (self.words(), other.words());
        Distance(ours.0 ^ theirs.0, ours.1 ^ theirs.1)
    }

    /// How many leading bits the two share.
    #[inline]
    pub(super) fn shared_bits(&self, other: &Self) -> usize {
        match self.distance(other) {
            Distance(0, low) => 128 + low.leading_zeros() as usize,
            Distance(high, _) => high.leading_zeros() as usize,
        }
    }

    #[inline]
    pub(super) fn bit(&self, index: usize) -> bool {
        self.0[index / 8] & (0x80 >> (index % 8)) != 0
    }

    /// A random id that shares exactly `bits` leading bits with this one.
    pub(crate) fn random_sharing(&self, bits: usize, rng: &mut impl Rng) -> Self {
        let mut distance: [u8; 20] = rng.random();
        distance[..bits / 8].fill(0);
        distance[bits / 8] = (distance[bits / 8] | 0x80) >> (bits % 8);
        Self(std::array::from_fn(|index| self.0[index] ^ distance[index]))
    }

    /// This id with the first 21 bits that BEP 42 demands of a node at `ip`. Addresses that are not
    /// global demand nothing.
    pub(super) fn tied_to(mut self, ip: IpAddr) -> Self {
        if Scope::of(ip) != Scope::Global {
            return self;
        }
        let salt = self.0[19] & 7;
        let checksum = match ip {
            IpAddr::V4(ip) => {
                let masked = ip.to_bits() & 0x030f_3fff | u32::from(salt) << 29;
                crc32c::crc32c(&masked.to_be_bytes())
            }
            IpAddr::V6(ip) => {
                let masked = (ip.to_bits() >> 64) as u64 & 0x0103_070f_1f3f_7fff;
                crc32c::crc32c(&(masked | u64::from(salt) << 61).to_be_bytes())
            }
        };
        let own = (self.words().0 >> 96) as u32 & !ADDRESS_BITS;
        self.0[..4].copy_from_slice(&(checksum & ADDRESS_BITS | own).to_be_bytes());
        self
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&hex::encode(self.0))
    }
}

impl fmt::Debug for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Text that is not an [`Id`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("expected 40 hex digits")]
pub struct ParseIdError;

impl FromStr for Id {
    type Err = ParseIdError;

    fn from_str(text: &str) -> Result<Self, ParseIdError> {
        hex::FromHex::from_hex(text.trim()).map(Self).map_err(|_| ParseIdError)
    }
}

impl Serialize for Id {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Id {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

/// A node of the DHT.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contact {
    /// Its id.
    pub id: Id,
    /// Where it listens.
    pub address: SocketAddr,
}

impl Contact {
    /// Whether its id is one that BEP 42 allows at its address.
    pub fn conforms(&self) -> bool {
        self.id.tied_to(self.address.ip()) == self.id
    }
}

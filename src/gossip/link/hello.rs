//! What two nodes tell each other inside the handshake, and whether that lets them link.

use std::net::SocketAddr;
use std::ops::RangeInclusive;

use crate::gossip::filter::Filter;
use crate::gossip::wire::{Put, Reader};
use crate::gossip::{Cipher, Role};

/// The versions of the link protocol that this release speaks. A link uses the highest in common.
pub const VERSIONS: RangeInclusive<u8> = 1..=1;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hello {
    pub versions: RangeInclusive<u8>,
    pub lanes: u8,
    /// Differs in each life of a node, so that a restart shows.
    pub incarnation: u64,
    /// The most bytes that the sender wants in flight, until its first acknowledgement says.
    pub window: usize,
    pub address: SocketAddr,
    pub cluster: String,
    pub client_address: Option<String>,
    pub filter: Filter,
    pub cipher: Cipher,
}

impl Hello {
    pub fn write(&self, out: &mut Vec<u8>) {
        out.put(&[*self.versions.start(), *self.versions.end(), self.lanes]);
        out.put(&self.incarnation.to_le_bytes());
        out.put_varint(self.window as u64);
        out.put_address(self.address);
        out.put_bytes(self.cluster.as_bytes());
        out.put_bytes(self.client_address.as_deref().unwrap_or_default().as_bytes());
        out.put_bytes(&self.filter.patterns().join(&b' '));
        out.put(&[u8::from(self.cipher == Cipher::Aegis)]);
    }

    /// Later versions may add fields at the end, and never change these.
    pub fn read(reader: &mut Reader<'_>) -> Option<Self> {
        let [oldest, newest, lanes] = reader.array()?;
        Some(Self {
            versions: oldest..=newest,
            lanes,
            incarnation: reader.u64()?,
            window: reader.varint()? as usize,
            address: reader.address()?,
            cluster: reader.name()?,
            client_address: Some(reader.name()?).filter(|address| !address.is_empty()),
            filter: {
                let patterns = reader.bytes()?.split(|byte| *byte == b' ');
                Filter::new(patterns.filter(|pattern| !pattern.is_empty()).map(<[u8]>::to_vec))
            },
            cipher: if reader.u8() == Some(1) { Cipher::Aegis } else { Cipher::Gcm },
        })
    }

    /// Why this node and that peer cannot link. Both ends come to the same verdict.
    pub fn mismatch(&self, peer: &Self, role: Role) -> Option<String> {
        let (ours, theirs) = (&self.versions, &peer.versions);
        let differs = |what: &str, ours: &dyn std::fmt::Display, theirs: &dyn std::fmt::Display| {
            Some(format!("the peer {what} {theirs}, and this node {what} {ours}"))
        };
        if ours.start().max(theirs.start()) > ours.end().min(theirs.end()) {
            let [ours, theirs] = [ours, theirs].map(|v| format!("{} to {}", v.start(), v.end()));
            return differs("speaks versions", &ours, &theirs);
        }
        if self.lanes != peer.lanes {
            return differs("has a lane count of", &self.lanes, &peer.lanes);
        }
        match role {
            Role::Member if self.cluster != peer.cluster => {
                differs("is in cluster", &self.cluster, &peer.cluster)
            }
            Role::Member if self.filter != peer.filter => {
                differs("imports", &self.filter, &peer.filter)
            }
            Role::Gateway if self.cluster == peer.cluster => Some(format!(
                "a gateway joins two clusters, and both ends are in cluster {}: set --cluster",
                self.cluster
            )),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn speaking(versions: RangeInclusive<u8>) -> Hello {
        Hello {
            versions,
            lanes: 8,
            incarnation: 1,
            window: 1 << 20,
            address: "[::1]:7740".parse().unwrap(),
            cluster: "default".to_owned(),
            client_address: Some("relay.example:4222".to_owned()),
            filter: Filter::new([b"b.>".to_vec(), b"a".to_vec()]),
            cipher: Cipher::Aegis,
        }
    }

    #[test]
    fn a_later_release_links_if_a_version_is_shared_and_is_otherwise_refused_by_name() {
        let mut bytes = Vec::new();
        speaking(1..=2).write(&mut bytes);
        bytes.extend(b"later fields");
        let later = Hello::read(&mut Reader(&bytes)).unwrap();
        assert_eq!(later, speaking(1..=2));
        assert_eq!(speaking(1..=1).mismatch(&later, Role::Member), None);
        assert_eq!(
            speaking(1..=1).mismatch(&speaking(2..=3), Role::Member).unwrap(),
            "the peer speaks versions 2 to 3, and this node speaks versions 1 to 1"
        );
    }

    #[test]
    fn a_name_that_could_break_a_line_is_unreadable() {
        let mut bytes = Vec::new();
        Hello { cluster: "a\r\nb".to_owned(), ..speaking(1..=1) }.write(&mut bytes);
        assert_eq!(Hello::read(&mut Reader(&bytes)), None);
    }
}

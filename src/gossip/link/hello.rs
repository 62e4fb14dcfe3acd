//! What two nodes tell each other inside the handshake, and whether that lets them link.

use std::net::SocketAddr;
use std::ops::RangeInclusive;

use crate::gossip::filter::Filter;
use crate::gossip::wire::{Put, Reader};
use crate::gossip::{Cipher, Role};

/// The versions of the link protocol that this release speaks. A link uses the highest in common.
pub const VERSIONS: RangeInclusive<u8> = 2..=2;

/// What a stock host's socket holds.
const USUAL_BUFFER: usize = 104 << 10;

/// The kinds of extension.
mod extension {
    pub const BUFFER: u64 = 1;
    pub const NAMESAKE: u64 = 2;
    pub const GRANT: u64 = 3;
    pub const FOLLOWS: u64 = 4;
}

/// Optional parts of the protocol, a bit each. A link uses those that both hellos name, so bits
/// that this release does not know drop out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capabilities(u64);

impl Capabilities {
    /// Packets are sealed with AEGIS-128X2. Without it, with AES-128-GCM.
    pub const AEGIS: Self = Self(1);
    /// Either end may send parity.
    pub const FEC: Self = Self(2);

    pub fn with(self, other: Self, is_offered: bool) -> Self {
        if is_offered { Self(self.0 | other.0) } else { self }
    }

    pub fn has(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }
}

/// What a link runs on, which both ends work out from the two hellos.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    pub version: u8,
    pub capabilities: Capabilities,
}

impl Terms {
    pub fn cipher(self) -> Cipher {
        if self.capabilities.has(Capabilities::AEGIS) { Cipher::Aegis } else { Cipher::Gcm }
    }
}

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
    /// Whether the sender follows interest, and will say what it wants of that.
    pub follows: bool,
    pub capabilities: Capabilities,
    /// The bytes that the sender's socket holds, and so the largest burst that it can take.
    pub buffer: usize,
    /// In a refusal: where a node with the dialler's id is running.
    pub namesake: Option<SocketAddr>,
    /// In an answer to the holder of a grant: the grant's cluster, and its bytes a second or zero.
    pub grant: Option<(String, u64)>,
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
        out.put_varint(self.capabilities.0);
        put_extension(out, extension::BUFFER, |body| body.put_varint(self.buffer as u64));
        if self.follows {
            put_extension(out, extension::FOLLOWS, |_| {});
        }
        if let Some(address) = self.namesake {
            put_extension(out, extension::NAMESAKE, |body| body.put_address(address));
        }
        if let Some((cluster, rate)) = &self.grant {
            put_extension(out, extension::GRANT, |body| {
                body.put_bytes(cluster.as_bytes());
                body.put_varint(*rate);
            });
        }
    }

    /// No version changes these fields, so that any two releases can name their difference.
    /// Extensions follow them, each a kind and its bytes.
    pub fn read(reader: &mut Reader<'_>) -> Option<Self> {
        let [oldest, newest, lanes] = reader.array()?;
        let mut hello = Self {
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
            capabilities: Capabilities(reader.varint()?),
            buffer: USUAL_BUFFER,
            follows: false,
            namesake: None,
            grant: None,
        };
        while !reader.is_empty() {
            let (kind, mut body) = (reader.varint()?, Reader(reader.bytes()?));
            match kind {
                extension::FOLLOWS => hello.follows = true,
                extension::BUFFER => hello.buffer = body.varint()? as usize,
                extension::NAMESAKE => hello.namesake = Some(body.address()?),
                extension::GRANT => hello.grant = Some((body.name()?, body.varint()?)),
                _ => {}
            }
        }
        Some(hello)
    }

    /// The terms of a link with that peer. They mean nothing if there is a mismatch.
    pub fn agree(&self, peer: &Self) -> Terms {
        Terms {
            version: *self.versions.end().min(peer.versions.end()),
            capabilities: Capabilities(self.capabilities.0 & peer.capabilities.0),
        }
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

            Role::Gateway if self.cluster == peer.cluster => Some(format!(
                "a gateway joins two clusters, and both ends are in cluster {}: set --cluster",
                self.cluster
            )),
            _ => None,
        }
    }
}

fn put_extension(out: &mut Vec<u8>, kind: u64, write: impl FnOnce(&mut Vec<u8>)) {
    let mut body = Vec::new();
    write(&mut body);
    out.put_varint(kind);
    out.put_bytes(&body);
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
            buffer: 1 << 16,
            follows: true,
            namesake: "10.0.0.1:7740".parse().ok(),
            grant: Some(("shop".to_owned(), 1 << 20)),
            address: "[::1]:7740".parse().unwrap(),
            cluster: "default".to_owned(),
            client_address: Some("relay.example:4222".to_owned()),
            filter: Filter::new([b"b.>".to_vec(), b"a".to_vec()]),
            capabilities: Capabilities::AEGIS,
        }
    }

    #[test]
    fn a_later_release_links_if_a_version_is_shared_and_is_otherwise_refused_by_name() {
        let mut bytes = Vec::new();
        let sent = Hello { capabilities: Capabilities(1 << 40 | 1), ..speaking(2..=3) };
        sent.write(&mut bytes);
        bytes.put_varint(900);
        bytes.put_bytes(b"a later extension");
        let later = Hello::read(&mut Reader(&bytes)).unwrap();
        assert_eq!(later, sent);
        let this = speaking(VERSIONS);
        assert_eq!(this.mismatch(&later, Role::Member), None);
        let terms = Terms { version: 2, capabilities: Capabilities::AEGIS };
        assert_eq!([this.agree(&later), later.agree(&this)], [terms; 2]);
        assert_eq!(
            this.mismatch(&speaking(3..=4), Role::Member).unwrap(),
            "the peer speaks versions 3 to 4, and this node speaks versions 2 to 2"
        );
    }

    #[test]
    fn a_name_that_could_break_a_line_is_unreadable() {
        let mut bytes = Vec::new();
        Hello { cluster: "a\r\nb".to_owned(), ..speaking(VERSIONS) }.write(&mut bytes);
        assert_eq!(Hello::read(&mut Reader(&bytes)), None);
    }
}

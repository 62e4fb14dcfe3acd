//! Membership messages: a tag and fields. Fields that a later version appends are ignored.

use std::net::SocketAddr;
use std::time::Duration;

use smallvec::SmallVec;

use super::census::{Sighting, Sightings};
use crate::gossip::wire::{Put, Reader};
use crate::gossip::{DownReason, NodeId, Subjects};
use crate::time::Tick;

/// The most contacts in one message, and the most steps in one walk.
pub const MAX_ITEMS: usize = 16;

/// A node that may be dialled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Contact {
    pub id: NodeId,
    pub address: SocketAddr,
    /// How much longer it may be passed on. Only the node and its neighbours renew this, so
    /// gossip cannot keep the dead alive.
    pub life: Duration,
    /// Whether it had a free place in its active view.
    pub has_room: bool,
}

/// How hard a node asks to become a neighbour.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    /// Only into a free place.
    Low,
    /// The asker is full, and will send its oldest neighbour along: that needs two free places.
    Pair,
    /// The asker has no neighbour, and may force its way in.
    Alone,
    /// The asker looks for a split-off part of the cluster. The beacon is given once it is steady.
    Merge { beacon: Option<u32>, has_room: bool },
    /// The asker is a leaf, and wants to know the backbone's relays.
    Leaf,
}

/// The links that a shuffle came by, each named as the node at its near end knows it.
pub type Trail = SmallVec<[u32; MAX_ITEMS]>;

#[derive(Clone, Debug, PartialEq)]
pub enum Message {
    /// Asks a seed for a place, for a walk, and for some past joiners.
    Join {
        room: u8,
    },
    Welcome {
        is_accepted: bool,
        contacts: Vec<Contact>,
    },
    ForwardJoin {
        ttl: u8,
        joiner: Contact,
    },
    Neighbor(Priority),
    /// `displaced` lost its place to make room, and needs a partner.
    Accept {
        displaced: Option<Contact>,
    },
    /// Ends a link or refuses a request. `referral` has a free place.
    Disconnect {
        reason: DownReason,
        referral: Option<Contact>,
    },
    /// The sender could not reach this node. It is a hint, never a verdict.
    Fail(NodeId),
    Shuffle {
        ttl: u8,
        trail: Trail,
        contacts: Vec<Contact>,
    },
    ShuffleReply {
        trail: Trail,
        contacts: Vec<Contact>,
    },
    Heartbeat(Sightings),
    Probe(u32),
    Answer {
        probe: u32,
        at: Tick,
    },
    /// Asks whether the receiver reaches this node.
    Canvass(NodeId),
    Witness {
        of: NodeId,
        is_reached: bool,
    },
    /// Parts of the cluster have met after so long apart that streams may have been forgotten.
    Outage(Subjects),
    /// A backbone's members, in the order in which this leaf is to prefer them.
    Relays(Vec<Contact>),
}

const REASONS: [DownReason; 6] = [
    DownReason::Failed,
    DownReason::Evicted,
    DownReason::Left,
    DownReason::Replaced,
    DownReason::Banned,
    DownReason::KeyRemoved,
];

pub enum Unreadable {
    Malformed,
    Unknown,
}

impl Message {
    pub fn write(&self, out: &mut Vec<u8>) {
        let put_trail = |out: &mut Vec<u8>, trail| {
            out.put_list(trail, |out, link: &u32| out.put(&link.to_le_bytes()))
        };
        match self {
            Self::Join { room } => out.put(&[1, *room]),
            Self::Welcome { is_accepted, contacts } => {
                out.put(&[2, (*is_accepted).into()]);
                out.put_list(contacts, put_contact);
            }
            Self::ForwardJoin { ttl, joiner } => {
                out.put(&[3, *ttl]);
                put_contact(out, joiner);
            }
            Self::Neighbor(Priority::Low) => out.put(&[4, 0]),
            Self::Neighbor(Priority::Pair) => out.put(&[4, 1]),
            Self::Neighbor(Priority::Alone) => out.put(&[4, 2]),
            Self::Neighbor(Priority::Merge { beacon, has_room }) => {
                out.put(&[4, 3, (*has_room).into()]);
                put_trail(out, beacon.as_slice());
            }
            Self::Neighbor(Priority::Leaf) => out.put(&[4, 4]),
            Self::Accept { displaced } => {
                out.put(&[5]);
                out.put_list(displaced.as_slice(), put_contact);
            }
            Self::Disconnect { reason, referral } => {
                out.put(&[
                    6,
                    REASONS.iter().position(|each| each == reason).unwrap_or_default() as u8,
                ]);
                out.put_list(referral.as_slice(), put_contact);
            }
            Self::Fail(id) => out.put(&[&[7][..], &id.0].concat()),
            Self::Shuffle { ttl, trail, contacts } => {
                out.put(&[8, *ttl]);
                put_trail(out, trail);
                out.put_list(contacts, put_contact);
            }
            Self::ShuffleReply { trail, contacts } => {
                out.put(&[9]);
                put_trail(out, trail);
                out.put_list(contacts, put_contact);
            }
            Self::Heartbeat(sightings) => {
                out.put(&[10]);
                out.put_list(sightings, |out, sighting| {
                    out.put(&sighting.prefix.to_le_bytes());
                    out.put_varint(
                        (sighting.life.as_millis() as u64 / 8) << 1
                            | u64::from(sighting.is_veteran),
                    );
                });
            }
            Self::Probe(probe) => {
                out.put(&[11]);
                out.put(&probe.to_le_bytes());
            }
            Self::Answer { probe, at } => {
                out.put(&[12]);
                out.put(&probe.to_le_bytes());
                out.put(&at.as_nanos().to_le_bytes());
            }
            Self::Canvass(id) => out.put(&[&[13][..], &id.0].concat()),
            Self::Witness { of, is_reached } => {
                out.put(&[&[14, (*is_reached).into()][..], &of.0].concat())
            }
            Self::Outage(subjects) => {
                out.put(&[15]);
                out.put_bytes(subjects.as_bytes());
            }
            Self::Relays(contacts) => {
                out.put(&[16]);
                out.put_list(contacts, put_contact);
            }
        }
    }

    pub fn read(bytes: &[u8]) -> Result<Self, Unreadable> {
        match bytes.split_first() {
            Some((tag @ 1..=16, fields)) => {
                Self::read_fields(*tag, &mut Reader(fields)).ok_or(Unreadable::Malformed)
            }
            Some(_) => Err(Unreadable::Unknown),
            None => Err(Unreadable::Malformed),
        }
    }

    fn read_fields(tag: u8, reader: &mut Reader<'_>) -> Option<Self> {
        let trail = |reader: &mut Reader<'_>| {
            reader.list(Reader::u32).filter(|trail: &Trail| trail.len() <= MAX_ITEMS)
        };
        let contacts = |reader: &mut Reader<'_>| {
            reader.list(contact).filter(|list: &Vec<_>| list.len() <= MAX_ITEMS)
        };
        Some(match tag {
            1 => Self::Join { room: reader.u8()? },
            2 => Self::Welcome { is_accepted: reader.u8()? != 0, contacts: contacts(reader)? },
            3 => Self::ForwardJoin { ttl: reader.u8()?, joiner: contact(reader)? },
            4 => Self::Neighbor(match reader.u8()? {
                1 => Priority::Pair,
                2 => Priority::Alone,
                3 => Priority::Merge { has_room: reader.u8()? != 0, beacon: trail(reader)?.pop() },
                4 => Priority::Leaf,
                _ => Priority::Low,
            }),
            5 => Self::Accept { displaced: contacts(reader)?.pop() },
            6 => Self::Disconnect {
                reason: *REASONS.get(usize::from(reader.u8()?)).unwrap_or(&DownReason::Evicted),
                referral: contacts(reader)?.pop(),
            },
            7 => Self::Fail(reader.node_id()?),
            8 => Self::Shuffle {
                ttl: reader.u8()?,
                trail: trail(reader)?,
                contacts: contacts(reader)?,
            },
            9 => Self::ShuffleReply { trail: trail(reader)?, contacts: contacts(reader)? },
            10 => Self::Heartbeat(reader.list(|reader| {
                let (prefix, rest) = (reader.u32()?, reader.varint()?);
                Some(Sighting {
                    prefix,
                    life: Duration::from_millis((rest >> 1) * 8),
                    is_veteran: rest & 1 != 0,
                })
            })?),
            11 => Self::Probe(reader.u32()?),
            12 => Self::Answer { probe: reader.u32()?, at: Tick::from_nanos(reader.u64()?) },
            13 => Self::Canvass(reader.node_id()?),
            14 => Self::Witness { is_reached: reader.u8()? != 0, of: reader.node_id()? },
            15 => {
                Self::Outage(Subjects::of(reader.bytes().filter(|it| it.len() <= u8::MAX.into())?))
            }
            _ => Self::Relays(contacts(reader)?),
        })
    }
}

fn put_contact(out: &mut Vec<u8>, contact: &Contact) {
    out.put(&contact.id.0);
    out.put_address(contact.address);
    out.put_millis(contact.life);
    out.put(&[contact.has_room.into()]);
}

fn contact(reader: &mut Reader<'_>) -> Option<Contact> {
    Some(Contact {
        id: reader.node_id()?,
        address: reader.address()?,
        life: reader.millis()?,
        has_room: reader.u8()? != 0,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_message_survives_the_wire_and_trailing_fields_but_no_cut() {
        let id = NodeId([7; 16]);
        let contact = Contact {
            id,
            address: "[::1]:9".parse().unwrap(),
            life: Duration::from_secs(3),
            has_room: true,
        };
        let sighting = Sighting { prefix: 9, life: Duration::from_millis(800), is_veteran: true };
        let (trail, contacts) = (Trail::from_slice(&[1, 2]), vec![contact; 2]);
        for message in [
            Message::Join { room: 5 },
            Message::Welcome { is_accepted: true, contacts: contacts.clone() },
            Message::ForwardJoin { ttl: 3, joiner: contact },
            Message::Neighbor(Priority::Alone),
            Message::Neighbor(Priority::Merge { beacon: Some(4), has_room: true }),
            Message::Accept { displaced: None },
            Message::Disconnect { reason: DownReason::Left, referral: Some(contact) },
            Message::Fail(id),
            Message::Shuffle { ttl: 2, trail: trail.clone(), contacts: contacts.clone() },
            Message::ShuffleReply { trail, contacts },
            Message::Heartbeat(Sightings::from_slice(&[sighting])),
            Message::Probe(1),
            Message::Answer { probe: 1, at: Tick::from_nanos(5) },
            Message::Canvass(id),
            Message::Witness { of: id, is_reached: true },
            Message::Outage(Subjects::of(b"a.> b")),
            Message::Neighbor(Priority::Leaf),
            Message::Relays(vec![contact]),
        ] {
            let mut bytes = Vec::new();
            message.write(&mut bytes);
            assert!(
                (0..bytes.len()).all(|len| Message::read(&bytes[..len]).is_err()),
                "{message:?}"
            );
            bytes.extend([1, 2, 3]);
            assert_eq!(Message::read(&bytes).ok(), Some(message));
        }
    }
}

//! What shards tell each other, as entries of the shared state.
//!
//! An entry is only ever the latest word, and entries overtake each other. So each stands alone, and
//! an answer names the round of the question that it answers.

use std::ops::Range;

use super::ids::{GroupId, ShardId};
use crate::gossip::wire::{Put, Reader};

/// What an entry is about. Its key is this, after the shard that wrote it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Topic {
    /// Some of a service's patterns and groups.
    Page { service: u8, number: u64 },
    /// How many of a group's jobs have come from each sender.
    Receipts(GroupId),
    /// A roll call.
    Call,
    /// The answers to all roll calls.
    Answers,
    /// Jobs of a stream that name no member of a group.
    Claim { stream: u64, group: GroupId },
    /// Which of those the claimant is to do.
    Ruling { claimant: ShardId, stream: u64, group: GroupId },
}

impl Topic {
    pub fn key(self, writer: ShardId) -> Vec<u8> {
        let (kind, numbers): (u8, &[u64]) = match self {
            Self::Page { service, number } => (1, &[number << 8 | u64::from(service)]),
            Self::Receipts(group) => (2, &[group.0]),
            Self::Call => (3, &[]),
            Self::Answers => (4, &[]),
            Self::Claim { stream, group } => (5, &[stream, group.0]),
            Self::Ruling { claimant, stream, group } => (6, &[claimant.0, stream, group.0]),
        };
        let numbers = [writer.0].into_iter().chain(numbers.iter().copied());
        [kind].into_iter().chain(numbers.flat_map(u64::to_le_bytes)).collect()
    }

    pub fn read(key: &[u8]) -> Option<(ShardId, Self)> {
        let mut key = Reader(key);
        let (kind, writer) = (key.u8()?, ShardId(key.u64()? & !0xff));
        let topic = match kind {
            1 => key.u64().map(|both| Self::Page { service: both as u8, number: both >> 8 })?,
            2 => Self::Receipts(GroupId(key.u64()?)),
            3 => Self::Call,
            4 => Self::Answers,
            5 => Self::Claim { stream: key.u64()?, group: GroupId(key.u64()?) },
            6 => Self::Ruling {
                claimant: ShardId(key.u64()?),
                stream: key.u64()?,
                group: GroupId(key.u64()?),
            },
            _ => return None,
        };
        Some((writer, topic))
    }
}

/// Entries to write, or with `None` to delete.
pub(super) type Writes = Vec<(Topic, Option<Vec<u8>>)>;

/// Reads items up to the end, or to the first that is malformed.
pub(super) fn items<'a, T>(
    mut reader: Reader<'a>,
    mut item: impl FnMut(&mut Reader<'a>) -> Option<T>,
) -> impl Iterator<Item = T> {
    std::iter::from_fn(move || item(&mut reader)).fuse()
}

pub(super) fn read_range(reader: &mut Reader<'_>) -> Option<Range<u64>> {
    let first = reader.varint()?;
    Some(first..first + reader.varint()?)
}

pub(super) fn put_range(range: &Range<u64>, out: &mut Vec<u8>) {
    out.put_varint(range.start);
    out.put_varint(range.end - range.start);
}

//! The text that a subscriber keeps, and what it stands for.

use std::time::Duration;

use data_encoding::BASE64URL_NOPAD;

use super::sketch::{Sketch, WAYS};
use crate::gossip::NodeId;
use crate::gossip::wire::{Put, Reader};

const VERSION: u8 = 1;
/// The longest text. With the rest of a request it fits the default `max_payload`.
pub const MAX_LEN: usize = 1000 << 10;
const CHECK_LEN: usize = 6;
const LISTED: u8 = 0;
const SKETCHED: u8 = 1;
/// They share a byte with a lane's number.
const IS_HEARSAY: u8 = 1 << 6;
const IS_RELEVANT: u8 = 1 << 7;

/// Why a subscription cannot resume from a cursor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CursorError {
    /// It is not as a node gave it out.
    #[error("the cursor is damaged")]
    Damaged,
    /// No node gives out one so long.
    #[error("the cursor is over 1000 KiB long")]
    Oversized,
    /// Its format is that of a later release.
    #[error("the cursor is of a later release")]
    LaterRelease,
    /// It was given out at a time that has yet to come.
    #[error("the cursor is from the future: a clock is wrong")]
    Future,
    /// It was given out for another pattern.
    #[error("the cursor is for another subject")]
    OtherSubject,
    /// It was given out by a cluster that has nothing to do with this one.
    #[error("the cursor is from another network")]
    OtherNetwork,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Entry {
    pub stream: u64,
    pub lane: u8,
    pub number: u64,
    /// How long the stream had been silent, in whole seconds.
    pub idle: Duration,
    pub is_hearsay: bool,
    pub is_relevant: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Places {
    Listed(Vec<Entry>),
    /// Nearly every stream stood where it had come to at the time of issue.
    Sketched(Sketch),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Cursor {
    pub lanes: u8,
    pub pattern: u32,
    pub issuer: NodeId,
    /// By the wall clock.
    pub issued_at: Duration,
    /// How long before that the streams begin that it does not name.
    pub reach: Duration,
    pub places: Places,
}

pub(super) fn digest<const N: usize>(bytes: &[u8]) -> [u8; N] {
    *blake3::hash(bytes).as_bytes().first_chunk().expect("it has 32 bytes")
}

/// Adds the checksum, and makes text of it.
pub(crate) fn seal(mut fields: Vec<u8>) -> String {
    fields.put(&digest::<CHECK_LEN>(&fields));
    BASE64URL_NOPAD.encode(&fields)
}

impl Cursor {
    pub fn write(&self) -> String {
        let mut out = vec![VERSION, self.lanes];
        out.put(&self.pattern.to_le_bytes());
        out.put(&self.issuer.0);
        out.put_millis(self.issued_at);
        out.put_millis(self.reach);
        match &self.places {
            Places::Listed(entries) => {
                out.push(LISTED);
                for it in entries {
                    let flag = |bit, is_set| if is_set { bit } else { 0 };
                    out.push(
                        it.lane
                            | flag(IS_HEARSAY, it.is_hearsay)
                            | flag(IS_RELEVANT, it.is_relevant),
                    );
                    out.put(&it.stream.to_le_bytes());
                    out.put_varint(it.number);
                    out.put_varint(it.idle.as_secs());
                }
            }
            Places::Sketched(sketch) => {
                out.push(SKETCHED);
                sketch.cells.as_flattened().iter().for_each(|sum| out.put(&sum.to_le_bytes()));
            }
        }
        seal(out)
    }

    pub fn read(text: &[u8]) -> Result<Self, CursorError> {
        let text = Some(text.trim_ascii())
            .filter(|it| it.len() <= MAX_LEN)
            .ok_or(CursorError::Oversized)?;
        let bytes = BASE64URL_NOPAD.decode(text).map_err(|_| CursorError::Damaged)?;
        let checked =
            bytes.split_last_chunk().filter(|(body, check)| digest::<CHECK_LEN>(body) == **check);
        match checked.ok_or(CursorError::Damaged)?.0 {
            [VERSION, fields @ ..] => Self::read_fields(Reader(fields)).ok_or(CursorError::Damaged),
            _ => Err(CursorError::LaterRelease),
        }
    }

    fn read_fields(mut reader: Reader<'_>) -> Option<Self> {
        let (lanes, pattern, issuer) = (reader.u8()?, reader.u32()?, reader.node_id()?);
        let (issued_at, reach, kind) = (reader.millis()?, reader.millis()?, reader.u8()?);
        let mut entries = Vec::new();
        while kind == LISTED && !reader.is_empty() {
            let first = reader.u8()?;
            entries.push(Entry {
                lane: Some(first & (IS_HEARSAY - 1)).filter(|lane| *lane < lanes)?,
                is_hearsay: first & IS_HEARSAY != 0,
                is_relevant: first & IS_RELEVANT != 0,
                stream: reader.u64()?,
                number: reader.varint()?,
                idle: Duration::from_secs(reader.varint()?),
            });
        }
        let cells = Vec::from_iter(std::iter::from_fn(|| Some([reader.u32()?, reader.u32()?])));
        let places = match kind {
            LISTED => Places::Listed(entries),
            SKETCHED if !cells.is_empty() && cells.len().is_multiple_of(WAYS) => {
                Places::Sketched(Sketch { cells })
            }
            _ => return None,
        };
        Some(Self { lanes, pattern, issuer, issued_at, reach, places })
    }
}

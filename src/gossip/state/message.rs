//! What two neighbours say about shared state. The messages form one stream of bytes in each
//! direction, which control frames carry in pieces.

use std::net::SocketAddr;
use std::time::Duration;

use super::entry::Item;
use super::table::{FANOUT, Range};
use crate::gossip::wire::{Put, Reader};

/// The most fingerprints in one request.
pub const MAX_LISTED: usize = 64;

const HELLO: u8 = 1;
const ENTRY: u8 = 2;
const CHANGED: u8 = 3;
const COMPARE: u8 = 4;
const DIFFER: u8 = 5;
const FETCH: u8 = 6;
const FETCHED: u8 = 7;

/// Which of the two tables a message is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Members, and what they say of themselves.
    Reserved = 0,
    /// Applications' retained values.
    Values = 1,
}

impl Kind {
    pub const ALL: [Self; 2] = [Self::Reserved, Self::Values];
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Request {
    /// In which children of this range do you have something else than these sums?
    Compare { range: Range, sums: [u64; FANOUT] },
    /// Send your entries in this span of positions that are at least this old, and not among these.
    Fetch { first: u32, last: u32, min_age: Duration, held: Vec<u64> },
}

/// Requests are answered in order, so an answer need not name its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    /// A bit for each child.
    Differ(u16),
    /// Follows the entries. Some may have been too young, and there may be more from `next` on.
    Fetched { has_withheld: bool, next: Option<u32> },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Message<'a> {
    /// Comes first: the sender's wall clock in nanoseconds, and where it reaches the receiver.
    Hello {
        wall: u64,
        seen_at: SocketAddr,
    },
    Entry(Kind, Item<'a>),
    /// The sender has gained entries that it will not send unasked.
    Changed(Kind),
    Request(Kind, Request),
    Answer(Kind, Answer),
    /// Of a later release.
    Unknown,
}

impl<'a> Message<'a> {
    /// Appends the message, after its length.
    pub fn write(&self, out: &mut Vec<u8>) {
        let start = out.len();
        out.put(&[0; 4]);
        match self {
            Self::Hello { wall, seen_at } => {
                out.put(&[HELLO, 0]);
                out.put(&wall.to_le_bytes());
                out.put_address(*seen_at);
            }
            Self::Entry(kind, item) => {
                out.put(&[ENTRY, *kind as u8]);
                item.write(out);
            }
            Self::Changed(kind) => out.put(&[CHANGED, *kind as u8]),
            Self::Request(kind, Request::Compare { range, sums }) => {
                out.put(&[COMPARE, *kind as u8, range.depth]);
                out.put(&range.start.to_le_bytes());
                sums.iter().for_each(|sum| out.put(&sum.to_le_bytes()));
            }
            Self::Request(kind, Request::Fetch { first, last, min_age, held }) => {
                out.put(&[FETCH, *kind as u8]);
                [first, last].iter().for_each(|position| out.put(&position.to_le_bytes()));
                out.put_millis(*min_age);
                out.put_list(held, |out, each| out.put(&each.to_le_bytes()));
            }
            Self::Answer(kind, Answer::Differ(mask)) => {
                out.put(&[DIFFER, *kind as u8]);
                out.put(&mask.to_le_bytes());
            }
            Self::Answer(kind, Answer::Fetched { has_withheld, next }) => {
                out.put(&[FETCHED, *kind as u8, u8::from(*has_withheld)]);
                out.put_list(next.as_slice(), |out, next| out.put(&next.to_le_bytes()));
            }
            Self::Unknown => out.put(&[0, 0]),
        }
        let len = (out.len() - start - 4) as u32;
        out[start..start + 4].copy_from_slice(&len.to_le_bytes());
    }

    /// Takes the first message's bytes off a stream, if they are all there.
    pub fn split(stream: &mut &'a [u8]) -> Option<&'a [u8]> {
        let (len, rest) = stream.split_first_chunk()?;
        let body;
        (body, *stream) = rest.split_at_checked(u32::from_le_bytes(*len) as usize)?;
        Some(body)
    }

    pub fn read(body: &'a [u8]) -> Option<Self> {
        let reader = &mut Reader(body);
        let [tag, kind] = reader.array()?;
        let Some(&kind) = Kind::ALL.get(usize::from(kind)) else { return Some(Self::Unknown) };
        Some(match tag {
            HELLO => Self::Hello { wall: reader.u64()?, seen_at: reader.address()? },
            ENTRY => Self::Entry(kind, Item::read(reader)?),
            CHANGED => Self::Changed(kind),
            COMPARE => {
                let range = Range { depth: reader.u8()?, start: reader.u32()? };
                let mut sums = [0; FANOUT];
                sums.iter_mut().try_for_each(|sum| reader.u64().map(|read| *sum = read))?;
                (range.is_sound() && range.depth < Range::MAX_DEPTH).then_some(())?;
                Self::Request(kind, Request::Compare { range, sums })
            }
            FETCH => {
                let (first, last, min_age) = (reader.u32()?, reader.u32()?, reader.millis()?);
                let held = reader.list(Reader::u64)?;
                Self::Request(kind, Request::Fetch { first, last, min_age, held })
            }
            DIFFER => Self::Answer(kind, Answer::Differ(u16::from_le_bytes(reader.array()?))),
            FETCHED => {
                let has_withheld = reader.u8()? != 0;
                let next = reader.list::<_, Vec<_>>(Reader::u32)?.first().copied();
                Self::Answer(kind, Answer::Fetched { has_withheld, next })
            }
            _ => Self::Unknown,
        })
    }
}

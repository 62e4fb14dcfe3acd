//! Frames, and the two envelopes in which they cross a link: a bundle of tree frames, and a flood.
//!
//! A frame holds a run of records, or one piece of a record. It names its stream by the sender's
//! alias, which is the same on all of the sender's links. So a relay amends a frame once, as it
//! retains it, and every child gets a plain copy of those bytes.

use std::ops::Range;

use smallvec::SmallVec;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::streams::Slot;
use crate::gossip::link::frame::MAX_FRAME;
use crate::gossip::message::MAX_SUBJECT;
use crate::gossip::wire::{Put, Reader};
use crate::gossip::{Message, Messages, NodeId};

const BUNDLE: u8 = 1;
const FLOOD: u8 = 2;

/// The first two bytes hold the length of the whole frame, and above it these flags.
const HAS_VALUES: u16 = 1 << 12;
const HAS_SPAN: u16 = 1 << 13;
const IS_PIECE: u16 = 1 << 14;
const HAS_EXTENSIONS: u16 = 1 << 15;
const LEN_MASK: u16 = HAS_VALUES - 1;
/// Length and flags, alias, hops.
const FIXED_LEN: usize = 6;
pub const MAX_HEADER_LEN: usize = FIXED_LEN + 8 + 8 + 3 + 1;
pub const MAX_PLACE_LEN: usize = 3 + 4 + 4;
const MAX_AGE_LEN: usize = 5;
/// Sequence and message numbers stay below this, so sums of them cannot overflow.
const MAX_NUMBER: u64 = 1 << 55;
pub const MAX_ALIAS: Slot = (1 << 24) - 1;
/// The extension that holds the stream's summary of its subjects.
const SUBJECTS: u8 = 1;

/// The bytes of frames that an envelope holds.
pub const fn max_len(is_flood: bool) -> usize {
    MAX_FRAME - 1 - MAX_AGE_LEN - if is_flood { size_of::<FloodHeader>() + 4 } else { 0 }
}

/// The bytes of records that one frame holds.
pub const fn max_body(is_flood: bool) -> usize {
    max_len(is_flood) - MAX_HEADER_LEN
}

/// The bytes of one record that a piece holds.
pub const fn max_piece(is_flood: bool) -> usize {
    max_body(is_flood) - MAX_PLACE_LEN
}

// A filter judges a message by its first piece.
const _: () = assert!(Message::SUBJECT_OFFSET + MAX_SUBJECT <= max_piece(true));

/// A place in a stream: a frame, and the number of the first message that ends in it or later.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark {
    pub seq: u64,
    pub number: u64,
}

/// Where a piece lies in its message. Other frames may come between two pieces, and the message
/// takes its number from the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    pub index: u16,
    pub first: u64,
    /// The piece before. In the first it is that piece itself.
    pub previous: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    pub alias: Slot,
    pub hops: u8,
    pub seq: u64,
    /// How many sequence numbers the frame stands for. A filter merges frames; otherwise it is 1.
    pub span: u8,
    pub number: u64,
    /// The messages that end in it, with those that were left out.
    pub count: u16,
    pub piece: Option<Piece>,
    /// Whether any of them is retained, so that even a node without subscribers must read them.
    pub has_values: bool,
}

impl Header {
    #[inline]
    pub fn seqs(&self) -> Range<u64> {
        self.seq..self.seq + u64::from(self.span)
    }

    /// The place that follows the frame.
    #[inline]
    pub fn end(&self) -> Mark {
        Mark { seq: self.seqs().end, number: self.number + u64::from(self.count) }
    }

    /// Appends a whole frame.
    #[inline]
    pub fn write(&self, extensions: &[u8], body: &[u8], out: &mut Vec<u8>) {
        let (start, mut flags) = (out.len(), if self.has_values { HAS_VALUES } else { 0 });
        out.put(&[0; FIXED_LEN]);
        relabel(&mut out[start..], self.alias, self.hops);
        out.put_varint(self.seq);
        // Where headers matter, each frame has one message, and the two numbers move together.
        let lead = self.number.wrapping_sub(self.seq) as i64;
        out.put_varint((lead << 1 ^ lead >> 63) as u64);
        out.put_varint(self.count.into());
        if self.span != 1 {
            flags |= HAS_SPAN;
            out.push(self.span);
        }
        if let Some(Piece { index, first, previous }) = self.piece {
            flags |= IS_PIECE;
            let place = [index.into(), self.seq - first, self.seq - previous];
            place.into_iter().for_each(|it| out.put_varint(it));
        }
        if !extensions.is_empty() {
            flags |= HAS_EXTENSIONS;
            out.put_bytes(extensions);
        }
        out.put(body);
        let first_two = (out.len() - start) as u16 | flags;
        out[start..start + 2].copy_from_slice(&first_two.to_le_bytes());
    }
}

/// Sets the two fields of a frame that change at each hop.
#[inline]
pub fn relabel(frame: &mut [u8], alias: Slot, hops: u8) {
    frame[2..FIXED_LEN].copy_from_slice(&(alias | u32::from(hops) << 24).to_le_bytes());
}

/// The extensions of a frame that announces a new summary of subjects.
pub fn subjects_extension(summary: &[u8]) -> Vec<u8> {
    let mut extension = vec![SUBJECTS];
    extension.put_bytes(summary);
    extension
}

/// A frame, borrowed in place.
#[derive(Clone, Copy)]
pub struct Frame<'a> {
    pub header: Header,
    /// Each is a kind and its bytes. Those of a later release are passed on unread.
    pub extensions: &'a [u8],
    pub body: &'a [u8],
    pub bytes: &'a [u8],
}

impl<'a> Frame<'a> {
    /// Reads the frame that `bytes` begin with, and checks all that relaying relies on. Records are
    /// checked by whoever reads them.
    #[inline(always)]
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (flags, alias, hops) = fixed_fields(bytes)?;
        let bytes = bytes.get(..usize::from(flags & LEN_MASK))?;
        let mut reader = Reader(bytes.get(FIXED_LEN..)?);
        let (seq, lead) = (reader.varint()?, reader.varint()?);
        let number = seq.wrapping_add(lead >> 1 ^ (lead & 1).wrapping_neg());
        let count = reader.varint()?.try_into().ok()?;
        let has_values = flags & HAS_VALUES != 0;
        let mut header =
            Header { alias, hops, seq, span: 1, number, count, piece: None, has_values };
        let mut extensions = &[][..];
        if flags >= HAS_SPAN {
            (header.span, header.piece, extensions) = optional_fields(flags, seq, &mut reader)?;
            if header.piece.is_some() && (header.span > 1 || count > 1) {
                return None;
            }
        }
        ((seq | number) < MAX_NUMBER).then_some(Self { header, extensions, body: reader.0, bytes })
    }

    /// The messages of a frame that is not a piece.
    #[inline]
    pub fn messages(&self) -> Messages<'a> {
        Messages::new(self.body, self.header.number)
    }

    /// The summary of subjects that the frame announces, if it does.
    pub fn subjects(&self) -> Option<&'a [u8]> {
        let mut reader = Reader(self.extensions);
        let mut all = std::iter::from_fn(|| Some((reader.u8()?, reader.bytes()?)));
        all.find(|(kind, _)| *kind == SUBJECTS).map(|(_, summary)| summary)
    }
}

#[inline]
fn fixed_fields(bytes: &[u8]) -> Option<(u16, Slot, u8)> {
    let [low, high, a, b, c, hops] = *bytes.first_chunk()?;
    Some((u16::from_le_bytes([low, high]), u32::from_le_bytes([a, b, c, 0]), hops))
}

fn optional_fields<'a>(
    flags: u16,
    seq: u64,
    reader: &mut Reader<'a>,
) -> Option<(u8, Option<Piece>, &'a [u8])> {
    let span = if flags & HAS_SPAN != 0 { reader.u8().filter(|span| *span > 0)? } else { 1 };
    let mut piece = None;
    if flags & IS_PIECE != 0 {
        let index = reader.varint()?.try_into().ok()?;
        let first = seq.checked_sub(reader.varint()?)?;
        let previous = seq.checked_sub(reader.varint()?)?;
        let is_sound = if index == 0 { first == seq } else { (first..seq).contains(&previous) };
        piece = Some(is_sound.then_some(Piece { index, first, previous })?);
    }
    Some((span, piece, if flags & HAS_EXTENSIONS != 0 { reader.bytes()? } else { &[] }))
}

/// The aliases in a sequence of frames, without the cost of parsing them.
#[inline]
pub fn aliases(mut frames: &[u8]) -> impl Iterator<Item = Slot> {
    std::iter::from_fn(move || {
        let (flags, alias, _) = fixed_fields(frames)?;
        frames = frames.get(usize::from(flags & LEN_MASK).max(FIXED_LEN)..)?;
        Some(alias)
    })
}

/// Joins the pieces of the message that ends in `last` into `record`, if every one is there.
pub fn assemble<'a>(
    last: Frame<'a>,
    frame_at: impl Fn(u64) -> Option<Frame<'a>>,
    record: &mut Vec<u8>,
) -> Option<()> {
    let mut piece = last.header.piece?;
    record.clear();
    // The pieces name the one before, so the record is filled from its end.
    let (mut parts, mut len) = (SmallVec::<[&[u8]; 32]>::from_slice(&[last.body]), last.body.len());
    while piece.index > 0 {
        let frame = frame_at(piece.previous)?;
        let follows = |it: &Piece| (it.first, it.index) == (piece.first, piece.index - 1);
        piece = frame.header.piece.filter(follows)?;
        len += frame.body.len();
        parts.push(frame.body);
    }
    record.reserve(len);
    parts.iter().rev().for_each(|part| record.extend_from_slice(part));
    // A filter has seen only its first record.
    Messages::new(record, 0).nth(1).is_none().then_some(())
}

/// What precedes a flooded frame. `stream` and `seq` are the MsgId.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct FloodHeader {
    pub stream: U64,
    pub seq: U64,
    pub origin: NodeId,
    pub ttl: u8,
    /// The length of all that follows this field.
    pub payload_len: U32,
}

const _: () = assert!(size_of::<FloodHeader>() == 37);

/// What a link carries for broadcast. An age is the milliseconds for which frames have been held,
/// summed over the nodes on their way.
pub enum Envelope<'a> {
    Bundle {
        age: u32,
        frames: &'a [u8],
    },
    Flood {
        header: &'a FloodHeader,
        home: u32,
        age: u32,
        frame: Frame<'a>,
    },
    /// Of a later release.
    Unknown,
}

impl<'a> Envelope<'a> {
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let mut reader = Reader(bytes);
        let age = |reader: &mut Reader<'_>| reader.varint()?.try_into().ok();
        match reader.u8()? {
            BUNDLE => {
                let age = age(&mut reader)?;
                (reader.0.len() <= max_len(false)).then_some(Self::Bundle { age, frames: reader.0 })
            }
            FLOOD => {
                let (header, payload) = FloodHeader::ref_from_prefix(reader.0).ok()?;
                let mut reader = Reader(payload);
                let (home, age, frame) =
                    (reader.u32()?, age(&mut reader)?, Frame::parse(reader.0)?);
                let is_sound = header.payload_len.get() as usize == payload.len()
                    && header.seq.get() == frame.header.seq
                    && frame.bytes.len() <= max_len(true);
                is_sound.then_some(Self::Flood { header, home, age, frame })
            }
            _ => Some(Self::Unknown),
        }
    }
}

/// The bytes of an envelope that precede its frames.
pub struct Preamble {
    len: usize,
    bytes: [u8; MAX_FRAME - max_len(true)],
}

impl Put for Preamble {
    #[inline]
    fn put(&mut self, bytes: &[u8]) {
        self.bytes[self.len..][..bytes.len()].copy_from_slice(bytes);
        self.len += bytes.len();
    }
}

impl Preamble {
    #[inline]
    fn new(kind: u8) -> Self {
        let mut preamble = Self { len: 0, bytes: [0; _] };
        preamble.put(&[kind]);
        preamble
    }

    #[inline]
    pub fn bundle(age: u32) -> Self {
        let mut preamble = Self::new(BUNDLE);
        preamble.put_varint(age.into());
        preamble
    }

    #[inline]
    pub fn flood(
        stream: u64,
        origin: NodeId,
        home: u32,
        ttl: u8,
        age: u32,
        frame: &Frame<'_>,
    ) -> Self {
        let age_len = (age | 1).ilog2() as usize / 7 + 1;
        let payload_len = ((size_of_val(&home) + age_len + frame.bytes.len()) as u32).into();
        let (stream, seq) = (stream.into(), frame.header.seq.into());
        let mut preamble = Self::new(FLOOD);
        preamble.put(FloodHeader { stream, seq, origin, ttl, payload_len }.as_bytes());
        preamble.put(&home.to_le_bytes());
        preamble.put_varint(age.into());
        preamble
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

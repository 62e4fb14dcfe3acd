//! The gossip frame: the 37 B header, an extension, and a run of records or one piece of a record.

use std::ops::Range;

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::gossip::link::frame::{MAX_FRAME, Ticket};
use crate::gossip::{Messages, NodeId};

pub const HEAD_LEN: usize = size_of::<Head>();
/// The bytes of records that one frame holds.
pub const MAX_BODY: usize = MAX_FRAME - HEAD_LEN;
/// The bytes of one record that a piece holds.
pub const MAX_PIECE: usize = MAX_BODY - size_of::<Piece>();
/// Sequence and message numbers stay below this, so sums of them cannot overflow.
const MAX_NUMBER: u64 = 1 << 55;
const HEADER_LEN: usize = 37;
const _: () = assert!(std::mem::offset_of!(Head, flags) == HEADER_LEN);

/// The frame spreads over every link rather than along a tree.
pub const FLOOD: u8 = 1;
/// The body is a [`Piece`] and a part of one record.
pub const PIECE: u8 = 1 << 1;

/// All that precedes a frame's body. `stream` and `seq` are the MsgId.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Head {
    pub stream: U64,
    pub seq: U64,
    pub origin: NodeId,
    pub ttl: u8,
    /// The length of all that follows this field.
    pub payload_len: U32,

    pub flags: u8,
    pub hops: u8,
    /// How many sequence numbers the frame stands for. A filter merges frames; otherwise it is 1.
    pub span: u8,
    /// The messages that end in it, with those that were left out.
    pub count: U16,
    /// Milliseconds that it has been held, summed over the nodes on its way.
    pub age: U32,
    /// A hash of the name of the publisher's cluster.
    pub home: U32,
    /// The number of its first message in the stream.
    pub number: U64,
}

impl Head {
    /// The head of a frame that is known to have one.
    #[inline]
    pub fn of(frame: &mut [u8]) -> &mut Self {
        Self::mut_from_prefix(frame).expect("the frame was parsed before").0
    }

    /// Sets the length field of a frame that is complete.
    #[inline]
    pub fn finish(frame: &mut [u8]) {
        Self::of(frame).payload_len = ((frame.len() - HEADER_LEN) as u32).into();
    }

    #[inline]
    pub fn seqs(&self) -> Range<u64> {
        self.seq.get()..self.seq.get() + u64::from(self.span)
    }

    /// The number of the first message that does not end in this frame.
    #[inline]
    pub fn next_number(&self) -> u64 {
        self.number.get() + u64::from(self.count.get())
    }

    #[inline]
    pub fn is_flood(&self) -> bool {
        self.flags & FLOOD != 0
    }
}

/// Where a piece lies in its message, whose pieces have consecutive sequence numbers.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Piece {
    pub index: U16,
    pub total: U16,
}

/// A frame, borrowed in place.
#[derive(Clone, Copy)]
pub struct Frame<'a> {
    pub head: &'a Head,
    pub bytes: &'a [u8],
}

impl<'a> Frame<'a> {
    /// Checks all that relaying relies on. Records are checked by whoever reads them.
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let frame = Self::trusted(bytes)?;
        let head = frame.head;
        let is_sound = bytes.len() <= MAX_FRAME
            && head.payload_len.get() as usize == bytes.len() - HEADER_LEN
            && head.span > 0
            && (head.seq.get() | head.number.get()) < MAX_NUMBER
            && (head.flags & PIECE == 0 || frame.has_sound_piece());
        is_sound.then_some(frame)
    }

    /// A frame that has been parsed before.
    #[inline]
    pub fn trusted(bytes: &'a [u8]) -> Option<Self> {
        Head::ref_from_prefix(bytes).ok().map(|(head, _)| Self { head, bytes })
    }

    fn has_sound_piece(&self) -> bool {
        Piece::ref_from_prefix(self.body()).is_ok_and(|(piece, _)| {
            let (index, total) = (piece.index.get(), piece.total.get());
            index < total
                && u64::from(index) <= self.head.seq.get()
                && self.head.span == 1
                && self.head.count.get() == u16::from(index == total - 1)
        })
    }

    #[inline]
    pub fn body(&self) -> &'a [u8] {
        &self.bytes[HEAD_LEN..]
    }

    /// For a piece: the sequence numbers of its whole message, and its part of the record.
    #[inline]
    pub fn piece(&self) -> Option<(Range<u64>, &'a [u8])> {
        let (piece, part) =
            Piece::ref_from_prefix(self.body()).ok().filter(|_| self.head.flags & PIECE != 0)?;
        let first = self.head.seq.get() - u64::from(piece.index.get());
        Some((first..first + u64::from(piece.total.get()), part))
    }

    /// What a link needs to report the frame lost, given its stream's slot.
    #[inline]
    pub fn ticket(&self, stream: u32) -> Ticket {
        Ticket { stream, span: self.head.span, seq: self.head.seq.get() }
    }

    /// The messages of a frame that is not a piece.
    #[inline]
    pub fn messages(&self) -> Messages<'a> {
        Messages::new(self.body(), self.head.number.get())
    }
}

/// Joins the pieces of the message at `seqs` into `record`, if every one is there.
pub fn assemble<'a>(
    seqs: Range<u64>,
    mut frame_at: impl FnMut(u64) -> Option<Frame<'a>>,
    record: &mut Vec<u8>,
) -> Option<()> {
    record.clear();
    for seq in seqs.clone() {
        let (_, part) = frame_at(seq)?.piece().filter(|(whole, _)| *whole == seqs)?;
        record.extend_from_slice(part);
    }
    Some(())
}

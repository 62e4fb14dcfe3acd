//! Says what a readiness event or a completion is about, in the 64 bits that the kernel hands back.

use super::StreamId;

const KIND_SHIFT: u32 = 28;
const KIND_MASK: u64 = 0xf << KIND_SHIFT;

/// The kind sits in the top of a stream's index, which the limit on descriptors leaves clear.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Token {
    /// Something that needs no answer.
    Other,
    /// A descriptor whose only job is to end the wait.
    Bell(usize),
    Udp(usize),
    Listener(usize),
    /// A read, or with epoll any readiness.
    Stream(StreamId),
    Write(StreamId),
    Writable(StreamId),
    /// A UDP send, by its place in the turn.
    Send(usize),
}

impl Token {
    #[inline]
    pub fn pack(self) -> u64 {
        let (kind, value) = match self {
            Self::Other => (0, 0),
            Self::Udp(index) => (1, index as u64),
            Self::Listener(index) => (2, index as u64),
            Self::Stream(id) => (3, id.to_bits()),
            Self::Write(id) => (4, id.to_bits()),
            Self::Writable(id) => (5, id.to_bits()),
            Self::Send(index) => (6, index as u64),
            Self::Bell(index) => (7, index as u64),
        };
        kind << KIND_SHIFT | value
    }

    #[inline]
    pub fn unpack(bits: u64) -> Self {
        let value = bits & !KIND_MASK;
        match (bits & KIND_MASK) >> KIND_SHIFT {
            1 => Self::Udp(value as usize),
            2 => Self::Listener(value as usize),
            3 => Self::Stream(StreamId::from_bits(value)),
            4 => Self::Write(StreamId::from_bits(value)),
            5 => Self::Writable(StreamId::from_bits(value)),
            6 => Self::Send(value as usize),
            7 => Self::Bell(value as usize),
            _ => Self::Other,
        }
    }
}

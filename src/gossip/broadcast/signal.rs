//! What nodes tell each other about streams: `[length][tag][stream][fields]`, many to a frame.

use std::time::Duration;

use crate::gossip::NodeId;
use crate::gossip::wire::{Put, Reader};

/// A place in a stream where a message begins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark {
    pub seq: u64,
    pub number: u64,
}

/// How a stream reaches a node. Less is better.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Way {
    /// The gateways crossed.
    pub crossings: u8,
    /// A hash of the node at which it enters this cluster, so that all agree on one entry.
    pub entry: u16,
    pub hops: u8,
    /// How long its latest frame had waited on the way, in units of [`Way::DELAY_UNIT`].
    pub delay: u8,
}

impl Way {
    /// A way must save this many hops to be worth a change of parent.
    const HOPS_WORTH_SAVING: u8 = 2;

    const DELAY_UNIT: u32 = 4;

    #[inline]
    pub fn set_delay(&mut self, millis: u32) {
        self.delay = (millis / Self::DELAY_UNIT).min(u8::MAX.into()) as u8;
    }

    /// Whether this way avoids a queue of at least `lag` that the other one has.
    pub fn is_quicker_than(self, other: Self, lag: Duration) -> bool {
        let saved = u32::from(other.delay.saturating_sub(self.delay)) * Self::DELAY_UNIT;
        self.rank() <= other.rank()
            && self.delay <= other.delay / 2
            && Duration::from_millis(saved.into()) >= lag
    }

    pub fn is_better_than(self, other: Self) -> bool {
        (self.rank(), self.hops.saturating_add(Self::HOPS_WORTH_SAVING))
            <= (other.rank(), other.hops)
    }

    pub fn rank(self) -> (u8, u16) {
        (self.crossings, self.entry)
    }
}

/// All that a node must know to take up a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Introduction {
    pub origin: NodeId,
    pub home: u32,
    /// The time since the stream began, and since its last frame.
    pub age: Duration,
    pub silence: Duration,
    pub head: Mark,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    Introduce(Introduction),
    /// Asks for an introduction.
    Ask,
    /// The sender has the stream up to `end`. This is Plumtree's IHAVE.
    Head {
        end: u64,
        way: Way,
    },
    /// Send me everything from here on.
    Graft {
        from: u64,
    },
    Prune,
    /// Send me these frames once.
    Want {
        from: u64,
        to: u64,
    },
    /// The sender will never supply what lies before `upto`.
    Decline {
        upto: u64,
        head: Mark,
    },
    /// A node downstream lags. It passes toward the origin.
    Slow(Hint),
}

/// The kinds of slow-down hint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hint {
    /// The lag does not grow.
    Steady = 0,
    Worsening = 1,
    /// It grows because a relay's own line is full.
    Overload = 2,
}

impl Signal {
    pub fn write(&self, stream: u64, out: &mut Vec<u8>) {
        let start = out.len();
        out.put(&[0, 0]);
        out.put(&stream.to_le_bytes());
        let mut put_all =
            |numbers: &[u64]| numbers.iter().for_each(|number| out.put_varint(*number));
        let tag = match *self {
            Self::Introduce(Introduction { origin, home, age, silence, head }) => {
                put_all(&[
                    head.seq,
                    head.number,
                    age.as_millis() as u64,
                    silence.as_millis() as u64,
                ]);
                out.put(&origin.0);
                out.put(&home.to_le_bytes());
                1
            }
            Self::Ask => 2,
            Self::Head { end, way } => {
                put_all(&[end]);
                out.put(&[way.hops, way.delay, way.crossings]);
                if way.crossings > 0 {
                    out.put(&way.entry.to_le_bytes());
                }
                3
            }
            Self::Graft { from } => (put_all(&[from]), 4).1,
            Self::Prune => 5,
            Self::Want { from, to } => (put_all(&[from, to]), 6).1,
            Self::Decline { upto, head } => (put_all(&[upto, head.seq, head.number]), 7).1,
            Self::Slow(hint) => (put_all(&[hint as u64]), 8).1,
        };
        (out[start], out[start + 1]) = ((out.len() - start - 1) as u8, tag);
    }

    /// Reads one signal and its stream. The signal is `None` if this version does not know its kind.
    pub fn read(reader: &mut Reader<'_>) -> Option<(u64, Option<Self>)> {
        let reader = &mut Reader(reader.bytes()?);
        let (tag, stream) = (reader.u8()?, reader.u64()?);
        let mark = |reader: &mut Reader<'_>| {
            Some(Mark { seq: reader.varint()?, number: reader.varint()? })
        };
        let signal = match tag {
            1 => Self::Introduce(Introduction {
                head: mark(reader)?,
                age: reader.millis()?,
                silence: reader.millis()?,
                origin: reader.node_id()?,
                home: reader.u32()?,
            }),
            2 => Self::Ask,
            3 => {
                let (end, [hops, delay, crossings]) = (reader.varint()?, reader.array()?);
                let entry = if crossings > 0 { u16::from_le_bytes(reader.array()?) } else { 0 };
                Self::Head { end, way: Way { crossings, entry, hops, delay } }
            }
            4 => Self::Graft { from: reader.varint()? },
            5 => Self::Prune,
            6 => Self::Want { from: reader.varint()?, to: reader.varint()? },
            7 => Self::Decline { upto: reader.varint()?, head: mark(reader)? },
            8 => Self::Slow(match reader.u8()? {
                0 => Hint::Steady,
                2 => Hint::Overload,
                _ => Hint::Worsening,
            }),
            _ => return Some((stream, None)),
        };
        Some((stream, Some(signal)))
    }
}

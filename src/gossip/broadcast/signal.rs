//! What nodes tell each other about streams: `[length][tag][stream][fields]`, many to a frame.

use std::ops::Range;
use std::time::Duration;

use smallvec::SmallVec;

use super::frame::Mark;
use super::route::Route;
use super::streams::Slot;
use crate::gossip::NodeId;
use crate::gossip::wire::{Put, Reader};

mod tag {
    pub const INTRODUCE: u8 = 1;
    pub const ASK: u8 = 2;
    pub const HEAD: u8 = 3;
    pub const GRAFT: u8 = 4;
    pub const PRUNE: u8 = 5;
    pub const WANT: u8 = 6;
    pub const MISSING: u8 = 7;
    pub const SLOW: u8 = 8;
    pub const CONFIRM: u8 = 9;
    pub const HELD: u8 = 10;
    pub const UPTIME: u8 = 11;
    pub const INTAKE: u8 = 12;
    pub const HISTORY: u8 = 13;
    pub const IMPORT: u8 = 14;
    pub const SYNC: u8 = 15;
    pub const SYNCED: u8 = 16;
}

/// A stream's summary of subjects, and the frame up to which the sender knows it to be complete.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Summary<'a> {
    pub patterns: &'a [u8],
    pub covers: u64,
}

/// The stream that an origin gave up for a new one, and where it truly ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Predecessor {
    pub stream: u64,
    pub end: u64,
}

/// All that a node must know to take up a stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Introduction<'a> {
    /// What the sender's frames call the stream.
    pub alias: Slot,
    pub origin: NodeId,
    pub home: u32,
    /// With `home`, it gives the stream's id.
    pub salt: u64,
    /// Whether a filter on the way here has left messages out.
    pub is_partial: bool,
    /// Whether its cluster is behind a filter, which answers must be marked to pass.
    pub marks_replies: bool,
    /// The time since the stream began, and until the sender forgets it.
    pub age: Duration,
    pub life: Duration,
    /// The first frame that may have been published since the receiver started, and its message
    /// number if the sender knows it.
    pub start: u64,
    pub start_number: Option<u64>,
    /// If not, earlier frames may have been too, and the sender cannot tell.
    pub is_start_sure: bool,
    /// How old the frames before it are at least.
    pub start_age: Duration,
    pub summary: Summary<'a>,
    pub predecessor: Option<Predecessor>,
}

/// Why a node cannot send some frames.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Absence {
    /// It has not had them, and is looking for them.
    #[default]
    Sought = 0,
    /// They were overwritten, or given up.
    Dropped = 1,
    /// They are older than retention, so nobody is likely to have them.
    Expired = 2,
    /// The receiver lags so far that it must go on without them.
    Skipped = 3,
}

/// Frames that the sender cannot send.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Missing<'a> {
    pub seqs: Range<u64>,
    pub absence: Absence,
    /// How old they all are at least.
    pub age: Duration,
    /// How far the sender knows the stream to have come.
    pub head: Mark,
    pub summary: Summary<'a>,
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

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Signal<'a> {
    Introduce(Introduction<'a>),
    /// Asks for an introduction.
    Ask,
    /// The sender has the stream up to `end`. This is Plumtree's IHAVE.
    Head {
        end: u64,
        route: Route,
    },
    /// Send me everything from here on. The sender has been falling off the end of retention for this long.
    Graft {
        from: u64,
        falling_for: Duration,
    },
    Prune,
    /// Send me up to `limit` of these frames, and look for those that you lack for `lease`.
    Want {
        seqs: Range<u64>,
        limit: u64,
        lease: Duration,
    },
    Missing(Missing<'a>),
    /// A node downstream lags. It passes toward the origin.
    Slow(Hint),
    /// Say when you hold all of these frames, and if it `insists`, fetch those that you lack.
    Confirm {
        seqs: Range<u64>,
        insists: bool,
    },
    /// The answer, by which the sender takes the frames into its care.
    Held {
        seqs: Range<u64>,
        is_leaving: bool,
    },
    /// About no stream: how long the sender has run. It is the first signal on a link.
    Uptime(Duration),
    /// About no stream: the bytes a second that the sender takes in, while frames reach it late.
    Intake(u64),
    /// About no stream: how long the sender and its forerunners have known every stream.
    History(Duration),
    /// About no stream: a leaf that follows interest has begun or ceased to want a pattern.
    Import {
        pattern: &'a [u8],
        is_wanted: bool,
    },
    /// From here on, send only what is wanted, or all that is imported. If it `rewinds`, that holds
    /// also for the frames that have been judged already and not sent.
    Sync {
        round: u64,
        is_narrow: bool,
        rewinds: bool,
    },
    /// The answer, with that round.
    Synced(u64),
}

type Fields = SmallVec<[u8; 384]>;

impl Put for Fields {
    fn put(&mut self, bytes: &[u8]) {
        self.extend_from_slice(bytes);
    }
}

fn put_numbers<const N: usize>(out: &mut Fields, numbers: [u64; N]) {
    numbers.into_iter().for_each(|number| out.put_varint(number));
}

fn put_range(out: &mut Fields, seqs: &Range<u64>) {
    put_numbers(out, [seqs.start, seqs.end.saturating_sub(seqs.start)]);
}

fn range(reader: &mut Reader<'_>) -> Option<Range<u64>> {
    let start = reader.varint()?;
    Some(start..start + reader.varint()?)
}

fn mark(reader: &mut Reader<'_>) -> Option<Mark> {
    Some(Mark { seq: reader.varint()?, number: reader.varint()? })
}

impl<'a> Summary<'a> {
    fn write(&self, out: &mut Fields) {
        out.put_varint(self.covers);
        out.put_bytes(self.patterns);
    }

    fn read(reader: &mut Reader<'a>) -> Option<Self> {
        let covers = reader.varint()?;
        let patterns = reader.bytes().filter(|patterns| patterns.len() <= u8::MAX.into())?;
        Some(Self { patterns, covers })
    }
}

impl<'a> Introduction<'a> {
    fn write(&self, out: &mut Fields) {
        out.put(&self.origin.0);
        out.put(&self.home.to_le_bytes());
        out.put(&self.salt.to_le_bytes());
        out.put(&[u8::from(self.is_partial) | u8::from(self.marks_replies) << 1]);
        put_numbers(out, [self.alias.into(), self.start, self.start_number.map_or(0, |it| it + 1)]);
        out.put(&[self.is_start_sure.into()]);
        out.put_millis(self.start_age);
        out.put_millis(self.age);
        out.put_millis(self.life);
        self.summary.write(out);
        out.put_list(self.predecessor.as_slice(), |out, predecessor| {
            out.put(&predecessor.stream.to_le_bytes());
            out.put_varint(predecessor.end);
        });
    }

    fn read(reader: &mut Reader<'a>) -> Option<Self> {
        let predecessor = |reader: &mut Reader<'_>| {
            Some(Predecessor { stream: reader.u64()?, end: reader.varint()? })
        };
        let (origin, home, salt, flags) =
            (reader.node_id()?, reader.u32()?, reader.u64()?, reader.u8()?);
        Some(Self {
            origin,
            home,
            salt,
            is_partial: flags & 1 != 0,
            marks_replies: flags & 2 != 0,
            alias: reader.varint()?.try_into().ok()?,
            start: reader.varint()?,
            start_number: reader.varint()?.checked_sub(1),
            is_start_sure: reader.u8()? != 0,
            start_age: reader.millis()?,
            age: reader.millis()?,
            life: reader.millis()?,
            summary: Summary::read(reader)?,
            predecessor: reader.list::<_, Vec<_>>(predecessor)?.pop(),
        })
    }
}

impl<'a> Signal<'a> {
    /// Its summary of subjects, if it has one.
    pub fn summary_mut(&mut self) -> Option<&mut Summary<'a>> {
        match self {
            Self::Introduce(Introduction { summary, .. })
            | Self::Missing(Missing { summary, .. }) => Some(summary),
            _ => None,
        }
    }

    pub fn write(&self, stream: u64, mail: &mut Vec<u8>) {
        let mut fields = Fields::from_slice(&[0]);
        fields.put(&stream.to_le_bytes());
        fields[0] = self.write_fields(&mut fields);
        mail.put_bytes(&fields);
    }

    /// Returns the tag.
    fn write_fields(&self, out: &mut Fields) -> u8 {
        match self {
            Self::Introduce(introduction) => {
                introduction.write(out);
                tag::INTRODUCE
            }
            Self::Ask => tag::ASK,
            Self::Head { end, route } => {
                out.put_varint(*end);
                out.put(&[route.hops, route.delay, route.crossings]);
                if route.crossings > 0 {
                    out.put(&route.entry.to_le_bytes());
                }
                tag::HEAD
            }
            Self::Graft { from, falling_for } => {
                out.put_varint(*from);
                out.put_millis(*falling_for);
                tag::GRAFT
            }
            Self::Prune => tag::PRUNE,
            Self::Want { seqs, limit, lease } => {
                put_range(out, seqs);
                out.put_varint(*limit);
                out.put_millis(*lease);
                tag::WANT
            }
            Self::Missing(Missing { seqs, absence, age, head, summary }) => {
                put_range(out, seqs);
                put_numbers(out, [*absence as u64, head.seq, head.number]);
                out.put_millis(*age);
                summary.write(out);
                tag::MISSING
            }
            Self::Slow(hint) => {
                out.put(&[*hint as u8]);
                tag::SLOW
            }
            Self::Confirm { seqs, insists } => {
                put_range(out, seqs);
                out.put(&[(*insists).into()]);
                tag::CONFIRM
            }
            Self::Held { seqs, is_leaving } => {
                put_range(out, seqs);
                out.put(&[(*is_leaving).into()]);
                tag::HELD
            }
            Self::Uptime(uptime) => {
                // Rounded up, so that the node never seems to have started later than it did.
                out.put_millis(*uptime + Duration::from_millis(1));
                tag::UPTIME
            }
            Self::Intake(rate) => {
                out.put_varint(*rate);
                tag::INTAKE
            }
            Self::History(span) => {
                out.put_millis(*span);
                tag::HISTORY
            }
            Self::Import { pattern, is_wanted } => {
                out.put(&[(*is_wanted).into()]);
                out.put_bytes(pattern);
                tag::IMPORT
            }
            Self::Sync { round, is_narrow, rewinds } => {
                out.put_varint(*round);
                out.put(&[(*is_narrow).into(), (*rewinds).into()]);
                tag::SYNC
            }
            Self::Synced(round) => {
                out.put_varint(*round);
                tag::SYNCED
            }
        }
    }

    /// Reads one signal and its stream. The signal is `None` if this release does not know its kind.
    pub fn read(reader: &mut Reader<'a>) -> Option<(u64, Option<Self>)> {
        let reader = &mut Reader(reader.bytes()?);
        let (tag, stream) = (reader.u8()?, reader.u64()?);
        let signal = match tag {
            tag::INTRODUCE => Self::Introduce(Introduction::read(reader)?),
            tag::ASK => Self::Ask,
            tag::HEAD => {
                let (end, [hops, delay, crossings]) = (reader.varint()?, reader.array()?);
                let entry = if crossings > 0 { u16::from_le_bytes(reader.array()?) } else { 0 };
                Self::Head { end, route: Route { crossings, entry, hops, delay } }
            }
            tag::GRAFT => Self::Graft { from: reader.varint()?, falling_for: reader.millis()? },
            tag::PRUNE => Self::Prune,
            tag::WANT => Self::Want {
                seqs: range(reader)?,
                limit: reader.varint()?,
                lease: reader.millis()?,
            },
            tag::MISSING => Self::Missing(Missing {
                seqs: range(reader)?,
                absence: match reader.varint()? {
                    1 => Absence::Dropped,
                    2 => Absence::Expired,
                    3 => Absence::Skipped,
                    _ => Absence::Sought,
                },
                head: mark(reader)?,
                age: reader.millis()?,
                summary: Summary::read(reader)?,
            }),
            tag::SLOW => Self::Slow(match reader.u8()? {
                0 => Hint::Steady,
                2 => Hint::Overload,
                _ => Hint::Worsening,
            }),
            tag::CONFIRM => Self::Confirm { seqs: range(reader)?, insists: reader.u8()? != 0 },
            tag::HELD => Self::Held { seqs: range(reader)?, is_leaving: reader.u8()? != 0 },
            tag::UPTIME => Self::Uptime(reader.millis()?),
            tag::INTAKE => Self::Intake(reader.varint()?),
            tag::HISTORY => Self::History(reader.millis()?),
            tag::IMPORT => Self::Import { is_wanted: reader.u8()? != 0, pattern: reader.bytes()? },
            tag::SYNC => Self::Sync {
                round: reader.varint()?,
                is_narrow: reader.u8()? != 0,
                rewinds: reader.u8()? != 0,
            },
            tag::SYNCED => Self::Synced(reader.varint()?),
            _ => return Some((stream, None)),
        };
        Some((stream, Some(signal)))
    }
}

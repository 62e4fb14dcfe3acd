//! A cursor that reads one stream's log in order, and says what it had to skip. A stream may have
//! any number of them, and none of them has a say in repair.

use super::frame::{Frame, Mark, assemble};
use super::log::Log;
use super::retention::{Held, Retention};
use super::selector::Selector;
use crate::gossip::Messages;
use crate::time::Tick;

/// What a reader may read.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub now: Tick,
    pub log: &'a Log,
    pub retention: &'a Retention,
    /// Frames before this that are not there will never come.
    pub frontier: u64,
    /// The end of the stream, if nothing before it is awaited.
    pub end: Option<Mark>,
}

/// Room for records that do not lie in retention as they are to be read.
#[derive(Default)]
pub struct Scratch {
    pub record: Vec<u8>,
    selector: Selector,
}

pub enum Item<'a> {
    /// Records, and the frame in which they end. They begin with its message number.
    Records(&'a [u8], Held<'a>),
    /// Messages are missing before this one: so many, if that is known.
    Gap { before: u64, missed: Option<u64> },
    /// Frames that held nothing for this reader, but for so many messages that were left out.
    Nothing(u16),
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Reader {
    seq: u64,
    /// The next message. It is unknown until the first frame, if the reader began in mid-stream.
    number: Option<u64>,
    /// Whether it has passed frames that were not there, and has yet to say so.
    has_skipped: bool,
    /// Whether it has gone back behind what it reported, so that gaps might count messages twice.
    has_gone_back: bool,
    /// Frames before this one, and those published before this time, are not for it.
    start: u64,
    since: Option<Tick>,
    /// When it reported the end of the stream missing, until it has had a message since.
    reported_at: Option<Tick>,
}

impl Reader {
    pub fn new(start: u64, number: Option<u64>, since: Option<Tick>) -> Self {
        let (has_skipped, has_gone_back) = (false, false);
        Self { seq: start, number, has_skipped, has_gone_back, start, since, reported_at: None }
    }

    /// One that reads the frame at `mark`, even if it ends a message that began before.
    pub fn at(mark: Mark) -> Self {
        Self { start: 0, ..Self::new(mark.seq, Some(mark.number), None) }
    }

    /// The next message, if that is known.
    pub fn number(&self) -> Option<u64> {
        self.number
    }

    #[inline]
    pub fn seq(&self) -> u64 {
        self.seq
    }

    /// The time from which it is owed messages, until it has had one.
    pub fn since(&self) -> Option<Tick> {
        self.since
    }

    /// Passes over whatever was published before `time`, from here on.
    pub fn pass_older_than(&mut self, time: Tick) {
        self.since = Some(time);
    }

    /// Whether it has passed or reported anything.
    pub fn has_begun(&self) -> bool {
        self.seq > self.start
    }

    /// Whether it has read or reported all that lies before `end`.
    #[inline]
    pub fn has_reached(&self, frontier: u64, end: Option<Mark>) -> bool {
        self.seq >= frontier && end.is_none_or(|end| !self.is_short_of(end))
    }

    #[inline]
    fn is_short_of(&self, end: Mark) -> bool {
        self.number.map_or(self.has_skipped || self.seq < end.seq, |number| number < end.number)
    }

    /// Goes straight to `end` if no frame from `intact_from` on is missing, and returns how many
    /// messages that passes.
    #[inline]
    pub fn pass_to(&mut self, end: Mark, intact_from: u64) -> Option<u64> {
        let number = self.number.filter(|_| {
            self.since.or(self.reported_at).is_none()
                && !self.has_skipped
                && self.seq >= intact_from
        })?;
        (self.seq, self.number) = (end.seq, Some(end.number));
        Some(end.number.saturating_sub(number))
    }

    /// Moves on by one item. To read it again, go on with a copy from before.
    #[inline]
    pub fn next<'a>(&mut self, view: View<'a>, scratch: &'a mut Scratch) -> Option<Item<'a>> {
        if self.seq >= view.frontier {
            let end = view.end.filter(|end| self.is_short_of(*end))?;
            self.reported_at = Some(view.now);
            return Some(self.gap(end.number));
        }
        let Some(held) = view.log.held(self.seq, view.retention) else {
            let next = view.log.next_entry(self.seq + 1).unwrap_or(view.frontier);
            (self.seq, self.has_skipped) = (next.min(view.frontier), true);
            return Some(Item::Nothing(0));
        };
        let header = held.frame.header;
        if let Some(at) = self.reported_at {
            // A late copy is not delivered, or the counts would not add up. Anything newer shows that
            // the report was false.
            if Some(header.end().number) <= self.number
                && held.arrival.is_older_than(view.now, view.now - at)
            {
                (self.seq, self.has_skipped) = (header.end().seq, false);
                return Some(Item::Nothing(0));
            }
            self.reported_at = None;
            self.has_gone_back |= Some(header.number) < self.number;
        }
        if let Some(since) = self.since {
            if held.arrival.is_older_than(view.now, view.now - since) {
                *self = Self::new(header.end().seq, Some(header.end().number), self.since);
                return Some(Item::Nothing(0));
            }
            self.since = None;
        }
        // Two gateways may have merged the same frames differently, so that they overlap.
        let overlap = self.number.filter(|number| header.seq < self.seq && *number > header.number);
        let is_continuous = self.number.map_or(!self.has_skipped, |number| {
            number == header.number
                || (number > header.number && (!self.has_skipped || overlap.is_some()))
        });
        if !is_continuous {
            return Some(self.gap(header.number));
        }
        (self.seq, self.number, self.has_skipped) =
            (header.end().seq, Some(header.end().number), false);
        let records = match (header.piece, overlap) {
            (None, None) => held.frame.body,
            (None, Some(number)) => {
                scratch.selector.start(&held.frame);
                scratch.selector.absorb(&held.frame, |each, _| each >= number);
                scratch.selector.records()
            }
            (Some(piece), _) if header.count == 0 || piece.first < self.start => &[],
            (Some(piece), _) => {
                let frame_at =
                    |seq| -> Option<Frame<'_>> { view.retention.frame(view.log.get(seq)?) };
                // A gateway that has yet to see a message's subject passes its later pieces on.
                if frame_at(piece.first).is_some_and(|first| first.header.piece.is_none()) {
                    return Some(Item::Nothing(header.count));
                }
                if assemble(held.frame, frame_at, &mut scratch.record).is_none() {
                    self.number = Some(header.number);
                    return Some(self.gap(header.end().number));
                }
                &scratch.record
            }
        };
        // Messages that cannot be read are missing like any others, and the next item says so.
        if let Err(unread) = Messages::new(records, header.number).check() {
            (self.number, self.has_skipped) = (Some(unread.min(header.end().number)), true);
        }
        Some(if records.is_empty() {
            Item::Nothing(header.count)
        } else {
            Item::Records(records, held)
        })
    }

    #[cold]
    fn gap(&mut self, before: u64) -> Item<'static> {
        let missed = self.number.replace(before).and_then(|number| before.checked_sub(number));
        self.has_skipped = false;
        Item::Gap { before, missed: missed.filter(|_| !self.has_gone_back) }
    }
}

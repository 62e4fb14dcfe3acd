//! Rebuilds frames with some of their messages left out, keeping every message's number.

use super::frame::{Frame, Header, Mark, max_body};
use crate::gossip::message::Selection;
use crate::gossip::{Message, Messages};

/// Merges consecutive frames of one stream into one.
#[derive(Default)]
pub struct Selector {
    header: Header,
    extensions: Vec<u8>,
    records: Vec<u8>,
    /// The number that the next record would have.
    next_number: u64,
    kept: u64,
    frame: Vec<u8>,
}

impl Selector {
    /// Starts an empty frame at the place where `first` begins.
    pub fn start(&mut self, first: &Frame<'_>) {
        self.header = Header { span: 0, count: 0, piece: None, ..first.header };
        self.extensions.clear();
        self.records.clear();
        (self.next_number, self.kept) = (first.header.number, 0);
    }

    /// The span and count that the frame would have if it ended at `end`, if it can.
    #[inline]
    fn reach(&self, end: Mark) -> Option<(u8, u16)> {
        let span = end.seq.checked_sub(self.header.seq).and_then(|span| u8::try_from(span).ok());
        span.zip(
            end.number.checked_sub(self.header.number).and_then(|count| u16::try_from(count).ok()),
        )
    }

    /// Extends the frame to `end` with some records, each given with its number. Returns false, and
    /// changes nothing, if that does not fit.
    #[inline]
    pub fn extend<'a>(
        &mut self,
        end: Mark,
        has_values: bool,
        records: impl IntoIterator<Item = (u64, &'a [u8])>,
    ) -> bool {
        let Some(reach) = self.reach(end) else { return false };
        let (before, mut kept, mut selection) =
            (self.records.len(), 0, Selection::new(self.next_number));
        for (number, record) in records {
            let mut reader = Messages::new(record, number);
            if reader.next().is_some() && number >= selection.next_number() {
                selection.keep(&reader, &mut self.records);
                kept += 1;
            }
        }
        if self.records.len() > max_body(true) {
            self.records.truncate(before);
            return false;
        }
        (self.next_number, self.kept) = (selection.next_number(), self.kept + kept);
        (self.header.span, self.header.count) = reach;
        self.header.has_values |= has_values;
        true
    }

    /// Extends the frame through `frame`, with the messages for which `keep` holds. It is given each
    /// with its number, and is not asked about a piece. Returns false, and changes nothing, if that
    /// does not fit; it always fits a frame that has just been started.
    pub fn absorb<'a>(
        &mut self,
        frame: &Frame<'a>,
        mut keep: impl FnMut(u64, &Message<'a>) -> bool,
    ) -> bool {
        let (end, is_first) = (frame.header.end(), self.header.span == 0);

        // Extensions belong to their own frame, which is passed on for their sake.
        let is_plain = self.extensions.is_empty() && frame.extensions.is_empty();
        let Some((span, count)) = self.reach(end).filter(|_| is_first || is_plain) else {
            return false;
        };

        let (before, mut kept) = (self.records.len(), 0);
        let (mut messages, mut selection) = (frame.messages(), Selection::new(self.next_number));
        while let Some(message) = messages.next().filter(|_| frame.header.piece.is_none()) {
            let number = messages.number();
            if (selection.next_number()..end.number).contains(&number) && keep(number, &message) {
                selection.keep(&messages, &mut self.records);
                kept += 1;
            }
        }
        if self.records.len() <= max_body(true).max(if is_first { frame.body.len() } else { 0 }) {
            (self.next_number, self.kept) = (selection.next_number(), self.kept + kept);
        } else {
            self.records.truncate(before);
            // Only a frame that names no subject can grow, and its messages are worthless.
            if !is_first {
                return false;
            }
        }
        self.extensions.extend_from_slice(frame.extensions);
        (self.header.span, self.header.count) = (span, count);
        self.header.has_values |= frame.header.has_values;
        true
    }

    pub fn set_extensions(&mut self, extensions: &[u8]) {
        extensions.clone_into(&mut self.extensions);
    }

    /// Starts a frame that stands in for a piece, and spoils its message without showing any of it.
    pub fn start_blank(&mut self, piece: &Frame<'_>) {
        self.start(piece);
        self.header = piece.header;
    }

    /// Whether the frame has no records, and announces subjects or something of a later release.
    pub fn is_announcement(&self) -> bool {
        self.records.is_empty() && !self.extensions.is_empty()
    }

    /// The messages kept so far.
    pub fn kept(&self) -> u64 {
        self.kept
    }

    /// Whether the frame would tell its receiver nothing but how far the stream has come.
    pub fn is_empty(&self) -> bool {
        self.kept == 0 && self.extensions.is_empty()
    }

    /// How many sequence numbers the frame covers so far.
    pub fn span(&self) -> u8 {
        self.header.span
    }

    pub fn records(&self) -> &[u8] {
        &self.records
    }

    pub fn finish(&mut self) -> Option<Frame<'_>> {
        self.frame.clear();
        self.header.write(&self.extensions, &self.records, &mut self.frame);
        Frame::parse(&self.frame)
    }
}

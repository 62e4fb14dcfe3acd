//! Rebuilds frames with some of their messages left out, keeping every message's number.

use super::frame::{Frame, HEAD_LEN, Head, PIECE};
use crate::gossip::Message;
use crate::gossip::link::frame::MAX_FRAME;
use crate::gossip::message::Selection;

/// Merges consecutive frames of one stream into one.
#[derive(Default)]
pub struct Sieve {
    frame: Vec<u8>,
    /// The number that the next record would have.
    next_number: u64,
    /// The messages kept so far.
    pub kept: u64,
}

impl Sieve {
    /// Starts an empty frame at the place where `first` begins.
    pub fn start(&mut self, first: Frame<'_>) {
        self.frame.clear();
        self.frame.extend_from_slice(&first.bytes[..HEAD_LEN]);
        let head = Head::of(&mut self.frame);
        (head.span, head.count, head.flags) = (0, 0.into(), head.flags & !PIECE);
        (self.next_number, self.kept) = (first.head.number.get(), 0);
    }

    /// Extends the frame through `frame`, with the messages for which `keep` holds. It is given each
    /// with its number, and is not asked about a piece. Returns false, and changes nothing, if that
    /// does not fit; it always fits a frame that has just been started.
    pub fn absorb(
        &mut self,
        frame: Frame<'_>,
        mut keep: impl FnMut(u64, &Message<'_>) -> bool,
    ) -> bool {
        let before = (self.frame.len(), self.next_number, self.kept);
        let head = *Head::of(&mut self.frame);
        let span = frame
            .head
            .seqs()
            .end
            .checked_sub(head.seq.get())
            .and_then(|span| u8::try_from(span).ok());
        let count = frame
            .head
            .next_number()
            .checked_sub(head.number.get())
            .and_then(|count| u16::try_from(count).ok());
        let Some((span, count)) = span.zip(count) else { return false };

        let (mut messages, mut selection) = (frame.messages(), Selection::new(self.next_number));
        while let Some(message) = messages.next().filter(|_| frame.piece().is_none()) {
            let number = messages.number();
            if (self.next_number..frame.head.next_number()).contains(&number)
                && keep(number, &message)
            {
                selection.keep(&messages, &mut self.frame);
                (self.next_number, self.kept) = (selection.next_number(), self.kept + 1);
            }
        }
        if self.frame.len() > MAX_FRAME {
            self.frame.truncate(before.0);
            (_, self.next_number, self.kept) = before;
            // Only a frame that names no subject can grow, and its messages are worthless.
            if head.span > 0 {
                return false;
            }
        }
        let head = Head::of(&mut self.frame);
        (head.span, head.count) = (span, count.into());
        true
    }

    /// How many sequence numbers the frame covers so far.
    pub fn span(&mut self) -> u8 {
        Head::of(&mut self.frame).span
    }

    pub fn finish(&mut self) -> Frame<'_> {
        Head::finish(&mut self.frame);
        Frame::trusted(&self.frame).expect("the frame was started with a head")
    }
}

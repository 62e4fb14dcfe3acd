//! Deliveries packed into one buffer, so that they cross between threads together.

use std::ops::Range;

use super::{Delivery, Gap, Message, Messages, NodeId, Position, Record, Run};

/// A buffer that a huge message has stretched beyond this is not kept.
const MAX_SPARE_BYTES: usize = 4 << 20;

/// Runs and gaps in order, each with a byte that means what its writer wants.
#[derive(Default)]
pub(crate) struct Batch {
    records: Vec<u8>,
    entries: Vec<(Entry, u8)>,
    /// The last record's subject, unless the last entry was added whole.
    subject: Option<Range<usize>>,
    /// The position of a message that would continue the last run.
    next: Option<Position>,
    /// The number of its shard's last retained write, if it carries any.
    pub last_write: Option<u64>,
    /// Whether any of its records may have a routing field.
    pub has_routing: bool,
}

enum Entry {
    Run {
        origin: NodeId,
        hops: u8,
        position: Option<Position>,
        has_values: bool,
        start: usize,
        end: usize,
    },
    Gap(Box<Gap>),
}

impl Batch {
    /// The memory in use.
    #[inline]
    pub fn size(&self) -> usize {
        self.records.len() + size_of_val(self.entries.as_slice())
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn clear(&mut self) {
        self.records.clear();
        self.records.shrink_to(MAX_SPARE_BYTES);
        self.entries.clear();
        (self.last_write, self.has_routing) = (None, false);
        self.subject = None;
    }

    /// Empties the batch, and exchanges its memory for `buffer`.
    pub fn exchange_buffer(&mut self, buffer: Vec<u8>) -> Vec<u8> {
        self.clear();
        std::mem::replace(&mut self.records, buffer)
    }

    /// Adds a copy of `delivery`.
    pub fn push(&mut self, delivery: Delivery<'_>, mark: u8) {
        let entry = match delivery {
            Delivery::Gap(gap) => Entry::Gap(Box::new(*gap)),
            Delivery::Run(Run { origin, hops, position, has_values, records }) => {
                let start = self.records.len();
                self.records.extend_from_slice(records);
                Entry::Run { origin, hops, position, has_values, start, end: self.records.len() }
            }
        };
        self.entries.push((entry, mark));
        self.subject = None;
    }

    /// Adds one message, to the last run if it continues that.
    #[inline]
    pub fn push_message<'a>(
        &mut self,
        origin: NodeId,
        position: Option<Position>,
        message: impl Into<Record<'a>>,
        mark: u8,
    ) {
        let (start, message) = (self.records.len(), message.into());
        let subject = match (self.entries.last(), &self.subject) {
            (Some((Entry::Run { origin: from, .. }, marked)), Some(subject))
                if (*from, self.next, *marked) == (origin, position, mark) =>
            {
                Some(&self.records[subject.clone()])
            }
            _ => {
                let run =
                    Entry::Run { origin, hops: 0, position, has_values: false, start, end: start };
                self.entries.push((run, mark));
                None
            }
        };
        self.next = position.map(|it| Position { number: it.number.wrapping_add(1), ..it });
        let is_new_subject = subject != Some(message.subject);
        message.write(is_new_subject, &mut self.records);
        if is_new_subject {
            self.subject = Some(subject_of(start, &message));
        }
        if let Some((Entry::Run { end, has_values, .. }, _)) = self.entries.last_mut() {
            *has_values |= message.stamp.is_some();
            *end = self.records.len();
        }
    }

    /// Moves all of `other` to the end of this batch.
    pub fn append(&mut self, other: &mut Self) {
        other.iter().for_each(|(delivery, mark)| self.push(delivery, mark));
        other.clear();
    }

    /// The delivery at `index`, with its mark.
    #[inline]
    pub fn get(&self, index: usize) -> Option<(Delivery<'_>, u8)> {
        let (entry, mark) = self.entries.get(index)?;
        let delivery = match *entry {
            Entry::Gap(ref gap) => Delivery::Gap(gap),
            Entry::Run { origin, hops, position, has_values, start, end } => Delivery::Run(Run {
                origin,
                hops,
                position,
                has_values,
                records: &self.records[start..end],
            }),
        };
        Some((delivery, *mark))
    }

    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = (Delivery<'_>, u8)> {
        (0..).map_while(|index| self.get(index))
    }
}

/// Reads a batch one message at a time, without holding a borrow in between. The batch's runs must
/// all come from [`Batch::push_message`].
#[derive(Clone, Default)]
pub(crate) struct Cursor {
    entry: usize,
    offset: usize,
    subject: Range<usize>,
    /// How many messages of the entry have been read.
    read: u64,
    /// Where the last message stands in its stream.
    pub position: Option<Position>,
}

impl Cursor {
    /// A cursor for the next batch.
    pub fn restart(&self) -> Self {
        Self { position: self.position, ..Self::default() }
    }

    #[inline]
    pub fn has_more(&self, batch: &Batch) -> bool {
        self.entry < batch.entries.len()
    }

    /// The next message with its origin, or the next gap.
    #[inline]
    pub fn next<'a>(&mut self, batch: &'a Batch) -> Option<Result<(NodeId, Message<'a>), &'a Gap>> {
        let (origin, first, end) = match batch.entries.get(self.entry)?.0 {
            Entry::Run { origin, position, end, .. } => (origin, position, end),
            Entry::Gap(ref gap) => {
                self.entry += 1;
                return Some(Err(gap));
            }
        };
        let mut message = Messages::new(&batch.records[self.offset..end], 0).next()?;
        let has_subject = !message.subject.is_empty();
        if has_subject {
            self.subject = subject_of(self.offset, &message);
        }
        self.offset += message.record_len(has_subject);
        self.position =
            first.map(|it| Position { number: it.number.wrapping_add(self.read), ..it });
        self.read = if self.offset == end { 0 } else { self.read + 1 };
        self.entry += usize::from(self.offset == end);
        message.subject = &batch.records[self.subject.clone()];
        Some(Ok((origin, message)))
    }
}

/// Where the subject lies in a record that begins at `start`.
#[inline]
fn subject_of(start: usize, message: &Message<'_>) -> Range<usize> {
    let start = start + Message::SUBJECT_OFFSET;
    start..start + message.subject.len()
}

//! Messages, and the records that carry them inside gossip frames and between shards.
//!
//! A record is a flags byte followed by the fields that the flags name. A subject that repeats the
//! one before it is left out, so a 64 B payload in a run costs 67 B.

/// The longest subject, and the longest reply subject. A subject always fits a message's first piece.
pub const MAX_SUBJECT: usize = 1024;
/// The longest key.
pub const MAX_KEY: usize = 1024;

const HAS_SUBJECT: u8 = 1;
const HAS_REPLY: u8 = 1 << 1;
const HAS_KEY: u8 = 1 << 2;
const HAS_HEADERS: u8 = 1 << 3;
const LONG_PAYLOAD: u8 = 1 << 4;
/// Stands alone, before a count of messages that a filter or a hook left out.
const OMITTED: u8 = 1 << 5;
/// Each of these bits names a field of a later release, which is passed on unread.
const LATER_FIELDS: u8 = !(OMITTED - 1);

/// What a publisher sends and a subscriber gets. An empty field is an absent one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Message<'a> {
    /// Dot-separated tokens, such as `orders.eu.new`.
    pub subject: &'a [u8],
    /// The subject that answers should go to.
    pub reply: &'a [u8],
    /// Messages with the same subject and key are delivered once, whoever publishes them.
    pub key: &'a [u8],
    /// A NATS header block, from `NATS/1.0` through its closing blank line.
    pub headers: &'a [u8],
    /// The content.
    pub payload: &'a [u8],
}

impl<'a> Message<'a> {
    /// Where the subject begins in a record that has one.
    pub(crate) const SUBJECT_OFFSET: usize = 3;

    /// A message with a subject and a payload only.
    pub fn new(subject: &'a str, payload: &'a [u8]) -> Self {
        Self { subject: subject.as_bytes(), payload, ..Self::default() }
    }

    /// The same message with an idempotency key.
    pub fn with_key(self, key: &'a [u8]) -> Self {
        Self { key, ..self }
    }

    /// The size that limits apply to: payload and headers.
    #[inline]
    pub fn size(&self) -> usize {
        self.headers.len() + self.payload.len()
    }

    /// The length of the record that [`Message::write_record`] writes.
    #[inline]
    pub(crate) fn record_len(&self, with_subject: bool) -> usize {
        let field = |prefix, bytes: &[u8]| if bytes.is_empty() { 0 } else { prefix + bytes.len() };
        let subject = if with_subject { 2 + self.subject.len() } else { 0 };
        let payload = if self.is_long() { 4 } else { 2 } + self.payload.len();
        1 + subject + field(2, self.reply) + field(2, self.key) + field(4, self.headers) + payload
    }

    /// Appends the record. Leave the subject out only if it repeats that of the record before.
    #[inline]
    pub(crate) fn write_record(&self, with_subject: bool, out: &mut Vec<u8>) {
        let flag = |bit, is_set| if is_set { bit } else { 0 };
        let flags = flag(HAS_SUBJECT, with_subject)
            | flag(HAS_REPLY, !self.reply.is_empty())
            | flag(HAS_KEY, !self.key.is_empty())
            | flag(HAS_HEADERS, !self.headers.is_empty())
            | flag(LONG_PAYLOAD, self.is_long());
        out.push(flags);
        let mut write = |is_present: bool, is_long: bool, field: &[u8]| {
            if !is_present {
                return;
            }
            if is_long {
                out.extend_from_slice(&(field.len() as u32).to_le_bytes());
            } else {
                out.extend_from_slice(&(field.len() as u16).to_le_bytes());
            }
            out.extend_from_slice(field);
        };
        write(with_subject, false, self.subject);
        write(flags & HAS_REPLY != 0, false, self.reply);
        write(flags & HAS_KEY != 0, false, self.key);
        write(flags & HAS_HEADERS != 0, true, self.headers);
        write(true, self.is_long(), self.payload);
    }

    #[inline]
    fn is_long(&self) -> bool {
        self.payload.len() > usize::from(u16::MAX)
    }
}

/// Copies some of a run's records, and keeps each message's number and any fields of a later release.
pub(crate) struct Selection<'a> {
    /// The number that the next record of the copy would have.
    next_number: u64,
    subject: Option<&'a [u8]>,
}

impl<'a> Selection<'a> {
    pub fn new(next_number: u64) -> Self {
        Self { next_number, subject: None }
    }

    pub fn next_number(&self) -> u64 {
        self.next_number
    }

    /// Appends the message that `from` has just read. What stands for those before it is no longer
    /// than any record, so leaving messages out never makes a frame grow.
    pub fn keep(&mut self, from: &Messages<'a>, out: &mut Vec<u8>) {
        if from.number() > self.next_number {
            out.push(OMITTED);
            out.extend_from_slice(&((from.number() - self.next_number) as u16).to_le_bytes());
        }
        self.next_number = from.next_number;
        let (flags, fields) = from.last;
        if self.subject.replace(from.subject) == Some(from.subject)
            && flags != OMITTED | HAS_SUBJECT
        {
            out.push(flags & !HAS_SUBJECT);
        } else {
            out.push(flags | HAS_SUBJECT);
            out.extend_from_slice(&(from.subject.len() as u16).to_le_bytes());
            out.extend_from_slice(from.subject);
        }
        out.extend_from_slice(&fields[..fields.len() - from.rest.len()]);
    }
}

/// The subject of a record of which only the start is at hand.
pub(crate) fn leading_subject(bytes: &[u8]) -> Option<&[u8]> {
    let (flags, rest) = bytes.split_first()?;
    (flags & HAS_SUBJECT != 0).then(|| Messages::new(rest, 0).field(false))?
}

/// The messages in a run of records, borrowed in place. It ends at the first malformed record.
///
/// Fields are as a peer sent them: check a subject before writing it into a protocol line.
#[derive(Clone, Debug)]
pub struct Messages<'a> {
    rest: &'a [u8],
    subject: &'a [u8],
    next_number: u64,
    /// The flags of the last record, and all that follows its subject.
    last: (u8, &'a [u8]),
}

impl<'a> Messages<'a> {
    /// Reads `records`, whose first message is number `first_number` of its stream.
    #[inline]
    pub(crate) fn new(records: &'a [u8], first_number: u64) -> Self {
        Self { rest: records, subject: &[], next_number: first_number, last: (0, &[]) }
    }

    /// The number of the message that was read last.
    #[inline]
    pub(crate) fn number(&self) -> u64 {
        self.next_number.wrapping_sub(1)
    }

    /// Reads to the end. If a record is malformed, returns the number that it would have had.
    #[inline]
    pub(crate) fn check(mut self) -> Result<(), u64> {
        while !self.rest.is_empty() {
            self.read().ok_or(self.next_number)?;
        }
        Ok(())
    }

    #[inline]
    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (bytes, rest) = self.rest.split_first_chunk()?;
        self.rest = rest;
        Some(*bytes)
    }

    #[inline]
    fn field(&mut self, is_long: bool) -> Option<&'a [u8]> {
        let len = if is_long {
            u32::from_le_bytes(self.take()?) as usize
        } else {
            usize::from(u16::from_le_bytes(self.take()?))
        };
        self.rest.split_off(..len)
    }

    #[inline]
    fn read(&mut self) -> Option<Message<'a>> {
        let [mut flags] = self.take()?;
        while flags == OMITTED {
            let count = u16::from_le_bytes(self.take()?);
            self.next_number = self.next_number.wrapping_add(count.into());
            [flags] = self.take()?;
        }
        if flags & HAS_SUBJECT != 0 {
            self.subject = self.field(false)?;
        }
        self.last = (flags, self.rest);
        let mut message = Message { subject: self.subject, ..Message::default() };
        if flags & HAS_REPLY != 0 {
            message.reply = self.field(false)?;
        }
        if flags & HAS_KEY != 0 {
            message.key = self.field(false)?;
        }
        if flags & HAS_HEADERS != 0 {
            message.headers = self.field(true)?;
        }
        if flags & LATER_FIELDS != 0 {
            (0..(flags & LATER_FIELDS).count_ones())
                .try_for_each(|_| self.field(false).map(drop))?;
        }
        message.payload = self.field(flags & LONG_PAYLOAD != 0)?;
        self.next_number = self.next_number.wrapping_add(1);
        Some(message)
    }
}

impl<'a> Iterator for Messages<'a> {
    type Item = Message<'a>;

    #[inline]
    fn next(&mut self) -> Option<Message<'a>> {
        let message = self.read();
        if message.is_none() {
            self.rest = &[];
        }
        message
    }
}

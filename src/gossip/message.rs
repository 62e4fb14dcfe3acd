//! Messages, and the records that carry them inside gossip frames and between shards.
//!
//! A record is a flags byte followed by the fields that the flags name. A subject that repeats the
//! one before it is left out, so a 64 B payload in a run costs 67 B.

use std::ops::Deref;

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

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
const HAS_STAMP: u8 = 1 << 6;
const HAS_ROUTING: u8 = 1 << 7;
/// Each of these bits names a field with a 2-byte length. One of a later release is passed on unread.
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

    /// See [`Record::len`].
    #[inline]
    pub(crate) fn record_len(&self, with_subject: bool) -> usize {
        Record::from(self).len(with_subject)
    }

    /// See [`Record::write`].
    #[inline]
    pub(crate) fn write_record(&self, with_subject: bool, out: &mut Vec<u8>) {
        Record::from(self).write(with_subject, out);
    }
}

/// What makes a message a retained one: its place among the writes to its subject, and how long it lasts.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Stamp {
    pub(super) clock: U64,
    pub(super) life: U16,
    pub(super) home: U32,
    pub(super) ttl_ms: U32,
}

impl Stamp {
    #[inline]
    pub(super) fn new(clock: u64, life: u16, home: u32, ttl_ms: u32) -> Self {
        Self { clock: clock.into(), life: life.into(), home: home.into(), ttl_ms: ttl_ms.into() }
    }
}

/// A message, with what its node has added for other nodes.
#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    /// The message.
    pub message: &'a Message<'a>,
    /// There is one if it is retained.
    pub stamp: Option<&'a Stamp>,
    /// Which members of queue groups are to have it, or nothing.
    pub routing: &'a [u8],
}

impl<'a> From<&'a Message<'a>> for Record<'a> {
    #[inline]
    fn from(message: &'a Message<'a>) -> Self {
        Self { message, stamp: None, routing: &[] }
    }
}

impl<'a> Deref for Record<'a> {
    type Target = Message<'a>;

    #[inline]
    fn deref(&self) -> &Message<'a> {
        self.message
    }
}

impl Record<'_> {
    /// How much [`Record::write`] writes.
    #[inline]
    pub(crate) fn len(&self, with_subject: bool) -> usize {
        let field = |prefix, bytes: &[u8]| if bytes.is_empty() { 0 } else { prefix + bytes.len() };
        let subject = if with_subject { 2 + self.subject.len() } else { 0 };
        let payload = if self.is_long() { 4 } else { 2 } + self.payload.len();
        let stamp = self.stamp.map_or(0, |stamp| 2 + size_of_val(stamp));
        1 + stamp
            + field(2, self.routing)
            + subject
            + field(2, self.reply)
            + field(2, self.key)
            + field(4, self.headers)
            + payload
    }

    /// Appends the record. Leave the subject out only if it repeats that of the record before.
    #[inline(always)]
    pub(crate) fn write(&self, with_subject: bool, out: &mut Vec<u8>) {
        let flag = |bit, is_set| if is_set { bit } else { 0 };
        let flags = flag(HAS_SUBJECT, with_subject)
            | flag(HAS_REPLY, !self.reply.is_empty())
            | flag(HAS_KEY, !self.key.is_empty())
            | flag(HAS_HEADERS, !self.headers.is_empty())
            | flag(HAS_STAMP, self.stamp.is_some())
            | flag(HAS_ROUTING, !self.routing.is_empty())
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
        if let Some(stamp) = self.stamp {
            write(true, false, stamp.as_bytes());
        }
        write(flags & HAS_ROUTING != 0, false, self.routing);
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
        self.pass_to(from, out);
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

    /// Appends, in place of that message, one that has only its subject and this routing.
    pub fn keep_routing(&mut self, from: &Messages<'a>, routing: &[u8], out: &mut Vec<u8>) {
        self.pass_to(from, out);
        self.subject = Some(from.subject);
        let message = &Message { subject: from.subject, ..Message::default() };
        Record { routing, ..message.into() }.write(true, out);
    }

    /// Appends that message with another subject and reply subject, each given in parts.
    pub fn keep_as(
        &mut self,
        from: &Messages<'a>,
        subject: &[&[u8]],
        reply: &[&[u8]],
        out: &mut Vec<u8>,
    ) {
        self.pass_to(from, out);
        self.subject = None;
        let (flags, mut fields) = (from.last.0, Messages::new(from.last.1, 0));
        out.push(flags | HAS_SUBJECT);
        let reply = (flags & HAS_REPLY != 0 && fields.field(false).is_some()).then_some(reply);
        for parts in [subject].into_iter().chain(reply) {
            let len: usize = parts.iter().map(|part| part.len()).sum();
            out.extend_from_slice(&(len as u16).to_le_bytes());
            parts.iter().for_each(|part| out.extend_from_slice(part));
        }
        out.extend_from_slice(&fields.rest[..fields.rest.len() - from.rest.len()]);
    }

    fn pass_to(&mut self, from: &Messages<'a>, out: &mut Vec<u8>) {
        if from.number() > self.next_number {
            out.push(OMITTED);
            out.extend_from_slice(&((from.number() - self.next_number) as u16).to_le_bytes());
        }
        self.next_number = from.next_number;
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
    /// The last stamp and routing that any record had.
    stamp: &'a [u8],
    routing: &'a [u8],
}

impl<'a> Messages<'a> {
    /// Reads `records`, whose first message is number `first_number` of its stream.
    #[inline]
    pub(crate) fn new(records: &'a [u8], first_number: u64) -> Self {
        Self {
            rest: records,
            subject: &[],
            next_number: first_number,
            last: (0, &[]),
            stamp: &[],
            routing: &[],
        }
    }

    /// The number of the message that was read last.
    #[inline]
    pub(crate) fn number(&self) -> u64 {
        self.next_number.wrapping_sub(1)
    }

    /// The stamp of the message that was read last.
    #[inline]
    pub(crate) fn stamp(&self) -> Option<&'a Stamp> {
        let stamp = Some(self.stamp).filter(|_| self.last.0 & HAS_STAMP != 0)?;
        Stamp::ref_from_prefix(stamp).ok().map(|(stamp, _)| stamp)
    }

    /// Whether the record that was read last, or was cut short, says that it has a stamp.
    pub(crate) fn is_stamped(&self) -> bool {
        self.last.0 & HAS_STAMP != 0
    }

    /// The routing of the message that was read last, or nothing.
    #[inline]
    pub(crate) fn routing(&self) -> &'a [u8] {
        if self.last.0 & HAS_ROUTING != 0 { self.routing } else { &[] }
    }

    /// Appends the record that was read last, with its subject.
    #[inline]
    pub(crate) fn write_last(&self, out: &mut Vec<u8>) {
        Selection::new(self.number()).keep(self, out);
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

    #[inline(always)]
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
            for bit in [1 << 5, HAS_STAMP, HAS_ROUTING].into_iter().filter(|bit| flags & bit != 0) {
                let field = self.field(false)?;
                match bit {
                    HAS_STAMP => self.stamp = field,
                    HAS_ROUTING => self.routing = field,
                    _ => {}
                }
            }
        }
        message.payload = self.field(flags & LONG_PAYLOAD != 0)?;
        self.next_number = self.next_number.wrapping_add(1);
        Some(message)
    }
}

impl<'a> Iterator for Messages<'a> {
    type Item = Message<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Message<'a>> {
        let message = self.read();
        if message.is_none() {
            self.rest = &[];
        }
        message
    }
}

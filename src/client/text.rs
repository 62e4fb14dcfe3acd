//! What may stand in a subject and in a header block, and how messages are written out.
//!
//! Clients drop their connection when they meet text that they cannot parse, and one publisher must
//! not be able to disconnect the subscribers. So what most of them cannot parse is refused, and
//! headers are escaped for the one that takes only ASCII.

use crate::gossip::message::MAX_SUBJECT;
use crate::gossip::{Message, subject};
use crate::words;

/// Where subscribers find gap notices, as JSON.
pub const GAP_SUBJECT: &str = "$BRUIT.gap";
/// How clients begin the subjects on which they await answers.
pub(crate) const INBOX_PREFIX: &str = "_INBOX.";

/// A subject for answers that nobody else uses.
pub(crate) fn new_inbox() -> String {
    format!("{INBOX_PREFIX}{:032x}", rand::random::<u128>())
}

/// How a connection is sent headers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Headers {
    Without,
    AsSent,
    /// nats.java stops reading at a value that is not ASCII.
    Ascii,
}

const VERSION: &[u8] = b"NATS/1.0";
const KEY_NAME: &[u8] = b"Nats-Msg-Id";
/// How a header block starts when the key is its first field.
pub(super) const KEY_FIRST: &[u8] = b"NATS/1.0\r\nNats-Msg-Id: ";
pub(super) const BLOCK_END: &[u8] = b"\r\n\r\n";

/// Whether `word` is UTF-8 that can stand in a protocol line as one argument.
pub(super) fn is_word(word: &[u8]) -> bool {
    let is_visible = |letter: char| !letter.is_control() && !letter.is_whitespace();
    !word.is_empty() && str::from_utf8(word).is_ok_and(|text| text.chars().all(is_visible))
}

/// Whether clients can publish to `subject` and be sent it.
#[inline]
pub fn is_subject(subject: &[u8]) -> bool {
    // The usual case is visible ASCII with no wildcard.
    let fault = |word| {
        let dots = words::equal(word, b'.');
        words::invisible(word)
            | words::equal(word, b'*')
            | words::equal(word, b'>')
            | (dots & dots << 8)
    };
    let is_plain = words::is_faultless(subject, fault).unwrap_or_else(|| {
        fault(
            subject
                .iter()
                .fold(u64::from_le_bytes([b'x'; 8]), |word, byte| word << 8 | u64::from(*byte)),
        ) == 0
    });
    let has_tokens = !matches!(subject, [] | [b'.', ..] | [.., b'.']);
    (is_plain && has_tokens && subject.len() <= MAX_SUBJECT) || is_unusual_subject(subject)
}

#[cold]
fn is_unusual_subject(subject: &[u8]) -> bool {
    is_word(subject) && subject::is_literal(subject)
}

/// Whether clients can subscribe to `pattern`.
pub fn is_pattern(pattern: &[u8]) -> bool {
    is_word(pattern) && subject::is_pattern(pattern)
}

/// Whether a queue group can have this name.
pub fn is_queue_name(name: &[u8]) -> bool {
    is_word(name) && name.len() <= MAX_SUBJECT
}

/// Whether `key` can be the value of a header.
#[inline]
pub fn is_key(key: &[u8]) -> bool {
    words::is_faultless(key, words::invisible)
        .unwrap_or_else(|| !key.is_empty() && key.iter().all(u8::is_ascii_graphic))
}

/// The `Nats-Msg-Id` of a header block, empty if it has none, or `None` if the block is malformed.
#[inline]
pub(crate) fn header_key(block: &[u8]) -> Option<&[u8]> {
    let fields = block.strip_suffix(BLOCK_END)?;
    fields.strip_prefix(KEY_FIRST).filter(|key| is_key(key)).or_else(|| search_fields(fields))
}

/// Whether the reply subject and headers of a message from elsewhere can be sent to a client.
#[inline(always)]
pub(super) fn is_fit(message: &Message<'_>) -> bool {
    (message.reply.is_empty() || is_subject(message.reply))
        && (message.headers.is_empty() || header_key(message.headers).is_some())
}

/// `message` with the key from its headers, or `None` if those are malformed.
#[inline(always)]
pub(super) fn with_header_key(message: Message<'_>) -> Option<Message<'_>> {
    Some(message.with_key(if message.headers.is_empty() {
        &[]
    } else {
        header_key(message.headers)?
    }))
}

#[inline(never)]
fn search_fields(fields: &[u8]) -> Option<&[u8]> {
    let mut rest = fields.strip_prefix(VERSION)?;
    if !rest.is_ascii() {
        str::from_utf8(rest).ok()?;
    }
    take_line(&mut rest).filter(|status| is_status(status))?;
    let mut key = None;
    while !rest.is_empty() {
        rest = rest.strip_prefix(b"\r\n")?;
        let line = take_line(&mut rest)?;
        let (name, value) = line.split_at(words::position(line, |word| words::equal(word, b':'))?);
        if !is_key(name) {
            return None;
        }
        if name.eq_ignore_ascii_case(KEY_NAME) {
            key.get_or_insert(value[1..].trim_ascii());
        }
    }
    Some(key.unwrap_or_default())
}

/// Takes what comes before the first carriage return or line feed.
fn take_line<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    rest.split_off(..memchr::memchr2(b'\r', b'\n', rest).unwrap_or(rest.len()))
}

/// Nothing, or a code of three digits with an optional description.
fn is_status(status: &[u8]) -> bool {
    match &status[status.iter().take_while(|byte| **byte == b' ').count()..] {
        [] => true,
        [b'1'..=b'9', b'0'..=b'9', b'0'..=b'9', rest @ ..] => matches!(rest, [] | [b' ', ..]),
        _ => false,
    }
}

/// More than the verb, the lengths, the spaces and the line ends of any message take.
pub(super) const FRAMING: usize = 48;

/// Appends the `MSG` or `HMSG` for `message`. Returns where the sid begins in `out`.
#[inline(always)]
pub(super) fn write_delivery(
    message: &Message<'_>,
    sid: &[u8],
    style: Headers,
    out: &mut Vec<u8>,
) -> usize {
    let (sid_start, skipped) = write_head(message, sid, style, out);
    if skipped < message.headers.len() {
        out.extend_from_slice(message.headers);
    }
    out.extend_from_slice(message.payload);
    out.extend_from_slice(b"\r\n");
    sid_start
}

/// Appends the part of a delivery that differs between subscribers. Returns where the sid begins
/// in `out`, and how much of the headers is not to follow: none or all.
#[inline(always)]
pub(super) fn write_head(
    message: &Message<'_>,
    sid: &[u8],
    style: Headers,
    out: &mut Vec<u8>,
) -> (usize, usize) {
    match (style, message.headers.len()) {
        (Headers::Without, len) | (_, len @ 0) => (write_line(message, sid, 0, out), len),
        (Headers::AsSent, len) => (write_line(message, sid, len, out), 0),
        (Headers::Ascii, len) => (write_ascii_head(message, sid, out), len),
    }
}

#[inline(always)]
fn write_line(message: &Message<'_>, sid: &[u8], headers: usize, out: &mut Vec<u8>) -> usize {
    if headers > 0 {
        out.push(b'H');
    }
    out.extend_from_slice(b"MSG ");
    out.extend_from_slice(message.subject);
    let sid_start = out.len() + 1;
    match *sid {
        [only] => out.extend_from_slice(&[b' ', only]),
        [first, second] => out.extend_from_slice(&[b' ', first, second]),
        _ => write_word(sid, out),
    }
    write_lengths(message.reply, headers, message.payload.len(), out);
    sid_start
}

/// Appends the line and the well-formed headers, with each byte that is not plain ASCII written as
/// in a URL, and with one space before a status and none after it.
#[inline(never)]
fn write_ascii_head(message: &Message<'_>, sid: &[u8], out: &mut Vec<u8>) -> usize {
    let rest = &message.headers[VERSION.len()..];
    let (status, fields) = rest.split_at(memchr::memchr(b'\r', rest).unwrap_or(0));
    let status = status.trim_ascii();
    let space: &[u8] = if status.is_empty() { b"" } else { b" " };
    let is_plain = |byte: u8| matches!(byte, b' '..=b'~' | b'\t' | b'\r' | b'\n');
    let bytes = [VERSION, space, status, fields].into_iter().flatten().copied();
    let len = bytes.clone().map(|byte| if is_plain(byte) { 1 } else { 3 }).sum();
    let sid_start = write_line(message, sid, len, out);
    let digit = |nibble: u8| b"0123456789ABCDEF"[usize::from(nibble)];
    bytes.for_each(|byte| match is_plain(byte) {
        true => out.push(byte),
        false => out.extend_from_slice(&[b'%', digit(byte >> 4), digit(byte & 15)]),
    });
    sid_start
}

/// Appends what follows the subject or sid in a line: ` [reply] [header length] length`.
#[inline(always)]
fn write_lengths(reply: &[u8], headers: usize, payload: usize, out: &mut Vec<u8>) {
    if !reply.is_empty() {
        write_word(reply, out);
    }
    if headers > 0 {
        write_number(headers, out);
    }
    write_number(headers + payload, out);
    out.extend_from_slice(b"\r\n");
}

fn write_word(word: &[u8], out: &mut Vec<u8>) {
    out.push(b' ');
    out.extend_from_slice(word);
}

#[inline(always)]
fn write_number(number: usize, out: &mut Vec<u8>) {
    let digit = |place| b'0' + (number / place % 10) as u8;
    // Copies of a fixed size need no call, which counts where messages are small.
    match number {
        0..10 => out.extend_from_slice(&[b' ', digit(1)]),
        10..100 => out.extend_from_slice(&[b' ', digit(10), digit(1)]),
        100..1000 => out.extend_from_slice(&[b' ', digit(100), digit(10), digit(1)]),
        1000..10_000 => {
            out.extend_from_slice(&[b' ', digit(1000), digit(100), digit(10), digit(1)])
        }
        _ => write_word(itoa::Buffer::new().format(number).as_bytes(), out),
    }
}

/// Appends the `PUB` or `HPUB` for `message`. A key without headers goes as `Nats-Msg-Id`.
#[inline]
pub fn write_publication(message: &Message<'_>, out: &mut Vec<u8>) {
    let headers: &[&[u8]] = match (message.headers, message.key) {
        ([], []) => &[],
        ([], key) => &[KEY_FIRST, key, BLOCK_END],
        (headers, _) => &[headers],
    };
    if !headers.is_empty() {
        out.push(b'H');
    }
    out.extend_from_slice(b"PUB ");
    out.extend_from_slice(message.subject);
    let header_len = headers.iter().map(|part| part.len()).sum();
    write_lengths(message.reply, header_len, message.payload.len(), out);
    headers.iter().for_each(|part| out.extend_from_slice(part));
    out.extend_from_slice(message.payload);
    out.extend_from_slice(b"\r\n");
}

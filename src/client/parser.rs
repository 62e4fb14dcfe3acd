//! Reads the commands that clients send, in place: every field borrows from the input.

use crate::gossip::Message;
use crate::words;

/// The longest protocol line, as in nats-server.
pub const MAX_LINE: usize = 4096;

/// One command from a client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command<'a> {
    /// `PUB` or `HPUB`. No field has been checked yet, and the key is still in the headers.
    Publish(Message<'a>),
    /// `CONNECT`, with its JSON options.
    Connect(&'a [u8]),
    /// `SUB`.
    Subscribe {
        /// The subjects wanted.
        pattern: &'a [u8],
        /// The queue group, or nothing.
        queue: &'a [u8],
        /// The client's name for the subscription.
        sid: &'a [u8],
    },
    /// `UNSUB`.
    Unsubscribe {
        /// The client's name for the subscription.
        sid: &'a [u8],
        /// How many messages it should have had in all when it ends.
        limit: u64,
    },
    /// `PING`.
    Ping,
    /// `PONG`, or the `+OK` and `INFO` that nats-server also accepts and ignores.
    Ignored,
}

/// Why nothing could be read from the input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unparsed {
    /// The input ends inside a line.
    ShortLine,
    /// The input ends inside a payload. The whole command is this long.
    ShortPayload(usize),
    /// No such verb, or a payload that does not end where its length says.
    UnknownOperation,
    /// The wrong number of arguments, or a length that is not one.
    BadArguments,
    /// A line over the limit.
    LineTooLong,
    /// A payload over the limit.
    PayloadTooLarge,
}

/// Reads the command that `input` starts with, and returns it with its length.
#[inline(never)]
pub fn parse(input: &[u8], max_payload: usize) -> Result<(Command<'_>, usize), Unparsed> {
    let line = Line::read(input, MAX_LINE)?;
    let has_headers = line.verb == const { verb(b"hpub") };
    if has_headers || line.verb == const { verb(b"pub") } {
        let mut words = Words(line.arguments);
        let subject = words.next();
        let (message, len) = line.body(input, subject, words, has_headers, max_payload)?;
        return Ok((Command::Publish(message), len));
    }
    parse_control(&line).map(|command| (command, line.len))
}

/// Reads a whole publication that is spelt as client libraries spell it, in one pass. Wherever this
/// finds one, [`parse`] finds the same.
#[inline(always)]
pub fn parse_usual(input: &[u8], max_payload: usize) -> Option<(Message<'_>, usize)> {
    let line = &input[..input.len().min(MAX_LINE)];
    let (has_headers, mut rest) = match line {
        [b'P', b'U', b'B', b' ', rest @ ..] => (false, rest),
        [b'H', b'P', b'U', b'B', b' ', rest @ ..] => (true, rest),
        _ => return None,
    };
    let subject = take_word(&mut rest)?;
    let reply = if rest.first()?.is_ascii_digit() { &[] } else { take_word(&mut rest)? };
    let header_size = if has_headers { take_number(&mut rest, b" ")? } else { 0 };
    let size = take_number(&mut rest, b"\r\n").filter(|size| *size <= max_payload)?;
    let start = line.len() - rest.len();
    let body = input.get(start..start + size + 2)?.strip_suffix(b"\r\n")?;
    let (headers, payload) = body.split_at_checked(header_size)?;
    Some((Message { subject, reply, key: &[], headers, payload }, start + size + 2))
}

/// Takes a word and the one space after it.
#[inline(always)]
fn take_word<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (word, after) = rest.split_at(words::position(rest, |word| words::below(word, b'!'))?);
    *rest = after.strip_prefix(b" ")?;
    (!word.is_empty()).then_some(word)
}

#[inline(always)]
fn take_number<const N: usize>(rest: &mut &[u8], end: &[u8; N]) -> Option<usize> {
    // A longer number is left to the general parser.
    let (mut value, mut digits) = (0, 0);
    while digits < 9
        && let digit @ 0..10 = rest.get(digits)?.wrapping_sub(b'0')
    {
        (value, digits) = (value * 10 + usize::from(digit), digits + 1);
    }
    *rest = rest[digits..].strip_prefix(end)?;
    (digits > 0).then_some(value)
}

fn parse_control<'a>(line: &Line<'a>) -> Result<Command<'a>, Unparsed> {
    const CONNECT: u64 = verb(b"connect");
    const SUB: u64 = verb(b"sub");
    const UNSUB: u64 = verb(b"unsub");
    const PING: u64 = verb(b"ping");
    const PONG: u64 = verb(b"pong");
    const OK: u64 = verb(b"+ok");
    const INFO: u64 = verb(b"info");

    let mut words = Words(line.arguments);
    match (line.verb, [(); 4].map(|()| words.next())) {
        (CONNECT, _) => Ok(Command::Connect(line.arguments)),
        (SUB, [pattern, sid @ [_, ..], [], []]) => {
            Ok(Command::Subscribe { pattern, queue: &[], sid })
        }
        (SUB, [pattern, queue, sid @ [_, ..], []]) => {
            Ok(Command::Subscribe { pattern, queue, sid })
        }
        (UNSUB, [sid @ [_, ..], limit, [], []]) => {
            Ok(Command::Unsubscribe { sid, limit: number(limit).unwrap_or(0) })
        }
        (SUB | UNSUB, _) => Err(Unparsed::BadArguments),
        (PING, _) => Ok(Command::Ping),
        (PONG | OK | INFO, _) => Ok(Command::Ignored),
        _ => Err(Unparsed::UnknownOperation),
    }
}

/// A verb of up to seven bytes as one number, the same in any letter case.
#[inline]
pub(super) const fn verb(word: &[u8]) -> u64 {
    let (mut packed, mut at) = (1, 0);
    while at < word.len() {
        packed = packed << 8 | word[at].to_ascii_lowercase() as u64;
        at += 1;
    }
    packed
}

/// A protocol line, in either direction.
pub(super) struct Line<'a> {
    pub verb: u64,
    pub arguments: &'a [u8],
    /// Its length with the line end.
    pub len: usize,
}

impl<'a> Line<'a> {
    #[inline(always)]
    pub fn read(input: &'a [u8], limit: usize) -> Result<Self, Unparsed> {
        let Some(end) = memchr::memchr(b'\n', &input[..input.len().min(limit)]) else {
            let is_short = input.len() < limit;
            return Err(if is_short { Unparsed::ShortLine } else { Unparsed::LineTooLong });
        };
        let text = &input[..end];
        let text = text.strip_suffix(b"\r").unwrap_or(text);
        let (word, arguments) = match text {
            [b'M', b'S', b'G', b' ', rest @ ..] => (const { verb(b"msg") }, rest),
            _ => {
                let is_verb = |byte: &&u8| !is_blank(**byte) && **byte != b'{';
                let (word, rest) = text.split_at(text.iter().take_while(is_verb).count());
                (if word.len() < 8 { verb(word) } else { 0 }, rest)
            }
        };
        Ok(Self { verb: word, arguments, len: end + 1 })
    }

    /// Reads `[reply] [header length] length` from `words`, and then the bytes that they announce.
    #[inline(always)]
    pub fn body(
        &self,
        input: &'a [u8],
        subject: &'a [u8],
        mut words: Words<'a>,
        has_headers: bool,
        max_payload: usize,
    ) -> Result<(Message<'a>, usize), Unparsed> {
        let size = words.last_number().ok_or(Unparsed::BadArguments)?;
        let header_size = if has_headers { words.last_number() } else { Some(0) };
        let header_size = header_size.filter(|part| *part <= size).ok_or(Unparsed::BadArguments)?;
        let reply = words.next();
        if !words.next().is_empty() {
            return Err(Unparsed::BadArguments);
        }
        if size > max_payload {
            return Err(Unparsed::PayloadTooLarge);
        }
        let len = self.len + size + 2;
        let body = input.get(self.len..len).ok_or(Unparsed::ShortPayload(len))?;
        let body = body.strip_suffix(b"\r\n").ok_or(Unparsed::UnknownOperation)?;
        let (headers, payload) = body.split_at(header_size);
        Ok((Message { subject, reply, key: &[], headers, payload }, len))
    }
}

/// The arguments of a line that have not been read yet.
pub(super) struct Words<'a>(pub &'a [u8]);

impl<'a> Words<'a> {
    /// The first word, which is empty if there is none.
    #[inline(always)]
    pub fn next(&mut self) -> &'a [u8] {
        while let [b' ' | b'\t', rest @ ..] = self.0 {
            self.0 = rest;
        }
        let len = self.0.iter().position(|byte| is_blank(*byte)).unwrap_or(self.0.len());
        let (word, rest) = self.0.split_at(len);
        self.0 = rest;
        word
    }

    /// The last word, as a number.
    #[inline(always)]
    fn last_number(&mut self) -> Option<usize> {
        while let [rest @ .., b' ' | b'\t'] = self.0 {
            self.0 = rest;
        }
        let start = self.0.iter().rposition(|byte| is_blank(*byte))?;
        let (rest, word) = self.0.split_at(start + 1);
        self.0 = rest;
        usize::try_from(number(word)?).ok()
    }
}

#[inline(always)]
fn is_blank(byte: u8) -> bool {
    byte == b' ' || byte == b'\t'
}

#[inline(always)]
fn number(digits: &[u8]) -> Option<u64> {
    // Eighteen digits cannot overflow.
    if !(1..=18).contains(&digits.len()) {
        return None;
    }
    let push = |sum, digit: &u8| digit.is_ascii_digit().then(|| sum * 10 + u64::from(digit - b'0'));
    digits.iter().try_fold(0, push)
}

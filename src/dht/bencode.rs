//! Bencode, read in place from a packet and written in place into a send buffer.

/// How deep lists and dictionaries may nest below the one being read.
const MAX_DEPTH: u32 = 32;

/// Bytes that are not bencode, or that nest too deep.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("malformed bencode")]
pub struct Malformed;

/// A cursor over bencode. It never allocates, and its work is linear in the input.
#[derive(Clone, Debug)]
pub struct Reader<'a> {
    rest: &'a [u8],
}

impl<'a> Reader<'a> {
    /// A cursor at the start of `bytes`.
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes }
    }

    /// Whether everything has been read.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.rest.is_empty()
    }

    /// Steps over `mark` (`d`, `l` or `e`) if that comes next.
    #[inline]
    pub fn take(&mut self, mark: u8) -> bool {
        match self.rest {
            [first, rest @ ..] if *first == mark => self.rest = rest,
            _ => return false,
        }
        true
    }

    /// Whether a string comes next.
    #[inline]
    pub fn at_string(&self) -> bool {
        self.rest.first().is_some_and(u8::is_ascii_digit)
    }

    /// Reads a string.
    #[inline(always)]
    pub fn string(&mut self) -> Result<&'a [u8], Malformed> {
        // Every key, and nearly every value, is shorter than 100 bytes.
        let (len, rest) = match *self.rest {
            [ones @ b'0'..=b'9', b':', ref rest @ ..] => (usize::from(ones - b'0'), rest),
            [tens @ b'0'..=b'9', ones @ b'0'..=b'9', b':', ref rest @ ..] => {
                (usize::from((tens - b'0') * 10 + (ones - b'0')), rest)
            }
            _ => long_length(self.rest).ok_or(Malformed)?,
        };
        let (string, rest) = rest.split_at_checked(len).ok_or(Malformed)?;
        self.rest = rest;
        Ok(string)
    }

    /// Reads any value, and returns it if it is an integer that fits.
    pub fn integer(&mut self) -> Result<Option<i64>, Malformed> {
        let [b'i', digits @ .., b'e'] = self.raw()? else { return Ok(None) };
        Ok(parse(digits))
    }

    /// Reads any value, and returns its encoding.
    pub fn raw(&mut self) -> Result<&'a [u8], Malformed> {
        let start = self.rest;
        self.skip(MAX_DEPTH, false)?;
        Ok(&start[..start.len() - self.rest.len()])
    }

    fn skip(&mut self, depth: u32, canonical: bool) -> Result<(), Malformed> {
        if self.take(b'i') {
            let negative = self.take(b'-');
            let (digits, rest) = split_digits(self.rest);
            self.rest = rest;
            let padded = digits.starts_with(b"0") && (negative || digits.len() > 1);
            require(!(canonical && padded))?;
            return require(!digits.is_empty() && self.take(b'e'));
        }
        let keyed = self.take(b'd');
        if !keyed && !self.take(b'l') {
            return self.checked_string(canonical).map(drop);
        }
        require(depth > 0)?;
        let mut last_key = None;
        while !self.take(b'e') {
            if keyed {
                let key = Some(self.checked_string(canonical)?);
                require(!canonical || last_key < key)?;
                last_key = key;
            }
            self.skip(depth - 1, canonical)?;
        }
        Ok(())
    }

    fn checked_string(&mut self, canonical: bool) -> Result<&'a [u8], Malformed> {
        require(!(canonical && matches!(self.rest, [b'0', b'0'..=b'9', ..])))?;
        self.string()
    }
}

/// Whether `bytes` are one value in its only proper encoding: keys sorted, numbers unpadded.
pub fn is_canonical(bytes: &[u8]) -> bool {
    let mut reader = Reader::new(bytes);
    reader.skip(MAX_DEPTH, true).is_ok() && reader.is_empty()
}

fn require(condition: bool) -> Result<(), Malformed> {
    if condition { Ok(()) } else { Err(Malformed) }
}

fn split_digits(bytes: &[u8]) -> (&[u8], &[u8]) {
    bytes.split_at(bytes.iter().take_while(|byte| byte.is_ascii_digit()).count())
}

fn long_length(bytes: &[u8]) -> Option<(usize, &[u8])> {
    let (digits, rest) = split_digits(bytes);
    Some((parse(digits)?, rest.strip_prefix(b":")?))
}

fn parse<T: std::str::FromStr>(digits: &[u8]) -> Option<T> {
    str::from_utf8(digits).ok()?.parse().ok()
}

/// Fills a buffer, which the caller has sized for what it writes. The caller also sorts the keys.
pub(crate) struct Writer<'a> {
    buffer: &'a mut [u8],
    len: usize,
}

impl<'a> Writer<'a> {
    #[inline]
    pub fn new(buffer: &'a mut [u8]) -> Self {
        Self { buffer, len: 0 }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Appends bytes that are already encoded.
    #[inline(always)]
    pub fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.buffer[self.len..][..bytes.len()].copy_from_slice(bytes);
        self.len += bytes.len();
        self
    }

    #[inline(always)]
    pub fn string(&mut self, bytes: &[u8]) -> &mut Self {
        self.length(bytes.len()).raw(bytes)
    }

    /// Starts a string whose `len` bytes follow.
    #[inline(always)]
    pub fn length(&mut self, len: usize) -> &mut Self {
        let digit = |place: usize| b'0' + (len / place % 10) as u8;
        match len {
            ..10 => self.raw(&[digit(1), b':']),
            10..100 => self.raw(&[digit(10), digit(1), b':']),
            100..1000 => self.raw(&[digit(100), digit(10), digit(1), b':']),
            _ => self.decimal(len as u64).raw(b":"),
        }
    }

    pub fn integer(&mut self, value: i64) -> &mut Self {
        self.raw(if value < 0 { b"i-" } else { b"i" }).decimal(value.unsigned_abs()).raw(b"e")
    }

    fn decimal(&mut self, value: u64) -> &mut Self {
        if value >= 10 {
            self.decimal(value / 10);
        }
        self.raw(&[b'0' + (value % 10) as u8])
    }
}

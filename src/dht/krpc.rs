//! KRPC messages, as views into the datagram that holds them.

use std::net::SocketAddr;

use super::address::{Family, from_compact};
use super::bencode::{Malformed, Reader, Writer};
use super::{Contact, Id};

/// The longest datagram that is read. A full item with its nodes takes about 1,500 bytes.
pub const MAX_DATAGRAM: usize = 2048;
/// How many nodes a reply lists, and a lookup ends on.
pub(super) const CLOSEST: usize = 8;
const MAX_TRANSACTION_LEN: usize = 32;

/// What a message is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    /// A question.
    #[default]
    Query,
    /// Its answer.
    Reply,
    /// Its refusal.
    Error,
}

/// The arguments of a query or the values of a reply. Lengths are as the sender gave them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Body<'a> {
    pub(super) id: Option<&'a [u8]>,
    pub(super) long_id: Option<&'a [u8]>,
    pub(super) target: Option<&'a [u8]>,
    pub(super) info_hash: Option<&'a [u8]>,
    pub(crate) token: Option<&'a [u8]>,
    pub(crate) nodes: [Option<&'a [u8]>; 2],
    pub(super) samples: Option<&'a [u8]>,
    pub(super) challenge: Option<&'a [u8]>,
    pub(super) key: Option<&'a [u8]>,
    pub(super) salt: Option<&'a [u8]>,
    pub(super) signature: Option<&'a [u8]>,
    /// Still encoded, as are the two lists below.
    pub(super) value: Option<&'a [u8]>,
    peers: Option<&'a [u8]>,
    want: Option<&'a [u8]>,
    pub(super) port: Option<i64>,
    pub(super) seq: Option<i64>,
    pub(super) cas: Option<i64>,
    pub(super) interval: Option<i64>,
    pub(super) stored: Option<i64>,
    pub(super) implied_port: bool,
    pub(super) seed: bool,
    pub(super) no_seeds: bool,
    pub(super) scrape: bool,
    /// Whether a known key held the wrong type of value.
    pub(super) mistyped: bool,
}

/// One datagram. Unknown keys are ignored, and keys may come in any order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Message<'a> {
    /// What it is.
    pub kind: Kind,
    /// The bytes that pair a reply with its query.
    pub transaction: &'a [u8],
    /// A query's method.
    pub method: Option<&'a [u8]>,
    /// Its arguments or values.
    pub body: Body<'a>,
    pub(super) read_only: bool,
    pub(super) version: Option<&'a [u8]>,
    /// The compact address at which the sender sees the receiver.
    pub(super) seen_as: Option<&'a [u8]>,
    error: Option<&'a [u8]>,
}

impl<'a> Message<'a> {
    /// Reads a datagram. What fails here cannot be answered, not even with an error.
    #[inline]
    pub fn parse(datagram: &'a [u8]) -> Result<Self, Malformed> {
        let mut reader = Reader::new(datagram);
        if datagram.len() > MAX_DATAGRAM || !reader.take(b'd') {
            return Err(Malformed);
        }
        let (mut message, mut kind, mut transaction) = (Self::default(), None, None);
        while !reader.take(b'e') {
            match reader.string()? {
                b"a" | b"r" if reader.take(b'd') => message.body.read(&mut reader)?,
                b"t" => transaction = Some(reader.string()?),
                b"y" => kind = Some(reader.string()?),
                b"q" if reader.at_string() => message.method = Some(reader.string()?),
                b"v" if reader.at_string() => message.version = Some(reader.string()?),
                b"ip" if reader.at_string() => message.seen_as = Some(reader.string()?),
                b"ro" => message.read_only = is_set(reader.integer()?),
                b"e" => message.error = Some(reader.raw()?),
                _ => drop(reader.raw()?),
            }
        }
        message.kind = match kind {
            Some(b"q") => Kind::Query,
            Some(b"r") => Kind::Reply,
            Some(b"e") => Kind::Error,
            _ => return Err(Malformed),
        };
        let fits = |transaction: &&[u8]| transaction.len() <= MAX_TRANSACTION_LEN;
        message.transaction = transaction.filter(fits).ok_or(Malformed)?;
        if reader.is_empty() { Ok(message) } else { Err(Malformed) }
    }

    /// An error's code and text.
    pub fn error(&self) -> Option<(i64, &'a [u8])> {
        let mut reader = Reader::new(self.error?.strip_prefix(b"l")?);
        Some((reader.integer().ok()??, reader.string().unwrap_or_default()))
    }
}

impl<'a> Body<'a> {
    #[inline]
    fn read(&mut self, reader: &mut Reader<'a>) -> Result<(), Malformed> {
        while !reader.take(b'e') {
            let key = reader.string()?;
            let field = match key {
                b"id" => &mut self.id,
                b"id2" => &mut self.long_id,
                b"target" => &mut self.target,
                b"info_hash" => &mut self.info_hash,
                b"token" => &mut self.token,
                b"nodes" => &mut self.nodes[Family::V4],
                b"nodes6" => &mut self.nodes[Family::V6],
                b"samples" => &mut self.samples,
                b"challenge" => &mut self.challenge,
                b"k" => &mut self.key,
                b"salt" => &mut self.salt,
                b"sig" => &mut self.signature,
                _ => {
                    self.read_other(key, reader)?;
                    continue;
                }
            };
            if reader.at_string() {
                *field = Some(reader.string()?);
            } else {
                reader.raw()?;
                self.mistyped = true;
            }
        }
        Ok(())
    }

    fn read_other(&mut self, key: &[u8], reader: &mut Reader<'a>) -> Result<(), Malformed> {
        let mut integer = |reader: &mut Reader<'a>| {
            reader.integer().inspect(|integer| self.mistyped |= integer.is_none())
        };
        match key {
            b"v" => self.value = Some(reader.raw()?),
            b"values" => self.peers = Some(reader.raw()?),
            b"want" => self.want = Some(reader.raw()?),
            b"port" => self.port = integer(reader)?,
            b"seq" => self.seq = integer(reader)?,
            b"cas" => self.cas = integer(reader)?,
            b"interval" => self.interval = integer(reader)?,
            b"num" => self.stored = integer(reader)?,
            b"implied_port" => self.implied_port = is_set(integer(reader)?),
            b"seed" => self.seed = is_set(reader.integer()?),
            b"noseed" => self.no_seeds = is_set(reader.integer()?),
            b"scrape" => self.scrape = is_set(reader.integer()?),
            _ => drop(reader.raw()?),
        }
        Ok(())
    }

    /// The sender's id.
    #[inline]
    pub fn id(&self) -> Option<Id> {
        Id::from_slice(self.id?)
    }

    /// The peers that a reply lists.
    pub fn peers(&self) -> impl Iterator<Item = SocketAddr> {
        strings(self.peers).filter_map(from_compact)
    }

    /// The nodes of one family that a reply lists. A ragged list counts as none.
    pub(super) fn contacts(&self, family: Family) -> impl Iterator<Item = Contact> {
        let whole = self.nodes[family].filter(|list| list.len() % family.node_len() == 0);
        whole.unwrap_or_default().chunks(family.node_len()).filter_map(|node| {
            let (id, address) = node.split_first_chunk()?;
            Some(Contact { id: Id(*id), address: from_compact(address)? })
        })
    }

    /// Which families of nodes a query that came over `transport` asks for.
    #[inline]
    pub(super) fn wanted(&self, transport: Family) -> [bool; 2] {
        let mut wanted = [b"n4", b"n6"].map(|name| strings(self.want).any(|each| each == name));
        wanted[transport] |= wanted == [false; 2];
        wanted
    }
}

fn is_set(flag: Option<i64>) -> bool {
    flag.is_some_and(|flag| flag != 0)
}

/// The strings in an encoded list.
#[inline]
fn strings(list: Option<&[u8]>) -> impl Iterator<Item = &[u8]> {
    let mut reader = Reader::new(list.and_then(|list| list.strip_prefix(b"l")).unwrap_or_default());
    std::iter::from_fn(move || {
        while !reader.is_empty() && !reader.at_string() {
            reader.raw().ok()?;
        }
        reader.string().ok()
    })
}

/// The most that [`write_end`] writes.
pub(super) const MAX_END_LEN: usize = 22 + MAX_TRANSACTION_LEN + 1;

/// Writes the keys that end every message.
#[inline(always)]
pub(super) fn write_end(writer: &mut Writer<'_>, transaction: &[u8], kind: Kind) {
    let ending = match kind {
        Kind::Query => b"1:v4:BR\x00\x011:y1:qe",
        Kind::Reply => b"1:v4:BR\x00\x011:y1:re",
        Kind::Error => b"1:v4:BR\x00\x011:y1:ee",
    };
    writer.raw(b"1:t").string(transaction).raw(ending);
}

/// Why this node refuses a query.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Refusal {
    pub code: u16,
    pub text: &'static str,
}

impl Refusal {
    pub const FULL: Self = Self { code: 202, text: "store is full" };
    pub const BAD_ARGUMENT: Self = Self { code: 203, text: "bad argument" };
    pub const BAD_TOKEN: Self = Self { code: 203, text: "bad token" };
    pub const UNKNOWN_METHOD: Self = Self { code: 204, text: "unknown method" };
    pub const VALUE_TOO_LONG: Self = Self { code: 205, text: "value too long" };
    pub const BAD_SIGNATURE: Self = Self { code: 206, text: "bad signature" };
    pub const SALT_TOO_LONG: Self = Self { code: 207, text: "salt too long" };
    pub const CAS_MISMATCH: Self = Self { code: 301, text: "cas mismatch" };
    pub const OLD_SEQ: Self = Self { code: 302, text: "sequence number is not newer" };
}

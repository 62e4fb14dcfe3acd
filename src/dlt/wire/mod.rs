//! Frames and the seventeen messages, parsed in place.
//!
//! A frame is `length u32 | type u32 | payload`. Bytes after a payload's last field are ignored.

mod block;
mod key;
mod layout;
mod reader;
mod transaction;

use std::net::{Ipv4Addr, SocketAddrV4};

pub(crate) use block::merkle_root;
pub use block::{Block, BlockId};
pub use key::PublicKey;
pub(crate) use key::is_canonical;
pub use reader::WireError;
use reader::{Field, Reader, Result, records};
pub(crate) use reader::{write_string, write_varint};
pub use transaction::{Terms, Transaction};

/// A SHA-256 hash.
pub type Digest = [u8; 32];

/// The length of a frame's header.
pub const HEADER_LEN: usize = 8;
/// The longest payload.
pub const MAX_PAYLOAD: usize = 2 << 20;
/// The length of a [`Tail`].
const TAIL_LEN: usize = 5;
/// The length of a [`Hello`] without its node id.
const SHORT_HELLO_LEN: usize = 62;

/// The `node_status` of a node that is catching up.
pub const SYNC: u8 = 0;
/// The `node_status` of a node that is up to date.
pub const FORWARD: u8 = 1;

/// The message types.
pub(crate) mod kind {
    pub const HELLO: u32 = 5100;
    pub const HELLO_REPLY: u32 = 5101;
    pub const SPAN_REQUEST: u32 = 5102;
    pub const SPAN_REPLY: u32 = 5103;
    pub const GET_RANGE: u32 = 5104;
    pub const RANGE: u32 = 5105;
    pub const GET_BLOCK: u32 = 5106;
    pub const BLOCK: u32 = 5107;
    pub const NOT_AVAILABLE: u32 = 5108;
    pub const STATUS: u32 = 5109;
    pub const PEERS_REQUEST: u32 = 5110;
    pub const PEERS: u32 = 5111;
    pub const PEERS_LIMITED: u32 = 5112;
    pub const TRANSACTION: u32 = 5113;
    pub const SOFT_BAN: u32 = 5114;
    pub const GAP_REQUEST: u32 = 5115;
    pub const GAP_REPLY: u32 = 5116;
}

fn leading<const N: usize>(bytes: &[u8]) -> [u8; N] {
    std::array::from_fn(|index| bytes[index])
}

records! {
    /// The blocks that a node can serve.
    pub struct Span {
        /// The first, or 0 if unknown.
        earliest: u32,
        /// The last.
        latest: u32,
    }

    /// Where a node stands on its chain.
    pub struct Position {
        /// Its newest block.
        head: BlockId,
        /// That block's number.
        head_number: u32,
        /// Its last irreversible block.
        lib: BlockId,
        /// That block's number.
        lib_number: u32,
        /// What it can serve.
        span: Span,
    }

    /// The first message from each end.
    pub struct Hello {
        /// Always 1; any is accepted.
        version: u16,
        /// Where the sender stands.
        position: Position,
        /// Whether the chain is in emergency mode.
        emergency_active: bool,
        /// Whether the sender can sign in that mode.
        has_emergency_key: bool,
        /// 0 normal, 1 resolving a fork, 2 on a minority fork.
        fork_status: u8,
        /// [`SYNC`] or [`FORWARD`].
        node_status: u8,
        /// Random for each run of the sender, and never proven.
        node_id: PublicKey,
    }

    /// The answer to every [`Hello`].
    pub struct HelloReply {
        /// Whether blocks and transactions should flow.
        exchange_enabled: bool,
        /// Whether the two are on one chain.
        fork_alignment: bool,
        /// The head from the hello, if the sender knows it.
        head_seen: BlockId,
        /// The last irreversible block from the hello, if the sender knows it.
        lib_seen: BlockId,
        /// What the sender can serve.
        span: Span,
        /// As in [`Hello`].
        fork_status: u8,
        /// As in [`Hello`].
        node_status: u8,
    }

    /// News of where a node stands.
    pub struct Status {
        /// As in [`Hello`].
        fork_status: u8,
        /// Its head may be older than the sender's real one.
        position: Position,
        /// As in [`Hello`].
        node_status: u8,
    }

    /// A request that concerns one block.
    pub struct BlockRequest {
        /// The block's number.
        number: u32,
        /// A block that the sender holds; nodes ignore it.
        anchor: BlockId,
    }

    /// A request for consecutive blocks.
    pub struct RangeRequest {
        /// The first number.
        start: u32,
        /// The last number.
        end: u32,
        /// A block that the sender holds; nodes ignore it.
        anchor: BlockId,
    }

    /// What follows the blocks of a reply.
    pub struct Tail {
        /// The next number that the sender has, or 0.
        next_available: u32,
        /// Whether the reply reached the sender's newest block.
        is_last: bool,
    }
}

impl Tail {
    pub(crate) fn append_to(&self, out: &mut Vec<u8>) {
        self.write(out);
    }
}

/// One entry of a peer exchange: an IPv4 endpoint and a node id.
pub type PeerRecord = [u8; 39];

/// Packs an entry of a peer exchange.
pub fn peer_record(address: SocketAddrV4, node_id: &PublicKey) -> PeerRecord {
    let (ip, port) = (address.ip().to_bits().to_le_bytes(), address.port().to_le_bytes());
    leading(&[&ip[..], &port, &node_id.0].concat())
}

/// Unpacks an entry of a peer exchange.
pub fn read_peer_record(record: &PeerRecord) -> (SocketAddrV4, PublicKey) {
    let ip = Ipv4Addr::from_bits(u32::from_le_bytes(leading(record)));
    let port = u16::from_le_bytes(leading(&record[4..]));
    (SocketAddrV4::new(ip, port), PublicKey(leading(&record[6..])))
}

/// The blocks of a reply.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Blocks<'a> {
    /// Those that could be read.
    pub list: Vec<Block<'a>>,
    /// Whether more follow, hidden behind an unknown tag.
    pub is_cut_short: bool,
}

impl<'a> Blocks<'a> {
    /// Reads a vector of blocks, after which the payload has `tail_len` more bytes.
    fn read(reader: &mut Reader<'a>, tail_len: usize) -> Result<Self> {
        let mut blocks = Self::default();
        for left in (0..reader.count()?).rev() {
            let mut rest = *reader;
            match Block::read(reader) {
                Ok(block) => blocks.list.push(block),
                Err(WireError::UnknownTag) => {
                    let bytes = rest.take(rest.0.len().saturating_sub(tail_len))?;
                    *reader = rest;
                    // Only the last block's end is given away by the end of the frame.
                    let last = Block::opaque(bytes).ok().filter(|_| left == 0);
                    blocks.is_cut_short = last.is_none();
                    blocks.list.extend(last);
                    break;
                }
                Err(error) => return Err(error),
            }
        }
        Ok(blocks)
    }

    fn write(&self, out: &mut Vec<u8>) {
        write_varint(self.list.len(), out);
        self.list.iter().for_each(|block| out.extend_from_slice(block.bytes));
    }
}

/// A frame whose payload is yet to be parsed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame<'a> {
    /// The message type.
    pub kind: u32,
    /// The bytes after the header.
    pub payload: &'a [u8],
}

impl<'a> Frame<'a> {
    /// The length, header included, of the frame that `bytes` begins with, once its header is there.
    #[inline]
    pub fn measure(bytes: &[u8]) -> Result<Option<usize>> {
        let Some(header) = bytes.first_chunk::<HEADER_LEN>() else { return Ok(None) };
        match u32::from_le_bytes(leading(header)) as usize {
            len @ ..=MAX_PAYLOAD => Ok(Some(HEADER_LEN + len)),
            _ => Err(WireError::Oversized),
        }
    }

    /// Takes the first frame off `bytes`, if all of it is there.
    #[inline]
    pub fn split_off(bytes: &mut &'a [u8]) -> Result<Option<Self>> {
        let frame = Self::measure(bytes)?.and_then(|len| bytes.split_off(..len));
        Ok(frame.map(|frame| Self {
            kind: u32::from_le_bytes(leading(&frame[4..])),
            payload: &frame[HEADER_LEN..],
        }))
    }

    /// Appends the frame to `out`.
    #[inline]
    pub fn write(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(&header(self.kind, self.payload.len()));
        out.extend_from_slice(self.payload);
    }
}

#[inline]
fn header(kind: u32, payload_len: usize) -> [u8; HEADER_LEN] {
    (u64::from(kind) << 32 | payload_len as u64).to_le_bytes()
}

/// Appends a frame whose payload `fill` writes.
pub(crate) fn write_frame<T>(
    kind: u32,
    out: &mut Vec<u8>,
    fill: impl FnOnce(&mut Vec<u8>) -> T,
) -> T {
    let start = out.len();
    out.extend_from_slice(&[0; HEADER_LEN]);
    let filled = fill(out);
    let header = header(kind, out.len() - start - HEADER_LEN);
    out[start..start + HEADER_LEN].copy_from_slice(&header);
    filled
}

/// A parsed payload.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Message<'a> {
    /// 5100.
    Hello(Hello),
    /// 5101.
    HelloReply(HelloReply),
    /// 5102: asks what the receiver can serve, if it has this block.
    SpanRequest(BlockRequest),
    /// 5103: that span, and whether there is one.
    SpanReply(Span, bool),
    /// 5104.
    GetRange(RangeRequest),
    /// 5105.
    Range(Blocks<'a>, Tail),
    /// 5106.
    GetBlock(BlockRequest),
    /// 5107: the answer to 5106, and also how new blocks are pushed.
    Block(Block<'a>, Tail),
    /// 5108: the sender lacks the block with this number.
    NotAvailable(u32),
    /// 5109.
    Status(Status),
    /// 5110.
    PeersRequest,
    /// 5111.
    Peers(&'a [PeerRecord]),
    /// 5112: ask again after so many seconds.
    PeersLimited(u32),
    /// 5113.
    Transaction(Transaction<'a>),
    /// 5114: stay away for so many seconds, and why.
    SoftBan(u32, &'a [u8]),
    /// 5115: block numbers, little-endian.
    GapRequest(&'a [[u8; 4]]),
    /// 5116.
    GapReply(Blocks<'a>),
    /// A type from a later version of the protocol.
    Unknown(Frame<'a>),
}

impl<'a> Message<'a> {
    /// Parses a frame's payload. Only a list of blocks allocates, and only for blocks that are there.
    pub fn parse(frame: Frame<'a>) -> Result<Self> {
        let reader = &mut Reader(frame.payload);
        Ok(match frame.kind {
            kind::HELLO => Self::Hello(read_hello(frame.payload)?),
            kind::HELLO_REPLY => Self::HelloReply(reader.get()?),
            kind::SPAN_REQUEST => Self::SpanRequest(reader.get()?),
            kind::SPAN_REPLY => Self::SpanReply(reader.get()?, reader.get()?),
            kind::GET_RANGE => Self::GetRange(reader.get()?),
            kind::RANGE => Self::Range(Blocks::read(reader, TAIL_LEN)?, reader.get()?),
            kind::GET_BLOCK => Self::GetBlock(reader.get()?),
            kind::BLOCK => {
                let block = match Block::read(reader) {
                    Err(WireError::UnknownTag) => {
                        *reader = Reader(frame.payload);
                        Block::opaque(reader.take(frame.payload.len() - TAIL_LEN)?)?
                    }
                    read => read?,
                };
                Self::Block(block, reader.get()?)
            }
            kind::NOT_AVAILABLE => Self::NotAvailable(reader.get()?),
            kind::STATUS => Self::Status(reader.get()?),
            kind::PEERS_REQUEST => Self::PeersRequest,
            kind::PEERS => Self::Peers(reader.arrays()?),
            kind::PEERS_LIMITED => Self::PeersLimited(reader.get()?),
            kind::TRANSACTION => Self::Transaction(Transaction::read(reader)?),
            kind::SOFT_BAN => Self::SoftBan(reader.get()?, reader.string()?),
            kind::GAP_REQUEST => Self::GapRequest(reader.arrays()?),
            kind::GAP_REPLY => Self::GapReply(Blocks::read(reader, 0)?),
            _ => Self::Unknown(frame),
        })
    }

    /// Appends the message to `out` as a frame. Blocks and transactions go as they were received.
    pub fn write(&self, out: &mut Vec<u8>) {
        fn both(kind: u32, out: &mut Vec<u8>, first: &impl Field, second: &impl Field) {
            write_frame(kind, out, |out| {
                first.write(out);
                second.write(out);
            });
        }
        fn one(kind: u32, out: &mut Vec<u8>, field: &impl Field) {
            both(kind, out, field, &[0u8; 0]);
        }
        fn list<const N: usize>(kind: u32, out: &mut Vec<u8>, items: &[[u8; N]]) {
            write_frame(kind, out, |out| {
                write_varint(items.len(), out);
                out.extend_from_slice(items.as_flattened());
            });
        }
        match self {
            Self::Hello(hello) => one(kind::HELLO, out, hello),
            Self::HelloReply(reply) => one(kind::HELLO_REPLY, out, reply),
            Self::SpanRequest(request) => one(kind::SPAN_REQUEST, out, request),
            Self::SpanReply(span, has_blocks) => both(kind::SPAN_REPLY, out, span, has_blocks),
            Self::GetRange(request) => one(kind::GET_RANGE, out, request),
            Self::Range(blocks, tail) => write_frame(kind::RANGE, out, |out| {
                blocks.write(out);
                tail.write(out);
            }),
            Self::GetBlock(request) => one(kind::GET_BLOCK, out, request),
            Self::Block(block, tail) => write_frame(kind::BLOCK, out, |out| {
                out.extend_from_slice(block.bytes);
                tail.write(out);
            }),
            Self::NotAvailable(number) => one(kind::NOT_AVAILABLE, out, number),
            Self::Status(status) => one(kind::STATUS, out, status),
            Self::PeersRequest => Frame { kind: kind::PEERS_REQUEST, payload: &[] }.write(out),
            Self::Peers(records) => list(kind::PEERS, out, records),
            Self::PeersLimited(seconds) => one(kind::PEERS_LIMITED, out, seconds),
            Self::Transaction(transaction) => {
                Frame { kind: kind::TRANSACTION, payload: transaction.bytes }.write(out);
            }
            Self::SoftBan(seconds, reason) => write_frame(kind::SOFT_BAN, out, |out| {
                seconds.write(out);
                write_string(reason, out);
            }),
            Self::GapRequest(numbers) => list(kind::GAP_REQUEST, out, numbers),
            Self::GapReply(blocks) => write_frame(kind::GAP_REPLY, out, |out| blocks.write(out)),
            Self::Unknown(frame) => frame.write(out),
        }
    }
}

/// Older nodes leave out the node id, and an empty hello stands for all defaults.
fn read_hello(payload: &[u8]) -> Result<Hello> {
    match Reader(payload).get() {
        _ if payload.is_empty() => Ok(Hello { version: 1, ..Hello::default() }),
        Err(WireError::Short) if payload.len() >= SHORT_HELLO_LEN => {
            Reader(&[&payload[..SHORT_HELLO_LEN], &PublicKey::default().0].concat()).get()
        }
        read => read,
    }
}

/// Whether a hello has the field that nodes after chain version 3.2.0 append to it.
pub(crate) fn is_later_hello(payload: &[u8]) -> bool {
    payload.len() >= SHORT_HELLO_LEN + size_of::<PublicKey>() + size_of::<u32>()
}

//! The protocol as a state machine. It has no sockets or clock, and reaches storage only through
//! its [`Chain`].
//!
//! Feed it with the `handle_*` calls. After any number of them, carry out [`Relay::poll_command`],
//! call [`Relay::poll_transmit`] for each connection that has room, publish what
//! [`Relay::poll_backbone`] yields, and sleep until [`Relay::poll_timeout`].

mod backbone;
mod blocks;
mod book;
mod connections;
mod exchange;
mod forks;
mod handshake;
mod peer;
mod report;
mod serve;
mod sync;
mod transactions;

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

pub use backbone::{BLOCK_SUBJECT, SUBJECT_PREFIX, TRANSACTION_SUBJECT};
use book::Book;
use forks::Forks;
use peer::{Peer, Phase};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use sync::Pull;

use super::counters::Totals;
use super::mempool::Mempool;
use super::wire::{self, BlockId, Frame, Message, PublicKey, WireError, kind};
use super::{Chain, Config, Mode, Origin};
use crate::dedup;
use crate::time::Tick;

const TICK: Duration = Duration::from_secs(1);
/// How often to tell peers where we stand, sweep the mempool, and retry a failed write.
const ROUND: Duration = Duration::from_secs(5);
/// The other relays of the cluster count as one peer, which is always the first.
const BACKBONE: usize = 0;

/// The time, on the monotonic clock and on the wall.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    /// For timers.
    pub tick: Tick,
    /// Unix seconds, for the expiration of transactions.
    pub unix: u32,
}

/// One connection. It never comes to mean another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PeerId(u64);

/// What the relay wants done with a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Command {
    /// Connect to a `HOST:PORT`, and answer with [`Relay::handle_connected`] or
    /// [`Relay::handle_closed`].
    Dial(PeerId, String),
    /// Write these last bytes and close. No answer is expected.
    Close(PeerId, Vec<u8>),
}

/// A ledger relay.
pub struct Relay {
    config: Config,
    chain: Box<dyn Chain>,
    now: Now,
    rng: ChaCha8Rng,
    node_id: PublicKey,
    /// What we are called on connections to upstreams. A node pushes once to each node id, and one
    /// that also dials us would pick that connection, on which it cannot be told from a stranger.
    id_for_upstreams: PublicKey,

    /// Handlers refer to peers by position, so closed ones stay until the call ends.
    peers: Vec<Peer>,
    last_peer_id: u64,
    book: Book,
    commands: VecDeque<Command>,
    /// Gossip records that are waiting to be published.
    to_backbone: Vec<u8>,
    /// The key of our latest request to the other relays.
    want: Option<[u8; 16]>,

    head: BlockId,
    head_time: u32,
    /// The highest block of our chain that a followed peer has called irreversible.
    lib: u32,
    /// The parent of our earliest block, as it was when last looked up.
    root: Option<BlockId>,
    /// The first block added since peers were last told.
    unpushed: Option<u32>,
    /// Whether the other relays may lack those blocks.
    has_news_for_backbone: bool,
    forks: Forks,
    mode: Mode,
    pull: Pull,
    is_paused: bool,
    storage_error: Option<(String, Tick)>,

    mempool: Mempool,
    seen: dedup::Table,
    /// Whether the network has shown that it is past chain version 3.2.0.
    knows_later_tags: bool,

    next_tick: Tick,
    next_round: Tick,
    logged_at: Tick,
    totals: Totals,
}

impl Relay {
    /// A relay that goes on from where `chain` stands.
    pub fn new(config: &Config, chain: Box<dyn Chain>, now: Now, seed: u64) -> io::Result<Self> {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let mut random_id = || {
            let secret = secp256k1::SecretKey::from_secret_bytes(rng.random());
            let public = secp256k1::PublicKey::from_secret_key(&secret.map_err(io::Error::other)?);
            io::Result::Ok(PublicKey(public.serialize()))
        };
        let (node_id, id_for_upstreams) = (random_id()?, random_id()?);
        let mut relay = Self {
            config: config.clone(),
            chain,
            now,
            rng,
            node_id,
            id_for_upstreams,
            peers: vec![Peer::new(PeerId(0), Origin::Backbone, now.tick)],
            last_peer_id: 0,
            book: Book::new(config, now.tick),
            commands: VecDeque::new(),
            to_backbone: Vec::new(),
            want: None,
            head: BlockId::default(),
            head_time: 0,
            lib: 0,
            root: None,
            unpushed: None,
            has_news_for_backbone: false,
            forks: Forks::default(),
            mode: if config.dlt_seed.is_empty() { Mode::Forward } else { Mode::Sync },
            pull: Pull::new(now.tick),
            is_paused: false,
            storage_error: None,
            mempool: Mempool::new(config.dlt_mempool_max_tx, config.dlt_mempool_max_bytes.0),
            seen: transactions::duplicate_table(config)?,
            knows_later_tags: false,
            next_tick: now.tick,
            next_round: now.tick + ROUND,
            logged_at: now.tick,
            totals: Totals::default(),
        };
        relay.reload_head();
        Ok(relay)
    }

    /// Takes the next bytes of a connection.
    pub fn handle_bytes(&mut self, now: Now, peer: PeerId, bytes: &[u8]) {
        self.now = now;
        let Some(at) = self.find(peer) else { return };
        let mut partial = std::mem::take(&mut self.peers[at].partial);
        match self.read_frames(at, &mut partial, bytes) {
            Ok(()) => self.peers[at].partial = partial,
            Err(_) => self.refuse_oversized(at),
        }
        self.settle();
    }

    /// Does what is due.
    pub fn handle_timeout(&mut self, now: Now) {
        self.now = now;
        if now.tick < self.next_tick {
            return;
        }
        self.next_tick = now.tick + TICK;
        self.tend_connections();
        self.check_progress();
        if now.tick >= self.next_round {
            self.next_round = now.tick + ROUND;
            self.peers.iter_mut().for_each(Peer::begin_round);
            self.sweep_mempool();
            self.ask_for_peers();
        }
        self.log_statistics();
        self.settle();
    }

    /// When to call [`Relay::handle_timeout`].
    pub fn poll_timeout(&self) -> Tick {
        self.next_tick
    }

    /// The next connection to make or end.
    pub fn poll_command(&mut self) -> Option<Command> {
        self.commands.pop_front()
    }

    /// While paused, the relay writes nothing to the chain and serves no blocks, but keeps its
    /// peers. On resuming it fills the gap.
    pub fn set_paused(&mut self, now: Now, is_paused: bool) {
        self.now = now;
        if std::mem::replace(&mut self.is_paused, is_paused) != is_paused {
            self.pull = Pull::new(now.tick);
            self.resolve_forks();
            self.settle();
        }
    }

    /// Whole frames are handled where they lie; only one that straddles reads is copied.
    fn read_frames(
        &mut self,
        at: usize,
        partial: &mut Vec<u8>,
        mut bytes: &[u8],
    ) -> Result<(), WireError> {
        while !partial.is_empty() && !bytes.is_empty() {
            let missing = Frame::measure(partial)?.unwrap_or(wire::HEADER_LEN) - partial.len();
            partial
                .extend_from_slice(bytes.split_off(..missing.min(bytes.len())).unwrap_or_default());
            if let Some(frame) = Frame::split_off(&mut partial.as_slice())? {
                self.handle_frame(at, frame);
                partial.clear();
            }
        }
        while self.peers[at].phase != Phase::Closed {
            let Some(frame) = Frame::split_off(&mut bytes)? else {
                partial.extend_from_slice(bytes);
                break;
            };
            self.handle_frame(at, frame);
        }
        Ok(())
    }

    #[inline]
    fn handle_frame(&mut self, at: usize, frame: Frame<'_>) {
        let handled = match frame.kind {
            kind::TRANSACTION => self.on_transaction(at, frame.payload),
            _ => Message::parse(frame).map(|message| self.on_message(at, frame, message)),
        };
        let Err(error) = handled else { return };
        if error == WireError::UnknownTag {
            self.totals.drops.unknown_tag += 1;
            return;
        }
        self.totals.drops.malformed += 1;
        if frame.kind == kind::RANGE {
            return self.on_unreadable_range(at);
        }
        self.close(at, &format!("message {} is malformed: {error}", frame.kind));
    }

    fn on_message(&mut self, at: usize, frame: Frame<'_>, message: Message<'_>) {
        let strikes = self.peers[at].strikes;
        match message {
            Message::Hello(hello) => self.on_hello(at, &hello, wire::is_later_hello(frame.payload)),
            Message::HelloReply(reply) => self.on_hello_reply(at, &reply),
            Message::Status(status) => self.on_status(at, &status),
            Message::SpanRequest(request) => self.on_span_request(at, request.number),
            Message::SpanReply(span, true) => self.peers[at].view.widen(span),
            Message::GetRange(request) => self.queue_request(at, peer::Request::Range(request)),
            Message::GetBlock(request) => {
                self.queue_request(at, peer::Request::Block(request.number))
            }
            Message::GapRequest(numbers) => self.on_gap_request(at, numbers),
            Message::Range(blocks, tail) => self.on_blocks(at, &blocks, Some(tail)),
            Message::GapReply(blocks) => self.on_blocks(at, &blocks, None),
            Message::Block(block, _) => self.on_push(at, &block),
            Message::PeersRequest => self.on_peers_request(at),
            Message::Peers(records) => self.on_peers(at, records),
            Message::PeersLimited(seconds) => self.on_peers_limited(at, seconds),
            Message::SoftBan(seconds, reason) => self.on_soft_ban(at, seconds, reason),
            // We never ask for a span or a single block, and transactions take a shorter way.
            Message::SpanReply(_, false) | Message::NotAvailable(_) | Message::Transaction(_) => {}
            Message::Unknown(_) => {
                self.totals.drops.unknown_type += 1;
                return;
            }
        }
        if self.peers[at].strikes == strikes {
            self.peers[at].strikes = 0;
        }
    }

    /// Acts on whatever a call has changed.
    fn settle(&mut self) {
        if self.mempool.has_included() {
            self.sweep_mempool();
        }
        self.pull_blocks();
        self.announce_blocks();
        self.peers.retain(|peer| peer.phase != Phase::Closed);
    }

    fn find(&self, peer: PeerId) -> Option<usize> {
        self.peers.binary_search_by_key(&peer, |peer| peer.id).ok()
    }

    /// The positions of the peers that are on TCP connections.
    fn connections(&self) -> std::ops::Range<usize> {
        BACKBONE + 1..self.peers.len()
    }

    fn is_followed(&self, at: usize) -> bool {
        self.chain.follows(self.peers[at].origin)
    }

    /// The peers that we take the chain from.
    fn sources(&self) -> impl Iterator<Item = (usize, &Peer)> {
        let peers = self.peers.iter().enumerate();
        peers.filter(|(at, peer)| peer.phase == Phase::Active && self.is_followed(*at))
    }
}

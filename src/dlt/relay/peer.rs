//! All that is known of one connection. None of it outlives the connection.

use std::collections::VecDeque;
use std::net::SocketAddr;

use super::PeerId;
use crate::dlt::Origin;
use crate::dlt::wire::{BlockId, PublicKey, RangeRequest, Span};
use crate::time::Tick;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Connecting,
    Handshaking,
    Active,
    Closed,
}

/// A request for blocks. They are read only when the connection can take them.
pub(super) enum Request {
    Range(RangeRequest),
    Block(u32),
    Gap(Vec<u32>),
}

/// Where a peer stands, as far as we can tell.
#[derive(Default)]
pub(super) struct View {
    /// The latest block that it has named or sent as its own.
    pub tip: BlockId,
    /// Its last irreversible block.
    pub lib: BlockId,
    /// The highest number that it says it has.
    pub claim: u32,
    /// The lowest number that it says it has, or 0.
    pub earliest: u32,
    /// The lowest number that its answers have shown it may have.
    pub reach: u32,
    /// The highest block of our chain that it has, or 0.
    pub shared: u32,
    /// How far it has gone on a branch that is not ours, or 0.
    pub astray: u32,
}

impl View {
    pub fn widen(&mut self, span: Span) {
        self.earliest = span.earliest;
        self.claim = self.claim.max(span.latest);
    }

    /// The first block that it is worth asking for.
    pub fn first_on_offer(&self) -> u32 {
        self.earliest.max(self.reach).max(1)
    }

    /// Whether a block could make it ban us for a dead fork: the block is no higher than its own
    /// head, and it may not know the parent.
    pub fn cannot_link(&self, number: u32) -> bool {
        number <= self.astray && (self.shared == 0 || number > self.shared + 1)
    }
}

/// What is waiting to be written. Only transactions take more memory the longer a peer stalls.
#[derive(Default)]
pub(super) struct Backlog {
    /// Small frames.
    pub control: Vec<u8>,
    /// The next block to push, and those after it.
    pub push_from: Option<u32>,
    pub requests: VecDeque<Request>,
    pub needs_status: bool,
    /// Whole frames.
    pub transactions: Vec<u8>,
    pub transaction_count: u64,
    /// The earliest expiration among them.
    pub soonest: u32,
}

pub(super) struct Peer {
    pub id: PeerId,
    pub origin: Origin,
    /// What we dialled, unless it dialled us.
    pub target: Option<String>,
    pub address: Option<SocketAddr>,
    pub node_id: PublicKey,
    pub phase: Phase,
    /// When the phase began.
    pub since: Tick,
    pub exchange: bool,
    pub is_forward: bool,
    pub strikes: u32,
    pub view: View,
    /// The start of a frame.
    pub partial: Vec<u8>,
    pub backlog: Backlog,
    /// When the connection last had room.
    pub written_at: Tick,

    /// It is fetching ranges from us, so pushes would only get in the way.
    pub pulling_until: Tick,
    pub last_range: Option<(RangeRequest, Tick)>,
    pub pushed_at: Option<Tick>,
    /// Signatures that were recovered for it in this round, if it is not followed.
    pub checks: u32,
    /// Our requests in a row that brought nothing.
    pub failures: u32,
    pub shunned_until: Tick,

    /// When it last asked for addresses, oldest first.
    pub asked_us: VecDeque<Tick>,
    pub next_peers_request: Tick,
    pub owes_peers: bool,
}

impl Peer {
    pub fn new(id: PeerId, origin: Origin, now: Tick) -> Self {
        Self {
            id,
            origin,
            target: None,
            address: None,
            node_id: PublicKey::default(),
            phase: Phase::Connecting,
            since: now,
            exchange: false,
            is_forward: false,
            strikes: 0,
            view: View::default(),
            partial: Vec::new(),
            backlog: Backlog::default(),
            written_at: now,
            pulling_until: now,
            last_range: None,
            pushed_at: None,
            checks: 0,
            failures: 0,
            shunned_until: now,
            asked_us: VecDeque::new(),
            next_peers_request: now,
            owes_peers: false,
        }
    }

    /// What to call it in logs and status.
    pub fn name(&self) -> String {
        let address = || self.address.map(|address| address.to_string());
        self.target.clone().or_else(address).unwrap_or_else(|| "the cluster".to_owned())
    }

    pub fn takes_pushes(&self) -> bool {
        self.phase == Phase::Active && self.exchange
    }

    /// A status resets the strikes that a node holds against us, and shows up a dead connection.
    pub fn begin_round(&mut self) {
        self.backlog.needs_status |= self.phase == Phase::Active;
        self.checks = 0;
        self.partial.shrink_to(2 * self.partial.len());
        self.backlog.transactions.shrink_to(2 * self.backlog.transactions.len());
    }
}

//! All that is known of one connection. None of it outlives the connection.

use std::net::SocketAddr;

use super::exchange::PeerExchange;
use super::framing::FrameReader;
use super::polling::Polls;
use super::serve::Backlog;
use super::tree::BlockTree;
use super::view::View;
use super::{Context, PeerId};
use crate::dlt::Origin;
use crate::dlt::wire::{BlockId, Message, PublicKey};
use crate::time::Tick;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Connecting,
    Handshaking,
    Active,
    Closed,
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
    pub is_forward: bool,
    pub strikes: u32,
    /// Its blocks that were checked in this round, if it is not followed.
    pub checks: u32,
    pub view: View,
    pub reader: FrameReader,
    pub backlog: Backlog,
    pub polls: Polls,
    pub peer_exchange: PeerExchange,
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
            is_forward: false,
            strikes: 0,
            checks: 0,
            view: View::default(),
            reader: FrameReader::default(),
            backlog: Backlog::new(now),
            polls: Polls::default(),
            peer_exchange: PeerExchange::default(),
        }
    }

    /// What to call it in logs and status.
    pub fn name(&self) -> String {
        let address = || self.address.map(|address| address.to_string());
        self.target.clone().or_else(address).unwrap_or_else(|| "the cluster".to_owned())
    }

    #[inline]
    pub fn is_active(&self) -> bool {
        self.phase == Phase::Active
    }

    #[inline]
    pub fn takes_pushes(&self) -> bool {
        self.is_active() && self.view.exchange
    }

    pub fn send(&mut self, cx: &mut Context, message: &Message<'_>) {
        self.backlog.send(cx, message);
    }

    /// Notes that it has a block.
    pub fn note_block(&mut self, tree: &mut BlockTree, id: BlockId) {
        self.view.note_block(tree, id);
        self.compare(tree);
    }

    /// Brings our view of it up to date, and takes its word on what is irreversible if we may.
    pub fn compare(&mut self, tree: &mut BlockTree) {
        self.view.compare(tree);
        if self.origin != Origin::Stranger {
            tree.store.finalize(self.view.lib);
        }
    }

    /// A status resets the strikes that a node holds against us, and shows up a dead connection.
    pub fn begin_round(&mut self) {
        self.backlog.needs_status |= self.is_active();
        self.checks = 0;
        self.reader.shrink();
        self.backlog.transactions.shrink();
    }
}

//! Hellos and status messages: where each end stands, and whether they are on one chain.

use super::Relay;
use super::peer::Phase;
use crate::dlt::wire::{self, BlockId, Hello, HelloReply, Message, Position, Span, Status};
use crate::dlt::{Mode, Origin};

const PROTOCOL_VERSION: u16 = 1;

impl Relay {
    pub(super) fn send_hello(&mut self, at: usize) {
        let Status { fork_status, position, node_status } = self.own_status();
        let is_upstream = self.peers[at].origin == Origin::Upstream;
        let node_id = if is_upstream { self.id_for_upstreams } else { self.node_id };
        let version = PROTOCOL_VERSION;
        let hello =
            Hello { version, position, fork_status, node_status, node_id, ..Hello::default() };
        self.send(at, &Message::Hello(hello));
    }

    pub(super) fn own_status(&self) -> Status {
        let (head, lib) = (self.head, self.chain.id(self.floor()).unwrap_or_default());
        let span = Span { earliest: self.earliest(), latest: head.number() };
        let position =
            Position { head, head_number: head.number(), lib, lib_number: lib.number(), span };
        Status { fork_status: self.forks.state as u8, position, node_status: self.mode as u8 }
    }

    pub(super) fn on_hello(&mut self, at: usize, hello: &Hello, is_later: bool) {
        self.peers[at].node_id = hello.node_id;
        if !self.keep_one_connection(at) {
            return;
        }
        let theirs = &hello.position;
        let is_aligned = self.is_aligned(theirs);
        let is_followed = self.is_followed(at);
        self.knows_later_tags |= is_later && self.peers[at].origin == Origin::Upstream;

        // A node that says hello again may have started afresh.
        let peer = &mut self.peers[at];
        (peer.view.tip, peer.view.shared, peer.backlog.push_from) = Default::default();
        peer.exchange = is_aligned;
        self.note_position(at, theirs, hello.node_status);

        let Status { fork_status, position, node_status } = self.own_status();
        let if_known = |id| if self.knows(id) { id } else { BlockId::default() };
        let reply = HelloReply {
            // We want the pushes of those we follow even before we can tell that they link.
            exchange_enabled: is_aligned || is_followed,
            fork_alignment: is_aligned,
            head_seen: if_known(theirs.head),
            lib_seen: if_known(theirs.lib),
            span: position.span,
            fork_status,
            node_status,
        };
        self.send(at, &Message::HelloReply(reply));
        if is_aligned || self.mode == Mode::Sync || hello.node_status == wire::SYNC {
            self.activate(at);
        }
    }

    pub(super) fn on_hello_reply(&mut self, at: usize, reply: &HelloReply) {
        let peer = &mut self.peers[at];
        // A peer that is behind cannot know our head, so its "no" does not overrule our "yes".
        peer.exchange |= reply.exchange_enabled || reply.fork_alignment;
        peer.view.widen(reply.span);
        self.activate(at);
    }

    pub(super) fn on_status(&mut self, at: usize, status: &Status) {
        self.note_position(at, &status.position, status.node_status);
    }

    /// Rolling logs forget old blocks, so comparing heads is not enough.
    fn is_aligned(&mut self, theirs: &Position) -> bool {
        theirs.head_number == 0
            || self.knows(theirs.head)
            || self.is_root(theirs.head)
            || self.knows(theirs.lib)
    }

    fn note_position(&mut self, at: usize, theirs: &Position, node_status: u8) {
        let peer = &mut self.peers[at];
        peer.is_forward = node_status == wire::FORWARD;
        if peer.is_forward {
            peer.pulling_until = self.now.tick;
        }
        (peer.view.lib, peer.view.earliest) = (theirs.lib, theirs.span.earliest);
        peer.view.claim = theirs.head_number.max(theirs.span.latest);
        self.note_block(at, theirs.head);
        self.resolve_forks();
    }

    fn activate(&mut self, at: usize) {
        let peer = &mut self.peers[at];
        if peer.phase == Phase::Handshaking {
            (peer.phase, peer.since) = (Phase::Active, self.now.tick);
            self.totals.work.handshakes += 1;
            if peer.origin == Origin::Upstream {
                tracing::info!(
                    peer = peer.name(),
                    head = peer.view.claim,
                    "ledger upstream connected"
                );
            }
        }
    }

    /// Closes the connection if it leads back to us or to a node that we already have.
    fn keep_one_connection(&mut self, at: usize) -> bool {
        // Anyone can name any node id, so an inbound connection never displaces an upstream. Nor
        // does it give way to one, or two relays that seed each other would cut both.
        let is_pair = |first: usize, second: usize| {
            self.peers[first].origin == Origin::Upstream && self.peers[second].target.is_none()
        };
        let loser = match self.twin_of(at) {
            _ if [self.node_id, self.id_for_upstreams].contains(&self.peers[at].node_id) => at,
            Some(twin) if is_pair(at, twin) || is_pair(twin, at) => return true,
            Some(twin)
                if self.peers[at].origin == Origin::Upstream
                    && self.peers[twin].origin == Origin::Stranger =>
            {
                twin
            }
            Some(_) => at,
            None => return true,
        };
        self.totals.drops.duplicate_node += 1;
        self.close(loser, "we are already connected to that node");
        loser != at
    }
}

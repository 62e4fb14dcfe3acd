//! Hellos and status messages: where each end stands, and whether they are on one chain.

use super::Context;
use super::peer::{Peer, Phase};
use super::peers::Peers;
use super::tree::BlockTree;
use crate::dlt::wire::{self, BlockId, Hello, HelloReply, Message, Position, PublicKey, Status};
use crate::dlt::{Mode, Origin};

const PROTOCOL_VERSION: u16 = 1;

pub(super) fn hello(own: Status, node_id: PublicKey) -> Message<'static> {
    let (Status { fork_status, position, node_status }, version) = (own, PROTOCOL_VERSION);
    Message::Hello(Hello {
        version,
        position,
        fork_status,
        node_status,
        node_id,
        ..Hello::default()
    })
}

pub(super) fn on_hello(
    cx: &mut Context,
    tree: &mut BlockTree,
    peers: &mut Peers,
    at: usize,
    mode: Mode,
    hello: &Hello,
) {
    peers[at].node_id = hello.node_id;
    if !peers.keep_one_connection(cx, at) {
        return;
    }
    let theirs = &hello.position;
    let (is_aligned, is_followed) = (is_aligned(tree, theirs), peers.is_followed(at));

    // A node that says hello again may have started afresh.
    let peer = &mut peers[at];
    (peer.view.tip, peer.view.shared, peer.view.exchange) = (BlockId::default(), 0, is_aligned);
    peer.backlog.cancel_pushes();
    on_position(cx, tree, peers, at, theirs, hello.node_status);

    let Status { fork_status, position, node_status } = tree.status(mode);
    let if_known = |id| if tree.knows(id) { id } else { BlockId::default() };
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
    peers[at].send(cx, &Message::HelloReply(reply));
    if is_aligned || mode == Mode::Sync || hello.node_status == wire::SYNC {
        activate(cx, &mut peers[at]);
    }
}

pub(super) fn on_hello_reply(cx: &mut Context, peer: &mut Peer, reply: &HelloReply) {
    // A peer that is behind cannot know our head, so its "no" does not overrule our "yes".
    peer.view.exchange |= reply.exchange_enabled || reply.fork_alignment;
    peer.view.note_span(reply.span);
    activate(cx, peer);
}

/// Takes what a hello and a status have in common.
pub(super) fn on_position(
    cx: &mut Context,
    tree: &mut BlockTree,
    peers: &mut Peers,
    at: usize,
    theirs: &Position,
    node_status: u8,
) {
    let peer = &mut peers[at];
    peer.is_forward = node_status == wire::FORWARD;
    if peer.is_forward {
        peer.backlog.resume_pushes(cx.now.tick);
    }
    peer.polls.note_lib(cx.now.tick);
    peer.view.note_position(tree, theirs);
    peer.compare(tree);
    peers.choose_fork(cx, tree);
}

/// Rolling logs forget old blocks, so comparing heads is not enough.
fn is_aligned(tree: &mut BlockTree, theirs: &Position) -> bool {
    theirs.head_number == 0
        || tree.knows(theirs.head)
        || tree.knows(theirs.lib)
        || tree.store.root() == Some(theirs.head)
}

fn activate(cx: &mut Context, peer: &mut Peer) {
    if peer.phase == Phase::Handshaking {
        (peer.phase, peer.since) = (Phase::Active, cx.now.tick);
        cx.totals.work.handshakes += 1;
        if peer.origin == Origin::Upstream {
            tracing::info!(peer = peer.name(), head = peer.view.claim, "ledger upstream connected");
        }
    }
}

//! What the relay tells its operator.

use std::time::Duration;

use super::Context;
use super::book::Contact;
use super::fetch::Fetcher;
use super::peer::{Peer, Phase};
use super::peers::Peers;
use super::tree::BlockTree;
use crate::dlt::wire::BlockId;
use crate::dlt::{Origin, PeerState, PeerStatus, Status};
use crate::time::Tick;

/// Anyone can claim a higher head, so a stranger's word takes longer to count.
const STALL_ON_HEARSAY: Duration = Duration::from_secs(30);

/// Notices a head that stands still when it should not.
#[derive(Default)]
pub(super) struct StallDetector {
    /// The head, and since when it has stood although there was reason to move.
    stood: Option<(BlockId, Tick)>,
    is_stalled: bool,
}

impl StallDetector {
    pub fn handle_tick(&mut self, cx: &Context, tree: &BlockTree, peers: &Peers) {
        let (now, head) = (cx.now.tick, tree.store.head());
        let is_cut_off = !cx.config.dlt_seed.is_empty() && !peers.has_connected_source();
        let is_behind = peers.sources().any(|(_, peer)| peer.view.claim > head.number());
        let patience = match highest_claim(peers) > head.number() {
            _ if is_behind || is_cut_off => Some(Status::STALL_AFTER),
            is_said_to_be_behind => is_said_to_be_behind.then_some(STALL_ON_HEARSAY),
        };
        let since = self.stood.filter(|(stood, _)| *stood == head).map_or(now, |(_, since)| since);
        self.stood = patience.map(|_| (head, since));
        let is_stalled = patience.is_some_and(|patience| now - since >= patience);
        match (std::mem::replace(&mut self.is_stalled, is_stalled), is_stalled) {
            (false, true) => tracing::warn!(
                head = head.number(),
                peers_have = highest_claim(peers),
                has_upstream = peers.has_connected_source(),
                "the ledger relay has stalled"
            ),
            (true, false) => {
                tracing::info!(head = head.number(), "the ledger relay is no longer stalled")
            }
            _ => {}
        }
    }

    pub fn is_stalled(&self, head: BlockId) -> bool {
        self.is_stalled && self.stood.is_some_and(|(stood, _)| stood == head)
    }
}

/// The highest block that any peer says it has.
fn highest_claim(peers: &Peers) -> u32 {
    let active = peers.connections().iter().filter(|peer| peer.is_active());
    active
        .chain(peers.sources().map(|(_, peer)| peer))
        .map(|peer| peer.view.claim)
        .max()
        .unwrap_or(0)
}

/// How many blocks the furthest source is ahead.
pub(super) fn blocks_behind(peers: &Peers, height: u32) -> u32 {
    peers.sources().map(|(_, peer)| peer.view.claim.saturating_sub(height)).max().unwrap_or(0)
}

/// The connections, and the seeds and banned peers that have none.
pub(super) fn peer_statuses(now: Tick, peers: &Peers, fetcher: &Fetcher) -> Vec<PeerStatus> {
    let connected = peers.connections().iter().map(|peer| of_peer(peer, fetcher));
    let waiting = peers.book.contacts.iter().filter_map(|(target, it)| of_contact(now, target, it));
    connected.chain(waiting).collect()
}

fn of_peer(peer: &Peer, fetcher: &Fetcher) -> PeerStatus {
    let state = match peer.phase {
        Phase::Connecting => PeerState::Connecting,
        Phase::Handshaking => PeerState::Handshaking,
        Phase::Active if fetcher.is_fetching_from(peer.id) => PeerState::Syncing,
        Phase::Active => PeerState::Active,
        Phase::Closed => PeerState::Disconnected,
    };
    PeerStatus {
        address: peer.name(),
        origin: peer.origin,
        state,
        head: peer.view.claim.max(peer.view.shared),
        earliest: peer.view.earliest,
        exchange: peer.view.exchange,
        strikes: peer.strikes,
        retry_in: None,
    }
}

fn of_contact(now: Tick, target: &str, contact: &Contact) -> Option<PeerStatus> {
    let is_banned = contact.ban_end() > now;
    (!contact.is_in_use && (contact.is_seed || is_banned)).then(|| PeerStatus {
        address: target.to_owned(),
        origin: if contact.is_seed { Origin::Upstream } else { Origin::Stranger },
        state: if is_banned { PeerState::Banned } else { PeerState::Disconnected },
        head: 0,
        earliest: 0,
        exchange: false,
        strikes: 0,
        retry_in: Some((contact.next_dial() - now).as_secs()),
    })
}

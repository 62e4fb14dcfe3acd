//! What the relay tells its operator.

use std::time::Duration;

use super::Relay;
use super::book::Contact;
use super::peer::{Peer, Phase};
use crate::counters::{Count, Counters};
use crate::dlt::{Config, Origin, PeerState, PeerStatus, Status};

impl Relay {
    /// Where the relay and its peers stand.
    pub fn status(&self) -> Status {
        let connected = self.connections().map(|at| self.peer_status(&self.peers[at]));
        let waiting =
            self.book.contacts.iter().filter_map(|(target, it)| self.contact_status(target, it));
        Status {
            mode: self.mode,
            paused: self.is_paused,
            fork: self.forks.state,
            head: self.head.number(),
            head_id: self.head.to_string(),
            head_time: self.head_time,
            lib: self.floor(),
            earliest: self.earliest(),
            mempool_transactions: self.mempool.len(),
            mempool_bytes: self.mempool.bytes(),
            storage_error: self.storage_error.as_ref().map(|(error, _)| error.clone()),
            peers: connected.chain(waiting).collect(),
        }
    }

    /// Changes how often the statistics are logged, to no less than 30 s.
    pub fn set_stats_interval(&mut self, interval: Duration) {
        self.config.dlt_stats_interval = interval.max(Config::MIN_STATS_INTERVAL);
    }

    pub(super) fn log_statistics(&mut self) {
        if self.is_paused || self.now.tick - self.logged_at < self.config.dlt_stats_interval {
            return;
        }
        self.logged_at = self.now.tick;
        let status = self.status();
        tracing::info!("ledger {status}");
        status.peers.iter().for_each(|peer| tracing::info!("ledger {peer}"));
    }

    fn peer_status(&self, peer: &Peer) -> PeerStatus {
        let state = match peer.phase {
            Phase::Connecting => PeerState::Connecting,
            Phase::Handshaking => PeerState::Handshaking,
            Phase::Active if self.pull.is_fetching_from(peer.id) => PeerState::Syncing,
            Phase::Active => PeerState::Active,
            Phase::Closed => PeerState::Disconnected,
        };
        PeerStatus {
            address: peer.name(),
            origin: peer.origin,
            state,
            head: peer.view.claim.max(peer.view.shared),
            earliest: peer.view.earliest,
            exchange: peer.exchange,
            strikes: peer.strikes,
            retry_in: None,
        }
    }

    fn contact_status(&self, target: &str, contact: &Contact) -> Option<PeerStatus> {
        let is_banned = contact.ban_end() > self.now.tick;
        (!contact.is_in_use && (contact.is_seed || is_banned)).then(|| PeerStatus {
            address: target.to_owned(),
            origin: if contact.is_seed { Origin::Upstream } else { Origin::Stranger },
            state: if is_banned { PeerState::Banned } else { PeerState::Disconnected },
            head: 0,
            earliest: 0,
            exchange: false,
            strikes: 0,
            retry_in: Some((contact.next_dial() - self.now.tick).as_secs()),
        })
    }
}

impl Counters for Relay {
    fn read_into(&self, counts: &mut Vec<Count>) {
        self.totals.read_into(counts);
    }
}

//! Which of this host's addresses each recent peer wrote to.
//!
//! A socket bound to every address must answer from the one that was called. The kernel would pick
//! by route, and the peer, or a firewall on the way, would take the answer for a stranger's.

use std::net::{IpAddr, SocketAddr};

use ahash::RandomState;
use hashbrown::HashMap;

/// A peer is remembered until at least this many others have been heard since. It is far more
/// than a shard has links, or than it takes requests in one turn.
const PEERS: usize = 1792;

type Generation = HashMap<SocketAddr, IpAddr, RandomState>;

#[derive(Debug)]
pub(super) struct Sources {
    newer: Generation,
    older: Generation,
}

impl Sources {
    pub fn new() -> Self {
        let generation = || Generation::with_capacity_and_hasher(PEERS, RandomState::new());
        Self { newer: generation(), older: generation() }
    }

    #[inline]
    pub fn remember(&mut self, peer: SocketAddr, local: IpAddr) {
        if self.newer.len() == PEERS {
            std::mem::swap(&mut self.newer, &mut self.older);
            self.newer.clear();
        }
        self.newer.insert(peer, local);
    }

    #[inline]
    pub fn get(&self, peer: SocketAddr) -> Option<IpAddr> {
        self.newer.get(&peer).or_else(|| self.older.get(&peer)).copied()
    }

    pub fn forget(&mut self, peer: SocketAddr) {
        self.newer.remove(&peer);
        self.older.remove(&peer);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn recent_peers_are_kept_and_old_ones_make_room() {
        let peer = |port: usize| SocketAddr::from(([10, 0, 0, 2], port as u16));
        let local = IpAddr::from([10, 0, 0, 1]);
        let mut sources = Sources::new();
        for port in 0..5 * PEERS {
            sources.remember(peer(port), local);
            assert_eq!(sources.get(peer(port.saturating_sub(PEERS))), Some(local));
        }
        assert_eq!(sources.get(peer(0)), None);
    }
}

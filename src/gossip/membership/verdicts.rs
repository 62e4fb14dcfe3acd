//! The leaves and relays that a node's first lane has given up. The other lanes watch those too
//! rarely to notice before retention runs out, so they follow it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::gossip::NodeId;
use crate::gossip::state::lock;
use crate::time::Tick;

/// Long enough for a lane whose shard is held up.
const MEMORY: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug)]
struct Verdict {
    given: Tick,
    /// A lane that has heard the peer since then knows better.
    silent_since: Tick,
}

#[derive(Debug, Default)]
struct Board {
    failed: BTreeMap<NodeId, Verdict>,
    version: u64,
}

/// Clones share the verdicts, and each reads them at its own pace.
#[derive(Clone, Debug, Default)]
pub(crate) struct Verdicts {
    board: Arc<Mutex<Board>>,
    seen: u64,
}

impl Verdicts {
    pub fn give(&self, now: Tick, peer: NodeId, last_heard: Tick) {
        let mut board = lock(&self.board);
        board.failed.retain(|_, verdict| now - verdict.given < MEMORY);
        // The peer ran on for a moment after its last packet on this lane.
        let silent_since = last_heard + (now - last_heard) / 2;
        board.failed.insert(peer, Verdict { given: now, silent_since });
        board.version += 1;
    }

    /// Those of `links` that a new verdict bears on. Each comes with its peer, and when that was heard.
    pub fn follow<L>(&mut self, links: impl Iterator<Item = (L, NodeId, Tick)>) -> Vec<L> {
        let board = lock(&self.board);
        if std::mem::replace(&mut self.seen, board.version) == board.version {
            return Vec::new();
        }
        let has_failed =
            |peer, heard| board.failed.get(&peer).is_some_and(|it| heard < it.silent_since);
        links.filter_map(|(link, peer, heard)| has_failed(peer, heard).then_some(link)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_verdict_ends_only_the_links_on_which_its_peer_is_silent_too() {
        let at = |seconds| Tick::ZERO + Duration::from_secs(seconds);
        let (failed, other) = (NodeId([1; 16]), NodeId([2; 16]));
        let links =
            [("silent", failed, at(11)), ("heard", failed, at(13)), ("other", other, at(5))];
        let first = Verdicts::default();
        let lanes = [first.clone(), first.clone()];
        first.give(at(14), failed, at(10));
        for mut lane in lanes {
            assert_eq!(lane.follow(links.into_iter()), ["silent"]);
        }
    }
}

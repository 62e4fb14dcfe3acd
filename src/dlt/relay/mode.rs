//! When the relay is in SYNC, and when in FORWARD. Blocks are fetched in both; the mode decides
//! what peers are told, and whether blocks and transactions are passed on.

use std::time::Duration;

use super::Context;
use super::fetch::Fetcher;
use super::peers::{BACKBONE, Peers};
use super::serve::MAX_RANGE;
use super::tree::BlockTree;
use crate::dlt::Mode;
use crate::time::Tick;

/// How long the head may stand still while a source is ahead.
const STAGNATION: Duration = Duration::from_secs(30);
/// How long SYNC may go without a block.
const GIVE_UP: Duration = Duration::from_secs(120);
/// A relay may be this many blocks behind and still count as up to date...
const TOLERATED_LAG: u32 = 2;
/// ...or further behind, for this long.
const GRACE: Duration = Duration::from_secs(15);

pub(super) struct ModeMachine {
    mode: Mode,
    /// When the mode began, or the wait for a block began afresh.
    since: Tick,
    behind_since: Option<Tick>,
    /// When SYNC was last left without having caught up.
    gave_up_at: Option<Tick>,
}

impl ModeMachine {
    pub fn new(cx: &Context) -> Self {
        let mode = if cx.config.dlt_seed.is_empty() { Mode::Forward } else { Mode::Sync };
        Self { mode, since: cx.now.tick, behind_since: None, gave_up_at: None }
    }

    #[inline]
    pub fn get(&self) -> Mode {
        self.mode
    }

    /// Starts every wait again, since the time in which we could not write counts against nobody.
    pub fn restart_clocks(&mut self, now: Tick) {
        (self.since, self.behind_since) = (now, None);
    }

    /// Returns whether the mode has changed. `block_at` is when the last new block came.
    pub fn update(
        &mut self,
        cx: &mut Context,
        tree: &mut BlockTree,
        peers: &Peers,
        fetcher: &mut Fetcher,
        block_at: Tick,
    ) -> bool {
        let now = cx.now.tick;
        self.gave_up_at.take_if(|time| block_at > *time);
        let lag = lag(tree, peers, fetcher, now - block_at < GRACE);
        let is_stranded = lag.is_none() && is_stranded(tree, peers);
        self.behind_since = lag.map(|_| self.behind_since.unwrap_or(now));
        let idle = now - block_at.max(self.since);
        let must_change = match (self.mode, self.gave_up_at) {
            (Mode::Sync, _) if idle >= GIVE_UP => {
                if is_stranded && tree.restart(cx) {
                    fetcher.reset();
                    self.restart_clocks(now);
                    return false;
                }
                tracing::warn!(
                    head = tree.store.height(),
                    "no peer is sending the blocks that we lack"
                );
                self.gave_up_at = Some(now);
                true
            }
            // An upstream that is empty and in SYNC is about to have history for us.
            (Mode::Sync, _) => {
                let has_word =
                    peers.sources().any(|(_, it)| it.is_forward || !tree.store.is_empty());
                lag.is_none() && !is_stranded && has_word
            }
            (Mode::Forward, Some(gave_up_at)) => is_stranded && now - gave_up_at >= STAGNATION,
            (Mode::Forward, None) => {
                let behind = now - self.behind_since.unwrap_or(now);
                is_stranded
                    || lag.is_some_and(|lag| lag > MAX_RANGE || tree.store.is_empty())
                    || lag.is_some_and(|lag| lag > TOLERATED_LAG) && behind >= GRACE
                    || behind.min(idle) >= STAGNATION
            }
        };
        if must_change {
            self.mode = if self.mode == Mode::Sync { Mode::Forward } else { Mode::Sync };
            self.restart_clocks(now);
            cx.totals.work.mode_changes += 1;
            tracing::info!(
                head = tree.store.height(),
                "the ledger relay is now in {:?} mode",
                self.mode
            );
        }
        must_change
    }
}

/// How far ahead the furthest source is that can give us what follows our head. While blocks keep
/// coming from others, a claim that has not been made good does not count.
fn lag(tree: &BlockTree, peers: &Peers, fetcher: &Fetcher, are_blocks_coming: bool) -> Option<u32> {
    let ahead = peers.sources().filter(|(at, peer)| {
        peer.view.is_ahead(tree)
            && peer.view.can_bridge(tree)
            && !(*at == BACKBONE && tree.store.is_empty())
            && !(are_blocks_coming && fetcher.has_failed(peer.id))
    });
    ahead.map(|(_, peer)| peer.view.claim - tree.store.height()).max()
}

/// Whether those who are ahead no longer hold the blocks that follow ours, and nobody that we
/// follow agrees with where we stand.
fn is_stranded(tree: &BlockTree, peers: &Peers) -> bool {
    !tree.store.is_empty()
        && peers.sources().any(|(_, peer)| peer.view.is_ahead(tree))
        && peers.sources().all(|(at, peer)| match peer.view.is_ahead(tree) {
            true => !peer.view.can_bridge(tree),
            false => at == BACKBONE || peer.view.tip != tree.store.head(),
        })
}

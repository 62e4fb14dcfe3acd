//! When a shard whose node stops has nothing more to do for queue groups.

use std::time::Duration;

use super::accounts::MEMORY;
use super::nodes::Nodes;
use crate::time::Tick;

/// How long after its last message a publisher stays for word of a group, if it has seen none and
/// no node is far away.
const LAST_WORD: Duration = Duration::from_millis(20);
/// How long it then stays for claims, and how recent its messages must be for any to be likely.
const CLAIM_TIME: Duration = Duration::from_millis(250);
const RECENT: Duration = Duration::from_secs(2);

/// How long it waits for jobs that were sent to it, and for receipts. After a gap, some never come.
pub(super) const LAST_JOBS: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Departure {
    /// From the start of a drain: when to stop waiting for others.
    gives_up_at: Option<Tick>,
    pub has_said_farewell: bool,
    pub published_at: Option<Tick>,
    claims_until: Tick,
    /// Until when jobs may come for members that have gone.
    jobs_until: Tick,
}

impl Departure {
    pub fn begin(&mut self, now: Tick, deadline: Tick) {
        self.gives_up_at.get_or_insert(now + (deadline - now) / 10 * 9);
    }

    /// Returns whether that is yet to be said.
    pub fn say_farewell(&mut self, now: Tick) -> bool {
        self.gives_up_at = self.gives_up_at.min(Some(now + LAST_JOBS));
        !std::mem::replace(&mut self.has_said_farewell, true)
    }

    pub fn has_begun(&self) -> bool {
        self.gives_up_at.is_some()
    }

    pub fn has_given_up(&self, now: Tick) -> bool {
        self.gives_up_at.is_some_and(|at| at <= now)
    }

    #[inline]
    pub fn expect_jobs(&mut self, now: Tick) {
        self.jobs_until = now + MEMORY;
    }

    #[inline]
    pub fn expects_jobs(&self, now: Tick) -> bool {
        now < self.jobs_until
    }

    fn has_published_lately(&self, now: Tick) -> bool {
        self.published_at.is_some_and(|at| now - at < RECENT)
    }

    /// Notes that a group has been heard of, which may have members for what was just published.
    pub fn expect_claims(&mut self, now: Tick) {
        if self.has_published_lately(now) {
            self.claims_until = now + CLAIM_TIME;
        }
    }

    /// Whether a claim may still come.
    pub fn expects_claims(&self, now: Tick, nodes: &Nodes, has_groups: bool) -> bool {
        let stay = if has_groups || nodes.has_foreigners() { CLAIM_TIME } else { LAST_WORD };
        nodes.peers().next().is_some()
            && (now < self.claims_until
                || self.published_at.is_some_and(|at| now < at + stay)
                || (!nodes.lists_peers() && self.has_published_lately(now)))
    }
}

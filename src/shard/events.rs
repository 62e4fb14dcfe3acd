//! Logs what happens on a shard's lanes, without letting peers flood the log.

use std::time::Duration;

use tracing::{debug, info, warn};

use crate::gossip::{DownReason, Event, Gap, Role};
use crate::time::Tick;

/// A line of one kind is earned this often, and this many can be saved up.
const LINE_INTERVAL: Duration = Duration::from_secs(1);
const BURST_LINES: u32 = 20;

/// The lines that one kind of event may still write.
#[derive(Default)]
struct Allowance {
    spent_until: Tick,
}

impl Allowance {
    fn take(&mut self, now: Tick) -> bool {
        let is_allowed = self.spent_until <= now + LINE_INTERVAL * BURST_LINES;
        if is_allowed {
            self.spent_until = self.spent_until.max(now) + LINE_INTERVAL;
        }
        is_allowed
    }
}

/// Every kind is counted too, so a line that is left out loses only the details.
#[derive(Default)]
pub(super) struct EventLog {
    ups: Allowance,
    downs: Allowance,
    troubles: Allowance,
    refusals: Allowance,
    failed_dials: Allowance,
    gaps: Allowance,
}

impl EventLog {
    pub fn event(&mut self, now: Tick, lane: u8, event: &Event) {
        match event {
            Event::Up(peer) if self.ups.take(now) => {
                let (address, cluster) = (peer.address, peer.cluster.as_str());
                match peer.role {
                    Role::Member => info!(lane, peer = %peer.id, %address, "neighbour up"),
                    Role::Gateway => info!(lane, peer = %peer.id, %address, cluster, "gateway up"),
                }
            }
            Event::Down(peer, reason @ (DownReason::Evicted | DownReason::Replaced)) => {
                debug!(lane, peer = %peer.id, address = %peer.address, %reason, "neighbour down");
            }
            Event::Down(peer, reason) if self.downs.take(now) => {
                let (address, role) = (peer.address, peer.role);
                match reason {
                    DownReason::Left => {
                        info!(lane, peer = %peer.id, %address, %role, %reason, "neighbour down")
                    }
                    _ => warn!(lane, peer = %peer.id, %address, %role, %reason, "neighbour down"),
                }
            }
            Event::Suspected(peer) if self.troubles.take(now) => {
                warn!(lane, peer = %peer.id, address = %peer.address, "neighbour has gone quiet");
            }
            Event::Moved(peer, bearer) if self.troubles.take(now) => {
                warn!(lane, peer = %peer.id, address = %peer.address, %bearer, "link changed bearer");
            }
            Event::Refused { address, reason } if self.refusals.take(now) => {
                warn!(lane, %address, reason = reason.as_str(), "link refused");
            }
            Event::Unreachable { address, reason } if self.failed_dials.take(now) => {
                warn!(lane, %address, reason, "cannot reach a seed or gateway");
            }
            _ => {}
        }
    }

    pub fn gap(&mut self, now: Tick, gap: &Gap) {
        if self.gaps.take(now) {
            let origin = gap.origin.map(tracing::field::display);
            warn!(origin, missed = gap.missed, subjects = ?gap.subjects, "messages were missed");
        }
    }
}

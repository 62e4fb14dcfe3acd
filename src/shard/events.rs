//! Logs what happens on a shard's lanes, without letting peers flood the log.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tracing::{debug, info, warn};

use crate::gossip::state::{Member, MemberEvent};
use crate::gossip::{DownReason, Event, Gap, Role};
use crate::time::Tick;

/// A line of one kind is earned this often, and this many can be saved up.
const LINE_INTERVAL: Duration = Duration::from_secs(1);
const BURST_LINES: u32 = 20;
/// How long a warning stands for the same one on other lanes, and on later tries.
const REPEAT_INTERVAL: Duration = Duration::from_secs(60);
const MAX_RECENT: usize = 1024;

/// The lines that one kind of event may still write.
#[derive(Clone, Default)]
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

/// The warnings that any of a node's shards has written lately: about whom, what, and until when.
#[derive(Default)]
struct Recent(HashMap<(IpAddr, String), Tick>);

impl Recent {
    fn is_news(&mut self, now: Tick, event: &Event) -> bool {
        let (address, what) = match event {
            Event::Up(peer) => {
                // The next trouble with that host is news again.
                self.0.retain(|(ip, _), _| *ip != peer.address.ip());
                return true;
            }
            Event::Down(peer, reason) => (peer.address, format!("{} {reason}", peer.id)),
            Event::Suspected(peer) => (peer.address, format!("{} quiet", peer.id)),
            Event::Moved(peer, bearer) => (peer.address, format!("{} {bearer}", peer.id)),
            // Each lane of the peer dials from a port of its own.
            Event::Refused { address, reason } => (*address, reason.clone()),
            Event::Unreachable { address, reason } => (*address, format!("{address} {reason}")),
            _ => return true,
        };
        if self.0.len() >= MAX_RECENT {
            self.0.clear();
        }
        let until = self.0.entry((address.ip(), what)).or_default();
        let is_news = *until <= now;
        if is_news {
            *until = now + REPEAT_INTERVAL;
        }
        is_news
    }
}

/// Every kind is counted too, so a line that is left out loses only the details. Each shard has a
/// clone, and a warning that one has written the others leave out.
#[derive(Clone, Default)]
pub(super) struct EventLog {
    ups: Allowance,
    downs: Allowance,
    troubles: Allowance,
    refusals: Allowance,
    denials: Allowance,
    failed_dials: Allowance,
    gaps: Allowance,
    members: Allowance,
    recent: Arc<Mutex<Recent>>,
}

impl EventLog {
    pub fn event(&mut self, now: Tick, lane: u8, event: &Event) {
        if !self.recent.lock().unwrap_or_else(PoisonError::into_inner).is_news(now, event) {
            return;
        }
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
            Event::Denied { cluster, denial, subject } if self.denials.take(now) => {
                let subject = Some(subject.as_str()).filter(|subject| !subject.is_empty());
                warn!(cluster = cluster.as_str(), reason = %denial, subject, "refused by a grant");
            }
            Event::Unreachable { address, reason } if self.failed_dials.take(now) => {
                warn!(%address, reason, "cannot reach a seed or gateway");
            }
            _ => {}
        }
    }

    pub fn member(&mut self, now: Tick, event: MemberEvent, member: &Member) {
        let (name, id, address) = (member.name.as_str(), member.id, member.address);
        match event {
            _ if !self.members.take(now) => {}
            MemberEvent::Join => info!(name, member = %id, %address, "member joined"),
            MemberEvent::Leave => info!(name, member = %id, %address, "member left"),
            MemberEvent::Fail => warn!(name, member = %id, %address, "member failed"),
            MemberEvent::Update => info!(name, member = %id, %address, "member updated"),
        }
    }

    pub fn namesake(&mut self, now: Tick, Member { name, id, address, .. }: &Member) {
        if self.members.take(now) {
            let name = name.as_str();
            warn!(name, member = %id, %address, "another member has this node's name: set --name");
        }
    }

    pub fn gap(&mut self, now: Tick, gap: &Gap) {
        if self.gaps.take(now) {
            let origin = gap.origin.map(tracing::field::display);
            warn!(origin, missed = gap.missed, subjects = ?gap.subjects, "messages were missed");
        }
    }
}

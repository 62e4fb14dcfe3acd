//! How a leaf finds its relays.
//!
//! Each relay ranks the backbone's members for each leaf, by a hash of the two ids, and tells it the
//! first few. The leaf keeps the best two that answer. So leaves spread evenly with no word of load,
//! all lanes choose alike, and a new relay gets its share while no other leaf moves.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::message::{Contact, MAX_ITEMS, Message};
use super::search::{REDIAL, Retry, rotate};
use super::{Membership, Net, Purpose};
use crate::gossip::broadcast::route::mix;
use crate::gossip::context::Context;
use crate::gossip::link::LinkId;
use crate::gossip::state::{MemberState, lock};
use crate::gossip::{DownReason, Event, NodeId};
use crate::time::Tick;

const RELAYS: usize = 2;
/// How long a relay is passed over after it has failed or left.
const SHUN_TIME: Duration = Duration::from_secs(10);
/// How long the better relays must have been linked before another is let go.
const OVERLAP: Duration = Duration::from_secs(1);
/// The least time between two rankings, when members come and go.
const RANKING_INTERVAL: Duration = Duration::from_secs(1);

/// The ranking that any of a leaf's lanes was told last. Clones share it.
#[derive(Clone, Debug, Default)]
pub(crate) struct LatestRanking(Arc<Mutex<Vec<Contact>>>);

/// A leaf's side.
#[derive(Default)]
pub struct Backbone {
    is_configured: bool,
    /// The addresses that the operator gave, in the order in which they will be tried.
    entries: VecDeque<SocketAddr>,
    retry: Retry,
    /// The best first, each with the time until which it is passed over.
    ranking: Vec<(Contact, Tick)>,
    latest: LatestRanking,
    /// Each relay, and since when it has been linked.
    links: Vec<(LinkId, NodeId, Tick)>,
}

impl Backbone {
    pub fn new(latest: LatestRanking) -> Self {
        Self { latest, ..Self::default() }
    }

    pub fn is_configured(&self) -> bool {
        self.is_configured
    }

    pub fn is_linked(&self) -> bool {
        !self.links.is_empty()
    }

    pub fn has_link(&self, link: LinkId) -> bool {
        self.links.iter().any(|(each, ..)| *each == link)
    }

    fn linked_since(&self, relay: NodeId) -> Option<Tick> {
        self.links.iter().find(|(_, id, _)| *id == relay).map(|(.., since)| *since)
    }

    /// Takes a relay that has accepted this leaf, unless it has that one already.
    pub fn add(&mut self, now: Tick, link: LinkId, relay: NodeId) -> bool {
        let is_new = self.linked_since(relay).is_none();
        if is_new {
            self.links.push((link, relay, now));
            self.retry.restart(now);
        }
        is_new
    }

    pub fn remove(&mut self, now: Tick, link: LinkId, reason: DownReason) {
        let gone = self.links.extract_if(.., |(each, ..)| *each == link).next();
        if let Some((_, relay, _)) = gone
            && matches!(reason, DownReason::Failed | DownReason::Left | DownReason::Banned)
        {
            self.shun(now, relay);
        }
    }

    pub fn shun(&mut self, now: Tick, relay: NodeId) {
        let ranked = self.ranking.iter_mut().filter(|(contact, _)| contact.id == relay);
        ranked.for_each(|(_, until)| *until = now + SHUN_TIME);
    }

    pub fn rank(&mut self, relays: Vec<Contact>) {
        *lock(&self.latest.0) = relays;
        self.take_latest();
    }

    fn take_latest(&mut self) {
        let relays = lock(&self.latest.0).clone();
        let old = std::mem::take(&mut self.ranking);
        let until = |id| old.iter().find(|(it, _)| it.id == id).map_or(Tick::ZERO, |it| it.1);
        self.ranking = relays.into_iter().map(|relay| (relay, until(relay.id))).collect();
    }
}

/// A relay's side.
#[derive(Default)]
pub struct Leaves {
    /// Each leaf, and a hash of the ranking that it was last told.
    links: BTreeMap<LinkId, (NodeId, u64)>,
    /// The members of this cluster that are alive, as of a version of the member list.
    relays: Vec<Contact>,
    version: u64,
    rank_at: Tick,
    has_newcomer: bool,
}

impl Leaves {
    pub fn has_link(&self, link: LinkId) -> bool {
        self.links.contains_key(&link)
    }

    pub fn add(&mut self, link: LinkId, leaf: NodeId) {
        self.links.insert(link, (leaf, 0));
        self.has_newcomer = true;
    }

    pub fn remove(&mut self, link: LinkId) {
        self.links.remove(&link);
    }

    /// Returns whether the list has changed.
    fn refresh(&mut self, cx: &Context) -> bool {
        let known = cx.atlas();
        if self.rank_at > cx.now || self.version == known.version {
            return false;
        }
        let alive = known.members.values().filter(|member| {
            member.state == MemberState::Alive && member.cluster == cx.config.cluster
        });
        let contact = |id, address| Contact { id, address, life: Duration::ZERO, has_room: true };
        let relays = Vec::from_iter(alive.map(|member| contact(member.id, member.address)));
        (self.version, self.rank_at) = (known.version, cx.now + RANKING_INTERVAL);
        std::mem::replace(&mut self.relays, relays) != self.relays
    }

    /// The leaves whose ranking is news to them, each with that.
    fn poll(&mut self, cx: &Context) -> Vec<(LinkId, Vec<Contact>)> {
        let has_changed = !self.links.is_empty() && self.refresh(cx);
        if self.relays.is_empty() || !(std::mem::take(&mut self.has_newcomer) || has_changed) {
            return Vec::new();
        }
        let number = |id: NodeId| u128::from_le_bytes(id.0) as u64;
        let mut news = Vec::new();
        for (link, (leaf, told)) in self.links.iter_mut().filter(|it| has_changed || it.1.1 == 0) {
            let mut ranking = self.relays.clone();
            ranking.sort_by_cached_key(|relay| mix(mix(number(*leaf)) ^ number(relay.id)));
            ranking.truncate(MAX_ITEMS);
            let text = ranking.iter().map(|it| format!("{}{}", it.id, it.address));
            let hash =
                text.flat_map(String::into_bytes).fold(1, |sum, it| mix(sum ^ u64::from(it)));
            if std::mem::replace(told, hash) != hash {
                news.push((*link, ranking));
            }
        }
        news
    }
}

impl Membership {
    /// `is_configured` holds even while no name has resolved.
    pub fn set_backbone(&mut self, net: &mut Net<'_>, entries: &[SocketAddr], is_configured: bool) {
        let backbone = &mut self.backbone;
        if entries.iter().any(|entry| !backbone.entries.contains(entry)) {
            backbone.retry.restart(net.cx.now);
        }
        (backbone.entries, backbone.is_configured) =
            (entries.iter().copied().collect(), is_configured);
        if !is_configured {
            backbone.rank(Vec::new());
            for (link, ..) in backbone.links.clone() {
                self.part(net, link, DownReason::Left, None);
            }
        }
        self.keep_relays(net);
    }

    pub(super) fn joins_leaf_and_relay(&self, link: LinkId) -> bool {
        self.backbone.has_link(link) || self.leaves.has_link(link)
    }

    pub(super) fn tell_leaves(&mut self, net: &mut Net<'_>) {
        for (link, ranking) in self.leaves.poll(net.cx) {
            self.send(net, link, &Message::Relays(ranking));
        }
    }

    /// Dials the relays that this leaf should have, and lets others go once it has those.
    pub(super) fn keep_relays(&mut self, net: &mut Net<'_>) {
        if !self.backbone.is_configured {
            return;
        }
        if !self.backbone.is_linked() {
            // This lane's relays may have failed before they told it what another lane knows.
            self.backbone.take_latest();
        }
        let (now, backbone) = (net.cx.now, &self.backbone);
        // With no link, several of the best may have failed together.
        let count = if backbone.is_linked() { RELAYS } else { 2 * RELAYS };
        let usable = backbone.ranking.iter().filter(|(_, until)| *until <= now);
        let wanted = Vec::from_iter(usable.take(count).map(|(relay, _)| *relay));
        let since = |relay: &Contact| backbone.linked_since(relay.id).unwrap_or(now);
        let is_settled = wanted.iter().all(|relay| now - since(relay) >= OVERLAP);
        let spare = backbone.links.iter().filter(|link| wanted.iter().all(|it| it.id != link.1));
        let surplus = if is_settled { backbone.links.len().saturating_sub(RELAYS) } else { 0 };
        for link in Vec::from_iter(spare.take(surplus).map(|(link, ..)| *link)) {
            self.part(net, link, DownReason::Replaced, None);
        }

        let is_dialling = |this: &Self, peer| {
            this.errands.iter().any(|it| it.purpose == Purpose::Relay && it.peer == peer)
        };
        for Contact { id, address, .. } in wanted {
            if self.backbone.linked_since(id).is_none() && !is_dialling(self, Some(id)) {
                self.dial(net, Purpose::Relay, address, Some(id));
            }
        }
        if !self.backbone.is_linked()
            && !is_dialling(self, None)
            && self.backbone.retry.take(net.cx, REDIAL).is_some()
        {
            net.cx.emit(Event::WantsAddresses);
            if let Some(entry) = rotate(&mut self.backbone.entries) {
                self.dial(net, Purpose::Relay, entry, None);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lane_can_take_the_ranking_that_another_was_told_and_still_shuns_what_failed_it() {
        let relay = |number| Contact {
            id: NodeId([number; 16]),
            address: SocketAddr::from(([10, 0, 0, number], 7740)),
            life: Duration::ZERO,
            has_room: true,
        };
        let latest = LatestRanking::default();
        let [mut told, mut alone] = [latest.clone(), latest].map(Backbone::new);
        alone.rank(vec![relay(1)]);
        alone.shun(Tick::ZERO, relay(1).id);
        told.rank(vec![relay(1), relay(2)]);
        alone.take_latest();
        assert_eq!(alone.ranking, [(relay(1), Tick::ZERO + SHUN_TIME), (relay(2), Tick::ZERO)]);
    }
}

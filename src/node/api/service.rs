//! Serves the publishers and subscriptions that live on one shard.

use std::sync::Arc;

use slab::Slab;

use super::feed::Feed;
use super::intake::Intake;
use super::neighbors::{Change, Neighbors};
use crate::client::interest::{self, GroupId, NO_RESPONDERS, Offer, Roster, Wheel};
use crate::client::{Pacer, is_subject};
use crate::counters::{Counters, counters};
use crate::gossip::batch::Batch;
use crate::gossip::index::{Index, Place};
use crate::gossip::state::{Member, MemberEvent};
use crate::gossip::{self, Gap, Message, NodeId, Position, Run};
use crate::io::Streams;
use crate::shard::{Context, Service, ShardReport};
use crate::time::Tick;

/// A message this long is held once for all the subscriptions that it goes to.
const SHARED_LEN: usize = 32 << 10;

counters! {
    /// What the Rust API dropped.
    pub struct ApiDrops as "api_drops" by "reason" {
        /// A message that found a subscription's buffer full, and was reported to it in a gap.
        slow_subscriber,
        /// A neighbour event that found its queue full.
        event_overflow,
        /// A message from a peer whose subject is malformed.
        bad_subject,
        /// A message that was still waiting when a shutdown ran out of time.
        shutdown,
    }
}

pub(super) struct ApiService {
    id: NodeId,
    intakes: Vec<Intake>,
    feeds: Feeds,
    neighbors: Neighbors,
    is_draining: bool,
}

/// Where messages on one subject go.
#[derive(Default)]
struct Route {
    /// Empty when the route is out of date.
    subject: Vec<u8>,
    targets: Vec<u32>,
    /// The feeds in queue groups, sorted by group.
    members: Vec<(GroupId, u32)>,
}

pub(super) struct Feeds {
    id: NodeId,
    all: Slab<(Feed, Place)>,
    index: Index,
    /// That of the last subject, since messages come in runs.
    route: Route,
    roster: Roster,
    wheel: Wheel,
    is_behind: bool,
    pacer: Pacer,
    drops: ApiDrops,
}

impl Feeds {
    /// Makes the route that of `subject`. False means that it is no proper subject.
    #[inline]
    fn resolve(&mut self, subject: &[u8]) -> bool {
        let Route { subject: last, targets, members } = &mut self.route;
        if last.is_empty() || last != subject {
            if !is_subject(subject) {
                return false;
            }
            subject.clone_into(last);
            targets.clear();
            members.clear();
            self.index.find(subject, targets);
            targets.retain(|id| {
                let enrolment = self.all[*id as usize].0.enrolment;
                members.extend(enrolment.map(|it| (self.roster.group(it), *id)));
                enrolment.is_none()
            });
            members.sort_unstable();
        }
        true
    }

    pub fn has_plain(&mut self, subject: &[u8]) -> bool {
        self.resolve(subject) && !self.route.targets.is_empty()
    }

    /// Takes what this service has just published. Unless a member takes it, the feed `unheard` is
    /// told that nobody has heard it. Returns whether more may follow.
    #[inline]
    pub fn deliver_own(
        &mut self,
        cx: &mut Context<'_>,
        message: &Message<'_>,
        mut unheard: Option<u64>,
    ) -> bool {
        if !self.all.is_empty() {
            self.deliver(cx.now, self.id, None, message);
        }
        while let Some(group) = cx.poll_own_job() {
            let offer = Offer { group, origin: self.id, position: None, message };
            let is_taken = self.give_job(cx.now, &offer);
            cx.settle_job(group, message, is_taken);
            unheard.take_if(|_| is_taken);
        }
        if let Some(inbox) = unheard {
            cx.note_unheard();
            self.tell_unheard(inbox, message.reply);
        }
        !self.is_behind
    }

    #[inline]
    fn give_job(&mut self, now: Tick, offer: &Offer<'_>) -> bool {
        let is_routed = self.resolve(offer.message.subject);
        let is_fit = |id| is_routed && !self.all[id as usize].0.is_abandoned();
        let Some(id) = self.wheel.choose(&self.route.members, offer.group, is_fit) else {
            return false;
        };
        let (feed, _) = &mut self.all[id as usize];
        if feed.push_message(offer.origin, offer.position, offer.message) {
            feed.flush(now, &self.pacer);
            self.is_behind |= feed.is_catching_up();
        }
        true
    }

    fn tell_unheard(&mut self, inbox: u64, reply: &[u8]) {
        // The feed may have gone, and another have its number.
        if self.resolve(reply) && self.route.targets.contains(&(inbox as u32)) {
            let status = Message { subject: reply, headers: NO_RESPONDERS, ..Message::default() };
            self.all[inbox as usize].0.push_message(self.id, None, &status);
        }
    }

    #[inline]
    fn deliver(
        &mut self,
        now: Tick,
        origin: NodeId,
        position: Option<Position>,
        message: &Message<'_>,
    ) {
        if !self.resolve(message.subject) {
            self.drops.bad_subject += 1;
            return;
        }
        let targets = &self.route.targets;
        let shared = (message.size() >= SHARED_LEN && targets.len() > 1).then(|| {
            let mut batch = Batch::default();
            batch.push_message(origin, position, message, 0);
            Arc::new(batch)
        });
        for target in targets {
            let (feed, _) = &mut self.all[*target as usize];
            shared.iter().for_each(|batch| feed.push_shared(origin, batch));
            if shared.is_some() || feed.push_message(origin, position, message) {
                feed.flush(now, &self.pacer);
                self.is_behind |= feed.is_catching_up();
            }
        }
    }

    fn each(&mut self) -> impl Iterator<Item = &mut Feed> {
        self.all.iter_mut().map(|(_, (feed, _))| feed)
    }

    /// Returns when the next flush is due.
    fn flush(&mut self, now: Tick) -> Tick {
        let (mut next, mut abandoned) = (Tick::NEVER, None);
        self.is_behind = false;
        for (id, (feed, _)) in &mut self.all {
            feed.push_values(now);
            next = next.min(feed.flush(now, &self.pacer));
            self.is_behind |= feed.is_catching_up();
            let (messages, events) = std::mem::take(&mut feed.dropped);
            self.drops.slow_subscriber += messages;
            self.drops.event_overflow += events;
            if feed.is_abandoned() {
                abandoned.get_or_insert_with(Vec::new).push(id);
            }
        }
        let has_bystanders = self.all.iter().any(|(_, (feed, _))| feed.is_keeping_up());
        self.pacer.end_turn(self.is_behind, has_bystanders);
        for id in abandoned.into_iter().flatten() {
            let (feed, place) = self.all.remove(id);
            self.roster.leave(feed.enrolment);
            if let Some(moved) = self.index.remove(place) {
                self.all[moved as usize].1 = place;
            }
            self.route.subject.clear();
            next = now;
        }
        next
    }
}

impl ApiService {
    pub fn new(id: NodeId, neighbors: Neighbors, pacer: Pacer, shards: usize) -> Self {
        let feeds = Feeds {
            id,
            roster: Roster::new(shards),
            wheel: Wheel::default(),
            all: Slab::new(),
            index: Index::new(),
            route: Default::default(),
            is_behind: false,
            pacer,
            drops: ApiDrops::default(),
        };
        Self { id, intakes: Vec::new(), feeds, neighbors, is_draining: false }
    }

    pub fn add_intake(&mut self, cx: &mut Context<'_>, mut intake: Intake) {
        if !self.is_draining {
            intake.producer = cx.add_producer();
            self.intakes.push(intake);
        }
    }

    /// Returns the feed's number, unless there is no room for its queue group.
    pub fn add_feed(
        &mut self,
        cx: &mut Context<'_>,
        pattern: &str,
        queue: Option<&str>,
        mut feed: Feed,
    ) -> Option<u32> {
        if let Some(queue) = queue {
            feed.enrolment = Some(self.feeds.roster.join(pattern.as_bytes(), queue.as_bytes())?);
            cx.announce(&mut self.feeds.roster, true);
        } else {
            feed.snapshot = cx.snapshot(pattern.as_bytes());
        }
        self.neighbors.present().for_each(|change| feed.push_change(change));
        let Feeds { all, index, route, .. } = &mut self.feeds;
        let place = index.insert(pattern.as_bytes(), all.vacant_key() as u32);
        route.subject.clear();
        Some(all.insert((feed, place)) as u32)
    }

    /// Returns whether more could be published at once.
    fn publish(&mut self, cx: &mut Context<'_>) -> bool {
        let (feeds, mut has_more) = (&mut self.feeds, false);
        self.intakes.retain(|intake| !intake.is_finished());
        // When room is short, the publishers take turns at being first.
        let first = self.intakes.len().min(1);
        self.intakes.rotate_left(first);
        for intake in &mut self.intakes {
            if feeds.is_behind {
                return true;
            }
            let progress = intake.publish(cx, feeds);
            feeds.drops.shutdown += progress.refused;
            has_more |= progress.has_more;
        }
        has_more
    }
}

impl Service for ApiService {
    fn turn(&mut self, cx: &mut Context<'_>) -> Tick {
        while let Some(change) = self.neighbors.poll() {
            self.feeds.each().for_each(|feed| feed.push_change(change.clone()));
        }
        self.feeds.pacer.begin_turn(cx.now);
        let has_more = self.publish(cx);
        self.intakes.iter_mut().for_each(|intake| intake.confirm(cx));
        let next = self.feeds.flush(cx.now);
        if has_more && !self.feeds.is_behind { cx.now } else { next }
    }

    fn is_subscribed(&self) -> bool {
        !self.feeds.all.is_empty()
    }

    fn is_behind(&self) -> bool {
        self.feeds.is_behind
    }

    fn handle_run(&mut self, now: Tick, _: &mut Streams, run: Run<'_>) {
        for (position, message) in run.positioned() {
            self.feeds.deliver(now, run.origin, position, &message);
        }
    }

    fn roster(&mut self) -> Option<&mut Roster> {
        Some(&mut self.feeds.roster)
    }

    fn handle_job(&mut self, now: Tick, _: &mut Streams, offer: &Offer<'_>) -> bool {
        self.feeds.give_job(now, offer)
    }

    fn listener(&mut self, subject: &[u8], group: Option<GroupId>) -> Option<Vec<u8>> {
        self.feeds.resolve(subject).then_some(())?;
        let Feeds { all, index, route, .. } = &self.feeds;
        let id = interest::any_listener(&route.targets, &route.members, group)?;
        Some(index.pattern(all[id as usize].1))
    }

    fn handle_unheard(&mut self, _: Tick, _: &mut Streams, inbox: u64, reply: &[u8]) {
        self.feeds.tell_unheard(inbox, reply);
    }

    fn handle_gap(&mut self, _: Tick, _: &mut Streams, gap: &Gap) {
        self.feeds.each().for_each(|feed| feed.push_gap(gap));
    }

    fn handle_lane_event(&mut self, lane: u8, event: &gossip::Event) {
        let change = match event {
            gossip::Event::Up(peer) => Change { peer: peer.clone(), down: None },
            gossip::Event::Down(peer, reason) => Change { peer: peer.clone(), down: Some(*reason) },
            _ => return,
        };
        self.feeds.drops.event_overflow += self.neighbors.announce(lane, &change);
    }

    fn handle_member(&mut self, _: Tick, _: &mut Streams, event: MemberEvent, member: &Member) {
        for feed in self.feeds.each().filter(|feed| feed.listens_to(event.subject())) {
            feed.push_message(self.id, None, &Message::new(event.subject(), &member.to_json()));
        }
    }

    fn drain(&mut self, _: &mut Context<'_>, _: Tick) {
        self.is_draining = true;
        self.intakes.iter().for_each(Intake::close);
    }

    fn is_drained(&self) -> bool {
        self.intakes.iter().all(Intake::is_empty)
    }

    fn report(&self, _: Tick, report: &mut ShardReport) {
        self.feeds.drops.read_into(&mut report.counts);
        let add = |(depth, capacity), (more, room): (usize, usize)| {
            (depth + more, room.saturating_add(capacity))
        };
        let publishers = self.intakes.iter().map(Intake::backlog).reduce(add);
        let subscriptions = self.feeds.all.iter().map(|(_, (feed, _))| feed.backlog()).reduce(add);
        for (name, backlog) in
            [("api_publishers", publishers), ("api_subscriptions", subscriptions)]
        {
            if let Some((depth, capacity)) = backlog {
                report.add_queue(name, depth, capacity);
            }
        }
    }
}

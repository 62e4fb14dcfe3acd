//! Serves the publishers and subscriptions that live on one shard.

use std::sync::Arc;

use slab::Slab;

use super::feed::Feed;
use super::intake::Intake;
use super::neighbors::{Change, Neighbors};
use crate::client::{Index, Pacer, Place, is_subject};
use crate::counters::{Counters, counters};
use crate::gossip::state::{Member, MemberEvent};
use crate::gossip::{self, Gap, Message, NodeId, Position, Run};
use crate::io::Streams;
use crate::shard::batch::Batch;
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

struct Feeds {
    all: Slab<(Feed, Place)>,
    index: Index,
    /// The last subject and the feeds that it went to, since messages come in runs.
    route: (Vec<u8>, Vec<u32>),
    is_behind: bool,
    pacer: Pacer,
    drops: ApiDrops,
}

impl Feeds {
    #[inline]
    fn deliver(
        &mut self,
        now: Tick,
        origin: NodeId,
        position: Option<Position>,
        message: &Message<'_>,
    ) {
        let (subject, targets) = &mut self.route;
        if subject.is_empty() || subject != message.subject {
            if !is_subject(message.subject) {
                self.drops.bad_subject += 1;
                return;
            }
            message.subject.clone_into(subject);
            targets.clear();
            self.index.find(subject, targets);
        }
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
            let (_, place) = self.all.remove(id);
            if let Some(moved) = self.index.remove(place) {
                self.all[moved as usize].1 = place;
            }
            self.route.0.clear();
            next = now;
        }
        next
    }
}

impl ApiService {
    pub fn new(id: NodeId, neighbors: Neighbors, pacer: Pacer) -> Self {
        let feeds = Feeds {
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

    pub fn add_feed(&mut self, cx: &Context<'_>, pattern: &str, mut feed: Feed) {
        feed.snapshot = cx.snapshot(pattern.as_bytes());
        self.neighbors.present().for_each(|change| feed.push_change(change));
        let Feeds { all, index, route, .. } = &mut self.feeds;
        let place = index.insert(pattern.as_bytes(), all.vacant_key() as u32);
        all.insert((feed, place));
        route.0.clear();
    }

    /// Returns whether more could be published at once.
    fn publish(&mut self, cx: &mut Context<'_>) -> bool {
        let (now, feeds, mut has_more) = (cx.now, &mut self.feeds, false);
        self.intakes.retain(|intake| !intake.is_finished());
        // When room is short, the publishers take turns at being first.
        let first = self.intakes.len().min(1);
        self.intakes.rotate_left(first);
        for intake in &mut self.intakes {
            if feeds.is_behind {
                return true;
            }
            let progress = intake.publish(cx, |message| {
                if !feeds.all.is_empty() {
                    feeds.deliver(now, self.id, None, message);
                }
                !feeds.is_behind
            });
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

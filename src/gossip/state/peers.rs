//! The neighbours and gateways, and from which of them to pull next.
//!
//! Each table is pulled from one peer of each cluster at a time, so that a joiner gets one copy and not
//! five, and no cluster waits for a slow one.

use std::time::Duration;

use smallvec::SmallVec;

use super::Values;
use super::message::{Kind, Message};
use super::peer::Peer;
use crate::gossip::Role;
use crate::gossip::context::Context;
use crate::gossip::link::LinkId;
use crate::time::Tick;

/// How often one member is compared with, in case something has slipped through.
const ROUND_INTERVAL: Duration = Duration::from_secs(30);
/// The same for one gateway, in those intervals. Its digests may have to be computed afresh.
const GATEWAY_ROUNDS: usize = 4;
/// A peer that takes longer to answer no longer keeps the others waiting.
const PATIENCE: Duration = Duration::from_secs(2);
/// After this long without an answer, it no longer keeps a starting node from being ready.
const STARTING_PATIENCE: Duration = Duration::from_secs(10);
/// The most pulls of one table that are under way, beside that from a member.
const MAX_GATEWAY_PULLS: usize = 16;
/// The least time between two pulls from one peer.
const MIN_REST: Duration = Duration::from_millis(250);
/// How long streams get to deliver what they hold before values are pulled past them.
const HEAD_START: Duration = Duration::from_secs(1);

pub struct Peers {
    /// By link.
    all: Vec<Option<Box<Peer>>>,
    count: usize,
    started_at: Tick,
    round_at: Tick,
    rounds: usize,
    /// Whom values were last pulled from.
    source: LinkId,
    /// Whether a pull may be due, or a peer may have something to send.
    pub has_changed: bool,
}

impl Peers {
    pub fn new(now: Tick) -> Self {
        Self {
            all: Vec::new(),
            count: 0,
            started_at: now,
            round_at: now + ROUND_INTERVAL,
            rounds: 0,
            source: LinkId::NONE,
            has_changed: false,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    #[inline]
    pub fn get_mut(&mut self, link: LinkId) -> Option<&mut Peer> {
        self.all.get_mut(link.index())?.as_deref_mut()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Peer> {
        self.all.iter().filter_map(Option::as_deref)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Peer> {
        self.all.iter_mut().filter_map(Option::as_deref_mut)
    }

    /// Whether there is a member whose values have yet to be pulled for the first time.
    pub fn has_unpulled(&self) -> bool {
        self.iter()
            .any(|it| it.role == Role::Member && !it.rounds[Kind::Values as usize].has_pulled)
    }

    /// How far the wall clock of each neighbour is ahead of this node's clock.
    pub fn epochs(&self) -> impl Iterator<Item = u64> {
        self.iter().filter(|peer| peer.role == Role::Member).filter_map(|peer| peer.epoch)
    }

    pub fn insert(&mut self, cx: &Context, mut peer: Peer) {
        // A peer that has been alone hands on messages of any age.
        let is_new = cx.now - self.started_at < cx.config.retention_time;
        peer.rounds[Kind::Reserved as usize].want(cx.now);
        peer.rounds[Kind::Values as usize].want(if is_new { cx.now } else { cx.now + HEAD_START });
        let index = peer.link.index();
        self.all.resize_with(self.all.len().max(index + 1), || None);
        self.count += usize::from(self.all[index].replace(Box::new(peer)).is_none());
        self.has_changed = true;
    }

    pub fn remove(&mut self, link: LinkId) -> Option<Box<Peer>> {
        let peer = self.all.get_mut(link.index())?.take()?;
        (self.count, self.has_changed) = (self.count - 1, true);
        if self.source == link {
            self.source = LinkId::NONE;
        }
        Some(peer)
    }

    /// Ends a peer's pull if its last answer has come.
    pub fn settle(&mut self, cx: &mut Context, link: LinkId, kind: Kind, values: &Values) {
        let Some(rounds) = self.get_mut(link).map(|peer| &mut peer.rounds[kind as usize]) else {
            return;
        };
        let Some(pull) = rounds.pull.take_if(|pull| pull.is_done()) else { return };
        cx.counters.state.rounds += 1;
        rounds.has_pulled = true;
        rounds.rests_until = cx.now + MIN_REST.max(cx.now - pull.started_at).min(ROUND_INTERVAL);
        // What was withheld should come in a stream. While those are young, it may have been just too old.
        let unbroken = values.unbroken_for(pull.started_at);
        if pull.has_withheld && unbroken < cx.config.retention_time {
            rounds.want(cx.now + HEAD_START.max(3 * unbroken));
        }
        if kind == Kind::Values {
            self.source = link;
        }
        self.has_changed = true;
    }

    pub fn tick(&mut self, cx: &Context, values: &Values) {
        let now = cx.now;
        let is_pulling = self.iter().any(|peer| peer.is_serving(Kind::Values, now, PATIENCE));
        let (has_gap, has_news) = values.tend(now, !is_pulling);
        let source = self.source;
        for peer in self.iter_mut() {
            let rounds = &mut peer.rounds[Kind::Values as usize];
            rounds.has_pulled |=
                rounds.pull.as_ref().is_some_and(|it| now - it.answered_at > STARTING_PATIENCE);
            if has_gap {
                rounds.want(now);
            }
            if has_news && peer.link != source {
                peer.send(&Message::Changed(Kind::Values));
            }
        }
        if self.round_at <= now {
            (self.round_at, self.rounds) = (now + ROUND_INTERVAL, self.rounds + 1);
            self.want_round(now, Role::Member, self.rounds);
            if self.rounds.is_multiple_of(GATEWAY_ROUNDS) {
                self.want_round(now, Role::Gateway, self.rounds / GATEWAY_ROUNDS);
            }
        }
        self.has_changed = true;
    }

    fn want_round(&mut self, now: Tick, role: Role, turn: usize) {
        let count = self.iter().filter(|peer| peer.role == role).count();
        let peer = self.iter_mut().filter(|peer| peer.role == role).nth(turn % count.max(1));
        peer.into_iter().flat_map(|peer| &mut peer.rounds).for_each(|rounds| rounds.want(now));
    }

    /// Begins the pulls whose turn it is.
    pub fn schedule(&mut self, now: Tick) {
        if !self.has_changed {
            return;
        }
        for kind in Kind::ALL {
            let serving = self.iter().filter(|peer| peer.is_serving(kind, now, PATIENCE));
            let mut busy =
                SmallVec::<[_; MAX_GATEWAY_PULLS + 1]>::from_iter(serving.map(|it| it.home));
            loop {
                let has_room =
                    |peer: &Peer| peer.role == Role::Member || busy.len() < MAX_GATEWAY_PULLS;
                let due = self
                    .iter_mut()
                    .filter(|peer| has_room(peer) && !busy.contains(&peer.home))
                    .filter_map(|peer| Some((peer.rounds[kind as usize].due_since(now)?, peer)));
                let Some((_, peer)) = due.min_by_key(|(since, _)| *since) else { break };
                peer.rounds[kind as usize].begin(now);
                peer.has_work = true;
                busy.push(peer.home);
            }
        }
    }
}

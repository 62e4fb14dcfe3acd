//! A shard's subscriptions, and the route that the last subject took through them.

use std::collections::BTreeMap;

use hashbrown::{HashMap, HashTable, hash_table};
use smallvec::SmallVec;

use super::connection::{Connection, Connections};
use super::interest::{self, Enrolment, GroupId, Roster};
use super::resume::Session;
use super::text;
use crate::arena::Arena;
use crate::budget::Budget;
use crate::gossip::Subjects;
use crate::gossip::index::{ENTRY_BYTES, Index, Place};
use crate::gossip::wants::{Want, Wants};
use crate::io::StreamId;
use crate::words::is_same;

/// The most subscriptions of closed connections that one turn frees.
const REAPED_PER_TURN: usize = 2048;

pub(super) struct Subscription {
    pub stream: StreamId,
    pub sid: SmallVec<[u8; 16]>,
    pub delivered: u64,
    /// It ends when this many have been delivered.
    pub limit: u64,
    place: Place,
    /// There is one if it is in a queue group.
    enrolment: Option<Enrolment>,
}

impl Subscription {
    fn spilled_bytes(&self) -> usize {
        if self.sid.spilled() { self.sid.len() } else { 0 }
    }
}

/// Where messages on one subject go. Messages come in runs, so the last one is kept.
#[derive(Default)]
pub(super) struct Route {
    /// Empty when the route is out of date.
    subject: Vec<u8>,
    pub targets: Vec<u32>,
    /// The subscriptions in queue groups, sorted by group.
    pub members: Vec<(GroupId, u32)>,
    /// Whether several of the targets belong to one connection.
    pub has_overlap: bool,
    /// What the index gave, and whether the route holds for any subject for which it gives the same.
    matches: Vec<u32>,
    is_general: bool,
}

impl Route {
    /// Some subscription on it, in `group` if one is given.
    pub fn any(&self, group: Option<GroupId>) -> Option<u32> {
        interest::any_listener(&self.targets, &self.members, group)
    }

    #[inline]
    fn is_for(&self, subject: &[u8]) -> bool {
        !subject.is_empty() && is_same(&self.subject, subject)
    }
}

pub(super) struct Subscriptions {
    pub all: Arena<Subscription>,
    pub roster: Roster,
    /// Those that are playbacks. No route leads to them.
    pub playbacks: BTreeMap<u32, Session>,
    playback_bytes: usize,
    /// On a node that follows interest, what keeps each one's pattern imported.
    wants: Option<(Wants, HashMap<u32, Want, ahash::RandomState>)>,
    pub route: Route,
    /// The route before it, or the one that may follow.
    other_route: Route,
    routes_made: u64,
    /// What the index gives for the subject at hand.
    matches: Vec<u32>,
    /// How many connections have any.
    pub owners: usize,
    index: Index,
    hasher: ahash::RandomState,
    /// Of the sids that are too long to lie in their subscriptions.
    sid_bytes: usize,
    /// Those of closed connections. No route leads to them.
    abandoned: Vec<hash_table::IntoIter<u32>>,
    abandoned_count: usize,
    budget: Budget,
    booked: usize,
}

impl Subscriptions {
    pub fn new(budget: Budget, shards: usize, wants: Option<Wants>) -> Self {
        let hasher = ahash::RandomState::new();
        Self {
            all: Arena::default(),
            roster: Roster::new(shards),
            playbacks: BTreeMap::new(),
            playback_bytes: 0,
            wants: wants.map(|wants| (wants, HashMap::default())),
            route: Route::default(),
            other_route: Route::default(),
            routes_made: 0,
            matches: Vec::new(),
            owners: 0,
            index: Index::new(),
            hasher,
            sid_bytes: 0,
            abandoned: Vec::new(),
            abandoned_count: 0,
            budget,
            booked: 0,
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.all.len() - self.abandoned_count
    }

    /// Whether one more fits both in `most` bytes and in the node's budget.
    pub fn has_room(&self, most: usize) -> bool {
        self.booked < most && self.budget.has_room_to_subscribe()
    }

    fn rebook(&mut self) {
        let each = size_of::<Option<Subscription>>() + ENTRY_BYTES;
        let bytes =
            self.index.bytes() + self.all.len() * each + self.sid_bytes + self.playback_bytes;
        self.budget.rebook(std::mem::replace(&mut self.booked, bytes), bytes);
    }

    pub fn find(&self, owner: &Connection, sid: &[u8]) -> Option<u32> {
        let has_sid = |id: &u32| self.all[*id].sid[..] == *sid;
        owner.subscriptions.find(self.hasher.hash_one(sid), has_sid).copied()
    }

    pub fn pattern(&self, id: u32) -> Vec<u8> {
        self.index.pattern(self.all[id].place)
    }

    /// The name of a subscription's queue group, or nothing.
    pub fn queue(&self, id: u32) -> &[u8] {
        self.all[id].enrolment.map_or(&[], |enrolment| self.roster.name(enrolment))
    }

    pub fn overlapping(&self, subjects: &Subjects) -> Vec<u32> {
        let mut found = Vec::new();
        self.index.find_overlapping(subjects, &mut found);
        found.retain(|id| !self.playbacks.contains_key(id));
        found
    }

    pub fn insert(
        &mut self,
        owner: &mut Connection,
        pattern: &[u8],
        sid: &[u8],
        enrolment: Option<Enrolment>,
    ) {
        let id = self.all.vacant_id();
        let (stream, place) = (owner.outlet.stream, self.index.insert(pattern, id));
        self.all.insert(Subscription {
            stream,
            sid: sid.into(),
            delivered: 0,
            limit: u64::MAX,
            place,
            enrolment,
        });
        let hash = |id: &u32| self.hasher.hash_one(&self.all[*id].sid[..]);
        owner.subscriptions.insert_unique(hash(&id), id, hash);
        self.owners += usize::from(owner.subscriptions.len() == 1);
        self.sid_bytes += self.all[id].spilled_bytes();
        if let Some((wants, held)) = &mut self.wants {
            let want = held.entry(id).or_insert(wants.add(pattern));
            owner.wants_version = owner.wants_version.max(want.version());
        }
        self.rebook();
        self.forget_route();
    }

    /// Whether the gateways send all that a connection has subscribed to.
    #[inline]
    pub fn is_imported(&self, owner: &Connection) -> bool {
        self.wants.as_ref().is_none_or(|(wants, _)| wants.is_in_force(owner.wants_version))
    }

    /// Has a subscription get a playback in place of what is published on its subject.
    pub fn play(&mut self, id: u32, session: Session) {
        if self.all.get(id).is_some() {
            self.book_playback(id, session, false);
            self.forget_route();
        }
    }

    /// Puts back a playback that was taken out to be served, unless it is over.
    pub fn book_playback(&mut self, id: u32, mut session: Session, is_over: bool) {
        let bytes = if is_over { 0 } else { session.playback.bytes() };
        let before = std::mem::replace(&mut session.booked, bytes);
        if !is_over {
            self.playbacks.insert(id, session);
        }
        if bytes != before {
            self.playback_bytes = self.playback_bytes + bytes - before;
            self.rebook();
        }
    }

    pub fn remove(&mut self, owner: &mut Connection, id: u32) {
        let hash = self.hasher.hash_one(&self.all[id].sid[..]);
        if let Ok(entry) = owner.subscriptions.find_entry(hash, |each| *each == id) {
            entry.remove();
        }
        owner.snapshots.remove(&id);
        self.owners -= usize::from(owner.subscriptions.is_empty());
        self.free(id);
        self.rebook();
        self.forget_route();
    }

    /// Ends the subscriptions of a connection that is gone. [`Subscriptions::reap`] frees them.
    pub fn abandon(&mut self, ids: HashTable<u32>) {
        if !ids.is_empty() {
            (self.owners, self.abandoned_count) =
                (self.owners - 1, self.abandoned_count + ids.len());
            self.abandoned.push(ids.into_iter());
            self.forget_route();
        }
    }

    /// Frees a turn's worth, and says whether more are left.
    #[inline]
    pub fn reap(&mut self) -> bool {
        for _ in 0..REAPED_PER_TURN {
            let Some(ids) = self.abandoned.last_mut() else { break };
            match ids.next() {
                Some(id) => {
                    self.abandoned_count -= 1;
                    self.free(id);
                    self.rebook();
                }
                None => drop(self.abandoned.pop()),
            }
        }
        !self.abandoned.is_empty()
    }

    fn free(&mut self, id: u32) {
        let subscription = self.all.remove(id);
        self.roster.leave(subscription.enrolment);
        self.playback_bytes -= self.playbacks.remove(&id).map_or(0, |session| session.booked);
        self.wants.iter_mut().for_each(|(_, held)| _ = held.remove(&id));
        if let Some(moved) = self.index.remove(subscription.place) {
            self.all[moved].place = subscription.place;
        }
        self.sid_bytes -= subscription.spilled_bytes();
    }

    pub fn forget_route(&mut self) {
        self.route.subject.clear();
        self.other_route.subject.clear();
    }

    /// Makes [`Subscriptions::route`] that of `subject`. False means that it is no proper subject.
    #[inline]
    pub fn resolve(&mut self, subject: &[u8], connections: &mut Connections) -> bool {
        if self.route.is_for(subject) {
            return true;
        }
        let is_proper = self.resolve_other(subject, connections);
        if is_proper {
            std::mem::swap(&mut self.route, &mut self.other_route);
        }
        is_proper
    }

    /// Whether `subject` is proper, and has the targets of the route that was resolved last.
    #[inline]
    pub fn shares_route(&mut self, subject: &[u8], connections: &mut Connections) -> bool {
        self.route.is_for(subject)
            || self.resolve_other(subject, connections)
                && self.other_route.targets.iter().eq(&self.route.targets)
    }

    fn resolve_other(&mut self, subject: &[u8], connections: &mut Connections) -> bool {
        if self.other_route.is_for(subject) {
            return true;
        }
        if !text::is_subject(subject) {
            return false;
        }
        self.matches.clear();
        self.index.find(subject, &mut self.matches);
        let route = &mut self.other_route;
        let holds =
            !route.subject.is_empty() && route.is_general && route.matches.iter().eq(&self.matches);
        subject.clone_into(&mut route.subject);
        if !holds {
            self.build_other(subject, connections);
        }
        true
    }

    fn build_other(&mut self, subject: &[u8], connections: &mut Connections) {
        let Route { targets, members, has_overlap, matches, is_general, .. } =
            &mut self.other_route;
        std::mem::swap(matches, &mut self.matches);
        targets.clone_from(matches);
        members.clear();
        *is_general = true;
        (*has_overlap, self.routes_made) = (false, self.routes_made + 1);
        targets.retain(|id| {
            let owner =
                connections.get(self.all[*id].stream).filter(|_| !self.playbacks.contains_key(id));
            let Some(owner) = owner else { return false };
            *is_general &= owner.account.as_ref().is_some_and(|it| !it.subscribe.denies_any());
            if let Some(enrolment) = self.all[*id].enrolment {
                let queue = self.roster.name(enrolment);
                if owner.account.as_ref().is_some_and(|it| !it.subscribe.denies_in(subject, queue))
                {
                    members.push((self.roster.group(enrolment), *id));
                }
                return false;
            }
            *has_overlap |=
                std::mem::replace(&mut owner.routed_in, self.routes_made) == self.routes_made;
            // A wildcard may reach into subjects that its user is denied.
            owner.account.as_ref().is_some_and(|it| !it.subscribe.denies(subject))
        });
        members.sort_unstable();
    }
}

//! A shard's subscriptions, and the route that the last subject took through them.

use slab::Slab;
use smallvec::SmallVec;

use super::connection::{Connection, Connections};
use super::index::{Index, Place};
use super::text;
use crate::gossip::Subjects;
use crate::io::StreamId;

pub(super) struct Subscription {
    pub stream: StreamId,
    pub sid: SmallVec<[u8; 16]>,
    pub delivered: u64,
    /// It ends when this many have been delivered.
    pub limit: u64,
    place: Place,
}

/// Where messages on one subject go. Messages come in runs, so the last one is kept.
#[derive(Default)]
pub(super) struct Route {
    /// Empty when the route is out of date.
    subject: Vec<u8>,
    pub targets: Vec<u32>,
    /// Whether several of the targets belong to one connection.
    pub has_overlap: bool,
}

impl Route {
    #[inline]
    fn is_for(&self, subject: &[u8]) -> bool {
        !subject.is_empty() && self.subject == subject
    }
}

pub(super) struct Subscriptions {
    pub all: Slab<Subscription>,
    pub route: Route,
    /// The route before it, or the one that may follow.
    other_route: Route,
    routes_made: u64,
    /// How many connections have any.
    pub owners: usize,
    index: Index,
    hasher: ahash::RandomState,
    sid_bytes: usize,
}

impl Subscriptions {
    pub fn new() -> Self {
        let hasher = ahash::RandomState::new();
        Self {
            all: Slab::new(),
            route: Route::default(),
            other_route: Route::default(),
            routes_made: 0,
            owners: 0,
            index: Index::new(),
            hasher,
            sid_bytes: 0,
        }
    }

    /// Roughly the memory that they take.
    pub fn bytes(&self) -> usize {
        self.index.bytes() + self.all.len() * size_of::<Subscription>() + self.sid_bytes
    }

    pub fn find(&self, owner: &Connection, sid: &[u8]) -> Option<u32> {
        let has_sid = |id: &u32| self.all[*id as usize].sid[..] == *sid;
        owner.subscriptions.find(self.hasher.hash_one(sid), has_sid).copied()
    }

    pub fn pattern(&self, id: u32) -> Vec<u8> {
        self.index.pattern(self.all[id as usize].place)
    }

    pub fn overlapping(&self, subjects: &Subjects) -> Vec<u32> {
        let mut found = Vec::new();
        self.index.find_overlapping(subjects, &mut found);
        found
    }

    pub fn insert(&mut self, owner: &mut Connection, pattern: &[u8], sid: &[u8]) {
        let id = self.all.vacant_key() as u32;
        let (stream, place) = (owner.outlet.stream, self.index.insert(pattern, id));
        self.all.insert(Subscription {
            stream,
            sid: sid.into(),
            delivered: 0,
            limit: u64::MAX,
            place,
        });
        let hash = |id: &u32| self.hasher.hash_one(&self.all[*id as usize].sid[..]);
        owner.subscriptions.insert_unique(hash(&id), id, hash);
        self.owners += usize::from(owner.subscriptions.len() == 1);
        self.sid_bytes += sid.len();
        self.forget_route();
    }

    pub fn remove(&mut self, owner: &mut Connection, id: u32) {
        let Subscription { sid, place, .. } = self.all.remove(id as usize);
        let hash = self.hasher.hash_one(&sid[..]);
        if let Ok(entry) = owner.subscriptions.find_entry(hash, |each| *each == id) {
            entry.remove();
        }
        if let Some(moved) = self.index.remove(place) {
            self.all[moved as usize].place = place;
        }
        self.owners -= usize::from(owner.subscriptions.is_empty());
        self.sid_bytes -= sid.len();
        self.forget_route();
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
        let Route { subject: last, targets, has_overlap } = &mut self.other_route;
        subject.clone_into(last);
        targets.clear();
        self.index.find(subject, targets);
        (*has_overlap, self.routes_made) = (false, self.routes_made + 1);
        targets.retain(|id| {
            let Some(owner) = connections.get(self.all[*id as usize].stream) else { return false };
            *has_overlap |=
                std::mem::replace(&mut owner.routed_in, self.routes_made) == self.routes_made;
            // A wildcard may reach into subjects that its user is denied.
            owner.account.as_ref().is_some_and(|it| !it.subscribe.denies(subject))
        });
        true
    }
}

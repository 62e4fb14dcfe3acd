//! The reserved entries of all nodes, and the member list that follows from them.
//!
//! Nobody writes that a member has failed. Anyone may accuse it, and each node lists it as failed once
//! the accusation has stood there for a while. So a node that hears no refutation misleads only itself.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::entry::{Entry, Item, Version};
use super::handle::{Change, Inbox};
use super::journal::Journal;
use super::member::{self, Claim, Member, MemberEvent, MemberState};
use super::table::{Place, Table};
use crate::gossip::NodeId;
use crate::gossip::link::LinkId;
use crate::time::Tick;

/// A stale entry that outlives its tombstone is put right by its owner, or by a roll call.
pub const TOMBSTONE_TIME: Duration = Duration::from_secs(600);
/// How long an entry may be ahead of its owner's.
const ORPHAN_TIME: Duration = Duration::from_secs(60);
/// The changes that may wait for a watcher, beside those of a replay.
const MAX_UNWATCHED: usize = 1 << 16;

/// How long a member has to refute an accusation.
#[derive(Clone, Copy, Default)]
pub struct Grace {
    pub fresh: Duration,
    /// For one that comes late, as it does from a node that was cut off.
    pub stale: Duration,
}

#[derive(Default)]
pub struct Directory {
    /// This node. The watchers hear of its reserved entries as they are written, and not from here.
    id: NodeId,
    table: Table,
    pub journal: Journal,
    pub grace: Grace,
    /// The accused that are still listed as alive, and until when.
    accused: BTreeMap<NodeId, Tick>,
    /// No verdict is due before this.
    verdict_at: Option<Tick>,
    alive: usize,
    /// Whether a member has left since this was last cleared.
    pub has_leaver: bool,
    watchers: Vec<Arc<Inbox>>,
    /// What the watchers have yet to be told.
    news: Vec<Change>,
}

impl Directory {
    pub fn new(id: NodeId) -> Self {
        Self { id, ..Self::default() }
    }

    pub fn table(&self) -> &Table {
        &self.table
    }

    /// The members that are listed as alive, in all clusters.
    pub fn alive(&self) -> usize {
        self.alive
    }

    #[inline]
    pub fn verdict_at(&self) -> Tick {
        self.verdict_at.unwrap_or(Tick::NEVER)
    }

    /// `None` unless it is the entry of a member that is listed.
    pub fn state_of(&self, entry: &Entry) -> Option<MemberState> {
        Some(match Claim::of(entry.payload()).filter(|_| member::is_key(entry.key()))? {
            Claim::Alive => MemberState::Alive,
            Claim::Accused if self.accused.contains_key(&entry.version().origin) => {
                MemberState::Alive
            }
            Claim::Accused => MemberState::Failed,
            Claim::Left => MemberState::Left,
        })
    }

    pub fn member(&self, entry: &Entry) -> Option<Member> {
        Member::decode(entry.version().origin, entry.payload(), self.state_of(entry)?)
    }

    /// Stores an item that wins, for the neighbours but `from` and for the watchers.
    pub fn put(&mut self, now: Tick, place: Place, item: &Item<'_>, from: LinkId) {
        let (node, old) = (item.version.origin, self.table.at(place.slot));
        let was = old.and_then(|old| self.state_of(old));
        let is_restart = old.is_some_and(|old| old.version().life != item.version.life);
        let old_payload = old.map_or(&[][..], Entry::payload);
        let is_same = old_payload == item.payload;
        let is_same_member = old_payload.get(1..) == item.payload.get(1..);
        let slot = self.table.put(now, place, item, self.journal.end());
        self.journal.push(slot, from);
        if !member::is_key(item.key) {
            return self.tell(slot, |this, entry| this.entry_change(entry).filter(|_| !is_same));
        }

        self.accused.remove(&node);
        let may_be_alive = was.map_or(item.age < self.grace.stale, |it| it == MemberState::Alive);
        if Claim::of(item.payload) == Some(Claim::Accused) && may_be_alive {
            let Grace { fresh, stale } = self.grace;
            let until = now + if item.age <= fresh / 2 { fresh } else { stale };
            self.accused.insert(node, until);
            self.verdict_at = Some(self.verdict_at().min(until));
        }
        let is = self.table.at(Some(slot)).and_then(|entry| self.state_of(entry));
        let [was_alive, is_alive] = [was, is].map(|state| state == Some(MemberState::Alive));
        self.has_leaver |= was_alive && is == Some(MemberState::Left) && node != self.id;
        self.alive = self.alive + usize::from(is_alive) - usize::from(was_alive);
        let event = match (was, is) {
            (Some(_), None) => return self.tell(slot, |_, _| Some(Change::Forgotten(node))),
            _ if is_alive && (!was_alive || is_restart) => MemberEvent::Join,
            _ if is_alive && !is_same_member => MemberEvent::Update,
            (Some(MemberState::Alive | MemberState::Failed), Some(MemberState::Left)) => {
                MemberEvent::Leave
            }
            _ => return,
        };
        self.tell(slot, |this, entry| this.member_change(event, entry));
    }

    /// Accuses a member that claims to be alive, and says whether it did. All who accuse it write
    /// the same entry, which is then passed on once.
    pub fn accuse(&mut self, now: Tick, node: NodeId, age: Duration, memory: Duration) -> bool {
        let place = self.table.find(&node.0);
        let entry = self.table.at(place.slot);
        let Some(entry) = entry.filter(|entry| Claim::of(entry.payload()) == Some(Claim::Alive))
        else {
            return false;
        };
        let payload = [&[Claim::Accused as u8], &entry.payload()[1..]].concat();
        let item = Item {
            key: &node.0,
            payload: &payload,
            version: successor(entry.version()),
            home: entry.home(),
            age,
            ttl_ms: memory.as_millis() as u32,
            headers: &[],
        };
        self.put(now, place, &item, LinkId::NONE);
        true
    }

    /// Gives the accused their time afresh, since this node has not been listening.
    pub fn defer_verdicts(&mut self, now: Tick) {
        self.accused.values_mut().for_each(|until| *until = (now + self.grace.fresh).max(*until));
    }

    /// Lists as failed those whose time is up, and returns the home of each.
    pub fn pass_verdicts(&mut self, now: Tick) -> Vec<u32> {
        let due: Vec<_> = self.accused.extract_if(.., |_, until| *until <= now).collect();
        self.verdict_at = self.accused.values().min().copied();
        self.alive -= due.len();
        let mut homes = Vec::new();
        for (node, _) in due {
            let Some(slot) = self.table.find(&node.0).slot else { continue };
            homes.extend(self.table.at(Some(slot)).map(Entry::home));
            self.tell(slot, |this, entry| this.member_change(MemberEvent::Fail, entry));
        }
        homes
    }

    /// Ages out dead members and tombstones.
    pub fn sweep(&mut self, now: Tick) {
        let mut forgotten = Vec::new();
        self.table.sweep(now, Some(TOMBSTONE_TIME), |_, entry| {
            if !entry.is_deleted() {
                forgotten.push(entry.version().origin);
            }
        });
        for node in &forgotten {
            self.alive -= usize::from(self.accused.remove(node).is_some());
        }
        if !forgotten.is_empty() {
            self.delete_orphans(now);
        }
        if !self.watchers.is_empty() {
            self.news.extend(forgotten.into_iter().map(Change::Forgotten));
        }
    }

    /// Deletes the entries of nodes that are not listed. One that is alive after all writes them again.
    pub fn delete_orphans(&mut self, now: Tick) {
        let is_orphan = |entry: &&Entry| {
            let owner = || self.table.get(&entry.version().origin.0);
            !member::is_key(entry.key())
                && !entry.is_deleted()
                && owner().map_or(entry.item(now).age > ORPHAN_TIME, Entry::is_deleted)
        };
        let orphans = self.table.iter().filter(is_orphan);
        let orphans =
            Vec::from_iter(orphans.map(|it| (it.key().to_vec(), it.version(), it.home())));
        for (key, version, home) in orphans {
            let item = Item { key: &key, version: successor(version), home, ..Item::default() };
            self.put(now, self.table.find(&key), &item, LinkId::NONE);
        }
    }

    fn member_change(&self, event: MemberEvent, entry: &Entry) -> Option<Change> {
        self.member(entry).map(|member| Change::Member(event, Arc::new(member)))
    }

    fn entry_change(&self, entry: &Entry) -> Option<Change> {
        Some(Change::Entry {
            node: Some(entry.version().origin).filter(|node| *node != self.id)?,
            key: entry.key()[size_of::<NodeId>()..].into(),
            value: (!entry.is_deleted()).then(|| entry.payload().into()),
        })
    }

    fn tell(&mut self, slot: u32, change: impl FnOnce(&Self, &Entry) -> Option<Change>) {
        if !self.watchers.is_empty() {
            let change = self.table.at(Some(slot)).and_then(|entry| change(self, entry));
            self.news.extend(change);
        }
    }

    fn replay(&self) -> impl Iterator<Item = Change> {
        self.table.iter().filter_map(|entry| match self.state_of(entry) {
            Some(MemberState::Alive) => self.member_change(MemberEvent::Join, entry),
            _ if member::is_key(entry.key()) || entry.is_deleted() => None,
            _ => self.entry_change(entry),
        })
    }

    /// Call it when there is no news.
    pub fn add_watcher(&mut self, inbox: Arc<Inbox>) {
        inbox.extend(self.replay());
        self.watchers.push(inbox);
    }

    /// Hands the news to the watchers.
    #[inline]
    pub fn notify(&mut self) {
        if !self.news.is_empty() {
            let news = std::mem::take(&mut self.news);
            self.watchers.iter().for_each(|inbox| inbox.extend(news.iter().cloned()));
        }
    }

    /// Forgets the watchers that are gone, and takes out those that have fallen too far behind.
    pub fn take_laggards(&mut self) -> impl Iterator<Item = Arc<Inbox>> {
        self.watchers.retain(|inbox| Arc::strong_count(inbox) > 1);
        let most = self.table.len() + MAX_UNWATCHED;
        self.watchers.extract_if(.., move |inbox| inbox.len() > most)
    }
}

/// The version under which others write over a node's entry. Its own next one is greater.
fn successor(version: Version) -> Version {
    Version { clock: version.clock.saturating_add(1), ..version }
}

//! Writes a shard's entries into the shared state, and keeps changes of interest to a bounded rate.

use std::collections::BTreeMap;
use std::time::Duration;

use super::entry::{Topic, Writes};
use super::ids::ShardId;
use crate::gossip::State;
use crate::gossip::wants::Wants;
use crate::time::Tick;

/// What an announcement costs, beside a microsecond for each byte. So a shard makes at most 500 a
/// second, of a megabyte in all.
const COST: Duration = Duration::from_millis(2);
/// How far it may run ahead of that.
const BURST: Duration = Duration::from_millis(200);

pub(super) struct Announcer {
    state: State,
    own: ShardId,
    pages: BTreeMap<Topic, Vec<u8>>,
    paid_until: Tick,
    /// On a node that follows interest: its wants, and the version that must be in force before the
    /// pages go. Otherwise a job could be named for a member whose filter still keeps it out.
    wants: Option<(Wants, u64)>,
    /// When to look at that again.
    held_until: Tick,
    /// What need not wait.
    pub writes: Writes,
    pub written: u64,
    /// Entries for which the shared state had no room.
    pub refused: u64,
}

impl Announcer {
    pub fn new(state: State, own: ShardId, wants: Option<Wants>) -> Self {
        let (pages, paid_until, writes, written, refused) = Default::default();
        Self {
            state,
            own,
            wants: wants.map(|it| (it, 0)),
            held_until: Tick::ZERO,
            pages,
            paid_until,
            writes,
            written,
            refused,
        }
    }

    pub fn push_page(&mut self, topic: Topic, page: Vec<u8>) {
        self.wants.iter_mut().for_each(|(wants, version)| *version = wants.version());
        self.pages.insert(topic, page);
    }

    /// When the pages that wait may go.
    pub fn deadline(&self) -> Tick {
        if self.pages.is_empty() {
            return Tick::NEVER;
        }
        self.held_until.max(Tick::ZERO + (self.paid_until - (Tick::ZERO + BURST)))
    }

    /// Writes what it may, or if it `insists` everything. Returns whether nothing is left.
    pub fn flush(&mut self, now: Tick, insists: bool) -> bool {
        if !self.pages.is_empty()
            && self.wants.as_ref().is_some_and(|(it, version)| !it.is_in_force(*version))
        {
            self.held_until = now + COST;
        } else if !self.pages.is_empty() && (insists || self.deadline() <= now) {
            let bytes: usize = self.pages.values().map(Vec::len).sum();
            self.paid_until = self.paid_until.max(now) + COST + Duration::from_micros(bytes as u64);
            let pages = std::mem::take(&mut self.pages).into_iter();
            self.writes.extend(pages.map(|(topic, page)| (topic, Some(page))));
        }
        for (topic, value) in self.writes.drain(..) {
            let key = topic.key(self.own);
            match value {
                Some(value) => self.refused += u64::from(self.state.put(&key, &value).is_err()),
                None => self.state.delete(&key),
            }
            self.written += 1;
        }
        self.pages.is_empty()
    }
}

//! The queue groups that one service has members in, laid out in pages.
//!
//! A page is what the cluster is told at once, so a change costs one page however many there are,
//! and any number of changes to it between two announcements cost the same.

use std::collections::BTreeSet;

use hashbrown::HashMap;
use slab::Slab;

use super::ids::GroupId;
use crate::gossip::wire::Put;

const PAGE_BYTES: usize = 1024;
/// What a line takes beside its pattern and name.
const LINE_OVERHEAD: usize = 8;
/// What the pages of one service may hold on all of a node's shards together.
const NODE_BYTES: usize = 2 << 20;

struct Line {
    /// The pattern and the group's name, as they stand in a page.
    text: Box<[u8]>,
    name_len: usize,
    group: GroupId,
    members: u32,
    page: usize,
}

#[derive(Default)]
struct Page {
    lines: Vec<u32>,
    bytes: usize,
}

/// A subscription's place in a [`Roster`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Enrolment(u32);

/// One service's queue groups on one shard.
pub struct Roster {
    lines: Slab<Line>,
    by_text: HashMap<Box<[u8]>, u32, ahash::RandomState>,
    pages: Vec<Page>,
    /// No page before this one has had room lately.
    first_open: usize,
    room: usize,
    changed: BTreeSet<usize>,
    has_lost_subscriber: bool,
}

impl Roster {
    /// An empty roster for one of so many shards.
    pub fn new(shards: usize) -> Self {
        Self {
            lines: Slab::new(),
            by_text: HashMap::default(),
            pages: Vec::new(),
            first_open: 0,
            room: NODE_BYTES / shards,
            changed: BTreeSet::new(),
            has_lost_subscriber: false,
        }
    }

    /// Adds a member, unless its pattern and group are new and there is no room for them.
    pub fn join(&mut self, pattern: &[u8], name: &[u8]) -> Option<Enrolment> {
        let mut text = Vec::new();
        [pattern, name].into_iter().for_each(|field| text.put_bytes(field));
        let id = match self.by_text.get(&text[..]) {
            Some(id) => *id,
            None => self.add_line(text.into(), name)?,
        };
        let line = &mut self.lines[id as usize];
        line.members += 1;
        self.changed.insert(line.page);
        Some(Enrolment(id))
    }

    fn add_line(&mut self, text: Box<[u8]>, name: &[u8]) -> Option<u32> {
        let bytes = text.len() + LINE_OVERHEAD;
        self.room = self.room.checked_sub(bytes)?;
        let is_full = |page: &Page| page.bytes > 0 && page.bytes + bytes > PAGE_BYTES;
        while self.pages.get(self.first_open).is_some_and(is_full) {
            self.first_open += 1;
        }
        let (page, id) = (self.first_open, self.lines.vacant_key() as u32);
        self.pages.resize_with(self.pages.len().max(page + 1), Page::default);
        self.pages[page].lines.push(id);
        self.pages[page].bytes += bytes;
        self.by_text.insert(text.clone(), id);
        let (name_len, group) = (name.len(), GroupId::of(name));
        self.lines.insert(Line { text, name_len, group, members: 0, page });
        Some(id)
    }

    /// Notes that a subscription has ended, with its place if it was in a group.
    #[inline]
    pub fn leave(&mut self, enrolment: Option<Enrolment>) {
        self.has_lost_subscriber = true;
        let Some(Enrolment(id)) = enrolment else { return };
        let line = &mut self.lines[id as usize];
        line.members -= 1;
        self.changed.insert(line.page);
        if line.members == 0 {
            let Line { text, page, .. } = self.lines.remove(id as usize);
            self.by_text.remove(&text);
            self.pages[page].lines.retain(|each| *each != id);
            self.pages[page].bytes -= text.len() + LINE_OVERHEAD;
            self.room += text.len() + LINE_OVERHEAD;
            self.first_open = self.first_open.min(page);
        }
    }

    /// The group of a member.
    #[inline]
    pub fn group(&self, enrolment: Enrolment) -> GroupId {
        self.lines[enrolment.0 as usize].group
    }

    /// That group's name.
    pub fn name(&self, enrolment: Enrolment) -> &[u8] {
        let line = &self.lines[enrolment.0 as usize];
        &line.text[line.text.len() - line.name_len..]
    }

    /// Whether the dispatcher has yet to see a change.
    #[inline]
    pub fn is_changed(&self) -> bool {
        self.has_lost_subscriber || !self.changed.is_empty()
    }

    pub(super) fn take_lost_subscriber(&mut self) -> bool {
        std::mem::take(&mut self.has_lost_subscriber)
    }

    pub(super) fn touch_all(&mut self) {
        self.changed.extend(0..self.pages.len());
    }

    /// The number and the lines of a page that has changed.
    pub(super) fn poll_page(&mut self) -> Option<(u64, Vec<u8>)> {
        let (number, mut out) = (self.changed.pop_first()?, Vec::new());
        for line in self.pages[number].lines.iter().map(|id| &self.lines[*id as usize]) {
            out.put_varint(line.members.into());
            out.put(&line.text);
        }
        Some((number as u64, out))
    }
}

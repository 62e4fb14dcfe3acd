//! Every shard's pages, indexed by pattern, and the choice of a pool for each group.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use slab::Slab;

use super::entry::items;
use super::ids::{GroupId, Pool, ShardId, Wheel};
use super::nodes::Nodes;
use crate::client::is_pattern;
use crate::gossip::index::{Index, Place};
use crate::gossip::wire::{Put, Reader};
use crate::gossip::{Filter, NodeId};
use crate::words::is_same;

/// A group as a gap notice names it.
#[derive(PartialEq, Eq)]
pub(super) struct Label {
    pub name: Box<[u8]>,
    pub pattern: Box<[u8]>,
}

/// What a page says of its writer.
struct Head {
    pool: Pool,
    node: NodeId,
    is_draining: bool,
    import: Filter,
}

/// Appends what comes before a page's lines.
pub(super) fn put_head(is_draining: bool, import: &Filter, out: &mut Vec<u8>) {
    out.push(is_draining.into());
    out.put_bytes(&import.patterns().join(&b' '));
}

struct Line {
    head: Arc<Head>,
    /// `None` for a pattern that plain subscribers have.
    group: Option<(GroupId, Arc<Label>)>,
    members: u32,
    place: Place,
}

/// A pool that has members of a group for the subject at hand.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Choice {
    pub group: GroupId,
    /// The lowest rank that a group has gets all its jobs.
    rank: u8,
    pub pool: Pool,
    pub node: NodeId,
    members: u32,
    line: u32,
}

/// Who wants one subject. Messages come in runs, so the last one is kept.
#[derive(Default)]
pub(super) struct Route {
    /// Empty when the route is out of date.
    subject: Vec<u8>,
    lines: Vec<u32>,
    /// Whether other subjects that match the same lines have the same route.
    is_reusable: bool,
    choices: Vec<Choice>,
    /// For each group: its choices of the best rank, and the sum of their members.
    groups: Vec<(Range<usize>, u64)>,
    /// The choices that are on this shard.
    pub own: Vec<Choice>,
    /// Whether another shard is known to have a plain subscriber.
    pub has_listener: bool,
}

impl Route {
    #[inline]
    pub fn has_groups(&self) -> bool {
        !self.groups.is_empty()
    }

    /// One pool for each group, each as often as its share of the members.
    #[inline]
    pub fn pick(&self, wheel: Wheel) -> impl Iterator<Item = Choice> {
        let pick = move |(range, members): &(Range<usize>, u64)| {
            by_weight(self.choices[range.clone()].iter(), wheel.below(*members))
        };
        self.groups.iter().filter_map(pick)
    }

    /// The same for one group, passing over some pools.
    pub fn pick_again(&self, wheel: Wheel, group: GroupId, tried: &[Pool]) -> Option<Choice> {
        let left = self.choices.iter().filter(|it| it.group == group && !tried.contains(&it.pool));
        let rank = left.clone().next()?.rank;
        let best = left.filter(|it| it.rank == rank);
        let members = best.clone().map(|it| u64::from(it.members)).sum();
        by_weight(best, wheel.below(members))
    }
}

#[inline]
fn by_weight<'a>(mut choices: impl Iterator<Item = &'a Choice>, mut point: u64) -> Option<Choice> {
    let is_it = |choice: &&Choice| {
        point.checked_sub(choice.members.into()).map(|rest| point = rest).is_none()
    };
    choices.find(is_it).copied()
}

pub(super) struct Directory {
    own: ShardId,
    pages: BTreeMap<(Pool, u64), Vec<u32>>,
    lines: Slab<Line>,
    index: Index,
    /// How many lines have a group: in all, and on this shard.
    grouped: (usize, usize),
    /// Shards that have said farewell, whatever their pages still say.
    closed: BTreeSet<ShardId>,
    route: Route,
    found: Vec<u32>,
}

impl Directory {
    pub fn new(own: ShardId) -> Self {
        let (pages, lines, grouped, closed, route, found) = Default::default();
        Self { own, pages, lines, index: Index::new(), grouped, closed, route, found }
    }

    #[inline]
    pub fn has_groups(&self) -> bool {
        self.grouped.0 > 0
    }

    #[inline]
    pub fn has_own_groups(&self) -> bool {
        self.grouped.1 > 0
    }

    pub fn len(&self) -> usize {
        self.lines.len()
    }

    pub fn own_groups(&self) -> BTreeSet<GroupId> {
        let own = self.lines.iter().filter(|(_, line)| line.head.pool.shard() == self.own);
        own.filter_map(|(_, line)| Some(line.group.as_ref()?.0)).collect()
    }

    pub fn label(&self, choice: &Choice) -> Option<Arc<Label>> {
        Some(self.lines.get(choice.line as usize)?.group.as_ref()?.1.clone())
    }

    pub fn forget_route(&mut self) {
        self.route.subject.clear();
        self.route.is_reusable = false;
    }

    pub fn set_closed(&mut self, shard: ShardId, is_closed: bool) {
        if if is_closed { self.closed.insert(shard) } else { self.closed.remove(&shard) } {
            self.forget_route();
        }
    }

    /// Forgets the pages of all other shards.
    pub fn forget_others(&mut self) {
        let others = self.pages.keys().filter(|(pool, _)| pool.shard() != self.own);
        for (pool, number) in Vec::from_iter(others.copied()) {
            self.set_page(NodeId::default(), pool, number, &[]);
        }
        self.closed.clear();
    }

    /// Replaces a page. One that is empty or malformed has no lines.
    pub fn set_page(&mut self, node: NodeId, pool: Pool, number: u64, page: &[u8]) {
        self.forget_route();
        let own = usize::from(pool.shard() == self.own);
        for id in self.pages.remove(&(pool, number)).into_iter().flatten() {
            let line = self.lines.remove(id as usize);
            if let Some(moved) = self.index.remove(line.place) {
                self.lines[moved as usize].place = line.place;
            }
            if line.group.is_some() {
                self.grouped = (self.grouped.0 - 1, self.grouped.1 - own);
            }
        }
        let mut page = Reader(page);
        let Some((flags, import)) = page.u8().zip(page.bytes()) else { return };
        let import = import.split(|byte| *byte == b' ').filter(|it| !it.is_empty());
        let import = Filter::new(import.map(<[u8]>::to_vec));
        let head = Arc::new(Head { pool, node, is_draining: flags & 1 != 0, import });
        let lines =
            items(page, |it| Some((u32::try_from(it.varint()?).ok()?, it.bytes()?, it.bytes()?)));
        for (members, pattern, name) in lines.filter(|line| line.0 > 0 && is_pattern(line.1)) {
            let group = (!name.is_empty()).then(|| {
                self.grouped = (self.grouped.0 + 1, self.grouped.1 + own);
                (GroupId::of(name), Arc::new(Label { name: name.into(), pattern: pattern.into() }))
            });
            let id = self.lines.vacant_key() as u32;
            let place = self.index.insert(pattern, id);
            self.lines.insert(Line { head: head.clone(), group, members, place });
            self.pages.entry((pool, number)).or_default().push(id);
        }
    }

    /// The route that [`Directory::resolve`] made last.
    #[inline]
    pub fn route(&self) -> &Route {
        &self.route
    }

    #[inline(always)]
    pub fn resolve(&mut self, nodes: &Nodes, subject: &[u8]) -> &Route {
        if self.route.subject.is_empty() || !is_same(&self.route.subject, subject) {
            self.look_up(nodes, subject);
        }
        &self.route
    }

    fn look_up(&mut self, nodes: &Nodes, subject: &[u8]) {
        subject.clone_into(&mut self.route.subject);
        self.found.clear();
        self.index.find(subject, &mut self.found);
        if !self.route.is_reusable || self.found != self.route.lines {
            std::mem::swap(&mut self.found, &mut self.route.lines);
            self.rebuild(nodes);
        }
    }

    fn rebuild(&mut self, nodes: &Nodes) {
        let Route { subject, lines, is_reusable, choices, groups, own, has_listener } =
            &mut self.route;
        (*is_reusable, *has_listener) = (true, false);
        choices.clear();
        for &id in &*lines {
            let Line { head, group, members, .. } = &self.lines[id as usize];
            let Head { pool, node, is_draining, ref import } = **head;
            let standing = nodes.get(node).filter(|_| !self.closed.contains(&pool.shard()));
            let Some(standing) = standing.filter(|it| it.is_alive) else { continue };
            if standing.is_foreign && !import.takes_everything() {
                *is_reusable = false;
                if !import.takes(subject) {
                    continue;
                }
            }
            let rank = 2 * u8::from(is_draining) + u8::from(standing.is_foreign);
            match *group {
                Some((group, _)) => {
                    choices.push(Choice { group, rank, pool, node, members: *members, line: id })
                }
                None => *has_listener |= pool.shard() != self.own,
            }
        }
        choices.sort_unstable();
        own.clear();
        own.extend(choices.iter().filter(|choice| choice.pool.shard() == self.own));
        groups.clear();
        let mut start = 0;
        for all in choices.chunk_by(|a, b| a.group == b.group) {
            let best = &all[..all.partition_point(|it| it.rank == all[0].rank)];
            let members = best.iter().map(|it| u64::from(it.members)).sum();
            groups.push((start..start + best.len(), members));
            start += all.len();
        }
    }
}

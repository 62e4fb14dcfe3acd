//! Finds the subscriptions that match a subject, in time that does not depend on the others.
//!
//! Patterns with wildcards form a tree with an edge for each token. A pattern without any is a
//! single edge from a root of its own, so it is found with one look-up. Edges are hashed into a
//! fixed number of tables, so that none takes long to grow.

use std::num::NonZeroU32;

use hashbrown::HashTable;
use smallvec::SmallVec;

use crate::arena::Arena;
use crate::gossip::{Subjects, subject};
use crate::words;

const LITERAL_ROOT: u32 = 0;
const WILDCARD_ROOT: u32 = 1;
const TABLES: usize = 64;
/// What an entry takes in a hash table that is half full.
pub(crate) const ENTRY_BYTES: usize = 10;

#[derive(Default)]
struct Node {
    parent: u32,
    children: u32,
    /// The ids of the children other than wildcards, joined by XOR. An only one is found without hashing.
    named: u32,
    token: SmallVec<[u8; 24]>,
    /// The children `*` and `>`, which every walk needs.
    any_one: Option<NonZeroU32>,
    any_rest: Option<NonZeroU32>,
    members: SmallVec<[u32; 4]>,
}

// The manual gives the memory of a subscription, and budgets are set by it.
const _: () = assert!(size_of::<Node>() <= 80);

impl Node {
    #[inline]
    fn named_children(&self) -> u32 {
        self.children - u32::from(self.any_one.is_some()) - u32::from(self.any_rest.is_some())
    }

    fn spilled_bytes(&self) -> usize {
        if self.token.spilled() { self.token.len() } else { 0 }
    }

    fn wildcard_link(&mut self, token: &[u8]) -> Option<&mut Option<NonZeroU32>> {
        match token {
            b"*" => Some(&mut self.any_one),
            b">" => Some(&mut self.any_rest),
            _ => None,
        }
    }
}

/// Where a member lies in the index.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    node: u32,
    position: u32,
}

pub(crate) struct Index {
    nodes: Arena<Node>,
    edges: [HashTable<u32>; TABLES],
    hasher: ahash::RandomState,
    /// Of the tokens that are too long to lie in their nodes.
    token_bytes: usize,
}

impl Index {
    pub fn new() -> Self {
        let mut nodes = Arena::default();
        assert_eq!([(); 2].map(|()| nodes.insert(Node::default())), [LITERAL_ROOT, WILDCARD_ROOT]);
        let edges = std::array::from_fn(|_| HashTable::new());
        Self { nodes, edges, hasher: ahash::RandomState::new(), token_bytes: 0 }
    }

    /// Roughly the memory that the patterns take.
    pub fn bytes(&self) -> usize {
        (self.nodes.len() - 2) * (size_of::<Node>() + ENTRY_BYTES) + self.token_bytes
    }

    /// Adds `member` under a well-formed `pattern`.
    pub fn insert(&mut self, pattern: &[u8], member: u32) -> Place {
        let node = if subject::is_literal(pattern) {
            self.grow(LITERAL_ROOT, pattern)
        } else {
            subject::tokens(pattern).fold(WILDCARD_ROOT, |node, token| self.grow(node, token))
        };
        let members = &mut self.nodes[node].members;
        members.push(member);
        Place { node, position: members.len() as u32 - 1 }
    }

    /// Removes the member at `place`, and returns the one that has moved there, if any.
    pub fn remove(&mut self, place: Place) -> Option<u32> {
        let members = &mut self.nodes[place.node].members;
        members.swap_remove(place.position as usize);
        let moved = members.get(place.position as usize).copied();
        self.prune(place.node);
        moved
    }

    /// The pattern under which the member at `place` was added.
    pub fn pattern(&self, place: Place) -> Vec<u8> {
        let path = std::iter::successors(Some(place.node), |node| {
            Some(self.nodes[*node].parent).filter(|parent| *parent > WILDCARD_ROOT)
        });
        let mut tokens: Vec<_> = path.map(|node| &self.nodes[node].token[..]).collect();
        tokens.reverse();
        tokens.join(&b'.')
    }

    /// Appends each member whose pattern covers the literal `subject`.
    #[inline]
    pub fn find(&self, subject: &[u8], found: &mut Vec<u32>) {
        if let Some(node) = self.child(LITERAL_ROOT, subject) {
            found.extend_from_slice(&self.nodes[node].members);
        }
        if self.nodes[WILDCARD_ROOT].children > 0 {
            self.walk(WILDCARD_ROOT, subject, found);
        }
    }

    /// Appends each member whose pattern shares a subject with `subjects`, some more than once.
    pub fn find_overlapping(&self, subjects: &Subjects, found: &mut Vec<u32>) {
        let patterns = subjects.iter().map(str::as_bytes);
        let (exact, open): (Vec<_>, Vec<_>) = patterns.partition(|it| subject::is_literal(it));
        exact.into_iter().for_each(|subject| self.find(subject, found));
        if open.is_empty() {
            return;
        }
        // No edge leads from a prefix to all that lies below it, so every pattern is looked at.
        for (id, node) in self.nodes.iter().filter(|(_, node)| !node.members.is_empty()) {
            let overlaps = if node.parent == LITERAL_ROOT {
                open.iter().any(|pattern| node.token.starts_with(&pattern[..pattern.len() - 1]))
            } else {
                subjects.overlaps(&self.pattern(Place { node: id, position: 0 }))
            };
            found.extend_from_slice(if overlaps { &node.members } else { &[] });
        }
    }

    /// The depth is bounded by the number of tokens that a subject can hold.
    fn walk(&self, mut id: u32, mut subject: &[u8], found: &mut Vec<u32>) {
        loop {
            let node = &self.nodes[id];
            if let Some(rest) = node.any_rest {
                found.extend_from_slice(&self.nodes[rest.get()].members);
            }
            if node.children == u32::from(node.any_rest.is_some()) {
                return;
            }
            let len =
                words::position(subject, |word| words::equal(word, b'.')).unwrap_or(subject.len());
            let (named, any_one) = (self.child(id, &subject[..len]), node.any_one.map(u32::from));
            let Some(rest) = subject.get(len + 1..) else {
                for last in [named, any_one].into_iter().flatten() {
                    found.extend_from_slice(&self.nodes[last].members);
                }
                return;
            };
            if let Some(named) = named.filter(|_| any_one.is_some()) {
                self.walk(named, rest, found);
            }
            let Some(next) = any_one.or(named) else { return };
            (id, subject) = (next, rest);
        }
    }

    /// The child for a token that is no wildcard.
    #[inline(always)]
    fn child(&self, parent: u32, token: &[u8]) -> Option<u32> {
        let node = &self.nodes[parent];
        match node.named_children() {
            0 => None,
            1 => words::is_same(&self.nodes[node.named].token, token).then_some(node.named),
            _ => self.edge(parent, token),
        }
    }

    fn edge(&self, parent: u32, token: &[u8]) -> Option<u32> {
        let is_it = |id: &u32| {
            let node = &self.nodes[*id];
            node.parent == parent && words::is_same(&node.token, token)
        };
        let hash = self.hasher.hash_one((parent, token));
        self.edges[table_of(hash)].find(hash, is_it).copied()
    }

    fn grow(&mut self, parent: u32, token: &[u8]) -> u32 {
        if let Some(child) = self.edge(parent, token) {
            return child;
        }
        let id = self.nodes.insert(Node { parent, token: token.into(), ..Node::default() });
        let hash = |id: &u32| {
            let node = &self.nodes[*id];
            self.hasher.hash_one((node.parent, &node.token[..]))
        };
        let own = hash(&id);
        self.edges[table_of(own)].insert_unique(own, id, hash);
        self.token_bytes += self.nodes[id].spilled_bytes();
        let parent = &mut self.nodes[parent];
        parent.children += 1;
        match parent.wildcard_link(token) {
            Some(link) => *link = NonZeroU32::new(id),
            None => parent.named ^= id,
        }
        id
    }

    fn prune(&mut self, mut id: u32) {
        let is_bare = |node: &Node| node.children == 0 && node.members.is_empty();
        while id > WILDCARD_ROOT && is_bare(&self.nodes[id]) {
            let node = self.nodes.remove(id);
            let hash = self.hasher.hash_one((node.parent, &node.token[..]));
            let table = &mut self.edges[table_of(hash)];
            if let Ok(edge) = table.find_entry(hash, |child| *child == id) {
                edge.remove();
            }
            if table.is_empty() && table.capacity() > 64 {
                *table = HashTable::new();
            }
            self.token_bytes -= node.spilled_bytes();
            let pruned = std::mem::replace(&mut id, node.parent);
            let parent = &mut self.nodes[id];
            parent.children -= 1;
            match parent.wildcard_link(&node.token) {
                Some(link) => *link = None,
                None => parent.named ^= pruned,
            }
        }
    }
}

/// A table uses a hash's lowest bits and its highest seven.
#[inline]
fn table_of(hash: u64) -> usize {
    (hash >> 40) as usize % TABLES
}

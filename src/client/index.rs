//! Finds the subscriptions that match a subject, in time that does not depend on the others.
//!
//! Patterns with wildcards form a tree with an edge for each token. A pattern without any is a
//! single edge from a root of its own, so it is found with one look-up. All edges share one table.

use hashbrown::HashTable;
use slab::Slab;
use smallvec::SmallVec;

use crate::gossip::{Subjects, subject};

const LITERAL_ROOT: u32 = 0;
const WILDCARD_ROOT: u32 = 1;

#[derive(Default)]
struct Node {
    parent: u32,
    children: u32,
    token: SmallVec<[u8; 24]>,
    /// The children `*` and `>`, which every walk needs.
    any_one: Option<u32>,
    any_rest: Option<u32>,
    members: SmallVec<[u32; 4]>,
}

impl Node {
    fn wildcard_link(&mut self, token: &[u8]) -> Option<&mut Option<u32>> {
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
    nodes: Slab<Node>,
    edges: HashTable<u32>,
    hasher: ahash::RandomState,
    token_bytes: usize,
}

impl Index {
    pub fn new() -> Self {
        let roots = [LITERAL_ROOT, WILDCARD_ROOT].map(|root| (root as usize, Node::default()));
        let nodes = roots.into_iter().collect();
        Self { nodes, edges: HashTable::new(), hasher: ahash::RandomState::new(), token_bytes: 0 }
    }

    /// Roughly the memory that the patterns take.
    pub fn bytes(&self) -> usize {
        self.edges.len() * size_of::<Node>() + self.token_bytes
    }

    /// Adds `member` under a well-formed `pattern`.
    pub fn insert(&mut self, pattern: &[u8], member: u32) -> Place {
        let node = if subject::is_literal(pattern) {
            self.grow(LITERAL_ROOT, pattern)
        } else {
            subject::tokens(pattern).fold(WILDCARD_ROOT, |node, token| self.grow(node, token))
        };
        let members = &mut self.nodes[node as usize].members;
        members.push(member);
        Place { node, position: members.len() as u32 - 1 }
    }

    /// Removes the member at `place`, and returns the one that has moved there, if any.
    pub fn remove(&mut self, place: Place) -> Option<u32> {
        let members = &mut self.nodes[place.node as usize].members;
        members.swap_remove(place.position as usize);
        let moved = members.get(place.position as usize).copied();
        self.prune(place.node);
        moved
    }

    /// The pattern under which the member at `place` was added.
    pub fn pattern(&self, place: Place) -> Vec<u8> {
        let path = std::iter::successors(Some(place.node), |node| {
            Some(self.nodes[*node as usize].parent).filter(|parent| *parent > WILDCARD_ROOT)
        });
        let mut tokens: Vec<_> = path.map(|node| &self.nodes[node as usize].token[..]).collect();
        tokens.reverse();
        tokens.join(&b'.')
    }

    /// Appends each member whose pattern covers the literal `subject`.
    #[inline]
    pub fn find(&self, subject: &[u8], found: &mut Vec<u32>) {
        if let Some(node) = self.child(LITERAL_ROOT, subject) {
            found.extend_from_slice(&self.nodes[node as usize].members);
        }
        if self.nodes[WILDCARD_ROOT as usize].children > 0 {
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
                subjects.overlaps(&self.pattern(Place { node: id as u32, position: 0 }))
            };
            found.extend_from_slice(if overlaps { &node.members } else { &[] });
        }
    }

    /// The depth is bounded by the number of tokens that a subject can hold.
    fn walk(&self, id: u32, subject: &[u8], found: &mut Vec<u32>) {
        let node = &self.nodes[id as usize];
        if let Some(rest) = node.any_rest {
            found.extend_from_slice(&self.nodes[rest as usize].members);
        }
        if node.children == u32::from(node.any_rest.is_some()) {
            return;
        }
        let len = subject.iter().position(|byte| *byte == b'.').unwrap_or(subject.len());
        for next in [self.child(id, &subject[..len]), node.any_one].into_iter().flatten() {
            match subject.get(len + 1..) {
                Some(rest) => self.walk(next, rest, found),
                None => found.extend_from_slice(&self.nodes[next as usize].members),
            }
        }
    }

    #[inline]
    fn child(&self, parent: u32, token: &[u8]) -> Option<u32> {
        if self.nodes[parent as usize].children == 0 {
            return None;
        }
        let is_it = |id: &u32| {
            let node = &self.nodes[*id as usize];
            node.parent == parent && node.token[..] == *token
        };
        self.edges.find(self.hasher.hash_one((parent, token)), is_it).copied()
    }

    fn grow(&mut self, parent: u32, token: &[u8]) -> u32 {
        if let Some(child) = self.child(parent, token) {
            return child;
        }
        let id = self.nodes.insert(Node { parent, token: token.into(), ..Node::default() }) as u32;
        let hash = |id: &u32| {
            let node = &self.nodes[*id as usize];
            self.hasher.hash_one((node.parent, &node.token[..]))
        };
        self.edges.insert_unique(hash(&id), id, hash);
        self.token_bytes += token.len();
        let parent = &mut self.nodes[parent as usize];
        parent.children += 1;
        if let Some(link) = parent.wildcard_link(token) {
            *link = Some(id);
        }
        id
    }

    fn prune(&mut self, mut id: u32) {
        let is_bare = |node: &Node| node.children == 0 && node.members.is_empty();
        while id > WILDCARD_ROOT && is_bare(&self.nodes[id as usize]) {
            let node = self.nodes.remove(id as usize);
            let hash = self.hasher.hash_one((node.parent, &node.token[..]));
            if let Ok(edge) = self.edges.find_entry(hash, |child| *child == id) {
                edge.remove();
            }
            self.token_bytes -= node.token.len();
            id = node.parent;
            let parent = &mut self.nodes[id as usize];
            parent.children -= 1;
            if let Some(link) = parent.wildcard_link(&node.token) {
                *link = None;
            }
        }
    }
}

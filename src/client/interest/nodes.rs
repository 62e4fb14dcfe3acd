//! The nodes that a shard knows of, and those to which its lanes are linked.

use std::collections::BTreeMap;

use crate::gossip::NodeId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Standing {
    pub is_alive: bool,
    /// Whether it is in another cluster.
    pub is_foreign: bool,
}

pub(super) struct Nodes {
    pub own: NodeId,
    others: BTreeMap<NodeId, Standing>,
    /// On how many lanes each peer is linked.
    links: BTreeMap<NodeId, u32>,
}

impl Nodes {
    pub fn new(own: NodeId) -> Self {
        Self { own, others: BTreeMap::new(), links: BTreeMap::new() }
    }

    pub fn get(&self, node: NodeId) -> Option<Standing> {
        let own = (node == self.own).then_some(Standing { is_alive: true, is_foreign: false });
        own.or_else(|| self.others.get(&node).copied())
    }

    pub fn set(&mut self, node: NodeId, standing: Option<Standing>) {
        match standing.filter(|_| node != self.own) {
            Some(standing) => self.others.insert(node, standing),
            None => self.others.remove(&node),
        };
    }

    pub fn forget_all(&mut self) {
        self.others.clear();
    }

    /// The other nodes that are alive.
    pub fn alive(&self) -> impl Iterator<Item = NodeId> {
        self.others.iter().filter(|(_, it)| it.is_alive).map(|(node, _)| *node)
    }

    pub fn has_foreigners(&self) -> bool {
        self.others.values().any(|it| it.is_alive && it.is_foreign)
    }

    pub fn known(&self) -> usize {
        self.others.len() + 1
    }

    /// Whether a node whose id begins so is alive.
    pub fn has_alive(&self, prefix: u32) -> bool {
        let id = |rest: u128| NodeId((u128::from(prefix) << 96 | rest).to_be_bytes());
        self.own.prefix() == prefix
            || self.others.range(id(0)..=id(u128::MAX >> 32)).any(|(_, it)| it.is_alive)
    }

    pub fn note_link(&mut self, peer: NodeId, is_up: bool) {
        let count = self.links.entry(peer).or_default();
        *count = if is_up { *count + 1 } else { count.saturating_sub(1) };
        if *count == 0 {
            self.links.remove(&peer);
        }
    }

    pub fn peers(&self) -> impl Iterator<Item = NodeId> {
        self.links.keys().copied()
    }

    /// Whether every peer has been listed, which shows that the shared state has begun to come.
    pub fn lists_peers(&self) -> bool {
        self.peers().all(|peer| self.has_alive(peer.prefix()))
    }
}

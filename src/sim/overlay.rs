//! What the views of all nodes add up to, seen from outside.

use std::collections::BTreeMap;
use std::time::Duration;

use super::world::World;
use crate::gossip::{LaneCounters, Position, Run, subject};
use crate::time::Tick;

/// How long one node may count another as its neighbour without that being mutual. On the
/// narrowest lines a round trip takes seconds, and an eviction takes five probes.
const MAX_ASYMMETRY: Duration = Duration::from_secs(20);

/// Since when each one-sided link has been so.
#[derive(Default)]
pub struct Symmetry(BTreeMap<(usize, usize), Tick>);

impl Symmetry {
    pub fn check(&mut self, world: &mut World) {
        let before = std::mem::take(&mut self.0);
        self.0 = world
            .one_sided_links()
            // Nobody can know that a peer has gone while its bytes keep coming.
            .filter(|(keeper, kept)| !world.has_tcp_backlog(*kept, *keeper))
            .map(|link| (link, before.get(&link).copied().unwrap_or(world.now)))
            .collect();
        if let Some(((from, to), _)) =
            self.0.iter().find(|(_, since)| world.now - **since > MAX_ASYMMETRY)
        {
            world.audit.violate(format!(
                "node {from} has kept node {to} as a neighbour, and {to} has not kept {from}"
            ));
        }
    }
}

impl World {
    /// The hosts in a node's active view.
    pub fn view(&self, index: usize) -> impl Iterator<Item = usize> + use<'_> {
        self.hosts[index]
            .lane
            .iter()
            .flat_map(|lane| lane.active_view())
            .filter_map(|id| self.host_of(id))
    }

    fn one_sided_links(&self) -> impl Iterator<Item = (usize, usize)> + use<'_> {
        let links = self.running().flat_map(|from| self.view(from).map(move |to| (from, to)));
        links.filter(|(from, to)| !self.is_running(*to) || self.view(*to).all(|back| back != *from))
    }

    pub fn is_symmetric(&self) -> bool {
        self.one_sided_links().next().is_none()
    }

    /// Whether the running nodes of each cluster form one overlay, with no link to a node that is down.
    pub fn is_whole(&self) -> bool {
        let mut is_reached = vec![false; self.hosts.len()];
        let mut clusters = Vec::new();
        for first in self.running() {
            if std::mem::replace(&mut is_reached[first], true) {
                continue;
            }
            if clusters.contains(&self.network.ports[first].cluster) {
                return false;
            }
            clusters.push(self.network.ports[first].cluster);
            let mut frontier = vec![first];
            while let Some(from) = frontier.pop() {
                for to in self.view(from) {
                    if !self.is_running(to) {
                        return false;
                    }
                    if !std::mem::replace(&mut is_reached[to], true) {
                        frontier.push(to);
                    }
                }
            }
        }
        true
    }

    /// The last run that a node retains of each tree.
    pub fn streams(&self, index: usize) -> Vec<Position> {
        let mut last = BTreeMap::new();
        let mut note = |run: Run<'_>| last.extend(run.position.map(|at| (at.stream, at)));
        self.hosts[index].lane.iter().for_each(|lane| lane.replay(&mut note));
        last.into_values().collect()
    }

    /// A counter, summed over the nodes that are up.
    pub fn total(&self, counter: impl Fn(&LaneCounters) -> u64) -> u64 {
        self.hosts.iter().flat_map(|host| &host.lane).map(|lane| counter(lane.counters())).sum()
    }

    pub fn are_members(&self, first: usize, second: usize) -> bool {
        self.network.ports[first].cluster == self.network.ports[second].cluster
    }

    /// Whether a node should get a source's messages: they are not its own, and no filter is between.
    pub fn is_meant_for(&self, index: usize, source: usize) -> bool {
        let from = &self.audit.sources[source];
        let import = &self.hosts[index].config.import;
        let is_imported = import.is_empty()
            || import
                .iter()
                .any(|pattern| subject::matches(pattern.as_bytes(), from.subject.as_bytes()));
        let is_wanted = self.hosts[index].wants.is_none_or(|it| it == from.subject);
        from.host != index && is_wanted && (is_imported || self.are_members(index, from.host))
    }

    /// Of the counted messages that running nodes are due, the share that they have had.
    pub fn delivered_fraction(&self) -> f64 {
        let (mut had, mut due) = (0, 0);
        for index in self.running() {
            for (number, source) in
                self.audit.sources.iter().enumerate().filter(|(number, source)| {
                    source.bequest.is_none() && self.is_meant_for(index, *number)
                })
            {
                had += u64::from(self.audit.counted(index, number));
                due += u64::from(source.published - source.counted_from);
            }
        }
        had as f64 / due as f64
    }

    /// The first promise that was broken on the way, or that does not hold now that all has settled.
    pub fn verdict(&self) -> Result<(), String> {
        if let Some(violation) = &self.audit.violation {
            return Err(violation.clone());
        }
        if !self.is_whole() {
            return Err("the overlay has not healed".to_owned());
        }
        self.running().try_for_each(|index| {
            self.audit.balance(index, |source| self.is_meant_for(index, source))
        })
    }
}

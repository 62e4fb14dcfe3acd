//! A lane as reports, the simulator and tests see it.

use super::Lane;
use crate::gossip::{LaneCounters, LaneStatus, NodeId, Run};
use crate::time::Tick;

impl Lane {
    /// One look at the lane.
    pub fn status(&self, now: Tick) -> LaneStatus {
        let link_status = |id| {
            let (queue, lag) = self.broadcast.backlog(now, id);
            Some(self.links.get(id)?.status(now, &self.membership.health(now, id)?, queue, lag))
        };
        let (beacon, cluster_size) = self.membership.census();
        let mut status = LaneStatus {
            lane: self.index,
            ready: self.is_ready(),
            cut_off: self.is_cut_off(),
            beacon: format!("{beacon:08x}"),
            cluster_size,
            links: self.membership.neighbor_links().filter_map(link_status).collect(),
            open_links: self.links.count(),
            passive_peers: self.membership.passive_count(),
            ..LaneStatus::default()
        };
        self.broadcast.describe(now, &mut status);
        status
    }

    /// What the lane has counted.
    pub fn counters(&self) -> &LaneCounters {
        &self.cx.counters
    }

    /// Sends any frame to every neighbour, as a later release or a faulty peer might.
    #[doc(hidden)]
    pub fn send_raw_frame(&mut self, protocol: u8, body: &[u8]) {
        for id in self.membership.neighbor_links() {
            self.links.get_mut(id).into_iter().for_each(|link| link.channel.note(protocol, body));
            self.links.wake(id);
        }
    }

    /// Reads all that retention holds of every tree, with readers of its own.
    pub(crate) fn replay(&self, visit: impl FnMut(Run<'_>)) {
        self.broadcast.replay(self.cx.now, visit);
    }

    /// The ids of the neighbours and gateways.
    pub(crate) fn peers(&self) -> impl Iterator<Item = NodeId> {
        self.membership.neighbor_links().filter_map(|id| Some(self.links.get(id)?.peer.id))
    }

    /// The ids of the active view.
    pub(crate) fn active_view(&self) -> impl Iterator<Item = NodeId> {
        self.membership
            .active()
            .iter()
            .filter_map(|id| self.links.get(*id))
            .map(|link| link.peer.id)
    }
}

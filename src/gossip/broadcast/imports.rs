//! A leaf's side of following interest: telling its gateways what it wants, and knowing when they do it.
//!
//! What such a node imports is fit for itself alone, so it passes none of it on. While it has a
//! member that has no gateways of its own, it imports all that it may, and passes that on as usual.

use std::collections::BTreeSet;

use super::peers::{PeerIndex, Peers};
use super::scope::Shared;
use super::signal::Signal;
use super::streams::Streams;
use crate::gossip::Role;
use crate::gossip::context::Context;
use crate::gossip::wants::{Wanted, Wants};

/// A change that gateways have yet to confirm.
struct Round {
    awaited: Vec<PeerIndex>,
    rewinds: bool,
}

pub struct Imports {
    lane: u8,
    wants: Wants,
    /// What the gateways have been told, in which round, and whether they are to send only that.
    told: Wanted,
    rounds: u64,
    is_narrow: bool,
    round: Option<Round>,
    /// The streams that still hold frames from under an older filter, and where those end.
    stale: Vec<(u64, u64)>,
    /// The version of the wants that holds for all that the lane has and will get.
    pub version: u64,
    /// Whether the wants or the members may have changed.
    pub is_due: bool,
}

fn gateways(peers: &Peers) -> Vec<PeerIndex> {
    peers
        .indices()
        .filter(|index| peers.get(*index).is_some_and(|it| it.role == Role::Gateway))
        .collect()
}

impl Imports {
    pub fn new(lane: u8, wants: Wants) -> Self {
        let (told, rounds, round, stale, version) = Default::default();
        Self { lane, wants, told, rounds, is_narrow: true, round, stale, version, is_due: true }
    }

    /// Call it before anything is asked of the peer.
    pub fn add_peer(&mut self, cx: &mut Context, peers: &mut Peers, index: PeerIndex) {
        self.is_due = true;
        if !peers.is_member(index) {
            self.tell(cx, peers, index, &BTreeSet::new(), false);
        }
    }

    /// Takes a peer out of the round, since it has answered or gone. Returns whether frames that it
    /// sent before its answer must now be refused.
    pub fn excuse(&mut self, peer: PeerIndex, answered: Option<u64>) -> bool {
        self.is_due = true;
        let round = self.round.as_mut().filter(|_| answered.is_none_or(|it| it == self.rounds));
        round.is_some_and(|round| {
            round.awaited.extract_if(.., |it| *it == peer).count() > 0 && round.rewinds
        })
    }

    pub fn tick(&self, cx: &Context) {
        if self.lane == 0 {
            self.wants.sweep(cx.now);
        }
    }

    fn tell(
        &self,
        cx: &mut Context,
        peers: &mut Peers,
        to: PeerIndex,
        before: &BTreeSet<Vec<u8>>,
        rewinds: bool,
    ) {
        let after = &self.told.patterns;
        let dropped = before.difference(after).map(|it| (it, false));
        for (pattern, is_wanted) in dropped.chain(after.difference(before).map(|it| (it, true))) {
            peers.signal(cx, to, 0, &Signal::Import { pattern, is_wanted });
        }
        peers.signal(
            cx,
            to,
            0,
            &Signal::Sync { round: self.rounds, is_narrow: self.is_narrow, rewinds },
        );
    }

    pub fn poll(&mut self, cx: &mut Context, shared: &mut Shared, streams: &mut Streams) {
        self.finish_round(cx, shared, streams);
        if self.round.is_none() && std::mem::take(&mut self.is_due) {
            self.begin_round(cx, shared);
            self.finish_round(cx, shared, streams);
        }
    }

    fn begin_round(&mut self, cx: &mut Context, shared: &mut Shared) {
        let peers = &mut shared.peers;
        let is_narrow = peers
            .indices()
            .filter_map(|it| peers.get(it))
            .all(|it| it.role == Role::Gateway || it.follows);
        let wanted = self.wants.since(self.told.version);
        if wanted.is_none() && is_narrow == self.is_narrow {
            return;
        }
        let wants_past = wanted.as_ref().is_some_and(|it| it.rewinds > self.told.version);
        let rewinds = self.is_narrow && (wants_past || !is_narrow);
        let before = match wanted {
            Some(wanted) => std::mem::replace(&mut self.told, wanted).patterns,
            None => self.told.patterns.clone(),
        };
        (self.is_narrow, self.rounds) = (is_narrow, self.rounds + 1);
        shared.is_narrow |= is_narrow;
        let awaited = gateways(peers);
        awaited.iter().for_each(|peer| self.tell(cx, peers, *peer, &before, rewinds));
        self.round = Some(Round { awaited, rewinds });
    }

    fn finish_round(&mut self, cx: &mut Context, shared: &mut Shared, streams: &mut Streams) {
        if let Some(round) = self.round.take_if(|round| round.awaited.is_empty()) {
            self.wants.confirm(self.lane, self.told.version);
            if round.rewinds {
                let imported =
                    streams.iter().filter(|it| it.tag.home != shared.home && !it.tag.is_flood);
                self.stale = imported.map(|it| (it.tag.id, it.log.end())).collect();
            }
        }
        self.stale.retain(|(id, end)| {
            streams.by_id(*id).is_some_and(|it| !it.discard_before(&shared.retention, *end))
        });
        if !self.stale.is_empty() || self.round.is_some() {
            return;
        }
        self.version = self.told.version;
        if !self.is_narrow && std::mem::take(&mut shared.is_narrow) {
            let members =
                Vec::from_iter(shared.peers.indices().filter(|it| shared.peers.is_member(*it)));
            let home = shared.home;
            for stream in streams.iter_mut().filter(|it| it.tag.home != home) {
                let scope = &mut stream.scope(cx, shared);
                for peer in &members {
                    if stream.tag.is_flood {
                        stream.flood_to(scope, *peer)
                    } else {
                        stream.tree.tell(scope, *peer)
                    }
                }
            }
        }
    }
}

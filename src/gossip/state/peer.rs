//! One neighbour or gateway: the bytes to and from it, and the rounds of reconciliation with it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::message::{Kind, Message, Request};
use super::reconcile::Pull;
use super::table::Scope;
use crate::gossip::border::Border;
use crate::gossip::filter::Filter;
use crate::gossip::link::frame::protocol;
use crate::gossip::link::{Link, LinkId, MAX_CONTROL};
use crate::gossip::{NodeId, Role};
use crate::time::Tick;

/// A buffer that a large value has stretched beyond this is not kept.
const MAX_SPARE_BYTES: usize = 4 << 10;

/// Reconciliation of one table with one peer.
#[derive(Default)]
pub struct Rounds {
    /// What may come from the peer, and what may go to it.
    pub inward: Scope,
    pub outward: Scope,
    pub pull: Option<Pull>,
    /// When the next pull is wanted, and the earliest that it may be.
    wanted_at: Option<Tick>,
    pub rests_until: Tick,
    /// Whether a pull has been seen through.
    pub has_pulled: bool,
}

impl Rounds {
    pub fn want(&mut self, at: Tick) {
        self.wanted_at = Some(self.wanted_at.map_or(at, |wanted| wanted.min(at)));
    }

    /// Since when a pull has been due, if one is.
    pub fn due_since(&self, now: Tick) -> Option<Tick> {
        self.wanted_at.filter(|at| self.rests_until.max(*at) <= now && self.pull.is_none())
    }

    pub fn begin(&mut self, now: Tick) {
        (self.wanted_at, self.pull) = (None, Some(Pull::new(now)));
    }
}

pub struct Peer {
    pub link: LinkId,
    pub id: NodeId,
    pub role: Role,
    /// Its border, if it links under a grant.
    pub holder: Option<Arc<Border>>,
    pub home: u32,
    /// How far its wall clock is ahead of this node's clock, once it has said hello.
    pub epoch: Option<u64>,
    pub heard_at: Tick,
    pub is_accused: bool,
    /// How far it has been sent the journal.
    pub cursor: u64,
    pub rounds: [Rounds; 2],
    pub requests: VecDeque<(Kind, Request)>,
    /// Whether there may be something to send it.
    pub has_work: bool,
    /// Whether its stream has lost its meaning, so that the rest is ignored.
    pub is_broken: bool,
    /// The start of a message that is not all here.
    pub input: Vec<u8>,
    pub output: Vec<u8>,
    sent: usize,
}

impl Peer {
    /// `own` is this cluster's filter and home, and `its_home` the peer's.
    pub fn new(id: LinkId, link: &Link, own: (&Filter, u32), its_home: u32, cursor: u64) -> Self {
        let rounds = Kind::ALL.map(|kind| {
            let Some(border) = &link.border else { return Rounds::default() };
            // As with streams, a cluster passes on nothing of which it has only a part.
            let scope = |filter, is_partial: bool, home| Scope {
                filter: if kind == Kind::Values { filter } else { Filter::default() },
                home: is_partial.then_some(home),
                has_members: kind == Kind::Reserved,
            };
            let exports = border.grant.as_ref().map(|it| it.export.clone()).unwrap_or_default();
            let is_partial = border.is_grantor || border.is_follower || !own.0.takes_everything();
            Rounds {
                inward: scope(own.0.intersect(&exports), border.is_filtered(), its_home),
                outward: scope(border.outward.clone(), is_partial, own.1),
                ..Rounds::default()
            }
        });
        Self {
            link: id,
            id: link.peer.id,
            role: link.peer.role,
            holder: link.border.clone().filter(|border| border.grant.is_some()),
            home: its_home,
            epoch: None,
            heard_at: link.channel.heard_at().max(link.opened_at),
            is_accused: false,
            cursor,
            rounds,
            requests: VecDeque::new(),
            has_work: true,
            is_broken: false,
            input: Vec::new(),
            output: Vec::new(),
            sent: 0,
        }
    }

    pub fn send(&mut self, message: &Message<'_>) {
        message.write(&mut self.output);
        self.has_work = true;
    }

    pub fn unsent(&self) -> usize {
        self.output.len() - self.sent
    }

    /// Whether a pull from it is under way and has been answered lately.
    pub fn is_serving(&self, kind: Kind, now: Tick, patience: Duration) -> bool {
        self.rounds[kind as usize]
            .pull
            .as_ref()
            .is_some_and(|pull| now - pull.answered_at < patience)
    }

    /// Keeps the part of the input that follows the last whole message.
    pub fn keep_input(&mut self, mut input: Vec<u8>, rest: usize) {
        input.drain(..input.len() - rest);
        if input.len() <= MAX_SPARE_BYTES {
            input.shrink_to(MAX_SPARE_BYTES);
        }
        self.input = input;
    }

    /// Hands the link one frame, and returns its length.
    pub fn transmit(&mut self, link: &mut Link) -> usize {
        let len = self.unsent().min(MAX_CONTROL);
        link.channel.control.push(protocol::STATE, &self.output[self.sent..][..len]);
        self.sent += len;
        if self.unsent() < MAX_CONTROL {
            self.output.drain(..std::mem::take(&mut self.sent));
            if self.output.is_empty() {
                self.output.shrink_to(MAX_SPARE_BYTES);
            }
        }
        len
    }
}

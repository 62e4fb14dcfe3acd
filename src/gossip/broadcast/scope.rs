//! What all of a lane's streams share, and the view of it that one stream's parts act through.

use super::announce::Announcer;
use super::delivery::DeliveryQueue;
use super::pacer::Pacer;
use super::peers::{PeerIndex, Peers};
use super::retention::Retention;
use super::sieve::Sieve;
use super::signal::Signal;
use super::streams::{Slot, Timers};
use crate::gossip::NodeId;
use crate::gossip::context::Context;
use crate::gossip::replies::Token;

pub struct Shared {
    pub retention: Retention,
    pub peers: Peers,
    pub timers: Timers,
    pub announcer: Announcer,
    pub deliveries: DeliveryQueue,
    pub pacer: Pacer,
    /// A hash of this cluster's name, and whether the cluster imports only some subjects.
    pub home: u32,
    pub is_filtering: bool,
    /// Whether the node follows interest, and whether it may hold imports that were filtered so.
    pub follows: bool,
    pub is_narrow: bool,
    /// Whether the cluster should have other nodes, as of the last tick.
    pub expects_members: bool,
    /// There is one from the first peer that has a filter.
    pub sieve: Option<Box<Sieve>>,
    /// Whether frames wait at the validation hook, so that no peer is to blame for what is missing.
    pub is_held_up: bool,
}

impl Shared {
    /// What marks the reply subjects of a stream as it is delivered here, and what its subjects lose.
    #[inline]
    pub fn tokens(&self, tag: &Tag) -> (Option<Token>, Option<Token>) {
        (
            (tag.marks_replies && tag.home != self.home).then(|| Token::of(tag.home)),
            self.is_partial(tag).then(|| Token::of(self.home)),
        )
    }

    #[inline]
    pub fn is_partial(&self, tag: &Tag) -> bool {
        (self.is_filtering || tag.is_partial) && tag.home != self.home
    }
}

/// What a stream is.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Tag {
    /// Its place in the table, which is also its alias.
    pub slot: Slot,
    pub home: u32,
    pub is_flood: bool,
    pub is_own: bool,
    /// As in its [`Introduction`](super::signal::Introduction). These two may come to be set.
    pub is_partial: bool,
    pub marks_replies: bool,
    pub id: u64,
    pub origin: NodeId,
}

pub struct Scope<'a> {
    pub cx: &'a mut Context,
    pub shared: &'a mut Shared,
    pub tag: Tag,
}

impl Scope<'_> {
    pub fn signal(&mut self, to: PeerIndex, signal: Signal<'_>) {
        self.shared.peers.signal(self.cx, to, self.tag.id, &signal);
    }

    /// Whether this cluster has only the part of the stream that its filter lets in.
    pub fn is_partial(&self) -> bool {
        self.shared.is_partial(&self.tag)
    }

    /// A cluster passes on nothing of which it has only a part, and that includes what a grant has
    /// let in, if it is to go back. Under a grant it passes on only its own.
    pub fn may_export(&self, to: PeerIndex) -> bool {
        let Some(peer) = self.shared.peers.get(to) else { return false };
        if peer.border.is_none() && self.shared.follows && self.tag.home != self.shared.home {
            return !self.shared.is_narrow && !peer.follows;
        }
        peer.border.as_ref().is_none_or(|border| {
            let is_return = border.grant.is_some() && self.tag.home == border.home;
            let is_transit = border.is_grantor && self.tag.home != self.shared.home;
            !(self.is_partial() || is_return || is_transit)
        })
    }
}

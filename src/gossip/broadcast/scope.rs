//! What all of a lane's streams share, and the view of it that one stream's parts act through.

use super::announce::Announcer;
use super::delivery::DeliveryQueue;
use super::pacer::Pacer;
use super::peers::{PeerIndex, Peers};
use super::retention::Retention;
use super::signal::Signal;
use super::streams::{Slot, Timers};
use crate::gossip::NodeId;
use crate::gossip::context::Context;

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
    /// Whether frames wait at the validation hook, so that no peer is to blame for what is missing.
    pub is_held_up: bool,
}

/// What never changes about a stream.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Tag {
    /// Its place in the table, which is also its alias.
    pub slot: Slot,
    pub home: u32,
    pub is_flood: bool,
    pub is_own: bool,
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
        self.shared.is_filtering && self.tag.home != self.shared.home
    }

    /// A cluster passes on nothing of which it has only a part.
    pub fn may_export(&self, to: PeerIndex) -> bool {
        self.shared.peers.is_member(to)
            || (self.shared.peers.get(to).is_some() && !self.is_partial())
    }
}

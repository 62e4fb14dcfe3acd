//! A job that cannot be given to a member at once.

use smallvec::SmallVec;

use super::ids::{GroupId, Pool};
use crate::gossip::{Message, Messages, NodeId, Position};

pub(super) struct Job {
    pub group: GroupId,
    pub origin: NodeId,
    pub position: Option<Position>,
    /// The service that is to have it, if it stays on this shard.
    pub service: u8,
    /// The pools that have had no member for it.
    pub tried: SmallVec<[Pool; 2]>,
    record: Vec<u8>,
}

impl Job {
    pub fn new(offer: &Offer<'_>, service: u8, tried: impl Iterator<Item = Pool>) -> Self {
        let Offer { group, origin, position, message } = *offer;
        let mut record = Vec::with_capacity(message.record_len(true));
        message.write_record(true, &mut record);
        Self { group, origin, position, service, tried: tried.collect(), record }
    }

    pub fn size(&self) -> usize {
        self.record.len() + size_of::<Self>()
    }

    pub fn message(&self) -> Message<'_> {
        Messages::new(&self.record, 0).next().unwrap_or_default()
    }
}

/// A message that is for one member of a group.
#[derive(Clone, Copy)]
pub struct Offer<'a> {
    /// The group.
    pub group: GroupId,
    /// The node that published it, or that has handed it on.
    pub origin: NodeId,
    /// Its place in that node's stream, unless that is this node.
    pub position: Option<Position>,
    /// The message.
    pub message: &'a Message<'a>,
}

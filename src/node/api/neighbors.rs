//! Turns the events of all the node's lanes into one event for each peer that comes or goes.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use crossbeam::channel::{self, Receiver, Sender};

use crate::gossip::{DownReason, NodeId, Peer};
use crate::io::Waker;

/// Every shard reads its queue in every turn, so only a stuck one lets it fill.
const QUEUE_CAPACITY: usize = 8192;

/// A peer came up, or went down for a reason.
#[derive(Clone)]
pub(super) struct Change {
    pub peer: Peer,
    pub down: Option<DownReason>,
}

type LaneChange = Box<(u8, Change)>;

/// One shard's view of the whole node's neighbours.
pub(super) struct Neighbors {
    shards: Vec<(Sender<LaneChange>, Waker)>,
    queue: Receiver<LaneChange>,
    /// Each peer, with a bit for each lane that links to it.
    linked: BTreeMap<NodeId, (Peer, u64)>,
}

impl Neighbors {
    pub fn for_shards(wakers: &[Waker]) -> Vec<Self> {
        let (senders, queues): (Vec<_>, Vec<_>) =
            wakers.iter().map(|_| channel::bounded(QUEUE_CAPACITY)).unzip();
        let shards: Vec<_> = senders.into_iter().zip(wakers.iter().cloned()).collect();
        let view = |queue| Self { shards: shards.clone(), queue, linked: BTreeMap::new() };
        queues.into_iter().map(view).collect()
    }

    /// Tells every shard of a change on one of this shard's lanes. Returns how many had no room.
    pub fn announce(&self, lane: u8, change: &Change) -> u64 {
        let mut dropped = 0;
        for (sender, waker) in &self.shards {
            dropped += u64::from(sender.try_send(Box::new((lane, change.clone()))).is_err());
            waker.wake();
        }
        dropped
    }

    /// The next change of the node as a whole.
    pub fn poll(&mut self) -> Option<Change> {
        loop {
            let (lane, change) = *self.queue.try_recv().ok()?;
            match (self.linked.entry(change.peer.id), change.down) {
                (Entry::Vacant(entry), None) => {
                    entry.insert((change.peer.clone(), 1 << lane));
                    return Some(change);
                }
                (Entry::Occupied(mut entry), None) => entry.get_mut().1 |= 1 << lane,
                (Entry::Occupied(entry), Some(_)) if entry.get().1 == 1 << lane => {
                    entry.remove();
                    return Some(change);
                }
                (Entry::Occupied(mut entry), Some(_)) => entry.get_mut().1 &= !(1 << lane),
                (Entry::Vacant(_), Some(_)) => {}
            }
        }
    }

    /// The changes that lead from no neighbours to the present ones.
    pub fn present(&self) -> impl Iterator<Item = Change> {
        self.linked.values().map(|(peer, _)| Change { peer: peer.clone(), down: None })
    }
}

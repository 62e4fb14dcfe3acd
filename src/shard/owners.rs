//! Who gets the events of each socket, listener and stream of a shard.

use super::service::LaneSlot;
use crate::gossip::StreamKey;
use crate::io::StreamId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Owner {
    /// A gossip connection that has not named its lane yet.
    Greeter,
    Lane(LaneSlot, StreamKey),
    Service(u8),
}

/// In `sockets` and `listeners`, which go by id, `None` stands for gossip.
#[derive(Default)]
pub(super) struct Owners {
    pub sockets: Vec<Option<u8>>,
    pub listeners: Vec<Option<u8>>,
    streams: Vec<Owner>,
}

impl Owners {
    /// Closed streams raise no events, so an entry is only ever overwritten.
    pub fn set(&mut self, stream: StreamId, owner: Owner) {
        if self.streams.len() <= stream.index() {
            self.streams.resize(stream.index() + 1, owner);
        }
        self.streams[stream.index()] = owner;
    }

    #[inline]
    pub fn get(&self, stream: StreamId) -> Owner {
        self.streams[stream.index()]
    }
}

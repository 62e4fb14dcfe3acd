//! Streams, and the table of them. A stream is what one node publishes on one lane in one life.

use std::ops::{Index, IndexMut};
use std::time::Duration;

use hashbrown::HashMap;
use smallvec::SmallVec;

use super::peers::PeerIndex;
use super::repair::Repair;
use super::signal::{Mark, Way};
use super::throttle::Lag;
use super::window::Window;
use crate::gossip::NodeId;
use crate::time::Tick;

/// A stream's place in the table.
pub type Slot = u32;

/// How far down a queue of streams to fetch ahead.
pub const LOOK_AHEAD: usize = 8;

/// Where one stream stands with one peer.
#[derive(Clone, Copy, Default)]
pub struct Edge {
    /// The next frame to send, while `is_eager`.
    pub cursor: u64,
    /// How far the peer has said that it has the stream, and by what way.
    pub their_end: u64,
    pub their_way: Way,
    pub lag: Lag,
    /// Frames before the cursor that the peer's filter left out, of which it has not been told.
    pub untold: u8,
    pub is_eager: bool,
    /// Whether the stream is in the peer's ready list, and in its list of announcements.
    pub is_ready: bool,
    pub is_announcing: bool,
}

/// A head that was announced, and is awaited from the parent.
#[derive(Clone, Copy)]
pub struct Awaited {
    pub end: u64,
    /// How far the stream had come when the wait was last extended.
    pub progress: u64,
    pub extensions: u8,
    pub until: Tick,
}

/// The fields that every frame touches come first, in as few cache lines as they fit.
#[repr(C, align(64))]
pub struct Stream {
    pub window: Window,
    /// The latest start of a message that is known to exist.
    pub head: Mark,
    /// The next frame and message to deliver. A flood does not use it.
    pub next: Mark,
    pub forget_at: Tick,
    pub origin: NodeId,
    pub home: u32,
    /// The peer that sends this stream eagerly. For a flood, the last that brought something new.
    pub parent: Option<PeerIndex>,
    pub way: Way,
    is_forgotten: bool,
    pub is_flood: bool,
    pub is_own: bool,
    pub is_deliverable: bool,
    /// Whether delivery has passed the first piece of a message and not yet its last.
    pub is_assembling: bool,
    /// Whether delivery has passed frames that it never had, and has yet to report the gap.
    pub has_skipped: bool,
    /// Whether the neighbours are still to be introduced, which waits until there is a parent.
    pub is_unspread: bool,
    /// Whether the parent was changed after a stall, so the next frame is news to the neighbours.
    pub is_healing: bool,
    /// By peer. It is extended when a peer first matters.
    pub edges: SmallVec<[Edge; 5]>,

    pub id: u64,
    /// When this node learned of the stream, and how old it was then.
    pub learned: (Tick, Duration),
    pub awaited: Option<Awaited>,
    /// After a stall, a better way is believed only from this time, and from a peer that has come
    /// this far: that proves the way alive.
    pub wary_until: (Tick, u64),
    /// When to look at the first hole, if there is one.
    pub repair_at: Tick,
    pub repair: Option<Box<Repair>>,
    /// The stream's earliest entry in the timer queue.
    pub timer: Tick,
    pub delivery_lag: Lag,
    /// When each kind of hint last passed upstream.
    pub hinted_at: [Tick; 3],
}

impl Stream {
    pub fn new(now: Tick, id: u64, origin: NodeId, home: u32, start: Mark, is_flood: bool) -> Self {
        Self {
            id,
            window: Window::new(start.seq, is_flood),
            edges: SmallVec::new(),
            head: start,
            next: if is_flood { Mark::default() } else { start },
            forget_at: Tick::NEVER,
            origin,
            parent: None,
            way: Way::default(),
            is_flood,
            is_forgotten: false,
            is_own: false,
            is_deliverable: false,
            is_assembling: false,
            has_skipped: false,
            is_unspread: false,
            is_healing: false,
            home,
            learned: (now, Duration::ZERO),
            awaited: None,
            wary_until: (Tick::ZERO, 0),
            repair_at: Tick::NEVER,
            repair: None,
            timer: Tick::NEVER,
            delivery_lag: Lag::default(),
            hinted_at: [Tick::ZERO; 3],
        }
    }

    #[inline]
    pub fn edge(&mut self, peer: PeerIndex) -> &mut Edge {
        if self.edges.len() <= peer.index() {
            self.edges.resize(peer.index() + 1, Edge::default());
        }
        &mut self.edges[peer.index()]
    }

    /// The peers that have said they are past `seq`.
    pub fn holders(&self, seq: u64) -> impl Iterator<Item = (PeerIndex, &Edge)> {
        let edges =
            self.edges.iter().enumerate().map(|(index, edge)| (PeerIndex(index as u16), edge));
        edges.filter(move |(_, edge)| edge.their_end > seq)
    }
}

#[derive(Default)]
pub struct Streams {
    /// An `Option` would keep its tag among the cold fields, and cost each frame a cache miss.
    slots: Vec<Stream>,
    free: Vec<Slot>,
    /// Only ever probed, never walked, so its random order cannot steer a simulation.
    by_id: HashMap<u64, Slot, ahash::RandomState>,
}

impl Streams {
    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    #[inline]
    pub fn outgrows_cache(&self) -> bool {
        self.slots.len() > 256
    }

    /// Fetches a stream whose turn is coming.
    #[inline]
    pub fn look_ahead(&self, slot: Option<Slot>) {
        if let Some(stream) = slot.and_then(|slot| self.slots.get(slot as usize)) {
            crate::io::prefetch(stream, std::mem::offset_of!(Stream, id).div_ceil(64));
        }
    }

    /// One more than the highest slot in use.
    pub fn end(&self) -> Slot {
        self.slots.len() as Slot
    }

    #[inline]
    pub fn find(&self, id: u64) -> Option<Slot> {
        self.by_id.get(&id).copied()
    }

    /// The stream in a slot that was noted earlier, and may have been emptied or refilled since.
    #[inline]
    pub fn get_mut(&mut self, slot: Slot) -> Option<&mut Stream> {
        self.slots.get_mut(slot as usize).filter(|stream| !stream.is_forgotten)
    }

    #[inline]
    pub fn get(&self, slot: Slot) -> Option<&Stream> {
        self.slots.get(slot as usize).filter(|stream| !stream.is_forgotten)
    }

    pub fn insert(&mut self, stream: Stream) -> Slot {
        let slot = self.free.pop().unwrap_or(self.end());
        self.by_id.insert(stream.id, slot);
        match self.slots.get_mut(slot as usize) {
            Some(place) => *place = stream,
            None => self.slots.push(stream),
        }
        slot
    }

    pub fn remove(&mut self, slot: Slot) {
        let blank = Stream::new(Tick::ZERO, 0, NodeId::default(), 0, Mark::default(), false);
        let stream = std::mem::replace(&mut self[slot], Stream { is_forgotten: true, ..blank });
        self.by_id.remove(&stream.id);
        self.free.push(slot);
    }
}

impl Index<Slot> for Streams {
    type Output = Stream;

    #[inline]
    fn index(&self, slot: Slot) -> &Stream {
        &self.slots[slot as usize]
    }
}

impl IndexMut<Slot> for Streams {
    #[inline]
    fn index_mut(&mut self, slot: Slot) -> &mut Stream {
        &mut self.slots[slot as usize]
    }
}

//! Reading retention from another thread: what a subscriber orders of each lane, and what it gets.

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use hashbrown::HashMap;

use super::NodeId;
use super::batch::Batch;
pub(crate) use super::broadcast::Birth;
use super::doorbell::Doorbells;
use super::state::{Wake, lock};
use crate::time::Tick;

/// How far a subscriber has come in one stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Bookmark {
    pub lane: u8,
    /// The first message that it has not passed.
    pub number: u64,
    /// A time by which those before it had been published.
    pub active_at: Birth,
    /// Whether the number is only a peer's word. It then counts a gap, but hides no message.
    pub is_hearsay: bool,
    /// Whether the stream has carried subjects that the subscriber may want.
    pub is_relevant: bool,
    /// Whether nothing is known to follow.
    pub is_at_end: bool,
}

/// By stream.
pub(crate) type Bookmarks = HashMap<u64, Bookmark, ahash::RandomState>;

/// What a subscriber asks of one lane.
pub(crate) struct Order {
    pub pattern: Box<[u8]>,
    pub bookmarks: Bookmarks,
    /// Where streams without a bookmark begin.
    pub since: Birth,
    /// The node that gave out the bookmarks, and when.
    pub issue: Option<(NodeId, Birth)>,
    /// Whether it wants only to know where each stream begins.
    pub is_survey: bool,
    pub not_before: Tick,
    /// The version of the node's wants that must be in force first.
    pub wants: u64,
    /// Whether a record with this routing field is for queue groups alone.
    pub is_hidden: fn(&[u8]) -> bool,
}

/// What a lane knows of the past that an [`Order`] refers to.
#[derive(Clone, Copy, Default)]
pub(crate) struct Admission {
    /// Whether some node of the cluster has been running at every moment since the issue.
    pub is_continuous: bool,
    /// Whether it knows the issuer or any of the streams, or has no means to.
    pub is_familiar: bool,
    /// Whether a relevant stream is unknown.
    pub lacks_stream: bool,
    /// Whether the node has had time to hear of every stream.
    pub is_settled: bool,
}

/// What one lane has read since the subscriber last took it.
#[derive(Default)]
pub(crate) struct Tray {
    pub batch: Batch,
    pub has_keys: bool,
    /// They hold once the batch has been read.
    pub bookmarks: Bookmarks,
    pub admission: Option<Admission>,
    /// Whether there was more to read or to fetch.
    pub is_behind: bool,
    /// Whether a filter merges the frames of some stream, and so blurs their times.
    pub is_partial: bool,
    /// Whether the lane waits for room.
    pub is_full: bool,
}

/// A subscriber's trays. The lanes read for it for as long as it holds them.
pub(crate) struct Trays {
    by_lane: Box<[Mutex<Tray>]>,
    /// A bit for each lane whose tray has changed.
    filled: AtomicU64,
    wake: Wake,
}

impl Trays {
    pub fn lock(&self, lane: u8) -> MutexGuard<'_, Tray> {
        lock(&self.by_lane[usize::from(lane)])
    }

    /// Progress alone is worth no wake-up.
    pub fn announce(&self, lane: u8, is_urgent: bool) {
        self.filled.fetch_or(1 << lane, Ordering::AcqRel);
        if is_urgent {
            (self.wake)();
        }
    }

    #[inline]
    pub fn has_news(&self) -> bool {
        self.filled.load(Ordering::Acquire) != 0
    }

    pub fn take_news(&self) -> u64 {
        self.filled.swap(0, Ordering::AcqRel)
    }
}

pub(super) type Placed = (Order, Weak<Trays>);

/// A node's retention, as other threads reach it. Clones share it.
#[derive(Clone)]
pub(crate) struct Archive {
    orders: Arc<[Mutex<Vec<Placed>>]>,
    is_closed: Arc<AtomicBool>,
    pub bells: Doorbells,
}

impl Archive {
    pub(super) fn new(lanes: u8) -> Self {
        let orders = (0..lanes).map(|_| Mutex::default()).collect();
        Self { orders, is_closed: Arc::default(), bells: Doorbells::default() }
    }

    /// Gives each lane its order.
    pub fn open(&self, wake: Wake, mut order: impl FnMut(u8) -> Order) -> Arc<Trays> {
        let by_lane = self.orders.iter().map(|_| Mutex::default()).collect();
        let trays = Arc::new(Trays { by_lane, filled: AtomicU64::new(0), wake });
        for (lane, orders) in (0..).zip(&*self.orders) {
            lock(orders).push((order(lane), Arc::downgrade(&trays)));
            self.bells.ring(lane);
        }
        trays
    }

    /// Whether the node has stopped.
    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::Acquire)
    }

    pub(super) fn close(&self) {
        self.is_closed.store(true, Ordering::Release);
    }

    pub(super) fn take_orders(&self, lane: u8) -> Vec<Placed> {
        std::mem::take(&mut lock(&self.orders[usize::from(lane)]))
    }
}

impl fmt::Debug for Archive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Archive").finish_non_exhaustive()
    }
}

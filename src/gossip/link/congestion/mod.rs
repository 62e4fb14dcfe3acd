//! How fast a link may send, and how much it may have in flight.
//!
//! The links of all lanes to one peer cross the same [`Bottleneck`], so they share one model of it
//! and one pacer. Each link draws its credit from there a millisecond's worth at a time, in turn.

mod loss;
mod model;
mod pacer;
mod share;
mod step;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use self::model::Model;
use self::share::Sharers;
pub use self::step::Sample;
use super::packet::BASE_SIZE;
use crate::gossip::NodeId;
use crate::time::Tick;

const MIN_WINDOW: usize = 4 * BASE_SIZE;

/// The line to one peer, as all lanes know it. It is locked once for each burst and each
/// acknowledgement.
#[derive(Clone, Debug)]
pub struct Bottleneck(Arc<Mutex<Model>>);

type Path = (NodeId, Option<usize>);

/// A node's lines to its peers, by peer and cap. Clones are the same table.
#[derive(Clone, Debug, Default)]
pub struct Bottlenecks {
    by_peer: Arc<Mutex<BTreeMap<Path, Bottleneck>>>,
    sharers: Sharers,
}

impl Bottlenecks {
    /// `cap` is the most bytes a second that are allowed.
    pub fn get(&self, peer: NodeId, cap: Option<usize>) -> Bottleneck {
        let mut all = self.by_peer.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|_, bottleneck| Arc::strong_count(&bottleneck.0) > 1);
        let new = || Bottleneck(Arc::new(Mutex::new(Model::new(cap, self.sharers.clone()))));
        all.entry((peer, cap)).or_insert_with(new).clone()
    }
}

impl Bottleneck {
    fn model(&self) -> MutexGuard<'_, Model> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One link's share of a bottleneck.
pub struct Congestion {
    bottleneck: Bottleneck,
    /// What the peer's socket holds, and so the largest burst.
    peer_buffer: usize,
    /// What the peer allows in flight.
    limit: usize,
    window: usize,
    /// Bytes that may be sent from `credit_at` on.
    credit: isize,
    credit_at: Tick,
    is_filling: bool,
    repairable_loss: f64,
}

impl Congestion {
    pub fn new(bottleneck: Bottleneck, limit: usize, peer_buffer: usize) -> Self {
        let peer_buffer = peer_buffer.max(MIN_WINDOW);
        let window = model::INITIAL_WINDOW;
        Self {
            bottleneck,
            peer_buffer,
            limit,
            window,
            credit: MIN_WINDOW as isize,
            credit_at: Tick::ZERO,
            is_filling: false,
            repairable_loss: 0.0,
        }
    }

    #[inline]
    pub fn window(&self) -> usize {
        self.window.min(self.limit).max(MIN_WINDOW)
    }

    pub fn set_limit(&mut self, limit: usize) {
        self.limit = limit;
    }

    /// When the pacer lets the next packet go.
    #[inline]
    pub fn resume_at(&self) -> Tick {
        self.credit_at
    }

    /// Whether the links use so much of their rate that the model needs frequent samples.
    #[inline]
    pub fn is_filling(&self) -> bool {
        self.is_filling
    }

    /// The share of packets that the line may lose at random. It is zero for a clean line, and
    /// while the links are so near the line's rate that nothing could be added to make up for it.
    #[inline]
    pub fn repairable_loss(&self) -> f64 {
        self.repairable_loss
    }

    /// The next credit is drawn as soon as the last is spent, so a link that sends little has its
    /// turn behind it by the time that it needs it.
    #[inline]
    pub fn sent(&mut self, now: Tick, len: usize) {
        self.credit -= len as isize;
        if self.credit <= 0 {
            self.draw_credit(now);
        }
    }

    fn draw_credit(&mut self, now: Tick) {
        let debt = self.credit.unsigned_abs();
        let (at, bytes) = self.bottleneck.model().grant(now, debt, self.peer_buffer);
        (self.credit_at, self.credit) = (at, bytes as isize);
        self.is_filling |= at > now;
    }

    pub fn acked(&mut self, now: Tick, bytes: usize, sample: Option<Sample>) {
        let mut model = self.bottleneck.model();
        model.acked(now, bytes, sample);
        self.window = model.window(now, self.peer_buffer);
        self.is_filling = model.is_filling();
        self.repairable_loss = model.repairable_loss(now);
    }

    pub fn lost(&mut self, sent_at: Tick, len: usize) {
        self.bottleneck.model().count_loss(sent_at, len as f64);
    }

    /// Takes back the loss of a packet that was only late.
    pub fn found(&mut self, sent_at: Tick, len: usize) {
        self.bottleneck.model().count_loss(sent_at, -(len as f64));
    }
}

/// The time that `bytes` take at `rate` bytes a second.
fn time_for(bytes: usize, rate: f64) -> Duration {
    Duration::from_nanos((bytes as f64 * 1e9 / rate) as u64)
}

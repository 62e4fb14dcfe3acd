//! Carries deliveries from the shard where they arise to every shard that has subscribers.
//!
//! A shard fills one batch and lends it to each of the others through a ring for that pair. It has
//! only so many batches to lend, so a shard that falls behind holds the rest back, and nothing is lost.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering, fence};
use std::time::Instant;

use crossbeam::utils::CachePadded;
use rtrb::{Consumer, Producer, RingBuffer};

use crate::gossip::batch::Batch;
use crate::io::{Spares, Waker};

/// A batch is sent at the end of a turn, or when it reaches this size.
const BATCH_BYTES: usize = 64 << 10;
/// The most batches that a shard has out at once.
pub(super) const MAX_LENT: usize = 64;
/// No further batch is lent while this many bytes are out.
const MAX_LENT_BYTES: usize = 4 << 20;

struct Shared {
    /// A bit for each shard that has subscribers.
    subscribed: CachePadded<AtomicU64>,
    /// Whether each shard waits for a batch to come back.
    is_starved: Vec<CachePadded<AtomicBool>>,
    wakers: Vec<Waker>,
}

/// One shard's end of the bus.
pub(super) struct Port {
    shard: usize,
    shared: Arc<Shared>,
    outgoing: Vec<Producer<Arc<Batch>>>,
    incoming: Vec<Consumer<Arc<Batch>>>,
    open: Batch,
    /// Whether the open batch holds something for this shard's own services.
    is_open_for_self: bool,
    lent: VecDeque<Arc<Batch>>,
    lent_bytes: usize,
    /// Batches that have come back. Their memory is kept apart, or large messages would in time
    /// stretch every one.
    spare: Vec<Arc<Batch>>,
    buffers: Spares,
}

/// Joins at most 64 shards.
pub(super) fn ports(wakers: &[Waker]) -> Vec<Port> {
    let shared = Arc::new(Shared {
        subscribed: CachePadded::default(),
        is_starved: wakers.iter().map(|_| CachePadded::default()).collect(),
        wakers: wakers.to_vec(),
    });
    let port = |shard| Port {
        shard,
        shared: shared.clone(),
        outgoing: Vec::new(),
        incoming: Vec::new(),
        open: Batch::default(),
        is_open_for_self: false,
        lent: VecDeque::with_capacity(MAX_LENT),
        lent_bytes: 0,
        spare: Vec::with_capacity(MAX_LENT),
        buffers: Spares::default(),
    };
    let mut ports: Vec<Port> = (0..wakers.len()).map(port).collect();
    for from in 0..ports.len() {
        for to in 0..ports.len() {
            let (producer, consumer) = RingBuffer::new(MAX_LENT);
            ports[from].outgoing.push(producer);
            ports[to].incoming.push(consumer);
        }
    }
    ports
}

impl Port {
    pub fn wakers(&self) -> &[Waker] {
        &self.shared.wakers
    }

    pub fn set_subscribed(&self, is_subscribed: bool) {
        if is_subscribed {
            self.shared.subscribed.fetch_or(1 << self.shard, Ordering::SeqCst);
        } else {
            self.shared.subscribed.fetch_and(!(1 << self.shard), Ordering::SeqCst);
        }
    }

    /// Whether there is any other shard.
    #[inline]
    pub fn is_shared(&self) -> bool {
        self.outgoing.len() > 1
    }

    /// Whether any other shard has subscribers.
    #[inline]
    pub fn has_audience(&self) -> bool {
        self.audience() != 0
    }

    #[inline]
    fn audience(&self) -> u64 {
        self.shared.subscribed.load(Ordering::Acquire) & !(1 << self.shard)
    }

    /// Whether the open batch takes more. If not, the shard is woken once it does.
    #[inline]
    pub fn has_room(&mut self) -> bool {
        self.open.size() < BATCH_BYTES || self.flush()
    }

    /// The batch to add to, after [`Port::has_room`]. `for_self` has it come back to this shard too.
    #[inline]
    pub fn open(&mut self, for_self: bool) -> &mut Batch {
        self.is_open_for_self |= for_self;
        &mut self.open
    }

    /// Sends the open batch. Returns false if it must wait for others to come back.
    pub fn flush(&mut self) -> bool {
        self.buffers.review(Instant::now);
        if self.open.is_empty() {
            return true;
        }
        if !self.reclaim() {
            self.shared.is_starved[self.shard].store(true, Ordering::Relaxed);
            // Pairs with the fence in `give_back`: either this sees the batch, or that sees the flag.
            fence(Ordering::SeqCst);
            if !self.reclaim() {
                return false;
            }
        }
        let mut batch = self.spare.pop().unwrap_or_default();
        let content = Arc::get_mut(&mut batch).expect("a spare batch is not shared");
        content.exchange_buffer(self.buffers.take());
        std::mem::swap(content, &mut self.open);
        let for_self = u64::from(std::mem::take(&mut self.is_open_for_self)) << self.shard;
        // A shard must know which retained writes have passed it, for its next subscriber's sake.
        let others = if batch.last_write.is_some() { !(1 << self.shard) } else { self.audience() };
        let audience = others | for_self;
        for (shard, ring) in self.outgoing.iter_mut().enumerate() {
            if audience & (1 << shard) != 0 {
                let is_pushed = ring.push(batch.clone()).is_ok();
                debug_assert!(is_pushed, "a ring holds every batch that can be lent");
                self.shared.wakers[shard].wake();
            }
        }
        self.lent_bytes += batch.size();
        self.lent.push_back(batch);
        true
    }

    /// Takes back the batches that everyone has read. Returns whether another may be lent.
    fn reclaim(&mut self) -> bool {
        while let Some(batch) = self.lent.front_mut().and_then(Arc::get_mut) {
            self.lent_bytes -= batch.size();
            self.buffers.note_need(batch.size());
            self.buffers.give(batch.exchange_buffer(Vec::new()));
            self.spare.extend(self.lent.pop_front());
        }
        self.lent.len() < MAX_LENT && self.lent_bytes < MAX_LENT_BYTES
    }

    /// The next batch from shard `from`. Hand it to [`Port::give_back`] afterwards.
    pub fn receive(&mut self, from: usize) -> Option<Arc<Batch>> {
        self.incoming[from].pop().ok()
    }

    pub fn give_back(&self, from: usize, batch: Arc<Batch>) {
        drop(batch);
        fence(Ordering::SeqCst);
        let is_starved = &self.shared.is_starved[from];
        if is_starved.load(Ordering::Relaxed) && is_starved.swap(false, Ordering::Relaxed) {
            self.shared.wakers[from].wake();
        }
    }

    /// The batches that wait to be received from shard `from`.
    pub fn waiting(&self, from: usize) -> usize {
        self.incoming[from].slots()
    }

    pub fn has_input(&self) -> bool {
        self.incoming.iter().any(|ring| !ring.is_empty())
    }

    /// This shard's batches that are not yet read everywhere.
    pub fn backlog(&mut self) -> usize {
        self.reclaim();
        self.lent.len() + usize::from(!self.open.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gossip::{Delivery, Message, NodeId};
    use crate::io::{Config, Setup};

    fn three_ports() -> [Port; 3] {
        let wakers = [(); 3].map(|()| Setup::new(&Config::default()).unwrap().waker());
        ports(&wakers).try_into().ok().unwrap()
    }

    /// Sends numbered messages until the bus is full, and returns the next number.
    fn fill(port: &mut Port, mut number: u64, size: usize) -> u64 {
        while port.has_room() {
            let payload = number.to_le_bytes().repeat(size / 8);
            port.open(false).push_message(NodeId::default(), None, &Message::new("a", &payload), 0);
            number += 1;
        }
        number
    }

    fn read(port: &mut Port, numbers: &mut Vec<u64>) {
        while let Some(batch) = port.receive(0) {
            for (delivery, _) in batch.iter() {
                let Delivery::Run(run) = delivery else { panic!("no gap was sent") };
                numbers.extend(
                    run.messages().map(|it| u64::from_le_bytes(*it.payload.first_chunk().unwrap())),
                );
            }
            port.give_back(0, batch);
        }
    }

    #[test]
    fn the_slowest_reader_holds_the_sender_back_within_a_cap_and_nothing_is_lost() {
        for size in [64, 1 << 20] {
            let [mut sender, mut quick, mut slow] = three_ports();
            quick.set_subscribed(true);
            slow.set_subscribed(true);
            let (mut at_quick, mut at_slow) = (Vec::new(), Vec::new());
            let first = fill(&mut sender, 0, size);
            assert!(first as usize * size <= MAX_LENT_BYTES + 2 * size.max(BATCH_BYTES));
            read(&mut quick, &mut at_quick);
            assert_eq!(fill(&mut sender, first, size), first);
            read(&mut slow, &mut at_slow);
            let total = fill(&mut sender, first, size);
            assert!(total > first);
            while sender.backlog() > 0 {
                sender.flush();
                read(&mut quick, &mut at_quick);
                read(&mut slow, &mut at_slow);
            }
            assert!(at_quick.into_iter().eq(0..total) && at_slow.into_iter().eq(0..total));
        }
    }

    #[test]
    fn a_shard_without_subscribers_gets_nothing() {
        let [mut sender, listener, relay] = three_ports();
        sender.set_subscribed(true);
        assert!(!sender.has_audience());
        listener.set_subscribed(true);
        fill(&mut sender, 0, 64);
        assert_eq!([&sender, &listener, &relay].map(Port::has_input), [false, true, false]);
    }
}

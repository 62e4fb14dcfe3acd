//! What the subscribers have received, and the payload format that lets them check it.

use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use hdrhistogram::Histogram;
use nix::time::ClockId;
use tokio::sync::Notify;

pub(crate) const SUBSCRIBERS: usize = 3;

/// A run that delivers nothing for this long has lost messages.
const STALL: Duration = Duration::from_secs(10);

/// The start of every payload.
#[derive(Clone, Copy)]
pub(crate) struct Stamp {
    /// Counts from 1. Probes, which test the path and may be lost, count down from -1.
    pub sequence: i64,
    /// When the message was due to be sent, if its latency is wanted.
    pub due_ns: Option<u64>,
}

impl Stamp {
    pub const BYTES: usize = 16;

    pub fn write(self, payload: &mut [u8]) {
        payload[..8].copy_from_slice(&self.sequence.to_le_bytes());
        payload[8..Self::BYTES].copy_from_slice(&self.due_ns.unwrap_or(0).to_le_bytes());
    }

    fn read(payload: &[u8]) -> Option<Self> {
        let (sequence, rest) = payload.split_first_chunk()?;
        let due_ns = u64::from_le_bytes(*rest.first_chunk()?);
        Some(Self {
            sequence: i64::from_le_bytes(*sequence),
            due_ns: (due_ns != 0).then_some(due_ns),
        })
    }
}

pub(crate) fn now_ns() -> u64 {
    Duration::from(ClockId::CLOCK_MONOTONIC.now().expect("Linux has a monotonic clock")).as_nanos()
        as u64
}

#[derive(Default)]
struct Inbox {
    probes: AtomicU64,
    messages: AtomicU64,
    sequence_sum: AtomicU64,
}

pub(crate) struct Tally {
    inboxes: [Inbox; SUBSCRIBERS],
    awaited: AtomicU64,
    progress: Notify,
    latencies_ns: Mutex<Histogram<u64>>,
}

impl Tally {
    pub fn new() -> Result<Self> {
        Ok(Self {
            inboxes: Default::default(),
            awaited: AtomicU64::new(0),
            progress: Notify::new(),
            latencies_ns: Mutex::new(Histogram::new_with_max(STALL.as_nanos() as u64, 3)?),
        })
    }

    pub fn receive(&self, subscriber: usize, payload: &[u8]) {
        let inbox = &self.inboxes[subscriber];
        let Some(stamp) = Stamp::read(payload) else { return };
        if stamp.sequence < 0 {
            inbox.probes.fetch_add(1, Relaxed);
            return;
        }
        if let Some(due_ns) = stamp.due_ns {
            self.latencies_ns
                .lock()
                .expect("no holder panics")
                .saturating_record(now_ns() - due_ns);
        }
        inbox.sequence_sum.fetch_add(stamp.sequence as u64, Relaxed);
        if inbox.messages.fetch_add(1, SeqCst) + 1 == self.awaited.load(SeqCst) {
            self.progress.notify_one();
        }
    }

    pub fn everyone_was_probed(&self) -> bool {
        self.inboxes.iter().all(|inbox| inbox.probes.load(Relaxed) > 0)
    }

    /// Waits until every subscriber has `count` messages.
    pub async fn reach(&self, count: u64) -> Result<()> {
        self.awaited.store(count, SeqCst);
        while self.inboxes.iter().any(|inbox| inbox.messages.load(SeqCst) < count) {
            if tokio::time::timeout(STALL, self.progress.notified()).await.is_err() {
                bail!("messages were lost: a subscriber stopped short of {count}");
            }
        }
        Ok(())
    }

    /// Checks, by their count and their sum, that everyone has messages 1 to `sent` and no others.
    pub fn check(&self, sent: u64) -> Result<()> {
        for inbox in &self.inboxes {
            let received = (inbox.messages.load(SeqCst), inbox.sequence_sum.load(SeqCst));
            ensure!(received == (sent, sent * (sent + 1) / 2), "messages were repeated or damaged");
        }
        Ok(())
    }

    pub fn latency_us(&self, quantile: f64) -> f64 {
        self.latencies_ns.lock().expect("no holder panics").value_at_quantile(quantile) as f64 / 1e3
    }
}

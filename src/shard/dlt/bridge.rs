//! The ledger's service on a shard: it publishes what the relay posts, and posts what gossip brings.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::worker::unix_time;
use super::{MAILBOX_BYTES, Shared};
use crate::dlt::{Mode, SUBJECT_PREFIX};
use crate::gossip::wants::Want;
use crate::gossip::{Gap, Messages, Producer, Run};
use crate::io::Streams;
use crate::shard::{Context, Service, ShardReport};
use crate::time::Tick;

pub(super) struct Bridge {
    shared: Arc<Shared>,
    has_backbone: bool,
    /// It keeps the ledger's subjects imported, on a node that follows interest.
    _want: Option<Want>,
    /// One lane, so that blocks arrive in order.
    producer: Producer,
    /// The run that is being published, and how many of its bytes have been.
    run: Vec<u8>,
    published: usize,
    delivered: Vec<u8>,
}

impl Bridge {
    pub fn new(shared: Arc<Shared>, has_backbone: bool, want: Option<Want>) -> Self {
        let (producer, run, published, delivered) = Default::default();
        Self { shared, has_backbone, _want: want, producer, run, published, delivered }
    }

    fn publish(&mut self, cx: &mut Context<'_>) -> Tick {
        if self.published == self.run.len() {
            let Some(run) = self.shared.to_gossip.take() else { return Tick::NEVER };
            (self.run, self.published) = (run, 0);
        }
        let advance = cx.publish_records(
            &mut self.producer,
            &self.run[self.published..],
            None,
            |_, _, outcome| {
                if outcome.is_err() {
                    self.shared.dropped.fetch_add(1, Ordering::Relaxed);
                }
                true
            },
        );
        self.published += advance.bytes;
        if advance.is_busy { Tick::NEVER } else { cx.now }
    }
}

impl Service for Bridge {
    fn start(&mut self, cx: &mut Context<'_>) {
        self.producer = cx.add_producer();
    }

    fn turn(&mut self, cx: &mut Context<'_>) -> Tick {
        // A node that has lost its ledger must not go on looking healthy.
        assert!(!self.shared.has_failed.load(Ordering::Relaxed), "the ledger relay has failed");
        if !self.delivered.is_empty() {
            self.shared.from_gossip.post(std::mem::take(&mut self.delivered));
            self.shared.worker.wake();
        }
        self.publish(cx)
    }

    fn is_subscribed(&self) -> bool {
        self.has_backbone
    }

    fn handle_run(&mut self, _: Tick, _: &mut Streams, run: Run<'_>) {
        let messages = Messages::new(run.records, 0);
        for message in messages.filter(|it| it.subject.starts_with(SUBJECT_PREFIX.as_bytes())) {
            if self.shared.from_gossip.has_room() {
                message.write_record(true, &mut self.delivered);
            } else {
                self.shared.dropped.fetch_add(1, Ordering::Relaxed);
            }
        }
    }

    /// The next block shows the relay what it has missed.
    fn handle_gap(&mut self, _: Tick, _: &mut Streams, _: &Gap) {}

    fn drain(&mut self, _: &mut Context<'_>, _: Tick) {
        self.shared.stop();
    }

    fn is_drained(&self) -> bool {
        self.published == self.run.len() && self.shared.to_gossip.runs.is_empty()
    }

    fn report(&self, _: Tick, report: &mut ShardReport) {
        let snapshot = self.shared.snapshot();
        let status = snapshot.status();
        report.counts.extend_from_slice(&snapshot.counts);
        drop(snapshot);
        let is_forward = status.mode == Mode::Forward && !status.stalled;
        let connections = status.peers.iter().filter(|peer| peer.retry_in.is_none()).count();
        let age = unix_time().saturating_sub(status.head_time);
        let flag = |is_set: bool| f64::from(u8::from(is_set));
        for (name, help, value) in [
            ("dlt_head", "The number of the newest block.", status.head.into()),
            ("dlt_earliest", "The number of the oldest block held.", status.earliest.into()),
            ("dlt_head_age_seconds", "The time since the newest block was made.", age.into()),
            ("dlt_forward", "1 in FORWARD mode, 0 in SYNC or while stalled.", flag(is_forward)),
            (
                "dlt_stalled",
                "1 while the head has stopped although it should move.",
                flag(status.stalled),
            ),
            (
                "dlt_blocks_behind",
                "How far the furthest upstream or relay is ahead.",
                status.behind.into(),
            ),
            (
                "dlt_majority_fork",
                "0 while a heavier fork awaits confirmation.",
                flag(status.is_on_majority_fork()),
            ),
            ("dlt_connections", "Ledger connections.", connections as f64),
            (
                "dlt_mempool_transactions",
                "Waiting transactions.",
                status.mempool_transactions as f64,
            ),
            (
                "dlt_mempool_bytes",
                "The size of the waiting transactions.",
                status.mempool_bytes as f64,
            ),
        ] {
            report.add_gauge(name, help, value);
        }
        let Shared { to_gossip, from_gossip, .. } = &*self.shared;
        for (name, mailbox) in [("dlt_to_gossip", to_gossip), ("dlt_from_gossip", from_gossip)] {
            report.add_queue(name, mailbox.bytes.load(Ordering::Relaxed), MAILBOX_BYTES);
        }
        let details = serde_json::to_value(status).expect("a status is plain data");
        report.services.insert("dlt".to_owned(), details);
    }
}

//! The backbone: relays of one cluster share blocks and transactions as keyed gossip messages.
//!
//! Only nodes can publish on these subjects, and a relay publishes only what it has accepted, so
//! the cluster counts as one more upstream. A relay that has missed blocks publishes a *want*, and
//! any that holds them answers under the want's own key, so that one answer is delivered.

use rand::RngExt;

use super::peer::Phase;
use super::{BACKBONE, Now, Relay};
use crate::dlt::wire::{Block, Frame, Message, RangeRequest, kind};
use crate::gossip::{self, Messages};

/// What the ledger's gossip subjects begin with.
pub const SUBJECT_PREFIX: &str = "$BRUIT.dlt.";
/// Carries each new block as it is on the wire, keyed by its id.
pub const BLOCK_SUBJECT: &str = "$BRUIT.dlt.block";
/// Carries each new signed transaction as it is on the wire, keyed by its SHA-256.
pub const TRANSACTION_SUBJECT: &str = "$BRUIT.dlt.tx";
/// Carries a byte that is 1 on a retry, when any relay's blocks will do, even later ones, and a range request.
const WANT_SUBJECT: &str = "$BRUIT.dlt.want";
/// Carries the payload of a range reply.
const RANGE_SUBJECT: &str = "$BRUIT.dlt.range";

const MAX_QUEUED_BYTES: usize = 32 << 20;
/// Of a longer run of new blocks only the last are published; whoever lacks the rest will ask.
const MAX_RUN: u32 = 8;

impl Relay {
    /// Takes a message that gossip has delivered on a subject under [`SUBJECT_PREFIX`].
    pub fn handle_backbone(&mut self, now: Now, message: &gossip::Message<'_>) {
        self.now = now;
        let payload = message.payload;
        let handled = match str::from_utf8(message.subject) {
            _ if !self.config.dlt_backbone => return,
            Ok(TRANSACTION_SUBJECT) => {
                self.totals.drops.malformed +=
                    u64::from(self.on_transaction(BACKBONE, payload).is_err());
                return;
            }
            Ok(BLOCK_SUBJECT) => Block::parse(payload).ok().map(|block| {
                self.peers[BACKBONE].phase = Phase::Active;
                self.on_push(BACKBONE, &block);
            }),
            Ok(WANT_SUBJECT) => self.on_want(message.key, payload),
            Ok(RANGE_SUBJECT) if self.want.is_some_and(|key| key == message.key) => {
                match Message::parse(Frame { kind: kind::RANGE, payload }) {
                    Ok(Message::Range(blocks, tail)) => {
                        self.on_blocks(BACKBONE, &blocks, Some(tail));
                        Some(())
                    }
                    _ => None,
                }
            }
            _ => return,
        };
        self.totals.drops.malformed += u64::from(handled.is_none());
        self.settle();
    }

    /// Hands over the messages that are waiting to be published.
    pub fn poll_backbone(&mut self, publish: impl FnOnce(Messages<'_>)) {
        publish(Messages::new(&self.take_backbone_records().unwrap_or_default(), 0));
    }

    /// The same messages as gossip records, each with its subject.
    pub(crate) fn take_backbone_records(&mut self) -> Option<Vec<u8>> {
        let len = self.to_backbone.len();
        (len > 0).then(|| std::mem::replace(&mut self.to_backbone, Vec::with_capacity(len)))
    }

    /// Counts messages to or from the backbone that its driver had no room for.
    pub(crate) fn note_backbone_drops(&mut self, count: u64) {
        self.totals.drops.backbone_queue_full += count;
    }

    #[inline]
    pub(super) fn publish(&mut self, subject: &str, key: &[u8], payload: &[u8]) {
        if !self.config.dlt_backbone {
            return;
        }
        if self.to_backbone.len() >= MAX_QUEUED_BYTES {
            return self.note_backbone_drops(1);
        }
        gossip::Message::new(subject, payload)
            .with_key(key)
            .write_record(true, &mut self.to_backbone);
    }

    pub(super) fn publish_blocks(&mut self, first: u32) {
        if !self.config.dlt_backbone {
            return;
        }
        let head = self.head.number();
        for number in first.max(head.saturating_sub(MAX_RUN - 1))..=head {
            self.with_block(number, |relay, block| {
                relay.publish(BLOCK_SUBJECT, &block.id().0, block.bytes)
            });
        }
    }

    pub(super) fn publish_want(&mut self, request: RangeRequest, is_retry: bool) {
        let key = *self.want.insert(self.rng.random());
        let mut payload = vec![u8::from(is_retry)];
        Message::GetRange(request).write(&mut payload);
        self.publish(WANT_SUBJECT, &key, &payload);
    }

    fn on_want(&mut self, key: &[u8], payload: &[u8]) -> Option<()> {
        let (is_retry, mut frame) = payload.split_first()?;
        let Ok(Message::GetRange(request)) = Message::parse(Frame::split_off(&mut frame).ok()??)
        else {
            return None;
        };
        let start = request.start.max(self.earliest());
        let end = if start > request.end { start } else { request.end };
        // The cluster carries every answer, so those that have it at first hand go first.
        let is_first_hand = self.sources().any(|(at, _)| at != BACKBONE);
        let is_useful = *is_retry == 1 || is_first_hand && start <= request.start.saturating_add(1);
        let has_news = self.head != request.anchor && !self.is_paused;
        let mut range = Vec::new();
        if is_useful && has_news && self.write_blocks(start, end, &mut range).is_some() {
            self.publish(RANGE_SUBJECT, key, &range);
        }
        Some(())
    }
}

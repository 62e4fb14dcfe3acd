//! The backbone: relays of one cluster share blocks and transactions as keyed gossip messages.
//!
//! Only nodes can publish on these subjects, and a relay publishes a block only once it has
//! accepted it, so the cluster counts as one more upstream. A relay that has missed blocks publishes
//! a *want*, and any that holds them answers under the want's own key, so that one answer is delivered.

use rand::RngExt;

use super::peer::{Peer, Phase};
use super::store::Store;
use super::tree::BlockTree;
use super::{Context, backfill, serve};
use crate::dlt::wire::{Block, BlockId, Blocks, Frame, Message, RangeRequest, Tail, kind};
use crate::gossip;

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
/// Carries a stranger's block, for the relays that have upstreams to offer to them.
const OFFER_SUBJECT: &str = "$BRUIT.dlt.offer";
/// Carries a [`Heartbeat`]: tag, earliest, height and irreversible block.
const HEARTBEAT_SUBJECT: &str = "$BRUIT.dlt.heartbeat";
/// Carries the tag of the relay that is to answer, the id of the newest block wanted, and a count.
const HISTORY_REQUEST_SUBJECT: &str = "$BRUIT.dlt.backfill";
/// Carries a [`backfill::answer`].
const HISTORY_SUBJECT: &str = "$BRUIT.dlt.history";

const MAX_QUEUED_BYTES: usize = 32 << 20;
/// Of a longer run of new blocks only the last are published; whoever lacks the rest will ask.
const MAX_RUN: u32 = 8;

/// Tells one relay of the cluster from the others, for one run.
pub(super) type RelayTag = [u8; 8];

/// Where another relay stands.
pub(super) struct Heartbeat {
    pub relay: RelayTag,
    pub earliest: u32,
    height: u32,
    lib: BlockId,
}

/// A message from the other relays.
pub(super) enum Incoming<'a> {
    Block(Block<'a>),
    Offer(Block<'a>),
    Want {
        is_retry: bool,
        request: RangeRequest,
    },
    /// The answer to our latest want.
    Range(Blocks<'a>, Tail),
    Heartbeat(Heartbeat),
    /// A request that we are to answer.
    HistoryRequest {
        newest: BlockId,
        count: u32,
    },
    History(&'a [u8]),
    /// One that is for another relay, or from a later release.
    Other,
}

pub(super) struct Backbone {
    tag: RelayTag,
    /// Gossip records that are waiting to be published.
    records: Vec<u8>,
    /// The key of our latest want.
    want: Option<[u8; 16]>,
    /// The greatest height in the heartbeats of this round.
    height_heard: u32,
}

impl Backbone {
    pub fn new(cx: &mut Context) -> Self {
        Self { tag: cx.rng.random(), records: Vec::new(), want: None, height_heard: 0 }
    }

    pub fn take_records(&mut self) -> Option<Vec<u8>> {
        let len = self.records.len();
        (len > 0).then(|| std::mem::replace(&mut self.records, Vec::with_capacity(len)))
    }

    /// Reads any message but a transaction. `None` means that it is malformed.
    pub fn parse<'a>(&self, message: &gossip::Message<'a>) -> Option<Incoming<'a>> {
        let mut payload = message.payload;
        let rest = &mut payload;
        Some(match str::from_utf8(message.subject) {
            Ok(BLOCK_SUBJECT) => Incoming::Block(Block::parse(rest).ok()?),
            Ok(OFFER_SUBJECT) => Incoming::Offer(Block::parse(rest).ok()?),
            Ok(WANT_SUBJECT) => {
                let is_retry = take(rest)? == [1];
                match Message::parse(Frame::split_off(rest).ok()??) {
                    Ok(Message::GetRange(request)) => Incoming::Want { is_retry, request },
                    _ => return None,
                }
            }
            Ok(RANGE_SUBJECT) if self.want.is_some_and(|key| key == message.key) => {
                match Message::parse(Frame { kind: kind::RANGE, payload }) {
                    Ok(Message::Range(blocks, tail)) => Incoming::Range(blocks, tail),
                    _ => return None,
                }
            }
            Ok(HEARTBEAT_SUBJECT) => match take(rest)? {
                relay if relay == self.tag => Incoming::Other,
                relay => Incoming::Heartbeat(Heartbeat {
                    relay,
                    earliest: u32::from_le_bytes(take(rest)?),
                    height: u32::from_le_bytes(take(rest)?),
                    lib: BlockId(take(rest)?),
                }),
            },
            Ok(HISTORY_REQUEST_SUBJECT) if take(rest)? == self.tag => Incoming::HistoryRequest {
                newest: BlockId(take(rest)?),
                count: u32::from_le_bytes(take(rest)?),
            },
            Ok(HISTORY_SUBJECT) => Incoming::History(payload),
            _ => Incoming::Other,
        })
    }

    /// Adds a heartbeat to what is known of `cluster`, the peer that stands for all other relays.
    pub fn on_heartbeat(&mut self, tree: &mut BlockTree, cluster: &mut Peer, beat: &Heartbeat) {
        self.height_heard = self.height_heard.max(beat.height);
        cluster.phase = Phase::Active;
        cluster.view.claim = cluster.view.claim.max(beat.height);
        tree.store.finalize(beat.lib);
    }

    /// Lets the claim of a relay that has gone lapse.
    pub fn begin_round(&mut self, cluster: &mut Peer) {
        cluster.view.claim = std::mem::take(&mut self.height_heard).max(cluster.view.tip.number());
    }

    /// Answers another relay's want. `is_first_hand` tells whether we have a source of our own.
    pub fn answer_want(
        &mut self,
        cx: &mut Context,
        store: &mut Store,
        key: &[u8],
        request: RangeRequest,
        is_retry: bool,
        is_first_hand: bool,
    ) {
        let start = request.start.max(store.earliest());
        let end = if start > request.end { start } else { request.end };
        // The cluster carries every answer, so those that have it at first hand go first.
        let is_useful = is_retry || is_first_hand && start <= request.start.saturating_add(1);
        let has_news = store.head() != request.anchor && !store.is_paused;
        let mut range = Vec::new();
        if is_useful && has_news && serve::write_blocks(store, start, end, &mut range).is_some() {
            self.publish(cx, RANGE_SUBJECT, key, &range);
        }
    }

    pub fn answer_history(
        &mut self,
        cx: &mut Context,
        store: &mut Store,
        newest: BlockId,
        count: u32,
    ) {
        let answer = backfill::answer(store, newest, if store.is_paused { 0 } else { count });
        if !answer.is_empty() {
            self.publish_once(cx, HISTORY_SUBJECT, &answer);
        }
    }

    pub fn publish_blocks(&mut self, cx: &mut Context, store: &mut Store, first: u32) {
        if !cx.config.dlt_backbone {
            return;
        }
        for number in first.max(store.height().saturating_sub(MAX_RUN - 1))..=store.height() {
            store.with_block(number, |_, block| {
                self.publish(cx, BLOCK_SUBJECT, &block.id().0, block.bytes)
            });
        }
    }

    pub fn publish_want(&mut self, cx: &mut Context, request: RangeRequest, is_retry: bool) {
        let mut payload = vec![u8::from(is_retry)];
        Message::GetRange(request).write(&mut payload);
        self.want = Some(self.publish_once(cx, WANT_SUBJECT, &payload));
    }

    pub fn publish_offer(&mut self, cx: &mut Context, block: &Block<'_>) {
        self.publish_once(cx, OFFER_SUBJECT, block.bytes);
    }

    pub fn publish_heartbeat(&mut self, cx: &mut Context, store: &Store) {
        let (earliest, height) = (store.earliest().to_le_bytes(), store.height().to_le_bytes());
        let payload =
            [&self.tag[..], &earliest, &height, &store.lib().unwrap_or_default().0].concat();
        self.publish_once(cx, HEARTBEAT_SUBJECT, &payload);
    }

    pub fn publish_history_request(
        &mut self,
        cx: &mut Context,
        to: RelayTag,
        newest: BlockId,
        count: u32,
    ) {
        let payload = [&to[..], &newest.0, &count.to_le_bytes()].concat();
        self.publish_once(cx, HISTORY_REQUEST_SUBJECT, &payload);
    }

    /// Publishes under a key that no other message has, and returns the key.
    fn publish_once(&mut self, cx: &mut Context, subject: &str, payload: &[u8]) -> [u8; 16] {
        let key: [u8; 16] = cx.rng.random();
        self.publish(cx, subject, &key, payload);
        key
    }

    #[inline]
    pub fn publish(&mut self, cx: &mut Context, subject: &str, key: &[u8], payload: &[u8]) {
        if !cx.config.dlt_backbone {
            return;
        }
        if self.records.len() >= MAX_QUEUED_BYTES {
            cx.totals.drops.backbone_queue_full += 1;
            return;
        }
        gossip::Message::new(subject, payload).with_key(key).write_record(true, &mut self.records);
    }
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

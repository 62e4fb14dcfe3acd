//! Admitting transactions to the mempool, and passing them on.

use std::io;

use super::backbone::{Backbone, TRANSACTION_SUBJECT};
use super::peers::{BACKBONE, Peers};
use super::store::Store;
use super::{Context, PeerId};
use crate::dedup::{Sighting, Table};
use crate::dlt::mempool::Mempool;
use crate::dlt::wire::{Digest, Frame, Terms, Transaction, WireError, kind};
use crate::dlt::{Config, Mode, Origin};

/// A node gives a strike for a transaction that has expired by its clock, so one that has fewer
/// seconds than this to live is not passed on.
const MIN_LIFE: u32 = 5;
/// The chain takes none that has more seconds than this to live, so such a one is held back.
const MAX_LIFE: u32 = 3600;
const MAX_QUEUED_BYTES: usize = 4 << 20;
/// The duplicate table must also remember transactions that have left the mempool.
const SEEN_PER_POOLED: usize = 4;

/// Where transactions are passed on to.
pub(super) struct Fanout<'a> {
    pub peers: &'a mut Peers,
    pub backbone: &'a mut Backbone,
    pub mode: Mode,
}

impl Fanout<'_> {
    /// In SYNC a transaction is provisional: the blocks to come may include it or undo its reference.
    #[inline]
    fn is_due(&self, cx: &Context, terms: Terms) -> bool {
        self.mode == Mode::Forward && terms.expiration <= cx.now.unix.saturating_add(MAX_LIFE)
    }

    #[inline]
    fn forward(
        &mut self,
        cx: &mut Context,
        from: PeerId,
        bytes: &[u8],
        terms: Terms,
        digest: &Digest,
    ) {
        for peer in self.peers.connections_mut() {
            if peer.id != from && peer.takes_pushes() && peer.is_forward {
                peer.backlog.transactions.push(cx, bytes, terms);
            }
        }
        if from != self.peers[BACKBONE].id {
            self.backbone.publish(cx, TRANSACTION_SUBJECT, digest, bytes);
        }
    }
}

pub(super) struct TransactionPool {
    mempool: Mempool,
    seen: Table,
}

impl TransactionPool {
    pub fn new(config: &Config) -> io::Result<Self> {
        let capacity = config.dlt_mempool_max_tx.max(Config::default().dlt_mempool_max_tx);
        Ok(Self {
            mempool: Mempool::new(config.dlt_mempool_max_tx, config.dlt_mempool_max_bytes.0),
            seen: Table::new(capacity * SEEN_PER_POOLED, config.dlt_mempool_max_expiration)?,
        })
    }

    pub fn mempool(&self) -> &Mempool {
        &self.mempool
    }

    #[inline]
    pub fn admit(
        &mut self,
        cx: &mut Context,
        store: &Store,
        mut fanout: Fanout<'_>,
        at: usize,
        payload: &[u8],
    ) -> Result<(), WireError> {
        let is_trusted = fanout.peers[at].origin != Origin::Stranger;
        let transaction = match Transaction::parse(payload) {
            Err(WireError::UnknownTag) if is_trusted => Transaction::opaque(payload)?,
            parsed => parsed?,
        };
        cx.are_later_tags_known |= is_trusted && transaction.has_later_tag();
        if transaction.has_virtual_operation()
            || transaction.has_later_tag() && !cx.are_later_tags_known
        {
            cx.totals.drops.impossible_operation += 1;
            return Ok(());
        }

        // The signatures are hashed too, or a copy with junk for them would hide the real one.
        let digest = transaction.digest();
        let key = self.seen.key(&[], &digest);
        let life = i64::from(transaction.terms.expiration) - i64::from(cx.now.unix);
        let (config, drops) = (&cx.config, &mut cx.totals.drops);
        let offence = if transaction.bytes.len() > config.dlt_mempool_max_tx_size.0 {
            Some((&mut drops.oversized_transaction, "oversized transactions"))
        } else if life < 0 {
            Some((&mut drops.expired_transaction, "expired transactions"))
        } else if life as u64 > config.dlt_mempool_max_expiration.as_secs() {
            Some((&mut drops.distant_transaction, "transactions that expire too late"))
        } else {
            None
        };
        if let Some((counter, reason)) = offence {
            *counter += 1;
            // An upstream's limits may be wider than ours, and we cannot do without it.
            if !is_trusted && !self.seen.contains(cx.now.tick, key) {
                fanout.peers.strike(cx, at, reason);
            }
            return Ok(());
        }
        // Not remembered, and no offence: it may be we who are behind.
        if !has_reference(store, transaction.terms) {
            cx.totals.drops.tapos += 1;
            return Ok(());
        }
        let sighting = self.seen.insert(cx.now.tick, key);
        if sighting == Sighting::Repeat {
            cx.totals.drops.duplicate_transaction += 1;
            return Ok(());
        }
        cx.totals.work.dedup_evictions += u64::from(sighting == Sighting::FirstEvicting);
        cx.totals.work.transactions_admitted += 1;

        let (from, is_due) = (fanout.peers[at].id, fanout.is_due(cx, transaction.terms));
        if is_due {
            fanout.forward(cx, from, transaction.bytes, transaction.terms, &digest);
        }
        cx.totals.work.mempool_evictions +=
            self.mempool.insert(&transaction, (!is_due).then_some(from));
        Ok(())
    }

    /// Drops what is included, expired or no longer refers to the chain, and passes on what was held.
    pub fn sweep(&mut self, cx: &mut Context, store: &mut Store, mut fanout: Fanout<'_>) {
        if let Some(first) = store.changes.unswept.take().filter(|_| self.mempool.len() > 0) {
            for number in first.max(store.earliest())..=store.height() {
                store.with_block(number, |_, block| self.mempool.note_included(block));
            }
        }
        self.mempool.sweep(|entry| {
            let is_live =
                |terms: &Terms| terms.expiration >= cx.now.unix && has_reference(store, *terms);
            let Some(terms) = Terms::parse(&entry.bytes).ok().filter(is_live) else { return false };
            if let Some(from) = entry.held_from.take_if(|_| fanout.is_due(cx, terms))
                && let Ok(whole) = Transaction::opaque(&entry.bytes)
            {
                fanout.forward(cx, from, &entry.bytes, terms, &whole.digest());
            }
            true
        });
    }
}

/// TaPoS: whether the newest block with these low bits in its number is the one meant.
#[inline]
fn has_reference(store: &Store, terms: Terms) -> bool {
    let depth = (store.height() as u16).wrapping_sub(terms.ref_block_num);
    let id = store.height().checked_sub(depth.into()).and_then(|number| store.id(number));
    terms.ref_block_num == 0 || id.is_some_and(|id| id.prefix() == terms.ref_block_prefix)
}

/// The transactions that are waiting to be written to one peer.
#[derive(Default)]
pub(super) struct TransactionQueue {
    frames: Vec<u8>,
    count: u64,
    /// The earliest expiration among them.
    soonest: u32,
}

impl TransactionQueue {
    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    #[inline]
    fn push(&mut self, cx: &mut Context, bytes: &[u8], terms: Terms) {
        if self.frames.len() >= MAX_QUEUED_BYTES {
            cx.totals.drops.send_queue_full += 1;
            return;
        }
        if self.is_empty() || terms.expiration < self.soonest {
            self.soonest = terms.expiration;
        }
        self.count += 1;
        Frame { kind: kind::TRANSACTION, payload: bytes }.write(&mut self.frames);
    }

    /// Empties the queue into `out`, less those that are about to expire.
    pub fn write(&mut self, cx: &mut Context, out: &mut Vec<u8>) {
        let (safe, mut expired) = (cx.now.unix.saturating_add(MIN_LIFE), 0);
        if self.soonest >= safe {
            out.extend_from_slice(&self.frames);
        } else {
            let mut frames = self.frames.as_slice();
            while let Ok(Some(frame)) = Frame::split_off(&mut frames) {
                match Terms::parse(frame.payload) {
                    Ok(terms) if terms.expiration >= safe => frame.write(out),
                    _ => expired += 1,
                }
            }
        }
        self.frames.clear();
        cx.totals.work.transactions_forwarded += std::mem::take(&mut self.count) - expired;
        cx.totals.drops.expired_transaction += expired;
    }

    pub fn shrink(&mut self) {
        self.frames.shrink_to(2 * self.frames.len());
    }
}

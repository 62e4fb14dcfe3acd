//! Admitting transactions to the mempool, and passing them on.

use std::io;

use super::{BACKBONE, PeerId, Relay};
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

pub(super) fn duplicate_table(config: &Config) -> io::Result<Table> {
    let capacity = config.dlt_mempool_max_tx.max(Config::default().dlt_mempool_max_tx);
    Table::new(capacity * SEEN_PER_POOLED, config.dlt_mempool_max_expiration)
}

impl Relay {
    #[inline]
    pub(super) fn on_transaction(&mut self, at: usize, payload: &[u8]) -> Result<(), WireError> {
        let is_trusted = self.peers[at].origin != Origin::Stranger;
        let transaction = match Transaction::parse(payload) {
            Err(WireError::UnknownTag) if is_trusted => Transaction::opaque(payload)?,
            parsed => parsed?,
        };
        // A node hangs up on a tag that it does not know, which a stranger must not bring about.
        self.knows_later_tags |= is_trusted && transaction.has_later_tag();
        if transaction.has_virtual_operation()
            || transaction.has_later_tag() && !self.knows_later_tags
        {
            self.totals.drops.impossible_operation += 1;
            return Ok(());
        }

        // The signatures are hashed too, or a copy with junk for them would hide the real one.
        let digest = transaction.digest();
        let key = self.seen.key(&[], &digest);
        let life = i64::from(transaction.terms.expiration) - i64::from(self.now.unix);
        let (config, drops) = (&self.config, &mut self.totals.drops);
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
            if !is_trusted && !self.seen.contains(self.now.tick, key) {
                self.strike(at, reason);
            }
            return Ok(());
        }
        // Not remembered, and no offence: it may be we who are behind.
        if !self.has_reference(transaction.terms) {
            self.totals.drops.tapos += 1;
            return Ok(());
        }
        let sighting = self.seen.insert(self.now.tick, key);
        if sighting == Sighting::Repeat {
            self.totals.drops.duplicate_transaction += 1;
            return Ok(());
        }
        self.totals.work.dedup_evictions += u64::from(sighting == Sighting::FirstEvicting);
        self.totals.work.transactions_admitted += 1;

        let (from, is_due) = (self.peers[at].id, self.is_due(transaction.terms));
        if is_due {
            self.forward(from, transaction.bytes, transaction.terms, &digest);
        }
        self.totals.work.mempool_evictions +=
            self.mempool.insert(&transaction, (!is_due).then_some(from));
        Ok(())
    }

    /// TaPoS: whether the newest block with these low bits in its number is the one meant.
    #[inline]
    fn has_reference(&self, terms: Terms) -> bool {
        let head = self.head.number();
        let depth = (head as u16).wrapping_sub(terms.ref_block_num);
        let id = head.checked_sub(depth.into()).and_then(|number| self.chain.id(number));
        terms.ref_block_num == 0 || id.is_some_and(|id| id.prefix() == terms.ref_block_prefix)
    }

    /// In SYNC a transaction is provisional: the blocks to come may include it or undo its reference.
    #[inline]
    fn is_due(&self, terms: Terms) -> bool {
        self.mode == Mode::Forward && terms.expiration <= self.now.unix.saturating_add(MAX_LIFE)
    }

    #[inline]
    fn forward(&mut self, from: PeerId, bytes: &[u8], terms: Terms, digest: &Digest) {
        for peer in &mut self.peers[BACKBONE + 1..] {
            if peer.id == from || !peer.takes_pushes() || !peer.is_forward {
                continue;
            }
            let backlog = &mut peer.backlog;
            if backlog.transactions.len() >= MAX_QUEUED_BYTES {
                self.totals.drops.send_queue_full += 1;
                continue;
            }
            if backlog.transactions.is_empty() || terms.expiration < backlog.soonest {
                backlog.soonest = terms.expiration;
            }
            backlog.transaction_count += 1;
            Frame { kind: kind::TRANSACTION, payload: bytes }.write(&mut backlog.transactions);
        }
        if from != self.peers[BACKBONE].id {
            self.publish(super::TRANSACTION_SUBJECT, digest, bytes);
        }
    }

    pub(super) fn write_transactions(&mut self, at: usize, out: &mut Vec<u8>) {
        let (backlog, safe) = (&mut self.peers[at].backlog, self.now.unix.saturating_add(MIN_LIFE));
        let count = std::mem::take(&mut backlog.transaction_count);
        let mut expired = 0;
        if backlog.soonest >= safe {
            out.extend_from_slice(&backlog.transactions);
        } else {
            let mut frames = backlog.transactions.as_slice();
            while let Ok(Some(frame)) = Frame::split_off(&mut frames) {
                match Terms::parse(frame.payload) {
                    Ok(terms) if terms.expiration >= safe => frame.write(out),
                    _ => expired += 1,
                }
            }
        }
        backlog.transactions.clear();
        self.totals.work.transactions_forwarded += count - expired;
        self.totals.drops.expired_transaction += expired;
    }

    /// Drops what is included, expired or no longer refers to the chain, and passes on what was held.
    pub(super) fn sweep_mempool(&mut self) {
        let mut mempool = std::mem::replace(&mut self.mempool, Mempool::new(0, 0));
        mempool.sweep(|entry| {
            let is_live =
                |terms: &Terms| terms.expiration >= self.now.unix && self.has_reference(*terms);
            let Some(terms) = Terms::parse(&entry.bytes).ok().filter(is_live) else { return false };
            if let Some(from) = entry.held_from.take_if(|_| self.is_due(terms))
                && let Ok(whole) = Transaction::opaque(&entry.bytes)
            {
                self.forward(from, &entry.bytes, terms, &whole.digest());
            }
            true
        });
        self.mempool = mempool;
    }
}

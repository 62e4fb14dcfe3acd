//! Decides which queries are answered, on whichever shard they arrive.

use std::net::SocketAddr;
use std::sync::Arc;

use rand::RngExt;
use rand::rngs::SmallRng;

use super::address::{Family, is_unicast};
use super::answer::Answer;
use super::bencode::Writer;
use super::krpc::{MAX_DATAGRAM, Message, Refusal};
use super::limit::Pace;
use super::shared::Sighting;
use super::snapshot::Snapshot;
use super::{Contact, Shared, Stats};
use crate::io::{Outbox, SocketId};
use crate::time::Tick;

/// How many unknown askers a shard proposes for the table each second.
const STRANGERS_PER_SECOND: u64 = 200;
/// A signature costs as much as several replies, and anyone may ask for one.
const PROOFS_PER_SECOND: u64 = 100;

pub(super) struct Server {
    shared: Arc<Shared>,
    snapshots: [Arc<Snapshot>; 2],
    snapshot_version: u64,
    /// The reply bytes drawn from the shared limit and not yet sent. The last reply may overdraw.
    credit: i64,
    strangers: Pace,
    proofs: Pace,
    rng: SmallRng,
}

impl Server {
    pub fn new(shared: Arc<Shared>, rng: SmallRng) -> Self {
        Self {
            snapshots: shared.snapshots(),
            snapshot_version: 0,
            credit: 0,
            strangers: Pace::per_second(STRANGERS_PER_SECOND),
            proofs: Pace::per_second(PROOFS_PER_SECOND),
            shared,
            rng,
        }
    }

    /// Answers `query`, and returns its sender if the table may want to hear of it.
    #[inline]
    pub fn handle_query(
        &mut self,
        now: Tick,
        (socket, from): (SocketId, SocketAddr),
        query: &Message<'_>,
        outbox: &mut Outbox,
        stats: &mut Stats,
    ) -> Option<Sighting> {
        if !self.admits(now, from, stats) {
            return None;
        }
        let Some(buffer) = outbox.reserve(MAX_DATAGRAM) else {
            stats.drops.queue_full += 1;
            return None;
        };
        self.shared.refresh(&mut self.snapshots, &mut self.snapshot_version);
        let answer = Answer {
            shared: &self.shared,
            snapshots: &self.snapshots,
            query,
            from,
            now,
            random: self.rng.random(),
            may_prove: query.body.challenge.is_some() && self.proofs.allows(now),
        };
        let mut writer = Writer::new(buffer);
        let verdict = answer.write(&mut writer, &mut stats.served);
        if let Err(refusal) = verdict {
            writer = Writer::new(buffer);
            answer.write_refusal(&mut writer, refusal);
            *match refusal {
                Refusal::BAD_TOKEN => &mut stats.drops.bad_token,
                Refusal::FULL => &mut stats.drops.store_full,
                _ => &mut stats.drops.bad_query,
            } += 1;
        }
        let len = writer.len();
        outbox.commit(socket, from, len);
        self.credit -= len as i64;
        stats.traffic.reply_bytes += len as u64;

        let id = query.body.id().filter(|_| verdict.is_ok() && !query.read_only)?;
        let snapshot = &self.snapshots[Family::of(from)];
        let wanted = snapshot.is_hungry_for(&id) && self.strangers.allows(now);
        (wanted || snapshot.contains(&id)).then(|| Sighting {
            contact: Contact { id, address: from },
            offers_long_id: query.body.long_id.is_some(),
        })
    }

    #[inline]
    fn admits(&mut self, now: Tick, from: SocketAddr, stats: &mut Stats) -> bool {
        let shared = &*self.shared;
        let reason = if shared.config.dht_read_only {
            &mut stats.drops.read_only
        } else if !is_unicast(from) {
            &mut stats.drops.bad_source
        } else if shared.address_limit.as_ref().is_some_and(|limit| !limit.allows(now, from.ip())) {
            &mut stats.drops.rate_limit
        } else {
            let Some(limit) = &shared.byte_limit else { return true };
            if self.credit <= 0 {
                self.credit += limit.draw(now) as i64;
            }
            if self.credit > 0 {
                return true;
            }
            &mut stats.drops.reply_limit
        };
        *reason += 1;
        false
    }
}

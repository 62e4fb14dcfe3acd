//! Fetching frames from behind the repair frontier, for a subscriber that reads the past.

use std::ops::Range;

use super::peers::PeerIndex;
use super::retention::Birth;
use super::scope::Scope;
use super::search::{SEARCH_ROUNDS, sources};
use super::signal::{Absence, Missing, Signal};
use super::stream::Stream;
use crate::time::Tick;

/// Frames of which no copy is left.
#[derive(Clone, Copy)]
pub struct Gone {
    pub end: u64,
    /// A time by which they had all been published.
    pub birth: Birth,
}

#[derive(Default)]
pub struct Recall {
    due: Tick,
    /// The frame that is awaited, and since when.
    awaited: Option<(u64, Tick)>,
    asked: Option<(PeerIndex, Range<u64>)>,
    /// How many peers have said that they lack it, and what the last who had it said.
    refusals: usize,
    gone: Option<(Gone, Absence)>,
}

impl Recall {
    pub fn is_due_for(&self, now: Tick, seq: u64) -> bool {
        self.due <= now || self.awaited.is_none_or(|(awaited, _)| awaited != seq)
    }

    /// Asks one neighbour after another for `seqs`, until it is clear that the first will not come.
    pub fn poll(
        &mut self,
        scope: &mut Scope<'_>,
        stream: &mut Stream,
        seqs: Range<u64>,
    ) -> Option<Gone> {
        let (now, last) = (scope.cx.now, self.asked.as_ref().map(|(peer, _)| *peer));
        let patience = scope.shared.peers.patience(scope.cx, last);
        let is_new = self.awaited.is_none_or(|(seq, _)| seq != seqs.start);
        if is_new {
            let is_coming = self.asked.as_ref().is_some_and(|(_, it)| it.contains(&seqs.start));
            self.due = if is_coming && self.refusals == 0 { now + patience } else { now };
            (self.awaited, self.refusals, self.gone) = (Some((seqs.start, now)), 0, None);
        }
        let waited = now - self.awaited.map_or(now, |(_, since)| since);
        let limit = match self.gone {
            Some((gone, Absence::Expired)) => return Some(gone),
            _ if self.refusals > 0 => SEARCH_ROUNDS * patience,
            _ => scope.cx.config.retention_time / 2,
        };
        if waited >= limit {
            let unknown = Gone { end: u64::MAX, birth: Birth::UNKNOWN };
            return Some(self.gone.map_or(unknown, |(gone, _)| gone));
        }
        if self.due <= now {
            self.due = now + patience;
            let turn = |peer: &PeerIndex| {
                peer.0.wrapping_sub(last.map_or(0, |it| it.0 + u16::from(!is_new)))
            };
            let peer = sources(scope, &stream.tree, seqs.start).min_by_key(turn)?;
            let (limit, lease) = (seqs.end - seqs.start, SEARCH_ROUNDS * patience);
            stream.tree.edge_mut(peer).is_asked = true;
            stream.life.recalled_until = now + lease;
            scope.cx.counters.broadcast.repair_requests += 1;
            scope.signal(peer, Signal::Want { seqs: seqs.clone(), limit, lease });
            self.asked = Some((peer, seqs));
        }
        None
    }

    pub fn handle_missing(
        &mut self,
        scope: &Scope<'_>,
        stream: &Stream,
        from: PeerIndex,
        missing: &Missing<'_>,
    ) {
        let (now, Missing { seqs, absence, age, .. }) = (scope.cx.now, missing);
        let Some((_, asked)) = self.asked.as_mut().filter(|(peer, _)| *peer == from) else {
            return;
        };
        if self.awaited.is_none_or(|(seq, _)| !seqs.contains(&seq)) {
            asked.end =
                if seqs.start > asked.start { asked.end.min(seqs.start) } else { asked.end };
            return;
        }
        if *absence != Absence::Sought && stream.tree.has_say(scope, from) {
            self.gone = Some((Gone { end: seqs.end, birth: Birth::new(now, *age) }, *absence));
        }
        // Once all have been asked, they get time to look further.
        self.refusals += 1;
        let is_round_over = self.refusals.is_multiple_of(scope.shared.peers.indices().count());
        self.due = if is_round_over && *absence != Absence::Expired {
            now + scope.cx.config.graft_timeout / 4
        } else {
            now
        };
    }
}

//! Answering grafts and requests: what can be sent, and why the rest cannot.

use std::ops::Range;
use std::time::Duration;

use super::peers::PeerIndex;
use super::scope::Scope;
use super::search::{MAX_BATCH, SEARCH_ROUNDS};
use super::signal::{Absence, Missing, Signal};
use super::stream::Stream;
use crate::time::Tick;

/// The most stretches of frames and holes that one request is answered with.
const MAX_STRETCHES: usize = 64;

/// Why frame `seq` cannot be sent and how far the same holds, or `None` if it can.
pub fn absence(scope: &Scope<'_>, stream: &Stream, seq: u64) -> Option<(u64, Absence)> {
    let (log, retention) = (&stream.log, &scope.shared.retention);
    let Some(offset) = log.get(seq) else { return Some(stream.repair.absence(scope, log, seq)) };
    let is_gone =
        |seq: &u64| log.get(*seq).is_some_and(|at| retention.unexpired(scope.cx.now, at).is_none());
    let end = seq + (seq..).take_while(is_gone).count() as u64;
    let absence =
        if offset < retention.extent().start { Absence::Dropped } else { Absence::Expired };
    (end > seq).then_some((end, absence))
}

pub fn tell_missing(
    scope: &mut Scope<'_>,
    stream: &Stream,
    to: PeerIndex,
    seqs: Range<u64>,
    absence: Absence,
) {
    if !scope.tag.is_flood {
        let age = stream.birth_before(&scope.shared.retention, seqs.end).age(scope.cx.now);
        let (head, summary) = (stream.head(), stream.summary());
        scope.signal(to, Signal::Missing(Missing { seqs, absence, age, head, summary }));
    }
}

/// Tells a peer of the frames at the start of `seqs` that cannot be sent, and returns the first that
/// can. For `lease`, this node looks for those that somebody may still have.
pub fn decline(
    scope: &mut Scope<'_>,
    stream: &mut Stream,
    to: PeerIndex,
    mut seqs: Range<u64>,
    lease: Duration,
) -> u64 {
    stream.log.trim(&scope.shared.retention);
    while !seqs.is_empty()
        && let Some((end, absence)) = absence(scope, stream, seqs.start)
    {
        let missing = seqs.start..end.min(seqs.end);
        if absence != Absence::Expired && !scope.tag.is_own && !scope.tag.is_flood {
            let below_frontier = missing.start..missing.end.min(stream.repair.frontier());
            stream.repair.adopt(scope, &stream.tree, below_frontier, lease);
        }
        seqs.start = missing.end;
        tell_missing(scope, stream, to, missing, absence);
    }
    seqs.start
}

pub fn handle_want(
    scope: &mut Scope<'_>,
    stream: &mut Stream,
    from: PeerIndex,
    mut seqs: Range<u64>,
    (limit, lease): (u64, Duration),
) {
    let mut limit = limit.min(MAX_BATCH);
    for _ in 0..MAX_STRETCHES {
        seqs.start = decline(scope, stream, from, seqs.clone(), lease);
        let stretch =
            seqs.start..stream.log.next_hole(seqs.start).min(seqs.end).min(seqs.start + limit);
        let Some(peer) = scope.shared.peers.wake(from) else { return };
        if stretch.is_empty() || !peer.has_budget(scope.cx, &scope.shared.retention) {
            return;
        }
        (seqs.start, limit) = (stretch.end, limit - (stretch.end - stretch.start));
        peer.queues.requests.push(scope.cx, scope.tag.slot, stretch);
    }
}

pub fn handle_graft(
    scope: &mut Scope<'_>,
    stream: &mut Stream,
    from: PeerIndex,
    seq: u64,
    falling_for: Duration,
) {
    let (end, retention) = (stream.log.end(), &scope.shared.retention);
    if stream.children.cursor(from, end).is_some_and(|cursor| seq <= cursor) {
        // A child that asks again is most likely impatient, and the link is still bringing the frame.
        let held = stream.log.held(seq, retention);
        if held
            .is_some_and(|held| scope.cx.now - held.arrival.at < 10 * scope.cx.config.graft_timeout)
        {
            return;
        }
    }
    if scope.shared.peers.get(from).is_some_and(|peer| peer.has_budget(scope.cx, retention)) {
        let lease = SEARCH_ROUNDS * scope.cx.config.graft_timeout;
        let cursor = decline(scope, stream, from, seq..stream.head().seq, lease).min(end.max(seq));
        stream.children.insert(&mut scope.shared.peers, scope.tag.slot, from, seq, cursor);
        if let Some(child) = stream.children.get_mut(from).filter(|_| !falling_for.is_zero()) {
            child.falling_since =
                Tick::ZERO + (scope.cx.now - Tick::ZERO).saturating_sub(falling_for);
        }
    }
}

//! The search for frames that a stream lacks: whom to ask next, what they have said, and when
//! that shows that no copy is left.
//!
//! A node asks its neighbours one at a time. One that lacks the frames too looks for them in turn, so
//! the demand spreads until it meets a copy, wherever that is.

use std::ops::Range;
use std::time::Duration;

use smallvec::SmallVec;

use super::frame::Mark;
use super::log::Log;
use super::peers::PeerIndex;
use super::retention::Birth;
use super::scope::Scope;
use super::signal::{Absence, Missing, Signal};
use super::tree::Tree;
use crate::time::Tick;

/// The most holes that one request names.
const MAX_WANTS: usize = 32;
/// The frames asked for at first, and at most. It doubles while they come.
pub const FIRST_BATCH: u64 = 64;
pub const MAX_BATCH: u64 = 4096;
/// How long others look on this node's behalf, and how long it waits for them once a neighbour has
/// dropped the frames, in multiples of its patience with one peer.
pub const SEARCH_ROUNDS: u32 = 10;
/// The wear at which frames that wait behind a hole are delivered without it.
const MAX_WAITING_WEAR: u64 = 192;
/// What is published this much later than a claim, and lies before it, shows the claim to be false.
pub const CLAIM_MARGIN: Duration = Duration::from_millis(500);

/// A peer's word that the stream went on beyond the log, in frames that it cannot send.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Claim {
    pub end: Mark,
    pub birth: Birth,
    pub heard_at: Tick,
}

impl Claim {
    pub fn is_refuted_by(self, birth: Birth) -> bool {
        birth > Birth::new(self.heard_at + CLAIM_MARGIN, Duration::ZERO)
    }

    /// Whether what is `age` old is clearly newer than all that it is said to be about.
    pub fn predates(self, now: Tick, age: Duration) -> bool {
        self.birth.age(now) > age.saturating_add(CLAIM_MARGIN)
    }

    /// What is believed once `other` has been heard too.
    pub fn with(self, other: Self) -> Self {
        let (own, theirs) = (self.end, other.end);
        let end = Mark { seq: own.seq.max(theirs.seq), number: own.number.max(theirs.number) };
        if end == own { self } else { Self { end, birth: self.birth.max(other.birth), ..other } }
    }
}

/// A claim that was reported as a gap, and that a newer frame has since spoken against. Neighbours who
/// have yet to get that frame still repeat it, and it would go round for ever if they were believed.
pub struct Refuted {
    pub claim: Claim,
    pub absence: Absence,
    pub at: Tick,
}

impl Refuted {
    /// Whether `missing` adds nothing to it, at a node that has had the stream up to `end`.
    pub fn is_echoed_by(&self, now: Tick, missing: &Missing<'_>, end: Mark) -> bool {
        let (head, reported) = (missing.head, self.claim.end);
        head.seq <= reported.seq
            && head.number <= reported.number.max(end.number)
            && !self.claim.predates(now, missing.age)
    }
}

/// What peers have said of the frames from the frontier on.
#[derive(Default)]
struct Evidence {
    /// For each peer that has answered, how far it has nothing.
    lacks: SmallVec<[(PeerIndex, u64); 8]>,
    /// How far some peer has dropped the frames, and how far they have expired there.
    dropped: u64,
    expired: u64,
    /// What the parent has last left out, since this node lags. Nothing before it is waited for either.
    skipped: Range<u64>,
    /// A place, and a time by which all before it had been published.
    dated: Option<(u64, Birth)>,
    heard_at: Tick,
}

impl Evidence {
    fn lacks(&self, peer: PeerIndex) -> u64 {
        self.lacks.iter().find(|(each, _)| *each == peer).map_or(0, |(_, end)| *end)
    }

    /// Frame `seq` has come, so whoever said that it was gone was wrong from there on. If it is newer
    /// than was said, the frames before it may be too, and may then be owed.
    fn refute(&mut self, now: Tick, seq: u64, birth: Birth) {
        let age = birth.age(now).saturating_add(CLAIM_MARGIN);
        if self.dated.is_some_and(|(end, said)| seq < end && said.age(now) > age) {
            *self = Self::default();
        }
        (self.dropped, self.expired) = (self.dropped.min(seq), self.expired.min(seq));
        self.lacks.iter_mut().for_each(|(_, end)| *end = seq.min(*end));
        if self.skipped.contains(&seq) {
            self.skipped.end = seq;
        }
    }
}

/// What has been asked of one peer.
#[derive(Clone, Copy)]
struct Request {
    peer: PeerIndex,
    first: u64,
    last: u64,
}

#[derive(Default)]
pub struct Search {
    pub due: Tick,
    /// The start of the first hole, and since when it has been that.
    stuck: (u64, Tick),
    pub claim: Option<Claim>,
    /// Frames that peers have asked for in vain, and until when to look for them.
    demand: Option<(Range<u64>, Tick)>,
    evidence: Evidence,
    request: Option<Request>,
    /// The peers that have been asked in a row with no wait between them.
    asked_at_once: usize,
    batch: u64,
    /// Whether a frame that was sought has come since the last look, and whether it ended a batch.
    has_progress: bool,
    is_batch_done: bool,
}

/// The peers that may have frame `seq`, or be able to get it.
pub fn sources<'a>(
    scope: &'a Scope<'_>,
    tree: &'a Tree,
    seq: u64,
) -> impl Iterator<Item = PeerIndex> + 'a {
    scope.shared.peers.indices().filter(move |peer| {
        let edge = tree.edge(*peer);
        edge.alias.is_some()
            && (scope.shared.peers.is_member(*peer)
                || tree.parent() == Some(*peer)
                || edge.end > seq)
    })
}

impl Search {
    /// It first leaves the links time to resend what they have lost.
    pub fn new(scope: &Scope<'_>, tree: &Tree, frontier: u64) -> Self {
        let due = scope.cx.now + scope.shared.peers.patience(scope.cx, tree.parent());
        Self { due, stuck: (frontier, scope.cx.now), ..Self::default() }
    }

    pub fn is_in_demand(&self, seqs: &Range<u64>) -> bool {
        self.demand
            .as_ref()
            .is_some_and(|(wanted, _)| seqs.start < wanted.end && wanted.start < seqs.end)
    }

    /// How far frames are known to have expired elsewhere, and to have been dropped.
    pub fn gone(&self) -> (u64, u64) {
        (self.evidence.expired, self.evidence.dropped)
    }

    /// A time by which, as far as peers have said, all frames before `seq` had been published.
    pub fn birth_before(&self, seq: u64) -> Birth {
        self.evidence
            .dated
            .filter(|(end, _)| seq <= *end)
            .map_or(Birth::UNKNOWN, |(_, birth)| birth)
    }

    pub fn forget(&mut self, peer: PeerIndex) {
        self.evidence.lacks.retain(|(each, _)| *each != peer);
    }

    /// Goes on at once from a frontier that has moved back.
    pub fn rewind(&mut self, now: Tick) {
        self.evidence.lacks.clear();
        (self.is_batch_done, self.due) = (true, now);
    }

    /// Looks for frames on a peer's behalf.
    pub fn adopt(&mut self, now: Tick, seqs: Range<u64>, until: Tick) {
        self.demand = Some(match self.demand.take() {
            Some((old, then)) => {
                (old.start.min(seqs.start)..old.end.max(seqs.end), until.max(then))
            }
            None => {
                self.due = now;
                (seqs, until)
            }
        });
    }

    /// Takes a frame that has filled a hole if it `is_late`, and otherwise has become the last.
    /// `frontier` is where the first hole began before that.
    pub fn handle_frame(
        &mut self,
        now: Tick,
        (seqs, frontier): (&Range<u64>, u64),
        birth: Birth,
        is_late: bool,
    ) {
        if !is_late {
            self.claim.take_if(|claim| claim.end.seq <= seqs.end || claim.is_refuted_by(birth));
            self.evidence.refute(now, seqs.start, birth);
        }
        // On a lossy link newer holes are filled all the time, which does nothing for the first.
        let is_sought = seqs.start <= self.request.map_or(0, |it| it.last).max(frontier);
        self.has_progress |= (is_late && is_sought) || self.claim.is_some();
        if self.request.is_some_and(|request| seqs.contains(&request.last)) {
            (self.is_batch_done, self.due) = (true, now);
        }
    }

    pub fn handle_missing(
        &mut self,
        scope: &Scope<'_>,
        tree: &Tree,
        frontier: u64,
        from: PeerIndex,
        missing: &Missing<'_>,
    ) {
        let (now, seqs, evidence) = (scope.cx.now, &missing.seqs, &mut self.evidence);
        let lacks = evidence.lacks(from).max(frontier);
        if seqs.start <= lacks {
            evidence.lacks.retain(|(each, _)| *each != from);
            evidence.lacks.push((from, lacks.max(seqs.end)));
        }
        if tree.has_say(scope, from) && missing.absence != Absence::Sought {
            let dated = (seqs.end, Birth::new(now, missing.age));
            evidence.dated =
                evidence.dated.filter(|old| (old.0, dated.1) > (dated.0, old.1)).or(Some(dated));
            evidence.heard_at = now;
            if missing.absence == Absence::Expired {
                evidence.expired = evidence.expired.max(seqs.end);
            } else if missing.absence == Absence::Skipped && tree.parent() == Some(from) {
                evidence.skipped = seqs.clone();
            }
            evidence.dropped = evidence.dropped.max(seqs.end);
        }
        let is_answer = |request: Request| request.peer == from && seqs.contains(&request.first);
        let has_more = self.asked_at_once + 1 < scope.shared.peers.indices().count();
        if self.request.is_none_or(|request| is_answer(request) && has_more) {
            (self.due, self.has_progress) = (now, false);
            self.asked_at_once += usize::from(self.request.is_some());
        } else if self.request.is_some_and(is_answer) {
            (self.asked_at_once, self.request) =
                (0, self.request.map(|it| Request { first: u64::MAX, ..it }));
        }
    }

    /// The holes that this node's own readers wait for.
    fn holes(&self, log: &Log, frontier: u64) -> impl Iterator<Item = Range<u64>> {
        log.holes(frontier..log.end().max(self.claim.map_or(0, |claim| claim.end.seq)))
    }

    /// The first hole, if no copy of it is left or if waiting longer would cost the frames behind it.
    pub fn hopeless_hole(
        &mut self,
        scope: &Scope<'_>,
        log: &Log,
        tree: &Tree,
        frontier: u64,
    ) -> Option<(Range<u64>, Absence)> {
        let (now, hole) = (scope.cx.now, self.holes(log, frontier).next());
        if hole.is_none() || self.stuck.0 != frontier {
            self.stuck = (frontier, now);
        }
        let (hole, evidence) = (hole?, &self.evidence);
        let (retention, time) = (&scope.shared.retention, scope.cx.config.retention_time);
        let follower = log.held(hole.end, retention);
        let cannot_wait = follower.map_or(now - self.stuck.1 >= time, |held| {
            now - held.arrival.at >= time * 7 / 8
                || retention.wear(held.offset) > MAX_WAITING_WEAR
                || hole.end <= evidence.skipped.end
        });
        if cannot_wait {
            return Some((hole, Absence::Dropped));
        }
        if evidence.lacks.is_empty()
            || !sources(scope, tree, hole.start).all(|peer| evidence.lacks(peer) >= hole.end)
        {
            return None;
        }
        if evidence.expired >= hole.end {
            return Some((hole, Absence::Expired));
        }
        let is_dropped = evidence.dropped >= hole.end
            || follower.is_some_and(|held| held.arrival.is_older_than(now, time));
        let since = follower.map_or(self.stuck.1, |held| held.arrival.at);
        let is_over =
            now - since >= SEARCH_ROUNDS * scope.shared.peers.patience(scope.cx, tree.parent());
        (is_dropped && is_over).then_some((hole, Absence::Dropped))
    }

    /// Asks if that is due, and returns whether there is anything left to do.
    pub fn poll(
        &mut self,
        scope: &mut Scope<'_>,
        log: &Log,
        tree: &mut Tree,
        frontier: u64,
    ) -> bool {
        let now = scope.cx.now;
        self.demand
            .take_if(|(seqs, until)| *until <= now || log.holes(seqs.clone()).next().is_none());
        // A peer's word may come before the frames that show the hole.
        let is_warned = self.evidence.dropped > frontier
            && now - self.evidence.heard_at < SEARCH_ROUNDS * scope.cx.config.graft_timeout;
        let is_open =
            is_warned || self.demand.is_some() || self.holes(log, frontier).next().is_some();
        if is_open && self.due <= now {
            self.ask(scope, log, tree, frontier);
        }
        is_open
    }

    /// Asks the same peer for more if it has brought a whole batch, and otherwise the next, unless
    /// frames are still coming.
    fn ask(&mut self, scope: &mut Scope<'_>, log: &Log, tree: &mut Tree, frontier: u64) {
        let now = scope.cx.now;
        let patience = |scope: &Scope<'_>, peer| scope.shared.peers.patience(scope.cx, peer);
        let is_batch_done = std::mem::take(&mut self.is_batch_done);
        if (std::mem::take(&mut self.has_progress) && !is_batch_done) || scope.shared.is_held_up {
            return self.due = now + patience(scope, tree.parent()) / 2;
        }
        self.batch = if is_batch_done {
            (2 * self.batch).clamp(FIRST_BATCH, MAX_BATCH)
        } else {
            FIRST_BATCH
        };

        let own_lease = SEARCH_ROUNDS * patience(scope, tree.parent());
        let (demand, until) = self.demand.clone().unwrap_or_default();
        // What has expired somewhere comes last, or the rest would be fetched at the pace of its time-outs.
        let end = demand.end.min(frontier);
        let expired = self.evidence.expired.min(end).max(demand.start);
        let for_others = log
            .holes(expired..end)
            .chain(log.holes(demand.start..expired.min(end)))
            .map(|seqs| (seqs, until - now));
        // Newer holes are left to the links, which are resending them already.
        let is_old = |seqs: &Range<u64>| {
            let follower = log.held(seqs.end, &scope.shared.retention);
            seqs.start == frontier
                || follower
                    .is_none_or(|held| now - held.arrival.at >= scope.cx.config.graft_timeout)
        };
        let own = self.holes(log, frontier).take_while(is_old).map(|seqs| (seqs, own_lease));
        let wants: SmallVec<[_; MAX_WANTS]> =
            own.take(MAX_WANTS / 2).chain(for_others).take(MAX_WANTS).collect();

        // Whoever has announced most is asked first, since it is the likeliest to be alive.
        let order = |peer: &PeerIndex| match self.request {
            Some(last) => peer.0.wrapping_sub(last.peer.0 + u16::from(!is_batch_done)).into(),
            None => u64::MAX - tree.edge(*peer).end,
        };
        let lowest = wants.iter().map(|(seqs, _)| seqs.start).min();
        let peer = lowest.and_then(|seq| sources(scope, tree, seq).min_by_key(order));
        self.due = now + patience(scope, peer);
        let Some(peer) = peer else { return };
        tree.edge_mut(peer).is_asked = true;
        scope.cx.counters.broadcast.repair_requests += 1;
        let (limit, first) = ((self.batch / wants.len() as u64).max(FIRST_BATCH / 4), &wants[0].0);
        self.request = Some(Request {
            peer,
            first: first.start,
            last: first.end.min(first.start + limit) - 1,
        });
        wants
            .into_iter()
            .for_each(|(seqs, lease)| scope.signal(peer, Signal::Want { seqs, limit, lease }));
    }
}

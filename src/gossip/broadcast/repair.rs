//! One stream's repair frontier: how far every frame has arrived or has been given up.
//!
//! Only frames move it. A peer's word that a stream went further is at most reported as a gap, and
//! whatever then arrives is still taken. So no signal can silence a stream.

use std::ops::Range;
use std::time::Duration;

use super::log::Log;
use super::peers::PeerIndex;
use super::retention::Birth;
use super::scope::Scope;
use super::search::{Claim, FIRST_BATCH, SEARCH_ROUNDS, Search};
use super::signal::{Absence, Missing};
use super::tree::Tree;
use crate::time::Tick;

/// Frames that have just been given up.
pub struct Loss {
    pub end: u64,
    /// A time by which they had all been published.
    pub birth: Birth,
}

#[repr(C)]
pub struct Repair {
    /// Every frame from `start` up to here has arrived, or has been given up.
    frontier: u64,
    search: Option<Box<Search>>,
    /// The end of the stream by a peer's word, if the frames up to it have been given up.
    lost_tail: Option<Box<(Claim, Absence)>>,
    /// While it is not known where this node must begin: how many frames further back to look next.
    step_back: u64,
    start: u64,
    /// No frame from here to the frontier has been given up.
    intact_from: u64,
}

impl Repair {
    pub fn new(start: u64, is_start_sure: bool) -> Self {
        let step_back = if is_start_sure { 0 } else { start.min(FIRST_BATCH) };
        let start = start - step_back;
        let step_back = if start == 0 { 0 } else { step_back };
        Self {
            frontier: start,
            search: None,
            step_back,
            start,
            intact_from: start,
            lost_tail: None,
        }
    }

    #[inline]
    pub fn frontier(&self) -> u64 {
        self.frontier
    }

    /// The first frame that this node is owed, once that is known.
    #[inline]
    pub fn start(&self) -> Option<u64> {
        (self.step_back == 0).then_some(self.start)
    }

    pub fn intact(&self) -> Range<u64> {
        self.intact_from..self.frontier
    }

    #[inline]
    pub fn lost_tail(&self) -> Option<(Claim, Absence)> {
        self.lost_tail.as_deref().copied()
    }

    /// How far peers have said that the stream went, in frames that they cannot send.
    pub fn claimed_end(&self) -> u64 {
        let claims = self
            .search
            .iter()
            .filter_map(|it| it.claim)
            .chain(self.lost_tail().map(|(tail, _)| tail));
        claims.map(|claim| claim.end.seq).max().unwrap_or(0)
    }

    pub fn deadline(&self) -> Tick {
        self.search.as_ref().map_or(Tick::NEVER, |search| search.due)
    }

    /// Whether frame `seq` is the next, with nothing missing and nothing sought.
    #[inline]
    pub fn expects(&self, seq: u64) -> bool {
        self.frontier == seq && self.search.is_none() && self.lost_tail.is_none()
    }

    /// Takes a frame that [`Repair::expects`].
    #[inline]
    pub fn step(&mut self) {
        self.frontier += 1;
    }

    /// Whether a frame behind the frontier is wanted by a peer.
    pub fn is_in_demand(&self, seqs: &Range<u64>) -> bool {
        self.search.as_ref().is_some_and(|search| search.is_in_demand(seqs))
    }

    /// Whether this node has not had frame `seq` before, so that its children have not either.
    pub fn is_first_copy(&self, seq: u64) -> bool {
        !(self.start..self.frontier).contains(&seq)
    }

    /// Whether this node has had all of `seqs`.
    pub fn has_had(&self, log: &Log, seqs: &Range<u64>) -> bool {
        seqs.end <= self.frontier
            && log.holes(seqs.start..seqs.end.min(self.intact_from)).next().is_none()
    }

    /// Why a frame that has no entry in the log cannot be sent, and how far the same holds.
    pub fn absence(&self, scope: &Scope<'_>, log: &Log, seq: u64) -> (u64, Absence) {
        let (floor, birth) = log.floor();
        let is_floor_old =
            floor > self.start && birth.age(scope.cx.now) >= scope.cx.config.retention_time;
        let (expired, dropped) = self.search.as_ref().map_or((0, 0), |search| search.gone());
        let (tail, its_absence) =
            self.lost_tail().map_or((0, Absence::Sought), |(tail, why)| (tail.end.seq, why));
        let had = if seq >= self.start { self.frontier.max(floor) } else { 0 };
        let causes = [
            (if is_floor_old { floor } else { 0 }.max(expired), Absence::Expired),
            (had.max(dropped), Absence::Dropped),
            (self.start, Absence::Sought),
            (tail, its_absence),
        ];
        let (end, absence) =
            causes.into_iter().find(|(end, _)| seq < *end).unwrap_or((u64::MAX, Absence::Sought));
        (log.next_entry(seq).map_or(end, |next| next.min(end)), absence)
    }

    /// A time by which, as far as peers have said, all frames before `seq` had been published.
    pub fn birth_before(&self, seq: u64) -> Birth {
        let tail = self.lost_tail().filter(|(tail, _)| seq <= tail.end.seq);
        let by_search =
            self.search.as_ref().map_or(Birth::UNKNOWN, |search| search.birth_before(seq));
        match tail {
            // The end's own date stands, or one peer's false date would hide another's true claim.
            Some((tail, _)) if seq == tail.end.seq => tail.birth,
            Some((tail, _)) => tail.birth.min(by_search),
            None => by_search,
        }
    }

    fn search(&mut self, scope: &Scope<'_>, tree: &Tree) -> &mut Search {
        self.search.get_or_insert_with(|| Box::new(Search::new(scope, tree, self.frontier)))
    }

    /// Looks at once for the frames before the log's first, if this node is owed any.
    pub fn begin(&mut self, scope: &Scope<'_>, log: &Log, tree: &Tree) {
        if self.frontier < log.end() {
            self.search(scope, tree).due = scope.cx.now;
        }
    }

    /// Takes a peer's word for where this node must begin, if that is not known yet.
    pub fn anchor(&mut self, now: Tick, log: &Log, start: u64) {
        if self.step_back > 0 {
            self.begin_at(now, log, start.min(log.end()));
            self.step_back = 0;
        }
    }

    fn begin_at(&mut self, now: Tick, log: &Log, start: u64) {
        (self.start, self.intact_from, self.frontier) = (start, start, log.next_hole(start));
        self.search.iter_mut().for_each(|search| search.rewind(now));
    }

    /// Counts the frames before `seq` as never had.
    pub fn disown(&mut self, seq: u64) {
        (self.start, self.intact_from) = (self.start.max(seq), self.intact_from.max(seq));
    }

    /// Goes back in growing steps until it meets a frame that is older than `owed`.
    fn seek_start(&mut self, scope: &Scope<'_>, log: &Log, owed: Duration) {
        while self.step_back > 0
            && let Some(held) = log.held(self.start, &scope.shared.retention)
        {
            if self.start == 0 || held.arrival.is_older_than(scope.cx.now, owed) {
                return self.step_back = 0;
            }
            self.step_back = (2 * self.step_back).min(self.start);
            self.begin_at(scope.cx.now, log, self.start - self.step_back);
        }
    }

    /// Takes a frame that has just been entered in the log, and that filled a hole if it `is_late`.
    pub fn handle_frame(
        &mut self,
        scope: &Scope<'_>,
        (log, tree): (&Log, &Tree),
        seqs: Range<u64>,
        birth: Birth,
        is_late: bool,
    ) {
        if seqs.end > self.frontier
            && self.lost_tail.take().is_some_and(|tail| seqs.start >= tail.0.end.seq)
        {
            // What lies between has been searched for, and reported.
            (self.frontier, self.intact_from) = (seqs.start, seqs.start);
        }
        let before = self.frontier;
        self.frontier = log.next_hole(before);
        if self.frontier < log.end() || self.search.is_some() {
            self.search(scope, tree).handle_frame(scope.cx.now, (&seqs, before), birth, is_late);
        }
    }

    /// Looks for frames on a peer's behalf.
    pub fn adopt(&mut self, scope: &Scope<'_>, tree: &Tree, seqs: Range<u64>, lease: Duration) {
        // Each hop shortens the lease, so that nodes cannot keep each other looking for ever.
        let (now, patience) = (scope.cx.now, scope.cx.config.graft_timeout);
        let lease = lease.min(4 * SEARCH_ROUNDS * patience).saturating_sub(patience / 2);
        if !lease.is_zero() && !seqs.is_empty() {
            self.search(scope, tree).adopt(now, seqs, now + lease);
        }
    }

    pub fn handle_missing(
        &mut self,
        scope: &Scope<'_>,
        (log, tree): (&Log, &Tree),
        from: PeerIndex,
        missing: &Missing<'_>,
    ) {
        let (now, frontier, Missing { seqs, head, .. }) = (scope.cx.now, self.frontier, missing);
        let tail = self.lost_tail().map(|(tail, _)| tail);
        let is_believed = tree.has_say(scope, from) && seqs.end > log.end();
        let claim = Some(Claim { end: *head, birth: Birth::new(now, missing.age), heard_at: now })
            .filter(|_| is_believed && (log.end() + 1..=seqs.end).contains(&head.seq))
            .map(|claim| {
                let is_newer = |tail: &Claim| {
                    missing.absence != Absence::Sought
                        && tail.end != claim.end
                        && tail.is_refuted_by(claim.birth)
                };
                tail.filter(|tail| !is_newer(tail)).map_or(claim, |tail| tail.with(claim))
            })
            .filter(|claim| Some(*claim) != tail);
        let is_news = is_believed && tail.is_none_or(|tail| seqs.end > tail.end.seq);
        if self.search.is_some() || claim.is_some() || is_news {
            let search = self.search(scope, tree);
            search.claim =
                claim.map(|new| search.claim.map_or(new, |old| old.with(new))).or(search.claim);
            search.handle_missing(scope, tree, frontier, from, missing);
        }
    }

    pub fn remove(&mut self, peer: PeerIndex) {
        self.search.iter_mut().for_each(|search| search.forget(peer));
    }

    /// Gives up what cannot be had, and asks for the rest if that is due. `owed` is how far back in
    /// time this node's subscribers are owed messages.
    pub fn poll(
        &mut self,
        scope: &mut Scope<'_>,
        log: &Log,
        tree: &mut Tree,
        owed: Duration,
    ) -> Option<Loss> {
        self.search.as_ref()?;
        self.seek_start(scope, log, owed);
        let (search, mut loss) = (self.search.as_mut()?, None);
        while let Some((hole, absence)) = search.hopeless_hole(scope, log, tree, self.frontier) {
            let mut birth = search.birth_before(hole.end);
            self.step_back = 0;
            if hole.end <= log.end() {
                (self.frontier, self.intact_from) = (log.next_hole(hole.end), hole.end);
            } else if let Some(claim) = search.claim.take() {
                (self.frontier, self.lost_tail) = (log.end(), Some(Box::new((claim, absence))));
                birth = claim.birth;
            }
            loss = Some(Loss { end: hole.end, birth });
        }
        if !search.poll(scope, log, tree, self.frontier) {
            self.search = None;
        }
        loss
    }
}

//! How much of this node's own stream a neighbour is known to hold.
//!
//! A message is accepted when one does, or at once on a node that is alone. It is acknowledged only
//! in the first case, and until then it stays in retention whatever its age.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use smallvec::SmallVec;

use super::frame::Mark;
use super::peers::PeerIndex;
use super::retention::Held;
use super::scope::Scope;
use super::signal::Signal;
use super::stream::Stream;
use crate::time::Tick;

/// Questions that may be open at once. Past this, the last grows.
const MAX_OPEN: usize = 256;
/// How long the one neighbour that is asked first has, beside four round trips, before all are asked.
const FIRST_PATIENCE: Duration = Duration::from_millis(20);
/// How often a neighbour is asked while nobody waits for the answer.
const BACKGROUND_INTERVAL: Duration = Duration::from_secs(1);

/// Counts of a lane's messages. Long ones are counted apart, since short ones overtake them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Receipt {
    pub short: u64,
    pub long: u64,
}

impl Receipt {
    #[inline]
    fn covers(self, other: Self) -> bool {
        self.short >= other.short && self.long >= other.long
    }

    fn max(self, other: Self) -> Self {
        Self { short: self.short.max(other.short), long: self.long.max(other.long) }
    }
}

#[derive(Default)]
pub struct Acceptance {
    accepted: Receipt,
    /// What somebody waits for.
    wanted: Receipt,
    /// The stream to which the rest refers.
    stream: u64,
    accepted_end: u64,
    acknowledged: Mark,
    /// The ends that have been asked about, each with what it stands for.
    open: VecDeque<(u64, Receipt)>,
    /// When to ask everybody, unless an answer has come.
    retry_at: Option<Tick>,
    /// When to ask next although nobody waits, and whether the last such question is unanswered.
    background: (Tick, bool),
    /// The neighbour that answered last.
    keeper: Option<PeerIndex>,
}

impl Acceptance {
    pub fn deadline(&self) -> Tick {
        self.retry_at.unwrap_or(Tick::NEVER)
    }

    /// Whether all of `receipt` is accepted. If not, it is asked for.
    #[inline]
    pub fn covers(&mut self, receipt: Receipt) -> bool {
        self.wanted = self.wanted.max(receipt);
        self.accepted.covers(receipt)
    }

    /// Accepts all that has been published, with no neighbour's word.
    pub fn waive(&mut self, published: Receipt, stream: Option<&Stream>) {
        (self.accepted, self.retry_at) = (published, None);
        self.open.clear();
        if let Some(stream) = stream.filter(|stream| stream.tag.id == self.stream) {
            self.accepted_end = stream.log.end();
        }
    }

    /// The messages that no other node is known to have.
    pub fn unacknowledged(&self, stream: &Stream) -> u64 {
        let acknowledged = if stream.tag.id == self.stream { self.acknowledged.number } else { 0 };
        if stream.tag.is_flood { 0 } else { stream.end().number - acknowledged }
    }

    pub fn handle_held(
        &mut self,
        scope: &Scope<'_>,
        stream: &Stream,
        from: PeerIndex,
        seqs: &Range<u64>,
        is_leaving: bool,
    ) {
        if stream.tag.id != self.stream || seqs.end > stream.log.end() {
            return;
        }
        // Frames that have been overwritten cannot be handed on, only reported.
        let oldest = stream.log.next_entry(0).unwrap_or(stream.log.end());
        if seqs.start <= self.acknowledged.seq.max(oldest) && seqs.end > self.acknowledged.seq {
            let next = stream
                .log
                .held(seqs.end, &scope.shared.retention)
                .map(|held| held.frame.header.number);
            let number = if seqs.end == stream.log.end() {
                stream.end().number
            } else {
                next.unwrap_or(self.acknowledged.number)
            };
            (self.acknowledged, self.background.1) = (Mark { seq: seqs.end, number }, false);
        }
        if seqs.start <= self.accepted_end.max(oldest)
            && seqs.end >= self.accepted_end
            && scope.shared.peers.is_member(from)
        {
            self.accepted_end = seqs.end;
            while let Some((_, receipt)) = self.open.pop_front_if(|(end, _)| *end <= seqs.end) {
                (self.accepted, self.keeper) = (receipt, Some(from).filter(|_| !is_leaving));
                self.retry_at = self.open.front().map(|_| scope.cx.now + self.patience(scope));
            }
        }
    }

    fn patience(&self, scope: &Scope<'_>) -> Duration {
        let keeper = self.keeper.and_then(|keeper| scope.shared.peers.get(keeper));
        FIRST_PATIENCE + 4 * keeper.map_or(Duration::ZERO, |peer| peer.rtt)
    }

    /// Keeps what is unacknowledged from expiring, and its stream from being forgotten.
    pub fn protect(&self, scope: &mut Scope<'_>, stream: &mut Stream) {
        if self.unacknowledged(stream) == 0 {
            return;
        }
        let (now, retention) = (scope.cx.now, &mut scope.shared.retention);
        stream.life.kept_until = now + scope.cx.config.forget_after();
        stream.log.trim(retention);
        let oldest = stream
            .log
            .next_entry(self.acknowledged.seq)
            .and_then(|seq| stream.log.held(seq, retention));
        let is_old = |held: &Held<'_>| now - held.arrival.at > scope.cx.config.retention_time / 2;
        if let Some(offset) = oldest.filter(is_old).map(|held| held.offset) {
            retention.pin(now, offset);
        }
    }

    /// Asks what is due. `is_urgent` says that the whole stream should be acknowledged soon.
    #[inline]
    pub fn poll(
        &mut self,
        scope: &mut Scope<'_>,
        stream: &mut Stream,
        published: Receipt,
        is_urgent: bool,
    ) {
        let (now, end) = (scope.cx.now, stream.log.end());
        if stream.tag.id != self.stream {
            let background = (now + BACKGROUND_INTERVAL, false);
            *self = Self {
                stream: stream.tag.id,
                accepted: self.accepted,
                wanted: self.wanted,
                background,
                ..Self::default()
            };
        }
        if stream.tag.is_flood {
            return;
        }
        let asked = self.open.back().map_or(self.accepted, |(_, receipt)| *receipt);
        let is_new = self.wanted.short > asked.short
            || (self.wanted.long > asked.long && published.long >= self.wanted.long);
        let is_overdue = self.retry_at.is_some_and(|at| at <= now);
        if scope.shared.peers.members == 0 {
            self.retry_at = None;
        } else if is_new || is_overdue || (self.retry_at.is_none() && !self.open.is_empty()) {
            self.follow_up(scope, stream, published, is_overdue);
        }
        let is_hurried = is_urgent && !self.background.1;
        if self.acknowledged.seq < end && (self.background.0 <= now || is_hurried) {
            let interval = BACKGROUND_INTERVAL.min(scope.cx.config.retention_time / 4);
            let insists = std::mem::replace(&mut self.background, (now + interval, true)).1;
            self.ask(scope, stream, self.acknowledged.seq, insists);
        }
    }

    fn follow_up(
        &mut self,
        scope: &mut Scope<'_>,
        stream: &mut Stream,
        published: Receipt,
        is_overdue: bool,
    ) {
        let end = stream.log.end();
        if self.open.back().is_none_or(|last| *last != (end, published)) {
            self.open.truncate(MAX_OPEN - 1);
            self.open.push_back((end, published));
        }
        // With nobody to ask yet, each turn tries again.
        if self.ask(scope, stream, self.accepted_end, is_overdue) {
            let patience =
                if is_overdue { scope.cx.config.graft_timeout } else { self.patience(scope) };
            self.retry_at = self.retry_at.filter(|_| !is_overdue).or(Some(scope.cx.now + patience));
        } else {
            self.retry_at = None;
        }
    }

    /// Asks one child about the frames from `from` on or, if it `insists`, everybody. Returns whether
    /// there was anybody.
    fn ask(&self, scope: &mut Scope<'_>, stream: &mut Stream, from: u64, insists: bool) -> bool {
        stream.log.trim(&scope.shared.retention);
        let seqs = stream.log.next_entry(from).unwrap_or(stream.log.end())..stream.log.end();
        let keepers =
            scope.shared.peers.keepers().filter(|peer| stream.tree.edge(*peer).is_introduced);
        let mut keepers = SmallVec::<[_; 8]>::from_iter(keepers);
        let children = keepers.iter().copied().filter(|peer| stream.children.contains(*peer));
        if let Some(child) =
            children.min_by_key(|peer| Some(*peer) != self.keeper).filter(|_| !insists)
        {
            keepers = SmallVec::from_slice(&[child]);
        }
        for peer in &keepers {
            scope.signal(*peer, Signal::Confirm { seqs: seqs.clone(), insists });
        }
        !keepers.is_empty()
    }
}

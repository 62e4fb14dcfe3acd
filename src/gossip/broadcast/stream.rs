//! A stream is what one node publishes on one lane in one life. This type holds the parts that
//! follow one, and passes frames and signals to those that they concern.

use std::time::Duration;

use smallvec::SmallVec;

use super::children::Children;
use super::delivery::Delivering;
use super::frame::{Frame, Header, Mark, relabel};
use super::lag;
use super::log::Log;
use super::peers::{Extent, PeerIndex, PeerSet};
use super::reader::{Reader, View};
use super::repair::{Loss, Repair};
use super::retention::{Arrival, Birth, Offset, Retention};
use super::scope::{Scope, Shared, Tag};
use super::search::Refuted;
use super::signal::{Absence, Hint, Missing, Predecessor, Signal, Summary};
use super::tree::Tree;
use crate::gossip::context::Context;
use crate::gossip::{Gap, Position, Subjects, replies};
use crate::time::Tick;

/// How far before a flood's first frame others may still be new.
const FLOOD_REORDERING: u64 = 1 << 14;

/// A summary that covers this many frames holds for all that the stream can ever have.
pub const SEALED: u64 = (1 << 56) - 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    New,
    Duplicate,
    TooOld,
    /// New, but the log is in too many pieces to take it.
    NoRoom,
}

/// A stream's age, and how long it is remembered.
pub struct Life {
    pub birth: Birth,
    pub learned_at: Tick,
    /// It is not forgotten before this, nor while its last frame is recent.
    pub kept_until: Tick,
    pub predecessor: Option<Predecessor>,
    /// What its id was made from.
    pub salt: u64,
    /// Until when frames from behind the frontier are wanted by a subscriber here.
    pub recalled_until: Tick,
}

impl Life {
    /// Of a stream that is first heard of now, at this age.
    pub fn new(cx: &Context, age: Duration, predecessor: Option<Predecessor>) -> Self {
        let kept_until = cx.now + cx.config.forget_after();
        Self {
            birth: Birth::new(cx.now, age),
            learned_at: cx.now,
            kept_until,
            predecessor,
            salt: 0,
            recalled_until: Tick::ZERO,
        }
    }
}

/// The subjects of all frames before the repair frontier, and before `covers`.
#[derive(Default)]
pub struct Coverage {
    patterns: SmallVec<[u8; 16]>,
    covers: u64,
}

impl Coverage {
    pub fn subjects(&self) -> Subjects {
        Subjects::of(&self.patterns)
    }

    pub fn is_sealed(&self) -> bool {
        self.covers >= SEALED
    }

    pub fn merge(&mut self, summary: Summary<'_>) {
        self.covers = self.covers.max(summary.covers);
        if *self.patterns != *summary.patterns {
            let mut subjects = self.subjects();
            subjects.merge(&Subjects::of(summary.patterns));
            self.patterns = SmallVec::from_slice(subjects.as_bytes());
        }
    }
}

/// The fields that every frame touches come first, in as few cache lines as they fit.
#[repr(C, align(64))]
pub struct Stream {
    pub log: Log,
    /// The number of the first message after the log's end. It is zero while that is not known.
    next_number: u64,
    last_frame_at: Option<Tick>,
    /// Whether it is in the announcer's queue.
    pub is_announcing: bool,
    pub repair: Repair,
    pub delivering: Delivering,
    pub tag: Tag,
    pub children: Children,
    pub tree: Tree,
    pub life: Life,
    pub coverage: Coverage,
    /// Its earliest entry in the timer queue.
    pub timer: Tick,
    /// When each kind of hint last passed upstream.
    hinted_at: [Tick; 3],
    pub refuted: Option<Box<Refuted>>,
}

impl Stream {
    pub const HOT_LINES: usize = (std::mem::offset_of!(Self, tree) + 16).div_ceil(64);

    /// A stream that is followed from `start`.
    pub fn new(tag: Tag, start: Mark, life: Life) -> Self {
        let floor = if tag.is_flood { start.seq.saturating_sub(FLOOD_REORDERING) } else { 0 };
        Self {
            log: Log::new(start.seq, (floor, Birth::UNKNOWN)),
            next_number: start.number,
            last_frame_at: None,
            is_announcing: false,
            repair: Repair::new(start.seq, true),
            delivering: Delivering::new(Reader::new(start.seq, Some(start.number), None)),
            tag,
            children: Children::default(),
            tree: Tree::default(),
            life,
            coverage: Coverage::default(),
            timer: Tick::NEVER,
            hinted_at: [Tick::ZERO; 3],
            refuted: None,
        }
    }

    pub fn scope<'a>(&self, cx: &'a mut Context, shared: &'a mut Shared) -> Scope<'a> {
        Scope { cx, shared, tag: self.tag }
    }

    /// The place after the last frame that it has had.
    #[inline]
    pub fn end(&self) -> Mark {
        Mark { seq: self.log.end(), number: self.next_number }
    }

    /// The furthest place that it knows of. Its number is right only if nothing before it is awaited.
    #[inline]
    pub fn head(&self) -> Mark {
        // A false claim must not hide messages that this node has had from those who ask it.
        let at_least = |end: Mark| Mark { number: end.number.max(self.next_number), ..end };
        self.repair.lost_tail().map_or(self.end(), |(tail, _)| at_least(tail.end))
    }

    /// Starts again with an empty log, at another place.
    pub fn restart(&mut self, log: Log, number: u64, repair: Repair, reader: Reader) {
        (self.log, self.next_number, self.repair) = (log, number, repair);
        self.children = Children::default();
        self.delivering.restart(reader, self.repair.start().is_some());
    }

    pub fn summary(&self) -> Summary<'_> {
        let covers = self.coverage.covers.max(self.repair.frontier());
        Summary { patterns: &self.coverage.patterns, covers }
    }

    /// Notice that any number of its messages may be missing, anywhere in it.
    pub fn unknown_gap(&self) -> Gap {
        let is_bounded = self.coverage.is_sealed();
        let subjects = if is_bounded { self.coverage.subjects() } else { Subjects::all() };
        Gap { subjects, ..Gap::unknown(Some(self.tag.origin)) }
    }

    /// Covers what it has carried, as subscribers here see it.
    pub fn subjects(&self, shared: &Shared) -> Subjects {
        let (mut subjects, is_partial) = (self.coverage.subjects(), shared.is_partial(&self.tag));
        if is_partial {
            subjects.merge(&replies::inboxes(&subjects));
        }
        // It is rightly empty where a grant has kept everything out.
        if subjects.is_empty() && !is_partial && !self.coverage.is_sealed() {
            Subjects::all()
        } else {
            subjects
        }
    }

    /// Notice of the messages before number `before`, unless none of them could have come here.
    #[cold]
    pub fn gap(&self, shared: &Shared, before: u64, missed: Option<u64>) -> Option<Gap> {
        Some(self.subjects(shared)).filter(|subjects| !subjects.is_empty()).map(|subjects| Gap {
            origin: Some(self.tag.origin),
            // Behind a filter, nobody can say how many of them would have passed it.
            missed: missed.filter(|_| !shared.is_partial(&self.tag)),
            subjects,
            resumes_at: Some(Position { stream: self.tag.id, number: before }),
        })
    }

    pub fn has_had_frames(&self) -> bool {
        self.last_frame_at.is_some()
    }

    pub fn is_quiet_for(&self, now: Tick, span: Duration) -> bool {
        self.last_frame_at.is_some_and(|at| now - at >= span)
    }

    /// Forgets the frames before `end` as if they had never come, once they have been delivered, and says
    /// whether it has. Pieces stay, since no filter changes them and their message may be unfinished.
    pub fn discard_before(&mut self, retention: &Retention, end: u64) -> bool {
        let end = end.min(self.log.end());
        let is_delivered = self.repair.start().is_some()
            && self.repair.frontier() >= end
            && self.delivering.has_reached(end, None);
        if is_delivered {
            self.log.discard_before(end, retention, |at| {
                retention.frame(at).is_some_and(|it| it.header.piece.is_some())
            });
            self.repair.disown(end);
        }
        is_delivered
    }

    /// A time by which all frames before `seq` had been published.
    pub fn birth_before(&self, retention: &Retention, seq: u64) -> Birth {
        let next = self.log.next_entry(seq.saturating_sub(1)).and_then(|seq| self.log.get(seq));
        let by_frame = next.and_then(|offset| retention.arrival(offset)).map(|it| it.birth());
        let by_floor =
            Some(self.log.floor()).filter(|(floor, _)| seq <= *floor).map(|(_, birth)| birth);
        let by_end = self
            .last_frame_at
            .filter(|_| seq <= self.log.end())
            .map(|at| Birth::new(at, Duration::ZERO));
        // A peer's word could predate a frame that this node has had, and would be passed on as true.
        let is_hearsay = !self.repair.has_had(&self.log, &(seq.saturating_sub(1)..seq));
        let by_peers = is_hearsay.then(|| self.repair.birth_before(seq));
        [by_frame, by_floor, by_end, by_peers]
            .into_iter()
            .flatten()
            .fold(Birth::UNKNOWN, Birth::min)
    }

    pub fn forget_at(&self, cx: &Context) -> Tick {
        let by_frames = self.last_frame_at.map_or(Tick::ZERO, |at| at + cx.config.forget_after());
        by_frames.max(self.life.kept_until)
    }

    /// What a reader may read of it.
    #[inline]
    pub fn view<'a>(&'a self, now: Tick, retention: &'a Retention) -> View<'a> {
        View {
            now,
            log: &self.log,
            retention,
            frontier: self.repair.frontier(),
            end: self.settled_end(),
        }
    }

    /// The head, unless frames before it are awaited.
    #[inline]
    pub fn settled_end(&self) -> Option<Mark> {
        (self.repair.frontier() == self.log.end()).then(|| self.head())
    }

    /// Whether a frame is simply the next of a stream that is flowing.
    #[inline(always)]
    pub fn expects(&self, from: PeerIndex, frame: &Frame<'_>) -> bool {
        self.repair.expects(frame.header.seq)
            && self.tree.is_fed_by(from)
            && frame.header.span == 1
            && frame.extensions.is_empty()
    }

    /// Makes a peer's frame that has just been copied to `offset` this node's own.
    #[inline(always)]
    pub fn relabel(&self, retention: &mut Retention, offset: Offset, header: &Header) {
        relabel(retention.pushed(offset), self.tag.slot, header.hops.saturating_add(1));
    }

    /// Enters a retained frame that is simply the next. Returns the children that the caller is to
    /// send it to live; the others get it by their cursors.
    #[inline(always)]
    pub fn append(
        &mut self,
        cx: &Context,
        shared: &mut Shared,
        header: &Header,
        offset: Offset,
        arrival: &Arrival,
    ) -> PeerSet {
        self.log.push(offset, &shared.retention);
        self.repair.step();
        self.delivering.has_values |= header.has_values;
        self.extend(cx, shared, header.seq, header, arrival)
    }

    /// The same for any frame that lies beyond `old_end`, once it is in the log.
    #[inline(always)]
    fn extend(
        &mut self,
        cx: &Context,
        shared: &mut Shared,
        old_end: u64,
        header: &Header,
        arrival: &Arrival,
    ) -> PeerSet {
        (self.next_number, self.last_frame_at) = (header.end().number, Some(cx.now));
        // Pieces take turns with other streams.
        let mut eligible = if header.piece.is_none() { shared.peers.keeping_up() } else { 0 };
        if !self.tag.is_flood {
            shared.announcer.note(cx, self);
            return self.children.extend(&mut shared.peers, self.tag.slot, old_end, eligible);
        }
        if arrival.ttl == 0 || cx.config.fanout.is_some() {
            // A flood that may not go everywhere is judged as it is sent.
            eligible = 0;
        }
        self.children.extend(&mut shared.peers, self.tag.slot, old_end, eligible)
            & !arrival.from.bit()
    }

    /// Whether a frame from a peer brings anything that is wanted here.
    pub fn judge(&self, now: Tick, retention: &Retention, header: &Header) -> Verdict {
        let mut seqs = header.seqs();
        if self.tag.is_flood {
            // Merged floods hold messages only in their last place, so that alone tells a repeat.
            seqs.start = seqs.end - 1;
        }
        let is_held = |seq| {
            self.log.get(seq).is_some_and(|at| self.tag.is_flood || at >= retention.extent().start)
        };
        let oldest_wanted =
            if self.tag.is_flood { self.log.floor().0 } else { self.repair.frontier() };
        if self.tag.is_own || seqs.clone().all(is_held) {
            Verdict::Duplicate
        } else if seqs.end <= oldest_wanted
            && !self.repair.is_in_demand(&seqs)
            && self.life.recalled_until <= now
        {
            Verdict::TooOld
        } else if self.log.has_room_for(header.seq) {
            Verdict::New
        } else {
            Verdict::NoRoom
        }
    }

    /// Retains a new frame from a peer wherever it belongs, and has it sent on and delivered.
    pub fn insert(&mut self, scope: &mut Scope<'_>, frame: &Frame<'_>, arrival: Arrival) {
        let Scope { cx, shared, .. } = scope;
        let (header, old_end) = (&frame.header, self.log.end());
        shared.retention.prepare(arrival, frame.bytes.len());
        let offset = shared.retention.push(frame.bytes, header.span);
        self.relabel(&mut shared.retention, offset, header);
        self.log.insert(header.seqs(), offset, &shared.retention);
        self.delivering.has_values |= header.has_values;
        let is_late = header.seq < old_end;
        if is_late && (self.tag.is_flood || self.repair.is_first_copy(header.end().seq - 1)) {
            let from = if self.tag.is_flood { header.end().seq - 1 } else { header.seq };
            let seqs = from..header.end().seq.min(old_end);
            let is_first_piece = header.piece.is_some_and(|piece| piece.index == 0);
            let withheld_until = if is_first_piece { old_end } else { seqs.end };
            let filled = (self.tag.slot, seqs, withheld_until);
            self.children.fill(cx, &mut shared.peers, filled, arrival.from);
        }
        if header.end().seq > old_end {
            let live = self.extend(cx, shared, old_end, header, &arrival);
            let (len, messages) = (frame.bytes.len() as u16, header.count.into());
            shared.peers.send_live(
                live,
                Extent { offset, arrival, messages, len, is_flood: self.tag.is_flood },
            );
        }
        self.tree.handle_frame(scope, arrival.from);
        if self.tag.is_flood {
            return scope.shared.deliveries.push_flood(
                scope.cx,
                self,
                &scope.shared.retention,
                header,
            );
        }
        if !is_late && self.tree.parent() == Some(arrival.from) {
            self.tree.measure(header.hops.saturating_add(1), arrival.age);
        }
        if let Some(patterns) = frame.subjects() {
            self.coverage.merge(Summary { patterns, covers: 0 });
        }
        let claimed_end = self.repair.claimed_end();
        if let Some((claim, absence)) = self.repair.lost_tail()
            && !is_late
            && claim.predates(scope.cx.now, arrival.birth().age(scope.cx.now))
        {
            self.refuted = Some(Box::new(Refuted { claim, absence, at: scope.cx.now }));
        }
        self.repair.handle_frame(
            scope,
            (&self.log, &self.tree),
            header.seqs(),
            arrival.birth(),
            is_late,
        );
        if claimed_end > self.repair.claimed_end().max(self.log.end()) {
            // The frame may only seem to refute them, having spent long on a slow line.
            for peer in
                scope.shared.peers.indices().filter(|it| self.tree.edge(*it).alias.is_some())
            {
                scope.signal(peer, Signal::Ask);
            }
        }
        self.settle(scope);
    }

    pub fn handle_missing(
        &mut self,
        scope: &mut Scope<'_>,
        from: PeerIndex,
        missing: &Missing<'_>,
    ) {
        if self.tree.has_say(scope, from) {
            self.coverage.merge(missing.summary);
        }
        if missing.absence != Absence::Sought {
            self.tree.handle_drop(scope.cx.now, from);
        }
        if missing.seqs.end >= missing.head.seq {
            self.tree.retract(from, missing.seqs.start.max(self.log.end()));
        }
        let mut missing = missing.clone();
        if missing.head.seq > self.log.end()
            && self
                .refuted
                .as_ref()
                .is_some_and(|it| it.is_echoed_by(scope.cx.now, &missing, self.end()))
        {
            let known_end = self.log.end().max(self.repair.claimed_end());
            (missing.seqs.end, missing.head) = (missing.seqs.end.min(known_end), self.end());
            if missing.seqs.is_empty() {
                return;
            }
        }
        self.repair.handle_missing(scope, (&self.log, &self.tree), from, &missing);
    }

    /// Heeds a hint if this node is the origin, and otherwise passes it on at a limited rate. None
    /// crosses a gateway, so no cluster slows another.
    pub fn pass_hint(&mut self, scope: &mut Scope<'_>, hint: Hint) {
        let hinted_at = &mut self.hinted_at[hint as usize];
        let is_due = scope.cx.now - *hinted_at >= lag::interval(scope.cx);
        if self.tag.is_own {
            scope.shared.pacer.heed(scope.cx, hint);
        } else if let Some(parent) =
            self.tree.parent().filter(|it| is_due && scope.shared.peers.is_member(*it))
        {
            *hinted_at = scope.cx.now;
            scope.cx.counters.broadcast.slowdown_hints += 1;
            scope.signal(parent, Signal::Slow(hint));
        }
    }

    /// A flood has every peer for a child, from the moment that it is there.
    pub fn flood_to(&mut self, scope: &mut Scope<'_>, peer: PeerIndex) {
        if scope.may_export(peer) {
            self.children.insert(&mut scope.shared.peers, self.tag.slot, peer, 0, self.log.end());
        }
    }

    pub fn remove_peer(&mut self, scope: &mut Scope<'_>, peer: PeerIndex) {
        self.children.remove(peer);
        self.repair.remove(peer);
        self.tree.remove(scope, self.log.end(), peer, |peer| self.children.contains(peer));
        self.settle(scope);
    }

    /// Acts on what has changed or is due: repair, delivery and the timer. It ends every step that
    /// is not simply the next frame.
    pub fn settle(&mut self, scope: &mut Scope<'_>) {
        if self.tag.is_flood || self.tag.is_own {
            return;
        }
        scope.shared.deliveries.news.iter_mut().for_each(|news| news.stirred.push(self.tag.slot));
        self.tree.handle_timeout(scope, self.log.end());
        let owed = self.delivering.since().map_or(Duration::MAX, |since| scope.cx.now - since);
        let head = self.head();
        let loss = self.repair.poll(scope, &self.log, &mut self.tree, owed);
        if let Some(start) = self.repair.start() {
            self.delivering.anchor(start);
        }
        if let Some(Loss { end, birth }) = loss {
            if end > self.coverage.covers {
                // Nobody has said what the frames that are given up were about.
                self.coverage.merge(Summary { patterns: b">", covers: end });
            }
            if birth.age(scope.cx.now) > owed {
                let tail = Some(self.head()).filter(|_| end > self.log.end());
                self.delivering.excuse(end.min(self.log.end()), tail.map(|tail| tail.number));
            }
            if self.head() != head {
                // The parent too, since it may be the one that is cut off.
                scope.shared.peers.indices().for_each(|peer| self.tree.tell(scope, peer));
            }
            if self.head().number < head.number {
                // A false claim has been reported, and has hidden how many are really missing.
                scope.shared.deliveries.push_notice(self.unknown_gap());
            }
        }
        if !self.delivering.has_reached(self.repair.frontier(), self.settled_end()) {
            scope.shared.deliveries.push_tree(self);
        }
        let at = self.tree.deadline().min(self.repair.deadline());
        if at < self.timer {
            self.timer = at;
            scope.shared.timers.push(at, self.tag.slot);
        }
    }
}

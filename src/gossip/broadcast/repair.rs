//! Holes: asking neighbours for them one at a time, answering such requests, and giving up.

use std::ops::Range;

use smallvec::SmallVec;

use super::Broadcast;
use super::peers::PeerIndex;
use super::retention::HALF_WORN;
use super::signal::{Mark, Signal};
use super::stream::{Slot, Stream};
use crate::gossip::Role;
use crate::gossip::context::Context;
use crate::time::Tick;

/// The most holes that one request names.
const MAX_WANTS: usize = 64;
/// Frames that a peer may always ask for again, on top of twice what retention holds.
const BASE_REPAIR_BUDGET: u64 = 4096;

/// The search for a stream's first hole, once it has outlasted the links' own resending.
pub struct Repair {
    /// The first missing frame when it was last looked at, and since when it has been that one.
    stuck: (u64, Tick),
    /// For each peer that declined, the first frame that it may still supply.
    declined: SmallVec<[(PeerIndex, u64); 8]>,
    asked: Option<PeerIndex>,
}

impl Repair {
    fn of(stream: &mut Stream, now: Tick) -> &mut Self {
        let stuck = (stream.next.seq, now);
        stream
            .repair
            .get_or_insert_with(|| Box::new(Self { stuck, declined: SmallVec::new(), asked: None }))
    }

    pub fn forget(&mut self, peer: PeerIndex) {
        self.declined.retain(|(index, _)| *index != peer);
    }

    fn offers_from(&self, peer: PeerIndex) -> u64 {
        self.declined.iter().find(|(index, _)| *index == peer).map_or(0, |(_, upto)| *upto)
    }
}

impl Broadcast {
    /// Starts the clock when delivery stops at a hole.
    pub(super) fn note_hole(&mut self, cx: &mut Context, slot: Slot) {
        let stream = &self.streams[slot];
        if stream.repair_at == Tick::NEVER {
            self.streams[slot].repair_at = cx.now + self.patience(cx, stream.parent);
            Repair::of(&mut self.streams[slot], cx.now).stuck =
                (self.streams[slot].next.seq, cx.now);
            self.set_timer(slot);
        }
    }

    /// Gives the first hole up if the frames after it would otherwise be overwritten unread.
    pub(super) fn relieve_hole(&mut self, cx: &mut Context, slot: Slot) {
        let stream = &self.streams[slot];
        let end = stream.window.hole_end(stream.next.seq);
        if stream.window.get(end).is_some_and(|position| self.retention.wear(position) > HALF_WORN)
        {
            self.give_up(cx, slot, end);
        }
    }

    pub(super) fn check_hole(&mut self, cx: &mut Context, slot: Slot) {
        let stream = &mut self.streams[slot];
        if stream.repair_at > cx.now {
            return;
        }
        let seq = stream.next.seq;
        if !stream.window.is_hole(seq) {
            (stream.repair_at, stream.repair) = (Tick::NEVER, None);
            // It was filled, or it has left retention with all around it.
            return self.mark_deliverable(slot);
        }
        let end = stream.window.hole_end(seq);
        let repair = Repair::of(stream, cx.now);
        if repair.stuck.0 != seq {
            repair.stuck = (seq, cx.now);
        }
        let (stuck_since, parent) = (repair.stuck.1, stream.parent);
        let follower = stream.window.get(end).and_then(|position| self.retention.get(position));
        let since = follower.map_or(stuck_since, |held| held.arrived_at);
        let patience = self.patience(cx, parent);
        // What precedes a frame that is too old to send is older still, so nobody can supply it.
        let is_hopeless = follower.is_some_and(|held| held.age(cx.now) > self.max_age);
        if is_hopeless || cx.now - since > cx.config.retention_time / 2 {
            self.give_up(cx, slot, end);
        } else if cx.now - stuck_since < patience / 2 || self.is_screening() {
            // Frames are still arriving to fill it.
            self.streams[slot].repair_at = cx.now + patience / 2;
        } else {
            self.ask_next(cx, slot);
        }
    }

    /// Asks the next neighbour that has not declined, or gives up if every one has.
    fn ask_next(&mut self, cx: &mut Context, slot: Slot) {
        let stream = &self.streams[slot];
        let (seq, Some(repair)) = (stream.next.seq, &stream.repair) else { return };
        let may_have = |index: &PeerIndex| {
            self.peers.get(*index).is_some_and(|peer| {
                let is_holder =
                    stream.edges.get(index.index()).is_some_and(|edge| edge.their_end > seq);
                peer.role == Role::Member || is_holder || stream.parent == Some(*index)
            })
        };
        let candidates = self.peers.indices().filter(may_have);
        if let Some(upto) = candidates
            .clone()
            .map(|index| repair.offers_from(index))
            .min()
            .filter(|upto| *upto > seq)
        {
            return self.give_up(cx, slot, upto.min(stream.window.hole_end(seq)));
        }
        let first =
            repair.asked.map_or(stream.parent.map_or(0, |parent| parent.0), |asked| asked.0 + 1);
        let next = candidates
            .filter(|index| repair.offers_from(*index) <= seq)
            .min_by_key(|index| index.0.wrapping_sub(first));

        let repair_at = cx.now + self.patience(cx, next);
        let stream = &mut self.streams[slot];
        stream.repair_at = repair_at;
        Repair::of(stream, cx.now).asked = next;
        let Some(next) = next else { return };
        cx.counters.broadcast.repair_requests += 1;
        let (window, mut from) = (&stream.window, seq);
        for _ in 0..MAX_WANTS {
            let to = window.hole_end(from);
            self.peers.signal(cx, next, stream.id, Signal::Want { from, to });
            // Newer holes are left to the links, which are resending them already.
            let is_old = |seq| {
                let held = window.get(seq).and_then(|position| self.retention.get(position));
                held.is_none_or(|held| cx.now - held.arrived_at >= cx.config.graft_timeout)
            };
            match (to..window.end())
                .find(|seq| window.is_hole(*seq))
                .filter(|seq| is_old(window.hole_end(*seq)))
            {
                Some(hole) => from = hole,
                None => break,
            }
        }
    }

    pub(super) fn handle_decline(
        &mut self,
        cx: &mut Context,
        slot: Slot,
        from: PeerIndex,
        upto: u64,
        head: Mark,
    ) {
        let stream = &mut self.streams[slot];
        if stream.is_own || upto <= stream.next.seq {
            return;
        }
        stream.head = stream.head.max(head);
        if !stream.window.extend_to(upto, &mut self.holes) {
            return self.give_up(cx, slot, upto);
        }
        let is_stuck = stream.window.is_hole(stream.next.seq);
        let repair = Repair::of(stream, cx.now);
        let upto = upto.max(repair.offers_from(from));
        repair.forget(from);
        repair.declined.push((from, upto));
        if is_stuck && repair.asked.is_none_or(|asked| asked == from) {
            self.ask_next(cx, slot);
            self.set_timer(slot);
        }
        self.mark_deliverable(slot);
    }

    /// Moves delivery past a hole, and tells the children that it will not be filled from here.
    pub(super) fn give_up(&mut self, cx: &mut Context, slot: Slot, upto: u64) {
        let stream = &mut self.streams[slot];
        (stream.next.seq, stream.is_assembling, stream.has_skipped) =
            (stream.next.seq.max(upto), false, true);
        // What follows may be a hole too, and has waited as long.
        stream.repair_at = cx.now + cx.config.graft_timeout / 8;
        if let Some(repair) = &mut stream.repair {
            (repair.stuck.0, repair.asked) = (stream.next.seq, None);
        }
        for index in self.peers.indices() {
            let stream = &mut self.streams[slot];
            if stream.edge(index).is_eager {
                self.peers.signal(
                    cx,
                    index,
                    stream.id,
                    Signal::Decline { upto, head: stream.head },
                );
            } else if upto == stream.window.end() {
                self.tell_soon(index, slot, false);
            }
        }
        self.set_timer(slot);
        self.mark_deliverable(slot);
    }

    /// Declines the start of `seqs` as far as it will never be supplied, and returns the rest.
    pub(super) fn decline_gone(
        &mut self,
        cx: &mut Context,
        slot: Slot,
        to: PeerIndex,
        seqs: Range<u64>,
    ) -> Range<u64> {
        let stream = &mut self.streams[slot];
        stream.window.trim(stream.next.seq, &self.retention, &mut self.holes);
        let is_gone = |seq: &u64| match stream.window.get(*seq) {
            Some(position) => {
                self.retention.get(position).is_none_or(|held| held.age(cx.now) > self.max_age)
            }
            None => *seq < stream.next.seq,
        };
        let start = seqs.start.max(stream.window.base());
        let upto = start + (start..stream.window.end()).take_while(is_gone).count() as u64;
        if upto > seqs.start && !stream.is_flood {
            self.peers.signal(cx, to, stream.id, Signal::Decline { upto, head: stream.head });
        }
        upto..seqs.end.min(stream.window.end()).max(upto)
    }

    /// Charges a peer for frames that it asks for, so that it cannot have them sent without end.
    fn may_repair(
        &mut self,
        cx: &mut Context,
        slot: Slot,
        index: PeerIndex,
        seqs: &Range<u64>,
    ) -> bool {
        let window = &self.streams[slot].window;
        let cost = seqs
            .clone()
            .filter(|seq| window.get(*seq) != window.get(seq + 1) && window.get(*seq).is_some())
            .count();
        let Some(peer) = self.peers.get_mut(index) else { return false };
        let spent = peer.repair_spent.max(2 * self.retention.dropped) + cost as u64;
        let is_allowed = spent <= 2 * self.retention.appended + BASE_REPAIR_BUDGET;
        if is_allowed {
            peer.repair_spent = spent;
        }
        cx.counters.broadcast_drops.over_budget += u64::from(!is_allowed);
        is_allowed
    }

    pub(super) fn handle_want(
        &mut self,
        cx: &mut Context,
        slot: Slot,
        from: PeerIndex,
        seqs: Range<u64>,
    ) {
        if !self.may_export(slot, from) {
            let decline = Signal::Decline { upto: seqs.end, head: Mark::default() };
            return self.peers.signal(cx, from, self.streams[slot].id, decline);
        }
        let seqs = self.decline_gone(cx, slot, from, seqs);
        if !seqs.is_empty()
            && self.may_repair(cx, slot, from, &seqs)
            && let Some(peer) = self.peers.wake(from)
        {
            peer.resend(cx, slot, seqs);
        }
    }

    pub(super) fn handle_graft(&mut self, cx: &mut Context, slot: Slot, from: PeerIndex, seq: u64) {
        let edge = *self.streams[slot].edge(from);
        // A child that asks again is only impatient: all before the cursor is on its way.
        if !self.may_export(slot, from)
            || (edge.is_eager && seq <= edge.cursor && self.is_on_its_way(cx, slot, seq))
        {
            return;
        }
        let seqs = self.decline_gone(cx, slot, from, seq..u64::MAX);
        if !self.may_repair(cx, slot, from, &seqs) {
            return;
        }
        let edge = self.streams[slot].edge(from);
        (edge.is_eager, edge.cursor, edge.untold) = (true, seqs.start, 0);
        if !seqs.is_empty()
            && !std::mem::replace(&mut edge.is_ready, true)
            && let Some(peer) = self.peers.wake(from)
        {
            peer.ready.push_back(slot);
        }
    }

    /// Whether frame `seq` arrived so lately that the link may still be bringing it.
    fn is_on_its_way(&self, cx: &Context, slot: Slot, seq: u64) -> bool {
        let held =
            self.streams[slot].window.get(seq).and_then(|position| self.retention.get(position));
        held.is_some_and(|held| cx.now - held.arrived_at < 10 * cx.config.graft_timeout)
    }
}

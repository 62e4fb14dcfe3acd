//! Delivery: a tree's messages in order with its gaps, a flood's as they come. It reads from
//! retention like a link, so subscribers that pause cost no memory and lose nothing that is still held.

use super::frame::{Frame, assemble};
use super::retention::Held;
use super::stream::{LOOK_AHEAD, Slot};
use super::{Broadcast, throttle};
use crate::gossip::context::Context;
use crate::gossip::{Delivery, Gap, Position, Run};

/// Frames of one stream that are delivered before the next has its turn.
const TURN: usize = 64;
const MAX_FLOOD_QUEUE: usize = 1 << 20;
const MAX_UNKNOWN_GAPS: usize = 1024;

/// The subscribers had no room.
struct Refused;

fn offer(
    take: &mut impl FnMut(Delivery<'_>) -> bool,
    delivery: Delivery<'_>,
) -> Result<(), Refused> {
    if take(delivery) { Ok(()) } else { Err(Refused) }
}

fn offer_run(
    take: &mut impl FnMut(Delivery<'_>) -> bool,
    held: &Held<'_>,
    records: &[u8],
) -> Result<(), Refused> {
    let head = held.frame.head;
    if records.is_empty() {
        Ok(())
    } else {
        let position = Some(Position { stream: head.stream.get(), number: head.number.get() });
        offer(take, Delivery::Run(Run { origin: head.origin, hops: head.hops, position, records }))
    }
}

impl Broadcast {
    #[inline]
    pub(super) fn queue_delivery(&mut self, cx: &mut Context, slot: Slot, frame: Frame<'_>) {
        let (stream, last) = (&mut self.streams[slot], frame.head.seqs().end - 1);
        if !stream.is_flood {
            if std::mem::take(&mut stream.is_healing) {
                self.spread_news(slot, false);
            }
            return self.mark_deliverable(slot);
        }
        let is_there = |seq| stream.window.get(seq).is_some();
        if !frame.piece().map_or(is_there(last), |(whole, _)| whole.rev().all(is_there)) {
            return;
        }
        if self.deliverable.len() < MAX_FLOOD_QUEUE {
            self.deliverable.push_back((slot, last));
        } else {
            cx.counters.broadcast_drops.shed += 1;
        }
    }

    #[inline]
    pub(super) fn mark_deliverable(&mut self, slot: Slot) {
        if !std::mem::replace(&mut self.streams[slot].is_deliverable, true) {
            self.deliverable.push_back((slot, 0));
        }
    }

    /// When too many wait, the last stands for all the rest.
    pub fn report_unknown_gap(&mut self, gap: Gap) {
        if self.gaps.len() < MAX_UNKNOWN_GAPS {
            self.gaps.push_back(gap);
        } else if let Some(last) = self.gaps.back_mut() {
            last.origin = None;
        }
    }

    #[inline]
    pub fn poll_deliveries(
        &mut self,
        cx: &mut Context,
        mut take: impl FnMut(Delivery<'_>) -> bool,
    ) {
        while self.gaps.pop_front_if(|gap| take(Delivery::Gap(gap))).is_some() {
            cx.counters.broadcast.gaps += 1;
        }
        while self.gaps.is_empty()
            && let Some((slot, seq)) = self.deliverable.pop_front()
        {
            self.streams.look_ahead(self.deliverable.get(LOOK_AHEAD).map(|next| next.0));
            let outcome = match self.streams.get(slot) {
                Some(stream) if stream.is_flood => self.deliver_flood(cx, slot, seq, &mut take),
                Some(stream) if stream.is_deliverable => self.deliver_tree(cx, slot, &mut take),
                _ => Ok(()),
            };
            if outcome.is_err() {
                self.is_delivery_behind = true;
                return self.deliverable.push_front((slot, seq));
            }
        }
        self.is_delivery_behind = false;
    }

    #[inline]
    fn deliver_flood(
        &mut self,
        cx: &mut Context,
        slot: Slot,
        seq: u64,
        take: &mut impl FnMut(Delivery<'_>) -> bool,
    ) -> Result<(), Refused> {
        let window = &self.streams[slot].window;
        let held_at = |seq| self.retention.get(window.get(seq)?);
        let found = held_at(seq).and_then(|held| match held.frame.piece() {
            None => Some((held, held.frame.body(), held.frame.head.count.get())),
            Some((whole, _)) => {
                assemble(whole, |seq| Some(held_at(seq)?.frame), &mut self.assembled)?;
                Some((held, &self.assembled[..], 1))
            }
        });
        let Some((held, records, count)) = found else {
            cx.counters.broadcast_drops.shed += 1;
            return Ok(());
        };
        offer_run(take, &held, records)?;
        cx.counters.broadcast.delivered_messages += u64::from(count);
        self.watch_subscribers(cx, slot, held.position);
        Ok(())
    }

    #[inline]
    fn deliver_tree(
        &mut self,
        cx: &mut Context,
        slot: Slot,
        take: &mut impl FnMut(Delivery<'_>) -> bool,
    ) -> Result<(), Refused> {
        for _ in 0..TURN {
            let stream = &mut self.streams[slot];
            let seq = stream.next.seq;
            if seq >= stream.window.end() {
                if stream.has_skipped && stream.head.seq <= seq {
                    let number = stream.head.number;
                    self.report_gap(cx, slot, number, take)?;
                }
                self.streams[slot].is_deliverable = false;
                return Ok(());
            }
            if stream.window.is_hole(seq) {
                stream.is_deliverable = false;
                self.note_hole(cx, slot);
                self.relieve_hole(cx, slot);
                return Ok(());
            }
            match stream.window.get(seq).filter(|position| self.retention.has(*position)) {
                Some(position) => self.deliver_frame(cx, slot, position, take)?,
                // The subscribers paused for longer than retention lasts.
                None => {
                    stream.next.seq = stream.window.base().max(seq + 1);
                    (stream.is_assembling, stream.has_skipped) = (false, true);
                }
            }
        }
        self.deliverable.push_back((slot, 0));
        Ok(())
    }

    #[inline]
    fn deliver_frame(
        &mut self,
        cx: &mut Context,
        slot: Slot,
        position: u64,
        take: &mut impl FnMut(Delivery<'_>) -> bool,
    ) -> Result<(), Refused> {
        let Some(held) = self.retention.get(position) else { return Ok(()) };
        let (head, stream) = (*held.frame.head, &self.streams[slot]);
        // A message that has lost its first pieces is lost whole, even if those before it have been
        // reported already.
        let is_cut = held.frame.piece().is_some_and(|(whole, _)| whole.start < head.seq.get());
        if stream.has_skipped
            || head.number.get() > stream.next.number
            || (is_cut && !stream.is_assembling)
        {
            self.report_gap(cx, slot, head.number.get() + u64::from(is_cut), take)?;
        }
        let Some(held) = self.retention.get(position) else { return Ok(()) };
        let stream = &mut self.streams[slot];
        let is_next = head.number.get() == stream.next.number;
        match held.frame.piece() {
            None if is_next => offer_run(take, &held, held.frame.body())?,
            // Two gateways may have merged the same frames differently.
            None => {
                self.sieve.start(held.frame);
                self.sieve.absorb(held.frame, |number, _| number >= stream.next.number);
                offer_run(take, &held, self.sieve.finish().body())?;
            }
            Some((whole, _)) => {
                stream.is_assembling |= is_next && whole.start == head.seq.get();
                if stream.is_assembling && whole.end == head.seqs().end {
                    let frame_at = |seq| Some(self.retention.get(stream.window.get(seq)?)?.frame);
                    if assemble(whole, frame_at, &mut self.assembled).is_none() {
                        (stream.is_assembling, stream.has_skipped) = (false, true);
                        return Ok(());
                    }
                    offer_run(take, &held, &self.assembled)?;
                    stream.is_assembling = false;
                }
            }
        }
        cx.counters.broadcast.delivered_messages +=
            head.next_number().saturating_sub(stream.next.number);
        stream.next.seq = head.seqs().end;
        stream.next.number = stream.next.number.max(head.next_number());
        self.watch_subscribers(cx, slot, held.position);
        Ok(())
    }

    /// Slow subscribers hint as a slow link does. Time spent waiting for a hole is not their fault.
    #[inline]
    fn watch_subscribers(&mut self, cx: &mut Context, slot: Slot, position: u64) {
        let stream = &mut self.streams[slot];
        if self.is_delivery_behind
            && let Some(held) = self.retention.get(position)
            && let Some(hint) = stream.delivery_lag.observe(cx, &self.retention, &held, false)
        {
            throttle::pass(cx, stream, &mut self.peers, &mut self.throttle, hint);
        }
    }

    /// Reports the messages before `number` that were not delivered.
    #[cold]
    fn report_gap(
        &mut self,
        cx: &mut Context,
        slot: Slot,
        number: u64,
        take: &mut impl FnMut(Delivery<'_>) -> bool,
    ) -> Result<(), Refused> {
        let is_partial = self.is_partial(slot);
        let stream = &mut self.streams[slot];
        if number > stream.next.number {
            // Behind a filter, nobody can say how many of them would have passed it.
            let missed = Some(number - stream.next.number).filter(|_| !is_partial);
            offer(take, Delivery::Gap(&Gap { missed, ..Gap::unknown(Some(stream.origin)) }))?;
            cx.counters.broadcast.gaps += 1;
            cx.counters.broadcast.missed_messages += missed.unwrap_or_default();
            (stream.next.number, stream.is_assembling) = (number, false);
        }
        stream.has_skipped = false;
        Ok(())
    }
}

//! Sending a stream to a peer that has a filter: frames are merged, and hold only what it takes.

use std::ops::Range;

use super::children::MAX_RIDING;
use super::frame::subjects_extension;
use super::outlet::{Sending, floods_to, push};
use super::retention::{Arrival, Held};
use super::scope::Scope;
use crate::gossip::message::leading_subject;

impl Sending<'_, '_, '_> {
    /// Sends one empty frame that stands for as many of those that were left out as it can.
    pub fn send_left_out(mut self) {
        let Some(child) = self.stream.children.get_mut(self.to) else { return };
        let (seqs, retention) =
            (child.cursor - child.left_out..child.cursor, &self.scope.shared.retention);
        let held_at = |seq| self.stream.log.held(seq, retention);
        let span = (seqs.end - seqs.start).min(u8::MAX.into());
        let merged = std::iter::successors(Some(span), |span| Some(span / 2))
            .take_while(|span| *span > 0)
            .find_map(|span| {
                let (first, last) = held_at(seqs.start).zip(held_at(seqs.start + span - 1))?;
                self.selector.start(&first.frame);
                self.selector
                    .extend(last.frame.header.end(), false, [])
                    .then_some((last.frame.header.end().seq, last.arrival))
            });
        let told = match merged {
            Some((end, arrival)) => {
                self.finish(arrival);
                end
            }
            None => {
                // They have left retention, which the peer is told as it would be of any others.
                let peer = self.scope.shared.peers.wake(self.to).into_iter();
                peer.for_each(|it| {
                    it.queues.resends.push(
                        self.scope.cx,
                        self.scope.tag.slot,
                        seqs.start..seqs.start + span,
                    )
                });
                seqs.start + span
            }
        };
        self.stream
            .children
            .get_mut(self.to)
            .into_iter()
            .for_each(|it| it.left_out = seqs.end.saturating_sub(told));
    }

    fn finish(&mut self, arrival: Arrival) {
        let Scope { cx, tag, .. } = &mut *self.scope;
        let kept = self.selector.kept();
        if let Some(frame) = self.selector.finish() {
            cx.counters.broadcast.forwarded_messages += kept;
            cx.counters.broadcast.filtered_messages +=
                u64::from(frame.header.count).saturating_sub(kept);
            push(cx, self.packet, tag, &frame, arrival);
            let len = frame.bytes.len();
            self.charge(len);
        }
    }

    /// Goes by what the sieve has found, if that covers frame `seq`. Returns where to go on.
    fn send_sifted(&mut self, seq: u64) -> Option<u64> {
        let Scope { cx, shared, tag } = &mut *self.scope;
        let findings = shared.sieve.as_ref()?.findings(self.to, tag.id, seq)?;
        let (log, child) = (&self.stream.log, self.stream.children.get_mut(self.to)?);
        let frame_at = |seq| shared.retention.frame(log.get(seq)?);
        let mut wanted = findings.of(self.to, seq).peekable();
        let first = wanted.peek().map_or(findings.seqs.end, |(mark, _)| mark.seq);
        if first == findings.seqs.end || (first > seq && child.left_out + first - seq > MAX_RIDING)
        {
            child.left_out += first - seq;

            shared.announcer.note(cx, self.stream);
            return Some(first);
        }

        self.selector.start(&frame_at(seq - child.left_out)?);
        let mut last = None;
        while let Some(&(mark, _)) = wanted.peek() {
            let header = frame_at(mark.seq)?.header;
            let records = std::iter::from_fn(|| wanted.next_if(|(each, _)| each.seq == mark.seq));
            if !self.selector.extend(
                header.end(),
                header.has_values,
                records.map(|(mark, it)| (mark.number, it)),
            ) {
                break;
            }
            last = Some(mark.seq);
        }
        let (last, arrival) = last.zip(shared.retention.arrival(log.get(last?)?))?;
        child.left_out = 0;
        drop(wanted);
        self.finish(arrival);
        Some(last + 1)
    }

    /// Merges frames into one that holds what the peer's cluster imports. Frames with nothing for it
    /// wait to ride along with the next that has, or with the next announcement.
    pub fn send_filtered(mut self, seqs: Range<u64>) -> u64 {
        if self.is_cursor
            && let Some(next) = self.send_sifted(seqs.start)
        {
            return next;
        }
        let child = self.stream.children.get_mut(self.to).filter(|_| self.is_cursor);
        let waiting = child.map_or(0, |child| std::mem::take(&mut child.left_out));
        let Scope { cx, shared, tag } = &mut *self.scope;
        let (log, selector, now) = (&self.stream.log, &mut *self.selector, cx.now);
        let filter = shared.peers.get(self.to).and_then(|peer| peer.filter(tag.home));
        let holder = shared.peers.get(self.to).and_then(|peer| peer.holder());
        let takes = |held: &Held<'_>, subject: &[u8]| {
            filter.is_none_or(|filter| match &shared.sieve {
                Some(sieve) if !held.frame.header.has_values => {
                    sieve.takes(self.to, filter, subject)
                }
                _ => filter.takes(subject),
            })
        };
        let held_at = |seq| shared.retention.unexpired(now, log.get(seq)?);
        let is_wanted_piece = |held: &Held<'_>| {
            let first =
                held.frame.header.piece.map(|piece| log.held(piece.first, &shared.retention));
            first.is_some_and(|first| {
                let first = first.filter(|it| it.frame.header.piece.is_some());
                first
                    .and_then(|it| leading_subject(it.frame.body))
                    .map_or(holder.is_none(), |it| takes(held, it))
            })
        };

        let mut last = (waiting > 0)
            .then(|| held_at(seqs.start - waiting).zip(held_at(seqs.start - 1)))
            .flatten()
            .and_then(|(first, last)| {
                selector.start(&first.frame);
                selector.extend(last.frame.header.end(), false, []).then_some(last.arrival)
            });
        let mut seq = seqs.start;
        while let Some(held) = held_at(seq).filter(|_| seq < seqs.end) {
            let is_barred = tag.is_flood && !floods_to(cx, shared, tag, self.to, &held);
            // Nothing says whether the holder of a grant may read a piece whose first is not here.
            let unknown = held.frame.header.piece.filter(|piece| {
                holder.is_some() && log.held(piece.first, &shared.retention).is_none()
            });
            if is_barred || (last.is_some() && (unknown.is_some() || is_wanted_piece(&held))) {
                break;
            }
            if let Some(piece) = unknown {
                if tag.is_flood || piece.first < self.stream.repair.frontier() {
                    selector.start_blank(&held.frame);
                    let blank = selector.finish().into_iter();
                    blank.for_each(|frame| push(cx, self.packet, tag, &frame, held.arrival));
                }
                return seq + 1;
            }
            if is_wanted_piece(&held) {
                cx.counters.broadcast.forwarded_messages += u64::from(held.frame.header.count);
                push(cx, self.packet, tag, &held.frame, held.arrival);
                let len = held.frame.bytes.len();
                self.charge(len);
                return seq + 1;
            }
            if last.is_none() {
                selector.start(&held.frame);
            }
            let mut verdict = None;
            let is_absorbed = selector.absorb(&held.frame, |_, message| {
                // Most messages repeat the subject before them.
                verdict = verdict.filter(|(subject, _)| *subject == message.subject);
                verdict.get_or_insert_with(|| (message.subject, takes(&held, message.subject))).1
            });
            if !is_absorbed {
                break;
            }

            (seq, last) = (held.frame.header.end().seq, Some(held.arrival));
            if tag.is_flood && selector.kept() > 0 {
                break;
            }
        }
        if let Some(border) = holder.filter(|_| selector.is_announcement()) {
            let clipped = border.clip(&self.stream.coverage.subjects());
            selector.set_extensions(&subjects_extension(clipped.as_bytes()));
        }
        let Some(arrival) = last else { return seqs.start + 1 };

        if self.is_cursor && selector.is_empty() && seq >= seqs.end {
            let span = selector.span().into();
            self.stream
                .children
                .get_mut(self.to)
                .into_iter()
                .for_each(|child| child.left_out = span);
            shared.announcer.note(cx, self.stream);
        } else {
            self.finish(arrival);
        }
        seq
    }
}

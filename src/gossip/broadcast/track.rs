//! One subscriber's way through one stream: back to where it stopped, and then along with the head.

use std::ops::Range;

use super::delivery::Translation;
use super::frame::Mark;
use super::reader::{Item, Reader, Scratch, View};
use super::recall::{Gone, Recall};
use super::retention::{Birth, Held};
use super::scope::Scope;
use super::serve;
use super::signal::Absence;
use super::stream::Stream;
use crate::gossip::archive::{Bookmark, Order};
use crate::gossip::batch::Batch;
use crate::gossip::{Delivery, Messages, Position, subject};

/// The most frames that are fetched at once.
const RECALL_FRAMES: u64 = 1024;
/// What looking at a frame costs, in bytes that could have been read instead.
const FRAME_COST: usize = 64;

/// Where a track's messages go, and how much it may read.
pub struct Reading<'a> {
    pub order: &'a Order,
    pub out: &'a mut Batch,
    pub has_keys: &'a mut bool,
    pub budget: usize,
    pub scratch: &'a mut Scratch,
    pub translation: &'a mut Translation,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Progress {
    AtEnd,
    OutOfBudget,
    Waiting,
}

pub struct Track {
    pub stream: u64,
    /// The next frame, once it has been looked for.
    seq: Option<u64>,
    /// While it seeks its first frame, how much further back to look next.
    step_back: u64,
    /// The next message, if that is known.
    number: Option<u64>,
    /// Until it has read a frame, it may go by this time in place of the number.
    since: Option<Birth>,
    /// Whether it has passed frames that were not there, and how far it has said so.
    has_skipped: bool,
    reported_to: u64,
    /// Whether frames that this node has had and lacks are lacking everywhere, as far as it can tell.
    is_impatient: bool,
    pub recall: Option<Box<Recall>>,
    pub progress: Progress,
}

impl Track {
    pub fn new(stream: &Stream, bookmark: Option<Bookmark>, since: Birth) -> Self {
        Self {
            stream: stream.tag.id,
            seq: None,
            step_back: 1,
            number: bookmark.map(|it| it.number).or((stream.life.birth >= since).then_some(0)),
            since: Some(since).filter(|_| bookmark.is_none_or(|it| it.is_hearsay)),
            has_skipped: false,
            reported_to: 0,
            is_impatient: false,
            recall: None,
            progress: Progress::OutOfBudget,
        }
    }

    /// Looks for its place afresh, since the stream has been given another start.
    pub fn unseat(&mut self) {
        (self.seq, self.step_back, self.is_impatient) = (None, 1, false);
    }

    pub fn bookmark(
        &self,
        scope: &Scope<'_>,
        stream: &Stream,
        lane: u8,
        pattern: &[u8],
    ) -> Option<Bookmark> {
        let seq = self.seq.filter(|_| self.step_back == 0 && !stream.tag.is_flood)?;
        Some(Bookmark {
            lane,
            number: self.number?,
            active_at: stream.birth_before(&scope.shared.retention, seq),
            is_hearsay: self.since.is_some(),
            // A leaf's stream is unknown elsewhere until it carries something.
            is_relevant: stream.head().seq > 0 && stream.subjects(scope.shared).overlaps(pattern),
            is_at_end: seq >= stream.log.end(),
        })
    }

    fn is_early(&self, held: &Held<'_>) -> bool {
        match self.since {
            Some(since) => held.arrival.birth() < since,
            None => Some(held.frame.header.end().number) <= self.number,
        }
    }

    /// Whether all that is owed lies at `seq` or after it.
    fn is_far_enough_back(&self, scope: &Scope<'_>, stream: &Stream, seq: u64) -> bool {
        let retention = &scope.shared.retention;
        let at_end = Some(stream.end()).filter(|end| end.seq == seq && end.number > 0);
        let number = stream
            .log
            .held(seq, retention)
            .map(|held| held.frame.header.number)
            .or(at_end.map(|end| end.number));
        seq == 0
            || stream.tag.is_flood
            || match self.since {
                Some(since) => stream.birth_before(retention, seq) < since,
                None => number.is_some_and(|number| Some(number) <= self.number),
            }
    }

    pub fn read(&mut self, scope: &mut Scope<'_>, stream: &mut Stream, reading: &mut Reading<'_>) {
        self.progress = self.advance(scope, stream, reading);
        self.recall.take_if(|_| self.progress == Progress::AtEnd);
    }

    fn advance(
        &mut self,
        scope: &mut Scope<'_>,
        stream: &mut Stream,
        reading: &mut Reading<'_>,
    ) -> Progress {
        if stream.repair.start().is_none() {
            return Progress::Waiting;
        }
        let is_flood = stream.tag.is_flood;
        let frontier = if is_flood { stream.log.end() } else { stream.repair.frontier() };
        let is_relevant = is_flood
            || reading.order.is_survey
            || stream.subjects(scope.shared).overlaps(&reading.order.pattern);
        if !is_relevant {
            // It keeps its place until it knows the number that it would skip to.
            let is_sure = |end: &Mark| *end == stream.end() && (end.number > 0 || end.seq == 0);
            if let Some(end) = stream.settled_end().filter(is_sure) {
                (self.seq, self.step_back, self.has_skipped) = (Some(end.seq), 0, false);
                self.number = self.number.max(Some(end.number));
                self.since.take_if(|_| stream.has_had_frames());
            }
            return Progress::AtEnd;
        }
        let mut seq = self.seq.unwrap_or_else(|| {
            let retention = &scope.shared.retention;
            stream.log.trim(retention);
            let oldest = stream.log.next_entry(0).unwrap_or(frontier).min(frontier);
            stream.log.bisect(oldest..frontier, |at| {
                retention.get(at).is_some_and(|it| self.is_early(&it))
            })
        });
        loop {
            self.seq = Some(seq);
            let Some(budget) = reading.budget.checked_sub(FRAME_COST) else {
                return Progress::OutOfBudget;
            };
            reading.budget = budget;
            let held = stream.log.held(seq, &scope.shared.retention).filter(|_| seq < frontier);
            if self.step_back > 0 && self.is_far_enough_back(scope, stream, seq) {
                self.step_back = 0;
            }
            if self.step_back > 0 && (held.is_some() || seq >= frontier) {
                (seq, self.step_back) = (seq.saturating_sub(self.step_back), 2 * self.step_back);
                continue;
            }
            if seq >= frontier {
                self.finish(scope, stream, reading);
                return Progress::AtEnd;
            }
            let Some(held) = held else {
                let most = if self.step_back > 0 { 1 } else { RECALL_FRAMES };
                let Some(gone) = self.fetch(scope, stream, seq..frontier.min(seq + most)) else {
                    return Progress::Waiting;
                };
                seq =
                    gone.end.min(stream.log.next_entry(seq + 1).unwrap_or(frontier)).min(frontier);
                let birth = gone.birth.min(stream.birth_before(&scope.shared.retention, seq));
                (self.step_back, self.has_skipped) =
                    (0, self.since.is_none_or(|since| birth >= since));
                self.number.take_if(|_| !self.has_skipped);
                continue;
            };
            let header = held.frame.header;
            if self.is_early(&held) {
                self.number =
                    Some(header.end().number).filter(|_| self.since.is_some()).or(self.number);
                (seq, self.has_skipped) = (header.end().seq, false);
                continue;
            }
            if reading.order.is_survey {
                (self.number, self.since) = (Some(header.number), None);
                return Progress::AtEnd;
            }
            let mut pieces =
                header.piece.filter(|_| header.count > 0).map_or(0..0, |it| it.first..seq);
            if let Some(lacking) =
                pieces.find(|it| stream.log.held(*it, &scope.shared.retention).is_none())
                && self.fetch(scope, stream, lacking..seq).is_none()
            {
                return Progress::Waiting;
            }
            self.take_frame(
                scope,
                stream,
                Mark { seq, number: header.number },
                header.end(),
                reading,
            );
            seq = header.end().seq;
        }
    }

    /// Sees to it that frames come, or says how far they will not.
    fn fetch(
        &mut self,
        scope: &mut Scope<'_>,
        stream: &mut Stream,
        mut seqs: Range<u64>,
    ) -> Option<Gone> {
        stream.log.trim(&scope.shared.retention);
        let (end, absence) = serve::absence(scope, stream, seqs.start)?;
        let has_had = stream.repair.start().is_some_and(|start| start <= seqs.start);
        if absence == Absence::Expired
            || stream.tag.is_own
            || stream.tag.is_flood
            || (self.is_impatient && has_had)
        {
            return Some(Gone { end, birth: Birth::UNKNOWN });
        }
        let is_held = |seq: &u64| stream.log.held(*seq, &scope.shared.retention).is_some();
        if self.recall.as_ref().is_none_or(|it| it.is_due_for(scope.cx.now, seqs.start)) {
            seqs.end = seqs.clone().find(is_held).unwrap_or(seqs.end);
        }
        let gone = self.recall.get_or_insert_default().poll(scope, stream, seqs)?;
        self.is_impatient |= has_had;
        Some(gone)
    }

    fn take_frame(
        &mut self,
        scope: &mut Scope<'_>,
        stream: &Stream,
        start: Mark,
        end: Mark,
        reading: &mut Reading<'_>,
    ) {
        if self.has_skipped || self.since.is_none() {
            self.report(scope, stream, start.number, reading.out);
        }
        let owed = self.number.filter(|_| self.since.is_none()).unwrap_or(0).max(start.number);
        (self.number, self.since, self.has_skipped, self.reported_to) =
            (Some(owed), None, false, 0);

        let Reading { order, out, has_keys, budget, scratch, translation } = reading;
        let mut reader = Reader::at(start);
        let view = View { frontier: end.seq, ..stream.view(scope.cx.now, &scope.shared.retention) };
        match reader.next(view, scratch) {
            Some(Item::Records(records, _)) => {
                *budget = budget.saturating_sub(records.len());
                let records =
                    translation.apply(scope.shared.tokens(&stream.tag), records, start.number);
                let (mut messages, mut verdict) =
                    (Messages::new(records, start.number), None::<(&[u8], bool)>);
                while let Some(message) = messages.next() {
                    // Most messages repeat the subject before them.
                    verdict = verdict.filter(|(last, _)| std::ptr::eq(*last, message.subject));
                    let judge =
                        || (message.subject, subject::matches(&order.pattern, message.subject));
                    let (is_match, number) =
                        (verdict.get_or_insert_with(judge).1, messages.number());
                    let routing = messages.routing();
                    if is_match
                        && (owed..end.number).contains(&number)
                        && (routing.is_empty() || !(order.is_hidden)(routing))
                    {
                        let position = Some(Position { stream: self.stream, number })
                            .filter(|_| !stream.tag.is_flood);
                        **has_keys |= !message.key.is_empty();
                        out.push_message(stream.tag.origin, position, &message, 0);
                    }
                }
                self.number = self.number.max(reader.number());
            }
            Some(Item::Gap { .. }) => {}
            _ => self.number = Some(end.number.max(owed)),
        }
        // What could not be put together or read is missing like anything else.
        self.report(scope, stream, end.number, out);
        self.number = self.number.max(Some(end.number));
    }

    /// Reports what is missing at the end of the stream.
    fn finish(&mut self, scope: &mut Scope<'_>, stream: &Stream, reading: &mut Reading<'_>) {
        self.is_impatient = true;
        let Some(head) = stream.settled_end().filter(|_| !stream.tag.is_flood) else { return };
        let is_tail_lost = head != stream.end()
            && self.since.is_none_or(|since| stream.repair.birth_before(head.seq) >= since);
        if (self.has_skipped || is_tail_lost) && !reading.order.is_survey {
            self.report(scope, stream, head.number, reading.out);
            self.has_skipped &= head.number == 0 && self.number.is_some();
        }
        let end = stream.end();
        if stream.has_had_frames() {
            self.number = self.number.filter(|_| self.since.is_none()).max(Some(end.number));
            self.since = None;
        } else if self.number.is_none() || self.since.is_some() {
            self.number = Some(end.number).filter(|it| *it > 0 || end.seq == 0).or(self.number);
        }
    }

    /// Reports the messages that it has not had before number `before`.
    fn report(&mut self, scope: &Scope<'_>, stream: &Stream, before: u64, out: &mut Batch) {
        let missed = self.number.map(|number| before.saturating_sub(number.max(self.reported_to)));
        if missed != Some(0) && !stream.tag.is_flood {
            self.reported_to = before;
            stream.gap(scope.shared, before, missed).inspect(|gap| out.push(Delivery::Gap(gap), 0));
        }
    }
}

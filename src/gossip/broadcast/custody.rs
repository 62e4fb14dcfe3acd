//! The frames that this node has told a peer it holds. That peer may be gone tomorrow, so before
//! this node leaves, it sees to it that two others hold them, as it does for its own.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use smallvec::SmallVec;

use super::peers::PeerIndex;
use super::scope::{Scope, Shared};
use super::search::SEARCH_ROUNDS;
use super::signal::Signal;
use super::stream::Stream;
use super::streams::Streams;
use crate::gossip::context::Context;
use crate::time::Tick;

/// Questions that wait for their frames, and for how long. A peer that gets no answer asks again.
const MAX_QUESTIONS: usize = 4096;
const QUESTION_LIFE: Duration = Duration::from_secs(2);
/// How long a node that is leaving waits for second copies. It outlasts a dead neighbour's link.
const GRACE: Duration = Duration::from_secs(4);

struct Question {
    peer: PeerIndex,
    stream: u64,
    seqs: Range<u64>,
    until: Tick,
}

struct Ward {
    seqs: Range<u64>,
    until: Tick,
    /// While leaving: those that have said they hold it all, and whether each is leaving too.
    holders: SmallVec<[(PeerIndex, bool); 4]>,
}

struct Handover {
    until: Tick,
    ask_at: Tick,
    has_asked: bool,
}

#[derive(Default)]
pub struct Custody {
    questions: Vec<Question>,
    /// By stream id.
    wards: BTreeMap<u64, Ward>,
    /// When a peer last relied on this node for frames that were new to its care.
    relied_on_at: Option<Tick>,
    handover: Option<Handover>,
}

impl Custody {
    pub fn deadline(&self) -> Tick {
        self.handover.as_ref().map_or(Tick::NEVER, |handover| handover.ask_at)
    }

    pub fn is_leaving(&self) -> bool {
        self.handover.is_some()
    }

    pub fn handle_confirm(
        &mut self,
        scope: &mut Scope<'_>,
        stream: &mut Stream,
        peer: PeerIndex,
        seqs: Range<u64>,
        insists: bool,
    ) {
        if self.wards.get(&scope.tag.id).is_none_or(|ward| seqs.end > ward.seqs.end)
            && !scope.tag.is_own
        {
            self.relied_on_at = Some(scope.cx.now);
        }
        if stream.repair.has_had(&stream.log, &seqs) {
            return self.answer(scope, peer, seqs);
        }
        if !scope.tag.is_own && insists {
            let (lease, intact_from) =
                (SEARCH_ROUNDS * scope.cx.config.graft_timeout, stream.repair.intact().start);
            stream.repair.adopt(scope, &stream.tree, seqs.start..seqs.end.min(intact_from), lease);
            stream.tree.expect(scope, stream.log.end(), peer, seqs.end);
        }
        if self.questions.len() < MAX_QUESTIONS {
            self.questions.push(Question {
                peer,
                stream: scope.tag.id,
                seqs,
                until: scope.cx.now + QUESTION_LIFE,
            });
        }
    }

    fn answer(&mut self, scope: &mut Scope<'_>, peer: PeerIndex, seqs: Range<u64>) {
        self.take(scope.cx, scope.tag.id, seqs.clone());
        scope.signal(peer, Signal::Held { seqs, is_leaving: self.is_leaving() });
    }

    /// Takes frames into this node's care.
    pub fn take(&mut self, cx: &Context, stream: u64, seqs: Range<u64>) {
        let until = cx.now + cx.config.retention_time;
        let ward = self.wards.entry(stream).or_insert(Ward {
            seqs: seqs.clone(),
            until,
            holders: SmallVec::new(),
        });
        if seqs.end > ward.seqs.end {
            ward.holders.clear();
        }
        (ward.seqs, ward.until) =
            (ward.seqs.start.min(seqs.start)..ward.seqs.end.max(seqs.end), until);
    }

    pub fn handle_held(
        &mut self,
        stream: u64,
        peer: PeerIndex,
        seqs: &Range<u64>,
        is_leaving: bool,
    ) {
        let covers = |ward: &&mut Ward| seqs.start <= ward.seqs.start && seqs.end >= ward.seqs.end;
        if let Some(ward) =
            self.wards.get_mut(&stream).filter(covers).filter(|_| self.handover.is_some())
        {
            ward.holders.retain(|(holder, _)| *holder != peer);
            ward.holders.push((peer, is_leaving));
        }
    }

    pub fn remove_peer(&mut self, peer: PeerIndex) {
        self.questions.retain(|question| question.peer != peer);
        self.wards.values_mut().for_each(|ward| ward.holders.retain(|(holder, _)| *holder != peer));
    }

    pub fn expire(&mut self, now: Tick) {
        self.wards.retain(|_, ward| ward.until > now);
    }

    /// Begins the handover. Each origin next door is told how much of its stream has come, since
    /// there will be no later chance.
    pub fn leave(&mut self, cx: &mut Context, shared: &mut Shared, streams: &Streams) {
        self.handover = Some(Handover { until: cx.now + GRACE, ask_at: cx.now, has_asked: false });
        for stream in
            streams.iter().filter(|stream| !stream.tag.is_flood && stream.tree.route().hops == 1)
        {
            if let Some(parent) =
                stream.tree.parent().filter(|_| stream.log.next_entry(0).is_some())
            {
                self.answer(&mut stream.scope(cx, shared), parent, stream.repair.intact());
            }
        }
    }

    /// Answers the questions whose frames have come and, while leaving, asks its own.
    #[inline]
    pub fn poll(&mut self, cx: &mut Context, shared: &mut Shared, streams: &mut Streams) {
        let mut index = 0;
        while let Some(question) = self.questions.get(index) {
            match streams.by_id(question.stream).filter(|_| cx.now < question.until) {
                Some(stream) if stream.repair.has_had(&stream.log, &question.seqs) => {
                    let Question { peer, seqs, .. } = self.questions.swap_remove(index);
                    self.answer(&mut stream.scope(cx, shared), peer, seqs);
                }
                Some(_) => index += 1,
                None => _ = self.questions.swap_remove(index),
            }
        }
        if self.deadline() <= cx.now {
            self.ask(cx, shared, streams);
        }
    }

    fn ask(&mut self, cx: &mut Context, shared: &mut Shared, streams: &mut Streams) {
        let Some(handover) = &mut self.handover else { return };
        handover.ask_at = cx.now + cx.config.graft_timeout / 2;
        let insists = std::mem::replace(&mut handover.has_asked, true);
        self.wards.retain(|id, ward| {
            let Some(stream) = streams.by_id(*id) else { return false };
            let retention = &shared.retention;
            stream.log.trim(retention);
            let first = stream
                .log
                .bisect(ward.seqs.clone(), |offset| retention.unexpired(cx.now, offset).is_none());
            ward.seqs.start = stream.log.next_entry(first).unwrap_or(ward.seqs.end);
            let scope = &mut stream.scope(cx, shared);
            for peer in Vec::from_iter(ward.lacking(scope)) {
                scope.signal(peer, Signal::Confirm { seqs: ward.seqs.clone(), insists });
            }
            !ward.seqs.is_empty()
        });
    }

    /// Whether everything in this node's care has its copies, or the time for that is up.
    pub fn is_handed_over(&self, cx: &mut Context, shared: &mut Shared, streams: &Streams) -> bool {
        let is_safe = |cx: &mut Context, shared: &mut Shared, id: u64, ward: &Ward| {
            streams
                .find(id)
                .is_none_or(|slot| ward.lacking(&streams[slot].scope(cx, shared)).next().is_none())
        };
        self.is_overdue(cx.now)
            || self.wards.iter().all(|(id, ward)| is_safe(cx, shared, *id, ward))
    }

    /// Whether a node that has lost its last peer should wait for another. What it has just taken into
    /// its care may have had no time to spread.
    pub fn is_sole_keeper(&self, now: Tick, shared: &Shared) -> bool {
        shared.peers.is_empty()
            && !self.is_overdue(now)
            && self.relied_on_at.is_some_and(|at| now - at < GRACE)
    }

    pub fn is_overdue(&self, now: Tick) -> bool {
        self.handover.as_ref().is_some_and(|handover| handover.until <= now)
    }
}

impl Ward {
    /// The peers that have yet to take it over, unless two that stay have.
    fn lacking(&self, scope: &Scope<'_>) -> impl Iterator<Item = PeerIndex> {
        let is_safe = self.seqs.is_empty()
            || self.holders.iter().filter(|(_, is_leaving)| !is_leaving).count() >= 2;
        let holds = |peer: PeerIndex| self.holders.iter().any(|(holder, _)| *holder == peer);
        scope
            .shared
            .peers
            .keepers()
            .filter(move |peer| !is_safe && !holds(*peer) && scope.may_export(*peer))
    }
}

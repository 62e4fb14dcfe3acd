//! Finds out for certain that nobody hears a request.
//!
//! Silence proves nothing, since word of a subscription may be late by any amount. So the shard asks
//! every other, and a request gets its status 503 once all have said no. Each answer lists the
//! peers of its shard, so a node that this one has yet to hear of is waited for too.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use hashbrown::HashMap;

use super::entry::{Topic, Writes, items};
use super::ids::ShardId;
use super::nodes::Nodes;
use crate::gossip::NodeId;
use crate::gossip::wire::{Put, Reader};
use crate::time::Tick;

/// How long a request waits for word of a listener, before everybody is troubled.
const GRACE: Duration = Duration::from_millis(5);
/// A call that is not complete after this long is made again.
const RETRY: Duration = Duration::from_secs(1);
/// A request that is still in doubt after this long is left to time out.
const PATIENCE: Duration = Duration::from_secs(5);
/// What one call holds.
pub(super) const MAX_CALLED: usize = 256;
const MAX_CALL_BYTES: usize = 8 << 10;
/// What the requests in doubt may take.
pub(super) const MAX_BYTES: usize = 4 << 20;

/// Whom to tell that nobody has heard a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Requester {
    pub service: u8,
    /// The service's own name for the connection.
    pub token: u64,
}

/// Whether anybody hears a subject, for the requests that were made on it since the last call.
pub(super) struct Question {
    pub subject: Box<[u8]>,
    asked_at: Tick,
    pub is_heard: bool,
    /// Each with its reply subject.
    pub requests: Vec<(Requester, Box<[u8]>)>,
    bytes: usize,
}

struct Answer {
    node: NodeId,
    shards: u8,
    /// Those that every caller must know, and those that only its own cluster must.
    peers: [Vec<u32>; 2],
    /// How many jobs it has sent to this shard.
    sent: u64,
}

struct Round {
    number: u64,
    /// How many of the questions it covers.
    covered: usize,
    is_farewell: bool,
    retry_at: Tick,
    answers: BTreeMap<ShardId, Answer>,
}

/// The caller's side.
#[derive(Default)]
pub(super) struct RollCall {
    questions: VecDeque<Question>,
    /// The number of the first of them.
    first: u64,
    /// The numbers of those that have been in no call yet.
    uncalled: HashMap<Box<[u8]>, u64, ahash::RandomState>,
    pub bytes: usize,
    round: Option<Round>,
    rounds: u64,
    next_call: Tick,
    is_posted: bool,
}

impl RollCall {
    /// The number that a request on `subject` would be filed under, if there is room for it.
    pub fn number_for(&self, subject: &[u8]) -> Option<u64> {
        let next = self.first + self.questions.len() as u64;
        (self.bytes < MAX_BYTES).then(|| self.uncalled.get(subject).copied().unwrap_or(next))
    }

    pub fn file(&mut self, now: Tick, number: u64, subject: &[u8], by: Requester, reply: &[u8]) {
        let (index, mut bytes) = ((number - self.first) as usize, reply.len() + 48);
        if index == self.questions.len() {
            bytes += 2 * (subject.len() + size_of::<Question>());
            self.uncalled.insert(subject.into(), number);
            let (subject, requests) = (subject.into(), Vec::new());
            let new = Question { subject, asked_at: now, is_heard: false, requests, bytes: 0 };
            self.questions.push_back(new);
        }
        self.questions[index].requests.push((by, reply.into()));
        self.questions[index].bytes += bytes;
        self.bytes += bytes;
    }

    fn pop(&mut self) -> Option<Question> {
        let question = self.questions.pop_front()?;
        if self.uncalled.get(&question.subject) == Some(&self.first) {
            self.uncalled.remove(&question.subject);
        }
        (self.first, self.bytes) = (self.first + 1, self.bytes - question.bytes);
        Some(question)
    }

    /// Notes that this shard's own subscribers have had the requests of a question.
    pub fn note_heard(&mut self, number: u64) {
        let index = number.checked_sub(self.first).and_then(|it| usize::try_from(it).ok());
        index
            .and_then(|it| self.questions.get_mut(it))
            .into_iter()
            .for_each(|it| it.is_heard = true);
    }

    /// Gives no status to the requests in doubt, since a node that has gone may have had them. Returns
    /// how many they are.
    pub fn abandon(&mut self) -> u64 {
        let open = self.questions.iter_mut().filter(|question| !question.is_heard);
        let abandoned = open.map(|question| {
            question.is_heard = true;
            question.requests.len() as u64
        });
        self.uncalled.clear();
        abandoned.sum()
    }

    pub fn handle_answers(&mut self, own: ShardId, from: (NodeId, ShardId), entry: &[u8]) {
        let Some(round) = &mut self.round else { return };
        let mut entry = Reader(entry);
        let (Some(shards), Some(peers), Some(gateways)) =
            (entry.u8(), entry.bytes(), entry.bytes())
        else {
            return;
        };
        let mut answers =
            items(entry, |it| Some((it.u64()?, it.varint()?, it.varint()?, it.bytes()?)));
        let Some((_, _, sent, heard)) = answers.find(|it| (it.0, it.1) == (own.0, round.number))
        else {
            return;
        };
        for (index, question) in self.questions.iter_mut().take(round.covered).enumerate() {
            question.is_heard |= heard.get(index / 8).is_some_and(|it| it >> (index % 8) & 1 != 0);
        }
        let peers = [peers, gateways].map(|it| items(Reader(it), Reader::u32).collect());
        round.answers.insert(from.1, Answer { node: from.0, shards, peers, sent });
    }

    /// Whether all shards of all nodes that can be reached have answered.
    fn is_complete(round: &Round, shards: u8, nodes: &Nodes) -> bool {
        if round.answers.len() < nodes.alive().count() {
            return false;
        }
        let mut lacking = BTreeMap::from([(nodes.own, shards - 1)]);
        for Answer { node, shards, .. } in round.answers.values() {
            let count = lacking.entry(*node).or_insert(*shards);
            *count = count.saturating_sub(1);
        }
        let mut peers = round.answers.values().flat_map(|answer| {
            let is_kin = nodes.get(answer.node).is_none_or(|it| !it.is_foreign);
            answer.peers[..1 + usize::from(is_kin)].iter().flatten()
        });
        nodes.alive().chain([nodes.own]).all(|node| lacking.get(&node) == Some(&0))
            && (round.is_farewell || nodes.lists_peers() && peers.all(|it| nodes.has_alive(*it)))
    }

    /// Ends the round if it is complete, and returns the questions that nobody has heard.
    pub fn poll_unheard(&mut self, shards: u8, nodes: &Nodes) -> Vec<Question> {
        let is_over = |it: &mut Round| !it.is_farewell && Self::is_complete(it, shards, nodes);
        let covered = self.round.take_if(is_over).map_or(0, |round| round.covered);
        (0..covered).filter_map(|_| self.pop()).filter(|question| !question.is_heard).collect()
    }

    /// Tells all shards to send no more jobs here, and asks how many they have sent.
    pub fn call_farewell(&mut self, writes: &mut Writes) {
        while self.pop().is_some() {}
        self.call(Tick::NEVER, true, writes);
    }

    /// Whether all have answered the farewell, and all the jobs that they speak of have come.
    pub fn has_all(&self, shards: u8, nodes: &Nodes, received: impl Fn(ShardId) -> u64) -> bool {
        self.round.as_ref().is_some_and(|round| {
            Self::is_complete(round, shards, nodes)
                && round.answers.iter().all(|(from, answer)| received(*from) >= answer.sent)
        })
    }

    /// Makes a call if one is due, no sooner than `pace` after the last. Returns when to ask again,
    /// and how many requests it has given up on.
    pub fn poll(
        &mut self,
        now: Tick,
        pace: Duration,
        mut is_heard: impl FnMut(&Question) -> bool,
        writes: &mut Writes,
    ) -> (Tick, u64) {
        if let Some(round) = self.round.as_ref().filter(|round| round.retry_at > now) {
            return (round.retry_at, 0);
        }
        self.round = None;
        let mut abandoned = 0;
        while let Some(question) = self.questions.front_mut() {
            let due = self.next_call.max(question.asked_at + GRACE);
            if due > now {
                return (due, abandoned);
            }
            question.is_heard = question.is_heard || is_heard(question);
            if !question.is_heard && now - question.asked_at < PATIENCE {
                let called = self.questions.iter_mut().take(MAX_CALLED);
                called.for_each(|question| question.is_heard |= is_heard(question));
                let retry_at = now + RETRY + 4 * pace;
                // A microsecond for each byte, so that no client can flood the cluster with calls.
                let bytes = self.call(retry_at, false, writes) as u64;
                self.next_call = now + pace + Duration::from_micros(bytes);
                return (retry_at, abandoned);
            }
            abandoned += if question.is_heard { 0 } else { question.requests.len() as u64 };
            self.pop();
        }
        if self.is_posted && self.next_call + RETRY > now {
            return (self.next_call + RETRY, abandoned);
        }
        writes.extend(std::mem::take(&mut self.is_posted).then_some((Topic::Call, None)));
        (Tick::NEVER, abandoned)
    }

    fn call(&mut self, retry_at: Tick, is_farewell: bool, writes: &mut Writes) -> usize {
        (self.rounds, self.is_posted) = (self.rounds + 1, true);
        let (mut entry, mut covered) = (vec![is_farewell.into()], 0);
        entry.put_varint(self.rounds);
        entry.put_varint(self.first);
        while let Some(question) = self.questions.get(covered)
            && covered < MAX_CALLED
            && entry.len() < MAX_CALL_BYTES
        {
            entry.put_bytes(if question.is_heard { &[] } else { &question.subject });
            if self.uncalled.get(&question.subject) == Some(&(self.first + covered as u64)) {
                self.uncalled.remove(&question.subject);
            }
            covered += 1;
        }
        let (number, answers, len) = (self.rounds, BTreeMap::new(), entry.len());
        self.round = Some(Round { number, covered, is_farewell, retry_at, answers });
        writes.push((Topic::Call, Some(entry)));
        len
    }
}

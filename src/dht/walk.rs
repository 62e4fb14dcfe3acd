//! Whom a lookup asks next, and when it is over.

use std::net::SocketAddr;
use std::time::Duration;

use super::Id;
use super::address::seat;
use super::id::Distance;
use super::krpc::CLOSEST;
use super::rpc::{Addressee, Rpc, Stage};
use crate::time::Tick;

const IN_FLIGHT: usize = 3;
const MAX_ATTEMPTS: u32 = 3;
/// These three bound what nodes that list nothing but silent addresses can cost.
const MAX_CANDIDATES: usize = 256;
const MAX_QUERIES: usize = 160;
const MAX_RETRIES: usize = 12;
/// How often, and for how long, a retry that is due looks for room in the budget.
const BUDGET_POLL: Duration = Duration::from_millis(50);
const BUDGET_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Progress {
    Unasked,
    Asked,
    Slow,
    Missed(Tick),
    Answered,
    Failed,
}

#[derive(Clone, Debug)]
pub(super) struct Candidate {
    pub to: Addressee,
    pub token: Option<Box<[u8]>>,
    /// Whether it answered the search with an item.
    pub has_item: bool,
    /// Whether its answer counts toward the end of the walk.
    counts: bool,
    seat: SocketAddr,
    distance: Distance,
    progress: Progress,
}

/// What a walk wants next.
pub(super) enum Step<'a> {
    /// Send this candidate the query, and call [`Walk::asked`].
    Ask(&'a Candidate),
    /// Wait for an answer or a time-out, or until this time.
    Wait(Tick),
    Done,
}

/// The nodes of one family that an operation knows of, closest first.
#[derive(Clone, Debug)]
pub(super) struct Walk {
    pub target: Id,
    /// Whether it closes in on the target, rather than asking a fixed set.
    searching: bool,
    candidates: Vec<Candidate>,
    queries: usize,
    retries: usize,
}

impl Walk {
    pub fn new(target: Id, searching: bool) -> Self {
        Self { target, searching, candidates: Vec::new(), queries: 0, retries: 0 }
    }

    /// Adds a node, unless one at its address is known. One without an id is asked last.
    pub fn add(&mut self, address: SocketAddr, id: Option<Id>) {
        let seat = seat(address);
        let distance = id.map_or(Distance::MAX, |id| id.distance(&self.target));
        // The operator may name several ports of one host.
        let is_rival =
            |each: &Candidate| each.seat == seat && (id.is_some() || each.to.address == address);
        if let Some(at) = self.candidates.iter().position(is_rival) {
            // A node that has changed its id is still listed by some under the old one.
            let held = &self.candidates[at];
            let is_unasked = held.progress == Progress::Unasked;
            if !(is_unasked && held.to.address == address && distance < held.distance) {
                return;
            }
            self.candidates.remove(at);
        }
        self.insert(Candidate {
            to: Addressee { address, id, attempts: 0 },
            token: None,
            has_item: false,
            counts: true,
            seat,
            distance,
            progress: Progress::Unasked,
        });
        if self.candidates.len() > MAX_CANDIDATES
            && let Some(at) =
                self.candidates.iter().rposition(|each| each.progress == Progress::Unasked)
        {
            self.candidates.remove(at);
        }
    }

    fn insert(&mut self, candidate: Candidate) {
        let at = self.candidates.partition_point(|each| each.distance <= candidate.distance);
        self.candidates.insert(at, candidate);
    }

    /// Decides what to do now. Unless `persistent`, a miss is final.
    ///
    /// A search ends when the closest eight that have not failed have all answered. A slow node
    /// gives up its place among them, so another is asked while it is awaited. A missed one is
    /// asked again only if nothing closer has answered: otherwise another node does as well.
    pub fn next(&self, now: Tick, rpc: &Rpc, persistent: bool) -> Step<'_> {
        let in_flight =
            self.candidates.iter().filter(|each| each.progress == Progress::Asked).count();
        let may_ask = !self.searching || in_flight < IN_FLIGHT;
        let (mut places, mut outdone, mut wait) = (CLOSEST, false, None);
        for candidate in &self.candidates {
            let mut until = Tick::NEVER;
            match candidate.progress {
                Progress::Answered if candidate.counts => {
                    (places, outdone) = (places - 1, self.searching);
                }
                Progress::Unasked if self.queries < MAX_QUERIES => {
                    if may_ask {
                        return Step::Ask(candidate);
                    }
                    places -= 1;
                }
                Progress::Asked | Progress::Slow if outdone && candidate.to.attempts > 1 => {
                    continue;
                }
                Progress::Asked => places -= 1,
                Progress::Slow => {}
                Progress::Missed(missed) if persistent && !outdone => {
                    match self.retry_time(now, rpc, candidate, missed) {
                        Some(time) if time <= now && may_ask => return Step::Ask(candidate),
                        Some(time) if time > now => until = time,
                        Some(_) => {}
                        None => continue,
                    }
                }
                _ => continue,
            }
            if candidate.progress != Progress::Answered {
                wait = Some(until.min(wait.unwrap_or(Tick::NEVER)));
            }
            if places == 0 {
                break;
            }
        }
        wait.map_or(Step::Done, Step::Wait)
    }

    fn retry_time(
        &self,
        now: Tick,
        rpc: &Rpc,
        candidate: &Candidate,
        missed: Tick,
    ) -> Option<Tick> {
        if candidate.to.attempts >= MAX_ATTEMPTS || self.retries >= MAX_RETRIES {
            return None;
        }
        let earliest = rpc.retry_time(candidate.to, missed)?;
        if earliest > now || rpc.has_retry_budget() {
            return Some(earliest);
        }
        (now < missed + BUDGET_PATIENCE).then(|| now + BUDGET_POLL)
    }

    fn find(&mut self, address: SocketAddr) -> Option<&mut Candidate> {
        self.candidates.iter_mut().find(|each| each.to.address == address)
    }

    pub fn asked(&mut self, address: SocketAddr) {
        let Some(candidate) = self.find(address) else { return };
        let retry = candidate.to.attempts > 0;
        candidate.progress = Progress::Asked;
        candidate.to.attempts += 1;
        self.queries += 1;
        self.retries += usize::from(retry);
    }

    pub fn overdue(&mut self, address: SocketAddr, stage: Stage, now: Tick) {
        if let Some(candidate) = self.find(address)
            && matches!(candidate.progress, Progress::Asked | Progress::Slow)
        {
            candidate.progress =
                if stage == Stage::Slow { Progress::Slow } else { Progress::Missed(now) };
        }
    }

    pub fn refused(&mut self, address: SocketAddr) {
        if let Some(candidate) =
            self.find(address).filter(|each| each.progress != Progress::Answered)
        {
            candidate.progress = Progress::Failed;
        }
    }

    /// Notes an answer, and files the node under the id that it gave. Returns it unless it had
    /// answered before.
    pub fn answered(
        &mut self,
        address: SocketAddr,
        id: Id,
        counts: bool,
    ) -> Option<&mut Candidate> {
        let is_open =
            |each: &Candidate| each.to.address == address && each.progress != Progress::Answered;
        let mut candidate = self.candidates.remove(self.candidates.iter().position(is_open)?);
        candidate.to.id = Some(id);
        candidate.distance = id.distance(&self.target);
        (candidate.progress, candidate.counts) = (Progress::Answered, counts);
        self.insert(candidate);
        self.find(address)
    }

    /// The nodes that have answered and count, closest first.
    pub fn answers(&self) -> impl Iterator<Item = &Candidate> {
        self.candidates.iter().filter(|each| each.progress == Progress::Answered && each.counts)
    }

    /// A walk over the closest nodes that gave a token.
    pub fn for_writing(&self) -> Self {
        let holders = self.answers().filter(|each| each.token.is_some()).take(CLOSEST);
        let anew = |each: &Candidate| Candidate {
            to: Addressee { attempts: 0, ..each.to },
            progress: Progress::Unasked,
            ..each.clone()
        };
        Self { candidates: holders.map(anew).collect(), ..Self::new(self.target, false) }
    }
}

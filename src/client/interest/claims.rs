//! Jobs that were published before word of a group had come.
//!
//! Every message reaches every node, so a member's shard sees that a job names nobody in its group.
//! It holds the job and claims it from the shard that published it, which grants each job once. So
//! no job depends on how fast interest spreads.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::accounts::{Loss, Sent};
use super::directory::Label;
use super::entry::{Topic, Writes, items, put_range, read_range};
use super::ids::{GroupId, ShardId};
use super::job::Job;
use crate::gossip::NodeId;
use crate::gossip::wire::{Put, Reader};
use crate::time::Tick;

/// What a shard holds while it waits for rulings.
pub(super) const MAX_HELD_BYTES: usize = 64 << 20;
/// How long it waits for one.
const PATIENCE: Duration = Duration::from_secs(10);
/// The most runs of jobs in one claim, and that a publisher's shard remembers having granted.
const MAX_RANGES: usize = 512;
const MAX_GRANTS: usize = 1 << 16;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Title {
    Unclaimed,
    Claimed,
    /// It names this shard, and waits only to keep its place in the stream.
    Named,
}

struct Claim {
    origin: NodeId,
    label: Arc<Label>,
    jobs: VecDeque<(Title, u64, Job)>,
    /// The round that awaits its ruling, and until when.
    round: Option<(u64, Tick)>,
    /// The jobs that it has had to drop with no ruling.
    dropped: u64,
}

/// The claimant's side.
#[derive(Default)]
pub(super) struct Claims {
    open: BTreeMap<(u64, GroupId), Claim>,
    rounds: u64,
    pub bytes: usize,
    /// The jobs that are this shard's to do, each with the shard that has granted it, if one has.
    pub won: VecDeque<(Job, Option<ShardId>)>,
    pub losses: Vec<Loss>,
}

impl Claims {
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.open.is_empty() && self.won.is_empty()
    }

    /// Whether a job that names this shard has others before it, and room to wait behind them.
    #[inline]
    pub fn must_wait(&self, stream: u64, group: GroupId) -> bool {
        let is_before = |job: &Job| job.position.is_some_and(|at| at.stream == stream);
        self.bytes < MAX_HELD_BYTES
            && (self.open.contains_key(&(stream, group))
                || self.won.back().is_some_and(|(job, _)| is_before(job)))
    }

    pub fn hold_named(&mut self, stream: u64, job: Job) {
        self.bytes += job.size();
        match self.open.get_mut(&(stream, job.group)) {
            Some(claim) => claim.jobs.push_back((Title::Named, 0, job)),
            None => self.won.push_back((job, None)),
        }
    }

    pub fn hold(&mut self, job: Job, label: Arc<Label>) {
        let Some(at) = job.position else { return };
        let (origin, jobs) = (job.origin, VecDeque::new());
        let new = Claim { origin, label, jobs, round: None, dropped: 0 };
        let claim = self.open.entry((at.stream, job.group)).or_insert(new);
        if self.bytes < MAX_HELD_BYTES {
            self.bytes += job.size();
            claim.jobs.push_back((Title::Unclaimed, at.number, job));
        } else {
            claim.dropped += 1;
        }
    }

    pub fn poll_won(&mut self) -> Option<(Job, Option<ShardId>)> {
        self.won.pop_front().inspect(|(job, _)| self.bytes -= job.size())
    }

    pub fn handle_ruling(
        &mut self,
        (node, from): (NodeId, ShardId),
        stream: u64,
        group: GroupId,
        entry: &[u8],
    ) {
        let mut entry = Reader(entry);
        let Some(claim) = self.open.get_mut(&(stream, group)) else { return };
        let Some((round, floor)) = entry.varint().zip(entry.varint()) else { return };
        if claim.origin != node || claim.round.take_if(|(own, _)| *own == round).is_none() {
            return;
        }
        let granted = Vec::from_iter(items(entry, read_range));
        while let Some((title, number, job)) =
            claim.jobs.pop_front_if(|it| it.0 != Title::Unclaimed)
        {
            if title == Title::Named {
                self.won.push_back((job, None));
            } else if granted.iter().any(|range| range.contains(&number)) {
                self.won.push_back((job, Some(from)));
            } else {
                self.bytes -= job.size();
                claim.dropped += u64::from(number < floor);
            }
        }
    }

    /// Stops waiting for the rulings of a node.
    pub fn give_up(&mut self, node: NodeId) {
        let claims = self.open.values_mut().filter(|claim| claim.origin == node);
        claims.for_each(|claim| claim.round = Some((0, Tick::ZERO)));
    }

    /// Makes the claims that are due and ends those that are over. Returns when to call it again.
    pub fn poll(&mut self, now: Tick, writes: &mut Writes) -> Tick {
        let mut next = Tick::NEVER;
        self.open.retain(|&(stream, group), claim| {
            if claim.round.take_if(|(_, deadline)| *deadline <= now).is_some() {
                for (title, _, job) in claim.jobs.drain(..) {
                    if title == Title::Named {
                        self.won.push_back((job, None));
                    } else {
                        self.bytes -= job.size();
                        claim.dropped += 1;
                    }
                }
            }
            if claim.round.is_none() {
                let (origin, jobs) = (claim.origin, std::mem::take(&mut claim.dropped));
                let label = claim.label.clone();
                self.losses.extend((jobs > 0).then_some(Loss { origin, label, jobs }));
                self.rounds += 1;
                let entry = (!claim.jobs.is_empty()).then(|| claim.begin_round(now, self.rounds));
                writes.push((Topic::Claim { stream, group }, entry));
            }
            claim.round.inspect(|(_, deadline)| next = next.min(*deadline)).is_some()
        });
        next
    }
}

impl Claim {
    fn begin_round(&mut self, now: Tick, round: u64) -> Vec<u8> {
        self.round = Some((round, now + PATIENCE));
        let mut ranges: Vec<Range<u64>> = Vec::new();
        for (title, number, _) in self.jobs.iter_mut().filter(|it| it.0 != Title::Named) {
            if let Some(last) = ranges.last_mut().filter(|last| last.end == *number) {
                last.end += 1;
            } else if ranges.len() < MAX_RANGES {
                ranges.push(*number..number.saturating_add(1));
            } else {
                break;
            }
            *title = Title::Claimed;
        }
        let mut entry = Vec::new();
        entry.put_varint(round);
        entry.put_bytes(&self.label.pattern);
        entry.put_bytes(&self.label.name);
        ranges.iter().for_each(|range| put_range(range, &mut entry));
        entry
    }
}

/// The publisher's side.
#[derive(Default)]
pub(super) struct Grants {
    /// By stream, group and first job: where the run ends, and who has it. Runs never overlap.
    runs: BTreeMap<(u64, GroupId, u64), (u64, ShardId)>,
    /// For each stream, the first job whose grants have not been forgotten.
    floors: BTreeMap<u64, u64>,
}

impl Grants {
    /// Rules on a claim to a stream of this shard's. Asked again, it says the same.
    pub fn rule(
        &mut self,
        claimant: (NodeId, ShardId),
        (stream, group): (u64, GroupId),
        claim: &[u8],
        sent: &mut Sent,
    ) -> Option<Vec<u8>> {
        let mut claim = Reader(claim);
        let (round, pattern, name) = (claim.varint()?, claim.bytes()?, claim.bytes()?);
        if self.runs.len() >= MAX_GRANTS {
            for ((stream, ..), (end, _)) in std::mem::take(&mut self.runs) {
                let floor = self.floors.entry(stream).or_default();
                *floor = end.max(*floor);
            }
        }
        let floor = self.floors.get(&stream).copied().unwrap_or_default();
        let (mut ruling, mut jobs) = (Vec::new(), 0);
        ruling.put_varint(round);
        ruling.put_varint(floor);
        let mut ruled = 0;
        for range in items(claim, read_range).take(MAX_RANGES) {
            let mut at = range.start.max(floor);
            while at < range.end && ruled < 8 * MAX_RANGES {
                let key = |number| (stream, group, number);
                let before = self.runs.range(key(0)..=key(at)).next_back().map(|(_, run)| *run);
                let (end, holder) = before.filter(|(end, _)| *end > at).unwrap_or_else(|| {
                    let after = self.runs.range(key(at)..key(range.end)).next();
                    let end = after.map_or(range.end, |((.., first), _)| *first);
                    self.runs.insert(key(at), (end, claimant.1));
                    jobs = (end - at).saturating_add(jobs);
                    (end, claimant.1)
                });
                if holder == claimant.1 {
                    put_range(&(at..end.min(range.end)), &mut ruling);
                    ruled += 1;
                }
                at = end;
            }
        }
        let label = || Some(Arc::new(Label { name: name.into(), pattern: pattern.into() }));
        sent.add(claimant, group, jobs, label);
        Some(ruling)
    }
}

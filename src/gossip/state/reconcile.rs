//! Reconciliation: one node pulls from another what it lacks, at a cost that follows the difference.
//!
//! The puller compares digests from the top down, and goes deeper only where they differ. Once it has
//! few entries in a range, it lists them, and is sent the rest. The other side keeps no state.

use std::collections::VecDeque;
use std::time::Duration;

use super::censor::{self, Censor};
use super::message::{Answer, Kind, MAX_LISTED, Message, Request};
use super::table::{FANOUT, Range, Scope, Table};
use crate::gossip::border::Border;
use crate::time::Tick;

/// Requests that may be unanswered.
pub const WINDOW: usize = 8;
/// The most entries that one request or answer reads, so that no turn takes long.
pub const MAX_SCAN: usize = 8192;
/// An answer ends with the entry that takes it past this.
const MAX_ANSWER_BYTES: usize = 32 << 10;

enum Step {
    Compare(Range),
    Fetch { first: u32, last: u32 },
}

enum Asked {
    /// With a bit for each child in which the puller has few enough entries to list.
    Compare(Range, u16),
    Fetch {
        first: u32,
        last: u32,
    },
}

/// One round of pulling one table from one peer.
pub struct Pull {
    /// Taken from the back, so the walk goes depth first and this stays short.
    steps: Vec<Step>,
    asked: VecDeque<Asked>,
    pub started_at: Tick,
    pub answered_at: Tick,
    /// Whether the peer has entries that were too young to be sent.
    pub has_withheld: bool,
}

impl Pull {
    pub fn new(now: Tick) -> Self {
        Self {
            steps: vec![Step::Compare(Range::default())],
            asked: VecDeque::new(),
            started_at: now,
            answered_at: now,
            has_withheld: false,
        }
    }

    pub fn is_done(&self) -> bool {
        self.steps.is_empty() && self.asked.is_empty()
    }

    pub fn has_request(&self) -> bool {
        !self.steps.is_empty() && self.asked.len() < WINDOW
    }

    pub fn is_fetching(&self) -> bool {
        matches!(self.asked.front(), Some(Asked::Fetch { .. }))
    }

    /// The next request, for entries of at least `min_age`. It adds the entries that it read to `work`.
    pub fn poll(
        &mut self,
        table: &Table,
        scope: &Scope,
        min_age: Duration,
        work: &mut usize,
    ) -> Option<Request> {
        while self.asked.len() < WINDOW {
            match self.steps.pop()? {
                Step::Compare(range) if is_too_wide(table, range, scope) => {
                    self.steps.extend((0..FANOUT).map(|index| Step::Compare(range.child(index))));
                }
                Step::Compare(range) => {
                    *work += table.cost(range, scope);
                    let digests = table.digests(range, scope);
                    let few = mask(|index| digests[index].count <= MAX_LISTED);
                    self.asked.push_back(Asked::Compare(range, few));
                    return Some(Request::Compare { range, sums: digests.map(|it| it.sum) });
                }
                Step::Fetch { first, last } => {
                    let entries = table.scan(first, last).take(MAX_SCAN).inspect(|_| *work += 1);
                    let held = entries
                        .filter(|entry| scope.admits(entry.key(), entry.home()))
                        .take(2 * MAX_LISTED)
                        .map(|entry| entry.fingerprint())
                        .collect();
                    self.asked.push_back(Asked::Fetch { first, last });
                    return Some(Request::Fetch { first, last, min_age, held });
                }
            }
        }
        None
    }

    /// `None` if it is no answer to the oldest request.
    pub fn handle(&mut self, now: Tick, answer: Answer) -> Option<()> {
        self.answered_at = now;
        match (self.asked.pop_front()?, answer) {
            (Asked::Compare(range, few), Answer::Differ(differ)) => {
                for index in (0..FANOUT).filter(|index| differ >> index & 1 != 0) {
                    let child = range.child(index);
                    self.steps.push(if few >> index & 1 != 0 || child.depth == Range::MAX_DEPTH {
                        Step::Fetch { first: child.start, last: child.last() }
                    } else {
                        Step::Compare(child)
                    });
                }
            }
            (Asked::Fetch { first, last }, Answer::Fetched { has_withheld, next }) => {
                self.has_withheld |= has_withheld;
                let rest = next.filter(|next| first < *next && *next <= last);
                self.steps.extend(rest.map(|first| Step::Fetch { first, last }));
            }
            _ => return None,
        }
        Some(())
    }
}

fn is_too_wide(table: &Table, range: Range, scope: &Scope) -> bool {
    range.depth + 1 < Range::MAX_DEPTH && table.cost(range, scope) > MAX_SCAN
}

fn mask(is_set: impl Fn(usize) -> bool) -> u16 {
    (0..FANOUT).map(|index| u16::from(is_set(index)) << index).sum()
}

/// Appends the answer to a request. Returns how many entries it read, and how many it sent.
pub fn answer(
    now: Tick,
    (kind, table, scope): (Kind, &Table, &Scope),
    holder: Option<(&Border, Censor)>,
    request: &Request,
    out: &mut Vec<u8>,
) -> (usize, u64) {
    let (mut read, mut sent) = (0, 0);
    let answer = match *request {
        Request::Compare { range, .. } if is_too_wide(table, range, scope) => {
            Answer::Differ(u16::MAX)
        }
        Request::Compare { range, ref sums } => {
            read = table.cost(range, scope);
            let own = table.digests(range, scope);
            Answer::Differ(mask(|index| own[index].count > 0 && own[index].sum != sums[index]))
        }
        Request::Fetch { first, last, min_age, ref held } => {
            let (full_at, mut position) = (out.len() + MAX_ANSWER_BYTES, first);
            let (mut has_withheld, mut next) = (false, None);
            for entry in table.scan(first, last) {
                if (read >= MAX_SCAN || out.len() >= full_at) && entry.position() != position {
                    next = Some(entry.position());
                    break;
                }
                (read, position) = (read + 1, entry.position());
                if !scope.admits(entry.key(), entry.home()) || held.contains(&entry.fingerprint()) {
                    continue;
                }
                let item = entry.item(now);
                if item.age < min_age {
                    has_withheld = true;
                } else {
                    censor::write(holder, kind, item, out);
                    sent += 1;
                }
            }
            Answer::Fetched { has_withheld, next }
        }
    };
    Message::Answer(kind, answer).write(out);
    (read, sent)
}

//! The patterns of plain subscriptions that the cluster is told of.
//!
//! Only requests need to know of a plain subscriber, so a pattern is announced once a request has
//! come for it. Inboxes, and any number of subscriptions that get no requests, cost the cluster nothing.

use std::collections::VecDeque;
use std::time::Duration;

use super::Subscribers;
use super::roster::{Enrolment, Roster};
use crate::time::Tick;

/// Beyond this many the oldest makes way, which costs its next request a roll call at most.
const MAX_PATTERNS: usize = 256;
const REVIEW_INTERVAL: Duration = Duration::from_millis(5);

struct Listener {
    pattern: Vec<u8>,
    /// A subject that it has heard.
    witness: Vec<u8>,
    enrolment: Enrolment,
}

pub(super) struct Listeners {
    pub roster: Roster,
    announced: VecDeque<Listener>,
    is_in_doubt: bool,
    next_review: Tick,
}

impl Listeners {
    pub fn new(shards: usize) -> Self {
        let (roster, announced) = (Roster::new(4 * shards), VecDeque::new());
        Self { roster, announced, is_in_doubt: false, next_review: Tick::ZERO }
    }

    /// Whether anybody here hears `subject`. If so, that is announced.
    pub fn hear(&mut self, subject: &[u8], subscribers: &mut impl Subscribers) -> bool {
        let Some(pattern) = subscribers.listener(subject, u8::MAX, None) else { return false };
        if self.announced.iter().all(|known| known.pattern != pattern) {
            if self.announced.len() == MAX_PATTERNS {
                self.roster.leave(self.announced.pop_front().map(|oldest| oldest.enrolment));
            }
            if let Some(enrolment) = self.roster.join(&pattern, &[]) {
                self.announced.push_back(Listener { pattern, witness: subject.into(), enrolment });
            }
        }
        true
    }

    /// Notes that some subscription has ended, and says whether that calls for a review.
    pub fn doubt(&mut self) -> bool {
        self.is_in_doubt = !self.announced.is_empty();
        self.is_in_doubt
    }

    /// Withdraws the patterns whose subscribers have gone. Returns when to call it again.
    pub fn review(&mut self, now: Tick, subscribers: &mut impl Subscribers) -> Tick {
        if self.is_in_doubt && self.next_review <= now {
            (self.is_in_doubt, self.next_review) = (false, now + REVIEW_INTERVAL);
            self.announced.retain(|Listener { pattern, witness, enrolment }| {
                let is_there =
                    subscribers.listener(witness, u8::MAX, None).as_ref() == Some(pattern);
                if !is_there {
                    self.roster.leave(Some(*enrolment));
                }
                is_there
            });
        }
        if self.is_in_doubt { self.next_review } else { Tick::NEVER }
    }
}

//! The requests that a connection has been sent, and so may answer.

use std::time::Duration;

use hashbrown::HashTable;

use crate::time::Tick;

/// A request can be answered for at least this long, unless this many more follow it.
const PERIOD: Duration = Duration::from_secs(120);
const PERIOD_REQUESTS: usize = 65_536;

/// Keyed hashes of reply subjects, of this period and the last. Each is good for one answer.
#[derive(Default)]
pub struct Responses {
    hasher: ahash::RandomState,
    periods: [HashTable<u64>; 2],
    began: Tick,
}

impl Responses {
    pub fn expect(&mut self, now: Tick, reply: &[u8]) {
        self.age(now);
        let hash = self.hasher.hash_one(reply);
        self.periods[0].entry(hash, |held| *held == hash, |held| *held).or_insert(hash);
    }

    pub fn allows(&mut self, now: Tick, subject: &[u8]) -> bool {
        self.age(now);
        let hash = self.hasher.hash_one(subject);
        self.periods.iter().any(|period| period.find(hash, |held| *held == hash).is_some())
    }

    pub fn note_answered(&mut self, subject: &[u8]) {
        let hash = self.hasher.hash_one(subject);
        for period in &mut self.periods {
            if let Ok(entry) = period.find_entry(hash, |held| *held == hash) {
                entry.remove();
            }
        }
    }

    fn age(&mut self, now: Tick) {
        let age = now - self.began;
        if age >= PERIOD || self.periods[0].len() >= PERIOD_REQUESTS {
            let last = std::mem::take(&mut self.periods[0]);
            self.periods[1] = if age < 2 * PERIOD { last } else { HashTable::new() };
            self.began = now;
        }
    }
}

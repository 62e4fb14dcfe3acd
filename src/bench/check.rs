//! Stamps that number each payload, and the checker that accounts for them at a receiver.

use std::collections::BTreeMap;
use std::ops::Add;

use crate::time::Tick;

const NUMBER_BITS: u32 = 40;

/// What a generated payload says about itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    /// The publisher, counted from zero and below 2^24.
    pub origin: u32,
    /// The message's place among that publisher's, counted from zero and below 2^40.
    pub number: u64,
    /// When it was due to be sent.
    pub scheduled: Tick,
}

impl Stamp {
    /// The shortest payload that holds a stamp.
    pub const LEN: usize = 16;

    /// Fills `payload`, of at least [`Stamp::LEN`] bytes, with the stamp and a filler that follows
    /// from it, so that bytes of another message show up.
    #[inline]
    pub fn write(&self, payload: &mut [u8]) {
        let name = u64::from(self.origin) << NUMBER_BITS | self.number;
        payload[..8].copy_from_slice(&name.to_le_bytes());
        payload[8..Self::LEN].copy_from_slice(&self.scheduled.as_nanos().to_le_bytes());
        payload[Self::LEN..].fill(self.filler());
    }

    /// The stamp of a payload, unless that is too short or its filler is damaged.
    #[inline]
    pub fn read(payload: &[u8]) -> Option<Self> {
        let (name, rest) = payload.split_first_chunk()?;
        let (scheduled, filler) = rest.split_first_chunk()?;
        let name = u64::from_le_bytes(*name);
        let stamp = Self {
            origin: (name >> NUMBER_BITS) as u32,
            number: name & ((1 << NUMBER_BITS) - 1),
            scheduled: Tick::from_nanos(u64::from_le_bytes(*scheduled)),
        };
        // No early exit, so that the comparison is vectorised.
        let expected = stamp.filler();
        (filler.iter().fold(0, |wrong, byte| wrong | (byte ^ expected)) == 0).then_some(stamp)
    }

    #[inline]
    fn filler(&self) -> u8 {
        (self.number as u8) ^ (self.origin as u8).rotate_left(4)
    }
}

/// What one or more receivers got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// Distinct, intact messages.
    pub delivered: u64,
    /// Further copies of those.
    pub duplicates: u64,
    /// Those delivered after a later message of their origin.
    pub reordered: u64,
    /// Payloads that no publisher wrote.
    pub damaged: u64,
}

impl Add for Tally {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            delivered: self.delivered + other.delivered,
            duplicates: self.duplicates + other.duplicates,
            reordered: self.reordered + other.reordered,
            damaged: self.damaged + other.damaged,
        }
    }
}

impl std::iter::Sum for Tally {
    fn sum<I: Iterator<Item = Self>>(tallies: I) -> Self {
        tallies.fold(Self::default(), Add::add)
    }
}

/// Accounts for every message at one receiver, exactly, in memory that grows only with the holes.
#[derive(Clone, Debug)]
pub struct Checker {
    /// For each origin, one more than the highest number seen.
    heads: Vec<u64>,
    /// Ranges that were skipped and have not come since: from origin and start to end.
    holes: BTreeMap<(u32, u64), u64>,
    tally: Tally,
}

impl Checker {
    /// A checker for publishers `0..origins`.
    pub fn new(origins: u32) -> Self {
        Self { heads: vec![0; origins as usize], holes: BTreeMap::new(), tally: Tally::default() }
    }

    /// Counts a payload, and returns its stamp if it is an intact message not seen before.
    #[inline]
    pub fn check(&mut self, payload: &[u8]) -> Option<Stamp> {
        let stamp = Stamp::read(payload).filter(|stamp| (stamp.origin as usize) < self.heads.len());
        let Some(stamp) = stamp else {
            self.tally.damaged += 1;
            return None;
        };
        let head = &mut self.heads[stamp.origin as usize];
        if stamp.number >= *head {
            if stamp.number > *head {
                self.holes.insert((stamp.origin, *head), stamp.number);
            }
            *head = stamp.number + 1;
        } else if self.fill_hole(stamp) {
            self.tally.reordered += 1;
        } else {
            self.tally.duplicates += 1;
            return None;
        }
        self.tally.delivered += 1;
        Some(stamp)
    }

    /// The totals so far. What was sent and is not `delivered` is lost.
    pub fn tally(&self) -> Tally {
        self.tally
    }

    #[cold]
    fn fill_hole(&mut self, Stamp { origin, number, .. }: Stamp) -> bool {
        let before = self.holes.range((origin, 0)..=(origin, number)).next_back();
        let Some((&(_, start), &end)) = before.filter(|(_, end)| number < **end) else {
            return false;
        };
        self.holes.remove(&(origin, start));
        for rest in [start..number, number + 1..end] {
            if !rest.is_empty() {
                self.holes.insert((origin, rest.start), rest.end);
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::prelude::*;

    use super::*;

    fn payload(origin: u32, number: u64) -> [u8; 40] {
        let mut payload = [0; 40];
        Stamp { origin, number, scheduled: Tick::from_nanos(number) }.write(&mut payload);
        payload
    }

    proptest! {
        #[test]
        fn the_tally_matches_a_list_of_all_that_came(
            arrivals in prop::collection::vec((0..3u32, 0..30u64), 0..120),
        ) {
            let mut checker = Checker::new(3);
            let mut seen = HashSet::new();
            let mut expected = Tally::default();
            for (origin, number) in arrivals {
                let is_late = seen.iter().any(|&(from, other)| from == origin && other > number);
                let is_new = seen.insert((origin, number));
                expected.delivered += u64::from(is_new);
                expected.duplicates += u64::from(!is_new);
                expected.reordered += u64::from(is_new && is_late);
                prop_assert_eq!(checker.check(&payload(origin, number)).is_some(), is_new);
            }
            prop_assert_eq!(checker.tally(), expected);
        }
    }

    #[test]
    fn short_spliced_and_foreign_payloads_count_as_damaged() {
        let mut checker = Checker::new(2);
        let spliced = [&payload(0, 1)[..30], &payload(0, 2)[30..]].concat();
        for damaged in [&payload(0, 0)[..15], &spliced, &payload(2, 0)] {
            assert_eq!(checker.check(damaged), None);
        }
        assert_eq!(checker.tally(), Tally { damaged: 3, ..Tally::default() });
    }
}

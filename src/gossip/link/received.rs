//! Which packets have arrived: the replay window, and the acknowledgements read off it.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::gossip::wire::{Put, Reader};
use crate::time::Tick;

/// How long a packet that is not urgent may wait for its acknowledgement.
pub const MAX_ACK_DELAY: Duration = Duration::from_millis(20);
const WORDS: u64 = 64;
/// How far behind the newest packet another can still be judged.
pub const WINDOW: u64 = (WORDS - 1) * 64;
/// Each packet is reported this many times, so that a lost acknowledgement costs nothing.
const REPORTS: usize = 3;
const MAX_ACK_LEN: usize = 512;

pub struct Received {
    /// A ring of bits, as in RFC 6479.
    bits: [u64; WORDS as usize],
    /// One more than the newest packet's number.
    end: u64,
    newest_at: Tick,
    /// The lowest packet number that arrived before each of the last acknowledgements, newest first.
    lowest: [u64; REPORTS],
    ack_due: Tick,
}

impl Received {
    pub fn new() -> Self {
        Self {
            bits: [0; WORDS as usize],
            end: 0,
            newest_at: Tick::ZERO,
            lowest: [u64::MAX; REPORTS],
            ack_due: Tick::NEVER,
        }
    }

    #[inline]
    fn word(number: u64) -> usize {
        (number / 64 % WORDS) as usize
    }

    #[inline]
    fn has(&self, number: u64) -> bool {
        self.bits[Self::word(number)] >> (number % 64) & 1 != 0
    }

    /// Whether this packet is neither a repeat nor too old to judge.
    #[inline]
    pub fn is_fresh(&self, number: u64) -> bool {
        number >= self.end || (self.end - number <= WINDOW && !self.has(number))
    }

    /// One more than the newest packet's number.
    pub fn end(&self) -> u64 {
        self.end
    }

    pub fn newest_at(&self) -> Tick {
        self.newest_at
    }

    #[inline]
    pub fn is_newest(&self, number: u64) -> bool {
        number + 1 == self.end
    }

    /// Records an authentic, fresh packet. Returns whether it came in its turn.
    #[inline]
    pub fn insert(&mut self, now: Tick, number: u64) -> bool {
        let is_in_turn = number == self.end;
        if number >= self.end {
            for word in (self.end.div_ceil(64)..=number / 64).take(WORDS as usize) {
                self.bits[(word % WORDS) as usize] = 0;
            }
            (self.end, self.newest_at) = (number + 1, now);
        }
        self.bits[Self::word(number)] |= 1 << (number % 64);
        self.lowest[0] = self.lowest[0].min(number);
        is_in_turn
    }

    #[inline]
    pub fn owe_ack(&mut self, by: Tick) {
        self.ack_due = self.ack_due.min(by);
    }

    /// When an acknowledgement must leave, if one is owed.
    pub fn ack_due(&self) -> Tick {
        self.ack_due
    }

    /// Writes an acknowledgement: the runs of received packets and the holes between, newest first.
    pub fn write_ack(&self, now: Tick, window: usize, out: &mut Vec<u8>) {
        out.put_varint(self.end);
        out.put_varint((now - self.newest_at).as_micros() as u64);
        out.put_varint(window as u64 >> 10);
        let lowest = self.lowest.into_iter().min().unwrap_or_default();
        let floor = lowest.max(self.end.saturating_sub(WINDOW));
        let (mut end, mut is_received) = (self.end, true);
        while end > floor && out.len() < MAX_ACK_LEN {
            let start = self.run_start(end, floor, is_received);
            out.put_varint(end - start);
            (end, is_received) = (start, !is_received);
        }
    }

    /// Where the run of equal bits that ends before `end` begins.
    fn run_start(&self, mut end: u64, floor: u64, is_received: bool) -> u64 {
        while end > floor {
            let held = (end - 1) % 64 + 1;
            let word = self.bits[Self::word(end - 1)] << (64 - held);
            let run =
                u64::from(if is_received { word.leading_ones() } else { word.leading_zeros() });
            end -= run.min(held);
            if run < held {
                break;
            }
        }
        end.max(floor)
    }

    pub fn ack_sent(&mut self) {
        self.lowest.rotate_right(1);
        self.lowest[0] = u64::MAX;
        self.ack_due = Tick::NEVER;
    }
}

/// An acknowledgement, as read from the wire.
pub struct Ack<'a> {
    /// One more than the newest packet received.
    pub end: u64,
    /// How long the receiver held that packet before it wrote this.
    pub delay: Duration,
    /// The most bytes that the receiver wants in flight.
    pub window: usize,
    runs: Reader<'a>,
}

impl<'a> Ack<'a> {
    pub fn parse(body: &'a [u8]) -> Option<Self> {
        let mut runs = Reader(body);
        let (end, delay) = (runs.varint()?, Duration::from_micros(runs.varint()?));
        let window = (runs.varint()?.min(1 << 20) as usize) << 10;
        Some(Self { end, delay, window, runs })
    }

    /// The packets received, newest first.
    pub fn ranges(&self) -> impl Iterator<Item = RangeInclusive<u64>> {
        let (mut runs, mut end) = (self.runs.clone(), self.end);
        std::iter::from_fn(move || {
            let range = end.checked_sub(runs.varint()?)?..=end.checked_sub(1)?;
            end = range.start().saturating_sub(runs.varint().unwrap_or(u64::MAX));
            Some(range)
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn the_window_agrees_with_a_set_and_acknowledges_exactly_what_arrived() {
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(1);
        let (mut received, mut model, mut end) = (Received::new(), BTreeSet::new(), 0u64);
        for _ in 0..2000 {
            let mut batch = Vec::new();
            for _ in 0..rng.random_range(1..40) {
                let reach = if rng.random_ratio(1, 500) { 9000 } else { 20 };
                let number = (end + rng.random_range(0..reach)).saturating_sub(reach / 2);
                let is_fresh = !model.contains(&number) && number + WINDOW >= end;
                assert_eq!(received.is_fresh(number), is_fresh);
                if is_fresh {
                    received.insert(Tick::ZERO, number);
                    model.insert(number);
                    batch.push(number);
                    end = end.max(number + 1);
                }
            }
            let mut body = Vec::new();
            received.write_ack(Tick::ZERO, 1 << 20, &mut body);
            received.ack_sent();
            let acked: BTreeSet<u64> = Ack::parse(&body).unwrap().ranges().flatten().collect();
            assert!(acked.is_subset(&model));
            assert!(batch.iter().all(|number| acked.contains(number) || number + 400 < end));
        }
    }
}

//! Emptied buffers, kept so that steady traffic allocates nothing.

use std::time::{Duration, Instant};

/// The most memory that they keep.
const MAX_BYTES: usize = 8 << 20;
/// Less than this is not worth reading the clock for.
const NEGLIGIBLE_BYTES: usize = 128 << 10;
/// How long memory may go unneeded before it is given back.
const REVIEW_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct Spares {
    /// Last in, first out.
    buffers: Vec<Vec<u8>>,
    bytes: usize,
    /// Since the last review: how many at the bottom were never taken, and the longest queue.
    untaken: usize,
    longest: usize,
    review_at: Option<Instant>,
}

impl Spares {
    #[inline]
    pub fn take(&mut self) -> Vec<u8> {
        let buffer = self.buffers.pop().unwrap_or_default();
        self.bytes -= buffer.capacity();
        self.untaken = self.untaken.min(self.buffers.len());
        buffer
    }

    /// Notes that a queue has been `len` long.
    #[inline]
    pub fn note_need(&mut self, len: usize) {
        self.longest = self.longest.max(len);
    }

    pub fn give(&mut self, buffer: Vec<u8>) {
        if buffer.capacity() > 0 && self.bytes + buffer.capacity() <= MAX_BYTES {
            self.bytes += buffer.capacity();
            self.buffers.push(buffer);
        }
    }

    /// Frees the buffers that a past burst has left too many or too large.
    #[inline]
    pub fn review(&mut self, clock: impl FnOnce() -> Instant) {
        if self.bytes < NEGLIGIBLE_BYTES {
            return;
        }
        let now = clock();
        if self.review_at.is_some_and(|at| now < at) {
            return;
        }
        let useful = 4 * std::mem::take(&mut self.longest);
        self.buffers.drain(..self.untaken);
        self.buffers.retain(|buffer| buffer.capacity() <= useful);
        self.bytes = self.buffers.iter().map(Vec::capacity).sum();
        (self.untaken, self.review_at) = (self.buffers.len(), Some(now + REVIEW_INTERVAL));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_burst_needed_is_given_back_and_what_steady_traffic_needs_is_kept() {
        let (mut spares, start) = (Spares::default(), Instant::now());
        let mut period = |number: u32, lens: &[usize]| {
            let mut queues = Vec::from_iter(lens.iter().map(|_| spares.take()));
            for (queue, len) in queues.iter_mut().zip(lens) {
                queue.reserve_exact(*len);
                spares.note_need(*len);
            }
            queues.into_iter().for_each(|queue| spares.give(queue));
            spares.review(|| start + number * REVIEW_INTERVAL);
            spares.bytes
        };
        assert_eq!(period(0, &[1 << 20; 4]), 4 << 20);
        assert_eq!(period(1, &[1 << 20]), 1 << 20);
        assert_eq!(period(2, &[1 << 19]), 1 << 20);
        assert_eq!(period(3, &[100]), 0);
    }
}

//! Joins the two halves of cut frames, whichever arrives first.

use std::collections::VecDeque;

use super::frame::MAX_FRAME;

/// Halves kept while their other half is late or lost. Each packet that is missing leaves two.
const MAX_HALVES: usize = 512;
/// A half is of no more use once this many later packets have been sent, since its other half
/// would fall outside the replay window.
const MAX_AGE: u64 = super::received::WINDOW + 2;

#[derive(Default)]
pub struct Splicer {
    /// In the order of their packets.
    halves: VecDeque<Half>,
    /// The frame that was joined last, or else a spare buffer.
    joined: Vec<u8>,
    /// Packets before this one may complete a half that is no longer kept.
    horizon: u64,
}

struct Half {
    /// The number of the packet that holds the frame's start.
    cut_in: u64,
    is_start: bool,
    bytes: Vec<u8>,
}

impl Splicer {
    pub fn refuse_before(&mut self, number: u64) {
        self.horizon = self.horizon.max(number);
    }

    /// Such a packet must stay unacknowledged, so that its frames are sent again.
    #[inline]
    pub fn is_too_late(&self, number: u64) -> bool {
        number < self.horizon
    }

    /// Takes one half of the frame that was cut in packet `cut_in`, and returns the frame if that
    /// completes it.
    #[inline]
    pub fn join(&mut self, cut_in: u64, is_start: bool, bytes: &[u8]) -> Option<&[u8]> {
        let bytes = &bytes[..bytes.len().min(MAX_FRAME)];
        let index = match self.halves.back() {
            Some(last) if last.cut_in > cut_in => {
                self.halves.partition_point(|half| half.cut_in < cut_in)
            }
            Some(last) if last.cut_in == cut_in => self.halves.len() - 1,
            _ => self.halves.len(),
        };
        match self.halves.get(index).filter(|half| half.cut_in == cut_in) {
            Some(half) if half.is_start == is_start => None,
            Some(_) => {
                self.joined = self.halves.remove(index)?.bytes;
                self.joined.extend_from_slice(bytes);
                if is_start {
                    self.joined.rotate_right(bytes.len());
                }
                Some(&self.joined)
            }
            None => {
                let mut kept = std::mem::take(&mut self.joined);
                kept.clear();
                kept.reserve_exact(MAX_FRAME);
                kept.extend_from_slice(bytes);
                self.halves.insert(index, Half { cut_in, is_start, bytes: kept });
                self.trim();
                None
            }
        }
    }

    #[inline]
    fn trim(&mut self) {
        let (is_full, newest) =
            (self.halves.len() > MAX_HALVES, self.halves.back().map_or(0, |half| half.cut_in));
        if let Some(oldest) =
            self.halves.pop_front_if(|half| is_full || newest - half.cut_in > MAX_AGE)
        {
            self.horizon = self.horizon.max(oldest.cut_in.saturating_add(2));
            self.joined = oldest.bytes;
        }
    }
}

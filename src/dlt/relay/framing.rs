//! Cuts the bytes of a connection into frames.

use crate::dlt::wire::{Frame, HEADER_LEN};

pub(super) enum Input<'a> {
    Frame(Frame<'a>),
    /// The header of a frame over the limit. If reading goes on, its payload is skipped.
    Oversized {
        kind: u32,
        len: usize,
    },
}

#[derive(Default)]
pub(super) struct FrameReader {
    /// The start of a frame.
    partial: Vec<u8>,
    /// What is left of an oversized payload.
    to_skip: usize,
}

impl FrameReader {
    /// Hands `take` what `bytes` complete, for as long as it returns true. Whole frames are handled
    /// where they lie; only one that straddles reads is copied.
    #[inline]
    pub fn read(&mut self, mut bytes: &[u8], mut take: impl FnMut(Input<'_>) -> bool) {
        while !bytes.is_empty() {
            while !self.is_mid_frame()
                && let Ok(Some(frame)) = Frame::split_off(&mut bytes)
            {
                if !take(Input::Frame(frame)) {
                    return;
                }
            }
            self.to_skip -= take_front(&mut bytes, self.to_skip).len();
            let len = Frame::measure(&self.partial).ok().flatten().unwrap_or(HEADER_LEN);
            self.partial.extend_from_slice(take_front(&mut bytes, len - self.partial.len()));
            let input = match Frame::split_off(&mut self.partial.as_slice()) {
                Ok(None) => continue,
                Ok(Some(frame)) => Input::Frame(frame),
                Err(_) => {
                    let words = self.partial.as_chunks().0;
                    self.to_skip = u32::from_le_bytes(words[0]) as usize;
                    Input::Oversized { kind: u32::from_le_bytes(words[1]), len: self.to_skip }
                }
            };
            if !take(input) {
                return;
            }
            self.partial.clear();
        }
    }

    #[inline]
    pub fn is_mid_frame(&self) -> bool {
        !self.partial.is_empty() || self.to_skip > 0
    }

    /// Gives back the memory that a large frame took.
    pub fn shrink(&mut self) {
        self.partial.shrink_to(2 * self.partial.len());
    }
}

fn take_front<'a>(bytes: &mut &'a [u8], most: usize) -> &'a [u8] {
    bytes.split_off(..most.min(bytes.len())).unwrap_or_default()
}

//! Control messages, which arrive once and in order: a graft must never overtake a prune.

use std::collections::VecDeque;

use super::frame::{FRAME_HEADER_LEN, MAX_FRAME, put_frame};

const NUMBER_LEN: usize = 4;
/// The longest message that a batch holds.
pub const MAX_CONTROL: usize = MAX_FRAME - NUMBER_LEN - FRAME_HEADER_LEN;
/// Batches that may be in flight, and so the most that a receiver holds out of order.
const WINDOW: usize = 32;
const MAX_QUEUED: usize = 512;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Open,
    Sent,
    Lost,
    Acked,
}

#[derive(Default)]
pub struct Control {
    /// Each batch's number and frames, from the oldest that is not acknowledged.
    batches: VecDeque<(State, Vec<u8>)>,
    first_number: u32,
    spare: Vec<Vec<u8>>,
    expected: u32,
    early: Vec<(u32, Vec<u8>)>,
}

impl Control {
    /// Queues a frame. Returns false if the peer is so far behind that there is no room.
    pub fn push(&mut self, protocol: u8, body: &[u8]) -> bool {
        debug_assert!(body.len() <= MAX_CONTROL);
        if let Some((State::Open, batch)) = self.batches.back_mut()
            && batch.len() + FRAME_HEADER_LEN + body.len() <= MAX_FRAME
        {
            put_frame(batch, protocol, body);
            return true;
        }
        if self.batches.len() >= MAX_QUEUED {
            return false;
        }
        let mut batch = self.spare.pop().unwrap_or_default();
        let number = self.first_number.wrapping_add(self.batches.len() as u32);
        batch.clear();
        batch.extend_from_slice(&number.to_le_bytes());
        put_frame(&mut batch, protocol, body);
        self.batches.push_back((State::Open, batch));
        true
    }

    /// Whether a new batch would leave at once.
    pub fn has_room(&self) -> bool {
        self.batches.len() < WINDOW
    }

    /// Whether so much is in flight that the acknowledgement should not be delayed.
    pub fn is_pressing(&self) -> bool {
        self.batches.len() >= WINDOW / 4
    }

    pub fn is_idle(&self) -> bool {
        self.batches.is_empty()
    }

    #[inline]
    fn next_index(&self) -> Option<usize> {
        let mut window = self.batches.iter().take(WINDOW);
        window.position(|(state, _)| matches!(state, State::Open | State::Lost))
    }

    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.next_index().is_some()
    }

    /// Offers the next batch to `write`, and returns its number if that takes it.
    #[inline]
    pub fn send(&mut self, write: impl FnOnce(&[u8]) -> bool) -> Option<u32> {
        let index = self.next_index()?;
        let (state, batch) = &mut self.batches[index];
        write(batch).then(|| {
            *state = State::Sent;
            self.first_number.wrapping_add(index as u32)
        })
    }

    pub fn settle(&mut self, number: u32, is_acked: bool) {
        let index = number.wrapping_sub(self.first_number) as usize;
        if let Some((state, _)) = self.batches.get_mut(index) {
            *state = if is_acked { State::Acked } else { State::Lost };
        }
        while let Some((_, batch)) = self.batches.pop_front_if(|(state, _)| *state == State::Acked)
        {
            self.first_number = self.first_number.wrapping_add(1);
            if self.spare.len() < WINDOW {
                self.spare.push(batch);
            }
        }
    }

    /// Takes a batch, and appends to `inbox` the frames that are now in order.
    pub fn receive(&mut self, batch: &[u8], inbox: &mut Vec<u8>) -> Option<()> {
        let (number, frames) = batch.split_first_chunk().filter(|_| batch.len() <= MAX_FRAME)?;
        let number = u32::from_le_bytes(*number);
        let ahead = number.wrapping_sub(self.expected) as usize;
        if ahead == 0 {
            inbox.extend_from_slice(frames);
            self.expected = self.expected.wrapping_add(1);
            while let Some(index) = self.early.iter().position(|early| early.0 == self.expected) {
                inbox.append(&mut self.early.swap_remove(index).1);
                self.expected = self.expected.wrapping_add(1);
            }
        } else if ahead < WINDOW && self.early.iter().all(|early| early.0 != number) {
            self.early.push((number, frames.to_vec()));
        }
        Some(())
    }
}

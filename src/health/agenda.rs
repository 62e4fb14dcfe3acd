//! The column that a sweep scans: when each peer next needs attention.
//!
//! Every rule comes down to a deadline, so one comparison covers them all, and sixteen deadlines
//! fill a cache line.

use std::time::Duration;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, i32x16};

use crate::time::Tick;

const LANES: usize = 16;
/// Deadlines wrap after 26 days. One that is further off than this is set early, and set again.
const HORIZON: Duration = Duration::from_secs(86_400);
/// A unit of 2^20 ns, about a millisecond.
const UNIT_SHIFT: u32 = 20;

#[derive(Clone, Copy, Debug)]
#[repr(align(64))]
struct Block([i32; LANES]);

#[derive(Clone, Debug, Default)]
pub(super) struct Agenda {
    blocks: Vec<Block>,
}

fn units(time: Tick) -> i32 {
    (time.as_nanos() >> UNIT_SHIFT) as i32
}

impl Agenda {
    /// Rounds down, so a row may come up a little early but never late.
    pub fn set(&mut self, row: usize, now: Tick, deadline: Tick) {
        if row / LANES >= self.blocks.len() {
            self.blocks.resize(row / LANES + 1, Block([units(now + HORIZON); LANES]));
        }
        self.blocks[row / LANES].0[row % LANES] = units(deadline.clamp(now, now + HORIZON));
    }

    /// Makes every row due.
    pub fn reset(&mut self, now: Tick) {
        self.blocks.fill(Block([units(now); LANES]));
    }

    /// Appends the rows that are due, padding included.
    pub fn due(&self, now: Tick, rows: &mut Vec<u32>) {
        dispatch!(Level::new(), simd => scan(simd, &self.blocks, units(now), rows));
    }

    /// [`Agenda::due`], a row at a time.
    pub fn due_scalar(&self, now: Tick, rows: &mut Vec<u32>) {
        let now = units(now);
        for (first, block) in (0..).step_by(LANES).zip(&self.blocks) {
            for (row, deadline) in (first..).zip(block.0) {
                if now.wrapping_sub(deadline) >= 0 {
                    rows.push(row);
                }
            }
        }
    }
}

// Inlined so that it is compiled with the features of the level that `dispatch!` picks.
#[inline(always)]
fn scan<S: Simd>(simd: S, blocks: &[Block], now: i32, rows: &mut Vec<u32>) {
    let now = i32x16::splat(simd, now);
    for (index, block) in blocks.iter().enumerate() {
        let mut due = (now - i32x16::load_array_ref(simd, &block.0)).simd_ge(0).to_bitmask();
        while due != 0 {
            rows.push((index * LANES) as u32 + due.trailing_zeros());
            due &= due - 1;
        }
    }
}

//! Fills the log of a relay that has only the backbone, from its first block back.
//!
//! Each block's hash is given by its child, so none needs a signature checked, and the relay follows
//! the head meanwhile. The whole cluster carries the answers, so one relay is asked, at a bounded rate.

use super::backbone::{Backbone, RelayTag};
use super::store::Store;
use super::{Context, ROUND};
use crate::dlt::wire::{Block, BlockId};
use crate::time::Tick;

/// An answer ends with the block that takes it past this size.
const ANSWER_BYTES: usize = 1 << 20;
const ANSWER_BLOCKS: u32 = 8192;
const BYTES_PER_TICK: usize = 4 << 20;

#[derive(Default)]
pub(super) struct Backfill {
    /// The relay whose log reaches back furthest, and its earliest block.
    deepest: Option<(RelayTag, u32)>,
    asked_at: Option<Tick>,
    bytes_in_tick: usize,
}

impl Backfill {
    pub fn note_log(&mut self, relay: RelayTag, earliest: u32) {
        if self.deepest.is_none_or(|(deepest, first)| deepest == relay || earliest < first) {
            self.deepest = Some((relay, earliest));
        }
    }

    pub fn handle_tick(&mut self, now: Tick) {
        self.bytes_in_tick = 0;
        // The next to report its log will be asked.
        if self.asked_at.take_if(|time| now - *time >= ROUND).is_some() {
            self.deepest = None;
        }
    }

    /// Asks for the blocks before ours, if there is room for them and somebody has them.
    pub fn request(&mut self, cx: &mut Context, store: &mut Store, backbone: &mut Backbone) {
        if let Some((relay, earliest)) = self.deepest
            && self.asked_at.is_none()
            && self.bytes_in_tick < BYTES_PER_TICK
            && cx.config.dlt_seed.is_empty()
            && earliest < store.earliest()
            && let count @ 1.. = store.chain().room_for_history()
            && let Some(newest) = store.root()
        {
            self.asked_at = Some(cx.now.tick);
            backbone.publish_history_request(cx, relay, newest, count);
        }
    }

    /// Takes an answer, even one to another relay, if it ends where our log begins. `None` means
    /// that it is malformed.
    pub fn on_history(
        &mut self,
        cx: &mut Context,
        store: &mut Store,
        mut answer: &[u8],
    ) -> Option<()> {
        let (room, len) = (store.chain().room_for_history() as usize, answer.len());
        let is_wanted = room > 0 && cx.config.dlt_seed.is_empty() && store.can_write(cx.now.tick);
        let Some(mut wanted) = is_wanted.then(|| store.root()).flatten() else { return Some(()) };
        let mut blocks = Vec::new();
        while blocks.len() < room.min(ANSWER_BLOCKS as usize)
            && let Some((len, rest)) = answer.split_first_chunk()
        {
            let bytes;
            (bytes, answer) = rest.split_at_checked(u32::from_le_bytes(*len) as usize)?;
            let block = Block::parse(bytes).ok()?;
            if block.id() != wanted || !block.matches_merkle_root() {
                break;
            }
            wanted = block.previous;
            blocks.push(block);
        }
        if !blocks.is_empty() {
            blocks.reverse();
            match store.prepend(&blocks) {
                Ok(()) => cx.totals.work.blocks_backfilled += blocks.len() as u64,
                Err(error) => store.note_write_failure(cx.now.tick, &error),
            }
            self.asked_at = None;
            self.bytes_in_tick += len;
        }
        Some(())
    }
}

/// Up to `count` blocks from `newest` back, each behind its length, if `newest` is on our chain.
pub(super) fn answer(store: &mut Store, newest: BlockId, count: u32) -> Vec<u8> {
    let mut answer = Vec::new();
    let count = if store.contains(newest) { count.min(ANSWER_BLOCKS) } else { 0 };
    for number in (1..=newest.number()).rev().take(count as usize) {
        let start = answer.len();
        answer.extend([0; 4]);
        if start >= ANSWER_BYTES || store.read(number..=number, 0, &mut answer) == 0 {
            answer.truncate(start);
            break;
        }
        let len = (answer.len() - start - 4) as u32;
        answer[start..start + 4].copy_from_slice(&len.to_le_bytes());
    }
    answer
}

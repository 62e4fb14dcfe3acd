//! The reserved entries that have changed lately, in order. Each neighbour has a cursor into it.

use std::collections::VecDeque;

use super::entry::Entry;
use super::table::Table;
use crate::gossip::link::LinkId;

/// A neighbour that falls further behind is told to reconcile.
const MAX_LEN: usize = 1 << 16;

#[derive(Default)]
pub struct Journal {
    /// Each entry's slot, and a bit for each of the first links whose peer is known to have it.
    changes: VecDeque<(u32, u32)>,
    start: u64,
}

fn bit(link: LinkId) -> u32 {
    1u32.checked_shl(link.0.into()).unwrap_or(0)
}

impl Journal {
    /// The number of the next change, which its entry must have for a mark.
    #[inline]
    pub fn end(&self) -> u64 {
        self.start + self.changes.len() as u64
    }

    pub fn push(&mut self, slot: u32, from: LinkId) {
        self.changes.push_back((slot, bit(from)));
        self.forget_before(self.end().saturating_sub(MAX_LEN as u64));
    }

    /// Notes that a peer has sent the same entry, and so need not be sent it.
    pub fn note_holder(&mut self, mark: u64, link: LinkId) {
        let index = mark.checked_sub(self.start);
        if let Some((_, holders)) = index.and_then(|index| self.changes.get_mut(index as usize)) {
            *holders |= bit(link);
        }
    }

    pub fn forget_before(&mut self, cursor: u64) {
        let count = cursor.saturating_sub(self.start).min(self.changes.len() as u64);
        self.changes.drain(..count as usize);
        self.start += count;
    }

    /// Whether changes from `cursor` on have been forgotten.
    pub fn has_passed(&self, cursor: u64) -> bool {
        cursor < self.start
    }

    /// The next entry before `end` that a link's peer may lack. Those that have changed again come later.
    pub fn next<'a>(
        &self,
        table: &'a Table,
        cursor: &mut u64,
        end: u64,
        link: LinkId,
    ) -> Option<&'a Entry> {
        *cursor = self.start.max(*cursor);
        while *cursor < end {
            let (slot, holders) = *self.changes.get((*cursor - self.start) as usize)?;
            *cursor += 1;
            let entry = table.at(Some(slot).filter(|_| holders & bit(link) == 0));
            if let Some(entry) = entry.filter(|entry| entry.mark == *cursor - 1) {
                return Some(entry);
            }
        }
        None
    }
}

//! Values that have come by reconciliation, on their way from lane 0 to the store.

use super::entry::Item;
use super::message::Message;
use crate::gossip::{self, NodeId};
use crate::time::Tick;

/// Some values, as a peer sent them.
#[derive(Default)]
pub struct Fetched {
    messages: Vec<u8>,
    /// How much has been applied.
    done: usize,
    /// When the last came.
    at: Tick,
}

impl Fetched {
    pub(super) fn push(&mut self, now: Tick, message: &[u8]) {
        self.messages.extend_from_slice(&(message.len() as u32).to_le_bytes());
        self.messages.extend_from_slice(message);
        self.at = now;
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.messages.len() - self.done
    }

    /// Whether all have been applied.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub(super) fn next(&mut self, now: Tick) -> Option<Item<'_>> {
        let mut rest = &self.messages[self.done..];
        let item = Message::split(&mut rest).and_then(item_in);
        self.done = self.messages.len() - rest.len();
        item.map(|item| Item { age: item.age + (now - self.at), ..item }.current())
    }

    /// Leaves out the values for which `accept` returns false.
    pub fn screen(self, mut accept: impl FnMut(NodeId, &gossip::Message<'_>) -> bool) -> Self {
        let (mut rest, mut kept) = (&self.messages[self.done..], Self::default());
        while let Some(message) = Message::split(&mut rest) {
            if item_in(message).is_some_and(|item| accept(item.version.origin, &item.message())) {
                kept.push(self.at, message);
            }
        }
        kept
    }
}

fn item_in(message: &[u8]) -> Option<Item<'_>> {
    match Message::read(message)? {
        Message::Entry(_, item) => Some(item),
        _ => None,
    }
}

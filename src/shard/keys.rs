//! Drops messages whose key was seen before, anywhere on this node.

use std::convert::Infallible;
use std::sync::Arc;

use crate::dedup::{Key, Sighting, Table};
use crate::gossip::message::Selection;
use crate::gossip::{Delivery, Message, Run};
use crate::time::Tick;

/// One shard's use of the node's table.
pub(super) struct KeyFilter {
    table: Arc<Table>,
    /// The keys of the run at hand, and then whether each is a repeat.
    keys: Vec<(Key, bool)>,
    kept: Vec<u8>,
    pub early_evictions: u64,
    pub repeats_at_delivery: u64,
}

impl KeyFilter {
    pub fn new(table: Arc<Table>) -> Self {
        let kept = Vec::new();
        Self { table, keys: Vec::new(), kept, early_evictions: 0, repeats_at_delivery: 0 }
    }

    #[inline]
    pub fn key(&self, message: &Message<'_>) -> Option<Key> {
        (!message.key.is_empty()).then(|| self.table.key(message.subject, message.key))
    }

    /// Says whether the key is new. It is noted only once `action` has succeeded.
    #[inline]
    pub fn admit<E>(
        &mut self,
        now: Tick,
        key: Key,
        action: impl FnOnce() -> Result<(), E>,
    ) -> Result<bool, E> {
        let sighting = self.table.insert_after(now, key, action)?;
        self.early_evictions += u64::from(sighting == Sighting::FirstEvicting);
        Ok(sighting != Sighting::Repeat)
    }

    /// What is left of `run` without its repeats. It is copied only if it has some.
    pub fn filter<'a>(&'a mut self, now: Tick, run: Run<'a>) -> Option<Delivery<'a>> {
        let mut keys = std::mem::take(&mut self.keys);
        keys.clear();
        keys.extend(run.messages().filter_map(|message| Some((self.key(&message)?, false))));
        let mut repeats = 0;
        for (key, is_repeat) in &mut keys {
            *is_repeat = self.admit(now, *key, || Ok::<(), Infallible>(())) == Ok(false);
            repeats += u64::from(*is_repeat);
        }
        self.keys = keys;
        if repeats == 0 {
            return Some(Delivery::Run(run));
        }
        self.repeats_at_delivery += repeats;
        self.kept.clear();
        let mut verdicts = self.keys.iter().map(|(_, is_repeat)| *is_repeat);
        let mut messages = run.messages();
        let mut selection = Selection::new(run.position.map_or(0, |first| first.number));
        while let Some(message) = messages.next() {
            if message.key.is_empty() || verdicts.next() == Some(false) {
                selection.keep(&messages, &mut self.kept);
            }
        }
        (!self.kept.is_empty()).then_some(Delivery::Run(Run { records: &self.kept, ..run }))
    }
}

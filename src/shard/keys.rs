//! Drops messages whose key was seen before, anywhere on this node.
//!
//! Requests and answers always pass: a retried request needs its answer, and responders copy a
//! request's headers, key and all. An answer is known by its inbox prefix or, since that can be
//! changed, by a mark that its request has left in the table.

use std::convert::Infallible;
use std::sync::Arc;

use super::ShardReport;
use crate::client::INBOX_PREFIX;
use crate::client::interest::{as_repeat, is_hidden};
use crate::dedup::{Key, Sighting, Table};
use crate::gossip::message::Selection;
use crate::gossip::{Delivery, Message, Run};
use crate::time::Tick;

/// One shard's use of the node's table.
pub(super) struct KeyFilter {
    table: Arc<Table>,
    /// The keys of the run at hand, each with whether it is a request's, and then a repeat.
    keys: Vec<(Key, bool)>,
    is_on: bool,
    is_used: bool,
    kept: Vec<u8>,
    pub early_evictions: u64,
    pub repeats_at_delivery: u64,
}

impl KeyFilter {
    pub fn new(table: Arc<Table>) -> Self {
        let kept = Vec::new();
        Self {
            is_on: !table.held_window(Tick::ZERO).is_zero(),
            is_used: false,
            table,
            keys: Vec::new(),
            kept,
            early_evictions: 0,
            repeats_at_delivery: 0,
        }
    }

    #[inline]
    pub fn key(&self, message: &Message<'_>) -> Option<Key> {
        self.applies_to(message).then(|| match message.reply {
            [] => self.table.key(message.subject, message.key),
            reply => self.table.key(reply, message.key).sibling(),
        })
    }

    #[inline]
    fn applies_to(&self, message: &Message<'_>) -> bool {
        !message.key.is_empty()
            && self.is_on
            && !message.subject.starts_with(INBOX_PREFIX.as_bytes())
    }

    #[inline]
    pub fn tend(&self, now: Tick) {
        self.table.tend(now, self.is_used);
    }

    /// Adds what holds for the whole node, so only one shard does.
    pub fn report(&self, now: Tick, report: &mut ShardReport) {
        let window = self.table.held_window(now).as_secs_f64();
        report.add_gauge("key_window_seconds", "How long keys are really remembered.", window);
        if let Some(budget) = self.table.budget() {
            let [limit, lasting] = [budget.limit(), budget.lasting()].map(|bytes| bytes as f64);
            report.add_gauge("memory_budget_bytes", "The memory for clients and keys.", limit);
            report.add_gauge(
                "memory_booked_bytes",
                "What subscriptions and keys hold of it.",
                lasting,
            );
        }
    }

    /// Says whether the message passes. Its key is noted only once `action` has succeeded.
    #[inline]
    pub fn admit<E>(
        &mut self,
        now: Tick,
        key: Key,
        is_request: bool,
        action: impl FnOnce() -> Result<(), E>,
    ) -> Result<bool, E> {
        let mut action = Some(action);
        let mut act = || action.take().map_or(Ok(()), |action| action());
        let sighting = self.table.insert_after(now, key, &mut act)?;
        self.is_used = true;
        self.early_evictions += u64::from(sighting == Sighting::FirstEvicting);
        if sighting != Sighting::Repeat {
            return Ok(true);
        }
        if is_request || self.table.contains(now, key.sibling()) {
            act().map(|()| true)
        } else {
            Ok(false)
        }
    }

    /// What is left of `run` without its repeats. It is copied only if it has some.
    /// `has_routing` is set if any of its records has that field.
    pub fn filter<'a>(
        &'a mut self,
        now: Tick,
        run: Run<'a>,
        has_routing: &mut bool,
    ) -> Option<Delivery<'a>> {
        let mut keys = std::mem::take(&mut self.keys);
        keys.clear();
        let mut messages = run.messages();
        while let Some(message) = messages.next() {
            *has_routing |= !messages.routing().is_empty();
            // A job that is handed on has passed this test at the node where it first arrived.
            if self.applies_to(&message) && !is_hidden(messages.routing()) {
                keys.extend(self.key(&message).map(|key| (key, !message.reply.is_empty())));
            }
        }
        let mut repeats = 0;
        for (key, is_repeat) in &mut keys {
            *is_repeat =
                self.admit(now, *key, *is_repeat, || Ok::<(), Infallible>(())) == Ok(false);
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
            let routing = messages.routing();
            if !self.applies_to(&message) || is_hidden(routing) || verdicts.next() == Some(false) {
                selection.keep(&messages, &mut self.kept);
            } else if !routing.is_empty() {
                selection.keep_routing(&messages, &as_repeat(routing), &mut self.kept);
            }
        }
        (!self.kept.is_empty()).then_some(Delivery::Run(Run { records: &self.kept, ..run }))
    }
}

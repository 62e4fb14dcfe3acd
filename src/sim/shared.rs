//! A simulated node's shared state, with a subscriber to every retained value.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::gossip::state::{self, Applier, Boot, Version};
use crate::gossip::{Delivery, Lane, Profile, Run, State};
use crate::time::Tick;

/// One life's.
pub struct Shared {
    pub state: State,
    pub applier: Applier,
    scratch: Vec<u8>,
    /// The payloads that the subscriber has had on each subject, in order, each with its version.
    pub seen: BTreeMap<Vec<u8>, Vec<(Version, Vec<u8>)>>,
}

impl Shared {
    /// Gives a profile its state. `epoch` is what the wall clock read when the node's clock read zero.
    pub fn install(
        profile: &mut Profile,
        config: &state::Config,
        epoch: Duration,
        life: u16,
    ) -> Self {
        // A simulated node gets a turn whenever it is touched.
        let state =
            State::new(profile, config.clone(), Boot { host: None, epoch, life }, Arc::new(|| {}));
        profile.state = Some(state.clone());
        let (scratch, seen) = Default::default();
        Self { applier: Applier::new(state.values().clone(), 0, 1), state, scratch, seen }
    }

    /// Returns whether the delivery was for the store, and so is nothing to the audit of messages.
    pub fn take(&mut self, now: Tick, delivery: Delivery<'_>) -> bool {
        match delivery {
            Delivery::Gap(_) => self.state.values().note_gap(now),
            Delivery::Run(run) if run.has_values => {
                let run = self.applier.apply(now, run, &mut self.scratch);
                run.into_iter().for_each(|run| note(&mut self.seen, run));
                return true;
            }
            Delivery::Run(_) => {}
        }
        false
    }

    pub fn take_fetched(&mut self, lane: &mut Lane, now: Tick) {
        let mut fetched = lane.poll_fetched().unwrap_or_default();
        while !fetched.is_empty() {
            let run = self.applier.absorb(now, &mut fetched, &mut self.scratch);
            run.into_iter().for_each(|run| note(&mut self.seen, run));
        }
    }
}

fn note(seen: &mut BTreeMap<Vec<u8>, Vec<(Version, Vec<u8>)>>, run: Run<'_>) {
    let mut messages = run.messages();
    while let Some(message) = messages.next() {
        let write =
            messages.stamp().map(|stamp| (stamp.version(run.origin), message.payload.to_vec()));
        seen.entry(message.subject.to_vec()).or_default().extend(write);
    }
}

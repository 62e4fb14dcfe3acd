//! What the layers of one lane share.

use std::collections::VecDeque;
use std::sync::Arc;

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use super::{Config, Event, LaneCounters, NodeId, Profile};
use crate::time::Tick;

const MAX_EVENTS: usize = 4096;

pub(crate) struct Context {
    pub now: Tick,
    pub id: NodeId,
    pub config: Arc<Config>,
    pub rng: ChaCha8Rng,
    pub counters: LaneCounters,
    pub events: VecDeque<Event>,
}

impl Context {
    pub fn new(profile: &Profile, seed: [u8; 32], now: Tick) -> Self {
        Self {
            now,
            id: profile.identity.id(),
            config: profile.config.clone(),
            rng: ChaCha8Rng::from_seed(seed),
            counters: LaneCounters::default(),
            events: VecDeque::new(),
        }
    }

    pub fn emit(&mut self, event: Event) {
        if self.events.len() < MAX_EVENTS {
            self.events.push_back(event);
        } else {
            self.counters.link_drops.event_overflow += 1;
        }
    }
}

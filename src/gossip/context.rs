//! What the layers of one lane share.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, MutexGuard};
use std::time::Duration;

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use super::state::{Atlas, Known};
use super::{Config, Denial, Event, Grant, Keys, LaneCounters, NodeId, Profile, State};
use crate::time::Tick;

const MAX_EVENTS: usize = 4096;
const DENIAL_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Context {
    pub now: Tick,
    pub id: NodeId,
    pub config: Arc<Config>,
    pub rng: ChaCha8Rng,
    pub counters: LaneCounters,
    pub events: VecDeque<Event>,
    /// When each grant's next refusal is an event.
    denials: BTreeMap<String, Tick>,
    atlas: (Atlas, Option<State>),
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
            denials: BTreeMap::new(),
            atlas: (profile.atlas.clone(), profile.state.clone()),
        }
    }

    /// The members of all clusters. It takes a lock.
    pub fn atlas(&self) -> MutexGuard<'_, Known> {
        self.atlas.0.look(self.atlas.1.as_ref())
    }

    pub fn state(&self) -> Option<&State> {
        self.atlas.1.as_ref()
    }

    /// Starts each grant's count at zero, since a monitor sees no increase in a new series.
    /// One lane does it for all.
    pub fn count_for(&mut self, lane: u8, keys: &Keys) {
        for grant in keys.grants.iter().filter(|_| lane == 0) {
            self.counters.refusals.entry(grant.cluster.clone()).or_default();
        }
    }

    /// Counts and reports what the holder of a grant is refused.
    #[cold]
    pub fn deny(&mut self, grant: &Grant, denial: Denial, subject: &[u8]) {
        let LaneCounters { grant_drops: drops, refusals, .. } = &mut self.counters;
        *match denial {
            Denial::Export => &mut drops.export,
            Denial::Identity => &mut drops.identity,
            Denial::Stream => &mut drops.stream,
            Denial::Quota => &mut drops.quota,
        } += 1;
        *refusals.entry(grant.cluster.clone()).or_default() += 1;
        if self.denials.get(&grant.cluster).is_none_or(|at| *at <= self.now) {
            let (cluster, subject) = (grant.cluster.clone(), subject.escape_ascii().to_string());
            self.denials.insert(cluster.clone(), self.now + DENIAL_INTERVAL);
            self.emit(Event::Denied { cluster, denial, subject });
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

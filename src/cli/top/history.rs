//! Rates over time, from successive statuses.

use std::collections::{BTreeMap, VecDeque};

use crate::admin::Status;

/// Enough for the widest chart.
const KEPT_RATES: usize = 600;

pub struct History {
    pub latest: Status,
    /// Each counter's growth per second, newest first.
    rates: BTreeMap<String, VecDeque<f64>>,
    /// The share of the last interval that each shard was busy.
    pub loads: Vec<f64>,
    /// The length of the last interval, in seconds.
    pub interval: f64,
}

impl History {
    pub fn new(latest: Status) -> Self {
        let loads = vec![0.0; latest.shards.len()];
        Self { latest, rates: BTreeMap::new(), loads, interval: 0.0 }
    }

    pub fn add(&mut self, status: Status) {
        // The node's own clock leaves the network's delays out of the rates.
        let interval = status.uptime_seconds - self.latest.uptime_seconds;
        if (status.node, status.pid) != (self.latest.node, self.latest.pid) || interval <= 0.0 {
            *self = Self::new(status);
            return;
        }
        for (name, &count) in &status.counters {
            let rates = self.rates.entry(name.clone()).or_default();
            rates.push_front(count.saturating_sub(self.latest.counter(name)) as f64 / interval);
            rates.truncate(KEPT_RATES);
        }
        self.loads = (status.shards.iter().zip(&self.latest.shards))
            .map(|(now, then)| ((now.busy_seconds - then.busy_seconds) / interval).clamp(0.0, 1.0))
            .collect();
        (self.latest, self.interval) = (status, interval);
    }

    /// A counter's rates, newest first.
    pub fn rates(&self, counter: &str) -> impl Iterator<Item = f64> {
        self.rates.get(counter).into_iter().flatten().copied()
    }

    pub fn rate(&self, counter: &str) -> f64 {
        self.rates(counter).next().unwrap_or(0.0)
    }
}

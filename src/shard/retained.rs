//! Takes retained messages and fetched values through the store, and on to subscribers on all shards.

use super::bus::Port;
use super::report::ShardReport;
use super::switch::Audience;
use crate::counters::Counters;
use crate::gossip::state::{Applier, Fetched, Readers, Snapshot, Usage, ValueDrops, Values};
use crate::gossip::{Delivery, Run};

pub(super) struct Retained {
    pub applier: Applier,
    fetched: Fetched,
    /// Room for what is left of a run after the store has had it, and then for one service.
    stored: Vec<u8>,
    ordered: Vec<u8>,
}

impl Retained {
    pub fn new(values: Values, shard: usize, shards: usize) -> Self {
        let (fetched, stored, ordered) = Default::default();
        Self { applier: Applier::new(values, shard, shards), fetched, stored, ordered }
    }

    #[inline]
    pub fn snapshot(&self, service: u8, pattern: &[u8]) -> Option<Snapshot> {
        self.applier.snapshot(1 << service, pattern)
    }

    /// Takes a run from a lane. The bus must have room.
    pub fn take_run(&mut self, audience: &mut Audience<'_>, port: &mut Port, run: Run<'_>) {
        let mut stored = std::mem::take(&mut self.stored);
        if let Some(run) = self.applier.apply(audience.now, run, &mut stored) {
            self.spread(audience, port, run);
        }
        self.stored = stored;
    }

    #[inline]
    pub fn has_fetched(&self) -> bool {
        !self.fetched.is_empty()
    }

    /// Returns whether there is a fetched value to take, and asks for more if need be.
    #[inline]
    pub fn refill(&mut self, poll: impl FnOnce() -> Option<Fetched>) -> bool {
        if let Some(fetched) = self.fetched.is_empty().then(poll).flatten() {
            self.fetched = fetched;
        }
        self.has_fetched()
    }

    /// Takes the next fetched value. The bus must have room.
    pub fn take_fetched(&mut self, audience: &mut Audience<'_>, port: &mut Port) {
        let mut stored = std::mem::take(&mut self.stored);
        if let Some(run) = self.applier.absorb(audience.now, &mut self.fetched, &mut stored) {
            self.spread(audience, port, run);
        }
        self.stored = stored;
    }

    fn spread(&mut self, audience: &mut Audience<'_>, port: &mut Port, run: Run<'_>) {
        self.deliver(audience, Delivery::Run(run));
        if port.is_shared() {
            let batch = port.open(false);
            batch.push(Delivery::Run(run), Readers::MAX);
            batch.last_write = Some(self.applier.taken());
            batch.has_routing |= audience.has_routing;
        }
    }

    /// Delivers anything, but gives no service a value of which it has had a later one.
    #[inline]
    pub fn deliver(&mut self, audience: &mut Audience<'_>, delivery: Delivery<'_>) {
        audience.dispatch(delivery, |audience, delivery| self.deliver_plain(audience, delivery));
    }

    #[inline]
    fn deliver_plain(&mut self, audience: &mut Audience<'_>, delivery: Delivery<'_>) {
        let Delivery::Run(run @ Run { has_values: true, .. }) = delivery else {
            return audience.deliver(delivery);
        };
        // Those without subscribers too, since they may have some by the time that an older value comes.
        for (index, service) in audience.services.iter_mut().enumerate() {
            let run = self.applier.in_order(audience.now, 1 << index, run, &mut self.ordered);
            if let Some(run) = run.filter(|_| audience.set & (1 << index) != 0) {
                service.handle_run(audience.now, audience.streams, run);
            }
        }
    }

    /// The store is the whole node's, so only the first shard reports on it.
    pub fn report(&self, is_first: bool, report: &mut ShardReport) {
        let overtaken =
            ValueDrops { superseded: self.applier.overtaken(), ..ValueDrops::default() };
        overtaken.read_into(&mut report.counts);
        if !is_first {
            return;
        }
        let Usage { values, tombstones, bytes, limit, drops } = self.applier.values().usage();
        drops.read_into(&mut report.counts);
        for (name, help, value) in [
            ("retained_values", "Subjects that have a retained value.", values),
            ("retained_tombstones", "Retained values that are remembered as deleted.", tombstones),
            ("retained_bytes", "The memory that retained values count for.", bytes),
            ("retained_limit_bytes", "The memory at which retained values are refused.", limit),
        ] {
            report.add_gauge(name, help, value as f64);
        }
    }
}

//! The samples of a race, and their medians.

use anyhow::{Result, ensure};
use peers::load::Figures;

use super::entrant::Entrant;

/// Picks one figure from a sample.
pub type Metric = fn(&Figures) -> f64;

pub const CPU_NS: Metric = |figures| figures.relay_cpu_ns_per_msg;
pub const RATE: Metric = |figures| figures.msgs_per_s;
pub const P50_US: Metric = |figures| figures.p50_us;
pub const P99_US: Metric = |figures| figures.p99_us;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event {
    /// 64 B at the peak rate.
    Small,
    /// 1 KiB at the peak rate.
    Large,
    /// 64 B at 1,000 a second.
    Quiet,
    /// 64 B at half the peak rate.
    HalfPeak,
}

/// What a row stands for in the comparisons.
#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Bruit,
    BruitJumbo,
    BruitTwoShards,
    BruitClientPort,
    BruitPair,
    Nats,
    NatsPair,
    Zenoh,
    GossipLibrary,
}

pub const PEERS: &[Side] = &[Side::Nats, Side::Zenoh, Side::GossipLibrary];

pub struct Row {
    pub side: Side,
    pub name: String,
    pub setup: &'static str,
    pub entrant: Entrant,
    pub events: &'static [Event],
    /// A failed measurement has no figures.
    samples: Vec<(Event, Option<Figures>)>,
}

impl Row {
    pub fn new(
        side: Side,
        setup: &'static str,
        entrant: Entrant,
        events: &'static [Event],
    ) -> Result<Self> {
        Ok(Self { side, name: entrant.name()?, setup, entrant, events, samples: Vec::new() })
    }

    pub fn label(&self) -> String {
        format!("{}, {}", self.name, self.setup)
    }

    pub fn record(&mut self, event: Event, figures: Option<Figures>) {
        self.samples.push((event, figures));
    }

    /// Has no value if the event was not run, or if any run of it failed.
    pub fn median(&self, event: Event, metric: Metric) -> Option<f64> {
        let samples = self.samples.iter().filter(|(of, _)| *of == event);
        let mut values =
            samples.map(|(_, figures)| figures.as_ref().map(metric)).collect::<Option<Vec<_>>>()?;
        values.sort_by(f64::total_cmp);
        values.get(values.len() / 2).copied()
    }
}

pub struct Results {
    pub rows: Vec<Row>,
}

impl Results {
    /// The row of these sides with the lowest figure. Has no value if one of them failed.
    pub fn best(&self, sides: &[Side], event: Event, metric: Metric) -> Option<(&Row, f64)> {
        let rows = self.rows.iter().filter(|row| sides.contains(&row.side));
        let figures =
            rows.map(|row| Some((row, row.median(event, metric)?))).collect::<Option<Vec<_>>>()?;
        figures.into_iter().min_by(|a, b| a.1.total_cmp(&b.1))
    }

    pub fn check_complete(&self) -> Result<()> {
        let failed = self
            .rows
            .iter()
            .flat_map(|row| &row.samples)
            .filter(|(_, figures)| figures.is_none())
            .count();
        ensure!(failed == 0, "{failed} measurements failed");
        Ok(())
    }
}

/// Three significant digits, or all of a whole number's.
pub fn rounded(value: f64) -> String {
    let decimals = (2.0 - value.log10().floor()).clamp(0.0, 4.0) as usize;
    format!("{value:.decimals$}")
}

//! A node's memory and descriptors over time.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::support::Node;

const INTERVAL: Duration = Duration::from_secs(2);
/// The run is reported in this many periods, and the last is held against the one at half time.
const PERIODS: usize = 6;
/// Room for the allocator's rounding, and for connections that happen to be open.
const SLACK: Sample = Sample { resident_kib: 1024, descriptors: 3 };

#[derive(Clone, Copy)]
struct Sample {
    resident_kib: u64,
    descriptors: u64,
}

impl Sample {
    /// As the kernel sees it, which does not depend on the node answering.
    fn of(node: &Node) -> Self {
        let process = format!("/proc/{}", node.process().pid());
        let status = fs::read_to_string(format!("{process}/status")).unwrap();
        let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
        let resident = resident.expect("the node is alive").trim_end_matches("kB").trim();
        let descriptors = fs::read_dir(format!("{process}/fd")).unwrap().count() as u64;
        Self { resident_kib: resident.parse().unwrap(), descriptors }
    }
}

#[derive(Clone, Default)]
pub struct Footprint(Vec<Sample>);

impl Footprint {
    /// Samples each node until `end`.
    pub fn watch(nodes: &[Node], end: Instant) -> Vec<Self> {
        let mut footprints = vec![Self::default(); nodes.len()];
        while Instant::now() < end {
            for (footprint, node) in footprints.iter_mut().zip(nodes) {
                footprint.0.push(Sample::of(node));
            }
            sleep(INTERVAL);
        }
        footprints
    }

    /// The figures at this place in each period's sorted samples: 0.5 for the medians, and 1 for the peaks.
    fn quantiles(&self, share: f64) -> [Sample; PERIODS] {
        std::array::from_fn(|period| {
            let samples =
                &self.0[self.0.len() * period / PERIODS..self.0.len() * (period + 1) / PERIODS];
            let quantile = |figure: fn(&Sample) -> u64| {
                let mut figures = Vec::from_iter(samples.iter().map(figure));
                figures.sort_unstable();
                figures[((figures.len() - 1) as f64 * share) as usize]
            };
            Sample {
                resident_kib: quantile(|it| it.resident_kib),
                descriptors: quantile(|it| it.descriptors),
            }
        })
    }

    pub fn print(footprints: &[Self]) {
        for (name, share) in [("median", 0.5), ("peak", 1.0)] {
            println!("{name} MiB resident / descriptors, in {PERIODS} equal periods:");
            for (index, footprint) in footprints.iter().enumerate() {
                let show = |it: Sample| {
                    format!("{:.1} / {}", it.resident_kib as f64 / 1024.0, it.descriptors)
                };
                println!("| node {index} | {} |", footprint.quantiles(share).map(show).join(" | "));
            }
        }
    }

    /// A leak moves the medians. The peaks are a matter of catching a visitor while it syncs.
    pub fn assert_level(&self) {
        let medians = self.quantiles(0.5);
        let (middle, last) = (medians[PERIODS / 2 - 1], medians[PERIODS - 1]);
        assert!(last.resident_kib <= middle.resident_kib + SLACK.resident_kib, "memory grows");
        assert!(last.descriptors <= middle.descriptors + SLACK.descriptors, "descriptors leak");
    }
}

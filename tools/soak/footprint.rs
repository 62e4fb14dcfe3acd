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
    descriptors: usize,
}

impl Sample {
    /// As the kernel sees it, which does not depend on the node answering.
    fn of(node: &Node) -> Self {
        let process = format!("/proc/{}", node.process().pid());
        let status = fs::read_to_string(format!("{process}/status")).unwrap();
        let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
        let resident = resident.expect("the node is alive").trim_end_matches("kB").trim();
        let descriptors = fs::read_dir(format!("{process}/fd")).unwrap().count();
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

    /// The highest figures of each period.
    fn peaks(&self) -> [Sample; PERIODS] {
        std::array::from_fn(|period| {
            let samples =
                &self.0[self.0.len() * period / PERIODS..self.0.len() * (period + 1) / PERIODS];
            Sample {
                resident_kib: samples.iter().map(|it| it.resident_kib).max().unwrap(),
                descriptors: samples.iter().map(|it| it.descriptors).max().unwrap(),
            }
        })
    }

    pub fn print(footprints: &[Self]) {
        println!("peak MiB resident / descriptors, in {PERIODS} equal periods:");
        for (index, footprint) in footprints.iter().enumerate() {
            let show =
                |it: Sample| format!("{:.1} / {}", it.resident_kib as f64 / 1024.0, it.descriptors);
            println!("| node {index} | {} |", footprint.peaks().map(show).join(" | "));
        }
    }

    pub fn assert_level(&self) {
        let peaks = self.peaks();
        let (middle, last) = (peaks[PERIODS / 2 - 1], peaks[PERIODS - 1]);
        assert!(last.resident_kib <= middle.resident_kib + SLACK.resident_kib, "memory grows");
        assert!(last.descriptors <= middle.descriptors + SLACK.descriptors, "descriptors leak");
    }
}

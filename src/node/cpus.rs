//! Which CPUs the shards run on.

use std::num::NonZero;
use std::thread::available_parallelism;

use super::config::{NodeConfig, invalid};
use crate::settings::{Invalid, Value, choice};

choice! {
    /// When each shard is tied to one CPU.
    pub enum Pin {
        /// Unless the node shares its CPUs under a quota, as containers do.
        Auto = "auto",
        /// Even then.
        Always = "always",
        /// Never.
        Off = "off",
    }
}

/// Where a node's shards run.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Placement {
    /// The CPU that each shard is pinned to, if it is.
    pub shards: Vec<Option<usize>>,
    /// Whether a quota gives it less than the CPUs that it may run on, and no `cpus` are named.
    /// Every such node on a host would choose the same first CPUs.
    pub shares_cpus: bool,
}

/// CPU numbers, written as `2,4-7`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CpuList(pub Vec<usize>);

impl Value for CpuList {
    const HINT: &'static str = "LIST";

    fn parse(text: &str) -> Result<Self, String> {
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let [first, last] = [first, last].map(|cpu| cpu.trim().parse::<u16>().ok());
            Some(usize::from(first?)..=usize::from(last?)).filter(|range| !range.is_empty())
        };
        let ranges: Option<Vec<_>> = text.split(',').map(range).collect();
        let ranges = ranges.ok_or("expected CPU numbers such as 2,4-7")?;
        Ok(Self(ranges.into_iter().flatten().collect()))
    }

    fn show(&self) -> Vec<String> {
        let run = |run: &[usize]| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        };
        vec![self.0.chunk_by(|a, b| a + 1 == *b).map(run).collect::<Vec<_>>().join(",")]
    }
}

pub(super) fn choose(config: &NodeConfig, lanes: u8) -> Result<Placement, Invalid> {
    let allowed = core_affinity::get_core_ids().unwrap_or_default();
    let allowed: Vec<usize> = allowed.into_iter().map(|core| core.id).collect();
    // A container's CPU quota may be worth fewer cores than it is allowed to run on.
    let quota = available_parallelism().map_or(usize::MAX, NonZero::get);
    assign(config, usize::from(lanes), &allowed, quota)
}

fn assign(
    config: &NodeConfig,
    lanes: usize,
    allowed: &[usize],
    quota: usize,
) -> Result<Placement, Invalid> {
    if config.pin == Pin::Off && config.cpus.is_some() {
        let fix = "remove one of the two, or confine the process with taskset or a CPU set";
        return Err(invalid("cpus", format!("pins the shards, but pin is off: {fix}")));
    }
    let (cpus, quota) = match &config.cpus {
        Some(CpuList(cpus)) => (cpus.as_slice(), cpus.len()),
        None => (allowed, quota),
    };
    if let Some(cpu) = cpus.iter().find(|cpu| !allowed.contains(cpu)) {
        let allowed = CpuList(allowed.to_vec()).show().concat();
        return Err(invalid(
            "cpus",
            format!("this process may run on {allowed}, and not on {cpu}"),
        ));
    }
    if cpus.is_empty() {
        return Err(invalid("cpus", "there is no CPU to run on"));
    }
    let shards = config.shards.unwrap_or(cpus.len().min(quota).min(lanes));
    if !(1..=lanes).contains(&shards) {
        let reason = format!("{shards} is not between 1 and the number of lanes, {lanes}");
        return Err(invalid("shards", reason));
    }
    let shares_cpus = quota < cpus.len();
    let is_pinned = config.pin == Pin::Always || config.pin == Pin::Auto && !shares_cpus;
    let shards = cpus.iter().cycle().take(shards).map(|&cpu| is_pinned.then_some(cpu)).collect();
    Ok(Placement { shards, shares_cpus })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(shards: Option<usize>, cpus: Option<&str>) -> NodeConfig {
        let cpus = cpus.map(|list| CpuList::parse(list).unwrap());
        NodeConfig { shards, cpus, ..NodeConfig::default() }
    }

    #[test]
    fn shards_follow_the_allowed_cpus_the_quota_and_the_lanes() {
        let cpus = |config, lanes, allowed: &[usize], quota| -> Vec<usize> {
            let always = NodeConfig { pin: Pin::Always, ..config };
            assign(&always, lanes, allowed, quota).unwrap().shards.into_iter().flatten().collect()
        };
        assert_eq!(cpus(config(None, None), 8, &[2, 5], 2), [2, 5]);
        assert_eq!(cpus(config(None, None), 8, &[2, 5, 6], 1), [2]);
        assert_eq!(cpus(config(None, None), 2, &[2, 5, 6], 3), [2, 5]);
        assert_eq!(cpus(config(None, Some("6,2")), 8, &[2, 5, 6], 1), [6, 2]);
        assert_eq!(cpus(config(Some(3), None), 8, &[2, 5], 2), [2, 5, 2]);
    }

    #[test]
    fn shards_are_pinned_unless_a_quota_makes_the_node_share_its_cpus() {
        let shards = |config, quota| assign(&config, 8, &[2, 5], quota).map(|it| it.shards);
        assert_eq!(shards(config(None, None), 1), Ok(vec![None]));
        assert_eq!(shards(config(None, None), 2), Ok(vec![Some(2), Some(5)]));
        assert_eq!(shards(config(None, Some("5")), 1), Ok(vec![Some(5)]));
        let off = |cpus| NodeConfig { pin: Pin::Off, ..config(None, cpus) };
        assert_eq!(shards(off(None), 2), Ok(vec![None, None]));
        assert_eq!(shards(off(Some("5")), 2).unwrap_err().name, "cpus");
    }

    #[test]
    fn a_cpu_that_is_not_allowed_or_a_shard_without_a_lane_is_refused() {
        let error = assign(&config(None, Some("2-3")), 8, &[2, 5, 6], 3).unwrap_err();
        assert_eq!(error.to_string(), "cpus: this process may run on 2,5-6, and not on 3");
        for shards in [0, 9] {
            assert_eq!(assign(&config(Some(shards), None), 8, &[0], 1).unwrap_err().name, "shards");
        }
    }

    #[test]
    fn a_list_reads_as_it_is_shown() {
        assert_eq!(CpuList::parse("2, 4-6,0").unwrap().show(), ["2,4-6,0"]);
        for bad in ["", "3-1", "1,,2", "a", "0-99999999999"] {
            assert!(CpuList::parse(bad).is_err(), "{bad}");
        }
    }
}

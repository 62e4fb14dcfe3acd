//! Which CPUs the shards run on.

use std::num::NonZero;
use std::thread::available_parallelism;

use super::config::{NodeConfig, invalid};
use crate::settings::{Invalid, Value};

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

/// The CPU of each shard.
pub(super) fn choose(config: &NodeConfig, lanes: u8) -> Result<Vec<usize>, Invalid> {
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
) -> Result<Vec<usize>, Invalid> {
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
    Ok(cpus.iter().copied().cycle().take(shards).collect())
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
        assert_eq!(assign(&config(None, None), 8, &[2, 5], 2), Ok(vec![2, 5]));
        assert_eq!(assign(&config(None, None), 8, &[2, 5, 6], 1), Ok(vec![2]));
        assert_eq!(assign(&config(None, None), 2, &[2, 5, 6], 3), Ok(vec![2, 5]));
        assert_eq!(assign(&config(None, Some("6,2")), 8, &[2, 5, 6], 1), Ok(vec![6, 2]));
        assert_eq!(assign(&config(Some(3), None), 8, &[2, 5], 2), Ok(vec![2, 5, 2]));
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

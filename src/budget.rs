//! The node's one budget for the memory that clients and keys can make it use.
//!
//! Subscriptions and keys last, so they are booked here as they grow. What is left is for bytes
//! on their way in and out, and is split evenly among the shards, which keep their own accounts.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use nix::sys::resource::{Resource, getrlimit};

/// The node's budget.
#[derive(Clone, Debug)]
pub struct Budget {
    limit: usize,
    shards: usize,
    lasting: Arc<AtomicUsize>,
}

impl Budget {
    /// A budget of `limit` bytes.
    pub fn new(limit: usize, shards: usize) -> Self {
        Self { limit, shards, lasting: Arc::default() }
    }

    /// What this process can afford beside `reserved` bytes, with a tenth to spare.
    pub fn affordable(reserved: usize) -> usize {
        let read = |path: &Path| std::fs::read_to_string(path).ok();
        let host = nix::sys::sysinfo::sysinfo().map(|info| info.ram_total() / 2).ok();
        let own = [Resource::RLIMIT_DATA, Resource::RLIMIT_AS].map(getrlimit);
        let limits = own.into_iter().flatten().map(|(soft, _)| soft);
        let limit = limits.chain(host).chain(cgroup_limit(read)).min().unwrap_or(u64::MAX);
        let limit = limit.min(1 << 40) as usize;
        (limit - limit / 10).saturating_sub(reserved).max(limit / 4)
    }

    /// The whole of it.
    pub fn limit(&self) -> usize {
        self.limit
    }

    /// What subscriptions and keys hold.
    pub fn lasting(&self) -> usize {
        self.lasting.load(Relaxed)
    }

    /// Whether keys may take `bytes` more: at most half of the budget would then be lasting.
    pub fn has_room_for(&self, bytes: usize) -> bool {
        self.lasting() + bytes <= self.limit / 2
    }

    /// Changes a booking of `before` bytes into one of `after`.
    pub fn rebook(&self, before: usize, after: usize) {
        if before != after {
            self.lasting.fetch_add(after.wrapping_sub(before), Relaxed);
        }
    }

    /// Whether another subscription would still leave a fifth for input and output.
    pub fn has_room_to_subscribe(&self) -> bool {
        self.lasting() < self.limit - self.limit / 5
    }

    /// What each shard may hold of its clients' input and output together.
    pub fn for_traffic(&self) -> usize {
        self.limit.saturating_sub(self.lasting()) / self.shards
    }
}

/// The least memory limit of the process's control group and those above it, in either version.
fn cgroup_limit(read: impl Fn(&Path) -> Option<String>) -> Option<u64> {
    let groups = read(Path::new("/proc/self/cgroup"))?;
    let of_line = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (root, files) = match controllers {
            "" => ("/sys/fs/cgroup", &["memory.max", "memory.high"][..]),
            "memory" => ("/sys/fs/cgroup/memory", &["memory.limit_in_bytes"][..]),
            _ => return None,
        };
        // A container sees its own group as the root, which is among the ancestors.
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        let paths = groups.flat_map(|group| files.iter().map(move |file| group.join(file)));
        paths.filter_map(|path| read(&Path::new(root).join(path))?.trim().parse().ok()).min()
    };
    groups.lines().filter_map(of_line).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_limit_above_the_process_counts_in_either_version_of_cgroups() {
        let limit = |groups: &str| {
            cgroup_limit(|path| {
                let text = match path.to_str()? {
                    "/proc/self/cgroup" => groups,
                    "/sys/fs/cgroup/pod/app/memory.max" => "max\n",
                    "/sys/fs/cgroup/pod/memory.max" => "500\n",
                    "/sys/fs/cgroup/memory/memory.limit_in_bytes" => "700\n",
                    _ => return None,
                };
                Some(text.to_owned())
            })
        };
        assert_eq!(limit("0::/pod/app\n"), Some(500));
        assert_eq!(limit("4:memory:/docker/1f\n3:cpu:/pod\n0::/\n"), Some(700));
        assert_eq!(limit("0::/other\n"), None);
    }
}

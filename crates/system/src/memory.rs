//! Estimates how much host memory a run can allocate without triggering the kernel's OOM killer.

use std::path::Path;

use crate::{cgroups, field_value, read_trimmed};

/// The memory controller's files in cgroup v2 and in cgroup v1.
const CGROUPS: [MemoryController; 2] = [
    MemoryController {
        controller: "",
        limit: "memory.max",
        usage: "memory.current",
        cache: ["inactive_file", "active_file"],
    },
    MemoryController {
        controller: "memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        cache: ["total_inactive_file", "total_active_file"],
    },
];

/// The names of a memory controller's limit and usage files, and of the reclaimable page cache entries in
/// `memory.stat`.
struct MemoryController {
    controller: &'static str,
    limit: &'static str,
    usage: &'static str,
    cache: [&'static str; 2],
}

/// Returns the bytes of memory that are available on the node, or in this process's cgroups if that is less.
pub fn available_memory() -> Option<u64> {
    available_under(Path::new("/"))
}

fn available_under(root: &Path) -> Option<u64> {
    let meminfo = read_trimmed(root.join("proc/meminfo"))?;
    let kibibytes: u64 = field_value(&meminfo, "MemAvailable")?.strip_suffix(" kB")?.parse().ok()?;
    CGROUPS.iter().filter_map(|controller| controller.available(root)).chain([kibibytes << 10]).min()
}

impl MemoryController {
    /// Returns the smallest number of available bytes among this process's cgroup and its ancestors.
    fn available(&self, root: &Path) -> Option<u64> {
        cgroups::cgroup_dirs(root, self.controller).iter().filter_map(|group| self.available_in(group)).min()
    }

    fn available_in(&self, group: &Path) -> Option<u64> {
        let number = |name: &str| read_trimmed(group.join(name))?.parse::<u64>().ok();
        let statistics = read_trimmed(group.join("memory.stat")).unwrap_or_default();
        let cached =
            statistics.lines().filter_map(|line| line.split_once(' ')).filter(|(name, _)| self.cache.contains(name));
        let cached: u64 = cached.filter_map(|(_, bytes)| bytes.parse::<u64>().ok()).sum();
        Some(number(self.limit)?.saturating_sub(number(self.usage)?.saturating_sub(cached)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::with_files;

    fn available(files: &[(&str, &str)]) -> Option<u64> {
        available_under(
            with_files(&[&[("proc/meminfo", "MemTotal: 900 kB\nMemAvailable:   100 kB\n")], files].concat()).path(),
        )
    }

    #[test]
    fn the_tightest_limit_counts() {
        assert_eq!(available(&[]), Some(102_400));
        let job = [
            ("proc/self/cgroup", "0::/job/step\n"),
            ("sys/fs/cgroup/job/step/memory.max", "max\n"),
            ("sys/fs/cgroup/job/step/memory.current", "100\n"),
            ("sys/fs/cgroup/job/memory.max", "5000\n"),
            ("sys/fs/cgroup/job/memory.current", "3000\n"),
            ("sys/fs/cgroup/job/memory.stat", "anon 2500\ninactive_file 400\nactive_file 100\n"),
        ];
        assert_eq!(available(&job), Some(2500));
        let v1 = [
            ("proc/self/cgroup", "5:cpu:/other\n4:memory:/job\n"),
            ("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "700\n"),
            ("sys/fs/cgroup/memory/job/memory.usage_in_bytes", "200\n"),
        ];
        assert_eq!(available(&v1), Some(500));
    }
}

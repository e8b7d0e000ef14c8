//! How much host memory a run can take before the kernel would kill something for it.

use std::path::Path;

use crate::{field, read};

/// Where each version of cgroups keeps its limit, its usage, and the part of that it can reclaim.
const CGROUPS: [Hierarchy; 2] = [
    Hierarchy { controller: "", limit: "memory.max", usage: "memory.current", cache: ["inactive_file", "active_file"] },
    Hierarchy {
        controller: "memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        cache: ["total_inactive_file", "total_active_file"],
    },
];

struct Hierarchy {
    controller: &'static str,
    limit: &'static str,
    usage: &'static str,
    cache: [&'static str; 2],
}

/// The bytes left on the node, or in this process's job or container if that is less.
pub fn available_memory() -> Option<u64> {
    available_under(Path::new("/"))
}

fn available_under(root: &Path) -> Option<u64> {
    let meminfo = read(root.join("proc/meminfo"))?;
    let kibibytes: u64 = field(&meminfo, "MemAvailable")?.strip_suffix(" kB")?.parse().ok()?;
    let groups = read(root.join("proc/self/cgroup")).unwrap_or_default();
    CGROUPS.iter().filter_map(|hierarchy| hierarchy.room(root, &groups)).chain([kibibytes << 10]).min()
}

impl Hierarchy {
    /// The least room in this process's group and those above it.
    fn room(&self, root: &Path, groups: &str) -> Option<u64> {
        let mut memberships = groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/"));
        let (_, group) = memberships.find(|(controller, _)| *controller == self.controller)?;
        let mount = root.join("sys/fs/cgroup").join(self.controller);
        Path::new(group).ancestors().filter_map(|group| self.room_in(&mount.join(group))).min()
    }

    fn room_in(&self, group: &Path) -> Option<u64> {
        let number = |name: &str| read(group.join(name))?.parse::<u64>().ok();
        let statistics = read(group.join("memory.stat")).unwrap_or_default();
        let cached =
            statistics.lines().filter_map(|line| line.split_once(' ')).filter(|(name, _)| self.cache.contains(name));
        let cached: u64 = cached.filter_map(|(_, bytes)| bytes.parse::<u64>().ok()).sum();
        Some(number(self.limit)?.saturating_sub(number(self.usage)?.saturating_sub(cached)))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn available(files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in [("proc/meminfo", "MemTotal: 900 kB\nMemAvailable:   100 kB\n")].iter().chain(files) {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        available_under(root.path())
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
        let first_version = [
            ("proc/self/cgroup", "5:cpu:/other\n4:memory:/job\n"),
            ("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "700\n"),
            ("sys/fs/cgroup/memory/job/memory.usage_in_bytes", "200\n"),
        ];
        assert_eq!(available(&first_version), Some(500));
    }
}

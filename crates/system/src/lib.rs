//! Reads the properties of the node from `/proc` and sysfs (CPUs, memory, PCIe, network devices and processes), chooses
//! the CPUs that ranks are bound to, and lets concurrent runs see which CPUs and GPUs the others use ([`Claims`]).
//!
//! This crate is internal to the ferrybench programs and is not a stable interface.

mod affinity;
mod cgroups;
mod claims;
mod cpus;
mod interfaces;
mod machine;
mod memory;
mod nic_assignment;
mod node;
mod ofi_nics;
pub mod pci;
mod port_preference;
mod processes;
mod rdma;
mod scheduler;

use std::path::{Path, PathBuf};

pub use affinity::{AffinityRequest, choose_cpus, first_with_worse_cpu, set_host_preferences};
pub use cgroups::cpu_quota;
pub use claims::{Claim, Claims};
pub use cpus::{
    Cpu, bind_to_cpu, current_cpu, parse_list, usable_cpus, with_affinity_restored, with_original_affinity,
};
pub use interfaces::Interface;
pub use machine::Machine;
pub use memory::available_memory;
pub use nic_assignment::assign_nic;
pub use node::NodeIdentity;
pub use ofi_nics::has_efa_or_slingshot;
pub use pci::numa_local_cpus;
pub use port_preference::{PortTraits, RankedPort, find_rails, rank_ports};
pub use processes::{
    ProcessActivity, ancestors, ignores_signal, kill_descendants_after, kill_process_tree, kill_stopped_descendants,
    process_tree, wait_until,
};
pub use rdma::{Locality, NvswitchManagement, RdmaDevice};
pub use scheduler::SchedulerCounters;

/// Returns the root of sysfs. `SYSFS_PATH` moves it, as it does for libibverbs.
pub fn sysfs_root() -> PathBuf {
    std::env::var_os("SYSFS_PATH").map_or("/sys".into(), PathBuf::from)
}

/// Returns the path of a file such as `proc/cpuinfo` or `dev/nvidia0` below the directory that has [`sysfs_root`].
pub fn system_path(relative: &str) -> PathBuf {
    sysfs_root().with_file_name(relative)
}

/// Returns the trimmed contents of a file in `/proc` or sysfs, or `None` if it is missing or unreadable.
pub fn read_trimmed(path: impl AsRef<Path>) -> Option<String> {
    Some(std::fs::read_to_string(path).ok()?.trim().to_owned())
}

/// Returns the value of the first line in `text` that has the form `name: value`.
pub fn field_value<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().filter_map(|line| line.split_once(':')).find(|(key, _)| key.trim() == name).map(|line| line.1.trim())
}

/// Creates a temporary directory with these files, which a test uses in place of the root directory.
#[cfg(test)]
fn with_files(files: &[(&str, &str)]) -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = root.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).and_then(|()| std::fs::write(path, text)).unwrap();
    }
    root
}

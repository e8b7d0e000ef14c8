//! Facts about the machine, and where on it the ranks should run.
//!
//! Internal to the ferrybench programs: not a stable interface.

mod binding;
mod cgroups;
mod claims;
mod cpus;
mod interfaces;
mod machine;
mod memory;
mod node;
pub mod pci;
mod processes;
mod rdma;
mod signals;

pub use binding::{Wish, choose_cpus, displaced};
pub use cgroups::cpu_quota;
pub use claims::{Claim, Claims};
pub use cpus::{Cpu, bind, binding_for_now, cpus_near, current_cpu, parse_list, usable_cpus};
pub use interfaces::Interface;
pub use machine::Machine;
pub use memory::available_memory;
pub use node::Node;
pub use processes::{Activity, kill_process_tree, kill_stopped_descendants, process_tree};
pub use rdma::{Closeness, RdmaDevice};
pub use signals::ignores_signal;

use std::path::Path;

/// The trimmed text of a kernel file, or nothing if this kernel lacks it.
pub fn read(path: impl AsRef<Path>) -> Option<String> {
    Some(std::fs::read_to_string(path).ok()?.trim().to_owned())
}

/// The value of the first `name: value` line.
pub fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().filter_map(|line| line.split_once(':')).find(|(key, _)| key.trim() == name).map(|line| line.1.trim())
}

/// A folder that stands for the root, with these files in it.
#[cfg(test)]
fn with_files(files: &[(&str, &str)]) -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = root.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).and_then(|()| std::fs::write(path, text)).unwrap();
    }
    root
}

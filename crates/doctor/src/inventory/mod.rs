//! Collects the facts about a machine: its kernel, limits, CPUs, GPUs, NICs and PCIe tree. It works without root and
//! changes no settings.

mod gpus;
mod host;
mod nics;
mod pcie;
mod probes;

pub use self::host::rank_facts;
pub use self::probes::{DeviceProbe, ProbeProgress};

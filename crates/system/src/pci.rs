//! Reads the PCIe topology from sysfs, and computes the line rates of PCIe links.

use std::fs;
use std::path::{Path, PathBuf};

use crate::cpus::parse_list;
use crate::read_trimmed;

/// The sysfs directory that has a link to every PCI device, named by its address.
pub const DEVICES: &str = "/sys/bus/pci/devices";

/// Returns the canonical sysfs directories from a device's host bridge, through the bridges below it, to the device.
/// The list is empty if the device is not on PCI.
pub fn upstream_path(device: &Path) -> Vec<PathBuf> {
    let path = fs::canonicalize(device).unwrap_or_default();
    let is_bridge =
        |directory: &&Path| directory.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"pci"));
    let upwards: Vec<_> = path.ancestors().collect();
    upwards.into_iter().rev().skip_while(|directory| !is_bridge(directory)).map(Path::to_owned).collect()
}

/// Returns the CPUs that are NUMA-local to the PCI device in this sysfs directory, if the kernel reports them.
pub fn local_cpus(device: &Path) -> Vec<usize> {
    parse_list(&read_trimmed(device.join("local_cpulist")).unwrap_or_default())
}

/// Returns the CPUs that are NUMA-local to a PCI device. The list is empty if the kernel does not report them.
pub fn numa_local_cpus(pci_address: &str) -> Vec<usize> {
    local_cpus(&Path::new(DEVICES).join(pci_address))
}

/// Returns whether the PCI device in this sysfs directory is an NVIDIA GPU.
pub fn is_gpu(device: &Path) -> bool {
    read_trimmed(device.join("vendor")).is_some_and(|vendor| vendor == "0x10de")
        && read_trimmed(device.join("class")).is_some_and(|class| class.starts_with("0x03"))
}

/// Returns a link's line rate in each direction in MB/s, less encoding overhead, from its speed in GT/s and its width.
pub fn line_rate(gigatransfers: f64, lanes: u32) -> f64 {
    let payload = match gigatransfers {
        ..=5.0 => 0.8,
        ..=32.0 => 128.0 / 130.0,
        _ => 1.0,
    };
    gigatransfers * payload * f64::from(lanes) * 125.0
}

/// The speed of each PCIe generation in GT/s, starting with PCIe 1.0.
pub const GENERATIONS: [f64; 7] = [2.5, 5.0, 8.0, 16.0, 32.0, 64.0, 128.0];

/// Formats a link's speed and width, such as `PCIe 4.0 x16`.
pub fn link_name(gigatransfers: f64, lanes: u32) -> String {
    let generation = GENERATIONS.iter().position(|&speed| speed == gigatransfers);
    generation.map_or(format!("PCIe {gigatransfers} GT/s x{lanes}"), |index| format!("PCIe {}.0 x{lanes}", index + 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn line_rates_match_the_pcie_specification() {
        let links = [(2.5, 1), (5.0, 8), (8.0, 16), (32.0, 16)];
        assert_eq!(links.map(|(speed, lanes)| line_rate(speed, lanes).round()), [250.0, 4000.0, 15_754.0, 63_015.0]);
        assert_eq!(link_name(16.0, 8), "PCIe 4.0 x8");
    }
}

//! Reads an HCA's properties from sysfs, and ranks HCAs by their PCIe and NUMA locality to a GPU or a CPU.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::pci::{BRIDGES_TO_A_SWITCH, DEVICES, is_gpu, local_cpus, shared_bridges};
use crate::{read_trimmed, sysfs_root};

/// The value that marks the NVSwitch management bridge of an HGX baseboard in its vital product data (VPD).
const NVSWITCH_MARK: &[u8] = b"SW_MNG";
/// The number of physical functions of that bridge. An ordinary HCA has one or two.
const NVSWITCH_FUNCTIONS: usize = 4;
/// The PCI vendor and device IDs of the Data Direct function of a ConnectX-8.
const DATA_DIRECT_IDS: [(&str, &str); 2] = [("vendor", "0x15b3"), ("device", "0x2100")];

/// An HCA, identified by its sysfs directory, such as `/sys/class/infiniband/mlx5_0`.
pub struct RdmaDevice(pub PathBuf);

/// The locality of an HCA to a rank. A greater value means a closer HCA.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Locality {
    /// The number of PCIe host bridges and bridges that are upstream of both the HCA and the GPU.
    shared_bridges: usize,
    /// Whether the HCA is on the NUMA node of the rank's GPU or, without a GPU, of its CPU.
    on_numa_node: bool,
}

/// Whether an HCA's ports manage the node's NVSwitches. Such ports are active InfiniBand ports that reach no other
/// node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum NvswitchManagement {
    /// Nothing suggests it.
    No,
    /// The device has as many functions as the management bridge, and only root may read the VPD that would tell.
    Likely,
    /// The device's VPD says so.
    Yes,
}

impl Locality {
    /// Returns the locality of an HCA that has `shared_bridges` host bridges and bridges in common with the GPU.
    pub fn new(shared_bridges: usize, on_numa_node: bool) -> Self {
        Self { shared_bridges, on_numa_node }
    }

    /// Returns the locality of the NIC at a PCI address to a rank that runs on `cpu`. `gpu` is the PCI address of the
    /// GPU that holds the rank's buffers, if any.
    pub fn of_pci_device(address: &str, gpu: Option<&str>, cpu: usize) -> Self {
        let directory = |address| Path::new(DEVICES).join(address);
        Self::between(&directory(address), gpu.map(directory), cpu)
    }

    /// Returns the locality of a NIC to a GPU or a CPU. The devices are given as their sysfs directories.
    fn between(nic: &Path, gpu: Option<PathBuf>, cpu: usize) -> Self {
        // Prefer the GPU's NUMA node: the NIC transfers to the GPU, and a launcher may have bound the rank elsewhere.
        let reference_cpu = gpu.as_ref().and_then(|gpu| local_cpus(gpu).first().copied()).unwrap_or(cpu);
        let shared_bridges = gpu.map_or(0, |gpu| shared_bridges(nic, &gpu));
        Self { shared_bridges, on_numa_node: local_cpus(nic).contains(&reference_cpu) }
    }

    /// Returns whether the HCA and the GPU are under one PCIe switch, so that their traffic avoids the root complex.
    pub fn shares_switch(self) -> bool {
        self.shared_bridges >= BRIDGES_TO_A_SWITCH
    }
}

impl RdmaDevice {
    /// Returns the HCA of this name. `SYSFS_PATH` moves sysfs, as it does for libibverbs.
    pub fn named(name: &str) -> Self {
        Self(sysfs_root().join("class/infiniband").join(name))
    }

    /// Returns the model, such as `MT4129`, if the driver states it.
    pub fn model(&self) -> Option<String> {
        read_trimmed(self.0.join("hca_type")).filter(|model| !model.is_empty())
    }

    /// Returns the firmware version, if the driver states it.
    pub fn firmware(&self) -> Option<String> {
        read_trimmed(self.0.join("fw_ver")).filter(|version| !version.is_empty())
    }

    /// Returns the board ID, which Mellanox calls the PSID, if the driver states it.
    pub fn board_id(&self) -> Option<String> {
        read_trimmed(self.0.join("board_id")).filter(|id| !id.is_empty())
    }

    /// Reads the counters in a port's directory `counters` or `hw_counters`. Those that the device lacks are left out.
    pub fn port_counters(&self, port: u8, directory: &str) -> io::Result<BTreeMap<String, u64>> {
        let files = self.0.join(format!("ports/{port}/{directory}")).read_dir()?.flatten();
        // `lifespan` is a setting: the time for which the kernel caches the counters.
        let counters = files.filter(|file| file.file_name() != "lifespan");
        let read =
            |file: fs::DirEntry| Some((file.file_name().into_string().ok()?, read_trimmed(file.path())?.parse().ok()?));
        Ok(counters.filter_map(read).collect())
    }

    /// Returns whether this is a software RDMA device, such as Soft-RoCE, and not a PCIe device.
    pub fn is_software(&self) -> bool {
        fs::canonicalize(&self.0).is_ok_and(|path| path.starts_with("/sys/devices/virtual"))
            || self.0.join("parent").exists()
    }

    /// Returns the line rate of a port in Gb/s.
    pub fn gigabits(&self, port: u8) -> Option<f64> {
        read_trimmed(self.0.join(format!("ports/{port}/rate")))?.split(' ').next()?.parse().ok()
    }

    /// Returns whether a GID has the type RoCE v2, which is routable.
    pub fn is_roce_v2(&self, port: u8, gid_index: u8) -> bool {
        read_trimmed(self.0.join(format!("ports/{port}/gid_attrs/types/{gid_index}")))
            .is_some_and(|kind| kind == "RoCE v2")
    }

    /// Returns the HCA's locality to a rank that runs on `cpu`. `gpu` is the PCI address of the GPU that holds the
    /// rank's buffers, if any.
    pub fn locality(&self, gpu: Option<&str>, cpu: usize) -> Locality {
        self.locality_of(&self.function(), gpu, cpu)
    }

    /// Works like [`locality`](Self::locality) for another PCI function of the HCA, given as its sysfs directory.
    pub fn locality_of(&self, function: &Path, gpu: Option<&str>, cpu: usize) -> Locality {
        Locality::between(function, gpu.map(|gpu| self.pci_device(gpu)), cpu)
    }

    /// Returns the root of the sysfs that lists this HCA. libibverbs lets `SYSFS_PATH` move it.
    pub fn sysfs_root(&self) -> &Path {
        self.0.ancestors().nth(3).unwrap_or(Path::new("/sys"))
    }

    /// Returns the sysfs directory of the node's PCI device with this address.
    pub fn pci_device(&self, address: &str) -> PathBuf {
        self.sysfs_root().join("bus/pci/devices").join(address)
    }

    /// Returns the sysfs directory of the HCA's PCI function.
    pub fn function(&self) -> PathBuf {
        self.0.join("device")
    }

    /// Returns the PCI address of the HCA or, for a virtual function, that of its physical function.
    pub fn pci_address(&self) -> Option<String> {
        let function = fs::canonicalize(self.function().join("physfn")).or_else(|_| fs::canonicalize(self.function()));
        Some(function.ok()?.file_name()?.to_str()?.into())
    }

    /// Returns the sysfs directories of all of the node's NVIDIA GPUs, and those of all of its Data Direct functions.
    pub fn gpus_and_data_direct_functions(&self) -> [Vec<PathBuf>; 2] {
        let devices = self.pci_device("").read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        let (gpus, mut others): (Vec<_>, Vec<_>) = devices.partition(|device| is_gpu(device));
        others
            .retain(|at| DATA_DIRECT_IDS.iter().all(|&(file, id)| read_trimmed(at.join(file)).as_deref() == Some(id)));
        [gpus, others]
    }

    /// Returns whether this is a function of the bridge through which an HGX B200 or B300 manages its NVSwitches.
    pub fn nvswitch_management(&self) -> NvswitchManagement {
        let address = self.pci_address().unwrap_or_default();
        let Some((slot, _)) = address.split_once('.') else { return NvswitchManagement::No };
        let functions = (0..8).map(|function| self.pci_device(&format!("{slot}.{function}")));
        let physical = functions.filter(|function| function.exists() && !function.join("physfn").exists());
        // Only some of the bridge's functions have the mark.
        let vpds: Vec<_> = physical.map(|function| fs::read(function.join("vpd"))).collect();
        let is_unreadable = vpds.iter().any(|vpd| vpd.as_ref().is_err_and(|error| error.kind() != ErrorKind::NotFound));
        if vpds.iter().flatten().any(|vpd| vpd.windows(NVSWITCH_MARK.len()).any(|text| text == NVSWITCH_MARK)) {
            NvswitchManagement::Yes
        } else if is_unreadable && vpds.len() >= NVSWITCH_FUNCTIONS {
            NvswitchManagement::Likely
        } else {
            NvswitchManagement::No
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn locality_ranks_switch_above_root_complex_above_numa_node() {
        let root = tempfile::tempdir().unwrap();
        let plug = |link: &str, place: &str, cpus: &str| {
            let (link, place) = (root.path().join(link), root.path().join(place));
            [&place, link.parent().unwrap()].into_iter().try_for_each(fs::create_dir_all).unwrap();
            fs::write(place.join("local_cpulist"), cpus).and_then(|()| symlink(place, link)).unwrap();
        };
        plug("bus/pci/devices/gpu", "pci0000:10/port0/switch/down0/gpu", "0-3");
        let adapters = [
            ("pci0000:80/port0/nic", "4-7"),
            ("pci0000:20/port0/nic", "0-3"),
            ("pci0000:10/port1/nic", "0-3"),
            ("pci0000:10/port0/switch/down1/nic", "0-3"),
        ];
        let locality = |gpu, cpu| -> Vec<_> {
            let of = |index| RdmaDevice(root.path().join(format!("class/infiniband/mlx5_{index}")));
            (0..4).map(|index| of(index).locality(gpu, cpu)).collect()
        };
        for (index, (place, cpus)) in adapters.into_iter().enumerate() {
            plug(&format!("class/infiniband/mlx5_{index}/device"), place, cpus);
        }
        assert!(locality(Some("gpu"), 5).is_sorted_by(|far, near| far < near));
        let shares_switch = locality(Some("gpu"), 5).into_iter().map(Locality::shares_switch);
        assert_eq!(Vec::from_iter(shares_switch), [false, false, false, true]);
        let on_host = locality(None, 5);
        assert!(on_host[1..].iter().all(|other| *other < on_host[0]));
    }
}

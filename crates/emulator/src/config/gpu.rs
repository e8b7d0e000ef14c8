//! The configuration of the emulated GPUs.

use std::env;
use std::fs::File;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::process::Command;
use std::sync::LazyLock;

use rustix::fs::{FlockOperation, flock};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::install::{install_as, installed_directory, read_config};

const VARIABLE: &str = "FERRY_EMULATED_MACHINE";
const VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";

/// The properties of the emulated GPUs and their driver.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct GpuEmulator {
    /// The number of GPUs.
    pub gpus: u32,
    /// Whether the GPUs have P2P access to one another.
    pub peer_access: bool,
    /// The number of NVLinks from each GPU to an NVSwitch.
    pub nvlinks: u32,
    /// The driver's CUDA version, as `cuDriverGetVersion` returns it.
    pub version: u32,
    /// The number of the enqueued operation that faults, counting from 1. With 0, the GPU never faults.
    pub fault_after: u32,
    /// The free size of each GPU's BAR1, in bytes.
    pub bar1: u64,
    /// Whether RDMA writes are visible to the GPU without a flush.
    pub orders_writes: bool,
    /// Whether a real HCA can register device addresses, as with a peer-memory module. To allow that, the emulator uses
    /// ordinary host addresses for device memory, so a CPU access does not fault.
    pub peer_memory: bool,
    /// Whether only one process may have a context, as in the exclusive-process compute mode.
    pub is_exclusive: bool,
    /// Whether the GPUs have a coherent link to the CPU, as on Grace Hopper.
    pub is_coherent: bool,
    /// Whether a device cgroup denies the GPUs that `CUDA_VISIBLE_DEVICES` leaves out, as under `srun --gpus-per-task`.
    pub has_device_cgroup: bool,
    /// Whether the GPUs are under different PCIe root complexes instead of one switch.
    pub crosses_root_complex: bool,
    /// The time in milliseconds by which a copy of more than 64 KiB into another GPU's memory starts late.
    pub large_p2p_delay_ms: u64,
    /// The NVLink domain that joins the GPUs of several nodes, if there is one.
    pub nvlink_domain: Option<NvlinkDomain>,
    /// The generation of the GPUs' PCIe links, as NVML reports it.
    pub pcie_generation: u32,
    /// The GPUs that have a fault.
    pub faults: GpuFaults,
}

/// The number of the GPU that has each kind of [`DeviceFault`](crate::DeviceFault), if one has it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct GpuFaults {
    pub(crate) missing: Option<u32>,
    pub(crate) at_x8: Option<u32>,
    pub(crate) nvlink_down: Option<u32>,
    pub(crate) rising_errors: Option<u32>,
    pub(crate) corrupts: Option<u32>,
}

/// An NVLink domain that spans nodes, as in a GB200 NVL72 rack.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct NvlinkDomain {
    /// Whether the process has an IMEX channel, without which it cannot create memory with a fabric handle.
    pub has_imex_channel: bool,
    /// Whether the IMEX daemons run, without which a node cannot import another node's fabric handle.
    pub has_imex_daemon: bool,
}

/// The configuration that the test passed to this process.
pub(crate) static GPU_CONFIG: LazyLock<GpuEmulator> = LazyLock::new(|| read_config(VARIABLE));

/// The machine's number of each GPU that CUDA shows to this process, by device ordinal. As in the real driver, the list
/// in `CUDA_VISIBLE_DEVICES` ends at its first invalid entry.
pub(crate) static VISIBLE_GPUS: LazyLock<Vec<u32>> = LazyLock::new(|| {
    let listed: Vec<_> = (0..GPU_CONFIG.gpus).filter(|&gpu| is_listed(gpu)).collect();
    match env::var(VISIBLE_DEVICES) {
        Ok(list) => list.split(',').map_while(|entry| listed.get(entry.parse::<usize>().ok()?).copied()).collect(),
        Err(_) => listed,
    }
});

impl GpuEmulator {
    /// Returns a fault-free configuration with `gpus` GPUs that have P2P access to one another.
    pub const fn with_gpus(gpus: u32) -> Self {
        Self {
            gpus,
            peer_access: true,
            nvlinks: 0,
            version: 12_060,
            fault_after: 0,
            bar1: 8 << 30,
            orders_writes: false,
            peer_memory: false,
            is_exclusive: false,
            is_coherent: false,
            has_device_cgroup: false,
            crosses_root_complex: false,
            large_p2p_delay_ms: 0,
            nvlink_domain: None,
            pcie_generation: 4,
            faults: GpuFaults { missing: None, at_x8: None, nvlink_down: None, rising_errors: None, corrupts: None },
        }
    }

    /// Makes `command` load the emulator as its CUDA driver and NVML. Keep the directory until the command has exited.
    #[must_use]
    pub fn install(self, command: &mut Command) -> TempDir {
        // The variable of the test's own environment refers to real GPUs.
        if command.get_envs().all(|(name, _)| name != VISIBLE_DEVICES) {
            command.env_remove(VISIBLE_DEVICES);
        }
        command.env(VARIABLE, serde_json::to_string(&self).expect("plain data"));
        install_as(&["libcuda.so", "libnvidia-ml.so.1"], command)
    }
}

/// Returns whether this process may create a context. In exclusive mode, the first process that asks may do so until it
/// exits. It locks the directory that [`GpuEmulator::install`] has put on the library path.
pub(crate) fn may_create_context() -> bool {
    static LOCK: LazyLock<Option<File>> = LazyLock::new(|| {
        File::open(installed_directory()?)
            .ok()
            .filter(|file| flock(file, FlockOperation::NonBlockingLockExclusive).is_ok())
    });
    !GPU_CONFIG.is_exclusive || LOCK.is_some()
}

/// Returns whether the driver lists the GPU with this number.
fn is_listed(gpu: u32) -> bool {
    gpu < GPU_CONFIG.gpus && GPU_CONFIG.faults.missing != Some(gpu)
}

/// Returns whether the driver lists the GPU with this number, and the device cgroup lets this process open it.
pub(crate) fn may_open(gpu: u32) -> bool {
    is_listed(gpu) && (!GPU_CONFIG.has_device_cgroup || VISIBLE_GPUS.contains(&gpu))
}

/// Returns the UUID of a GPU. Its first half repeats the GPU's number, and its second half differs between nodes.
pub(crate) fn gpu_uuid(gpu: u32) -> [u8; 16] {
    let node = BuildHasherDefault::<DefaultHasher>::new().hash_one(rustix::system::uname().nodename());
    bytemuck::cast([[gpu as u8; 8], node.to_le_bytes()])
}

/// Returns whether this process uses the emulated GPU instead of a real one.
pub(crate) fn is_emulated() -> bool {
    env::var_os(VARIABLE).is_some()
}

//! The emulated entry points of NVML. A device handle is the GPU's number plus 1.
//!
//! Like the real library, it ignores `CUDA_VISIBLE_DEVICES`, and does not find a GPU that a device cgroup denies.
#![allow(unsafe_code, non_snake_case)]

use std::ffi::{CStr, c_char};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::config::gpu::{GPU_CONFIG, may_open};
use crate::exports::{Out, require};

const UNINITIALIZED: u32 = 1;
pub(super) const INVALID_ARGUMENT: u32 = 2;
pub(super) const NOT_SUPPORTED: u32 = 3;
const NOT_FOUND: u32 = 6;

const DEVICE_TYPE_SWITCH: u32 = 2;
const P2P_CAPS_NVLINK: u32 = 2;
const P2P_STATUS_NOT_SUPPORTED: u32 = 5;
const TOPOLOGY_SINGLE_SWITCH: u32 = 10;
const TOPOLOGY_SYSTEM: u32 = 50;
const FABRIC_STATE_COMPLETED: u32 = 3;

/// The number of `nvmlInit` calls that no `nvmlShutdown` has matched.
static USERS: AtomicUsize = AtomicUsize::new(0);

pub(super) fn require_initialized() -> Result<(), u32> {
    require(USERS.load(Relaxed) > 0, UNINITIALIZED)
}

/// Returns the number of the GPU that has this handle.
pub(super) fn number(handle: usize) -> u32 {
    handle as u32 - 1
}

pub(super) fn is_nvlink_up(gpu: u32, link: u32) -> bool {
    link < GPU_CONFIG.nvlinks && (link > 0 || GPU_CONFIG.faults.nvlink_down != Some(gpu))
}

export! {
    precondition: Ok(());
    fn nvmlInit_v2() {
        USERS.fetch_add(1, Relaxed);
        Ok(())
    }
}

export! {
    precondition: require_initialized();
    fn nvmlShutdown() {
        USERS.fetch_sub(1, Relaxed);
        Ok(())
    }
    fn nvmlDeviceGetHandleByUUID(uuid: *const c_char, handle: Out<usize>) {
        // SAFETY: the caller passed a C string.
        let uuid = unsafe { CStr::from_ptr(uuid) }.to_string_lossy();
        // The first byte of an emulated GPU's UUID is its number.
        let gpu = uuid.get(4..6).and_then(|byte| u32::from_str_radix(byte, 16).ok());
        handle.put(gpu.filter(|&gpu| may_open(gpu)).ok_or(NOT_FOUND)? as usize + 1)
    }
    fn nvmlDeviceGetHandleByPciBusId_v2(address: *const c_char, handle: Out<usize>) {
        // SAFETY: the caller passed a C string.
        let address = unsafe { CStr::from_ptr(address) }.to_string_lossy().to_lowercase();
        // The bus of an emulated GPU is its number.
        let gpu = address.strip_prefix("ffff:").and_then(|rest| u32::from_str_radix(rest.get(..2)?, 16).ok());
        handle.put(gpu.filter(|&gpu| may_open(gpu)).ok_or(NOT_FOUND)? as usize + 1)
    }
    fn nvmlDeviceGetMaxPcieLinkGeneration(_gpu: usize, generation: Out<u32>) { generation.put(GPU_CONFIG.pcie_generation) }
    fn nvmlDeviceGetCurrPcieLinkGeneration(_gpu: usize, generation: Out<u32>) { generation.put(GPU_CONFIG.pcie_generation) }
    fn nvmlDeviceGetCurrPcieLinkWidth(gpu: usize, lanes: Out<u32>) {
        lanes.put(if GPU_CONFIG.faults.at_x8 == Some(number(gpu)) { 8 } else { 16 })
    }
    fn nvmlDeviceGetMaxPcieLinkWidth(_gpu: usize, lanes: Out<u32>) { lanes.put(16) }
    fn nvmlDeviceGetMigMode(_gpu: usize, current: Out<u32>, pending: Out<u32>) { current.put(0).and(pending.put(0)) }
    fn nvmlDeviceGetVirtualizationMode(_gpu: usize, mode: Out<u32>) { mode.put(0) }
    fn nvmlDeviceGetComputeRunningProcesses_v3(_gpu: usize, count: Out<u32>, _processes: usize) { count.put(0) }
    fn nvmlDeviceGetBAR1MemoryInfo(_gpu: usize, total_free_used: Out<[u64; 3]>) { total_free_used.put([GPU_CONFIG.bar1, GPU_CONFIG.bar1, 0]) }

    fn nvmlDeviceGetNvLinkState(gpu: usize, link: u32, is_up: Out<u32>) {
        require(link < GPU_CONFIG.nvlinks, INVALID_ARGUMENT).and(is_up.put(is_nvlink_up(number(gpu), link).into()))
    }
    fn nvmlDeviceGetNvLinkRemoteDeviceType(_gpu: usize, _link: u32, kind: Out<u32>) { kind.put(DEVICE_TYPE_SWITCH) }
    fn nvmlDeviceGetP2PStatus(_gpu: usize, _peer: usize, capability: u32, status: Out<u32>) {
        let is_supported = GPU_CONFIG.peer_access && (capability != P2P_CAPS_NVLINK || GPU_CONFIG.nvlinks > 0);
        status.put(if is_supported { 0 } else { P2P_STATUS_NOT_SUPPORTED })
    }
    fn nvmlDeviceGetTopologyCommonAncestor(_gpu: usize, _peer: usize, level: Out<u32>) {
        level.put(if GPU_CONFIG.crosses_root_complex { TOPOLOGY_SYSTEM } else { TOPOLOGY_SINGLE_SWITCH })
    }
    fn nvmlDeviceGetGpuFabricInfo(_gpu: usize, info: Out<[u32; 7]>) {
        require(GPU_CONFIG.nvlinks > 0, NOT_SUPPORTED)?;
        // The cluster UUID comes first, and is zero for the NVSwitches of a single node. The status, the clique and the
        // state follow.
        let cluster = u32::from(GPU_CONFIG.nvlink_domain.is_some());
        info.put([cluster, 0, 0, 0, 0, 0, FABRIC_STATE_COMPLETED])
    }
}

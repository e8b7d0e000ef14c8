//! Describes a rank's hardware and libraries in the types of the record (the JSON result file).

use ferrybench_bindings::mpi::LibraryInfo;
use ferrybench_bootstrap::Group;
use ferrybench_memory::GpuInfo;
use ferrybench_record::env_filter::recorded_value;
use ferrybench_record::{CpuRecord, GpuRecord, MpiRecord, NicRecord, RankRecord};
use ferrybench_system::{Cpu, Machine};
use ferrybench_transport::PathInfo;

use crate::plan::PlacementSpec;

/// Returns the current time in UTC, to the second.
pub(crate) fn now() -> String {
    format!("{:.0}", jiff::Timestamp::now())
}

/// Describes this rank's host, CPU and GPU for the record.
pub(crate) fn rank(group: &Group, spec: &PlacementSpec, cpu: Cpu, gpu: Option<&GpuInfo>) -> RankRecord {
    let (rank, host) = (group.rank(), group.node(group.rank()).host.clone());
    let Machine { kernel, architecture, cpu_model, gpu_driver } = Machine::local();
    let cpu = CpuRecord {
        model: cpu_model,
        id: cpu.id,
        core: cpu.core,
        socket: cpu.socket,
        numa_node: cpu.numa_node,
        cache_bytes: cpu.cache_bytes,
    };
    let gpu = gpu.cloned().map(|gpu| GpuRecord {
        index: gpu.index,
        name: gpu.name,
        uuid: gpu.uuid,
        pci_address: gpu.pci_address,
        memory_bytes: gpu.memory_bytes,
        cache_bytes: gpu.cache_bytes,
        driver: gpu_driver,
        cuda_version: gpu.cuda_version,
        mps: gpu.mps,
    });
    let node = (0..rank).find(|&other| group.node(other).is_same(group.node(rank))).unwrap_or(rank);
    let [rank, node] = [rank, node].map(|rank| group.world_rank(rank));
    RankRecord { rank, host, node, kernel, architecture, memory: spec.memory(group).to_string(), cpu, gpu, nic: None }
}

pub(crate) fn nic(path_info: &PathInfo) -> Option<NicRecord> {
    path_info.nic.clone().map(|nic| NicRecord { name: nic.name, details: nic.details })
}

pub(crate) fn mpi(info: &LibraryInfo) -> MpiRecord {
    let variables = info.variables.iter().map(|(name, value)| (name.clone(), recorded_value(name, value))).collect();
    MpiRecord { version: info.version.clone(), library: info.file.clone(), variables }
}

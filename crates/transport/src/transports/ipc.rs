//! The `ipc` transport: `cuMemcpyAsync` directly between the ranks' buffers, mapped by CUDA IPC or as shared host
//! memory.

use ferrybench_memory::{CopyBatch, HostCounter, Stream};
use ferrybench_record::PathKind;

use crate::error::Result;
use crate::link::Link;
use crate::pair_setup::PairSetup;
use crate::protocols::direct_copy::{CopyBackend, DirectCopy};
use crate::transport_info::{TransportInfo, mappable_gpu_buffers, one_node_one_gpu};

pub(super) const INFO: TransportInfo = TransportInfo {
    inter_node: false,
    serves: mappable_gpu_buffers,
    tested_on: one_node_one_gpu,
    ..TransportInfo::new("ipc", PathKind::GpuCopy, connect)
};

fn connect(pair: &mut PairSetup) -> Result<Box<dyn Link>> {
    pair.require_mapping(INFO.name)?;
    Ok(Box::new(DirectCopy::<CudaMemcpyBackend>::connect(pair)?))
}

/// A backend that enqueues the copies on a CUDA stream, followed by a write of the completion counter.
pub(super) struct CudaMemcpyBackend {
    stream: Stream,
    completed: HostCounter,
    started: u64,
}

impl CopyBackend for CudaMemcpyBackend {
    const TRANSPORT: TransportInfo = INFO;

    fn mechanism(_: &PairSetup) -> &'static str {
        "one cuMemcpyAsync a message"
    }

    fn new(pair: &PairSetup, completed: HostCounter, _: Option<&Self>) -> Result<Self> {
        Ok(Self { stream: Stream::new(pair.gpu.expect("the driving rank has a GPU"))?, completed, started: 0 })
    }

    fn start(&mut self, copies: &CopyBatch) -> Result<usize> {
        self.started += copies.count as u64;
        self.stream.copy(copies)?;
        self.stream.write_value(&self.completed, self.started)?;
        Ok(copies.count)
    }
}

//! The `ipc` transport: `cuMemcpyAsync` directly between the ranks' buffers, mapped by CUDA IPC or as shared host
//! memory.

use ferrybench_memory::{CopyBatch, HostCounter, Stream};

use super::gpu_copy::{connect, gpu_copy_transport};
use crate::error::Result;
use crate::pair_setup::PairSetup;
use crate::protocols::direct_copy::{CopyBackend, DirectCopy};
use crate::transport_info::TransportInfo;

pub(super) const INFO: TransportInfo =
    gpu_copy_transport("ipc", |pair| connect::<CudaMemcpyBackend, _>(pair, DirectCopy::<CudaMemcpyBackend>::connect));

/// A backend that enqueues the copies on a CUDA stream, followed by a write of the completion counter.
pub(super) struct CudaMemcpyBackend {
    stream: Stream,
    completed: HostCounter,
    started: u64,
}

impl CopyBackend for CudaMemcpyBackend {
    const TRANSPORT: TransportInfo = INFO;
    const MECHANISM: &str = "one cuMemcpyAsync a message";

    fn new(pair: &PairSetup, completed: HostCounter, _: Option<&Self>) -> Result<Self> {
        Ok(Self { stream: Stream::new(pair.copying_gpu().expect("the initiator has a GPU"))?, completed, started: 0 })
    }

    fn start(&mut self, copies: &CopyBatch) -> Result<usize> {
        self.started += copies.count as u64;
        self.stream.copy(copies)?;
        self.stream.write_value(&self.completed, self.started)?;
        Ok(copies.count)
    }
}

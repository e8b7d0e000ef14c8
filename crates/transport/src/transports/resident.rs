//! The `resident` transport: a persistent kernel copies directly between the ranks' buffers, mapped as for `ipc`.

use ferrybench_memory::{CommandQueue, CopyBatch, CopyKernel, HostCounter};

use super::gpu_copy::{connect, gpu_copy_transport};
use crate::error::Result;
use crate::pair_setup::{GpuLayout, PairSetup};
use crate::protocols::direct_copy::CopyBackend;
use crate::protocols::kernel_copy::{KernelCopy, is_full_duplex};
use crate::transport_info::TransportInfo;

pub(super) const INFO: TransportInfo =
    gpu_copy_transport("resident", |pair| connect::<CopyKernel, _>(pair, KernelCopy::connect));

impl CopyBackend for CopyKernel {
    const TRANSPORT: TransportInfo = INFO;
    const THRESHOLDS: &[usize] = &CommandQueue::THRESHOLDS;
    const MECHANISM: &str = "a resident kernel";

    fn new(pair: &PairSetup, completed: HostCounter, other: Option<&Self>) -> Result<Self> {
        let gpu = pair.gpu.expect("the initiator has a GPU");
        match other.filter(|_| !is_full_duplex(pair)) {
            Some(other) => Ok(other.share_kernel(completed)),
            None => Ok(CopyKernel::new(gpu, completed, pair.gpu_layout() == GpuLayout::One)?),
        }
    }

    #[inline]
    fn start(&mut self, copies: &CopyBatch) -> Result<usize> {
        Ok(if CopyKernel::start(self, copies)? { copies.count } else { 0 })
    }

    #[inline]
    fn progress(&mut self) -> Result<()> {
        Ok(CopyKernel::progress(self)?)
    }

    fn pause(&mut self) -> Result<()> {
        Ok(CopyKernel::stop(self)?)
    }
}

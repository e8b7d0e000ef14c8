//! Raw copies with a device buffer, by `cuMemcpyAsync` or by the persistent kernel. One thread issues all of them.

use std::sync::atomic::Ordering::Release;

use ferrybench_memory::{CopyBatch, CopyKernel, Gpu, HostCounter, Stream};
use ferrybench_record::{Benchmark, RankRecord};
use itertools::iproduct;

use super::mapped_buffers::MappedBuffers;
use super::{Acknowledgement, Iteration, Mechanism};
use crate::error::Result;
use crate::workloads::pt2pt::pair_placement::shared_gpu;

#[derive(Clone, Copy, PartialEq)]
enum CopyMethod {
    CudaMemcpy,
    /// One persistent kernel for both directions, which has the lowest latency.
    SharedKernel,
    /// A persistent kernel for each direction, so that both can use PCIe at the same time.
    KernelPerDirection,
}

struct GpuCopy {
    method: CopyMethod,
    /// Whether one rank has host buffers.
    on_host: bool,
    /// Whether only `bw` without an acknowledgement is measured. This applies between two GPUs. One rank, the
    /// initiator, issues all raw copies, so it would have to pull the data of the reverse direction. That would not be
    /// comparable with the transports, in which each sender pushes its data.
    is_one_way: bool,
    /// The copier of each direction, indexed by sending rank. Empty except on the initiator.
    copiers: Vec<GpuCopier>,
    /// The numbers of started and of completed messages in each direction. Both ranks can read the latter.
    started: [u64; 2],
    completed: [HostCounter; 2],
    /// The number of messages in one direction whose completion the initiator's peer has acknowledged with a flag.
    acknowledged: HostCounter,
}

enum GpuCopier {
    Stream(Stream),
    Kernel(Box<CopyKernel>),
}

/// Returns one mechanism for each copy method. Collective over the pair.
pub(super) fn mechanisms(buffers: &MappedBuffers, ranks: &[RankRecord]) -> Result<Vec<Box<dyn Mechanism>>> {
    let (on_host, is_shared) = (ranks.iter().any(|rank| rank.gpu.is_none()), shared_gpu(ranks).is_some());
    let new = |method| -> Result<Box<dyn Mechanism>> {
        let completed = [buffers.shared_counter()?, buffers.shared_counter()?];
        let mut copiers = Vec::new();
        for (gpu, counter) in iproduct!(buffers.gpu.iter().filter(|_| buffers.is_initiator()), &completed) {
            copiers.push(GpuCopier::new(method, gpu, counter.clone(), on_host, copiers.first())?);
        }
        let (is_one_way, acknowledged) = (!on_host && !is_shared, buffers.shared_counter()?);
        Ok(Box::new(GpuCopy { method, on_host, is_one_way, copiers, started: [0; 2], completed, acknowledged }))
    };
    let methods = [CopyMethod::CudaMemcpy, CopyMethod::SharedKernel];
    methods.into_iter().chain(on_host.then_some(CopyMethod::KernelPerDirection)).map(new).collect()
}

impl Mechanism for GpuCopy {
    fn name(&self, iteration: Iteration) -> Option<&'static str> {
        let name = if self.method == CopyMethod::CudaMemcpy { "the driver's copies" } else { "a kernel's doorbell" };
        let is_full_duplex = self.on_host && iteration.benchmark == Benchmark::Bibw;
        let suits =
            self.method == CopyMethod::CudaMemcpy || is_full_duplex == (self.method == CopyMethod::KernelPerDirection);
        (suits && (iteration.flow(1).is_none() || !self.is_one_way)).then_some(name)
    }

    fn iterate(&mut self, buffers: &MappedBuffers, iteration: Iteration) -> Result<()> {
        let is_acknowledged_by_flag = iteration.acknowledgement == Some(Acknowledgement::Flag);
        for sender in 0..2 {
            let Some((_, messages)) = iteration.flow(sender) else { continue };
            self.started[sender] += messages as u64;
            let Some(copier) = self.copiers.get_mut(sender) else { continue };
            copier.start(&buffers.copies(sender, iteration), &self.completed[sender], self.started[sender])?;
            if iteration.benchmark != Benchmark::Bibw {
                self.wait_for_completion(sender, buffers)?;
            }
        }
        if buffers.is_initiator() || is_acknowledged_by_flag {
            (0..2).try_for_each(|sender| self.wait_for_completion(sender, buffers))?;
        }
        match (is_acknowledged_by_flag, buffers.is_initiator()) {
            (true, true) => buffers.wait(&self.acknowledged, self.started[0], || Ok(()))?,
            (true, false) => self.acknowledged.store(self.started[0], Release),
            (false, _) => {}
        }
        Ok(())
    }

    fn pause(&mut self) -> Result<()> {
        self.copiers.iter_mut().try_for_each(|copier| match copier {
            GpuCopier::Stream(_) => Ok(()),
            GpuCopier::Kernel(kernel) => Ok(kernel.stop()?),
        })
    }
}

impl GpuCopy {
    /// Waits until all started copies from `sender` are complete.
    fn wait_for_completion(&mut self, sender: usize, buffers: &MappedBuffers) -> Result<()> {
        buffers.wait(&self.completed[sender], self.started[sender], || match self.copiers.get_mut(sender) {
            Some(GpuCopier::Kernel(kernel)) => Ok(kernel.progress()?),
            _ => Ok(()),
        })
    }
}

impl GpuCopier {
    fn new(method: CopyMethod, gpu: &Gpu, completed: HostCounter, on_host: bool, other: Option<&Self>) -> Result<Self> {
        Ok(match (method, other) {
            (CopyMethod::CudaMemcpy, _) => Self::Stream(Stream::new(gpu)?),
            (CopyMethod::SharedKernel, Some(Self::Kernel(other))) => Self::Kernel(other.share_kernel(completed).into()),
            _ => Self::Kernel(CopyKernel::new(gpu, completed, on_host)?.into()),
        })
    }

    /// Starts the copies, after which `completed` will reach `started`. The earlier ones must be complete.
    fn start(&mut self, copies: &CopyBatch, completed: &HostCounter, started: u64) -> Result<()> {
        match self {
            Self::Stream(stream) => {
                stream.copy(copies)?;
                stream.write_value(completed, started)?;
            }
            Self::Kernel(kernel) => assert!(kernel.start(copies)?, "an idle kernel accepts a command"),
        }
        Ok(())
    }
}

//! Raw copies with a device buffer, by `cuMemcpyAsync` or by the persistent kernel. One thread issues all of them.

use ferrybench_memory::{Buffer, CopyBatch, CopyKernel, Gpu, HostCounter, MemoryKind, Stream};
use ferrybench_record::{Benchmark, RankRecord};

use super::mapped_buffers::MappedBuffers;
use super::{Iteration, Mechanism};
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
    /// The state of each direction, indexed by sending rank. Empty except on the initiator.
    directions: Vec<DirectionState>,
}

/// The copier of one direction, with its counts of started and completed messages.
struct DirectionState {
    copier: GpuCopier,
    completed: HostCounter,
    started: u64,
}

enum GpuCopier {
    Stream(Stream),
    Kernel(Box<CopyKernel>),
}

/// Returns one mechanism for each copy method.
pub(super) fn mechanisms(buffers: &MappedBuffers, ranks: &[RankRecord]) -> Result<Vec<Box<dyn Mechanism>>> {
    let (on_host, is_shared) = (ranks.iter().any(|rank| rank.gpu.is_none()), shared_gpu(ranks).is_some());
    let new = |method| -> Result<Box<dyn Mechanism>> {
        let mut directions = Vec::new();
        for gpu in buffers.gpu.iter().filter(|_| buffers.is_initiator()).flat_map(|gpu| [gpu; 2]) {
            directions.push(DirectionState::new(method, gpu, on_host, directions.first())?);
        }
        Ok(Box::new(GpuCopy { method, on_host, is_one_way: !on_host && !is_shared, directions }))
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
        let senders = if iteration.flow(1).is_some() { 2 } else { 1 };
        for sender in 0..self.directions.len().min(senders) {
            self.directions[sender].start(&buffers.copies(sender, iteration))?;
            if iteration.benchmark != Benchmark::Bibw {
                self.directions[sender].wait_for_completion(buffers)?;
            }
        }
        self.directions.iter_mut().try_for_each(|direction| direction.wait_for_completion(buffers))
    }

    fn pause(&mut self) -> Result<()> {
        self.directions.iter_mut().try_for_each(|direction| match &mut direction.copier {
            GpuCopier::Stream(_) => Ok(()),
            GpuCopier::Kernel(kernel) => Ok(kernel.stop()?),
        })
    }
}

impl DirectionState {
    fn new(method: CopyMethod, gpu: &Gpu, on_host: bool, other: Option<&Self>) -> Result<Self> {
        let completed = Buffer::new(MemoryKind::Pinned, 8, Some(gpu))?.counter(0);
        let copier = match (method, other.map(|other| &other.copier)) {
            (CopyMethod::CudaMemcpy, _) => GpuCopier::Stream(Stream::new(gpu)?),
            (CopyMethod::SharedKernel, Some(GpuCopier::Kernel(other))) => {
                GpuCopier::Kernel(other.share_kernel(completed.clone()).into())
            }
            _ => GpuCopier::Kernel(CopyKernel::new(gpu, completed.clone(), on_host)?.into()),
        };
        Ok(Self { copier, completed, started: 0 })
    }

    /// Starts the copies. The earlier ones must be complete.
    fn start(&mut self, copies: &CopyBatch) -> Result<()> {
        self.started += copies.count as u64;
        match &mut self.copier {
            GpuCopier::Stream(stream) => {
                stream.copy(copies)?;
                stream.write_value(&self.completed, self.started)?;
            }
            GpuCopier::Kernel(kernel) => assert!(kernel.start(copies)?, "an idle kernel accepts a command"),
        }
        Ok(())
    }

    /// Waits until all started copies are complete.
    fn wait_for_completion(&mut self, buffers: &MappedBuffers) -> Result<()> {
        buffers.wait(&self.completed, self.started, || match &mut self.copier {
            GpuCopier::Stream(_) => Ok(()),
            GpuCopier::Kernel(kernel) => Ok(kernel.progress()?),
        })
    }
}

//! Raw copies with a device buffer, by `cuMemcpyAsync` or by the persistent kernel. One thread issues all of them.

use ferrybench_memory::{Buffer, Copies, Gpu, MemoryKind, Mover, Stream, Word};
use ferrybench_results::Benchmark;
use ferrybench_results::record::Rank;

use super::yard::Yard;
use super::{Mechanism, Trip};
use crate::error::Result;
use crate::placement::shared_gpu;

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Driver,
    Kernels,
}

struct OnGpu {
    way: Way,
    /// Whether only `bw` is measured. Between two GPUs the initiator would have to pull the reverse direction, which
    /// the transports push from the other GPU.
    is_one_way: bool,
    /// The state of each direction, indexed by sending rank. Empty except on the initiator.
    lanes: Vec<Lane>,
}

/// The copier of one direction, with its counts of started and completed messages.
struct Lane {
    carrier: Carrier,
    landed: Word,
    started: u64,
}

enum Carrier {
    Stream(Stream),
    Mover(Mover),
}

/// Returns one mechanism for each copy method.
pub(super) fn all(yard: &Yard, ranks: &[Rank]) -> Result<Vec<Box<dyn Mechanism>>> {
    let (on_host, is_shared) = (ranks.iter().any(|rank| rank.gpu.is_none()), shared_gpu(ranks).is_some());
    let new = |way| -> Result<Box<dyn Mechanism>> {
        let mut lanes = Vec::new();
        for gpu in yard.gpu.iter().filter(|_| yard.leads()).flat_map(|gpu| [gpu; 2]) {
            lanes.push(Lane::new(way, gpu, on_host, lanes.first().filter(|_| is_shared))?);
        }
        Ok(Box::new(OnGpu { way, is_one_way: !on_host && !is_shared, lanes }))
    };
    [Way::Driver, Way::Kernels].into_iter().map(new).collect()
}

impl Mechanism for OnGpu {
    fn name(&self, benchmark: Benchmark, _: usize) -> Option<&'static str> {
        let name = if self.way == Way::Driver { "the driver's copies" } else { "a kernel's doorbell" };
        (benchmark == Benchmark::Bw || !self.is_one_way).then_some(name)
    }

    fn iterate(&mut self, yard: &Yard, trip: Trip) -> Result<()> {
        let senders = if trip.benchmark == Benchmark::Bw { 1 } else { 2 };
        for sender in 0..self.lanes.len().min(senders) {
            // On a shared GPU both directions use one kernel, which must finish the other direction's copies first.
            while !self.lanes[sender].start(&yard.copies(sender, trip))? {
                self.lanes[1 - sender].finish(yard)?;
            }
            if trip.benchmark == Benchmark::Latency {
                self.lanes[sender].finish(yard)?;
            }
        }
        self.lanes.iter_mut().try_for_each(|lane| lane.finish(yard))
    }

    fn rest(&mut self) -> Result<()> {
        self.lanes.iter_mut().try_for_each(|lane| match &mut lane.carrier {
            Carrier::Stream(_) => Ok(()),
            Carrier::Mover(mover) => Ok(mover.pause()?),
        })
    }
}

impl Lane {
    fn new(way: Way, gpu: &Gpu, on_host: bool, other: Option<&Self>) -> Result<Self> {
        let landed = Buffer::new(MemoryKind::Pinned, 8, Some(gpu))?.word(0);
        let carrier = match (way, other.map(|other| &other.carrier)) {
            (Way::Driver, _) => Carrier::Stream(Stream::new(gpu)?),
            (_, Some(Carrier::Mover(other))) => Carrier::Mover(other.twin(landed.clone())),
            _ => Carrier::Mover(Mover::new(gpu, landed.clone(), on_host)?),
        };
        Ok(Self { carrier, landed, started: 0 })
    }

    /// Starts the copies, and returns false if the kernel is busy and cannot accept them yet.
    fn start(&mut self, copies: &Copies) -> Result<bool> {
        let started = self.started + copies.count as u64;
        let could = match &mut self.carrier {
            Carrier::Stream(stream) => {
                stream.copy(copies).and_then(|()| stream.signal(&self.landed, started)).map(|()| true)
            }
            Carrier::Mover(mover) => mover.start(copies),
        }?;
        self.started = if could { started } else { self.started };
        Ok(could)
    }

    /// Waits until all started copies are complete.
    fn finish(&mut self, yard: &Yard) -> Result<()> {
        yard.wait(&self.landed, self.started, || match &mut self.carrier {
            Carrier::Stream(_) => Ok(()),
            Carrier::Mover(mover) => Ok(mover.tend()?),
        })
    }
}

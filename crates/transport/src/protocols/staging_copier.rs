//! The first and last stages of a pipeline, which copy between the caller's buffers and the staging slots (the host
//! buffers that each hold one chunk of a message).
//!
//! Host buffers are copied by the CPU. Device buffers are copied on a CUDA stream, unless the message is small enough
//! for the [`GdrcopyPath`].

use std::rc::Rc;
use std::sync::atomic::Ordering::Acquire;

use ferrybench_bindings::gdrcopy::{GdrMapping, Gdrcopy};
use ferrybench_memory::{Buffer, CopyBatch, HostCounter, MemoryKind, Stream, StridedOffset};

use super::chunk_channel::Chunk;
use crate::error::Result;
use crate::fault::FaultKind;
use crate::link::{Direction, PerDirection};
use crate::pair_setup::{GpuLayout, PairSetup};
use crate::regions::{RegionTable, Regions};

/// The chunk size in bytes above which the source and the destination no longer fit in a core's private cache.
const NON_TEMPORAL_THRESHOLD: usize = 1 << 20;

/// Copies the chunks of one direction, and tracks how many of the copies have finished. Chunks are numbered from 1.
pub(super) struct StagingCopier {
    direction: Direction,
    /// For GPU buffers: the stream, and the counter in which the stream stores the number of each finished copy.
    gpu: Option<(Stream, HostCounter)>,
    /// Whether exactly one rank has a GPU. The other end of the slots is then a GPU and not a CPU cache, so the host
    /// rank copies large chunks with non-temporal stores.
    is_host_device_pair: bool,
    pub(super) started: u64,
    /// The number of the last chunk that was enqueued on the stream.
    last_on_stream: u64,
    /// Whether an injected fault makes copies count as finished without waiting for the stream.
    skips_sync: bool,
}

/// GDRCopy mappings through which the CPU reads and writes this rank's device buffers.
pub(crate) struct GdrcopyPath {
    library: Rc<Gdrcopy>,
    /// The largest message, in bytes, that uses GDRCopy in each direction.
    pub(super) thresholds: PerDirection<usize>,
    mappings: RegionTable<GdrMapping>,
}

impl StagingCopier {
    pub(super) fn new(direction: Direction, pair: &PairSetup) -> Result<Self> {
        let gpu = match pair.gpu {
            Some(gpu) => Some((Stream::new(gpu)?, Buffer::new(MemoryKind::Pinned, 8, Some(gpu))?.counter(0))),
            None => None,
        };
        let fault = if direction == Direction::Send { FaultKind::NoStreamWait } else { FaultKind::EarlyCompletion };
        let (is_host_device_pair, skips_sync) = (pair.gpu_layout() == GpuLayout::One, pair.settings.injects(fault));
        Ok(Self { direction, gpu, is_host_device_pair, started: 0, last_on_stream: 0, skips_sync })
    }

    /// Starts copying the next chunk: into `slot` on the sender, and out of it on the receiver.
    #[inline]
    pub(super) fn copy(
        &mut self,
        chunk: Chunk,
        slot: StridedOffset,
        regions: &Regions,
        gdrcopy: Option<&GdrcopyPath>,
    ) -> Result<()> {
        let (span, sends) = (chunk.span, self.direction == Direction::Send);
        self.started += 1;
        if let Some(gdrcopy) = gdrcopy.filter(|gdrcopy| chunk.message_len <= gdrcopy.thresholds[self.direction]) {
            let mapping = gdrcopy.mappings.get(span.region)?;
            let copy = if sends { GdrMapping::read } else { GdrMapping::write };
            return Ok(copy(mapping, span.offset, slot, span.len)?);
        }
        let ours = regions.local.locate(span)?;
        let copy =
            if sends { CopyBatch::single(slot, ours, span.len) } else { CopyBatch::single(ours, slot, span.len) };
        match &self.gpu {
            Some((stream, finished)) => {
                self.last_on_stream = self.started;
                stream.copy(&copy).and_then(|()| stream.write_value(finished, self.started))?
            }
            None if self.is_host_device_pair && span.len > NON_TEMPORAL_THRESHOLD => copy.copy_non_temporal(),
            None => copy.copy_on_host(),
        }
        Ok(())
    }

    /// Returns a count `n` such that the first `n` chunks have been copied. It may be lower than an earlier result.
    #[inline]
    pub(super) fn finished(&self) -> u64 {
        let by_stream = self.gpu.as_ref().filter(|_| !self.skips_sync).map(|(_, finished)| finished.load(Acquire));
        by_stream.filter(|&finished| finished < self.last_on_stream).unwrap_or(self.started)
    }
}

impl GdrcopyPath {
    pub(crate) fn new(library: Rc<Gdrcopy>, thresholds: PerDirection<usize>) -> Self {
        Self { library, thresholds, mappings: RegionTable::default() }
    }

    pub(super) fn register(&mut self, region: usize, buffer: Option<&Buffer>) -> Result<()> {
        self.mappings.set(region, buffer.map(|buffer| self.library.map(buffer)).transpose()?);
        Ok(())
    }
}

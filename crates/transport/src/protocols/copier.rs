//! The first and last stages of a pipeline, which copy between the caller's buffers and the staging slots.
//!
//! Host buffers are copied by the CPU. Device buffers are copied on a CUDA stream, unless the message is small enough
//! for the [`GdrcopyPath`].

use std::rc::Rc;
use std::sync::atomic::Ordering::Acquire;

use ferrybench_memory::gdrcopy::{Gdrcopy, Mapping};
use ferrybench_memory::{Buffer, Copies, MemoryKind, Place, Stream, Word};

use super::conveyor::Chunk;
use crate::error::Result;
use crate::link::{Direction, Duplex};
use crate::pair::{Gpus, Pair};
use crate::regions::{Regions, Table};

/// The chunk size in bytes above which the source and the destination no longer fit in a core's private cache.
const CACHED_LIMIT: usize = 1 << 20;

/// Copies the chunks of one direction, and tracks how many of the copies have finished. Chunks are numbered from 1.
pub(super) struct Copier {
    direction: Direction,
    /// For GPU buffers: the stream, and the counter in which the stream stores the number of each finished copy.
    gpu: Option<(Stream, Word)>,
    /// Whether exactly one rank has a GPU. On the host rank, this means that no CPU core is waiting to read the slots.
    faces_gpu: bool,
    pub(super) started: u64,
    /// The number of the last chunk that was enqueued on the stream.
    streamed: u64,
    /// Whether an injected fault makes copies count as finished without waiting for the stream.
    hasty: bool,
}

/// GDRCopy mappings through which the CPU reads and writes this rank's device buffers.
pub(crate) struct Shortcut {
    library: Rc<Gdrcopy>,
    /// The largest message, in bytes, that uses GDRCopy in each direction.
    pub(super) limits: Duplex<usize>,
    mappings: Table<Mapping>,
}

impl Copier {
    pub(super) fn new(direction: Direction, pair: &Pair, hasty: bool) -> Result<Self> {
        let gpu = match pair.gpu {
            Some(gpu) => Some((Stream::new(gpu)?, Buffer::new(MemoryKind::Pinned, 8, Some(gpu))?.word(0))),
            None => None,
        };
        Ok(Self { direction, gpu, faces_gpu: pair.gpus() == Gpus::One, started: 0, streamed: 0, hasty })
    }

    /// Starts copying the next chunk: into `slot` on the sender, and out of it on the receiver.
    #[inline]
    pub(super) fn copy(
        &mut self,
        chunk: Chunk,
        slot: Place,
        regions: &Regions,
        shortcut: Option<&Shortcut>,
    ) -> Result<()> {
        let (span, sends) = (chunk.span, self.direction == Direction::Send);
        self.started += 1;
        if let Some(shortcut) = shortcut.filter(|shortcut| chunk.message_len <= shortcut.limits[self.direction]) {
            let mapping = shortcut.mappings.get(span.region)?;
            let copy = if sends { Mapping::read } else { Mapping::write };
            return Ok(copy(mapping, span.offset, slot, span.len)?);
        }
        let ours = regions.ours.place(span)?;
        let copy = if sends { Copies::one(slot, ours, span.len) } else { Copies::one(ours, slot, span.len) };
        match &self.gpu {
            Some((stream, finished)) => {
                self.streamed = self.started;
                stream.copy(&copy).and_then(|()| stream.signal(finished, self.started))?
            }
            None if self.faces_gpu && span.len > CACHED_LIMIT => copy.copy_past_caches(),
            None => copy.copy_on_host(),
        }
        Ok(())
    }

    /// Returns a count `n` such that the first `n` chunks have been copied. It may be lower than an earlier result.
    #[inline]
    pub(super) fn finished(&self) -> u64 {
        let by_stream = self.gpu.as_ref().filter(|_| !self.hasty).map(|(_, finished)| finished.load(Acquire));
        by_stream.filter(|&finished| finished < self.streamed).unwrap_or(self.started)
    }
}

impl Shortcut {
    pub(crate) fn new(library: Rc<Gdrcopy>, limits: Duplex<usize>) -> Self {
        Self { library, limits, mappings: Table::default() }
    }

    pub(super) fn register(&mut self, region: usize, buffer: Option<&Buffer>) -> Result<()> {
        self.mappings.set(region, buffer.map(|buffer| self.library.map(buffer)).transpose()?);
        Ok(())
    }
}

//! A pipeline's copies between the caller's buffers and the slots.
//!
//! A rank with host buffers copies itself. One with device buffers has its GPU do it, unless GDRCopy
//! offers a [`Shortcut`] for a message that short.

use std::rc::Rc;
use std::sync::atomic::Ordering::Acquire;

use ferrybench_memory::gdrcopy::{Gdrcopy, Mapping};
use ferrybench_memory::{Buffer, Copies, MemoryKind, Place, Stream, Word};

use super::conveyor::Chunk;
use crate::error::Result;
use crate::link::{Direction, Duplex};
use crate::pair::{Gpus, Pair};
use crate::regions::{Regions, Table};

/// Above this length, a chunk and its copy do not fit in a core's own cache.
const CACHED_LIMIT: usize = 1 << 20;

/// Copies the chunks of one direction, which are numbered from 1.
pub(super) struct Copier {
    direction: Direction,
    /// A stream, and the word in which it puts the number of each copy that it has finished.
    gpu: Option<(Stream, Word)>,
    /// Whether the other rank has a GPU, and so no core waits to read what this one puts in a slot.
    faces_gpu: bool,
    pub(super) started: u64,
    /// The latest chunk that was left to the stream.
    streamed: u64,
    /// Whether a bug is planted: it does not wait for the stream.
    hasty: bool,
}

/// The CPU's own way into this rank's device buffers.
pub(crate) struct Shortcut {
    library: Rc<Gdrcopy>,
    /// The longest messages that take it.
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

    /// Starts the copy of the next chunk into its `slot`, or out of it.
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

    /// A number of chunks, from the first, that have all been copied. An earlier answer may have been higher.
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

//! Tables of registered buffers (regions), and the byte ranges (spans) that messages refer to.

use ferrybench_memory::{Buffer, GpuMapping, StridedOffset};

use crate::error::{Error, Result};

/// A byte range in a registered buffer: the source or the destination of one message.
#[derive(Clone, Copy, Debug, Default)]
pub struct Span {
    pub(crate) region: usize,
    pub(crate) offset: usize,
    pub(crate) len: usize,
}

/// The registered buffers of both ranks of a link, indexed by the region number that their owner assigned.
#[derive(Default)]
pub(crate) struct Regions {
    /// Mappings of the peer's buffers. Empty unless [`Link::maps_peer`](crate::link::Link::maps_peer) is true.
    pub(crate) remote: RegionTable,
    pub(crate) local: RegionTable,
    /// The addresses of this rank's buffers for the GPU that copies them. They are in this process if it maps the peer's
    /// buffers, and otherwise in the peer's.
    pub(crate) local_for_gpu: RegionTable<GpuMapping>,
    /// The addresses of the peer's buffers, in the same process as `local_for_gpu`.
    pub(crate) remote_for_gpu: RegionTable<GpuMapping>,
}

/// One entry for each region number: the buffer itself, or a link's handle for it, such as a memory region (MR).
pub(crate) struct RegionTable<T = Buffer>(Vec<Option<T>>);

impl<T> Default for RegionTable<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> RegionTable<T> {
    pub(crate) fn set(&mut self, region: usize, entry: Option<T>) {
        self.0.resize_with(self.0.len().max(region + 1), || None);
        self.0[region] = entry;
    }

    pub(crate) fn first_unused(&self) -> usize {
        self.0.iter().take_while(|entry| entry.is_some()).count()
    }

    #[inline]
    pub(crate) fn get(&self, region: usize) -> Result<&T> {
        match self.0.get(region) {
            Some(Some(buffer)) => Ok(buffer),
            _ => Err(Error::misuse("a message names a buffer that is not registered")),
        }
    }
}

impl RegionTable {
    /// Returns the buffer and the offset at which `span` starts.
    #[inline]
    pub(crate) fn locate(&self, span: Span) -> Result<StridedOffset<'_>> {
        Ok(self.get(span.region)?.at(span.offset))
    }
}

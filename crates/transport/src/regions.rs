//! Registered buffers, and the spans of them that messages name.

use ferrybench_memory::{Buffer, Place};

use crate::error::{Error, Result};

/// A range of a registered buffer.
#[derive(Clone, Copy, Debug, Default)]
pub struct Span {
    pub(crate) region: usize,
    pub(crate) offset: usize,
    pub(crate) len: usize,
}

/// Registered buffers, by the number that their owner gave them.
#[derive(Default)]
pub(crate) struct Regions {
    /// Filled only for a link that maps its peer.
    pub(crate) theirs: Table,
    pub(crate) ours: Table,
}

/// A buffer, or what a link keeps of one, for each region.
pub(crate) struct Table<T = Buffer>(Vec<Option<T>>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Table<T> {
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

impl Table {
    #[inline]
    pub(crate) fn place(&self, span: Span) -> Result<Place<'_>> {
        Ok(self.get(span.region)?.at(span.offset))
    }
}

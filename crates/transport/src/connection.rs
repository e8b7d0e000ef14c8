//! A link to one peer, together with its registered buffers and its completion counts.

use std::collections::HashMap;
use std::time::Duration;

use ferrybench_bootstrap::Group;
use ferrybench_memory::{Buffer, Gpu};

use crate::error::Result;
use crate::link::{Direction, Exchange, ImmediateOutcome, Link, Progress};
use crate::pair_setup::import;
use crate::regions::{Regions, Span};

/// Owns a [`Link`] and the state that the link's methods take as arguments.
pub(crate) struct Connection {
    pub(crate) link: Box<dyn Link>,
    pub(crate) peer: usize,
    pub(crate) progress: Progress,
    regions: Regions,
    /// Mappings of the peer's buffers, keyed by address and size, that outlive the buffers. Only the `stale-mapping`
    /// fault uses this.
    stale_mappings: Option<HashMap<(u64, usize), Buffer>>,
}

impl Connection {
    pub(crate) fn new(link: Box<dyn Link>, peer: usize) -> Self {
        Self { link, peer, progress: Progress::default(), regions: Regions::default(), stale_mappings: None }
    }

    /// Injects the `stale-mapping` fault: a mapping is reused for any later buffer of the peer with the same address
    /// and size.
    pub(crate) fn inject_stale_mappings(&mut self) {
        self.stale_mappings = Some(HashMap::new());
    }

    /// Registers `buffer` as `region`, and maps the peer's new buffer if the link needs it. Collective over the pair.
    pub(crate) fn register(&mut self, group: &Group, gpu: Option<&Gpu>, region: usize, buffer: &Buffer) -> Result<()> {
        self.link.register(region, Some(buffer))?;
        let wanted = group.sendrecv(self.peer, &self.link.maps_peer())?;
        let export = wanted.then(|| buffer.export()).transpose()?;
        let offer = export.map(|export| (region, (buffer.base_address(), buffer.size()), export));
        if let Some((peer_region, address_and_size, export)) = group.sendrecv(self.peer, &offer)? {
            self.link.pause()?;
            let kept = self.stale_mappings.as_ref().and_then(|kept| kept.get(&address_and_size).cloned());
            let mapping = kept.map_or_else(|| import(group, &export, gpu), Ok)?;
            self.stale_mappings.iter_mut().for_each(|kept| _ = kept.insert(address_and_size, mapping.clone()));
            self.regions.remote.set(peer_region, Some(mapping));
        }
        self.regions.local.set(region, Some(buffer.clone()));
        Ok(())
    }

    /// Deregisters `region`. Collective over the pair.
    ///
    /// CUDA forbids freeing memory that another process still maps, so this returns only after the peer has unmapped
    /// it.
    pub(crate) fn deregister(&mut self, group: &Group, region: usize) -> Result<()> {
        self.link.pause()?;
        self.regions.remote.set(group.sendrecv(self.peer, &region)?, None);
        group.sendrecv(self.peer, &())?;
        self.regions.local.set(region, None);
        self.link.register(region, None)
    }

    #[inline]
    pub(crate) fn try_immediate(&mut self, direction: Direction, span: Span) -> Result<ImmediateOutcome> {
        self.link.try_immediate(direction, span, &self.regions)
    }

    #[inline]
    pub(crate) fn timed_exchange(
        &mut self,
        pattern: Exchange,
        is_initiator: bool,
        spans: [&[Span]; 2],
    ) -> Result<Option<Duration>> {
        self.link.timed_exchange(pattern, is_initiator, spans, &self.regions)
    }

    #[inline]
    pub(crate) fn post_window(&mut self, direction: Direction, spans: &[Span]) -> Result<()> {
        self.link.post_window(direction, spans, &self.regions)
    }

    #[inline]
    pub(crate) fn wait_for_count(&mut self, direction: Direction, count: u64) -> Result<()> {
        self.link.wait_for_count(direction, count, &self.regions, &mut self.progress)
    }

    /// Makes progress on the link without blocking, and returns whether any data moved.
    #[inline]
    pub(crate) fn progress(&mut self) -> Result<bool> {
        let before = self.progress.steps();
        self.link.progress(&self.regions, &mut self.progress)?;
        Ok(self.progress.steps() != before)
    }
}

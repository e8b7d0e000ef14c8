//! A [`Link`] (a transport's connection to one peer), together with its registered buffers and its completion counts.

use std::collections::hash_map::{Entry, HashMap};

use ferrybench_bootstrap::Group;
use ferrybench_memory::{Buffer, Gpu};

use crate::error::Result;
use crate::fault::FaultKind;
use crate::link::{Link, Progress};
use crate::pair_setup::{PairSetup, import};
use crate::regions::Regions;

/// Owns a [`Link`] and the state that the link's methods take as arguments.
pub(crate) struct Connection {
    pub(crate) link: Box<dyn Link>,
    pub(crate) peer: usize,
    pub(crate) progress: Progress,
    pub(crate) regions: Regions,
    /// The GPU for which the peer's buffers are mapped.
    gpu: Option<Gpu>,
    /// Only with the `stale-mapping` fault: mappings of the peer's buffers that outlive them, and that are reused for
    /// any later buffer with the same address and size.
    stale_mappings: Option<HashMap<(u64, usize), Buffer>>,
}

impl Connection {
    pub(crate) fn new(pair: &PairSetup, link: Box<dyn Link>) -> Self {
        let stale_mappings = pair.settings.injects(FaultKind::StaleMapping).then(HashMap::new);
        let (progress, regions) = Default::default();
        Self { link, peer: pair.peer, progress, regions, gpu: pair.copying_gpu().cloned(), stale_mappings }
    }

    /// Registers `buffer` as `region`, and maps the peer's new buffer if the link needs it. Collective over the pair.
    pub(crate) fn register(&mut self, group: &Group, region: usize, buffer: &Buffer) -> Result<()> {
        self.link.register(region, Some(buffer))?;
        let wanted = group.sendrecv(self.peer, &self.link.maps_peer())?;
        let export = wanted.then(|| buffer.export()).transpose()?;
        let offer = export.map(|export| (region, (buffer.base_address(), buffer.size()), export));
        let mut mapped = None;
        if let Some((peer_region, address_and_size, export)) = group.sendrecv(self.peer, &offer)? {
            self.link.pause()?;
            let gpu = self.gpu.as_ref();
            let mapping = match self.stale_mappings.as_mut().map(|kept| kept.entry(address_and_size)) {
                Some(Entry::Occupied(kept)) => kept.get().clone(),
                Some(Entry::Vacant(entry)) => entry.insert(import(group, &export, gpu)?).clone(),
                None => import(group, &export, gpu)?,
            };
            mapped = Some((peer_region, [buffer.gpu_mapping(), mapping.gpu_mapping()]));
            self.regions.remote.set(peer_region, Some(mapping));
        }
        if wanted || mapped.is_some() {
            let for_peer = mapped.map(|(_, [ours, theirs])| (region, [theirs, ours]));
            if let Some((peer_region, [ours, theirs])) = mapped.or(group.sendrecv(self.peer, &for_peer)?) {
                self.regions.local_for_gpu.set(region, ours);
                self.regions.remote_for_gpu.set(peer_region, theirs);
            }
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
        let peer_region = group.sendrecv(self.peer, &region)?;
        self.regions.local_for_gpu.set(region, None);
        self.regions.remote_for_gpu.set(peer_region, None);
        self.regions.remote.set(peer_region, None);
        group.sendrecv(self.peer, &())?;
        self.regions.local.set(region, None);
        self.link.register(region, None)
    }

    /// Makes progress on the link without blocking, and returns whether any data moved.
    #[inline]
    pub(crate) fn progress(&mut self) -> Result<bool> {
        let before = self.progress.steps();
        self.link.progress(&self.regions, &mut self.progress)?;
        Ok(self.progress.steps() != before)
    }
}

//! The `staged` transport, which pipelines GPU messages in chunks through pinned host memory and any host link.

use ferrybench_record::{NoteCode, PathKind};

use super::network;
use crate::error::Result;
use crate::link::{Link, Route};
use crate::pair_setup::{GpuLayout, PairSetup};
use crate::protocols::chunk_channel::{LinkChannel, RingGeometry, SharedMemoryChannel};
use crate::protocols::pipeline::{Pipeline, StagingPaths};
use crate::settings::{GdrcopyThresholds, HostLink, TransportSettings};
use crate::transport_info::{TransportInfo, host_buffers, one_node_one_gpu};

pub(super) const INFO: TransportInfo = TransportInfo {
    name: "staged",
    kind: PathKind::Staged,
    inter_node: true,
    serves: |memory| !host_buffers(memory),
    tested_on: |pair| one_node_one_gpu(pair) && pair.path_info.host_link != Some(HostLink::Verbs),
    connect,
};

/// The target size of one direction's staging memory. The ring always has between 4 and 64 slots.
const RING_BYTES: usize = 4 << 20;

pub(crate) fn ring_geometry(settings: &TransportSettings) -> RingGeometry {
    RingGeometry { chunk: settings.chunk, depth: (RING_BYTES / settings.chunk).clamp(4, 64) }
}

pub(super) fn connect(pair: &mut PairSetup, settings: &TransportSettings) -> Result<Box<dyn Link>> {
    pair.require_gpu(INFO.name)?;
    if pair.gpu_layout() == GpuLayout::Shared {
        pair.path_info.notes.add(
            NoteCode::GpuTimeSliced
                .info("both ranks copy with the same GPU: without MPS, small messages time their turns on it"),
        );
    }
    connect_with_paths(pair, settings, |route, _| StagingPaths::without_gdrcopy(route))
}

/// Connects a pipeline over the host link that the settings name, or else the best one. The callback builds the staging
/// paths from the plain staged route and the selected host link.
pub(super) fn connect_with_paths(
    pair: &mut PairSetup,
    settings: &TransportSettings,
    paths: impl FnOnce(Route, HostLink) -> StagingPaths,
) -> Result<Box<dyn Link>> {
    if settings.link.map_or(pair.no_sharing_reason.is_none(), |link| link == HostLink::Shm) {
        pair.require_sharing("staged over shm", "--link verbs or --link tcp")?;
        let paths = paths(route(pair, settings, HostLink::Shm), HostLink::Shm);
        return Ok(Box::new(Pipeline::new(
            pair,
            settings,
            SharedMemoryChannel::connect(pair, ring_geometry(settings))?,
            paths,
        )?));
    }
    let (kind, link) = network::connect(pair, settings, settings.link)?;
    let paths = paths(route(pair, settings, kind), kind);
    Ok(Box::new(pipeline_over(pair, settings, link, paths)?))
}

/// Builds a pipeline that sends its chunks over an already connected host `link`.
pub(super) fn pipeline_over(
    pair: &PairSetup,
    settings: &TransportSettings,
    link: Box<dyn Link>,
    paths: StagingPaths,
) -> Result<Pipeline<LinkChannel>> {
    Pipeline::new(pair, settings, LinkChannel::connect(pair, ring_geometry(settings), link)?, paths)
}

/// Returns the route of messages that are staged over `link`, and records that link in the pair's path information.
pub(super) fn route(pair: &mut PairSetup, settings: &TransportSettings, link: HostLink) -> Route {
    pair.path_info.host_link = Some(link);
    let route = INFO.route(pair, format!("{} B chunks through pinned host memory, over {link}", settings.chunk));
    Route { needs_clear_to_send: link == HostLink::Verbs, ..route }
}

impl TransportSettings {
    /// Returns an upper bound on the bytes of staging memory that a rank allocates for each peer.
    pub fn staging_bytes(&self) -> usize {
        2 * ring_geometry(self).bytes()
    }

    /// Returns the largest message size, in bytes, at which these settings could cause a protocol switch.
    pub fn max_threshold(&self) -> usize {
        let GdrcopyThresholds { read, write } = self.gdrcopy_thresholds;
        let given = [self.gdr_threshold, self.kernel_threshold, self.bidir_kernel_threshold, self.ring_threshold]
            .into_iter()
            .flatten();
        given.fold(read.max(write).max(ring_geometry(self).bytes()), usize::max)
    }
}

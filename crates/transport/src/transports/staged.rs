//! The `staged` transport, which pipelines GPU messages in chunks through pinned host memory and any host link.

use super::network;
use crate::error::Result;
use crate::link::{Link, Route};
use crate::pair::{Gpus, Pair};
use crate::protocols::conveyor::{OverLink, Shape, SharedSlots};
use crate::protocols::pipeline::{Legs, Pipeline};
use crate::settings::{GdrcopyLimits, HostLink, Settings};

const NAME: &str = "staged";
/// The target size of one direction's staging memory. The ring always has between 4 and 64 slots.
const RING_BYTES: usize = 4 << 20;

pub(crate) fn shape(settings: &Settings) -> Shape {
    Shape { chunk: settings.chunk, depth: (RING_BYTES / settings.chunk).clamp(4, 64) }
}

pub(super) fn connect(pair: &mut Pair, settings: &Settings) -> Result<Box<dyn Link>> {
    pair.require_gpu(NAME)?;
    if pair.gpus() == Gpus::Shared {
        pair.account.caveat("both ranks copy with the same GPU: without MPS, small messages time their turns on it");
    }
    with_legs(pair, settings, |route, _| Legs::plain(route))
}

/// Connects a pipeline over the host link that the settings name, or else the best one. The callback builds the staging
/// paths from the plain staged route and the selected host link.
pub(super) fn with_legs(
    pair: &mut Pair,
    settings: &Settings,
    legs: impl FnOnce(Route, HostLink) -> Legs,
) -> Result<Box<dyn Link>> {
    if settings.link.map_or(pair.apart.is_none(), |link| link == HostLink::Shm) {
        pair.require_sharing("staged over shm", "--link verbs or --link tcp")?;
        let legs = legs(route(pair, settings, HostLink::Shm), HostLink::Shm);
        return Ok(Box::new(Pipeline::new(pair, settings, SharedSlots::connect(pair, shape(settings))?, legs)?));
    }
    let (kind, link) = network::connect(pair, settings, settings.link)?;
    let legs = legs(route(pair, settings, kind), kind);
    Ok(Box::new(over(pair, settings, link, legs)?))
}

/// Builds a pipeline that sends its chunks over an already connected host `link`.
pub(super) fn over(pair: &Pair, settings: &Settings, link: Box<dyn Link>, legs: Legs) -> Result<Pipeline<OverLink>> {
    Pipeline::new(pair, settings, OverLink::connect(pair, shape(settings), link)?, legs)
}

/// Returns the route of messages that are staged over `link`, and records that link in the pair's path information.
pub(super) fn route(pair: &mut Pair, settings: &Settings, link: HostLink) -> Route {
    pair.account.link = Some(link);
    let route = pair.route(NAME, format!("{} B chunks through pinned host memory, over {link}", settings.chunk));
    let by_rdma = link == HostLink::Verbs;
    Route { awaits_receive: by_rdma, proven: route.proven && !by_rdma, ..route }
}

impl Settings {
    /// Returns an upper bound on the bytes of staging memory that a rank allocates for each peer.
    pub fn staging_bytes(&self) -> usize {
        2 * shape(self).bytes()
    }

    /// Returns the largest message size, in bytes, at which these settings could cause a protocol switch.
    pub fn highest_limit(&self) -> usize {
        let GdrcopyLimits { read, write } = self.gdrcopy_limits;
        let given =
            [self.gdr_limit, self.kernel_limit, self.two_way_kernel_limit, self.ring_limit].into_iter().flatten();
        given.fold(read.max(write).max(shape(self).bytes()), usize::max)
    }
}

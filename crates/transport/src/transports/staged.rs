//! `staged`: device to pinned host memory to device, in pipelined chunks, over any host link.

use super::tcp::Tcp;
use crate::error::Result;
use crate::link::Link;
use crate::pair::{Gpus, Pair};
use crate::protocols::conveyor::{OverLink, Shape, SharedSlots};
use crate::protocols::pipeline::Pipeline;
use crate::settings::{HostLink, Settings};

const NAME: &str = "staged";
/// The staging memory of one direction, unless the chunks are so large that four need more.
const RING_BYTES: usize = 4 << 20;

pub(crate) fn shape(settings: &Settings) -> Shape {
    Shape { chunk: settings.chunk, depth: (RING_BYTES / settings.chunk).clamp(4, 64) }
}

pub(super) fn connect(pair: &mut Pair, settings: &Settings) -> Result<Box<dyn Link>> {
    pair.require_gpu(NAME)?;
    if pair.gpus() == Gpus::Shared {
        pair.notes.push("both ranks copy with the same GPU: without MPS, small messages time their turns on it".into());
    }
    let shape = shape(settings);
    let route =
        pair.route(NAME, format!("{} B chunks through pinned host memory, over {}", shape.chunk, settings.link));
    Ok(match settings.link {
        HostLink::Shm => Box::new(Pipeline::new(pair, settings, SharedSlots::connect(pair, shape)?, route)?),
        HostLink::Tcp => {
            let conveyor = OverLink::connect(pair, shape, Box::new(Tcp::connect(pair)?))?;
            Box::new(Pipeline::new(pair, settings, conveyor, route)?)
        }
    })
}

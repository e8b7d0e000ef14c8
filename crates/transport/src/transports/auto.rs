//! `auto`: the fastest of the other transports for this pair and size.

use super::ipc::DriverCopies;
use super::{resident, shm, staged};
use crate::error::Result;
use crate::link::Link;
use crate::pair::{Gpus, Pair};
use crate::protocols::direct::Direct;
use crate::protocols::router::Router;
use crate::settings::Settings;

use ferrybench_memory::Mover;

/// Across a bus, the copy engines take over above this size. One way they are within a tenth of our
/// kernels there, and both ways at once they are a third faster.
const KERNEL_LIMIT: usize = 512 << 10;

pub(super) fn connect(pair: &mut Pair, settings: &Settings) -> Result<Box<dyn Link>> {
    match (pair.gpus(), pair.obstacle_to_mapping()) {
        (Gpus::None, _) => shm::connect(pair, settings),
        (_, Some(obstacle)) => {
            pair.notes.push(format!("auto falls back to staging through host memory: {obstacle}"));
            staged::connect(pair, settings)
        }
        (Gpus::Shared, None) => resident::connect(pair, settings),
        (Gpus::One | Gpus::Two, None) => {
            let (kernels, engines) =
                (Direct::<Mover>::connect(pair, settings)?, Direct::<DriverCopies>::connect(pair, settings)?);
            Ok(Box::new(Router::new(kernels, KERNEL_LIMIT, engines)))
        }
    }
}

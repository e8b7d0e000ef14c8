//! The `auto` transport, which selects the fastest built-in transport for the pair's buffers and each message size.

use ferrybench_memory::Mover;

use super::gdrcopy::Libraries;
use super::ipc::DriverCopies;
use super::{gdr, network, resident, shm, staged};
use crate::error::{Error, Result};
use crate::link::Link;
use crate::pair::{Gpus, Pair};
use crate::protocols::direct::Direct;
use crate::protocols::router::Router;
use crate::settings::{HostLink, Settings};

pub(super) fn connect(pair: &mut Pair, settings: &Settings) -> Result<Box<dyn Link>> {
    if let Some(obstacle) = pair.apart.clone() {
        if pair.on_one_node() {
            pair.account.note(format!("auto falls back to the network: {obstacle}"));
        }
        return over_network(pair, settings);
    }
    match (pair.gpus(), pair.obstacle_to_mapping()) {
        (Gpus::None, _) => shm::connect(pair, settings),
        (_, Some(obstacle)) => {
            pair.account.note(format!("auto falls back to staging through host memory: {obstacle}"));
            staged::connect(pair, settings)
        }
        (Gpus::Shared, None) => resident::connect(pair, settings),
        (Gpus::One | Gpus::Two, None) => {
            let (kernels, engines) =
                (Direct::<Mover>::connect(pair, settings)?, Direct::<DriverCopies>::connect(pair, settings)?);
            let (given, usual) = if settings.is_two_way {
                (settings.two_way_kernel_limit, Settings::TWO_WAY_KERNEL_LIMIT)
            } else {
                (settings.kernel_limit, Settings::KERNEL_LIMIT)
            };
            let limit = pair.account.heed_if_given("kernel-limit", given, usual);
            Ok(Box::new(Router::new(kernels, limit, engines)))
        }
    }
}

/// Connects ranks that cannot share memory. GPU buffers use `gdr` if it works, then `gdrcopy`, and then `staged`.
fn over_network(pair: &mut Pair, settings: &Settings) -> Result<Box<dyn Link>> {
    if pair.gpus() == Gpus::None {
        return Ok(network::connect(pair, settings, None)?.1);
    }
    let no_gdr = match Error::attempt(gdr::connect(pair, settings))? {
        Ok(link) => return Ok(link),
        Err(obstacle) => obstacle,
    };
    let link = match Error::attempt(Libraries::open(pair, settings))? {
        Ok(libraries) => libraries.connect(pair, settings)?,
        // The user named a GDRCopy library, so its failure is an error and not a reason to fall back.
        Err(obstacle) if settings.gdrcopy_library.is_some() => return Err(Error::Refused(obstacle)),
        Err(obstacle) => {
            pair.account.note(format!("auto stages short messages too: {obstacle}"));
            staged::connect(pair, settings)?
        }
    };
    // After a fallback to TCP, an earlier note already explains why RDMA is unavailable.
    if settings.link.is_some() || pair.account.link == Some(HostLink::Verbs) {
        pair.account.note(format!("auto falls back to staging through host memory: {no_gdr}"));
    }
    Ok(link)
}

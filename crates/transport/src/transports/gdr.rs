//! The `gdr` transport: GPUDirect RDMA, in which the HCAs read and write device memory directly.
//!
//! If `--gdr-limit` is set, larger messages are staged through host memory.

use super::staged;
use crate::error::Result;
use crate::fabric::Fabric;
use crate::link::Link;
use crate::pair::Pair;
use crate::protocols::pipeline::Legs;
use crate::protocols::router::Router;
use crate::settings::{HostLink, Settings};

const NAME: &str = "gdr";

pub(super) fn connect(pair: &mut Pair, settings: &Settings) -> Result<Box<dyn Link>> {
    pair.require_pinning(NAME)?;
    let (fabric, host_link) = Fabric::connect(pair, settings)?;
    let direct = fabric.link(pair, settings, NAME, pair.gpu)?;
    fabric.own_up(pair, settings);
    if let Some(adapter) = fabric.far_from_gpu() {
        pair.account.caveat(format!(
            "{adapter} shares no PCIe switch with its GPU, so long messages may be faster staged (--gdr-limit)"
        ));
    }
    pair.account.heed("gdr-limit", settings.gdr_limit.map_or("none".into(), |limit| limit.to_string()));
    let Some(limit) = settings.gdr_limit else { return Ok(Box::new(direct)) };
    let legs = Legs::plain(staged::route(pair, settings, HostLink::Verbs));
    Ok(Box::new(Router::new(direct, limit, staged::over(pair, settings, Box::new(host_link), legs)?)))
}

//! The `verbs` transport, which moves host buffers by RDMA writes over InfiniBand or RoCE.

use crate::error::Result;
use crate::fabric::Fabric;
use crate::link::Link;
use crate::pair::Pair;
use crate::settings::Settings;

pub(super) fn connect(pair: &mut Pair, settings: &Settings) -> Result<Box<dyn Link>> {
    pair.require_host("verbs", "gdr, or --transport staged --link verbs")?;
    between_hosts(pair, settings)
}

/// Connects a verbs link for host memory, whatever kind the ranks' own buffers are. Staged chunks use this too.
pub(super) fn between_hosts(pair: &mut Pair, settings: &Settings) -> Result<Box<dyn Link>> {
    let (fabric, link) = Fabric::connect(pair, settings)?;
    fabric.own_up(pair, settings);
    Ok(Box::new(link))
}

//! The `verbs` transport, which moves host buffers by RDMA writes over InfiniBand or RoCE.

use crate::error::Result;
use crate::fabric::Fabric;
use crate::link::Link;
use crate::pair_setup::PairSetup;
use crate::settings::TransportSettings;

pub(super) fn connect(pair: &mut PairSetup, settings: &TransportSettings) -> Result<Box<dyn Link>> {
    pair.require_host("verbs", "gdr, or --transport staged --link verbs")?;
    connect_host_link(pair, settings)
}

/// Connects a verbs link for host memory, whatever kind the ranks' own buffers are. Staged chunks use this too.
pub(super) fn connect_host_link(pair: &mut PairSetup, settings: &TransportSettings) -> Result<Box<dyn Link>> {
    let (fabric, link) = Fabric::connect(pair, settings)?;
    fabric.record_path_info(pair, settings);
    Ok(Box::new(link))
}

//! The `verbs` transport, which moves host buffers by RDMA writes over InfiniBand or RoCE.

use ferrybench_record::PathKind;

use crate::error::Result;
use crate::fabric::Fabric;
use crate::link::Link;
use crate::pair_setup::PairSetup;
use crate::transport_info::{TransportInfo, host_buffers};

pub(super) const INFO: TransportInfo =
    TransportInfo { serves: host_buffers, ..TransportInfo::new("verbs", PathKind::Rdma, connect) };

fn connect(pair: &mut PairSetup) -> Result<Box<dyn Link>> {
    pair.require_host(INFO.name, "gdr, or --transport staged --link verbs")?;
    connect_host_link(pair)
}

/// Connects a verbs link for host memory, whatever kind the ranks' own buffers are. Staged chunks use this too.
pub(super) fn connect_host_link(pair: &mut PairSetup) -> Result<Box<dyn Link>> {
    let (fabric, link) = Fabric::connect(pair, &INFO)?;
    fabric.record_path_info(pair);
    Ok(Box::new(link))
}

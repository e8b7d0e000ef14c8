//! The `verbs` transport, which moves host buffers by RDMA writes over InfiniBand or RoCE.

use ferrybench_record::PathKind;

use crate::error::Result;
use crate::fabric::Fabric;
use crate::link::Link;
use crate::pair_setup::PairSetup;
use crate::settings::TransportSettings;
use crate::transport_info::{TransportInfo, host_buffers};

pub(super) const INFO: TransportInfo = TransportInfo {
    name: "verbs",
    kind: PathKind::Rdma,
    inter_node: true,
    serves: host_buffers,
    tested_on: |_| false,
    connect,
};

pub(super) fn connect(pair: &mut PairSetup, settings: &TransportSettings) -> Result<Box<dyn Link>> {
    pair.require_host(INFO.name, "gdr, or --transport staged --link verbs")?;
    connect_host_link(pair, settings)
}

/// Connects a verbs link for host memory, whatever kind the ranks' own buffers are. Staged chunks use this too.
pub(super) fn connect_host_link(pair: &mut PairSetup, settings: &TransportSettings) -> Result<Box<dyn Link>> {
    let (fabric, link) = Fabric::connect(pair, settings, &INFO)?;
    fabric.record_path_info(pair, settings);
    Ok(Box::new(link))
}

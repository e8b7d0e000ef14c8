//! The `gdr` transport: GPUDirect RDMA, in which the HCAs read and write device memory directly.
//!
//! If `--gdr-limit` is set, larger messages are staged through host memory.

use ferrybench_record::{NoteCode, PathKind};

use super::{staged, verbs};
use crate::error::Result;
use crate::fabric::Fabric;
use crate::link::Link;
use crate::pair_setup::PairSetup;
use crate::protocols::pipeline::StagingPaths;
use crate::protocols::size_selector::SizeSelector;
use crate::settings::{HostLink, TransportSettings};
use crate::transport_info::{TransportInfo, pinnable_gpu_buffers};

pub(super) const INFO: TransportInfo = TransportInfo {
    name: "gdr",
    kind: PathKind::Rdma,
    inter_node: true,
    serves: pinnable_gpu_buffers,
    tested_on: |_| false,
    connect,
};

pub(super) fn connect(pair: &mut PairSetup, settings: &TransportSettings) -> Result<Box<dyn Link>> {
    pair.require_pinning(INFO.name)?;
    let (fabric, host_link) = Fabric::connect(pair, settings, &verbs::INFO)?;
    let direct = fabric.connect_link(pair, settings, &INFO, pair.gpu)?;
    fabric.record_path_info(pair, settings);
    if let Some(hca) = fabric.hca_far_from_gpu() {
        pair.path_info.notes.add(NoteCode::HcaFarFromGpu.info(format!(
            "{hca} shares no PCIe switch with its GPU, so long messages may be faster staged (--gdr-limit)"
        )));
    }
    pair.path_info
        .record_setting("gdr-limit", settings.gdr_threshold.map_or("none".into(), |threshold| threshold.to_string()));
    let Some(threshold) = settings.gdr_threshold else { return Ok(Box::new(direct)) };
    let paths = StagingPaths::without_gdrcopy(staged::route(pair, settings, HostLink::Verbs));
    Ok(Box::new(SizeSelector::new(
        direct,
        threshold,
        staged::pipeline_over(pair, settings, Box::new(host_link), paths)?,
    )))
}

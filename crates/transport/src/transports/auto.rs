//! The `auto` transport, which selects the fastest built-in transport for the pair's buffers and each message size.

use ferrybench_memory::CopyKernel;
use ferrybench_record::{NoteCode, PathKind};

use super::gdrcopy::GdrcopySetup;
use super::ipc::CudaMemcpyBackend;
use super::{gdr, network, resident, shm, staged};
use crate::error::{Error, Result};
use crate::link::Link;
use crate::pair_setup::{GpuLayout, PairSetup};
use crate::protocols::direct_copy::DirectCopy;
use crate::protocols::size_selector::SizeSelector;
use crate::settings::{AUTO, HostLink, TransportSettings};
use crate::transport_info::TransportInfo;

/// No route names `auto`, so its `kind` and `tested_on` are never recorded.
pub(super) const INFO: TransportInfo = TransportInfo {
    name: AUTO,
    kind: PathKind::Other,
    inter_node: true,
    serves: |_| true,
    tested_on: |_| false,
    connect,
};

pub(super) fn connect(pair: &mut PairSetup, settings: &TransportSettings) -> Result<Box<dyn Link>> {
    if let Some(reason) = pair.no_sharing_reason.clone() {
        if pair.on_one_node() {
            pair.path_info.notes.add(NoteCode::PathFallback.info(format!("auto falls back to the network: {reason}")));
        }
        return over_network(pair, settings);
    }
    match (pair.gpu_layout(), pair.no_mapping_reason()) {
        (GpuLayout::None, _) => shm::connect(pair, settings),
        (_, Some(reason)) => {
            pair.path_info
                .notes
                .add(NoteCode::PathFallback.info(format!("auto falls back to staging through host memory: {reason}")));
            staged::connect(pair, settings)
        }
        (GpuLayout::Shared, None) => resident::connect(pair, settings),
        (GpuLayout::One | GpuLayout::Two, None) => {
            let (kernels, copy_engines) = (
                DirectCopy::<CopyKernel>::connect(pair, settings)?,
                DirectCopy::<CudaMemcpyBackend>::connect(pair, settings)?,
            );
            let (given, default) = if settings.is_bidirectional {
                (settings.bidir_kernel_threshold, TransportSettings::DEFAULT_BIDIR_KERNEL_THRESHOLD)
            } else {
                (settings.kernel_threshold, TransportSettings::DEFAULT_KERNEL_THRESHOLD)
            };
            let threshold = pair.path_info.resolve_threshold("kernel-limit", given, default);
            Ok(Box::new(SizeSelector::new(kernels, threshold, copy_engines)))
        }
    }
}

/// Connects ranks that cannot share memory. GPU buffers use `gdr` if it works, then `gdrcopy`, and then `staged`.
fn over_network(pair: &mut PairSetup, settings: &TransportSettings) -> Result<Box<dyn Link>> {
    if pair.gpu_layout() == GpuLayout::None {
        return Ok(network::connect(pair, settings, None)?.1);
    }
    let no_gdr_reason = match Error::catch_unsupported(gdr::connect(pair, settings))? {
        Ok(link) => return Ok(link),
        Err(reason) => reason,
    };
    let link = match Error::catch_unsupported(GdrcopySetup::open(pair, settings))? {
        Ok(libraries) => libraries.connect(pair, settings)?,
        // The user named a GDRCopy library, so its failure is an error and not a reason to fall back.
        Err(reason) if settings.gdrcopy_library.is_some() => return Err(reason.into()),
        Err(reason) => {
            pair.path_info.notes.add(NoteCode::PathFallback.info(format!("auto stages short messages too: {reason}")));
            staged::connect(pair, settings)?
        }
    };
    // After a fallback to TCP, an earlier note already explains why RDMA is unavailable.
    if settings.link.is_some() || pair.path_info.host_link == Some(HostLink::Verbs) {
        pair.path_info.notes.add(
            NoteCode::PathFallback.info(format!("auto falls back to staging through host memory: {no_gdr_reason}")),
        );
    }
    Ok(link)
}

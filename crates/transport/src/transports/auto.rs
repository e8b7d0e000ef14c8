//! The `auto` transport, which selects the fastest built-in transport for the pair's buffers and each message size.

use ferrybench_memory::CopyKernel;
use ferrybench_record::{NoteCode, PathKind};

use super::ipc::CudaMemcpyBackend;
use super::{gdr, gdrcopy, multi_node_nvlink, network, ofi, pageable, shm, staged};
use crate::error::{Error, Result};
use crate::host_link::HostLink;
use crate::link::{Exchange, Link};
use crate::pair_setup::{GpuLayout, PairSetup};
use crate::protocols::direct_copy::DirectCopy;
use crate::protocols::kernel_copy::KernelCopy;
use crate::protocols::size_selector::SizeSelector;
use crate::settings::{AUTO, TransportSettings};
use crate::transport_info::TransportInfo;

/// Results always name the transport that `auto` selected, so the `kind` and `tested_on` here are never recorded.
pub(super) const INFO: TransportInfo = TransportInfo::new(AUTO, PathKind::Other, connect);

fn connect(pair: &mut PairSetup) -> Result<Box<dyn Link>> {
    if multi_node_nvlink::applies(pair)? {
        match over_multi_node_nvlink(pair) {
            Err(Error::Unsupported(reason)) => {
                pair.uses_fabric_handles = false;
                pair.note(NoteCode::PathFallback, format!("multi-node NVLink is not used: {reason}"));
            }
            connected => return connected,
        }
    }
    if let Some(reason) = &pair.no_sharing_reason {
        if pair.on_one_node() {
            pair.note(NoteCode::PathFallback, format!("auto falls back to the network: {reason}"));
        }
        return over_network(pair);
    }
    match (pair.gpu_layout(), pair.no_mapping_reason()?) {
        (GpuLayout::None, _) => shm::connect(pair),
        (GpuLayout::One, Some(_)) if pageable::serves(pair) && pair.settings.link.is_none() => pageable::connect(pair),
        (_, Some(reason)) => {
            note_staging(pair, reason);
            staged::connect(pair)
        }
        (GpuLayout::Shared, None) => Ok(Box::new(KernelCopy::connect(pair)?)),
        (GpuLayout::One | GpuLayout::Two, None) => {
            let kernels = KernelCopy::connect(pair)?;
            let copy_engines = DirectCopy::<CudaMemcpyBackend>::connect(pair)?;
            let direct = SizeSelector::new(kernels, kernel_threshold(pair), copy_engines);
            let Some(limit) = pair.settings.p2p_threshold.filter(|_| pair.gpu_layout() == GpuLayout::Two) else {
                return Ok(Box::new(direct));
            };
            pair.record_setting("p2p-limit", limit);
            Ok(Box::new(SizeSelector::new(direct, limit, staged::over_shared_memory(pair)?)))
        }
    }
}

/// Returns the largest message that the persistent kernel copies instead of the copy engines.
fn kernel_threshold(pair: &mut PairSetup) -> usize {
    let (given, default) = if pair.settings.traffic == Exchange::BidirWindow {
        (pair.settings.bidir_kernel_threshold, TransportSettings::DEFAULT_BIDIR_KERNEL_THRESHOLD)
    } else {
        (pair.settings.kernel_threshold, TransportSettings::DEFAULT_KERNEL_THRESHOLD)
    };
    pair.resolve_threshold("kernel-limit", given, default)
}

fn over_multi_node_nvlink(pair: &mut PairSetup) -> Result<Box<dyn Link>> {
    let kernels = multi_node_nvlink::connect::<CopyKernel>(pair)?;
    let copy_engines = multi_node_nvlink::connect::<CudaMemcpyBackend>(pair)?;
    Ok(Box::new(SizeSelector::new(kernels, kernel_threshold(pair), copy_engines)))
}

/// Connects ranks that cannot share memory. GPU buffers use GPUDirect RDMA if it works, then `gdrcopy`, and then
/// `staged`.
fn over_network(pair: &mut PairSetup) -> Result<Box<dyn Link>> {
    if pair.gpu_layout() == GpuLayout::None {
        return Ok(network::connect(pair, None)?.1);
    }
    let no_gdr_reason = match connect_gpudirect(pair) {
        Err(Error::Unsupported(reason)) => reason,
        connected => return connected,
    };
    let link = match gdrcopy::open_library(pair) {
        // If the user named a GDRCopy library, its failure is an error and not a reason to fall back.
        Err(Error::Unsupported(reason)) if pair.settings.gdrcopy_library.is_none() => {
            pair.note(NoteCode::PathFallback, format!("auto also stages small messages: {reason}"));
            staged::connect(pair)?
        }
        library => gdrcopy::connect_with_library(pair, library?)?,
    };
    // After a fallback to TCP, an earlier note already explains why RDMA is unavailable.
    if pair.settings.link.is_some() || pair.path_info.host_link.is_some_and(HostLink::is_rdma) {
        note_staging(pair, no_gdr_reason.reason);
    }
    Ok(link)
}

/// Connects device buffers with `ofi` if both ranks have EFA or Slingshot, and otherwise with `gdr`.
fn connect_gpudirect(pair: &mut PairSetup) -> Result<Box<dyn Link>> {
    let candidates = match ofi::find_native(pair) {
        Ok(Some(candidates)) => candidates,
        Ok(None) | Err(Error::Unsupported(_)) => return gdr::connect(pair),
        Err(error) => return Err(error),
    };
    pair.require_pinning(ofi::INFO.name)?;
    candidates.connect_gpu_link(pair)
}

fn note_staging(pair: &mut PairSetup, reason: String) {
    pair.note(NoteCode::PathFallback, format!("auto falls back to staging through host memory: {reason}"));
}

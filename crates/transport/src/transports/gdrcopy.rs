//! The `gdrcopy` transport: like `staged`, but the CPU copies small messages to and from device memory with GDRCopy.
//!
//! The sender's read and the receiver's write have separate thresholds, so a message may use GDRCopy at one end only.

use std::rc::Rc;

use ferrybench_bindings::gdrcopy::Gdrcopy;
use ferrybench_memory::{Buffer, Gpu, MemoryKind};
use ferrybench_record::{NoteCode, PathKind};
use itertools::Itertools;

use super::staged;
use crate::error::Result;
use crate::link::{Direction, Link, PerDirection, Route};
use crate::pair_setup::PairSetup;
use crate::protocols::pipeline::StagingOptions;
use crate::protocols::staging_copier::GdrcopyPath;
use crate::settings::GdrcopyThresholds;
use crate::transport_info::{TransportInfo, pinnable_gpu_buffers};

pub(super) const INFO: TransportInfo =
    TransportInfo { serves: pinnable_gpu_buffers, ..TransportInfo::new("gdrcopy", PathKind::Staged, connect) };

fn connect(pair: &mut PairSetup) -> Result<Box<dyn Link>> {
    connect_with_library(pair, open_library(pair)?)
}

/// Loads and tests GDRCopy on each rank that has device buffers. Other ranks get `None`. Collective over the pair.
pub(super) fn open_library(pair: &PairSetup) -> Result<Option<Rc<Gdrcopy>>> {
    pair.require_pinning(INFO.name)?;
    let open = |gpu: &Gpu| -> ferrybench_memory::Result<_> {
        let library = Gdrcopy::open(pair.settings.gdrcopy_library.as_deref())?;
        // The library opens wherever the kernel module is loaded. Only a mapping shows that the GPU supports it.
        library.map(&Buffer::new(MemoryKind::Device, 1, Some(gpu))?)?;
        Ok(library)
    };
    pair.agree(pair.gpu.map(open).transpose())
}

/// Connects with the result of [`open_library`]. Collective over the pair.
pub(super) fn connect_with_library(pair: &mut PairSetup, library: Option<Rc<Gdrcopy>>) -> Result<Box<dyn Link>> {
    let libraries = pair.allgather(library.as_ref().map(|library| library.describe()))?;
    let names = libraries.iter().flatten().unique().join(" and ");
    pair.note(NoteCode::Configuration, format!("small messages use {names}"));
    if library.as_ref().is_some_and(|library| library.is_emulated()) {
        pair.path_info.notes.add(NoteCode::Emulated.not_a_result("GDRCopy is emulated"));
    }
    let GdrcopyThresholds { read, write } = pair.settings.gdrcopy_thresholds;
    pair.record_setting("gdrcopy-limit", pair.settings.gdrcopy_thresholds);

    let [here, there] = [pair.side(), 1 - pair.side()].map(|side| libraries[side].is_some());
    let own_route = INFO.route(pair, "");
    staged::connect_with_paths(pair, |staged, link| StagingOptions {
        gdrcopy: library.map(|library| GdrcopyPath::new(library, PerDirection { send: read, receive: write })),
        route: Box::new(move |direction, len| {
            let (from_gpu, to_gpu) = if direction == Direction::Send { (here, there) } else { (there, here) };
            let (reads, writes) = (from_gpu && len <= read, to_gpu && len <= write);
            if !reads && !writes {
                return staged.clone();
            }
            let describe = |by_cpu, verb| format!("the {} {verb}", if by_cpu { "CPU" } else { "copy engine" });
            let copies = [from_gpu.then(|| describe(reads, "reads")), to_gpu.then(|| describe(writes, "writes"))];
            Route {
                mechanism: format!("{} device memory, over {link}", copies.iter().flatten().join(" and ")),
                // GDRCopy's stores are not ordered with respect to a kernel that is already running.
                visible_to_running_kernels: !writes,
                needs_clear_to_send: staged.needs_clear_to_send,
                ..own_route.clone()
            }
        }),
    })
}

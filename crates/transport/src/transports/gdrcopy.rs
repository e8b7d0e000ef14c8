//! The `gdrcopy` transport: like `staged`, but the CPU copies small messages to and from device memory with GDRCopy.
//!
//! The sender's read and the receiver's write have separate thresholds, so a message may use GDRCopy at one end only.

use std::rc::Rc;

use ferrybench_bindings::gdrcopy::Gdrcopy;
use ferrybench_memory as memory;
use ferrybench_memory::{Buffer, Gpu, MemoryKind};
use ferrybench_record::{NoteCode, PathKind};
use itertools::Itertools;

use super::staged;
use crate::error::Result;
use crate::link::{Direction, Link, PerDirection, Route};
use crate::pair_setup::PairSetup;
use crate::protocols::pipeline::StagingPaths;
use crate::protocols::staging_copier::GdrcopyPath;
use crate::settings::TransportSettings;
use crate::transport_info::{TransportInfo, pinnable_gpu_buffers};

pub(super) const INFO: TransportInfo = TransportInfo {
    name: "gdrcopy",
    kind: PathKind::Staged,
    inter_node: true,
    serves: pinnable_gpu_buffers,
    tested_on: |_| false,
    connect,
};

/// Proof that GDRCopy works on each rank that has device buffers, with this rank's library if it needs one.
pub(super) struct GdrcopySetup {
    ours: Option<Rc<Gdrcopy>>,
}

pub(super) fn connect(pair: &mut PairSetup, settings: &TransportSettings) -> Result<Box<dyn Link>> {
    GdrcopySetup::open(pair, settings)?.connect(pair, settings)
}

impl GdrcopySetup {
    /// Loads and tests GDRCopy on each rank that has device buffers. Collective over the pair.
    pub(super) fn open(pair: &PairSetup, settings: &TransportSettings) -> Result<Self> {
        pair.require_pinning(INFO.name)?;
        let open = |gpu: &Gpu| -> memory::Result<_> {
            let library = Gdrcopy::open(settings.gdrcopy_library.as_deref())?;
            // The library opens wherever the kernel module is loaded. Only a mapping shows that the GPU supports it.
            library.map(&Buffer::new(MemoryKind::Device, 1, Some(gpu))?)?;
            Ok(library)
        };
        Ok(Self { ours: pair.agree(pair.gpu.map(open).transpose())? })
    }

    pub(super) fn connect(self, pair: &mut PairSetup, settings: &TransportSettings) -> Result<Box<dyn Link>> {
        let libraries = pair.allgather(self.ours.as_ref().map(|library| library.describe()))?;
        pair.path_info.notes.add(
            NoteCode::Configuration
                .info(format!("short messages go by {}", libraries.iter().flatten().unique().join(" and "))),
        );
        let is_mock = self.ours.as_ref().is_some_and(|library| library.is_emulated());
        pair.path_info.notes.extend(is_mock.then(|| NoteCode::Emulated.not_a_result("GDRCopy is a test library")));

        pair.path_info.record_setting("gdrcopy-limit", settings.gdrcopy_thresholds);
        let thresholds =
            PerDirection { send: settings.gdrcopy_thresholds.read, receive: settings.gdrcopy_thresholds.write };
        let [here, there] = [pair.side(), 1 - pair.side()].map(|side| libraries[side].is_some());
        let by_cpu = INFO.route(pair, "");
        staged::connect_with_paths(pair, settings, |staged, link| StagingPaths {
            gdrcopy: self.ours.map(|library| GdrcopyPath::new(library, thresholds)),
            route: Box::new(move |direction, len| {
                let (from_gpu, to_gpu) = if direction == Direction::Send { (here, there) } else { (there, here) };
                let (reads, writes) = (from_gpu && len <= thresholds.send, to_gpu && len <= thresholds.receive);
                let describe_copy = |by_cpu, verb| format!("the {} {verb}", if by_cpu { "CPU" } else { "copy engine" });
                let copies =
                    [from_gpu.then(|| describe_copy(reads, "reads")), to_gpu.then(|| describe_copy(writes, "writes"))];
                let mechanism = format!("{} device memory, over {link}", copies.into_iter().flatten().join(" and "));
                if reads || writes {
                    // GDRCopy's stores are not ordered with respect to a kernel that is already running.
                    Route {
                        mechanism,
                        visible_to_running_kernels: !writes,
                        needs_clear_to_send: staged.needs_clear_to_send,
                        ..by_cpu.clone()
                    }
                } else {
                    staged.clone()
                }
            }),
        })
    }
}

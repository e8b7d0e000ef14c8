//! The `gdrcopy` transport: like `staged`, but the CPU copies small messages to and from device memory with GDRCopy.
//!
//! The sender's read and the receiver's write have separate thresholds, so a message may use GDRCopy at one end only.

use std::rc::Rc;

use ferrybench_memory::gdrcopy::Gdrcopy;
use ferrybench_memory::{self as memory, Buffer, Gpu, MemoryKind};
use itertools::Itertools;

use super::staged;
use crate::error::Result;
use crate::link::{Direction, Duplex, Link, Route};
use crate::pair::Pair;
use crate::protocols::copier::Shortcut;
use crate::protocols::pipeline::Legs;
use crate::settings::Settings;

const NAME: &str = "gdrcopy";

/// Proof that GDRCopy works on each rank that has device buffers, with this rank's library if it needs one.
pub(super) struct Libraries {
    ours: Option<Rc<Gdrcopy>>,
}

pub(super) fn connect(pair: &mut Pair, settings: &Settings) -> Result<Box<dyn Link>> {
    Libraries::open(pair, settings)?.connect(pair, settings)
}

impl Libraries {
    /// Loads and tests GDRCopy on each rank that has device buffers. Collective over the pair.
    pub(super) fn open(pair: &Pair, settings: &Settings) -> Result<Self> {
        pair.require_pinning(NAME)?;
        let open = |gpu: &Gpu| -> memory::Result<_> {
            let library = Gdrcopy::open(settings.gdrcopy_library.as_deref())?;
            // The library opens wherever the kernel module is loaded. Only a mapping shows that the GPU supports it.
            library.map(&Buffer::new(MemoryKind::Device, 1, Some(gpu))?)?;
            Ok(library)
        };
        Ok(Self { ours: pair.agree(pair.gpu.map(open).transpose())? })
    }

    pub(super) fn connect(self, pair: &mut Pair, settings: &Settings) -> Result<Box<dyn Link>> {
        let libraries = pair.gather(self.ours.as_ref().map(|library| library.describe()))?;
        pair.account.note(format!("short messages go by {}", libraries.iter().flatten().unique().join(" and ")));
        let is_stand_in = self.ours.as_ref().is_some_and(|library| library.is_stand_in());
        pair.account.stand_ins.extend(is_stand_in.then(|| "GDRCopy is a test library".into()));

        pair.account.heed("gdrcopy-limit", settings.gdrcopy_limits);
        let limits = Duplex { send: settings.gdrcopy_limits.read, receive: settings.gdrcopy_limits.write };
        let [here, there] = [pair.side(), 1 - pair.side()].map(|side| libraries[side].is_some());
        staged::with_legs(pair, settings, |staged, link| Legs {
            shortcut: self.ours.map(|library| Shortcut::new(library, limits)),
            route: Box::new(move |direction, len| {
                let (from_gpu, to_gpu) = if direction == Direction::Send { (here, there) } else { (there, here) };
                let (reads, writes) = (from_gpu && len <= limits.send, to_gpu && len <= limits.receive);
                let leg = |by_cpu, verb| format!("the {} {verb}", if by_cpu { "CPU" } else { "copy engine" });
                let legs = [from_gpu.then(|| leg(reads, "reads")), to_gpu.then(|| leg(writes, "writes"))];
                let mechanism = format!("{} device memory, over {link}", legs.into_iter().flatten().join(" and "));
                if reads || writes {
                    // GDRCopy's stores are not ordered with respect to a kernel that is already running.
                    Route {
                        transport: NAME,
                        mechanism,
                        reaches_running_kernels: !writes,
                        proven: false,
                        ..staged.clone()
                    }
                } else {
                    staged.clone()
                }
            }),
        })
    }
}

//! The `ipc` transport: `cuMemcpyAsync` directly between the ranks' buffers, mapped by CUDA IPC or as shared host
//! memory.

use ferrybench_memory::{Copies, Stream, Word};

use crate::error::Result;
use crate::link::Link;
use crate::pair::Pair;
use crate::protocols::direct::{Direct, Engine};
use crate::settings::Settings;

pub(super) fn connect(pair: &mut Pair, settings: &Settings) -> Result<Box<dyn Link>> {
    pair.require_mapping(DriverCopies::TRANSPORT)?;
    Ok(Box::new(Direct::<DriverCopies>::connect(pair, settings)?))
}

/// A backend that enqueues the copies on a CUDA stream, followed by a write of the completion counter.
pub(super) struct DriverCopies {
    stream: Stream,
    landed: Word,
    started: u64,
}

impl Engine for DriverCopies {
    const TRANSPORT: &str = "ipc";

    fn mechanism(_: &Pair) -> &'static str {
        "one cuMemcpyAsync a message"
    }

    fn new(pair: &Pair, landed: Word, _: Option<&Self>) -> Result<Self> {
        Ok(Self { stream: Stream::new(pair.gpu.expect("the driving rank has a GPU"))?, landed, started: 0 })
    }

    fn start(&mut self, copies: &Copies) -> Result<usize> {
        self.started += copies.count as u64;
        self.stream.copy(copies)?;
        self.stream.signal(&self.landed, self.started)?;
        Ok(copies.count)
    }
}

//! The `resident` transport: a persistent kernel copies directly between the ranks' buffers, mapped as for `ipc`.

use ferrybench_memory::{Copies, Mover, Word};

use crate::error::Result;
use crate::link::Link;
use crate::pair::{Gpus, Pair};
use crate::protocols::direct::{Direct, Engine};
use crate::settings::Settings;

pub(super) fn connect(pair: &mut Pair, settings: &Settings) -> Result<Box<dyn Link>> {
    pair.require_mapping(Mover::TRANSPORT)?;
    Ok(Box::new(Direct::<Mover>::connect(pair, settings)?))
}

impl Engine for Mover {
    const TRANSPORT: &str = "resident";
    const LIMITS: &[usize] = &Mover::LIMITS;

    fn mechanism(_: &Pair) -> &'static str {
        "a resident kernel"
    }

    fn twist(gpus: Gpus, len: usize, batch: usize) -> Option<&'static str> {
        (gpus == Gpus::One && Mover::carries(len, batch)).then_some(", with the message in its doorbell")
    }

    fn new(pair: &Pair, landed: Word, other: Option<&Self>) -> Result<Self> {
        let gpu = pair.gpu.expect("the driving rank has a GPU");
        match other.filter(|_| pair.gpus() == Gpus::Shared) {
            Some(other) => Ok(other.twin(landed)),
            None => Ok(Mover::new(gpu, landed, pair.gpus() == Gpus::One)?),
        }
    }

    #[inline]
    fn start(&mut self, copies: &Copies) -> Result<usize> {
        Ok(if Mover::start(self, copies)? { copies.count } else { 0 })
    }

    #[inline]
    fn tend(&mut self) -> Result<()> {
        Ok(Mover::tend(self)?)
    }

    fn pause(&mut self) -> Result<()> {
        Ok(Mover::pause(self)?)
    }
}

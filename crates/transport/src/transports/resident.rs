//! `resident`: our own kernels, over the same mappings as `ipc`.

use ferrybench_memory::{Copies, Mover, Word};

use crate::error::Result;
use crate::link::Link;
use crate::pair::Pair;
use crate::protocols::direct::{Direct, Engine};
use crate::settings::Settings;

pub(super) fn connect(pair: &mut Pair, settings: &Settings) -> Result<Box<dyn Link>> {
    pair.require_mapping(Mover::TRANSPORT)?;
    Ok(Box::new(Direct::<Mover>::connect(pair, settings)?))
}

impl Engine for Mover {
    const TRANSPORT: &str = "resident";

    fn mechanism(batch: usize) -> &'static str {
        if batch == 1 { "a resident kernel" } else { "one kernel launch a window" }
    }

    fn new(pair: &Pair, landed: Word) -> Result<Self> {
        Ok(Mover::new(pair.gpu.expect("the driving rank has a GPU"), landed)?)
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

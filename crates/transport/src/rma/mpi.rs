//! The [`RmaWindow`] of the user's MPI library.

use ferrybench_bindings::mpi::{OperationId, RmaArgs, SyncCall, Window, WindowMemory, World};
use ferrybench_bootstrap::Group;
use ferrybench_memory::Buffer;

use super::RmaWindow;
use crate::error::{Error, Result};

/// Creates a window of `size` bytes on each of the two ranks of `group`. If one rank cannot, both get
/// [`Error::Unsupported`], with `advice` after the reason. Collective.
pub fn expose_with_mpi(
    group: &Group,
    world: &'static World,
    memory: WindowMemory,
    size: usize,
    advice: &str,
) -> Result<impl RmaWindow + use<>> {
    let with_advice = |error| format!("{error}; {advice}");
    let window = Window::new(world, memory, size).map_err(with_advice);
    let mut window = group.agree_all(window).map_err(Error::from_collective)?;
    let populated = group.agree_all(window.memory().populate().map_err(with_advice));
    if let Err(error) = populated.map_err(Error::from_collective) {
        // Some libraries crash in `MPI_Finalize` if a window is left.
        if matches!(error, Error::Unsupported(_)) {
            window.free()?;
        }
        return Err(error);
    }
    window.exchange_addresses()?;
    Ok(window)
}

impl RmaWindow for Window {
    fn memory(&self) -> &Buffer {
        Window::memory(self)
    }

    fn prepare(&mut self, args: &RmaArgs) -> OperationId {
        Window::prepare(self, args)
    }

    #[inline(always)]
    fn issue(&self, operation: OperationId) -> Result<()> {
        Ok(Window::issue(self, operation)?)
    }

    #[inline(always)]
    fn synchronize(&self, call: SyncCall) -> Result<()> {
        Ok(Window::synchronize(self, call)?)
    }

    fn barrier(&self) -> Result<()> {
        Ok(self.world().barrier()?)
    }

    fn free(self) -> Result<()> {
        Ok(Window::free(self)?)
    }
}

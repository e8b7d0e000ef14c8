//! The [`Communicator`] of the user's MPI library.

use ferrybench_bindings::mpi::{CollectiveArgs, PreparedCollective, World};
use ferrybench_bootstrap::Group;
use ferrybench_memory::{Gpu, MemoryKind};

use super::{Communicator, Operation};
use crate::error::{Error, Result};
use crate::path_info::PathInfo;
use crate::transports::mpi::select_library;

/// Returns the MPI library for calls on all ranks of `group`, whose buffers are in `memory` on `gpu`, and describes it in
/// `path_info`. If one rank cannot use it, all get [`Error::Unsupported`]. Collective.
pub fn open_mpi(
    group: &Group,
    memory: MemoryKind,
    gpu: Option<&Gpu>,
    path_info: &mut PathInfo,
) -> Result<&'static World> {
    group.agree_all(select_library(gpu, memory == MemoryKind::Device, path_info)).map_err(Error::from_collective)
}

impl Communicator for &'static World {
    fn prepare(&self, args: &CollectiveArgs) -> Result<Box<dyn Operation>> {
        Ok(Box::new(PreparedCollective::new(self, args)?))
    }

    fn barrier(&self) -> Result<()> {
        Ok(World::barrier(self)?)
    }
}

impl Operation for PreparedCollective {
    fn start(&mut self) -> Result<()> {
        Ok(PreparedCollective::start(self)?)
    }

    fn test(&mut self) -> Result<()> {
        Ok(PreparedCollective::test(self)?)
    }

    fn wait(&mut self) -> Result<()> {
        Ok(PreparedCollective::wait(self)?)
    }
}

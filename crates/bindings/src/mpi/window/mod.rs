//! A window for remote memory access (RMA) between the two ranks of `MPI_COMM_WORLD`: its creation and its release.

/// Calls an MPI function on behalf of a window, under the watchdog.
macro_rules! call {
    ($world:expr, $function:ident($($argument:expr),*)) => {{
        let call = const { &crate::mpi::calls::mpi(stringify!($function), crate::watch::CallRole::Communicate) };
        match crate::watch::track_call(call, || ($world.functions.$function)($($argument),*)) {
            0 => Ok(()),
            status => Err($world.rma_error(call, status)),
        }
    }};
}

mod operations;
mod synchronization;

use std::ffi::c_int;
use std::mem::ManuallyDrop;

use ferrybench_memory::{Buffer, Error, Result};

use self::operations::Prepared;
pub use self::operations::{OperationId, RmaArgs, RmaCall};
pub use self::synchronization::{LockType, SyncCall};
use super::abi::{Handle, Handles};
use super::world::{World, require_main_thread};
use crate::watch::{Call, track_call};

/// The function that creates a window.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "lowercase")]
pub enum WindowCreation {
    /// `MPI_Win_create`, which exposes the caller's memory.
    Create,
    /// `MPI_Win_allocate`, in which the library allocates host memory.
    #[default]
    Allocate,
    /// `MPI_Win_create_dynamic`, followed by `MPI_Win_attach` with the caller's memory.
    Dynamic,
}

/// The memory of a window, for each kind of [`WindowCreation`].
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub enum WindowMemory<'a> {
    Create(&'a Buffer),
    Allocate,
    Dynamic(&'a Buffer),
}

/// One rank's handle to a window, in which both ranks expose the same number of bytes.
///
/// Only [`free`](Self::free) releases it, because that is collective. Dropping it leaks the window and its buffers.
pub struct Window {
    world: &'static World,
    handle: Handle,
    size: usize,
    creation: WindowCreation,
    peer: c_int,
    /// The `MPI_Group` that holds only the other rank.
    peer_group: Handle,
    /// The displacements of the first byte of this rank's memory and of the other rank's.
    base: isize,
    peer_base: isize,
    operations: Vec<Prepared>,
    /// The exposed memory, followed by the buffers that `operations` points to. They are not `Send`, so the window stays
    /// on the thread that created it.
    buffers: ManuallyDrop<Vec<Buffer>>,
}

impl Window {
    /// Creates a window of the first `size` bytes of `memory`. If the library fails to, the error is
    /// [`Error::Unavailable`]. Panics unless there are two ranks. Collective.
    pub fn new(world: &'static World, memory: WindowMemory, size: usize) -> Result<Self> {
        assert_eq!(world.size, 2, "a window is between two ranks");
        require_main_thread();
        Self::create(world, memory, size).map_err(|error| {
            Error::Unavailable(format!("{} cannot create a window of {size} bytes: {error}", world.library.version))
        })
    }

    fn create(world: &'static World, memory: WindowMemory, size: usize) -> Result<Self> {
        let Handles { world: comm, info_null, errors_return, .. } = world.handles;
        let (mut handle, mut base, mut all, mut peer_group) = (0, 0, 0, 0);
        let (bytes, peer) = (size as isize, 1 - world.rank as c_int);
        let hold = |buffer: &Buffer| (ManuallyDrop::new(vec![buffer.clone()]), buffer.range(0, size).address());
        // SAFETY: the handles belong to this library, and the pointers refer to local variables. The exposed range is
        // inside its buffer, which is held until the window has been freed. `free` lets the library release the memory
        // that it has allocated only when no other handle to it is left.
        unsafe {
            let (creation, buffers) = match memory {
                WindowMemory::Create(buffer) => {
                    let (buffers, address) = hold(buffer);
                    call!(world, MPI_Win_create(address, bytes, 1, info_null, comm, &mut handle))?;
                    (WindowCreation::Create, buffers)
                }
                WindowMemory::Allocate => {
                    let mut address = 0;
                    call!(world, MPI_Win_allocate(bytes, 1, info_null, comm, &mut address, &mut handle))?;
                    (WindowCreation::Allocate, hold(&Buffer::from_library(address, size)).0)
                }
                WindowMemory::Dynamic(buffer) => {
                    call!(world, MPI_Win_create_dynamic(info_null, comm, &mut handle))?;
                    (WindowCreation::Dynamic, hold(buffer).0)
                }
            };
            call!(world, MPI_Win_set_errhandler(handle, errors_return))?;
            if creation == WindowCreation::Dynamic {
                let address = buffers[0].base_address();
                call!(world, MPI_Win_attach(handle, address, bytes))?;
                call!(world, MPI_Get_address(address, &mut base))?;
            }
            call!(world, MPI_Comm_group(comm, &mut all))?;
            call!(world, MPI_Group_incl(all, 1, &peer, &mut peer_group))?;
            call!(world, MPI_Group_free(&mut all))?;
            let operations = Vec::new();
            Ok(Self { world, handle, size, creation, peer, peer_group, base, peer_base: 0, operations, buffers })
        }
    }

    /// Tells the other rank where the memory of a dynamic window is. Both ranks must call this once they have their
    /// windows, and before they prepare an operation. Collective.
    pub fn exchange_addresses(&mut self) -> Result<()> {
        if self.creation != WindowCreation::Dynamic {
            return Ok(());
        }
        let (own, mut both) = (self.base.to_ne_bytes(), [[0; size_of::<isize>()]; 2]);
        let (Handles { world: comm, char, .. }, count) = (self.world.handles, own.len() as c_int);
        // SAFETY: `own` holds `count` bytes, and `both` holds that many for each of the two ranks.
        unsafe {
            call!(self.world, MPI_Allgather(own.as_ptr(), count, char, both.as_mut_ptr().cast(), count, char, comm))?
        };
        self.peer_base = isize::from_ne_bytes(both[self.peer as usize]);
        Ok(())
    }

    /// Returns the buffer that starts with this rank's part of the window.
    pub fn memory(&self) -> &Buffer {
        &self.buffers[0]
    }

    /// Returns the library that the window belongs to.
    pub fn world(&self) -> &'static World {
        self.world
    }

    /// Frees the window, on which no epoch may be open. Panics if the library has allocated its memory, and a clone of
    /// that buffer still exists. Collective.
    pub fn free(mut self) -> Result<()> {
        let is_in_use = self.creation == WindowCreation::Allocate && self.memory().has_clones();
        assert!(!is_in_use, "the memory of a window is in use while it is freed");
        // SAFETY: the handles are live, and `self` is consumed, so neither they nor the library's memory are used again.
        unsafe {
            if self.creation == WindowCreation::Dynamic {
                // The other rank may access the memory until it gets here.
                self.world.barrier()?;
                call!(self.world, MPI_Win_detach(self.handle, self.memory().base_address()))?;
            }
            call!(self.world, MPI_Group_free(&mut self.peer_group))?;
            call!(self.world, MPI_Win_free(&mut self.handle))?;
        }
        drop(ManuallyDrop::into_inner(self.buffers));
        Ok(())
    }
}

impl World {
    /// Describes the failure of a call on a window. It is [`Error::Unavailable`] if the library declined the call.
    #[cold]
    fn rma_error(&self, call: &'static Call, status: c_int) -> Error {
        let (error, mut class) = (self.error_from_status(call, status), 0);
        // SAFETY: the pointer refers to a local variable.
        track_call(call, || unsafe { (self.functions.MPI_Error_class)(status, &mut class) });
        if self.handles.unsupported_classes.contains(&class) {
            return Error::Unavailable(format!("{} does not support this call: {error}", self.library.version));
        }
        error
    }
}

//! The interface through which the one-sided benchmarks call the user's library for remote memory access (RMA).

mod mpi;

pub use ferrybench_bindings::mpi::{LockType, OperationId, RmaArgs, RmaCall, SyncCall, WindowCreation, WindowMemory};
use ferrybench_memory::Buffer;

pub use self::mpi::expose_with_mpi;
use crate::error::Result;

/// Memory that each of two ranks has exposed to the other. It is not a window in the sense of `-W`, which is a number
/// of messages.
pub trait RmaWindow {
    /// Returns the buffer that starts with this rank's part of the window.
    fn memory(&self) -> &Buffer;

    /// Prepares a series of operations on the other rank's part, without communicating.
    fn prepare(&mut self, args: &RmaArgs) -> OperationId;

    /// Issues a prepared series of operations, which a later synchronization call completes.
    fn issue(&self, operation: OperationId) -> Result<()>;

    /// Makes a synchronization call.
    fn synchronize(&self, call: SyncCall) -> Result<()>;

    /// Waits in the library's own barrier, in which it makes progress on the other rank's operations. Collective.
    fn barrier(&self) -> Result<()>;

    /// Frees the window. Without this call, it is leaked with its buffers. Collective.
    fn free(self) -> Result<()>;
}

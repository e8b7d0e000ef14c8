//! The calls that open, close and complete the epochs of a window.

use std::ffi::c_int;

use ferrybench_memory::Result;

use super::Window;

/// The kind of lock that `MPI_Win_lock` takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum LockType {
    Shared,
    Exclusive,
}

/// A synchronization call, by its name after `MPI_Win_`. Its target or its group is the other rank, and it makes no
/// assertion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum SyncCall {
    Lock(LockType),
    Unlock,
    /// A shared `MPI_Win_lock` of the caller's own memory.
    LockOwn,
    /// The `MPI_Win_unlock` that follows it.
    UnlockOwn,
    LockAll,
    UnlockAll,
    Flush,
    FlushLocal,
    Sync,
    Fence,
    Post,
    Start,
    Complete,
    Wait,
}

impl Window {
    /// Makes a synchronization call.
    #[inline(always)]
    pub fn synchronize(&self, call: SyncCall) -> Result<()> {
        let Self { world, handle, peer, peer_group, .. } = *self;
        let (own, handles) = (world.rank as c_int, &world.handles);
        // SAFETY: the handles are live, and the calls take no pointers.
        unsafe {
            match call {
                SyncCall::Lock(LockType::Shared) => call!(world, MPI_Win_lock(handles.lock_shared, peer, 0, handle)),
                SyncCall::Lock(LockType::Exclusive) => {
                    call!(world, MPI_Win_lock(handles.lock_exclusive, peer, 0, handle))
                }
                SyncCall::Unlock => call!(world, MPI_Win_unlock(peer, handle)),
                SyncCall::LockOwn => call!(world, MPI_Win_lock(handles.lock_shared, own, 0, handle)),
                SyncCall::UnlockOwn => call!(world, MPI_Win_unlock(own, handle)),
                SyncCall::LockAll => call!(world, MPI_Win_lock_all(0, handle)),
                SyncCall::UnlockAll => call!(world, MPI_Win_unlock_all(handle)),
                SyncCall::Flush => call!(world, MPI_Win_flush(peer, handle)),
                SyncCall::FlushLocal => call!(world, MPI_Win_flush_local(peer, handle)),
                SyncCall::Sync => call!(world, MPI_Win_sync(handle)),
                SyncCall::Fence => call!(world, MPI_Win_fence(0, handle)),
                SyncCall::Post => call!(world, MPI_Win_post(peer_group, 0, handle)),
                SyncCall::Start => call!(world, MPI_Win_start(peer_group, 0, handle)),
                SyncCall::Complete => call!(world, MPI_Win_complete(handle)),
                SyncCall::Wait => call!(world, MPI_Win_wait(handle)),
            }
        }
    }
}

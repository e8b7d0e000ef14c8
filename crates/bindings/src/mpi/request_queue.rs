//! Point-to-point messages in one direction between this rank and a peer, with the same MPI calls that OSU makes.

use std::ffi::c_int;
use std::mem;

use ferrybench_memory::{Buffer, Error, Result};

use super::abi::{Handle, Handles, Status};
use super::calls;
use super::datatype::Datatype;
use super::world::{World, require_main_thread};
use crate::watch;

/// The tag of every message. MPI delivers messages with the same source and tag in order.
const TAG: c_int = 1;

/// Either the sends to one peer or the receives from it, with their outstanding MPI requests.
pub struct RequestQueue {
    world: &'static World,
    peer: c_int,
    sends: bool,
    /// The handle of the datatype, and the base-2 logarithm of its size in bytes.
    datatype: (Handle, u32),
    /// Storage for the `MPI_Request` array, in the library's layout. The requests in `first..end` are outstanding.
    requests: Vec<Handle>,
    first: usize,
    end: usize,
    statuses: Vec<Status>,
    /// The address, count and datatype of each message that has been prepared and not yet started.
    prepared: Vec<(u64, c_int, Handle)>,
    /// Handles that keep alive the buffers of the prepared and outstanding messages.
    held_buffers: Vec<Buffer>,
}

impl RequestQueue {
    /// Creates a queue of sends to `peer` if `sends` is true, and of receives otherwise. A message whose length is not
    /// a multiple of the size of `datatype`, such as an acknowledgement, is sent as `MPI_CHAR`.
    pub fn new(world: &'static World, peer: usize, sends: bool, datatype: Datatype) -> Self {
        // A queue holds buffers, which are not `Send`, so it stays on this thread.
        require_main_thread();
        Self {
            world,
            peer: peer as c_int,
            sends,
            datatype: (datatype.handle(&world.handles), datatype.bytes().ilog2()),
            requests: Vec::new(),
            first: 0,
            end: 0,
            statuses: vec![Status::default()],
            prepared: Vec::new(),
            held_buffers: Vec::new(),
        }
    }

    /// Returns the number of messages that have been started and not yet waited for.
    #[inline]
    pub fn outstanding(&self) -> usize {
        self.end - self.first
    }

    /// Returns a closure that calls `MPI_Send` or `MPI_Recv`. The arguments are computed in advance, so that no work
    /// remains between two such calls in a timed loop.
    #[inline(always)]
    pub fn prepare_blocking<'a>(
        &'a mut self,
        buffer: &'a Buffer,
        offset: usize,
        len: usize,
    ) -> Result<impl FnOnce() -> Result<()>> {
        let (address, (count, datatype)) = (buffer.range(offset, len).address(), self.count_and_datatype(len)?);
        let (world, peer, sends, status) = (self.world, self.peer, self.sends, self.statuses.as_mut_ptr());
        let (mpi, comm) = (&world.functions, world.handles.world);
        Ok(
            #[inline(always)]
            move || match sends {
                true => {
                    // SAFETY: the range is inside the buffer, which outlives the call.
                    world.call(calls::SEND, || unsafe { (mpi.MPI_Send)(address, count, datatype, peer, TAG, comm) })
                }
                // SAFETY: the range is inside the buffer, which outlives the call, and `statuses` is never empty.
                false => world
                    .call(calls::RECV, || unsafe { (mpi.MPI_Recv)(address, count, datatype, peer, TAG, comm, status) }),
            },
        )
    }

    /// Prepares one message of `len` bytes at each offset, so that [`start`](Self::start) only has to call MPI.
    #[inline]
    pub fn prepare(
        &mut self,
        buffer: &Buffer,
        offsets: impl ExactSizeIterator<Item = usize>,
        len: usize,
    ) -> Result<()> {
        let (count, datatype) = self.count_and_datatype(len)?;
        if self.held_buffers.last().is_none_or(|last| last.base_address() != buffer.base_address()) {
            self.held_buffers.push(buffer.clone());
        }
        let capacity = self.end + self.prepared.len() + offsets.len();
        if capacity > self.requests.len() {
            self.requests.resize(capacity, 0);
            self.statuses.resize(capacity, Status::default());
        }
        for offset in offsets {
            self.prepared.push((buffer.range(offset, len).address(), count, datatype));
        }
        Ok(())
    }

    /// Calls `MPI_Isend` or `MPI_Irecv` for each prepared message. The loop must do no more work than OSU's, because a
    /// library needs only a few hundred instructions for a short message, so any extra work would show in the result.
    #[inline(always)]
    pub fn start(&mut self) -> Result<()> {
        let (world, peer, mut request) = (self.world, self.peer, self.request(self.end));
        let (Handles { world: comm, handle_bytes, .. }, mpi) = (world.handles, &world.functions);
        let (call, start) = if self.sends { (calls::ISEND, mpi.MPI_Isend) } else { (calls::IRECV, mpi.MPI_Irecv) };
        watch::track_call(call, || {
            for (address, count, datatype) in self.prepared.drain(..) {
                // SAFETY: the range is inside a buffer that is held until the request completes, and `prepare` has
                // allocated storage for the request.
                match unsafe { start(address, count, datatype, peer, TAG, comm, request) } {
                    0 => (self.end, request) = (self.end + 1, request.wrapping_add(handle_bytes)),
                    status => return Err(world.error_from_status(call, status)),
                }
            }
            Ok(())
        })
    }

    /// Waits for the oldest `count` outstanding messages with `MPI_Waitall`.
    #[inline(always)]
    pub fn wait(&mut self, count: usize) -> Result<()> {
        assert!(count <= self.outstanding(), "only a message that has started can be waited for");
        let (world, requests, statuses) = (self.world, self.request(self.first), self.statuses.as_mut_ptr());
        // SAFETY: at least `count` requests are outstanding, and there is a status for each.
        world.call(calls::WAITALL, || unsafe { (world.functions.MPI_Waitall)(count as c_int, requests, statuses) })?;
        self.first += count;
        if self.first == self.end && self.prepared.is_empty() {
            (self.first, self.end) = (0, 0);
            self.held_buffers.clear();
        }
        Ok(())
    }

    /// Counts the outstanding messages that are complete, from the oldest up to the first incomplete one.
    /// [`wait`](Self::wait) for that many does not block.
    pub fn count_complete(&mut self) -> Result<usize> {
        for index in self.first..self.end {
            let (world, request, mut flag, mut status) = (self.world, self.request(index), 0, Status::default());
            // SAFETY: the request is live, and is read as the type that the library wrote.
            world.call(calls::REQUEST_GET_STATUS, || unsafe {
                let is_int = world.handles.handle_bytes == size_of::<c_int>();
                let request = if is_int { *request.cast::<c_int>() as Handle } else { *request.cast() };
                (world.functions.MPI_Request_get_status)(request, &mut flag, &mut status)
            })?;
            if flag == 0 {
                return Ok(index - self.first);
            }
        }
        Ok(self.outstanding())
    }

    #[inline(always)]
    fn request(&mut self, index: usize) -> *mut u8 {
        self.requests.as_mut_ptr().cast::<u8>().wrapping_add(index * self.world.handles.handle_bytes)
    }

    /// Returns the element count and the datatype for a message of `len` bytes.
    #[inline(always)]
    fn count_and_datatype(&self, len: usize) -> Result<(c_int, Handle)> {
        let is_whole = len.trailing_zeros() >= self.datatype.1;
        let (handle, power) = if is_whole { self.datatype } else { (self.world.handles.char, 0) };
        Ok((c_int::try_from(len >> power).map_err(|_| too_long(len))?, handle))
    }
}

#[cold]
fn too_long(len: usize) -> Error {
    Error::Unavailable(format!("a message of {len} bytes exceeds MPI's maximum element count"))
}

impl Drop for RequestQueue {
    /// Leaks the buffers of outstanding messages, because the library may still access them.
    fn drop(&mut self) {
        self.held_buffers.drain(..).for_each(mem::forget);
    }
}

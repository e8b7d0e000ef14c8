//! The operations that read and write the other rank's part of a window. Those that accumulate use `MPI_SUM`.

use std::ffi::c_int;

use ferrybench_memory::{Buffer, Result};

use super::Window;
use crate::mpi::abi::Handle;
use crate::mpi::datatype::Datatype;

/// A one-sided operation, by the name of its function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum RmaCall {
    Put,
    Get,
    Accumulate,
    GetAccumulate,
    FetchAndOp,
    CompareAndSwap,
}

/// The arguments of a series of operations on consecutive slots.
#[derive(Clone, Copy)]
pub struct RmaArgs<'a> {
    /// The operation.
    pub call: RmaCall,
    /// The type of the elements.
    pub datatype: Datatype,
    /// The number of elements of one operation. It must be 1 for a function that takes no count.
    pub count: usize,
    /// The number of operations. Each starts where the previous one ends, in every buffer and in the window.
    pub slots: usize,
    /// The allocation that holds the origin, result and compare buffers.
    pub local: &'a Buffer,
    /// The offset of the origin buffer in `local`.
    pub origin: usize,
    /// The offset of the result buffer, if the operation has one.
    pub result: usize,
    /// The offset of the compare buffer, if the operation has one.
    pub compare: usize,
    /// The offset in the other rank's part of the window.
    pub target: usize,
}

/// Identifies a prepared series of operations within its window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OperationId(usize);

/// A series of operations whose arguments are ready, so that issuing it costs no more than in a C program.
pub(super) struct Prepared {
    call: RmaCall,
    datatype: Handle,
    count: c_int,
    slots: u64,
    slot_bytes: u64,
    origin: u64,
    result: u64,
    compare: u64,
    target: isize,
}

impl RmaCall {
    /// Returns whether the operation has a result buffer, which receives the previous contents of the target.
    pub const fn has_result(self) -> bool {
        matches!(self, Self::GetAccumulate | Self::FetchAndOp | Self::CompareAndSwap)
    }

    /// Returns whether the operation always works on one element.
    pub const fn is_single_element(self) -> bool {
        matches!(self, Self::FetchAndOp | Self::CompareAndSwap)
    }

    /// Returns whether the operation adds the origin buffer to the target.
    pub const fn is_sum(self) -> bool {
        matches!(self, Self::Accumulate | Self::GetAccumulate | Self::FetchAndOp)
    }
}

impl Window {
    /// Prepares a series of operations without communicating. Panics unless it fits in the buffers and in the window.
    pub fn prepare(&mut self, args: &RmaArgs) -> OperationId {
        let RmaArgs { call, datatype, count, slots, local, .. } = *args;
        let slot_bytes = count.saturating_mul(datatype.bytes());
        let len = slot_bytes.saturating_mul(slots);
        assert!(count == 1 || !call.is_single_element(), "{call:?} works on one element");
        assert!(args.target.saturating_add(len) <= self.size, "a range lies outside its window");
        let address = |offset, is_used| if is_used { local.range(offset, len).address() } else { 0 };
        self.operations.push(Prepared {
            call,
            datatype: datatype.handle(&self.world.handles),
            count: count.try_into().expect("a count that fits in an int"),
            slots: slots as u64,
            slot_bytes: slot_bytes as u64,
            origin: address(args.origin, true),
            result: address(args.result, call.has_result()),
            compare: address(args.compare, call == RmaCall::CompareAndSwap),
            target: self.peer_base + args.target as isize,
        });
        self.buffers.push(local.clone());
        OperationId(self.operations.len() - 1)
    }

    /// Issues a prepared series of operations, which a later synchronization call completes.
    #[inline(always)]
    pub fn issue(&self, id: OperationId) -> Result<()> {
        let Prepared { call, datatype, count, slots, slot_bytes, origin, result, compare, target } =
            self.operations[id.0];
        let (Self { world, handle, peer, .. }, sum) = (self, self.world.handles.sum);
        let (handle, peer) = (*handle, *peer);
        // Each function has a loop of its own, because a branch for each operation would show in the rate of small puts.
        macro_rules! for_each_slot {
            ($at:ident => $($call:tt)*) => {
                for slot in 0..slots {
                    let $at = slot * slot_bytes;
                    // SAFETY: `prepare` has checked the ranges, and the window holds their buffers until it is freed.
                    unsafe { call!(world, $($call)*) }?;
                }
            };
        }
        match call {
            RmaCall::Put => for_each_slot!(at =>
                MPI_Put(origin + at, count, datatype, peer, target + at as isize, count, datatype, handle)),
            RmaCall::Get => for_each_slot!(at =>
                MPI_Get(origin + at, count, datatype, peer, target + at as isize, count, datatype, handle)),
            RmaCall::Accumulate => for_each_slot!(at =>
                MPI_Accumulate(origin + at, count, datatype, peer, target + at as isize, count, datatype, sum, handle)),
            RmaCall::GetAccumulate => for_each_slot!(at => MPI_Get_accumulate(
                origin + at, count, datatype, result + at, count, datatype,
                peer, target + at as isize, count, datatype, sum, handle
            )),
            RmaCall::FetchAndOp => for_each_slot!(at =>
                MPI_Fetch_and_op(origin + at, result + at, datatype, peer, target + at as isize, sum, handle)),
            RmaCall::CompareAndSwap => for_each_slot!(at => MPI_Compare_and_swap(
                origin + at, compare + at, result + at, datatype, peer, target + at as isize, handle
            )),
        }
        Ok(())
    }
}

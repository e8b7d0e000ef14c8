//! Describes the MPI functions for the watchdog thread, which names the call in which a rank hung or crashed.

use crate::watch::{Call, CallRole};

pub(super) const fn mpi(name: &'static str, role: CallRole) -> Call {
    Call { library: "MPI", name, role }
}

pub(super) const INIT: &Call = &mpi("MPI_Init", CallRole::Init);
pub(super) const COMM_SET_ERRHANDLER: &Call = &mpi("MPI_Comm_set_errhandler", CallRole::Init);
pub(super) const COMM_RANK: &Call = &mpi("MPI_Comm_rank", CallRole::Init);
pub(super) const COMM_SIZE: &Call = &mpi("MPI_Comm_size", CallRole::Init);
pub(super) const FINALIZE: &Call = &mpi("MPI_Finalize", CallRole::Finalize);
pub(super) const ABORT: &Call = &mpi("MPI_Abort", CallRole::Abort);
pub(super) const ALLGATHER: &Call = &mpi("MPI_Allgather", CallRole::Communicate);
pub(super) const BARRIER: &Call = &mpi("MPI_Barrier", CallRole::Communicate);
pub(super) const SEND: &Call = &mpi("MPI_Send", CallRole::Communicate);
pub(super) const RECV: &Call = &mpi("MPI_Recv", CallRole::Communicate);
pub(super) const ISEND: &Call = &mpi("MPI_Isend", CallRole::Communicate);
pub(super) const IRECV: &Call = &mpi("MPI_Irecv", CallRole::Communicate);
pub(super) const TEST: &Call = &mpi("MPI_Test", CallRole::Communicate);
pub(super) const WAIT: &Call = &mpi("MPI_Wait", CallRole::Communicate);
pub(super) const WAITALL: &Call = &mpi("MPI_Waitall", CallRole::Communicate);
pub(super) const IPROBE: &Call = &mpi("MPI_Iprobe", CallRole::Communicate);
pub(super) const REQUEST_GET_STATUS: &Call = &mpi("MPI_Request_get_status", CallRole::Communicate);

//! Starts or connects the ranks of a run, and gives them a control channel whose waits have timeouts.
//!
//! [`BootstrapConfig::connect`] joins ranks that a launcher or the user started, and [`Group::start`] starts them as
//! child processes. Both produce a [`Group`], which carries control messages, collectives and aborts. Benchmark data
//! never goes through it.
//!
//! The `unsafe` code here is for PMI, PMIx, inherited sockets and the credentials of a socket.
//!
//! Internal to the ferrybench programs: not a stable interface.

mod addresses;
mod channel;
mod children;
mod connect;
mod error;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod group;
mod handshake;
mod identity;
mod launcher;
mod rank_names;
mod stopwatch;

pub use children::{ChildRanks, wait_with_timeout};
pub use connect::{BootstrapConfig, ManualRole, TOKEN_VARIABLE};
pub use error::{Error, Result};
pub use group::{AbortMonitor, Backoff, Group, ROLL_CALL_TIME, allow_for_roll_calls, control_polls, set_progress_hook};
pub use handshake::Token;
pub use identity::is_child_rank;
pub use launcher::{
    LauncherAbort, MpiRuntime, PmiRelay, abort_through_pmi, check_world_size, drain_output, launcher_has_mpi,
    launcher_local_rank, launcher_rank, launcher_size, may_be_only_rank, mpi_library_candidates, mpi_required_message,
    srun_advice, why_connect_through_mpi,
};
pub use rank_names::rank_name;

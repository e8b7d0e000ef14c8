//! Starts or connects the ranks of a run, and gives them a control channel whose waits have timeouts.
//!
//! [`BootstrapConfig::connect`] joins ranks that a launcher or the user started, and [`Group::start`] starts them as
//! child processes. Both produce a [`Group`], which carries control messages, collectives and aborts. Benchmark data
//! never goes through it.
//!
//! Internal to the ferrybench programs: not a stable interface.

mod channel;
mod children;
mod door;
mod error;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod group;
mod launcher;
mod meeting;
mod seat;
mod secret;
mod sockets;
mod stopwatch;
mod wait;

pub use children::wait_at_most;
pub use door::Token;
pub use error::{Error, Result};
pub use group::{Group, Lookout};
pub use launcher::{
    Mpi, PmiRelay, abort_through_pmi, await_output_read, launcher_has_mpi, launcher_local_rank, launcher_rank,
    launcher_size, mpi_libraries, refusal_without_mpi, require_belonging, srun_advice,
};
pub use meeting::{Meeting, Shell, TOKEN_VARIABLE};
pub use seat::has_inherited_seat;
pub use wait::Wait;

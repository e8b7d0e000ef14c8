//! The view of [`crate::watch`] for a watchdog that knows only MPI.

use crate::watch::CallRole;
pub use crate::watch::{exit_now, has_aborted, has_device_memory, report_abort, set_device_memory, termination};

/// An MPI function. It is displayed without the `MPI_` prefix.
#[derive(Clone, Copy, PartialEq, Eq, strum::Display)]
#[allow(missing_docs)]
pub enum MpiCall {
    Init,
    Finalize,
    Abort,
    #[strum(to_string = "{0}")]
    Other(&'static str),
}

/// Works like [`crate::watch::current_call`].
pub fn current_call() -> Option<(MpiCall, u64)> {
    let (call, number) = crate::watch::current_call()?;
    let call = match call.role {
        CallRole::Init => MpiCall::Init,
        CallRole::Finalize => MpiCall::Finalize,
        CallRole::Abort => MpiCall::Abort,
        CallRole::Communicate => MpiCall::Other(call.name.trim_start_matches("MPI_")),
    };
    Some((call, number))
}

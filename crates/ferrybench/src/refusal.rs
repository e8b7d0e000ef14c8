//! Prints help and usage errors once per job, however many ranks a launcher has started.

use std::time::Duration;

use ferrybench_ranks::{Meeting, launcher_rank};

use crate::failure::usage_cause;
use crate::shells::{self, Shells};

/// How long a rank with a usage error tries to connect to the other ranks in order to notify them.
const BRIEF: Duration = Duration::from_secs(5);

/// Works like [`report`], for a usage error that was found after clap had parsed the options.
pub(crate) fn decline_for(why: &str) -> u8 {
    decline(&clap::Error::raw(clap::error::ErrorKind::InvalidValue, format!("{why}\n")))
}

/// Prints help or a usage error, and returns the exit code. A rank other than rank 0 prints the error only if it cannot
/// reach rank 0.
pub(crate) fn decline(error: &clap::Error) -> u8 {
    let (rank, code) = (launcher_rank(), error.exit_code() as u8);
    let print = || _ = error.print();
    let print_late = || rank.into_iter().filter(|&rank| rank > 0).for_each(|_| print());
    if rank.is_none_or(|rank| rank == 0) {
        print();
    }
    if rank.is_none() || code == 0 {
        return code;
    }
    // The other ranks may have valid command lines and be waiting for this rank, so connect and abort them.
    let on_failure = &|_: &ferrybench_ranks::Error| {
        print_late();
        code
    };
    let token = Shells::default().token();
    match (Meeting { shell: None, token, timeout: BRIEF, on_listening: &shells::invite, on_failure }).hold() {
        Ok(Some(group)) => {
            group.refuse(&usage_cause(error));
            group.leave(code, print_late)
        }
        _ => code,
    }
}

//! Help and usage errors, printed once however many ranks a launcher has started.

use std::time::Duration;

use ferrybench_ranks::{Meeting, launcher_rank};

use crate::failure::usage_cause;
use crate::shells::{self, Shells};

/// How long a rank with a bad command line waits to tell the others.
const BRIEF: Duration = Duration::from_secs(5);

/// The same as [`decline`], for what is wrong with options that could each be read.
pub(crate) fn decline_for(why: &str) -> u8 {
    decline(&clap::Error::raw(clap::error::ErrorKind::InvalidValue, format!("{why}\n")))
}

/// Prints help or a usage error, once for all the ranks of a launcher, and returns the exit code.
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
    // The others may have good command lines, and be waiting for this rank.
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

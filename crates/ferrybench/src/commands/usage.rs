//! Prints help and usage errors once per job, however many ranks a launcher has started.

use std::time::Duration;

use ferrybench_bootstrap::{BootstrapConfig, launcher_rank};

use crate::child::event;
use crate::cli::manual_launch::{self, ManualLaunchArgs};
use crate::shutdown::Failure;
use crate::shutdown::failure::usage_error_line;

/// How long a rank with a usage error tries to connect to the other ranks in order to notify them.
const NOTIFY_TIMEOUT: Duration = Duration::from_secs(5);

/// Works like [`report`], for a usage error that was found after clap had parsed the options.
pub(crate) fn report_message(why: &str) -> u8 {
    report(&clap::Error::raw(clap::error::ErrorKind::InvalidValue, format!("{why}\n")))
}

/// Prints help or a usage error, and returns the exit code. A rank other than rank 0 prints the error only if it cannot
/// reach rank 0.
pub(crate) fn report(error: &clap::Error) -> u8 {
    if error.use_stderr() {
        event::send_failure(&Failure::usage(usage_error_line(error)));
    }
    let (rank, code) = (launcher_rank(), error.exit_code() as u8);
    let print = || _ = error.print();
    let print_unless_root = || rank.into_iter().filter(|&rank| rank > 0).for_each(|_| print());
    if rank.is_none_or(|rank| rank == 0) {
        print();
    }
    if rank.is_none() || code == 0 {
        return code;
    }
    // The other ranks may have valid command lines and be waiting for this rank, so connect and abort them.
    let on_failure = &|_: &ferrybench_bootstrap::Error| {
        print_unless_root();
        code
    };
    let token = ManualLaunchArgs::default().token();
    match (BootstrapConfig {
        manual_role: None,
        token,
        timeout: NOTIFY_TIMEOUT,
        on_listening: &manual_launch::print_connect_command,
        on_failure,
    })
    .connect()
    {
        Ok(Some(group)) => {
            group.abort_with_usage_error(&usage_error_line(error));
            group.finalize(code, print_unless_root)
        }
        _ => code,
    }
}

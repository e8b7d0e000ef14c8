//! How a process ends: exit codes and failures, signal handling, and the hooks that save results on the way out.

pub(crate) mod failure;
pub(crate) mod hooks;
pub(crate) mod signals;

pub(crate) use self::failure::{Exit, Failure, note, report_outcome, warn};
pub(crate) use self::hooks::{ShutdownHook, lock};
pub(crate) use self::signals::ChildGuard;

//! Runs work in child processes, so that each run starts from a clean state and a crash or hang loses only that run.
//!
//! A [`Supervisor`] starts two kinds of children, and both send it their results and failures as [events](event):
//!
//! - A *child run* is an ordinary command line such as `ferry bw`. It prints its table on standard output, so its
//!   events go to an in-memory file, the [journal].
//! - A *worker* (of `ferry verify`, `ferry doctor` or `ferry conformance`) gets an encoded request as its argument. It
//!   sends its events on standard output, because it may run under a launcher such as `mpirun`, which forwards no
//!   other files.

pub(crate) mod event;
pub(crate) mod journal;
mod monitor;
mod outcome;
pub(crate) mod pair;
pub(crate) mod respawn;
mod supervisor;

pub(crate) use self::outcome::ChildOutcome;
pub(crate) use self::supervisor::{EXTRA_TIMEOUT, Supervisor};

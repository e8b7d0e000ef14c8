//! Runs work in child processes, so that each run starts from a clean state and a crash or hang loses only that run.
//!
//! A [`Supervisor`] starts two kinds of children, and both send it [events](event). A child run is an ordinary command
//! line such as `ferry bw`. Its standard output is the table, so its events go to a [journal]. A worker gets an encoded
//! request, and sends its events on standard output, which is the only channel that crosses a launcher.

pub(crate) mod event;
pub(crate) mod journal;
mod monitor;
mod outcome;
pub(crate) mod respawn;
mod supervisor;

pub(crate) use self::outcome::ChildOutcome;
pub(crate) use self::supervisor::{EXTRA_TIMEOUT, Supervisor};

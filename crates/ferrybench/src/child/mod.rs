//! Runs work in child processes, so that each run starts from a clean state and a crash or hang loses only that run.

mod journal;
pub(crate) mod respawn;
mod supervisor;
pub(crate) mod worker_protocol;

pub(crate) use self::journal::Journal;
pub(crate) use self::supervisor::{ChildOutcome, Supervisor};

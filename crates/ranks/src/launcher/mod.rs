//! The launchers that start several copies of a program, and the services through which those copies meet.

mod environment;
mod mpi;
mod output;
mod pmi;
mod pmi_relay;
mod pmix;

use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use std::{fs, iter, process, thread};

pub(crate) use self::environment::{Job, Service};
pub use self::mpi::{Mpi, launcher_has_mpi, mpi_libraries, refusal_without_mpi, require_belonging, srun_advice};
pub use self::output::await_output_read;
use self::pmi::Pmi;
pub use self::pmi_relay::PmiRelay;
use self::pmix::Pmix;
use crate::error::{Error, Result};

/// How long a launcher may take to hear that a rank is leaving.
const PARTING: Duration = Duration::from_secs(3);

/// Room for what rank 0 tells the others through MPI.
const INVITATION_BYTES: usize = 1024;

/// This process's rank, if a launcher started it as one of several.
pub fn launcher_rank() -> Option<usize> {
    Job::here().map(|job| job.rank)
}

/// How many there are, if the launcher has told it.
pub fn launcher_size() -> Option<usize> {
    Job::here()?.size
}

/// Its number among the ranks of its node, if a launcher has told it.
pub fn launcher_local_rank() -> Option<usize> {
    Job::here()?.local_rank
}

/// Has a launcher that serves PMI end every rank with this code, for an MPI library that cannot ask for that. Hydra
/// would otherwise report the signal with which it ends the other ranks. `srun` does so after an abort, so it gets none.
pub fn abort_through_pmi(code: u8, relay: Option<&PmiRelay>) {
    let Some(job) = Job::here().filter(|job| job.kind != "srun") else { return };
    let pmi = match &job.service {
        Service::PmiDescriptor(descriptor) => {
            Pmi::on_descriptor(relay.map_or(*descriptor, PmiRelay::launcher), PARTING)
        }
        Service::PmiPort(address) => Pmi::dial(address, job.rank, PARTING).map(|(pmi, _)| pmi),
        _ => return,
    };
    pmi.into_iter().for_each(|pmi| Launcher::Pmi(pmi).abort(code));
}

/// This process's parent, its parent, and so on.
fn ancestors() -> impl Iterator<Item = u32> {
    let parent = |process: &u32| {
        let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok())
    };
    iter::successors(parent(&process::id()), parent)
}

/// An open line to the launcher, which has to be told when the rank is done with it.
pub(crate) enum Launcher {
    Pmi(Pmi),
    Pmix(Pmix),
    /// A Slurm step without either, by its name.
    Step(String),
    /// MPI, which has the line.
    Mpi(&'static dyn Mpi),
}

impl Launcher {
    /// Opens the line of a job that has one. Returns the number of ranks too.
    pub(crate) fn open(job: &Job, timeout: Duration) -> Result<Option<(Self, usize)>> {
        let pmi = |(pmi, size)| (Self::Pmi(pmi), size);
        let opened = match &job.service {
            Service::PmiDescriptor(descriptor) => Pmi::inherit(*descriptor, job.size.unwrap_or(1), timeout).map(pmi),
            Service::PmiPort(address) => Pmi::dial(address, job.rank, timeout).map(pmi),
            Service::Pmix => within(timeout, Pmix::open).map(|(pmix, size)| (Self::Pmix(pmix), size)),
            Service::None { .. } | Service::OnlyMpi { .. } | Service::Unusable { .. } => return Ok(None),
        };
        opened.map(Some).map_err(|why| {
            Error::Unavailable(format!(
                "cannot talk to the launcher ({}): {why}. It serves one program for each launch",
                job.kind
            ))
        })
    }

    /// Gives every rank the text that rank 0 has, which holds no space or `=`. The others have none.
    pub(crate) fn broadcast(&mut self, rank: usize, text: String, timeout: Duration) -> Result<String> {
        let heard = match self {
            Self::Pmi(pmi) => pmi.broadcast(rank, &text),
            &mut Self::Pmix(pmix) => within(timeout, move || pmix.broadcast(text)),
            Self::Mpi(mpi) => {
                let mut bytes = text.into_bytes();
                bytes.resize(INVITATION_BYTES, b' ');
                mpi.broadcast(&mut bytes).map(|()| String::from_utf8_lossy(&bytes).trim_end().into())
            }
            Self::Step(_) => Err("it has no service for that".into()),
        };
        heard.map_err(|why| Error::Unmet(format!("the ranks did not meet through the launcher: {why}")))
    }

    /// Says that this rank ends of its own accord. All of them have to.
    pub(crate) fn finish(self, code: u8) {
        // A launcher that does not listen any more is no reason to spoil a run.
        let _ = match self {
            Self::Pmi(pmi) => pmi.finish(PARTING),
            Self::Pmix(pmix) => within(PARTING, move || pmix.finish()),
            Self::Step(_) => Ok(()),
            Self::Mpi(mpi) => return mpi.finish(code),
        };
    }

    /// Ends every rank of the job, this one included.
    pub(crate) fn abort(self, code: u8) {
        await_output_read();
        // The exit code may still do it.
        let _ = match self {
            Self::Pmi(pmi) => pmi.abort(code, PARTING),
            Self::Pmix(pmix) => within(PARTING, move || pmix.abort(code)),
            Self::Mpi(mpi) => return mpi.abort(code),
            Self::Step(step) => within(PARTING, move || {
                let cancelled = Command::new("scancel").arg(step).stdin(Stdio::null()).status();
                cancelled.map(drop).map_err(|error| error.to_string())
            }),
        };
    }
}

/// Puts a deadline on a call that has none.
fn within<T: Send + 'static>(
    timeout: Duration,
    call: impl FnOnce() -> std::result::Result<T, String> + Send + 'static,
) -> std::result::Result<T, String> {
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new().spawn(move || sender.send(call())).map_err(|error| error.to_string())?;
    receiver.recv_timeout(timeout).unwrap_or_else(|_| Err(no_answer(timeout)))
}

fn no_answer(timeout: Duration) -> String {
    format!("no answer for {} s (--timeout)", timeout.as_secs_f64())
}

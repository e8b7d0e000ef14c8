//! Starting ranks on this node: rank 0 runs its own command line again for each of the others.
//!
//! A rank's control socket is its standard input, so nothing listens and nothing is named.

use std::env;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, set_parent_process_death_signal, waitid};

use crate::error::{Error, Result};

const RANK_VARIABLE: &str = "FERRY_INTERNAL_RANK";
/// How launchers tell a process the number of its siblings.
const LAUNCHER_SIZES: [&str; 4] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"];

/// The ranks that this process started, in order from rank 1. They do not outlive this value.
#[derive(Default)]
pub(crate) struct Children(Vec<Child>);

/// This process's rank and socket, if another one started it.
pub(crate) fn as_child() -> Result<Option<(usize, UnixStream)>> {
    let Ok(rank) = env::var(RANK_VARIABLE) else {
        return Ok(None);
    };
    // A stopped orphan has to run again to notice that its socket has closed.
    set_parent_process_death_signal(Some(Signal::CONT)).map_err(Error::channel)?;
    let socket = io::stdin().as_fd().try_clone_to_owned().map_err(Error::channel)?;
    Ok(Some((rank.parse().map_err(Error::channel)?, socket.into())))
}

/// Several copies that each started their own ranks would compete for the same cores.
pub(crate) fn refuse_launcher() -> Result<()> {
    let several = |name: &&str| env::var(name).is_ok_and(|size| size.parse().is_ok_and(|size: usize| size > 1));
    match LAUNCHER_SIZES.into_iter().find(several) {
        Some(name) => Err(Error::Unavailable(format!(
            "a launcher started several copies ({name} is set), but this version starts its own ranks on one node: \
             run it without mpirun, or as one task"
        ))),
        None => Ok(()),
    }
}

impl Children {
    /// Starts the next rank, and returns the socket to it.
    pub(crate) fn start(&mut self) -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        let child = Command::new(env::current_exe()?)
            .args(env::args_os().skip(1))
            .env(RANK_VARIABLE, (self.0.len() + 1).to_string())
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn()?;
        self.0.push(child);
        Ok(ours)
    }

    /// Calls `then` on another thread, `delay` after the last of them has ended, if there are any.
    pub(crate) fn after_their_end(&self, delay: Duration, then: impl FnOnce() + Send + 'static) {
        let children: Vec<_> = self.0.iter().map(Pid::from_child).collect();
        if children.is_empty() {
            return;
        }
        // A run that cannot have this thread is still a run.
        let _ = thread::Builder::new().spawn(move || {
            for child in children {
                // This fails for a child that the main thread has already buried.
                let _ = retry_on_intr(|| waitid(WaitId::Pid(child), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT));
            }
            sleep(delay);
            then();
        });
    }

    /// How a rank whose socket has closed ended, if it is ours.
    pub(crate) fn status(&mut self, rank: usize) -> Option<ExitStatus> {
        let child = self.0.get_mut(rank.checked_sub(1)?)?;
        await_exit(child, Instant::now() + Duration::from_millis(500))
    }
}

impl Drop for Children {
    fn drop(&mut self) {
        let deadline = Instant::now() + Duration::from_secs(1);
        for child in &mut self.0 {
            if await_exit(child, deadline).is_none() && child.kill().is_ok() {
                // Only a process that is stuck in the kernel survives this, and nothing can end that.
                await_exit(child, Instant::now() + Duration::from_secs(10));
            }
        }
    }
}

fn await_exit(child: &mut Child, deadline: Instant) -> Option<ExitStatus> {
    loop {
        match child.try_wait() {
            Ok(None) if Instant::now() < deadline => sleep(Duration::from_millis(1)),
            status => return status.ok().flatten(),
        }
    }
}

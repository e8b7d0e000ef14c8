//! The child processes that rank 0 starts as the other ranks when there is no launcher.

use std::io;
use std::process::{Child, ExitStatus};
use std::time::{Duration, Instant};

use ferrybench_system::wait_until;

/// The processes of ranks 1 and above, in rank order. Dropping this value gives them 1 s to exit and then kills them.
#[derive(Default)]
pub struct ChildRanks(pub Vec<Child>);

impl ChildRanks {
    /// Sends SIGKILL to all of the processes.
    pub(crate) fn kill(&mut self) {
        self.0.iter_mut().for_each(|child| _ = child.kill());
    }

    /// Waits up to 500 ms for the exit status of a rank whose socket has closed. Returns `None` if the rank is still
    /// running or is not a child of this process.
    pub(crate) fn exit_status(&mut self, rank: usize) -> Option<ExitStatus> {
        let child = self.0.get_mut(rank.checked_sub(1)?)?;
        wait_with_timeout(child, Duration::from_millis(500)).ok()?
    }
}

impl Drop for ChildRanks {
    fn drop(&mut self) {
        let deadline = Instant::now() + Duration::from_secs(1);
        for child in &mut self.0 {
            let status = wait_with_timeout(child, deadline.saturating_duration_since(Instant::now()));
            if !matches!(status, Ok(Some(_))) && child.kill().is_ok() {
                // Only a process that is stuck in the kernel survives SIGKILL, and nothing else can end it.
                let _ = wait_with_timeout(child, Duration::from_secs(10));
            }
        }
    }
}

/// Waits for `child` to exit and returns its status, or `None` if it is still running after `timeout`.
pub fn wait_with_timeout(child: &mut Child, timeout: Duration) -> io::Result<Option<ExitStatus>> {
    wait_until(timeout, || !matches!(child.try_wait(), Ok(None)));
    child.try_wait()
}

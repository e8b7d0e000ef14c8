//! The processes of ranks that ferrybench starts itself.

use std::io;
use std::process::{Child, ExitStatus};
use std::thread::sleep;
use std::time::{Duration, Instant};

/// The ranks that this process started, in order from rank 1. They do not outlive this value.
#[derive(Default)]
pub(crate) struct Children(Vec<Child>);

impl Children {
    /// Takes on the next rank.
    pub(crate) fn adopt(&mut self, child: Child) {
        self.0.push(child);
    }

    /// Kills them now.
    pub(crate) fn kill(&mut self) {
        self.0.iter_mut().for_each(|child| _ = child.kill());
    }

    /// How a rank whose socket has closed ended, if it is ours.
    pub(crate) fn status(&mut self, rank: usize) -> Option<ExitStatus> {
        let child = self.0.get_mut(rank.checked_sub(1)?)?;
        wait_at_most(child, Duration::from_millis(500)).ok()?
    }
}

impl Drop for Children {
    fn drop(&mut self) {
        let deadline = Instant::now() + Duration::from_secs(1);
        for child in &mut self.0 {
            let ending = wait_at_most(child, deadline.saturating_duration_since(Instant::now()));
            if !matches!(ending, Ok(Some(_))) && child.kill().is_ok() {
                // Only a process that is stuck in the kernel survives this, and nothing can end that.
                let _ = wait_at_most(child, Duration::from_secs(10));
            }
        }
    }
}

/// How a child has ended, if it does in time.
pub fn wait_at_most(child: &mut Child, time: Duration) -> io::Result<Option<ExitStatus>> {
    let start = Instant::now();
    while child.try_wait()?.is_none() && start.elapsed() < time {
        sleep(Duration::from_millis(1));
    }
    child.try_wait()
}

//! The processes of ranks that ferrybench starts itself.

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

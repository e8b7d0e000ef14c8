//! Other processes, as `/proc` shows them: whether they run, and killing those that do not.

use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::process::{Pid, Signal, getpid, kill_process};

use crate::{field, read};

/// How long a killed process may take to end. Only one that is stuck in the kernel takes longer.
const KILL_TIME: Duration = Duration::from_secs(3);

/// The scheduler's view of a process's main thread at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Activity {
    /// The letter that `ps` prints.
    state: char,
    context_switches: u64,
}

impl Activity {
    /// None if there is no such process.
    pub fn of(pid: Pid) -> Option<Self> {
        let status = status(pid)?;
        let switches = ["voluntary_ctxt_switches", "nonvoluntary_ctxt_switches"];
        let context_switches = switches.iter().filter_map(|name| field(&status, name)?.parse::<u64>().ok()).sum();
        Some(Self { state: field(&status, "State")?.chars().next()?, context_switches })
    }

    /// Whether a signal or a debugger has stopped it.
    pub fn is_stopped(self) -> bool {
        matches!(self.state, 'T' | 't')
    }

    /// Whether the thread has not run at all since `earlier`: it is stopped, frozen, or blocked in one system call.
    pub fn is_idle_since(self, earlier: Self) -> bool {
        self.state != 'R' && self == earlier
    }
}

/// Kills a process and its descendants, and waits until they have ended. The process must be a child of this one that
/// has not been reaped, so that its number cannot belong to another.
pub fn kill_process_tree(root: Pid) {
    let tree = process_tree(root);
    // Descendants go first, so that none reports its parent's death. One that cannot be signalled has ended.
    tree.iter().rev().for_each(|&pid| _ = kill_process(pid, Signal::KILL));
    let is_alive = |&pid: &Pid| Activity::of(pid).is_some_and(|activity| activity.state != 'Z');
    let start = Instant::now();
    while tree.iter().any(is_alive) && start.elapsed() < KILL_TIME {
        thread::sleep(Duration::from_millis(1));
    }
}

/// Kills those descendants of this process that are stopped.
pub fn kill_stopped_descendants() {
    let is_stopped = |&pid: &Pid| Activity::of(pid).is_some_and(Activity::is_stopped);
    process_tree(getpid()).into_iter().filter(is_stopped).for_each(|pid| _ = kill_process(pid, Signal::KILL));
}

/// A process and its descendants, each parent before its children.
pub fn process_tree(root: Pid) -> Vec<Pid> {
    let number = |text: &str| Pid::from_raw(text.parse().ok()?);
    let with_parent = |entry: fs::DirEntry| {
        let pid = number(entry.file_name().to_str()?)?;
        Some((pid, number(field(&status(pid)?, "PPid")?)?))
    };
    let mut others: Vec<_> = fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(with_parent).collect();
    let (mut tree, mut next) = (vec![root], 0);
    while let Some(&parent) = tree.get(next) {
        tree.extend(others.extract_if(.., |&mut (_, of)| of == parent).map(|(pid, _)| pid));
        next += 1;
    }
    tree
}

fn status(pid: Pid) -> Option<String> {
    read(format!("/proc/{}/status", pid.as_raw_nonzero()))
}

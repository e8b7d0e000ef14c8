//! Reads the state of processes from `/proc`, and polls for conditions with a deadline.

use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::process::Pid;

/// The time after which any wait fails the test. It is long enough that only a hang reaches it.
pub(super) const WAIT_TIMEOUT: Duration = Duration::from_secs(300);

/// Returns a field of `/proc/PID/status`, or `None` if the process no longer exists.
pub(crate) fn status(pid: Pid, field: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{}/status", pid.as_raw_nonzero())).ok()?;
    status.lines().find_map(|line| Some(line.strip_prefix(field)?.strip_prefix(':')?.trim().into()))
}

/// Waits until a process has exited. A zombie counts as exited.
#[track_caller]
pub(crate) fn await_exit(pid: Pid) {
    await_condition("a rank to exit", || status(pid, "State").is_none_or(|state| state.starts_with('Z')));
}

#[track_caller]
pub(super) fn await_condition(what: &str, condition: impl Fn() -> bool) {
    await_value(what, || condition().then_some(()));
}

/// Polls until `poll` returns a value. The interval grows from 0.2 ms to 10 ms, so that a short wait ends promptly and a
/// long one takes little CPU time from the ranks.
#[track_caller]
pub(super) fn await_value<T>(what: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(start.elapsed() < WAIT_TIMEOUT, "timed out waiting for {what}");
        thread::sleep((start.elapsed() / 20).clamp(Duration::from_micros(200), Duration::from_millis(10)));
    }
}

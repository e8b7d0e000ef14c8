//! Handles SIGINT, SIGTERM and SIGHUP. The results so far are saved, and the process then dies of the same signal, so
//! that a calling shell stops its loop.
//!
//! A rank in a timed loop does not poll for signals, so a signal thread runs the shutdown hooks, which save its
//! results. In a supervisor (a process that runs benchmarks in child processes), the signal thread terminates the
//! current child, and the main thread saves the results and exits.

use std::ffi::c_int;
use std::process::Child;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize};
use std::sync::{Arc, LazyLock, mpsc};
use std::time::Duration;
use std::{io, process, thread};

use ferrybench_system::ignores_signal;
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::{flag, low_level};

use super::failure::Failure;
use super::hooks;

/// How long saving may take after a signal. A second signal does not shorten this, because the `timeout` command and
/// some launchers send two.
const SAVE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a rank other than rank 0 waits before it dies of a signal. A launcher forwards the signal to every rank,
/// and kills rank 0 as soon as another rank has died.
const NON_ROOT_EXIT_DELAY: Duration = Duration::from_secs(1);
/// The longest expected delay between a job-wide signal reaching a child and reaching this process.
const DELIVERY_DELAY: Duration = Duration::from_millis(300);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// The number of the signal that was caught, or 0. The signal handler itself stores it, so it is set before this
/// process can see that the same Ctrl-C has killed another rank.
static CAUGHT_SIGNAL: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);
/// Whether [`defer_to_main_thread`] has been called.
static IS_DEFERRED: AtomicBool = AtomicBool::new(false);
/// The process id of the child that a signal terminates, or 0.
static GUARDED_PID: AtomicI32 = AtomicI32::new(0);

/// While this guard exists, a signal to this process terminates the child. Only one child can be guarded at a time.
#[must_use]
pub(crate) struct ChildGuard(());

impl ChildGuard {
    pub(crate) fn new(child: &Child) -> Self {
        GUARDED_PID.store(Pid::from_child(child).as_raw_nonzero().get(), SeqCst);
        Self(())
    }
}

impl Drop for ChildGuard {
    fn drop(&mut self) {
        GUARDED_PID.store(0, SeqCst);
    }
}

/// Starts the signal thread. `is_root` is false for a launcher's ranks other than rank 0, which save nothing.
///
/// Signals that are already ignored, as under `nohup`, stay ignored. If the thread cannot be started, a signal kills
/// the process at once and only the results that it has already saved remain.
pub(crate) fn install(is_root: bool) {
    let (closed_when_ready, ready) = mpsc::channel::<()>();
    let _ = thread::Builder::new().spawn(move || -> io::Result<()> {
        let wanted: Vec<_> = [SIGINT, SIGTERM, SIGHUP].into_iter().filter(|&signal| !ignores_signal(signal)).collect();
        let mut signals = Signals::new(&wanted)?;
        for signal in wanted {
            flag::register_usize(signal, CAUGHT_SIGNAL.clone(), signal as usize)?;
        }
        drop(closed_when_ready);
        let Some(signal) = signals.forever().next() else { return Ok(()) };
        if is_root {
            save_and_die(signal);
        }
        thread::sleep(NON_ROOT_EXIT_DELAY);
        die_of(signal)
    });
    // Wait until the handlers are installed. Otherwise a child's death could be seen without the signal that caused it.
    let _ = ready.recv();
}

/// Terminates the current child, runs the shutdown hooks and dies of `signal`. If there are no hooks and the main
/// thread handles signals, it leaves the exit to that thread until `SAVE_TIMEOUT` expires.
fn save_and_die(signal: c_int) -> ! {
    CAUGHT_SIGNAL.store(signal as usize, SeqCst);
    hooks::set_deadline(SAVE_TIMEOUT, move || die_of(signal));
    loop {
        if let Some(child) = Pid::from_raw(GUARDED_PID.swap(0, SeqCst)) {
            let _ = kill_process(child, Signal::TERM).and_then(|()| kill_process(child, Signal::CONT));
        }
        let failure = failure(signal);
        if hooks::run_hooks(&failure) || !IS_DEFERRED.load(SeqCst) {
            failure.report();
            die_of(signal);
        }
        thread::sleep(POLL_INTERVAL);
    }
}

/// Makes the calling thread responsible for signals from now on. It must call [`check`] regularly or be about to exit.
/// Never returns if the signal thread is already handling a signal.
pub(crate) fn defer_to_main_thread() {
    while caught_signal().is_some() && !IS_DEFERRED.load(SeqCst) {
        thread::park();
    }
    IS_DEFERRED.store(true, SeqCst);
}

/// Fails if a signal has been caught.
pub(crate) fn check() -> Result<(), Failure> {
    caught_signal().map(failure).map_or(Ok(()), Err)
}

/// Works like [`check`], but first waits briefly for a signal. Call it after another process has died, which may be the
/// first effect of a signal to the whole job.
pub(crate) fn check_after_peer_exit() -> Result<(), Failure> {
    for _ in 0..DELIVERY_DELAY.as_millis() / POLL_INTERVAL.as_millis() {
        check()?;
        thread::sleep(POLL_INTERVAL);
    }
    check()
}

/// Dies of the signal that was caught, if there was one.
pub(crate) fn exit_if_signalled() {
    defer_to_main_thread();
    if let Some(signal) = caught_signal() {
        die_of(signal)
    }
}

fn caught_signal() -> Option<c_int> {
    Some(CAUGHT_SIGNAL.load(SeqCst) as c_int).filter(|&signal| signal != 0)
}

fn failure(signal: c_int) -> Failure {
    Failure::runtime(format!("interrupted by {}", low_level::signal_name(signal).unwrap_or("a signal")))
}

fn die_of(signal: c_int) -> ! {
    // The kernel ignores a signal's default action for PID 1, the first process of a container.
    if process::id() != 1 {
        let _ = low_level::emulate_default_handler(signal);
    }
    low_level::exit(128 + signal)
}

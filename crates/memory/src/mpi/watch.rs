//! Tracks the MPI call in progress for a watchdog thread, and detects a crash, exit or abort inside that call.
//!
//! MPI calls have no timeout, so only another thread can report a hang. A thread that crashes or exits inside a call is
//! put to sleep for a while, which gives the watchdog time to report what happened.

mod interposed;

use std::ffi::c_int;
use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64};
use std::{mem, process, ptr};

const SIGNALS: [(c_int, &str); 5] = [
    (libc::SIGSEGV, "SIGSEGV"),
    (libc::SIGBUS, "SIGBUS"),
    (libc::SIGILL, "SIGILL"),
    (libc::SIGFPE, "SIGFPE"),
    (libc::SIGABRT, "SIGABRT"),
];
/// The value of `TERMINATION` after the library has called `exit` or `_exit`.
const EXITED: c_int = -1;
/// The value of `TERMINATION` after the library has asked the launcher to abort the job.
const ABORTED: c_int = -2;
/// The number of seconds for which a terminating thread sleeps. The time is limited because the thread may hold a lock
/// that the watchdog needs.
const HOLD: u32 = 10;

/// The sequence number of the latest call, shifted left by 8. The low byte is its [`MpiCall`], or 0 once it has
/// returned.
static CURRENT: AtomicU64 = AtomicU64::new(0);
/// How the process is terminating: a signal number, [`EXITED`] or [`ABORTED`]. It is 0 until then.
static ENDING: AtomicI32 = AtomicI32::new(0);
/// The PID of the process that loaded the library. It distinguishes that process from children that the library forks.
static PROCESS: AtomicU32 = AtomicU32::new(0);
static HAS_DEVICE_MEMORY: AtomicBool = AtomicBool::new(false);

/// An MPI function. It is displayed without the `MPI_` prefix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::FromRepr)]
#[repr(u8)]
#[allow(missing_docs)]
pub enum Call {
    Init = 1,
    Finalize,
    Abort,
    Allgather,
    Barrier,
    Send,
    Recv,
    Isend,
    Irecv,
    Waitall,
    Iprobe,
    #[strum(to_string = "Request_get_status")]
    RequestGetStatus,
}

/// Returns the MPI call in progress, if any, and a sequence number that is unique to that call.
pub fn current() -> Option<(Call, u64)> {
    let word = CURRENT.load(Relaxed);
    Some((Call::from_repr(word as u8)?, word >> 8))
}

/// Describes how the process is terminating inside an MPI call, such as `crashed with SIGSEGV`, if it is.
pub fn ending() -> Option<String> {
    match ENDING.load(Relaxed) {
        EXITED => Some("ended the process".into()),
        ABORTED => Some("aborted".into()),
        number => SIGNALS.iter().find(|signal| signal.0 == number).map(|(_, name)| format!("crashed with {name}")),
    }
}

/// Records that the library asked the launcher to abort the job, and that the request was intercepted.
pub fn report_abort() {
    ENDING.store(ABORTED, Relaxed);
}

/// Returns whether the library has tried to abort the job.
pub fn has_aborted() -> bool {
    ENDING.load(Relaxed) == ABORTED
}

/// Records whether this rank's messages are in device memory from now on, for the watchdog's diagnosis.
pub fn set_device_memory(has: bool) {
    HAS_DEVICE_MEMORY.store(has, Relaxed);
}

/// Returns whether this rank's current messages are in device memory.
pub fn has_device_memory() -> bool {
    HAS_DEVICE_MEMORY.load(Relaxed)
}

/// Terminates the process without running its exit handlers, which would wait for the library.
pub fn exit_now(code: u8) -> ! {
    loop {
        // SAFETY: `exit_group` has no preconditions. `libc::_exit` cannot be used, because the `_exit` in `interposed`
        // replaces it and calls this function.
        unsafe { libc::syscall(libc::SYS_exit_group, libc::c_long::from(code)) };
    }
}

/// Runs `body`, and publishes `call` as the MPI call in progress until it returns.
#[inline(always)]
pub(super) fn inside<T>(call: Call, body: impl FnOnce() -> T) -> T {
    let number = (CURRENT.load(Relaxed) | 0xFF) + 1;
    CURRENT.store(number | call as u64, Relaxed);
    let result = body();
    CURRENT.store(number, Relaxed);
    result
}

/// Installs the handlers for fatal signals and for `exit`.
pub(super) fn catch_endings() {
    static AT_EXIT: Once = Once::new();
    PROCESS.store(process::id(), Relaxed);
    // SAFETY: the handlers use only atomics and async-signal-safe calls, and all zeroes is a valid `sigaction`.
    unsafe {
        AT_EXIT.call_once(|| _ = libc::atexit(on_exit));
        let mut action: libc::sigaction = mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (on_signal as extern "C" fn(c_int) as usize, libc::SA_ONSTACK);
        SIGNALS.iter().for_each(|&(signal, _)| _ = libc::sigaction(signal, &action, ptr::null_mut()));
    }
}

extern "C" fn on_exit() {
    hold_unless_expected(EXITED);
}

fn hold_unless_expected(ending: c_int) {
    if current().is_some_and(|(call, _)| call != Call::Abort) && process::id() == PROCESS.load(Relaxed) {
        hold(ending);
    }
}

extern "C" fn on_signal(signal: c_int) {
    if current().is_some() {
        hold(signal);
    }
    // SAFETY: both calls are async-signal-safe. The raised signal terminates the process when the handler returns.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
}

/// Records the cause of termination, and sleeps so that the watchdog can report it.
fn hold(ending: c_int) {
    // Keep the first cause: an exit that follows an abort is only its consequence.
    let _ = ENDING.compare_exchange(0, ending, Relaxed, Relaxed);
    // SAFETY: `sleep` is async-signal-safe.
    (0..HOLD).for_each(|_| _ = unsafe { libc::sleep(1) });
}

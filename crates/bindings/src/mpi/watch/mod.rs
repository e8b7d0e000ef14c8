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
const HOLD_SECONDS: u32 = 10;

/// The sequence number of the latest call, shifted left by 8. The low byte is its [`MpiCall`], or 0 once it has
/// returned.
static CURRENT_CALL: AtomicU64 = AtomicU64::new(0);
/// How the process is terminating: a signal number, [`EXITED`] or [`ABORTED`]. It is 0 until then.
static TERMINATION: AtomicI32 = AtomicI32::new(0);
/// The PID of the process that loaded the library. It distinguishes that process from children that the library forks.
static MAIN_PID: AtomicU32 = AtomicU32::new(0);
static HAS_DEVICE_MEMORY: AtomicBool = AtomicBool::new(false);

/// An MPI function. It is displayed without the `MPI_` prefix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::FromRepr)]
#[repr(u8)]
#[allow(missing_docs)]
pub enum MpiCall {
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
pub fn current_call() -> Option<(MpiCall, u64)> {
    let word = CURRENT_CALL.load(Relaxed);
    Some((MpiCall::from_repr(word as u8)?, word >> 8))
}

/// Describes how the process is terminating inside an MPI call, such as `crashed with SIGSEGV`, if it is.
pub fn termination() -> Option<String> {
    match TERMINATION.load(Relaxed) {
        EXITED => Some("ended the process".into()),
        ABORTED => Some("aborted".into()),
        number => SIGNALS.iter().find(|signal| signal.0 == number).map(|(_, name)| format!("crashed with {name}")),
    }
}

/// Records that the library asked the launcher to abort the job, and that the request was intercepted.
pub fn report_abort() {
    TERMINATION.store(ABORTED, Relaxed);
}

/// Returns whether the library has tried to abort the job.
pub fn has_aborted() -> bool {
    TERMINATION.load(Relaxed) == ABORTED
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
pub(super) fn track_call<T>(call: MpiCall, body: impl FnOnce() -> T) -> T {
    let number = (CURRENT_CALL.load(Relaxed) | 0xFF) + 1;
    CURRENT_CALL.store(number | call as u64, Relaxed);
    let result = body();
    CURRENT_CALL.store(number, Relaxed);
    result
}

/// Installs the handlers for fatal signals and for `exit`.
pub(super) fn install_termination_handlers() {
    static AT_EXIT: Once = Once::new();
    MAIN_PID.store(process::id(), Relaxed);
    // SAFETY: the handlers use only atomics and async-signal-safe calls, and all zeroes is a valid `sigaction`.
    unsafe {
        AT_EXIT.call_once(|| _ = libc::atexit(on_exit));
        let mut action: libc::sigaction = mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (on_signal as extern "C" fn(c_int) as usize, libc::SA_ONSTACK);
        SIGNALS.iter().for_each(|&(signal, _)| _ = libc::sigaction(signal, &action, ptr::null_mut()));
    }
}

extern "C" fn on_exit() {
    hold_if_inside_call(EXITED);
}

fn hold_if_inside_call(termination: c_int) {
    if current_call().is_some_and(|(call, _)| call != MpiCall::Abort) && process::id() == MAIN_PID.load(Relaxed) {
        hold_for_watchdog(termination);
    }
}

extern "C" fn on_signal(signal: c_int) {
    if current_call().is_some() {
        hold_for_watchdog(signal);
    }
    // SAFETY: both calls are async-signal-safe. The raised signal terminates the process when the handler returns.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
}

/// Records the cause of termination, and sleeps so that the watchdog can report it.
fn hold_for_watchdog(termination: c_int) {
    // Keep the first cause: an exit that follows an abort is only its consequence.
    let _ = TERMINATION.compare_exchange(0, termination, Relaxed, Relaxed);
    // SAFETY: `sleep` is async-signal-safe.
    (0..HOLD_SECONDS).for_each(|_| _ = unsafe { libc::sleep(1) });
}

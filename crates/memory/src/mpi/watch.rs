//! Lets another thread see which MPI call is under way, and whether the process crashed or exited inside it.
//!
//! MPI's calls have no deadline. A thread that ends inside one is held, so that the other can say what happened.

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
/// In place of a signal.
const EXITED: c_int = -1;
const ABORTED: c_int = -2;
/// How long a thread is held, in seconds. It may have a lock that the other needs.
const HOLD: u32 = 10;

/// The number of the latest call, above a byte that holds its kind until it returns.
static CURRENT: AtomicU64 = AtomicU64::new(0);
static ENDING: AtomicI32 = AtomicI32::new(0);
/// The process that has loaded the library, as opposed to one that the library has forked.
static PROCESS: AtomicU32 = AtomicU32::new(0);
static HAS_DEVICE_MEMORY: AtomicBool = AtomicBool::new(false);

/// A function of MPI, without its prefix.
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

/// The call that is under way, with a number that no other has.
pub fn current() -> Option<(Call, u64)> {
    let word = CURRENT.load(Relaxed);
    Some((Call::from_repr(word as u8)?, word >> 8))
}

/// How the process has come to an end inside that call, such as `crashed with SIGSEGV`.
pub fn ending() -> Option<String> {
    match ENDING.load(Relaxed) {
        EXITED => Some("ended the process".into()),
        ABORTED => Some("aborted".into()),
        number => SIGNALS.iter().find(|signal| signal.0 == number).map(|(_, name)| format!("crashed with {name}")),
    }
}

/// Says that the library has asked the launcher to end the job, and that the request was not passed on.
pub fn report_abort() {
    ENDING.store(ABORTED, Relaxed);
}

/// Whether the library has tried to end the job.
pub fn has_aborted() -> bool {
    ENDING.load(Relaxed) == ABORTED
}

/// Says whether the messages from now on are in device memory on this rank.
pub fn set_device_memory(has: bool) {
    HAS_DEVICE_MEMORY.store(has, Relaxed);
}

/// Whether they are.
pub fn has_device_memory() -> bool {
    HAS_DEVICE_MEMORY.load(Relaxed)
}

/// Ends the process without its exit handlers, which would wait for the library.
pub fn exit_now(code: u8) -> ! {
    loop {
        // SAFETY: it has no preconditions. The C library's `_exit` is replaced by one that calls this.
        unsafe { libc::syscall(libc::SYS_exit_group, libc::c_long::from(code)) };
    }
}

#[inline(always)]
pub(super) fn inside<T>(call: Call, body: impl FnOnce() -> T) -> T {
    let number = (CURRENT.load(Relaxed) | 0xFF) + 1;
    CURRENT.store(number | call as u64, Relaxed);
    let result = body();
    CURRENT.store(number, Relaxed);
    result
}

pub(super) fn catch_endings() {
    static AT_EXIT: Once = Once::new();
    PROCESS.store(process::id(), Relaxed);
    // SAFETY: the handlers use only atomics and calls that are safe in one, and zeroes are a valid `sigaction`.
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
    // SAFETY: both are safe in a handler. The signal ends the process once this returns.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
}

fn hold(ending: c_int) {
    // An exit that follows an abort is not the cause.
    let _ = ENDING.compare_exchange(0, ending, Relaxed, Relaxed);
    // SAFETY: it is safe in a handler.
    (0..HOLD).for_each(|_| _ = unsafe { libc::sleep(1) });
}

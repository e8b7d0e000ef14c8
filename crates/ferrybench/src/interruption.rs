//! Ctrl-C, `kill` and a lost terminal: what has been measured is saved, and the process then dies of that signal, which
//! is how a shell knows to leave its loop.
//!
//! A rank in a timed loop looks at nothing else, so a thread performs its [last rites](crate::rites). A process that only
//! starts runs has the one under way ended, and concludes by itself.

use std::ffi::c_int;
use std::process::{self, Child};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize};
use std::sync::{Arc, LazyLock, mpsc};
use std::time::Duration;
use std::{io, thread};

use ferrybench_system::ignores_signal;
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::{flag, low_level};

use crate::failure::{Exit, Failure};
use crate::rites;

/// How long saving may take. A second signal does not cut that short, since `timeout` and some launchers send two.
const PATIENCE: Duration = Duration::from_secs(10);
/// A launcher passes a signal to every rank, and kills rank 0 once another has died.
const LINGERING: Duration = Duration::from_secs(1);
/// How much later than to a child a launcher or a batch system may deliver the same signal to this process.
const DELIVERY: Duration = Duration::from_millis(300);
const TICK: Duration = Duration::from_millis(20);

/// The signal. The handler itself sets it, so it is here before news of a rank that the same Ctrl-C has killed.
static CAUGHT: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);
static IS_TAKEN_OVER: AtomicBool = AtomicBool::new(false);
static WARD: AtomicI32 = AtomicI32::new(0);

/// The run under way, which an interruption ends for as long as this value lives.
#[must_use]
pub(crate) struct Ward(());

impl Ward {
    pub(crate) fn new(child: &Child) -> Self {
        WARD.store(Pid::from_child(child).as_raw_nonzero().get(), SeqCst);
        Self(())
    }
}

impl Drop for Ward {
    fn drop(&mut self) {
        WARD.store(0, SeqCst);
    }
}

/// Catches the signals, but for those that `nohup` or a shell has set aside. A process that cannot have the thread dies
/// of them at once, and leaves its drafts. One that does not `lead` is a launcher's further rank.
pub(crate) fn expect(leads: bool) {
    let (closed_when_ready, ready) = mpsc::channel::<()>();
    let _ = thread::Builder::new().spawn(move || -> io::Result<()> {
        let wanted: Vec<_> = [SIGINT, SIGTERM, SIGHUP].into_iter().filter(|&signal| !ignores_signal(signal)).collect();
        let mut signals = Signals::new(&wanted)?;
        for signal in wanted {
            flag::register_usize(signal, CAUGHT.clone(), signal as usize)?;
        }
        drop(closed_when_ready);
        let Some(signal) = signals.forever().next() else { return Ok(()) };
        if leads { respond(signal) } else { linger(signal) }
    });
    // No child may start before this, or its death could be seen without the signal that caused it.
    let _ = ready.recv();
}

fn linger(signal: c_int) -> ! {
    thread::sleep(LINGERING);
    die_of(signal)
}

fn respond(signal: c_int) -> ! {
    CAUGHT.store(signal as usize, SeqCst);
    rites::allow(PATIENCE, move || die_of(signal));
    loop {
        if let Some(ward) = Pid::from_raw(WARD.swap(0, SeqCst)) {
            let _ = kill_process(ward, Signal::TERM).and_then(|()| kill_process(ward, Signal::CONT));
        }
        let failure = failure(signal);
        if rites::perform(&failure) || !IS_TAKEN_OVER.load(SeqCst) {
            failure.report();
            die_of(signal);
        }
        thread::sleep(TICK);
    }
}

/// From now on an interruption is left to this thread, which has to [`check`] for one or be about to finish. Does not
/// return if the other is already seeing to one.
pub(crate) fn take_over() {
    while caught().is_some() && !IS_TAKEN_OVER.load(SeqCst) {
        thread::park();
    }
    IS_TAKEN_OVER.store(true, SeqCst);
}

/// Fails if there has been one.
pub(crate) fn check() -> Result<(), Failure> {
    caught().map(failure).map_or(Ok(()), Err)
}

/// The same, after another process has died. That may be the first sign of a signal to the whole job, so this waits a moment.
pub(crate) fn check_after_death() -> Result<(), Failure> {
    for _ in 0..DELIVERY.as_millis() / TICK.as_millis() {
        check()?;
        thread::sleep(TICK);
    }
    check()
}

/// Ends the process if there has been one.
pub(crate) fn heed() {
    take_over();
    if let Some(signal) = caught() {
        die_of(signal)
    }
}

fn caught() -> Option<c_int> {
    Some(CAUGHT.load(SeqCst) as c_int).filter(|&signal| signal != 0)
}

fn failure(signal: c_int) -> Failure {
    Failure::new(Exit::Broke, format!("interrupted by {}", low_level::signal_name(signal).unwrap_or("a signal")))
}

fn die_of(signal: c_int) -> ! {
    // The first process of a container is spared the default action.
    let _ = (process::id() != 1).then(|| low_level::emulate_default_handler(signal));
    low_level::exit(128 + signal)
}

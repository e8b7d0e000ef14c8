//! The watchdog thread, which ends the process if a call into MPI, or into another library whose calls [`watch`]
//! tracks, will not return: the library has crashed or tried to exit, another rank is gone, or the timeout has expired.
//! It saves the results so far and reports the cause.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};
use std::time::Duration;
use std::{io, iter, mem, thread};

use ferrybench_bindings::mpi::World;
use ferrybench_bindings::watch::{self, Call, CallRole};
use ferrybench_bootstrap::{self as bootstrap, AbortMonitor, Error, Group, PmiRelay};

use super::rank;
use crate::cli::osu_name;
use crate::shutdown::{Exit, Failure, hooks, lock};

/// The [`Call::library`] of MPI, for which the errors include advice.
const MPI: &str = "MPI";
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How many poll intervals the main thread has to read another rank's abort message before the watchdog acts on it.
const POLLS_BEFORE_ABORT: u64 = 10;
/// How long a failed rank waits for rank 0 to save the results, or for the library to finalize or abort.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(3);
/// How long a rank waits before it asks the launcher to abort, so that the other ranks can print their errors. Ranks
/// whose `MPI_Init` fails cannot notify each other, and the launcher kills all of them when the first exits.
const ABORT_DELAY: Duration = Duration::from_millis(300);

static ABORT_MONITOR: OnceLock<AbortMonitor> = OnceLock::new();
static PMI_RELAY: Mutex<Option<PmiRelay>> = Mutex::new(None);
/// The exit code that was set before `MPI_Finalize` or `MPI_Abort`.
static EXIT_CODE: AtomicU8 = AtomicU8::new(0);

/// Starts the watchdog thread, and the PMI relay. The relay sits between the MPI library and the launcher and
/// intercepts the library's requests to abort the job, so that the results can be saved first.
pub(super) fn start(timeout: Duration) -> io::Result<()> {
    thread::Builder::new().spawn(move || poll_forever(timeout))?;
    *lock(&PMI_RELAY) = PmiRelay::start(watch::record_abort)?;
    Ok(())
}

/// Stops the PMI relay, so that requests to abort reach the launcher from now on.
pub(super) fn allow_abort() {
    if let Some(relay) = lock(&PMI_RELAY).take() {
        relay.stop();
    }
}

/// Lets the watchdog receive abort messages from the other ranks of `group`, and send its own.
pub(crate) fn monitor_group(group: &Group) {
    let _ = ABORT_MONITOR.set(group.abort_monitor());
}

/// Records the run's exit code. If it is nonzero, the watchdog exits with it should `MPI_Finalize` or `MPI_Abort` hang
/// or crash.
pub(super) fn set_exit_code(code: u8) {
    EXIT_CODE.store(code, Relaxed);
}

/// Polls the current library call forever. It counts poll intervals instead of wall-clock time, so that a suspended job
/// does not time out.
fn poll_forever(timeout: Duration) {
    let (mut seen, mut waited, mut unread) = (None, Duration::ZERO, None);
    for tick in 0_u64.. {
        thread::sleep(POLL_INTERVAL);
        // While the main thread waits for its partner rank, it does not read abort messages from the other ranks. If
        // there are results to save, act on a message that is still unread at two consecutive checks.
        if tick.is_multiple_of(POLLS_BEFORE_ABORT) {
            let abort = ABORT_MONITOR.get().filter(|_| hooks::has_hooks()).and_then(AbortMonitor::peek_abort);
            if let Some(error) = mem::replace(&mut unread, abort.clone()).and(abort) {
                save_and_abort(error, false);
            }
        }
        let current = watch::current_call();
        waited = if current == seen { waited + POLL_INTERVAL } else { Duration::ZERO };
        seen = current;
        let Some((call, _)) = current.filter(|_| !waited.is_zero()) else { continue };
        let (code, is_finalizing) =
            (EXIT_CODE.load(Relaxed), matches!(call.role, CallRole::Finalize | CallRole::Abort));
        if code != 0 && (waited > SHUTDOWN_GRACE || watch::termination().is_some()) {
            watch::exit_now(code);
        }
        let peer_failure =
            || ABORT_MONITOR.get().filter(|_| !is_finalizing)?.peek_failure().map(|error| during(error, call));
        let timed_out = || (waited > timeout).then(|| timeout_error(call, timeout));
        if let Some(error) = library_failure(call).or_else(peer_failure).or_else(timed_out) {
            save_and_abort(error, is_finalizing);
        }
    }
}

/// Returns the words that name the message size in an error, if one is being measured.
fn at_size() -> String {
    watch::message_size().map(|size| format!(", at size {size}")).unwrap_or_default()
}

/// Adds this rank's call and message size to the death of another rank, which could not report its own.
fn during(error: Error, call: &Call) -> Error {
    match error {
        Error::Died { rank, how } => Error::Died { rank, how: format!("{how}, during {}{}", call.name, at_size()) },
        other => other,
    }
}

/// Returns an error if the library has crashed, exited or aborted inside `call`.
fn library_failure(call: &Call) -> Option<Error> {
    let (termination, is_mpi, is_init) = (watch::termination()?, call.library == MPI, call.role == CallRole::Init);
    let loaded = World::get().filter(|_| is_mpi).map(|world| &world.library);
    let about = loaded.map(|library| format!(" ({}, {})", library.version, library.file)).unwrap_or_default();
    let mut message = format!("the {} library{about} {termination} inside {}{}", call.library, call.name, at_size());
    if is_mpi && is_init {
        message += &format!("; check its settings{}{}", bootstrap::srun_advice(), advice_without_mpi());
    } else if is_mpi && watch::has_device_memory() {
        message += "; this is typical of an MPI library that is given device memory and is not CUDA-aware";
    }
    Some(Error::Failed { rank: rank(), unavailable: is_init, message })
}

/// Returns advice on how to run without MPI, for a user whose MPI does not initialize.
fn advice_without_mpi() -> String {
    match (bootstrap::mpi_required_message(), osu_name::get()) {
        _ if osu_name::needs_mpi() => String::new(),
        (Some(advice), _) => format!(". {advice}"),
        (None, Some(_)) => osu_name::mpi_hint(),
        (None, None) => {
            ". To run without MPI, name other transports with --transport, or give ferry doctor --no-mpi".into()
        }
    }
}

fn timeout_error(call: &Call, timeout: Duration) -> Error {
    let mut message =
        format!("{} has not returned for {} s (--timeout){}", call.name, timeout.as_secs_f64(), at_size());
    if call.library == MPI && call.role == CallRole::Init {
        message += "; every rank needs --transport mpi, or FERRY_TRANSPORT passed on, as with mpirun -x";
    }
    Error::Failed { rank: rank(), unavailable: false, message }
}

/// Saves the results, reports `error` and aborts the job. Rank 0 prints the error, and another rank prints it only if
/// rank 0 does not respond. `is_finalizing` is true inside `MPI_Finalize` or `MPI_Abort`.
fn save_and_abort(error: Error, is_finalizing: bool) -> ! {
    let (failure, monitor) = (Failure::from(error.clone()), ABORT_MONITOR.get().filter(|_| !is_finalizing));
    hooks::run_hooks(&failure);
    let prints_error = rank() == 0 || monitor.is_none() || matches!(error, Error::Died { rank: 0, .. });
    if prints_error {
        failure.report();
    }
    if let Some(monitor) = monitor {
        monitor.broadcast_abort(error);
    }
    let mut ticks = iter::repeat_with(|| thread::sleep(POLL_INTERVAL))
        .take(SHUTDOWN_GRACE.div_duration_f64(POLL_INTERVAL) as usize);
    if !prints_error && !ticks.any(|()| monitor.is_some_and(AbortMonitor::all_peers_closed)) {
        failure.report();
    }

    let code = if is_finalizing { Exit::RuntimeError } else { failure.exit } as u8;
    bootstrap::drain_output();
    // Abort the job explicitly. Otherwise the launcher reports the signal with which it kills the other ranks.
    match World::get() {
        Some(_) if is_finalizing => {}
        Some(world) if !watch::has_aborted() => {
            allow_abort();
            let _ = thread::Builder::new().spawn(move || world.abort(code));
            thread::sleep(SHUTDOWN_GRACE);
        }
        // The relay keeps running, because Intel MPI repeats its request to abort until it is killed.
        _ => {
            thread::sleep(ABORT_DELAY);
            bootstrap::abort_through_pmi(code, lock(&PMI_RELAY).as_ref());
        }
    }
    watch::exit_now(code)
}

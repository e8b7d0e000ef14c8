//! The watchdog thread, which ends the process if an MPI call will not return: the library has crashed or tried to
//! exit, another rank is gone, or the timeout has expired. It saves the results so far and reports the cause.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::Duration;
use std::{io, iter, mem, thread};

use ferrybench_memory::mpi::World;
use ferrybench_memory::mpi::watch::{self, Call};
use ferrybench_ranks::{
    Error, Group, Lookout, PmiRelay, abort_through_pmi, await_output_read, refusal_without_mpi, srun_advice,
};

use super::rank;
use crate::failure::{Exit, Failure};
use crate::{osu_name, rites};

const TICK: Duration = Duration::from_millis(50);
/// How many poll intervals the main thread has to read another rank's abort message before the watchdog acts on it.
const TICKS_TO_READ: u64 = 10;
/// How long a failed rank waits for rank 0 to save the results, or for the library to finalize or abort.
const PARTING: Duration = Duration::from_secs(3);
/// How long a rank waits before it asks the launcher to abort, so that the other ranks can print their errors. Ranks
/// whose `MPI_Init` fails cannot notify each other, and the launcher kills all of them when the first exits.
const FOR_OTHERS_TO_REPORT: Duration = Duration::from_millis(300);

static LOOKOUT: OnceLock<Lookout> = OnceLock::new();
static RELAY: Mutex<Option<PmiRelay>> = Mutex::new(None);
/// The exit code that was set before `MPI_Finalize` or `MPI_Abort`.
static EXIT_CODE: AtomicU8 = AtomicU8::new(0);

/// Starts the watchdog thread, and the PMI relay that intercepts the library's requests to abort the job.
pub(super) fn start(timeout: Duration) -> io::Result<()> {
    thread::Builder::new().spawn(move || keep_watch(timeout))?;
    *RELAY.lock().unwrap_or_else(PoisonError::into_inner) = PmiRelay::start(watch::report_abort)?;
    Ok(())
}

/// Stops the PMI relay, so that requests to abort reach the launcher from now on.
pub(super) fn allow_abort() {
    RELAY.lock().unwrap_or_else(PoisonError::into_inner).take().into_iter().for_each(PmiRelay::stop);
}

/// Lets the watchdog receive abort messages from the other ranks of `group`, and send its own.
pub(crate) fn watch_over(group: &Group) -> Result<(), Error> {
    group.lookout().map(|lookout| _ = LOOKOUT.set(lookout))
}

/// Records the run's exit code. If it is nonzero, the watchdog exits with it should `MPI_Finalize` or `MPI_Abort` hang
/// or crash.
pub(super) fn expect_exit(code: u8) {
    EXIT_CODE.store(code, Relaxed);
}

/// Polls the current MPI call forever. It counts poll intervals instead of wall-clock time, so that a suspended job
/// does not time out.
fn keep_watch(timeout: Duration) {
    let (mut seen, mut waited, mut unread) = (None, Duration::ZERO, None);
    for tick in 0_u64.. {
        thread::sleep(TICK);
        // A rank that is waiting on its pair does not read the abort messages of the whole group, so check for them
        // here.
        if tick.is_multiple_of(TICKS_TO_READ) {
            let told = LOOKOUT.get().filter(|_| rites::are_pending()).and_then(Lookout::told);
            if let Some(error) = mem::replace(&mut unread, told.clone()).and(told) {
                end(error, false);
            }
        }
        let current = watch::current();
        waited = if current == seen { waited + TICK } else { Duration::ZERO };
        seen = current;
        let Some((call, _)) = current.filter(|_| !waited.is_zero()) else { continue };
        let (code, is_over) = (EXIT_CODE.load(Relaxed), matches!(call, Call::Finalize | Call::Abort));
        if code != 0 && (waited > PARTING || watch::ending().is_some()) {
            watch::exit_now(code);
        }
        let news = || LOOKOUT.get().filter(|_| !is_over)?.news();
        if let Some(error) = ending(call).or_else(news).or_else(|| (waited > timeout).then(|| stall(call, timeout))) {
            end(error, is_over);
        }
    }
}

/// Returns an error if the library has crashed, exited or aborted inside `call`.
fn ending(call: Call) -> Option<Error> {
    let library = World::get().map(|world| format!(" ({}, {})", world.about.version, world.about.file));
    let hint = match call {
        Call::Init => format!("; check its settings{}{}", srun_advice(), without_mpi()),
        _ if watch::has_device_memory() => {
            "; an MPI that is not CUDA-aware does that when it is given device memory".into()
        }
        _ => String::new(),
    };
    let message =
        format!("the MPI library{} {} inside MPI_{call}{hint}", library.unwrap_or_default(), watch::ending()?);
    Some(Error::Failed { rank: rank(), unavailable: call == Call::Init, message })
}

/// Returns advice on how to run without MPI, for a user whose MPI does not initialize.
fn without_mpi() -> String {
    match (refusal_without_mpi(), osu_name::get()) {
        (Some(refusal), _) => format!(". {refusal}"),
        (None, Some(_)) => osu_name::advice(),
        (None, None) => {
            ". To run without MPI, name other transports with --transport, or give ferry doctor --no-mpi".into()
        }
    }
}

fn stall(call: Call, timeout: Duration) -> Error {
    let hint = "; every rank needs --transport mpi, or FERRY_TRANSPORT passed on, as with mpirun -x";
    let (seconds, hint) = (timeout.as_secs_f64(), if call == Call::Init { hint } else { "" });
    let message = format!("MPI_{call} has not returned for {seconds} s (--timeout){hint}");
    Error::Failed { rank: rank(), unavailable: false, message }
}

/// Saves the results, reports `error` and aborts the job. Rank 0 prints the error, and another rank prints it only if
/// rank 0 does not respond. `is_finalizing` is true inside `MPI_Finalize` or `MPI_Abort`.
fn end(error: Error, is_over: bool) -> ! {
    let (failure, lookout) = (Failure::from(error.clone()), LOOKOUT.get().filter(|_| !is_over));
    rites::perform(&failure);
    let speaks = rank() == 0 || lookout.is_none() || matches!(error, Error::Died { rank: 0, .. });
    if speaks {
        failure.report();
    }
    lookout.iter().for_each(|lookout| lookout.announce(error.clone()));
    let mut ticks = iter::repeat_with(|| thread::sleep(TICK)).take(PARTING.div_duration_f64(TICK) as usize);
    if !speaks && !ticks.any(|()| lookout.is_some_and(Lookout::is_alone)) {
        failure.report();
    }

    let code = if is_over { Exit::Broke } else { failure.exit } as u8;
    await_output_read();
    // Abort the job explicitly. Otherwise the launcher reports the signal with which it kills the other ranks.
    match World::get() {
        Some(_) if is_over => {}
        Some(world) if !watch::has_aborted() => {
            allow_abort();
            let _ = thread::Builder::new().spawn(move || world.abort(code));
            thread::sleep(PARTING);
        }
        // The relay keeps running, because Intel MPI repeats its request to abort until it is killed.
        _ => {
            thread::sleep(FOR_OTHERS_TO_REPORT);
            abort_through_pmi(code, RELAY.lock().unwrap_or_else(PoisonError::into_inner).as_ref());
        }
    }
    watch::exit_now(code)
}

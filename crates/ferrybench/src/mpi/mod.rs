//! Loads and initializes the user's MPI library.
//!
//! MPI can be initialized only once per launch, and only by the processes that the launcher started. All runs over MPI
//! therefore happen in those processes, whereas other transports get new processes for each run.

mod warden;

use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Duration;

use ferrybench_harness::Site;
use ferrybench_memory::mpi::World;
use ferrybench_ranks::{
    Group, Mpi, launcher_rank, launcher_size, mpi_libraries, refusal_without_mpi, require_belonging,
};
use ferrybench_system::binding_for_now;

pub(crate) use self::warden::watch_over;
use crate::failure::{Exit, Failure};
use crate::fresh;

/// The header note for a run that a launcher started and that uses a transport other than MPI.
pub(crate) const NOT_MEASURED: &str =
    "MPI is not what is measured: the launcher only started the ranks; --transport mpi measures MPI";
/// The header note for repeats over MPI.
pub(crate) const SHARED_PROCESSES: &str = "MPI starts once for each launch, so its runs share their processes";
const NO_LAUNCHER: &str = "transport mpi needs an MPI's launcher to start two ranks or more, \
                           as in mpirun -np 2 or srun -n 2; ferry verify takes that as --launch";

/// The result of the only attempt to initialize MPI.
static OUTCOME: OnceLock<Result<Started, String>> = OnceLock::new();

/// The settings for initializing MPI.
pub(crate) struct Wish {
    /// The value of `--mpi-library`. By default the launcher's library is used.
    pub(crate) library: Option<PathBuf>,
    /// The placement whose GPU is opened before `MPI_Init` and stays open. With `None`, no GPU is opened.
    pub(crate) site: Option<Site>,
}

/// An initialized MPI library, through which the ranks can connect to each other.
struct Started(&'static World);

impl Wish {
    /// Initializes MPI on the first call. Later calls return the same result. Collective.
    pub(crate) fn start(&self, timeout: Duration) -> Result<&'static dyn Mpi, Failure> {
        self.start_once(timeout, "put the launcher's MPI on LD_LIBRARY_PATH, or name it with --mpi-library")
    }

    /// Works like [`Self::init`]. `remedy` is appended to errors, and tells the user how to select another library.
    fn start_once(&self, timeout: Duration, remedy: &str) -> Result<&'static dyn Mpi, Failure> {
        // If MPI fails to initialize, the ranks may still use PMI directly, so the relay must stop intercepting it.
        OUTCOME.get_or_init(|| self.try_to_start(timeout, remedy).inspect_err(|_| warden::allow_abort()));
        running()
    }

    fn try_to_start(&self, timeout: Duration, remedy: &str) -> Result<Started, String> {
        let found = mpi_libraries().filter(|_| !fresh::is_this_run()).ok_or(NO_LAUNCHER)?;
        // The dynamic loader does not search the current directory for a plain file name, so make the path absolute.
        let named = self.library.as_ref().map(|file| file.canonicalize().unwrap_or(file.clone()));
        warden::start(timeout).map_err(|error| format!("cannot watch over MPI: {error}"))?;
        self.site.iter().for_each(Site::open_gpu_for_mpi);
        let world = World::start(&named.map_or(found, |file| vec![file]));
        let started = Started(world.map_err(|error| format!("{error}; {remedy}"))?);
        if is_only_cray_rank() {
            started.finish(0);
            return Err(NO_LAUNCHER.into());
        }
        require_belonging(&started, remedy).map(|()| started)
    }
}

/// Initializes MPI only to connect the ranks, under a launcher that offers no other way. Returns `None` if this process
/// is the only rank. `advice` is appended to the error if MPI cannot be initialized. Collective.
pub(crate) fn start_to_meet(timeout: Duration, refusal: &str) -> Result<Option<&'static dyn Mpi>, Failure> {
    match (Wish { library: None, site: None }).start_once(timeout, "put the launcher's MPI on LD_LIBRARY_PATH") {
        Ok(mpi) => Ok(Some(mpi)),
        Err(_) if is_only_cray_rank() => Ok(None),
        Err(failure) => Err(Failure::new(failure.exit, format!("{}. {refusal}", failure.text()))),
    }
}

/// Returns whether Cray MPICH reports this process as the only rank. Cray's launchers may not export the rank count, so
/// its answer is trusted. Any other MPI that reports one rank may just not support the launcher.
fn is_only_cray_rank() -> bool {
    let is_alone = World::get().is_some_and(|world| world.size == 1 && world.about.version.contains("CRAY MPICH"));
    is_alone && launcher_rank() == Some(0) && refusal_without_mpi().is_some() && launcher_size().is_none()
}

/// Returns the MPI of this process. Fails with the reason if it has not been initialized.
pub(crate) fn running() -> Result<&'static dyn Mpi, Failure> {
    match OUTCOME.get() {
        Some(Ok(started)) => Ok(started),
        Some(Err(why)) => Err(Failure::new(Exit::Unavailable, why)),
        None => Err(Failure::new(Exit::Unavailable, NO_LAUNCHER)),
    }
}

/// Runs `body` in this process on the two ranks of `group`, and restores the CPU affinity afterwards. Collective.
///
/// The ranks can continue with another run after corrupted data or an unsupported case. A runtime error aborts the
/// group, because MPI may still hold messages that will never be received.
pub(crate) fn in_place(group: &Group, part: impl FnOnce(&Group) -> Result<(), Failure>) -> Result<(), Failure> {
    running()?;
    let pair = group.pair_with(1 - group.rank())?;
    let outcome = binding_for_now(|| part(&pair));
    if let Some(failure) = outcome.as_ref().err().filter(|failure| failure.exit == Exit::Broke) {
        group.abort(false, failure.text());
    }
    let both_are_done = group.barrier();
    outcome.and_then(|()| Ok(both_are_done?))
}

/// Returns this process's rank according to MPI, or otherwise the launcher, or otherwise 0.
fn rank() -> usize {
    World::get().map(|world| world.rank).or(launcher_rank()).unwrap_or_default()
}

impl Mpi for Started {
    fn place(&self) -> (usize, usize) {
        (self.0.rank, self.0.size)
    }

    fn broadcast(&self, bytes: &mut [u8]) -> Result<(), String> {
        self.0.broadcast(bytes).map_err(|error| error.to_string())
    }

    fn progress(&self) {
        self.0.progress();
    }

    fn finish(&self, code: u8) {
        warden::expect_exit(code);
        self.0.finish();
    }

    fn abort(&self, code: u8) {
        warden::expect_exit(code);
        warden::allow_abort();
        self.0.abort(code);
    }
}

//! Starting the user's MPI.
//!
//! That can be done once for each launch, by the processes that the launcher has started. So where other transports get
//! fresh processes for each run, all that goes over MPI runs in place.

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

/// For the header of a run that a launcher has started over another transport.
pub(crate) const NOT_MEASURED: &str =
    "MPI is not what is measured: the launcher only started the ranks; --transport mpi measures MPI";
pub(crate) const SHARED_PROCESSES: &str = "MPI starts once for each launch, so its runs share their processes";
const NO_LAUNCHER: &str = "transport mpi needs an MPI's launcher to start two ranks or more, \
                           as in mpirun -np 2 or srun -n 2; ferry verify takes that as --launch";

/// Whether it has started, or why not.
static OUTCOME: OnceLock<Result<Started, String>> = OnceLock::new();

/// What it takes to start it.
pub(crate) struct Wish {
    pub(crate) library: Option<PathBuf>,
    /// The one that this process keeps for life, if it does.
    pub(crate) site: Option<Site>,
}

struct Started(&'static World);

impl Wish {
    pub(crate) fn start(&self, timeout: Duration) -> Result<&'static dyn Mpi, Failure> {
        self.start_once(timeout, "put the launcher's MPI on LD_LIBRARY_PATH, or name it with --mpi-library")
    }

    /// `remedy` says how to choose another library.
    fn start_once(&self, timeout: Duration, remedy: &str) -> Result<&'static dyn Mpi, Failure> {
        // Without MPI, the ranks may yet talk to the launcher themselves.
        OUTCOME.get_or_init(|| self.try_to_start(timeout, remedy).inspect_err(|_| warden::allow_abort()));
        running()
    }

    fn try_to_start(&self, timeout: Duration, remedy: &str) -> Result<Started, String> {
        let found = mpi_libraries().filter(|_| !fresh::is_this_run()).ok_or(NO_LAUNCHER)?;
        // The loader does not look for a bare name in the current folder.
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

/// Starts MPI for ranks that can meet in no other way, whatever their transport. None if this process is the only rank.
/// `refusal` is what to tell the user if it does not start.
pub(crate) fn start_to_meet(timeout: Duration, refusal: &str) -> Result<Option<&'static dyn Mpi>, Failure> {
    match (Wish { library: None, site: None }).start_once(timeout, "put the launcher's MPI on LD_LIBRARY_PATH") {
        Ok(mpi) => Ok(Some(mpi)),
        Err(_) if is_only_cray_rank() => Ok(None),
        Err(failure) => Err(Failure::new(failure.exit, format!("{}. {refusal}", failure.text()))),
    }
}

/// Cray's launchers may not say how many ranks they have started. Any other MPI that counts one rank may just not
/// understand them.
fn is_only_cray_rank() -> bool {
    let is_alone = World::get().is_some_and(|world| world.size == 1 && world.about.version.contains("CRAY MPICH"));
    is_alone && launcher_rank() == Some(0) && refusal_without_mpi().is_some() && launcher_size().is_none()
}

/// The MPI of this process, or why it has none.
pub(crate) fn running() -> Result<&'static dyn Mpi, Failure> {
    match OUTCOME.get() {
        Some(Ok(started)) => Ok(started),
        Some(Err(why)) => Err(Failure::new(Exit::Unavailable, why)),
        None => Err(Failure::new(Exit::Unavailable, NO_LAUNCHER)),
    }
}

/// Does a part that would have had fresh processes, as one of the two ranks of `group`. Where it finds wrong data or
/// cannot run, they can go on to another. After anything else, MPI may hold messages that nobody will ask for.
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

/// This process's rank, as far as it is known.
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

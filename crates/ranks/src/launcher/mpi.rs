//! Finds the MPI library that matches the launcher, and defines the MPI operations that the bootstrap needs.

use std::path::{Path, PathBuf};
use std::{env, fs};

use super::{Job, Service, ancestors};

const OPEN_MPI: &[&str] = &["libmpi.so.40"];
/// The standard soname of the MPICH ABI, followed by those of Debian's MPICH, Cray MPICH and MVAPICH.
const MPICH: &[&str] = &["libmpi.so.12", "libmpich.so.12", "libmpi_cray.so.12", "libmpi.so.0"];
/// The programs with which MPI launchers start the ranks on a node.
const STARTERS: [&str; 7] = ["orterun", "orted", "prte", "prted", "hydra_pmi_proxy", "mpiexec.hydra", "mpispawn"];

/// An MPI library on which `MPI_Init` has succeeded.
pub trait Mpi: Sync {
    /// Returns this process's rank in `MPI_COMM_WORLD` and the size of that communicator.
    fn place(&self) -> (usize, usize);
    /// Copies rank 0's bytes to every rank. Collective.
    fn broadcast(&self, bytes: &mut [u8]) -> Result<(), String>;
    /// Runs the library's progress engine while this rank waits for something else.
    fn progress(&self);
    /// Finalizes MPI before the process exits with `code`. Collective.
    fn finish(&self, code: u8);
    /// Asks the launcher to end every rank with the exit code `code`.
    fn abort(&self, code: u8);
}

/// Returns the files that may be the launcher's MPI library, with the most likely first. Returns `None` without a
/// launcher, and under `torchrun`.
pub fn mpi_libraries() -> Option<Vec<PathBuf>> {
    let names = match Job::here() {
        Some(Job { kind: "torchrun", .. }) => return None,
        Some(Job { kind: "PMI", .. } | Job { service: Service::OnlyMpi { .. }, .. }) => MPICH.to_vec(),
        Some(_) if env::var_os("OMPI_COMM_WORLD_SIZE").is_some() => OPEN_MPI.to_vec(),
        Some(Job { service: Service::Pmix, .. }) => [OPEN_MPI, MPICH].concat(),
        Some(_) => [MPICH, OPEN_MPI].concat(),
        None => return None,
    };
    let programs = ancestors().filter_map(|process| fs::read_link(format!("/proc/{process}/exe")).ok());
    let starter = programs.into_iter().find(|program| STARTERS.iter().any(|name| program.ends_with(name)));
    let path = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    Some(candidates(&names, starter.as_deref(), env::split_paths(&path)))
}

/// Returns whether the launcher clearly has a matching MPI library.
///
/// Slurm has no MPI of its own, so under `srun` a library must be on `LD_LIBRARY_PATH`: initializing an unrelated
/// library may end the job. Open MPI may also end the job in a step without PMIx, so it does not count there.
pub fn launcher_has_mpi() -> bool {
    mpi_libraries().is_some_and(|files| match Job::here() {
        Some(Job { kind: "srun", service, .. }) => {
            let is_open_mpi = OPEN_MPI.iter().any(|name| files[0].ends_with(name));
            files[0].is_absolute() && (service == Service::Pmix || !is_open_mpi)
        }
        Some(Job { service: Service::Unusable { .. }, .. }) => false,
        _ => true,
    })
}

/// Returns the error message for a failed MPI initialization, if the ranks can connect only through MPI.
pub fn refusal_without_mpi() -> Option<String> {
    Job::here().filter(|job| matches!(job.service, Service::OnlyMpi { .. }))?.refusal()
}

/// Fails unless MPI's world has several ranks, and as many as the launcher started. A library that does not match the
/// launcher treats each process as a job of its own. `remedy` is the advice on how to select another library.
pub fn require_belonging(mpi: &dyn Mpi, remedy: &str) -> Result<(), String> {
    let (rank, size) = mpi.place();
    if size > 1 && Job::here().and_then(|job| job.size).is_none_or(|started| started == size) {
        return Ok(());
    }
    Err(format!(
        "the MPI library takes this process for rank {rank} of {size}, so it does not belong to this launcher; \
         {remedy}{}",
        srun_advice()
    ))
}

/// Returns extra advice for a failed MPI initialization under `srun`, and an empty string under other launchers.
pub fn srun_advice() -> &'static str {
    match Job::here() {
        Some(Job { kind: "srun", .. }) => ", or give srun --mpi=pmix for Open MPI and --mpi=pmi2 for MPICH's kind",
        _ => "",
    }
}

/// Lists library candidates in search order: those in the launcher's installation prefix unless it is `/usr`, then
/// those in each directory of `path`, and last the bare names for the dynamic loader to resolve.
fn candidates(names: &[&str], starter: Option<&Path>, path: impl Iterator<Item = PathBuf>) -> Vec<PathBuf> {
    let prefix = starter.and_then(|program| program.ancestors().nth(2)).filter(|&prefix| prefix != Path::new("/usr"));
    let beside =
        prefix.into_iter().flat_map(|prefix| ["lib", "lib64", "lib/release"].map(|folder| prefix.join(folder)));
    let files = beside.chain(path).flat_map(|folder| names.iter().map(move |name| folder.join(name)));
    files.filter(|file| file.is_absolute() && file.exists()).chain(names.iter().map(Into::into)).collect()
}

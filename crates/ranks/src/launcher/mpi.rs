//! The MPI that belongs to the launcher: where its library is, and what ranks ask of it once it has started.

use std::path::{Path, PathBuf};
use std::{env, fs};

use super::{Job, Service, ancestors};

const OPEN_MPI: &[&str] = &["libmpi.so.40"];
/// The name that MPICH's ABI goes by, and then Debian's, Cray's and MVAPICH's.
const MPICH: &[&str] = &["libmpi.so.12", "libmpich.so.12", "libmpi_cray.so.12", "libmpi.so.0"];
/// The programs that start ranks on a node.
const STARTERS: [&str; 7] = ["orterun", "orted", "prte", "prted", "hydra_pmi_proxy", "mpiexec.hydra", "mpispawn"];

/// An MPI that has started.
pub trait Mpi: Sync {
    /// This process's rank, and how many there are.
    fn place(&self) -> (usize, usize);
    /// Gives every rank the bytes of rank 0.
    fn broadcast(&self, bytes: &mut [u8]) -> Result<(), String>;
    /// Lets it work, while this rank waits for something else.
    fn progress(&self);
    /// Ends it, on every rank.
    fn finish(&self, code: u8);
    /// Has the launcher end every rank.
    fn abort(&self, code: u8);
}

/// The files that may be the launcher's MPI, the likeliest first. None if no launcher that has one started this.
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

/// Whether it is plain that an MPI goes with the launcher. Slurm has none of its own, so there one has to be on the
/// library path: a stray one may end the job when it is started. So may Open MPI in a step without PMIx.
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

/// If the ranks can meet only through MPI, what to tell a user whose MPI does not start.
pub fn refusal_without_mpi() -> Option<String> {
    Job::here().filter(|job| matches!(job.service, Service::OnlyMpi { .. }))?.refusal()
}

/// A library that does not understand the launcher takes each process for a job of its own. `remedy` says how to choose another.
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

/// A further remedy for an MPI that does not start, if the launcher is `srun`.
pub fn srun_advice() -> &'static str {
    match Job::here() {
        Some(Job { kind: "srun", .. }) => ", or give srun --mpi=pmix for Open MPI and --mpi=pmi2 for MPICH's kind",
        _ => "",
    }
}

/// Beside the launcher, unless that is the system's; on the library path, folder by folder; and by name alone.
fn candidates(names: &[&str], starter: Option<&Path>, path: impl Iterator<Item = PathBuf>) -> Vec<PathBuf> {
    let prefix = starter.and_then(|program| program.ancestors().nth(2)).filter(|&prefix| prefix != Path::new("/usr"));
    let beside =
        prefix.into_iter().flat_map(|prefix| ["lib", "lib64", "lib/release"].map(|folder| prefix.join(folder)));
    let files = beside.chain(path).flat_map(|folder| names.iter().map(move |name| folder.join(name)));
    files.filter(|file| file.is_absolute() && file.exists()).chain(names.iter().map(Into::into)).collect()
}

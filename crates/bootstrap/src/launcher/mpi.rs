//! Finds the MPI library that matches the launcher, and defines the MPI operations that the bootstrap needs.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fs};

use ferrybench_system::ancestors;

use super::environment::{BootstrapService, LaunchInfo, Launcher};
use super::{cray, pmix};

const OPEN_MPI_SONAMES: &[&str] = &["libmpi.so.40"];
/// The standard soname of the MPICH ABI, followed by those of Debian's MPICH, Cray MPICH and MVAPICH.
const MPICH_SONAMES: &[&str] = &["libmpi.so.12", "libmpich.so.12", "libmpi_cray.so.12", "libmpi.so.0"];
/// The sonames of the standard ABI of MPI 5, which a library of either family may have.
const STANDARD_ABI_SONAMES: &[&str] = &["libmpi_abi.so.1", "libmpi_abi.so.0"];
/// The programs with which MPI launchers start the ranks on a node.
const LAUNCHER_PROGRAMS: [&str; 8] =
    ["orterun", "orted", "prte", "prted", "prterun", "hydra_pmi_proxy", "mpiexec.hydra", "mpispawn"];

/// Whether libpmix could not be loaded. It is set only once [`why_connect_through_mpi`] has tried.
static LACKS_LIBPMIX: OnceLock<bool> = OnceLock::new();

/// An MPI library on which `MPI_Init` has succeeded.
pub trait MpiRuntime: Sync {
    /// Returns this process's rank in `MPI_COMM_WORLD` and the size of that communicator.
    fn rank_and_size(&self) -> (usize, usize);
    /// Copies rank 0's bytes to every rank. Collective.
    fn broadcast(&self, bytes: &mut [u8]) -> Result<(), String>;
    /// Runs the library's progress engine while this rank waits for something else.
    fn progress(&self);
    /// Finalizes MPI before the process exits with `code`. Collective.
    fn finalize(&self, code: u8);
    /// Asks the launcher to end every rank with the exit code `code`.
    fn abort(&self, code: u8);
}

/// Returns the files that may be the launcher's MPI library, with the most likely first. Returns `None` without a
/// launcher, and under `torchrun`.
pub fn mpi_library_candidates() -> Option<Vec<PathBuf>> {
    let job = LaunchInfo::detect()?;
    let names = match (job.launcher, job.service) {
        (Launcher::Torchrun, _) => return None,
        (Launcher::Pmi, _) | (_, BootstrapService::OnlyMpi(_)) => MPICH_SONAMES.to_vec(),
        _ if env::var_os("OMPI_COMM_WORLD_SIZE").is_some() => OPEN_MPI_SONAMES.to_vec(),
        (_, service) if service.is_pmix() => [OPEN_MPI_SONAMES, MPICH_SONAMES].concat(),
        _ => [MPICH_SONAMES, OPEN_MPI_SONAMES].concat(),
    };
    let programs = ancestors().filter_map(|process| fs::read_link(format!("/proc/{process}/exe")).ok());
    let launcher_program =
        programs.into_iter().find(|program| LAUNCHER_PROGRAMS.iter().any(|name| program.ends_with(name)));
    let path = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    // An MPI's own launcher can inherit the variables of Cray's, which started its daemons.
    let cray_library = cray::module_library().filter(|_| job.launcher != Launcher::Pmi && names != OPEN_MPI_SONAMES);
    Some(candidates(&names, launcher_program.as_deref(), env::split_paths(&path), cray_library))
}

/// Returns whether an MPI library can be assumed to match the launcher, so that it is safe to initialize.
///
/// Initializing a library that does not match may end the job. Slurm has no MPI of its own, so under `srun` only a
/// library on `LD_LIBRARY_PATH` or from Cray's module counts. One that may be Open MPI also needs a step with PMIx.
pub fn launcher_has_mpi() -> bool {
    mpi_library_candidates().is_some_and(|files| match LaunchInfo::detect() {
        Some(LaunchInfo { launcher: Launcher::Srun, service, .. }) => {
            let may_be_open_mpi =
                OPEN_MPI_SONAMES.iter().chain(STANDARD_ABI_SONAMES).any(|name| files[0].ends_with(name));
            files[0].is_absolute() && (service.is_pmix() || !may_be_open_mpi)
        }
        Some(LaunchInfo { service: BootstrapService::Unusable(_), .. }) => false,
        _ => true,
    })
}

/// Returns the error message for a failed MPI initialization, if the ranks can connect only through MPI.
pub fn mpi_required_message() -> Option<String> {
    let without_libpmix = "The launcher provides PMIx, but libpmix.so.2 cannot be loaded, so the ranks need MPI to \
        find each other. To do without MPI, add the launcher's libpmix to LD_LIBRARY_PATH";
    match LaunchInfo::detect()? {
        job if matches!(job.service, BootstrapService::OnlyMpi(_)) => job.unsupported_reason(),
        _ => (LACKS_LIBPMIX.get() == Some(&true)).then(|| without_libpmix.into()),
    }
}

/// Works like [`mpi_required_message`], but first tries to load libpmix under a launcher with PMIx, such as Cray PALS.
/// Call it only if MPI will not be measured, because that library may need another copy of libpmix.
pub fn why_connect_through_mpi() -> Option<String> {
    if LaunchInfo::detect()?.service == BootstrapService::Pmix {
        LACKS_LIBPMIX.get_or_init(|| pmix::load().is_err());
    }
    mpi_required_message()
}

/// Returns whether the launcher may have started this process alone, although its variables do not say so. Only its MPI
/// library then knows the number of ranks.
pub fn may_be_only_rank() -> bool {
    let is_first = |job| matches!(job, LaunchInfo { rank: 0, size: None, service: BootstrapService::OnlyMpi(_), .. });
    LaunchInfo::detect().is_some_and(is_first) && !cray::has_other_local_ranks()
}

/// Fails unless MPI's world has several ranks, and as many as the launcher started. A library that does not match the
/// launcher treats each process as a job of its own. `remedy` is the advice on how to select another library.
pub fn check_world_size(mpi: &dyn MpiRuntime, remedy: &str) -> Result<(), String> {
    let (rank, size) = mpi.rank_and_size();
    if size > 1 && LaunchInfo::detect().and_then(|job| job.size).is_none_or(|started| started == size) {
        return Ok(());
    }
    Err(format!(
        "the MPI library reports this process as rank {rank} of {size}, so the library does not match this \
         launcher; {remedy}{}",
        srun_advice()
    ))
}

/// Returns extra advice for a failed MPI initialization under `srun`, and an empty string under other launchers.
pub fn srun_advice() -> &'static str {
    let is_srun = LaunchInfo::detect().is_some_and(|job| job.launcher == Launcher::Srun);
    if is_srun { ", or give srun --mpi=pmix for Open MPI and --mpi=pmi2 for MPICH and its derivatives" } else { "" }
}

/// Lists library candidates in search order: those in the launcher's installation prefix unless it is `/usr`, then
/// those in each directory of `path`, then `cray_library`, and last the bare names for the dynamic loader to resolve.
fn candidates(
    names: &[&str],
    launcher_program: Option<&Path>,
    path: impl Iterator<Item = PathBuf>,
    cray_library: Option<PathBuf>,
) -> Vec<PathBuf> {
    let prefix =
        launcher_program.and_then(|program| program.ancestors().nth(2)).filter(|&prefix| prefix != Path::new("/usr"));
    let prefix_directories =
        prefix.into_iter().flat_map(|prefix| ["lib", "lib64", "lib/release"].map(|directory| prefix.join(directory)));
    let directories = prefix_directories.chain(path).filter(|directory| directory.is_absolute());
    let files = directories.flat_map(|directory| libraries_in(&directory, names));
    files.chain(cray_library).chain(names.iter().chain(STANDARD_ABI_SONAMES).map(Into::into)).collect()
}

/// Returns the libraries in `directory` that have one of these names. A library with the standard ABI counts only in a
/// directory that has no other. Beside another it is the same MPI, which is either listed already or does not match the
/// launcher.
fn libraries_in(directory: &Path, names: &[&str]) -> Vec<PathBuf> {
    let has_own_abi = OPEN_MPI_SONAMES.iter().chain(MPICH_SONAMES).any(|name| directory.join(name).exists());
    let names = if has_own_abi { names } else { STANDARD_ABI_SONAMES };
    names.iter().map(|name| directory.join(name)).filter(|file| file.exists()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_standard_abi_is_a_candidate_only_where_it_is_the_only_library() {
        let root = tempfile::tempdir().unwrap();
        let files = ["open/libmpi.so.40", "open/libmpi_abi.so.1", "abi/libmpi_abi.so.1"];
        for file in files.iter().chain(&["mpich/libmpi.so.12", "mpich/libmpi_abi.so.1"]) {
            let file = root.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).and_then(|()| fs::write(file, "")).unwrap();
        }
        let path = ["open", "abi", "mpich"].into_iter().map(|directory| root.path().join(directory));
        let found = candidates(&["libmpi.so.12"], None, path, Some("cray".into()));
        let found = found.iter().map(|file| file.strip_prefix(&root).unwrap_or(file).to_str().unwrap());
        assert_eq!(
            found.collect::<Vec<_>>().join(" "),
            "abi/libmpi_abi.so.1 mpich/libmpi.so.12 cray libmpi.so.12 libmpi_abi.so.1 libmpi_abi.so.0"
        );
    }
}

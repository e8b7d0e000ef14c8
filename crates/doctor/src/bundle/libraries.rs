//! Finds the versions of the libraries that the facts do not name. Loading one may crash or hang, so this runs in a
//! separate process.

use std::fs;
use std::path::PathBuf;

use ferrybench_bindings::gdrcopy::Gdrcopy;
use ferrybench_bindings::mpi::LibraryInfo;
use ferrybench_bindings::ofi::DomainInfo;
use ferrybench_bindings::verbs::Hca;
use serde::{Deserialize, Serialize};

/// A library to load.
#[derive(Clone, Serialize, Deserialize, strum::Display)]
pub enum LibraryProbe {
    /// rdma-core's libibverbs.
    #[strum(to_string = "libibverbs")]
    Verbs,
    /// The libfabric that the `ofi` transport would load.
    #[strum(to_string = "libfabric")]
    Libfabric,
    /// GDRCopy, with the value of `--gdrcopy-library`.
    #[strum(to_string = "GDRCopy")]
    Gdrcopy(Option<PathBuf>),
    /// The first of these MPI libraries that can be loaded. It is not initialized.
    #[strum(to_string = "MPI")]
    Mpi(Vec<PathBuf>),
}

impl LibraryProbe {
    /// Loads the library, and returns its version and its file, or why it cannot be loaded.
    pub fn run(&self) -> Result<String, String> {
        let (version, file_name) = match self {
            // libibverbs has no call for its version, but the name of its file ends in that of rdma-core.
            Self::Verbs => (Hca::open_all().map(|_| None), "/libibverbs.so"),
            Self::Libfabric => {
                (DomainInfo::list(&[], false).map(|domains| domains.first().map(DomainInfo::library)), "/libfabric.so")
            }
            Self::Gdrcopy(path) => (Gdrcopy::open(path.as_deref()).map(|open| Some(open.describe())), "/libgdrapi.so"),
            Self::Mpi(files) => {
                let library = LibraryInfo::load(files).map_err(|error| error.to_string())?;
                return Ok(format!("{}, from {}", library.version, library.file));
            }
        };
        match (version, loaded_file(file_name)) {
            (Ok(Some(version)), Some(file)) => Ok(format!("{version}, from {file}")),
            (Ok(None), Some(text)) | (Ok(Some(text)), None) => Ok(text),
            (Ok(None), None) => Err("its file has an unusual name".into()),
            (Err(error), Some(file)) => Ok(format!("{file} ({error})")),
            (Err(error), None) => Err(error.to_string()),
        }
    }
}

/// Returns the path of the mapped file that contains `name`. The kernel gives it without symbolic links.
fn loaded_file(name: &str) -> Option<String> {
    let maps = fs::read_to_string("/proc/self/maps").ok()?;
    let line = maps.lines().find(|line| line.contains(name))?;
    Some(line[line.find('/')?..].into())
}

//! Loads an MPI library and looks up its functions.
//!
//! Functions are looked up in the global scope, as in a program that is linked with MPI. A library in `LD_PRELOAD` can
//! therefore wrap them.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_int, c_void};
use std::path::{Path, PathBuf};
use std::{env, fs, mem};

use ferrybench_memory::{Error, Result};
use libloading::os::unix::{self, RTLD_GLOBAL, RTLD_LAZY};

use super::abi::{Abi, Handle, Handles, Status};
use super::variables::tuning_variables;
use crate::dynlib::{c_string, functions, loader_error_text};

/// The `MPI_MAX_LIBRARY_VERSION_STRING` of MPICH and of the standard ABI, which is larger than Open MPI's.
const MAX_VERSION_BYTES: usize = 8192;
/// The name of Cray MPICH in its version string.
pub(super) const CRAY_MPICH: &str = "CRAY MPICH";

functions! {
    struct Functions;
    required {
        fn MPI_Get_library_version(*mut u8, *mut c_int) -> c_int;
        fn MPI_Init(*mut c_int, *mut c_void) -> c_int;
        fn MPI_Finalize() -> c_int;
        fn MPI_Abort(Handle, c_int) -> c_int;
        fn MPI_Comm_rank(Handle, *mut c_int) -> c_int;
        fn MPI_Comm_size(Handle, *mut c_int) -> c_int;
        fn MPI_Comm_set_errhandler(Handle, Handle) -> c_int;
        fn MPI_Error_string(c_int, *mut u8, *mut c_int) -> c_int;
        fn MPI_Barrier(Handle) -> c_int;
        fn MPI_Allgather(*const u8, c_int, Handle, *mut u8, c_int, Handle, Handle) -> c_int;
        fn MPI_Send(u64, c_int, Handle, c_int, c_int, Handle) -> c_int;
        fn MPI_Recv(u64, c_int, Handle, c_int, c_int, Handle, *mut Status) -> c_int;
        fn MPI_Isend(u64, c_int, Handle, c_int, c_int, Handle, *mut u8) -> c_int;
        fn MPI_Irecv(u64, c_int, Handle, c_int, c_int, Handle, *mut u8) -> c_int;
        fn MPI_Test(*mut Handle, *mut c_int, *mut Status) -> c_int;
        fn MPI_Wait(*mut Handle, *mut Status) -> c_int;
        fn MPI_Waitall(c_int, *mut u8, *mut Status) -> c_int;
        fn MPI_Request_get_status(Handle, *mut c_int, *mut Status) -> c_int;
        fn MPI_Iprobe(c_int, c_int, Handle, *mut c_int, *mut Status) -> c_int;
        fn MPI_Error_class(c_int, *mut c_int) -> c_int;
        fn MPI_Get_address(u64, *mut isize) -> c_int;
        fn MPI_Comm_group(Handle, *mut Handle) -> c_int;
        fn MPI_Group_incl(Handle, c_int, *const c_int, *mut Handle) -> c_int;
        fn MPI_Group_free(*mut Handle) -> c_int;
        fn MPI_Win_create(u64, isize, c_int, Handle, Handle, *mut Handle) -> c_int;
        fn MPI_Win_allocate(isize, c_int, Handle, Handle, *mut u64, *mut Handle) -> c_int;
        fn MPI_Win_create_dynamic(Handle, Handle, *mut Handle) -> c_int;
        fn MPI_Win_attach(Handle, u64, isize) -> c_int;
        fn MPI_Win_detach(Handle, u64) -> c_int;
        fn MPI_Win_set_errhandler(Handle, Handle) -> c_int;
        fn MPI_Win_free(*mut Handle) -> c_int;
        fn MPI_Win_lock(c_int, c_int, c_int, Handle) -> c_int;
        fn MPI_Win_unlock(c_int, Handle) -> c_int;
        fn MPI_Win_lock_all(c_int, Handle) -> c_int;
        fn MPI_Win_unlock_all(Handle) -> c_int;
        fn MPI_Win_flush(c_int, Handle) -> c_int;
        fn MPI_Win_flush_local(c_int, Handle) -> c_int;
        fn MPI_Win_sync(Handle) -> c_int;
        fn MPI_Win_fence(c_int, Handle) -> c_int;
        fn MPI_Win_post(Handle, c_int, Handle) -> c_int;
        fn MPI_Win_start(Handle, c_int, Handle) -> c_int;
        fn MPI_Win_complete(Handle) -> c_int;
        fn MPI_Win_wait(Handle) -> c_int;
        fn MPI_Put(u64, c_int, Handle, c_int, isize, c_int, Handle, Handle) -> c_int;
        fn MPI_Get(u64, c_int, Handle, c_int, isize, c_int, Handle, Handle) -> c_int;
        fn MPI_Accumulate(u64, c_int, Handle, c_int, isize, c_int, Handle, Handle, Handle) -> c_int;
        fn MPI_Get_accumulate(
            u64, c_int, Handle, u64, c_int, Handle, c_int, isize, c_int, Handle, Handle, Handle
        ) -> c_int;
        fn MPI_Fetch_and_op(u64, u64, Handle, c_int, isize, Handle, Handle) -> c_int;
        fn MPI_Compare_and_swap(u64, u64, u64, Handle, c_int, isize, Handle) -> c_int;
    }
    optional {
        fn MPIX_Query_cuda_support() -> c_int;
        fn MPI_Abi_get_version(*mut c_int, *mut c_int) -> c_int;
    }
}

/// The file, version and configuration of an MPI library.
#[derive(Clone, Debug)]
pub struct LibraryInfo {
    /// The path of the shared library that provides `MPI_Send`.
    pub file: String,
    /// The name and release, from `MPI_Get_library_version`.
    pub version: String,
    /// The environment variables that tune the library, as they were before `MPI_Init`. A value may be a secret.
    pub variables: BTreeMap<String, String>,
}

impl LibraryInfo {
    /// Loads the first of `files` that can be loaded, without initializing it, and describes it.
    pub fn load(files: &[PathBuf]) -> Result<Self> {
        load(files).map(|library| library.info)
    }

    /// Returns whether the library is Cray MPICH.
    pub fn is_cray_mpich(&self) -> bool {
        self.version.contains(CRAY_MPICH)
    }
}

/// A loaded MPI library.
pub(super) struct Library {
    pub(super) functions: Functions,
    pub(super) handles: Handles,
    pub(super) info: LibraryInfo,
}

/// Loads the first of `files` that can be loaded. Fails if that library is not MPI 3 or has an unknown ABI.
pub(super) fn load(files: &[PathBuf]) -> Result<Library> {
    let variables = tuning_variables(env::vars_os());
    let file = open_first(files).map_err(|why| Error::Unavailable(format!("no MPI library can be loaded ({why})")))?;
    let unsupported = |why: String| Error::Unavailable(format!("{} {why}", file.display()));
    let functions = Functions::bind(unix::Library::this().into())
        .map_err(|name| unsupported(format!("is not an MPI 3 library: it lacks {name}")))?;

    let (mut banner, mut len, mut major, mut minor) = (vec![0_u8; MAX_VERSION_BYTES + 1], 0, -1, -1);
    // SAFETY: MPI allows both calls before `MPI_Init`, and `banner` is large enough for every ABI.
    let standard_version = unsafe {
        (functions.MPI_Get_library_version)(banner.as_mut_ptr(), &mut len);
        functions.MPI_Abi_get_version.is_some_and(|get| get(&mut major, &mut minor) == 0).then_some(major)
    };
    let banner = c_string(&banner);
    let version = version(&banner);
    let abi = Abi::identify(&file.file_name().unwrap_or_default().to_string_lossy(), &banner, standard_version);
    let handles = abi.and_then(Abi::handles).map_err(|why| unsupported(format!("({version}) {why}")))?;
    let file = library_path_of(functions.MPI_Send as *const c_void).unwrap_or(file.into()).display().to_string();
    Ok(Library { functions, handles, info: LibraryInfo { file, version, variables } })
}

/// Loads the first of `files` that can be loaded into the global scope, for the life of the process, and returns its
/// name. Fails with the dynamic loader's message for each file.
pub(super) fn open_first(files: &[PathBuf]) -> std::result::Result<&Path, String> {
    let mut errors = Vec::new();
    for file in files {
        // SAFETY: the library's initializers have no preconditions. `RTLD_GLOBAL` lets its plugins find its symbols.
        match unsafe { unix::Library::open(Some(file), RTLD_LAZY | RTLD_GLOBAL) }.map(mem::forget) {
            Ok(()) => return Ok(file),
            Err(error) => errors.push(loader_error_text(&error)),
        }
    }
    Err(errors.join("; "))
}

/// Returns the canonical path of the shared library that defines `function`.
fn library_path_of(function: *const c_void) -> Option<PathBuf> {
    // SAFETY: all zeroes is a valid `Dl_info`, and on success `dli_fname` is a C string that the loader owns.
    let name = unsafe {
        let mut info: libc::Dl_info = mem::zeroed();
        (libc::dladdr(function, &mut info) != 0).then(|| CStr::from_ptr(info.dli_fname))?
    };
    fs::canonicalize(name.to_str().ok()?).ok()
}

/// Extracts the name and release from the output of `MPI_Get_library_version`, and drops the build details.
fn version(banner: &str) -> String {
    let line = banner.lines().next().unwrap_or_default().split(", package:").next().unwrap_or_default();
    let words = line.split([' ', '\t', ':']).filter(|word| !word.is_empty() && !word.eq_ignore_ascii_case("version"));
    words.collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_string_is_reduced_to_name_and_release() {
        let banners =
            ["Open MPI v5.0.1, package: Open MPI user@host, ident: 5.0.1", "MPICH Version:\t4.2\nMPICH ABI:\t16"];
        assert_eq!(banners.map(version), ["Open MPI v5.0.1", "MPICH 4.2"]);
    }
}

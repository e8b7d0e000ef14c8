//! The user's MPI library, loaded at run time, with Open MPI's ABI or MPICH's.
//!
//! A process can start MPI once, so there is one [`World`]. Only the thread that started it may use it,
//! except to abort.
#![allow(unsafe_code)]

mod library;
mod messages;
mod variables;
pub mod watch;

use std::collections::BTreeMap;
use std::ffi::{CStr, c_int};
use std::path::PathBuf;
use std::sync::OnceLock;
use std::{env, fs, ptr};

use self::library::{Functions, Handles, Library, Status};
pub use self::messages::{Datatype, Lane};
use self::watch::{Call, inside};
use crate::error::{Error, Result};

/// A tag that no message has.
const UNUSED_TAG: c_int = 7;
/// Above the `MPI_MAX_ERROR_STRING` of both ABIs.
const LONGEST_ERROR: usize = 2048;

static WORLD: OnceLock<World> = OnceLock::new();

/// `MPI_COMM_WORLD` of a library that has started.
pub struct World {
    functions: Functions,
    handles: Handles,
    /// This process's rank.
    pub rank: usize,
    /// How many ranks there are.
    pub size: usize,
    /// The library.
    pub about: About,
}

/// What tells one MPI, as it was set up, from another.
#[derive(Clone, Debug)]
pub struct About {
    /// The file that serves `MPI_Send`.
    pub file: String,
    /// The library's name and release, in its own words.
    pub version: String,
    /// Those of the environment that tune it, as they were before it started. A value may be a secret.
    pub variables: BTreeMap<String, String>,
}

impl World {
    /// Loads the first of `files` that can be loaded, and calls `MPI_Init`.
    pub fn start(files: &[PathBuf]) -> Result<&'static Self> {
        let variables = variables::tuning(env::vars_os());
        let Library { functions, handles, file, version } = Library::load(files)?;
        let mut world = Self { functions, handles, rank: 0, size: 0, about: About { file, version, variables } };
        let (mut rank, mut size) = (0, 0);
        watch::catch_endings();
        // SAFETY: MPI allows null arguments here.
        let status = inside(Call::Init, || unsafe { (functions.MPI_Init)(ptr::null_mut(), ptr::null_mut()) });
        // The library has put in handlers of its own.
        watch::catch_endings();
        if status != 0 {
            return Err(Error::Unavailable(format!("MPI_Init of {} failed with error {status}", world.about.file)));
        }
        // SAFETY: the handles are this library's, and the pointers are to locals.
        world.call(Call::Init, || unsafe {
            (functions.MPI_Comm_set_errhandler)(handles.world, handles.errors_return)
                | (functions.MPI_Comm_rank)(handles.world, &mut rank)
                | (functions.MPI_Comm_size)(handles.world, &mut size)
        })?;
        (world.rank, world.size) = (rank as usize, size as usize);
        Ok(WORLD.get_or_init(|| world))
    }

    /// The one that this process has started.
    pub fn get() -> Option<&'static Self> {
        WORLD.get()
    }

    /// Whether the library is wrapped by a stand-in of the tests.
    pub fn is_stand_in(&self) -> bool {
        self.functions.is_stand_in
    }

    /// Why it cannot take device memory, where that can be known.
    pub fn obstacle_to_devices(&self) -> Option<String> {
        let is_off = |variable: &str| env::var(variable).ok().is_none_or(|value| value == "0");
        let switches = [
            ("CRAY MPICH", "MPICH_GPU_SUPPORT_ENABLED"),
            ("MVAPICH2", "MV2_USE_CUDA"),
            ("Intel(R) MPI", "I_MPI_OFFLOAD"),
        ];
        let version = &self.about.version;
        if let Some((_, variable)) = switches.iter().find(|(name, _)| version.contains(name)) {
            return is_off(variable).then(|| format!("{version} is not CUDA-aware unless {variable}=1 is set"));
        }
        // SAFETY: it takes no argument.
        let denies = self.functions.MPIX_Query_cuda_support.is_some_and(|query| unsafe { query() } == 0);
        // Open MPI 4 speaks only for its own code, and hands device memory to a UCX that can take it.
        let maps = fs::read_to_string("/proc/self/maps").unwrap_or_default();
        let through_ucx = maps.contains("/mca_pml_ucx.so") && maps.contains("/libuct_cuda.so");
        (denies && !through_ucx)
            .then(|| format!("{version} is not CUDA-aware as it was built or set up (MPIX_Query_cuda_support says so)"))
    }

    /// Gives every rank the bytes of rank 0. All ranks send as much: a message one way alone would leave the rings of a
    /// shared-memory transport out of step, and a short message's latency depends on where in them it lies.
    pub fn broadcast(&self, bytes: &mut [u8]) -> Result<()> {
        let (mut all, count) = (vec![0; bytes.len() * self.size], bytes.len() as c_int);
        let Handles { char, world, .. } = self.handles;
        // SAFETY: the ranges are those of the slice and of the vector, which has room for every rank.
        self.call(Call::Allgather, || unsafe {
            (self.functions.MPI_Allgather)(bytes.as_ptr(), count, char, all.as_mut_ptr(), count, char, world)
        })?;
        bytes.copy_from_slice(&all[..bytes.len()]);
        Ok(())
    }

    /// Returns once every rank has called it.
    #[inline]
    pub fn barrier(&self) -> Result<()> {
        // SAFETY: the handle is this library's.
        self.call(Call::Barrier, || unsafe { (self.functions.MPI_Barrier)(self.handles.world) })
    }

    /// Lets the library work. A send that it has called complete may still be in its queues.
    pub fn progress(&self) {
        let (mut flag, mut status, world) = (0, Status::default(), self.handles.world);
        // SAFETY: the pointers are to locals. What is wrong shows in the next call that matters.
        inside(Call::Iprobe, || unsafe { (self.functions.MPI_Iprobe)(0, UNUSED_TAG, world, &mut flag, &mut status) });
    }

    /// Ends MPI, together with every other rank.
    pub fn finish(&self) {
        // SAFETY: it takes no argument. A library that cannot end well is no reason to spoil a run.
        inside(Call::Finalize, || unsafe { (self.functions.MPI_Finalize)() });
    }

    /// Has the launcher end every rank.
    pub fn abort(&self, code: u8) {
        // SAFETY: the handle is this library's.
        inside(Call::Abort, || unsafe { (self.functions.MPI_Abort)(self.handles.world, code.into()) });
    }

    #[inline(always)]
    fn call(&self, call: Call, body: impl FnOnce() -> c_int) -> Result<()> {
        match inside(call, body) {
            0 => Ok(()),
            status => Err(self.describe(call, status)),
        }
    }

    #[cold]
    fn describe(&self, call: Call, status: c_int) -> Error {
        let (mut text, mut len) = ([0_u8; LONGEST_ERROR], 0);
        // SAFETY: the pointers are to locals, and the text has the room that MPI asks for.
        inside(call, || unsafe { (self.functions.MPI_Error_string)(status, text.as_mut_ptr(), &mut len) });
        let text = CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().replace('\n', " ");
        Error::Failed(format!("MPI_{call} failed with error {status} ({text})"))
    }
}

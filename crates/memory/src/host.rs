//! Mappings of host memory, private or shared.
//!
//! Shared memory is an unnamed file that another process of the same user opens through `/proc`.
//! The kernel frees it with its last user, however that user ends, and `/dev/shm` does not limit it.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, memfd_create};
use rustix::io::retry_on_intr;
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};

/// Page-aligned, zeroed host memory whose pages are already in place.
pub(crate) struct Mapping {
    map: MmapRaw,
    file: Option<File>,
}

/// Where another process finds a shared mapping.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct SharedFile {
    process: u32,
    descriptor: i32,
}

impl Mapping {
    pub(crate) fn private(len: usize) -> io::Result<Self> {
        let map = MmapOptions::new().len(len).populate().map_anon()?.into();
        Ok(Self { map, file: None })
    }

    pub(crate) fn shared(len: usize) -> io::Result<Self> {
        // Past this limit the kernel sends a fatal signal, and no error.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < len as u64) {
            return Err(io::Error::other("shared memory counts against the file size limit (ulimit -f)"));
        }
        let file = memfd_create("ferrybench", MemfdFlags::CLOEXEC)?;
        // Taking the pages now turns a later SIGBUS into an error here.
        retry_on_intr(|| fallocate(&file, FallocateFlags::empty(), 0, len as u64))?;
        Self::of(file.into())
    }

    pub(crate) fn open(shared: SharedFile) -> io::Result<Self> {
        let path = format!("/proc/{}/fd/{}", shared.process, shared.descriptor);
        Self::of(File::options().read(true).write(true).open(path)?)
    }

    fn of(file: File) -> io::Result<Self> {
        let map = MmapOptions::new().populate().map_raw(&file)?;
        Ok(Self { map, file: Some(file) })
    }

    pub(crate) fn shared_file(&self) -> Option<SharedFile> {
        let descriptor = self.file.as_ref()?.as_raw_fd();
        Some(SharedFile { process: std::process::id(), descriptor })
    }

    pub(crate) fn address(&self) -> u64 {
        self.map.as_mut_ptr() as u64
    }

    pub(crate) fn size(&self) -> usize {
        self.map.len()
    }
}

//! Keeps two suites from writing into one folder at the same time.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;

use crate::failure::Failure;

/// NFS passes a lock to other nodes only if it is on a file that is open for writing, so the folder itself is not locked.
const NAME: &str = ".ferry-suite.lock";

/// The lock ends when this value is dropped or the process dies.
pub(super) struct FolderLock {
    path: PathBuf,
    _file: File,
}

impl FolderLock {
    pub(super) fn take(folder: &Path) -> Result<Self, Failure> {
        let path = folder.join(NAME);
        loop {
            let file = File::options().append(true).create(true).open(&path);
            let file = file.map_err(|error| Failure::usage(format!("cannot write {}: {error}", path.display())))?;
            // Any other error means that the file system has no locks, as Lustre may not, and the suite runs without one.
            if flock(&file, FlockOperation::NonBlockingLockExclusive) == Err(Errno::WOULDBLOCK) {
                return Err(Failure::usage(format!(
                    "another ferry suite is writing to {}; wait for it to end, or give another --out",
                    folder.display()
                )));
            }
            // A suite that has just ended may have removed this file after it was opened here.
            if file.metadata().map_or(true, |file| file.nlink() > 0) {
                return Ok(Self { path, _file: file });
            }
        }
    }
}

impl Drop for FolderLock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

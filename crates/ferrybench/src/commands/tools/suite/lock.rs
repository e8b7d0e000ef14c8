//! Prevents two suites from writing to the same directory at the same time.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;

use crate::shutdown::Failure;

/// The name of the lock file. The directory itself cannot be locked, because NFS propagates a lock to other nodes only
/// for a file that is open for writing.
const LOCK_FILE: &str = ".ferry-suite.lock";

/// An exclusive lock on an output directory. It is released when this value is dropped or the process dies.
pub(super) struct DirectoryLock {
    path: PathBuf,
    _file: File,
}

impl DirectoryLock {
    /// Takes the lock without waiting. Fails if another suite holds it.
    pub(super) fn acquire(directory: &Path) -> Result<Self, Failure> {
        let (path, name) = (directory.join(LOCK_FILE), directory.display());
        loop {
            let file = File::options().append(true).create(true).open(&path);
            let file = file.map_err(|error| Failure::usage(format!("cannot write {}: {error}", path.display())))?;
            // Any other error means that the file system has no locks, which happens on Lustre. The suite then runs
            // unlocked.
            if flock(&file, FlockOperation::NonBlockingLockExclusive) == Err(Errno::WOULDBLOCK) {
                let advice = "wait for it to end, or give another --out";
                return Err(Failure::usage(format!("another ferry suite is writing to {name}; {advice}")));
            }
            // A suite that has just exited may have removed the file after it was opened here. In that case, try again.
            if file.metadata().map_or(true, |file| file.nlink() > 0) {
                return Ok(Self { path, _file: file });
            }
        }
    }
}

impl Drop for DirectoryLock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

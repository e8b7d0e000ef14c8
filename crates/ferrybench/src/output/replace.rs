//! Replaces a regular file atomically.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::parent_directory;

/// When the new contents go to the disk. In every case they survive the death of the process.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum DiskWriteback {
    /// Before the file is replaced.
    Synchronous,
    /// In the background. ext4 starts it at once, because a rename has replaced a file.
    Background,
    /// At the kernel's next periodic writeback, so that no disk I/O overlaps the next measurement. If the machine
    /// crashes before then, the file may be empty.
    Deferred,
}

/// Replaces `path` by renaming a temporary file. The contents are built in memory first, which shortens the time in
/// which a kill would leave the temporary file behind.
pub(super) fn replace(
    path: &Path,
    added_mode: u32,
    contents: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    writeback: DiskWriteback,
) -> io::Result<()> {
    let mut bytes = Vec::new();
    contents(&mut bytes)?;
    let (directory, of_a_new_file) = (parent_directory(path), Permissions::from_mode(0o666));
    let temporary = tempfile::Builder::new().prefix(".ferry-").permissions(of_a_new_file).tempfile_in(directory)?;
    // Errors are ignored, because the file may be new and not every file system supports permissions.
    let earlier = fs::metadata(path).or_else(|_| temporary.as_file().metadata());
    let _ =
        earlier.and_then(|file| temporary.as_file().set_permissions(Permissions::from_mode(file.mode() | added_mode)));
    temporary.as_file().write_all(&bytes)?;
    match writeback {
        DiskWriteback::Synchronous => temporary.as_file().sync_all()?,
        // Exchanging two files starts no I/O, and dropping `temporary` then deletes the earlier one. The exchange fails
        // if there is no earlier file, and on file systems such as NFS.
        DiskWriteback::Deferred if renameat_with(CWD, temporary.path(), CWD, path, RenameFlags::EXCHANGE).is_ok() => {
            return Ok(());
        }
        DiskWriteback::Deferred | DiskWriteback::Background => {}
    }
    Ok(temporary.persist(path).map(drop)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replaced_file_keeps_its_permissions_and_leaves_only_its_hard_links_behind() {
        for writeback in [DiskWriteback::Synchronous, DiskWriteback::Background, DiskWriteback::Deferred] {
            let directory = tempfile::tempdir().unwrap();
            let [path, link] = ["file", "link"].map(|name| directory.path().join(name));
            replace(&path, 0, |out| out.write_all(b"first"), writeback).unwrap();
            fs::set_permissions(&path, Permissions::from_mode(0o640)).unwrap();
            fs::hard_link(&path, &link).unwrap();
            replace(&path, 0, |out| out.write_all(b"second"), writeback).unwrap();
            assert_eq!([&path, &link].map(|file| fs::read_to_string(file).unwrap()), ["second", "first"]);
            assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o640);
            assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 2);
        }
    }
}

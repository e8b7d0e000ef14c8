//! Backs up the result files that a command is about to replace, in a hidden directory next to them.
//!
//! Commands that read a directory skip hidden ones, so the earlier results are never pooled with the new ones.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Mutex;
use std::{fs, io};

use super::OutputFile;
use crate::shutdown::{Failure, lock, note};

/// A backup of the earlier contents of a command's output files.
#[derive(Default)]
pub(crate) struct Backup {
    /// The files that have yet to be backed up.
    pending: Mutex<Vec<PathBuf>>,
    /// The directory that holds the backup, until it is deleted or its location is printed.
    directory: Mutex<Option<PathBuf>>,
}

impl Backup {
    pub(crate) fn new<'a>(outputs: impl IntoIterator<Item = &'a OutputFile>) -> Self {
        let files = outputs.into_iter().filter_map(OutputFile::path).map(Into::into).collect();
        Self { pending: Mutex::new(files), ..Self::default() }
    }

    /// Makes the backup, which must succeed before any of the files is replaced. Later calls do nothing.
    pub(crate) fn create(&self) -> Result<(), Failure> {
        let mut files = lock(&self.pending);
        files.retain(|file| fs::metadata(file).is_ok_and(|file| file.len() > 0));
        if let Some(first) = files.first() {
            let why = |error| format!("cannot keep a copy of {}, so it was not replaced: {error}", first.display());
            *lock(&self.directory) = Some(copy_to_backup_directory(&files).map_err(why).map_err(Failure::runtime)?);
            files.clear();
        }
        Ok(())
    }

    /// Deletes the backup if the new results make it unnecessary (`is_superseded`), and otherwise prints its location.
    pub(crate) fn finish(&self, is_superseded: bool) {
        if let Some(directory) = lock(&self.directory).take()
            && !(is_superseded && fs::remove_dir_all(&directory).is_ok())
        {
            note(&format!("the earlier results are kept in {}", directory.display()));
        }
    }
}

/// Copies `files` into a new directory and returns it. Its name contains the modification time of the first file.
fn copy_to_backup_directory(files: &[PathBuf]) -> io::Result<PathBuf> {
    let written = jiff::Timestamp::try_from(fs::metadata(&files[0])?.modified()?).unwrap_or_default();
    let prefix = format!(".earlier-{}-", written.strftime("%Y-%m-%dT%H%M%SZ"));
    let mut builder = tempfile::Builder::new();
    let directory = builder.prefix(&prefix).permissions(PermissionsExt::from_mode(0o777));
    let directory = directory.tempdir_in(super::parent_directory(&files[0]))?;
    for file in files {
        let mut copy = directory.path().join(file.file_name().unwrap_or_default());
        // Files in different directories may have the same name.
        while copy.exists() {
            copy.as_mut_os_string().push("~");
        }
        // A hard link needs no space on a full disk, but not every file system supports hard links.
        fs::hard_link(file, &copy).or_else(|_| fs::copy(file, &copy).map(drop))?;
    }
    Ok(directory.keep())
}

//! Backs up the result files that a command is about to replace, in a hidden directory next to them.
//!
//! Commands that read a directory skip hidden ones, so the earlier results are never pooled with the new ones.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{fs, io};

use super::OutputFile;
use crate::shutdown::failure::{Exit, Failure, note};

/// A backup of the earlier contents of a command's output files.
#[derive(Default)]
pub(crate) struct Backup {
    files: Vec<PathBuf>,
    state: Mutex<State>,
}

#[derive(Default)]
enum State {
    /// No backup has been made yet.
    #[default]
    NotCreated,
    /// The backup is in this directory.
    Created(PathBuf),
    /// Nothing is left to do: there were no earlier results, the backup was deleted, or its location was printed.
    Finished,
}

impl Backup {
    pub(crate) fn new<'a>(outputs: impl IntoIterator<Item = &'a OutputFile>) -> Self {
        Self { files: outputs.into_iter().filter_map(OutputFile::path).map(Into::into).collect(), ..Self::default() }
    }

    /// Makes the backup, which must succeed before any of the files is replaced. Later calls do nothing.
    pub(crate) fn create(&self) -> Result<(), Failure> {
        let mut state = self.state();
        if let State::NotCreated = *state {
            let has_contents = |file: &&PathBuf| fs::metadata(file).is_ok_and(|file| file.len() > 0);
            *state = match &self.files.iter().filter(has_contents).map(PathBuf::as_path).collect::<Vec<_>>()[..] {
                [] => State::Finished,
                files => State::Created(copy_to_backup_directory(files).map_err(|error| {
                    let file = files[0].display();
                    Failure::new(
                        Exit::RuntimeError,
                        format!("cannot keep a copy of {file}, so it was not replaced: {error}"),
                    )
                })?),
            };
        }
        Ok(())
    }

    /// Deletes the backup if `is_superseded`, and otherwise prints its location.
    pub(crate) fn finish(&self, is_superseded: bool) {
        let mut state = self.state();
        if let State::Created(directory) = &*state {
            if !(is_superseded && fs::remove_dir_all(directory).is_ok()) {
                note(&format!("the earlier results are kept in {}", directory.display()));
            }
            *state = State::Finished;
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Copies `files` into a new directory and returns it. Its name contains the modification time of the first file.
fn copy_to_backup_directory(files: &[&Path]) -> io::Result<PathBuf> {
    let written = jiff::Timestamp::try_from(fs::metadata(files[0])?.modified()?).unwrap_or_default();
    let prefix = format!(".earlier-{}-", written.strftime("%Y-%m-%dT%H%M%SZ"));
    let mut builder = tempfile::Builder::new();
    let directory = builder.prefix(&prefix).permissions(PermissionsExt::from_mode(0o777));
    let directory = directory.tempdir_in(super::parent_directory(files[0]))?;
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

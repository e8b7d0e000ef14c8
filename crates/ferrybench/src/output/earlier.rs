//! Backs up the result files that a command is about to replace, in a hidden directory next to them.
//!
//! Commands that read a directory skip hidden ones, so the earlier results are never pooled with the new ones.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{fs, io};

use super::Output;
use crate::failure::{Exit, Failure, note};

/// A backup of the earlier contents of a command's output files.
#[derive(Default)]
pub(crate) struct EarlierResults {
    files: Vec<PathBuf>,
    state: Mutex<State>,
}

#[derive(Default)]
enum State {
    /// No backup has been made yet.
    #[default]
    InPlace,
    /// The backup is in this directory.
    Kept(PathBuf),
    /// Nothing is left to do: there were no earlier results, the backup was deleted, or its location was printed.
    Settled,
}

impl EarlierResults {
    pub(crate) fn of<'a>(outputs: impl IntoIterator<Item = &'a Output>) -> Self {
        Self { files: outputs.into_iter().filter_map(Output::path).map(Into::into).collect(), ..Self::default() }
    }

    /// Makes the backup, which must succeed before any of the files is replaced. Later calls do nothing.
    pub(crate) fn keep(&self) -> Result<(), Failure> {
        let mut state = self.state();
        if let State::InPlace = *state {
            let has_contents = |file: &&PathBuf| fs::metadata(file).is_ok_and(|file| file.len() > 0);
            *state = match &self.files.iter().filter(has_contents).map(PathBuf::as_path).collect::<Vec<_>>()[..] {
                [] => State::Settled,
                files => State::Kept(copy_aside(files).map_err(|error| {
                    let file = files[0].display();
                    Failure::new(Exit::Broke, format!("cannot keep a copy of {file}, so it was not replaced: {error}"))
                })?),
            };
        }
        Ok(())
    }

    /// Deletes the backup if `is_superseded`, and otherwise prints its location.
    pub(crate) fn settle(&self, supersede: bool) {
        let mut state = self.state();
        if let State::Kept(folder) = &*state {
            if !(supersede && fs::remove_dir_all(folder).is_ok()) {
                note(&format!("the earlier results are kept in {}", folder.display()));
            }
            *state = State::Settled;
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Copies `files` into a new directory and returns it. Its name contains the modification time of the first file.
fn copy_aside(files: &[&Path]) -> io::Result<PathBuf> {
    let written = jiff::Timestamp::try_from(fs::metadata(files[0])?.modified()?).unwrap_or_default();
    let prefix = format!(".earlier-{}-", written.strftime("%Y-%m-%dT%H%M%SZ"));
    let mut builder = tempfile::Builder::new();
    let folder = builder.prefix(&prefix).permissions(PermissionsExt::from_mode(0o777));
    let folder = folder.tempdir_in(super::folder_of(files[0]))?;
    for file in files {
        let mut copy = folder.path().join(file.file_name().unwrap_or_default());
        // Files in different directories may have the same name.
        while copy.exists() {
            copy.as_mut_os_string().push("~");
        }
        // A hard link needs no space on a full disk, but not every file system supports hard links.
        fs::hard_link(file, &copy).or_else(|_| fs::copy(file, &copy).map(drop))?;
    }
    Ok(folder.keep())
}

//! Writes results to files and to standard output. An output file is checked before the run starts, and is later
//! replaced atomically.

mod backup;
pub(crate) mod command_record;
mod record_files;
mod replace;
pub(crate) mod stdout;

use std::fs::{File, Metadata};
use std::io::{BufWriter, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use ferrybench_analysis::read::FileKind;

pub(crate) use self::backup::Backup;
pub(crate) use self::record_files::RecordFiles;
use self::replace::{DiskWriteback, replace};
use crate::shutdown::Failure;

/// An output file that has been checked to be writable.
pub(crate) struct OutputFile {
    /// The path as the user gave it, for error messages.
    name: PathBuf,
    target: Target,
    /// The permissions that the file gets even if the umask or its earlier permissions lack them.
    added_mode: u32,
}

enum Target {
    /// A regular file, with its canonical path. It keeps its old contents until the new ones are complete.
    File(PathBuf),
    /// A pipe, a device or this process's standard output or error, which is written in place.
    Stream(File),
}

impl OutputFile {
    /// Checks that `name` can be written. Fails if it exists and its contents are not of this `kind`, so that a
    /// mistyped name cannot destroy an unrelated file.
    pub(crate) fn open(name: &Path, kind: FileKind) -> Result<Self, Failure> {
        let output = Self::open_any_kind(name)?;
        let name = name.display();
        let why = match output.path().filter(|path| path.exists()).map_or(Ok(true), |path| kind.may_overwrite(path)) {
            Ok(true) => return Ok(output),
            Ok(false) => {
                format!("{name} exists and is not {kind}, so it is not replaced; give another name, or remove it")
            }
            Err(error) => format!("cannot read {name} to see whether it may be replaced: {error}"),
        };
        Err(Failure::usage(why))
    }

    /// Works like [`Self::open`], for an option that may be absent.
    pub(crate) fn open_optional(name: &Option<PathBuf>, kind: FileKind) -> Result<Option<Self>, Failure> {
        name.as_deref().map(|name| Self::open(name, kind)).transpose()
    }

    /// Checks that `name` can be written, whatever it holds now. It is meant for names that ferrybench chooses.
    pub(crate) fn open_any_kind(name: &Path) -> Result<Self, Failure> {
        let target = Target::open(name).map_err(|error| Failure::usage(cannot_write(name, &error)))?;
        Ok(Self { name: name.into(), target, added_mode: 0 })
    }

    /// Makes the file readable by every user, for a service that runs under an account of its own.
    pub(crate) fn readable_by_all(self) -> Self {
        Self { added_mode: 0o444, ..self }
    }

    /// Returns the canonical path of the file, or `None` for a pipe, a device or a standard stream.
    pub(crate) fn path(&self) -> Option<&Path> {
        match &self.target {
            Target::File(path) => Some(path),
            Target::Stream(_) => None,
        }
    }

    /// Writes the final contents. A regular file is synced to disk and replaced atomically.
    pub(crate) fn write(&self, contents: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<(), Failure> {
        let written = match &self.target {
            Target::Stream(stream) => {
                let mut out = BufWriter::new(stream);
                contents(&mut out).and_then(|()| out.flush())
            }
            Target::File(path) => replace(path, self.added_mode, contents, DiskWriteback::Synchronous),
        };
        written.map_err(|error| Failure::runtime(cannot_write(&self.name, &error)))
    }

    /// Writes provisional contents without syncing them, and does nothing unless the target is a regular file. Errors
    /// are ignored, because the final write reports them.
    pub(crate) fn write_provisional(&self, contents: impl FnOnce(&mut dyn Write) -> io::Result<()>) {
        self.write_provisional_with(DiskWriteback::Background, contents);
    }

    fn write_provisional_with(
        &self,
        writeback: DiskWriteback,
        contents: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) {
        let _ = self.path().map(|path| replace(path, self.added_mode, contents, writeback));
    }
}

/// Creates a directory and its parents, unless it exists.
pub(crate) fn create_directory(directory: &Path) -> Result<(), Failure> {
    fs::create_dir_all(directory)
        .map_err(|error| Failure::usage(format!("cannot create the directory {}: {error}", directory.display())))
}

/// Catches SIGXFSZ, so that a write beyond `ulimit -f` returns an error instead of killing the process.
pub(crate) fn catch_sigxfsz() {
    let _ = signal_hook::flag::register(signal_hook::consts::SIGXFSZ, Arc::default());
}

impl Target {
    fn open(name: &Path) -> io::Result<Self> {
        if let Some(stream) = standard_stream(name) {
            return Ok(Self::Stream(stream));
        }
        let path = match File::options().write(true).open(name) {
            Ok(file) if !file.metadata()?.is_file() => return Ok(Self::Stream(file)),
            Ok(_) => fs::canonicalize(name)?,
            Err(error) if error.kind() == ErrorKind::NotFound => {
                // Creating the file is the only reliable test that its name is valid.
                File::create(name)?;
                let path = fs::canonicalize(name)?;
                fs::remove_file(&path)?;
                path
            }
            Err(error) => return Err(error),
        };
        // Test that the directory is writable. This temporary file has no name, so a signal cannot leave it behind.
        tempfile::tempfile_in(parent_directory(&path)).map(|_| Self::File(path))
    }
}

/// Returns standard output or standard error if `name` refers to the same file. In a batch job `/dev/stdout` is the
/// job's log, which must not be replaced.
fn standard_stream(name: &Path) -> Option<File> {
    let identity = |metadata: io::Result<Metadata>| metadata.ok().map(|file| (file.dev(), file.ino()));
    let wanted = identity(fs::metadata(name))?;
    let streams = [io::stdout().as_fd().try_clone_to_owned(), io::stderr().as_fd().try_clone_to_owned()];
    streams.into_iter().flatten().map(File::from).find(|stream| identity(stream.metadata()) == Some(wanted))
}

fn parent_directory(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

fn cannot_write(name: &Path, error: &io::Error) -> String {
    format!("cannot write {}: {error}", name.display())
}

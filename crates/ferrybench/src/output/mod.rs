//! Result files: refused before the run if they cannot be written, and then written whole or not at all.

mod earlier;

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ferrybench_results::read::FileKind;
use tempfile::NamedTempFile;

pub(crate) use self::earlier::EarlierResults;
use crate::failure::{Exit, Failure};

pub(crate) struct Output {
    name: PathBuf,
    target: Target,
}

enum Target {
    /// A regular file, by its real path. It keeps its old contents until the new ones are whole.
    File(PathBuf),
    /// A pipe or a device, which cannot be replaced.
    Stream(File),
}

impl Output {
    /// Refuses to replace a file of any other kind.
    pub(crate) fn of_kind(name: &Path, kind: FileKind) -> Result<Self, Failure> {
        let output = Self::replacing_anything(name)?;
        let name = name.display();
        match output.path().filter(|path| path.exists()).map_or(Ok(true), |path| kind.may_replace(path)) {
            Ok(true) => Ok(output),
            Ok(false) => Err(Failure::usage(format!(
                "{name} exists and is not {kind}, so it is not replaced; give another name, or remove it"
            ))),
            Err(error) => Err(Failure::usage(format!("cannot read {name} to see whether it may be replaced: {error}"))),
        }
    }

    /// The same, for an option that may be absent.
    pub(crate) fn named(name: &Option<PathBuf>, kind: FileKind) -> Result<Option<Self>, Failure> {
        name.as_deref().map(|name| Self::of_kind(name, kind)).transpose()
    }

    /// For a name that ferrybench has chosen, and not the user.
    pub(crate) fn replacing_anything(name: &Path) -> Result<Self, Failure> {
        let target = Target::open(name).map_err(|error| Failure::new(Exit::Usage, cannot_write(name, &error)))?;
        Ok(Self { name: name.into(), target })
    }

    /// The real path of the file that it replaces or makes.
    pub(crate) fn path(&self) -> Option<&Path> {
        match &self.target {
            Target::File(path) => Some(path),
            Target::Stream(_) => None,
        }
    }

    pub(crate) fn write(&self, contents: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<(), Failure> {
        let written = match &self.target {
            Target::Stream(stream) => {
                let mut out = BufWriter::new(stream);
                contents(&mut out).and_then(|()| out.flush())
            }
            Target::File(path) => replace(path, contents, File::sync_all),
        };
        written.map_err(|error| Failure::new(Exit::Broke, cannot_write(&self.name, &error)))
    }

    /// Writes what a later call will replace, unless this is a stream. What goes wrong shows then.
    pub(crate) fn draft(&self, contents: impl FnOnce(&mut dyn Write) -> io::Result<()>) {
        let _ = self.path().map(|path| replace(path, contents, |_| Ok(())));
    }
}

/// With those above it, unless it is there.
pub(crate) fn make_folder(folder: &Path) -> Result<(), Failure> {
    fs::create_dir_all(folder)
        .map_err(|error| Failure::usage(format!("cannot make the folder {}: {error}", folder.display())))
}

/// Makes a write past `ulimit -f` an error, and not a fatal signal.
pub(crate) fn survive_size_limit() {
    let _ = signal_hook::flag::register(signal_hook::consts::SIGXFSZ, Arc::default());
}

/// A process that is killed in here leaves the temporary file behind, so the contents are ready before that is made.
fn replace(
    path: &Path,
    contents: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    settle: impl FnOnce(&File) -> io::Result<()>,
) -> io::Result<()> {
    let mut bytes = Vec::new();
    contents(&mut bytes)?;
    let temporary = temporary_beside(path)?;
    temporary.as_file().write_all(&bytes)?;
    settle(temporary.as_file())?;
    Ok(temporary.persist(path).map(drop)?)
}

impl Target {
    fn open(name: &Path) -> io::Result<Self> {
        if let Some(stream) = own_stream(name) {
            return Ok(Self::Stream(stream));
        }
        let path = match File::options().write(true).open(name) {
            Ok(file) if !file.metadata()?.is_file() => return Ok(Self::Stream(file)),
            Ok(_) => fs::canonicalize(name)?,
            Err(error) if error.kind() == ErrorKind::NotFound => {
                // Only making the file shows that its name is one that a file can have.
                File::create(name)?;
                let path = fs::canonicalize(name)?;
                fs::remove_file(&path)?;
                path
            }
            Err(error) => return Err(error),
        };
        // This one has no name, so a signal cannot leave it behind.
        tempfile::tempfile_in(folder_of(&path)).map(|_| Self::File(path))
    }
}

/// Standard output or error, if that is what `name` leads to. In a batch job `/dev/stdout` is the
/// job's log, which replacing would lose.
fn own_stream(name: &Path) -> Option<File> {
    let identity = |metadata: io::Result<Metadata>| metadata.ok().map(|file| (file.dev(), file.ino()));
    let wanted = identity(fs::metadata(name))?;
    let streams = [io::stdout().as_fd().try_clone_to_owned(), io::stderr().as_fd().try_clone_to_owned()];
    streams.into_iter().flatten().map(File::from).find(|stream| identity(stream.metadata()) == Some(wanted))
}

fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// A temporary file in the same folder, with the permissions of the file or of a new one.
fn temporary_beside(path: &Path) -> io::Result<NamedTempFile> {
    let (folder, of_a_new_file) = (folder_of(path), Permissions::from_mode(0o666));
    let temporary = tempfile::Builder::new().prefix(".ferry-").permissions(of_a_new_file).tempfile_in(folder)?;
    // Not every file system has them.
    let _ = fs::metadata(path).and_then(|old| temporary.as_file().set_permissions(old.permissions()));
    Ok(temporary)
}

fn cannot_write(name: &Path, error: &io::Error) -> String {
    format!("cannot write {}: {error}", name.display())
}

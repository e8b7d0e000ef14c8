//! Result files: refused before the run if they cannot be written, and then written whole or not at all.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use ferrybench_results::record::Record;
use tempfile::NamedTempFile;

use crate::arguments::Job;
use crate::failure::{Exit, Failure};

type Format = fn(&Record, &mut dyn Write) -> io::Result<()>;

pub(crate) struct Output<'a> {
    name: &'a Path,
    format: Format,
    target: Target,
}

enum Target {
    /// A regular file, by its real path. It keeps its old contents until the new ones are whole.
    File(PathBuf),
    /// A pipe or a device, which cannot be replaced.
    Stream(File),
}

impl<'a> Output<'a> {
    pub(crate) fn open_all(job: &'a Job) -> Result<Vec<Self>, Failure> {
        let wanted: [(_, Format); 2] = [(&job.json, Record::write_json), (&job.csv, Record::write_csv)];
        let open = |name: &'a Path, format| match Target::open(name) {
            Ok(target) => Ok(Self { name, format, target }),
            Err(error) => Err(Failure::new(Exit::Usage, cannot_write(name, &error))),
        };
        let outputs = wanted.into_iter().filter_map(|(name, format)| Some(open(name.as_ref()?, format)));
        let outputs = outputs.collect::<Result<Vec<_>, _>>()?;
        match &outputs[..] {
            [Self { target: Target::File(json), .. }, Self { target: Target::File(csv), .. }] if json == csv => {
                Err(Failure::new(Exit::Usage, "--json and --csv name the same file"))
            }
            _ => Ok(outputs),
        }
    }

    pub(crate) fn write(&self, record: &Record) -> Result<(), String> {
        let fill = |file: &File| {
            let mut out = BufWriter::new(file);
            (self.format)(record, &mut out).and_then(|()| out.flush())
        };
        let written = match &self.target {
            Target::Stream(stream) => fill(stream),
            Target::File(path) => draft_beside(path).and_then(|draft| {
                fill(draft.as_file())?;
                draft.as_file().sync_all()?;
                Ok(draft.persist(path).map(drop)?)
            }),
        };
        written.map_err(|error| cannot_write(self.name, &error))
    }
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
        draft_beside(&path).map(|_| Self::File(path))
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

/// A temporary file in the same folder, with the permissions of the file or of a new one.
fn draft_beside(path: &Path) -> io::Result<NamedTempFile> {
    let permissions = fs::metadata(path).map_or(Permissions::from_mode(0o666), |old| old.permissions());
    tempfile::Builder::new().permissions(permissions).tempfile_in(path.parent().unwrap_or(path))
}

fn cannot_write(name: &Path, error: &io::Error) -> String {
    format!("cannot write {}: {error}", name.display())
}

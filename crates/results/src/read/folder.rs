//! Reads all results in a folder, and finds the files in it that should hold a result and do not.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use walkdir::{DirEntry, WalkDir};

use super::kind::{self, FileKind};
use super::notes::Notes;
use super::{Cause, Contents, ReadError, Reader, beyond};
use crate::patterns::patterns;
use crate::results::{MissingRun, Results};
use crate::text::{clean, list, shorten};

const MAX_ENTRIES: usize = 100_000;
/// What we write beside results, and never read.
const NOT_RESULTS: [&str; 4] = ["html", "svg", "png", "xml"];
/// The files of a suite that hold its rows.
const SUITE_FILES: [&str; 2] = ["results.json", "results.csv"];

patterns! {
    /// The names of documents, scripts, build logs, host files and a job's standard error.
    NOT_A_RUN = r"(?xi) ^ (?: readme | notes? | licen[cs]e | changelog | todo | makefile | (?:host|machine|node|rank)(?:s|file|list) | build | make
            | config(?:ure)? | install ) (?: $ | [._-] )
        | (?: ^ | [._-] ) (?: (?:std)?err(?:ors?)? | e[0-9]+ ) (?: $ | [._-] )
        | \. (?: sh | bash | sbatch | slurm | pbs | py ) $";
    /// How shells, launchers, schedulers and MPIs say that a program did not run to its end.
    FAILURE = r"(?im)^.*\b(?:error|fail(?:ed|ure)|fatal|abort(?:ed|ing)?|(?:seg)?fault|killed|cancell?ed|terminated|signal|exited|unable|cannot|could not|not found|not enough|no such|no route|denied|refused|timed out)\b.*$";
    NUMBER = r"[0-9]+";
}

impl Reader {
    pub(super) fn folder(&mut self, path: &Path) -> Result<Results, ReadError> {
        let (mut results, mut names, mut without_rows) = (Results::default(), RunNames::default(), Vec::new());
        for file in files(path)? {
            match self.file(&file) {
                Ok(read) => {
                    names.add(&file);
                    results.append(read);
                }
                Err(error @ ReadError { cause: Cause::NoRows(contents, _), .. }) => {
                    without_rows.push((file, contents, error.to_string()))
                }
                Err(error) => return Err(error),
            }
        }
        if !self.has_rows(&results) {
            let whys = results.missing_runs().map(|run| run.to_string());
            let whys: Vec<_> = whys.chain(without_rows.into_iter().map(|(.., why)| why)).collect();
            let why = if whys.is_empty() { "the folder holds no results".into() } else { list(whys, 3) };
            return Err(ReadError::new(path, Cause::NoRows(Contents::Unknown, why)));
        }
        let mut notes = Notes::default();
        for (file, contents, why) in without_rows {
            let head = kind::head(&file).map_err(|error| ReadError::new(&file, error.into()))?;
            let reason = (contents != Contents::LeftOut).then(|| names.why_missing(&file, contents, &head)).flatten();
            results.empty_files.extend(reason.map(|reason| MissingRun::named(&file.to_string_lossy(), reason)));
            notes.add(why);
        }
        results.notes.extend(notes.finish());
        Ok(results)
    }
}

/// In order of name. A file that several links lead to is listed once, by a path that has no link if there is one.
fn files(folder: &Path) -> Result<Vec<PathBuf>, ReadError> {
    let bad = |error: walkdir::Error| ReadError::new(folder, Cause::Bad(clean(&error.to_string())));
    let is_visible = |entry: &DirEntry| entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".");
    let walk = WalkDir::new(folder).follow_links(true);
    let walk = walk.sort_by_key(|entry| (entry.path_is_symlink(), entry.file_name().to_owned()));
    let (mut files, mut identities) = (Vec::new(), HashSet::new());
    for (seen, entry) in walk.into_iter().filter_entry(is_visible).enumerate() {
        if seen > MAX_ENTRIES {
            return Err(ReadError::new(folder, beyond(MAX_ENTRIES, "files")));
        }
        let entry = entry.map_err(bad)?;
        if entry.file_type().is_file() && !NOT_RESULTS.contains(&extension(entry.path()).as_str()) {
            let file = entry.metadata().map_err(bad)?;
            files.extend(identities.insert((file.dev(), file.ino())).then(|| entry.into_path()));
        }
    }
    files.sort();
    Ok(files)
}

/// What the names of a folder's files that hold runs look like.
#[derive(Default)]
struct RunNames {
    /// The names, with every number replaced by the same one.
    patterns: HashSet<String>,
    extensions: HashSet<String>,
}

impl RunNames {
    fn add(&mut self, file: &Path) {
        self.patterns.insert(pattern(file));
        self.extensions.insert(extension(file));
    }

    /// What is wrong with a file that has no rows and starts with `head`, if it was meant to hold a run.
    fn why_missing(&self, file: &Path, contents: Contents, head: &str) -> Option<String> {
        let (name, extension) = (name(file), extension(file));
        let is_named_like_a_run = SUITE_FILES.contains(&name.as_str()) || self.patterns.contains(&pattern(file));
        let is_other_output = FileKind::of(head).is_some_and(|kind| ![FileKind::Record, FileKind::Csv].contains(&kind));
        if is_other_output || head.starts_with("#!") || (!is_named_like_a_run && NOT_A_RUN.is_match(&name)) {
            return None;
        }
        let has_extension_of_a_run = self.extensions.contains(&extension);
        match FAILURE.find(head) {
            _ if contents == Contents::Empty => {
                (is_named_like_a_run || has_extension_of_a_run).then(|| "it is empty".into())
            }
            Some(line) => (is_named_like_a_run || (has_extension_of_a_run && !head.starts_with('{')))
                .then(|| format!("it has no rows, and says: {}", shorten(&clean(line.as_str()), 120))),
            None => is_named_like_a_run.then(|| "it has no rows".into()),
        }
    }
}

fn name(file: &Path) -> String {
    file.file_name().unwrap_or_default().to_string_lossy().to_lowercase()
}

fn pattern(file: &Path) -> String {
    NUMBER.replace_all(&name(file), "0").into()
}

/// In lower case, and with every number replaced as in a pattern, because PBS puts the job's number there.
fn extension(file: &Path) -> String {
    pattern(file).rsplit_once('.').map(|(_, extension)| extension.into()).unwrap_or_default()
}

//! Selects the results for a bundle. The files that ferrybench wrote are copied, because their secrets are already
//! withheld. Any other log may hold anything, so only its results are stored, as CSV.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use ferrybench_analysis::ResultSet;
use ferrybench_analysis::read::{FileKind, Loader};
use ferrybench_record::text::{count_noun, decode_utf8, sanitize};
use ferrybench_report::csv;
use ferrybench_report::tables::NodeVerdict;
use walkdir::{DirEntry, WalkDir};

const MAX_BYTES: u64 = 256 << 20;
/// The maximum number of files and subdirectories of one directory.
const MAX_ENTRIES: usize = 10_000;

/// The results that the user named for a bundle.
#[derive(Default)]
pub struct NamedResults {
    /// The contents of each file, by its path in the bundle.
    pub(super) files: BTreeMap<String, Vec<u8>>,
    /// The lines of the summary that say what was stored and what was left out.
    pub(super) notes: Vec<String>,
    bytes: u64,
}

impl NamedResults {
    /// Reads files and directories. Fails if one of them holds no results, or if they are too large.
    pub fn read(paths: &[PathBuf]) -> Result<Self, String> {
        let mut results = Self::default();
        paths.iter().try_for_each(|path| results.add(path))?;
        Ok(results)
    }

    fn add(&mut self, path: &Path) -> Result<(), String> {
        let name = self.unused_name(path);
        let (own, others) = own_files(path).map_err(|why| format!("{}: {why}", path.display()))?;
        let loaded = || Loader::default().with_report_only_results().load_path(path);
        if own.is_empty() {
            return self.add_as_csv(&name, &loaded().map_err(|error| error.to_string())?);
        }
        let mut node_tests = Vec::new();
        for (file, kind) in &own {
            let (mut bytes, room) = (Vec::new(), MAX_BYTES - self.bytes + 1);
            let read = File::open(file).and_then(|file| decode_utf8(file).take(room).read_to_end(&mut bytes));
            read.map_err(|error| format!("{}: {error}", file.display()))?;
            // A record that is damaged may be the very subject of the ticket, so it is stored in any case.
            if *kind == FileKind::Record
                && let Ok(record) = Loader::default().with_report_only_results().load_stream(&name, &bytes[..])
            {
                node_tests.extend(record.node_tests);
            }
            let below = file.strip_prefix(path).unwrap_or(file).iter().map(|part| format!("/{}", safe_name(part)));
            self.insert(name.clone() + &below.collect::<String>(), bytes)?;
        }
        let left_out = (others > 0).then(|| format!(", without {}", count_noun(others, "other file")));
        self.notes.push(format!("{name}: {}{}", count_noun(own.len(), "file"), left_out.unwrap_or_default()));
        self.notes.extend((!node_tests.is_empty()).then(|| format!("{name}: {}", NodeVerdict::new(&node_tests))));
        Ok(())
    }

    fn add_as_csv(&mut self, name: &str, results: &ResultSet) -> Result<(), String> {
        let mut bytes = Vec::new();
        csv::write_results(results, &mut bytes).map_err(|error| error.to_string())?;
        self.notes.push(format!("{name}.csv: the results of a log, without its other text"));
        self.insert(format!("{name}.csv"), bytes)
    }

    fn insert(&mut self, name: String, bytes: Vec<u8>) -> Result<(), String> {
        self.bytes += bytes.len() as u64;
        if self.bytes > MAX_BYTES {
            return Err(format!("the results are larger than a bundle's limit of {} MiB", MAX_BYTES >> 20));
        }
        match self.files.insert(name.clone(), bytes) {
            Some(_) => Err(format!("two files would both be stored as {name}; rename one")),
            None => Ok(()),
        }
    }

    /// Returns the path in the bundle for a file or a directory. It has only the last part of `path`, with a number if
    /// that is taken.
    fn unused_name(&self, path: &Path) -> String {
        let whole = std::path::absolute(path).unwrap_or(path.into());
        let last = whole.file_name().map_or("input".into(), safe_name);
        let is_taken = |name: &String| {
            let mut rests = self.files.keys().filter_map(|other| other.strip_prefix(name));
            rests.any(|rest| ["", ".csv"].contains(&rest) || rest.starts_with('/'))
        };
        let numbered = (2..).map(|number| format!("results/{number}-{last}"));
        let mut names = [format!("results/{last}")].into_iter().chain(numbered);
        names.find(|name| !is_taken(name) && !is_taken(&format!("{name}.csv"))).expect("the names never end")
    }
}

fn safe_name(part: &std::ffi::OsStr) -> String {
    let name = sanitize(&part.to_string_lossy());
    if name.trim_matches('.').is_empty() { "_".into() } else { name }
}

/// Returns the files of ferrybench at or below `path`, and the number of other files. Below a directory, hidden entries
/// are skipped and symbolic links are not followed.
fn own_files(path: &Path) -> Result<(Vec<(PathBuf, FileKind)>, usize), String> {
    let is_visible = |entry: &DirEntry| entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".");
    let (mut own, mut others) = (Vec::new(), 0);
    if path == Path::new("-") {
        return Ok((own, others));
    }
    for (seen, entry) in WalkDir::new(path).sort_by_file_name().into_iter().filter_entry(is_visible).enumerate() {
        if seen > MAX_ENTRIES {
            return Err(format!("it has more than a bundle's limit of {MAX_ENTRIES} files"));
        }
        let entry = entry.map_err(|error| match error.io_error() {
            Some(cause) if error.depth() == 0 => cause.to_string(),
            _ => error.to_string(),
        })?;
        let is_file = entry.file_type().is_file() || (entry.depth() == 0 && path.is_file());
        match is_file.then(|| FileKind::of(entry.path())) {
            Some(Ok(Some(kind))) if !matches!(kind, FileKind::Bundle | FileKind::Chart) => {
                own.push((entry.into_path(), kind));
            }
            _ => others += usize::from(!entry.path().is_dir()),
        }
    }
    Ok((own, others))
}

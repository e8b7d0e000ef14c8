//! Where a benchmark's record goes: to the files of `--json` and `--csv`, or to the process that started the run.

use std::path::{Path, PathBuf};

use ferrybench_results::record::Record;

use crate::failure::{Exit, Failure};
use crate::fresh;
use crate::job::Job;
use crate::output::Output;

pub(crate) struct RecordFiles {
    json: Option<Output>,
    csv: Option<Output>,
}

impl RecordFiles {
    pub(crate) fn open(job: &Job) -> Result<Self, Failure> {
        if fresh::is_this_run() { Self::of_starter() } else { Self::named(&job.json, &job.csv) }
    }

    pub(crate) fn of_starter() -> Result<Self, Failure> {
        let file = fresh::record_file().map_err(|error| Failure::new(Exit::Broke, error))?;
        Ok(Self { json: Some(Output::stream("the record", file)), csv: None })
    }

    pub(crate) fn named(json: &Option<PathBuf>, csv: &Option<PathBuf>) -> Result<Self, Failure> {
        let [json, csv] = [json, csv].map(|name| name.as_deref().map(Output::open).transpose());
        let files = Self { json: json?, csv: csv? };
        match [&files.json, &files.csv].map(|output| output.as_ref()?.path()) {
            [Some(json), Some(csv)] if json == csv => Err(Failure::usage("--json and --csv name the same file")),
            _ => Ok(files),
        }
    }

    /// Those of its files, with none for a stream.
    pub(crate) fn paths(&self) -> impl Iterator<Item = Option<&Path>> {
        self.json.iter().chain(&self.csv).map(Output::path)
    }

    pub(crate) fn write(&self, record: &Record) -> Result<(), Failure> {
        let json = self.json.as_ref().map(|output| output.write(|out| record.write_json(out)));
        let csv = self.csv.as_ref().map(|output| output.write(|out| record.write_csv(out)));
        Failure::of_all(json.into_iter().chain(csv))
    }
}

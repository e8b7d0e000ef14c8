//! Collects a benchmark's results on rank 0, and prints and saves each row as it is measured.

use std::mem;

use ferrybench_harness::Plan;
use ferrybench_results::explain;
use ferrybench_results::printed::{self, Paths};
use ferrybench_results::record::{Options, Record, Row, Run};

use crate::failure::{Exit, Failure, warn};
use crate::job::{Job, VARIED_WINDOWS};
use crate::record_files::RecordFiles;
use crate::stdout;

/// The destination of the recorded runs.
enum Keeper {
    Files(RecordFiles),
    /// A function that receives all runs when the recorder is closed.
    Caller(Box<dyn Fn(Vec<Run>) + Send>),
    /// The runs have been saved. A thread that is still measuring must not overwrite them.
    Closed,
}

/// The runs of one benchmark command so far. Each size sweep is one run.
pub(crate) struct Logbook {
    keeper: Keeper,
    is_quiet: bool,
    runs: Vec<Run>,
    prints_rate: bool,
    /// The header lines already printed for the current `-V` table. It is `None` without `-V`.
    header: Option<Vec<String>>,
    /// A failure to write standard output. It is reported only at the end, so that the run continues and is saved.
    failure: Option<Failure>,
}

impl Logbook {
    /// Returns a recorder that prints the table and writes the job's result files.
    pub(crate) fn open(job: &Job) -> Result<Self, Failure> {
        let (keeper, header) = (Keeper::Files(RecordFiles::open(job)?), job.varies_window.then(Vec::new));
        Ok(Self { keeper, is_quiet: false, runs: Vec::new(), prints_rate: job.prints_rate, header, failure: None })
    }

    /// Returns a recorder that prints nothing and passes its runs to `save` when it is closed.
    pub(crate) fn quiet(save: impl Fn(Vec<Run>) + Send + 'static) -> Self {
        let keeper = Keeper::Caller(Box::new(save));
        Self { keeper, is_quiet: true, runs: Vec::new(), prints_rate: false, header: None, failure: None }
    }

    /// Starts a run and prints its header. The runs of one `-V` table print only the header lines that are new.
    pub(crate) fn begin(&mut self, run: Run, paths: &[Paths]) {
        run.warnings.iter().filter(|_| self.runs.is_empty() && !self.is_quiet).for_each(|warning| warn(warning));
        let mut lines = printed::header(&run, paths);
        match &mut self.header {
            Some(header) => {
                lines.retain(|line| !header.contains(line));
                header.extend(lines.clone());
            }
            None => lines.extend(printed::headings(&run, self.prints_rate)),
        }
        self.print(lines);
        self.runs.push(run);
    }

    /// Records an empty run for a sweep that could not be set up, so that the failure is not attributed to the previous
    /// run.
    pub(crate) fn miss(&mut self, repeat: u32, plan: &Plan) {
        self.print_windows();
        let Some(before) = self.runs.last() else { return };
        let datatype = plan.settings.datatype.map(|datatype| datatype.to_string());
        let options = Options { window: plan.window, datatype, ..before.options.clone() };
        let (notes, warnings, rows) = Default::default();
        self.runs.push(Run { repeat, complete: false, options, notes, warnings, rows, ..before.clone() });
    }

    /// Adds a row to the current run, saves a checkpoint and prints the row. With `-V`, rows are printed later.
    pub(crate) fn add(&mut self, row: Row) {
        let Some(run) = self.runs.last_mut() else { return };
        let line = self.header.is_none().then(|| printed::row(run, &row, self.prints_rate));
        run.rows.push(row);
        if let Keeper::Files(files) = &self.keeper {
            files.add_row(&self.runs);
        }
        self.print(line);
    }

    /// Ends the current run, complete or not, and adds the warnings that `late_warnings` returns for it.
    pub(crate) fn end(&mut self, complete: bool, doubts: impl FnOnce(&Run) -> Vec<String>) {
        let Some(run) = self.runs.last_mut() else { return };
        let doubts = doubts(run);
        doubts.iter().filter(|_| !self.is_quiet).for_each(|doubt| warn(doubt));
        run.warnings.extend(doubts);
        run.complete = complete;
        // A `-V` table has one column for each run, so it has no place for a footer of a single run.
        let footer = (complete && !self.is_quiet && self.header.is_none()).then(|| explain::footer(run));
        self.print(footer.unwrap_or_default());
        if self.runs.len().is_multiple_of(VARIED_WINDOWS.len()) {
            self.print_windows();
        }
    }

    /// Attaches `failure` to the last run and saves all runs. Later calls save nothing.
    pub(crate) fn close(&mut self, failure: Option<&Failure>) -> Result<(), Failure> {
        self.print_windows();
        let keeper = mem::replace(&mut self.keeper, Keeper::Closed);
        let Some(run) = self.runs.last_mut() else { return Ok(()) };
        if let Some(failure @ Failure { exit, messages }) = failure {
            let word = if *exit == Exit::Found { "FAILED" } else { "INCOMPLETE" };
            run.complete &= *exit == Exit::Found;
            run.error = Some(failure.text());
            self.print(messages.iter().map(|message| printed::comment(&format!("{word}: {message}"))));
        }
        let (runs, mut written) = (mem::take(&mut self.runs), Ok(()));
        match keeper {
            Keeper::Files(files) => written = files.write(&Record::new(runs)),
            Keeper::Caller(save) => save(runs),
            Keeper::Closed => {}
        }
        Failure::of_all([written, self.failure.take().map_or(Ok(()), Err)])
    }

    /// Prints the current `-V` table, unless there is none or it has been printed.
    fn print_windows(&mut self) {
        if self.header.as_mut().is_some_and(|header| !mem::take(header).is_empty()) {
            self.print(last_windows(&self.runs, self.prints_rate));
        }
    }

    fn print(&mut self, lines: impl IntoIterator<Item = String>) {
        let printed = stdout::print_lines(lines.into_iter().filter(|_| !self.is_quiet));
        self.failure = printed.err().or(self.failure.take());
    }
}

/// Returns the lines of the `-V` table that contains the last of `runs`.
pub(crate) fn last_windows(runs: &[Run], prints_rate: bool) -> Vec<String> {
    printed::windows(runs.chunks(VARIED_WINDOWS.len()).last().unwrap_or_default(), prints_rate)
}

//! What rank 0 has of a benchmark so far: it prints and saves that as it comes.

use std::mem;

use ferrybench_harness::Plan;
use ferrybench_results::explain;
use ferrybench_results::printed::{self, Paths};
use ferrybench_results::record::{Options, Record, Row, Run};

use crate::failure::{Exit, Failure, warn};
use crate::job::{Job, VARIED_WINDOWS};
use crate::record_files::RecordFiles;
use crate::stdout;

enum Keeper {
    Files(RecordFiles),
    /// Gets the runs at the end, and nothing is printed.
    Caller(Box<dyn Fn(Vec<Run>) + Send>),
    /// They have been saved, and a thread that goes on measuring must not save others over them.
    Closed,
}

pub(crate) struct Logbook {
    keeper: Keeper,
    is_quiet: bool,
    runs: Vec<Run>,
    prints_rate: bool,
    /// With `-V`: the lines above the table that is being gathered.
    header: Option<Vec<String>>,
    /// That of standard output, which is no reason to lose the run.
    failure: Option<Failure>,
}

impl Logbook {
    pub(crate) fn open(job: &Job) -> Result<Self, Failure> {
        let (keeper, header) = (Keeper::Files(RecordFiles::open(job)?), job.varies_window.then(Vec::new));
        Ok(Self { keeper, is_quiet: false, runs: Vec::new(), prints_rate: job.prints_rate, header, failure: None })
    }

    /// One that prints nothing, and gives its runs to `save`.
    pub(crate) fn quiet(save: impl Fn(Vec<Run>) + Send + 'static) -> Self {
        let keeper = Keeper::Caller(Box::new(save));
        Self { keeper, is_quiet: true, runs: Vec::new(), prints_rate: false, header: None, failure: None }
    }

    /// Starts a sweep. Those that share a table print only what is new.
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

    /// Notes a sweep that could not be set up, so that its failure is not put down to the one before.
    pub(crate) fn miss(&mut self, repeat: u32, plan: &Plan) {
        self.print_windows();
        let Some(before) = self.runs.last() else { return };
        let datatype = plan.settings.datatype.map(|datatype| datatype.to_string());
        let options = Options { window: plan.window, datatype, ..before.options.clone() };
        let (notes, warnings, rows) = Default::default();
        self.runs.push(Run { repeat, complete: false, options, notes, warnings, rows, ..before.clone() });
    }

    pub(crate) fn add(&mut self, row: Row) {
        let Some(run) = self.runs.last_mut() else { return };
        let line = self.header.is_none().then(|| printed::row(run, &row, self.prints_rate));
        run.rows.push(row);
        if let Keeper::Files(files) = &self.keeper {
            files.add_row(&self.runs);
        }
        self.print(line);
    }

    /// Ends a sweep, however far it has got.
    pub(crate) fn end(&mut self, complete: bool, doubts: impl FnOnce(&Run) -> Vec<String>) {
        let Some(run) = self.runs.last_mut() else { return };
        let doubts = doubts(run);
        doubts.iter().filter(|_| !self.is_quiet).for_each(|doubt| warn(doubt));
        run.warnings.extend(doubts);
        run.complete = complete;
        // The tables of `-V` have a column for each sweep, and no place for this.
        let footer = (complete && !self.is_quiet && self.header.is_none()).then(|| explain::footer(run));
        self.print(footer.unwrap_or_default());
        if self.runs.len().is_multiple_of(VARIED_WINDOWS.len()) {
            self.print_windows();
        }
    }

    /// Saves the runs, if there are any that it has not saved.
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

/// The table of `-V` that the last of these runs belongs to.
pub(crate) fn last_windows(runs: &[Run], prints_rate: bool) -> Vec<String> {
    printed::windows(runs.chunks(VARIED_WINDOWS.len()).last().unwrap_or_default(), prints_rate)
}

//! Prints and saves the result of `ferry verify`, and decides its exit code. The result has one *cell* for each
//! combination of buffers, transport and settings.

use std::time::Instant;

use ferrybench_record::Record;
use ferrybench_record::stress::{CellOutcome, StressCell, StressTest};
use ferrybench_record::text::sanitize_untruncated;
use ferrybench_report::tables::{stress, stress_findings};
use itertools::Itertools;

use crate::output::{RecordFiles, stdout};
use crate::shutdown::{Exit, Failure, signals};

/// The reason that is stored for unfinished cells in a checkpoint (the partial results that are saved during the test).
const UNFINISHED: &str = "the stress test ended before this cell had finished";

pub(super) struct ResultWriter {
    pub(super) files: RecordFiles,
    /// The transports and benchmarks that the command line names, as axis and value. Each must run in some cell.
    pub(super) required: Vec<(&'static str, String)>,
    pub(super) start: Instant,
}

impl ResultWriter {
    /// Saves the cells so far, in case this process is killed while cell `current` is running.
    pub(super) fn checkpoint(&self, stress: &StressTest, current: usize) {
        if has_no_results(stress) {
            return;
        }
        self.files.checkpoint(|| {
            let (elapsed_s, error) = (self.start.elapsed().as_secs_f64(), Some("the command did not finish".into()));
            let mut stress = StressTest { elapsed_s, error, ..stress.clone() };
            let cells = stress.cells.iter_mut().enumerate();
            for (_, cell) in cells.filter(|(number, cell)| *number == current || has_not_run(cell)) {
                mark_unfinished(cell, &Failure::runtime(UNFINISHED));
            }
            Record::from_stress_test(stress)
        });
    }

    /// Prints and saves the final result, and returns its failures. `outcome` is an error if the test ended early.
    pub(super) fn finish(&self, mut stress: StressTest, outcome: Result<(), Failure>) -> Result<(), Failure> {
        stress.elapsed_s = self.start.elapsed().as_secs_f64();
        if let Err(failure) = &outcome {
            if has_no_results(&stress) {
                return outcome;
            }
            stress.error = Some(signals::check().err().as_ref().unwrap_or(failure).text());
            stress.cells.iter_mut().filter(|cell| has_not_run(cell)).for_each(|cell| mark_unfinished(cell, failure));
        }

        // If nothing was tested, an existing `--json` file stays in place.
        let written = (!has_no_results(&stress)).then(|| self.files.write(&Record::from_stress_test(stress.clone())));
        // After an early end, a transport that did not run must not be reported as unsupported.
        let required = if outcome.is_ok() { &self.required[..] } else { &[] };
        let (printed, verdict) = (stdout::print(|out| stress::write_text(&stress, out)), verdict(&stress, required));
        let outcome = outcome.map_err(|failure| Failure::with_messages(Exit::RuntimeError, failure.messages));
        Failure::merge([verdict, outcome, printed].into_iter().chain(written))
    }
}

/// Marks a cell that could not finish because the test ended early. It counts as aborted, or as skipped after a signal.
pub(super) fn mark_unfinished(cell: &mut StressCell, failure: &Failure) {
    match signals::check() {
        Ok(()) => mark_stopped(cell, CellOutcome::Aborted, failure),
        Err(_) if cell.outcome == CellOutcome::Fail => {}
        Err(interrupted) => mark_stopped(cell, CellOutcome::Skipped, &interrupted),
    }
}

/// Records why a cell stopped. A cell that has found corrupted data stays failed.
pub(super) fn mark_stopped(cell: &mut StressCell, outcome: CellOutcome, failure: &Failure) {
    (cell.reason, cell.cause) = (Some(failure.text()), Some(failure.cause()));
    if cell.outcome != CellOutcome::Fail {
        cell.outcome = outcome;
    }
}

fn has_not_run(cell: &StressCell) -> bool {
    cell.outcome == CellOutcome::Skipped && cell.reason.is_none()
}

/// Returns true if no cell has a verdict and no message has been checked.
fn has_no_results(stress: &StressTest) -> bool {
    stress.cells.iter().all(|cell| cell.outcome == CellOutcome::Skipped && cell.counts.messages_checked == 0)
}

/// Returns the failures in the order in which they decide the exit code: corrupted data, aborted cells, no supported
/// cell, and a `required` transport or benchmark that ran in no cell.
fn verdict(stress: &StressTest, required: &[(&str, String)]) -> Result<(), Failure> {
    let found = stress.has_failed().then(|| {
        if stress.self_test {
            let why = "the self-test failed, so a stress test that passes on this machine cannot be trusted";
            return Failure::new(Exit::CheckFailed, why);
        }
        let groups = stress_findings::finding_groups(stress);
        let messages = groups.iter().map(|group| format!("wrong data arrived: {}", group.headline)).collect();
        Failure::with_messages(Exit::CheckFailed, messages)
    });
    let reasons = |skipped: bool| {
        let cells = stress.cells.iter().filter(move |cell| (cell.outcome == CellOutcome::Skipped) == skipped);
        cells.filter_map(|cell| Some((cell, sanitize_untruncated(cell.reason.as_ref()?))))
    };
    let aborted = reasons(false).unique_by(|(_, why)| why.clone());
    let aborted = aborted.map(|(cell, why)| Failure::runtime(format!("{}: {why}", stress.cell_name(cell))));
    let no_cell_ran = |(_, why)| Failure::unavailable(format!("none of the requested cases ran: {why}"));
    let nothing = reasons(true).next().filter(|_| has_no_results(stress)).map(no_cell_ran);
    let untested = required.iter().filter(|_| !has_no_results(stress)).filter_map(|(axis, name)| {
        let mut cells = stress.cells.iter().filter(|cell| cell.settings.get(*axis) == Some(name));
        let why = cells.clone().find_map(|cell| cell.reason.as_deref())?;
        let message = || format!("{axis} {name} was requested, but ran in no cell: {}", sanitize_untruncated(why));
        cells.all(|cell| cell.outcome == CellOutcome::Skipped).then(|| Failure::unavailable(message()))
    });
    Failure::merge(found.into_iter().chain(aborted).chain(nothing).chain(untested).map(Err))
}

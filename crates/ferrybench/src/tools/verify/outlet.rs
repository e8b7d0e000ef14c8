//! Prints and saves the result of `ferry verify`, and decides its exit code.

use std::time::Instant;

use ferrybench_results::hunt::{Cell, Hunt, Outcome};
use ferrybench_results::record::Record;
use ferrybench_results::text::clean_whole;
use itertools::Itertools;

use super::arguments::TRANSPORT;
use super::rounds::cut_short;
use crate::failure::{Exit, Failure};
use crate::record_files::RecordFiles;
use crate::{interruption, stdout};

/// The reason that a checkpoint gives for the cells that had not finished.
const UNFINISHED: &str = "the hunt ended before this cell had finished";

pub(super) struct Outlet {
    pub(super) files: RecordFiles,
    /// The transports that the command line names. Each must run in at least one cell.
    pub(super) named: Vec<String>,
    pub(super) start: Instant,
}

impl Outlet {
    /// Saves the cells so far, in case this process is killed while cell `current` is running.
    pub(super) fn draft(&self, hunt: &Hunt, current: usize) {
        if is_blank(hunt) {
            return;
        }
        self.files.draft(|| {
            let (elapsed_s, error) = (self.start.elapsed().as_secs_f64(), Some("the command did not finish".into()));
            let mut hunt = Hunt { elapsed_s, error, ..hunt.clone() };
            let unfinished =
                hunt.cells.iter_mut().enumerate().filter(|(number, cell)| *number == current || is_unrun(cell));
            unfinished.for_each(|(_, cell)| cut_short(cell, &Failure::new(Exit::Broke, UNFINISHED)));
            Record::of_hunt(hunt)
        });
    }

    /// Prints and saves the final result, and returns its failures. `outcome` is an error if the test ended early.
    pub(super) fn conclude(&self, mut hunt: Hunt, led: Result<(), Failure>) -> Result<(), Failure> {
        hunt.elapsed_s = self.start.elapsed().as_secs_f64();
        if let Err(failure) = &led {
            if is_blank(&hunt) {
                return led;
            }
            hunt.error = Some(interruption::check().err().as_ref().unwrap_or(failure).text());
            hunt.cells.iter_mut().filter(|cell| is_unrun(cell)).for_each(|cell| cut_short(cell, failure));
        }

        // If nothing was tested, an earlier record stays in place.
        let written = (!is_blank(&hunt)).then(|| self.files.write(&Record::of_hunt(hunt.clone())));
        // After an early end, a transport that did not run must not be reported as unsupported.
        let required = if led.is_ok() { &self.named[..] } else { &[] };
        let (printed, verdict) = (stdout::print(|out| hunt.write_text(out)), verdict(&hunt, required));
        Failure::of_all(
            [verdict, led.map_err(|failure| Failure { exit: Exit::Broke, ..failure }), printed]
                .into_iter()
                .chain(written),
        )
    }
}

fn is_unrun(cell: &Cell) -> bool {
    cell.outcome == Outcome::Skipped && cell.reason.is_none()
}

/// Returns true if no cell has a verdict and no message has been checked.
fn is_blank(hunt: &Hunt) -> bool {
    hunt.cells.iter().all(|cell| cell.outcome == Outcome::Skipped && cell.tally.messages_checked == 0)
}

/// Returns the failures in the order in which they decide the exit code: corrupted data, aborted cells, no supported
/// cell, and a `required` transport that ran in no cell.
fn verdict(hunt: &Hunt, required: &[String]) -> Result<(), Failure> {
    let found = hunt.has_failed().then(|| match hunt.self_test {
        true => Failure::new(Exit::Found, "the self-test failed, so a pass of a hunt cannot be trusted here"),
        false => Failure {
            exit: Exit::Found,
            messages: hunt.stories().iter().map(|story| format!("wrong data arrived: {}", story.headline)).collect(),
        },
    });
    let reasons = |skipped: bool| {
        let cells = hunt.cells.iter().filter(move |cell| (cell.outcome == Outcome::Skipped) == skipped);
        cells.filter_map(|cell| Some((cell, clean_whole(cell.reason.as_ref()?))))
    };
    let broke = reasons(false).unique_by(|(_, why)| why.clone());
    let broke = broke.map(|(cell, why)| Failure::new(Exit::Broke, format!("{}: {why}", hunt.name(cell))));
    let nothing = reasons(true).next().filter(|_| is_blank(hunt));
    let nothing =
        nothing.map(|(_, why)| Failure::new(Exit::Unavailable, format!("nothing that was asked for ran: {why}")));
    let untested = required.iter().filter(|_| !is_blank(hunt)).filter_map(|name| {
        let mut cells = hunt.cells.iter().filter(|cell| cell.settings.get(TRANSPORT) == Some(name));
        let why = cells.clone().find_map(|cell| cell.reason.as_deref())?;
        let message = || format!("transport {name} was asked for, and ran in no cell: {}", clean_whole(why));
        cells.all(|cell| cell.outcome == Outcome::Skipped).then(|| Failure::new(Exit::Unavailable, message()))
    });
    Failure::of_all(found.into_iter().chain(broke).chain(nothing).chain(untested).map(Err))
}

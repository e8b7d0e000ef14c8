//! What comes of a hunt: its text, its record and its exit code.

use std::time::Instant;

use ferrybench_results::hunt::{Hunt, Outcome};
use ferrybench_results::record::Record;
use ferrybench_results::text::clean_whole;
use itertools::Itertools;

use crate::failure::{Exit, Failure};
use crate::output::Output;
use crate::stdout;

pub(super) struct Outlet {
    pub(super) json: Option<Output>,
    pub(super) start: Instant,
}

impl Outlet {
    /// `led` is how leading it has ended.
    pub(super) fn conclude(&self, mut hunt: Hunt, led: Result<(), Failure>) -> Result<(), Failure> {
        hunt.elapsed_s = self.start.elapsed().as_secs_f64();
        if let Err(failure) = &led {
            if hunt.count(Outcome::Skipped) == hunt.cells.len() {
                return led;
            }
            let unrun = hunt.cells.iter_mut().filter(|cell| cell.outcome == Outcome::Skipped && cell.reason.is_none());
            unrun.for_each(|cell| (cell.outcome, cell.reason) = (Outcome::Broke, Some(failure.text())));
        }

        // With nothing hunted, an earlier record stays as it is.
        let json = self.json.as_ref().filter(|_| hunt.count(Outcome::Skipped) < hunt.cells.len());
        let written = json.map(|json| json.write(|out| Record::of_hunt(hunt.clone()).write_json(out)));
        let (printed, verdict) = (stdout::print(|out| hunt.write_text(out)), verdict(&hunt));
        Failure::of_all(
            [verdict, led.map_err(|failure| Failure { exit: Exit::Broke, ..failure }), printed]
                .into_iter()
                .chain(written),
        )
    }
}

/// In the order in which they decide the exit code: wrong data, what broke, nothing to run.
fn verdict(hunt: &Hunt) -> Result<(), Failure> {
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
    let nothing = reasons(true).next().filter(|_| hunt.count(Outcome::Skipped) == hunt.cells.len());
    let nothing =
        nothing.map(|(_, why)| Failure::new(Exit::Unavailable, format!("nothing that was asked for ran: {why}")));
    Failure::of_all(found.into_iter().chain(broke).chain(nothing).map(Err))
}

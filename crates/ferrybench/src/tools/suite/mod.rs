//! `ferry suite`: all that this machine can run, with a summary and a report.

mod arguments;
mod outcome;
mod running;

use std::sync::Arc;

use ferrybench_harness::Location;
use ferrybench_ranks::{Group, launcher_rank};
use ferrybench_transport::MPI;

pub(crate) use self::arguments::Arguments;
use self::outcome::Outlet;
use self::running::Runner;
use crate::failure::note;
use crate::{fresh, refusal};

/// Returns the exit code.
pub(super) fn run(arguments: &mut Arguments) -> u8 {
    if let Err(why) = arguments.heed_environment() {
        return refusal::decline_for(&why);
    }
    let (arguments, cases) = (&*arguments, &arguments.cases());
    // The numbers past those of the cases are for the floors of each pair of buffers.
    let command = |&number: &usize| {
        let floors = || Location::PAIRS.get(number - cases.len()).map(|&pair| arguments.scope().words(pair));
        fresh::this_program(cases.get(number).map(|case| arguments.words(case)).or_else(floors).unwrap_or_default())
    };
    let in_place = |&case: &usize, group: &Group| {
        let over_mpi = cases.get(case).filter(|case| case.transport == MPI);
        over_mpi.map(|case| running::in_place(arguments, case, group, None)).is_some()
    };
    if arguments.has_mpi_unasked() && launcher_rank() == Some(0) {
        note(
            "the launcher's MPI is measured too, and starts now; should that end the job, name other transports with --transport",
        );
    }
    arguments.company().start_runs(&command, in_place, true, |starter| {
        let outlet = &Arc::new(Outlet::open(arguments)?);
        let (record, of_floors) = Runner { arguments, cases, starter, outlet }.measure();
        outlet.conclude(&record, of_floors)
    })
}

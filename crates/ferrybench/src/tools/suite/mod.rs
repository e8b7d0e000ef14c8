//! `ferry suite`: runs the benchmarks over every buffer pair and transport that this machine supports, and writes a
//! summary and a report.

mod arguments;
mod lock;
mod outcome;
mod running;

use std::sync::Arc;

use ferrybench_harness::Location;
use ferrybench_ranks::Group;
use ferrybench_transport::MPI;

pub(crate) use self::arguments::Arguments;
use self::outcome::Outlet;
use self::running::{Runner, Step};
use crate::{fresh, refusal};

/// Runs `ferry suite`, and returns the exit code. Collective.
pub(super) fn run(arguments: &mut Arguments) -> u8 {
    if let Err(why) = arguments.heed_environment() {
        return refusal::decline_for(&why);
    }
    let (arguments, cases) = (&*arguments, &arguments.cases());
    let command = |step: &Step| {
        fresh::this_program(match *step {
            Step::PlacementCheck => arguments.placement_check(),
            Step::Case(number) => cases.get(number).map(|case| arguments.words(case)).unwrap_or_default(),
            Step::Floors(number) => {
                Location::PAIRS.get(number).map(|&pair| arguments.scope().words(pair)).unwrap_or_default()
            }
        })
    };
    let in_place = |step: &Step, group: &Group| {
        let Step::Case(number) = *step else { return false };
        let over_mpi = cases.get(number).filter(|case| case.transport == MPI);
        over_mpi.map(|case| running::in_place(arguments, case, group, None)).is_some()
    };
    arguments.company().start_runs(&command, in_place, true, |starter| {
        let outlet = &Arc::new(Outlet::open(arguments)?);
        let runner = Runner { arguments, cases, starter, outlet };
        runner.check_placement()?;
        let (record, of_floors) = runner.measure();
        outlet.conclude(record, of_floors)
    })
}

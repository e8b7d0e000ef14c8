//! `ferry suite`: runs the benchmarks over every buffer pair and transport that this machine supports, and writes a
//! summary and a report. A *case* is one benchmark with one buffer pair, one transport and one initiator.

mod arguments;
mod lock;
mod result_writer;
mod runner;
mod whole_node;

use std::sync::Arc;

use ferrybench_bootstrap::Group;
use ferrybench_harness::{BufferLocation, Plan};
use ferrybench_transport::MPI;

pub(crate) use self::arguments::SuiteArgs;
use self::result_writer::ResultWriter;
use self::runner::{SuiteRunner, SuiteStep};
use crate::child::{pair, respawn};
use crate::commands::usage;
use crate::shutdown::note;

const NO_MPI_NOTE: &str = "the collectives are left out, because no MPI library was found for this launcher; put one on \
    LD_LIBRARY_PATH, or name it with --mpi-library";

/// Runs `ferry suite`, and returns the exit code. Collective.
pub(super) fn run(arguments: &mut SuiteArgs) -> u8 {
    if arguments.whole_node {
        return whole_node::run(arguments);
    } else if let Err(why) = arguments.apply_environment().and_then(|()| arguments.check_cases()) {
        return usage::report_message(&why);
    }
    let (arguments, cases, raw_copy) = (&*arguments, &arguments.cases(), arguments.raw_copy_args());
    let command = |step: &SuiteStep| {
        let args = match *step {
            SuiteStep::PlacementCheck => Some(arguments.placement_check_args()),
            SuiteStep::Case(number) => cases.get(number).map(|case| arguments.child_args(case, Plan::RANKS_PER_PAIR)),
            SuiteStep::RawCopy(number) => BufferLocation::PAIRS.get(number).map(|&pair| raw_copy.child_args(pair)),
        };
        respawn::child_command(args.unwrap_or_default())
    };
    let in_process = |step: &SuiteStep, group: &Group| {
        let SuiteStep::Case(number) = *step else { return false };
        let over_mpi = cases.get(number).filter(|case| case.transport == MPI);
        over_mpi.map(|case| runner::run_in_process(arguments, case, group, None)).is_some()
    };
    arguments.rank_context().supervise(&command, in_process, true, |supervisor| {
        let has_pt2pt = cases.iter().any(|case| !case.workload().uses_all_ranks());
        let pair_note = supervisor.group.filter(|_| has_pt2pt).and_then(pair::note);
        let writer = &Arc::new(ResultWriter::open(arguments, pair_note)?);
        if supervisor.partner.is_some() && arguments.lacks_mpi() {
            note(NO_MPI_NOTE);
        }
        if !arguments.require.is_empty() {
            supervisor.run(SuiteStep::PlacementCheck).failure.map_or(Ok(()), Err)?;
        }
        let (record, raw_copy_failures) = SuiteRunner { arguments, cases, supervisor, writer }.measure();
        writer.finish(record, raw_copy_failures)
    })
}

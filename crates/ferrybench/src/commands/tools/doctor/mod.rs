//! `ferry doctor`: reports which devices and transports work on this machine or job, and why the others do not.
//!
//! The doctor collects *facts*: an inventory of each rank's node and devices, and the outcome of a *trial* (a short
//! test transfer) over each transport. The diagnosis is computed from the facts alone, so `--from` can diagnose a saved
//! file.
//!
//! Any step that could crash or hang runs in a worker process. The exception is the MPI trials, which must run in the
//! process that the launcher started, and therefore come last.

mod nccl_trial;
mod probe_runner;
mod trials;
mod worker;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ferrybench_analysis::read::FileKind;
use ferrybench_bootstrap::{Group, launcher_has_mpi, launcher_rank};
use ferrybench_doctor::Diagnosis;
use ferrybench_doctor::facts::{Facts, RankFacts};
use ferrybench_harness::RankCount;
use ferrybench_record::text::sanitize_untruncated;
use ferrybench_transport::TransportSettings;

use self::probe_runner::ProbeRunner;
use crate::cli::values::{self, DEFAULT_TIMEOUT};
use crate::cli::{NetworkArgs, RankRule, option};
use crate::commands::usage;
use crate::output::{Backup, OutputFile, stdout};
use crate::run::{MpiConfig, RankContext};
use crate::shutdown::{Exit, Failure, report_outcome, signals};

/// The default timeout of one step. A step normally takes well under a second, but a GPU driver that is not in
/// persistence mode takes several seconds for each GPU.
const STEP_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
pub(crate) struct DoctorArgs {
    /// Save the collected facts to FILE, for example to attach to a bug report
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Diagnose the facts saved in FILE instead of this machine; use - for standard input
    #[arg(long, value_name = "FILE", exclusive = true)]
    from: Option<PathBuf>,
    /// Do not initialize or test the launcher's MPI
    #[arg(long, conflicts_with = "mpi_library")]
    no_mpi: bool,
    /// Abort a step after this many seconds without progress [default: 20, and 60 for connecting the ranks and for NCCL]
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds)]
    timeout: Option<Duration>,
    /// The encoded request for a worker process (internal)
    #[arg(long, hide = true)]
    internal_request: Option<String>,
    #[command(flatten)]
    network: NetworkArgs,
}

/// Runs `ferry doctor` or one of its workers, and returns the exit code.
pub(super) fn run(arguments: &DoctorArgs) -> u8 {
    if let Some(encoded) = &arguments.internal_request {
        return worker::run(encoded, &arguments.network);
    } else if let Some(file) = &arguments.from {
        let is_silent = launcher_rank().is_some_and(|rank| rank > 0);
        return if is_silent { 0 } else { report_outcome(&read_facts(file).and_then(|facts| report(&facts, &None))) };
    }
    let (network, timeout) = (&arguments.network, arguments.timeout.unwrap_or(DEFAULT_TIMEOUT));
    if let Err(why) = network.files_as_text() {
        return usage::report_message(&why);
    }
    let has_mpi = !arguments.no_mpi && (launcher_has_mpi() || network.mpi_library.is_some());
    let mpi = has_mpi.then(|| MpiConfig::for_supervisor(&network.mpi_library));
    let own = [option("--no-mpi", Some(arguments.no_mpi)), network.profile_option()];
    let options = own.into_iter().chain(network.shared_options());
    let rank_rule = RankRule { count: RankCount::Any, requested: None };
    let context = RankContext { rank_rule, mpi, ..RankContext::for_tool("doctor", timeout, options) };
    context.run_alone_or_in_group(|group| collect_and_report(arguments, group, has_mpi))
}

/// Returns the facts of this node and of all GPUs that this process sees, without trying any transport.
pub(super) fn facts_of_node(settings: TransportSettings, timeout: Duration) -> Result<RankFacts, Failure> {
    ProbeRunner { settings, timeout, nccl_timeout: timeout }.inventory(0, false)
}

/// Collects the facts, and prints and saves the diagnosis on rank 0. Collective.
fn collect_and_report(arguments: &DoctorArgs, group: Option<&Group>, has_mpi: bool) -> Result<(), Failure> {
    RankRule::check_pairwise(group.map_or(1, Group::size))?;
    let is_root = group.is_none_or(|group| group.rank() == 0);
    let file = if is_root { OutputFile::open_optional(&arguments.json, FileKind::DoctorFacts) } else { Ok(None) };
    let file = Arc::new(file.map_err(|failure| group.into_iter().fold(failure, Failure::abort))?);
    let probes = ProbeRunner {
        settings: arguments.network.settings(),
        timeout: arguments.timeout.unwrap_or(STEP_TIMEOUT),
        nccl_timeout: arguments.timeout.unwrap_or(DEFAULT_TIMEOUT),
    };
    let mut facts = Facts::new(format!("{:.0}", jiff::Timestamp::now()));
    let Some(group) = group else {
        let collected = probes.collect_alone(&mut facts);
        // If a signal has been caught, this call does not return and no diagnosis is printed, because an interrupted
        // step is not a fault of the machine.
        signals::defer_to_main_thread();
        return collected.and_then(|()| report(&facts, &file));
    };
    if let Err(failure) = probes.collect_in_group(group, &mut facts).map_err(|failure| failure.abort(group)) {
        signals::check_after_peer_exit()?;
        facts.error = Some(failure.text());
        let written = (!facts.ranks.is_empty()).then(|| print_and_save(&facts, &file));
        return Failure::merge([Err(failure)].into_iter().chain(written));
    }
    if has_mpi {
        let file = file.clone();
        // If MPI hangs or aborts, that failure decides the exit code, so the diagnosis is only printed and saved.
        let save_partial = move |facts: &Facts| if is_root { print_and_save(facts, &file) } else { Ok(()) };
        probes.try_mpi(group, &mut facts, Arc::new(save_partial))?;
    } else {
        let no_library = "no MPI library matches this launcher; specify one with --mpi-library, or for Open MPI \
             give srun --mpi=pmix";
        facts.trials.push(probe_runner::untried_mpi(if arguments.no_mpi { "--no-mpi" } else { no_library }));
    }
    signals::defer_to_main_thread();
    if is_root { report(&facts, &file) } else { Ok(()) }
}

fn read_facts(path: &Path) -> Result<Facts, Failure> {
    let facts = match path.to_str() {
        Some("-") => Facts::read(io::stdin()),
        _ => File::open(path).map_err(|error| error.to_string()).and_then(Facts::read),
    };
    facts.map_err(|why| Failure::usage(sanitize_untruncated(&format!("{}: {why}", path.display()))))
}

/// Prints the diagnosis and saves the facts. Fails with exit code 1 if the diagnosis contains a fault.
fn report(facts: &Facts, file: &Option<OutputFile>) -> Result<(), Failure> {
    let verdict = Diagnosis::of(facts).faults().map_or(Ok(()), |(worst, faults)| {
        let others = if faults > 1 { format!("; and {} more", faults - 1) } else { String::new() };
        Err(Failure::new(Exit::CheckFailed, sanitize_untruncated(worst) + &others))
    });
    Failure::merge([verdict, print_and_save(facts, file)])
}

fn print_and_save(facts: &Facts, file: &Option<OutputFile>) -> Result<(), Failure> {
    let earlier = Backup::new(file);
    let saved = earlier.create().and_then(|()| file.as_ref().map_or(Ok(()), |file| file.write(|out| facts.write(out))));
    earlier.finish(saved.is_ok() && facts.error.is_none());
    Failure::merge([saved, stdout::print(|out| Diagnosis::of(facts).write(out))])
}

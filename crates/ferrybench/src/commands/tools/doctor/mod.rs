//! `ferry doctor`: reports which devices and transports work on this machine or job, and why the others do not.
//!
//! This process calls no driver until the MPI trials, which come last. Everything else that could crash or hang runs in
//! worker processes.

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
use ferrybench_doctor::facts::Facts;
use ferrybench_record::text::sanitize_untruncated;

use self::probe_runner::ProbeRunner;
use crate::cli::manual_launch::ManualLaunchArgs;
use crate::cli::values::DEFAULT_TIMEOUT;
use crate::cli::{NetworkArgs, RankRule, values};
use crate::commands::usage;
use crate::output::{Backup, OutputFile, stdout};
use crate::run::RankContext;
use crate::run::mpi::MpiConfig;
use crate::shutdown::failure::{Exit, Failure, report_outcome};
use crate::shutdown::signals;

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
    /// Abort a step after this many seconds without progress [default: 20, and 60 for connecting the ranks]
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds)]
    timeout: Option<Duration>,
    /// The encoded request for a worker process (internal)
    #[arg(long, hide = true)]
    internal_errand: Option<String>,
    #[command(flatten)]
    network: NetworkArgs,
}

/// Runs `ferry doctor` or one of its workers, and returns the exit code.
pub(super) fn run(arguments: &DoctorArgs) -> u8 {
    if let Some(encoded) = &arguments.internal_errand {
        return worker::run(encoded);
    } else if let Some(file) = &arguments.from {
        let is_silent = launcher_rank().is_some_and(|rank| rank > 0);
        return if is_silent { 0 } else { report_outcome(&read_facts(file).and_then(|facts| report(&facts, None))) };
    }
    if let Some((option, _)) = arguments.network.file_options().find(|(_, path)| path.to_str().is_none()) {
        return usage::report_message(&format!("the path of --{option} is not UTF-8"));
    }
    let has_mpi = !arguments.no_mpi && (launcher_has_mpi() || arguments.network.mpi_library.is_some());
    let options = [("the benchmark", Some("doctor".into())), ("--no-mpi", Some(arguments.no_mpi.to_string()))];
    let context = RankContext {
        manual_launch: &ManualLaunchArgs::default(),
        timeout: arguments.timeout.unwrap_or(DEFAULT_TIMEOUT),
        options_to_match: options
            .into_iter()
            .chain(arguments.network.shared_options())
            .chain([arguments.network.profile_option()])
            .map(|(name, value)| (name.into(), value))
            .collect(),
        rank_rule: RankRule::Any(None),
        // Open no GPU for MPI: a GPU that this process holds might be unavailable to the other trials.
        mpi: has_mpi.then(|| MpiConfig { library: arguments.network.mpi_library.clone(), placement: None }),
    };
    context.run_alone_or_in_group(|group| collect_and_report(arguments, group, has_mpi))
}

/// Collects the facts, and prints and saves the diagnosis on rank 0. Collective.
fn collect_and_report(arguments: &DoctorArgs, group: Option<&Group>, has_mpi: bool) -> Result<(), Failure> {
    let is_root = group.is_none_or(|group| group.rank() == 0);
    let file = arguments
        .json
        .as_deref()
        .filter(|_| is_root)
        .map(|name| OutputFile::open(name, FileKind::DoctorFacts))
        .transpose();
    let file = Arc::new(file.inspect_err(|failure| group.iter().for_each(|group| group.abort(false, failure.text())))?);
    let probes =
        ProbeRunner { settings: arguments.network.settings(), timeout: arguments.timeout.unwrap_or(STEP_TIMEOUT) };
    let mut facts = Facts::new(format!("{:.0}", jiff::Timestamp::now()));
    let Some(group) = group else {
        let collected = probes.collect_alone();
        // After a signal this call does not return. A signal is not a fault of the machine, so it gets no report.
        signals::defer_to_main_thread();
        (facts.ranks, facts.trials) = collected?;
        return report(&facts, Option::as_ref(&file));
    };
    if let Err(failure) = probes.collect_in_group(group, &mut facts) {
        group.abort(false, failure.text());
        signals::check_after_peer_exit()?;
        facts.error = Some(failure.text());
        let written =
            (!facts.ranks.is_empty()).then(|| print_and_save(&facts, &Diagnosis::of(&facts), Option::as_ref(&file)));
        return Failure::merge([Err(failure)].into_iter().chain(written));
    }
    if has_mpi {
        let (so_far, file) = (facts.clone(), file.clone());
        // If MPI hangs or aborts, that failure decides the exit code, so the diagnosis is written without a verdict.
        let save_partial = move |trials| {
            let facts = Facts { trials: [so_far.trials.clone(), trials].concat(), ..so_far.clone() };
            if is_root { print_and_save(&facts, &Diagnosis::of(&facts), Option::as_ref(&file)) } else { Ok(()) }
        };
        facts.trials.extend(probes.try_mpi(group, Arc::new(save_partial))?);
    } else {
        facts.trials.push(probe_runner::untried_mpi(if arguments.no_mpi {
            "--no-mpi"
        } else {
            "no MPI goes with this launcher; name one with --mpi-library, or for Open MPI give srun --mpi=pmix"
        }));
    }
    signals::defer_to_main_thread();
    if is_root { report(&facts, Option::as_ref(&file)) } else { Ok(()) }
}

fn read_facts(path: &Path) -> Result<Facts, Failure> {
    let facts = match path.to_str() {
        Some("-") => Facts::read(io::stdin()),
        _ => File::open(path).map_err(|error| error.to_string()).and_then(Facts::read),
    };
    facts.map_err(|why| Failure::usage(sanitize_untruncated(&format!("{}: {why}", path.display()))))
}

/// Prints the diagnosis and saves the facts. Fails with exit code 1 if the diagnosis contains a fault.
fn report(facts: &Facts, file: Option<&OutputFile>) -> Result<(), Failure> {
    let diagnosis = Diagnosis::of(facts);
    let verdict = diagnosis.faults().map_or(Ok(()), |(worst, faults)| {
        let others = if faults > 1 { format!("; and {} more", faults - 1) } else { String::new() };
        Err(Failure::new(Exit::CheckFailed, sanitize_untruncated(worst) + &others))
    });
    Failure::merge([verdict, print_and_save(facts, &diagnosis, file)])
}

fn print_and_save(facts: &Facts, diagnosis: &Diagnosis, file: Option<&OutputFile>) -> Result<(), Failure> {
    let earlier = Backup::new(file);
    let saved = earlier.create().and_then(|()| file.map_or(Ok(()), |file| file.write(|out| facts.write(out))));
    earlier.finish(saved.is_ok() && facts.error.is_none());
    Failure::merge([saved, stdout::print(|out| diagnosis.write(out))])
}

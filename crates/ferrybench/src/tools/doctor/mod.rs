//! `ferry doctor`: reports which devices and transports work on this machine or job, and why the others do not.
//!
//! This process calls no driver until the MPI trials, which come last. Everything else that could crash or hang runs in
//! worker processes.

mod examination;
mod trials;
mod worker;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ferrybench_doctor::Diagnosis;
use ferrybench_doctor::facts::Facts;
use ferrybench_ranks::{Group, launcher_has_mpi, launcher_rank};
use ferrybench_results::read::FileKind;
use ferrybench_results::text::clean_whole;

use self::examination::Examination;
use crate::company::Company;
use crate::failure::{Exit, Failure, conclude};
use crate::headcount::Headcount;
use crate::mpi::Wish;
use crate::network_options::NetworkOptions;
use crate::output::{EarlierResults, Output};
use crate::shells::Shells;
use crate::values::{self, DEFAULT_TIMEOUT};
use crate::{interruption, refusal, stdout};

/// The default timeout of one step. A step normally takes well under a second, but a GPU driver that is not in
/// persistence mode takes several seconds for each GPU.
const STEP_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
pub(crate) struct Arguments {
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
    network: NetworkOptions,
}

/// Runs `ferry doctor` or one of its workers, and returns the exit code.
pub(super) fn run(arguments: &Arguments) -> u8 {
    if let Some(word) = &arguments.internal_errand {
        return worker::run(word);
    } else if let Some(file) = &arguments.from {
        let is_silent = launcher_rank().is_some_and(|rank| rank > 0);
        return if is_silent { 0 } else { conclude(&read(file).and_then(|facts| report(&facts, None))) };
    }
    if let Some((option, _)) = arguments.network.files().find(|(_, path)| path.to_str().is_none()) {
        return refusal::decline_for(&format!("the path of --{option} is not UTF-8"));
    }
    let has_mpi = !arguments.no_mpi && (launcher_has_mpi() || arguments.network.mpi_library.is_some());
    let terms = [("the benchmark", Some("doctor".into())), ("--no-mpi", Some(arguments.no_mpi.to_string()))];
    let company = Company {
        shells: &Shells::default(),
        timeout: arguments.timeout.unwrap_or(DEFAULT_TIMEOUT),
        terms: terms
            .into_iter()
            .chain(arguments.network.shared())
            .chain([arguments.network.profile_term()])
            .map(|(name, value)| (name.into(), value))
            .collect(),
        size: Headcount::Any(None),
        // Open no GPU for MPI: a GPU that this process holds might be unavailable to the other trials.
        mpi: has_mpi.then(|| Wish { library: arguments.network.mpi_library.clone(), site: None }),
    };
    company.alone_or_together(|group| examine(arguments, group, has_mpi))
}

/// Collects the facts, and prints and saves the diagnosis on rank 0. Collective.
fn examine(arguments: &Arguments, group: Option<&Group>, has_mpi: bool) -> Result<(), Failure> {
    let is_first = group.is_none_or(|group| group.rank() == 0);
    let file = arguments
        .json
        .as_deref()
        .filter(|_| is_first)
        .map(|name| Output::of_kind(name, FileKind::DoctorFacts))
        .transpose();
    let file = Arc::new(file.inspect_err(|failure| group.iter().for_each(|group| group.abort(false, failure.text())))?);
    let examination =
        Examination { settings: arguments.network.settings(), timeout: arguments.timeout.unwrap_or(STEP_TIMEOUT) };
    let mut facts = Facts::new(format!("{:.0}", jiff::Timestamp::now()));
    let Some(group) = group else {
        let examined = examination.alone();
        // After a signal this call does not return. A signal is not a fault of the machine, so it gets no report.
        interruption::take_over();
        (facts.ranks, facts.trials) = examined?;
        return report(&facts, Option::as_ref(&file));
    };
    if let Err(failure) = examination.together(group, &mut facts) {
        group.abort(false, failure.text());
        interruption::check_after_death()?;
        facts.error = Some(failure.text());
        let written = (!facts.ranks.is_empty()).then(|| write(&facts, &Diagnosis::of(&facts), Option::as_ref(&file)));
        return Failure::of_all([Err(failure)].into_iter().chain(written));
    }
    if has_mpi {
        let (so_far, file) = (facts.clone(), file.clone());
        // If MPI hangs or aborts, that failure decides the exit code, so the diagnosis is written without a verdict.
        let rescue = move |trials| {
            let facts = Facts { trials: [so_far.trials.clone(), trials].concat(), ..so_far.clone() };
            if is_first { write(&facts, &Diagnosis::of(&facts), Option::as_ref(&file)) } else { Ok(()) }
        };
        facts.trials.extend(examination.try_mpi(group, Arc::new(rescue))?);
    } else {
        facts.trials.push(examination::without_mpi(if arguments.no_mpi {
            "--no-mpi"
        } else {
            "no MPI goes with this launcher; name one with --mpi-library, or for Open MPI give srun --mpi=pmix"
        }));
    }
    interruption::take_over();
    if is_first { report(&facts, Option::as_ref(&file)) } else { Ok(()) }
}

fn read(path: &Path) -> Result<Facts, Failure> {
    let facts = match path.to_str() {
        Some("-") => Facts::read(io::stdin()),
        _ => File::open(path).map_err(|error| error.to_string()).and_then(Facts::read),
    };
    facts.map_err(|why| Failure::usage(clean_whole(&format!("{}: {why}", path.display()))))
}

/// Prints the diagnosis and saves the facts. Fails with exit code 1 if the diagnosis contains a fault.
fn report(facts: &Facts, file: Option<&Output>) -> Result<(), Failure> {
    let diagnosis = Diagnosis::of(facts);
    let verdict = diagnosis.faults().map_or(Ok(()), |(worst, faults)| {
        let others = if faults > 1 { format!("; and {} more", faults - 1) } else { String::new() };
        Err(Failure::new(Exit::Found, clean_whole(worst) + &others))
    });
    Failure::of_all([verdict, write(facts, &diagnosis, file)])
}

fn write(facts: &Facts, diagnosis: &Diagnosis, file: Option<&Output>) -> Result<(), Failure> {
    let earlier = EarlierResults::of(file);
    let saved = earlier.keep().and_then(|()| file.map_or(Ok(()), |file| file.write(|out| facts.write(out))));
    earlier.settle(saved.is_ok() && facts.error.is_none());
    Failure::of_all([saved, stdout::print(|out| diagnosis.write(out))])
}

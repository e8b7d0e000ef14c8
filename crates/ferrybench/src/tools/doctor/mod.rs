//! `ferry doctor`: what works here, what does not, and why.
//!
//! This process calls no driver before the very last trials, which are MPI's. All else that could crash or hang is left
//! to processes that it starts.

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

/// A step takes well under a second, but a driver that is not kept loaded takes several for each GPU.
const STEP_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Save the facts, as one file to attach to a bug report
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Diagnose such a file, or - for standard input, and not this machine
    #[arg(long, value_name = "FILE", exclusive = true)]
    from: Option<PathBuf>,
    /// Do not start the launcher's MPI
    #[arg(long, conflicts_with = "mpi_library")]
    no_mpi: bool,
    /// Give a step up after this long without progress [default: 20, and 60 for the ranks to meet]
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds)]
    timeout: Option<Duration>,
    /// What the processes that it starts are to do
    #[arg(long, hide = true)]
    internal_errand: Option<String>,
    #[command(flatten)]
    network: NetworkOptions,
}

/// Returns the exit code.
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
        // A GPU that this process held might be one that the other trials cannot have.
        mpi: has_mpi.then(|| Wish { library: arguments.network.mpi_library.clone(), site: None }),
    };
    company.alone_or_together(|group| examine(arguments, group, has_mpi))
}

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
        // This does not return after a signal, which is no fault of the machine and gets no report.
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
        // Where MPI does not come back, its own failure decides the exit code.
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

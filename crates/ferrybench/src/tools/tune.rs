//! `ferry tune`: benchmarks the candidate values of each tunable setting in new processes, and writes the best values
//! to a profile.

use std::cmp::Reverse;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use ferrybench_harness::tune::{Contest, Knob, Times, Verdict, suggestions};
use ferrybench_results::profile::{Limits, Profile};
use ferrybench_results::read::FileKind;
use ferrybench_results::record::Run;
use ferrybench_results::{Sheet, text};
use itertools::{Itertools, iproduct};
use strum::IntoEnumIterator;

use super::progress::Progress;
use super::seats::Seats;
use crate::company::Company;
use crate::failure::{Exit, Failure, warn};
use crate::headcount::Headcount;
use crate::network_options::NetworkOptions;
use crate::output::Output;
use crate::shells::Shells;
use crate::starter::Starter;
use crate::values::{self, DEFAULT_TIMEOUT, MAX_ITERATIONS, MAX_REPEATS, count};
use crate::{fresh, refusal, stdout};

const TIME_PER_SIZE: &str = "--time-per-size=0.02";
const MOST_WARNINGS: usize = 5;
/// The options that `ferry tune` hides and rejects, because it determines their values itself.
const TUNED: [&str; 5] = ["profile", "kernel-limit", "ring-limit", "gdr-limit", "gdrcopy-limit"];

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
#[command(mut_args = |option: clap::Arg| {
    let is_tuned = option.get_long().is_some_and(|name| TUNED.contains(&name));
    option.hide(is_tuned)
})]
pub(crate) struct Arguments {
    /// File to write the profile to, for use with --profile
    #[arg(short, long, value_name = "FILE", default_value = "ferry-profile.json")]
    out: PathBuf,
    /// Use the median of N interleaved runs of each candidate value
    #[arg(long, value_name = "N", default_value = "3", value_parser = count::<1, MAX_REPEATS>)]
    repeat: usize,
    /// Timed iterations per size [default: as in the benchmarks, reduced to about 20 ms per size]
    #[arg(short, long, value_name = "N", value_parser = count::<1, MAX_ITERATIONS>)]
    iterations: Option<usize>,
    #[command(flatten)]
    seats: Seats,
    /// Abort a run after this many seconds without progress
    #[arg(long, value_name = "SECONDS", default_value = DEFAULT_TIMEOUT.as_secs().to_string())]
    #[arg(value_parser = values::seconds)]
    timeout: Duration,
    #[command(flatten)]
    network: NetworkOptions,
}

/// One child run, given as the indices of the tunable, of its sweep and of the candidate value.
type Case = [usize; 3];

/// A tunable with its result, or with the reason that it cannot be tuned on this machine.
type Found = (Knob, Result<Verdict, String>);

/// The state of `ferry tune` on rank 0.
struct Tuner<'a> {
    starter: Starter<'a, Case>,
    repeats: usize,
    progress: Progress,
    /// The largest number of runs that can follow the current sweep, for the progress bar.
    later: usize,
    /// All runs that have contributed to a result.
    runs: Vec<Run>,
}

/// Runs `ferry tune`, and returns the exit code. Collective.
pub(super) fn run(arguments: &Arguments) -> u8 {
    let mut given = arguments.options().chain([arguments.network.profile_term()]);
    if let Some((name, _)) = given.find(|(name, value)| value.is_some() && TUNED.contains(name)) {
        return refusal::decline_for(&format!("--{name} is for the benchmarks; ferry tune tries every value itself"));
    }
    let terms = [("the benchmark", Some("tune".into()))].into_iter().chain(arguments.options());
    let (terms, shells) = (terms.map(|(name, value)| (name.into(), value)).collect(), &Shells::default());
    let company = Company { shells, timeout: arguments.timeout, terms, size: Headcount::Pair, mpi: None };
    let command = |&case: &Case| fresh::this_program(arguments.words(case).unwrap_or_default());
    company.start_runs(
        &command,
        |_, _| false,
        true,
        |starter| {
            let file = Output::of_kind(&arguments.out, FileKind::Profile)?;
            let repeats = arguments.repeat;
            let later = Knob::iter().map(|knob| repeats * knob.contests().len() * knob.values().len()).sum();
            let mut tuner = Tuner { starter, repeats, progress: Progress::new(), later, runs: Vec::new() };
            let mut found = Vec::new();
            let tuned = Knob::iter().try_for_each(|knob| tuner.tune(knob).map(|verdict| found.push((knob, verdict))));
            drop(tuner.progress);
            warn_of(&tuner.runs, repeats);
            match tuned {
                Ok(()) => conclude(&found, &tuner.runs, &file, &arguments.out),
                // A partial profile could be mistaken for a complete one, so the results so far are only printed.
                Err(failure) => Failure::of_all([Err(failure), print_sheets(&found, &tuner.runs)]),
            }
        },
    )
}

impl Tuner<'_> {
    /// Runs all sweeps of one tunable. The inner error is the reason that it cannot be tuned on this machine.
    fn tune(&mut self, knob: Knob) -> Result<Result<Verdict, String>, Failure> {
        let (mut times, mut lacking, contests) = (Times::default(), Vec::new(), knob.contests());
        for (_, number) in iproduct!(0..self.repeats, 0..contests.len()) {
            let buffers = contests[number].buffers;
            self.later -= knob.values().len();
            if lacking.iter().all(|(other, _)| *other != buffers) {
                match self.contest(knob, number, contests[number])? {
                    Ok(runs) => {
                        knob.values().into_iter().zip(&runs).for_each(|(value, run)| times.add(number, value, run));
                        self.runs.extend(runs);
                    }
                    Err(why) => lacking.push((buffers, why)),
                }
            }
        }
        Ok(times.verdict(knob).ok_or_else(|| lacking.swap_remove(0).1))
    }

    /// Runs one sweep once with each candidate value. The inner error says that the sweep is unsupported, or that the
    /// value does not change the path.
    fn contest(&self, knob: Knob, number: usize, contest: Contest) -> Result<Result<Vec<Run>, String>, Failure> {
        let mut runs = Vec::new();
        for (place, value) in knob.values().into_iter().enumerate() {
            let name = format!("{} {} {}", contest.benchmark, contest.buffers.iter().join(" "), knob.option(value));
            self.progress.start(&name, self.later + knob.values().len() - place - 1);
            let (started, ending) = (Instant::now(), self.starter.run([knob as usize, number, place]));
            match ending.failure {
                Some(failure) if failure.exit == Exit::Unavailable => {
                    return Ok(Err(text::plain_reason(&failure.text())));
                }
                Some(failure) => return Err(failure.of_part(&name)),
                None => runs.extend(ending.runs),
            }
            self.progress.end(Some(started.elapsed()));
        }
        let is_idle = runs[0].paths().eq(runs[1].paths());
        Ok(if is_idle { Err("it changes no path here".into()) } else { Ok(runs) })
    }
}

/// Prints the most frequent warnings, if they occur often enough to affect a median of `repeats` runs.
fn warn_of(runs: &[Run], repeats: usize) {
    let counts = runs.iter().flat_map(|run| &run.warnings).counts();
    let frequent = counts.into_iter().filter(|&(_, count)| 2 * count >= repeats);
    for (warning, count) in frequent.sorted_by_key(|&(warning, count)| (Reverse(count), warning)).take(MOST_WARNINGS) {
        warn(&format!("in {count} of {} runs, {warning}", runs.len()));
    }
}

fn print_sheets(found: &[Found], runs: &[Run]) -> Result<(), Failure> {
    let size = |bytes: Option<usize>| bytes.map_or("none".into(), text::size);
    let tuned = found.iter().filter_map(|(knob, verdict)| {
        let Verdict { best, gains: [most, least] } = *verdict.as_ref().ok()?;
        let change = format!("{:+.0}% to {:+.0}%", 100.0 * (least - 1.0), 100.0 * (most - 1.0));
        Some([knob.to_string(), size(best), size(knob.usual()), if best == knob.usual() { "-".into() } else { change }])
    });
    let tuned = Sheet::of_foreign("Tuned", ["setting", "best", "usual", "change in speed"], tuned);
    let tuned =
        tuned.map(|sheet| sheet.with_notes(not_a_result(runs).iter().map(|why| format!("NOT A RESULT: {why}"))));
    let mut sheets = tuned.into_iter().chain(Sheet::of_foreign("Not tuned", ["setting", "why"], untuned(found)));
    stdout::print(|out| sheets.try_for_each(|sheet| writeln!(out, "{sheet}")))
}

/// Returns the name and the reason for each setting that could not be tuned.
fn untuned(found: &[Found]) -> impl Iterator<Item = [String; 2]> {
    found.iter().filter_map(|(knob, verdict)| Some([knob.to_string(), verdict.clone().err()?]))
}

fn not_a_result(runs: &[Run]) -> Option<String> {
    runs.iter().find_map(|run| run.not_a_result.clone())
}

/// Writes the profile and prints the results. Fails if no setting could be tuned.
fn conclude(found: &[Found], runs: &[Run], file: &Output, name: &Path) -> Result<(), Failure> {
    let Some(first) = runs.first() else {
        let messages = untuned(found).map(|[knob, why]| format!("{knob} cannot be tuned: {why}")).collect();
        return Err(Failure { exit: Exit::Unavailable, messages });
    };
    let mut limits = Limits::default();
    for (knob, verdict) in found {
        verdict.iter().for_each(|verdict| *knob.of(&mut limits) = verdict.best);
    }
    let ranks = || runs.iter().flat_map(|run| &run.ranks);
    let names = ranks().map(|rank| &rank.host).chain(ranks().filter_map(|rank| Some(&rank.gpu.as_ref()?.name)));
    let profile = Profile::new(names.unique().join(", "), first.started.clone(), not_a_result(runs), limits);
    let written = file.write(|out| profile.write(out));
    let printed = print_sheets(found, runs).and_then(|()| {
        stdout::print(|out| {
            let variables = suggestions(&limits);
            if !variables.is_empty() {
                writeln!(
                    out,
                    "Worth trying with your MPI, whose own costs may move them:\n  {}",
                    variables.join("\n  ")
                )?;
            }
            written.iter().try_for_each(|()| writeln!(out, "Wrote {}, for --profile", name.display()))
        })
    });
    Failure::of_all([written, printed])
}

impl Arguments {
    /// Returns the arguments of `ferry` that run a case, or `None` if an index is out of range.
    fn words(&self, [knob, contest, value]: Case) -> Option<Vec<OsString>> {
        let knob = Knob::iter().nth(knob)?;
        let (Contest { benchmark, buffers }, (first, last)) = (*knob.contests().get(contest)?, knob.sizes());
        let own = [benchmark.to_string(), knob.option(*knob.values().get(value)?), format!("-m{first}:{last}")];
        let fixed = knob.path().iter().copied().chain(self.iterations.is_none().then_some(TIME_PER_SIZE));
        let words = own.into_iter().chain(fixed.map(String::from)).chain(buffers.map(|place| place.to_string()));
        Some(
            words
                .map(OsString::from)
                .chain(fresh::words(self.options()))
                .chain(self.network.own_words(false))
                .collect(),
        )
    }

    /// Returns the options that every run receives, as long names and values.
    fn options(&self) -> impl Iterator<Item = (&'static str, Option<String>)> {
        let options = [
            ("iterations", self.iterations.map(|count| count.to_string())),
            ("timeout", Some(self.timeout.as_secs_f64().to_string())),
        ];
        options.into_iter().chain(self.seats.options()).chain(self.network.shared())
    }
}

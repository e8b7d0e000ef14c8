//! `ferry tune`: benchmarks the candidate values of each tunable setting in new processes, and writes the best values
//! to a profile.

use std::cmp::Reverse;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use ferrybench_analysis::read::FileKind;
use ferrybench_harness::tune::{Tunable, TuningResult, TuningSamples, TuningSweep, mpi_variables};
use ferrybench_record::profile::{Profile, TunedSettings};
use ferrybench_record::{NoteLevel, Run, text};
use ferrybench_report::TextTable;
use itertools::{Itertools, iproduct};
use strum::IntoEnumIterator;

use super::placement_args::PlacementArgs;
use super::progress::RunProgress;
use crate::child::{Supervisor, respawn};
use crate::cli::manual_launch::ManualLaunchArgs;
use crate::cli::values::{DEFAULT_TIMEOUT, MAX_ITERATIONS, MAX_REPEATS, count};
use crate::cli::{NetworkArgs, RankRule, values};
use crate::commands::usage;
use crate::output::{OutputFile, stdout};
use crate::run::RankContext;
use crate::shutdown::failure::{Exit, Failure, warn};

const TIME_PER_SIZE: &str = "--time-per-size=0.02";
const MAX_WARNINGS: usize = 5;
/// The options that `ferry tune` hides and rejects, because it determines their values itself.
const TUNED: [&str; 5] = ["profile", "kernel-limit", "ring-limit", "gdr-limit", "gdrcopy-limit"];

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
#[command(mut_args = |option: clap::Arg| {
    let is_tuned = option.get_long().is_some_and(|name| TUNED.contains(&name));
    option.hide(is_tuned)
})]
pub(crate) struct TuneArgs {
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
    placement: PlacementArgs,
    /// Abort a run after this many seconds without progress
    #[arg(long, value_name = "SECONDS", default_value = DEFAULT_TIMEOUT.as_secs().to_string())]
    #[arg(value_parser = values::seconds)]
    timeout: Duration,
    #[command(flatten)]
    network: NetworkArgs,
}

/// One child run, given as the indices of the tunable, of its sweep and of the candidate value.
type TuneCase = [usize; 3];

/// A tunable with its result, or with the reason that it cannot be tuned on this machine.
type TunableOutcome = (Tunable, Result<TuningResult, String>);

/// The state of `ferry tune` on rank 0.
struct Tuner<'a> {
    supervisor: Supervisor<'a, TuneCase>,
    repeats: usize,
    progress: RunProgress,
    /// The largest number of runs that can follow the current sweep, for the progress bar.
    remaining_runs: usize,
    /// All runs that have contributed to a result.
    runs: Vec<Run>,
}

/// Runs `ferry tune`, and returns the exit code. Collective.
pub(super) fn run(arguments: &TuneArgs) -> u8 {
    let mut given = arguments.options().chain([arguments.network.profile_option()]);
    if let Some((name, _)) = given.find(|(name, value)| value.is_some() && TUNED.contains(name)) {
        return usage::report_message(&format!("--{name} is for the benchmarks; ferry tune tries every value itself"));
    }
    let options_to_match = [("the benchmark", Some("tune".into()))].into_iter().chain(arguments.options());
    let (options_to_match, manual_launch) =
        (options_to_match.map(|(name, value)| (name.into(), value)).collect(), &ManualLaunchArgs::default());
    let context = RankContext {
        manual_launch,
        timeout: arguments.timeout,
        options_to_match,
        rank_rule: RankRule::Two,
        mpi: None,
    };
    let command = |&case: &TuneCase| respawn::child_command(arguments.child_args(case).unwrap_or_default());
    context.supervise(
        &command,
        |_, _| false,
        true,
        |supervisor| {
            let file = OutputFile::open(&arguments.out, FileKind::Profile)?;
            let repeats = arguments.repeat;
            let remaining_runs =
                Tunable::iter().map(|tunable| repeats * tunable.sweeps().len() * tunable.trial_values().len()).sum();
            let mut tuner =
                Tuner { supervisor, repeats, progress: RunProgress::new(), remaining_runs, runs: Vec::new() };
            let mut results = Vec::new();
            let tuned = Tunable::iter()
                .try_for_each(|tunable| tuner.tune(tunable).map(|verdict| results.push((tunable, verdict))));
            drop(tuner.progress);
            print_frequent_warnings(&tuner.runs, repeats);
            match tuned {
                Ok(()) => write_profile(&results, &tuner.runs, &file, &arguments.out),
                // A partial profile could be mistaken for a complete one, so the results so far are only printed.
                Err(failure) => Failure::merge([Err(failure), print_tables(&results, &tuner.runs)]),
            }
        },
    )
}

impl Tuner<'_> {
    /// Runs all sweeps of one tunable. The inner error is the reason that it cannot be tuned on this machine.
    fn tune(&mut self, tunable: Tunable) -> Result<Result<TuningResult, String>, Failure> {
        let (mut times, mut unsupported, sweeps) = (TuningSamples::default(), Vec::new(), tunable.sweeps());
        for (_, number) in iproduct!(0..self.repeats, 0..sweeps.len()) {
            let buffers = sweeps[number].buffers;
            self.remaining_runs -= tunable.trial_values().len();
            if unsupported.iter().all(|(other, _)| *other != buffers) {
                match self.run_sweep(tunable, number, sweeps[number])? {
                    Ok(runs) => {
                        tunable
                            .trial_values()
                            .into_iter()
                            .zip(&runs)
                            .for_each(|(value, run)| times.add(number, value, run));
                        self.runs.extend(runs);
                    }
                    Err(why) => unsupported.push((buffers, why)),
                }
            }
        }
        Ok(times.best_value(tunable).ok_or_else(|| unsupported.swap_remove(0).1))
    }

    /// Runs one sweep once with each candidate value. The inner error says that the sweep is unsupported, or that the
    /// value does not change the path.
    fn run_sweep(
        &self,
        tunable: Tunable,
        number: usize,
        sweep: TuningSweep,
    ) -> Result<Result<Vec<Run>, String>, Failure> {
        let mut runs = Vec::new();
        for (value_index, value) in tunable.trial_values().into_iter().enumerate() {
            let name = format!("{} {} {}", sweep.benchmark, sweep.buffers.iter().join(" "), tunable.option(value));
            self.progress.start(&name, self.remaining_runs + tunable.trial_values().len() - value_index - 1);
            let (started, child) = (Instant::now(), self.supervisor.run([tunable as usize, number, value_index]));
            match child.failure {
                Some(failure) if failure.exit == Exit::Unavailable => {
                    return Ok(Err(text::strip_reason_prefix(&failure.text())));
                }
                Some(failure) => return Err(failure.with_context(&name)),
                None => runs.extend(child.runs),
            }
            self.progress.end(Some(started.elapsed()));
        }
        let has_no_effect = runs[0].paths().eq(runs[1].paths());
        Ok(if has_no_effect { Err("it changes no path here".into()) } else { Ok(runs) })
    }
}

/// Prints the most frequent warnings, if they occur often enough to affect a median of `repeats` runs.
fn print_frequent_warnings(runs: &[Run], repeats: usize) {
    let counts = runs.iter().flat_map(|run| run.notes.at(NoteLevel::Warning)).map(|warning| &warning.text).counts();
    let frequent = counts.into_iter().filter(|&(_, count)| 2 * count >= repeats);
    for (warning, count) in frequent.sorted_by_key(|&(warning, count)| (Reverse(count), warning)).take(MAX_WARNINGS) {
        warn(&format!("in {count} of {} runs, {warning}", runs.len()));
    }
}

fn print_tables(results: &[TunableOutcome], runs: &[Run]) -> Result<(), Failure> {
    let size = |bytes: Option<usize>| bytes.map_or("none".into(), text::format_size);
    let tuned = results.iter().filter_map(|(tunable, verdict)| {
        let TuningResult { best, speedups: [most, least] } = *verdict.as_ref().ok()?;
        let change = format!("{:+.0}% to {:+.0}%", 100.0 * (least - 1.0), 100.0 * (most - 1.0));
        Some([
            tunable.to_string(),
            size(best),
            size(tunable.default_value()),
            if best == tunable.default_value() { "-".into() } else { change },
        ])
    });
    let tuned = TextTable::sanitized("Tuned", ["setting", "best", "usual", "change in speed"], tuned);
    let tuned =
        tuned.map(|table| table.with_footnotes(not_a_result(runs).iter().map(|why| format!("NOT A RESULT: {why}"))));
    let mut tables = tuned.into_iter().chain(TextTable::sanitized("Not tuned", ["setting", "why"], untuned(results)));
    stdout::print(|out| tables.try_for_each(|table| writeln!(out, "{table}")))
}

/// Returns the name and the reason for each setting that could not be tuned.
fn untuned(results: &[TunableOutcome]) -> impl Iterator<Item = [String; 2]> {
    results.iter().filter_map(|(tunable, verdict)| Some([tunable.to_string(), verdict.clone().err()?]))
}

fn not_a_result(runs: &[Run]) -> Option<String> {
    runs.iter().find_map(|run| run.notes.not_a_result())
}

/// Writes the profile and prints the results. Fails if no setting could be tuned.
fn write_profile(results: &[TunableOutcome], runs: &[Run], file: &OutputFile, name: &Path) -> Result<(), Failure> {
    let Some(first) = runs.first() else {
        let messages = untuned(results).map(|[tunable, why]| format!("{tunable} cannot be tuned: {why}")).collect();
        return Err(Failure { exit: Exit::Unavailable, messages });
    };
    let mut thresholds = TunedSettings::default();
    for (tunable, verdict) in results {
        verdict.iter().for_each(|verdict| *tunable.profile_field(&mut thresholds) = verdict.best);
    }
    let ranks = || runs.iter().flat_map(|run| &run.ranks);
    let names = ranks().map(|rank| &rank.host).chain(ranks().filter_map(|rank| Some(&rank.gpu.as_ref()?.name)));
    let profile = Profile::new(names.unique().join(", "), first.started.clone(), not_a_result(runs), thresholds);
    let written = file.write(|out| profile.write(out));
    let printed = print_tables(results, runs).and_then(|()| {
        stdout::print(|out| {
            let variables = mpi_variables(&thresholds);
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
    Failure::merge([written, printed])
}

impl TuneArgs {
    /// Returns the arguments of `ferry` that run a case, or `None` if an index is out of range.
    fn child_args(&self, [tunable, sweep, value]: TuneCase) -> Option<Vec<OsString>> {
        let tunable = Tunable::iter().nth(tunable)?;
        let (TuningSweep { benchmark, buffers }, (first, last)) = (*tunable.sweeps().get(sweep)?, tunable.sizes());
        let own =
            [benchmark.to_string(), tunable.option(*tunable.trial_values().get(value)?), format!("-m{first}:{last}")];
        let fixed = tunable.path_options().iter().copied().chain(self.iterations.is_none().then_some(TIME_PER_SIZE));
        let args =
            own.into_iter().chain(fixed.map(String::from)).chain(buffers.map(|value_index| value_index.to_string()));
        Some(
            args.map(OsString::from)
                .chain(respawn::option_args(self.options()))
                .chain(self.network.file_args(false))
                .collect(),
        )
    }

    /// Returns the options that every run receives, as long names and values.
    fn options(&self) -> impl Iterator<Item = (&'static str, Option<String>)> {
        let options = [
            ("iterations", self.iterations.map(|count| count.to_string())),
            ("timeout", Some(self.timeout.as_secs_f64().to_string())),
        ];
        options.into_iter().chain(self.placement.options()).chain(self.network.shared_options())
    }
}

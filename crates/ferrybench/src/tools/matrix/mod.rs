//! `ferry matrix`: measures every pair of GPUs or ranks, and reports which link or rank is slow.

mod arguments;
mod files;

use std::mem::{self, ManuallyDrop};
use std::sync::Arc;
use std::time::Instant;

use ferrybench_harness::matrix::{self, Shared, Survey, lock};
use ferrybench_harness::{Error, Location};
use ferrybench_memory::GpuInfo;
use ferrybench_ranks::{Group, launcher_rank};
use ferrybench_results::expect::{self, Check, Expectations};
use ferrybench_results::matrix::{Matrix, Verdict};
use ferrybench_system::kill_stopped_descendants;
use indicatif::{ProgressBar, ProgressStyle};

pub(crate) use self::arguments::Arguments;
use self::files::Files;
use crate::failure::{Exit, Failure, warn};
use crate::rites::LastRites;
use crate::shells::Shells;
use crate::{interruption, mpi, refusal, stdout};

/// The default of `--threshold`, in percent.
const THRESHOLD: f64 = 50.0;
/// The default of `--threshold`, in percent, if ranks share cores, which makes the results noisy.
const CROWDED_THRESHOLD: f64 = 200.0;

/// Runs `ferry matrix`, and returns the exit code. Collective.
pub(super) fn run(arguments: &Arguments) -> u8 {
    // After a failure, rank 0 kills any stopped rank, because the others would wait for it to finalize.
    let part = |group: &Group| {
        take_part(group, arguments).inspect_err(|_| _ = (group.rank() == 0).then(kill_stopped_descendants))
    };
    match arguments.company(&Shells::default()) {
        Ok(company) => company.take_part_among(one_for_each_gpu, part),
        Err(why) => refusal::decline_for(&why),
    }
}

/// Returns the default number of ranks, which is the number of visible GPUs. Fails if there are fewer than two.
fn one_for_each_gpu() -> Result<usize, Failure> {
    let obstacle = match GpuInfo::visible() {
        Ok(gpus) if gpus.len() > 1 => return Ok(gpus.len()),
        Ok(_) => "this node has one".into(),
        Err(error) => error.to_string(),
    };
    let advice = "Start ranks with a launcher, or on this node with --ranks";
    Err(Failure::new(Exit::Unavailable, format!("a matrix needs two GPUs or more: {obstacle}. {advice}")))
}

/// Measures the matrix. Rank 0 schedules the rounds, and prints and saves the result. Collective.
fn take_part(group: &Group, arguments: &Arguments) -> Result<(), Failure> {
    let give_up = |error: Error| {
        error.announce(group);
        Failure::from(&error)
    };
    let prepare = || {
        let expectations = arguments.expect.as_deref().map(Expectations::read).transpose().map_err(Failure::usage)?;
        Ok((expectations, Files::open(arguments)?))
    };
    let prepared = (group.rank() == 0).then(prepare).transpose();
    let prepared = prepared.inspect_err(|failure: &Failure| group.abort(false, failure.text()))?;

    let (buffers, note) = arguments.buffers().map_or_else(|| usual_buffers(group), |named| Ok((named, None)))?;
    let plan = arguments.plan(buffers).map_err(Failure::usage)?;
    let (survey, matrix) = Survey::place(group, &plan).map_err(give_up)?;
    let Some((mut matrix, (expectations, files))) = matrix.zip(prepared) else {
        return survey.follow().map_err(give_up);
    };
    let is_crowded = arguments.threshold.is_none() && survey.is_crowded;
    matrix.threshold_percent = arguments.threshold.unwrap_or(if is_crowded { CROWDED_THRESHOLD } else { THRESHOLD });
    matrix.notes.extend(is_crowded.then(|| format!("as ranks share cores, --threshold is {CROWDED_THRESHOLD}%")));
    matrix.notes.extend(
        note.into_iter()
            .chain((launcher_rank().is_some() && !plan.settings.is_mpi()).then(|| mpi::NOT_MEASURED.into())),
    );
    matrix.warnings.iter().for_each(|warning| warn(warning));

    let (matrix, files) = (Arc::new(matrix.into()), Arc::new(files));
    let spare = (Arc::clone(&matrix), files.clone());
    let rites = LastRites::new(move |failure| {
        // The lock is never released, so that the main thread cannot continue and overwrite the saved files.
        let mut held = ManuallyDrop::new(lock(&spare.0));
        conclude(mem::take(&mut held), Some(failure), None, &spare.1)
    });
    let filled = fill(&survey, &matrix, arguments.serial, &files).and_then(|()| survey.dismiss()).map_err(give_up);
    let filled = filled.map(|warnings| add_warnings(&mut lock(&matrix), warnings));
    interruption::take_over();
    drop(rites);
    let filled = filled.and_then(|()| require_a_pair(&lock(&matrix), survey.has_broken()));
    let concluded = conclude(mem::take(&mut lock(&matrix)), filled.as_ref().err(), expectations.as_ref(), &files);
    Failure::of_all([filled, concluded])
}

/// Adds and prints the warnings that the matrix does not have yet.
fn add_warnings(matrix: &mut Matrix, mut warnings: Vec<String>) {
    warnings.retain(|warning| !matrix.warnings.contains(warning));
    warnings.iter().for_each(|warning| warn(warning));
    matrix.warnings.extend(warnings);
}

/// Chooses device buffers if every rank has a GPU, or host buffers with a note if none has. Fails if only some ranks
/// have one. Collective.
fn usual_buffers(group: &Group) -> Result<(Location, Option<String>), Failure> {
    let has_gpu =
        group.decide(GpuInfo::visible().is_ok(), |all| (all.contains(&true), all.iter().position(|has| !has)))?;
    match has_gpu {
        (_, None) => Ok((Location::Device, None)),
        (false, _) => Ok((Location::Host, Some("no rank has a GPU, so the buffers are on the host".into()))),
        (true, Some(rank)) => {
            let host = &group.node(rank).host;
            Err(Failure::new(
                Exit::Unavailable,
                format!("rank {rank} on {host} has no GPU, and others have; H H needs none"),
            ))
        }
    }
}

/// Measures all pairs from rank 0. A checkpoint is saved before each round, because a launcher may kill this rank as
/// soon as another dies.
fn fill(survey: &Survey, matrix: &Shared, serial: bool, files: &Files) -> Result<(), Error> {
    let ranks = lock(matrix).ranks.len() as u64;
    let style = ProgressStyle::with_template("{elapsed:>4} [{bar:30}] {pos}/{len} pairs").expect("a valid template");
    let bar = ProgressBar::new(ranks * (ranks - 1) / 2).with_style(style.progress_chars("=> "));
    let start = Instant::now();
    let filled = matrix::fill(matrix, serial, |pairs| {
        files.draft(&lock(matrix));
        let cells = survey.lead(pairs, matrix);
        lock(matrix).elapsed_s = start.elapsed().as_secs_f64();
        bar.set_position(lock(matrix).cells.len() as u64);
        cells
    });
    bar.finish_and_clear();
    filled
}

/// Prints and saves the matrix, complete or not. Fails with exit code 1 if a complete matrix has a finding or misses a
/// pass criterion. `aborted` is the failure that ended the measurement early.
fn conclude(
    mut matrix: Matrix,
    broke: Option<&Failure>,
    limits: Option<&Expectations>,
    files: &Files,
) -> Result<(), Failure> {
    if matrix.cells.is_empty() || broke.is_some_and(|failure| failure.exit == Exit::Unavailable) {
        return Ok(());
    }
    if let Some(failure) = broke {
        (matrix.complete, matrix.error) = (false, Some(failure.text()));
        matrix.withhold_judgement();
    }
    let checks = limits.map(|limits| limits.check_matrix(&matrix)).unwrap_or_default();
    let verdict = if broke.is_none() { verdict(&matrix, &checks) } else { Ok(()) };
    let saved = files.save(matrix.clone(), &checks);
    let printed = stdout::print(|out| {
        matrix.write_text(out)?;
        expect::sheet(&checks).map_or(Ok(()), |sheet| write!(out, "\n{sheet}"))
    });
    Failure::of_all([verdict, saved, printed])
}

/// Fails if no pair could be measured.
fn require_a_pair(matrix: &Matrix, has_broken: bool) -> Result<(), Failure> {
    if matrix.count(Verdict::Failed) < matrix.cells.len() {
        return Ok(());
    }
    let why = matrix.cells[0].reason.as_deref().unwrap_or_default();
    Err(Failure::new(
        if has_broken { Exit::Broke } else { Exit::Unavailable },
        format!("no pair could be measured: {why}"),
    ))
}

fn verdict(matrix: &Matrix, checks: &[Check]) -> Result<(), Failure> {
    let messages: Vec<_> = matrix.findings().into_iter().take(1).chain(expect::misses(checks)).collect();
    if messages.is_empty() { Ok(()) } else { Err(Failure { exit: Exit::Found, messages }) }
}

//! Warnings that are known only after a run: noisy timings, stragglers, and options that do not apply to the transport that was
//! used.

use ferrybench_record::text::{count_noun, format_list};
use ferrybench_record::{Note, NoteCode, PathRecord, RowRecord, Run};
use ferrybench_transport::HostLink;
use itertools::Itertools;

use crate::cli::BenchmarkJob;

/// A row gets a warning if its mean time exceeds its median by more than this factor.
const MAX_MEAN_TO_MEDIAN: f64 = 1.5;
/// A warning needs a rank to be a straggler at a third of the sizes, and at this many unless they are most of them. At
/// fewer sizes, the cause is more likely one of the library's algorithms.
const MIN_STRAGGLER_SIZES: usize = 4;

/// Returns the warnings for a run whose rows have been measured.
pub(crate) fn after_run(run: &Run, job: &BenchmarkJob) -> impl Iterator<Item = Note> + use<> {
    let unused = [unused_staging_options(run, job), unused_network_options(run, job)].into_iter().flatten();
    let noisy = noisy_sizes(&run.rows).map(|text| NoteCode::NoisyTiming.warning(text));
    noisy.into_iter().chain(stragglers(run)).chain(unused.map(|text| NoteCode::UnusedOption.warning(text)))
}

/// Returns a warning that names the ranks that the others waited for at several sizes, or at most of them.
fn stragglers(run: &Run) -> Option<Note> {
    let rows_of_rank = run.rows.iter().flat_map(|row| &row.rank_times).flat_map(|times| &times.stragglers).counts();
    let persistent = rows_of_rank
        .into_iter()
        .filter(|&(_, rows)| (rows >= MIN_STRAGGLER_SIZES && 3 * rows >= run.rows.len()) || 2 * rows > run.rows.len());
    let (ranks, rows): (Vec<usize>, Vec<_>) = persistent.sorted().unzip();
    let sizes = format!("{} of {}", rows.into_iter().max()?, count_noun(run.rows.len(), "size"));
    let named = format_list(ranks.iter().map(|&rank| format!("rank {rank} on {}", run.ranks[rank].host)), 8);
    Some(NoteCode::Stragglers { ranks }.warning(format!("the other ranks kept waiting for {named}, at {sizes}")))
}

/// Returns a warning that lists the sizes at which outliers have raised the mean time far above the median.
fn noisy_sizes(rows: &[RowRecord]) -> Option<String> {
    let is_skewed = |row: &RowRecord| {
        let mut timings = row.pairs.iter().map(|pair| &pair.timing);
        timings.any(|timing| timing.mean_ns() > MAX_MEAN_TO_MEDIAN * timing.percentile(50.0, |time| time))
    };
    let bands = rows.chunk_by(|row, next| is_skewed(row) == is_skewed(next)).filter(|band| is_skewed(&band[0]));
    let sizes = bands.map(|band| [band[0].size, band[band.len() - 1].size].iter().dedup().join(" to ")).join(", ");
    let advice = "other work may share these cores or this GPU; -z shows the spread";
    let warning = format!("at {sizes} B the mean time is over {MAX_MEAN_TO_MEDIAN} times the median: {advice}");
    (!sizes.is_empty()).then_some(warning)
}

/// Returns a warning if `--chunk` or `--link` was given and no size used the staged transport.
fn unused_staging_options(run: &Run, job: &BenchmarkJob) -> Option<String> {
    let settings = &job.plan().settings;
    let is_given =
        settings.chunk != job.network.settings().chunk || settings.link.is_some_and(|link| link != HostLink::Shm);
    (is_given && !run.rows.is_empty() && !run.paths().any(PathRecord::is_staged))
        .then(|| "--chunk and --link had no effect: they apply to the staged transport, which did not run".into())
}

/// Returns a warning that lists the network and tuning options that were given and that the transport did not use.
fn unused_network_options(run: &Run, job: &BenchmarkJob) -> Option<String> {
    let was_used = |option: &str| match option {
        "nic" => run.ranks.iter().any(|rank| rank.nic.is_some()),
        _ => run.options.tuning.contains_key(option),
    };
    let unused =
        job.network.shared_options().into_iter().filter(|(option, value)| value.is_some() && !was_used(option));
    let unused: Vec<_> = unused.map(|(option, _)| format!("--{option}")).collect();
    (!unused.is_empty()).then(|| format!("{} had no effect on the path that ran", unused.join(" and ")))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use ferrybench_record::{PairRecord, Samples, Unit};

    use super::*;

    fn row(size: usize, times: [u64; 4]) -> RowRecord {
        let mut samples = Samples::default();
        times.into_iter().for_each(|time| samples.add(Duration::from_nanos(time)));
        let (timing, paths) = (samples.timing().unwrap(), Default::default());
        let pairs = vec![PairRecord { ranks: [0, 1], value: 0.0, percentiles: [].into(), timing, paths }];
        let (unit, verification) = (Unit::Microseconds, Default::default());
        RowRecord { size, value: 0.0, unit, metrics: [].into(), warmup: 0, pairs, rank_times: None, verification }
    }

    #[test]
    fn warning_lists_the_sizes_whose_mean_an_outlier_raised() {
        let rows = [row(1, [90, 100, 110, 200]), row(2, [100, 100, 100, 900]), row(4, [100; 4])];
        assert!(noisy_sizes(&rows).unwrap().starts_with("at 2 B the mean time"));
        assert_eq!(noisy_sizes(&rows[..1]), None);
    }

    #[test]
    fn adjacent_sizes_are_listed_as_a_range() {
        let rows = [1, 2, 4, 8, 16].map(|size| row(size, [100, 100, 100, if size == 8 { 100 } else { 900 }]));
        assert!(noisy_sizes(&rows).unwrap().starts_with("at 1 to 4, 16 B the mean time"));
    }
}

//! Warnings that are known only after a run: noisy timings, and options that had no effect on the path that ran.

use ferrybench_results::record::{Path, Row, Run};
use ferrybench_transport::HostLink;
use itertools::Itertools;

use crate::job::Job;

/// A row gets a warning if its mean time exceeds its median by more than this factor.
const SKEW: f64 = 1.5;

/// Returns the warnings for a run whose rows have been measured.
pub(crate) fn about(run: &Run, job: &Job) -> impl Iterator<Item = String> + use<> {
    [disturbed(&run.rows), idle_options(run, job), idle_network_options(run, job)].into_iter().flatten()
}

/// Returns a warning that lists the sizes at which outliers have raised the mean time far above the median.
fn disturbed(rows: &[Row]) -> Option<String> {
    let is_skewed = |row: &Row| {
        row.pairs.iter().any(|pair| pair.timing.mean_ns() > SKEW * pair.timing.percentile(50.0, |time| time))
    };
    let bands = rows.chunk_by(|row, next| is_skewed(row) == is_skewed(next)).filter(|band| is_skewed(&band[0]));
    let sizes: Vec<_> =
        bands.map(|band| [band[0].size, band[band.len() - 1].size].iter().dedup().join(" to ")).collect();
    (!sizes.is_empty()).then(|| {
        format!(
            "at {} B the mean time is over {SKEW} times the median: other work may share these cores or this GPU; \
             -z shows the spread",
            sizes.join(", ")
        )
    })
}

/// Returns a warning if `--chunk` or `--link` was given and no size used the staged transport.
fn idle_options(run: &Run, job: &Job) -> Option<String> {
    let settings = &job.plan().settings;
    let idle = !run.rows.is_empty() && !run.paths().any(Path::is_staged);
    (idle
        && (settings.chunk != job.network.settings().chunk || settings.link.is_some_and(|link| link != HostLink::Shm)))
    .then(|| "--chunk and --link had no effect: they apply to the staged transport, which did not run".into())
}

/// Returns a warning that lists the network and tuning options that were given and that the transport did not use.
fn idle_network_options(run: &Run, job: &Job) -> Option<String> {
    let is_heeded = |option: &str| match option {
        "nic" => run.ranks.iter().any(|rank| rank.adapter.is_some()),
        _ => run.options.tuning.contains_key(option),
    };
    let idle = job.network.shared().into_iter().filter(|(option, value)| value.is_some() && !is_heeded(option));
    let idle: Vec<_> = idle.map(|(option, _)| format!("--{option}")).collect();
    (!idle.is_empty()).then(|| format!("{} had no effect on the path that ran", idle.join(" and ")))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use ferrybench_results::Samples;
    use ferrybench_results::record::Pair;

    use super::*;

    fn row(size: usize, times: [u64; 4]) -> Row {
        let mut samples = Samples::default();
        times.into_iter().for_each(|time| samples.add(Duration::from_nanos(time)));
        let paths = [Path::default(), Path::default()];
        let pairs =
            vec![Pair { ranks: [0, 1], value: 0.0, percentiles: [].into(), timing: samples.timing().unwrap(), paths }];
        Row { size, value: 0.0, unit: "us".into(), warmup: 0, pairs, verification: Default::default() }
    }

    #[test]
    fn warning_lists_the_sizes_whose_mean_an_outlier_raised() {
        let rows = [row(1, [90, 100, 110, 200]), row(2, [100, 100, 100, 900]), row(4, [100; 4])];
        assert!(disturbed(&rows).unwrap().starts_with("at 2 B the mean time"));
        assert_eq!(disturbed(&rows[..1]), None);
    }

    #[test]
    fn adjacent_sizes_are_listed_as_a_range() {
        let rows = [1, 2, 4, 8, 16].map(|size| row(size, [100, 100, 100, if size == 8 { 100 } else { 900 }]));
        assert!(disturbed(&rows).unwrap().starts_with("at 1 to 4, 16 B the mean time"));
    }
}

//! Checks a criterion against the series (the repeats of one measurement) that it applies to on one host.

use ferrybench_record::Unit;
use itertools::Itertools;

use super::criterion::Criterion;
use super::selection::{path_or_transport, sizes_to_check};
use super::{Outcome, devices};
use crate::result_set::ResultSet;
use crate::series::{ResultSeries, median};
use crate::table::{Fact, ResultTable};

/// Returns the name and the outcome of each result. Series that differ only in their devices, in a parameter that the
/// criterion gives as `*`, or in their settings count as one result, for which the worst of them stands.
pub(super) fn check_all(results: &ResultSet, all: &[&ResultSeries], criterion: &Criterion) -> Vec<(String, Outcome)> {
    let key = |series: &ResultSeries| {
        let params = series.subject.params.split(' ').filter(|param| !devices::is_pooled(criterion, param)).join(" ");
        (params, series.fact(Fact::Transport).map(String::from))
    };
    let groups = all.iter().copied().into_group_map_by(|series| key(series));
    let worst_of = |group: &Vec<&ResultSeries>| {
        let outcomes = group.iter().map(|series| (series, check_series(results, series, criterion))).collect_vec();
        let missed = outcomes.iter().filter(|(_, outcome)| !outcome.is_met()).count();
        let (series, mut worst) = outcomes.into_iter().min_by(|a, b| a.1.margin.total_cmp(&b.1.margin))?;
        if let Some(devices) = devices::describe(results, series) {
            worst.found = format!("{devices}: {}", worst.found);
        }
        worst.found += &match (group.len(), missed) {
            (1, _) => String::new(),
            (count, 0) => format!("; the worst of {count} results"),
            (count, _) => format!("; missed by {missed} of {count} results"),
        };
        Some((series.name(), worst))
    };
    all.iter().map(|series| key(series)).unique().filter_map(|key| worst_of(&groups[&key])).collect()
}

/// Returns whether the ranks of a series share a GPU, and no NIC carries their messages.
pub(super) fn measures_no_link(series: &ResultSeries) -> bool {
    series.shares_gpu() && !devices::crosses_nic(&series.subject.params)
}

/// Checks one series. The median must meet the criterion at every size, and so must any outlier run.
fn check_series(results: &ResultSet, series: &ResultSeries, criterion: &Criterion) -> Outcome {
    let (metric, unit) = (&series.subject.metric, criterion.unit);
    if metric.unit != unit {
        return Outcome::miss(format!(
            "values in {}, which cannot be compared with a criterion in {unit}",
            metric.unit
        ));
    }
    let mut values = Vec::new();
    for size in sizes_to_check(series, criterion) {
        if let Some(problem) = problem_at(series, criterion, size) {
            return Outcome::miss(problem + &series.subject.at_size(size));
        }
        let of_repeat = |table: &&ResultTable| {
            let point = table.points.iter().find(|point| point.size == size)?;
            Some(criterion.value_of_row(results, table, point))
        };
        match series.tables.iter().filter_map(of_repeat).collect::<Result<Vec<_>, _>>() {
            Ok(repeats) => values.extend(median(repeats.into_iter()).map(|value| (size, value))),
            Err(why) => return Outcome::miss(why),
        }
    }
    if measures_no_link(series) && !criterion.allows_one_gpu {
        return Outcome::miss("the ranks share one GPU; to accept that, end the line with ', on one GPU'".into());
    }
    let outcome = |size, value| Outcome {
        margin: criterion.margin(value),
        found: criterion.format(metric, value) + &series.subject.at_size(size),
    };
    let worst =
        Outcome::worst(values.into_iter().map(|(size, value)| outcome(size, value))).expect("a range has a size");
    let outliers = series.outliers();
    let slow = outliers.iter().flat_map(|outlier| outlier.points.iter().map(move |point| (outlier, point)));
    let slow = slow.filter(|(_, point)| criterion.sizes.contains(&point.size)).filter_map(|(outlier, point)| {
        let Outcome { margin, found } =
            outcome(point.size, criterion.value_of_row(results, outlier.table, point).ok()?);
        let found = format!("{found} in {}, which is far slower than the other repeats", outlier.run_name());
        Some(Outcome { margin, found })
    });
    Outcome::worst(slow).filter(|slow| worst.is_met() && !slow.is_met()).unwrap_or(worst)
}

/// Returns what prevents the check at one size.
fn problem_at(series: &ResultSeries, criterion: &Criterion, size: usize) -> Option<String> {
    let path = path_or_transport(series, size);
    let is_named = |wanted: &String| *wanted == path || Some(wanted.as_str()) == series.fact(Fact::Transport);
    let truncated_run = series.truncated_runs().find(|&(_, last)| last < size).map(|(table, _)| &*table.source);
    Some(match series.median(size) {
        _ if !series.is_measurement() => "not a valid measurement".into(),
        _ if series.failed_at(size) => "wrong data".into(),
        _ if series.aborted_before(size) => "an aborted run".into(),
        Some(_) if truncated_run.is_some() => format!("no row in {}", truncated_run.unwrap_or_default()),
        None => "no row".into(),
        Some(0.0) if criterion.unit == Unit::Microseconds && !series.subject.is_diagnostic() => {
            "a latency of 0, which is not a valid measurement,".into()
        }
        Some(_) if !criterion.transport.iter().all(is_named) => format!("the path {path}"),
        Some(_) => return None,
    })
}

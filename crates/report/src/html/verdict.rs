//! Works out the verdicts at the top of the HTML report.

use ferrybench_analysis::compare::Comparison;
use ferrybench_analysis::compare::OverallVerdict::{self, Fail, Inconclusive, Pass};
use ferrybench_analysis::{ResultTable, RunProblems};
use ferrybench_record::text::count_noun;
use itertools::Itertools;

use crate::report::Report;
use crate::tables::NodeVerdict;

/// Returns the verdict as a sentence and as a value. `others` holds the verdicts on the results of `ferry verify` and
/// `ferry matrix`.
pub(super) fn overall_verdict(
    report: &Report,
    problems: &RunProblems,
    comparisons: &[(String, Result<Comparison, String>)],
    others: &[OverallVerdict],
) -> (String, OverallVerdict) {
    let series = || report.inputs.iter().flat_map(|input| &input.series);
    let (lines, missed) = (report.expectations.len(), report.expectations.iter().filter(|check| !check.met).count());
    let misses = format!("{missed} of {lines} pass criteria missed");
    let compared =
        comparisons.iter().map(|(_, comparison)| comparison.as_ref().map_or(Inconclusive, Comparison::overall));
    let compared = compared.min();
    let faults = [
        (series().any(|series| series.failed()), "wrong data arrived"),
        (!problems.missing.is_empty(), "a run aborted or is missing"),
        (missed > 0, &misses),
        (compared == Some(Fail), "the comparison with the baseline failed"),
        (others.contains(&Fail), "a run of ferry verify or ferry matrix found a fault"),
    ];
    let doubts = [
        (series().any(|series| !series.is_measurement()), "some results are not valid measurements"),
        (!problems.outliers.is_empty(), "a run is far slower than the other repeats"),
        (!problems.truncated.is_empty(), "a run ends before the other repeats"),
        (compared == Some(Inconclusive), "the comparison with the baseline is inconclusive"),
        (others.contains(&Inconclusive), "a run of ferry verify or ferry matrix is incomplete or inconclusive"),
    ];
    for (overall, findings) in [(Fail, faults), (Inconclusive, doubts)] {
        let reasons = findings.iter().filter(|(applies, _)| *applies).map(|(_, reason)| reason).join("; ");
        if !reasons.is_empty() {
            return (format!("{overall}: {reasons}."), overall);
        }
    }
    let judged = [
        (lines > 0).then(|| format!("{lines} of {lines} pass criteria met")),
        compared.map(|_| "nothing is slower than the baseline".into()),
    ];
    let sentence = match judged.iter().flatten().join("; ") {
        judged if !judged.is_empty() => &format!("no run aborted; {judged}"),
        _ if !others.is_empty() => "no run aborted or found a fault",
        _ => "no run aborted. Performance was not judged, because there is no baseline and no pass criterion",
    };
    (format!("{Pass}: {sentence}."), Pass)
}

/// Adds the verdict on the nodes to `verdicts`, whose first is the overall one on everything else. The worse of the two
/// leads, and a page that does not pass has no line that says `PASS`.
pub(super) fn with_node_verdict(
    mut verdicts: Vec<(String, OverallVerdict)>,
    of_nodes: Option<NodeVerdict>,
    report: &Report,
) -> Vec<(String, OverallVerdict)> {
    let Some(of_nodes) = of_nodes else { return verdicts };
    let of_rest = verdicts[0].1;
    if of_rest < of_nodes.overall {
        verdicts.insert(1, (format!("Whole-node test: {}.", of_nodes.reason), Inconclusive));
        return verdicts;
    }
    let has_criteria = !report.expectations.is_empty() || report.baseline.is_some();
    if of_nodes.overall != Pass {
        verdicts.retain(|(_, level)| *level != Pass);
    } else if !has_criteria {
        verdicts.remove(0);
    }
    verdicts.insert(0, (format!("{of_nodes}."), of_nodes.overall));
    verdicts
}

pub(crate) fn css_class(overall: OverallVerdict) -> &'static str {
    match overall {
        Fail => "bad",
        Inconclusive => "unsure",
        Pass => "good",
    }
}

/// Returns a sentence on how many rows passed validation, with its verdict.
pub(super) fn validation_summary<'a>(tables: impl Iterator<Item = &'a ResultTable>) -> (String, OverallVerdict) {
    let tally = tables.flat_map(|table| &table.points).counts_by(|point| point.passed);
    let [failed, passed, unchecked] =
        [Some(false), Some(true), None].map(|verdict| tally.get(&verdict).copied().unwrap_or(0));
    let rows = count_noun(failed + passed + unchecked, "row");
    match (failed, passed, unchecked) {
        (1.., ..) => (format!("Validation FAILED: wrong data arrived in {failed} of {rows}."), Fail),
        (0, 1.., 0) => (format!("Validated: the data was checked in each of {rows}, and none was wrong."), Pass),
        (0, 0, _) => (format!("Not validated: the data was not checked in any of {rows}."), Inconclusive),
        _ => (
            format!("Partly validated: the data was correct in {passed} of {rows}, and not checked in the rest."),
            Inconclusive,
        ),
    }
}

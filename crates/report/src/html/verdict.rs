//! Works out the verdicts at the top of the HTML report.

use ferrybench_analysis::compare::Comparison;
use ferrybench_analysis::compare::OverallVerdict::{self, Fail, Inconclusive, Pass};
use ferrybench_analysis::{ResultTable, RunProblems};
use ferrybench_record::text::count_noun;
use itertools::Itertools;

use crate::report::Report;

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
    let findings = [
        (Fail, series().any(|series| series.failed()), "wrong data arrived"),
        (Fail, !problems.missing.is_empty(), "a run aborted or is missing"),
        (Fail, missed > 0, &misses),
        (Fail, compared == Some(Fail), "the comparison with the baseline failed"),
        (Fail, others.contains(&Fail), "a run of ferry verify or ferry matrix found a fault"),
        (Inconclusive, series().any(|series| !series.is_measurement()), "some results are not valid measurements"),
        (Inconclusive, !problems.outliers.is_empty(), "a run is far slower than the other repeats"),
        (Inconclusive, !problems.truncated.is_empty(), "a run ends before the other repeats"),
        (Inconclusive, compared == Some(Inconclusive), "the comparison with the baseline is inconclusive"),
        (
            Inconclusive,
            others.contains(&Inconclusive),
            "a run of ferry verify or ferry matrix is incomplete or inconclusive",
        ),
    ];
    let overall = findings.iter().find(|(_, applies, _)| *applies).map_or(Pass, |(overall, ..)| *overall);
    let reasons =
        findings.iter().filter(|&&(level, applies, _)| applies && level == overall).map(|(.., reason)| reason);
    let judged = [
        (lines > 0).then(|| format!("{lines} of {lines} pass criteria met")),
        compared.map(|_| "nothing is slower than the baseline".into()),
    ];
    let sentence = match (overall, judged.iter().flatten().join("; ")) {
        (Pass, judged) if !judged.is_empty() => format!("no run aborted; {judged}"),
        (Pass, _) if !others.is_empty() => "no run aborted or found a fault".into(),
        (Pass, _) => {
            "no run aborted. Performance was not judged, because there is no baseline and no pass criterion".into()
        }
        _ => { reasons }.join("; "),
    };
    (format!("{overall}: {sentence}."), overall)
}

pub(super) fn css_class(overall: OverallVerdict) -> &'static str {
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

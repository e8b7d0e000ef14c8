//! Works out the overall verdict at the top of the HTML report.

use ferrybench_analysis::compare::{Comparison, OverallVerdict};
use ferrybench_record::text::count_noun;
use itertools::Itertools;

use crate::report::Report;

/// Returns the verdict as a sentence, with its CSS class. `others` holds the CSS classes of the verdicts on stress
/// tests and matrices.
pub(super) fn overall_verdict<'a>(
    report: &Report,
    comparisons: &[(String, Result<Comparison, String>)],
    others: impl Iterator<Item = &'a str>,
) -> (String, &'static str) {
    let series = || report.inputs.iter().flat_map(|input| &input.series);
    let has_missing_runs = report.inputs.iter().any(|input| input.results.missing_runs().next().is_some());
    let (lines, missed) = (report.expectations.len(), report.expectations.iter().filter(|check| !check.met).count());
    let misses = format!("{missed} of {} missed", count_noun(lines, "expectation"));
    let compared = comparisons
        .iter()
        .map(|(_, comparison)| comparison.as_ref().map_or(OverallVerdict::Inconclusive, Comparison::overall));
    let (compared, others) = (compared.min(), others.collect_vec());
    let findings = [
        (OverallVerdict::Fail, series().any(|series| series.failed()), "wrong data arrived"),
        (OverallVerdict::Fail, has_missing_runs, "a run broke or is missing"),
        (OverallVerdict::Fail, missed > 0, &misses),
        (OverallVerdict::Fail, compared == Some(OverallVerdict::Fail), "the comparison with the baseline failed"),
        (
            OverallVerdict::Fail,
            others.contains(&css_class(OverallVerdict::Fail)),
            "a run of ferry verify or ferry matrix found a fault",
        ),
        (
            OverallVerdict::Inconclusive,
            series().any(|series| !series.is_measurement()),
            "some figures are not measurements",
        ),
        (
            OverallVerdict::Inconclusive,
            series().any(|series| !series.outliers().is_empty()),
            "a run is far slower than the other repeats",
        ),
        (
            OverallVerdict::Inconclusive,
            series().any(|series| series.truncated_runs().next().is_some()),
            "a run ends before the other repeats",
        ),
        (
            OverallVerdict::Inconclusive,
            compared == Some(OverallVerdict::Inconclusive),
            "the comparison with the baseline is not settled",
        ),
        (
            OverallVerdict::Inconclusive,
            others.contains(&css_class(OverallVerdict::Inconclusive)),
            "a run of ferry verify or ferry matrix has no full verdict",
        ),
    ];
    let overall =
        findings.iter().find(|(_, applies, _)| *applies).map_or(OverallVerdict::Pass, |(overall, ..)| *overall);
    let reasons =
        findings.iter().filter(|&&(level, applies, _)| applies && level == overall).map(|(.., reason)| reason);
    let judged = [
        (lines > 0).then(|| format!("{lines} of {} met", count_noun(lines, "expectation"))),
        compared.map(|_| "nothing is slower than the baseline".into()),
    ];
    let sentence = match (overall, judged.iter().flatten().join("; ")) {
        (OverallVerdict::Pass, judged) if !judged.is_empty() => format!("no run broke; {judged}"),
        (OverallVerdict::Pass, _) if !others.is_empty() => "no run broke or found a fault".into(),
        (OverallVerdict::Pass, _) => {
            "no run broke. The speed was not judged, because there is no baseline and no expectation".into()
        }
        _ => { reasons }.join("; "),
    };
    (format!("{overall}: {sentence}."), css_class(overall))
}

pub(super) fn css_class(overall: OverallVerdict) -> &'static str {
    match overall {
        OverallVerdict::Fail => "bad",
        OverallVerdict::Inconclusive => "unsure",
        OverallVerdict::Pass => "good",
    }
}

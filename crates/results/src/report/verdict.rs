//! Works out the overall verdict at the top of the HTML report.

use itertools::Itertools;

use super::Report;
use crate::compare::{Comparison, Overall};
use crate::text::count;

/// Returns the verdict as a sentence, with its CSS class. `others` holds the CSS classes of the verdicts on stress
/// tests and matrices.
pub(super) fn of<'a>(
    report: &Report,
    comparisons: &[(String, Result<Comparison, String>)],
    others: impl Iterator<Item = &'a str>,
) -> (String, &'static str) {
    let series = || report.inputs.iter().flat_map(|input| &input.series);
    let has_missing_runs = report.inputs.iter().any(|input| input.results.missing_runs().next().is_some());
    let (lines, missed) = (report.expectations.len(), report.expectations.iter().filter(|check| !check.met).count());
    let misses = format!("{missed} of {} missed", count(lines, "expectation"));
    let compared = comparisons
        .iter()
        .map(|(_, comparison)| comparison.as_ref().map_or(Overall::Inconclusive, Comparison::overall));
    let (compared, others) = (compared.min(), others.collect_vec());
    let findings = [
        (Overall::Fail, series().any(|series| series.failed()), "wrong data arrived"),
        (Overall::Fail, has_missing_runs, "a run broke or is missing"),
        (Overall::Fail, missed > 0, &misses),
        (Overall::Fail, compared == Some(Overall::Fail), "the comparison with the baseline failed"),
        (Overall::Fail, others.contains(&class(Overall::Fail)), "a run of ferry verify or ferry matrix found a fault"),
        (Overall::Inconclusive, series().any(|series| !series.is_result()), "some figures are not measurements"),
        (
            Overall::Inconclusive,
            series().any(|series| !series.outliers().is_empty()),
            "a run is far slower than the other repeats",
        ),
        (
            Overall::Inconclusive,
            series().any(|series| series.short_runs().next().is_some()),
            "a run ends before the other repeats",
        ),
        (
            Overall::Inconclusive,
            compared == Some(Overall::Inconclusive),
            "the comparison with the baseline is not settled",
        ),
        (
            Overall::Inconclusive,
            others.contains(&class(Overall::Inconclusive)),
            "a run of ferry verify or ferry matrix has no full verdict",
        ),
    ];
    let overall = findings.iter().find(|(_, applies, _)| *applies).map_or(Overall::Pass, |(overall, ..)| *overall);
    let reasons =
        findings.iter().filter(|&&(level, applies, _)| applies && level == overall).map(|(.., reason)| reason);
    let judged = [
        (lines > 0).then(|| format!("{lines} of {} met", count(lines, "expectation"))),
        compared.map(|_| "nothing is slower than the baseline".into()),
    ];
    let sentence = match (overall, judged.iter().flatten().join("; ")) {
        (Overall::Pass, judged) if !judged.is_empty() => format!("no run broke; {judged}"),
        (Overall::Pass, _) if !others.is_empty() => "no run broke or found a fault".into(),
        (Overall::Pass, _) => {
            "no run broke. The speed was not judged, because there is no baseline and no expectation".into()
        }
        _ => { reasons }.join("; "),
    };
    (format!("{overall}: {sentence}."), class(overall))
}

pub(super) fn class(overall: Overall) -> &'static str {
    match overall {
        Overall::Fail => "bad",
        Overall::Inconclusive => "unsure",
        Overall::Pass => "good",
    }
}

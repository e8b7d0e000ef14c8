//! A comparison for a terminal, a pull request, a script or a CI server.

use std::io::{self, Write};

use askama::Template;
use itertools::Itertools;
use serde::Serialize;

use super::outcome::Outcome;
use super::{Comparison, Verdict};
use crate::expect;
use crate::sheet::{Sheet, markdown};
use crate::text::{count, list};

/// How a comparison is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "lowercase")]
#[allow(missing_docs)]
pub enum Format {
    Table,
    Markdown,
    Json,
    Junit,
}

#[derive(Serialize)]
struct Json<'a> {
    format: &'static str,
    format_version: u32,
    passed: bool,
    #[serde(flatten)]
    comparison: &'a Comparison,
}

#[derive(Template)]
#[template(path = "junit.xml")]
struct Junit {
    cases: Vec<Case>,
    failures: usize,
    skipped: usize,
    log: String,
}

struct Case {
    class: &'static str,
    name: String,
    /// `failure` or `skipped`, unless it passed.
    element: Option<&'static str>,
    message: String,
}

impl Comparison {
    /// Writes it whole.
    pub fn write(&self, format: Format, out: &mut dyn Write) -> io::Result<()> {
        match format {
            Format::Table => out.write_all(self.table().as_bytes()),
            Format::Markdown => {
                writeln!(out, "**{}**", self.conclusion())?;
                self.sheets().iter().try_for_each(|sheet| write!(out, "\n{}", sheet.markdown()))?;
                self.notes.iter().try_for_each(|note| writeln!(out, "\nNote: {}", markdown(note)))
            }
            Format::Json => {
                let json = Json {
                    format: "ferrybench-comparison",
                    format_version: 1,
                    passed: self.passed(),
                    comparison: self,
                };
                serde_json::to_writer_pretty(&mut *out, &json)?;
                writeln!(out)
            }
            Format::Junit => writeln!(out, "{}", self.junit()),
        }
    }

    pub(crate) fn sheets(&self) -> Vec<Sheet> {
        let findings = self.results.iter().flat_map(|outcome| {
            let bands =
                outcome.bands.iter().filter(|band| band.verdict != Verdict::Ok || outcome.verdict == Verdict::Ok);
            bands.map(|band| {
                let word = band.verdict.to_string();
                let verdict = if self.fails(band.verdict) { word.to_uppercase() } else { word };
                let runs = format!("{} v {}", outcome.base_runs, outcome.new_runs);
                [outcome.name.clone(), runs, verdict, band.text.clone(), band.extreme.clone()]
            })
        });
        let compared = self.results.iter().filter(|outcome| outcome.base_runs.min(outcome.new_runs) > 0).count();
        let changes = self.changes.iter().map(|change| {
            let results = if change.results.len() == compared { "all".into() } else { list(&change.results, 2) };
            [change.label.clone(), change.base.clone(), change.new.clone(), results]
        });
        let title = format!("New against base, with a threshold of {}%", self.threshold_percent);
        let sheets = [
            Sheet::of(&title, ["result", "runs", "verdict", "finding", "largest change"], findings),
            Sheet::of("What changed", ["what", "base", "new", "in"], changes),
            expect::sheet(&self.expectations),
        ];
        sheets.into_iter().flatten().collect()
    }

    pub(crate) fn notes(&self) -> &[String] {
        &self.notes
    }

    /// Such as `FAIL: of 9 results, 2 regressed, 7 ok`.
    pub(crate) fn conclusion(&self) -> String {
        let tally =
            self.results.iter().map(|outcome| outcome.verdict).dedup_with_count().map(
                |(number, verdict)| match verdict {
                    Verdict::Failed => format!("{number} failed verification"),
                    Verdict::Regression => format!("{number} regressed"),
                    Verdict::Improvement => format!("{number} improved"),
                    _ => format!("{number} {verdict}"),
                },
            );
        let met = self.expectations.iter().filter(|check| check.met).count();
        let parts = [
            (!self.results.is_empty())
                .then(|| format!("of {}, {}", count(self.results.len(), "result"), { tally }.join(", "))),
            (!self.expectations.is_empty())
                .then(|| format!("{met} of {} met", count(self.expectations.len(), "expectation"))),
        ];
        format!("{}: {}", if self.passed() { "PASS" } else { "FAIL" }, parts.into_iter().flatten().join("; "))
    }

    fn table(&self) -> String {
        let sheets = self.sheets().into_iter().map(|sheet| format!("{sheet}\n"));
        sheets
            .chain(self.notes.iter().map(|note| format!("Note: {note}\n")))
            .chain([self.conclusion() + "\n"])
            .collect()
    }

    fn junit(&self) -> Junit {
        let compared = |outcome: &Outcome| {
            let bands = outcome.bands.iter().filter(|band| band.verdict <= outcome.verdict.max(Verdict::Inconclusive));
            let element = match outcome.verdict {
                verdict if self.fails(verdict) => Some("failure"),
                Verdict::Inconclusive | Verdict::New => Some("skipped"),
                _ => None,
            };
            let message = bands.map(|band| format!("{}, {}", band.verdict, band.text)).join("; ");
            Case { class: "ferrybench.compare", name: outcome.name.clone(), element, message }
        };
        let expected = self.expectations.iter().map(|check| Case {
            class: "ferrybench.expect",
            name: format!("{} [{}]", check.expected, check.result),
            element: (!check.met).then_some("failure"),
            message: check.found.clone(),
        });
        let cases = self.results.iter().map(compared).chain(expected).collect_vec();
        let [failures, skipped] =
            ["failure", "skipped"].map(|name| cases.iter().filter(|case| case.element == Some(name)).count());
        Junit { cases, failures, skipped, log: self.table() }
    }
}

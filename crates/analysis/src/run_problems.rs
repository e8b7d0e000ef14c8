//! Lists the runs that make results less trustworthy. A comparison's notes and the HTML report both show these lists.

use ferrybench_record::text::format_size;
use itertools::Itertools;

use crate::result_set::ResultSet;
use crate::series::{self, ResultSeries};

/// One sentence for each run that has a problem, by the kind of problem.
pub struct RunProblems {
    /// Runs that failed validation or are not real measurements.
    pub invalid: Vec<String>,
    /// Runs that aborted or never started.
    pub missing: Vec<String>,
    /// Runs that end before the other repeats, in files that do not say why.
    pub truncated: Vec<String>,
    /// Runs that are many times slower than the other repeats.
    pub outliers: Vec<String>,
}

impl RunProblems {
    /// Finds the problems in `results`, whose tables have been grouped into `series`.
    pub fn find<'a>(
        results: impl IntoIterator<Item = &'a ResultSet>,
        series: impl IntoIterator<Item = &'a ResultSeries<'a>>,
    ) -> Self {
        let missing =
            results.into_iter().flat_map(ResultSet::missing_runs).map(|run| run.to_string()).unique().collect();
        let (mut invalid, mut truncated, mut outliers) = (Vec::new(), Vec::new(), Vec::new());
        for series in series::without_diagnostics(series.into_iter().collect()) {
            if series.failed() || !series.is_measurement() {
                invalid.extend(series.problems());
            }
            truncated.extend(
                series
                    .truncated_runs()
                    .map(|(table, last)| {
                        let (file, last) = (&table.source, format_size(last));
                        format!(
                            "{file}: a run of {} ends after {last}, before the other repeats",
                            series.subject.case_name()
                        )
                    })
                    .filter(|_| !series.tables[0].is_further_metric),
            );
            outliers.extend(series.outliers().iter().map(|run| format!("{}: {}", series.name(), run.description())));
        }
        Self { invalid: invalid.into_iter().unique().collect(), missing, truncated, outliers }
    }
}

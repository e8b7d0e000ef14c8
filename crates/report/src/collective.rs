//! Brings together the metrics of a collective, which the analysis holds as one series each.

use ferrybench_analysis::ResultSeries;
use ferrybench_record::Metric;

/// The metrics that reports show, in their order, each with its heading.
pub(crate) const HEADINGS: &[(Metric, &str)] = &[
    (Metric::LATENCY, "latency"),
    (Metric::MIN_LATENCY, "min"),
    (Metric::MAX_LATENCY, "max"),
    (Metric::ALGBW, "algbw"),
    (Metric::BUSBW, "busbw"),
    (Metric::OVERALL, "overall"),
    (Metric::COMPUTE, "compute"),
    (Metric::INIT, "init"),
    (Metric::TEST, "test"),
    (Metric::WAIT, "wait"),
    (Metric::OVERLAP, "overlap"),
];

/// All metrics of the repeats of one collective or one-sided run.
pub(crate) struct CallResults<'a> {
    /// What distinguishes these runs from others with the same benchmark, parameters and buffers.
    pub(crate) label: &'a str,
    /// One series for each metric. The list is never empty.
    pub(crate) series: Vec<&'a ResultSeries<'a>>,
}

impl<'a> CallResults<'a> {
    /// Groups the series of collectives and one-sided benchmarks by their runs, and leaves out all others.
    pub(crate) fn group(labeled: &'a [(String, &'a ResultSeries<'a>)]) -> Vec<Self> {
        let mut all: Vec<Self> = Vec::new();
        for (label, series) in labeled.iter().filter(|(_, series)| series.subject.benchmark.is_library_call()) {
            // Several inputs can have the same runs, and each of them then has its own series of a metric.
            let takes = |results: &&mut Self| {
                results.first().is_of_same_runs(series)
                    && results.metric(&series.subject.metric).is_none()
                    && (results.label == label
                        || series.tables.iter().any(|table| table.source == results.first().tables[0].source))
            };
            match all.iter_mut().find(takes) {
                Some(results) => results.series.push(series),
                None => all.push(Self { label, series: vec![series] }),
            }
        }
        // Only some formats have every metric, so the latency has the label that tells the runs from all others.
        for results in &mut all {
            results.series.sort_by_key(|series| series.subject.metric != Metric::LATENCY);
            let of_first = labeled.iter().find(|(_, series)| std::ptr::eq(*series, results.series[0]));
            results.label = of_first.map_or(results.label, |(label, _)| label);
        }
        all.sort_by_key(|results| {
            let ResultSeries { subject, buffers, .. } = results.first();
            (subject.benchmark, subject.ranks(), &subject.params, *buffers)
        });
        all
    }

    /// Returns the series of the latency, or else of any metric.
    pub(crate) fn first(&self) -> &'a ResultSeries<'a> {
        self.series[0]
    }

    pub(crate) fn metric(&self, metric: &Metric) -> Option<&'a ResultSeries<'a>> {
        self.series.iter().copied().find(|series| series.subject.metric == *metric)
    }
}

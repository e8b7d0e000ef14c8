//! The subject of a table, which is what it measures: one metric of one benchmark with one set of parameters. Results
//! of different subjects are never pooled, compared with each other or drawn in one chart.

use std::collections::BTreeMap;
use std::fmt;

use ferrybench_record::labels::{MATRIX_COLUMN, MATRIX_ROW, PIPELINED_LOOP, RANKS};
use ferrybench_record::text::{MAX_TEXT_CHARS, format_size, format_size_range, sanitize_untruncated, truncate};
use ferrybench_record::{Benchmark, BenchmarkFamily, Metric, buffer_pair, is_valid_key};
use itertools::Itertools;

/// The parameter of a run with `--initiator gpu`.
pub(crate) const GPU_INITIATOR: &str = "initiator=gpu";
/// The word by which a filter may ask for host-initiated results, which have no such parameter.
const CPU_INITIATOR: &str = "initiator=cpu";
/// The value by which a filter asks for every result that has a parameter, as in `gpu=*`.
pub(crate) const ANY_VALUE: &str = "*";

/// One metric of one benchmark with one set of parameters, such as the bus bandwidth of an allreduce that sums floats.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Subject {
    /// The benchmark that ran.
    pub benchmark: Benchmark,
    /// The parameters as in `datatype=float op=sum`, sorted by key. It is empty if there are none.
    pub params: String,
    /// The metric, which gives the unit of the values and the direction in which they improve.
    pub metric: Metric,
}

/// The words by which a user selects subjects, such as `bw` or `allreduce:busbw op=sum`.
#[derive(Clone)]
pub struct SubjectFilter {
    pub(crate) benchmark: Benchmark,
    /// The key of the metric.
    pub(crate) metric: String,
    /// The other `key=value` words that must be among the subject's parameters. The value `*` matches any.
    params: Vec<String>,
    /// Whether the filter selects only GPU-initiated results. Otherwise it selects only host-initiated ones.
    pub(crate) is_gpu_initiated: bool,
}

impl Subject {
    /// Returns the subject of a pt2pt benchmark.
    pub fn pt2pt(benchmark: Benchmark) -> Self {
        Self { benchmark, params: String::new(), metric: benchmark.pair_metric().clone() }
    }

    /// Returns the subject of the first column of a printed table. A benchmark that this release does not have is never
    /// read from such a table.
    pub(crate) fn main(benchmark: Benchmark, params: &BTreeMap<String, String>) -> Self {
        let metric = benchmark.main_metric().cloned().unwrap_or(Metric::LATENCY);
        Self { benchmark, params: truncated_params_text(params), metric }
    }

    /// Returns whether this is a metric of a collective other than its latency and its overall time. Those either
    /// follow from the latency, or split a time into parts that vary much more than their sum. The same holds for the
    /// metrics of perftest and `ucx_perftest` other than the main one.
    pub fn is_diagnostic(&self) -> bool {
        if self.benchmark.is_other_tools_curve() {
            return self.benchmark.main_metric() != Some(&self.metric);
        }
        self.benchmark.is_collective() && ![Metric::LATENCY, Metric::OVERALL].contains(&self.metric)
    }

    /// Returns the value of a parameter.
    pub(crate) fn param(&self, key: &str) -> Option<&str> {
        find_param(self.params.split(' '), key)
    }

    /// Returns whether the results are those of the loop of nccl-tests.
    pub(crate) fn is_pipelined(&self) -> bool {
        self.param(PIPELINED_LOOP.0) == Some(PIPELINED_LOOP.1)
    }

    /// Returns the number of ranks of a collective, if its file states it.
    pub fn ranks(&self) -> Option<usize> {
        self.param(RANKS)?.parse().ok()
    }

    /// Returns whether this is a collective whose file does not state the number of ranks.
    pub(crate) fn lacks_ranks(&self) -> bool {
        self.benchmark.is_collective() && self.param(RANKS).is_none()
    }

    /// Returns the name of the matrix that the subject is a cell of, with its row and its column. A copy within one GPU
    /// has a metric of its own, but is in the same matrix.
    pub fn matrix_position(&self) -> Option<(String, [usize; 2])> {
        let keys = [MATRIX_ROW, MATRIX_COLUMN];
        let [row, column] = keys.map(|key| self.param(key).filter(|_| self.benchmark.is_matrix_cell())?.parse().ok());
        let others =
            self.params.split(' ').filter(|param| param.split_once('=').is_none_or(|(key, _)| !keys.contains(&key)));
        let mut name = [self.benchmark.name(), self.metric.key.trim_start_matches("local_")].into_iter().chain(others);
        row.zip(column).map(|position| (name.join(" "), position.into()))
    }

    /// Sets a parameter that the subject does not have yet.
    pub(crate) fn add_param(&mut self, key: &str, value: impl fmt::Display) {
        let (others, added) = (std::mem::take(&mut self.params), format!("{key}={value}"));
        let others = truncate(&others, MAX_TEXT_CHARS - added.len() - 1);
        self.params = others.split_whitespace().merge([&*added]).join(" ");
    }

    /// Returns whether the subjects differ only in that one of them does not state its number of ranks.
    pub(crate) fn differs_by_unknown_ranks(&self, other: &Self) -> bool {
        let is_other = |param: &&str| param.split_once('=').is_none_or(|(key, _)| key != RANKS);
        (self.benchmark, &self.metric) == (other.benchmark, &other.metric)
            && self.lacks_ranks() != other.lacks_ranks()
            && self.params.split_whitespace().filter(is_other).eq(other.params.split_whitespace().filter(is_other))
    }

    /// Returns the benchmark and its parameters, such as `allreduce ranks=8`, which all metrics of a run share.
    pub fn case_name(&self) -> String {
        format!("{} {}", self.benchmark, self.params).trim_end().into()
    }

    /// Returns words such as ` at 8 B`, which are empty if the benchmark has no size.
    pub fn at_size(&self, size: usize) -> String {
        if self.benchmark.has_size() { format!(" at {}", format_size(size)) } else { String::new() }
    }

    /// Returns words such as `8 B to 1 KiB: `, which are empty if the benchmark has no size.
    pub(crate) fn size_range_prefix(&self, first: usize, last: usize) -> String {
        if self.benchmark.has_size() { format!("{}: ", format_size_range(first, last)) } else { String::new() }
    }

    /// Returns the key of the metric, unless the benchmark is pt2pt.
    pub fn metric_key(&self) -> Option<&str> {
        (!self.benchmark.is_pt2pt()).then_some(&self.metric.key)
    }

    /// Returns whether kernels started the transfers, with no CPU in the loop.
    pub fn is_gpu_initiated(&self) -> bool {
        has_param(&self.params, GPU_INITIATOR)
    }

    /// Returns the subject without its initiator, for a table or a name that shows the initiator as the transport.
    pub fn without_initiator(&self) -> Self {
        Self { params: self.params.split(' ').filter(|&param| param != GPU_INITIATOR).join(" "), ..self.clone() }
    }

    /// Returns the heading of the subject in reports.
    pub fn title(&self) -> String {
        let title = self.without_initiator().qualify(self.benchmark.title());
        if self.is_gpu_initiated() { format!("{title} (GPU-initiated)") } else { title }
    }

    fn qualify(&self, name: &str) -> String {
        let metric = self.metric_key().filter(|_| self.benchmark.family() != BenchmarkFamily::OneSided);
        [name, metric.unwrap_or_default(), &self.params].iter().filter(|word| !word.is_empty()).join(" ")
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.qualify(self.benchmark.name()))
    }
}

impl SubjectFilter {
    /// Removes the words of a filter from `words`, and leaves the others, such as the buffers. A name alone means the
    /// main metric. A benchmark that this release does not have must be written as `name:metric`, so that a misspelled
    /// name is not taken for one.
    pub fn extract(words: &mut Vec<&str>) -> Option<Self> {
        let [is_gpu_initiated, is_cpu_initiated] = [GPU_INITIATOR, CPU_INITIATOR]
            .map(|initiator| words.extract_if(.., |word| word.eq_ignore_ascii_case(initiator)).count() > 0);
        if is_gpu_initiated && is_cpu_initiated {
            return None;
        }
        let params = words.extract_if(.., |word| word.contains('=')).filter_map(|word| word.split_once('='));
        let params = params.map(|(key, value)| format!("{}={value}", key.to_lowercase())).collect();
        let mut names = words.extract_if(.., |word| !buffer_pair::is_buffer_word(word)).map(str::to_lowercase);
        let name = names.next()?;
        let (name, metric) = name.split_once(':').map_or((&*name, None), |(name, key)| (name, Some(key)));
        let benchmark = Benchmark::try_from(name.to_owned()).ok()?;
        let metric = match metric {
            Some(key) => Some(key).filter(|key| is_valid_key(key) && !benchmark.is_pt2pt())?,
            None => &benchmark.main_metric()?.key,
        };
        Some(Self { benchmark, metric: metric.into(), params, is_gpu_initiated })
    }

    /// Returns the benchmark's main metric, if that is the one that the filter selects.
    pub(crate) fn main_metric(&self) -> Option<&'static Metric> {
        self.benchmark.main_metric().filter(|metric| metric.key == self.metric)
    }

    /// Returns whether the subject has the benchmark, the metric, the initiator and all parameters of the filter.
    pub fn matches(&self, subject: &Subject) -> bool {
        self.matches_metric(subject) && self.matches_case(subject.benchmark, &subject.params)
    }

    pub(crate) fn matches_metric(&self, subject: &Subject) -> bool {
        subject.metric.key == self.metric
    }

    /// Returns whether the filter asks for the loop of nccl-tests.
    pub(crate) fn is_pipelined(&self) -> bool {
        self.params.iter().any(|param| param.split_once('=') == Some(PIPELINED_LOOP))
    }

    /// Returns the value that the filter asks of a parameter, which may be [`ANY_VALUE`].
    pub(crate) fn param(&self, key: &str) -> Option<&str> {
        find_param(self.params.iter().map(String::as_str), key)
    }

    /// Returns whether the filter asks for a number of ranks.
    pub(crate) fn names_ranks(&self) -> bool {
        self.param(RANKS).is_some()
    }

    /// Returns whether the filter selects a case that produced no run, and so has no metric.
    pub(crate) fn matches_case(&self, benchmark: Benchmark, params: &str) -> bool {
        let initiator = params.split(' ').find(|param| param.starts_with("initiator="));
        let is_present = |wanted: &String| match wanted.split_once('=') {
            Some((key, ANY_VALUE)) => find_param(params.split(' '), key).is_some(),
            _ => has_param(params, wanted),
        };
        benchmark == self.benchmark
            && initiator == self.is_gpu_initiated.then_some(GPU_INITIATOR)
            && self.params.iter().all(is_present)
    }
}

/// Returns the value of `key` among `key=value` words.
pub(crate) fn find_param<'a>(mut params: impl Iterator<Item = &'a str>, key: &str) -> Option<&'a str> {
    params.find_map(|param| param.strip_prefix(key)?.strip_prefix('='))
}

/// Formats the parameters as `key=value` words. A value that is not one plain word is quoted.
pub(crate) fn params_text(params: &BTreeMap<String, String>) -> String {
    let words = params.iter().map(|(key, value)| match value.chars().all(|c| c.is_ascii_graphic() && c != '"') {
        true => format!("{key}={value}"),
        false => format!("{key}={value:?}"),
    });
    sanitize_untruncated(&{ words }.join(" "))
}

/// Formats the parameters of a log, and limits them to the length that a CSV file may have.
pub(crate) fn truncated_params_text(params: &BTreeMap<String, String>) -> String {
    truncate(&params_text(params), MAX_TEXT_CHARS)
}

/// Returns whether `wanted` is among the `key=value` words of `params`.
pub(crate) fn has_param(params: &str, wanted: &str) -> bool {
    params.split(' ').any(|param| param == wanted)
}

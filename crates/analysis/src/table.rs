//! The common form of one run's results. Records (ferrybench's JSON files), CSV files and printed logs are all loaded
//! into a [`ResultTable`], which holds a row for each message size and the run's metadata, called [`Fact`]s.

use std::collections::BTreeMap;
use std::sync::Arc;

use ferrybench_record::labels::GPU_INITIATED;
use ferrybench_record::origin::{CommandRecord, Labels};
use ferrybench_record::text::sanitize;
use ferrybench_record::{LineRate, Metric, Note, PathKind, Run, migrate};

use crate::nccl_details::NcclDetails;
use crate::subject::{GPU_INITIATOR, Subject};
use crate::topology::Topology;

/// The values of one metric in one sweep over the message sizes. All of its text has been
/// [sanitized](ferrybench_record::text::sanitize_untruncated).
#[derive(Clone, Debug, PartialEq)]
pub struct ResultTable {
    /// The name of the file that the table was read from.
    pub source: Arc<str>,
    pub(crate) format: InputFormat,
    /// What the values measure.
    pub subject: Subject,
    /// Whether the table holds a further metric of the same run as the table before it.
    pub is_further_metric: bool,
    pub(crate) buffers: Option<String>,
    /// The machine and the settings, as text.
    pub facts: Facts,
    /// The values of `--label`, by key. They do not decide which tables are repeats.
    pub labels: Arc<Labels>,
    /// The command that wrote the record, and its job.
    pub command: Option<Arc<CommandRecord>>,
    /// The names of all hosts, in the form of [`Fact::Host`], if the file has more of them than that fact holds.
    pub(crate) all_hosts: Option<Arc<str>>,
    /// Where the ranks ran.
    pub topology: Topology,
    pub(crate) line_rate: Option<LineRate>,
    /// What the file states about a run over NCCL, beyond its facts.
    pub nccl: NcclDetails,
    /// `None` if the file does not say whether the run completed, as in most OSU logs.
    pub status: Option<RunStatus>,
    /// The reasons why the run failed validation, aborted or is not a real measurement.
    pub(crate) problems: Vec<Problem>,
    /// The notes and warnings of the run.
    pub notes: Vec<Note>,
    /// A line of the log in which the MPI library warns that it cannot use the fast network.
    pub(crate) network_warning: Option<String>,
    /// The GPU API that OSU used, if the table's title or the command line states it.
    pub(crate) accelerator: Option<Accelerator>,
    /// The number of decimal places to which the values were rounded.
    pub decimals: usize,
    /// The rows, by ascending message size.
    pub points: Vec<DataPoint>,
    /// The record's run, whose histograms give any percentile of the first metric. It is kept only on request, because
    /// it is many times larger than the table.
    pub(crate) stored_run: Option<Arc<Run>>,
}

/// One row of a table.
#[derive(Clone, Debug, PartialEq)]
pub struct DataPoint {
    /// The message size in bytes.
    pub size: usize,
    /// The value, in the unit of the table's metric.
    pub value: f64,
    /// Whether validation passed, or `None` if the data was not validated.
    pub passed: Option<bool>,
    /// Optional columns. They are boxed because a long log has millions of rows that have none.
    pub detail: Option<Box<PointDetail>>,
}

/// The columns of a row that only some files have.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PointDetail {
    /// The transport that was used from rank 0 to rank 1, followed by the one that was used back.
    pub(crate) paths: [Option<UsedTransport>; 2],
    /// The number of timed iterations.
    pub iterations: Option<u64>,
    /// The messages per second of `mbw_mr`.
    pub message_rate: Option<f64>,
    /// The percentiles that were requested for the run, as pairs of percent and value.
    pub percentiles: Vec<(f64, f64)>,
    /// The number of wrong elements that nccl-tests counted, if there were any.
    pub wrong_elements: Option<u64>,
    /// The 10th and the 90th percentile.
    pub deciles: Option<[f64; 2]>,
    /// Which ranks of a collective stand out. Only the latency from a record has it.
    pub ranks: Option<Box<RankSpread>>,
}

/// The ranks of a collective that stand out at one size. Each is named with its host, as in `rank 3 on node2`.
#[derive(Clone, Debug, PartialEq)]
pub struct RankSpread {
    /// The rank with the shortest mean time of a call, and that time in microseconds.
    pub fastest: (String, f64),
    /// The same for the rank with the longest.
    pub slowest: (String, f64),
    /// The list of the ranks that the others kept waiting for, if there are any.
    pub stragglers: Option<String>,
}

/// The transport that carried the messages of one row in one direction. It can differ from the requested transport
/// ([`Fact::Transport`]), because `auto` chooses one for each size.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct UsedTransport {
    pub(crate) transport: String,
    pub(crate) kind: PathKind,
}

/// A reason why a run is not a complete and valid measurement. It is displayed with its kind as a prefix.
#[derive(Clone, Debug, PartialEq, strum::Display)]
pub(crate) enum Problem {
    #[strum(to_string = "NOT A RESULT: {0}")]
    NotAResult(String),
    #[strum(to_string = "FAILED: {0}")]
    FailedValidation(String),
    #[strum(to_string = "INCOMPLETE: {0}")]
    Aborted(String),
}

/// The kind of file that a table was read from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum InputFormat {
    Record,
    Csv,
    /// The JSON file of another tool.
    ToolJson,
    Printed,
}

/// The GPU interface that OSU ran with. It is parsed from the suffix of an OSU title, or from OSU's `-d` option.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString)]
#[strum(ascii_case_insensitive)]
pub(crate) enum Accelerator {
    /// CUDA, which here includes OpenACC, managed memory and any unknown name.
    Cuda,
    #[strum(serialize = "rocm", serialize = "hip")]
    Rocm,
    #[strum(serialize = "sycl", serialize = "ze")]
    Sycl,
}

/// What a file states about the outcome of a run. It is the `status` column of a CSV file. A later variant
/// takes precedence over an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumString)]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
pub enum RunStatus {
    /// The run measured every planned size.
    Complete,
    /// The run ended before its last size.
    Incomplete,
    /// The values are not a real measurement, because the run used an emulator or an injected fault.
    NotAResult,
}

/// What a file states about the machine and the settings of a run. A fact that the file does not state has no entry.
pub(crate) type Facts = BTreeMap<Fact, String>;

/// One item of a run's metadata: a property of the machine or a setting. The snake_case names are CSV columns and
/// appear in a comparison's JSON, so they must not change. `docs/formats.md` describes each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::Display, strum::EnumIter)]
#[strum(serialize_all = "snake_case")]
#[allow(missing_docs)]
pub enum Fact {
    Host,
    Started,
    Program,
    Kernel,
    Architecture,
    Cpu,
    Binding,
    Gpu,
    GpuAddress,
    Driver,
    Cuda,
    /// Whether MPS was active. The fact is present only if it was.
    Mps,
    Transport,
    HostMemory,
    Gpus,
    Window,
    BufferNum,
    /// How much data was validated: `all` or `sample` for ferrybench, and `validation` or `none` for OSU.
    Checked,
    /// Whether `--touch` was given. The fact is present only if it was.
    Touch,
    Pairs,
    Datatype,
    Chunk,
    /// The value of `--link`, which selects how staged messages travel between the ranks' host memory.
    Link,
    #[strum(serialize = "adapter")]
    Nic,
    /// The model of the HCA.
    #[strum(serialize = "adapter_model")]
    NicModel,
    /// The firmware version of the HCA.
    Firmware,
    Tuning,
    Mpi,
    MpiVariables,
    Nccl,
    NcclVariables,
    /// The transports and the network that NCCL used.
    NcclPaths,
    /// The rank placement options on a log's command line that no other fact covers.
    Options,
    /// The number of nodes that a log's command line requests.
    Nodes,
    /// The number of nodes. The fact is present only if some have the same host name, so that `Host` lists too few.
    NodeCount,
    /// A name that distinguishes a run when nothing else does, such as its column heading in a table of several runs.
    Label,
    Iterations,
    Warmup,
    TimePerSize,
    /// The `missing_runs` column of a CSV file: the number of runs in its input that had no rows.
    MissingRuns,
}

/// What precedes the key of a label in a CSV column, a change of a comparison or a Prometheus label.
pub const LABEL_PREFIX: &str = "label_";

/// The placeholder for a buffer pair or a transport that a file does not name.
pub const UNKNOWN: &str = "unknown";

impl ResultTable {
    /// Gives a table from a log the parameter and the transport that the record of a GPU-initiated run has.
    pub(crate) fn set_gpu_initiated(&mut self) {
        self.subject.params = GPU_INITIATOR.into();
        self.facts.insert(Fact::Transport, GPU_INITIATED.into());
    }

    pub(crate) fn new(source: &Arc<str>, format: InputFormat, subject: Subject) -> Self {
        Self {
            source: source.clone(),
            format,
            subject,
            is_further_metric: false,
            buffers: None,
            facts: Facts::new(),
            labels: Arc::default(),
            command: None,
            topology: Topology::default(),
            line_rate: None,
            nccl: NcclDetails::default(),
            status: None,
            problems: Vec::new(),
            notes: Vec::new(),
            all_hosts: None,
            network_warning: None,
            accelerator: None,
            decimals: 2,
            points: Vec::new(),
            stored_run: None,
        }
    }

    /// Returns a table for a further metric of the same run, with the rows of this one for which `value` gives a value.
    /// Percentiles describe only the first metric, so they are left out.
    pub(crate) fn further_metric(&self, metric: &Metric, value: impl Fn(&DataPoint) -> Option<f64>) -> Self {
        let point = |point: &DataPoint| {
            let iterations = point.detail.as_ref().and_then(|detail| detail.iterations);
            let detail = PointDetail { iterations, ..PointDetail::default() }.boxed();
            Some(DataPoint { value: value(point)?, detail, ..*point })
        };
        let subject = Subject { metric: metric.clone(), ..self.subject.clone() };
        Self {
            subject,
            is_further_metric: true,
            points: self.points.iter().filter_map(point).collect(),
            ..self.clone()
        }
    }

    /// Returns the buffer pair, such as `D H`, or [`UNKNOWN`].
    pub fn buffers(&self) -> &str {
        self.buffers.as_deref().unwrap_or(UNKNOWN)
    }

    /// Returns a fact, if the file states it.
    pub fn fact(&self, fact: Fact) -> Option<&str> {
        self.facts.get(&fact).map(String::as_str)
    }

    /// Returns whether the run ended early or has no rows, for a reason other than a validation failure.
    pub fn has_aborted(&self) -> bool {
        self.points.last().is_none_or(|last| !last.failed() && self.status == Some(RunStatus::Incomplete))
    }

    /// Returns the value of an environment variable of the MPI library, if the file states it.
    pub(crate) fn mpi_variable(&self, name: &str) -> Option<&str> {
        self.variable(Fact::MpiVariables, name)
    }

    /// Returns the value of an environment variable in the fact that lists those of a library.
    pub(crate) fn variable(&self, list: Fact, name: &str) -> Option<&str> {
        self.fact(list)?.split(' ').find_map(|variable| variable.strip_prefix(name)?.strip_prefix('='))
    }

    /// Returns the step between two printable values, such as 0.01 for two decimals.
    pub(crate) fn resolution(&self) -> f64 {
        0.1_f64.powi(self.decimals as i32)
    }
}

impl DataPoint {
    pub(crate) fn failed(&self) -> bool {
        self.passed == Some(false)
    }

    /// Returns the ranks of a collective that stand out, if the file states them.
    pub fn rank_spread(&self) -> Option<&RankSpread> {
        self.detail.as_ref()?.ranks.as_deref()
    }

    /// Returns the transport that was used from rank 0 (direction 0) or to rank 0 (direction 1).
    pub fn path(&self, direction: usize) -> Option<&str> {
        Some(&self.detail.as_ref()?.paths[direction].as_ref()?.transport)
    }
}

impl UsedTransport {
    /// Returns the path of a file that states only the name of the transport, as CSV files and printed tables do.
    pub(crate) fn named(transport: &str) -> Self {
        Self { transport: sanitize(transport), kind: migrate::path_kind(transport) }
    }
}

impl PointDetail {
    pub(crate) fn boxed(self) -> Option<Box<Self>> {
        (self != Self::default()).then(|| Box::new(self))
    }
}

impl Fact {
    /// The facts that identify a measurement. Tables that differ in any of them are never treated as repeats.
    pub const IDENTITY: [Self; 23] = [
        Self::Host,
        Self::NodeCount,
        Self::Transport,
        Self::HostMemory,
        Self::Gpus,
        Self::Gpu,
        Self::Mps,
        Self::Window,
        Self::BufferNum,
        Self::Checked,
        Self::Touch,
        Self::Pairs,
        Self::Datatype,
        Self::Chunk,
        Self::Link,
        Self::Nic,
        Self::Tuning,
        Self::Mpi,
        Self::MpiVariables,
        Self::Nccl,
        Self::NcclVariables,
        Self::Options,
        Self::Label,
    ];

    /// Returns the name of the fact for use in a sentence, such as `GPU address`.
    pub fn label(self) -> String {
        match self {
            Self::Cpu | Self::Gpu | Self::Cuda | Self::Mps => self.to_string().to_uppercase(),
            Self::Nic => "NIC".into(),
            Self::NicModel => "NIC model".into(),
            _ => self.to_string().replace('_', " ").replace("gpu", "GPU").replace("mpi", "MPI").replace("nccl", "NCCL"),
        }
    }
}

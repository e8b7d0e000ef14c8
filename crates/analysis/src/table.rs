//! The common form of one run's results. Records, CSV files and printed logs are all loaded into a [`ResultTable`].

use std::collections::BTreeMap;
use std::sync::Arc;

use ferrybench_record::LineRate;

use crate::subject::Subject;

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
    pub(crate) is_further_metric: bool,
    pub(crate) buffers: Option<String>,
    pub facts: Facts,
    pub(crate) line_rate: Option<LineRate>,
    /// `None` if the file does not say whether the run completed, as in most OSU logs.
    pub status: Option<RunStatus>,
    /// The reasons why the run failed validation, aborted or is not a real measurement.
    pub(crate) problems: Vec<String>,
    /// The notes and warnings of the run.
    pub notes: Vec<String>,
    /// A line of the log in which the MPI library warns that it cannot use the fast network.
    pub(crate) network_warning: Option<String>,
    /// The GPU API that OSU used, if the table's title or the command line states it.
    pub(crate) accelerator: Option<Accelerator>,
    /// The number of decimal places to which the values were rounded.
    pub decimals: usize,
    /// The rows, by ascending message size.
    pub points: Vec<DataPoint>,
}

/// One row of a table: a message size in bytes, and its value in the unit of the table's metric.
#[derive(Clone, Debug, PartialEq)]
pub struct DataPoint {
    pub size: usize,
    pub value: f64,
    /// Whether validation passed, or `None` if the data was not validated.
    pub passed: Option<bool>,
    /// Optional columns. They are boxed because a long log has millions of rows that have none.
    pub detail: Option<Box<PointDetail>>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PointDetail {
    /// The transport that was used from rank 0 to rank 1, followed by the one that was used back.
    pub(crate) paths: [Option<String>; 2],
    pub iterations: Option<u64>,
    pub message_rate: Option<f64>,
    /// The percentiles that were requested for the run, as pairs of percent and value.
    pub percentiles: Vec<(f64, f64)>,
    /// The 10th and the 90th percentile.
    pub deciles: Option<[f64; 2]>,
}

/// The kind of file that a table was read from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum InputFormat {
    Record,
    Csv,
    Printed,
}

/// The GPU interface that OSU ran with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Accelerator {
    /// CUDA, which here includes OpenACC and managed memory.
    Cuda,
    Rocm,
    Sycl,
}

impl Accelerator {
    /// Parses the suffix of an OSU title, or the value of OSU's `-d` option. An unknown name means CUDA.
    pub(crate) fn from_name(name: &str) -> Self {
        match name.to_ascii_lowercase().as_str() {
            "rocm" | "hip" => Self::Rocm,
            "sycl" | "ze" => Self::Sycl,
            _ => Self::Cuda,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
pub enum RunStatus {
    Complete,
    Incomplete,
    NotAResult,
}

/// What a file states about the machine and the settings of a run. A fact that the file does not state has no entry.
pub(crate) type Facts = BTreeMap<Fact, String>;

/// A property of the machine or the settings of a run. The snake_case names are CSV columns and appear in a
/// comparison's JSON, so they must not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumIter)]
#[strum(serialize_all = "snake_case")]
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
    Checked,
    /// Whether `--touch` was given. The fact is present only if it was.
    Touch,
    Pairs,
    Datatype,
    Chunk,
    Link,
    #[strum(serialize = "adapter")]
    Nic,
    Tuning,
    Mpi,
    MpiVariables,
    /// The rank placement options on a log's command line that no other fact covers.
    Options,
    /// The number of nodes that a log's command line requests.
    Nodes,
    /// A name that distinguishes a run when nothing else does, such as its column heading in a table of several runs.
    Label,
    Iterations,
    Warmup,
    TimePerSize,
    /// The `missing_runs` column of a CSV file: the number of runs in its input that had no rows.
    MissingRuns,
}

/// The placeholder for a buffer pair or a transport that a file does not name.
pub const UNKNOWN: &str = "unknown";

impl ResultTable {
    pub(crate) fn new(source: &Arc<str>, format: InputFormat, subject: Subject) -> Self {
        Self {
            source: source.clone(),
            format,
            subject,
            is_further_metric: false,
            buffers: None,
            facts: Facts::new(),
            line_rate: None,
            status: None,
            problems: Vec::new(),
            notes: Vec::new(),
            network_warning: None,
            accelerator: None,
            decimals: 2,
            points: Vec::new(),
        }
    }

    pub fn buffers(&self) -> &str {
        self.buffers.as_deref().unwrap_or(UNKNOWN)
    }

    pub fn fact(&self, fact: Fact) -> Option<&str> {
        self.facts.get(&fact).map(String::as_str)
    }

    /// Returns whether the run ended early or has no rows, for a reason other than a validation failure.
    pub(crate) fn has_aborted(&self) -> bool {
        (self.status == Some(RunStatus::Incomplete) || self.points.is_empty())
            && !self.points.iter().any(DataPoint::failed)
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

    /// Returns the transport that was used from rank 0 (direction 0) or to rank 0 (direction 1).
    pub fn path(&self, direction: usize) -> Option<&str> {
        self.detail.as_ref()?.paths[direction].as_deref()
    }
}

impl PointDetail {
    pub(crate) fn boxed(self) -> Option<Box<Self>> {
        (self != Self::default()).then(|| Box::new(self))
    }
}

impl Fact {
    /// The facts that identify a measurement. Tables that differ in any of them are never treated as repeats.
    pub(crate) const IDENTITY: [Self; 20] = [
        Self::Host,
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
        Self::Options,
        Self::Label,
    ];

    /// Returns the name of the fact for use in a sentence, such as `GPU address`.
    pub fn label(self) -> String {
        match self {
            Self::Cpu | Self::Gpu | Self::Cuda | Self::Mps => self.to_string().to_uppercase(),
            _ => self.to_string().replace('_', " ").replace("gpu", "GPU").replace("mpi", "MPI"),
        }
    }
}

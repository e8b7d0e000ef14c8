//! A table of figures by size: what every form of result is read into.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::benchmark::Benchmark;
use crate::run::Ceiling;

/// One sweep over the sizes. All of its text has been through [`clean_whole`](crate::text::clean_whole).
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Table {
    /// The file's name.
    pub(crate) source: Arc<str>,
    pub(crate) form: Form,
    pub(crate) kind: Benchmark,
    pub(crate) buffers: Option<String>,
    pub(crate) facts: Facts,
    pub(crate) ceiling: Option<Ceiling>,
    pub(crate) status: Option<Status>,
    /// Why it failed, broke or is no result.
    pub(crate) problems: Vec<String>,
    /// Its notes and warnings.
    pub(crate) remarks: Vec<String>,
    /// A line of its log in which the MPI warns that it cannot use the fast network.
    pub(crate) network_warning: Option<String>,
    /// The kind of GPU that OSU was told to use, where its title or its command line says.
    pub(crate) accelerator: Option<Accelerator>,
    /// How many its figures were rounded to.
    pub(crate) decimals: usize,
    /// By ascending size.
    pub(crate) points: Vec<Point>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Point {
    pub(crate) size: usize,
    pub(crate) value: f64,
    /// Whether the data was right, if it was checked.
    pub(crate) passed: Option<bool>,
    /// Boxed, because a long log has millions of rows without any.
    pub(crate) detail: Option<Box<Detail>>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Detail {
    /// The transport that ran from rank 0 to rank 1, and back.
    pub(crate) paths: [Option<String>; 2],
    pub(crate) iterations: Option<u64>,
    pub(crate) message_rate: Option<f64>,
    /// Those that the run was asked for: the percent, and its figure.
    pub(crate) percentiles: Vec<(f64, f64)>,
    /// The 10th and the 90th percentile.
    pub(crate) deciles: Option<[f64; 2]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    Record,
    Csv,
    Printed,
}

/// The GPU interface that OSU ran with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Accelerator {
    /// Also OpenACC and managed memory.
    Cuda,
    Rocm,
    Sycl,
}

impl Accelerator {
    /// From the suffix of a title, or the value of `-d`.
    pub(crate) fn named(name: &str) -> Self {
        match name.to_ascii_lowercase().as_str() {
            "rocm" | "hip" => Self::Rocm,
            "sycl" | "ze" => Self::Sycl,
            _ => Self::Cuda,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
pub(crate) enum Status {
    Complete,
    Incomplete,
    NotAResult,
}

/// What a file says of the machine and the settings. What it does not say is absent.
pub(crate) type Facts = BTreeMap<Fact, String>;

/// Their names are CSV columns, and keys of a comparison's JSON.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumIter)]
#[strum(serialize_all = "snake_case")]
pub(crate) enum Fact {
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
    /// Stated only where it is on.
    Mps,
    Transport,
    HostMemory,
    Gpus,
    Window,
    BufferNum,
    Checked,
    /// Stated only where it is on.
    Touch,
    Pairs,
    Datatype,
    Chunk,
    Link,
    Adapter,
    Tuning,
    Mpi,
    MpiVariables,
    /// The options of a log's command line that place the ranks, and have no fact of their own.
    Options,
    /// How many nodes a log's command line asks for: `1`, `2` or more.
    Nodes,
    /// What sets a run apart where nothing else does, such as the heading of its column in a table of several runs.
    Label,
    Iterations,
    Warmup,
    TimePerSize,
    /// In a CSV, how many runs of its input had no row.
    MissingRuns,
}

/// Stands for buffers or a transport that a file does not name.
pub(crate) const UNKNOWN: &str = "unknown";

impl Table {
    pub(crate) fn new(source: &Arc<str>, form: Form, kind: Benchmark) -> Self {
        Self {
            source: source.clone(),
            form,
            kind,
            buffers: None,
            facts: Facts::new(),
            ceiling: None,
            status: None,
            problems: Vec::new(),
            remarks: Vec::new(),
            network_warning: None,
            accelerator: None,
            decimals: 2,
            points: Vec::new(),
        }
    }

    pub(crate) fn buffers(&self) -> &str {
        self.buffers.as_deref().unwrap_or(UNKNOWN)
    }

    pub(crate) fn fact(&self, fact: Fact) -> Option<&str> {
        self.facts.get(&fact).map(String::as_str)
    }

    /// Whether its run ended early or gave no row, and not because wrong data arrived.
    pub(crate) fn has_broken(&self) -> bool {
        (self.status == Some(Status::Incomplete) || self.points.is_empty()) && !self.points.iter().any(Point::failed)
    }

    /// The distance between two figures that it could hold.
    pub(crate) fn step(&self) -> f64 {
        0.1_f64.powi(self.decimals as i32)
    }
}

impl Point {
    pub(crate) fn failed(&self) -> bool {
        self.passed == Some(false)
    }

    /// The transport that ran from rank 0 (0) or to it (1).
    pub(crate) fn path(&self, way: usize) -> Option<&str> {
        self.detail.as_ref()?.paths[way].as_deref()
    }
}

impl Detail {
    pub(crate) fn boxed(self) -> Option<Box<Self>> {
        (self != Self::default()).then(|| Box::new(self))
    }
}

impl Fact {
    /// Tables that differ in one of these measure different things, and are never repeats.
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
        Self::Adapter,
        Self::Tuning,
        Self::Mpi,
        Self::MpiVariables,
        Self::Options,
        Self::Label,
    ];

    /// Its name in running text.
    pub(crate) fn label(self) -> String {
        match self {
            Self::Cpu | Self::Gpu | Self::Cuda | Self::Mps => self.to_string().to_uppercase(),
            _ => self.to_string().replace('_', " ").replace("gpu", "GPU").replace("mpi", "MPI"),
        }
    }
}

//! Describes one trial of a collective or one-sided benchmark as plain data, and converts it to and from the text of
//! `--replay`.
//!
//! Each field but the size has a simplest value, its baseline. The text gives the size and the fields that differ from
//! their baseline, as in `size=4100,type=mpi_float,root=2,in-place`.

use std::fmt;
use std::str::FromStr;

use ferrybench_bindings::mpi::Datatype;
use ferrybench_record::text::parse_size;
use ferrybench_transport::WindowCreation;

use crate::collective_options::{CollectiveOptions, ComputeTarget, Root};
use crate::one_sided_options::{OneSidedOptions, Synchronization};
use crate::plan::Plan;
use crate::stress::trial::apply_tokens;

/// The number of calls of a trial, each with new data.
const CALLS: u64 = 3;
/// The most calls of a trial whose root rotates, which otherwise has one call for each rank.
pub(super) const MAX_ROTATING_CALLS: u64 = 16;
/// The most calls of `MPI_Test` that the text of a trial may ask for.
const MAX_TEST_CALLS: usize = 1000;

/// A few calls of one benchmark with the same arguments in newly allocated buffers, each of which is checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BenchmarkTrial {
    /// The message size in bytes, which is a multiple of the datatype's size.
    pub(super) size: usize,
    pub(super) datatype: Datatype,
    pub(super) root: Root,
    pub(super) in_place: bool,
    /// The number of calls of `MPI_Test` while a nonblocking call is in progress.
    pub(super) test_calls: usize,
    pub(super) compute: ComputeTarget,
    pub(super) creation: WindowCreation,
    pub(super) synchronization: Synchronization,
    /// The number of one-sided operations before each synchronization.
    pub(super) window: usize,
}

impl BenchmarkTrial {
    /// Returns the trial in which every field but the size has its baseline.
    pub(super) fn simplest(size: usize) -> Self {
        let CollectiveOptions { root, in_place, test_calls, compute, .. } = CollectiveOptions::default();
        let (datatype, creation, synchronization) = (Datatype::Char, WindowCreation::Allocate, Synchronization::Flush);
        Self { size, datatype, root, in_place, test_calls, compute, creation, synchronization, window: 1 }
    }

    /// Returns a copy of the trial for each field that differs from `baseline`, with that field reset. Each comes with
    /// the condition to report if that copy passes.
    pub(super) fn simplifications(self, baseline: Self) -> Vec<(String, Self)> {
        let root = match self.root {
            Root::Fixed(_) => format!("not with rank {} as the root", baseline.root),
            Root::Rotating => "only with a root that changes".into(),
        };
        let all = [
            ("only in place".into(), Self { in_place: baseline.in_place, ..self }),
            (root, Self { root: baseline.root, ..self }),
            ("only with calls of MPI_Test".into(), Self { test_calls: baseline.test_calls, ..self }),
            ("only while a kernel runs".into(), Self { compute: baseline.compute, ..self }),
            ("only with several operations at once".into(), Self { window: baseline.window, ..self }),
            (format!("not with -w {}", baseline.creation), Self { creation: baseline.creation, ..self }),
            (
                format!("not with -s {}", baseline.synchronization),
                Self { synchronization: baseline.synchronization, ..self },
            ),
            (format!("not with {}", baseline.datatype), Self { datatype: baseline.datatype, ..self }),
        ];
        all.into_iter().filter(|(_, simpler)| *simpler != self).collect()
    }

    /// Returns the plan that runs the trial on `ranks` ranks. `base` has the benchmark, the buffers and the library.
    pub(super) fn plan(self, base: &Plan, ranks: usize) -> Plan {
        let Self { size, datatype, root, in_place, test_calls, compute, creation, synchronization, window } = self;
        let calls = if root == Root::Rotating { (ranks as u64).clamp(CALLS, MAX_ROTATING_CALLS) } else { CALLS };
        let mut plan = Plan {
            min_size: size,
            max_size: size,
            iterations: Some(calls),
            warmup: Some(0),
            validation: true,
            collective: CollectiveOptions { in_place, root, test_calls, compute, ..base.collective },
            one_sided: OneSidedOptions { creation, synchronization },
            window,
            ..base.clone()
        };
        plan.settings.datatype = Some(datatype);
        plan
    }

    /// Sets the field that one part of the text names. Returns `None` if the part is invalid.
    fn apply_token(&mut self, token: &str) -> Option<()> {
        match token.split_once('=').unwrap_or((token, "")) {
            ("size", bytes) => self.size = parse_size(bytes).ok().filter(|&size| size <= Plan::MAX_SIZE)?,
            ("type", name) => self.datatype = name.parse().ok()?,
            ("root", "rotate") => self.root = Root::Rotating,
            ("root", rank) => self.root = Root::Fixed(rank.parse().ok()?),
            ("in-place", "") => self.in_place = true,
            ("tests", count) => self.test_calls = count.parse().ok().filter(|&count| count <= MAX_TEST_CALLS)?,
            ("compute", target) => self.compute = target.parse().ok()?,
            ("win", how) => self.creation = how.parse().ok()?,
            ("sync", how) => self.synchronization = how.parse().ok()?,
            ("window", count) => {
                self.window = count.parse().ok().filter(|count| (1..=Plan::MAX_WINDOW).contains(count))?
            }
            _ => return None,
        }
        Some(())
    }
}

impl fmt::Display for BenchmarkTrial {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let baseline = Self::simplest(self.size);
        let parts = [
            (self.datatype != baseline.datatype, format!("type={}", self.datatype).to_lowercase()),
            (self.root != baseline.root, format!("root={}", self.root)),
            (self.in_place, "in-place".into()),
            (self.test_calls != baseline.test_calls, format!("tests={}", self.test_calls)),
            (self.compute != baseline.compute, format!("compute={}", self.compute)),
            (self.creation != baseline.creation, format!("win={}", self.creation)),
            (self.synchronization != baseline.synchronization, format!("sync={}", self.synchronization)),
            (self.window != baseline.window, format!("window={}", self.window)),
        ];
        write!(out, "size={}", self.size)?;
        parts.iter().filter(|(differs, _)| *differs).try_for_each(|(_, part)| write!(out, ",{part}"))
    }
}

impl FromStr for BenchmarkTrial {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut trial = Self::simplest(usize::MAX);
        apply_tokens(text, |token| trial.apply_token(token))?;
        match trial.size {
            usize::MAX => Err("a trial needs size=BYTES".into()),
            size if !size.is_multiple_of(trial.datatype.bytes()) => {
                Err(format!("{size} B is not a multiple of the size of {}", trial.datatype))
            }
            _ => Ok(trial),
        }
    }
}

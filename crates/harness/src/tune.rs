//! The logic of `ferry tune`: which sweeps to run for each tunable setting, and how to select its best value.
//!
//! A threshold switches between two paths. Each path is measured alone at every size, and the threshold is placed where
//! the combined curve is best.

use std::collections::BTreeMap;

use ferrybench_results::Benchmark::{self, Bibw, Bw, Latency};
use ferrybench_results::profile::Limits;
use ferrybench_results::record::Run;
use ferrybench_transport::Settings;
use itertools::{Itertools, iproduct};

use crate::plan::Location::{self, Device, Host};

const K: usize = 1 << 10;
const M: usize = 1 << 20;
/// The speedup that a value must give at some size before it replaces the default. A smaller one may be noise.
const WORTH_IT: f64 = 1.05;

/// A transport setting that `ferry tune` can tune. Each is a size in bytes, and prints as its option's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumIter)]
#[strum(serialize_all = "kebab-case")]
#[allow(missing_docs)]
pub enum Knob {
    KernelLimit,
    BibwKernelLimit,
    RingLimit,
    Chunk,
    GdrLimit,
    GdrcopyReadLimit,
    GdrcopyWriteLimit,
}

/// A sweep that is run once with each trial value of a [`Tunable`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Contest {
    pub benchmark: Benchmark,
    pub buffers: [Location; 2],
}

/// The measurements from all sweeps of one [`Tunable`].
#[derive(Default)]
pub struct Times {
    /// The time of each repeat, keyed by sweep index and message size, and then by trial value. For a bandwidth, the
    /// time is its reciprocal.
    cells: BTreeMap<(usize, usize), BTreeMap<usize, Vec<f64>>>,
}

/// The best value of a [`Tunable`], and its effect.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Verdict {
    /// The best value in bytes, or `None` if it is best to set no threshold.
    pub best: Option<usize>,
    /// The largest and the smallest speedup over the default value, across all sweeps and sizes.
    pub gains: [f64; 2],
}

impl Knob {
    /// Returns the command-line options that select the path that this setting affects.
    pub fn path(self) -> &'static [&'static str] {
        match self {
            Self::KernelLimit | Self::BibwKernelLimit => &["--transport=auto"],
            Self::RingLimit => &["--transport=shm", "--host-memory=pageable"],
            Self::Chunk => &["--transport=staged"],
            Self::GdrLimit => &["--transport=gdr"],
            Self::GdrcopyReadLimit | Self::GdrcopyWriteLimit => &["--transport=gdrcopy"],
        }
    }

    /// Returns the command-line option that sets this setting to `value`.
    pub fn option(self, value: usize) -> String {
        match self {
            Self::BibwKernelLimit => Self::KernelLimit.option(value),
            Self::GdrcopyReadLimit => format!("--gdrcopy-limit={value}:0"),
            Self::GdrcopyWriteLimit => format!("--gdrcopy-limit=0:{value}"),
            _ => format!("--{self}={value}"),
        }
    }

    /// Returns the first and the last message size of this setting's sweeps, in bytes.
    pub fn sizes(self) -> (usize, usize) {
        match self {
            Self::KernelLimit | Self::BibwKernelLimit => (32 * K, 4 * M),
            Self::RingLimit => (512, 256 * K),
            Self::Chunk => (M, 4 * M),
            Self::GdrLimit => (K, 4 * M),
            Self::GdrcopyReadLimit | Self::GdrcopyWriteLimit => (64, 256 * K),
        }
    }

    /// Returns the values to measure. A threshold has two, each of which sends all sizes over one of its paths.
    pub fn values(self) -> Vec<usize> {
        if self == Self::Chunk { vec![256 * K, 512 * K, M, 2 * M, 4 * M] } else { vec![0, self.sizes().1] }
    }

    /// Returns the sweeps to run. Sweeps with the same buffers are adjacent.
    pub fn contests(self) -> Vec<Contest> {
        let (buffers, benchmarks): (&[_], &[_]) = match self {
            Self::KernelLimit => (&[[Device, Host], [Host, Device], [Device; 2]], &[Latency, Bw]),
            Self::BibwKernelLimit => (&[[Device, Host], [Device; 2]], &[Bibw]),
            Self::RingLimit => (&[[Host; 2]], &[Latency, Bw, Bibw]),
            Self::Chunk | Self::GdrLimit => (&[[Device; 2]], &[Latency, Bw]),
            Self::GdrcopyReadLimit => (&[[Device, Host]], &[Latency, Bw]),
            Self::GdrcopyWriteLimit => (&[[Host, Device]], &[Latency, Bw]),
        };
        iproduct!(buffers, benchmarks).map(|(&buffers, &benchmark)| Contest { benchmark, buffers }).collect()
    }

    /// Returns the value that applies without a profile, or `None` if there is no threshold by default.
    pub fn usual(self) -> Option<usize> {
        let usual = Settings::default();
        match self {
            Self::KernelLimit => Some(Settings::KERNEL_LIMIT),
            Self::BibwKernelLimit => Some(Settings::TWO_WAY_KERNEL_LIMIT),
            Self::RingLimit => Some(Settings::RING_LIMIT),
            Self::Chunk => Some(usual.chunk),
            Self::GdrLimit => usual.gdr_limit,
            Self::GdrcopyReadLimit => Some(usual.gdrcopy_limits.read),
            Self::GdrcopyWriteLimit => Some(usual.gdrcopy_limits.write),
        }
    }

    /// Returns the field of a profile that stores this setting.
    pub fn of(self, limits: &mut Limits) -> &mut Option<usize> {
        match self {
            Self::KernelLimit => &mut limits.kernel_limit,
            Self::BibwKernelLimit => &mut limits.bibw_kernel_limit,
            Self::RingLimit => &mut limits.ring_limit,
            Self::Chunk => &mut limits.chunk,
            Self::GdrLimit => &mut limits.gdr_limit,
            Self::GdrcopyReadLimit => &mut limits.gdrcopy_read_limit,
            Self::GdrcopyWriteLimit => &mut limits.gdrcopy_write_limit,
        }
    }
}

/// Returns assignments for the MVAPICH2 and UCX environment variables that correspond to the tuned values.
pub fn suggestions(limits: &Limits) -> Vec<String> {
    let gdrcopy = limits.gdrcopy_read_limit.into_iter().chain(limits.gdrcopy_write_limit).min();
    let variables = [
        ("MV2_SMP_EAGERSIZE=", limits.ring_limit),
        ("MV2_CUDA_BLOCK_SIZE=", limits.chunk),
        ("MV2_GPUDIRECT_LIMIT=", limits.gdr_limit),
        ("MV2_GDRCOPY_LIMIT=", gdrcopy),
        // UCX's threshold is the first size of the second path, whereas ours is the last size of the first.
        ("UCX_RNDV_THRESH=inter:auto,intra:", limits.ring_limit.map(|limit| limit + 1)),
        ("UCX_RNDV_FRAG_SIZE=cuda:4M,host:", limits.chunk),
    ];
    variables.into_iter().filter_map(|(start, bytes)| Some(format!("{start}{}", bytes?))).collect()
}

impl Times {
    /// Adds the rows of `run`, which is the sweep with the given index, measured with the setting at `value`.
    pub fn add(&mut self, contest: usize, value: usize, run: &Run) {
        for row in &run.rows {
            self.note(contest, row.size, value, if run.benchmark == Latency { row.value } else { 1.0 / row.value });
        }
    }

    fn note(&mut self, contest: usize, size: usize, value: usize, time: f64) {
        self.cells.entry((contest, size)).or_default().entry(value).or_default().push(time);
    }

    /// Returns the value that keeps all sizes closest to their best times, or `None` if nothing was measured.
    ///
    /// It minimizes the sum of squared logarithms of the slowdowns, so that large slowdowns count most.
    pub fn verdict(&self, knob: Knob) -> Option<Verdict> {
        let (values, (first, last), usual) = (knob.values(), knob.sizes(), knob.usual());
        let times = |candidate: Option<usize>| {
            self.cells.iter().map(move |(&(_, size), runs)| {
                let value = match candidate {
                    Some(chunk) if knob == Knob::Chunk => chunk,
                    Some(limit) if size > limit => 0,
                    _ => last,
                };
                let repeats = runs[&value].iter().copied().sorted_by(f64::total_cmp).collect_vec();
                repeats[(repeats.len() - 1) / 2]
            })
        };
        let limits = [first / 2].into_iter().chain(crate::Plan::doubling(first, last)).collect();
        let candidates =
            [usual].into_iter().chain((if knob == Knob::Chunk { values } else { limits }).into_iter().map(Some));
        let candidates = candidates.collect_vec();
        let least = candidates.iter().map(|&candidate| times(candidate).collect_vec());
        let least = least.reduce(|first, second| first.into_iter().zip(second).map(|(a, b)| a.min(b)).collect())?;
        let loss =
            |candidate| times(candidate).zip(&least).map(|(time, least)| (time / least).ln().powi(2)).sum::<f64>();
        let best = candidates.into_iter().min_by(|&first, &second| loss(first).total_cmp(&loss(second)))?;
        let (low, high) = times(usual).zip(times(best)).map(|(before, after)| before / after).minmax().into_option()?;
        Some(if high < WORTH_IT {
            Verdict { best: usual, gains: [1.0; 2] }
        } else {
            Verdict { best, gains: [high, low] }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Tunes a threshold between two simulated paths, each given as a fixed latency and a time per byte.
    fn verdict(knob: Knob, short: [f64; 2], long: [f64; 2]) -> Verdict {
        let (mut times, (first, last)) = (Times::default(), knob.sizes());
        for (size, (value, [start, pace])) in
            iproduct!(crate::Plan::doubling(first, last).collect_vec(), [(last, short), (0, long)])
        {
            // One of the three repeats of the large-message path is an outlier.
            [1.0, if value == 0 { 9.0 } else { 1.0 }, 1.0]
                .into_iter()
                .for_each(|noise| times.note(0, size, value, noise * (start + pace * size as f64)));
        }
        times.verdict(knob).unwrap()
    }

    #[test]
    fn a_threshold_goes_where_the_paths_cross() {
        let found = verdict(Knob::RingLimit, [0.0, 2.0], [50_000.0, 1.0]);
        assert_eq!(found.best, Some(32 * K));
        assert_eq!(found.gains, [(50_000.0 + 16_384.0) / 32_768.0, 1.0]);
    }

    #[test]
    fn a_path_that_always_wins_gets_every_size() {
        assert_eq!(verdict(Knob::GdrLimit, [1.0, 1.0], [2.0, 2.0]).best, None);
        assert_eq!(verdict(Knob::KernelLimit, [1.0, 1.0], [2.0, 2.0]).best, Some(4 * M));
        assert_eq!(verdict(Knob::KernelLimit, [2.0, 2.0], [1.0, 1.0]).best, Some(16 * K));
    }

    #[test]
    fn nearly_equal_paths_keep_the_default_threshold() {
        for other in [0.97, 1.0, 1.03] {
            let usual = Verdict { best: Knob::KernelLimit.usual(), gains: [1.0; 2] };
            assert_eq!(verdict(Knob::KernelLimit, [1.0; 2], [other; 2]), usual);
        }
    }

    #[test]
    fn the_chunk_size_is_the_best_compromise_across_sweeps() {
        let mut times = Times::default();
        assert_eq!(times.verdict(Knob::Chunk), None);
        for (contest, row) in [[1.0, 1.1, 1.2, 2.0, 3.0], [3.0, 2.0, 1.1, 1.0, 1.0]].into_iter().enumerate() {
            Knob::Chunk.values().into_iter().zip(row).for_each(|(value, time)| times.note(contest, M, value, time));
        }
        assert_eq!(times.verdict(Knob::Chunk).unwrap().best, Some(M));
    }
}

//! Tuning: which runs show the best value of each setting, and what that value is.
//!
//! A limit parts two paths. Each is run alone at every size, and the limit is put where the joined curve is best.

use std::collections::BTreeMap;

use ferrybench_results::Benchmark::{self, Bibw, Bw, Latency};
use ferrybench_results::profile::Limits;
use ferrybench_results::record::Run;
use ferrybench_transport::Settings;
use itertools::{Itertools, iproduct};

use crate::plan::Location::{self, Device, Host};

const K: usize = 1 << 10;
const M: usize = 1 << 20;
/// A value replaces the usual one only if it makes some message this many times as fast. Less may be noise.
const WORTH_IT: f64 = 1.05;

/// A setting that can be tuned.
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

/// A sweep that is run with each of a knob's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Contest {
    pub benchmark: Benchmark,
    pub buffers: [Location; 2],
}

/// The times of the messages of a knob's contests.
#[derive(Default)]
pub struct Times {
    /// By contest and size, and then by value: one for each repeat.
    cells: BTreeMap<(usize, usize), BTreeMap<usize, Vec<f64>>>,
}

/// What the times say.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Verdict {
    /// None for a limit that is best left off.
    pub best: Option<usize>,
    /// How many times as fast as with the usual value a message is where that helps most, and where least.
    pub gains: [f64; 2],
}

impl Knob {
    /// The options of its runs, other than its own.
    pub fn path(self) -> &'static [&'static str] {
        match self {
            Self::KernelLimit | Self::BibwKernelLimit => &["--transport=auto"],
            Self::RingLimit => &["--transport=shm", "--host-memory=pageable"],
            Self::Chunk => &["--transport=staged"],
            Self::GdrLimit => &["--transport=gdr"],
            Self::GdrcopyReadLimit | Self::GdrcopyWriteLimit => &["--transport=gdrcopy"],
        }
    }

    /// The option that gives it a value.
    pub fn option(self, value: usize) -> String {
        match self {
            Self::BibwKernelLimit => Self::KernelLimit.option(value),
            Self::GdrcopyReadLimit => format!("--gdrcopy-limit={value}:0"),
            Self::GdrcopyWriteLimit => format!("--gdrcopy-limit=0:{value}"),
            _ => format!("--{self}={value}"),
        }
    }

    /// The first and the last size of its sweeps.
    pub fn sizes(self) -> (usize, usize) {
        match self {
            Self::KernelLimit | Self::BibwKernelLimit => (32 * K, 4 * M),
            Self::RingLimit => (512, 256 * K),
            Self::Chunk => (M, 4 * M),
            Self::GdrLimit => (K, 4 * M),
            Self::GdrcopyReadLimit | Self::GdrcopyWriteLimit => (64, 256 * K),
        }
    }

    /// Those that it is run with. A limit's give each of its paths alone.
    pub fn values(self) -> Vec<usize> {
        if self == Self::Chunk { vec![256 * K, 512 * K, M, 2 * M, 4 * M] } else { vec![0, self.sizes().1] }
    }

    /// Those on the same buffers follow each other.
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

    /// Its value without a profile.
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

    /// Its place in a profile.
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

/// The variables of MVAPICH2 and UCX that do the like of some limits.
pub fn suggestions(limits: &Limits) -> Vec<String> {
    let gdrcopy = limits.gdrcopy_read_limit.into_iter().chain(limits.gdrcopy_write_limit).min();
    let variables = [
        ("MV2_SMP_EAGERSIZE=", limits.ring_limit),
        ("MV2_CUDA_BLOCK_SIZE=", limits.chunk),
        ("MV2_GPUDIRECT_LIMIT=", limits.gdr_limit),
        ("MV2_GDRCOPY_LIMIT=", gdrcopy),
        // UCX names the first length of the second path.
        ("UCX_RNDV_THRESH=inter:auto,intra:", limits.ring_limit.map(|limit| limit + 1)),
        ("UCX_RNDV_FRAG_SIZE=cuda:4M,host:", limits.chunk),
    ];
    variables.into_iter().filter_map(|(start, bytes)| Some(format!("{start}{}", bytes?))).collect()
}

impl Times {
    /// Adds a run of the contest with this number.
    pub fn add(&mut self, contest: usize, value: usize, run: &Run) {
        for row in &run.rows {
            self.note(contest, row.size, value, if run.benchmark == Latency { row.value } else { 1.0 / row.value });
        }
    }

    fn note(&mut self, contest: usize, size: usize, value: usize, time: f64) {
        self.cells.entry((contest, size)).or_default().entry(value).or_default().push(time);
    }

    /// The value that leaves every message nearest to its best time, with large losses counting most.
    /// None if nothing has run.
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

    /// Of two paths, each with a start-up time and a time for a byte.
    fn verdict(knob: Knob, short: [f64; 2], long: [f64; 2]) -> Verdict {
        let (mut times, (first, last)) = (Times::default(), knob.sizes());
        for (size, (value, [start, pace])) in
            iproduct!(crate::Plan::doubling(first, last).collect_vec(), [(last, short), (0, long)])
        {
            // One repeat in three is disturbed.
            [1.0, if value == 0 { 9.0 } else { 1.0 }, 1.0]
                .into_iter()
                .for_each(|noise| times.note(0, size, value, noise * (start + pace * size as f64)));
        }
        times.verdict(knob).unwrap()
    }

    #[test]
    fn a_limit_goes_where_the_paths_cross() {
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
    fn paths_that_are_about_equal_keep_the_usual_limit() {
        for other in [0.97, 1.0, 1.03] {
            let usual = Verdict { best: Knob::KernelLimit.usual(), gains: [1.0; 2] };
            assert_eq!(verdict(Knob::KernelLimit, [1.0; 2], [other; 2]), usual);
        }
    }

    #[test]
    fn the_chunk_is_the_one_that_suits_all_contests() {
        let mut times = Times::default();
        assert_eq!(times.verdict(Knob::Chunk), None);
        for (contest, row) in [[1.0, 1.1, 1.2, 2.0, 3.0], [3.0, 2.0, 1.1, 1.0, 1.0]].into_iter().enumerate() {
            Knob::Chunk.values().into_iter().zip(row).for_each(|(value, time)| times.note(contest, M, value, time));
        }
        assert_eq!(times.verdict(Knob::Chunk).unwrap().best, Some(M));
    }
}

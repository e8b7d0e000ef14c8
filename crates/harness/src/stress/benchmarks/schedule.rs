//! Draws the trials of a collective or one-sided benchmark from a seed. Every rank draws the same ones.

use std::iter;
use std::ops::RangeInclusive;

use fastrand::Rng;
use ferrybench_bindings::mpi::Datatype;
use ferrybench_transport::WindowCreation;
use itertools::{Itertools, iproduct};

use super::trial::BenchmarkTrial;
use crate::collective_options::{ComputeTarget, Root};
use crate::one_sided_options::Synchronization;
use crate::workload::{Sizes, WorkloadInfo, WorkloadOption};
use crate::workloads::one_sided::{supports_datatype, synchronizations_of};

const DATATYPES: [Datatype; 3] = [Datatype::Char, Datatype::Int, Datatype::Float];
const CREATIONS: [WindowCreation; 3] = [WindowCreation::Allocate, WindowCreation::Create, WindowCreation::Dynamic];
/// The most one-sided operations before one synchronization in a drawn trial, and the most bytes that they move.
const MAX_WINDOW: usize = 64;
const MAX_WINDOW_BYTES: usize = 16 << 20;
/// The most calls of `MPI_Test` in a drawn trial.
const MAX_TEST_CALLS: usize = 8;

/// The trials that one benchmark can run in one cell.
pub(super) struct Schedule {
    pub(super) info: &'static WorkloadInfo,
    /// The message sizes in bytes, if the benchmark has a choice of them.
    pub(super) sizes: RangeInclusive<usize>,
    pub(super) ranks: usize,
    /// Whether every rank has its buffers on a GPU.
    pub(super) is_on_gpu: bool,
}

impl Schedule {
    /// Returns trials that have every variant, both ends of the size range, and a size above each power of two.
    pub(super) fn first_round(&self, seed: u32) -> Vec<BenchmarkTrial> {
        let mut random = Rng::with_seed(u64::from(seed) << 1);
        let (min, max) = self.sizes.clone().into_inner();
        let octaves = (bit_length(min)..=bit_length(max)).map(|bits| self.size_with_bits(bits, &mut random));
        let mut sizes = [min, max].into_iter().chain(octaves).unique().collect_vec();
        let mut variants = self.variants();
        random.shuffle(&mut sizes);
        random.shuffle(&mut variants);
        let count = variants.len().max(if matches!(self.info.sizes, Sizes::UpTo(_)) { sizes.len() } else { 0 });
        let all = variants.into_iter().cycle().zip(sizes.into_iter().cycle()).take(count);
        all.map(|(variant, size)| self.complete(variant, size, &mut random)).collect()
    }

    /// Returns an endless series of trials. Their sizes are spread evenly on a logarithmic scale, and a quarter of them
    /// are at or next to a power of two, where libraries change their algorithms.
    pub(super) fn random_trials(&self, seed: u32) -> impl Iterator<Item = BenchmarkTrial> {
        let (mut random, variants) = (Rng::with_seed(u64::from(seed) << 1 | 1), self.variants());
        iter::repeat_with(move || {
            let variant = variants[random.usize(..variants.len())];
            let bits = random.u32(bit_length(*self.sizes.start())..=bit_length(*self.sizes.end()));
            let element = variant.datatype.bytes();
            let size = match random.u8(..4) {
                0 => ((1_usize << bits >> 1) + random.usize(..3) * element).saturating_sub(element),
                _ => self.size_with_bits(bits, &mut random),
            };
            self.complete(variant, size, &mut random)
        })
    }

    /// Returns the trial with the baseline in every field that this benchmark or cell does not have, or `None` if it
    /// cannot run at the trial's size.
    pub(super) fn adapt(&self, trial: BenchmarkTrial) -> Option<BenchmarkTrial> {
        let (baseline, has) = (BenchmarkTrial::simplest(0), |option| self.info.options.contains(&option));
        let is_valid_root = self.has_root() && !matches!(trial.root, Root::Fixed(root) if root >= self.ranks);
        let has_datatype = self.info.sizes != Sizes::None && supports_datatype(self.info.benchmark(), trial.datatype);
        let datatype = if has_datatype { trial.datatype } else { baseline.datatype };
        let size = match self.info.sizes {
            Sizes::UpTo(_) => Some(trial.size).filter(|size| self.sizes.contains(size))?,
            Sizes::OneElement => datatype.bytes(),
            Sizes::None => 0,
        };
        let synchronizations = self.synchronizations();
        let has_synchronization = synchronizations.contains(&trial.synchronization);
        let adapted = BenchmarkTrial {
            size,
            datatype,
            root: if is_valid_root { trial.root } else { baseline.root },
            in_place: trial.in_place && has(WorkloadOption::InPlace),
            test_calls: if has(WorkloadOption::NumTestCalls) { trial.test_calls } else { baseline.test_calls },
            compute: if has(WorkloadOption::CudaTarget) && self.is_on_gpu { trial.compute } else { baseline.compute },
            creation: if has(WorkloadOption::WinOptions) { trial.creation } else { baseline.creation },
            synchronization: if has_synchronization { trial.synchronization } else { synchronizations[0] },
            window: if has(WorkloadOption::WindowSize) { trial.window } else { baseline.window },
        };
        size.is_multiple_of(adapted.datatype.bytes()).then_some(adapted)
    }

    /// Returns the combinations of the options that select different code in a library, each at a size that it can run.
    fn variants(&self) -> Vec<BenchmarkTrial> {
        let all = iproduct!(DATATYPES, [false, true], CREATIONS, self.synchronizations());
        let all = all.filter_map(|(datatype, in_place, creation, &synchronization)| {
            let size = self.sizes.start().next_multiple_of(datatype.bytes());
            self.adapt(BenchmarkTrial {
                datatype,
                in_place,
                creation,
                synchronization,
                ..BenchmarkTrial::simplest(size)
            })
        });
        all.fold(Vec::new(), |mut distinct, variant| {
            distinct.extend(Some(variant).filter(|variant| !distinct.contains(variant)));
            distinct
        })
    }

    /// Gives a variant the nearest size that it can run, and draws its other fields.
    fn complete(&self, variant: BenchmarkTrial, size: usize, random: &mut Rng) -> BenchmarkTrial {
        let size = size.min(*self.sizes.end());
        let trial = BenchmarkTrial {
            size: (size - size % variant.datatype.bytes()).max(variant.size),
            root: if random.u8(..4) == 0 { Root::Rotating } else { Root::Fixed(random.usize(..self.ranks)) },
            test_calls: if random.bool() { random.usize(1..=MAX_TEST_CALLS) } else { 0 },
            compute: [ComputeTarget::Cpu, ComputeTarget::Gpu, ComputeTarget::Both][random.usize(..3)],
            window: random.usize(1..=(MAX_WINDOW_BYTES / size.max(1)).clamp(1, MAX_WINDOW)),
            ..variant
        };
        self.adapt(trial).expect("the size is in the range, and a multiple of the datatype's")
    }

    /// Draws a size in the range that has this many significant bits.
    fn size_with_bits(&self, bits: u32, random: &mut Rng) -> usize {
        random.usize(1 << bits >> 1..1 << bits).clamp(*self.sizes.start(), *self.sizes.end())
    }

    /// Returns the benchmark's values of `-s`, or only the baseline if it has none.
    fn synchronizations(&self) -> &'static [Synchronization] {
        Some(synchronizations_of(self.info.benchmark()))
            .filter(|all| !all.is_empty())
            .unwrap_or(&[Synchronization::Flush])
    }

    /// Returns whether the call has a root. A broadcast has one, although its benchmark has no `-k`, as in OSU.
    fn has_root(&self) -> bool {
        self.info.options.contains(&WorkloadOption::RootRank) || matches!(self.info.name, "bcast" | "ibcast")
    }
}

fn bit_length(size: usize) -> u32 {
    usize::BITS - size.leading_zeros()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::workloads::workloads;
    use ferrybench_record::BenchmarkFamily;

    fn schedule(name: &str, sizes: RangeInclusive<usize>) -> Schedule {
        Schedule { info: workloads().find(|info| info.name == name).unwrap(), sizes, ranks: 3, is_on_gpu: true }
    }

    #[test]
    fn a_first_round_has_every_datatype_in_place_and_not_and_sizes_of_every_magnitude() {
        let trials = schedule("reduce", 0..=1 << 20).first_round(1);
        assert_eq!(trials.iter().map(|trial| (trial.datatype, trial.in_place)).unique().count(), 6);
        let magnitudes = trials.iter().map(|trial| bit_length(trial.size)).collect_vec();
        assert!((3..=21).all(|bits| magnitudes.contains(&bits)), "{magnitudes:?}");
        assert!(trials.iter().filter(|trial| trial.size.count_ones() > 1).count() > 10);
        assert_eq!(schedule("barrier", 0..=0).first_round(1), [BenchmarkTrial::simplest(0)]);
    }

    #[test]
    fn a_first_round_has_every_window_creation_synchronization_and_datatype_that_a_benchmark_supports() {
        let variants = |name| {
            let trials = schedule(name, 0..=4096).first_round(1).into_iter();
            trials.unique_by(|trial| format!("{} {} {}", trial.datatype, trial.creation, trial.synchronization)).count()
        };
        assert_eq!(["put_bw", "put_bibw", "cas_latency"].map(variants), [3 * 3 * 6, 3 * 3 * 2, 2 * 3 * 6]);
    }

    #[test]
    fn random_trials_have_every_root_and_follow_from_the_seed() {
        let draw = |name, seed| schedule(name, 0..=4096).random_trials(seed).take(100).collect_vec();
        let roots = |name| draw(name, 1).iter().map(|trial| trial.root.to_string()).sorted().dedup().join(" ");
        assert_eq!(["bcast", "igather", "allreduce"].map(roots), ["0 1 2 rotate", "0 1 2 rotate", "0"]);
        assert_eq!(draw("ireduce", 1), draw("ireduce", 1));
        assert_ne!(draw("ireduce", 1), draw("ireduce", 2));
    }

    #[test]
    fn every_trial_is_in_the_range_and_reads_back_from_its_text() {
        let ranges = [0..=0, 5..=7, 3..=9, 1000..=1 << 20];
        for (info, sizes) in workloads().filter(|info| info.family != BenchmarkFamily::Pt2pt).cartesian_product(ranges)
        {
            let schedule = schedule(info.name, sizes.clone());
            for trial in schedule.first_round(7).into_iter().chain(schedule.random_trials(7).take(50)) {
                assert!(sizes.contains(&trial.size) || !matches!(info.sizes, Sizes::UpTo(_)), "{trial}");
                assert_eq!(trial.to_string().parse(), Ok(trial));
            }
        }
    }
}

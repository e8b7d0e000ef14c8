//! Decides which pairs of a matrix are slow compared with the typical values of their class of pairs, and whether a
//! single rank is the cause.
//!
//! Waiting for a CPU may have worsened both a pair's value and the typical value. A pair is slow or typical only if
//! that holds however much of the recorded wait was really lost. Otherwise it is inconclusive.

use std::collections::{BTreeMap, BTreeSet};

use super::{Matrix, MatrixCell, PairClassTypical, PairValues, PairVerdict, SlowRank, without_cpu_wait};
use crate::benchmark::Benchmark;

/// A latency is slow only if it is at least this many microseconds above the typical one. Smaller differences are
/// normal between the cores of one socket.
const MIN_EXTRA_LATENCY_US: f64 = 1.0;
/// A pair that is more than this many times slower than the 10th percentile of its class does not count as typical.
const TYPICAL_CUTOFF_FACTOR: f64 = 3.0;
/// Typical values are not worth measuring again if waiting for a CPU explains at most this percentage of their time.
const NEGLIGIBLE_WAIT_PERCENT: u8 = 10;

impl Matrix {
    /// Computes the typical latency and bandwidth of each class of pairs.
    pub fn compute_typical_values(&mut self) {
        let mut classes = BTreeMap::<_, Vec<_>>::new();
        for values in self.cells.iter().filter_map(|cell| cell.values.as_ref()) {
            classes.entry(&values.pair_class).or_default().push(values);
        }
        let classes = classes.into_iter().map(|(class, pairs)| PairClassTypical {
            pair_class: class.clone(),
            pairs: pairs.len(),
            latency_us: typical_time(pairs.iter().map(|values| values.latency_us).collect()),
            bw_mb_s: typical_time(pairs.iter().map(|values| values.worst(Benchmark::Bw).recip()).collect()).recip(),
            cpu_wait_percent: [Benchmark::Latency, Benchmark::Bw].map(|benchmark| median_cpu_wait(&pairs, benchmark)),
        });
        self.typical_values = classes.collect();
    }

    /// Marks every measured pair as unjudged. Use it for a matrix that ended early, because one slow measurement does
    /// not prove that a pair is slow.
    pub fn clear_verdicts(&mut self) {
        (self.typical_values, self.slow_ranks) = Default::default();
        for cell in self.cells.iter_mut().filter(|cell| cell.values.is_some()) {
            cell.verdict = PairVerdict::Unjudged;
        }
    }

    /// Sets the verdict of every measured pair from the current typical values, and finds the slow ranks.
    pub fn assign_verdicts(&mut self) {
        for index in 0..self.cells.len() {
            let Some(values) = &self.cells[index].values else { continue };
            let verdicts = PairValues::RESULTS.map(|(benchmark, direction)| self.judge(values, benchmark, direction));
            let worst = [PairVerdict::Slow, PairVerdict::Inconclusive].into_iter().find(|bad| verdicts.contains(bad));
            self.cells[index].verdict = worst.unwrap_or(verdicts[0]);
        }
        self.slow_ranks.clear();
        // Take the rank with the most slow pairs first. Its pairs then no longer count, so that its partners are not
        // blamed for them.
        let slowest = |counts: Vec<_>| (0..).zip(&counts).filter_map(as_slow_rank).max_by_key(|slow| slow.slow_with);
        while let Some(slow) = slowest(self.partner_counts()) {
            self.slow_ranks.push(slow);
        }
    }

    /// Returns whether one of the pair's ranks is a slow rank.
    pub fn has_slow_rank(&self, cell: &MatrixCell) -> bool {
        self.slow_ranks.iter().any(|slow| cell.ranks.contains(&slow.rank))
    }

    /// Returns the typical values of a pair's class, or `None` if no other pair is in that class.
    pub fn typical_for(&self, values: &PairValues) -> Option<&PairClassTypical> {
        self.typical_values.iter().find(|typical| typical.pair_class == values.pair_class && typical.pairs > 1)
    }

    /// Returns the verdict on one result of a pair.
    pub fn judge(&self, values: &PairValues, benchmark: Benchmark, direction: usize) -> PairVerdict {
        let Some(typical) = self.typical_for(values) else { return PairVerdict::Unjudged };
        if self.is_worse(benchmark, values.without_cpu_wait(benchmark, direction), typical.value(benchmark)) {
            PairVerdict::Slow
        } else if self.is_worse(benchmark, values.value(benchmark, direction), typical.without_cpu_wait(benchmark)) {
            PairVerdict::Inconclusive
        } else {
            PairVerdict::Typical
        }
    }

    /// Returns whether one result of a pair is slow as measured, whether or not waiting for a CPU can explain it.
    pub fn result_looks_slow(&self, values: &PairValues, benchmark: Benchmark, direction: usize) -> bool {
        let value = values.value(benchmark, direction);
        self.typical_for(values).is_some_and(|typical| self.is_worse(benchmark, value, typical.value(benchmark)))
    }

    /// Returns whether any result of a pair [looks slow](Self::result_looks_slow).
    pub fn looks_slow(&self, cell: &MatrixCell) -> bool {
        let mut results = cell.values.iter().flat_map(|values| PairValues::RESULTS.map(|result| (values, result)));
        results.any(|(values, (benchmark, direction))| self.result_looks_slow(values, benchmark, direction))
    }

    /// Returns the pairs of the classes whose typical values may be noticeably worse because ranks waited for a CPU.
    pub fn pairs_with_delayed_typical_values(&self) -> Vec<[usize; 2]> {
        let is_delayed = |cell: &&MatrixCell| {
            let typical = cell.values.as_ref().and_then(|values| self.typical_for(values));
            typical.is_some_and(|typical| typical.cpu_wait_percent.iter().any(|&wait| wait > NEGLIGIBLE_WAIT_PERCENT))
        };
        self.cells.iter().filter(is_delayed).map(|cell| cell.ranks).collect()
    }

    /// Returns whether `value` is worse than `reference` by more than the threshold.
    fn is_worse(&self, benchmark: Benchmark, value: f64, reference: f64) -> bool {
        let factor = 1.0 + self.threshold_percent / 100.0;
        match benchmark.is_latency() {
            true => value > (reference * factor).max(reference + MIN_EXTRA_LATENCY_US),
            false => value * factor < reference,
        }
    }

    /// Returns `[slow partners, all partners]`, indexed by rank and then by class. It counts the pairs that were
    /// judged, except those of the slow ranks. An inconclusive pair counts as not slow.
    fn partner_counts(&self) -> Vec<Vec<[usize; 2]>> {
        let mut counts = vec![vec![[0; 2]; self.typical_values.len()]; self.ranks.len()];
        let is_slow_rank =
            Vec::from_iter((0..counts.len()).map(|rank| self.slow_ranks.iter().any(|slow| slow.rank == rank)));
        let judged = self.cells.iter().filter(|cell| cell.values.is_some() && cell.verdict != PairVerdict::Unjudged);
        for cell in judged.filter(|cell| !cell.ranks.iter().any(|&rank| is_slow_rank[rank])) {
            let own = cell.values.as_ref().map(|values| &values.pair_class);
            let Some(class) = self.typical_values.iter().position(|typical| Some(&typical.pair_class) == own) else {
                continue;
            };
            for rank in cell.ranks {
                counts[rank][class][0] += usize::from(cell.verdict == PairVerdict::Slow);
                counts[rank][class][1] += 1;
            }
        }
        counts
    }

    /// Returns the ranks that failed with every partner while other pairs worked. The set is empty for an incomplete
    /// matrix.
    pub fn unreachable_ranks(&self) -> BTreeSet<usize> {
        let ends = |has_figures| {
            self.cells.iter().filter(move |cell| cell.values.is_some() == has_figures).flat_map(|cell| cell.ranks)
        };
        let reached: BTreeSet<_> = ends(true).collect();
        ends(false).filter(|rank| !reached.is_empty() && !reached.contains(rank) && self.complete).collect()
    }
}

impl PairClassTypical {
    /// Returns the typical latency or bandwidth.
    pub fn value(&self, benchmark: Benchmark) -> f64 {
        if benchmark.is_latency() { self.latency_us } else { self.bw_mb_s }
    }

    /// Returns the best that the typical value could have been if the ranks had never waited for a CPU.
    fn without_cpu_wait(&self, benchmark: Benchmark) -> f64 {
        without_cpu_wait(benchmark, self.value(benchmark), self.cpu_wait_percent[usize::from(!benchmark.is_latency())])
    }
}

/// Returns the lower median of the pairs' waits for a CPU. For the bandwidth, a pair's slower direction counts.
fn median_cpu_wait(pairs: &[&PairValues], benchmark: Benchmark) -> u8 {
    let wait = |values: &&PairValues| values.cpu_wait(benchmark, usize::from(values.bw_mb_s[1] < values.bw_mb_s[0]));
    *Vec::from_iter(pairs.iter().map(wait)).select_nth_unstable((pairs.len() - 1) / 2).1
}

/// Returns the lower median of the times, leaving out those far above the 10th percentile. This keeps a few slow ranks
/// from setting the typical values even when most pairs include one of them.
fn typical_time(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    let near = times.partition_point(|&time| time <= TYPICAL_CUTOFF_FACTOR * times[times.len() / 10]);
    times[near.saturating_sub(1) / 2]
}

/// Returns the rank as a slow rank if it is slow with at least three quarters of its partners, and with at least three
/// (two, if it has only two). Only classes in which it has a slow pair are counted, because a bad NIC does not affect
/// intra-node pairs.
fn as_slow_rank((rank, classes): (usize, &Vec<[usize; 2]>)) -> Option<SlowRank> {
    let sum = |field: usize| classes.iter().filter(|class| class[0] > 0).map(|class| class[field]).sum::<usize>();
    let (slow_with, partners, all) = (sum(0), sum(1), classes.iter().map(|class| class[1]).sum::<usize>());
    (slow_with >= all.clamp(2, 3) && 4 * slow_with >= 3 * partners).then_some(SlowRank { rank, slow_with, partners })
}

//! Decides which pairs of a matrix are slow compared with their class, and whether a single rank is the cause.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::{Cell, Figures, Matrix, SlowRank, Usual, Verdict};
use crate::benchmark::Benchmark;

/// A latency is slow only if it is at least this many microseconds above the baseline. Cores of one socket differ by
/// less.
const LEAST_DELAY: f64 = 1.0;
/// A pair that is more than this many times slower than the 10th percentile of its class is left out of the baseline.
const FAR_BEHIND: f64 = 3.0;

impl Matrix {
    /// Computes the typical latency and bandwidth of each class of pairs.
    pub fn calibrate(&mut self) {
        let mut kinds = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
        for figures in self.cells.iter().filter_map(|cell| cell.figures.as_ref()) {
            kinds
                .entry(&figures.kind)
                .or_default()
                .extend([(figures.latency_us, figures.worst(Benchmark::Bw).recip())]);
        }
        let kinds = kinds.into_iter().map(|(kind, (latencies, paces))| Usual {
            kind: kind.clone(),
            pairs: latencies.len(),
            latency_us: usual(latencies),
            bw_mb_s: usual(paces).recip(),
        });
        self.kinds = kinds.collect();
    }

    /// Marks every measured pair as unjudged. Use it for a matrix that ended early, because one slow measurement does
    /// not prove that a pair is slow.
    pub fn withhold_judgement(&mut self) {
        (self.kinds, self.slow_ranks) = Default::default();
        self.cells.iter_mut().filter(|cell| cell.figures.is_some()).for_each(|cell| cell.verdict = Verdict::Unjudged);
    }

    /// Sets the verdict of every measured pair from the current baselines, and finds the slow ranks.
    pub fn judge(&mut self) {
        for index in 0..self.cells.len() {
            let Some(figures) = &self.cells[index].figures else { continue };
            self.cells[index].verdict = match self.usual(figures) {
                None => Verdict::Unjudged,
                Some(_)
                    if [Benchmark::Latency, Benchmark::Bw]
                        .iter()
                        .any(|&kind| self.is_slow(figures, kind, figures.worst(kind))) =>
                {
                    Verdict::Slow
                }
                Some(_) => Verdict::Usual,
            };
        }
        self.slow_ranks.clear();
        let mut standings = self.standings();
        // Once a rank is found to be slow, its pairs are removed from its partners' counts.
        while let Some(slow) = (0..).zip(&standings).filter_map(blame).max_by_key(|slow| slow.slow_with) {
            for (cell, kind) in
                self.judged().filter(|(cell, _)| cell.ranks.contains(&slow.rank) && !self.is_explained(cell))
            {
                for rank in cell.ranks {
                    let [slow_with, partners] = &mut standings[rank][kind];
                    (*slow_with, *partners) = (*slow_with - usize::from(cell.verdict == Verdict::Slow), *partners - 1);
                }
            }
            self.slow_ranks.push(slow);
        }
    }

    /// Returns whether one of the pair's ranks is a slow rank.
    pub(crate) fn is_explained(&self, cell: &Cell) -> bool {
        self.slow_ranks.iter().any(|slow| cell.ranks.contains(&slow.rank))
    }

    /// Returns the baseline of a pair's class, or `None` if no other pair is in that class.
    pub(crate) fn usual(&self, figures: &Figures) -> Option<&Usual> {
        self.kinds.iter().find(|usual| usual.kind == figures.kind && usual.pairs > 1)
    }

    /// Returns whether `value` is worse than the baseline of the pair's class by more than the threshold.
    pub(crate) fn is_slow(&self, figures: &Figures, kind: Benchmark, value: f64) -> bool {
        let factor = 1.0 + self.threshold_percent / 100.0;
        self.usual(figures).is_some_and(|usual| match kind.is_time() {
            true => value > (usual.latency_us * factor).max(usual.latency_us + LEAST_DELAY),
            false => value * factor < usual.bw_mb_s,
        })
    }

    /// Returns each cell that was judged typical or slow, with the index of its class.
    fn judged(&self) -> impl Iterator<Item = (&Cell, usize)> {
        let judged = self.cells.iter().filter(|cell| matches!(cell.verdict, Verdict::Usual | Verdict::Slow));
        judged.filter_map(|cell| {
            let kind = &cell.figures.as_ref()?.kind;
            Some((cell, self.kinds.iter().position(|usual| usual.kind == *kind)?))
        })
    }

    /// Returns `[slow partners, all partners]`, indexed by rank and then by class.
    fn standings(&self) -> Vec<Vec<[usize; 2]>> {
        let mut standings = vec![vec![[0; 2]; self.kinds.len()]; self.ranks.len()];
        for ((cell, kind), end) in self.judged().cartesian_product([0, 1]) {
            let [slow_with, partners] = &mut standings[cell.ranks[end]][kind];
            (*slow_with, *partners) = (*slow_with + usize::from(cell.verdict == Verdict::Slow), *partners + 1);
        }
        standings
    }

    /// Returns the ranks that failed with every partner while other pairs worked. The set is empty for an incomplete
    /// matrix.
    pub(crate) fn cut_off(&self) -> BTreeSet<usize> {
        let ends = |has_figures| {
            self.cells.iter().filter(move |cell| cell.figures.is_some() == has_figures).flat_map(|cell| cell.ranks)
        };
        let reached: BTreeSet<_> = ends(true).collect();
        ends(false).filter(|rank| !reached.is_empty() && !reached.contains(rank) && self.complete).collect()
    }
}

/// Returns the lower median of the times, leaving out those far above the 10th percentile. This keeps a few slow ranks
/// from setting the baseline even when most pairs include one of them.
fn usual(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    let near = times.partition_point(|&time| time <= FAR_BEHIND * times[times.len() / 10]);
    times[near.saturating_sub(1) / 2]
}

/// Returns the rank as a slow rank if it is slow with at least three quarters of its partners, and with at least three
/// (two, if it has only two). Only classes in which it has a slow pair are counted, because a bad NIC does not affect
/// intra-node pairs.
fn blame((rank, kinds): (usize, &Vec<[usize; 2]>)) -> Option<SlowRank> {
    let sum = |field: usize| kinds.iter().filter(|kind| kind[0] > 0).map(|kind| kind[field]).sum::<usize>();
    let (slow_with, partners, all) = (sum(0), sum(1), kinds.iter().map(|kind| kind[1]).sum::<usize>());
    (slow_with >= all.clamp(2, 3) && 4 * slow_with >= 3 * partners).then_some(SlowRank { rank, slow_with, partners })
}

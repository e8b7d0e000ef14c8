//! Which pairs are slow for their kind, and whether one rank is to blame.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::{Cell, Figures, Matrix, SlowRank, Usual, Verdict};
use crate::benchmark::Benchmark;

/// A latency is slow only if it is this many microseconds above the usual. Cores of one socket differ by less.
const LEAST_DELAY: f64 = 1.0;
/// How many times slower than the best tenth a pair has to be to have no say in what is usual.
const FAR_BEHIND: f64 = 3.0;

impl Matrix {
    /// Works out what is usual for each kind of pair.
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

    /// For a matrix that was cut short: a pair that was slow once may not be slow.
    pub fn withhold_judgement(&mut self) {
        (self.kinds, self.slow_ranks) = Default::default();
        self.cells.iter_mut().filter(|cell| cell.figures.is_some()).for_each(|cell| cell.verdict = Verdict::Unjudged);
    }

    /// Gives each cell that has figures its verdict, and finds the slow ranks.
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
        // Once a rank is blamed, its pairs say nothing about its partners.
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

    /// Whether a slow rank is one of the pair.
    pub(crate) fn is_explained(&self, cell: &Cell) -> bool {
        self.slow_ranks.iter().any(|slow| cell.ranks.contains(&slow.rank))
    }

    /// What is usual for the kind of a pair, if there are others of it.
    pub(crate) fn usual(&self, figures: &Figures) -> Option<&Usual> {
        self.kinds.iter().find(|usual| usual.kind == figures.kind && usual.pairs > 1)
    }

    /// Whether `value` is beyond the threshold for such a pair.
    pub(crate) fn is_slow(&self, figures: &Figures, kind: Benchmark, value: f64) -> bool {
        let factor = 1.0 + self.threshold_percent / 100.0;
        self.usual(figures).is_some_and(|usual| match kind.is_time() {
            true => value > (usual.latency_us * factor).max(usual.latency_us + LEAST_DELAY),
            false => value * factor < usual.bw_mb_s,
        })
    }

    /// Each cell that has a verdict on its speed, with the number of its kind.
    fn judged(&self) -> impl Iterator<Item = (&Cell, usize)> {
        let judged = self.cells.iter().filter(|cell| matches!(cell.verdict, Verdict::Usual | Verdict::Slow));
        judged.filter_map(|cell| {
            let kind = &cell.figures.as_ref()?.kind;
            Some((cell, self.kinds.iter().position(|usual| usual.kind == *kind)?))
        })
    }

    /// By rank and kind: how many partners it is slow with, and how many it has.
    fn standings(&self) -> Vec<Vec<[usize; 2]>> {
        let mut standings = vec![vec![[0; 2]; self.kinds.len()]; self.ranks.len()];
        for ((cell, kind), end) in self.judged().cartesian_product([0, 1]) {
            let [slow_with, partners] = &mut standings[cell.ranks[end]][kind];
            (*slow_with, *partners) = (*slow_with + usize::from(cell.verdict == Verdict::Slow), *partners + 1);
        }
        standings
    }

    /// The ranks that could be measured with no other, though others could with one another.
    pub(crate) fn cut_off(&self) -> BTreeSet<usize> {
        let ends = |has_figures| {
            self.cells.iter().filter(move |cell| cell.figures.is_some() == has_figures).flat_map(|cell| cell.ranks)
        };
        let reached: BTreeSet<_> = ends(true).collect();
        ends(false).filter(|rank| !reached.is_empty() && !reached.contains(rank) && self.complete).collect()
    }
}

/// The median, or of two in the middle the better, without those that are far behind the best tenth. So a few slow
/// ranks do not set the standard, though most pairs have one of them.
fn usual(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    let near = times.partition_point(|&time| time <= FAR_BEHIND * times[times.len() / 10]);
    times[near.saturating_sub(1) / 2]
}

/// Three quarters of its partners, of the kinds in which it is slow at all: a bad adapter spares a node's own pairs.
fn blame((rank, kinds): (usize, &Vec<[usize; 2]>)) -> Option<SlowRank> {
    let sum = |field: usize| kinds.iter().filter(|kind| kind[0] > 0).map(|kind| kind[field]).sum::<usize>();
    let (slow_with, partners, all) = (sum(0), sum(1), kinds.iter().map(|kind| kind[1]).sum::<usize>());
    (slow_with >= all.clamp(2, 3) && 4 * slow_with >= 3 * partners).then_some(SlowRank { rank, slow_with, partners })
}

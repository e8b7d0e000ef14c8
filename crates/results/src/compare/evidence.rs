//! What the repeats of the two sides say at one size.
//!
//! It works on slowness: the logarithm of a time, or minus that of a rate. Noise is a share of the
//! figure, so there it has the same spread whatever the figure.

use itertools::Itertools;
use statrs::statistics::Statistics;

use crate::benchmark::Benchmark;
use crate::series::{Sample, median};

/// The standard deviation of a normal distribution, as a multiple of its median absolute deviation.
pub(super) const DEVIATION_PER_MAD: f64 = 1.4826;

/// The evidence on one result.
pub(super) struct Curve<'a> {
    pub(super) kind: Benchmark,
    /// The buffers and the transport.
    pub(super) path: (&'a str, Option<&'a str>),
    /// In ascending order. None where a side has no figure.
    pub(super) sizes: Vec<Option<Evidence>>,
}

#[derive(Clone, Copy)]
pub(super) struct Evidence {
    pub(super) slower: Shift,
    pub(super) faster: Shift,
    /// That of the base, and that of the new side.
    pub(super) sides: [Spread; 2],
}

/// The least change of slowness in one direction that rounding leaves possible.
#[derive(Clone, Copy)]
pub(super) struct Shift {
    pub(super) of_means: f64,
    pub(super) of_medians: f64,
    /// Of the means without the fastest and the slowest quarter of each side's runs.
    pub(super) of_trimmed_means: f64,
    /// From the median of the faster side, the shift that more than half of the other side's runs reach.
    pub(super) of_majority: f64,
    /// From the run of one side to the nearest of the other.
    pub(super) gap: f64,
    /// From a side's median to that run, for the side where it is further. No outlier behind it counts.
    pub(super) spread: f64,
}

/// How much the runs of one side differ.
#[derive(Clone, Copy)]
pub(super) struct Spread {
    pub(super) runs: usize,
    /// 0 for one run.
    pub(super) variance: f64,
    /// The standard deviation as the median absolute deviation gives it, which one outlier does not raise.
    pub(super) robust_deviation: f64,
}

impl Curve<'_> {
    /// A threshold that is a share of the base's figure, as a shift to the slower side and one to the faster side.
    pub(super) fn bounds(&self, threshold: f64) -> (f64, f64) {
        let (rise, fall) = (threshold.ln_1p(), -(-threshold.min(1.0)).ln_1p());
        if self.kind.is_time() { (rise, fall) } else { (fall, rise) }
    }
}

impl Evidence {
    /// None if a side has no figure.
    pub(super) fn of(kind: Benchmark, base: &[Sample], new: &[Sample]) -> Option<Self> {
        let sign = if kind.is_time() { 1.0 } else { -1.0 };
        // In ascending order. `lean` moves each figure to the slow (1) or fast (-1) end of what it was rounded from.
        let slowness = |samples: &[Sample], lean: f64| -> Vec<f64> {
            let moved = |sample: &Sample| (sample.point.value + sign * lean * sample.slack).max(sample.slack / 2.0);
            samples.iter().map(|sample| sign * moved(sample).ln()).sorted_by(f64::total_cmp).collect()
        };
        let shift = |from, to| Shift::between(&slowness(from, 1.0), &slowness(to, -1.0));
        let (slower, faster) = (shift(base, new)?, shift(new, base)?);
        let spread = |samples: &[Sample]| {
            let values = || samples.iter().map(|sample| sample.point.value);
            // A last digit that flips is rounding, which the shifts allow for already.
            if Statistics::max(values()) - Statistics::min(values()) < 2.5 * samples[0].slack {
                return Some(Spread { runs: samples.len(), variance: 0.0, robust_deviation: 0.0 });
            }
            let slowness = slowness(samples, 0.0);
            let middle = median(slowness.iter().copied())?;
            let robust_deviation = DEVIATION_PER_MAD * median(slowness.iter().map(|each| (each - middle).abs()))?;
            Some(Spread { runs: samples.len(), variance: slowness.variance(), robust_deviation })
        };
        Some(Self { slower, faster, sides: [spread(base)?, spread(new)?] })
    }

    /// Whether a side has more than one run.
    pub(super) fn has_repeats(&self) -> bool {
        self.sides.iter().any(|side| side.runs > 1)
    }
}

impl Shift {
    /// Both lists ascend. None if one is empty.
    fn between(from: &[f64], to: &[f64]) -> Option<Self> {
        let (before, after) = (median(from.iter().copied())?, median(to.iter().copied())?);
        let (slowest, fastest) = (from[from.len() - 1], to[0]);
        let trimmed_mean = |all: &[f64]| {
            let trimmed = (all.len() + 1) / 4;
            all[trimmed..all.len() - trimmed].mean()
        };
        Some(Self {
            of_means: to.mean() - from.mean(),
            of_medians: after - before,
            of_trimmed_means: trimmed_mean(to) - trimmed_mean(from),
            of_majority: to[(to.len() - 1) / 2] - before,
            gap: fastest - slowest,
            spread: f64::max(slowest - before, after - fastest),
        })
    }
}

//! Whether the repeats of a size show a change.
//!
//! It works on slowness: the logarithm of a time, or minus that of a rate. Noise is a share of the
//! figure, so there it has the same spread whatever the figure.

use statrs::distribution::{ContinuousCDF, StudentsT};
use statrs::statistics::Statistics;

use super::Verdict;
use crate::benchmark::Benchmark;
use crate::series::{Sample, median};

/// The chance of a false alarm that all sizes of a comparison share.
const FALSE_ALARM: f64 = 0.05;
/// The doubt that may remain of a change's being beyond the threshold. Without this second test, a
/// drift below the threshold would be significant, and noise would lift some size over it.
const DOUBT_OF_SIZE: f64 = 0.01;
/// The level of the tests that raise no alarm: widening a band, and calling a size ok.
const LENIENT: f64 = 0.05;

/// How many times their usual spread two sides have to be apart to need no test.
const FAR: f64 = 10.0;

/// What the repeats of one size say.
#[derive(Clone, Copy)]
pub(super) struct Evidence {
    slower: Shift,
    faster: Shift,
    /// The standard error of a shift and its degrees of freedom, if a side has repeats.
    noise: Option<(f64, f64)>,
}

/// The least change of slowness in one direction that rounding leaves possible.
#[derive(Clone, Copy)]
struct Shift {
    of_means: f64,
    of_medians: f64,
    /// From the run of one side to the nearest of the other.
    gap: f64,
    /// From a side's median to that run, for the side where it is further. No outlier behind it counts.
    spread: f64,
}

#[derive(Clone, Copy)]
pub(super) struct Rule {
    /// As a share of the base's figure.
    pub(super) threshold: f64,
    /// The sizes with repeats in the whole comparison.
    pub(super) tests: usize,
}

impl Evidence {
    /// None if a side has no figure.
    pub(super) fn of(kind: Benchmark, base: &[Sample], new: &[Sample]) -> Option<Self> {
        let sign = if kind.is_time() { 1.0 } else { -1.0 };
        // `lean` moves each figure to the slow (1) or fast (-1) end of what it was rounded from.
        let slowness = |samples: &[Sample], lean: f64| -> Vec<f64> {
            let moved = |sample: &Sample| (sample.point.value + sign * lean * sample.slack).max(sample.slack / 2.0);
            samples.iter().map(|sample| sign * moved(sample).ln()).collect()
        };
        let shift = |from, to| {
            let (from, to) = (slowness(from, 1.0), slowness(to, -1.0));
            let (before, after) = (median(from.iter().copied())?, median(to.iter().copied())?);
            let (slowest, fastest) = (Statistics::max(&from), Statistics::min(&to));
            let (gap, spread) = (fastest - slowest, f64::max(slowest - before, after - fastest));
            Some(Shift { of_means: to.mean() - from.mean(), of_medians: after - before, gap, spread })
        };
        let (slower, faster) = (shift(base, new)?, shift(new, base)?);
        let spread = |samples: &[Sample]| {
            let values = || samples.iter().map(|sample| sample.point.value);
            // A last digit that flips is rounding, which the shifts allow for already.
            let flips = Statistics::max(values()) - Statistics::min(values()) < 2.5 * samples[0].slack;
            (if flips { 0.0 } else { slowness(samples, 0.0).variance() }, samples.len() as f64)
        };
        Some(Self { slower, faster, noise: noise(spread(base), spread(new)) })
    }

    pub(super) fn has_repeats(&self) -> bool {
        self.noise.is_some()
    }

    /// The one-sided p-value of a shift that exceeds a bound by `excess`. Without noise it is 0 or 1.
    fn doubt(&self, excess: f64) -> f64 {
        let test = self
            .noise
            .filter(|&(error, _)| error > 0.0)
            .and_then(|(error, freedom)| Some(StudentsT::new(0.0, 1.0, freedom).ok()?.sf(excess / error)));
        test.unwrap_or(if excess > 0.0 { 0.0 } else { 1.0 })
    }
}

/// Welch's standard error and degrees of freedom, from each side's variance and count. A lone run is
/// taken to be as noisy as the other side's.
fn noise(first: (f64, f64), second: (f64, f64)) -> Option<(f64, f64)> {
    match [first, second] {
        [(_, 1.0), (_, 1.0)] => None,
        [(_, 1.0), (variance, count)] | [(variance, count), (_, 1.0)] => {
            Some(((variance * (1.0 + 1.0 / count)).sqrt(), count - 1.0))
        }
        sides => {
            let total: f64 = sides.iter().map(|(variance, count)| variance / count).sum();
            let parts: f64 = sides.iter().map(|(variance, count)| (variance / count).powi(2) / (count - 1.0)).sum();
            Some((total.sqrt(), total.powi(2) / parts))
        }
    }
}

impl Rule {
    /// The verdict on each of a series' sizes, in order, where there is evidence.
    pub(super) fn judge(self, kind: Benchmark, sizes: &[Option<Evidence>]) -> Vec<Option<Verdict>> {
        let (rise, fall) = (self.threshold.ln_1p(), -(-self.threshold.min(1.0)).ln_1p());
        let (worse, better) = if kind.is_time() { (rise, fall) } else { (fall, rise) };
        let slower = self.changed(sizes, worse, |evidence| evidence.slower);
        let faster = self.changed(sizes, better, |evidence| evidence.faster);
        let verdict = |index: usize, evidence: Evidence| match evidence.slower {
            _ if slower[index] => Verdict::Regression,
            _ if faster[index] => Verdict::Improvement,
            _ if !evidence.has_repeats() || worse.is_infinite() => Verdict::Ok,
            shift
                if shift.of_medians > worse
                    || evidence.doubt(2.0 * worse - shift.of_means + f64::EPSILON) > LENIENT =>
            {
                Verdict::Inconclusive
            }
            _ => Verdict::Ok,
        };
        sizes.iter().enumerate().map(|(index, evidence)| Some(verdict(index, (*evidence)?))).collect()
    }

    /// Which sizes have moved beyond `bound`: one that proves it, and its neighbours that are likely to have.
    fn changed(self, sizes: &[Option<Evidence>], bound: f64, shift: fn(&Evidence) -> Shift) -> Vec<bool> {
        // A t-test sees little through two runs a side, and one outlier blinds it. The other sizes show what
        // spread is usual, so a gap far beyond that is proof too.
        let usual = median(sizes.iter().flatten().map(|evidence| shift(evidence).spread)).unwrap_or_default();
        let is_far = |evidence: &Evidence| shift(evidence).gap - bound > FAR * usual.max(shift(evidence).spread);
        let is_likely = |evidence: &Option<Evidence>| {
            evidence.is_some_and(|evidence| {
                let Shift { of_means, of_medians, gap, .. } = shift(&evidence);
                gap > bound || (of_medians > bound && evidence.doubt(of_means) < LENIENT)
            })
        };
        let proves = |evidence: &Evidence| {
            let change = shift(evidence).of_means;
            let is_significant = evidence.doubt(change) < FALSE_ALARM / self.tests.max(1) as f64;
            is_far(evidence) || (is_significant && evidence.doubt(change - bound) < DOUBT_OF_SIZE)
        };
        let stretches = sizes.chunk_by(|first, second| is_likely(first) && is_likely(second));
        stretches
            .flat_map(|stretch| vec![is_likely(&stretch[0]) && stretch.iter().flatten().any(proves); stretch.len()])
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn welch_agrees_with_a_worked_example() {
        // Variances of 4 and 9 from 5 and 10 runs: 0.8 + 0.9 = 1.7, and 1.7^2 / (0.16 + 0.09) = 11.56.
        let (error, freedom) = noise((4.0, 5.0), (9.0, 10.0)).unwrap();
        assert!((error - 1.7_f64.sqrt()).abs() < 1e-12 && (freedom - 11.56).abs() < 1e-9);
        assert_eq!(noise((0.0, 1.0), (3.0, 3.0)), Some((2.0, 2.0)));
        assert_eq!(noise((0.0, 1.0), (0.0, 1.0)), None);
    }
}

//! The comparison rule for `--threshold`: a change counts if it exceeds the threshold and t-tests rule out noise.

use statrs::distribution::{ContinuousCDF, StudentsT};

use super::Verdict;
use super::default_rule::{SLOWER, far_outside};
use super::evidence::{Curve, Evidence, Shift};
use crate::series::median;

/// The probability of a false alarm in the whole comparison. It is divided among the sizes (Bonferroni correction).
const FALSE_ALARM: f64 = 0.05;
/// The significance level of the test that a change exceeds the threshold. Without this second test, a drift below the
/// threshold would be significant, and noise would lift some size above the threshold.
const DOUBT_OF_SIZE: f64 = 0.01;
/// The significance level of the tests that cannot raise an alarm: extending a changed size range, and calling a size
/// ok.
const LENIENT: f64 = 0.05;

/// If the gap between the sides exceeds the threshold by this multiple of their typical spread, no t-test is needed.
const FAR: f64 = 10.0;

#[derive(Clone, Copy)]
struct Rule {
    /// The threshold as a fraction of the baseline value.
    threshold: f64,
    /// The number of sizes with repeats in the whole comparison.
    tests: usize,
}

/// Returns the verdict on each size of each series, or `None` for a size at which a side has no value.
pub(super) fn judge(curves: &[Curve], threshold: f64) -> Vec<Vec<Option<Verdict>>> {
    let tests = curves.iter().flat_map(|curve| curve.sizes.iter().flatten()).filter(|size| size.has_repeats()).count();
    curves.iter().map(|curve| Rule { threshold, tests }.judge(curve)).collect()
}

impl Evidence {
    /// Returns the one-sided p-value of a shift that exceeds a bound by `excess`. Without noise it is 0 or 1.
    fn doubt(&self, excess: f64) -> f64 {
        let [base, new] = self.sides.map(|side| (side.variance, side.runs as f64));
        let test = noise(base, new)
            .filter(|&(error, _)| error > 0.0)
            .and_then(|(error, freedom)| Some(StudentsT::new(0.0, 1.0, freedom).ok()?.sf(excess / error)));
        test.unwrap_or(if excess > 0.0 { 0.0 } else { 1.0 })
    }
}

/// Returns Welch's standard error and degrees of freedom, given each side's variance and number of runs. A single run
/// is assumed to be as noisy as the runs of the other side.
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
    fn judge(self, curve: &Curve) -> Vec<Option<Verdict>> {
        let (sizes, (worse, better)) = (&curve.sizes, curve.bounds(self.threshold));
        let mut slower = self.changed(sizes, worse, |evidence| evidence.slower);
        // A test of the mean misses new runs that are all slow but by very different amounts, so check for those too.
        let (places, compared): (Vec<_>, Vec<_>) =
            sizes.iter().enumerate().filter_map(|(index, evidence)| Some((index, (*evidence)?))).unzip();
        for (index, evidence, is_far) in itertools::izip!(places, &compared, far_outside(&compared, SLOWER, 1.0)) {
            slower[index] |= is_far && evidence.slower.of_majority > worse;
        }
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

    /// Returns which sizes have shifted by more than `bound`. A range of consecutive sizes counts if all of them have
    /// probably shifted and at least one has shifted significantly.
    fn changed(self, sizes: &[Option<Evidence>], bound: f64, shift: fn(&Evidence) -> Shift) -> Vec<bool> {
        // A t-test has little power with two runs per side, and one outlier defeats it. The other sizes show the
        // typical spread, so a gap far beyond that spread also counts as significant.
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

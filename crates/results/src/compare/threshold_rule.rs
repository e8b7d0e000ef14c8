//! The verdicts with `--threshold`: a change counts if it is beyond that threshold and t-tests rule out noise.

use statrs::distribution::{ContinuousCDF, StudentsT};

use super::Verdict;
use super::default_rule::{SLOWER, far_outside};
use super::evidence::{Curve, Evidence, Shift};
use crate::series::median;

/// The chance of a false alarm that all sizes of a comparison share.
const FALSE_ALARM: f64 = 0.05;
/// The doubt that may remain of a change's being beyond the threshold. Without this second test, a
/// drift below the threshold would be significant, and noise would lift some size over it.
const DOUBT_OF_SIZE: f64 = 0.01;
/// The level of the tests that raise no alarm: widening a band, and calling a size ok.
const LENIENT: f64 = 0.05;

/// How many times their usual spread two sides have to be apart to need no test.
const FAR: f64 = 10.0;

#[derive(Clone, Copy)]
struct Rule {
    /// As a share of the base's figure.
    threshold: f64,
    /// The sizes with repeats in the whole comparison.
    tests: usize,
}

/// The verdict on each size of each curve, where there is evidence.
pub(super) fn judge(curves: &[Curve], threshold: f64) -> Vec<Vec<Option<Verdict>>> {
    let tests = curves.iter().flat_map(|curve| curve.sizes.iter().flatten()).filter(|size| size.has_repeats()).count();
    curves.iter().map(|curve| Rule { threshold, tests }.judge(curve)).collect()
}

impl Evidence {
    /// The one-sided p-value of a shift that exceeds a bound by `excess`. Without noise it is 0 or 1.
    fn doubt(&self, excess: f64) -> f64 {
        let [base, new] = self.sides.map(|side| (side.variance, side.runs as f64));
        let test = noise(base, new)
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
    fn judge(self, curve: &Curve) -> Vec<Option<Verdict>> {
        let (sizes, (worse, better)) = (&curve.sizes, curve.bounds(self.threshold));
        let mut slower = self.changed(sizes, worse, |evidence| evidence.slower);
        // New runs that are slow by very different amounts defeat every test of their mean.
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

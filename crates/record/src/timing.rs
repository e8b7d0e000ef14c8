//! Collects the iteration times of one message size, and summarizes them for the record.

use std::time::Duration;

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

/// The upper bound of the histogram in nanoseconds, about 13 days. Longer times are clamped in the histogram only.
const MAX_NANOSECONDS: u64 = 1 << 50;

/// Collects iteration times in a histogram, so that memory use does not grow with the number of iterations.
pub struct Samples {
    histogram: Histogram<u64>,
    total: u64,
    min: u64,
    max: u64,
}

/// Statistics of the times of whole iterations. The histogram and the standard deviation are approximate, and the other
/// fields are exact.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Timing {
    pub iterations: u64,
    pub total_ns: u64,
    pub min_ns: u64,
    pub max_ns: u64,
    pub stdev_ns: f64,
    /// Pairs of a time in nanoseconds (three significant digits) and its number of iterations, by ascending time.
    pub histogram: Vec<(u64, u64)>,
}

impl Default for Samples {
    fn default() -> Self {
        let histogram = Histogram::new_with_bounds(1, MAX_NANOSECONDS, 3).expect("valid bounds");
        Self { histogram, total: 0, min: u64::MAX, max: 0 }
    }
}

impl Samples {
    /// Adds the time of one iteration. A time of 0 counts as one nanosecond, which keeps bandwidths finite.
    #[inline]
    pub fn add(&mut self, time: Duration) {
        let nanoseconds = (time.as_nanos() as u64).max(1);
        self.histogram.saturating_record(nanoseconds);
        self.total += nanoseconds;
        self.min = self.min.min(nanoseconds);
        self.max = self.max.max(nanoseconds);
    }

    /// Returns the statistics of the iterations so far, or `None` if there were none.
    pub fn timing(&self) -> Option<Timing> {
        let middle = |nanoseconds| self.histogram.median_equivalent(nanoseconds).clamp(self.min, self.max);
        let buckets = self.histogram.iter_recorded();
        (!self.histogram.is_empty()).then(|| Timing {
            iterations: self.histogram.len(),
            total_ns: self.total,
            min_ns: self.min,
            max_ns: self.max,
            stdev_ns: (self.histogram.stdev() * 10.0).round() / 10.0,
            histogram: buckets.map(|bucket| (middle(bucket.value_iterated_to()), bucket.count_at_value())).collect(),
        })
    }
}

impl Timing {
    /// Returns the mean time of an iteration in nanoseconds.
    pub fn mean_ns(&self) -> f64 {
        self.total_ns as f64 / self.iterations as f64
    }

    /// Returns a percentile of the per-iteration results, where `to_value` converts nanoseconds into a result.
    ///
    /// As in OSU, percentile p of n results is the one at position floor(n p / 100) in ascending order, counted from 1.
    /// The 99th percentile of a bandwidth is therefore at the fast end.
    pub fn percentile(&self, percent: f64, to_value: impl Fn(f64) -> f64) -> f64 {
        let mut values: Vec<_> = self.histogram.iter().map(|&(time, count)| (to_value(time as f64), count)).collect();
        values.sort_by(|a, b| a.0.total_cmp(&b.0));
        // Adding 1e-6 keeps floating-point error from rounding 99.9% of 1000 down to 998.
        let position = (self.iterations as f64 * percent / 100.0 + 1e-6) as u64;
        let mut seen = 0_u64;
        let reached = values.into_iter().find(|(_, count)| {
            seen = seen.saturating_add(*count);
            seen >= position
        });
        reached.map_or(f64::NAN, |(value, _)| value)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn timing(times: impl IntoIterator<Item = u64>) -> Timing {
        let mut samples = Samples::default();
        times.into_iter().for_each(|time| samples.add(Duration::from_nanos(time)));
        samples.timing().unwrap()
    }

    #[test]
    fn percentiles_use_the_same_positions_as_osu() {
        let thousand = timing(1..=1000);
        let percentiles = [0.0, 50.0, 99.0, 99.9, 100.0].map(|percent| thousand.percentile(percent, |time| time));
        assert_eq!(percentiles, [1.0, 500.0, 990.0, 999.0, 1000.0]);
        // Of 20 rates, the 99th percentile is the 19th: the second fastest.
        assert_eq!(timing(1..=20).percentile(99.0, |time| 100.0 / time), 50.0);
    }

    #[test]
    fn nothing_measured_has_no_timing() {
        assert_eq!(Samples::default().timing(), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn the_summary_agrees_with_the_sorted_samples(
            mut times in prop::collection::vec(1_u64..10_000_000_000, 1..200),
            percent in 0_usize..=100,
        ) {
            let timing = timing(times.iter().copied());
            times.sort_unstable();
            prop_assert_eq!(timing.total_ns, times.iter().sum::<u64>());
            prop_assert_eq!((timing.min_ns, timing.max_ns), (times[0], times[times.len() - 1]));
            let exact = times[(times.len() * percent / 100).max(1) - 1] as f64;
            prop_assert!((timing.percentile(percent as f64, |time| time) / exact - 1.0).abs() < 1e-3);
        }
    }
}

//! Tests the false alarm and detection rates of the default comparison on simulated runs with a fixed seed.
//!
//! By default each side has five runs of 23 sizes, with 3% noise in each row. With `--nocapture` and `FERRY_TEST_SOAK`, the tests print the
//! rates that `docs/performance.md` quotes.

use std::env;
use std::f64::consts::TAU;
use std::sync::LazyLock;

use fastrand::Rng;

use crate::support::{compare, json, osu_table, sizes};

/// The number of comparisons behind each rate. Unless `FERRY_TEST_SOAK` is set, only the first tenth of them are made.
static TRIALS: LazyLock<usize> = LazyLock::new(|| if env::var_os("FERRY_TEST_SOAK").is_some() { 1000 } else { 100 });
const NOISE: f64 = 0.03;

#[derive(Clone, Copy)]
struct NoiseModel {
    runs: usize,
    /// The standard deviation of a random factor that all rows of one run share.
    drift: f64,
    /// The fraction by which every new run is slower at all sizes.
    shift: f64,
    /// The fraction by which every new run is slower at three neighboring sizes.
    slowdown: f64,
}

const STEADY: NoiseModel = NoiseModel { runs: 5, drift: 0.0, shift: 0.0, slowdown: 0.0 };

/// Draws from the standard normal distribution with the Box-Muller transform.
fn standard_normal(rng: &mut Rng) -> f64 {
    (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (TAU * rng.f64()).cos()
}

/// Returns the percentage of comparisons that find a regression. If three sizes were slowed, it must be at those.
fn regression_rate(name: &str, model: NoiseModel) -> f64 {
    let mut rng = Rng::with_seed(1);
    let found = (0..*TRIALS).filter(|trial| {
        let (is_time, first) = (trial % 2 == 0, rng.usize(..21));
        let mut run = |model: NoiseModel| {
            let drift = 1.0 + model.drift * standard_normal(&mut rng);
            let rows = sizes().enumerate().map(|(row, size)| {
                let slowdown = if (first..first + 3).contains(&row) { model.slowdown } else { 0.0 };
                let time = drift * (1.0 + model.shift) * (1.0 + slowdown) * (1.0 + NOISE * standard_normal(&mut rng));
                (size, if is_time { 100.0 * time } else { 100.0 / time })
            });
            osu_table(if is_time { "MPI Latency" } else { "MPI Bandwidth" }, rows)
        };
        let [base, new] = [NoiseModel { shift: 0.0, slowdown: 0.0, ..model }, model]
            .map(|model| (0..model.runs).map(|_| run(model)).collect::<String>());
        let comparison = compare(&base, &new);
        let is_found = |row: usize| json(&comparison)["results"][0]["rows"][row]["verdict"] == "regression";
        !comparison.passed() && (model.slowdown == 0.0 || (first..first + 3).any(is_found))
    });
    let percent = 100.0 * found.count() as f64 / *TRIALS as f64;
    println!("{name}: a regression in {percent}% of {} comparisons", *TRIALS);
    percent
}

#[test]
fn false_alarms_are_rare() {
    assert!(regression_rate("no change", STEADY) <= 5.0);
    assert!(regression_rate("each run drifts by 3%", NoiseModel { drift: 0.03, ..STEADY }) <= 5.0);
    assert!(regression_rate("all new runs are 3% slower", NoiseModel { shift: 0.03, ..STEADY }) <= 5.0);
}

#[test]
fn a_slowdown_of_a_fifth_over_three_sizes_is_found() {
    assert!(regression_rate("20% slower at three sizes", NoiseModel { slowdown: 0.2, ..STEADY }) >= 95.0);
    assert!(
        regression_rate("the same, and each run drifts", NoiseModel { slowdown: 0.2, drift: 0.03, ..STEADY }) >= 95.0
    );
}

#[test]
fn two_runs_a_side_find_a_large_slowdown() {
    let two = NoiseModel { runs: 2, drift: 0.03, ..STEADY };
    assert!(regression_rate("two runs a side that drift", two) <= 5.0);
    assert!(regression_rate("the same, twice as slow at three sizes", NoiseModel { slowdown: 1.0, ..two }) >= 95.0);
}

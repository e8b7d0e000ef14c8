//! Tests how often the criteria of `ferry baseline` pass good results and fail slow ones, on runs that were measured on
//! H200 machines. With `--nocapture` and `FERRY_TEST_SOAK`, it prints the rates that `docs/performance.md` quotes.

use std::env;

use fastrand::Rng;
use ferrybench_analysis::expect::Expectations;
use ferrybench_analysis::expect::baseline::Baseline;
use ferrybench_analysis::{Fact, ResultSet, ResultTable};
use itertools::Itertools;

use super::missed;
use crate::real_noise::{csv, data_set};
use crate::support::read;

const SLOWDOWN: f64 = 1.5;

/// Returns the results with `width` sizes of one case made slower, starting at the size with the index `first`.
fn slowed(results: &ResultSet, case: usize, first: usize, width: usize) -> ResultSet {
    let mut results = results.clone();
    let key = |table: &ResultTable| {
        (table.subject.clone(), table.buffers().to_owned(), table.fact(Fact::Transport).map(String::from))
    };
    let case = results.tables.iter().map(key).unique().nth(case).unwrap();
    for table in results.tables.iter_mut().filter(|table| key(table) == case) {
        let factor = SLOWDOWN.powf(table.subject.metric.cost_sign());
        table.points[first..first + width].iter_mut().for_each(|point| point.value *= factor);
    }
    results
}

/// Returns the percentages of sets of three other repeats that pass a baseline from `repeats` repeats, that fail it with
/// one result slower at all sizes, and that fail it with one result slower at three neighboring sizes.
fn rates(repeats: usize) -> [f64; 3] {
    let splits = if env::var_os("FERRY_TEST_SOAK").is_some() { 1000 } else { 20 };
    let all = read(csv(&data_set("repeats")));
    // Each round measured the four cases one after the other.
    let (mut rng, mut rounds) = (Rng::with_seed(1), all.tables.chunks(4).collect_vec());
    let results = |rounds: &[&[_]]| {
        let mut results = ResultSet::default();
        results.tables = rounds.concat();
        results
    };
    let (mut trials, mut lines) = (Vec::new(), 0);
    for _ in 0..splits {
        rng.shuffle(&mut rounds);
        let (base, new) = (results(&rounds[..repeats]), results(&rounds[repeats..repeats + 3]));
        let text = Baseline::new(base.clone()).unwrap().text;
        let criteria = Expectations::parse(&text).unwrap();
        let passes = |results: &ResultSet| criteria.check(results).unwrap().iter().all(|check| check.met);
        assert!(passes(&base));
        lines += criteria.check(&base).unwrap().len();
        let passed = passes(&new);
        for case in 0..4 {
            let in_band = slowed(&new, case, rng.usize(..=20), 3);
            trials.push([passed, !passes(&slowed(&new, case, 0, 23)), !passes(&in_band)]);
        }
    }
    let rates =
        [0, 1, 2].map(|at| 100.0 * trials.iter().filter(|trial| trial[at]).count() as f64 / trials.len() as f64);
    let ([pass, whole, band], lines) = (rates, lines / splits);
    println!(
        "from {repeats} repeats, {lines} lines: {pass}% pass; {whole}% fail if slower, {band}% if slower at three sizes"
    );
    rates
}

#[test]
fn a_baseline_from_twenty_repeats_passes_good_sets_and_fails_slow_ones() {
    let [pass, whole, band] = rates(20);
    assert!(pass >= 95.0 && whole == 100.0 && band == 100.0);
}

#[test]
fn a_baseline_from_few_repeats_does_so_too() {
    for repeats in [1, 3, 5, 10] {
        let [pass, whole, band] = rates(repeats);
        assert!(pass >= 95.0 && whole == 100.0 && band >= 90.0, "{repeats}");
    }
}

#[test]
fn a_baseline_from_default_suites_passes_the_other_suites_and_fails_one_with_pcie_loaded() {
    for (machine, count) in [("a", 4), ("b", 6)] {
        let suites = (1..=count).map(|number| data_set(&format!("{machine}{number}"))).collect_vec();
        let loaded = read(csv(&data_set(&format!("{machine}-loaded"))));
        for inputs in [1, 3] {
            let mut passed = Vec::new();
            for chosen in (0..count).combinations(inputs) {
                let runs = chosen.iter().flat_map(|&index| suites[index].clone()).collect_vec();
                let text = Baseline::new(read(csv(&runs))).unwrap().text;
                assert!(missed(&text, &loaded).iter().any(|line| line.starts_with("D H bw") && !line.contains("over")));
                let others = (0..count).filter(|index| !chosen.contains(index));
                passed.extend(others.map(|index| missed(&text, &read(csv(&suites[index]))).is_empty()));
            }
            let (good, all) = (passed.iter().filter(|&&passed| passed).count(), passed.len());
            println!("machine {machine}, from {inputs} of its default suites: {good} of {all} others pass");
            // On machine b, one suite has GPU results that are 1.4 times slower than in the other five.
            assert!(good >= if machine == "a" { all } else { all * 3 / 4 });
        }
    }
}

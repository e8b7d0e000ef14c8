//! Tests which metrics of a collective are compared, with what, and how pass criteria name them.

use std::slice;

use ferrybench_analysis::compare::Comparison;
use ferrybench_analysis::expect::Expectations;
use ferrybench_analysis::read::assign_ranks;
use ferrybench_record::{Record, Run};

use super::synthetic::{healthy, printed, run};
use super::{osu_log, record, with_wrong_data};
use crate::support::{self, compare, csv, fields, json, read, try_compare};

fn verdicts(base: &str, new: &str) -> Vec<String> {
    fields(&json(&compare(base, new))["results"], &["metric", "params", "verdict"])
}

fn check(line: &str, text: &str) -> Vec<(bool, String)> {
    let checks = Expectations::parse(line).unwrap().check(&read(text)).unwrap();
    checks.into_iter().map(|check| (check.met, check.found)).collect()
}

#[test]
fn a_slowdown_counts_only_in_the_latency_and_the_overall_time() {
    for (name, expected) in [
        ("allreduce", &["latency ranks=4 regression"][..]),
        ("barrier", &["latency ranks=4 regression"]),
        ("iallreduce", &["latency ranks=4 regression", "overall ranks=4 regression"]),
    ] {
        let (base, new) = (run(name, 4, healthy), record([run(name, 4, |size| 3.0 * healthy(size))]));
        for base in [printed(&base, false), csv(&read(record([base.clone()]))), record([base])] {
            assert_eq!(verdicts(&base, &new), expected);
        }
    }
    let [base, new] = [12.0, 36.0].map(|time| record([run("barrier", 4, |_| time)]));
    assert_eq!(json(&compare(&base, &new))["results"][0]["bands"][0]["text"], "3.0 times slower");
}

#[test]
fn the_other_metrics_raise_no_alarm_unless_they_are_all_that_there_is() {
    let base = run("iallreduce", 4, healthy);
    let mut new = base.clone();
    for (key, value) in new.rows.iter_mut().flat_map(|row| &mut row.metrics).filter(|(key, _)| *key != "latency") {
        *value *= if ["algbw", "busbw", "overlap"].contains(&key.as_str()) { 0.1 } else { 10.0 };
    }
    let [base, new] = [base, new].map(|run| record([run]));
    assert_eq!(verdicts(&base, &new), ["latency ranks=4 ok", "overall ranks=4 ok"]);
    let only_busbw = |text: &str| {
        let mut results = read(text);
        results.tables.retain(|table| table.subject.metric.key == "busbw");
        csv(&results)
    };
    assert_eq!(verdicts(&only_busbw(&base), &only_busbw(&new)), ["busbw ranks=4 regression"]);
}

#[test]
fn different_rank_counts_are_neither_pooled_nor_compared() {
    let [four, eight] = [4, 8].map(|ranks| run("allreduce", ranks, |size| ranks as f64 * healthy(size)));
    assert!(
        try_compare(&record([four.clone()]), &record([eight.clone()])).err().unwrap().starts_with("nothing matches")
    );
    let wide = run("allreduce", 16, healthy);
    let found = verdicts(&record([four.clone()]), &record([four, eight, wide]));
    assert_eq!(found, ["latency ranks=4 ok", "latency ranks=16 new", "latency ranks=8 new"]);
}

#[test]
fn an_osu_log_without_a_rank_count_is_compared_with_the_only_one_and_says_so() {
    let (log, slow) = (osu_log("MPI-CUDA Allreduce Latency", healthy), |size| 3.0 * healthy(size));
    let four = record([run("allreduce", 4, slow)]);
    assert_eq!(verdicts(&log, &four), ["latency ranks=4 regression"]);
    assert_eq!(verdicts(&four, &log), ["latency null improvement"]);
    let assumed = "allreduce: the base does not state the number of ranks, so it is assumed to be 4";
    assert!(compare(&log, &four).notes.iter().any(|note| note.starts_with(assumed)));
    assert!(try_compare(&format!("$ mpirun -np 8 osu_allreduce -d cuda{log}"), &four).is_err());

    let several = record([run("allreduce", 4, slow), run("allreduce", 8, healthy)]);
    for (base, new) in [(&log, &several), (&several, &log)] {
        assert!(
            try_compare(base, new).err().unwrap().ends_with("results for 4, 8 ranks; give the number with --ranks")
        );
    }
    let mut base = read(&log);
    assert!(assign_ranks(slice::from_mut(&mut base), 8) && !assign_ranks(slice::from_mut(&mut base), 4));
    let comparison = json(&Comparison::new(Some(&base), &read(&several), None, false).unwrap());
    assert_eq!(fields(&comparison["results"], &["params", "verdict"]), ["ranks=8 ok", "ranks=4 new"]);
}

#[test]
fn an_inconclusive_collective_gets_a_command_with_its_ranks_and_options() {
    let [base, new] = [1.0, 1.3].map(|factor| {
        let mut run = run("reduce", 6, |size| factor * healthy(size));
        run.params.insert("root".into(), "2".into());
        record([run])
    });
    let command = "for run in $(seq 5); do mpirun -np 6 ferry reduce -k fixed:2 -d cuda; done > LOG";
    assert_eq!(compare(&base, &new).settle_with.as_deref(), Some(command));
}

#[test]
fn a_criterion_means_the_main_metric_unless_it_names_another() {
    let text = record(["allreduce", "iallreduce", "barrier"].map(|name| run(name, 4, |_| 20.0)));
    for (line, met, found) in [
        ("D D allreduce at 8 at most 21 us", true, "20.0 µs at 8 B"),
        ("D D allreduce:max_latency ranks=4 at 8 at most 21 us", false, "22.0 µs at 8 B"),
        ("D D allreduce:busbw at 1M at least 78 GB/s", true, "78.6 GB/s at 1 MiB"),
        ("D D allreduce ranks=8 at 8 at most 21 us", false, "no such result"),
        ("D D iallreduce at 8 at most 21 us", false, "35.0 µs at 8 B"),
        ("D D iallreduce:latency at 8 at most 21 us", true, "20.0 µs at 8 B"),
        ("D D iallreduce:overlap from 1K to 1M at least 30%", false, "25.0 % at 1 KiB"),
        ("D D iallreduce:test at 8 at most 1 us", true, "0 µs at 8 B"),
        ("D D barrier at most 21 us", true, "20.0 µs"),
        ("barrier at most 21 us", false, "no such result"),
    ] {
        assert_eq!(check(line, &text), [(met, found.into())], "{line}");
    }
    let log = osu_log("MPI Allreduce Latency", healthy);
    assert!(check("H H allreduce:busbw at 1M at least 1 GB/s", &log)[0].1.contains("the runs lack this metric"));
    assert!(check("H H allreduce ranks=4 at 8 at most 1 ms", &log)[0].1.ends_with("--ranks"));
    assert!(Expectations::parse("D D allreduce at 1M at least 1 GB/s").err().unwrap().contains("allreduce:busbw"));
    assert!(Expectations::parse("D D allreduce at most 1 us").is_err());
    assert!(Expectations::parse("H H put_bw at 1M at most 1 us").err().unwrap().contains("not a unit of put_bw"));
}

#[test]
fn wrong_data_fails_once_with_or_without_a_baseline() {
    let good = run("allreduce", 4, healthy);
    let failed = record([with_wrong_data(good.clone())]);
    assert_eq!(verdicts(&record([good]), &failed), ["latency ranks=4 failed"]);
    let alone = Comparison::new(None, &read(&failed), None, false).unwrap();
    assert!(!alone.passed() && alone.notes.len() == 1, "{:?}", alone.notes);
    assert!(alone.notes[0].contains("on node0000, rank 3 holds wrong data") && alone.notes[0].contains("from rank 1"));
    assert_eq!(check("D D allreduce:busbw at 1M at least 1 MB/s", &failed), [(false, "wrong data at 1 MiB".into())]);
}

#[test]
fn a_job_needs_its_pt2pt_results_only_on_the_nodes_that_ran_them() {
    let pt2pt = |host: &str| {
        let mut run = serde_json::from_str::<Record>(&support::record(|_| ())).unwrap().runs.remove(0);
        run.ranks.iter_mut().for_each(|rank| rank.host = host.into());
        run
    };
    let job: [Run; 2] = [pt2pt("node0000"), run("allreduce", 16, healthy)];
    let criteria = "D H bw at 1M at least 1 MB/s\nD D allreduce at 8 at most 1 ms";
    let met = |text: &str| check(criteria, text).into_iter().map(|(met, _)| met).collect::<Vec<_>>();
    assert_eq!(met(&record(job.clone())), [true, true]);
    assert!(compare(&record([job[0].clone()]), &record(job.clone())).passed());
    // A node that ran no collective still misses that criterion.
    assert_eq!(met(&record(job.into_iter().chain([pt2pt("other")]))), [true, true, false, true]);
}

//! Runs that gave no result, did not finish, or are far slower than their repeats. None of them passes.

use std::fs;
use std::os::unix::fs::symlink;

use ferrybench_results::Results;
use ferrybench_results::compare::Comparison;
use ferrybench_results::expect::Expectations;
use ferrybench_results::read::Reader;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{compare, csv, fields, json, latencies, read, record};

fn folder(files: &[(&str, &str)]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text)).unwrap();
    }
    folder
}

fn read_folder(folder: &TempDir) -> Results {
    let mut results = Reader::default().path(folder.path()).unwrap();
    results.drop_copies();
    results
}

fn judged(base: Option<&Results>, new: &Results) -> Value {
    json(&Comparison::of(base, new, None, false).unwrap())
}

/// The stored record, with fields set beside its `runs`.
fn record_with(field: &str, value: Value, edit: impl FnOnce(&mut Value)) -> String {
    let mut record: Value = serde_json::from_str(&record(edit)).unwrap();
    record[field] = value;
    record.to_string()
}

#[test]
fn a_file_that_should_hold_a_run_is_missing_on_the_new_side_and_named_on_the_base_side() {
    let (log, json) = (latencies(|_| 1.0), record(|_| ()));
    for (sound, name, text) in [
        (("run1.log", &log), "run2.log", ""),
        (("alpha.log", &log), "beta.log", "\n"),
        (("alpha.log", &log), "beta.log", "# OSU MPI Latency Test v7.4\n# Size       Avg Latency(us)\n"),
        (("alpha.log", &log), "beta.log", "Loading modules\nSegmentation fault (core dumped)\n"),
        (("alpha.out", &log), "beta.out", "ssh: connect to host b port 22: No route to host\n"),
        (("slurm-11.out", &log), "slurm-12.out", "The job has started on node7\n"),
        (("osu.o11", &log), "other.o12", ""),
        (("a/results.json", &json), "b/results.json", ""),
    ] {
        let (whole, broken) = (read(sound.1), read_folder(&folder(&[(sound.0, sound.1), (name, text)])));
        for base in [Some(&whole), None] {
            let comparison = judged(base, &broken);
            assert_eq!(
                (&comparison["passed"], &comparison["results"][0]["verdict"]),
                (&json!(false), &json!("missing")),
                "{name}: {text}"
            );
            assert!(comparison["notes"].to_string().contains(name), "{comparison}");
        }
        let comparison = judged(Some(&broken), &whole);
        assert!(comparison["passed"] == true && comparison["notes"].to_string().contains(name), "{comparison}");
    }
}

#[test]
fn files_that_are_plainly_no_results_are_harmless() {
    let log = latencies(|_| 1.0);
    let files = folder(&[
        ("slurm-1.out", &log),
        ("latency.txt", &log),
        ("slurm-1.err", ""),
        ("slurm-2.err", "warning: an error counter could not be read\n"),
        ("slurm-3.out", &log.replace("MPI Latency", "MPI Allreduce Latency")),
        ("README.txt", "The first try failed.\n"),
        ("notes.txt", ""),
        ("stderr.txt", ""),
        ("job.sh", "#!/bin/sh\nmpirun -np 2 osu_latency || echo failed\n"),
        ("lscpu.txt", "Architecture: x86_64\n"),
        ("comparison.txt", "New against base\nFAIL: of 1 result, 1 failed verification\n"),
        ("DONE", ""),
    ]);
    assert_eq!(judged(Some(&read(&log)), &read_folder(&files))["verdict"], "pass");
}

#[test]
fn a_night_counts_once_however_it_is_linked_or_copied() {
    let (json, log) = (record(|_| ()), latencies(|_| 1.0));
    let nights = folder(&[("2026-01-01/results.json", &json), ("2026-01-01/osu.log", &log), ("baseline.json", &json)]);
    symlink("2026-01-01", nights.path().join("latest")).unwrap();
    let nights = read_folder(&nights);
    assert_eq!(fields(&judged(Some(&nights), &nights)["results"], &["new_runs"]), ["1", "1"]);
}

#[test]
fn an_unfinished_suite_does_not_pass_for_what_it_lacks() {
    let other = record(|run| run["buffers"] = "H D".into());
    let [whole, unfinished] =
        [true, false].map(|complete| record_with("suite", json!({ "complete": complete }), |_| ()));
    let verdicts = |base: &str, new: &str| fields(&json(&compare(base, new))["results"], &["verdict", "buffers"]);
    assert_eq!(verdicts(&whole, &(whole.clone() + &other)), ["ok D H", "new H D"]);
    assert_eq!(verdicts(&unfinished, &(whole.clone() + &other)), ["missing H D", "ok D H"]);
    assert_eq!(verdicts(&csv(&read(&unfinished)), &(whole.clone() + &other)), ["missing H D", "ok D H"]);
    assert_eq!(verdicts(&unfinished, &whole), ["ok D H"]);
    assert_eq!(verdicts(&whole, &unfinished), ["missing unknown", "ok D H"]);
    // A record that does not say whether its suite finished shows it in its last run.
    let draft = record(|run| (run["complete"], run["error"]) = (false.into(), "interrupted".into()));
    assert_eq!(verdicts(&draft, &(whole + &other)), ["missing H D", "ok D H"]);
}

#[test]
fn a_case_that_broke_fails_the_new_side_and_leaves_the_base_unable_to_judge() {
    let case = json!([{"benchmark": "bw", "buffers": "H D", "transport": "auto", "broke": true, "reason": "it died"}]);
    let (broken, sound) = (record_with("skipped", case, |_| ()), record(|_| ()));
    assert_eq!(json(&compare(&sound, &broken))["results"][0]["verdict"], "missing");
    let both = sound + &record(|run| run["buffers"] = "H D".into());
    assert_eq!(json(&compare(&broken, &both))["verdict"], "inconclusive");
}

#[test]
fn a_run_that_is_many_times_slower_than_its_repeats_is_named_and_misses_a_limit() {
    let runs = |values: &[f64]| values.iter().map(|&value| latencies(|_| value)).collect::<String>();
    let found = |log: &str| {
        let checks = Expectations::parse("H H latency at 8 B at most 3 us").unwrap().check(&read(log)).unwrap();
        fields(&serde_json::to_value(checks).unwrap(), &["met", "found"]).remove(0)
    };
    let one_bad = runs(&[2.0, 2.1, 20.0, 2.0]);
    assert!(found(&one_bad).starts_with("false 20.0 µs at 8 B in run 3, in file"), "{}", found(&one_bad));
    let comparison = json(&compare(&runs(&[2.0, 2.1, 2.0]), &one_bad));
    assert_eq!(comparison["verdict"], "inconclusive");
    assert!(comparison["notes"].to_string().contains("run 3, in file, is 10.0 times slower than the other repeats"));

    let spike = runs(&[2.0, 2.1]) + &latencies(|size| if size == 8 { 20.0 } else { 2.0 });
    assert_eq!(found(&spike), "true 2.10 µs at 8 B");
}

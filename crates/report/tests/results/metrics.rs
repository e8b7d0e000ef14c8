//! Tests that a benchmark which this release does not have is converted, compared, checked and drawn by its metrics.

use ferrybench_analysis::expect::Expectations;
use ferrybench_analysis::explain::{CurveVerdict, Explanation};
use ferrybench_report::Report;
use ferrybench_report::chart::ChartSelection;
use serde_json::{Value, json};

use crate::support::{
    self, FORMAT_1_MPI, FORMAT_2, capture_output, cells, compare, csv, fields, load_error, read, try_compare,
};

/// Returns the stored all_reduce record with its run changed by `edit`.
fn allreduce(edit: impl FnOnce(&mut Value)) -> String {
    let mut record: Value = serde_json::from_str(FORMAT_2).unwrap();
    edit(&mut record["runs"][0]);
    record.to_string()
}

/// Returns the stored all_reduce record with the value at `pointer` in each row multiplied by `factor`.
fn scaled(pointer: &str, factor: f64) -> String {
    allreduce(|run| {
        for row in run["rows"].as_array_mut().unwrap() {
            let value = row.pointer_mut(pointer).unwrap();
            *value = (value.as_f64().unwrap() * factor).into();
        }
    })
}

fn verdicts(base: &str, new: &str) -> Vec<String> {
    fields(&support::json(&compare(base, new))["results"], &["metric", "unit", "verdict"])
}

#[test]
fn every_metric_converts_to_csv_and_back() {
    let results = read(FORMAT_2);
    let lines = cells(&results, "table,benchmark,metric,params,better,size,value,unit");
    assert_eq!(lines.len(), 9);
    assert_eq!(lines[0], "1,all_reduce,time,datatype=float op=sum,lower,1048576,64.0000,us");
    assert_eq!(lines[8], "3,all_reduce,busbw,datatype=float op=sum,higher,4194304,49152.0000,MB/s");
    assert_eq!(csv(&read(csv(&results))), csv(&results));

    let mut both = read(csv(&results));
    both.append(results);
    both.remove_duplicates();
    assert_eq!(both.tables.len(), 3);
    let mixed = csv(&read(FORMAT_1_MPI.to_owned() + FORMAT_2));
    assert_eq!(csv(&read(&mixed)), mixed);
    assert!(!csv(&read(FORMAT_1_MPI)).contains("metric"));
}

#[test]
fn each_metric_regresses_in_its_own_direction() {
    let slow_bus = scaled("/metrics/busbw", 0.25);
    for base in [FORMAT_2, &csv(&read(FORMAT_2))] {
        assert_eq!(verdicts(base, &slow_bus), ["busbw MB/s regression", "algbw MB/s ok", "time us ok"]);
        assert_eq!(verdicts(base, &scaled("/value", 4.0))[0], "time us regression");
        assert_eq!(verdicts(base, &scaled("/value", 0.25))[0], "time us improvement");
    }
}

#[test]
fn other_params_are_neither_repeats_nor_compared() {
    let max = allreduce(|run| run["params"]["op"] = "max".into());
    assert!(try_compare(FORMAT_2, &max).err().unwrap().starts_with("nothing matches"));
    let results = &support::json(&compare(FORMAT_2, &(max + FORMAT_2)))["results"];
    let mut found = fields(results, &["params", "base_runs", "new_runs", "verdict"]);
    found.dedup();
    assert_eq!(found, ["datatype=float op=sum 1 1 ok", "datatype=float op=max 0 1 new"]);
}

#[test]
fn an_aborted_run_is_missing_once() {
    let rowless = allreduce(|run| (run["rows"], run["complete"]) = (json!([]), false.into()));
    let results = read(rowless + FORMAT_2);
    assert_eq!((results.missing_runs().count(), results.runs_without_rows()), (1, 1));
}

#[test]
fn a_criterion_names_a_metric_and_may_name_params() {
    for (line, met, found) in [
        ("D D all_reduce:busbw at 4M at least 49 GB/s", true, "49.2 GB/s at 4 MiB"),
        ("D D all_reduce:algbw at 4M at least 49 GB/s", false, "32.8 GB/s at 4 MiB"),
        ("all_reduce:time op=sum DD from 1M to 4M at most 0.2 ms", true, "128 µs at 4 MiB"),
        ("D D all_reduce:time op=max at 4M at most 1 ms", false, "no such result"),
        ("D D all_reduce:time at 4M at most 1 GB/s", false, "values in us"),
    ] {
        let checks = Expectations::parse(line).unwrap().check(&read(FORMAT_2)).unwrap();
        assert!(checks.len() == 1 && checks[0].met == met && checks[0].found.starts_with(found), "{checks:?}");
    }
    assert!(Expectations::parse("D D all_reduce at 4M at least 1 GB/s").is_err());
}

#[test]
fn a_report_draws_each_metric_and_keeps_params_as_text() {
    let results = read(allreduce(|run| run["params"]["op"] = "<script>\"a b\"\x1b".into()));
    let report = Report::new(&[("file", &results)], None).unwrap();
    let page = capture_output(|out| report.write_html(out));
    assert!(!page.contains("<script") && !page.contains('\x1b'));
    let count = |text| page.matches(text).count();
    assert_eq!([count("<figure>"), count("lower is better"), count("higher is better")], [3, 1, 2]);
    for (selection, unit) in [("all_reduce:busbw D D", "GB/s"), ("all_reduce:time datatype=float nccl", "µs")] {
        let chart = report.standalone_chart(Some(&ChartSelection::parse(selection).unwrap())).unwrap();
        assert!(capture_output(|out| chart.write_svg(out)).contains(unit));
    }
    assert_eq!(read(csv(&results)).tables[0].subject, results.tables[0].subject);
}

#[test]
fn a_metric_may_have_the_name_of_a_pt2pt_benchmark() {
    let results = read(allreduce(|run| run["metrics"][0]["key"] = "latency".into()));
    assert!(Expectations::parse("D D all_reduce:latency at 1M at most 1 ms").unwrap().check(&results).unwrap()[0].met);
    let report = Report::new(&[("file", &results)], None).unwrap();
    assert!(report.standalone_chart(Some(&ChartSelection::parse("all_reduce:latency").unwrap())).is_ok());
}

#[test]
fn explain_says_that_it_does_not_judge_it() {
    let curves = Explanation::analyze_all(&read(FORMAT_2)).unwrap();
    assert_eq!(curves.len(), 3);
    for curve in curves {
        assert!(curve.verdict == CurveVerdict::Unusable);
        assert!(curve.lines().any(|line| line.contains("Not judged: all_reduce is not a benchmark of this release")));
    }
}

#[test]
fn invalid_metrics_and_params_are_rejected_with_the_cause() {
    let many: Vec<_> =
        (0..17).map(|index| json!({"key": format!("m{index}"), "unit": "us", "better": "lower"})).collect();
    for (pointer, value, cause) in [
        ("/metrics", json!([]), "between 1 and 16 metrics"),
        ("/metrics", many.into(), "between 1 and 16 metrics"),
        ("/metrics/2/key", json!("algbw"), "a key of its own"),
        ("/metrics/2/key", json!("=1+1"), "'=1+1'"),
        ("/params", json!({"a b": "c"}), "'a b'"),
        ("/params/op", "x".repeat(500).into(), "params of more than 400 characters"),
        ("/rows/0/unit", json!("MB/s"), "MB/s as its all_reduce"),
        ("/rows/0/metrics/busbw", json!(-1), "no plausible busbw at 1048576 B"),
        ("/rows/0/metrics", json!({}), "no plausible algbw"),
    ] {
        let error = load_error(&allreduce(|run| *run.pointer_mut(pointer).unwrap() = value));
        assert!(error.contains(cause), "{error}");
    }
    let text = csv(&read(FORMAT_2));
    for (old, new, cause) in
        [("lower", "less", "is not lower or higher"), ("MB/s", "Mb/s", "is not us, MB/s, 1/s or %")]
    {
        assert!(load_error(&text.replace(old, new)).contains(cause), "{cause}");
    }
}

#[test]
fn a_mistyped_criterion_is_not_taken_for_another_benchmark() {
    for subject in ["H H avg latency", "H H latncy auto", "D D all_reduce", "D D bw:busbw"] {
        let error = Expectations::parse(&format!("{subject} at 8 at most 1 us")).err().unwrap();
        assert!(error.contains("NAME:METRIC"), "{error}");
    }
}

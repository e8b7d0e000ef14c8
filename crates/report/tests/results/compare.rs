//! Tests the verdicts of `ferry compare`, and its output formats.

use ferrybench_analysis::compare::Comparison;
use ferrybench_report::comparison::{self, ComparisonFormat};

use crate::support::{FORMAT_1, capture_output, compare, fields, json, latencies, osu_table, read, record, sizes};

/// Returns the verdict and the text of each size range of the first result.
fn size_ranges(comparison: &Comparison) -> Vec<String> {
    fields(&json(comparison)["results"][0]["bands"], &["verdict", "text"])
}

/// Returns a log of five latency runs, which deviate from `value` by up to the fraction `spread` in each direction.
fn five_runs(spread: f64, value: impl Fn(usize) -> f64) -> String {
    [-1.0, -0.5, 0.0, 0.5, 1.0].map(|share| latencies(|size| value(size) * (1.0 + share * spread))).concat()
}

#[test]
fn neighboring_sizes_with_the_same_verdict_are_merged() {
    let comparison = compare(
        &five_runs(0.01, |_| 100.0),
        &five_runs(0.01, |size| match size {
            ..4 => 50.0,
            16384.. => 650.0,
            _ => 101.0,
        }),
    );
    let expected = [
        "improvement 1 B to 2 B: 2.0 times faster",
        "ok 4 B to 8 KiB: no regression",
        "regression 16 KiB to 4 MiB: 6.5 times slower",
    ];
    assert_eq!(size_ranges(&comparison), expected);
    assert!(!comparison.passed());
}

#[test]
fn the_threshold_for_bandwidth_is_a_percentage_drop_from_the_base() {
    let rate = |value| read(osu_table("MPI Bandwidth", [(8, value)]));
    let passes =
        |value, threshold| Comparison::new(Some(&rate(1000.0)), &rate(value), threshold, true).unwrap().passed();
    assert!(
        passes(2000.0, 5.0) && passes(951.0, 5.0) && passes(801.0, 20.0) && passes(1.0, 100.0) && passes(1000.0, 0.0)
    );
    assert!(!passes(949.0, 5.0) && !passes(799.0, 20.0) && !passes(0.0, 5.0));
}

#[test]
fn a_significant_change_below_the_threshold_is_ok() {
    assert_eq!(
        size_ranges(&compare(&five_runs(0.001, |_| 100.0), &five_runs(0.001, |_| 104.0))),
        ["ok 1 B to 4 MiB: no regression"]
    );
}

#[test]
fn noisy_results_are_inconclusive_and_fail_only_with_strict() {
    for value in [100.0, 115.0] {
        let (base, new) = (read(five_runs(0.3, |_| 100.0)), read(five_runs(0.3, |_| value)));
        for threshold in [None, Some(5.0)] {
            let [default, strict] =
                [false, true].map(|strict| Comparison::new(Some(&base), &new, threshold, strict).unwrap());
            assert_eq!(json(&default)["results"][0]["verdict"], "inconclusive");
            assert!(default.passed() && !strict.passed());
        }
    }
}

fn with_threshold(base: &str, new: &str) -> Comparison {
    Comparison::new(Some(&read(base)), &read(new), 5.0, false).unwrap()
}

fn last_line(comparison: &Comparison) -> String {
    capture_output(|out| comparison::write(comparison, ComparisonFormat::Table, out)).lines().last().unwrap().into()
}

#[test]
fn single_runs_are_judged_by_the_threshold_alone_with_a_note() {
    let has_note = |comparison: &Comparison| json(comparison)["notes"].to_string().contains("--threshold alone");
    let lone = with_threshold(&latencies(|_| 100.0), &latencies(|_| 106.0));
    assert!(!lone.passed() && has_note(&lone));
    // If the base has repeats, a single new run is judged against their noise.
    let within_noise = with_threshold(&five_runs(0.1, |_| 100.0), &latencies(|_| 106.0));
    assert!(within_noise.passed() && !has_note(&within_noise));
    assert!(!with_threshold(&five_runs(0.1, |_| 100.0), &latencies(|_| 200.0)).passed());
}

#[test]
fn by_default_single_runs_fail_only_for_several_sizes_or_a_large_factor() {
    let slowed = |sizes: std::ops::RangeInclusive<usize>, factor| {
        compare(&latencies(|_| 2.0), &latencies(|size| if sizes.contains(&size) { 2.0 * factor } else { 2.0 }))
    };
    assert!(last_line(&slowed(1..=1, 1.0)).starts_with("PASS: "));
    let spike = slowed(2048..=2048, 1.14);
    assert!(spike.passed());
    assert_eq!(size_ranges(&spike)[1], "inconclusive 2 KiB: 14% slower, but that may be noise");
    assert!(last_line(&spike).starts_with("INCONCLUSIVE: of 1 result, 1 inconclusive. For a conclusive result"));
    assert!(last_line(&spike).ends_with("for run in $(seq 5); do mpirun -np 2 osu_latency H H; done > LOG"));
    assert_eq!(size_ranges(&slowed(2048..=8192, 2.0))[1], "regression 2 KiB to 8 KiB: 2.0 times slower");
    assert_eq!(size_ranges(&slowed(2048..=2048, 4.0))[1], "regression 2 KiB: 4.0 times slower");
}

#[test]
fn the_suggested_rerun_uses_the_command_that_produced_the_results() {
    for (time_per_size, transport, command) in [
        (None, "auto", "ferry bw --repeat 5 --transport auto --json FILE D H"),
        (Some(0.1), "ipc", "ferry suite --repeat 5 --benchmark bw --buffers DH --transport ipc --out DIR"),
        (Some(0.1), "x; reboot", "ferry suite --repeat 5 --benchmark bw --buffers DH --out DIR"),
    ] {
        let [base, new] = [1000, 800].map(|value| {
            record(|run| {
                (run["options"]["time_per_size_s"], run["options"]["transport"]) =
                    (time_per_size.into(), transport.into());
                run["rows"][0]["value"] = value.into();
            })
        });
        assert_eq!(json(&compare(&base, &new))["settle_with"], command);
    }
}

#[test]
fn most_new_runs_far_outside_the_base_are_a_regression_whatever_their_spread() {
    let runs = |factors: &[f64]| factors.iter().map(|factor| latencies(|_| 100.0 * factor)).collect::<String>();
    for base in [&[0.97, 1.0, 1.04][..], &[1.0], &[1.0, 1.02, 50.0]] {
        for new in [
            &[100.0, 400.0, 1000.0][..],
            &[2.0, 3.0, 4.0],
            &[2.0, 3.0, 5.0, 10.0, 30.0],
            &[20.0, 100.0],
            &[1.0, 1.0, 50.0, 50.0, 50.0],
        ] {
            for judge in [compare, with_threshold] {
                assert_eq!(
                    json(&judge(&runs(base), &runs(new)))["results"][0]["verdict"],
                    "regression",
                    "{base:?} {new:?}"
                );
            }
        }
    }
}

#[test]
fn a_regression_says_whether_the_raw_copy_slowed_too() {
    let suite = |result: f64, raw: f64| {
        let text =
            record(|run| run["rows"].as_array_mut().unwrap().iter_mut().for_each(|row| row["value"] = result.into()));
        let mut suite: serde_json::Value = serde_json::from_str(&text).unwrap();
        let (run, rows) =
            (&suite["runs"][0], [1 << 19, 1 << 20].map(|size| serde_json::json!({"size": size, "value": raw})));
        let curve = serde_json::json!({"benchmark": "bw", "buffer_num": run["options"]["buffer_num"], "mechanism": "copies", "rows": rows});
        suite["floors"] = serde_json::json!([{
            "version": "0.1.0", "buffers": "D H", "started": run["started"], "not_a_result": null,
            "ranks": run["ranks"], "window": run["options"]["window"], "curves": [curve],
        }]);
        suite.to_string()
    };
    let finding = |raw| size_ranges(&compare(&suite(900.0, 1000.0), &suite(300.0, raw))).remove(0);
    assert!(
        finding(400.0).ends_with("the raw copy slowed too (2.5 times slower), so suspect the hardware or other load")
    );
    assert!(finding(980.0).ends_with("the raw copy did not slow down as much (2.0% slower), so suspect the software"));
}

#[test]
fn a_large_slowdown_is_found_despite_an_outlier_or_few_runs() {
    let runs = |values: &[f64]| values.iter().map(|&value| latencies(|_| value)).collect::<String>();
    for (base, new) in [
        (&[99.0, 100.0, 100.0, 101.0, 102.0][..], &[198.0, 200.0, 200.0, 204.0, 600.0][..]),
        (&[100.0], &[196.0, 204.0]),
    ] {
        assert_eq!(size_ranges(&compare(&runs(base), &runs(new))), ["regression 1 B to 4 MiB: 2.0 times slower"]);
    }
}

#[test]
fn an_aborted_repeat_fails_the_new_side() {
    let complete = record(|_| ());
    let broken = record(|run| {
        run["complete"] = false.into();
        run["rows"].as_array_mut().unwrap().pop();
    });
    assert_eq!(
        size_ranges(&compare(&complete, &(complete.clone() + &broken)))[1],
        "missing 1 MiB: a new run aborted before this size"
    );
    assert!(compare(&(complete.clone() + &broken), &complete).passed());
}

#[test]
fn rounding_is_no_regression() {
    for repeats in [1, 5] {
        let side = |value| latencies(|_| value).repeat(repeats);
        let converted = crate::support::csv(&read(side(0.06)));
        for new in [side(0.06), converted] {
            assert_eq!(size_ranges(&compare(&side(0.05), &new)), ["ok 1 B to 4 MiB: no regression"]);
        }
        assert!(!with_threshold(&side(0.05), &side(0.07)).passed());
    }
}

#[test]
fn sizes_that_the_new_side_lacks_fail_it() {
    let (complete, cut) = (latencies(|_| 1.0), osu_table("MPI Latency", sizes().take(11).map(|size| (size, 1.0))));
    assert_eq!(size_ranges(&compare(&complete, &cut))[1], "missing 2 KiB to 4 MiB: only in the base");
    assert!(!compare(&complete, &cut).passed() && compare(&cut, &complete).passed());
    let older = osu_table("MPI Latency", [0].into_iter().chain(sizes()).map(|size| (size, 1.0)));
    assert!(compare(&older, &complete).passed());
}

#[test]
fn wrong_data_fails_the_new_side_whatever_its_speed() {
    let good = "# OSU MPI Latency Test\n1 2.00 Pass\n2 2.00 Pass\n";
    let bad = good.replace("2 2.00 Pass", "2 1.00 Fail");
    assert_eq!(size_ranges(&compare(good, &format!("{good}{bad}")))[1], "failed 2 B: wrong data arrived");
    assert!(compare(&bad, good).passed());
    assert!(!compare(good, FORMAT_1).passed());
}

#[test]
fn changed_settings_and_paths_are_listed() {
    let base = record(|run| run["ranks"][0]["gpu"]["driver"] = "550.1".into());
    let new = record(|run| {
        run["ranks"][0]["gpu"]["driver"] = "560.2".into();
        run["ranks"][1]["cpu"]["socket"] = 1.into();
        (0..2).for_each(|rank| run["ranks"][rank]["kernel"] = "8.0".into());
        run["options"]["host_memory"] = "pageable".into();
        run["rows"][1]["pairs"][0]["paths"][0]["transport"] = "staged".into();
    });
    let (near, far) = ("CPU 1 (core 1, socket 0)", "CPU 1 (core 1, socket 1)");
    assert_eq!(
        fields(&json(&compare(&base, &new))["changes"], &["what", "sizes", "base", "new"]),
        [
            "kernel null 7.3.0-fc-v793 8.0",
            &format!("binding null {near} and {near} {near} and {far}"),
            "driver null 550.1 560.2",
            "host_memory null pinned pageable",
            "path 1 MiB ipc staged",
        ]
    );
}

#[test]
fn input_text_is_escaped_in_every_output_format() {
    let host = "<b>&\"|*x*[a](http://b)\x1b[2J\n]]>";
    let new = record(|run| {
        run["ranks"][0]["host"] = host.into();
        run["rows"][0]["value"] = 1.into();
    });
    let comparison = compare(&record(|_| ()), &new);
    let [table, markdown, junit] = [ComparisonFormat::Table, ComparisonFormat::Markdown, ComparisonFormat::Junit]
        .map(|format| capture_output(|out| comparison::write(&comparison, format, out)));
    assert!(
        table.contains("<b>&\"|*x*[a](http://b) [2J ]]> and vm") && table.ends_with("FAIL: of 1 result, 1 regressed\n")
    );
    assert!(markdown.contains(r#"| &#60;b&#62;&#38;"\|\*x\*\[a\](http\://b) \[2J \]\]&#62; and vm |"#), "{markdown}");
    let junit = roxmltree::Document::parse(&junit).unwrap();
    let element = |name| junit.descendants().find(|node| node.has_tag_name(name)).unwrap();
    assert_eq!(element("testsuite").attribute("failures"), Some("1"));
    assert_eq!(element("failure").attribute("message"), Some("regression, 512 KiB: 786 times slower"));
    assert_eq!(element("system-out").text(), Some(table.as_str()));
}

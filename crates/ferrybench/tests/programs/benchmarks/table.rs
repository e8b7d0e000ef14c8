//! Tests of the table that a benchmark prints: its header, its OSU-compatible columns, and the formulas of its values.

use regex::Regex;
use serde_json::json;

use crate::support::{BENCHMARKS, UNTESTED_SUFFIX, ferry};

fn matches(pattern: &str, text: &str) -> bool {
    Regex::new(&format!("(?m){pattern}")).unwrap().is_match(text)
}

#[test]
fn a_default_sweep_has_osu_sizes_counts_and_formulas() {
    for (benchmark, small, large, window) in
        [("latency", (100, 10_000), (10, 1000), 1), ("bw", (10, 100), (2, 20), 64), ("bibw", (10, 100), (2, 20), 64)]
    {
        let run = ferry(&format!("ferry_{benchmark} --json r.json")).exits(0);
        assert_eq!(run.sizes(), (0..=22).map(|power| 1 << power).collect::<Vec<_>>());
        let record = run.recorded_run();
        assert_eq!(record["options"]["window"], window);
        for (printed, row) in run.rows().iter().zip(record["rows"].as_array().unwrap()) {
            let (size, timing) = (row["size"].as_f64().unwrap(), &row["pairs"][0]["timing"]);
            let (warmup, iterations) = if size > 8192.0 { large } else { small };
            assert_eq!([&row["warmup"], &timing["iterations"]], [&json!(warmup), &json!(iterations)]);
            let (seconds, iterations) = (timing["total_ns"].as_f64().unwrap() / 1e9, f64::from(iterations));
            let expected = match benchmark {
                "latency" => seconds * 1e6 / (2.0 * iterations),
                "bw" => size * 64.0 * iterations / 1e6 / seconds,
                _ => 2.0 * size * 64.0 * iterations / 1e6 / seconds,
            };
            let value = row["value"].as_f64().unwrap();
            assert!((value / expected - 1.0).abs() < 1e-9, "{row}");
            assert_eq!(printed[1..], [format!("{value:.2}")]);
        }
    }
}

#[test]
fn rows_have_exactly_osu_columns() {
    let plain = ferry("ferry_bw -m 8 -i 3").exits(0).stdout_has("\n# Size      Bandwidth (MB/s)\n1 ");
    assert!(plain.stdout.lines().all(|line| line.starts_with('#') || line.len() == 28), "{}", plain.stdout);
    assert!(matches(r"^8\s+\d+\.\d\d$", &plain.stdout));

    let full = ferry("ferry_latency -c -z -m 8 -i 3 -x 1").exits(0).stdout_has(
        "\n# Size       Avg Latency(us)        Validation  P50 Tail Lat(us)  P90 Tail Lat(us)  P99 Tail Lat(us)\n1 ",
    );
    assert!(full.stdout.lines().all(|line| line.starts_with('#') || line.len() == 100), "{}", full.stdout);
    assert!(matches(r"^8\s+\d+\.\d\d {14}Pass(\s+\d+\.\d\d){3}$", &full.stdout) && matches("^8.*Pass", &full.stdout));
    assert!(!full.stdout.contains("OSU"));
}

#[test]
fn percentiles_ascend_and_enclose_the_mean() {
    for (benchmark, heading) in BENCHMARKS.into_iter().zip(["Lat(us)", "BW(MB/s)", "BW(MB/s)"]) {
        let run = ferry(&format!("ferry_{benchmark} -m 64:64 -i 50 -z0,50,99.9,100")).exits(0);
        let run = run.stdout_has(&format!(" P99.9 Tail {heading} "));
        let row: Vec<f64> = run.rows()[0].iter().map(|cell| cell.parse().unwrap()).collect();
        assert!(row.len() == 6 && row[2..].is_sorted(), "{row:?}");
        assert!(row[2] <= row[1] * 1.01 && row[1] <= row[5] * 1.01, "the mean lies outside: {row:?}");
    }
}

#[test]
fn sizes_that_osu_misreads_work() {
    assert_eq!(ferry("ferry_latency -m 1K:4k -i 2 h h").exits(0).sizes(), [1024, 2048, 4096]);
    for benchmark in BENCHMARKS {
        assert_eq!(ferry(&format!("ferry_{benchmark} -m 0:8 -i 2 -x 1 -c")).exits(0).sizes(), [0, 1, 2, 4, 8]);
    }
}

#[test]
fn the_header_says_what_ran() {
    let pinned = ferry("ferry_latency -m 32K -i 2")
        .exits(0)
        .stdout_has("# Send Buffer on HOST (H) and Receive Buffer on HOST (H)\n")
        .stdout_has(&format!(
            "# Path 0->1, 1 to 128 B: shm (inside the cache lines of a ring), driven by both ranks{UNTESTED_SUFFIX}; \
             the same for 1->0\n"
        ))
        .stdout_has(&format!(
            "# Path 0->1, 256 to 16384 B: shm (one memcpy into the peer's buffer), driven by rank 0{UNTESTED_SUFFIX}; \
             the same for 1->0, driven by rank 1\n"
        ))
        .stdout_has(&format!(
            "32768 B: shm (one memcpy into the peer's buffer, half by each rank), driven by both ranks{UNTESTED_SUFFIX};"
        ));
    assert!(matches(
        r"^# Ranks 0 and 1: host \S+, CPU \d+ \(core \d+, socket \d+\) and CPU .*\), shared host memory",
        &pinned.stdout
    ));
    assert!(!pinned.stdout.contains("NOT A RESULT"));

    ferry("ferry_bw -m 16K -i 2 --host-memory pageable")
        .exits(0)
        .stdout_has("1 to 32 B: shm (inside the cache lines of a ring, several at a time)")
        .stdout_has("pageable host memory")
        .stdout_has("64 messages, all on one buffer")
        .stdout_has("64 to 8192 B: shm (two copies through a shared ring)")
        .stdout_has("16384 B: shm (one copy by cross-memory attach, half by each rank)")
        .stdout_has("# Path 1->0, acknowledgement: shm");
    let tcp = ferry("ferry_bw -m 1 -i 2 -x 1 -c --transport tcp")
        .exits(0)
        .stdout_has("as with -b multiple")
        .stdout_has("1 B: tcp (");
    assert!(!tcp.stdout.contains("cache") && pinned.stdout.contains("may never leave the cache"));
}

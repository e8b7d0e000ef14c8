//! Tests the criteria for percentiles, message rates, shares of the line rate and bus bandwidths.

use ferrybench_analysis::expect::Expectations;
use ferrybench_analysis::read::Loader;
use ferrybench_record::{Benchmark, LineRate};

use super::{checks, one_run, results_of};
use crate::support::read;

#[test]
fn a_percentile_comes_from_the_histogram_and_the_slow_end_of_a_bandwidth_is_the_low_one() {
    let load = |benchmark: Benchmark, line: &str| {
        let mut record = one_run();
        let run = &mut record.runs[0];
        (run.benchmark, run.metrics) = (benchmark, benchmark.pt2pt_metrics().into());
        run.rows.iter_mut().for_each(|row| row.unit = benchmark.pair_metric().unit);
        let timing = &mut run.rows[1].pairs[0].timing;
        (timing.iterations, timing.histogram) = (100, vec![(100_000, 97), (400_000, 3)]);
        let needs_histograms = Expectations::parse(line).unwrap().needs_histograms();
        let text = serde_json::to_vec(&record).unwrap();
        checks(line, &Loader::default().with_histograms(needs_histograms).load_stream("file", &*text).unwrap())
    };
    assert_eq!(load(Benchmark::Latency, "D H latency p95 at 1M at most 60 us"), ["true 50.0 µs at 1 MiB"]);
    assert_eq!(load(Benchmark::Latency, "D H latency at 1M P99 at most 60 us"), ["false 200 µs at 1 MiB"]);
    assert_eq!(load(Benchmark::Bw, "p5 D H bw at 1M at least 20 GB/s"), ["true 21.0 GB/s at 1 MiB"]);
    assert_eq!(load(Benchmark::Bw, "D H bw p1 at 1M at least 20 GB/s"), ["false 5.24 GB/s at 1 MiB"]);
    assert_eq!(load(Benchmark::Bw, "D H bw p1 at 1M at least 4 k/s"), ["true 5000 /s at 1 MiB"]);
    let too_few = "false p99.9 needs 1000 iterations, and 1 MiB had 100; raise -i";
    assert_eq!(load(Benchmark::Latency, "D H latency p99.9 at 1M at most 1 ms"), [too_few]);
}

#[test]
fn a_file_without_histograms_has_only_the_percentiles_of_its_columns() {
    let results = read("benchmark,buffers,size,value,p99\nlatency,H H,8,1,4\nlatency,H H,8,1,5\nlatency,H H,8,1,90\n");
    assert_eq!(checks("H H latency p99 at 8 at most 6 us", &results), ["true 5.00 µs at 8 B"]);
    let lacking = "false file has neither a histogram nor p90 for this result; run it with -z90";
    assert_eq!(checks("H H latency p90 at 8 at most 6 us", &results), [lacking]);
}

#[test]
fn a_message_rate_is_the_bandwidth_divided_by_the_size() {
    let results = read("benchmark,buffers,size,value\nbw,H H,8,40\nbw,H H,16,64\nmbw_mr,H H,8,400\n");
    for rate in ["4 M/s", "4000000/s", "4000 k/s", "4000000 messages/s", "4 Mpps"] {
        assert_eq!(checks(&format!("H H bw from 8 to 16 at least {rate}"), &results), ["true 4.00 M/s at 16 B"]);
    }
    assert_eq!(checks("H H mbw_mr at 8 B at least 51 M/s", &results), ["false 50.0 M/s at 8 B"]);
}

#[test]
fn a_share_of_the_line_rate_counts_both_directions_of_bibw_and_needs_a_line_rate() {
    let share = |benchmark, mb_s: Option<f64>| {
        let mut record = one_run();
        let run = &mut record.runs[0];
        (run.benchmark, run.rows[1].value) = (benchmark, 45e3);
        run.line_rate = mb_s.map(|mb_s| LineRate { link: "a port".into(), mb_s });
        checks(&format!("D H {benchmark} at 1M at least 85 % of the line rate, over auto"), &results_of([&record]))
    };
    assert_eq!(share(Benchmark::Bw, Some(50e3)), ["true 90.0% of line rate at 1 MiB"]);
    assert_eq!(share(Benchmark::Bibw, Some(50e3)), ["false 45.0% of line rate at 1 MiB"]);
    assert!(share(Benchmark::Bw, None)[0].starts_with("false results.json states no line rate"));
}

#[test]
fn repeats_that_differ_in_a_setting_are_one_row() {
    let results = read("benchmark,buffers,host,gpus,size,value\nbw,D H,a,0,8,40\nbw,D H,a,1,8,20\nbw,D H,a,2,8,41\n");
    assert_eq!(checks("D H bw at 8 at least 30 MB/s", &results), ["false 20.0 MB/s at 8 B; missed by 1 of 3 results"]);
}

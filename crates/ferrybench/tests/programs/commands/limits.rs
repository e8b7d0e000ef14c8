//! Tests of `ferry limits`, and of its raw copy latency and bandwidth results in suites and reports.

use ferrybench_emulator::GpuEmulator;

use crate::support::{BENCHMARKS, ferry, on_real_gpu};

#[test]
fn without_a_gpu_host_raw_copies_are_measured_and_the_rest_is_reported_missing() {
    let run = ferry("ferry limits -m 8:2K --json f.json").emulating(GpuEmulator::with_gpus(0)).exits(0);
    let run = run.stdout_has("Raw copy results for H H").stderr_has("no raw copy results for D D, D H, H D: ");
    let record = run.json("f.json");
    let curves = record["floors"][0]["curves"].as_array().unwrap();
    let sizes = |benchmark: &str, mechanism: &str| -> Vec<_> {
        let curve = curves.iter().find(|curve| curve["benchmark"] == benchmark && curve["mechanism"] == mechanism);
        curve.unwrap()["rows"].as_array().unwrap().iter().map(|row| row["size"].as_u64().unwrap()).collect()
    };
    assert_eq!(sizes("latency", "a cache line's flag"), [8, 16, 32]);
    for benchmark in BENCHMARKS {
        assert_eq!(sizes(benchmark, "memcpy on both cores"), [1024, 2048]);
    }
    assert_eq!(sizes("bibw", "memcpy").len(), 9);

    let page = run.then("ferry report f.json -o f.html").exits(0);
    assert!(page.file("f.html").contains("Bidirectional bandwidth, H H"));
    page.then("ferry convert f.json")
        .exits(2)
        .fails_with("it contains raw copy results, which only ferry report shows");
}

#[test]
fn every_buffer_pair_with_a_gpu_measures_cuda_copies_and_a_doorbell() {
    let run = ferry("ferry limits -m 16:32 --buffers DD,DH,HD --json f.json").with_gpu().exits(0);
    assert_eq!(run.json_fields("f.json", "floors", &["/buffers"]), ["D D", "D H", "H D"]);
    // Each of the 3 buffer pairs has 9 curves: latency, and bw and bibw with and without an acknowledgement, with both
    // single and multiple buffers.
    assert_eq!(["the driver's copies", "a kernel's doorbell"].map(|name| run.stdout.matches(name).count()), [27; 2]);
    let acknowledged = run.stdout.lines().filter(|line| line.contains(", acknowledged "));
    let benchmarks: Vec<_> = acknowledged.map(|line| line.split_whitespace().next().unwrap()).collect();
    assert_eq!(benchmarks, [["bw"; 4], ["bibw"; 4]].concat().repeat(3));
    assert_eq!(run.stdout.matches("acknowledged: the time includes an acknowledgement").count(), 3);
    assert_eq!(run.stdout.contains("NOT A RESULT: the GPU is emulated"), !on_real_gpu());
}

#[test]
fn a_requested_buffer_pair_that_cannot_run_is_an_error() {
    ferry("ferry limits --buffers DH")
        .emulating(GpuEmulator::with_gpus(0))
        .exits(3)
        .fails_with("no raw copy results for D H: ");
    ferry("ferry limits --buffers HH -m 1024G").exits(3).fails_with("MiB of host memory");
    ferry("ferry limits --buffers MD,H").exits(2);
}

#[test]
fn a_curve_is_drawn_only_against_a_raw_copy_with_matching_options() {
    let has_raw_copy = |svg: String| svg.lines().any(|line| line.trim_start().starts_with("floor"));
    let run = ferry("ferry suite -o s --buffers HH --transport shm -m 8:64 -i 5").exits(0);
    assert_eq!(run.json_fields("s/results.json", "floors", &["/buffers"]), ["H H"]);
    assert_eq!(run.file("s/report.html").matches("the fastest raw copy at each size").count(), 3);

    let mut run = run.then("ferry limits --buffers HH -m 8:64 --json f.json").exits(0);
    for (options, expected) in [("", true), ("-b multiple", true), ("-W 3", false), ("--touch", false)] {
        run = run.then(&format!("ferry bw -m 8:64 -i 5 --json r.json {options}")).exits(0);
        run = run.then("ferry report r.json f.json -o r.svg").exits(0);
        assert_eq!(has_raw_copy(run.file("r.svg")), expected, "{options}");
    }
}

#[test]
fn raw_copies_say_what_they_measure_and_two_gpus_get_only_bandwidth() {
    let limits = || ferry("ferry limits -m 8:8 --buffers DD");
    limits()
        .with_gpu()
        .exits(0)
        .stdout_has("its memory and not a link")
        .stdout_has("the receiver does not read the messages");
    let two =
        limits().emulating(GpuEmulator::with_gpus(2)).exits(0).stdout_has("not tested by the project on such hardware");
    assert_eq!(["\n bw ", "\n latency ", "\n bibw "].map(|name| two.stdout.matches(name).count()), [4, 0, 0]);
}

#[test]
fn a_gpu_fault_during_the_raw_copies_makes_the_suite_exit_4() {
    let suite = ferry("ferry suite -o s -m 8:8 -i 1 -x 0 --benchmark latency --buffers DH --transport ipc");
    let run = suite.emulating(GpuEmulator { fault_after: 80, ..GpuEmulator::with_gpus(1) }).exits(4);
    run.stdout_has("1 passed").stderr_has("the raw copies of D H: ");
}

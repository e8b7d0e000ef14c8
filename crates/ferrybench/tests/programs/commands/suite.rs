//! Tests of `ferry suite`: which cases it runs and skips, the files that it writes, and its exit codes.

use ferrybench_emulator::{GpuEmulator, Peripherals};
use rustix::process::{Signal, kill_process};
use serde_json::{Value, json};

use crate::support::{FinishedCommand, TestCommand, ferry};

const RECORD: &str = "out/results.json";
/// The JSON pointers of the fields that identify a run's case.
const CASE_FIELDS: [&str; 3] = ["/benchmark", "/buffers", "/options/transport"];

fn suite(options: &str) -> TestCommand {
    ferry(&format!("ferry suite --out out -m 8:16 -i 3 -x 1 {options}"))
        .on_one_cpu()
        .with_peripherals(Peripherals::NONE)
}

#[test]
fn with_a_gpu_every_transport_runs_on_the_buffers_that_it_supports() {
    let ran =
        suite("--benchmark bw").with_gpu().exits(0).stdout_has("Runs: 24 passed, 0 failed or aborted, 25 skipped");
    let auto = ["D D", "D H", "H D", "H H"].map(|pair| format!("bw {pair} auto"));
    let [d_d, d_h, h_d] =
        ["D D", "D H", "H D"].map(|pair| ["staged", "ipc", "resident"].map(|name| format!("bw {pair} {name}")));
    let h_h = ["shm", "tcp"].map(|name| format!("bw H H {name}"));
    let gpu_initiated = ["bw D D gpu-initiated".to_owned()];
    // The three repeats of the `auto` transport run at the start, the middle and the end of the suite.
    assert_eq!(
        ran.json_fields(RECORD, "runs", &CASE_FIELDS),
        [&auto[..], &d_d, &d_h, &auto, &h_d, &h_h, &gpu_initiated, &auto].concat()
    );
    assert_eq!(ran.file("out/results.csv").lines().count(), 1 + 24 * 2);
    assert!(ran.file(RECORD).contains(r#""suite":{"complete":true}"#));
    assert_eq!(ran.file("out/report.html").matches("<figure>").count(), 5);
    // The GPU-initiated run has a chart of its own, which is the only one without a raw copy.
    assert_eq!(ran.file("out/report.html").matches("the fastest raw copy at each size").count(), 4);
    assert_eq!(ran.json(RECORD)["runs"][19]["params"], json!({"initiator": "gpu"}));
    let ran = ran.stderr_has("] bw D D gpu-initiated").stdout_has(" gpu-initiated ");
    let converted = ran.then("ferry convert out").exits(0);
    assert_eq!(converted.stdout, converted.file("out/results.csv"));
}

/// Returns the transport of each item of `list` in the record, or `gpu` for a GPU-initiated one.
fn transports(ran: &FinishedCommand, list: &str) -> Vec<String> {
    let record = ran.json(RECORD);
    let pointers = ["/params/initiator", "/options/transport", "/transport"];
    let name = |item: &Value| pointers.iter().find_map(|pointer| Some(item.pointer(pointer)?.as_str()?.to_owned()));
    record[list].as_array().into_iter().flatten().filter_map(name).collect()
}

#[test]
fn the_initiator_filter_selects_the_gpu_initiated_cases_whatever_the_transports() {
    for (options, variable, expected) in [
        ("--transport auto", "", &["auto"; 3][..]),
        ("", "ipc", &["ipc"]),
        ("--initiator GPU", "ipc", &["gpu"]),
        ("--initiator cpu,gpu --transport ipc --repeat 2", "", &["ipc", "gpu", "ipc", "gpu"]),
    ] {
        let command = suite(&format!("--benchmark latency --buffers DD {options}"));
        let ran = command.with_env([("FERRY_TRANSPORT", variable)]).with_gpu().exits(0);
        assert_eq!(transports(&ran, "runs"), expected, "{options}");
        assert_eq!(ran.json(RECORD)["floors"].is_null(), expected == ["gpu"], "{options}");
    }
}

#[test]
fn the_gpu_initiated_cases_are_left_out_with_options_that_they_do_not_support() {
    for (options, expected) in [("", true), ("--initiator cpu", false), ("--touch", false), ("--inject flip", false)] {
        let command = suite(&format!("--benchmark latency --buffers DD {options}"));
        let ran = command.emulating(GpuEmulator::with_gpus(0)).exits(3);
        assert_eq!(ran.stdout.contains("gpu-initiated"), expected, "{options}: {}", ran.stdout);
    }
}

#[test]
fn without_p2p_access_only_the_gpu_initiated_cases_are_skipped() {
    let limits = "D D bw at 16 at least 0 MB/s\nD D bw initiator=gpu at 16 at least 0 MB/s\n";
    let ran = suite("--buffers DD --transport auto --initiator cpu,gpu --repeat 1 --expect limits")
        .emulating(GpuEmulator { peer_access: false, ..GpuEmulator::with_gpus(2) })
        .with_file("limits", limits)
        .exits(1);
    assert_eq!([transports(&ran, "runs"), transports(&ran, "skipped")], [["auto"; 3], ["gpu"; 3]]);
    let found = ran.json_fields(RECORD, "expectations", &["/found"]);
    assert!(found[0].starts_with("not a valid measurement") && found[1].contains("no P2P access"), "{found:?}");
    assert!(ran.stdout.lines().any(|line| line.contains(" gpu-initiated ") && line.contains("latency, bw, bibw")));
}

#[test]
fn a_failed_or_aborted_gpu_initiated_case_is_named_as_such() {
    let faulty = suite("--benchmark bw --initiator gpu --inject early-completion").emulating(GpuEmulator::with_gpus(1));
    faulty.exits(1).stderr_has("error: bw D D gpu-initiated: rank 1 holds wrong data");

    let running = ferry("ferry suite --out out --initiator gpu --benchmark bw -i 1000000000").with_gpu().start();
    kill_process(running.await_child(), Signal::KILL).unwrap();
    running.finish().assert_exit_code(Some(4)).stderr_has("error: bw D D gpu-initiated: ");
}

#[test]
fn without_a_gpu_the_skipped_cases_are_listed_with_reasons() {
    let ran = suite("")
        .emulating(GpuEmulator::with_gpus(0))
        .exits(0)
        .stdout_has("Runs: 15 passed, 0 failed or aborted, 114 skipped");
    let skips = ran.json_fields(RECORD, "skipped", &["/benchmark", "/buffers", "/transport", "/broke", "/reason"]);
    assert!(skips[0].starts_with("latency D D auto false ") && skips[0].contains("GPU"), "{skips:?}");
    assert!(ran.file("out/report.html").contains("it needs a device buffer"));
    ran.stdout_has("it needs a device buffer").stderr_has("[15/15] bibw H H auto, repeat 3");
}

#[test]
fn the_network_options_reach_every_run() {
    let options =
        "--benchmark bw --buffers DH,HH --transport verbs,gdr,gdrcopy --nic emu1 --gdr-limit 8 --gdrcopy-limit 8";
    let ran = suite(options).with_peripherals(Peripherals::ALL).with_gpu().exits(0);
    let paths = ["/options/transport", "/rows/0/pairs/0/paths/0/transport", "/rows/1/pairs/0/paths/0/transport"];
    assert_eq!(
        ran.json_fields(RECORD, "runs", &paths),
        ["gdrcopy gdrcopy staged", "gdr gdr staged", "verbs verbs verbs"]
    );
    assert!(ran.file("out/results.csv").contains(",emu1,") && !ran.stderr.contains("had no effect"), "{}", ran.stderr);
}

#[test]
fn repeats_are_interleaved() {
    let ran = suite("--buffers H H --transport SHM --benchmark latency,bibw --repeat 2").exits(0);
    assert_eq!(
        ran.json_fields(RECORD, "runs", &["/benchmark", "/repeat"]),
        ["latency 1", "bibw 1", "latency 2", "bibw 2"]
    );
    // The CSV file beside the record holds the same runs, and must not count as additional repeats.
    let converted = ran.then("ferry convert out").exits(0);
    assert_eq!(converted.stdout, converted.file("out/results.csv"));
    converted.then("ferry compare out out/results.json").exits(0).stdout_has("2 v 2");
}

#[test]
fn a_skipped_case_does_not_count_as_a_pass() {
    let nothing = suite("--buffers HH --transport ipc")
        .with_file(RECORD, "old")
        .exits(3)
        .stderr_has("none of the requested cases ran");
    assert_eq!(nothing.file(RECORD), "old");
    let limits = "H H bw at 16 at least 0 MB/s\nD D bw at 16 at least 0 MB/s\n";
    let gated = suite("--transport auto --expect limits")
        .emulating(GpuEmulator::with_gpus(0))
        .with_file("limits", limits)
        .exits(1);
    assert!(gated.file("out/report.html").contains("FAIL: 1 of 2 pass criteria missed"));
    assert_eq!(gated.json_fields(RECORD, "expectations", &["/met"]), ["true", "false"]);
    let gated = gated.stderr_has("missed 1 of 2 pass criteria").stdout_has("it did not run: ");
    assert!(gated.then("ferry report out -o again.html").exits(0).file("again.html").contains("MISSED"));
}

#[test]
fn nothing_runs_if_the_required_placement_is_not_met() {
    let on = |gpus, required: &str| {
        suite(&format!("--benchmark bw --transport auto --repeat 1 --require {required}"))
            .emulating(GpuEmulator::with_gpus(gpus))
    };
    on(2, "distinct-gpus").exits(0).stdout_has("Runs: 4 passed");
    for (gpus, required) in [(0, "distinct-gpus"), (1, "distinct-gpus"), (2, "distinct-nodes")] {
        assert!(
            !on(gpus, required).exits(3).fails_with(if gpus == 0 { "GPU" } else { required }).stderr.contains("[1/")
        );
    }
}

#[test]
fn wrong_data_fails_the_suite_and_the_other_cases_still_run() {
    let ran = suite("--buffers HH --transport shm,tcp --benchmark bw -c --inject flip:1:0").exits(1);
    assert_eq!(ran.json_fields(RECORD, "runs", &CASE_FIELDS), ["bw H H shm", "bw H H tcp"]);
    assert!(ran.file("out/report.html").contains("Validation FAILED"));
    ran.stderr_has("bw H H tcp: rank 1 holds wrong data").stdout_has("0 passed, 2 failed");
}

#[test]
fn a_run_that_dies_is_neither_a_pass_nor_a_skip() {
    let running =
        ferry("ferry suite --out out --buffers HH --transport shm --benchmark bw -i 1000000000 --repeat 2").start();
    kill_process(running.await_child(), Signal::KILL).unwrap();
    let ended = running
        .finish()
        .assert_exit_code(Some(4))
        .stderr_has("error: bw H H shm: ")
        .stderr_has("exited with signal: 9");
    ended.stdout_has("Aborted before the first result").stdout_has("0 passed, 1 failed or aborted, 0 skipped");
}

#[test]
fn bad_usage_is_rejected_before_any_run() {
    for (options, file, cause) in [
        ("", "out", "cannot create the directory out"),
        ("", "out/report.html/file", "cannot write out/report.html"),
        ("--expect limits", "limits", "limits: line 1, 'text'"),
        ("--buffers MM", "file", "managed buffers"),
        ("--initiator gpu --buffers HH", "file", "add DD to --buffers"),
        ("--initiator cpu,gpu --touch", "file", "cannot be combined with --touch"),
        ("--initiator gpu --inject flip", "file", "supports only the faults"),
        ("--inject no-fence", "file", "--inject no-fence needs --initiator gpu"),
    ] {
        assert!(!suite(options).with_file(file, "text").exits(2).fails_with(cause).stderr.contains("[1/"));
    }
}

#[test]
fn a_collective_that_is_named_needs_mpi_and_buffers_of_one_kind() {
    let run = suite("--benchmark AllReduce").exits(3).stderr_has("needs an MPI launcher");
    assert!(run.stdout.contains("0 passed, 0 failed or aborted, 2 skipped"), "{}", run.stdout);
    for (options, cause) in [
        ("--benchmark bw,bcast --transport shm", "--benchmark bcast measures your MPI library"),
        ("--benchmark collectives --buffers DH", "a collective needs HH or DD"),
        ("--benchmark bcast --touch", "--touch does not apply to bcast"),
        ("--benchmark bcast --inject flip", "--inject applies to the pt2pt benchmarks"),
    ] {
        suite(options).exits(2).fails_with(cause);
    }
}

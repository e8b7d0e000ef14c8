//! Tests of the benchmark options `--repeat` and `--time-per-size`.

use std::collections::BTreeSet;

use rustix::process::Signal;

use crate::support::{EMPTY_RECORD, await_exit, ferry};

#[test]
fn each_repeat_is_a_fresh_run_in_one_record() {
    let ran = ferry("ferry_latency -m 2 -i 5 --repeat 3 --json r.json --csv r.csv -- H H").exits(0);
    assert_eq!((ran.sizes(), ran.stdout.matches("Latency Test").count()), (vec![1, 2, 1, 2, 1, 2], 3));
    assert_eq!(ran.json_fields("r.json", "runs", &["/repeat", "/complete"]), ["1 true", "2 true", "3 true"]);
    assert_eq!(BTreeSet::from_iter(ran.json_fields("r.json", "runs", &["/options/seed"])).len(), 3);
    assert!(ran.file("r.csv").lines().last().unwrap().starts_with("3,latency,H H,auto,2,"));
}

#[test]
fn repeats_stop_at_the_first_failure_and_keep_it() {
    let ran =
        ferry("ferry bw -m 8:8 -i 2 -c --repeat 3 --inject flip:1:0 --json r.json").exits(1).stderr_has("wrong data");
    assert_eq!(ran.json_fields("r.json", "runs", &["/repeat"]), ["1"]);
    let rejected =
        ferry("ferry bw --transport ipc --repeat 3 --json r.json").with_file("r.json", EMPTY_RECORD).exits(3);
    assert_eq!(rejected.fails_with("needs a device buffer").file("r.json"), EMPTY_RECORD);
    ferry("ferry bw --repeat 2 --csv absent/r.csv").exits(2).fails_with("cannot write absent/r.csv");
    ferry("ferry bw --repeat 0").exits(2).fails_with("from 1 to 100");
}

#[test]
fn a_repeat_ends_with_the_program_that_started_it() {
    let running = ferry("ferry_latency -i 1000000000 --repeat 2").start_and_await_header();
    let repeat = running.await_child();
    running.signal(0, Signal::KILL);
    running.finish().assert_exit_code(None);
    await_exit(repeat);
}

#[test]
fn time_per_size_reduces_the_iterations_after_the_first_size() {
    for (seconds, counts) in [("1e-9", "10000 10 10"), ("1000000", "10000 10000 100")] {
        let ran = ferry(&format!("ferry_latency -m 2 --time-per-size {seconds} --json r.json")).exits(0);
        let fields = ["/rows/0/pairs/0/timing/iterations", "/rows/1/pairs/0/timing/iterations", "/rows/1/warmup"];
        assert_eq!(ran.json_fields("r.json", "runs", &fields), [counts]);
    }
}

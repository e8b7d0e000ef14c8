//! Tests of the exit codes and the output file of `ferry baseline`. The tests of `ferrybench-report` cover its criteria.

use super::with_logs;
use crate::support::ferry;

#[test]
fn the_file_passes_its_inputs_and_fails_a_slower_result() {
    let run = with_logs("ferry baseline n0.log n1.log n2.log --buffers DD -o limits", 19).exits(0);
    let run = run.stderr_has("wrote 1 pass criterion from 3 runs to limits");
    assert!(run.file("limits").contains("D D latency from 1 B to 512 B at most 6.1 us"), "{}", run.file("limits"));
    let run = run.then("ferry compare --expect limits n3.log --buffers DD").exits(0);
    let run = run.then("ferry compare --expect limits n19.log --buffers DD").exits(1).stdout_has("MISSED");
    assert_eq!(run.file("limits"), run.then("ferry baseline n0.log n1.log n2.log --buffers DD").exits(0).stdout);
}

#[test]
fn no_file_is_lost() {
    let earlier = "# Pass criteria from ferry baseline\n8 GPUs # edited\n";
    let run =
        with_logs("ferry baseline n0.log -o limits", 20).with_file("limits", earlier).exits(2).stderr_has("--buffers");
    assert_eq!(run.file("limits"), earlier);
    let run = run.then("ferry baseline . --buffers DD -o limits").exits(0);
    let backup = run.stderr.lines().find_map(|line| line.split_once("kept in ")).unwrap().1;
    assert_eq!(run.file(&format!("{backup}/limits")), earlier);
    assert!(!run.file("limits").contains("Warning"), "{}", run.file("limits"));
    let run = run.then("ferry baseline n0.log --buffers DD -o n1.log").exits(2).stderr_has("is not replaced");
    run.then("ferry baseline n0.log --buffers DD -o n0.log").exits(2).stderr_has("is an input");
}

#[test]
fn a_percentile_is_checked_from_a_record() {
    let run = ferry("ferry latency -m 8:8 -i 100 -x 1 --json r.json H H");
    let run = run.with_file("limits", "H H latency p97 at 8 B at most 100000 ms").exits(0);
    run.then("ferry compare --expect limits r.json").exits(0).stdout_has("1 of 1 pass criteria met");
}

//! Tests of what each command does when its output file already exists: keep a backup, replace it, or refuse to run.

use std::fs;
use std::path::PathBuf;

use rustix::process::{Signal, kill_process};

use crate::support::{FinishedCommand, ferry};

const SUITE: &str = "ferry suite --out out --buffers HH --transport shm -m 8:16 -x 1";

/// Returns the `.earlier-*` backup directories in a subdirectory of the command's working directory.
fn backup_dirs(ran: &FinishedCommand, dir: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(ran.dir.path().join(dir)).unwrap().map(Result::unwrap);
    entries
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(".earlier-"))
        .map(|entry| entry.path())
        .collect()
}

fn suite_files(dir: PathBuf) -> [String; 3] {
    ["results.json", "results.csv", "report.html"].map(|name| fs::read_to_string(dir.join(name)).unwrap())
}

#[test]
fn a_second_suite_moves_the_first_where_compare_does_not_pool_it() {
    let first = ferry(&format!("{SUITE} -i 3")).exits(0);
    let files = suite_files(first.dir.path().join("out"));
    let second = first.then(&format!("{SUITE} -i 4")).exits(0).stderr_has("the earlier results are kept in ");
    assert_eq!(backup_dirs(&second, "out").into_iter().map(suite_files).collect::<Vec<_>>(), [files]);
    assert_eq!(second.json_fields("out/results.json", "runs", &["/options/iterations"]), ["4"; 3]);
    assert_eq!(fs::read_dir(second.dir.path().join("out")).unwrap().count(), 4);
    second.then("ferry compare out out").exits(0).stdout_has("1 v 1");
}

#[test]
fn a_killed_suite_keeps_the_earlier_results_and_fails_as_a_baseline() {
    let first = ferry(&format!("{SUITE} -i 3")).exits(0);
    let files = suite_files(first.dir.path().join("out"));
    let mut running = first.then(&format!("{SUITE} -i 3 --benchmark latency --repeat 100")).start();
    running.await_stderr("repeat 3");
    kill_process(running.pid(), Signal::KILL).unwrap();
    let killed = running.finish();
    let kept = backup_dirs(&killed, "out").remove(0);
    assert_eq!(suite_files(kept.clone()), files);
    assert!(killed.file("out/results.json").contains(r#""suite":{"complete":false}"#));
    let line = format!("ferry compare out {} --threshold 100000", kept.display());
    killed.then(&line).exits(1).stdout_has("the base run did not finish");
}

#[test]
fn a_suite_is_rejected_while_another_writes_to_its_directory() {
    let mut running = ferry(&format!("{SUITE} -i 1000000000")).start();
    running.await_child();
    let line = format!("{SUITE} -i 3")
        .replace("--out out", &format!("--out /proc/{}/cwd/out", running.pid().as_raw_nonzero()));
    ferry(&line).exits(2).fails_with("another ferry suite is writing to");
    kill_process(running.pid(), Signal::TERM).unwrap();
    running.await_stderr("interrupted");
    running.finish().then(&format!("{SUITE} -i 3")).exits(0);
}

#[test]
fn a_file_of_another_kind_is_never_replaced() {
    let log = "# OSU MPI Latency Test\n8 1.00\n";
    let profile = include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/profile-1.json"));
    for (line, name, text) in [
        ("ferry_latency -m 1 --json", "thesis.txt", "Chapter 1\n"),
        ("ferry_latency -m 1 --json", "profile.json", profile),
        ("ferry_latency -m 1 --repeat 2 --csv", "budget.csv", "item,cost\n"),
        ("ferry limits --json", "osu.log", log),
        ("ferry matrix --ranks 2 --html", "index.html", "<!DOCTYPE html><title>Home</title>"),
        ("ferry verify --json", "thesis.txt", "Chapter 1\n"),
        ("ferry doctor --json", "profile.json", profile),
        ("ferry tune --out", "thesis.txt", "Chapter 1\n"),
        ("ferry compare log log -o", "notes.md", "# Notes\n"),
        ("ferry compare log log -o", "check.log", "PASS: test_a\nERROR: test_b\n"),
        ("ferry report log -o", "logo.svg", "<svg xmlns='http://www.w3.org/2000/svg'/>"),
        ("ferry report log -o", "index.html", "<!DOCTYPE html><title>Home</title>"),
    ] {
        let ran = ferry(&format!("{line} {name}")).with_file("log", log).with_file(name, text).exits(2);
        assert_eq!(ran.stderr_has(&format!("{name} exists and is not ")).file(name), text, "{line}");
    }
}

#[test]
fn a_chart_or_a_page_replaces_an_earlier_one() {
    for name in ["a.svg", "a.png", "a.html"] {
        let line = format!("ferry report log -o {name}");
        ferry(&line).with_file("log", "# OSU MPI Latency Test\n8 1.00\n").exits(0).then(&line).exits(0);
    }
}

#[test]
fn a_record_is_deleted_only_once_the_run_that_replaces_it_has_succeeded() {
    let line = "ferry_latency -m 1:4M -x 0 --json r.json --csv r.csv";
    let short = format!("{} -i 1", line.replace("4M", "2"));
    let succeeded = ferry(&short).with_file("r.json", "").exits(0).then(&short).exits(0);
    assert_eq!(backup_dirs(&succeeded, "."), [] as [PathBuf; 0]);
    let (record, csv) = (succeeded.file("r.json"), succeeded.file("r.csv"));

    let mut running = succeeded.then(&format!("{line} -i 100000")).start();
    running.await_line("2 ");
    running.signal(1, Signal::KILL);
    let aborted = running.finish().assert_exit_code(Some(4)).stderr_has("the earlier results are kept in ");
    let kept = backup_dirs(&aborted, ".").remove(0);
    assert_eq!(["r.json", "r.csv"].map(|name| fs::read_to_string(kept.join(name)).unwrap()), [record, csv]);
    assert_eq!(aborted.recorded_run()["complete"], false);
}

#[test]
fn a_failed_compare_command_replaces_an_earlier_pass_with_an_error() {
    let log = "# OSU MPI Latency Test\n8 1.00\n";
    for (name, error) in
        [("junit.xml", r#"errors="1""#), ("c.json", r#""passed": false"#), ("c.md", "**ERROR"), ("c", "ERROR")]
    {
        for bad in ["absent", "log --expect absent", "log --threshold much"] {
            let passed = ferry(&format!("ferry compare log log -o {name}")).with_file("log", log).exits(0);
            let rejected = passed.then(&format!("ferry compare log {bad} -o {name}")).exits(2);
            assert!(rejected.file(name).contains(error) && !rejected.file(name).contains("PASS"), "{name}: {bad}");
            rejected.then(&format!("ferry compare log log -o {name}")).exits(0);
        }
    }
}

//! Tests of `ferry verify --launch` and `--vary env:NAME`, which start new ranks for each cell (one combination of
//! buffers, transport and settings).

use ferrybench_emulator::GpuEmulator;
use rustix::process::{Pid, Signal, kill_process};

use super::{SMALL, verify};
use crate::support::{TestCommand, await_exit, ferry, run_in_background};

/// Builds a stress test whose launcher is the shell script `script`, which gets the ranks' command as its arguments.
fn with_launch_script(options: &str, script: &str) -> TestCommand {
    let mut run = verify(&format!("{SMALL} {options}")).with_file("my launcher", script);
    run.command.args(["--launch", "sh 'my launcher'"]);
    run
}

#[test]
fn each_cell_gets_a_launch_of_its_own_with_its_variables() {
    let script = "echo \"${A-unset} $B\" >>launches; exec \"$@\"";
    let run = with_launch_script("--transport shm,tcp --vary env:A=1, --vary env:B=x,y;$(z) H H", script);
    let run = run.with_env([("A", "inherited")]).exits(0);
    assert_eq!(run.file("launches"), "1 x,y\n1 $(z)\nunset x,y\nunset $(z)\n".repeat(2));
}

#[test]
fn a_variable_reaches_the_ranks_through_a_launcher_that_drops_it_and_labels_their_lines() {
    let machines = [0, 1].map(|gpus| serde_json::to_string(&GpuEmulator::with_gpus(gpus)).unwrap()).join(";");
    let script = "echo a banner; env -u FERRY_EMULATED_MACHINE sh -c \"$*\" | sed 's/^/[1,0]<stdout>: /; s/$/\\r/'";
    let run = with_launch_script(&format!("--transport ipc --vary env:FERRY_EMULATED_MACHINE={machines} D H"), script);
    assert_eq!(run.emulating(GpuEmulator::with_gpus(1)).exits(0).cell_fields(&["/outcome"]), ["skipped", "pass"]);
}

#[test]
fn a_replay_keeps_the_launcher_and_the_variables() {
    let mut run = verify(&format!("{SMALL} --transport shm --inject flip --vary env:A=x,$y; H H"));
    run.command.args(["--launch", "env B='1 2'"]);
    let replayed = run.exits(1).replay_command().exits(1).stdout_has("env:A=x,$y\n").stdout_has("Found: flipped bits");
    replayed.stdout_has("--launch \"env B='1 2'\"");
}

#[test]
fn a_secret_in_the_launchers_command_is_neither_printed_nor_stored() {
    let mut run = verify(&format!("{SMALL} --transport shm --inject flip H H"));
    run.command.args(["--launch", "env API_TOKEN=hush"]);
    let run = run.exits(1).stdout_has("API_TOKEN=(withheld)");
    let everything = run.file("r.json") + &run.stdout + &run.stderr;
    assert!(!everything.contains("hush"), "{everything}");
}

#[test]
fn a_secret_in_an_option_of_the_launcher_is_neither_printed_nor_stored() {
    let launch = "sh launch.sh --token hush --password=hush -p hush oci://ann:hush@registry/x -n 2";
    for (script, code, kept) in [
        ("shift 8; exec \"$@\"", 1, "sh launch.sh --token '(withheld)'"),
        ("echo unknown options \"$@\" >&2; exit 1", 4, "unknown options --token (withheld)"),
        ("echo the password $5 has expired >&2; exit 1", 4, "the password (withheld) has expired; to see the"),
    ] {
        let mut run = verify(&format!("{SMALL} --transport shm --inject flip H H")).with_file("launch.sh", script);
        run.command.args(["--launch", launch]);
        let run = run.exits(code);
        let everything = run.file("r.json") + &run.stdout + &run.stderr;
        assert!(run.file("r.json").contains(kept) && !everything.contains("hush"), "{everything}");
    }
    let run = verify("--launch API_TOKEN=hush").exits(3).fails_with("cannot start API_TOKEN=(withheld)");
    assert!(!run.stdout.contains("hush"), "{}", run.stdout);
}

#[test]
fn a_failed_launch_does_not_pass() {
    for (script, cause) in [
        (
            "echo not enough slots >&2; exit 1",
            "before any rank had started the stress test (exit status: 1): not enough slots",
        ),
        ("true", "before any rank had started the stress test (exit status: 0)"),
        ("\"$@\"; exit 9", "(exit status: 9)"),
    ] {
        assert_eq!(
            with_launch_script("--transport shm H H", script).exits(4).stderr_has(cause).cell_fields(&["/outcome"]),
            ["broke"]
        );
    }
    verify("--launch true --inject flip --transport shm H H").exits(4).stdout_has("NOT A RESULT: a fault is injected");
    verify("--launch ./no-such-launcher").exits(3).fails_with("cannot start ./no-such-launcher");
}

#[test]
fn a_silent_launch_is_killed_and_only_its_cell_aborts() {
    let _background = run_in_background();
    let script = "[ $A = go ] && exec \"$@\"; echo $$ >pid; trap '' TERM; exec sleep 1000";
    let run = with_launch_script("--transport shm --timeout 2 --vary env:A=stall,go H H", script).exits(4);
    assert_eq!(run.cell_fields(&["/outcome"]), ["broke", "pass"]);
    await_exit(
        Pid::from_raw(run.stderr_has("it produced no output for 7s").file("pid").trim().parse().unwrap()).unwrap(),
    );
}

#[test]
fn killed_ranks_abort_one_cell_and_ranks_exit_with_their_parent() {
    let line = format!("ferry verify {SMALL} --transport shm,tcp --duration 1000 --json r.json H H");
    let mut stress = ferry(&line).start();
    stress.await_stderr("H H, tcp");
    let victim = stress.await_long_lived_child();
    kill_process(victim, Signal::KILL).unwrap();
    stress.await_stderr(": aborted");
    await_exit(victim);
    let orphan = stress.await_long_lived_child();
    kill_process(stress.pid(), Signal::KILL).unwrap();
    await_exit(orphan);
    let cells = stress.finish().assert_exit_code(None).cell_fields(&["/outcome", "/reason"]);
    assert_eq!(cells[1], "broke the stress test ended before this cell had finished");
}

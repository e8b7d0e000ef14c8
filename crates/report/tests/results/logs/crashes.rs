//! Tests the detection of runs in a log that crashed, before or after their first row.

use ferrybench_analysis::explain::Explanation;
use itertools::Itertools;

use super::{PLAIN_LOG, sample_log};
use crate::support::{cells, latencies, load_error, osu_table, read};

const CRASH_MESSAGES: [&str; 12] = [
    "srun: error: n2: task 1: Bus error",
    "slurmstepd: error: *** STEP 7.0 ON n1 CANCELLED AT 2026-02-09T03:15:20 DUE TO TIME LIMIT ***",
    "[n1:42] *** Process received signal ***",
    "[n1:42:0:42] Caught signal 11 (Segmentation fault: address not mapped to object)",
    "prterun noticed that process rank 1 with PID 42 on node n2 exited on signal 9 (Killed).",
    "=   BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES",
    "Abort(15) on node 1 (rank 1 in comm 0): Fatal error in PMPI_Waitall",
    "[n1:42] *** An error occurred in MPI_Waitall",
    "n2.example.org: rank 1 died from signal 11",
    "=>> PBS: job killed: walltime 620 exceeded limit 600",
    "Killed",
    "^C",
];

/// Puts a complete run before `log`, and returns what `ferry explain` reports about aborted runs.
fn abort_findings(log: &str) -> Vec<String> {
    let results = read(latencies(|_| 1.0) + log);
    let lines = Explanation::analyze_all(&results).unwrap().iter().flat_map(Explanation::lines).collect_vec();
    let findings = lines.iter().tuple_windows().filter(|(line, _)| line.contains("Finding: the run aborted"));
    findings.map(|(title, evidence)| format!("{} {}", title.trim(), evidence.trim())).collect()
}

#[test]
fn a_run_that_crashes_midway_is_incomplete_and_the_message_is_quoted() {
    assert_eq!(cells(&read(sample_log("died-midway.txt")), "status"), ["incomplete"; 9]);
    for (crash, end) in
        CRASH_MESSAGES.into_iter().cartesian_product(["\n", " "]).filter(|&pair| pair != ("Killed", " "))
    {
        let found = abort_findings(&format!("{}{end}{crash}\nSignal: 11\n", PLAIN_LOG.trim_end()));
        let words = crash.split_whitespace().join(" ");
        assert!(
            matches!(&found[..], [one] if one.contains("after 2 B") && one.ends_with(&words)),
            "{crash}: {found:?}"
        );
    }
    let error_first = format!("flux-job: task(s) exited with exit code 143\n{PLAIN_LOG}");
    assert_eq!(cells(&read(error_first), "status"), ["incomplete"; 3]);
}

#[test]
fn a_crash_after_the_last_size_or_another_command_does_not_abort_the_run() {
    let crash = CRASH_MESSAGES[0];
    for log in [
        format!("{}{crash}\n", latencies(|_| 1.0)),
        format!("$ srun osu_latency -m 2\n{PLAIN_LOG}{crash}\n"),
        format!("{PLAIN_LOG}$ ./a.out\n{crash}\n"),
        format!("{PLAIN_LOG}srun osu_allreduce_persistent\n{crash}\n"),
        format!("{PLAIN_LOG}{}{crash}\n", osu_table("MPI Allreduce Persistent Latency", [])),
        format!("{PLAIN_LOG}[n1:42] tl_cuda_context.c:60 TL_CUDA ERROR failed to initialize\n"),
    ] {
        assert_eq!(abort_findings(&log), [""; 0], "{log}");
    }
    assert!(read(latencies(|_| 1.0) + crash).notes[0].contains("is complete, but line 26 says: srun: error"));
}

#[test]
fn a_run_that_gave_no_rows_is_kept() {
    let crash = CRASH_MESSAGES[0];
    for (log, cause) in [
        (osu_table("MPI Bandwidth", []), "the table at line 26 has no rows"),
        ("# ferrybench Bandwidth Test v0.1.0\n".into(), "the table at line 26 has no rows"),
        (format!("{}{crash}\n", osu_table("MPI Bandwidth", [])), "line 28 says: srun: error"),
        (format!("$ srun osu_bw D D\n{crash}\n"), "the command at line 26 printed no table; line 27 says: srun: error"),
        (format!("+ srun ferry bw\n{crash}\n"), "the command at line 26 printed no table"),
        (
            format!("mpirun osu_bw\n{crash}\nmpirun osu_bw\n{}", osu_table("MPI Bandwidth", [(1, 1.0)])),
            "the command at line 26",
        ),
        ("$ ./osu_bw\nbash: ./osu_bw: No such file or directory\n".into(), "No such file"),
    ] {
        let found = abort_findings(&log);
        assert!(
            matches!(&found[..], [one] if one.contains("before its first row") && one.contains(cause)),
            "{log}{found:?}"
        );
    }
}

#[test]
fn a_script_or_a_manual_is_no_run() {
    for text in [
        "#!/bin/bash\n#SBATCH -N2\nsrun osu_bw D D\nstatus='Segmentation fault'\n",
        "srun osu_bw D D > out\ngrep \"# OSU MPI Bandwidth Test v7.4\" out || echo 'BAD TERMINATION'\n",
        "# OSU MPI Bandwidth Test\n\n```\n$ mpirun -np 2 osu_bw\n```\nOld drivers give a Bus error.\n",
        "Run it:\n\n    $ mpirun -np 2 osu_bw\n\nIf it ends with Segmentation fault, load CUDA.\n",
        "$ osu_bw -v\n# OSU MPI Bandwidth Test v7.4\n",
        "$ srun osu_bw > out.txt\n$ echo done\n",
    ] {
        assert!(load_error(text).contains("it contains no table"), "{text}");
    }
}

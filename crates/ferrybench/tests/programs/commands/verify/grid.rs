//! Tests of the grid of settings that `ferry verify` covers, its JSON output and HTML report, and its usage errors.

use ferrybench_emulator::GpuEmulator;

use super::{SMALL, verify};
use crate::support::{EMPTY_RECORD, ferry};

#[test]
fn the_grid_says_what_passed_failed_and_was_skipped() {
    let run = verify(&format!("{SMALL} --vary Transport=SHM,tcp,ipc --vary inject=,flip:above=100 H H")).exits(1);
    let grid: Vec<_> = run.stdout.lines().skip_while(|line| *line != "Grid").skip(1).take(4).collect();
    assert_eq!(
        grid.iter().map(|row| row.split_whitespace().collect::<Vec<_>>().join(" ")).collect::<Vec<_>>(),
        [
            "buffers transport inject=(unset) inject=flip:above=100",
            "H H shm pass FAIL",
            "H H tcp pass FAIL",
            "H H ipc skipped skipped"
        ]
    );
    let run = run.stdout_has("it needs a device buffer").stdout_has("Cells: 2 passed, 2 failed, 0 aborted, 2 skipped");
    run.stdout_has("Found: flipped bits, only above 100 B, only with inject=flip:above=100\n")
        .stdout_has("smallest: 101 B");
}

#[test]
fn the_same_seed_repeats_a_stress_test() {
    let found = |seed| {
        let line = format!(
            "ferry verify {SMALL} --duration 0.001 --seed {seed} --json r.json --transport shm --inject swap:1:40 H H"
        );
        ferry(&line).on_one_cpu().exits(1).cell_fields(&["/findings/0/mismatch", "/tally"])
    };
    assert!(found(7) == found(7) && found(7) != found(8));
}

#[test]
fn the_record_appears_in_a_report_but_cannot_be_charted_or_converted() {
    let run = verify(&format!("{SMALL} --transport shm --inject truncate --vary env:NOTE=<b>bold</b> H H")).exits(1);
    let run = run.then("ferry_bw -m 8 -i 2 --json bw.json").exits(0).then("ferry report . -o page.html").exits(0);
    let page = run.file("page.html");
    for text in [
        "The stress test FAILED",
        "Found: truncated",
        "NOT A RESULT: a fault is injected",
        "--replay",
        "&#60;b&#62;bold",
        "<svg",
    ] {
        assert!(page.contains(text) && !page.contains("<b>"), "{text}");
    }
    let run = run.then("ferry report r.json -o stress.html").exits(0);
    assert!(!run.file("stress.html").contains("Not validated"));
    let run = run.then("ferry report . -o bw.svg").exits(0).stderr_has("a stress test that FAILED");
    let run = run.then("ferry report r.json -o stress.svg").exits(2).fails_with("no curves to draw");
    let run = run.then("ferry report r.json --baseline bw.json -o stress.html").exits(2).fails_with("has none");
    let run =
        run.then("ferry convert r.json").exits(2).fails_with("a stress test that FAILED, which only ferry report");
    run.then("ferry convert .").exits(0).stderr_has("a stress test");
}

#[test]
fn a_cell_that_aborts_does_not_affect_the_others() {
    let faulty = GpuEmulator { fault_after: 40, ..GpuEmulator::with_gpus(1) };
    let run = verify(&format!("{SMALL} --vary buffers=DH,HH --transport auto,ipc")).emulating(faulty).exits(4);
    assert_eq!(run.cell_fields(&["/outcome"]), ["broke", "pass", "broke", "skipped"]);
    run.stdout_has("ABORTED").stderr_has("CUDA_ERROR_ILLEGAL_ADDRESS").stderr_has("in the trial size=");
}

#[test]
fn with_nothing_to_run_it_says_why_and_keeps_an_earlier_record() {
    let run =
        verify("--transport ipc,staged D D").emulating(GpuEmulator::with_gpus(0)).with_file("r.json", EMPTY_RECORD);
    assert_eq!(
        run.exits(3).stderr_has("none of the requested cases ran: ").stderr_has("no GPU").file("r.json"),
        EMPTY_RECORD
    );
    verify("--transport shm -m 1024G H H").exits(3).stderr_has("the buffers do not fit");
}

#[test]
fn a_requested_transport_that_never_ran_does_not_pass() {
    for named in ["--transport shm,IPC", "--vary transport=shm,IPC"] {
        let run = verify(&format!("{SMALL} {named} H H"))
            .exits(3)
            .stderr_has("transport ipc was requested, but ran in no cell: ");
        assert_eq!(run.cell_fields(&["/outcome"]), ["pass", "skipped"]);
    }
    verify(&format!("{SMALL} H H")).exits(0).stdout_has("it needs a device buffer");
    verify(&format!("{SMALL} --transport shm,ipc --vary buffers=HH,DH")).with_gpu().exits(0).stdout_has(", 2 skipped");
}

#[test]
fn bad_usage_is_rejected_before_anything_runs() {
    let many = (1..=200).map(|count| count.to_string()).collect::<Vec<_>>().join(",");
    for (options, cause) in [
        ("D", "<DST>"),
        ("--vary chunk", "expected NAME=VALUE"),
        ("--vary speed=1,2", "'speed' cannot be varied; these can: buffers, transport, "),
        ("--vary chunk=1K,lots", "'lots' is not a size"),
        ("--vary streams=both", "possible values: blocking, non-blocking"),
        ("--vary transport=shm,mail", "'mail' is not a transport"),
        ("--vary buffers=DX", "'DX' is not a pair"),
        ("--vary env:A-B=1", "not the name of a variable"),
        ("--vary env:FERRY_TOKEN=a,b", "cannot be varied"),
        ("--vary chunk=1K --chunk 2K", "chunk is given twice"),
        ("--vary buffers=DD H H", "buffers is given twice"),
        (&format!("--vary chunk={many}"), "at most 4096 cells"),
        ("--replay size=8,sideways", "'sideways' is not a valid part of a trial"),
        ("--replay window=2", "needs size="),
        ("--replay size=64M,many-allocations", "does not fit"),
        ("--benchmark bw", "expected collectives, nonblocking, one-sided, all, or a collective"),
        ("--benchmark bcast --transport shm", "it cannot use the transport shm"),
        ("--benchmark bcast --vary chunk=1K,2K", "--chunk cannot be combined with --benchmark"),
        ("--benchmark bcast --self-test", "cannot be used with"),
        ("--benchmark bcast --replay size=8,overwrite", "'overwrite' is not a valid part of a trial"),
        ("--benchmark bcast --replay size=6,type=mpi_int", "6 B is not a multiple of the size of MPI_INT"),
        ("--benchmark bcast -m 4G", "MPI counts elements in an int"),
        ("-M 1M", "--mem-limit needs --benchmark"),
        ("--inject melt", "the faults are"),
        ("--duration 1e12", "limit of a year"),
        ("--self-test -W 1", "a window of at least 2"),
        ("--self-test --inject flip", "cannot be used with"),
        ("--launch 'mpirun", "with its quotes closed"),
        ("--json missing/r.json", "cannot write missing/r.json"),
    ] {
        ferry(&format!("ferry verify {options}")).exits(2).fails_with(cause);
    }
}

#[test]
fn a_benchmark_without_a_launcher_exits_3_and_suggests_launch() {
    ferry("ferry verify --benchmark AllReduce,nonblocking").exits(3).stderr_has("pass it with --launch");
}

#[test]
fn a_duration_that_is_too_short_for_full_rounds_gives_each_cell_a_partial_one() {
    // A full round at these sizes checks gigabytes, and the five cells of this grid have 0.2 s each.
    let run = ferry(
        "ferry verify H H --transport tcp -m 16M --vary window-size=60,61,62,63,64 --duration 1 --seed 1 --json r.json",
    )
    .exits(0);
    let run =
        run.stdout_has("pass (partial)").stdout_has("5 passed (5 partial)").stdout_has("raise it for a full test");
    for scenario in ["sizes", "offsets", "windows", "many-allocations", "reallocation", "overwrite"] {
        assert!(!run.cell_fields(&[&format!("/tally/trials/{scenario}")]).contains(&"-".into()), "{scenario}");
    }
}

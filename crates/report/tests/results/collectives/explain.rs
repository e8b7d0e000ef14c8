//! Tests the findings in the curves of collectives and one-sided calls.

use ferrybench_analysis::explain::{CurveVerdict, Explanation, footer_lines};
use ferrybench_record::{NoteCode, Run};
use itertools::Itertools;

use super::synthetic::{healthy, printed, run};
use super::{osu_log, record, with_straggler, with_wrong_data};
use crate::support::read;

#[track_caller]
fn explain(text: &str) -> Explanation {
    Explanation::analyze_all(&read(text)).unwrap().into_iter().exactly_one().ok().unwrap()
}

fn titles(curve: &Explanation) -> Vec<&str> {
    curve.findings.iter().map(|finding| &*finding.title).collect()
}

fn commands(curve: &Explanation) -> Vec<&str> {
    curve.findings[0].causes.iter().map(|cause| &*cause.command).collect()
}

fn step(size: usize) -> f64 {
    healthy(size) + if size >= 16384 { 400.0 } else { 0.0 }
}

#[test]
fn healthy_curves_have_no_findings() {
    let eager_then_rendezvous = |size| if size < 4096 { 0.4 } else { healthy(size) };
    let runs = [
        run("allreduce", 4, healthy),
        run("iallgather", 4, healthy),
        run("barrier", 4, healthy),
        run("bcast", 4, eager_then_rendezvous),
        run("alltoall", 512, |size| 1500.0 + size as f64),
    ];
    for run in runs {
        assert_eq!(footer_lines(&run), [""; 0]);
        for text in [printed(&run, true), record([run])] {
            assert!(explain(&text).verdict == CurveVerdict::Healthy, "{text}");
        }
    }
}

#[test]
fn a_step_suggests_pinning_the_algorithm_of_the_library_that_ran() {
    let over = |name, library: &str| {
        let mut run = run(name, 6, step);
        run.mpi.as_mut().unwrap().version = library.into();
        explain(&record([run]))
    };
    let open_mpi = over("allreduce", "Open MPI v5.0.3");
    assert_eq!(titles(&open_mpi), ["a sharp slowdown between 8192 and 16384 B"]);
    let pinned = "OMPI_MCA_coll_tuned_use_dynamic_rules=1 OMPI_MCA_coll_tuned_allreduce_algorithm=1";
    assert_eq!(commands(&open_mpi)[0], format!("mpirun -np 6 env {pinned} ferry allreduce -m 8192:16384 -d cuda"));
    assert!(
        commands(&over("ibcast", "MPICH 4.2"))[0]
            .contains("none MPIR_CVAR_IBCAST_INTRA_ALGORITHM=sched_binomial ferry ibcast")
    );
    assert!(!over("gatherv", "Open MPI v5.0.3").lines().any(|line| line.contains("algorithm")));

    let log = explain(&osu_log("MPI Allreduce Latency", step));
    assert!(commands(&log)[0].starts_with(&format!("mpirun env {pinned} MPIR_CVAR_")));
    let variable = "MPIR_CVAR_ALLREDUCE_INTRA_ALGORITHM";
    let set =
        explain(&format!("$ mpirun -np 4 -x {variable}=smp osu_allreduce{}", osu_log("MPI Allreduce Latency", step)));
    assert_eq!(commands(&set)[0], format!("mpirun -np 4 env -u {variable} ferry allreduce -m 8192:16384"));
}

#[test]
fn a_step_that_a_straggler_explains_or_a_repeat_lacks_is_only_a_note() {
    let (stepped, mut disturbed) = (run("allreduce", 4, step), run("allreduce", 4, step));
    disturbed.rows[14].rank_times.as_mut().unwrap().stragglers = vec![2];
    for (runs, why) in [
        (vec![disturbed], "the other ranks waited for rank 2 on node0000 there"),
        (vec![stepped.clone(), stepped, run("allreduce", 4, healthy)], "one repeat took only 14.0 µs"),
    ] {
        let curve = explain(&record(runs));
        assert!(curve.findings.is_empty() && curve.lines().any(|line| line.contains(why)), "{why}");
    }
}

#[test]
fn a_size_that_is_slower_than_a_larger_one_is_found_in_the_footer_too() {
    let run = run("ialltoall", 4, |size| if (512..=2048).contains(&size) { 55.0 } else { healthy(size) });
    let title = "small messages slower than large ones, from 512 to 2048 B";
    assert_eq!(
        footer_lines(&run).into_iter().filter(|line| line.contains("Finding")).collect_vec(),
        [format!("# Finding: {title}")]
    );
    assert_eq!(titles(&explain(&record([run]))), [title]);
}

#[test]
fn a_fixed_cost_names_the_known_cause_first() {
    let mut time_sliced = run("allreduce", 4, |size| 4000.0 + healthy(size));
    time_sliced.notes.add(NoteCode::GpuTimeSliced.info("ranks share a GPU without MPS"));
    let curve = explain(&printed(&time_sliced, false));
    assert_eq!(titles(&curve), ["a large fixed cost per call, from 1 to 1048576 B"]);
    assert!(commands(&curve)[0].starts_with("nvidia-cuda-mps-control -d && mpirun -np 4 ferry allreduce"));

    let on_one_cpu = |mut run: Run| {
        run.ranks.iter_mut().for_each(|rank| rank.cpu.id = 0);
        explain(&record([run]))
    };
    let barrier = on_one_cpu(run("barrier", 3, |_| 4000.0));
    assert_eq!(titles(&barrier), ["a large fixed cost per call"]);
    assert_eq!(commands(&barrier)[0], "mpirun -np 3 ferry barrier -z -d cuda");
    assert!(on_one_cpu(run("bcast", 3, step)).lines().any(|line| line.contains("its steps were not judged")));
}

#[test]
fn a_straggler_is_a_finding_unless_most_repeats_lack_it() {
    let (good, late) = (run("allreduce", 16, healthy), with_straggler(run("allreduce", 16, healthy)));
    let table = printed(&late, false).lines().filter(|line| !line.contains("Warning")).join("\n");
    for text in [format!("{table}\n{}\n", footer_lines(&late).join("\n")), record([late.clone()])] {
        assert_eq!(titles(&explain(&text)), ["the other ranks kept waiting for rank 9 on node0001, at 21 of 21 sizes"]);
    }
    assert!(explain(&record([late.clone()])).findings[0].evidence.contains("1.00 µs for rank 9 on node0001"));
    assert!(explain(&record([late, good.clone(), good])).verdict == CurveVerdict::Healthy);
}

#[test]
fn wrong_data_and_a_crash_are_findings() {
    let failed = explain(&record([with_wrong_data(run("igather", 4, healthy))]));
    assert_eq!(failed.lines().filter(|line| line.contains("on node0000, rank 3 holds wrong data")).count(), 1);
    assert_eq!(commands(&failed), ["mpirun -np 4 ferry igather -c -m 1048576:1048576 -d cuda"]);
    let log = osu_log("MPI Gather Latency", healthy) + "$ mpirun -np 4 osu_ibcast\nSegmentation fault (core dumped)\n";
    let curves = Explanation::analyze_all(&read(log)).unwrap();
    assert_eq!(titles(&curves[1]), ["the run aborted before its first row"]);
}

#[test]
fn a_slow_one_sided_call_suggests_another_synchronization_and_a_pt2pt_run() {
    let log = |latency: fn(usize) -> f64| {
        let lines = "# Window creation: MPI_Win_allocate\n# Synchronization: MPI_Win_lock/unlock\n# Size";
        explain(&osu_log("MPI_Put Latency", latency).replace("# Size", lines))
    };
    assert!(log(healthy).verdict == CurveVerdict::Healthy);
    let expected = [
        "mpirun -np 2 ferry put_latency -w allocate -s lock -s flush -m 1:1",
        "mpirun -np 2 ferry latency --transport mpi -m 1:1 H H",
    ];
    assert_eq!(commands(&log(|size| 300.0 + healthy(size)))[..2], expected);
}

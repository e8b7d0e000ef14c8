//! Tests how the benchmark is inferred for a table in a log whose title is missing.

use super::{PLAIN_LOG, sample_log, tables};
use crate::support::{osu_table, read};

fn without_lines(count: usize, table: &str) -> String {
    table.split_inclusive('\n').skip(count).collect()
}

fn bandwidth_table(name: &str) -> String {
    osu_table(name, [1, 2, 4, 8].map(|size| (size, size as f64)))
}

#[test]
fn a_later_run_takes_its_benchmark_from_the_lines_before_it() {
    let results = read(sample_log("second-run-no-title.txt"));
    assert_eq!(tables(&results, "benchmark,buffers,value"), ["6: latency,H H,1.30", "6: latency,H H,213.57"]);
    let note =
        "file: assumed that the table at line 13, which has no title, is latency, like the table before it, at line 2";
    assert_eq!(results.notes, [note]);

    let cut = sample_log("later-titles-cut.txt");
    for log in [cut.replace("osu_", "the "), cut] {
        assert_eq!(
            tables(&read(log), "benchmark,value"),
            ["4: latency,1.20", "4: bw,11337.46", "4: latency,1.92", "4: bw,8610.40"]
        );
    }
    let later_start = format!(
        "{}\nwith the patch:\n{}",
        bandwidth_table("MPI Bandwidth"),
        without_lines(3, &bandwidth_table("MPI Bandwidth"))
    );
    assert_eq!(tables(&read(later_start), "benchmark,size"), ["4: bw,1", "3: bw,2"]);
}

#[test]
fn the_program_decides_between_benchmarks_of_one_unit() {
    let titled = bandwidth_table("MPI Bandwidth") + &bandwidth_table("MPI Bi-Directional Bandwidth");
    let untitled = without_lines(1, &bandwidth_table("MPI Bandwidth"));
    assert_eq!(tables(&read(format!("{titled}== osu_bw\n{untitled}")), "benchmark"), ["4: bw", "4: bibw", "4: bw"]);
    assert_eq!(tables(&read(format!("$ srun osu_bibw D H | tail\n{untitled}")), "benchmark,buffers"), ["4: bibw,D H"]);
    let unnamed = read(format!("{titled}{untitled}"));
    assert!(tables(&unnamed, "benchmark").len() == 2 && unnamed.notes[0].contains("left out 1 table with no title"));
}

#[test]
fn rows_that_may_be_of_another_benchmark_are_skipped_with_a_note() {
    let latencies = without_lines(1, PLAIN_LOG);
    for rest in [
        format!("{}{latencies}", osu_table("MPI Allreduce Persistent Latency", [(4, 9.0)])),
        format!("osu_allreduce_persistent:\n{latencies}"),
        format!("and the rates:\n{}", without_lines(2, &bandwidth_table("MPI Bandwidth"))),
    ] {
        let results = read(format!("{}{rest}", osu_table("MPI Latency", [(1, 1.0), (2, 1.0)])));
        assert_eq!(tables(&results, "value"), ["2: 1.00"], "{rest}");
        assert!(results.notes.last().unwrap().contains("left out 1 table with no title"), "{rest}");
    }
}

#[test]
fn buffers_are_not_inherited_if_the_caption_mentions_them() {
    let log = |caption| format!("{PLAIN_LOG}{caption}\n{}", without_lines(2, PLAIN_LOG));
    assert_eq!(tables(&read(log("and between the GPUs:")), "buffers"), ["3: H H", "3: unknown"]);
    assert_eq!(tables(&read(log("$ mpirun osu_latency D D")), "buffers"), ["3: H H", "3: D D"]);
}

//! Tests the part of the summary that compares MPI with ferrybench's native transports.

use crate::support::read;

/// Returns the summary, with white space collapsed, of bandwidth curves in MB/s at 1, 2, 4 and 8 KiB. Each curve is
/// named by its transport and host memory.
fn summary(curves: &[(&str, [u32; 4])]) -> String {
    let rows = (1..).zip(curves).flat_map(|(table, (what, values))| {
        (10..).zip(values).map(move |(power, value)| format!("{table},bw,D H,{what},{},{value},MB/s\n", 1 << power))
    });
    let results =
        read(format!("table,benchmark,buffers,transport,host_memory,size,value,unit\n{}", rows.collect::<String>()));
    let text: String =
        ferrybench_report::tables::summary::summary_tables(&results).unwrap().iter().map(ToString::to_string).collect();
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[test]
fn each_size_has_its_own_best_path_and_the_worst_size_range_is_named() {
    let summary = summary(&[
        ("mpi,pageable", [90, 20, 60, 700]),
        ("resident,pinned", [100, 200, 300, 400]),
        ("ipc,pinned", [10, 20, 400, 800]),
        ("auto,pageable", [5, 6, 7, 8]),
    ]);
    for part in [
        "size MPI best built-in over MPI reaches plain ipc pageable memory",
        "1 KiB 90.0 MB/s 100 MB/s resident 90% 10.0 MB/s 5.00 MB/s",
        "8 KiB 700 MB/s 800 MB/s ipc 88% 800 MB/s 8.00 MB/s",
        "D H bw 2 KiB to 4 KiB 10% to 15% 20.0 MB/s at 2 KiB, where resident has 200 MB/s",
        "do no tag matching",
    ] {
        assert!(summary.contains(part), "{part}: {summary}");
    }
}

#[test]
fn a_fast_mpi_has_no_slow_range_and_mpi_alone_has_no_table() {
    assert!(
        summary(&[("mpi,pageable", [95, 200, 200, 200]), ("ipc,pinned", [100; 4])]).contains("D H bw none 95% or more")
    );
    assert!(!summary(&[("mpi,pageable", [1; 4])]).contains("MPI"));
}

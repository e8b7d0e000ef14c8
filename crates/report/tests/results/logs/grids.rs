//! Tests grids: tables with `|` between their cells, as in Markdown, and tables with one column for each run.

use ferrybench_analysis::read::Loader;
use ferrybench_record::Benchmark;

use super::{sample_log, tables};
use crate::support::{cells, csv, load_error, read};

#[test]
fn the_sample_markdown_tables_give_a_table_for_each_column() {
    assert_eq!(tables(&read(sample_log("pipe-table.md")), "benchmark,buffers,value"), ["6: latency,H H,2.11"]);
    let two_runs = sample_log("pipe-table-two-runs.md");
    let without_name = two_runs.split_once('\n').unwrap().1;
    let chosen = Loader::new(Some(Benchmark::Bw)).load_stream("file", without_name.as_bytes()).unwrap();
    for results in [read(&two_runs), read(csv(&chosen)), chosen] {
        assert_eq!(tables(&results, "benchmark,label,value"), ["6: bw,old driver,9314.60", "6: bw,new driver,7542.40"]);
    }
    assert!(
        load_error(without_name)
            .contains("left out 2 tables with no title, from line 2; specify the benchmark with --benchmark")
    );
}

#[test]
fn the_words_of_a_header_may_be_spread_in_any_way() {
    for header in [
        "| # OSU MPI Latency Test v7.2 | |\n|--|--|\n| # Size | |\n| # Datatype: MPI_CHAR. | Latency (us) |",
        "| # | OSU | MPI | Latency | Test | v7.2 |\n|-|-|-|-|-|-|\n| # | Size | Latency | (us) | | |",
        "| # OSU MPI | Latency Test v7.2 |\n|--|--|\n| Size | Latency |\n| | (us) |",
        "| OSU MPI Latency | |\n|--|--|\n| Test v7.2 | Avg |\n| **Size** | **Latency(us)** |",
        "| | # OSU MPI Latency Test |\n|--|--|\n| # Size       Avg Latency(us) | |",
        "| | |\n|--|--|\n| # OSU MPI Latency Test v7.2 | |",
        "# OSU MPI Latency Test v7.2\n\n| Message size (bytes) | µs |\n|--:|--:|",
        "# OSU MPI Latency Test v7.2\n# Size Latency (us)",
    ] {
        let results =
            read(format!("{header}\n| 512 | 2.1 |\n| ... | ... |\n| 1,024 | 3 |\n| 2 KiB | **1,004.25** |\nThanks\n"));
        let expected = ["1,latency,H H,512,2.10", "1,latency,H H,1024,3.00", "1,latency,H H,2048,1004.25"];
        assert_eq!(cells(&results, "table,benchmark,buffers,size,value"), expected, "{header}");
        assert_eq!(results.notes, [""; 0], "{header}");
    }
}

#[test]
fn a_column_may_name_its_buffers_its_benchmark_or_a_repeat() {
    let by_buffers = "| # OSU MPI Bandwidth Test v7.5 | | | |\n|-|-|-|-|\n| # Size | Bandwidth (MB/s) | | |\n\
        | # Datatype: MPI_CHAR. | Host to Device | D D | patched |\n| 1 | 1.00 | - | 3.00 |\n| 2 | 2.00 | 4.00 | 6.00 |\n";
    assert_eq!(
        tables(&read(by_buffers), "buffers,label,value"),
        ["2: H D,,1.00", "1: D D,,4.00", "2: unknown,patched,3.00"]
    );
    let two_titles = "| # OSU MPI Latency Test | | # OSU MPI Bandwidth Test | |\n|-|-|-|-|\n\
        | # Size | Latency (us) | # Size | Bandwidth (MB/s) |\n| 0 | 1.50 | 1 | 3.00 |\n| 1 | 1.60 | 2 | 6.00 |\n";
    assert_eq!(tables(&read(two_titles), "benchmark,size,value"), ["2: latency,0,1.50", "2: bw,1,3.00"]);
    let repeats = read("osu_latency:\n| Size | run 1 | run 2 |\n|-|-|-|\n| 1 | 1.50 | 1.60 |\n");
    assert!(tables(&repeats, "value") == ["1: 1.50", "1: 1.60"] && !csv(&repeats).contains("label"));
    let details = "| # OSU MPI Multiple Bandwidth / Message Rate Test | | | |\n| Size | MB/s | Messages/s | Validation |\n\
        | 8 | 40.00 | 5000000.00 | Fail |\n";
    assert_eq!(tables(&read(details), "value,message_rate,validation"), ["1: 40.00,5000000.00,Fail"]);
}

#[test]
fn ratios_and_other_units_are_skipped_with_a_note() {
    let table = "osu_bw\n| Size | old (MB/s) | speedup | new (GB/s) | b/a |\n|-|-|-|-|-|\n| 8 | 1.0 | 2.0 | 0.002 | 2x |\n\
        | 16 | crashed | 1 | 1 | 1x |\n";
    let results = read(table);
    assert_eq!(cells(&results, "size,value"), ["8,1.00"]);
    for part in ["column 'speedup'", "column 'new (GB/s)'", "column 'b/a'", "left out line 5"] {
        assert!(results.notes.iter().any(|note| note.contains(part)), "{part}: {:?}", results.notes);
    }
}

#[test]
fn a_column_of_powers_of_two_is_the_sizes_where_no_heading_says_so() {
    let table = |rows: usize| {
        let rows: String = (0..rows).map(|row| format!("{0} | {0}.5 | {0}\n", 1 << row)).collect();
        format!("osu_bw:\n\nD->H | on | off\n-- | -- | --\n{rows}")
    };
    assert_eq!(tables(&read(table(8)), "benchmark,buffers,label"), ["8: bw,D H,on", "8: bw,D H,off"]);
    assert!(load_error(&table(4)).contains("left out 2 tables with no title"));
    let chosen = Loader::new(Some(Benchmark::Bw)).load_stream("file", table(4).as_bytes()).unwrap();
    assert_eq!(tables(&chosen, "label,value"), ["4: on,1.50", "4: off,1.00"]);
    let interrupted = read(sample_log("pipe-table.md").replace("| 32", "and then\n| 32"));
    assert!(interrupted.notes[0].contains("from line 11"), "{:?}", interrupted.notes);
}

#[test]
fn other_tables_of_a_document_give_no_rows() {
    let other = " | \n| GPUs | price |\n|---|---|\n| 64 | 2.50 |\n| 128 | 4.50 |\n";
    assert!(load_error(&format!("We ran osu_bw.\n{other}")).contains("it contains no table"));
    assert_eq!(
        csv(&read(format!("{}\n{other}", sample_log("pipe-table.md")))),
        csv(&read(sample_log("pipe-table.md")))
    );
}

#[test]
fn values_without_a_unit_need_a_program_named_just_above_them() {
    let (text, other) = ("Some text.\n".repeat(10), "| size | copy | fill |\n|-|-|-|\n| 64 KiB | 27.8 | 25.6 |\n");
    let results = read(format!("{}We ran osu_bw.\n{text}{other}", sample_log("pipe-table.md")));
    assert!(tables(&results, "benchmark") == ["6: latency"] && results.notes[0].contains("2 tables with no title"));
}

#[test]
fn columns_pasted_into_an_osu_table_are_separate_runs() {
    let log =
        |heading| format!("# OSU MPI Latency Test v5.9\n{heading}\n1     1.40    6.25\nnoise\n2     1.50    6.50\n");
    assert_eq!(tables(&read(log("# Size  Latency (us)  Latency (us)")), "value"), ["2: 1.40", "2: 6.25"]);
    assert_eq!(tables(&read(log("# Size  main    my branch")), "label,value"), ["2: main,1.40", "2: my branch,6.25"]);
    let from_a_spreadsheet = read("osu_latency\nSize\told (us)\tnew (us)\n1\t1.5\t2.5\n2\t2\t3.25\n");
    assert_eq!(cells(&from_a_spreadsheet, "label,value"), ["old,1.50", "old,2.00", "new,2.50", "new,3.25"]);
}

//! Tests that ferrybench's CSV still loads after a spreadsheet has edited and saved it, and that damage is reported.

use crate::support::{cells, csv, load_error, read, record};

const CLEAN: &str = "\
table,benchmark,buffers,transport,size,value,unit,validation
1,latency,D H,auto,8,4.4321,us,Pass
1,latency,D H,auto,1048576,1234.5000,us,Fail
2,bw,unknown,mpi,8,0.05,MB/s,
";

#[test]
fn every_spreadsheet_dialect_reads_the_same() {
    let lines = |edit: fn(&str) -> String| CLEAN.lines().map(edit).collect::<String>();
    let (header, rows) = CLEAN.split_once('\n').unwrap();
    for saved in [
        format!("\u{feff}{}", CLEAN.replace('\n', "\r\n")),
        CLEAN.replace('\n', "\r"),
        CLEAN.replace(',', "\t"),
        CLEAN.replace(',', ", "),
        CLEAN.to_uppercase(),
        format!("sep=;\n{}", CLEAN.replace(',', ";").replace('.', ",").replace("1048576;1234", "1.048.576;1.234")),
        CLEAN.replace("1048576,1234.5000", "\"1,048,576\",\"1,234.5\""),
        format!("Benchmark results, March\n,,,\n{}Total,,,,,1239,,\n", CLEAN.replace('\n', "\n,,,,\n")),
        format!("{header}\n{}", rows.lines().rev().map(|row| format!("{row}\n")).collect::<String>()),
        lines(|line| format!("\"{}\"\n", line.replace(',', "\",\""))),
        lines(|line| line.rsplit(',').map(|cell| format!("{cell},")).collect::<String>() + "my notes\n"),
    ] {
        assert_eq!(csv(&read(&saved)), csv(&read(CLEAN)), "{saved}");
    }
}

#[test]
fn a_no_break_space_or_a_control_character_does_not_split_a_table() {
    let text = "benchmark,size,value,validation,host\nbw,1,1.00,Pass\0,a\u{a0}and\u{a0}b\nbw,2,2.00,Pass,a and b\n";
    assert_eq!(cells(&read(text), "table,validation,host"), ["1,Pass,a and b"; 2]);
}

#[test]
fn runs_on_other_gpu_models_stay_apart() {
    let text = "table,benchmark,size,value,gpu\n1,bw,1,1.00,NVIDIA H200\n2,bw,1,1.00,NVIDIA A100\n";
    assert_eq!(cells(&read(text), "gpu"), ["NVIDIA H200", "NVIDIA A100"]);
    // Files that each hold one model may be read together later.
    assert!(csv(&read(text.replace("A100", "H200"))).contains("NVIDIA H200"));
}

#[test]
fn concatenated_files_keep_separate_tables() {
    for joined in [CLEAN.repeat(2), format!("{CLEAN}{}", CLEAN.split_once('\n').unwrap().1)] {
        assert_eq!(cells(&read(joined), "table"), ["1", "1", "2", "3", "3", "4"]);
    }
}

#[test]
fn damage_is_named_with_its_line() {
    for (from, to, cause) in [
        ("1048576", "1.05E+06", "line 3: the size '1.05E+06' has lost digits"),
        ("4.4321", "#VALUE!", "line 2: the value '#VALUE!' is not a number"),
        ("4.4321", "", "line 2 has no value"),
        ("0.05,MB/s,", "0.0", "line 4 has no unit"),
        ("value,", "", "line 1 looks like a ferrybench CSV header"),
        ("MB/s", "GB/s", "line 4: the unit 'GB/s'"),
        ("bw", "bandwith", "line 4: the benchmark 'bandwith'"),
        ("Fail", "maybe", "line 3: the validation 'maybe'"),
        ("validation", "Value", "line 1 names two columns 'value'"),
    ] {
        for end in ["\n", "\r\n", "\r"] {
            let error = load_error(&CLEAN.replace(from, to).replace('\n', end));
            assert!(error.contains(cause), "{cause}, {end:?}: {error}");
        }
    }
    assert!(load_error("benchmark,size,value\nbw,8,1,5\n").contains("more cells than the header"));
    assert_eq!(
        read(&CLEAN[..CLEAN.len() - 8]).notes,
        ["file: left out line 4, which is cut off by the end of the file"]
    );
    assert!(
        load_error("benchmark;size;value\nbw;8;1,234\n").contains("could have a decimal mark or a thousands separator")
    );
}

#[test]
fn a_row_takes_no_more_memory_for_the_columns_that_it_lacks() {
    let opened = |columns| format!("{:?}", read(format!("benchmark,size,value{}\nbw,8,1,2\n", ",p50".repeat(columns))));
    assert!(opened(1).contains("[(50.0, 2.0)]"));
    assert_eq!(opened(1000), opened(1));
}

#[test]
fn text_like_a_formula_is_escaped_and_reads_back() {
    for (host, cell) in [("=1+1", "'=1+1"), ("@a;-b", "'@a;'-b"), ("'x", "''x"), ("node-1", "node-1")] {
        let results = read(record(|run| (0..2).for_each(|rank| run["ranks"][rank]["host"] = host.into())));
        assert_eq!(cells(&results, "host")[0], cell);
        assert_eq!(csv(&read(csv(&results))), csv(&results));
    }
}

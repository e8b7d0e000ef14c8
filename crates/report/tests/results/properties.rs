//! Property tests of the readers: no input causes a panic, and a table's rows are found among any prefixes and noise.

use std::io::sink;

use ferrybench_analysis::compare::Comparison;
use ferrybench_analysis::expect::Expectations;
use ferrybench_analysis::read::Loader;
use ferrybench_record::Benchmark;
use ferrybench_report::comparison::ComparisonFormat;
use ferrybench_report::{Report, comparison};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use crate::logs::sample_log;
use crate::support::{FORMAT_1, cells, csv, osu_table, read, record};

const CRITERION: &str = "D H bw from 512 KiB to 1 MiB at least 0.5 GB/s, over ipc";
const NOISE: [&str; 8] =
    ["", "[...]", "2 warnings", "{\"t\": 1.25}", "  3) ucx/1.15", "10.0.0.1", "7: 8 9.00", "# done"];
const FRAGMENTS: [&str; 16] =
    ["", "\n", "0", "9", "-", ",", "\"", "#", " ", "é", "e99", "0.00", "18446744073709551615", "null", "Fail", "> 0: "];

fn samples() -> Vec<String> {
    let printed = include_str!("../printed.txt");
    vec![
        FORMAT_1.into(),
        record(|_| ()),
        csv(&read(FORMAT_1)),
        printed.into(),
        osu_table("MPI Latency", [(0, 1.0), (1, 2.0), (2, 0.0)]).repeat(2),
        ["side-by-side-labelled.txt", "pipe-table-two-runs.md", "joined-lines.txt"].map(sample_log).concat(),
        ["cause-two-hosts.txt", "prefix-logger.txt", "died-midway.txt"].map(sample_log).concat(),
    ]
}

fn sample_lines() -> Vec<String> {
    samples()[2..].concat().lines().map(String::from).collect()
}

/// Returns `text` with each edit applied. An edit gives a position, a number of bytes, and their replacement.
fn damage(text: &str, edits: Vec<(Index, usize, &str)>) -> Vec<u8> {
    let mut bytes = text.as_bytes().to_vec();
    for (position, len, fragment) in edits {
        let start = position.index(bytes.len());
        bytes.splice(start..bytes.len().min(start + len), fragment.bytes());
    }
    bytes
}

fn edits() -> impl Strategy<Value = Vec<(Index, usize, &'static str)>> {
    vec((any::<Index>(), 0..4_usize, select(&FRAGMENTS[..])), 1..4)
}

/// Checks that the input is either rejected with its file name, or survives a CSV round trip, a comparison and a
/// report.
fn check_pipeline(bytes: &[u8]) -> Result<(), TestCaseError> {
    let results = match Loader::new(Some(Benchmark::Bw)).load_stream("file", bytes) {
        Ok(results) => results,
        Err(error) => {
            prop_assert!(error.to_string().starts_with("file: "));
            return Ok(());
        }
    };
    let columns = "benchmark,size,validation";
    prop_assert_eq!(cells(&read(csv(&results)), columns), cells(&results, columns));
    if let Ok(comparison) = Comparison::new(Some(&results), &results, 5.0, false) {
        prop_assert!(!crate::support::json(&comparison).to_string().contains("\"regression\""));
        comparison::write(&comparison, ComparisonFormat::Junit, &mut sink())?;
    }
    let _ = Expectations::parse(CRITERION).unwrap().check(&results);
    for baseline in [None, Some(&results)] {
        Report::new(&[("file", &results)], baseline).iter().try_for_each(|report| report.write_html(&mut sink()))?;
    }
    Ok(())
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn damaged_files_are_read_or_rejected(sample in select(samples()), edits in edits()) {
        check_pipeline(&damage(&sample, edits))?;
    }

    #[test]
    fn any_bytes_are_read_or_rejected(bytes in vec(any::<u8>(), 0..300)) {
        check_pipeline(&bytes)?;
    }

    #[test]
    fn shuffled_lines_are_read_or_rejected(lines in vec(select(sample_lines()), 0..30)) {
        check_pipeline(lines.join("\n").as_bytes())?;
    }

    #[test]
    fn damaged_criteria_are_read_or_rejected(edits in edits()) {
        match Expectations::parse(&String::from_utf8_lossy(&damage(CRITERION, edits))) {
            Ok(limits) => prop_assert!(limits.check(&read(FORMAT_1)).unwrap().iter().all(|check| !check.met)),
            Err(error) => prop_assert!(error.starts_with("line ") || error.starts_with("it contains no pass criterion")),
        }
    }

    #[test]
    fn a_table_is_found_behind_any_prefix_and_among_any_noise(
        first in 1..5000_usize,
        hundredths in vec(0..1_000_000_000_u32, 1..12),
        mark in select(vec!["", "  ", "> ", "0: ", "[1,0]<stdout>:"]),
        end in select(vec!["\n", "\r\n"]),
        noise in vec(select(&NOISE[..]), 14),
    ) {
        let rows: Vec<_> = (0..).zip(hundredths).map(|(row, value)| (first << row, f64::from(value) / 100.0)).collect();
        let table = osu_table("MPI Bandwidth", rows.clone());
        let log: String = table.lines().zip(noise).map(|(line, noise)| format!("{mark}{line}{end}{noise}{end}")).collect();
        let expected: Vec<_> = rows.iter().map(|(size, value)| format!("1,{size},{value:.2}")).collect();
        prop_assert_eq!(cells(&read(log), "table,size,value"), expected);
    }
}

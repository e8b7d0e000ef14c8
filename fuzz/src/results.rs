//! The fuzz target for the parsers of results and of pass criteria, and for everything that `ferry convert`, `explain`,
//! `compare` and `report` do with the parsed data.
#![no_main]

use std::io::sink;
use std::slice;
use std::sync::LazyLock;

use fastrand::Rng;
use ferrybench_analysis::ResultSet;
use ferrybench_analysis::compare::{Comparison, DEFAULT_THRESHOLD_PERCENT};
use ferrybench_analysis::expect::Expectations;
use ferrybench_analysis::explain::Explanation;
use ferrybench_analysis::read::{Loader, assign_buffers};
use ferrybench_fuzz::{OutputChecker, capture_output, mutate, replace, with_heap_limit};
use ferrybench_record::Benchmark;
use ferrybench_report::comparison::{self, ComparisonFormat};
use ferrybench_report::{Report, csv};
use libfuzzer_sys::{fuzz_mutator, fuzz_target};

const DICTIONARY: &str = "allreduce|ibcast|barrier|put_bw|ranks=4|overall|overlap|%|Allreduce|Barrier|Non-blocking|MPI_Put|\
    Overall(us)|Pure Comm.(us)|Iterations|Parameters|time|busbw|metric|params|better|lower|higher|1/s|op=sum|node_count|\
    latency|bw|bibw|mbw_mr|multi_lat|us|MB/s|D D|D H|H H|MD MH|unknown|auto|mpi|shm|tcp|\
    ipc|staged|gdr|\
    gdrcopy|resident|verbs|pinned|pageable|single|multiple|Pass|Fail|pass|fail|skipped|broke|usual|slow|unjudged|failed|\
    wrong-data|complete|incomplete|not-a-result|buffers|transport|streams|planted|reallocation|p50|p99.9|size|value|\
    Latency|Bandwidth|Bi-Directional|Multiple|Multi|OSU|MPI-CUDA|Validation|Datatype|DEVICE|HOST|MANAGED|FAILED|\
    INCOMPLETE|NOT A RESULT|Ceiling|Tuning|Touch|[1,0]<stdout>:|0: |> |;|\t|\
    all_reduce_perf|gather_perf|nGpus|N/A|none|half|-1|1e+00|cputime|Final:|[thread 0]|ucx_perftest|ib_write_bw|Gb/sec|Waived|SUM|...|\
    mpirun|srun|mpirun_rsh|osu_bw|osu_latency|export|unset|for|do|done|UCX_TLS|host|mca|Killed|ROCM|Size|MB|KiB|$ |+ |\\";
const PASS_CRITERIA: &str = "D H bw from 512 KiB to 1 MiB at least 0.5 GB/s, over ipc\n\
    H H latency at 8 at most 2 us\nH H mbw_mr from 0 to 4G at least 1 MB/s\nD D latency at 1 at most 5 us, over mpi\n\
    D H bw p1 at 1M at least 5 k/s\nD H bw gpu=* at 1M at least 85% of line rate\n8 ports up at 400 Gb/s";

/// Fixed results to compare with, which have sizes and buffers in common with the seed inputs.
static FIXED_RESULTS: LazyLock<ResultSet> = LazyLock::new(|| {
    let files: [&[u8]; 3] = [
        include_bytes!("../../crates/report/tests/format-1.json"),
        include_bytes!("../../crates/report/tests/format-1-mpi.json"),
        include_bytes!("../../results/h200/latency-d-d.txt"),
    ];
    let mut all = ResultSet::default();
    files.into_iter().for_each(|file| all.append(Loader::default().load_stream("other", file).unwrap()));
    all
});

fuzz_target!(|input: &[u8]| with_heap_limit(|| run_input(input)));

fn run_input(input: &[u8]) {
    // A hash of the input selects the options and which of the slow outputs are produced.
    let mut random = Rng::with_seed(input.iter().fold(0, |sum: u64, &byte| sum.rotate_left(7) ^ u64::from(byte)));
    let checker = OutputChecker::for_input(input);
    if let Ok(criteria) = Expectations::parse(&String::from_utf8_lossy(input)).inspect_err(|why| checker.check(why)) {
        compare(None, &FIXED_RESULTS, &criteria, &checker);
    }
    let untitled =
        random.choice([None, Some(Benchmark::Latency), Some(Benchmark::Bw), Some(Benchmark::MbwMr)]).unwrap();
    let pairs = &["D H", "H H"].map(String::from)[..random.usize(..=2)];
    let results = read(Loader::new(untitled), input, pairs, &checker);
    if (results.is_none() || random.u8(..4) == 0)
        && let Some(results) = read(Loader::new(untitled).with_report_only_results(), input, pairs, &checker)
    {
        return report(&results, &mut random, &checker);
    }
    let Some(results) = results else { return };
    convert(&results, &checker);
    match Explanation::analyze_all(&results) {
        Ok(all) => all.iter().flat_map(Explanation::lines).for_each(|line| checker.check(&line)),
        Err(why) => checker.check(&why),
    }
    let criteria = Expectations::parse(PASS_CRITERIA).unwrap();
    let sides = [
        (None, &results),
        (Some(&*FIXED_RESULTS), &results),
        (Some(&results), &*FIXED_RESULTS),
        (Some(&results), &results),
    ];
    let (base, new) = random.choice(sides).unwrap();
    compare(base, new, &criteria, &checker);
}

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    let mut random = Rng::with_seed(seed.into());
    let fresh = (random.u8(..) == 0).then(|| replace(data, max_size, PASS_CRITERIA.as_bytes())).flatten();
    fresh.unwrap_or_else(|| mutate(data, size, max_size, &mut random, DICTIONARY))
});

fn read(mut loader: Loader, input: &[u8], pairs: &[String], checker: &OutputChecker) -> Option<ResultSet> {
    let mut results = loader.load_stream("file", input).inspect_err(|error| checker.check(&error.to_string())).ok()?;
    results.notes.iter().for_each(|note| checker.check(note));
    if !pairs.is_empty() {
        assign_buffers(slice::from_mut(&mut results), pairs).map_or_else(|why| checker.check(&why), drop);
    }
    results.remove_duplicates();
    Some(results)
}

/// Checks that the results convert to a CSV file that can be read back with the same number of rows.
fn convert(results: &ResultSet, checker: &OutputChecker) {
    let mut csv = Vec::new();
    if let Err(error) = csv::write_results(results, &mut csv) {
        return assert!(error.to_string().contains("different percentiles"), "{error}");
    }
    let csv = String::from_utf8(csv).unwrap();
    checker.check(&csv);
    let again = Loader::default().load_stream("file", csv.as_bytes()).unwrap_or_else(|error| panic!("{error}\n{csv}"));
    assert_eq!(capture_output(|out| csv::write_results(&again, out)).lines().count(), csv.lines().count(), "{csv}");
}

fn compare(base: Option<&ResultSet>, new: &ResultSet, criteria: &Expectations, checker: &OutputChecker) {
    let checks = criteria.check(new).inspect_err(|why| checker.check(why)).unwrap_or_default();
    let comparison = match Comparison::new(base, new, DEFAULT_THRESHOLD_PERCENT, false) {
        Ok(comparison) => comparison.with_expectations(checks),
        Err(why) => return checker.check(&why),
    };
    let outputs =
        [ComparisonFormat::Json, ComparisonFormat::Table, ComparisonFormat::Markdown, ComparisonFormat::Junit];
    let outputs = outputs.map(|format| capture_output(|out| comparison::write(&comparison, format, out)));
    outputs.iter().for_each(|text| checker.check(text));
    if base.is_some_and(|base| std::ptr::eq(base, new)) {
        let json: serde_json::Value = serde_json::from_str(&outputs[0]).unwrap();
        let mut results = json["results"].as_array().unwrap().iter();
        assert!(results.all(|result| result["verdict"] != "regression"), "it is slower than itself");
    }
}

fn report(results: &ResultSet, random: &mut Rng, checker: &OutputChecker) {
    let inputs = [("file", results), ("other", &*FIXED_RESULTS)];
    let inputs = &inputs[..1 + usize::from(random.u8(..8) == 0)];
    let baseline = random.choice([None, Some(results), Some(&*FIXED_RESULTS)]).unwrap();
    let compared = Report::new(inputs, baseline).inspect_err(|why| checker.check(why));
    let report = match compared.or_else(|_| Report::new(inputs, None)) {
        Ok(report) => report,
        Err(why) => return checker.check(&why),
    };
    let page = capture_output(|out| report.write_html(out));
    checker.check(&page);
    assert!(!page.contains("<script"), "text has become markup");
    match report.standalone_chart(None) {
        Ok(chart) if random.u8(..) == 0 => chart.write_png(&mut sink()).unwrap(),
        Ok(chart) => checker.check(&capture_output(|out| chart.write_svg(out))),
        Err(why) => checker.check(&why),
    }
}

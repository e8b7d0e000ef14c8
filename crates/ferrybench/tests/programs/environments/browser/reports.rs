//! The pages of `ferry report`, `ferry suite` and `ferry matrix`.

use ferrybench_emulator::{DeviceFault, GpuEmulator, Machine};

use super::page::Page;
use crate::commands::{FIRST_ROUND_ONLY, WHOLE_NODE};
use crate::support::ferry;

const RESULTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../results/h200");

#[test]
#[ignore = "needs Chromium"]
fn measured_results() {
    let run = ferry(&format!("ferry report {RESULTS}/d-h -o r.html")).exits(0);
    Page::open(&run, "r.html").shows_charts(1);
}

#[test]
#[ignore = "needs Chromium"]
fn a_baseline() {
    let table = |factor: f64| {
        let rows = (0..23).map(|power| 1 << power).map(|size| (size, f64::from(size) / (2.0 + f64::from(size) / 24e3)));
        let rows: String = rows.map(|(size, value)| format!("{size:<10}{:>18.2}\n", value * factor)).collect();
        format!("# OSU MPI Bandwidth Test v7.5\n# Size      Bandwidth (MB/s)\n{rows}")
    };
    let report = ferry("ferry report new --baseline base -o r.html");
    let run = report.with_file("base", &table(1.0)).with_file("new", &table(0.4)).exits(0);
    Page::open(&run, "r.html").shows_charts(2);
}

#[test]
#[ignore = "needs Chromium"]
fn a_checkbox_switches_the_scale_of_a_bandwidth() {
    let run = ferry(&format!("ferry report {RESULTS}/d-h/bw-pageable.json -o r.html")).exits(0);
    let mut page = Page::open(&run, "r.html");
    let starts_at_zero = "[...document.querySelectorAll('.plot text')].some(text => text.getBoundingClientRect().width > 0 \
        && text.textContent.trim() === '0 GB/s')";
    assert_eq!(page.evaluate(starts_at_zero), true);
    page.evaluate("document.querySelector('label.scale').click()");
    assert_eq!(page.shows_charts(1).evaluate(starts_at_zero), false);
}

#[test]
#[ignore = "needs Chromium"]
fn a_suite() {
    let suite = ferry("ferry suite -o . -m 64K -i 2 -x 0 --repeat 1 --buffers DH --transport auto --label rack=r12");
    Page::open(&suite.with_gpu().on_one_cpu().exits(0), "report.html").shows_charts(3);
}

#[test]
#[ignore = "needs Chromium"]
fn collectives_and_one_sided_calls() {
    let log = "# OSU MPI Non-blocking Allreduce Latency Test v7.5\n\
        # Size       Overall(us)   Compute(us)  Pure Comm.(us)    Overlap(%)\n\
        4    5.10    3.00    2.80    25.00\n8    5.30    3.10    2.90    24.14\n16    6.40    3.20    3.10    0.00\n\
        # OSU MPI_Put Bandwidth Test v7.5\n# Size      Bandwidth (MB/s)\n1    4.10\n2    8.30\n4    16.20\n";
    let run = ferry("ferry report log --ranks 8 -o r.html").with_file("log", log).exits(0);
    Page::open(&run, "r.html").shows_charts(4);
}

#[test]
#[ignore = "needs Chromium"]
fn nccl() {
    let perf = ferry("ferry all_reduce_perf -b 8 -e 1M -f 4 -n 2 -w 1 --ranks 4 --json r.json").with_nccl(4);
    let run = perf.with_env([("NCCL_TESTS_SPLIT", "mod 2")]).exits(0).then("ferry report r.json -o r.html").exits(0);
    Page::open(&run, "r.html").shows_charts(4);
}

#[test]
#[ignore = "needs Chromium"]
fn a_matrix() {
    let matrix = ferry("ferry matrix D D -m 8:8 -W 1 --threshold 1000000 --html r.html --label rack=r12");
    let run = matrix.emulating(GpuEmulator::with_gpus(3)).exits(0);
    let mut page = Page::open(&run, "r.html").shows_charts(2);
    assert_eq!(page.evaluate("document.body.textContent.includes('Label rack: r12')"), true);
}

#[test]
#[ignore = "needs Chromium"]
fn a_stress_test_that_failed() {
    let verify =
        ferry(&format!("ferry verify H H --transport shm -m 64:256 -W 2 {FIRST_ROUND_ONLY} --inject truncate"));
    let run = verify.on_one_cpu().exits(1).then("ferry report r.json -o r.html").exits(0);
    let mut page = Page::open(&run, "r.html").shows_charts(0);
    assert_eq!(page.evaluate("document.querySelector('h3').innerText.startsWith('Found: ')"), true);
}

#[test]
#[ignore = "needs Chromium"]
fn raw_copies() {
    let limits = ferry("ferry limits --buffers HH -b single -m 4K --json r.json").on_one_cpu().exits(0);
    Page::open(&limits.then("ferry report r.json -o r.html").exits(0), "r.html").shows_charts(3);
}

#[test]
#[ignore = "needs Chromium"]
fn a_whole_node() {
    let run = ferry(WHOLE_NODE).on_machine(Machine::HGX_H100.with_fault(DeviceFault::GpuAtX8(3))).on_one_cpu().exits(1);
    // They are the topology, the two heat maps of the matrix, and the loopback of each NIC alone and of all at once.
    Page::open(&run, "out/report.html").shows_charts(12);
}

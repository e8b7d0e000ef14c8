//! Tests how reports show collectives.

use ferrybench_report::Report;
use ferrybench_report::chart::ChartSelection;
use ferrybench_report::tables::summary::summary_tables;
use itertools::Itertools;

use super::synthetic::{healthy, run};
use super::{osu_log, record, with_straggler, with_wrong_data};
use crate::support::{capture_output, read};

fn page(text: &str, baseline: Option<&str>) -> String {
    let (results, baseline) = (read(text), baseline.map(read));
    capture_output(|out| Report::new(&[("file", &results)], baseline.as_ref()).unwrap().write_html(out))
}

fn captions(page: &str) -> Vec<&str> {
    page.split("<figcaption>").skip(1).map(|rest| rest.split(" ranks=").next().unwrap()).collect()
}

#[test]
fn a_collective_has_one_section_with_few_charts_and_a_table_of_all_metrics() {
    let page = page(&record(["allreduce", "ibcast", "barrier"].map(|name| run(name, 4, healthy))), None);
    let charts =
        ["allreduce latency", "allreduce busbw", "ibcast latency", "ibcast busbw", "ibcast overall", "ibcast overlap"];
    assert_eq!(captions(&page), charts);
    assert_eq!([page.matches("<h2 id=").count(), page.matches("mpi, algbw <span").count()], [3, 2]);
    for text in [
        "wait (µs)",
        "overlap (%)",
        "<td>rank 0 on node0000</td><td>rank 3 on node0000</td>",
        "each of 43 rows",
        "Band: ranks",
    ] {
        assert!(page.contains(text), "{text}");
    }
    for text in ["buffer pair", "round trip", "both ranks"] {
        assert!(!page.contains(text), "{text}");
    }
}

#[test]
fn stragglers_and_failures_are_named_once_with_their_hosts() {
    let page = page(
        &record([with_straggler(run("allgather", 16, healthy)), with_wrong_data(run("ibcast", 16, healthy))]),
        None,
    );
    assert_eq!(page.matches("class=\"alarm\">rank 9 on node0001<").count(), 21);
    assert!(page.contains("allgather ranks=16 D D mpi: the other ranks kept waiting for rank 9 on node0001"));
    assert_eq!(page.matches("mpi: FAILED: on node0001, rank 15 holds wrong data").count(), 1);
    assert!(page.contains("wrong data arrived in 1 of 42 rows"));
}

#[test]
fn a_baseline_adds_one_chart_of_ratios_even_if_it_is_an_osu_log() {
    let page = page(&record([run("allreduce", 4, healthy)]), Some(&osu_log("MPI-CUDA Allreduce Latency", healthy)));
    assert_eq!(captions(&page), ["allreduce latency", "allreduce latency", "allreduce busbw"]);
    assert!(page.contains("so it is assumed to be 4"));
}

#[test]
fn the_summary_has_a_row_for_each_run() {
    let results =
        read(record([run("allreduce", 16, |_| 20.0), run("allreduce", 4, |_| 10.0), run("ibarrier", 4, |_| 5.0)]));
    let text = summary_tables(&results).unwrap().iter().join("\n");
    let rows = text
        .lines()
        .filter(|line| line.contains("ranks="))
        .map(|line| line.replace(['│', '|', '┆'], " ").split_whitespace().join(" "));
    let expected = [
        "allreduce ranks=4 D D mpi (host node0000) 10.0 µs 105 GB/s 157 GB/s - validated",
        "allreduce ranks=16 D D mpi (host node0000 and node0001) 20.0 µs 52.4 GB/s 78.6 GB/s - validated",
        "ibarrier ranks=4 D D mpi (host node0000) 5.00 µs - - 25.0 % validated",
    ];
    assert_eq!(rows.collect_vec(), expected, "{text}");
}

#[test]
fn a_single_chart_shows_the_main_metric_unless_another_is_named() {
    let results = read(record([run("allreduce", 4, healthy), run("ibcast", 4, healthy)]));
    let report = Report::new(&[("file", &results)], None).unwrap();
    for (selection, title) in [
        (None, "allreduce latency"),
        (Some("allreduce"), "allreduce latency"),
        (Some("ibcast D D mpi"), "ibcast overall"),
        (Some("allreduce:busbw"), "allreduce busbw"),
        (Some("ibcast:overlap"), "100 %"),
    ] {
        let chart =
            report.standalone_chart(selection.map(|text| ChartSelection::parse(text).unwrap()).as_ref()).unwrap();
        assert!(capture_output(|out| chart.write_svg(out)).contains(title), "{title}");
    }
}

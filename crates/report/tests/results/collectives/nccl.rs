//! Tests of the results of collectives over NCCL: how they are explained, compared, checked, reported and read back.

use ferrybench_analysis::Fact;
use ferrybench_analysis::expect::Expectations;
use ferrybench_analysis::expect::baseline::Baseline;
use ferrybench_analysis::explain::Explanation;
use ferrybench_record::{GroupResult, LineRate, LinkKind, NoteCode, Run};
use ferrybench_report::Report;
use ferrybench_report::tables::osu_table;
use itertools::Itertools;
use serde_json::json;

use super::synthetic::{healthy, printed, run};
use super::{record, with_wrong_data};
use crate::support::{capture_output, compare, csv, fields, json, read, try_compare};

/// Returns an allreduce with OSU's loop from 1 KiB to 1 GiB, whose busbw approaches `busbw` in GB/s. The line rate is
/// 450 GB/s of NVLink within a node, and 400 GB/s of NICs between nodes.
fn over_nccl(ranks: usize, busbw: f64) -> Run {
    let mut run = run("allreduce", ranks, |size| 20.0 + 1.5 * 1024.0 * size as f64 / (busbw * 1e3));
    for row in &mut run.rows {
        row.size <<= 10;
        row.metrics.iter_mut().filter(|(key, _)| key.ends_with("bw")).for_each(|(_, value)| *value *= 1024.0);
    }
    let (link, mb_s, kind) =
        if ranks > 8 { ("8 NICs of node0000", 4e5, LinkKind::Nics) } else { ("NVLink x18", 4.5e5, LinkKind::Nvlink) };
    let library = json!({"version": "2.27.5", "library": "libnccl.so.2", "variables": {}});
    let paths =
        json!({"processes": ranks, "transports": [{"transport": "p2p", "processes": ranks}], "bottleneck": kind});
    (run.mpi, run.nccl) = (None, serde_json::from_value(library).unwrap());
    (run.nccl_paths, run.line_rate) =
        (serde_json::from_value(paths).unwrap(), Some(LineRate { link: link.into(), mb_s }));
    (run.options.transport, run.options.datatype) = ("nccl".into(), Some("float".into()));
    run
}

fn pipelined(mut run: Run, params: &[(&str, &str)]) -> Run {
    run.params.extend([("loop", "pipelined")].iter().chain(params).map(|&(key, value)| (key.into(), value.into())));
    run
}

fn with_variable(mut run: Run, name: &str, value: &str) -> Run {
    run.nccl.as_mut().unwrap().variables.insert(name.into(), value.into());
    run
}

/// Returns two nodes whose eight rails are groups, of which the fourth is slow.
fn with_slow_rail() -> Run {
    let mut run = pipelined(over_nccl(16, 380.0), &[("split", "and_0x7"), ("ranks", "2")]);
    run.ranks.iter_mut().for_each(|rank| rank.group = Some(rank.rank % 8));
    let result = |group| GroupResult { group, latency: 20.0, busbw: if group == 3 { 12e3 } else { 48e3 } };
    run.rows
        .iter_mut()
        .flat_map(|row| &mut row.rank_times)
        .for_each(|times| times.groups = (0..8).map(result).collect());
    run.notes.add(NoteCode::SlowGroups { groups: vec![3] }.warning("group 3 on node0000 reaches 12.0 GB/s"));
    run
}

/// Returns the titles of the findings and the whole text, which must not mention another library.
fn explain(file: &str) -> (Vec<String>, String) {
    let all = Explanation::analyze_all(&read(file)).unwrap();
    let text = all.iter().flat_map(Explanation::lines).join("\n");
    assert!(["MPI", "mpirun", "UCX", "osu_"].iter().all(|word| !text.contains(word)), "{text}");
    (all.iter().flat_map(|each| &each.findings).map(|finding| finding.title.clone()).collect(), text)
}

#[track_caller]
fn assert_explained(run: Run, titles: &[&str], parts: &[&str]) {
    let (found, text) = explain(&record([run]));
    assert_eq!(found, titles, "{text}");
    parts.iter().for_each(|part| assert!(text.contains(part), "`{part}` in\n{text}"));
}

#[test]
fn a_healthy_run_has_no_finding_even_above_the_line_rate() {
    assert_explained(over_nccl(8, 360.0), &[], &["Reached: 80% of the 450 GB/s of NVLink x18", "NCCL used P2P"]);
    assert_explained(pipelined(over_nccl(16, 480.0), &[]), &[], &["Reached: 119%", "moves less data than a ring"]);
}

#[test]
fn the_busbw_is_not_judged_at_small_sizes_or_on_a_shared_gpu() {
    let mut short = over_nccl(8, 360.0);
    short.rows.truncate(12);
    assert_explained(short, &[], &["Not judged: the busbw, because it takes sizes of 256 MiB or more"]);
    let mut shared = over_nccl(2, 30.0);
    shared.ranks[1].gpu = shared.ranks[0].gpu.clone();
    assert_explained(shared, &[], &["ranks that share a GPU measure no link"]);
}

#[test]
fn a_low_busbw_comes_with_commands_that_repeat_the_run() {
    let limited = |ranks| with_variable(over_nccl(ranks, 100.0), "NCCL_MAX_CTAS", "4");
    let title = ["busbw far below the line rate"];
    let osu =
        "$ env -u NCCL_MAX_CTAS ferry allreduce --transport nccl --ranks 8 -T mpi_float -m 1073741824:1073741824\n";
    assert_explained(limited(8), &title, &[osu, "$ ferry doctor\n"]);
    let params = [("gpus_per_process", "8"), ("operator", "max"), ("registration", "local")];
    let flags =
        "$ srun -N2 -n2 env -u NCCL_MAX_CTAS ferry all_reduce_perf -g 8 -o max -R 1 -b 1073741824 -e 1073741824\n";
    assert_explained(pipelined(limited(16), &params), &title, &[flags]);
}

#[test]
fn sockets_a_lack_of_gpudirect_and_slow_groups_are_named_with_their_fixes() {
    let warned = |code: NoteCode| {
        let mut run = with_variable(over_nccl(16, 20.0), "NCCL_IB_DISABLE", "1");
        run.notes.add(code.warning("it is slow"));
        run
    };
    let unset = "$ srun -N2 -n16 env -u NCCL_IB_DISABLE ferry allreduce";
    assert_explained(warned(NoteCode::NcclSockets), &["NCCL fell back to sockets"], &[unset, "aws-ofi-nccl"]);
    assert_explained(warned(NoteCode::NcclWithoutGpudirect), &["NCCL ran without GPUDirect RDMA"], &["nvidia-peermem"]);
    let parts = ["group 3 on node0000", "$ srun -N2 -n16 ferry matrix --transport nccl"];
    assert_explained(with_slow_rail(), &["some groups are much slower than the others"], &parts);
}

#[test]
fn wrong_data_is_repeated_with_the_flags_of_the_loop() {
    let run = with_wrong_data(pipelined(over_nccl(4, 360.0), &[("split", "mod_2")]));
    let command = "$ env NCCL_TESTS_SPLIT=mod2 ferry all_reduce_perf --ranks 4 --check-every-call -b 1073741824 -e";
    assert_explained(run, &["wrong data, at 1073741824 B"], &[command]);
}

#[test]
fn the_version_and_the_variables_are_among_the_changes() {
    let mut new = with_variable(over_nccl(8, 360.0), "NCCL_ALGO", "Ring");
    new.nccl.as_mut().unwrap().version = "2.30.7".into();
    let compared = json(&compare(&record([over_nccl(8, 360.0)]), &record([new])));
    let changes = fields(&compared["changes"], &["what", "base", "new"]);
    assert_eq!(changes, ["nccl 2.27.5 2.30.7", "nccl_variables none NCCL_ALGO=Ring"]);
}

#[test]
fn the_two_loops_are_neither_compared_nor_checked_by_one_criterion() {
    let [osu, of_nccl_tests] = [over_nccl(8, 360.0), pipelined(over_nccl(8, 360.0), &[])].map(|run| record([run]));
    assert!(try_compare(&osu, &of_nccl_tests).err().unwrap().starts_with("nothing matches"));
    let check = |words, file: &str| {
        let criteria = Expectations::parse(&format!("D D allreduce:busbw {words} at 1 GiB at least 300 GB/s"));
        criteria.unwrap().check(&read(file)).unwrap().remove(0)
    };
    assert!(check("", &osu).met && check("loop=pipelined", &of_nccl_tests).met && !check("loop=pipelined", &osu).met);
    assert!(check("", &of_nccl_tests).found.contains("add loop=pipelined"));
}

#[test]
fn busbw_is_checked_against_the_line_rate_and_bounds_the_large_sizes_of_a_baseline() {
    let with_busbw = |busbw| read(record([pipelined(over_nccl(8, busbw), &[])]));
    let is_met = |criteria: &str, busbw| {
        Expectations::parse(criteria).unwrap().check(&with_busbw(busbw)).unwrap().iter().all(|check| check.met)
    };
    let baseline = Baseline::new(with_busbw(360.0)).unwrap().text;
    assert!(baseline.contains("D D allreduce loop=pipelined ranks=8 from 1 KiB to "), "{baseline}");
    assert!(baseline.contains("D D allreduce:busbw loop=pipelined ranks=8 from "), "{baseline}");
    for criteria in ["D D allreduce busbw loop=pipelined at 1 GiB at least 75% of line rate", &baseline] {
        assert!(is_met(criteria, 360.0) && !is_met(criteria, 240.0), "{criteria}");
    }
}

#[test]
fn a_report_has_nccl_beside_mpi_and_a_row_for_each_group() {
    let results = read(record([run("allreduce", 8, healthy), over_nccl(8, 360.0), with_slow_rail()]));
    let html = capture_output(|out| Report::new(&[("all", &results)], None).unwrap().write_html(out));
    assert_eq!(html.matches(r#"id="allreduce_ranks=8""#).count(), 1);
    for part in ["All metrics and ranks: D D mpi", "All metrics and ranks: D D nccl", "Groups: D D nccl"] {
        assert!(html.contains(part), "{part}");
    }
    assert_eq!([">48.0 GB/s<", ">12.0 GB/s, slow<"].map(|cell| html.matches(cell).count()), [7, 1]);
}

#[test]
fn a_printed_table_and_a_csv_file_read_back_as_nccl() {
    let mut run = with_variable(over_nccl(16, 20.0), "NCCL_NET", "Socket");
    let warning = NoteCode::NcclSockets.warning("NCCL uses TCP sockets, and not RDMA, on 2 nodes");
    let line_rate = run.line_rate.take();
    let table = printed(&run, false);
    run.line_rate = line_rate;
    let log = table + &osu_table::nccl_path_lines(&run, &[warning]).join("\n") + "\n";
    let facts = |file: &str| {
        let facts = [Fact::Transport, Fact::Nccl, Fact::NcclVariables, Fact::Datatype];
        facts.map(|fact| read(file).tables[0].fact(fact).unwrap_or_default().to_owned()).join(" ")
    };
    assert_eq!(facts(&log), "nccl 2.27.5 NCCL_NET=Socket float");
    assert_eq!(explain(&log).0, ["NCCL fell back to sockets"]);
    assert_eq!(facts(&csv(&read(record([pipelined(run, &[])])))), "nccl 2.27.5 NCCL_NET=Socket float");
}

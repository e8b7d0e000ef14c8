//! Tests which criteria `ferry baseline` writes, and which results it leaves out.

use ferrybench_analysis::ResultSet;
use ferrybench_analysis::expect::baseline::Baseline;
use ferrybench_record::Record;
use ferrybench_record::inventory::Device;
use ferrybench_record::node_test::{FindingCode, NodeFinding};
use itertools::Itertools;

use super::{Fault, edited, inventory, missed, node, one_run, results_of, two_nodes};
use crate::support::{FORMAT_1, latencies, osu_table, read};

/// Returns the criteria of a baseline without their comments, after checking that its inputs meet them.
#[track_caller]
fn lines(results: &ResultSet) -> Vec<String> {
    let baseline = Baseline::new(results.clone()).unwrap();
    assert_eq!((missed(&baseline.text, results), baseline.warnings), (Vec::new(), Vec::new()));
    criteria(&baseline.text)
}

fn criteria(text: &str) -> Vec<String> {
    text.lines().map(|line| line.split('#').next().unwrap().trim().to_owned()).filter(|line| !line.is_empty()).collect()
}

#[test]
fn a_node_with_eight_gpus_needs_few_lines() {
    let expected = [
        "8 GPUs of NVIDIA H200",
        "GPUs at PCIe 5 x16",
        "18 NVLinks up per GPU",
        "8 ports up at 400 Gb/s",
        "ports at PCIe 5 x16",
        "D D bw gpu=* nic=* at 8 B at least 3.8 M/s, over gdr",
        "D D bw gpu=* nic=* at 4 MiB at least 34 GB/s, over gdr",
        "H D bw gpu=* at 8 B at least 3.8 M/s",
        "H D bw gpu=* at 4 MiB at least 41 GB/s",
        "H D mbw_mr gpus=all at 8 B at least 3.8 M/s",
        "H D mbw_mr gpus=all at 4 MiB at least 307 GB/s",
        "D D latency from=matrix at 8 B at most 3.9 us",
        "D D bw from=matrix at 4 MiB at least 276 GB/s",
    ];
    assert_eq!(lines(&edited(|_| ())), expected);
    let slow = edited(|node| node.runs[6].rows[1].value /= 1.5);
    assert_eq!(missed(&expected.join("\n"), &slow), [expected[8]]);
    assert_eq!(lines(&results_of(&two_nodes("a", "b"))).iter().filter(|line| line.contains("rail=*")).count(), 2);
}

#[test]
fn a_bad_node_is_left_out_by_name_and_does_not_move_the_bounds() {
    let fault = |record: &mut Record| {
        let (code, devices, text) = (FindingCode::ErrorCounter, vec![Device::Gpu(1)], "its ECC errors rose".into());
        record.node_tests[0].findings.push(NodeFinding { code, is_fault: true, devices, text });
    };
    let faults: [(Fault, &str); 3] = [
        (fault, "it has a fault: GPU 1 (serial 1651, 0000:10:00.0): its ECC errors rose"),
        (
            |node| inventory(node).gpus[0].nvlinks_up = 12,
            "its inventory (12 NVLinks up per GPU) differs from that of most nodes (18 NVLinks up per GPU)",
        ),
        (
            |node| node.runs[6].rows[1].value /= 2.0,
            "it is 2.0 times slower than the median host in H D bw gpu=* at 4 MiB",
        ),
    ];
    for (fault, why) in faults {
        let mut records = ["a", "b", "c"].map(node);
        fault(&mut records[2]);
        let baseline = Baseline::new(results_of(&records)).unwrap();
        assert_eq!(baseline.warnings, [format!("left out c: {why}")]);
        assert!(baseline.text.contains(why));
        assert_eq!(criteria(&baseline.text), lines(&results_of(&records[..2])));
    }
}

#[test]
fn the_rails_of_other_jobs_keep_their_criteria_if_a_node_is_left_out() {
    let mut records = [two_nodes("a", "b"), two_nodes("c", "d")].concat();
    inventory(&mut records[3]).gpus[0].nvlinks_up = 12;
    let baseline = Baseline::new(results_of(&records)).unwrap();
    assert_eq!(
        (baseline.warnings.len(), &*baseline.warnings[0]),
        (2, "left out c: the other node of its job was left out")
    );
    assert_eq!(criteria(&baseline.text), lines(&results_of(&records[..2])));
}

#[test]
fn a_transport_next_to_auto_is_bounded_only_if_many_runs_are_steady() {
    let has_criterion = |values: &[u32]| {
        let rows = values.iter().map(|value| format!("bw,D H,auto,8,40\nbw,D H,ipc,8,{value}\n")).join("");
        lines(&read(format!("benchmark,buffers,transport,size,value\n{rows}"))).concat().contains("over ipc")
    };
    assert_eq!(
        [&[20; 10][..], &[20; 9], &[20, 20, 20, 20, 14, 20, 20, 20, 20, 20]].map(has_criterion),
        [true, false, false]
    );
}

#[test]
fn of_two_nodes_neither_is_taken_for_the_good_one() {
    let mut records = ["a", "b"].map(node);
    records[1].runs[6].rows[1].value /= 2.0;
    let warnings = Baseline::new(results_of(&records)).unwrap().warnings;
    let expected = [
        "H D bw gpu=* at 4 MiB may be 2.1 times slower than the median, so that b passes",
        "H D bw gpu=* is set by the slowest of 8 results, which differ 2.0 times on one host",
    ];
    assert_eq!(warnings, expected);
    inventory(&mut records[1]).gpus.pop();
    let why = Baseline::new(results_of(&records)).err().unwrap();
    assert!(why.ends_with("for each kind of node: a (8 GPUs of NVIDIA H200); b (7 GPUs of NVIDIA H200)"), "{why}");
}

#[test]
fn runs_that_are_not_valid_measurements_are_left_out_or_refused() {
    let refusal = |text: &str| Baseline::new(read(text)).err().unwrap();
    assert!(refusal(FORMAT_1).contains("file: its run of bw D H is not a result"));
    let corrupt = FORMAT_1.replace(r#""the GPU is emulated, and a fault is planted (flip:1:15)""#, "null");
    assert!(refusal(&corrupt).contains("vm: bw D H received wrong data in file"));
    assert!(refusal(&osu_table("MPI-CUDA Latency", [(8, 1.0)])).contains("specify them with --buffers"));

    let mut aborted = one_run();
    (aborted.runs[0].complete, aborted.runs[0].rows[1].value) = (false, 1.0);
    let baseline = Baseline::new(results_of([&one_run(), &aborted])).unwrap();
    assert_eq!(baseline.warnings, ["left out results.json: a run of bw ends after 1 MiB"]);
    assert_eq!(criteria(&baseline.text), lines(&results_of([&one_run()])));
}

#[test]
fn a_far_slower_repeat_and_a_result_that_a_host_lacks_are_left_out() {
    let log = |us| "$ mpirun -np 2 osu_latency H H\n".to_owned() + &latencies(|_| us);
    let baseline = Baseline::new(read([2.0, 2.0, 9.0, 2.0].map(log).concat())).unwrap();
    assert!(baseline.warnings[0].starts_with("left out a repeat of latency H H"), "{:?}", baseline.warnings);
    assert_eq!(criteria(&baseline.text), ["H H latency from 1 B to 4 MiB at most 2.4 us, over mpi"]);

    let results = read("benchmark,buffers,host,size,value\nbw,H H,a,8,40\nbw,H H,b,8,40\nlatency,H H,a,8,1\n");
    let baseline = Baseline::new(results).unwrap();
    assert_eq!(baseline.warnings, ["left out H H latency: on b, no such result"]);
    assert_eq!(criteria(&baseline.text), ["H H bw at 8 B at least 3.8 M/s"]);
}

#[test]
fn text_from_a_record_cannot_add_a_criterion() {
    let results = edited(|node| inventory(node).gpus.iter_mut().for_each(|gpu| gpu.model = "H200\n9 GPUs".into()));
    let baseline = Baseline::new(results.clone()).unwrap();
    assert_eq!(criteria(&baseline.text)[..2], ["8 GPUs of H200 9 GPUs", "GPUs at PCIe 5 x16"]);
    assert_eq!(missed(&baseline.text, &results), [""; 0]);
}

#[test]
fn many_curves_get_one_size_each_and_too_many_are_refused() {
    let curves = |count: usize| {
        let rows = (0..count)
            .cartesian_product(0..13)
            .map(|(curve, power)| format!("{curve},latency,latency,H H,variant={curve},{0},{0}\n", 1 << power));
        read("table,benchmark,metric,buffers,params,size,value\n".to_owned() + &rows.collect::<String>())
    };
    assert_eq!([1, 250].map(|count| lines(&curves(count)).len()), [5, 250]);
    assert!(Baseline::new(curves(700)).err().unwrap().contains("exceed the limit of 64 KiB"));
}

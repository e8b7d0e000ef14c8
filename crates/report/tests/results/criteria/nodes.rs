//! Tests the criteria for the inventory and for the devices of `ferry suite --whole-node`.

use ferrybench_analysis::expect::{Expectations, merge_records};
use ferrybench_record::Record;
use ferrybench_record::inventory::PcieMode;

use super::{Fault, checks, edited, inventory, missed, node, one_run, results_of, two_nodes};
use crate::support::{csv, read};

const INVENTORY: &str = "8 GPUs of NVIDIA H200
GPUs at PCIe 5 x16
18 NVLinks up per GPU
8 ports up at 400 Gb/s
ports at PCIe 5 x16";

#[test]
fn a_miss_of_the_inventory_names_the_device() {
    const NARROW: Option<PcieMode> = Some(PcieMode { generation: 5, lanes: 8 });
    let missing = |record: &mut Record| {
        let gpu = inventory(record).gpus.remove(7);
        inventory(record).missing_gpus.push(gpu.pci.address);
    };
    let faults: [(Fault, &str); 8] = [
        (missing, "7 GPUs; the GPU at 0000:70:00.0 is on the bus, but the driver does not list it"),
        (|node| inventory(node).gpus[1].model = "NVIDIA H20".into(), "GPU 1 (serial 1651, 0000:10:00.0) is NVIDIA H20"),
        (|node| inventory(node).gpus[3].pci.link = NARROW, "GPU 3 (serial 1653, 0000:30:00.0) is at PCIe 5 x8"),
        (|node| inventory(node).gpus[3].pci.link = None, "0000:30:00.0) does not state its PCIe link"),
        (|node| inventory(node).gpus[4].nvlinks_up = 17, "GPU 4 (serial 1654, 0000:40:00.0) has 17 NVLinks up"),
        // The port for storage does not make up for a rail.
        (
            |node| inventory(node).ports[2].is_up = false,
            "7 of the 8 ports of the compute fabric; mlx5_2 (0000:21:00.0) is down",
        ),
        (|node| inventory(node).ports[5].gigabits = Some(200.0), "mlx5_5 (0000:51:00.0) runs at 200 Gb/s"),
        (|node| inventory(node).ports[6].pci.link = NARROW, "mlx5_6 (0000:61:00.0) is at PCIe 5 x8"),
    ];
    assert_eq!(missed(INVENTORY, &edited(|_| ())), [""; 0]);
    for (fault, expected) in faults {
        let mut found = checks(INVENTORY, &edited(fault));
        found.retain(|found| found.starts_with("false"));
        assert!(found.len() == 1 && found[0].ends_with(expected), "{found:?}");
    }
}

#[test]
fn the_inventory_has_several_spellings_and_a_faster_link_meets_it() {
    let lines =
        "8 gpus.\n8 GPUs of h200 at PCIe Gen5 x16\nGPUs, PCIe 4.0 x8\n4 ports up\n8 PORTS AT 200 Gbit/s, PCIe 5 x16";
    assert_eq!(missed(lines, &edited(|_| ())), [""; 0]);
    let lines = ["4 GPUs", "8 GPUs of H20", "9 ports up", "GPUs at PCIe 6 x8"];
    assert_eq!(missed(&lines.join("\n"), &edited(|_| ())), lines);
    let without_devices = edited(|node| (inventory(node).gpus, inventory(node).ports) = Default::default());
    assert_eq!(missed(INVENTORY, &without_devices).len(), 5);
    for line in ["GPUs", "8 ports up at 50 GB/s", "8 GPUs at PCIe 5", "18 NVLinks", "99999999999999999999 GPUs"] {
        assert!(Expectations::parse(line).err().unwrap().contains("write the inventory as in"), "{line}");
    }
}

#[test]
fn a_host_without_an_inventory_is_told_how_to_get_one() {
    let hint = "false no inventory; run ferry suite --whole-node, and check its JSON record";
    assert_eq!(checks("8 GPUs", &results_of([&one_run()])), [hint]);
    assert_eq!(checks("8 GPUs", &results_of([&node("a"), &node("a"), &one_run()])), ["true 8 GPUs", hint]);
}

#[test]
fn a_line_for_every_device_is_one_row_that_names_the_worst() {
    let slow = edited(|node| node.runs[6].rows[1].value = 26e3);
    let found = "GPU 3 (serial 1653, 0000:30:00.0): 26.0 GB/s at 4 MiB";
    for words in ["H D bw gpu=*", "H D bw GPU=*", "H D bw"] {
        let check = |bound| checks(&format!("{words} at 4 MiB at least {bound} GB/s"), &slow);
        assert_eq!(check(50), [format!("false {found}; missed by 1 of 8 results")]);
        assert_eq!(check(20), [format!("true {found}; the worst of 8 results")]);
    }
    assert_eq!(missed("H D bw gpu=2 at 4 MiB at least 50 GB/s", &slow), [""; 0]);
    let lacking = edited(|node| node.runs.drain(6..8).for_each(drop));
    let lines = "H D bw gpu=* at 4M at least 1 GB/s\nD D bw nic=* at 4M at least 1 GB/s";
    assert_eq!(checks(lines, &lacking), ["false no such result for GPU 3 (serial 1653, 0000:30:00.0)"; 2]);
}

#[test]
fn results_through_nics_need_to_be_asked_for_and_may_be_on_one_gpu() {
    let results = edited(|node| node.runs[5].rows[1].value = 22.5e3);
    let through_nic = "GPU 2 (serial 1652, 0000:20:00.0) with mlx5_2 (0000:21:00.0)";
    for line in ["D D bw nic=* at 4M at least 40 GB/s", "D D bw at 4M at least 40 GB/s, over gdr"] {
        assert_eq!(
            checks(line, &results),
            [format!("false {through_nic}: 22.5 GB/s at 4 MiB; missed by 1 of 8 results")]
        );
    }
    assert!(checks("D D bw nic=* at 4M at least 45% of line rate", &results)[0].starts_with("true GPU 2"));
    // Without those words, the line is about the pairs of GPUs.
    let between = "between GPU 0 (serial 1650, 0000:00:00.0) and GPU 1 (serial 1651, 0000:10:00.0)";
    assert_eq!(checks("D D bw at 4M at least 300 GB/s", &results), [format!("true 360 GB/s {between}")]);
    assert_eq!(
        checks("D D bw at 4M at least 75% of line rate", &results),
        [format!("true 80.0% of line rate {between}")]
    );
    let found = checks("D D bw at 4M at least 1 GB/s", &edited(|node| node.matrices.clear()));
    assert!(found[0].starts_with("false no such result; for the results through NICs, add nic=*"), "{found:?}");
}

#[test]
fn a_csv_file_keeps_the_devices_of_each_run() {
    let results = read(csv(&edited(|node| node.runs[5].rows[1].value = 22.5e3)));
    let found = "false GPU 2 with mlx5_2: 22.5 GB/s at 4 MiB; missed by 1 of 8 results";
    assert_eq!(checks("D D bw nic=* at 4M at least 40 GB/s", &results), [found]);
}

#[test]
fn a_job_on_two_nodes_needs_each_result_on_the_nodes_or_between_them() {
    let lines = "8 GPUs\nH D bw gpu=* at 4M at least 50 GB/s\nD D bw rail=* at 4M at least 47 GB/s
        D D bw at 4M at least 300 GB/s\nD D bw from=matrix at 4M at least 300 GB/s";
    let mut records = two_nodes("a", "b");
    assert_eq!((checks(lines, &results_of(&records)).len(), missed(lines, &results_of(&records)).len()), (10, 0));
    records[1].runs.retain(|run| run.buffers != "H D");
    records[1].matrices.clear();
    assert_eq!(missed(lines, &results_of(&records)).len(), 3);
}

#[test]
fn repeats_of_a_matrix_are_one_row_with_their_median() {
    let records = [100e3, 350e3, 355e3].map(|mb_s| {
        let mut record = Record::from_matrix(node("a").matrices.remove(0));
        record.matrices[0].cells[1].values.as_mut().unwrap().bw_mb_s[1] = mb_s;
        record
    });
    assert_eq!(
        checks("D D bw at 4M at least 300 GB/s", &results_of(&records)),
        ["true 350 GB/s between ranks 0 and 2"]
    );
}

#[test]
fn the_checks_that_several_records_store_are_merged() {
    let stored = |mb_s: f64| {
        let mut record = one_run();
        record.runs[0].rows[1].value = mb_s;
        let criteria =
            Expectations::parse("D H bw at 1M at least 2 GB/s\nD H bw at 1M at least 2 GB/s # twice").unwrap();
        record.expectations = criteria.check(&results_of([&record])).unwrap();
        serde_json::to_string(&record).unwrap()
    };
    let merged = |values: &[f64]| {
        let checks = merge_records(&read(values.iter().copied().map(stored).collect::<String>()).expectations);
        checks.iter().map(|check| format!("{} {}", check.met, check.found)).collect::<Vec<_>>()
    };
    assert_eq!(merged(&[3e3]), ["true 3.00 GB/s at 1 MiB"]);
    assert_eq!(merged(&[3e3, 4e3]), ["true 3.00 GB/s at 1 MiB in file; met in all 2 checks"]);
    assert_eq!(merged(&[3e3, 1e3, 4e3]), ["false 1.00 GB/s at 1 MiB; missed in 1 of 3 checks, in file"]);
}

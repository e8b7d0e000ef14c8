//! Tests `--expect`, which checks results against absolute pass criteria.

use ferrybench_analysis::expect::Expectations;

use crate::support::{FORMAT_1, csv, fields, osu_table, read, record};

const RESULTS: &str = "\
benchmark,buffers,host,transport,path,size,value
bw,D D,a,auto,resident,1024,900
bw,D D,a,auto,ipc,2048,20000
bw,D D,a,staged,staged,2048,5000
bw,D D,b,auto,staged,2048,30000
latency,H H,a,mpi,,8,1.10
latency,H H,a,mpi,,8,9.00
latency,H H,a,mpi,,8,1.00
";

/// Checks `results` against the criteria, and returns for each check whether it was met and what was found.
fn checks(criterion: &str, results: &str) -> Vec<String> {
    let checks = Expectations::parse(criterion).unwrap().check(&read(results)).unwrap();
    fields(&serde_json::to_value(checks).unwrap(), &["met", "found"])
}

#[test]
fn each_host_is_checked_on_its_default_path_or_the_named_one() {
    let found = |criterion| checks(criterion, RESULTS);
    assert_eq!(found("D D bw at 2K at least 25 GB/s"), ["false 20.0 GB/s at 2 KiB", "true 30.0 GB/s at 2 KiB"]);
    assert_eq!(
        found("D D bw at 2K at least 20 GB/s, over ipc"),
        ["true 20.0 GB/s at 2 KiB", "false the path staged at 2 KiB"]
    );
    assert_eq!(
        found("D D bw at 2K at least 20 GB/s, over staged"),
        ["false 5.00 GB/s at 2 KiB", "true 30.0 GB/s at 2 KiB"]
    );
    assert_eq!(found("D D bw from 1K to 2K at least 1 GB/s"), ["false 900 MB/s at 1 KiB", "false no row at 1 KiB"]);
}

#[test]
fn repeats_are_checked_by_their_median_and_a_host_without_results_fails() {
    assert_eq!(checks("H H latency at 8 B at most 1100 ns", RESULTS), ["true 1.10 µs at 8 B", "false no such result"]);
    assert_eq!(checks("H H latency at 8 B at most 1.09 us", RESULTS)[0], "false 1.10 µs at 8 B");
}

#[test]
fn missing_emulated_and_corrupt_results_meet_no_criterion() {
    let criterion = "D H bw at 1 MiB at least 1 MB/s";
    let corrupt = FORMAT_1.replace(
        r#""not_a_result":"the GPU is emulated, and a fault is planted (flip:1:15)""#,
        r#""not_a_result":null"#,
    );
    assert_eq!(checks(criterion, &record(|_| ())), ["true 1.33 GB/s at 1 MiB"]);
    assert_eq!(checks(criterion, RESULTS), ["false no such result"; 2]);
    let skipped =
        r#"{"skipped":[{"benchmark":"bw","buffers":"D H","transport":"auto","broke":true,"reason":"it died"}],"#;
    let only_ipc = record(|run| run["options"]["transport"] = "ipc".into());
    assert_eq!(checks(criterion, &only_ipc), ["true 1.33 GB/s at 1 MiB"]);
    assert_eq!(checks(criterion, &only_ipc.replacen('{', skipped, 1)), ["false it did not run: it died"]);
    assert_eq!(checks(criterion, FORMAT_1), ["false not a valid measurement at 1 MiB"]);
    assert_eq!(checks(criterion, &corrupt), ["false wrong data at 1 MiB"]);
}

#[test]
fn comments_and_blank_lines_are_allowed_but_malformed_lines_are_rejected() {
    assert_eq!(
        checks("# Acceptance\r\n\r\n\tH H  latency at 8 at most 2 us # agreed\r\n", RESULTS)[0],
        "true 1.10 µs at 8 B"
    );
    let parse_error = |text| Expectations::parse(text).err().unwrap();
    assert!(
        parse_error("# a\r\nH H latency at 8 at mots 2 us")
            .starts_with("line 2, 'H H latency at 8 at mots 2 us': write a pass criterion")
    );
    assert!(parse_error("# nothing\n").starts_with("it contains no pass criterion"));
}

#[test]
fn two_ranks_on_one_gpu_meet_only_a_criterion_that_allows_it() {
    let on_gpus = |second_address: Option<&str>| {
        record(|run| {
            (run["buffers"], run["ranks"][1]["gpu"]) = ("D D".into(), run["ranks"][0]["gpu"].clone());
            second_address.iter().for_each(|&address| run["ranks"][1]["gpu"]["pci_address"] = address.into());
        })
    };
    let criterion = "D D bw at 1 MiB at least 1 GB/s";
    // Two ranks that each see only their own GPU both report index 0, so only the PCI address tells the GPUs apart.
    let (one, two) = (on_gpus(None), on_gpus(Some("0000:99:00.0")));
    for (one, two) in [(csv(&read(&one)), csv(&read(&two))), (one, two)] {
        assert!(checks(criterion, &one)[0].starts_with("false the ranks share one GPU; to accept that"));
        assert_eq!(checks(criterion, &two), ["true 1.33 GB/s at 1 MiB"]);
        for ending in [", on one GPU", " over auto on a shared GPU", ", on the same GPU, over auto."] {
            assert_eq!(checks(&format!("{criterion}{ending}"), &one), ["true 1.33 GB/s at 1 MiB"]);
        }
    }
}

#[test]
fn a_log_whose_command_shows_one_gpu_fails_a_link_criterion() {
    let log = |gpus: &str| {
        format!("$ mpirun -np 2 -H a,a -x CUDA_VISIBLE_DEVICES={gpus} osu_bw D D\n")
            + &osu_table("MPI-CUDA Bandwidth", [(8, 2.0)])
    };
    let found = ["0", "0,1"].map(|gpus| checks("D D bw at 8 at least 1 MB/s", &log(gpus)).remove(0));
    assert!(found[0].starts_with("false the ranks share one GPU") && found[1].starts_with("true"), "{found:?}");
}

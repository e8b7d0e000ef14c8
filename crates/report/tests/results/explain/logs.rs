//! Tests the findings of `ferry explain` that depend on the text around a table in a log, or on an unknown line rate.

use super::{assert_in_order, bandwidths, explain, findings, healthy_time_us};
use crate::logs::sample_log;
use crate::support::{osu_table, sizes};

fn first_cause(log: &str) -> String {
    explain(log).lines().find_map(|line| line.trim().strip_prefix("1. ")).unwrap_or_default().into()
}

#[test]
fn bandwidth_is_not_judged_without_a_line_rate() {
    let text = explain(&bandwidths(|size| 1.0 + size as f64 / 1760.0));
    assert!(text.contains("Not judged: whether 1.76 GB/s is normal for the link") && !text.contains("Finding"));
}

#[test]
fn a_plateau_below_any_fabric_is_attributed_to_tcp() {
    let latency = osu_table("MPI Latency", sizes().map(|size| (size, 40.0 + size as f64 / 117.0)));
    for (log, rate) in [
        (sample_log("plateau-slow.txt"), "329 MB/s"),
        (sample_log("plateau-pods.txt"), "57.4 MB/s"),
        (latency, "117 MB/s"),
    ] {
        assert_eq!(findings(&log), ["a low bandwidth plateau, up to 4194304 B"]);
        assert_in_order(
            &explain(&log),
            &[
                "levels off at ",
                rate,
                "which is too slow for a fast fabric or for shared memory",
                "1. The messages go over TCP",
            ],
        );
    }
    assert_eq!(findings(&bandwidths(|size| 2.0 + size as f64 / 940.0)), [""; 0]);
    assert_eq!(findings(&osu_table("MPI Bandwidth", [(64, 50.0), (512, 300.0), (1024, 450.0)])), [""; 0]);
    let chosen = sample_log("plateau-slow.txt").replace("srun -N2", "mpirun --mca btl tcp,self");
    assert!(first_cause(&chosen).contains("over TCP, because OMPI_MCA_btl=tcp,self"));
}

#[test]
fn a_network_warning_is_a_finding_only_if_the_curve_is_as_slow_as_tcp() {
    let log = sample_log("fallback-warning.txt");
    assert_in_order(
        &explain(&log),
        &[
            "Finding: the MPI library warns",
            "network device 'mlx5_2:1' is not available",
            "1. The MPI library has fallen back to TCP",
        ],
    );
    let flat = |time| osu_table("MPI Latency", [(1, time), (2, time)]);
    for warning in [
        "[[7,1],0]: A high-performance Open MPI point-to-point messaging module\nwas unable to find any relevant network interfaces:",
        "WARNING: There is at least non-excluded one OpenFabrics device found,\nbut there are no active ports detected",
        "UCX  WARN  transports 'rc','ud' are not available, please use one or more of: self, tcp",
        "[0] MPI startup(): libfabric provider: tcp;ofi_rxm",
    ] {
        for log in [format!("{warning}\n{}", flat(30.0)), format!("{}{warning}\n", flat(30.0))] {
            assert_eq!(findings(&log).len(), 1, "{log}");
        }
        let text = explain(&format!("{warning}\n{}{}", flat(1.5), flat(30.0)));
        assert!(!text.contains("Finding") && text.matches("although the log says").count() == 1, "{text}");
    }
}

#[test]
fn a_crashed_run_is_a_finding() {
    let parts =
        ["Finding: the run aborted after 16384 B", "srun: error: node02: task 1: Segmentation fault", "-m 16384:32768"];
    assert_in_order(&explain(&sample_log("died-midway.txt")), &parts);
}

#[test]
fn a_flat_latency_is_a_finding_only_if_it_implies_more_than_the_measured_bw() {
    let log = sample_log("flat-latency.txt");
    assert_eq!(findings(&log), ["an implausibly low latency, at 4194304 B"]);
    assert_in_order(&explain(&log), &["11.5 times the best bandwidth of bw", "probably not synchronized"]);
    let flat = osu_table("MPI-CUDA Latency", sizes().map(|size| (size, 4.4)));
    assert_eq!(findings(&flat), [""; 0]);
    assert_eq!(findings(&(bandwidths(|size| 1.0 + size as f64 / 1.75e6) + &flat)), [""; 0]);
    assert_eq!(findings(&(bandwidths(healthy_time_us) + &flat)).len(), 1);
}

#[test]
fn two_hosts_rule_out_one_gpu_and_the_missing_transport_comes_first() {
    let log = sample_log("cause-two-hosts.txt");
    assert!(first_cause(&log).starts_with("UCX_TLS=rc,cuda_copy excludes GDRCopy (gdr_copy)"));
    for placement in ["--host node01,node02", "-hostfile hosts --map-by ppr:1:node", "-npernode 1"] {
        assert!(!explain(&log.replace("--host node01,node02", placement)).contains("one GPU"), "{placement}");
    }
    for list in ["rc,cuda", "rc,cuda_copy,gdr_copy", "^tcp"] {
        assert!(!explain(&log.replace("rc,cuda_copy", list)).contains("UCX_TLS"), "{list}");
    }
    assert!(
        first_cause(&log.replace("--host node01,node02 -x UCX_TLS=rc,cuda_copy", ""))
            .starts_with("Two ranks on one GPU are time-sliced")
    );
}

#[test]
fn disabled_gpudirect_is_the_first_cause_in_any_spelling() {
    let log = sample_log("cause-gpudirect-off.txt");
    let table = &log[log.find('#').unwrap()..];
    let settings = ["no", "n", "OFF", "0", "false"].map(|off| format!("UCX_IB_GPU_DIRECT_RDMA={off}"));
    for setting in settings.iter().map(String::as_str).chain(["MV2_USE_GPUDIRECT_RDMA=0"]) {
        for command in [format!("$ export {setting}\n$ srun osu_bw D D"), format!("mpirun -x {setting} osu_bw D D")] {
            let cause = first_cause(&format!("{command}\n{table}"));
            assert!(cause.starts_with(&format!("GPUDirect RDMA is disabled by {setting},")), "{cause}");
        }
    }
    assert!(first_cause(&log.replace("=no", "=yes")).starts_with("The MPI library switches protocol"));
}

#[test]
fn advice_for_amd_gpus_mentions_no_nvidia_tools() {
    let log = sample_log("rocm-advice.txt");
    assert_eq!(findings(&log), ["small messages slower than large ones, from 8 to 64 B"]);
    let latency = |time: fn(usize) -> f64| osu_table("MPI-ROCM Latency", sizes().map(|size| (size, time(size))));
    let others = [
        latency(|_| 155.0),
        latency(|size| 20.0 + size as f64 / 120.0),
        latency(|size| healthy_time_us(size) * if size > 8192 { 9.0 } else { 1.0 }),
        osu_table("MPI-ROCM Latency", [(1, 2.0)]) + "2 2.00 Fail\n",
        format!("mpirun -x UCX_TLS=rc,rocm_copy osu_latency D D\n{log}Bus error\n"),
    ];
    for text in others.iter().chain([&log]).map(|log| explain(log)) {
        let mentions = |word| text.to_lowercase().contains(word);
        assert!(text.contains("Finding") && text.contains("osu_latency"), "{text}");
        assert!(
            !["nvidia", "cuda", "gdr", "gpudirect", "mps", "ferry_", "ferry suite", "ferry verify"]
                .into_iter()
                .any(mentions),
            "{text}"
        );
    }
}

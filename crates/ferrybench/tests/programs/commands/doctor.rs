//! Tests of `ferry doctor` on one node, with emulated GPUs and HCAs that work, are missing or have faults.

use std::fs;

use ferrybench_emulator::{GpuEmulator, LinkLayer, OfiEmulator, PeripheralFault, Peripherals};
use rustix::process::Pid;

use crate::support::{
    FinishedCommand, NO_GPUDIRECT, TestCommand, await_exit, ferry, launched_by, on_real_gpu, run_in_background,
    with_fault,
};

/// The transports in the order of their trials: those with host buffers, and then those with device buffers.
const TRANSPORTS: [&str; 10] = ["shm", "tcp", "verbs", "ofi", "staged", "ipc", "resident", "gdrcopy", "gdr", "ofi"];

fn doctor(gpus: u32, peripherals: Peripherals) -> TestCommand {
    ferry("ferry doctor --json f.json")
        .on_one_cpu()
        .emulating(GpuEmulator::with_gpus(gpus))
        .with_peripherals(peripherals)
}

impl FinishedCommand {
    /// Returns each row of the doctor's transport table as the transport's name and the first word of its result.
    pub(crate) fn probe_results(&self) -> Vec<String> {
        let rows = self.stdout.lines().skip_while(|line| !line.starts_with("Transports")).skip(2);
        let words =
            rows.take_while(|row| !row.is_empty()).map(|row| row.split_whitespace().filter(|word| word.len() > 1));
        words.map(|words| words.take(2).collect::<Vec<_>>().join(" ")).collect()
    }

    /// Returns the names of the checks that the doctor lists after a label, such as `Nothing found`.
    pub(crate) fn checks(&self, label: &str) -> Vec<&str> {
        let line = self.stdout.lines().find_map(|line| line.trim().strip_prefix(label)?.strip_prefix(": "));
        line.unwrap_or_default().split(", ").collect()
    }

    /// Asserts that exactly the transports in `working` work, and that MPI was not probed.
    #[track_caller]
    fn assert_working_transports(self, working: &[&str]) -> Self {
        let expected =
            TRANSPORTS.map(|name| format!("{name} {}", if working.contains(&name) { "works" } else { "no" }));
        assert_eq!(self.probe_results(), [&expected[..], &["mpi not".into()]].concat(), "{}", self.stdout);
        self
    }
}

#[test]
fn a_machine_without_gpu_or_rdma_has_no_fault() {
    let run = doctor(0, Peripherals::NONE).exits(0).stdout_has("GPUs: none (no GPU").stdout_has("\n0 faults, ");
    assert!(
        run.assert_working_transports(&["shm", "tcp"]).checks("Does not apply").contains(&"GPU memory registration")
    );
}

#[test]
fn every_transport_is_probed_by_a_transfer_and_the_saved_file_gives_the_same_report() {
    let run = doctor(2, Peripherals::ALL)
        .with_libfabric(OfiEmulator::EFA)
        .exits(0)
        .assert_working_transports(&TRANSPORTS)
        .stdout_has("NOT A RESULT: the GPU is emulated");
    let run =
        run.stdout_has("CUDA IPC can be used among GPUs 0-1").stdout_has("one cuMemcpyAsync a message; GPU 0 and 1");
    assert!(
        ["MIG and vGPU", "GPU sharing", "BAR1"].iter().all(|check| run.checks("No problems found").contains(check))
    );
    let (report, file) = (run.stdout.clone(), run.file("f.json"));
    assert_eq!(ferry("ferry doctor --from there").with_file("there", &file).exits(0).stdout, report);
}

#[test]
fn a_single_node_needs_no_hca_and_the_gpu_driver_is_ruled_out() {
    let doctor = ferry("ferry doctor").on_one_cpu().with_peripherals(Peripherals::NONE);
    let run = if on_real_gpu() { doctor } else { doctor.emulating(GpuEmulator::with_gpus(8)) }.exits(0);
    run.assert_working_transports(&["shm", "tcp", "staged", "ipc", "resident"])
        .stdout_has("there is no HCA, and none is needed within one node")
        .stdout_has("treats a device pointer as a host pointer, the fault is in the MPI library")
        .stdout_has(
            "The driver distinguishes device pointers from host pointers, and the built-in transports work \
            between D D buffers",
        );
}

#[test]
fn a_failed_memory_registration_is_attributed_to_its_cause() {
    let limited = launched_by("prlimit --memlock=65536", "ferry doctor").emulating(GpuEmulator::with_gpus(1));
    limited
        .on_one_cpu()
        .with_peripherals(with_fault(PeripheralFault::Memlock))
        .exits(1)
        .stderr_has("the cause is the memlock limit of 64 KiB");
    let run = doctor(1, with_fault(PeripheralFault::PinnedHostRejected)).exits(1);
    run.stderr_has("memory that CUDA has pinned cannot be registered with emu0, emu1: the cause is the GPU driver");
}

#[test]
fn a_component_that_is_present_but_fails_is_a_fault() {
    for (trouble, fault) in [
        (PeripheralFault::PortsDown, "a port is down: emu0:1, emu1:1"),
        (PeripheralFault::SingleTrafficClass, "ports are active, but RDMA transfers fail"),
        (PeripheralFault::Acs, "GPU memory can be registered, but GPUDirect RDMA transfers fail"),
        (PeripheralFault::CorruptGdrcopyWrites, "gdrcopy delivers wrong data between D D buffers"),
    ] {
        let run = doctor(2, with_fault(trouble))
            .exits(1)
            .stdout_has(&format!("Findings\n FAULT: {fault}"))
            .stdout_has("\n1 fault, ");
        run.then("ferry doctor --from f.json").exits(1).stderr_has(fault);
    }
    let mut with_class =
        doctor(2, Peripherals { network: Some(LinkLayer::Roce), ..with_fault(PeripheralFault::SingleTrafficClass) });
    with_class.command.args(["--traffic-class", "106", "--service-level", "3"]);
    with_class.with_libfabric(OfiEmulator::EFA).exits(0).assert_working_transports(&TRANSPORTS);
}

#[test]
fn a_feature_that_is_only_missing_is_not_a_fault() {
    let no_p2p =
        ferry("ferry doctor").emulating(GpuEmulator { peer_access: false, bar1: 1 << 27, ..GpuEmulator::with_gpus(2) });
    let run = no_p2p
        .on_one_cpu()
        .with_peripherals(NO_GPUDIRECT)
        .exits(0)
        .assert_working_transports(&["shm", "tcp", "verbs", "staged", "gdrcopy"]);
    run.stdout_has("warning: GPUDirect RDMA is unavailable")
        .stdout_has("no two GPUs can use CUDA IPC")
        .stdout_has("BAR1 is small");
}

#[test]
fn the_management_ports_of_nvswitches_are_listed_but_not_judged() {
    let run = doctor(0, Peripherals::HGX_B200).exits(0);
    let lines = |name| run.stdout.lines().filter(|line| line.contains(name)).collect::<Vec<_>>();
    assert!(lines("mlx5_7").len() > 1, "{}", run.stdout);
    for name in ["mlx5_8", "mlx5_11"] {
        assert!(matches!(lines(name)[..], [line] if line.contains("NVSwitch management")), "{}", run.stdout);
    }
    run.stdout_has("the read request size of mlx5_0, mlx5_1, mlx5_2, mlx5_3, mlx5_4, mlx5_5, mlx5_6, mlx5_7\n");
}

#[test]
fn a_dead_port_is_reported_although_another_port_works() {
    let run = doctor(0, with_fault(PeripheralFault::FirstHcaUnreachable))
        .exits(0)
        .assert_working_transports(&["shm", "tcp", "verbs"]);
    run.stdout_has("warning: the preferred port is active, but RDMA uses another port")
        .stdout_has("a test message between emu0");
    ferry("ferry doctor --nic typo0")
        .with_peripherals(Peripherals::ALL)
        .exits(0)
        .stdout_has("RDMA cannot be tested")
        .stdout_has("typo0");
}

#[test]
fn a_gpu_fault_does_not_stop_the_other_probes() {
    let faulty = ferry("ferry doctor").emulating(GpuEmulator { fault_after: 3, ..GpuEmulator::with_gpus(1) });
    let run = faulty.with_peripherals(Peripherals::NONE).exits(1).stdout_has("CUDA_ERROR_ILLEGAL_ADDRESS");
    assert_eq!(
        run.probe_results()[..7],
        ["shm works", "tcp works", "verbs no", "ofi no", "staged ABORTED", "ipc ABORTED", "resident ABORTED"]
    );
}

#[test]
fn a_hung_library_is_reported_with_the_step_that_hung() {
    let _background = run_in_background();
    let doctor = ferry("ferry doctor --timeout 2").with_hanging_libibverbs().with_env([("CUDA_VISIBLE_DEVICES", "")]);
    let run = doctor.exits(1).stdout_has("FAULT: a check crashed or hung");
    let run = run
        .stdout_has("while listing the HCAs, the launch ended early (it produced no output for 7s")
        .stdout_has("GPUs: unknown");
    assert!(run.checks("Not reached, or does not apply").contains(&"BAR1"));
    assert_eq!(run.probe_results()[..3], ["shm works", "tcp works", "verbs ABORTED"]);
    let processes = fs::read_dir("/proc").unwrap().flatten();
    let left = processes
        .filter(|process| fs::read_link(process.path().join("cwd")).is_ok_and(|folder| folder == run.dir.path()));
    left.filter_map(|process| Pid::from_raw(process.file_name().to_str()?.parse().ok()?)).for_each(await_exit);
}

#[test]
fn bad_usage_and_files_of_other_formats_are_rejected() {
    ferry("ferry doctor --json absent/f.json").exits(2).fails_with("cannot write absent/f.json");
    ferry("ferry doctor --from f --json g").exits(2).fails_with("cannot be used with");
    ferry("ferry doctor --from absent").exits(2).fails_with("absent: ");
    ferry("ferry doctor --from log")
        .with_file("log", "# OSU")
        .exits(2)
        .fails_with("log: it is not a file from ferry doctor");
}

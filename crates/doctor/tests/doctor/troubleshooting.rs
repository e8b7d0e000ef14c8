//! Tests the diagnosis of each example machine in the troubleshooting guide.

use ferrybench_doctor::facts::*;

use crate::machines::{
    assert_report_contains, fail_registrations, healthy_server, make_two_ranks, problems, report, set_outcome, trial,
};

#[test]
fn eight_gpus_over_two_sockets_with_one_hca_and_no_peer_memory() {
    let mut facts = healthy_server();
    facts.ranks[0].devices.adapters.truncate(1);
    facts.ranks[0].system.peer_memory = Some(ModuleState::Installed);
    fail_registrations(&mut facts, &[RegistrationKind::DmaBuf, RegistrationKind::PeerMemory]);
    set_outcome(&mut facts, "gdr", TrialOutcome::Unavailable);
    let unavailable = "warning: GPUDirect RDMA is unavailable on mlx5_0, so device messages between nodes are staged";
    assert_eq!(problems(&facts), [unavailable, "warning: no HCA is on the same socket as GPUs 4-7"]);
    let parts = [
        "GPU0 X PIX NODE NODE SYS SYS SYS SYS PIX 0 0\n",
        "GPU7 SYS SYS SYS SYS NODE NODE PIX X SYS 1 1\n",
        "CUDA IPC can be used among GPUs 0-3, and among GPUs 4-7",
        "Between GPUs 0-3 on socket 0 and GPUs 4-7 on socket 1, 16 pairs cross the sockets. None of those can use IPC.",
        "The peer-memory module is installed but not loaded.",
        "Run `modprobe nvidia-peermem`.",
        "CUDA IPC within a node does not need it.",
        "no HCA shares a PCIe switch with GPUs 2-3",
    ];
    assert_report_contains(&facts, &parts);
}

#[test]
fn one_node_with_no_infiniband_whose_mpi_takes_a_device_pointer_for_a_host_pointer() {
    let mut facts = healthy_server();
    facts.ranks[0].devices.adapters.clear();
    facts.ranks[0].devices.verbs_error = Some("there is no HCA".into());
    ["verbs", "gdr"].into_iter().for_each(|transport| set_outcome(&mut facts, transport, TrialOutcome::Unavailable));
    let control = "The driver distinguishes device pointers from host pointers, and the built-in transports work \
        between D D buffers";
    assert_eq!(problems(&facts), [""; 0]);
    assert_report_contains(&facts, &["none is needed within one node", control, "the fault is in the MPI"]);

    let mut two_names = facts.clone();
    make_two_ranks(&mut two_names);
    two_names.ranks.iter_mut().for_each(|rank| rank.system.boot = "one kernel".into());
    two_names.ranks[1].host = "b".into();
    assert_report_contains(&two_names, &["messages between nodes go over TCP"]);

    let mut bad_pointers = facts.clone();
    bad_pointers.ranks[0].devices.pointer_check = Some(ProbeResult { error: Some("it is wrong".into()) });
    assert_eq!(problems(&bad_pointers), ["FAULT: the driver does not distinguish device pointers from host pointers"]);
    assert!(!report(&bad_pointers).contains("the fault is in the MPI"));

    facts.trials.extend([trial("mpi", "H H"), TransportTrial { outcome: TrialOutcome::Failed, ..trial("mpi", "D D") }]);
    make_two_ranks(&mut facts);
    assert_eq!(problems(&facts), ["FAULT: the MPI library fails (D D)"]);
    assert_report_contains(&facts, &[control, "So the fault is in the MPI library."]);
    set_outcome(&mut facts, "ipc", TrialOutcome::Failed);
    assert!(!report(&facts).contains("the fault is in the MPI"));
}

#[test]
fn memory_that_cuda_has_pinned_cannot_be_registered() {
    const HOST: [RegistrationKind; 3] =
        [RegistrationKind::Plain, RegistrationKind::CudaAllocated, RegistrationKind::CudaRegistered];
    for (rejected, limit, cause) in [
        (&HOST[..], Some(8 << 20), "the memlock limit of 8 MiB"),
        (&HOST[..], None, "the HCA's provider or its kernel module"),
        (&HOST[1..2], Some(64 << 20), "the GPU driver"),
    ] {
        let mut facts = healthy_server();
        facts.ranks[0].system.memlock_bytes = limit;
        fail_registrations(&mut facts, rejected);
        let found = problems(&facts);
        assert!(
            found.len() == 1 && found[0].starts_with("FAULT") && found[0].ends_with(&format!("the cause is {cause}")),
            "{found:?}"
        );
    }
}

#[test]
fn two_ranks_share_one_gpu() {
    let mut facts = healthy_server();
    make_two_ranks(&mut facts);
    assert_eq!(problems(&facts), [""; 0]);
    facts.ranks[1].devices.own_gpu = Some(0);
    assert_eq!(problems(&facts), ["warning: 2 ranks share a GPU, and are time-sliced"]);
    assert_report_contains(
        &facts,
        &["Start MPS with `nvidia-cuda-mps-control -d`, or give each rank a GPU of its own."],
    );
    facts.ranks.iter_mut().for_each(|rank| rank.devices.gpus[0].mps = Some(true));
    assert_eq!(problems(&facts), [""; 0]);
}

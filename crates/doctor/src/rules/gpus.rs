//! Rules about GPUs: the driver, CUDA IPC between ranks, GPU sharing, the BAR1 size, MIG and vGPU.

use ferrybench_record::text::{count_noun, format_nonempty_list};
use itertools::Itertools;

use super::finding::DoctorFinding;
use super::finding::Severity::{Fault, Note, Unknown, Warning};
use super::input::{RuleInput, Transport};
use crate::facts::{GpuFacts, RankFacts};
use crate::format::{format_gpus, format_size};

/// The free BAR1 space that a default bandwidth run needs: a window of 64 messages of 4 MiB.
const DEFAULT_BUFFER_BYTES: u64 = 256 << 20;
const NO_NVML: &str = "NVML does not report it. NVML is libnvidia-ml.so.1, which comes with the GPU driver.";

/// Names the GPUs that satisfy a predicate, such as `GPUs 0-3`. Returns `None` if there are none.
fn matching_gpus(input: &RuleInput, predicate: impl Fn(&GpuFacts) -> bool) -> Option<String> {
    let found = input.rank.devices.gpus.iter().positions(predicate).collect_vec();
    (!found.is_empty()).then(|| format_gpus(found))
}

fn has_usable_gpu(rank: &RankFacts) -> bool {
    rank.own_gpu().is_some() && rank.devices.gpu_error.is_none()
}

/// Reports a driver that does not initialize, GPUs that are hidden or unusable, and a driver that cannot tell device
/// pointers from host pointers.
pub(super) fn check_driver(input: &RuleInput) -> Option<Vec<DoctorFinding>> {
    let RankFacts { system, devices, .. } = input.rank;
    if !input.has_gpu() {
        return explain_missing_gpus(input.rank).map(|finding| vec![finding]);
    }
    let mut findings = Vec::new();
    if let Some(why) = &devices.gpu_error {
        let has_known_cause = |gpu: &GpuFacts| gpu.is_too_old || gpu.is_exclusive || gpu.other_processes != Some(0);
        let severity = if input.rank.own_gpu().is_none_or(|(_, gpu)| has_known_cause(gpu)) { Warning } else { Fault };
        let fix = "Check its compute mode, processes and errors with `nvidia-smi -q`.";
        findings.push(severity.finding("a GPU is listed, but cannot be used", why, fix));
    }
    let missing = input.rank.missing_gpus().map(|(gpu, _)| &gpu.bus);
    let known = devices.gpus.iter().map(|gpu| &gpu.bus).chain(missing).map(|bus| bus.address()).collect_vec();
    let is_unlisted = |address: &&String| !known.contains(&address.as_str());
    let unlisted = format_nonempty_list(system.gpus_on_bus.iter().filter(is_unlisted), 16);
    if let Some(addresses) = unlisted.filter(|_| system.visible_devices.is_none()) {
        let title = "the PCIe tree has GPUs that the driver does not list";
        let fix = "If the job should have all of them, check whether `nvidia-smi -L` lists them, and look for Xid \
            errors in the kernel log.";
        findings.push(Note.finding(title, format!("They are at {addresses}."), fix));
    }
    if let Some(why) = devices.pointer_check.as_ref().and_then(|tried| tried.error.as_ref()) {
        let fix = "Every CUDA-aware MPI relies on this. Reinstall the driver, and check that nvidia-uvm is loaded.";
        findings.push(Fault.finding("the driver does not distinguish device pointers from host pointers", why, fix));
    }
    let unstaged = input.unavailable_trials(Transport::Staged, has_usable_gpu);
    findings.extend(unstaged.map(|trial| Warning.finding("two ranks cannot both use a GPU", &trial.detail, "")));
    Some(findings)
}

/// Returns why the driver lists no GPU, or `None` if nothing suggests that the node has one.
fn explain_missing_gpus(RankFacts { system, devices, .. }: &RankFacts) -> Option<DoctorFinding> {
    let (why, on_bus) = (devices.gpu_error.as_deref().unwrap_or_default(), system.gpus_on_bus.len());
    if devices.driver_fails {
        let fix = "Make sure that libcuda matches the kernel module (reboot after a driver update), load nvidia-uvm, \
            and on NVSwitch systems start the fabric manager.";
        let severity = if on_bus > 0 || system.gpu_driver.is_some() { Fault } else { Warning };
        return Some(severity.finding("the GPU driver fails to initialize", why, fix));
    }
    let request = "If the job needs a GPU, request one with --gpus from the scheduler or the container runtime.";
    let load = "NVIDIA's kernel module is not loaded or not visible. Build it for this kernel, or start the container \
        with --gpus.";
    let fix = if system.gpu_driver.is_some() { request } else { load };
    let evidence = format!("The PCIe tree has {}, but: {why}", count_noun(on_bus, "GPU"));
    (on_bus > 0 && !why.is_empty()).then(|| Note.finding("this process cannot use the node's GPUs", evidence, fix))
}

/// Reports namespaces or GPU visibility settings that keep the ranks of one machine from using shared memory or CUDA
/// IPC.
pub(super) fn check_isolation(input: &RuleInput) -> Option<Vec<DoctorFinding>> {
    let (rank, without_shm) = (input.rank, || input.unavailable_trials(Transport::Shm, |_| true));
    if !input.has_gpu() && input.machine_ranks.len() == 1 && without_shm().next().is_none() {
        return None;
    }
    let mut findings = describe_ipc_pairs(input).into_iter().collect_vec();
    let namespaces = input.differing_namespaces().join(", ");
    if !namespaces.is_empty() {
        findings.push(if input.works(Transport::Shm) { Note } else { Warning }.finding(
            "ranks on one machine are isolated from each other, so MPI may use the network between them",
            format!("They differ in these namespaces: {namespaces}."),
            "Run them in one container, or share those namespaces: --pid=host --ipc=host for Docker, --sharens for \
             Apptainer.",
        ));
    }
    let is_hidden = |theirs: &GpuFacts| rank.devices.gpus.iter().all(|gpu| gpu.uuid != theirs.uuid);
    if input.has_gpu() && input.gpus_in_use().any(is_hidden) {
        let how = match rank.system.visible_devices {
            Some(_) => "CUDA_VISIBLE_DEVICES is set for each rank, and a cgroup may also hide the other GPUs.",
            None => "A cgroup or a container hides them.",
        };
        findings.push(if input.works(Transport::Ipc) { Note } else { Warning }.finding(
            "ranks cannot see each other's GPUs, which can prevent CUDA IPC",
            how,
            "Let each rank open all the GPUs of its node: with Slurm, add --gres-flags=allow-task-sharing or --gpu-bind=none.",
        ));
    } else if namespaces.is_empty() {
        let without_ipc = input.unavailable_trials(Transport::Ipc, has_usable_gpu);
        for trial in without_shm()
            .chain(without_ipc.filter(|trial| input.works(Transport::Staged) && !input.facts.is_between_nodes(trial)))
        {
            let title = format!("{} cannot be used within the node, so messages take a slower path", trial.transport);
            findings.push(Warning.finding(title, &trial.detail, ""));
        }
    }
    Some(findings)
}

/// Returns a note on which GPU pairs can use CUDA IPC and which cross sockets, or `None` with fewer than two GPUs.
fn describe_ipc_pairs(input: &RuleInput) -> Option<DoctorFinding> {
    let all = &input.rank.devices.gpus;
    if all.len() < 2 {
        return None;
    }
    let has_p2p =
        |&(first, second): &(usize, usize)| all[first].peers.contains(&second) && all[second].peers.contains(&first);
    let p2p_group = |gpu: usize| (0..all.len()).filter(|&other| other == gpu || has_p2p(&(gpu, other))).collect_vec();
    let p2p_groups = (0..all.len()).map(p2p_group).collect_vec();
    let describe = |(gpu, group): (usize, &Vec<usize>)| match group.iter().all(|&other| p2p_groups[other] == *group) {
        true => format!("among {}", format_gpus(group.iter().copied())),
        false => format!("from GPU {gpu} to {}", format_gpus(group.iter().copied().filter(|&other| other != gpu))),
    };
    let ipc_groups = p2p_groups.iter().enumerate().filter(|(_, group)| group.len() > 1);
    let title = match ipc_groups.map(describe).unique().join(", and ").as_str() {
        "" => "no two GPUs can use CUDA IPC".into(),
        groups => format!("CUDA IPC can be used {groups}"),
    };
    let pairs = || (0..all.len()).tuple_combinations::<(_, _)>();
    let (allowed, total) = (pairs().filter(has_p2p).count(), count_noun(pairs().count(), "pair"));
    let rest = if pairs().all(|pair| has_p2p(&pair)) { "" } else { ", and the rest are staged" };
    let mut evidence =
        format!("The driver allows it for {allowed} of {total}{rest}. It needs no HCA and no peer-memory module.");
    let crosses =
        |&(a, b): &(usize, usize)| all[a].bus.crosses_sockets_to(&all[b].bus) && all[a].nvlinks_to(&all[b]) == 0;
    if let crossing @ 1.. = pairs().filter(crosses).count() {
        let gpus = pairs().filter(crosses).flat_map(|(a, b)| [a, b]);
        let sockets = gpus.into_group_map_by(|&gpu| all[gpu].bus.socket.unwrap_or_default()).into_iter().sorted();
        let sockets = sockets.map(|(socket, gpus)| format!("{} on socket {socket}", format_gpus(gpus))).join(" and ");
        let with_ipc = match pairs().filter(crosses).filter(has_p2p).count() {
            0 => "None of those can use IPC.".into(),
            some => format!("Of those, {some} can use IPC, which is slow between sockets."),
        };
        evidence += &format!(" Between {sockets}, {} cross the sockets. {with_ipc}", count_noun(crossing, "pair"));
    }
    Some(Note.finding(title, evidence, "`ferry matrix` checks and measures every pair."))
}

/// Reports GPUs that several ranks or other processes share, and an exclusive compute mode.
pub(super) fn check_sharing(input: &RuleInput) -> Option<Vec<DoctorFinding>> {
    let (index, gpu) = input.rank.own_gpu()?;
    let sharers = input.gpus_in_use().filter(|theirs| theirs.uuid == gpu.uuid).count();
    let is_shared = sharers > 1 || (!input.is_launched() && input.rank.devices.gpus.len() == 1);
    let (has_mps, mut findings) = (gpu.mps == Some(true), Vec::new());
    if is_shared && has_mps {
        let evidence = "They are not time-sliced, but D D measures the GPU's memory and not a link.";
        findings.push(Note.finding("ranks share a GPU under MPS", evidence, ""));
    } else if is_shared {
        let mps = if gpu.mps.is_none() { "This driver does not report whether MPS is on" } else { "MPS is off" };
        let cost = "two processes on a GPU are time-sliced, and an MPI D D message of any size takes about 150 µs";
        let evidence = format!("{mps}. Without it, {cost}.");
        let fix = "Start MPS with `nvidia-cuda-mps-control -d`, or give each rank a GPU of its own.";
        findings.push(match sharers {
            2.. => Warning.finding(format!("{sharers} ranks share a GPU, and are time-sliced"), evidence, fix),
            _ => Note.finding("there is only one GPU, so two ranks would be time-sliced", evidence, fix),
        });
    }
    if gpu.is_exclusive && !has_mps {
        let title = format!("GPU {index} allows only one process");
        let fix =
            "Start MPS, or as root run `nvidia-smi -c DEFAULT`. No change is needed if each rank has its own GPU.";
        let severity = if is_shared { Warning } else { Note };
        findings.push(severity.finding(title, "Its compute mode is not the default.", fix));
    }
    let gpus = input.rank.devices.gpus.iter().enumerate();
    let users = gpus.filter_map(|(index, gpu)| Some((index, gpu.other_processes.filter(|&n| n > 0)?)));
    if let Some(users) = format_nonempty_list(users.map(|(index, count)| format!("{count} on GPU {index}")), 16) {
        // In a container, the MPS server looks like any other process, so under MPS this is only a note.
        let (severity, fix) = (if has_mps { Note } else { Warning }, "Measure after they have finished.");
        findings.push(severity.finding("other processes use the GPUs", format!("NVML lists {users}."), fix));
    } else if gpu.other_processes.is_none() {
        let evidence = "NVML does not list them, or they cannot be distinguished from these ranks.";
        findings.push(Unknown.finding("whether other processes use the GPUs", evidence, ""));
    }
    Some(findings)
}

/// Reports GPUs with too little free BAR1 space for GPUDirect RDMA and GDRCopy.
pub(super) fn check_bar1(input: &RuleInput) -> Option<Vec<DoctorFinding>> {
    let (_, gpu) = input.rank.own_gpu().filter(|(_, gpu)| !gpu.is_coherent)?;
    let is_small = |gpu: &GpuFacts| gpu.bar1_bytes.is_some_and(|[_, free]| free < DEFAULT_BUFFER_BYTES);
    let first_small = input.rank.devices.gpus.iter().find(|gpu| is_small(gpu)).and_then(|gpu| gpu.bar1_bytes);
    let small = matching_gpus(input, is_small).zip(first_small);
    let small = small.map(|(names, [all, free])| {
        let is_used = !input.rank.devices.adapters.is_empty() || input.works(Transport::Gdrcopy);
        let [all, free] = [all, free].map(format_size);
        if is_used { Warning } else { Note }.finding(
            format!("BAR1 is small on {names}"),
            format!("{free} of {all} are free. GPUDirect RDMA and GDRCopy fail on larger buffers."),
            "Enable Resizable BAR and Above 4G Decoding in the firmware, or keep the message size times the window \
             size below the free space.",
        )
    });
    let unknown = gpu.bar1_bytes.is_none().then(|| Unknown.finding("the size of BAR1", NO_NVML, ""));
    Some(small.into_iter().chain(unknown).collect())
}

/// Reports MIG instances and vGPUs.
pub(super) fn check_mig_and_vgpu(input: &RuleInput) -> Option<Vec<DoctorFinding>> {
    input.rank.own_gpu()?;
    let mut findings = Vec::new();
    if let Some(names) = matching_gpus(input, |gpu| gpu.is_mig == Some(true)) {
        let evidence = "MIG instances have no P2P access to each other, so messages between them are staged.";
        let fix = "Ask for whole GPUs, or as root run `nvidia-smi -mig 0`.";
        findings.push(Warning.finding(format!("MIG is on for {names}"), evidence, fix));
    }
    if let Some(names) = matching_gpus(input, |gpu| gpu.is_vgpu == Some(true)) {
        let evidence = "A hypervisor shares the GPU between guests, and most vGPU profiles support neither P2P nor \
            GPUDirect RDMA.";
        let fix = "Pass the whole GPU through to the virtual machine.";
        findings.push(Warning.finding(format!("a vGPU: {names}"), evidence, fix));
    }
    let unknown = matching_gpus(input, |gpu| gpu.is_mig.and(gpu.is_vgpu).is_none());
    findings.extend(unknown.map(|_| Unknown.finding("whether a GPU is a MIG instance or a vGPU", NO_NVML, "")));
    Some(findings)
}
